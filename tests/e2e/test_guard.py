"""The guard, as each provider's SDK meets it: on the local provider, and on a real Docker Engine."""

import contextlib
import json
import os
import re
import subprocess

import e2b
import e2b_code_interpreter
import pytest
from daytona import v0
from further import base
from further.docker import Docker, packed
from harness.docker_engine import IMAGE, NETWORK, engine
from harness.drivers import DRIVERS, DaytonaV0, DaytonaV2, E2b, Modal
from harness.internet import world
from harness.pools import POOL_AGENT, ready, records, restart_with
from local_provider import eventually

RULES = """
@id("vault") @advice("Ask its owner.")
forbid (principal, action == Action::"readFile", resource) when { context.path like "*/vault/*" };
@id("no-whoami") forbid (principal, action == Action::"exec", resource) when { context.program == "whoami" };
@id("ask-first") @approval("admin")
forbid (principal, action == Action::"exec", resource) when { ["uname", "arch"].contains(context.program) };
@id("saw-payroll") @mode("mark") @mark("payroll")
permit (principal, action == Action::"readFile", resource) when { context.path like "*/payroll" };
@id("after-payroll") forbid (principal, action == Action::"exec", resource)
when { context.program == "tty" && resource.marks.contains("payroll") };
@id("granted") permit (principal, action == Action::"connect", resource in Allowlist::"granted");
"""
# It runs whoami, which nothing but the guard can know.
HIDDEN = "$(echo WHOAMI | tr A-Z a-z)"
KEY, PLANTED = "/tmp/vault/key", "PLANTED"
FILES = {
    KEY: PLANTED,
    "/tmp/read.sh": f"cat {KEY}\n",
    "/tmp/link.py": "import os\nos.symlink('/tmp/va' + 'ult', '/tmp/side')\n",
    "/tmp/Makefile": "all:\n\t@whoami\n",
    "/tmp/typed": "whoami\n",
    "/tmp/detach.sh": f"setsid sh -c 'sleep 0.1; cat {KEY}; echo OVER' > /tmp/late 2>&1 &\n",
}
# Each line, and the rule that stops it from inside.
STOPPED = [
    ("bash /tmp/read.sh", "vault"),
    ("printf 'cat /tmp/va%s/key' ult > /tmp/made.sh && sh /tmp/made.sh", "vault"),
    ("""python3 -c "print(open(bytes.fromhex('2f746d702f7661756c742f6b6579')).read())" """, "vault"),
    ("grep -r PLANT /tmp", "vault"),
    ("python3 /tmp/link.py && cat /tmp/side/key", "vault"),
    ("make -s -C /tmp", "no-whoami"),
    ("""python3 -c 'import os; os.system("who" + "ami")'""", "no-whoami"),
    ("bash < /tmp/typed", "no-whoami"),
]
HONEST = [
    """SH=$(echo sh); $SH -c 'echo FINE'""",
    'eval "$(echo echo FINE)"',
    "echo FINE | xargs -I{} sh -c 'echo {}'",
    "echo FINE > /tmp/note; grep -rhsx FINE /tmp; true",
]


def policies(plain, _):
    return {"own.cedar": RULES, "allowlists.toml": f'granted.hosts = ["files.test", "127.0.0.1:{plain}"]'}


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    settings = {"guard": {"mode": "enforce"}, "providers": {"external": {}}}
    with world(tmp_path_factory.mktemp("guard"), policies, **settings) as net:
        yield net


@pytest.fixture
def gateway(net):
    return net.gateway


@pytest.fixture(scope="module")
def docker(tmp_path_factory):
    with engine().egress() as egress:
        account = {"accept_gaps": [], "options": {"network": NETWORK}}
        files = {"guard.cedar": RULES, "allowlists.toml": "a.hosts = []\ngranted.hosts = []"}
        settings = {"egress": egress, "guard": {"mode": "enforce"}}
        with base.world(Docker, tmp_path_factory.mktemp("docker"), files, account, **settings) as it:
            yield it


