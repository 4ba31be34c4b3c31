"""The log's life, as docs/archive.md and docs/backup.md tell it: with SeaweedFS, DuckDB and pg_dump."""

import json
import os
import re
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import duckdb
import independent_verifier
import pytest
from harness import Gateway
from harness.storage import ACCESS_KEY, SECRET_KEY, seaweedfs
from local_provider import eventually, system_program

MANUAL = (Path(__file__).parents[2] / "docs/archive.md").read_text()


def with_an_old_month(directory, upstream, archive):
    """A gateway that refused three calls 400 days ago, and has stopped."""
    gateway = Gateway(directory, upstream, "postgres")
    library = subprocess.check_output([system_program("faketime"), "-m", "now", "printenv", "LD_PRELOAD"], text=True)
    gateway.start(env={"LD_PRELOAD": library.strip(), "FAKETIME": "-400d", "FAKETIME_DONT_FAKE_MONOTONIC": "1"})
    try:
        with gateway.http(gateway.agent()) as client:
            for name in ["one", "Lovelace", "three"]:
                client.get(f"/nowhere/{name}")
    finally:
        gateway.stop()
    gateway.configure(audit={"archive": archive, "retention": "90d"})
    return gateway


def refusals(gateway, *flags):
    return {call["summary"]: call["id"] for call in gateway.json("audit", "query", "--decision=deny", *flags)}


def wait_for_retention(gateway):
    with gateway:
        eventually(lambda: gateway.json("audit", "verify")[0]["kept_from"])


def test_retention_waits_for_the_bucket_and_its_months_are_still_searched_proved_and_erased(tmp_path, upstream):
    (tmp_path / "storage").mkdir()
    (tmp_path / "secret").write_text("wrong")
    with seaweedfs(tmp_path / "storage") as endpoint:
        keys = {"access_key": ACCESS_KEY, "secret_key": {"file": "secret"}}
        gateway = with_an_old_month(tmp_path, upstream, {"location": "s3://logs/sandgate", "endpoint": endpoint} | keys)
        before = refusals(gateway)
        with gateway:
            eventually(lambda: "the archive's storage failed" in gateway.log())
        assert refusals(gateway) == before and len(before) == 3

        (tmp_path / "secret").write_text(SECRET_KEY)
        wait_for_retention(gateway)
        assert refusals(gateway) == {} and refusals(gateway, "--since=2y") == before
        [named] = [before[summary] for summary in before if "Lovelace" in summary]
        assert gateway.json("audit", "erase", named, "--reason=request 7")[0]["in_archive"] == 1
        assert refusals(gateway, f"--id={named}") == {"ERASED": named}
        assert "Lovelace" not in gateway.cli("audit", "export", "--since=2y")
        verified = gateway.cli("audit", "verify", "--archive")
        assert re.search("The log is whole.*was erased on.*request 7", verified, re.S)

        gateway.cli("audit", "export", "--format=proof", "--since=2y", "--until=1y", "--out", tmp_path / "proof")
        key = gateway.cli("audit", "key").strip()
        [found] = gateway.json("audit", "verify", "--export", tmp_path / "proof", "--public-key", key)
        assert independent_verifier.verify(tmp_path / "proof", key) == found["records"] > 3
        assert SECRET_KEY not in gateway.stored_text()


def test_a_hold_keeps_a_month_and_the_manuals_queries_read_a_folder(tmp_path, upstream, monkeypatch):
    gateway = with_an_old_month(tmp_path, upstream, {"location": "archive"})
    assert gateway.json("audit", "hold", "case-17", "--since=2y")[0]["name"] == "case-17"
    with gateway:
        eventually(lambda: gateway.sql("SELECT 1 FROM audit_notices"))
    [month] = gateway.json("audit", "archive")
    held = gateway.run("audit", "erase", next(iter(refusals(gateway).values())), "--reason=none")
    assert "under the hold case-17" in held.stderr and len(refusals(gateway)) == 3

    monkeypatch.chdir(tmp_path)
    view, *queries = re.search(r"### DuckDB.*?```sql\n(.*?);\n```", MANUAL, re.S)[1].split(";\n")
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as engine:
        engine.execute(view)
        assert engine.execute("SELECT count(*) FROM audit").fetchall() == [(month["records"],)]
        [(_, _, refused)], found = [engine.execute(query).fetchall() for query in queries]
    assert refused == 3 and "registerAgent" in [row[1] for row in found]

    assert gateway.json("audit", "hold", "case-17", "--release") == []
    wait_for_retention(gateway)
    next((tmp_path / "archive/records").glob("*/*")).unlink()
    damaged = gateway.run("audit", "verify", "--archive")
    assert damaged.returncode == 1 and "is missing" in damaged.stdout


@pytest.mark.parametrize("is_forwarded", [False, True])
def test_a_restore_is_no_tampering_and_names_the_agents_that_it_may_have_let_go(tmp_path, upstream, is_forwarded):
    gateway = Gateway(tmp_path, upstream, "postgres", audit={"checkpoint_file": "checkpoints.jsonl"})
    stopped, other, programs = gateway.agent(), gateway.agent(), Path(os.environ["SANDGATE_TEST_POSTGRES_BIN"])
    gateway.cli("audit", "text-index", "on")
    backup = datetime.now(UTC).isoformat()
    subprocess.check_call([programs / "pg_dump", "--format=custom", "--file", tmp_path / "dump", gateway.postgres.url])
    gateway.cli("agents", "suspend", stopped.id)
    gateway.cli("audit", "export", "--out", tmp_path / "siem.jsonl")
    gateway.postgres.on_server(f"DROP DATABASE {gateway.postgres.name} WITH (FORCE)")
    gateway.postgres.on_server(f"CREATE DATABASE {gateway.postgres.name}")
    subprocess.check_call([programs / "pg_restore", "--dbname", gateway.postgres.url, tmp_path / "dump"])
    assert "sandgate audit restored" in gateway.run("audit", "verify").stdout
    assert gateway.json("audit", "text-index") == [{"text_index": "on"}]

    flags = [f"--backup={backup}", "--reason=a lost disk", *[f"--forwarded={tmp_path}/siem.jsonl"] * is_forwarded]
    named = {agent["id"] for agent in gateway.json("audit", "restored", *flags)}
    assert named == ({stopped.id} if is_forwarded else {stopped.id, other.id})
    found = json.loads(gateway.cli("audit", "verify", "--json"))
    assert found["lost"] == 4 and found["restores"][0]["reason"] == "a lost disk"
