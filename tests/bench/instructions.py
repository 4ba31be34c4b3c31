"""The instructions that the gateway runs for one exec, counted by callgrind. They vary far less than times do."""

import re
import subprocess
from collections import Counter
from pathlib import Path

from load import execs
from stacks import Bench

CONNECTIONS = 32
# A function's own instructions go to the first part whose pattern its name has. Its budget is about a tenth
# over its figure in docs/performance.md, so that a change which costs more stands out.
PARTS = {
    "Allocating and copying memory": (r"^_?mi_|^_*mem(cpy|move|set|cmp)|rust_(de|re)?alloc|raw_vec", 110_000),
    "Cedar, and building its requests": (r"cedar|smol_str|sandgate_policies::(engine|decision|set|index)", 60_000),
    "Reading the shell line": (r"brush_parser|peg|sandgate_policies", 45_000),
    "Redacting": (r"sandgate_scanner|redact|regex|aho_corasick|memchr", 75_000),
    "Hashes, tokens and the vault": (r"aws_lc|sha256|jsonwebtoken|base64|hex::", 105_000),
    "JSON": (r"serde", 50_000),
    "Records and the database's driver": (r"sandgate_audit|sqlx|sandgate_store|chrono|uuid", 15_000),
    "HTTP": (r"hyper|http|bytes::|url::", 50_000),
    "The runtime": (r"tokio|mio::|futures|parking_lot", 15_000),
    "The adapter and the pipeline": (r"sandgate", 30_000),
    "Collections, text and the rest of the standard library": (r"", 95_000),
}


def own_costs(profile: Path) -> Counter[str]:
    listing = subprocess.check_output(["callgrind_annotate", "--threshold=100", "--auto=no", profile], text=True)
    costs: Counter[str] = Counter()
    for count, name in re.findall(r"(?m)^ *([\d,]+) \(.*?\) +[^:\s]+:(.*?)(?: \[.*)?$", listing):
        costs[name] += int(count.replace(",", ""))
    return costs


def count(bench: Bench, commands: Path, seconds: int, _rounds: int) -> None:
    profile = bench.directory / "callgrind"
    callgrind = ["valgrind", "--tool=callgrind", "--instr-atstart=no", f"--callgrind-out-file={profile}"]
    gateway = bench.sandgate("counted", 10, 10, under=callgrind)

    def control(option: str) -> None:
        subprocess.run(["callgrind_control", option, str(gateway.pids[0])], check=True, capture_output=True)

    control("--instr=on")
    execs(gateway, commands, 2 * seconds, CONNECTIONS)
    control("--zero")
    calls = execs(gateway, commands, 4 * seconds, CONNECTIONS)["calls"]
    control("--dump")
    parts: Counter[str] = Counter()
    for name, cost in own_costs(profile.with_suffix(".1")).items():
        parts[next(part for part, (pattern, _) in PARTS.items() if re.search(pattern, name))] += cost
    for part, (_, budget) in PARTS.items():
        print(f"{part:56}{parts[part] / calls:9,.0f}  (budget: {budget:,})")
    print(f"{f'In all, over {calls:.0f} calls':56}{parts.total() / calls:9,.0f}")