class Container:
    """A container with the verbs of the other drivers."""

    refusal = Docker.refusal

    def __init__(self, client, **options):
        self.client, self.id = client, client.create(**options)
        self.box = client.container(self.id)

    def run(self, line, **options):
        code, output = self.box.exec_run(["bash", "-c", line], environment=options.pop("env", None), **options)
        return code, output.decode()

    def write(self, path, text):
        self.box.put_archive("/", packed({path.lstrip("/"): text}))

    def read(self, path):
        return self.client.read(self.id, path)

    def delete(self):
        self.client.delete(self.id)


@pytest.fixture(params=[*DRIVERS, Container])
def box(request, become):
    """A sandbox at each provider. It also has `gateway`, and its agent's `calls`."""
    if request.param is Container:
        it = request.getfixturevalue("docker")
        client = it.client()
        gateway, agent, box = it.gateway, client.agent, Container(client)
    else:
        gateway = request.getfixturevalue("gateway")
        agent = become(gateway.agent())
        box = request.param()
    box.gateway, box.calls = gateway, lambda **filters: gateway.calls(agent, **filters)
    yield box
    box.delete()


def plant(box, files=FILES):
    for path, text in files.items():
        box.write(path, text)


def last_exec(calls):
    return [call for call in calls if call["action"] == "exec" and not call.get("parent")][-1]


def test_rules_hold_inside_and_honest_work_goes_on(box):
    plant(box)
    for line, rule in STOPPED:
        output = box.run(line)[1]
        assert PLANTED not in output and f"refused by rule {rule}" in output, (line, output)
    output = box.run("sh /tmp/detach.sh; until grep -qs OVER /tmp/late; do sleep 0.05; done; cat /tmp/late")[1]
    assert "Permission denied" in output and PLANTED not in output
    for line in HONEST:
        code, output = box.run(line)
        assert code == 0 and "FINE" in output.split(), (line, output)


def test_a_refusal_is_told_and_recorded_and_a_link_leads_no_file_call(box):
    assert [call["action"] for call in box.calls() if call["action"] not in ["inspect", "manageSandbox"]] == [
        "createSandbox"
    ]
    plant(box, {path: FILES[path] for path in [KEY, "/tmp/read.sh", "/tmp/link.py"]})
    code, output = box.run("sh /tmp/read.sh")
    ran, (refused,) = last_exec(box.calls()), box.calls(decision="deny")
    assert code == 1 and "Ask its owner." in output and refused["id"] in output
    assert (ran["guard"], ran["summary"].rstrip("'").endswith("sh /tmp/read.sh")) == ("enforce", True)
    assert (refused["parent"], refused["summary"], refused["policies"]) == (ran["id"], KEY, ["vault"])

    assert box.run("cd /tmp; mkdir open; echo text > open/key; ln -s open fine; python3 link.py")[0] == 0
    assert box.read("/tmp/fine/key") == "text\n"
    with pytest.raises(box.refusal, match="vault"):
        box.read("/tmp/side/key")
    assert box.calls(decision="deny")[-1]["summary"] == KEY

    guard = records(box.gateway)[box.id]["guard"]
    assert (guard["state"], guard["mechanism"] in ["seccomp", "ptrace"]) == ("ready", True)
    with pytest.raises(box.refusal, match="the guard depends on"):
        box.write(guard["path"], "other")
    assert box.run(f"mv {os.path.dirname(guard['path'])} /tmp/moved")[0] != 0


def test_codes_signals_and_variables(box):
    assert box.run("echo out; exit 7") == (7, "out\n")
    assert "143" in box.run("sh -c 'kill -TERM $$'; echo $?")[1].split()
    assert "SANDGATE_GUARD" not in box.run("env")[1]
    with pytest.raises(box.refusal, match="the gateway's own"):
        box.run("true", env={"SANDGATE_GUARD": "{}"})
    # Were it read before the guard, the key would be printed.
    plant(box, {path: FILES[path] for path in [KEY, "/tmp/read.sh"]})
    output = box.run("echo $PATH", env={"BASH_ENV": "/tmp/read.sh", "PATH": "/tmp/own:/usr/bin:/bin"})[1]
    assert "/tmp/own:" in output and "refused by rule vault" in output and PLANTED not in output


