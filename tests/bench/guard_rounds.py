"""The part of guard.py that runs inside a sandbox. It takes the guard's settings as input, and prints its times."""

import ensurepip
import json
import os
import subprocess
import sys
import time
from pathlib import Path

WHEELS = Path(ensurepip.__file__).parent / "_bundled"
PYTHON = sys.executable
JOBS = {
    "clone": "git clone -q --no-local ../origin tree",
    "grep": "grep -rc Refusal tree",
    "compile": "cp -r ../sources . && make -s -C sources",
    "pip install": f"{PYTHON} -m pip install -q --no-index --no-cache-dir --target site {WHEELS}/*.whl",
    "test run": f"cp -r ../suite . && {PYTHON} -m unittest discover -s suite",
}
SOURCE = """#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static int order(const void *a, const void *b) { return strcmp(*(char *const *)a, *(char *const *)b); }
int NAME(int count, char **words) {
    qsort(words, count, sizeof *words, order);
    for (int i = 0; i < count; i++) puts(words[i]);
    return count;
}
"""
MAKEFILE = "lib.so: $(patsubst %.c,%.o,$(wildcard *.c))\n\tcc -shared -o $@ $^\n%.o: %.c\n\tcc -O2 -fPIC -c $<\n"
TEST = """import json, pathlib, subprocess, tempfile, unittest
class Files(unittest.TestCase):
    def test_round_trip(self):
        with tempfile.TemporaryDirectory() as name:
            for size in range(0, 5000, 500):
                (file := pathlib.Path(name, str(size))).write_text(json.dumps(list(range(size))))
                self.assertEqual(len(json.loads(file.read_text())), size)
            self.assertEqual(subprocess.run(["test", "-s", file]).returncode, 0)
"""


def main() -> None:
    work, settings = Path.cwd(), sys.stdin.read()
    for directory in ["sources", "suite"]:
        (work / directory).mkdir(exist_ok=True)
    (work / "sources/Makefile").write_text(MAKEFILE)
    for number in range(40):
        (work / f"sources/part{number}.c").write_text(SOURCE.replace("NAME", f"part{number}"))
        (work / f"suite/test_{number}.py").write_text(TEST)

    def timed(line: str, is_guarded: bool, place: Path) -> float:
        env = os.environ | {"HOME": str(place), "TMPDIR": str(place), "SANDGATE_GUARD": settings}
        command = [str(work / "guard"), "run"] * is_guarded + ["/bin/bash", "-c", line]
        began = time.perf_counter()
        done = subprocess.run(command, cwd=place, env=env, capture_output=True)
        if done.returncode:
            raise SystemExit(f"{line}: {done.stderr.decode()}")
        return time.perf_counter() - began

    def settled(seconds: float) -> float:
        # The supervisor's last report, and the gateway's work on it, must not slow the next job.
        time.sleep(0.3)
        return seconds

    times: dict[str, list[list[float]]] = {job: [] for job in JOBS}
    # The first round fills the caches, and is left out.
    for number in range(int(sys.argv[1]) + 1):
        places = [work / f"{os.getpid()}-{time.time_ns()}-{side}" for side in (0, 1)]
        for place in places:
            place.mkdir()
        for job, line in JOBS.items():
            order = (0, 1) if number % 2 else (1, 0)
            pair = {side: settled(timed(line, bool(side), places[side])) for side in order}
            if number:
                times[job].append([pair[0], pair[1]])
    times["empty"] = [[settled(timed(":", side, work)) for side in (False, True)] for _ in range(15)]
    print(json.dumps(times))


if __name__ == "__main__":
    main()
