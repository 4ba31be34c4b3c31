"""The local provider, driven directly by E2B's SDKs."""

import http.server
import re
import subprocess
import threading
import uuid
from pathlib import Path

import httpx
import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    FileType,
    NotFoundException,
    PtySize,
    SandboxException,
    SandboxQuery,
    TimeoutException,
)
from e2b_code_interpreter import Sandbox
from local_provider import KEY, command, eventually, run_js, running


class Hello(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"hello")


@pytest.fixture(scope="module")
def ports():
    """Two servers on this machine. Sandboxes are given the first as their egress proxy."""
    servers = [http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hello) for _ in range(2)]
    for server in servers:
        threading.Thread(target=server.serve_forever, daemon=True).start()
    yield [server.server_port for server in servers]
    for server in servers:
        server.shutdown()


@pytest.fixture(scope="module")
def local(tmp_path_factory, ports):
    directory = tmp_path_factory.mktemp("local")
    (directory / "ca.pem").write_text("certificates")
    with running(directory, "--egress-proxy", f"127.0.0.1:{ports[0]}", "--ca-bundle", directory / "ca.pem") as provider:
        yield provider


def settings(provider):
    return {"api_key": KEY, "api_url": provider.urls["e2b"], "sandbox_url": provider.urls["e2b"]}


@pytest.fixture
def box(local):
    with Sandbox.create(**settings(local), envs={"FROM_CREATE": "1"}) as sandbox:
        yield sandbox


def out(sandbox, line, **options):
    return sandbox.commands.run(line, **options).stdout


def start_daemon(sandbox):
    """Starts a process that leaves its session, and gives a check of whether this machine still runs it."""
    name = uuid.uuid4().hex
    out(sandbox, f"setsid bash -c 'exec -a {name} sleep 600' >/dev/null 2>&1 &")

    def is_running():
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            try:
                if path.read_bytes().startswith(name.encode()):
                    return True
            except OSError:
                continue
        return False

    eventually(is_running)
    return is_running


def test_command_has_output_environment_and_exit_code(box):
    assert re.fullmatch("[a-z0-9]+", box.sandbox_id)
    assert out(box, "echo $PWD $(whoami) $FROM_CREATE $A", envs={"A": "b"}) == "/home/user user 1 b\n"
    with pytest.raises(CommandExitException) as failure:
        box.commands.run("pwd >&2; exit 7", cwd="/tmp")
    assert (failure.value.exit_code, failure.value.stderr) == (7, "/tmp\n")
    assert len(out(box, "head -c 5000000 /dev/zero | tr '\\0' x")) == 5_000_000


@pytest.mark.parametrize("tool", ["python3", "node", "git", "curl", "pip", "npm"])
def test_usual_tools_work(box, tool):
    assert re.search(r"\d+\.\d+", out(box, f"{tool} --version"))


def test_bad_command_is_explained(box):
    with pytest.raises(SandboxException, match="working directory /missing"):
        out(box, "true", cwd="/missing")
    with pytest.raises(SandboxException, match="nul byte"):
        out(box, "echo \0")


def test_stdin_signals_and_timeout(box):
    cat = box.commands.run("cat", background=True, stdin=True)
    box.commands.send_stdin(cat.pid, "typed")
    box.commands.close_stdin(cat.pid)
    assert cat.wait().stdout == "typed"

    sleeper = box.commands.run("sleep 600", background=True)
    assert [process.pid for process in box.commands.list()] == [sleeper.pid]
    assert box.commands.kill(sleeper.pid)
    with pytest.raises(TimeoutException):
        out(box, "sleep 600", timeout=0.5)
    eventually(lambda: box.commands.list() == [])
    assert not box.commands.kill(sleeper.pid)


def test_terminal(box):
    terminal, seen = box.pty.create(PtySize(rows=24, cols=80)), []
    box.pty.resize(terminal.pid, PtySize(rows=31, cols=101))
    box.pty.send_stdin(terminal.pid, b"stty size </dev/tty; exit\n")
    terminal.wait(on_pty=seen.append)
    assert b"31 101" in b"".join(seen)


