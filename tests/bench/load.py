"""wrk, aimed at a stack."""

import json
import statistics
import subprocess
import uuid
from pathlib import Path

from stacks import HERE, Stack

CONNECTIONS = 64


def wrk(stack: Stack, seconds: int, connections: int, *rest: str) -> str:
    headers = [part for name, value in stack.headers.items() for part in ("-H", f"{name}: {value}")]
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "--timeout", "20", *headers, *rest]
    return subprocess.check_output(command, text=True)


def execs(
    stack: Stack, commands: Path, seconds: int, connections: int, pause_ms: int = 0, callers: Path | None = None
) -> dict[str, float]:
    """`callers` has a sandbox and its token on each line, which take turns."""
    before, script = stack.cpu_seconds(), ["-s", str(HERE / "load.lua"), stack.url]
    arguments = [str(commands), uuid.uuid4().hex[:6], str(pause_ms), stack.wire, *([str(callers)] if callers else [])]
    output = wrk(stack, seconds, connections, *script, "--", *arguments)
    found: dict[str, float] = json.loads(output.splitlines()[-1])
    after = stack.cpu_seconds()
    own, total = ((later - earlier) / found["calls"] * 1e6 for earlier, later in zip(before, after, strict=True))
    return found | {"rate": found["calls"] / found["seconds"], "cpu": total, "own cpu": own}


def report(figure: str, ours: list[float], theirs: list[float], target: str) -> None:
    """The ratio of the medians, and the least and the greatest ratio within a round."""
    each = [one / other for one, other in zip(ours, theirs, strict=True)]
    ratio = statistics.median(ours) / statistics.median(theirs)
    print(f"{figure}: {ratio:.2f}x, from {min(each):.2f} to {max(each):.2f} (target: {target})")
