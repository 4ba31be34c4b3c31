"""The memory of a gateway, and of a sidecar that forwards to it, while no agent calls."""

import re
import statistics
import subprocess
import time
from pathlib import Path

from stacks import AGENT, Bench

SIDECAR = """
listen = "127.0.0.1:{port}"
identity.bundles."bench.test" = "svid/bundle.pem"
sidecar = {{ central = "https://127.0.0.1:{central}", certificate = "svid/svid.pem", key = "svid/svid.key" }}
"""
SETTLING_SECONDS = 12


def mib(pid: int, field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def memory(bench: Bench, _commands: Path, _seconds: int, rounds: int) -> None:
    gateways = [bench.sandgate(f"idle{number}", 10, 10) for number in range(rounds)]
    issue = [*bench.cli("idle0"), "agents", "cert", AGENT.format(0), "--out", str(bench.directory / "svid")]
    subprocess.run(issue, check=True, capture_output=True)
    sidecars = []
    for number in range(rounds):
        name, port = f"sidecar{number}", next(bench.free_ports(31300))
        # It connects for its first call, so nothing need listen there.
        config = SIDECAR.format(port=port, central=bench.ports["PLAIN_PORT"])
        (bench.directory / f"{name}.toml").write_text(config)
        sidecars.append(bench.spawn(name, port, *bench.cli(name), "serve"))
    time.sleep(SETTLING_SECONDS)
    for kind, pids in {"sidecar": sidecars, "gateway": [gateway.pids[0] for gateway in gateways]}.items():
        resident, own = ([mib(pid, field) for pid in pids] for field in ("VmRSS", "RssAnon"))
        spread = f"from {min(resident):.1f} to {max(resident):.1f}"
        print(f"an idle {kind}: {statistics.median(resident):.1f} MiB, {spread}; {statistics.median(own):.1f} its own")