def test_files(box):
    assert box.files.write("a/b.txt", "text", metadata={"k": "v"}).path == "/home/user/a/b.txt"
    box.files.write("~/a/c.bin", b"\0\xff", gzip=True)
    box.files.write_files([{"path": "/data/x", "data": "x"}, {"path": "/data/y", "data": "y"}])
    assert out(box, "cat a/b.txt /data/*") == "textxy"
    assert box.files.read("a/c.bin", format="bytes") == b"\0\xff"
    assert (box.files.get_info("a/b.txt").size, box.files.get_info("a/b.txt").metadata) == (4, {"k": "v"})
    assert (box.files.make_dir("a/d"), box.files.make_dir("a/d")) == (True, False)
    watcher = box.files.watch_dir("a")
    box.files.rename("a/c.bin", "a/d/c.bin")
    assert [(event.name, event.type.value) for event in watcher.get_new_events()] == [("c.bin", "remove")]
    listed = [(entry.name, entry.type) for entry in box.files.list("a", depth=2)]
    assert listed == [("b.txt", FileType.FILE), ("d", FileType.DIR), ("c.bin", FileType.FILE)]
    box.files.remove("a")
    assert not box.files.exists("a")


def test_large_file_streams_in_constant_memory(local, box):
    def peak_mib():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{local.process.pid}/status").read_text())[1]) >> 10

    before = peak_mib()
    box.files.write("big", (bytes(1 << 20) for _ in range(1024)))
    assert sum(map(len, box.files.read("big", format="stream"))) == 1 << 30
    assert peak_mib() - before < 32


def test_this_machines_files_are_out_of_reach(local, box):
    key = local.directory / "key"
    out(box, f"ln -s {key} link; test ! -e {key} -a ! -e {__file__} -a ! -w /usr/bin -a ! -O /dev/null")
    with pytest.raises(NotFoundException):
        box.files.read("link")
    assert out(box, "cat /etc/sandgate/ca.pem; test ! -w /etc/sandgate/ca.pem") == "certificates"
    assert "SANDGATE_BIN" not in out(box, "env")


def test_link_left_in_a_snapshot_is_not_followed(local, box, tmp_path):
    out(box, f"mv /etc /old && ln -s {tmp_path} /etc")
    with Sandbox.create(box.create_snapshot().snapshot_id, **settings(local)) as copy:
        assert out(copy, "whoami") == "user\n"
    assert list(tmp_path.iterdir()) == []


def test_only_the_egress_proxy_is_reachable(box, ports):
    assert out(box, f"curl -s 127.0.0.1:{ports[0]}") == "hello"
    assert out(box, f"curl -s 127.0.0.1:{ports[1]}; echo $?") == "7\n"


def test_code_keeps_its_variables(box):
    box.run_code("x = 20")
    done = box.run_code("import os; print('a', os.environ['B']); x + 1", envs={"B": "b"})
    assert (done.text, done.logs.stdout) == ("21", ["a b\n"])
    assert box.run_code("os.system('echo child >&2')").logs.stderr == ["child\n"]
    with pytest.raises(TimeoutException):
        box.run_code("while True: pass", timeout=0.5)
    assert box.run_code("x").text == "20"

    other = box.create_code_context(cwd="/tmp")
    assert box.run_code("x", context=other).error.name == "NameError"
    box.run_code("y = 1", context=other)
    box.restart_code_context(other)
    assert box.run_code("y", context=other).error.name == "NameError"
    assert box.run_code("os._exit(1)").error.name == "InterpreterError"
    assert box.run_code("1").text == "1"
    with pytest.raises(SandboxException, match="Python only"):
        box.run_code("1", language="r")


@pytest.mark.parametrize("http2", [False, True])
def test_port_needs_the_traffic_token(local, http2):
    with (
        Sandbox.create(**settings(local), network={"allow_public_traffic": False}) as box,
        httpx.Client(base_url=local.urls["e2b"], http1=not http2, http2=http2) as client,
    ):
        out(box, "echo served > page; python3 -m http.server 8000 &")
        route = {"E2b-Sandbox-Id": box.sandbox_id, "E2b-Sandbox-Port": "8000"}
        assert client.get("/page", headers=route).status_code == 403
        route["E2B-Traffic-Access-Token"] = box.traffic_access_token
        eventually(lambda: client.get("/page", headers=route).text == "served\n")


