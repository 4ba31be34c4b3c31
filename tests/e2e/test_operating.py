"""The commands that people run, and the files that they edit."""

import json
import os
import re
import stat
import subprocess
import sys

import pytest
from e2b import Sandbox, SandboxException
from harness import Gateway
from local_provider import eventually

NO_WHOAMI = (
    '@id("no-whoami") forbid (principal, action == Action::"exec", resource) when { context.program == "whoami" };'
)


@pytest.mark.quick
def test_the_demo(tmp_path):
    shown = subprocess.check_output([os.environ["SANDGATE_BIN"], "demo"], cwd=tmp_path, text=True)
    for part in ["Hello from Linux", "Sandgate: ", "deny", "sandgate dev"]:
        assert part in shown
    assert re.search(r"\$ sh build.sh\n +Sandgate: .* is refused by rule credential-files", shown)
    # Nine decisions and seven outcomes. The guard's report on each of two execs may still be on its way.
    assert re.search(r"The log is whole. Records: 1[678]\.", shown)
    assert list(tmp_path.iterdir()) == []


def test_dev_writes_what_an_sdk_and_the_cli_need(tmp_path):
    state = tmp_path / "it's here"
    dev = [os.environ["SANDGATE_BIN"], "dev", "--dir", state.name, "--listen", "127.0.0.1:0"]
    work = "from e2b import Sandbox; Sandbox.create().commands.run('echo hello')"
    script = '. "$0/env" && "$1" -c "$2" && "$SANDGATE_BIN" audit query --json --action exec'
    for runs in [1, 2]:
        with subprocess.Popen(dev, cwd=tmp_path, stdout=subprocess.PIPE) as process:
            try:
                assert b"ready" in process.stdout.readline()
                assert (
                    "another `sandgate dev`" in subprocess.run(dev, cwd=tmp_path, capture_output=True, text=True).stderr
                )
                calls = subprocess.check_output(["sh", "-c", script, state, sys.executable, work], cwd="/").splitlines()
            finally:
                process.terminate()
                process.communicate()
        assert [json.loads(call)["agent"] for call in calls] == ["spiffe://sandgate.dev/agent/demo"] * runs
        assert process.returncode == 0
    secrets = ["env", "sandgate.toml", "sandgate.keys", "provider.key", "ca/authority-1.json"]
    assert {stat.S_IMODE((state / name).stat().st_mode) for name in secrets} == {0o600}


def test_an_edit_is_loaded_and_a_broken_one_keeps_the_last_good_set(new_gateway, become):
    gateway = new_gateway()
    agent, rules = become(gateway.agent()), gateway.directory / "policies/own.cedar"
    with Sandbox.create() as sandbox:
        sandbox.commands.run("whoami")
        rules.write_text(NO_WHOAMI)
        eventually(lambda: "loaded new policies" in gateway.log())
        rules.write_text("\n\n" + NO_WHOAMI.replace("program", "programme"))
        eventually(lambda: "own.cedar:3" in gateway.log() and "programme" in gateway.log())
        with pytest.raises(SandboxException, match="no-whoami"):
            sandbox.commands.run("whoami")
    assert len({call["policy_version"] for call in gateway.calls(agent, action="exec")}) == 2
    assert len(gateway.sql("SELECT version FROM policy_versions")) == 2


def test_shadow_mode_records_what_it_would_refuse(new_gateway, become):
    gateway = new_gateway(policies={"own.cedar": NO_WHOAMI})
    gateway.stop()
    gateway.configure(policies={"shadow": True})
    agent = become(gateway.start().agent())
    with Sandbox.create() as sandbox:
        assert sandbox.commands.run("whoami").exit_code == 0
    [call] = gateway.calls(agent, action="exec")
    assert (call["decision"], call["shadowed"]) == ("allow", ["no-whoami"])


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_verify_fails_once_a_record_is_edited(new_gateway, store):
    gateway = new_gateway(store=store)
    with gateway.http(gateway.agent()) as client:
        client.get("/nowhere")
    assert gateway.run("audit", "verify").returncode == 0
    gateway.sql("UPDATE audit_records SET body = replace(body, 'deny', 'allow')")
    verified = gateway.run("audit", "verify")
    assert verified.returncode == 1 and "does not match its hash" in verified.stdout


def test_secrets_and_escape_codes_in_a_command_do_not_reach_the_reader(gateway, agent):
    with Sandbox.create(envs={"AT_CREATE": "first-hidden-value"}) as sandbox:
        sandbox.commands.run("echo '\x1b[2J' https://me:second-hidden-value@host", envs={"A": "third-hidden-value"})
    table = gateway.cli("audit", "query", "--agent", agent.id)
    assert r"\u{1b}[2J" in table and "\x1b" not in table
    assert "hidden-value" not in gateway.stored_text()


def test_the_registry_keeps_what_it_is_not_told_to_change(gateway):
    agent = gateway.agent("--group", "a,b", "--tag", "env=ci", "--risk", "HIGH")
    gateway.cli("agents", "register", agent.id, "--purpose", "tests")
    [shown] = gateway.json("agents", "show", agent.id)
    expected = {"owner": "team", "groups": ["a", "b"], "tags": {"env": "ci"}, "risk": "high", "purpose": "tests"}
    assert shown | expected == shown
    gateway.cli("agents", "retire", agent.id)
    for arguments, cause in [
        (["resume", agent.id], "final"),
        (["register", "bob"], "spiffe://"),
        (["show", agent.id + "x"], "not registered"),
    ]:
        done = gateway.run("agents", *arguments)
        assert done.returncode == 2 and cause in done.stderr
    actions = [call["action"] for call in gateway.json("audit", "query", "--agent", agent.id)]
    assert actions == ["registerAgent", "issueToken", "registerAgent", "retireAgent"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lisen": "x"}, "sandgate.toml:10: unknown field `lisen`"),
        ({"listen": "0.0.0.0:1"}, "no [tls]"),
        ({"providers": {"e2b": {"api_key": "hunter2"}}}, 'a secret is given as { env = "NAME" }'),
        ({"providers": {"e2b": {"api_key": {"file": None, "env": "UNSET_KEY"}}}}, "UNSET_KEY is not set"),
        ({"providers": {"e2b": {"api_url": "https://me:hunter2@host"}}}, "no user or password"),
        ({"providers": {"e2b": {"accept_gaps": ["all"]}}}, 'no gap named "all"'),
        ({"providers": {"e2b": {"kind": "e3b"}}}, "is not one of"),
        ({"allow_plaintext": "hunter2"}, "expected a boolean"),
        ({"database": "mysql://me:hunter2@host"}, "must start with postgres://"),
        ({"identity": {"ca": None}}, "trusts nobody"),
    ],
)
def test_a_bad_config_names_its_cause_and_no_secret(tmp_path, upstream, changes, cause):
    done = Gateway(tmp_path, upstream, **changes).run("serve", timeout=60)
    assert done.returncode == 2 and cause in done.stderr and "hunter2" not in done.stderr
