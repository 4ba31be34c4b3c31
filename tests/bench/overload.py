"""What one agent can do to another's latency, and what a long load does to memory."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
from load import CONNECTIONS, execs, report
from stacks import Bench
from streams import held_open

FLOOD, SLOW_READERS, CROWD = 256, 500, 1000


def neighbours(bench: Bench, commands: Path, seconds: int, rounds: int) -> None:
    noisy = bench.sandgate("neighbours", 10, 10)
    quiet = bench.another_agent(noisy, 1)

    def p99() -> float:
        return execs(quiet, commands, seconds, 2, pause_ms=5)["p99"]

    alone, flooded, stalled = [], [], []
    with ThreadPoolExecutor() as pool:
        for _ in range(rounds):
            # The last round's flood leaves the disk a backlog, which is not part of being alone.
            with psycopg.connect(noisy.database, autocommit=True) as store:
                store.execute("CHECKPOINT")
            time.sleep(2)
            p99()
            alone.append(p99())
            with held_open(noisy, SLOW_READERS, "GET /files?path=/big"):
                stalled.append(p99())
            time.sleep(2)
            # It starts first and ends last, so that all of the other's calls meet it.
            flood = pool.submit(execs, noisy, commands, seconds + 2, FLOOD)
            time.sleep(1)
            flooded.append(p99())
            rate = flood.result()["rate"]
    print(f"an agent's p99 alone: {statistics.median(alone):.0f} µs")
    report(f"beside a flood on {FLOOD} connections ({rate:.0f}/s)", flooded, alone, "under 2")
    report(f"beside {SLOW_READERS} unread downloads", stalled, alone, "under 2")


def crowd(bench: Bench, commands: Path, seconds: int, rounds: int) -> None:
    """A gateway that has only ever heard one agent, against one whose every call is the next agent's."""
    single, shared = bench.sandgate("single", CROWD, 10), bench.sandgate("crowd", CROWD, 10)
    agents = [bench.another_agent(shared, number).headers for number in range(CROWD)]
    (callers := bench.directory / "callers").write_text(
        "".join(f"{agent['E2b-Sandbox-Id']} {agent['X-Access-Token']}\n" for agent in agents)
    )
    one, many = [], []
    for _ in range(rounds):
        one.append(execs(single, commands, seconds, CROWD)["rate"])
        many.append(execs(shared, commands, seconds, CROWD, callers=callers)["rate"])
    report(f"{CROWD} agents calling at once, against one", many, one, "0.8")


def soak(bench: Bench, commands: Path, _: int, __: int) -> None:
    gateway = bench.sandgate("soak", 10, 10)
    for minute in range(1, 11):
        # New connections every 10 seconds, so that what they leave behind would show too.
        calls = sum(execs(gateway, commands, 10, CONNECTIONS, pause_ms=10)["calls"] for _ in range(6))
        print(f"minute {minute}: {calls:.0f} calls, {gateway.resident_mib():.1f} MiB")
