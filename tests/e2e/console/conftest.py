import re
import shutil

import pytest
from harness import free_port
from harness.admin import token
from harness.internet import world
from playwright.sync_api import sync_playwright

from . import RULES

MORE_RULES = """
@id("watch-id") @alert("high")
forbid (principal, action == Action::"exec", resource) when { context.program == "id" };
@id("no-dates-in-gpu") forbid (principal, action == Action::"exec", resource)
when { context.program == "date" && resource.template == "gpu" };
@id("certificates-only") forbid (principal, action == Action::"exec", resource)
when { context.program == "tty" && context.auth != "x509" };
"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "this test needs Chromium on PATH (on Debian: sudo apt-get install chromium)"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic", "--disable-gpu"])


@pytest.fixture
def page(browser):
    """West of UTC. Fails the test if a script does, if the page breaks its policy, or if it asks another host."""
    place = {"locale": "en-US", "timezone_id": "America/Los_Angeles"}
    page, faults = browser.new_page(viewport={"width": 1360, "height": 860}, **place), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: re.match("http(?!://127.0.0.1:)", request.url) and faults.append(request.url))
    yield page
    page.close()
    assert faults == []


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    """Two replicas on Postgres. Agents call `gateway`, and people mostly look through `other`."""

    def policies(plain, _):
        hosts = f'[granted]\nhosts = ["files.test", "127.0.0.1:{plain}"]'
        return {"own.cedar": RULES + MORE_RULES, "allowlists.toml": hosts}

    directory, roles = tmp_path_factory.mktemp("console"), ["admin", "auditor"]
    for role in roles:
        (directory / role).write_text(token(role))
    admin = {"tokens": {role: {"value": {"file": role}, "groups": [role]} for role in roles}}
    with world(directory, policies, store="postgres", admin=admin, approvals={"hold": "0s"}) as net:
        listeners = {name: {"listen": f"127.0.0.1:{free_port()}"} for name in ["admin", "egress"]}
        with net.gateway.replica(**listeners) as net.other:
            yield net
