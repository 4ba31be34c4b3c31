"""One set of policy files and one set of scenarios, through every provider's SDK: equal decisions and records."""

import itertools
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from harness import STORES, Gateway
from harness.drivers import DRIVERS, DaytonaV2, Modal
from local_provider import eventually, run_js

RULES = """
@id("no-blocked") @reason("it is blocked here") @advice("Use allowed instead.")
forbid (principal, action == Action::"exec", resource) when { context.program == "blocked" };
@id("no-vault")
forbid (principal, action in [Action::"readFile", Action::"writeFile", Action::"deleteFile", Action::"listFiles"],
        resource)
when { context.path like "/tmp/vault*" };
@id("no-debug")
forbid (principal, action == Action::"exec", resource) when { context.env_names.contains("DEBUG") };
"""
OWN = ["own-sandbox"]
# Each step, with what it returns and the record that it leaves: action, summary, decision, policies and exit code.
STEPS = [
    (("run", "echo out; exit 3"), (3, "out\n"), ("exec", "echo out; exit 3", "allow", OWN, 3)),
    (("run", "true && blocked"), None, ("exec", "true && blocked", "deny", ["no-blocked"], None)),
    (("run", "echo $(/bin/blocked)"), None, ("exec", "echo $(/bin/blocked)", "deny", ["no-blocked"], None)),
    (("run", "$(cat name)"), None, ("exec", "$(cat name)", "deny", ["unreadable-command"], None)),
    (("run", "cat vault", {"cwd": "/tmp"}), None, ("exec", "cat vault", "deny", ["no-vault"], None)),
    (("run", "env", {"env": {"DEBUG": "1"}}), None, ("exec", "env", "deny", ["no-debug"], None)),
    (("run", "curl https://unlisted.test"), None, ("exec", "curl https://unlisted.test", "deny", [], None)),
    (("write", "/tmp/note", "text"), ..., ("writeFile", "/tmp/note", "allow", OWN, None)),
    (("read", "/tmp/note"), "text", ("readFile", "/tmp/note", "allow", OWN, None)),
    (("list", "/tmp"), ..., ("listFiles", "/tmp", "allow", OWN, None)),
    (("remove", "/tmp/note"), ..., ("deleteFile", "/tmp/note", "allow", OWN, None)),
    (("write", "/tmp/vault", "text"), None, ("writeFile", "/tmp/vault", "deny", ["no-vault"], None)),
    (("read", "/tmp/a/../vault"), None, ("readFile", "/tmp/a/../vault", "deny", ["no-vault"], None)),
    (("list", "/tmp/vault"), None, ("listFiles", "/tmp/vault", "deny", ["no-vault"], None)),
    (("remove", "/tmp/vault"), None, ("deleteFile", "/tmp/vault", "deny", ["no-vault"], None)),
]


@pytest.fixture(params=DRIVERS)
def driver(request):
    return request.param


@pytest.fixture(scope="module", params=STORES)
def gateway(request, tmp_path_factory, upstream):
    with Gateway(tmp_path_factory.mktemp("gateway"), upstream, request.param, {"own.cedar": RULES}) as gateway:
        yield gateway


def records(gateway, agent):
    """What was done. SDKs differ in how often they look at things, and Modal's sends a file's contents separately."""

    def essence(call):
        code = (call["outcome"] or {}).get("exit_code") if call["action"] == "exec" else None
        return call["action"], call["summary"], call["decision"], call["policies"], code

    done = (essence(call) for call in gateway.settled_calls(agent) if call["action"] != "inspect")
    return [record for record, _ in itertools.groupby(done)]


@pytest.mark.quick
def test_decisions_and_records_are_the_same(gateway, upstream, agent, driver):
    refusals = []
    with driver() as box:
        for (verb, *arguments), returned, (_, _, decision, _, _) in STEPS:
            options = arguments.pop() if isinstance(arguments[-1], dict) else {}
            if decision == "allow":
                result = getattr(box, verb)(*arguments, **options)
                assert returned in (..., result)
                continue
            before = len(upstream.journal())
            with pytest.raises(driver.refusal) as refusal:
                getattr(box, verb)(*arguments, **options)
            assert upstream.journal()[before:] == []
            refusals.append(str(refusal.value))

    create, *steps, delete = records(gateway, agent)
    assert steps == [record for _, _, record in STEPS]
    assert (create[0], create[2:4], delete[0]) == ("createSandbox", ("allow", ["create-sandbox"]), "deleteSandbox")
    # One record for each refusal also shows that no SDK tried again.
    for call, refusal in zip(gateway.calls(agent, decision="deny"), refusals, strict=True):
        assert call["id"] in refusal and (call["provider"], call["sandbox"]) == (driver.kind, box.id)
    assert "it is blocked here" in refusals[0] and "Use allowed instead." in refusals[0]


