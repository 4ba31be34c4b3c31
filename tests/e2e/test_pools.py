"""Warm pools: what is handed over, to whom, and what is left to the provider."""

import re
from concurrent.futures import ThreadPoolExecutor

import e2b
import pytest
from harness import STORES, Gateway
from harness.drivers import DRIVERS, DaytonaV2, E2b, Modal, daytona_client
from harness.internet import world
from harness.pools import POOL_AGENT, pools_for, ready, records, restart_with
from local_provider import KEY, eventually, run_js

E2B_POOL = {"provider": "e2b", "agent": POOL_AGENT, "size": 1}


def policies(plain, _):
    rules = """@id("online")
               permit (principal in Group::"online", action == Action::"connect", resource in Allowlist::"a");
               @id("overseer") permit (principal in Group::"overseer", action, resource is Sandbox);"""
    return {"own.cedar": rules, "allowlists.toml": f'a.hosts = ["files.test", "127.0.0.1:{plain}"]'}


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    with world(tmp_path_factory.mktemp("pools"), policies) as net:
        restart_with(net.gateway, pools_for(net.gateway))
        yield net


@pytest.fixture
def waiting(net):
    """The ids of the sandboxes in the pools, once each is full."""
    return eventually(lambda: len(ids := ready(net.gateway)) == len(DRIVERS) and ids)


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_ready_sandbox_becomes_one_agents_with_that_agents_network(net, waiting, become, driver):
    gateway, agent = net.gateway, become(net.gateway.agent("--group", "online"))
    assert driver.visible() == []
    with driver() as box:
        assert box.id in waiting and driver.visible() == [box.id]
        box.write("/tmp/fetch", f"curl -sSf http://files.test:{net.plain.server_port}")
        assert box.run("sh /tmp/fetch") == (0, "hello")
        assert gateway.calls(agent, action="createSandbox")[0]["outcome"]["sandbox"] == box.id
        assert (
            records(gateway)[box.id]["owner"] == agent.id and "files.test" in records(gateway)[box.id]["allowed_hosts"]
        )
        become(gateway.agent())
        pytest.raises(driver.refusal, driver.intrude, box.id)
        eventually(lambda: len(ready(gateway) - waiting) == 1)


@pytest.mark.parametrize("driver", DRIVERS)
def test_the_provider_is_told_the_new_owners_rules_before_the_reply(new_gateway, become, upstream, driver):
    rule = '@id("a") permit (principal in Group::"online", action == Action::"connect", resource in Allowlist::"a");'
    files = {"own.cedar": rule, "allowlists.toml": 'a.hosts = ["files.test"]'}
    gateway = new_gateway(policies=files, providers={"e2b": {"accept_gaps": ["dns"]}})
    restart_with(gateway, {"only": pools_for(gateway)[driver.__name__]})
    waiting = eventually(lambda: ready(gateway))
    become(gateway.agent("--group", "online"))
    before = len(upstream.journal())
    with driver() as box:
        told = [entry["path"] for entry in upstream.journal()[before:] if "files.test" in str(entry["body"])]
    assert box.id in waiting and len(told) == 1 and re.search("network|OutboundPolicy", told[0])


@pytest.mark.parametrize("kind", ["e2b", "daytona"])
def test_the_javascript_sdks_are_answered_from_the_pool(net, waiting, kind):
    agent = net.gateway.agent()
    assert run_js("conformance.js", agent.env | {"PROVIDER": kind})["read"] == "text"
    assert net.gateway.calls(agent, action="createSandbox")[0]["outcome"]["sandbox"] in waiting


def test_no_policy_opens_a_waiting_sandbox(net, waiting, become):
    become(net.gateway.agent("--group", "overseer"))
    with net.gateway.http(net.gateway.agent("--group", "overseer")) as client, E2b() as other:
        assert client.get(f"/sandboxes/{other.id}").is_success
        replies = [client.get(f"/sandboxes/{id}").text for id in ready(net.gateway) | waiting - {other.id}]
    assert all("was made through this gateway" in reply for reply in replies)


@pytest.mark.parametrize("asked", [{"envs": {"A": "b"}}, {"metadata": {"a": "b"}}, {"timeout": 1801}])
def test_what_e2b_cannot_change_later_is_left_to_it(net, waiting, become, asked):
    become(net.gateway.agent())
    with e2b.Sandbox.create(**asked) as sandbox:
        assert sandbox.sandbox_id not in waiting


@pytest.mark.parametrize("asked", [{"cpu": 2}, {"env": {"A": "b"}}, {"workdir": "/tmp"}, {"name": "mine"}])
def test_what_modal_cannot_change_later_is_left_to_it(net, waiting, become, asked):
    become(net.gateway.agent())
    with Modal(**asked) as box:
        assert box.id not in waiting


