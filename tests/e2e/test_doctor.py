"""`sandgate doctor`, on accounts that are sound and on accounts that are not."""

import json
import sys

import local_provider
import pytest
from further import drivers
from further.base import HIDDEN, world
from further.docker import Docker
from harness import internet
from harness.docker_engine import IMAGE
from local_provider import KEY

WORK = ["credentials", "create", "exec", "files", "stdin", "refusal", "firewall", "replies", "delete"]
APIS = ["daytona v2", "daytona v0", "e2b", "modal v2", "modal v1"]
FURTHER = [it for it in drivers() if it.action == "exec" and it.kind not in ("docker", "sandbox-agent")]


def doctor(gateway, *flags):
    """Each row by its check, for each account and API. Also checks the exit code, and that no row names a host."""
    done, found = gateway.run("doctor", "--json", *flags), {}
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert rows and done.returncode == (0 if all(row["ok"] for row in rows) else 1), done.stderr
    assert not any(private in done.stdout for private in (KEY, HIDDEN, "127.0.0.1", ".test"))
    for row in rows:
        found.setdefault(f"{row['provider']} {row['api']}".strip(), {})[row["check"]] = row
    return found


def others(rows, checks, result="ok"):
    return {check: rows.get(check) for check in checks if rows.get(check, {}).get("result") != result}


def test_every_api_is_tried_behind_the_proxy_and_the_guard(tmp_path):
    def policies(*_):
        rule = '@id("site") permit (principal, action == Action::"connect", resource in Allowlist::"site");'
        return {"own.cedar": rule, "allowlists.toml": 'site.hosts = ["127.0.0.1"]'}

    with internet.world(tmp_path, policies, guard={"mode": "enforce"}) as net:
        net.gateway.agent()
        found = doctor(net.gateway, f"--probe=http://files.test:{net.plain.server_port}/")
        # Modal's two snapshots stay.
        assert list(found) == APIS and len(net.provider.roots()) == 2
    for api, rows in found.items():
        assert others(rows, [*WORK, "grants", "proxy", "guard", "dns", "granted", "fork", "narrow"]) == {}, api
        assert rows["paused"]["result"] == ("skipped" if "modal" in api else "ok"), rows["paused"]
        assert "reported a command" in rows["guard"]["detail"]


def test_a_failure_names_its_cause_and_the_setting(new_gateway, tmp_path):
    permit_all = '@id("all") permit (principal, action in [Action::"exec", Action::"writeFile"], resource);'
    with local_provider.running(tmp_path, "--no-isolation") as unwalled:
        gateway = new_gateway(unwalled, policies={"own.cedar": permit_all, "packs.toml": "packs = []"})
        wrong = others(doctor(gateway, "--provider=e2b")["e2b"], WORK)
        assert list(wrong) == ["refusal", "firewall"] and "packs.toml" in wrong["refusal"]["advice"]
        with unwalled.switched("daytona-low-tier"):
            refused = doctor(gateway, "--provider=daytona", "--api=v0")["daytona v0"]["create"]
        assert "Network access is restricted" in refused["detail"] and "options.v0_plan" in refused["advice"]
        (gateway.directory / "provider.key").write_text("revoked")
        assert ["api_key" in rows["credentials"]["advice"] for rows in doctor(gateway).values()] == [True] * 5
    assert "api_url" in doctor(gateway, "--provider=e2b")["e2b"]["create"]["advice"]
    assert "no [providers.other]" in gateway.run("doctor", "--provider=other").stderr
    gateway.stop()
    assert gateway.json("audit", "verify")[0]["unsigned"] == 0


def test_a_real_docker_engine(tmp_path):
    with world(Docker, tmp_path) as it:
        before = it.provider.engine.containers()
        rows = doctor(it.gateway, f"--template={IMAGE}")["docker"]
        assert others(rows, WORK).keys() == {"firewall"} and "--probe" in rows["firewall"]["detail"], rows
        assert it.provider.engine.containers() == before


@pytest.mark.parametrize("driver", FURTHER, ids=lambda driver: driver.kind)
def test_a_server_that_only_says_yes_is_found_out(tmp_path, monkeypatch, driver):
    """These stand-ins run nothing: here every command succeeds, curl too, and every file has the same text."""
    monkeypatch.setattr(sys.modules[driver.__module__], "OUTPUT", "answer:42\nended:0\n")
    with world(driver, tmp_path) as it:
        (rows,) = doctor(it.gateway).values()
    assert others(rows, ["create", "exec", "replies", "delete"]) == {}
    assert rows["firewall"]["result"] == ("gap" if "network" in driver.account.get("accept_gaps", []) else "failed")
    assert ("cannot write a file" if driver.kind == "google" else "read back differs") in rows["files"]["detail"]