@pytest.mark.parametrize("kind", ["e2b", "daytona", "modal"])
def test_the_javascript_sdks_agree(gateway, agent, kind):
    result = run_js("conformance.js", agent.env | {"PROVIDER": kind})
    refusals = result.pop("refusals")
    assert result == {"exitCode": 3, "read": "text"}
    assert records(gateway, agent)[1:-1] == [STEPS[step][2] for step in (0, 1, 7, 8, 11)]
    for call, refusal in zip(gateway.calls(agent, decision="deny"), refusals, strict=True):
        assert call["id"] in refusal


@pytest.mark.quick
def test_lines_typed_at_a_shell_are_decided(upstream, agent, driver):
    marker = uuid.uuid4().hex
    with driver() as box:
        send = box.shell()
        send("cd /tmp; echo typed > proof\n")
        eventually(lambda: box.run("cat /tmp/proof") == (0, "typed\n"))
        with pytest.raises(driver.refusal, match="no-vault"):
            send(f"cat vault {marker}\n")
    assert marker not in json.dumps(upstream.journal())


@pytest.mark.quick
def test_an_agent_sees_and_reaches_only_its_own(gateway, become, driver):
    owner, other = gateway.agent(), gateway.agent()
    become(owner)
    with driver() as box:
        assert driver.visible() == [box.id]
        become(other)
        assert driver.visible() == []
        with pytest.raises(driver.refusal, match="audit id"):
            driver.intrude(box.id)
        become(owner)
        assert box.run("true") == (0, "")


def test_suspending_the_agent_stops_tokens_that_it_already_holds(gateway, agent, driver):
    with driver() as box:
        box.run("true")
        gateway.cli("agents", "suspend", agent.id, "--reason", "test")

        def is_refused():
            try:
                return not box.run("true")
            except driver.refusal as refusal:
                return "suspended" in str(refusal)

        eventually(is_refused)
        gateway.cli("agents", "resume", agent.id)


def test_a_wider_network_is_refused(agent, driver):
    with pytest.raises(driver.refusal, match="wider.test is outside"):
        driver(only=["wider.test"])


def test_the_kill_switch_ends_the_agents_sandboxes(gateway, agent, driver):
    box = driver()
    gateway.cli("agents", "suspend", agent.id, "--kill-sandboxes")
    (kill,) = gateway.settled_calls(agent, action="deleteSandbox")
    assert (kill["sandbox"], kill["policies"], kill["outcome"].get("error")) == (box.id, ["sandgate.kill-switch"], None)


def test_dev_serves_every_sdk(tmp_path):
    work = "from harness.drivers import *\nfor it in DRIVERS:\n with it() as box: print(box.run('exit 3')[0])"
    dev = [os.environ["SANDGATE_BIN"], "dev", "--dir", tmp_path, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(dev, stdout=subprocess.PIPE) as process:
        try:
            assert b"ready" in process.stdout.readline()
            script = ["sh", "-c", '. "$0/env" && "$1" -c "$2"', tmp_path, sys.executable, work]
            assert subprocess.check_output(script, cwd=Path(__file__).parent).split() == [b"3"] * len(DRIVERS)
        finally:
            process.terminate()
            process.communicate()


@pytest.mark.parametrize("driver", [DaytonaV2, Modal])
def test_the_sdk_waits_as_long_as_a_quota_says_and_tries_again(new_gateway, become, driver):
    gateway = new_gateway(quotas={"each": {"live_sandboxes": 1}})
    agent = become(gateway.agent())
    with gateway.http(agent) as client:
        assert client.post("/v2/sandboxes", json={"templateID": "base", "timeout": 6}).is_success
    with driver():
        creates = gateway.calls(agent, action="createSandbox", provider=driver.kind)
    assert (creates[0]["decision"], creates[-1]["decision"]) == ("deny", "allow") and len(creates) <= 4
