"""Faults under load. The invariant is read from the provider's side: every call that arrived did so once and has a
durable allow record, and the chains verify. SANDGATE_FAULTS=100 makes the long run."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from harness import free_port
from harness.faults import rigged
from harness.stores import OwnServer
from local_provider import eventually

FAULTS = int(os.environ.get("SANDGATE_FAULTS", 5))
LIMITS = [{"spool_mib": 1}, {"spool_for": "3s"}]


@pytest.fixture
def own_server(monkeypatch):
    with OwnServer(free_port()) as server:
        monkeypatch.setenv("SANDGATE_TEST_POSTGRES", server.url)
        yield server


@pytest.fixture
def rig(request, tmp_path, upstream):
    with rigged(tmp_path, upstream, **getattr(request, "param", {})) as rig:
        yield rig


@pytest.mark.timeout(1200)
def test_killing_the_gateway(rig):
    [gateway] = rig.gateways
    with rig.under_load() as chance:
        for _ in range(FAULTS):
            time.sleep(chance.random() / 5)
            gateway.process.kill()
            gateway.process.wait()
            gateway.start()


def test_killing_one_of_two_replicas_while_policies_reload(rig):
    rig.gateways.append(other := rig.gateways[0].replica().start())
    with rig.under_load():
        (other.directory / "policies/own.cedar").write_text(
            '@id("new") forbid (principal in Group::"x", action, resource);'
        )
        eventually(lambda: "loaded new policies" in other.log())
        other.process.kill()


@pytest.mark.timeout(1200)
def test_losing_postgres_and_its_replies_to_commits(rig):
    with rig.under_load() as chance:
        for _ in range(FAULTS):
            rig.wire.swallow.set()
            eventually(lambda: not rig.wire.swallow.is_set())
            rig.makes_progress()
        rig.wire.cut.set()
        time.sleep(1 + chance.random())
        rig.wire.cut.clear()


def test_restarting_postgres_and_filling_its_disk(own_server, rig):
    [gateway] = rig.gateways
    with rig.under_load():
        for mode in ["fast", "immediate"]:
            own_server.restart(mode)
            rig.makes_progress()
        own_server.run("! cat /dev/zero >filler")
        eventually(lambda: not gateway.is_ready())
        assert "No space left on device" in gateway.log()
        own_server.run("rm filler")


@pytest.mark.parametrize("rig", [{"tls": True}], indirect=True)
def test_rotating_the_authority_and_the_certificate_fails_no_call(rig):
    [gateway] = rig.gateways
    with rig.under_load(impatient=False):
        for _ in range(2):
            before = rig.certificate()
            gateway.cli(
                "agents", "cert", "spiffe://corp.test/gateway", "--host=127.0.0.1", "--out", gateway.directory / "tls"
            )
            gateway.cli("ca", "rotate", "--notice", "1h")
            eventually(lambda before=before: rig.certificate() != before)
    assert len(rig.ran) == next(rig.numbers)


def test_a_provider_that_hangs_drops_resets_and_refuses(rig):
    with rig.under_load(["fine"] * 4 + ["hang", "drop", "reset", "429", "500"]):
        eventually(lambda: len({line.split()[-1] for line in rig.provider.seen}) == 6)
    for call in rig.gateways[0].settled_calls(action="exec"):
        if call["summary"].endswith(("hang", "drop", "reset")):
            assert call["outcome"]["error"] and call["outcome"]["exit_code"] is None


@pytest.mark.parametrize("rig", [{"limits": {"calls_per_agent": 2}}], indirect=True)
def test_an_agent_past_its_share_gets_429_and_others_go_on(rig):
    [gateway] = rig.gateways
    other = gateway.agent()
    with ThreadPoolExecutor() as pool, httpx.Client(trust_env=False) as client:
        for _ in range(2):
            pool.submit(rig.exec, client, gateway, "hang")
        eventually(lambda: len(rig.provider.seen) == 2)
        refused = client.get(f"{gateway.url}/health", headers=rig.headers)
        assert client.post(f"{gateway.url}/nowhere", headers={"X-API-Key": other.token}).status_code == 403
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    eventually(lambda: rig.exec(httpx.Client(trust_env=False), gateway) or rig.ran)


@pytest.mark.parametrize("rig", [{"audit": {"on_outage": "spool"}}], indirect=True)
def test_spooled_records_survive_a_kill_and_reach_postgres_once(rig):
    [gateway] = rig.gateways
    with rig.under_load():
        for kill in [False, True]:
            rig.wire.cut.set()
            for _ in range(5):
                rig.makes_progress()
            assert gateway.is_ready()
            if kill:
                gateway.process.kill()
                gateway.process.wait()
            rig.wire.cut.clear()
            if kill:
                gateway.start()


@pytest.mark.parametrize("rig", [{"audit": {"on_outage": "spool"} | limit} for limit in LIMITS], indirect=True)
def test_calls_are_refused_past_the_spools_size_or_the_registrys_age(rig):
    [gateway] = rig.gateways
    with rig.under_load(["x" * 20_000]):
        rig.wire.cut.set()
        eventually(lambda: not gateway.is_ready())
        with gateway.http() as client:
            assert client.get("/health", headers=rig.headers).status_code == 503
        rig.wire.cut.clear()
