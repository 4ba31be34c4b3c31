"""`refusals = "result"`: a refused command is one that exited 126, however the SDKs run it. Under the guard."""

import asyncio
import json
import os

import e2b
import e2b_code_interpreter
import pytest
from daytona import v0
from harness.drivers import DRIVERS, DaytonaV0, DaytonaV2, E2b, Modal
from harness.internet import world
from local_provider import eventually

RULES = """
@id("no-blocked") @reason("it is blocked here") @advice("Use allowed instead.")
forbid (principal, action == Action::"exec", resource) when { context.program == "blocked" };
@id("no-blocked-code") @advice("Use allowed instead.")
forbid (principal, action == Action::"runCode", resource) when { context.code like "*blocked*" };
@id("ask-first") @approval("admin")
forbid (principal, action == Action::"exec", resource) when { context.program == "uname" };
"""
ADVICE = "Use allowed instead."


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    settings = {"store": "postgres", "guard": {"mode": "enforce"}, "refusals": "result"}
    with world(tmp_path_factory.mktemp("results"), lambda *_: {"own.cedar": RULES}, **settings) as net:
        yield net.gateway
        assert "touch ran; blocked" not in (net.provider.directory / "journal").read_text()


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_refused_command_exits_126_and_is_on_record_as_denied(gateway, agent, driver):
    with driver() as box:
        code, said = box.run("touch ran; blocked")
        (record,) = gateway.calls(agent, decision="deny")
        assert code == 126 and ADVICE in said and record["id"] in said and record["outcome"] is None
        code, said = box.run("uname")
        assert code == 126 and "approv" in said
        assert box.run("test -e ran")[0] == 1


def test_an_agent_can_keep_errors_and_anothers_sandbox_is_always_one(gateway, become):
    become(gateway.agent("--refusals=error"))
    with E2b() as box, pytest.raises(e2b.SandboxException, match=ADVICE) as raised:
        stranger = {"Authorization": f"Bearer {gateway.agent().token}"}
        with DaytonaV0() as other, gateway.http() as client:
            reply = client.post(
                f"/daytona/v0/toolbox/{other.id}/process/execute", json={"command": "ls"}, headers=stranger
            )
        assert reply.status_code == 403
        box.run("blocked")
    assert not isinstance(raised.value, e2b.CommandExitException)


def test_e2b_in_the_background_and_in_code(agent):
    with e2b_code_interpreter.Sandbox.create() as box:
        handle = box.commands.run("blocked", background=True, stdin=True)
        box.commands.send_stdin(handle.pid, "for nobody")
        with pytest.raises(e2b.CommandExitException, match=ADVICE):
            handle.wait()
        assert not handle.kill()
        error = box.run_code("blocked()").error
        assert error.name == "PermissionError" and ADVICE in error.value


def test_daytona_v0_in_a_session_and_in_code(agent):
    with DaytonaV0() as box:
        process, said = box.box.process, []
        process.create_session("s")
        done = process.execute_session_command("s", v0.SessionExecuteRequest(command="blocked"))
        assert done.exit_code == 126 and ADVICE in done.stderr
        command = process.execute_session_command(
            "s", v0.SessionExecuteRequest(command="blocked", run_async=True)
        ).cmd_id
        process.send_session_command_input("s", command, "for nobody")
        assert process.get_session_command("s", command).exit_code == 126
        asyncio.run(process.get_session_command_logs_async("s", command, pytest.fail, said.append))
        assert "".join(said) == process.get_session_command_logs("s", command).stderr and ADVICE in "".join(said)
        assert ADVICE in process.code_run("blocked()").result
        assert ADVICE in box.box.code_interpreter.run_code("blocked()").error.value


def test_daytona_v2_in_the_background_and_in_code(agent):
    with DaytonaV2() as box:
        process = box.box.process.start("blocked", stdin="open")
        process.write_stdin("for nobody")
        assert process.wait().exit_code == 126 and ADVICE in str(process.logs())
        assert ADVICE in box.box.interpreter.run("blocked()").error.value


def test_another_replica_knows_the_reason(gateway, agent):
    with DaytonaV0() as box, gateway.replica(egress={"listen": "127.0.0.1:0"}) as other, other.http() as client:
        box.box.process.create_session("s")
        started = box.box.process.execute_session_command(
            "s", v0.SessionExecuteRequest(command="blocked", run_async=True)
        )
        path = f"/daytona/v0/toolbox/{box.id}/process/session/s/command/{started.cmd_id}/logs"
        assert ADVICE in client.get(path, headers={"Authorization": f"Bearer {agent.token}"}).json()["stderr"]


def test_modal_with_input(agent):
    with Modal() as box:
        process = box.box.exec("blocked")
        process.stdin.write("for nobody")
        process.stdin.write_eof()
        process.stdin.drain()
        assert process.wait() == 126 and ADVICE in process.stderr.read()


def test_an_agent_tries_a_line_without_running_it(gateway, agent):
    def may(*arguments):
        done = gateway.run("may", "--json", *arguments)
        return done.returncode, json.loads(done.stdout or "null")

    with E2b() as box:
        lines = ["touch ran", "$(echo true)", "true && blocked", "uname"]
        tried = [may("--sandbox", box.id, "-c", line) for line in lines]
        assert [(code, answer["decision"]) for code, answer in tried] == [(0, "allow")] * 2 + [(1, "deny"), (3, "ask")]
        assert tried[2][1]["advice"] == ADVICE and tried[1][1]["guarded"] and box.run("test -e ran")[0] == 1
        record = gateway.calls(agent, id=tried[2][1]["audit_id"])[0]
        assert (record["action"], record["summary"]) == ("inspect", "would be deny: true && blocked")
        assert not any(agent.id in str(approval) for approval in gateway.json("approvals", "list"))
        stranger = os.environ | gateway.agent().env
        assert gateway.run("may", "--sandbox", box.id, "-c", "ls", env=stranger).returncode == 2
    _, rights = may()
    assert "exec" in rights["actions"] and "manageProvider" not in rights["actions"] and rights["hosts"] == []
    assert {"rule": "no-blocked", "reason": "it is blocked here", "advice": ADVICE, "approval": None} in rights[
        "limits"
    ]
    assert ADVICE in gateway.cli("may")


def test_an_expired_token_says_how_to_renew_it(gateway, agent):
    headers = {"Authorization": f"Bearer {gateway.cli('agents', 'token', agent.id, '--ttl=1s').strip()}"}
    with gateway.http() as client:
        assert "sandgate agents token" in eventually(
            lambda: client.get("/v1/rights", headers=headers).json().get("message")
        )
