"""URLs with the gateway's own signature, used as a browser would: with no header and no SDK."""

import contextlib
import time

import httpx
import pytest
from harness import Gateway
from harness.drivers import DaytonaV0, DaytonaV2, E2b, Modal
from local_provider import eventually

RULES = """
@id("no-vault")
forbid (principal, action in [Action::"readFile", Action::"writeFile"], resource) when { context.path like "*/vault" };
"""
# Answers with what it was asked, and under which host.
SERVER = """
from http.server import *
class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{self.path} {self.headers['Host']}".encode())
HTTPServer(("", 8000), Echo).serve_forever()
"""


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, upstream):
    with Gateway(tmp_path_factory.mktemp("links"), upstream, "postgres", {"own.cedar": RULES}) as gateway:
        yield gateway


@pytest.fixture
def browser():
    with httpx.Client(trust_env=False) as client:
        yield client


def serve(box):
    box.write("/tmp/server.py", SERVER)
    box.run("setsid python3 /tmp/server.py >/dev/null 2>&1 &")
    eventually(lambda: box.run("curl -s localhost:8000")[0] == 0)


def file_urls(box):
    """How each SDK signs a download and an upload, each of a path and a number of seconds."""
    if isinstance(box, E2b):
        return [
            lambda path, ttl, sign=sign: sign(path, None, ttl) for sign in (box.box.download_url, box.box.upload_url)
        ]
    if isinstance(box, DaytonaV0):
        return box.box.download_url, box.box.upload_url
    signers = box.box.fs.presigned_download_url, box.box.fs.presigned_upload_url
    return [lambda path, ttl, sign=sign: sign(path, expires_in_seconds=ttl) for sign in signers]


@pytest.mark.parametrize("driver", [E2b, DaytonaV0, DaytonaV2])
def test_a_signed_file_url_opens_one_file_in_one_way(gateway, agent, browser, driver):
    with driver() as box, driver():
        download, upload = file_urls(box)
        brief, began = download("/tmp/a b", 1), time.time()
        assert browser.post(upload("/tmp/a b", 60), files={"file": ("other", "text")}).is_success
        url = download("/tmp/a b", 60)
        reply = browser.get(url)
        assert (reply.text, reply.headers["Content-Security-Policy"]) == ("text", "sandbox")
        assert url.startswith(gateway.url) and gateway.calls(agent, action="readFile")[-1]["sandbox"] == box.id

        assert browser.get(url.replace("tmp", "etc")).status_code == 401
        assert browser.post(url.replace("download", "upload"), files={"file": "new"}).status_code == 401
        with contextlib.suppress(DaytonaV2.refusal):
            assert "no-vault" in browser.get(download("/tmp/vault", 60)).text
        assert gateway.calls(agent, decision="deny")[-1]["policies"] == ["no-vault"]
        time.sleep(max(0, began + 2.1 - time.time()))
        assert "expired" in browser.get(brief).text
        if driver is not E2b:
            box.box.rotate_signing_key()
            assert browser.get(url).status_code == 401 and browser.get(download("/tmp/a b", 60)).text == "text"


def test_an_e2b_url_outlasts_a_reconnection(agent, browser):
    with E2b() as box:
        box.write("/tmp/a", "text")
        urls = [box.box.download_url("/tmp/a"), type(box.box).connect(box.id).download_url("/tmp/a")]
        assert [browser.get(url).text for url in urls] == ["text"] * 2


def test_a_daytona_link_leads_through_the_gateway_until_it_is_revoked(gateway, agent, browser):
    with DaytonaV0() as old, DaytonaV2() as new:
        serve(old), serve(new)
        first, second = old.box.create_signed_preview_url(8000), new.box.ports.signed_preview_link(8000)
        for url in first.url, second.url:
            assert url.startswith(gateway.url) and browser.get(f"{url}/a?b").text.startswith("/a?b ")
        assert browser.get(first.url.replace("8000-", "8001-")).status_code == 401
        page = httpx.URL(browser.get(first.url, headers={"Sec-Fetch-Dest": "document"}).headers["Location"])
        assert browser.get(f"{gateway.url}/c", headers={"Host": page.netloc.decode()}).text.startswith("/c ")

        old.box.expire_signed_preview_url(8000, first.token)
        new.box.ports.expire_signed_preview_links()
        assert ["revoked" in browser.get(url).text for url in (first.url, second.url)] == [True] * 2
        assert browser.get(new.box.ports.signed_preview_link(8000).url).is_success
    assert first.token not in gateway.stored_text()


@pytest.mark.parametrize(("generation", "kind"), [("0", "encrypted_ports"), ("1", "unencrypted_ports")])
def test_a_modal_tunnel_leads_through_any_replica(gateway, agent, browser, monkeypatch, generation, kind):
    monkeypatch.setenv("MODAL_SANDBOX_V2", generation)
    box = Modal(**{kind: [8000]})
    serve(box)
    # The SDK assumes TLS, which this gateway does not have.
    url = box.box.tunnels()[8000].url.replace("https", "http")
    assert browser.get(f"{url}/a?b").text == f"/a?b 127.0.0.1:{gateway.port}"
    assert gateway.calls(agent, action="exposePort")[-1]["sandbox"] == box.id
    with gateway.replica() as other:
        assert browser.get(url.replace(gateway.url, other.url)).is_success
    gateway.cli("agents", "suspend", agent.id, "--kill-sandboxes")
    assert "suspended" in browser.get(url).text


def test_a_link_has_a_host_of_its_own_under_the_sandbox_domain(new_gateway, become, browser):
    gateway = new_gateway(sandbox_domain="sandbox.corp.test")
    become(gateway.agent())
    with Modal(encrypted_ports=[8000]) as box:
        serve(box)
        host = box.box.tunnels()[8000].host
        assert len(host.removesuffix(".sandbox.corp.test")) < 64
        assert browser.get(f"{gateway.url}/healthz", headers={"Host": host}).text == f"/healthz {host}"
