"""Checkpoints, offline verification, the append-only role, retention, and what is kept out of records."""

import json
import os
import subprocess
import uuid

import independent_verifier
import psycopg
import pytest
import standardwebhooks
from e2b import Sandbox, SandboxException
from harness import STORES, Gateway
from harness.receiver import receiving
from local_provider import eventually

SECRET = "whsec_" + "c2VjcmV0" * 4


def refused_calls(gateway, count=3):
    with gateway.http(gateway.agent()) as client:
        for number in range(count):
            client.get(f"/nowhere/{number}")


@pytest.mark.parametrize("store", STORES)
def test_checkpoints_kept_outside_show_a_chain_that_was_removed(new_gateway, store, tmp_path):
    with receiving() as hook:
        hook.status = 503
        (tmp_path / "secret").write_text(SECRET)
        webhook = {"url": hook.url, "secret": {"file": tmp_path / "secret"}}
        audit = {"checkpoint_every": "1s", "checkpoint_file": "checkpoints.jsonl", "checkpoint_webhook": webhook}
        # With no admin API, the gateway's chain holds the load of its policies, that load's outcome, and the refusals.
        gateway = new_gateway(store=store, audit=audit, admin=None)
        refused_calls(gateway)
        [(chain,)] = gateway.sql("SELECT DISTINCT chain FROM audit_records WHERE decision = 'deny'")
        eventually(lambda: any(chain.encode() in post.body for post in hook.refused))
        hook.status = 200
        eventually(lambda: any(json.loads(post.body)["seq"] == 5 for post in hook.seen))
        gateway.stop()
    posted = [standardwebhooks.Webhook(SECRET).verify(post.body, post.headers) for post in hook.seen]
    (tmp_path / "posted").write_text("\ufeff" + "".join(json.dumps(one) + "\r\n" for one in posted) + '{"chain": "cut')
    assert gateway.json("audit", "verify")[0]["unsigned"] == 0

    for table in ["audit_records", "audit_checkpoints"]:
        gateway.sql(f"DELETE FROM {table} WHERE chain = '{chain}'")
    by_file = gateway.run("audit", "verify")
    (gateway.directory / "checkpoints.jsonl").unlink()
    assert gateway.run("audit", "verify").returncode == 0
    for verified in [by_file, gateway.run("audit", "verify", "--checkpoints", tmp_path / "posted")]:
        assert verified.returncode == 1 and f"{chain}, position 1: the whole chain is missing" in verified.stdout


@pytest.mark.parametrize("store", STORES)
def test_an_export_verifies_offline_and_without_sandgate(new_gateway, become, store, tmp_path):
    gateway, export = new_gateway(store=store), tmp_path / "proof.jsonl"
    become(gateway.agent())
    with Sandbox.create() as sandbox:
        sandbox.commands.run("echo 'é \u202e \x1b \U0001f600'")
    gateway.stop()
    key = gateway.cli("audit", "key").strip()
    gateway.cli("audit", "export", "--format=proof", "--out", export)
    [(records,)] = gateway.sql("SELECT count(*) FROM audit_records")

    def offline(key):
        command = [os.environ["SANDGATE_BIN"], "audit", "verify", "--export", export, "--public-key", key]
        return subprocess.run(command, cwd=tmp_path, capture_output=True).returncode

    assert independent_verifier.verify(export, key) == records > 6
    assert (offline(key), offline("ab" * 32)) == (0, 1)
    export.write_bytes(export.read_bytes().replace(b"echo", b"true"))
    assert offline(key) == 1
    pytest.raises(AssertionError, independent_verifier.verify, export, key).match("was changed")


def test_a_retired_key_verifies_by_its_public_half(new_gateway):
    gateway = new_gateway()
    refused_calls(gateway)
    gateway.stop()
    old = gateway.cli("audit", "key").strip()
    (gateway.directory / "keys").write_text(uuid.uuid4().hex)
    assert f"signed by {old}, which is not a trusted key" in gateway.run("audit", "verify").stdout
    gateway.configure(audit={"retired_keys": [old]})
    assert gateway.run("audit", "verify").returncode == 0


