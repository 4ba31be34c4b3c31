"""What a long history and heavy searches cost other calls: tests/run -- pytest -s tests/e2e/bench_history.py"""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median, quantiles

import httpx
import psycopg
import pytest
from harness.faults import Provider, rigged
from harness.receiver import receiving
from local_provider import eventually

pytestmark = pytest.mark.timeout(900)
ROUNDS = 3
NOW = "(extract(epoch FROM now()) * 1e6)::bigint"
UNDRAINED = "SELECT 1 FROM chain_progress WHERE alive_until = 0 AND drained_at <> 0"


def direct(gateway, **settings):
    gateway.configure(database=gateway.postgres.url, **settings)


def times(work, count):
    began = (time.perf_counter() for _ in range(count))
    return [(work(), time.perf_counter() - start)[1] for start in began]


def report(what, small, large, unit):
    print(f"\n{what}: {median(large) / median(small):.2f}x ({median(small):.1f} to {median(large):.1f} {unit})")


def test_creates_under_a_shared_budget(tmp_path, upstream, monkeypatch):
    numbers, answer = itertools.count(), Provider.answer
    prices = {kind: {"cpu_hour": 0.05} for kind in ["e2b", "daytona", "modal"]}
    budget = {"quotas": {"all": {"shared": True, "usd_per_month": 1e9}}, "prices": prices}
    with rigged(tmp_path, upstream, direct, **budget) as rig, rig.gateways[0].http(rig.gateways[0].agent()) as client:
        [gateway], medians, vacuumed = rig.gateways, [], []
        fresh = lambda self, status, _: answer(self, status, b'{"sandboxID": "s%d"}' % next(numbers))  # noqa: E731
        monkeypatch.setattr(Provider, "answer", fresh)
        for first, last in [(1, 30_000), (30_001, 300_000)]:
            gateway.sql(f"""INSERT INTO usage SELECT n::text, 'all', 'e2b', n::text, false, 1, 1, 0, 0.05,
                            {NOW} - 20000000, {NOW} - 10000000 FROM generate_series({first}, {last}) n""")
            while gateway.sql("SELECT 1 FROM usage WHERE NOT live AND provider <> '' LIMIT 1"):
                time.sleep(1)
            create = lambda: client.post("/v2/sandboxes", json={"templateID": "base"}).raise_for_status()  # noqa: E731
            medians.append([1000 * median(times(create, 30)) for _ in range(ROUNDS)])
            with psycopg.connect(gateway.postgres.url, autocommit=True) as connection:
                connection.execute("VACUUM ANALYZE usage")
            vacuumed.append([1000 * median(times(create, 30)) for _ in range(ROUNDS)])
    report("A create at 300,000 ended sandboxes, against 30,000", *medians, "ms")
    report("The same once Postgres has vacuumed", *vacuumed, "ms")


def test_the_idle_forwarder(tmp_path, upstream):
    with receiving() as siem, rigged(tmp_path, upstream, direct, audit={"forward": {"url": siem.url}}) as rig:
        [gateway], shares = rig.gateways, []

        def share():
            backends = gateway.sql("SELECT pid FROM pg_stat_activity WHERE datname = current_database()")

            def busy():
                for (pid,) in backends:
                    with contextlib.suppress(OSError):
                        yield pid, int(Path(f"/proc/{pid}/schedstat").read_text().split()[0])

            before = dict(busy())
            time.sleep(4)
            return sum(now - before[pid] for pid, now in busy()) / 4e7

        for first, last in [(1, 2_000), (2_001, 20_000)]:
            chains = f"SELECT n::text, '2020-01', 0 FROM generate_series({first}, {last}) n"
            gateway.sql(f"INSERT INTO chain_progress {chains}")
            eventually(lambda: not gateway.sql(UNDRAINED))
            shares.append([share() for _ in range(ROUNDS)])
    report("Postgres, idle, at 20,000 chains, against 2,000", *shares, "% of a core")


@pytest.mark.parametrize("readers", [2, 1])
def test_execs_beside_ten_searches(tmp_path, upstream, readers):
    rigging = rigged(tmp_path, upstream, lambda gateway: direct(gateway, store={"readers": readers}))
    with rigging as rig, rig.gateways[0].http() as client, ThreadPoolExecutor(10) as pool:
        [gateway], alone, beside = rig.gateways, [], []
        rig.exec(client, gateway)
        gateway.sql("""INSERT INTO audit_records SELECT 'copy', n, time + n, kind, n::text, agent, provider, sandbox,
                       action, decision, terms, body, hash, tag
                       FROM audit_records, generate_series(1, 200000) n WHERE action = 'exec'""")
        gateway.sql("ANALYZE audit_records")

        def search(done):
            while not done.is_set():
                with contextlib.suppress(httpx.TransportError):
                    gateway.admin_api("GET", "/v1/audit/calls", params={"text": "nowhere to be found"})

        for _, (results, count) in itertools.product(range(ROUNDS), [(alone, 0), (beside, 10)]):
            done = threading.Event()
            searches = [pool.submit(search, done) for _ in range(count)]
            results.append(1000 * quantiles(times(lambda: rig.exec(client, gateway), 400), n=100)[-1])
            done.set()
            [each.result() for each in searches]
    report(f"An exec's p99 beside ten searches on {readers} connections, against alone", alone, beside, "ms")
