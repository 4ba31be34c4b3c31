"""One set of policy files and scenarios, through the real client of each provider in further/."""

import contextlib
import hashlib
from urllib.parse import quote

import pytest
from further import drivers
from further.base import CONTENT, EXIT_CODE, HIDDEN, OUTPUT, world
from local_provider import KEY, eventually

LINE = "echo out; exit 3"
OWN = ["own-sandbox"]
# What every stand-in prints and reads counts as a finding, for the agents of one group.
SCREENING = {
    "policies": {
        "mask.cedar": '@id("mask") @mode("mask") '
        'forbid (principal in Group::"screened", action == Action::"disclose", resource);'
    },
    "screening": {"patterns": {"word": r"(out)(?:\n|\\n)|(?:^|\x00)(text)(?:$|\n|\x00)"}},
}


def for_those_with(*abilities):
    chosen = [driver for driver in drivers() if any(getattr(driver, name, None) for name in abilities)]
    return pytest.mark.parametrize("driver", chosen, ids=lambda driver: driver.__name__)


@pytest.fixture(scope="module")
def worlds(request, tmp_path_factory):
    """Each driver's world, with an agent that has a sandbox there. Started on first use."""
    started = {}

    def start(driver):
        if driver not in started:
            manager = world(driver, tmp_path_factory.mktemp(driver.kind), **SCREENING)
            it = manager.__enter__()
            request.addfinalizer(lambda: manager.__exit__(None, None, None))
            it.owner, it.other = it.client(), it.client()
            it.box = it.owner.create() if hasattr(driver, "create") else None
            it.owner.run(it.box, LINE)
            started[driver] = it
        return started[driver]

    return start


@pytest.fixture
def it(worlds, driver):
    it = worlds(driver)
    yield it
    assert KEY.encode() not in it.told() and HIDDEN.encode() not in it.told()
    assert not any(client.agent.token in str(seen) for seen in it.provider.seen for client in (it.owner, it.other))


def last_record(it, client, action):
    return it.gateway.settled_calls(client.agent, action=action)[-1]


def refused(it, client, action, work, *arguments):
    """The record of a call that the client raises its own error for, and of which the provider hears nothing."""
    before = len(it.provider.seen)
    with pytest.raises(client.refusal) as refusal:
        work(*arguments)
    assert [str(seen) for seen in it.provider.seen[before:] if not client.only_prepares(seen)] == []
    record = it.gateway.calls(client.agent, decision="deny")[-1]
    assert record["id"] in str(refusal.value) and record["provider"] == client.kind
    assert action in (None, record["action"])
    return record


@for_those_with("run")
def test_an_allowed_command_arrives_with_the_providers_key(it, driver):
    before = len(it.provider.seen)
    assert it.owner.run(it.box, LINE) == (EXIT_CODE, OUTPUT)
    assert any(KEY in str(seen) for seen in it.provider.seen[before:])
    record = last_record(it, it.owner, driver.action)
    assert LINE in record["summary"] and (record["decision"], record["policies"]) == ("allow", OWN)
    assert record["outcome"].get("exit_code") == (EXIT_CODE if driver.records_exit_code else None)
    assert record["sandbox"].startswith(it.box or "")


@for_those_with("run")
def test_a_forbidden_command_never_arrives(it, driver):
    record = refused(it, it.owner, driver.action, it.owner.run, it.box, "true && blocked")
    assert record["policies"] == ["no-blocked" if driver.action == "exec" else "no-blocked-code"]
    assert not any("blocked" in str(seen) for seen in it.provider.seen)


@for_those_with("run")
def test_a_refusal_can_be_a_command_that_failed(it, driver):
    if driver.kind == "sprites":
        # It is one in either style, which this driver raises for.
        assert "126" in str(pytest.raises(driver.refusal, it.owner.run, it.box, "blocked").value)
        return
    client = it.client(it.gateway.agent("--refusals=result"))
    box = client.create() if it.box else None
    if driver.is_shared:
        client = it.owner
        it.gateway.cli("agents", "register", client.agent.id, "--refusals=result")
    try:
        code, said = eventually(lambda: failed_run(client, box))
    finally:
        if driver.is_shared:
            it.gateway.cli("agents", "register", client.agent.id, "--refusals=error")
    record = it.gateway.calls(client.agent, decision="deny")[-1]
    assert code == 126 and "it is blocked here" in said and record["id"] in said
    assert not any("blocked" in str(seen) for seen in it.provider.seen)
    assert client.run(box, LINE) == (EXIT_CODE, OUTPUT)


