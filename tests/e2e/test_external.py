"""The decision API, `sandgate exec`, the export for sandbox-runtime, and the examples."""

import getpass
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import Gateway, free_port
from local_provider import run_js

RULES = """
@id("no-sockets") forbid (principal, action == Action::"runCode", resource) when { context.code like "*socket*" };
@id("no-touch") forbid (principal, action == Action::"exec", resource) when { context.program == "touch" };
@id("listed") permit (principal in Group::"online", action == Action::"connect", resource in Allowlist::"a");
"""
HOSTS = ["a.test", "*.b.test:443", "192.0.2.1", "[2001:db8::1]:443", "10.0.0.0/8", "intranet"]


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, upstream):
    files = {"own.cedar": RULES, "allowlists.toml": f"a.hosts = {HOSTS}"}
    with Gateway(tmp_path_factory.mktemp("gateway"), upstream, policies=files, providers={"external": {}}) as gateway:
        yield gateway


def post(gateway, agent, route, **body):
    with gateway.http() as client:
        return client.post(f"/v1/{route}", json=body, headers={"Authorization": f"Bearer {agent.token}"})


@pytest.mark.parametrize(
    ("question", "status"),
    [
        ({"action": "exec", "line": "ls | wc"}, 200),
        ({"action": "exec", "argv": ["cat", "id_rsa"], "cwd": "/home/user/.ssh"}, 403),
        ({"action": "runCode", "language": "python", "code": "import socket"}, 403),
        ({"action": "writeFile", "path": "a", "bytes": 3}, 200),
        ({"action": "readFile", "path": ".ssh/id_rsa", "home": "/srv/me"}, 403),
        ({"action": "deleteFile", "path": "/tmp/a"}, 200),
        ({"action": "listFiles", "path": "/tmp"}, 200),
        ({"action": "connect", "host": "a.test", "port": 443}, 200),
        ({"action": "connect", "host": "c.test", "port": 443}, 403),
    ],
)
def test_each_action_is_decided_and_recorded(gateway, question, status):
    agent = gateway.agent("--group", "online")
    first, second = (post(gateway, agent, "decide", **question) for _ in range(2))
    calls, decision = gateway.calls(agent), "allow" if status == 200 else "deny"
    assert [(reply.status_code, reply.json()["decision"]) for reply in (first, second)] == [(status, decision)] * 2
    assert [(call["action"], call["decision"]) for call in calls] == [
        ("createSandbox", "allow"),
        *[(question["action"], decision)] * 2,
    ]
    assert calls[1]["id"] in first.text and calls[2]["id"] in second.text


@pytest.mark.parametrize(
    ("question", "cause"),
    [
        ({}, "action"),
        ({"action": "exec"}, "either a line"),
        ({"action": "exec", "line": "ls", "argv": ["rm"]}, "either a line"),
        ({"action": "exec", "line": "ls", "dir": "/"}, "unknown field `dir`"),
        ({"action": "exec", "line": "ls", "environment": "a/b"}, "environment is"),
        ({"action": "exec", "line": "ls", "home": "me"}, "absolute"),
    ],
)
def test_a_question_that_cannot_be_read_is_denied(gateway, agent, question, cause):
    reply = post(gateway, agent, "decide", **question)
    assert (reply.status_code, reply.json()["decision"]) == (400, "deny") and cause in reply.json()["reason"]


def test_only_its_own_agent_reports_an_outcome_and_only_once(gateway, agent):
    ticket = post(gateway, agent, "decide", action="exec", line="false").json()["ticket"]
    replies = [post(gateway, who, "outcome", ticket=ticket, exit_code=1) for who in (gateway.agent(), agent, agent)]
    assert [reply.status_code for reply in replies] == [403, 200, 404]
    assert gateway.settled_calls(agent, action="exec")[0]["outcome"]["exit_code"] == 1