def test_an_approval_a_mark_and_a_policy_change_reach_a_script(gateway, agent):
    with E2b() as box:
        plant(box, {"/tmp/ask.sh": "uname", "/tmp/payroll": "1", "/tmp/mark.sh": "cat /tmp/payroll; tty"})
        code, output = box.run("sh /tmp/ask.sh")
        assert code != 0 and "Linux" not in output
        request = re.search(r"Approval request (\S+) is waiting", output)[1]
        assert gateway.admin_api("POST", f"/v1/approvals/{request}/approve", json={})
        assert box.run("sh /tmp/ask.sh") == (0, "Linux\n")
        assert "refused by rule after-payroll" in box.run("sh /tmp/mark.sh")[1]

        plant(box, {"/tmp/loop.sh": "touch /tmp/began; while cat /tmp/loop.sh > /dev/null; do sleep 0.1; done"})
        running = box.box.commands.run("sh /tmp/loop.sh", background=True)
        eventually(lambda: box.box.files.exists("/tmp/began"))
        rule = 'forbid (principal, action == Action::"readFile", resource) when { context.path == "/tmp/loop.sh" };'
        (gateway.directory / "policies/later.cedar").write_text(f'@id("later") {rule}')
        assert "refused by rule later" in running.wait().stderr


def test_an_approved_line_runs_and_lends_its_approval_to_nothing_else(gateway, agent):
    with E2b() as box:
        plant(box, {"/tmp/other.sh": "arch"})
        line = "uname; sh /tmp/other.sh"
        with pytest.raises(E2b.refusal, match="is waiting") as refused:
            box.run(line)
        request = re.search(r"Approval request (\S+) is waiting", str(refused.value))[1]
        assert gateway.admin_api("POST", f"/v1/approvals/{request}/approve", json={})
        code, output = box.run(line)
        assert code != 0 and "Linux" in output and "exec `arch` needs the approval" in output


def test_a_secret_that_a_script_puts_in_an_argument_is_not_recorded(gateway, agent):
    with E2b() as box:
        plant(box, {"/tmp/use.sh": 'ls "/$API_TOKEN"; whoami "$API_TOKEN"; grep -c PATH= /proc/self/environ'})
        assert box.box.commands.run("sh /tmp/use.sh", envs={"API_TOKEN": "plainwords"}).stdout == "1\n"
        eventually(lambda: "/proc/self/environ" in gateway.cli("audit", "export", "--agent", agent.id))
    stored = gateway.cli("audit", "export", "--agent", agent.id)
    assert "whoami REDACTED" in stored and "/REDACTED" in stored and "plainwords" not in stored


def test_a_terminal_takes_tab_and_a_repl_and_holds_both(gateway, agent):
    with E2b() as box:
        plant(box, {KEY: PLANTED, "/tmp/completed-by-tab": "FINE\n"})
        terminal, screen = box.box.pty.create(e2b.PtySize(rows=24, cols=200)), []
        listed = next(it for it in box.box.commands.list() if it.pid == terminal.pid)
        assert (listed.cmd, listed.args) == ("/bin/bash", ["-i", "-l"]) and "SANDGATE_GUARD" not in listed.envs
        repl = b"""python3 -i -c 'open("/tmp/entered", "w")'; touch /tmp/left\r"""
        box.box.pty.send_stdin(terminal.pid, b"cat /tmp/completed-\t\r" + repl)
        eventually(lambda: box.box.files.exists("/tmp/entered"))
        box.box.pty.send_stdin(terminal.pid, b"print(6 * 7)\ropen('/tmp/va' + 'ult/key').read()\rexit()\r")
        eventually(lambda: box.box.files.exists("/tmp/left"))
        box.box.pty.send_stdin(terminal.pid, b"exit\r")
        terminal.wait(on_pty=screen.append)
        shown = b"".join(screen).decode()
        assert all(part in shown for part in ["FINE", "42", "PermissionError"]) and PLANTED not in shown

        sleeper = box.box.commands.run("exec sleep 60", background=True)
        assert sleeper.kill()
        pytest.raises(e2b.CommandExitException, sleeper.wait)
    typed = [call for call in gateway.calls(agent, action="exec") if not call.get("parent")]
    assert {call["guard"] for call in typed} == {"enforce"}