def failed_run(client, box):
    """None until the gateway has heard of the agent's style."""
    with contextlib.suppress(client.refusal):
        return client.run(box, "true && blocked")


@for_those_with("write")
def test_files_are_decided_by_path(it, driver):
    note, vault = f"{driver.directory}note", f"{driver.directory}vault"
    it.owner.write(it.box, note, CONTENT)
    assert it.owner.read(it.box, note) == CONTENT
    for action, work, more in [("writeFile", it.owner.write, [CONTENT]), ("readFile", it.owner.read, [])]:
        record = last_record(it, it.owner, action)
        assert (record["summary"], record["decision"], record["policies"]) == (note, "allow", OWN)
        record = refused(it, it.owner, action, work, it.box, vault, *more)
        assert (record["summary"], record["policies"]) == (vault, ["no-vault"])


@pytest.fixture
def screened(it):
    """The owner, since some accounts are one sandbox."""
    path = f"/v1/agents/{quote(it.owner.agent.id, safe='')}"
    assert it.gateway.admin_api("PUT", path, json={"owner": "team", "groups": ["screened"]})
    yield it.owner
    assert it.gateway.admin_api("PUT", path, json={"owner": "team", "groups": []})


@for_those_with("run")
def test_output_and_files_are_screened_and_a_write_is_hashed(it, driver, screened):
    me, box = screened, it.box
    # A socket that is open already takes a moment to follow the agent's new group.
    eventually(lambda: me.run(box, LINE) == (EXIT_CODE, "***\n"))
    if getattr(driver, "write", None):
        me.write(box, f"{driver.directory}note", CONTENT)
        assert me.read(box, f"{driver.directory}note") == "****"
        eventually(lambda: it.gateway.calls(me.agent, text=hashlib.sha256(CONTENT.encode()).hexdigest()))


@for_those_with("create", "is_shared")
def test_another_agents_sandbox_is_refused(it, driver):
    """By its id in the audit log, since a name that an agent chose means another sandbox to another agent."""
    box = it.box and last_record(it, it.owner, driver.action)["sandbox"]
    assert refused(it, it.other, None, it.other.run, box, LINE)["policies"] == []


@for_those_with("visible")
def test_an_agent_lists_only_its_own(it, driver):
    assert it.box in it.owner.visible() and it.other.visible() == []


@for_those_with("allowed_hosts")
def test_the_providers_firewall_gets_the_agents_grants(it, driver):
    assert driver.allowed_hosts(it.provider) == ["a.test", "b.test"]


@for_those_with("delete")
def test_a_delete_arrives_and_is_recorded(it, driver):
    box = it.owner.create()
    before = len(it.provider.seen)
    it.owner.delete(box)
    record = last_record(it, it.owner, "deleteSandbox")
    assert record["sandbox"].startswith(box) and (record["policies"], record["outcome"].get("error")) == (OWN, None)
    assert it.provider.seen[before:]


@for_those_with("delete")
def test_the_kill_switch_ends_the_agents_sandboxes(it, driver):
    client = it.client()
    box = client.create()
    before = len(it.provider.seen)
    it.gateway.cli("agents", "suspend", client.agent.id, "--kill-sandboxes")
    record = last_record(it, client, "deleteSandbox")
    assert record["sandbox"].startswith(box) and record["policies"] == ["sandgate.kill-switch"]
    assert record["outcome"].get("error") is None and it.provider.seen[before:]

    def is_refused():
        with pytest.raises(Exception) as refusal:
            client.create()
        return isinstance(refusal.value, client.refusal) and "suspended" in str(refusal.value)

    eventually(is_refused)