def test_it_is_off_unless_configured(new_gateway):
    gateway = new_gateway()
    assert "no external account" in post(gateway, gateway.agent(), "decide", action="exec", line="ls").text


def test_exec_runs_what_is_allowed_and_records_its_end(gateway, agent):
    line = "printenv SANDGATE_TOKEN; cat; sleep 6; echo ran; exit 7"
    done = gateway.run("exec", "-c", line, input="unseen")
    assert (done.returncode, done.stdout, done.stderr) == (7, "ran\n", "")
    assert gateway.run("exec", "--stdin", "--", "cat", input="seen").stdout == "seen"
    assert gateway.run("exec", "--", "no-such-program").returncode == 127
    calls = gateway.settled_calls(agent, action="exec")
    assert [(call["summary"], call["outcome"]["exit_code"]) for call in calls] == [
        (line, 7),
        ("cat", 0),
        ("no-such-program", 127),
    ]


def test_exec_runs_nothing_without_an_allow(gateway, agent, tmp_path):
    mark = tmp_path / "mark"
    over_ssh = gateway.run("exec", env=os.environ | {"SSH_ORIGINAL_COMMAND": f"true && touch {mark}"})
    assert over_ssh.returncode == 126 and "no-touch" in over_ssh.stderr
    assert "no interactive shell" in gateway.run("exec").stderr
    for wrong in [{"SANDGATE_TOKEN": "wrong"}, {"SANDGATE_URL": f"http://127.0.0.1:{free_port()}"}]:
        assert gateway.run("exec", "--", "mkdir", mark, env=os.environ | wrong).returncode in (2, 126)
    assert not mark.exists()


def test_exec_is_a_real_ssh_servers_forced_command(gateway, agent, tmp_path):
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    assert sshd, "this test needs sshd (on Debian: sudo apt-get install openssh-server)"
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    key, config, mark = tmp_path / "key", tmp_path / "sshd_config", tmp_path / "mark"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (tmp_path / "token").write_text(agent.token)
    config.write_text(
        f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nDisableForwarding yes\nPermitTTY no\n"
        f"PermitUserRC no\nForceCommand {os.environ['SANDGATE_BIN']} exec --gateway {gateway.url} "
        f"--token-file {tmp_path}/token\n"
    )
    # The server speaks on the client's pipes, and listens nowhere.
    options = [f"ProxyCommand={sshd} -i -f {config}", "StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null"]
    client = ["ssh", "-qF", "/dev/null", "-i", key, *(f"-o{option}" for option in options), f"{getpass.getuser()}@host"]

    def ssh(*line):
        return subprocess.run([*client, *line], capture_output=True, text=True, stdin=subprocess.DEVNULL)

    allowed, refused = ssh("echo over; exit 7"), ssh(f"touch {mark}")
    assert (allowed.returncode, allowed.stdout, refused.returncode) == (7, "over\n", 126), allowed.stderr
    assert "no-touch" in refused.stderr and not mark.exists()
    assert "no interactive shell" in ssh().stderr
    assert gateway.settled_calls(agent, action="exec")[0]["outcome"]["exit_code"] == 7


def test_the_examples_govern_their_libraries(gateway, agent):
    seen = run_js("examples.js", {})
    assert seen["allowed"] == ["hi\n", 42, "text"]
    assert all("audit id" in message for message in seen["refused"]) and "no-sockets" in seen["refused"][1]
    assert gateway.settled_calls(agent, action="exec")[0]["outcome"]["exit_code"] == 3


def test_sandbox_runtime_reads_the_export(gateway):
    export = ["policy", "export", "--format", "srt", gateway.directory / "policies"]
    done = gateway.run(*export, "--group", "online")
    allowed = run_js("srt-settings.js", {"SETTINGS": done.stdout})["network"]["allowedDomains"]
    assert sorted(allowed) == sorted(HOSTS[:4]) and all(host in done.stderr for host in HOSTS[4:])
    assert '"allowedDomains": []' in gateway.cli(*export)
