"""Starts `sandgate local-provider` alone, for the tests that drive it with no gateway in front."""

import contextlib
import json
import os
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

KEY = "e2b_" + "5e" * 20
JS = Path(__file__).parent / "js"


@dataclass
class LocalProvider:
    process: subprocess.Popen
    directory: Path
    urls: dict

    def journal(self):
        return [json.loads(line) for line in (self.directory / "journal").read_text().splitlines()]

    @contextlib.contextmanager
    def switched(self, *switches):
        """Plays another kind of account for a while."""

        def turn_on(names):
            url, headers = f"{self.urls['e2b']}/local/switches", {"X-API-Key": KEY}
            httpx.put(url, json=names, headers=headers, trust_env=False).raise_for_status()

        turn_on(switches)
        try:
            yield
        finally:
            turn_on([])

    def roots(self):
        return list((self.directory / "state/sandbox-roots").glob("*"))


def command(directory, *flags):
    (directory / "key").write_text(KEY + "\n")
    files = ["--dir", directory / "state", "--api-key-file", directory / "key", "--journal", directory / "journal"]
    return [os.environ["SANDGATE_BIN"], "local-provider", *files, *flags]


@contextlib.contextmanager
def running(directory, *flags):
    with subprocess.Popen(command(directory, *flags), stdout=subprocess.PIPE) as process:
        try:
            yield LocalProvider(process, directory, json.loads(process.stdout.readline()))
        finally:
            process.terminate()


def run_js(script, env):
    """Runs a script in js/, and gives the JSON that it prints."""
    done = subprocess.run(["node", JS / script], env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def system_program(name):
    found = shutil.which(name, path="/usr/bin:/usr/sbin")
    assert found, f"this test needs {name}: sudo apt-get install {name}"
    return found


def eventually(condition):
    deadline, pause = time.monotonic() + 30, 0.01
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value
