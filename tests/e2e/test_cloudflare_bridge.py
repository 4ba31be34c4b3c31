"""Cloudflare's real bridge, under miniflare. Its container answers a command with the line that it was sent."""

import contextlib
import re
import shlex
import subprocess
from types import SimpleNamespace

import pytest
from further.base import world
from further.cloudflare import Cloudflare
from harness import free_port
from local_provider import JS, KEY


@contextlib.contextmanager
def bridge(_):
    command = ["node", JS / "further/cloudflare-bridge.js", str(free_port()), KEY]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        url = server.stdout.readline().strip()
        assert url, "miniflare did not start"
        try:
            account = {"api_url": url, "api_key": {"file": "provider.key"}} | Cloudflare.account
            # The real server judges each request itself, so none is kept to be checked afterwards.
            yield SimpleNamespace(account=account, seen=[])
        finally:
            server.stdin.close()
            server.wait(30)


@pytest.fixture(scope="module")
def it(tmp_path_factory):
    driver = SimpleNamespace(kind="cloudflare", store="sqlite", provider=bridge)
    with world(driver, tmp_path_factory.mktemp("bridge")) as it:
        it.agent = it.gateway.agent()
        with contextlib.closing(Cloudflare(it.gateway.url, it.agent.token)) as it.owner:
            it.box = it.owner.create()
            yield it


def call(it, method, route, **options):
    with it.gateway.http() as client:
        headers = {"Authorization": f"Bearer {it.agent.token}"}
        return client.request(method, f"/providers/cloudflare/v1{route}", headers=headers, **options)


def test_the_shell_gets_the_words_that_policy_saw(it):
    done = it.owner.wait(it.owner.session(it.box).exec("echo", "plain", "a-b", shell=False))
    assert (done.exit_code, shlex.split(done.stdout.decode())) == (0, ["echo", "plain", "a-b"])
    refused = call(it, "POST", f"/sandbox/{it.box}/exec", json={"argv": ["A=1", "blocked"]})
    assert refused.status_code == 400 and "must name a program" in refused.text


def test_a_file_keeps_the_name_that_was_decided(it):
    name = "node_modules/@types/a+b.ts"
    assert call(it, "PUT", f"/sandbox/{it.box}/file/workspace/{name}", content=b"text").is_success
    assert call(it, "GET", f"/sandbox/{it.box}/file/workspace/{name}").text == "text"
    assert "/workspace/@types/missing" in call(it, "GET", f"/sandbox/{it.box}/file/workspace/@types/missing").text


def test_every_route_of_the_bridge_is_mapped_or_left_out_on_purpose(it):
    source = (JS / "node_modules/@cloudflare/sandbox/dist/bridge/index.js").read_text()
    routes = re.findall(r"app\.(get|post|put|patch|delete)\(`\$\{apiPrefix\}([^`]+)`", source)
    box, unknown = it.owner.create(), set()
    for method, route in routes:
        path = route.replace(":id", box).replace("*", "workspace/a")
        if "does not know the route" in call(it, method.upper(), path).text:
            unknown.add(route.removeprefix("/sandbox/:id").split("/")[1].split(".")[0])
    assert len(routes) > 15 and unknown == {"pty", "session", "tunnel", "mount", "unmount", "pool", "openapi"}