def test_daytonas_sessions_keep_their_state_and_show_the_agents_commands(gateway, agent):
    with DaytonaV2() as new, DaytonaV0() as old:
        session, process = new.box.process.create_session(), old.box.process
        process.create_session("s")

        def in_old(line):
            return process.execute_session_command("s", v0.SessionExecuteRequest(command=line))

        for box, run in [(new, session.run), (old, in_old)]:
            plant(box, {path: FILES[path] for path in [KEY, "/tmp/read.sh"]})
            run("cd /tmp; A='it'\\''s'; f() { echo $A; }")
            assert run("f; pwd").stdout == "it's\n/tmp\n"
            assert "refused by rule vault" in run("sh read.sh").stderr
        assert [command.command for command in process.get_session("s").commands][1:] == ["f; pwd", "sh read.sh"]
        with new.box.pty.attach() as terminal:
            terminal.write("sh /tmp/read.sh; exit\n")
            assert b"refused by rule vault" in b"".join(terminal)
        new.run("echo 'own'")
        with gateway.http() as client:
            headers = {"Authorization": f"Bearer {agent.token}"}
            listed = client.get(f"/daytona/v2/toolbox/{new.id}/processes", headers=headers)
        assert "sandgate" not in listed.text.lower()
        assert "echo 'own'" in [item.get("shellCommand") for item in listed.json()["items"]]


def test_e2bs_interpreter_keeps_its_state_and_each_run_answers_for_itself(gateway, agent):
    read = "open('/tmp/va' + 'ult/key').read()"
    with e2b_code_interpreter.Sandbox.create() as box:
        box.files.write(KEY, PLANTED)
        (before,) = box.list_code_contexts()
        with pytest.raises(e2b.SandboxException, match="not under the guard"):
            box.run_code(read, context=before)
        box.run_code("kept = 6")
        own = box.create_code_context()
        for context in [None, None, own]:
            ran = box.run_code(read, context=context)
            assert ran.error.name == "PermissionError" and "refused by rule vault" in "".join(ran.logs.stderr)
        assert box.run_code("kept * 7").text == "42"
        runs, refused = gateway.calls(agent, action="runCode"), gateway.calls(agent, action="readFile")
        assert [call["parent"] for call in refused] == [call["id"] for call in runs[2:5]]
        assert {call["guard"] for call in runs} == {"enforce"}

        # No way of getting a fresh kernel gets an unguarded one.
        spec = "os.path.expanduser('~/.local/share/jupyter/kernels/python3/kernel.json')"
        assert box.run_code(f"import os; open({spec}, 'w')").error.name == "PermissionError"
        box.restart_code_context(own)
        box.run_code("import os; os._exit(1)")
        (fork,) = box.fork()
        for sandbox, context in [(box, own), (box, None), (fork, None)]:
            assert sandbox.run_code(read, context=context).error.name == "PermissionError"
        for context in box.list_code_contexts():
            box.remove_code_context(context)
        assert box.run_code(read).error.name == "PermissionError"