def test_lifetimes_and_labels_are_the_new_owners(net, waiting, become):
    become(net.gateway.agent())
    with daytona_client() as client:
        daytona = client.v2.create(labels={"a": "b"}, lifecycle_policy={"timeout_seconds": 4})
        daytona.refresh_data()
        assert daytona.labels == {"a": "b"}
    first, second = Modal(timeout=10, tags={"a": "b"}), e2b.Sandbox.create(timeout=2)
    assert first.box.get_tags() == {"a": "b"} and {daytona.id, first.id, second.sandbox_id} < waiting
    assert first.box.poll() is None
    eventually(lambda: not E2b.visible() and not DaytonaV2.visible() and not Modal.visible())


def test_a_create_that_policy_refuses_takes_nothing(net, waiting, become):
    become(net.gateway.agent("--template", "another"))
    pytest.raises(e2b.SandboxException, E2b).match("approved-templates")
    assert ready(net.gateway) == waiting


@pytest.mark.parametrize("store", STORES)
def test_replicas_share_a_pool_and_hand_each_sandbox_out_once(new_gateway, store):
    gateway = new_gateway(store=store)
    restart_with(gateway, {"base": E2B_POOL | {"size": 4}})
    with gateway.replica() as other:
        waiting = eventually(lambda: len(ids := ready(gateway)) == 4 and ids)

        def create(call):
            with call[0].http(call[1]) as client:
                return client.post("/v2/sandboxes", json={"templateID": "base"}).json()["sandboxID"]

        calls = [(replica, gateway.agent()) for replica in [gateway, other] * 4]
        with ThreadPoolExecutor(8) as threads:
            made = list(threads.map(create, calls))
        assert len(set(made)) == 8 and waiting < set(made)
        assert [records(gateway)[id]["owner"] for id in made] == [agent.id for _, agent in calls]
        eventually(lambda: len(ready(gateway)) == 4)
        assert len(records(gateway)) == 12

        gateway.stop()
        [create((other, calls[0][1])) for _ in range(4)]
        eventually(lambda: (len(records(gateway)), len(ready(gateway))) == (16, 4))


def test_an_old_sandbox_is_replaced(new_gateway):
    gateway = new_gateway()
    restart_with(gateway, {"base": E2B_POOL | {"max_age": "3s"}})
    (old,) = eventually(lambda: ready(gateway))
    eventually(lambda: old not in records(gateway) and ready(gateway))
    assert gateway.calls(sandbox=old, action="deleteSandbox")[0]["policies"] == ["sandgate.expired"]


def test_a_sandbox_that_died_in_the_pool_is_not_handed_over(new_gateway, upstream, become):
    gateway = new_gateway()
    restart_with(gateway, {"base": E2B_POOL})
    (dead,) = eventually(lambda: ready(gateway))
    assert e2b.Sandbox.kill(dead, api_key=KEY, api_url=upstream.urls["e2b"])
    become(gateway.agent())
    with E2b() as box:
        assert box.id != dead and box.run("echo new") == (0, "new\n")
    eventually(lambda: dead not in records(gateway))


def test_a_pool_that_policy_refuses_says_why(new_gateway):
    gateway = new_gateway()
    restart_with(gateway, {"base": E2B_POOL | {"agent": POOL_AGENT + "-unknown"}})
    eventually(lambda: "cannot fill a pool: the agent" in gateway.log())
    assert records(gateway) == {}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"provider": "other"}, "there is no [providers.other]"),
        ({"agent": "pool"}, "agent"),
        ({"size": 1001}, "at most 1000"),
        ({"max_age": "0s"}, "from 1s to 24h"),
        ({"options": {"cpus": 2}}, 'no option "cpus"'),
        ({"provider": "daytona", "options": {"api": "v1"}}, '"v0" or "v2"'),
        ({"provider": "modal", "template": "python:3.12", "options": {"app": "a"}}, "an image's id"),
    ],
)
def test_a_wrong_pool_is_refused_at_once(tmp_path, upstream, change, cause):
    done = Gateway(tmp_path, upstream, pools={"wrong": E2B_POOL | change}).run("config", "check")
    assert done.returncode == 2 and "[pools.wrong]" in done.stderr and cause in done.stderr


def test_a_pool_is_held_to_its_agents_quota_and_the_charge_moves_with_the_sandbox(new_gateway, become):
    gateway = new_gateway(quotas={"each": {"live_sandboxes": 1}})
    restart_with(gateway, {"base": E2B_POOL | {"size": 2}})
    eventually(lambda: "cannot fill a pool" in gateway.log())
    (first,) = eventually(lambda: ready(gateway))
    with gateway.http(gateway.agent()) as client:
        assert client.post("/v2/sandboxes", json={"templateID": "base"}).json()["sandboxID"] == first
        eventually(lambda: ready(gateway))
        assert client.post("/v2/sandboxes", json={"templateID": "base"}).status_code == 429
