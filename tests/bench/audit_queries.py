"""How a filtered first page grows with the log.

Run it as: tests/run -- python tests/bench/audit_queries.py [RECORDS]
"""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import httpx
import psycopg

SMALL = 100_000
START, DAY = 1_735_689_600_000_000, 86_400_000_000  # 2025-01-01, in microseconds
MONTHS = [(0, 31), (31, 59), (59, 90)]
TOKEN = "t" * 32
# Each filter matches the same share of either log, except those that say how many calls they match.
FILTERS = {
    "none": {},
    "agent, 1 of 200": {"agent": "spiffe://bench/7"},
    "group, 1 of 20": {"group": "group-7"},
    "person, 1 of 500": {"person": "person-7"},
    "sandbox, 50 calls": {"sandbox": "sandbox-7"},
    "provider, 1 of 3": {"provider": "account-1"},
    "action, 1 of 10": {"action": "connect"},
    "decision, 1 of 53": {"decision": "deny"},
    "rule, 1 of 265": {"rule": "rule-2"},
    "host, 1 of 400": {"host": "host-7.test"},
    "agent and decision": {"agent": "spiffe://bench/7", "decision": "deny"},
    "one day": {"since": "2025-02-01T00:00:00Z", "until": "2025-02-02T00:00:00Z"},
    "text, 1 of 100": {"text": "suite_17 "},
    "host, 0 calls": {"host": "nowhere.test"},
    "text, 0 calls": {"text": "nowhere"},
}
WITH_TEXT_INDEX = {
    "indexed text, 1 of 100": FILTERS["text, 1 of 100"],
    "indexed text, 3 calls": {"text": "tests/seldom_run"},
    "indexed text, 0 calls": FILTERS["text, 0 calls"],
}
# Two records for each call. Nothing here checks their hashes.
FILL = """
INSERT INTO {part}
SELECT 'chain', 2 * n + late, time + late, kind, id, a, p, s, x, d, terms, body, sha256(id::bytea), '' FROM (
    SELECT n, {start} + n * {step} AS time, lpad(to_hex(n), 8, '0') || '-0000-7000-8000-000000000000' AS id,
        'spiffe://bench/' || n % 200 AS agent, 'account-' || n % 3 AS provider, 'sandbox-' || n / 50 AS sandbox,
        CASE WHEN n % 10 = 0 THEN 'connect' ELSE 'exec' END AS action,
        CASE WHEN n % 53 = 0 THEN 'deny' ELSE 'allow' END AS decision,
        CASE WHEN n % 53 = 0 THEN 'rule-' || n % 5 ELSE 'own' END AS rule
    FROM generate_series({first}::bigint, {last}) AS n) AS calls,
LATERAL (VALUES
    (0, 'decision', agent, provider, sandbox, action, decision,
     concat_ws(chr(10), 'provider:' || provider, 'group:group-' || n % 20, 'person:person-' || n % 500, 'rule:' || rule,
         CASE WHEN n % 10 = 0 THEN 'host:host-' || n / 10 % 40 || '.test' END,
         CASE WHEN n % 10 = 0 THEN 'action:connect' END),
     concat('{{"id":"', id, '","time":"', to_char(to_timestamp(time / 1000000), 'YYYY-MM-DD"T"HH24:MI:SS'), '.',
         lpad((time % 1000000)::text, 6, '0'), 'Z","agent":"', agent, '","provider":"', provider, '","sandbox":"',
         sandbox, '","action":"', action, '","summary":"pytest tests/',
         CASE WHEN n = ({first} + {last}) / 2 THEN 'seldom_run' ELSE 'suite_' || n % 100 END, ' -x","decision":"',
         decision, '","policies":["', rule, '"],"policy_version":""}}')),
    (1, 'outcome', NULL, NULL, NULL, NULL, NULL, NULL,
     '{{"status":200,"exit_code":0,"duration_ms":12,"bytes_sent":100,"bytes_received":2000}}')
) AS both_records (late, kind, a, p, s, x, d, terms, body)
"""


