"""Ordinary work with Daytona's SDKs, in both generations of its API, with and without the gateway and its guard."""

import asyncio
import contextlib

import daytona
import httpx
import pytest
from daytona import v0 as old
from daytona import v2 as new
from harness import Gateway
from harness.internet import guarded
from local_provider import KEY, eventually, run_js, running

pytestmark = pytest.mark.filterwarnings("ignore:DAYTONA_API_URL is set", "ignore:Polling-only mode")

SERVE = "echo served > page; python3 -m http.server 8000 >/dev/null 2>&1 &"


@pytest.fixture(scope="module", params=["direct", "governed", "guarded"])
def settings(request, tmp_path_factory):
    with running(tmp_path_factory.mktemp("daytona")) as provider, contextlib.ExitStack() as stack:
        env = dict.fromkeys(["DAYTONA_API_URL", "DAYTONA_V0_API_URL", "DAYTONA_V2_API_URL"], provider.urls["daytona"])
        env["DAYTONA_API_KEY"] = KEY
        if request.param == "governed":
            env = stack.enter_context(Gateway(tmp_path_factory.mktemp("gateway"), provider)).agent().env
        if request.param == "guarded":
            env = stack.enter_context(guarded(tmp_path_factory.mktemp("gateway"))).agent().env
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in env.items():
            patch.setenv(name, value)
        yield env


@pytest.fixture(scope="module")
def client(settings):
    with daytona.Daytona() as client:
        yield client


@pytest.fixture
def box(client):
    sandbox = client.v2.create(env={"FROM_CREATE": "1"}, persistent=True)
    yield sandbox
    sandbox.delete()


@pytest.fixture
def box0(client):
    sandbox = client.v0.create(old.CreateSandboxFromSnapshotParams(env_vars={"FROM_CREATE": "1"}))
    yield sandbox
    sandbox.delete()


def test_v2_commands(box):
    done = box.exec("echo $PWD $FROM_CREATE $A; echo bad >&2; exit 3", env={"A": "b"})
    assert (done.stdout, done.stderr, done.exit_code) == ("/home/daytona 1 b\n", "bad\n", 3)
    assert box.exec(argv=["echo", "$A"]).stdout == "$A\n"
    assert box.exec("sleep 600", execution_timeout=0.2).reason == "timed_out"
    box.update_env({"LATER": "2"})
    assert box.exec("echo $LATER").stdout == "2\n"

    cat = box.process.start("cat", stdin="open")
    cat.write_stdin(b"typed")
    cat.close_stdin()
    assert [event.frame.data for event in cat.stream_logs() if event.type == "log"] == ["typed"]
    sleeper = box.process.start("sleep 600")
    assert [process.id for process in box.process.list(state="running").items] == [sleeper.id]
    sleeper.kill()
    assert sleeper.wait().signal == "TERM"


def test_v2_session_and_terminal(box):
    with box.process.create_session(env={"A": "a"}) as session:
        session.run("cd /tmp; B=b; f() { echo $PWD $A $B; }")
        assert session.run("f").stdout == "/tmp a b\n"
    with box.pty.attach() as terminal:
        terminal.resize(101, 31)
        terminal.write("stty size; exit\n")
        assert b"31 101" in b"".join(terminal)


def test_v2_code(box):
    box.interpreter.run("x = 20")
    done = box.interpreter.run("print('a'); x + 1")
    assert (done.logs.stdout, done.results[0].text) == ("a\n", "21")
    context = box.interpreter.create_context(language="python")
    assert context.run("x").error.name == "NameError"
    box.interpreter.delete_context(context)


def test_v2_files(box):
    box.fs.write_text("/data/a/one.txt", "first")
    box.fs.write_many({"/data/a/two é.txt": b"second", "/tmp/three": b"\0\xff"})
    assert box.fs.read_bytes("/tmp/three") == b"\0\xff"
    box.fs.mkdir("/data/a/d")
    box.fs.move("/data/a/one.txt", "/data/a/d/one.txt")
    box.fs.replace(["/data/a/d/one.txt"], "first", "changed")
    assert [(match.file, match.line) for match in box.fs.grep("/data/a", "changed").items] == [("/data/a/d/one.txt", 1)]
    assert box.fs.glob("/data/a", "one.*").items == ("/data/a/d/one.txt",)
    assert [entry.name for entry in box.fs.list("/data/a").items] == ["d", "two é.txt"]
    many = box.fs.read_many(["/data/a/two é.txt", "/missing"])
    assert (many.files, [error.path for error in many.errors]) == ({"/data/a/two é.txt": b"second"}, ["/missing"])
    box.fs.remove("/data/a", recursive=True)
    with pytest.raises(new.NotFoundError):
        box.fs.stat("/data/a")


def test_v2_git(box):
    box.git.init("origin", bare=True, initial_branch="main")
    box.git.clone("/home/daytona/origin", "work")
    box.fs.write_text("/home/daytona/work/file", "text")
    box.git.add("work", ["file"])
    assert [(file.name, file.staging) for file in box.git.status("work").file_status] == [("file", "Added")]
    commit = box.git.commit("work", "First", author="Agent", email="agent@example.com")
    box.git.push("work")
    assert [(it.hash, it.message) for it in box.git.history("origin").items] == [(commit.hash, "First")]


