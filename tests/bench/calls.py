"""Exec calls through each stack, interleaved and repeated."""

import statistics
import subprocess
import time
from pathlib import Path

import psycopg
from load import CONNECTIONS, execs, report
from stacks import Bench, Stack

# Connections, and each one's pause between calls in milliseconds.
SHAPES = {"full": (CONNECTIONS, 0), "lone": (1, 0), "paced": (10, 10)}


def commit_microseconds(database: str) -> float:
    with psycopg.connect(database, autocommit=True) as store:
        store.execute("CREATE TABLE IF NOT EXISTS bare (n int)")
        times = []
        for _ in range(1000):
            began = time.perf_counter()
            store.execute("INSERT INTO bare VALUES (1)", prepare=True)
            times.append((time.perf_counter() - began) * 1e6)
    return statistics.median(times)


def compare(bench: Bench, commands: Path, seconds: int, rounds: int) -> None:
    small, large = bench.sandgate("sandgate", 10, 10), bench.sandgate("sandgate_large", 10_000, 100_000)
    direct, nginx, opa = bench.direct(small), bench.plain_nginx(small), bench.nginx_and_opa(small)
    stacks, commits = [direct, nginx, opa, small, large], []
    runs: dict[tuple[str, str], list[dict[str, float]]] = {}
    for _ in range(rounds):
        for shape, (connections, pause) in SHAPES.items():
            for stack in stacks:
                length = seconds if shape == "full" else 2
                runs.setdefault((stack.name, shape), []).append(execs(stack, commands, length, connections, pause))
        commits.append(commit_microseconds(small.database))

    def median(stack: Stack, shape: str, figure: str) -> float:
        return statistics.median(run[figure] for run in runs[stack.name, shape])

    def total(stack: Stack, figure: str) -> int:
        return int(sum(run[figure] for shape in SHAPES for run in runs[stack.name, shape]))

    print(
        f"{'stack':16}{'calls/s':>9}{'CPU µs':>8}{'MiB':>6}{'lone p50':>10}{'paced p50':>11}{'p99 µs':>8}{'not 2xx':>9}"
    )
    for stack in stacks:
        full = f"{median(stack, 'full', 'rate'):9.0f}{median(stack, 'full', 'cpu'):8.0f}{stack.resident_mib():6.0f}"
        paced = f"{median(stack, 'paced', 'p50'):11.0f}{median(stack, 'paced', 'p99'):8.0f}"
        print(f"{stack.name:16}{full}{median(stack, 'lone', 'p50'):10.0f}{paced}{total(stack, 'errors'):9}")

    with psycopg.connect(small.database) as store:
        [(recorded, allowed)] = store.execute(
            "SELECT count(*), count(*) FILTER (WHERE decision = 'allow') FROM audit_records WHERE action = 'exec'"
        )
        [(stored,)] = store.execute(
            "SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE relkind = 'r' AND relname LIKE 'audit%'"
        )
    # wrk does not count the calls that are under way when it stops.
    calls, unfinished = total(small, "calls"), rounds * sum(connections for connections, _ in SHAPES.values())
    print(f"\n{calls} calls, {recorded} records, {allowed} of them allowed, {stored / recorded:.0f} bytes a call")
    if not calls <= recorded <= calls + unfinished:
        raise SystemExit("the records do not match the calls")

    def each(stack: Stack, shape: str = "full", figure: str = "rate") -> list[float]:
        return [run[figure] for run in runs[stack.name, shape]]

    added = [ours - bare for ours, bare in zip(each(small, "lone", "p50"), each(direct, "lone", "p50"), strict=True)]
    print(f"the gateway's own CPU for a call: {median(small, 'full', 'own cpu'):.0f} µs")
    report("throughput against nginx + OPA", each(small), each(opa), "4")
    report("throughput against nginx", each(small), each(nginx), "0.33")
    report(f"added p50 against a bare commit of {statistics.median(commits):.0f} µs", added, commits, "at most 1.5")
    report("large fleet against small", each(large), each(small), "0.8")


def with_text_index(bench: Bench, commands: Path, seconds: int, rounds: int) -> None:
    plain, indexed = bench.sandgate("plain", 10, 10), bench.sandgate("indexed", 10, 10)
    subprocess.run([*bench.cli("indexed"), "audit", "text-index", "on"], check=True, capture_output=True)
    runs = [[execs(stack, commands, seconds, CONNECTIONS) for stack in (indexed, plain)] for _ in range(rounds)]
    for figure in ("rate", "p99"):
        ours, theirs = ([run[figure] for run in column] for column in zip(*runs, strict=True))
        report(f"{figure} with the text index, against none", ours, theirs, "none")
