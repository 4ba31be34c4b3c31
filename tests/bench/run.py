"""Sandgate beside the usual stacks. Run it with tests/bench/run."""

import argparse
import base64
import json
import os
import resource
import tempfile
from pathlib import Path

import calls
import distant
import idle
import instructions
import overload
import providers
import streams
from stacks import HERE, Bench

PARTS = {
    "calls": calls.compare,
    "providers": providers.compare,
    "text-index": calls.with_text_index,
    "streams": streams.compare,
    "neighbours": overload.neighbours,
    "crowd": overload.crowd,
    "distant": distant.compare,
    "idle": idle.memory,
    "instructions": instructions.count,
    "soak": overload.soak,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "commands", nargs="?", type=Path, default=HERE / "commands.jsonl", help="JSON strings, one a line"
    )
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=PARTS, action="append", help="the default is all but the soak")
    options = parser.parse_args()
    lines = [json.loads(line) for line in options.commands.read_text("utf-8-sig").splitlines() if line.strip()]
    prepared = "".join(
        f"{base64.b64encode(line.encode()).decode()} {line.encode().hex()} {json.dumps(line)[1:-1]}\n"
        for line in lines
        if line
    )
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for part in options.only or [part for part in PARTS if part != "soak"]:
        with tempfile.TemporaryDirectory() as name:
            # As root, nginx's workers are another user.
            (directory := Path(name)).chmod(0o755)
            (directory / "commands").write_text(prepared)
            with Bench(directory, os.environ["SANDGATE_BIN"], os.environ["SANDGATE_TEST_POSTGRES"]) as bench:
                bench.upstream()
                PARTS[part](bench, directory / "commands", options.seconds, options.rounds)


if __name__ == "__main__":
    main()
