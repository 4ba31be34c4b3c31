"""What the guard costs, against the same work unguarded: tests/run -- python tests/bench/guard.py"""

import argparse
import asyncio
import json
import os
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path
from statistics import median
from typing import Any

import httpx
from stacks import AGENT, HERE, Bench, frame

LATENCY = 0.05


def launch_of_an_exec(bench: Bench) -> tuple[dict[str, Any], Path]:
    """What a real gateway with the default packs gives the guard, and the guard that it installed."""
    provider, port, egress = (next(bench.free_ports(start)) for start in (31300, 31400, 31500))
    (bench.directory / "key").write_text("k" * 32)
    (bench.directory / "guard.toml").write_text(f"""
        listen = "127.0.0.1:{port}"
        identity.ca = {{ trust_domain = "bench.test", dir = "ca" }}
        guard.mode = "enforce"
        egress.listen = "127.0.0.1:{egress}"
        shutdown.grace = "1s"
        [providers.e2b]
        api_url = "http://127.0.0.1:{provider}"
        sandbox_url = "http://127.0.0.1:{provider}"
        api_key.file = "key"
    """)
    local = ["local-provider", "--dir=provider", "--api-key-file=key", "--journal=journal"]
    bench.spawn(
        "provider",
        provider,
        bench.binary,
        *local,
        f"--listen=127.0.0.1:{provider}",
        f"--egress-proxy=127.0.0.1:{egress}",
    )
    subprocess.run([*bench.cli("guard"), "agents", "register", AGENT.format(0)], check=True, capture_output=True)
    token = subprocess.check_output([*bench.cli("guard"), "agents", "token", AGENT.format(0)], text=True).strip()
    bench.spawn("gateway", port, *bench.cli("guard"), "serve")
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client:
        create = client.post(
            "/v2/sandboxes", json={"templateID": "base", "timeout": 3600}, headers={"X-API-Key": token}
        )
        made = create.raise_for_status().json()
        headers = {"E2b-Sandbox-Id": made["sandboxID"], "X-Access-Token": made["envdAccessToken"]}
        start = frame({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", "true"]}, "stdin": False})
        client.post(
            "/process.Process/Start", content=start, headers=headers | {"Content-Type": "application/connect+json"}
        )
    sent = json.loads((bench.directory / "journal").read_text().splitlines()[-1])["body"]
    process = json.loads(sent[sent.index('{"') :])["process"]
    [root] = (bench.directory / "provider/sandbox-roots").iterdir()
    launch = json.loads(process["envs"]["SANDGATE_GUARD"]) | {"run_as": None}
    return launch, root / process["cmd"].lstrip("/")


def far_away(address: str) -> str:
    """A relay that makes each round trip to `address` take LATENCY longer."""

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while data := await reader.read(1 << 20):
            await asyncio.sleep(LATENCY / 2)
            writer.write(data)
        writer.write_eof()

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        host, port = address.split(":")
        far_reader, far_writer = await asyncio.open_connection(host, port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer), return_exceptions=True)
        writer.close()
        far_writer.close()

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(relay, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["seccomp", "ptrace", "gvisor"], action="append")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, Bench(Path(name), os.environ["SANDGATE_BIN"], "") as bench:
        bench.directory.chmod(0o755)
        launch, guard = launch_of_an_exec(bench)
        launch["gateway"] = far_away(launch["gateway"])
        (work := bench.directory / "work").mkdir()
        shutil.copy(guard, work / "guard")
        subprocess.run(["git", "clone", "-q", "--bare", "--no-local", HERE.parent.parent, work / "origin"], check=True)
        jail = ["bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--bind", str(work), str(work)]
        sandboxes = {
            "seccomp": ([*jail, "--unshare-pid"], "seccomp"),
            "ptrace": ([*jail, "--unshare-pid"], "ptrace"),
            "gvisor": (["runsc", "--rootless", "--network=host", "--ignore-cgroups", "do", "--quiet"], "ptrace"),
        }
        for kind in options.only or sandboxes:
            sandbox, mechanism = sandboxes[kind]
            rounds = [*sandbox, shutil.which("python3") or "", str(HERE / "guard_rounds.py"), str(options.rounds)]
            settings = json.dumps(launch | {"mechanism": mechanism})
            done = subprocess.run(rounds, cwd=work, input=settings, capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(f"{kind}: {done.stderr}")
            report(kind, json.loads(done.stdout))
        runtime = subprocess.check_output([*bench.cli("guard"), "audit", "query", "--json"], text=True).splitlines()
        print(f"Questions that the guard had to ask: {sum('parent' in json.loads(line) for line in runtime)}")


def report(kind: str, times: dict[str, list[list[float]]]) -> None:
    """Each job has a pair of times for each round: unguarded, then guarded."""
    empty = times.pop("empty")
    added = median(guarded for _, guarded in empty) - median(plain for plain, _ in empty)
    print(f"{kind}: {1000 * added:.1f} ms added to an exec")
    times["all five"] = [[sum(side) for side in zip(*jobs, strict=True)] for jobs in zip(*times.values(), strict=True)]
    for job, pairs in times.items():
        plain, guarded = (median(side) for side in zip(*pairs, strict=True))
        ratios = [guarded / plain for plain, guarded in pairs]
        print(f"  {job:12} {plain:7.3f} s  {guarded / plain:.2f}x  (rounds {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
