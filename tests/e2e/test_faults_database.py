"""Postgres as it is really run. With -s, each outage prints how long the gateway took to come back."""

import contextlib
import json
import os
import re
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import psycopg
import pytest
from harness import Gateway, free_port
from harness.faults import rigged
from harness.gateway import ADMIN_TOKEN
from harness.receiver import receiving
from harness.stores import OwnServer
from local_provider import eventually, system_program

END_SESSIONS = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{}'"


def comes_back(rig, after):
    print(f"Back {rig.makes_progress():.1f} s after {after}")


def test_a_read_only_spell(tmp_path, upstream):
    with rigged(tmp_path, upstream) as rig, rig.under_load():
        [gateway], database = rig.gateways, rig.gateways[0].postgres
        database.on_server(f"ALTER DATABASE {database.name} SET default_transaction_read_only = on")
        database.on_server(END_SESSIONS.format(database.name))
        eventually(lambda: "read-only transaction" in gateway.log())
        assert gateway.run("audit", "query").returncode == 0
        database.on_server(f"ALTER DATABASE {database.name} RESET default_transaction_read_only")
        comes_back(rig, "a read-only spell")


def test_connections_that_go_silent_hold_up_no_call_no_change_and_no_forwarding(tmp_path, upstream):
    with receiving() as siem, rigged(tmp_path, upstream, audit={"forward": {"url": siem.url}}) as rig:
        with rig.under_load():
            rig.wire.epoch += 1
            comes_back(rig, "every connection went silent")
            with rig.gateways[0].http(rig.gateways[0].agent()) as client:
                eventually(lambda: "does not know the route" in client.post("/nowhere").text)
        eventually(lambda: any(f'"{rig.ran[-1]}"'.encode() in post.body for post in siem.seen))


@pytest.mark.parametrize("way", ["its name moves", "the URL has both"])
def test_a_standby_is_promoted(tmp_path, upstream, monkeypatch, way):
    with OwnServer(first := free_port()) as server:
        monkeypatch.setenv("SANDGATE_TEST_POSTGRES", server.url)
        second = free_port()
        server.run(f"pg_basebackup -h 127.0.0.1 -p {first} -U postgres -D standby -R -c fast -X none --no-sync")
        server.run(f"pg_ctl start -D standby --log /dev/null --options '-h 127.0.0.1 -p {second} -k /mnt'")
        server.run("echo \"synchronous_standby_names = '*'\" >>data/postgresql.conf && pg_ctl reload")

        def prepare(gateway):
            standby = gateway.postgres.url.replace(f":{first}/", f":{second}/")
            if way == "the URL has both":
                both = standby.replace(f":{second}/", f":{second},127.0.0.1:{first}/")
                gateway.configure(database=f"{both}?target_session_attrs=read-write")
            gateway.configure(store={"replica": standby})

        with rigged(tmp_path, upstream, prepare) as rig, rig.under_load():
            [gateway] = rig.gateways
            # The old primary comes back as a standby, and its name still leads to it for a while.
            server.run("pg_ctl stop --mode fast && touch data/standby.signal")
            server.run(f"pg_ctl start --log /dev/null --options '{server.options}'")
            eventually(lambda: "the audit store is down" in gateway.log())
            time.sleep(1)
            server.run("pg_ctl promote -D standby")
            rig.wire.target = ("127.0.0.1", second)
            comes_back(rig, f"a failover where {way}")


@pytest.mark.parametrize("source", [{"file": "url"}, {"command": ["cat", "url"]}])
def test_the_password_is_rotated(tmp_path, upstream, source):
    role = f"role_{uuid.uuid4().hex}"

    def set_password(gateway, password):
        gateway.postgres.on_server(f"ALTER ROLE {role} PASSWORD '{password}'")
        (tmp_path / "url").write_text(re.sub("//.*@", f"//{role}:{password}@", gateway.postgres.url))

    def prepare(gateway):
        gateway.postgres.on_server(f"CREATE ROLE {role} LOGIN SUPERUSER")
        set_password(gateway, "first-password")
        gateway.configure(database=source)

    with rigged(tmp_path, upstream, prepare) as rig, rig.under_load():
        [gateway] = rig.gateways
        set_password(gateway, "second-password")
        gateway.postgres.on_server(END_SESSIONS.format(gateway.postgres.name))
        comes_back(rig, "a new password")
    assert "-password" not in gateway.log()


