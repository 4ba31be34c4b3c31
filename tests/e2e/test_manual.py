"""The commands of the README and of the tutorial, as they are written there."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

import local_provider
from harness import free_port

ROOT = Path(__file__).parents[2]
# Stands for the reader's other terminal.
PRELUDE = """set -e
leave_running() {
    [ -z "$server" ] || { kill "$server"; wait "$server" || true; }
    "$@" >server.log 2>&1 & server=$!
    until grep -q ready server.log; do kill -0 "$server"; sleep 0.1; done
}
"""


def blocks(page):
    return re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.S)


def follow(script, directory, **env):
    script = re.sub(r"(?m)^(.*?) +# leave this running$", r"leave_running \1", script)
    script = script.replace("sandgate dev", "sandgate dev --listen 127.0.0.1:0")
    env = os.environ | env | {"PATH": f"{Path(os.environ['SANDGATE_BIN']).parent}:{os.environ['PATH']}"}
    with (directory / "said").open("w+") as said:
        options = {"cwd": directory, "env": env, "stdout": said, "stderr": said, "start_new_session": True}
        shell = subprocess.Popen(["bash", "-c", PRELUDE + script], **options)
        try:
            shell.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGTERM)
    assert shell.returncode == 0, (directory / "said").read_text()
    return (directory / "said").read_text()


def test_the_readme(tmp_path):
    [trial] = [block for block in blocks("README.md") if ".sandgate/env" in block]
    said = follow(f"sandgate dev # leave this running\nset +e\n{trial}", tmp_path)
    assert re.search(r"SandboxException.*credential-files.*deny +credential-files", said, re.S), said


def test_the_tutorial(tmp_path):
    gateway, egress, admin = (f"127.0.0.1:{free_port()}" for _ in range(3))
    with local_provider.running(tmp_path, "--egress-proxy", egress) as provider:
        # The local provider plays E2B's cloud.
        url = provider.urls["e2b"]
        edits = [f"s/127.0.0.1:{port}/{to}/" for port, to in [(8700, gateway), (8701, egress), (8702, admin)]]
        edits.append(f's|^.providers.e2b.$|&\\napi_url = "{url}"\\nsandbox_url = "{url}"|')
        script = "".join(blocks("docs/getting-started.md"))
        script = script.replace("cd gateway\n", f"cd gateway\nsed -i '{';'.join(edits)}' sandgate.toml\n")
        said = follow(script, tmp_path, E2B_API_KEY=local_provider.KEY)
    assert said.count("Use id instead") == 2 and "\nhello from the sandbox\n" in said, said
    assert re.search("no-echo.*What we have", said, re.S), said


def test_the_production_config_is_valid(tmp_path):
    [init] = blocks("docs/production.md")
    said = follow(f"{init.replace('/etc/sandgate', '.')}sandgate config check", tmp_path)
    assert "The config is valid" in said and "certificate.pem is not here" in said


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S))
        return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}

    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