def test_v2_life_cycle(client, box):
    box.fs.write_text("/tmp/kept", "1")
    box.set_labels({"team": "a"})
    box.pause()
    box.resume()
    box.stop()
    assert client.v2.get(box.id).state == "stopped"
    box.start()
    assert client.v2.get(box.id).exec("cat /tmp/kept").stdout == "1"
    assert [(it.id, it.labels) for it in client.v2.list().items] == [(box.id, {"team": "a"})]
    fork = box.fork()
    restored = client.v2.create_from_snapshot(box.create_snapshot("saved-v2").id)
    for copy in (fork, restored):
        assert copy.fs.read_text("/tmp/kept") == "1"
        copy.delete()

    named = client.v2.create(name="twice")
    assert client.v2.create(name="twice").id == named.id
    named.delete()


def test_v2_network_policy(box):
    etag = box.get_network_policy().etag
    assert box.update_network_policy(network_policy={"block_all": True}, if_match=etag).applied.block_all
    with pytest.raises(new.PreconditionFailedError):
        box.update_network_policy(network_policy={"block_all": True}, if_match=etag)


def assert_private_preview(link):
    assert httpx.get(f"{link.url}/page").status_code == 401
    headers = {"X-Daytona-Preview-Token": link.token}
    eventually(lambda: httpx.get(f"{link.url}/page", headers=headers).text == "served\n")


def test_v2_preview(box):
    box.exec(SERVE)
    assert_private_preview(box.ports.preview_link(8000))


def test_v0_commands(box0):
    done = box0.process.exec("echo $PWD $FROM_CREATE $A; exit 3", env={"A": "b"})
    assert (done.result, done.exit_code) == ("/home/daytona 1 b\n", 3)
    assert box0.process.code_run("print(6 * 7)").result == "42\n"
    assert box0.get_user_home_dir() == "/home/daytona"


def test_v0_session(box0):
    box0.process.create_session("s")
    box0.process.execute_session_command("s", old.SessionExecuteRequest(command="cd /tmp"))
    request = old.SessionExecuteRequest(command="read word; echo $PWD $word; echo bad >&2", run_async=True)
    command = box0.process.execute_session_command("s", request).cmd_id
    box0.process.send_session_command_input("s", command, "typed")
    stdout, stderr = [], []
    asyncio.run(box0.process.get_session_command_logs_async("s", command, stdout.append, stderr.append))
    assert ("".join(stdout), "".join(stderr)) == ("/tmp typed\n", "bad\n")
    assert [(it.command, it.exit_code) for it in box0.process.get_session("s").commands] == [
        ("cd /tmp", 0),
        (request.command, 0),
    ]
    box0.process.delete_session("s")


def test_v0_terminal_and_interpreter(box0):
    terminal, seen = box0.process.create_pty_session("t", envs={"A": "b"}), []
    terminal.send_input("echo [$A]; exit 4\n")
    assert terminal.wait(on_data=seen.append).exit_code == 4
    assert b"[b]" in b"".join(seen)
    box0.code_interpreter.run_code("x = 20")
    assert box0.code_interpreter.run_code("print(x + 1)").stdout == "21\n"
    assert box0.code_interpreter.run_code("x", context=box0.code_interpreter.create_context()).error.name == "NameError"


def test_v0_files_and_git(box0):
    box0.git.init("work")
    box0.fs.upload_files([old.FileUpload(b"1", "work/one"), old.FileUpload(b"\0\xff", "work/two é")])
    assert box0.fs.download_file("work/two é") == b"\0\xff"
    assert [entry.name for entry in box0.fs.list_files("work")] == [".git", "one", "two é"]
    box0.git.add("work", ["one"])
    assert len(box0.git.commit("work", "First", "Agent", "agent@example.com").sha) == 40
    assert [file.name for file in box0.git.status("work").file_status] == ["two é"]


def test_v0_life_cycle_and_preview(client, box0):
    box0.process.exec(SERVE)
    assert_private_preview(box0.get_preview_link(8000))
    box0.stop()
    assert [(it.id, it.state) for it in client.v0.list()] == [(box0.id, "stopped")]
    box0.start()
    box0.create_snapshot("saved-v0")
    for copy in (box0.fork(), client.v0.create(old.CreateSandboxFromSnapshotParams(snapshot="saved-v0"))):
        assert copy.fs.download_file("page") == b"served\n"
        copy.delete()


def test_wrong_key_is_refused(settings, monkeypatch):
    monkeypatch.setenv("DAYTONA_API_KEY", "wrong")
    with daytona.Daytona() as client:
        with pytest.raises(new.AuthenticationError):
            client.v2.create()
        with pytest.raises(old.DaytonaAuthenticationError):
            client.v0.create()


def test_javascript_sdk(settings):
    expected = {"exec": "text", "exitCode": 3, "file": "text", "session": "1\n", "code": "42\n", "terminal": 4}
    assert run_js("daytona-work.js", settings) == expected