def fill(database: psycopg.Connection[tuple[float]], records: int) -> None:
    step = MONTHS[-1][1] * DAY // (records // 2)
    database.execute("SET TIME ZONE 'UTC'; SET maintenance_work_mem = '512MB'")
    for number, (begin, end) in enumerate(MONTHS):
        part, first, last = f"month_{number}", -(-begin * DAY // step), (end * DAY - 2) // step
        database.execute(f"CREATE UNLOGGED TABLE {part} (LIKE audit_records) WITH (autovacuum_enabled = off)")
        database.execute(FILL.format(part=part, start=START, step=step, first=first, last=last))
        bounds = f"FROM ({START + begin * DAY}) TO ({START + end * DAY})"
        database.execute(f"ALTER TABLE audit_records ATTACH PARTITION {part} FOR VALUES {bounds}")
        terms = f"SELECT unnest(string_to_array(terms, chr(10))) term, time / 10000 * 10000 AS time FROM {part}"
        database.execute(f"CREATE UNLOGGED TABLE {part}_terms (LIKE audit_terms) WITH (autovacuum_enabled = off)")
        database.execute(f"INSERT INTO {part}_terms {terms}")
        database.execute(f"ALTER TABLE audit_terms ATTACH PARTITION {part}_terms FOR VALUES {bounds}")
    database.execute("ANALYZE audit_records, audit_terms")


def first_page(api: httpx.Client, database: psycopg.Connection[tuple[float]], query: dict[str, str]) -> list[float]:
    """Milliseconds for the whole request, and of Postgres's CPU time, which other load disturbs less."""
    others = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"

    def cpu() -> dict[float, int]:
        return {pid: int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for (pid,) in database.execute(others)}

    before, began = cpu(), time.perf_counter()
    api.get("/v1/audit/calls", params=query).raise_for_status()
    whole = 1000 * (time.perf_counter() - began)
    return [whole, sum(used - before.get(pid, 0) for pid, used in cpu().items()) / 1e6]


def medians(
    api: httpx.Client, database: psycopg.Connection[tuple[float]], filters: dict[str, dict[str, str]]
) -> dict[str, list[float]]:
    times = {}
    for label, query in filters.items():
        runs = [first_page(api, database, query) for _ in range(1 if label == "text, 0 calls" else 7)]
        times[label] = [statistics.median(column) for column in zip(*runs, strict=True)]
    return times


def peak_mib(process: subprocess.Popen[bytes]) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def measure(records: int, directory: Path) -> dict[str, list[float]]:
    server, name = os.environ["SANDGATE_TEST_POSTGRES"], f"bench_{uuid.uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        for setting in ["max_parallel_workers_per_gather", "max_parallel_maintenance_workers"]:
            connection.execute(f"ALTER DATABASE {name} SET {setting} = 0")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        admin, url = f"127.0.0.1:{listener.getsockname()[1]}", f"{server.rsplit('/', 1)[0]}/{name}"
    (directory / "key").write_text(TOKEN)
    (directory / "sandgate.toml").write_text(f"""
        listen = "127.0.0.1:0"
        database = "{url}"
        keys = {{ file = "key" }}
        identity.ca = {{ trust_domain = "bench", dir = "ca" }}
        providers.e2b = {{ api_url = "http://{admin}", sandbox_url = "http://{admin}", api_key = {{ file = "key" }} }}
        admin = {{ listen = "{admin}", tokens.bench = {{ value = {{ file = "key" }}, groups = ["admin"] }} }}
    """)
    command = [os.environ["SANDGATE_BIN"], "--config", str(directory / "sandgate.toml")]
    subprocess.run([*command, "audit", "query"], check=True, stdout=subprocess.DEVNULL)
    database: psycopg.Connection[tuple[float]] = psycopg.connect(url, autocommit=True)
    fill(database, records)
    api = httpx.Client(base_url=f"http://{admin}", headers={"Authorization": f"Bearer {TOKEN}"}, timeout=600)
    with subprocess.Popen([*command, "serve"], stderr=subprocess.PIPE) as gateway, api, database:
        try:
            assert gateway.stderr and any(b"ready" in line for line in gateway.stderr)
            times = medians(api, database, FILTERS)
            began = time.monotonic()
            subprocess.run([*command, "audit", "text-index", "on"], check=True, stdout=subprocess.DEVNULL)
            print(f"Indexing the text of {records:,} records took {time.monotonic() - began:.0f} s")
            times |= medians(api, database, WITH_TEXT_INDEX)
            before = peak_mib(gateway)
            with api.stream("GET", "/v1/audit/exports/jsonl", params={"since": "2025-03-30T00:00:00Z"}) as export:
                calls = sum(chunk.count(b"\n") for chunk in export.iter_bytes())
            print(f"Exporting {calls:,} calls took peak memory from {before:.0f} to {peak_mib(gateway):.0f} MiB")
            return times
        finally:
            gateway.terminate()


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        small, large = (measure(size, Path(directory)) for size in (SMALL, int((sys.argv[1:] or ["10000000"])[0])))
    print("| Filter | Request, ms | Ratio | Postgres CPU, ms | Ratio |\n|---|---|---|---|---|")
    for label in small:
        cells = (f"{a:,.1f} → {b:,.1f} | {b / a:.1f}" for a, b in zip(small[label], large[label], strict=True))
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