def test_the_gateways_role_can_only_append_and_drop_what_has_expired(tmp_path, upstream, become):
    gateway, role = Gateway(tmp_path, upstream, "postgres", audit={"retention": "1y"}), f"role_{uuid.uuid4().hex}"
    gateway.postgres.on_server(f"CREATE ROLE {role} LOGIN PASSWORD 'test'")
    assert "cannot be limited" in gateway.run("audit", "grant", "postgres").stderr
    gateway.cli("audit", "grant", role)
    gateway.cli("audit", "text-index", "on")
    gateway.sql("SELECT audit_open_month('2001-01')")
    gateway.sql("INSERT INTO audit_checkpoints VALUES ('old', '2001-01', 0, '', '', '', '')")
    url = f"postgres://{role}:test@{gateway.postgres.url.split('@')[1]}"
    gateway.configure(database=url)
    with gateway:
        become(gateway.agent())
        with Sandbox.create() as sandbox:
            assert sandbox.commands.run("echo hi").stdout == "hi\n"
        eventually(lambda: any(call["outcome"] for call in gateway.json("audit", "query", "--action=dropRecords")))
    assert "ERROR" not in gateway.log()
    [(month,)] = gateway.sql("SELECT tablename FROM pg_tables WHERE tablename LIKE 'audit_records_%'")
    [found] = gateway.json("audit", "verify")
    assert found["kept_from"] and not month.endswith("2001_01")
    assert "takes the tables' owner" in gateway.run("audit", "text-index", "off").stderr
    assert gateway.json("audit", "text-index") == [{"text_index": "on"}]

    with psycopg.connect(url, autocommit=True) as connection:
        for table in ["audit_records", month, "audit_checkpoints", "audit_retention"]:
            for change in ["DELETE FROM {}", "TRUNCATE {}", "DROP TABLE {}", "ALTER TABLE {} RENAME TO other"]:
                pytest.raises(psycopg.errors.InsufficientPrivilege, connection.execute, change.format(table))
        for change in ["audit_records SET body = ''", "policy_versions SET sources = ''"]:
            pytest.raises(psycopg.errors.InsufficientPrivilege, connection.execute, f"UPDATE {change}")
        with pytest.raises(psycopg.Error, match="that young"):
            connection.execute("SELECT audit_drop_before(to_char(now(), 'YYYY-MM'))")


def test_a_call_whose_gateway_died_has_an_unknown_outcome(new_gateway, become):
    gateway = new_gateway()
    agent = become(gateway.agent())
    running = Sandbox.create().commands.run("sleep 60", background=True)
    assert [call["state"] for call in gateway.calls(agent, action="exec")] == ["running"]
    gateway.process.kill()
    eventually(lambda: "unknown" in gateway.cli("audit", "query", "--action=exec"))
    assert running.pid and gateway.calls(agent, action="exec")[0]["outcome"] is None


def test_captured_output_is_capped_and_no_secret_is_stored_or_logged(tmp_path, upstream, become):
    gateway = Gateway(tmp_path, upstream, audit={"capture_output_bytes": 40, "redact": [r"ACME-(\d{6})"]})
    try:
        agent = become(gateway.start(env={"SANDGATE_LOG": "sandgate=trace"}).agent())
        with Sandbox.create(envs={"PLAIN": "value-from-create"}) as sandbox:
            sandbox.commands.run("echo ACME-987654 $PLAIN")
            sandbox.commands.run("printf '%030d AKIA%s tail' 0 $(echo qqqqqqqqqqqqqqqq | tr q Q)")
            sandbox.commands.run("printf '%032d %s' 0 $PLAIN")
            sandbox.commands.run("seq 100000")
            refusal = pytest.raises(SandboxException, sandbox.commands.run, "curl https://ACME-987654.test/ACME-987654")
        assert "ACME-987654" not in str(refusal.value)
        outputs = [call["outcome"]["output"] for call in gateway.settled_calls(agent, action="exec")[:4]]
    finally:
        gateway.stop()
    counting = "".join(f"{number}\n" for number in range(1, 30))
    assert outputs == ["ACME-REDACTED REDACTED\n", "0" * 30 + " ", "0" * 32 + " ", counting[:40]]
    stored = gateway.stored_text()
    assert not [
        secret for secret in ["ACME-987654", "acme-987654", "AKIAQ", "value-f", agent.token] if secret in stored
    ]


def test_output_is_not_captured_unless_asked_for(gateway, agent):
    with Sandbox.create() as sandbox:
        sandbox.commands.run("echo hi")
    assert "output" not in gateway.settled_calls(agent, action="exec")[0]["outcome"]