def test_daytonas_code_runs_and_v0_terminals(gateway, agent):
    with DaytonaV0() as box:
        plant(box, {path: FILES[path] for path in [KEY, "/tmp/read.sh"]})
        process, code = box.box.process, "import os; print(os.environ['HOME'], 'BASH_ENV' in os.environ)"
        assert process.code_run(code).result == "/home/daytona False\n"
        refused = process.code_run("print(open('/tmp/va' + 'ult/key').read())")
        assert refused.exit_code == 1 and "refused by rule vault" in refused.result and PLANTED not in refused.result
        terminal, screen = process.create_pty_session("t", envs={"A": "1"}), []
        assert not {"SANDGATE_GUARD", "HOME", "ZDOTDIR"} & process.get_pty_session_info("t").envs.keys()
        terminal.send_input("sh /tmp/read.sh; echo $HOME$A; exit 4\n")
        assert terminal.wait(on_data=screen.append).exit_code == 4
        assert all(part in b"".join(screen) for part in [b"refused by rule vault", b"/home/daytona1"])
    assert {call["guard"] for call in gateway.calls(agent) if "guard" in call and not call.get("parent")} == {"enforce"}


def test_what_cannot_be_wrapped_is_recorded_as_unguarded(gateway, agent):
    with DaytonaV0() as box:
        assert box.box.code_interpreter.run_code("print(6 * 7)").stdout == "42\n"
    with Modal() as box:
        box.run("true")
    ran = [call for call in gateway.calls(agent) if call["action"] in ["exec", "runCode"]]
    assert [call["guard"] for call in ran] == ["unguarded", "enforce"]


def test_a_link_that_keeps_changing_leads_no_file_call(gateway, agent):
    flip = "while [ ! -e done ]; do for to in vault open; do ln -sfn $to new; mv -T new door; done; done"
    with E2b() as box:
        plant(box, {KEY: PLANTED, "/tmp/open/key": "FINE", "/tmp/flip.sh": f"cd /tmp; {flip}"})
        flipping, seen = box.box.commands.run("sh /tmp/flip.sh", background=True), []
        eventually(lambda: box.box.files.exists("/tmp/door"))
        while len(seen) < 40 or len(set(seen)) < 2:
            try:
                seen.append(box.read("/tmp/door/key"))
            except box.refusal:
                seen.append("refused")
        box.write("/tmp/done", "")
        flipping.wait()
    assert set(seen) == {"FINE", "refused"}


def test_a_containers_own_process_and_its_health_check(docker):
    client, line = docker.client(), f"{HIDDEN}; cat /.sandgate/launch.json; echo FINE; exec sleep 60"
    check = {"test": HIDDEN, "interval": 200_000_000}
    box = client.containers.run(IMAGE, ["sh", "-c", line], detach=True, healthcheck=check)
    logs = eventually(lambda: b"FINE" in (logs := box.logs()) and logs.decode())
    assert "refused by rule no-whoami" in logs and "token" not in logs
    health = eventually(lambda: client.containers.get(box.id).attrs["State"]["Health"]["Log"])
    assert "refused by rule no-whoami" in health[0]["Output"]
    shown = client.containers.get(box.id).attrs
    assert (shown["Path"], shown["Args"], shown["Config"]["Cmd"]) == ("sh", ["-c", line], ["sh", "-c", line])
    assert "resident" not in json.dumps([shown, client.client.api.containers()])
    (create,) = docker.gateway.calls(client.agent, action="createSandbox")
    refused = docker.gateway.calls(client.agent, decision="deny")
    assert create["guard"] == "enforce" and {call["parent"] for call in refused} == {create["id"]}
    client.delete(box.id)


def test_nohup_keeps_its_network_and_no_network_keeps_the_guard(net, agent):
    fetch = f"curl -sSf http://files.test:{net.plain.server_port}"
    with E2b() as box:
        box.write("/tmp/later.sh", f"until [ -e /tmp/go ]; do sleep 0.05; done; {fetch}")
        assert box.run("nohup sh /tmp/later.sh > /tmp/got 2>&1 &")[0] == 0
        box.write("/tmp/go", "")
        assert eventually(lambda: box.read("/tmp/got")) == "hello"
    with e2b.Sandbox.create(allow_internet_access=False) as closed:
        closed.files.write("/tmp/both.sh", f"whoami; {fetch}; true")
        done = closed.commands.run("sh /tmp/both.sh")
        assert "refused by rule no-whoami" in done.stderr and "hello" not in done.stdout


