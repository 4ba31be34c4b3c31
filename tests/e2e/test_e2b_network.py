"""The rules that E2B's firewall is sent, read from the provider's side."""

import json

import pytest
from e2b import Sandbox, SandboxException
from e2b_code_interpreter import Sandbox as Interpreter
from local_provider import eventually

CLOSED = {"denyOut": ["0.0.0.0/0"]}
GRANT = """@id("granted")
permit (principal in Group::"online", action == Action::"connect", resource in Allowlist::"granted");"""


def granting(*hosts):
    return {"own.cedar": GRANT, "allowlists.toml": f"[granted]\nhosts = {json.dumps(hosts)}"}


def updates(upstream, sandbox):
    path = f"/sandboxes/{sandbox.sandbox_id}/network"
    return [json.loads(entry["body"]) for entry in upstream.journal() if entry["path"] == path]


def created(upstream):
    return json.loads([entry for entry in upstream.journal() if entry["path"] == "/v2/sandboxes"][-1]["body"])


def test_with_no_grant_the_network_is_off_whatever_the_agent_asks(gateway, upstream, agent):
    with Sandbox.create(allow_internet_access=True) as sandbox:
        assert created(upstream)["network"] == CLOSED | {"allowOut": [], "allowPublicTraffic": False}
        assert "allow_internet_access" not in created(upstream)
        sandbox.update_network({})
    assert updates(upstream, sandbox) == [CLOSED | {"allowOut": []}]
    assert [call["network"] for call in gateway.calls(agent)[:2]] == [CLOSED | {"allowOut": []}] * 2


def test_an_agent_narrows_and_never_widens_also_after_resume_and_fork(new_gateway, upstream, become):
    gateway = new_gateway(policies=granting("*.a.test", "10.1.0.0/16"), providers={"e2b": {"accept_gaps": ["dns"]}})
    become(gateway.agent("--group", "online"))
    with Sandbox.create() as sandbox:
        assert created(upstream)["network"]["allowOut"] == ["*.a.test", "10.1.0.0/16"]
        for wider in ["a.test", "b.test", "10.0.0.0/8"]:
            with pytest.raises(SandboxException, match="outside this agent's network allowlists"):
                sandbox.update_network({"allow_out": [wider], "deny_out": ["0.0.0.0/0"]})
        with pytest.raises(SandboxException, match="way around"):
            sandbox.update_network({"egress_proxy": {"address": "proxy.test:1080"}})
        sandbox.update_network({"allow_out": ["X.a.test."], "deny_out": ["0.0.0.0/0"]})
        sandbox.pause()
        Sandbox.connect(sandbox.sandbox_id)
        [fork] = sandbox.fork()
        fork.kill()
    narrowed = CLOSED | {"allowOut": ["x.a.test"]}
    assert (updates(upstream, sandbox), updates(upstream, fork)) == ([narrowed] * 2, [narrowed])


def test_a_rule_that_e2b_cannot_express_is_refused_unless_its_gap_is_accepted(new_gateway, upstream, become):
    gateway = new_gateway(policies=granting("a.test:443"))
    become(gateway.agent("--group", "online"))
    for gap, accepted in [("ports", ["ports"]), ("dns", ["ports", "dns"])]:
        with pytest.raises(SandboxException, match=rf'accept_gaps = \["{gap}"\]'):
            Sandbox.create()
        Sandbox.create(allow_internet_access=False).kill()
        gateway.stop()
        gateway.configure(providers={"e2b": {"accept_gaps": accepted}})
        gateway.start()
    Sandbox.create().kill()
    assert created(upstream)["network"]["allowOut"] == ["a.test"]


def test_narrowing_a_policy_updates_running_sandboxes_or_reports_them(new_gateway, upstream, become):
    gateway = new_gateway(policies=granting("10.1.0.0/16", "10.2.0.0/16"))
    agent, lists = become(gateway.agent("--group", "online")), gateway.directory / "policies/allowlists.toml"
    with Sandbox.create() as sandbox:
        lists.write_text(granting("10.2.0.0/16")["allowlists.toml"])
        assert eventually(lambda: updates(upstream, sandbox)) == [CLOSED | {"allowOut": ["10.2.0.0/16"]}]
        assert gateway.calls(agent)[-1]["policies"] == ["sandgate.policy-narrowed"]

        lists.write_text(granting("10.2.0.0/16:443")["allowlists.toml"])
        too_wide = eventually(lambda: gateway.json("agents", "show", agent.id)[0]["sandboxes"][0]["too_wide"])
        assert "cannot limit a host to a port" in too_wide
        eventually(lambda: "can still reach more than policy grants" in gateway.log())
        [alert] = eventually(lambda: gateway.json("alerts", "list"))
        assert (alert["rule"], alert["sandbox"]) == ("sandgate.firewall-too-wide", sandbox.sandbox_id)


@pytest.mark.parametrize("resumes_by_itself", [True, False])
def test_a_paused_sandbox_gets_narrower_rules_before_anything_runs(new_gateway, upstream, become, resumes_by_itself):
    gateway = new_gateway(policies=granting("10.1.0.0/16", "10.2.0.0/16"))
    agent = become(gateway.agent("--group", "online"))
    with Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": resumes_by_itself}) as sandbox:
        sandbox.pause()
        (gateway.directory / "policies/allowlists.toml").write_text(granting("10.2.0.0/16")["allowlists.toml"])

        def shown():
            return gateway.json("agents", "show", agent.id)[0]["sandboxes"][0]

        eventually(lambda: shown()["allowed_hosts"] == ["10.2.0.0/16"])
        assert not shown().get("too_wide")
        before = len(upstream.journal())
        if not resumes_by_itself:
            pytest.raises(SandboxException, sandbox.commands.run, "true")
            assert sandbox.get_info().state == "paused"
            sandbox.connect()
        for _ in range(2):
            sandbox.commands.run("true")
        steps = [entry["path"].split("/")[-1] for entry in upstream.journal()[before:]]
        assert [step for step in steps if step in ("network", "Start")] == ["network", "Start", "Start"]
        assert sandbox.get_info().network["allow_out"] == ["10.2.0.0/16"]


def test_no_program_of_the_agents_gets_a_real_token_unless_that_is_accepted(new_gateway, upstream, become):
    account = {"accept_gaps": None, "options": {"interpreter_templates": "other, mine"}}
    agent = become((gateway := new_gateway(providers={"e2b": account})).agent())
    with Interpreter.create() as stock, Interpreter.create("mine") as listed, Interpreter.create("base") as bare:
        assert stock.run_code("6 * 7").text == listed.run_code("6 * 7").text == "42"
        before = len(upstream.journal())
        pytest.raises(SandboxException, bare.run_code, "1").match(
            "interpreter_templates does not list the template base"
        )
        with gateway.http(agent) as client:
            reply = client.get("/", headers={"E2b-Sandbox-Id": bare.sandbox_id, "E2b-Sandbox-Port": "8000"})
        assert 'accept_gaps = ["token"]' in reply.json()["message"] and upstream.journal()[before:] == []