def test_credentials_are_checked_and_calls_journalled(local, box):
    with pytest.raises(AuthenticationException):
        Sandbox.create(**settings(local) | {"api_key": "e2b_00"})
    reply = httpx.get(f"{local.urls['e2b']}/files?path=/etc/hosts", headers={"E2b-Sandbox-Id": box.sandbox_id})
    assert reply.status_code == 401
    out(box, "echo journalled")
    last = local.journal()[-1]
    assert (last["path"], last["sandbox"]) == ("/process.Process/Start", box.sandbox_id)
    assert "echo journalled" in last["body"] and KEY not in str(local.journal())


def test_quiet_command_gets_keepalives(local, box):
    headers = {"E2b-Sandbox-Id": box.sandbox_id, "X-Access-Token": box._envd_access_token}
    headers |= {"Content-Type": "application/connect+json", "Keepalive-Ping-Interval": "1"}
    message = b'{"process":{"cmd":"sleep","args":["600"]}}'
    url, body = f"{local.urls['e2b']}/process.Process/Start", len(message).to_bytes(5, "big") + message
    with httpx.stream("POST", url, headers=headers, content=body, timeout=30) as reply:
        assert any(b"keepalive" in chunk for chunk in reply.iter_raw())


def test_pause_fork_snapshot_and_network(local):
    with Sandbox.create(**settings(local), metadata={"a b": "c&d"}) as box:
        is_running = start_daemon(box)
        box.files.write("kept", "1")
        box.update_network({"allow_out": ["example.com"], "deny_out": ["0.0.0.0/0"]})
        assert box.get_info().network["allow_out"] == ["example.com"]
        assert box.pause() and not box.is_running()
        listed = Sandbox.list(SandboxQuery(metadata={"a b": "c&d"}), **settings(local)).next_items()
        assert [(it.sandbox_id, it.state) for it in listed] == [(box.sandbox_id, "paused")]
        box.connect()
        assert is_running()
        with box.fork()[0] as fork:
            assert out(fork, "cat kept; echo 2 > kept") == "1"
        assert box.files.read("kept") == "1"
        snapshot = box.create_snapshot().snapshot_id
        assert [Sandbox.delete_snapshot(snapshot, **settings(local)) for _ in range(2)] == [True, False]


@pytest.mark.parametrize("flags", [[], ["--no-isolation"]])
@pytest.mark.parametrize("end", ["expiry", "terminate", "kill"])
def test_nothing_outlives_its_sandbox(tmp_path, flags, end):
    with running(tmp_path, *flags) as provider:
        box = Sandbox.create(**settings(provider))
        is_running = start_daemon(box)
        assert len(provider.roots()) == 1
        if end == "expiry":
            box.set_timeout(1)
        else:
            getattr(provider.process, end)()
            assert provider.process.wait() == (0 if end == "terminate" else -9)
        eventually(lambda: not is_running())
        if end != "kill":
            eventually(lambda: provider.roots() == [])
    with running(tmp_path, *flags) as provider:
        assert provider.roots() == []


def test_start_up_faults_are_explained(local, tmp_path):
    missing = subprocess.run(command(tmp_path), env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert missing.returncode == 2 and "apt-get install bubblewrap" in missing.stderr
    shared = subprocess.run(command(local.directory), capture_output=True, text=True)
    assert shared.returncode == 2 and "another local provider" in shared.stderr


def test_javascript_sdk(local):
    env = {"E2B_API_KEY": KEY, "E2B_API_URL": local.urls["e2b"], "E2B_SANDBOX_URL": local.urls["e2b"]}
    assert run_js("local-e2b.js", env) == {"stdout": "text", "exitCode": 3, "created": "new", "code": "42"}


def test_what_a_first_trial_expects_of_an_image_is_there(local):
    with Sandbox.create(api_key=KEY, api_url=local.urls["e2b"], sandbox_url=local.urls["e2b"]) as box:
        line = "python -c 'print(1)'; su root -s /bin/bash -c 'echo 2'; sudo -E -u root A=3 printenv A"
        assert box.commands.run(line).stdout == "1\n2\n3\n"
        cell = 'text = """\n!kept"""\nif True:\n    !echo 4\nprint(text)'
        assert "".join(box.run_code(cell).logs.stdout) == "4\n\n!kept\n"
        assert box.run_code("%%bash\necho 5").logs.stdout == ["5\n"]