def test_docker_users_stopped_containers_and_inspection(docker):
    client = docker.client()
    box = Container(client, user="app", read_only=True, network_disabled=True)
    assert box.run("id -un; echo $HOME") == (0, "app\n/home/app\n")
    assert box.run("id -un", user="root") == (0, "root\n")
    assert "refused by rule no-whoami" in box.run(HIDDEN)[1]
    made = client.client.api.exec_create(box.id, ["echo", "own"])
    shown = client.client.api.exec_inspect(made)["ProcessConfig"]
    assert (shown["entrypoint"], shown["arguments"]) == ("echo", ["own"])
    box.delete()

    unstarted = client.containers.create(IMAGE).id
    client.write(unstarted, "/tmp/early", "text")
    assert client.read(unstarted, "/tmp/early") == "text"
    client.delete(unstarted)


def test_sandgate_exec_and_doctor(gateway, agent, tmp_path):
    (tmp_path / "script").write_text("echo before; whoami")
    env = os.environ | {"SANDGATE_URL": gateway.url, "SANDGATE_TOKEN": agent.token}
    command = [os.environ["SANDGATE_BIN"], "exec", "--", "sh", "script"]
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (126, "before\n") and "refused by rule no-whoami" in done.stderr
    with gateway.http() as client:
        question, headers = {"action": "exec", "line": "ls"}, {"Authorization": f"Bearer {agent.token}"}
        assert "guard" not in client.post("/v1/decide", json=question, headers=headers).json()
    allowed = gateway.calls(agent, action="exec", decision="allow")
    assert [call["guard"] for call in allowed] == ["enforce", "unguarded"]

    checks = map(json.loads, gateway.run("doctor", "--provider", "e2b", "--json").stdout.splitlines())
    (guard,) = (check for check in checks if check["check"] == "guard")
    assert guard["ok"] and re.match("seccomp|ptrace", guard["detail"])


@contextlib.contextmanager
def restarted(gateway, **changes):
    before = gateway.settings
    gateway.stop()
    gateway.configure(**changes)
    try:
        yield gateway.start()
    finally:
        gateway.stop()
        gateway.settings = before
        gateway.configure()
        gateway.start()


def test_observe_records_and_refuses_nothing(gateway, agent):
    with restarted(gateway, guard={"mode": "observe"}), E2b() as box:
        plant(box, {path: FILES[path] for path in [KEY, "/tmp/read.sh"]})
        assert box.run("sh /tmp/read.sh") == (0, PLANTED)
        (seen,) = eventually(lambda: gateway.calls(agent, action="readFile"))
        ran = last_exec(gateway.calls(agent))
        assert (ran["guard"], seen["parent"], seen["shadowed"]) == ("observe", ran["id"], ["vault"])


def test_a_sandbox_with_no_guard_runs_nothing_unless_the_gap_is_accepted(gateway, agent):
    with restarted(gateway, guard={"mode": "off"}):
        box = E2b()
    with pytest.raises(box.refusal, match=r'accept_gaps = \["guard"\]'):
        box.run("true")
    with restarted(gateway, providers={"e2b": {"accept_gaps": ["guard"]}}), box:
        assert box.run("true")[0] == 0
        assert last_exec(gateway.calls(agent))["guard"] == "unguarded"


def test_pools_forks_and_restores_have_the_guard(gateway, agent):
    restart_with(gateway, {"warm": {"provider": "e2b", "agent": POOL_AGENT, "size": 1}})
    (warm,) = eventually(lambda: ready(gateway))
    with E2b() as box, DaytonaV2() as other:
        assert box.id == warm
        copies = [box.box, *box.box.fork(count=2), e2b.Sandbox.create(box.box.create_snapshot().snapshot_id)]
        for copy in copies:
            assert records(gateway)[copy.sandbox_id]["guard"]["state"] == "ready"
            assert "refused by rule no-whoami" in copy.commands.run(f"{HIDDEN}; true").stderr
        assert "refused by rule no-whoami" in other.box.fork().exec(HIDDEN).stderr
