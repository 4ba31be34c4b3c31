"""Ordinary work with Modal's SDKs, in both generations of its sandboxes, with and without the gateway and its guard."""

import contextlib

import httpx
import modal
import pytest
from harness import Gateway
from harness.internet import guarded
from local_provider import KEY, eventually, run_js, running
from modal import exception

PUBLISHER = "--group=port-publishers"


@pytest.fixture(scope="module", params=["direct", "governed", "guarded"])
def settings(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("modal")
    with running(directory) as provider, contextlib.ExitStack() as stack:
        env = {"MODAL_SERVER_URL": provider.urls["modal"], "MODAL_TOKEN_ID": "ak-local", "MODAL_TOKEN_SECRET": KEY}
        if request.param == "governed":
            env = stack.enter_context(Gateway(tmp_path_factory.mktemp("gateway"), provider)).agent(PUBLISHER).env
        if request.param == "guarded":
            env = stack.enter_context(guarded(tmp_path_factory.mktemp("gateway"))).agent(PUBLISHER).env
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in env.items():
            patch.setenv(name, value)
        yield env


@pytest.fixture(params=["1", "0"], ids=["v2", "v1"])
def generation(request, monkeypatch):
    monkeypatch.setenv("MODAL_SANDBOX_V2", request.param)


@pytest.fixture(scope="module")
def client(settings):
    # The SDK's default client would outlast this provider.
    return modal.Client.from_credentials(settings["MODAL_TOKEN_ID"], settings["MODAL_TOKEN_SECRET"])


@pytest.fixture
def create(client, generation):
    app, made = modal.App.lookup("tests", create_if_missing=True, client=client), []

    def create(*entrypoint, **options):
        options.setdefault("image", modal.Image.from_registry("python:3.12"))
        made.append(modal.Sandbox.create(*entrypoint, app=app, client=client, **options))
        return made[-1]

    create.app = app
    yield create
    for sandbox in made:
        sandbox.terminate()


def test_exec(create):
    box = create(env={"FROM_CREATE": "1"}, workdir="/data")
    line = "read word; echo $PWD $FROM_CREATE $A $B $word; echo bad >&2; exit 3"
    process = box.exec("bash", "-c", line, env={"A": "a"}, secrets=[modal.Secret.from_dict({"B": "b"})])
    process.stdin.write("typed\n")
    process.stdin.drain()
    assert (process.stdout.read(), process.stderr.read(), process.wait()) == ("/data 1 a b typed\n", "bad\n", 3)
    assert box.exec("test", "-t", "0", pty=True).wait() == 0


def test_entrypoint_decides_the_end(create):
    box = create("bash", "-c", "cat; exit 5")
    assert box.poll() is None
    box.stdin.write("typed")
    box.stdin.write_eof()
    box.stdin.drain()
    assert box.stdout.read() == "typed"
    box.wait()
    assert box.returncode == 5


def test_files(create):
    files = create().filesystem
    files.write_bytes(bytes(range(256)) * 8192, "/data/a/file")
    assert files.read_bytes("/data/a/file") == bytes(range(256)) * 8192
    files.make_directory("/data/b/c")
    assert [entry.name for entry in files.list_files("/data")] == ["a", "b"]
    assert files.stat("/data/a/file").size == 2 << 20
    files.remove("/data/a", recursive=True)
    with pytest.raises(exception.SandboxFilesystemNotFoundError):
        files.read_text("/data/a/file")


def test_life_cycle(create, client):
    box = create(name="named", encrypted_ports=[8080])
    box.set_tags({"team": "a"})
    listed = modal.Sandbox.list(app_id=create.app.app_id, tags={"team": "a"}, client=client)
    assert [it.object_id for it in listed] == [box.object_id]
    assert modal.Sandbox.from_name("tests", "named", client=client).object_id == box.object_id
    assert list(box.tunnels()) == [8080]
    modal.Sandbox.from_id(box.object_id, client=client).filesystem.write_text("1", "/tmp/kept")
    assert create(image=box.snapshot_filesystem()).filesystem.read_text("/tmp/kept") == "1"
    box.terminate()
    assert box.poll() == 137


def test_connect_token(create):
    access = create("bash", "-c", "echo served > page; python3 -m http.server 8080").create_connect_token()
    assert httpx.get(f"{access.url}/page").status_code == 401
    headers = {"Authorization": f"Bearer {access.token}"}
    eventually(lambda: httpx.get(f"{access.url}/page", headers=headers).text == "served\n")


def test_wrong_secret_is_refused(settings):
    with pytest.raises(exception.AuthError):
        modal.App.lookup("tests", client=modal.Client.from_credentials("ak-local", "wrong"))


def test_javascript_sdk(settings, generation):
    assert run_js("modal-work.js", settings) == {"stdout": "text 1\n", "exitCode": 3, "file": "text"}