@contextlib.contextmanager
def pgbouncer(directory, url, mode):
    """Gives the URL of the same database through it."""
    server, port = urlsplit(url), free_port()
    (config := directory / "pgbouncer.ini").write_text(f"""[databases]
* = host={server.hostname} port={server.port} user={server.username} password={server.password}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = {mode}
""")
    user = ["--user", "nobody"] if os.geteuid() == 0 else []
    with subprocess.Popen([system_program("pgbouncer"), "--quiet", *user, config]) as process:
        try:
            yield url.replace(f":{server.port}/", f":{port}/")
        finally:
            process.kill()


def test_pgbouncer_works_in_session_mode_and_is_refused_in_any_other(tmp_path, upstream):
    with contextlib.ExitStack() as running:

        def through(gateway, mode):
            gateway.configure(database=running.enter_context(pgbouncer(tmp_path, gateway.postgres.url, mode)))

        with rigged(tmp_path, upstream, lambda gateway: through(gateway, "session")) as rig, rig.under_load():
            [gateway] = rig.gateways
        through(gateway, "transaction")
        refused = gateway.run("serve")
        assert refused.returncode == 2 and "pool_mode = session" in refused.stderr, refused.stderr


def test_a_database_that_is_late_is_waited_for_and_a_role_with_too_few_connections_is_refused(tmp_path, upstream):
    with rigged(tmp_path, upstream) as rig:
        [gateway] = rig.gateways
        gateway.stop()
        rig.wire.cut.set()
        gateway.start(wait=False)
        eventually(lambda: "for the database" in gateway.log())
        rig.wire.cut.clear()
        eventually(gateway.is_ready)
        gateway.stop()

    role = f"role_{uuid.uuid4().hex}"
    gateway.postgres.on_server(f"CREATE ROLE {role} LOGIN PASSWORD 'p' CONNECTION LIMIT 2")
    gateway.configure(database=gateway.postgres.url)
    gateway.cli("audit", "grant", role)
    gateway.configure(database=re.sub("//.*@", f"//{role}:p@", gateway.postgres.url))
    assert "Raise its CONNECTION LIMIT" in gateway.run("serve").stderr


def test_searches_have_their_own_few_connections_and_end_when_their_caller_leaves(tmp_path, upstream):
    with rigged(tmp_path, upstream) as rig, rig.under_load():
        [gateway] = rig.gateways
        url, headers = f"http://{gateway.settings['admin']['listen']}", {"Authorization": f"Bearer {ADMIN_TOKEN}"}
        stuck = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'"
        # While the gateway signs nothing only a verification reads this table, so a lock makes a search that lasts.
        with psycopg.connect(gateway.postgres.url) as lock, ThreadPoolExecutor(12) as pool:
            lock.execute("LOCK audit_checkpoints")
            search = {"url": f"{url}/v1/audit/verification", "headers": headers, "timeout": 6, "trust_env": False}
            searches = [pool.submit(httpx.get, **search) for _ in range(12)]
            eventually(lambda: gateway.sql(stuck) == [(2,)])
            rig.makes_progress()
            assert all(isinstance(each.exception(), httpx.ReadTimeout) for each in searches)
            eventually(lambda: gateway.sql(stuck) == [(0,)])


def test_calls_go_on_while_the_text_index_waits_for_a_long_search(tmp_path, upstream):
    with rigged(tmp_path, upstream) as rig, rig.under_load(), ThreadPoolExecutor() as pool:
        [gateway] = rig.gateways
        assert gateway.json("audit", "text-index", "on") == [{"text_index": "on"}]
        with psycopg.connect(gateway.postgres.url) as search:
            search.execute("SELECT count(*) FROM audit_records")
            dropping = pool.submit(gateway.json, "audit", "text-index", "off")
            eventually(lambda: gateway.sql("SELECT 1 FROM audit_records WHERE body LIKE '%\"summary\":\"off\"%'"))
            for _ in range(3):
                rig.makes_progress()
            assert not dropping.done()
        assert dropping.result() == [{"text_index": "off"}]


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_a_start_with_the_clock_far_ahead_drops_nothing(tmp_path, upstream, store):
    gateway = Gateway(tmp_path, upstream, store, audit={"retention": "30d"}, admin=None)
    gateway.agent()
    before = gateway.sql("SELECT id FROM audit_records")
    library = subprocess.check_output([system_program("faketime"), "-m", "now", "printenv", "LD_PRELOAD"], text=True)
    gateway.start(env={"LD_PRELOAD": library.strip(), "FAKETIME": "+400d", "FAKETIME_DONT_FAKE_MONOTONIC": "1"})
    time.sleep(2)
    gateway.stop()
    assert f"{time.gmtime(time.time() + 400 * 86400).tm_year}-" in gateway.log()
    assert before and set(before) <= set(gateway.sql("SELECT id FROM audit_records"))
    assert json.loads(gateway.cli("audit", "verify", "--json"))["kept_from"] is None
