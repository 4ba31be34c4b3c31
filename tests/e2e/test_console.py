"""The console, in Chromium. Set SANDGATE_SCREENSHOTS to a directory to keep a picture of each page."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from e2b import Sandbox, SandboxException
from harness import free_port
from harness.admin import token
from harness.gateway import ADMIN_TOKEN
from harness.internet import world
from playwright.sync_api import expect, sync_playwright

RULES = """
@id("granted") permit (principal, action == Action::"connect", resource in Allowlist::"granted");
@id("review-git") @approval("security") @reason("git is reviewed")
forbid (principal, action == Action::"exec", resource) when { context.program == "git" };
"""
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "this test needs Chromium on PATH (on Debian: sudo apt-get install chromium)"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic", "--disable-gpu"])


@pytest.fixture
def page(browser):
    """Fails the test if a script does, if the page breaks its policy, or if it asks another host for anything."""
    page, faults = browser.new_page(viewport={"width": 1360, "height": 860}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: re.match("http(?!://127.0.0.1:)", request.url) and faults.append(request.url))
    yield page
    page.close()
    assert faults == []


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    def policies(plain, _):
        return {"own.cedar": RULES, "allowlists.toml": f'[granted]\nhosts = ["files.test", "127.0.0.1:{plain}"]'}

    directory, listen = tmp_path_factory.mktemp("console"), f"127.0.0.1:{free_port()}"
    for role in ["admin", "auditor"]:
        (directory / role).write_text(token(role))
    admin = {
        "listen": listen,
        "tokens": {role: {"value": {"file": role}, "groups": [role]} for role in ["admin", "auditor"]},
    }
    with world(directory, policies, admin=admin, approvals={"hold": "50s"}) as net:
        net.console = f"http://{listen}"
        yield net


def sign_in(page, net, role="admin", at="overview"):
    page.goto(f"{net.console}/#token={token(role)}")
    expect(page.get_by_text("Signed in as")).to_be_visible()
    page.goto(f"{net.console}/#/{at}")


def look(page, name):
    if directory := os.environ.get("SANDGATE_SCREENSHOTS"):
        page.screenshot(path=f"{directory}/{name}.png")


def attempt(sandbox, *lines):
    for line in lines:
        with contextlib.suppress(SandboxException):
            sandbox.commands.run(line)


def test_the_link_from_dev_signs_in_and_empty_pages_help(page, tmp_path):
    dev = [os.environ["SANDGATE_BIN"], "dev", "--dir", tmp_path / "dev", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(dev, stdout=subprocess.PIPE, text=True) as process:
        try:
            reply = page.goto(next(line for line in process.stdout if "#token=" in line).split()[-1])
            assert "script-src 'self';" in reply.headers["content-security-policy"]
            expect(page.get_by_text("No calls in this period")).to_be_visible()
            look(page, "empty")
            assert "token" not in page.url and page.evaluate("document.cookie") == ""
            for name, words in [("Approvals", "Nothing is waiting"), ("Sandboxes", "No sandbox is running")]:
                page.get_by_role("link", name=name, exact=True).click()
                expect(page.get_by_text(words)).to_be_visible()
            page.get_by_role("button", name="Sign out").click()
            page.get_by_label("Admin token").fill("wrong")
            page.keyboard.press("Enter")
            expect(page.get_by_role("alert")).to_have_text("the token is not known")
            look(page, "sign-in")
        finally:
            process.terminate()


def test_search_is_live_works_by_keyboard_and_drafts_a_rule(page, net, become):
    become(net.gateway.agent())
    sign_in(page, net, at="audit")
    expect(page.get_by_role("heading", name="Audit log")).to_be_visible()
    with Sandbox.create() as sandbox:
        attempt(sandbox, "ls", f"cat /etc/shadow '{MARKUP}\u202e'")
    row = page.get_by_role("button", name="cat /etc/shadow")
    expect(row).to_have_text(f"cat /etc/shadow '{MARKUP}\\u{{202e}}'")
    look(page, "audit")
    page.keyboard.press("/")
    page.keyboard.type("SHADOW\n")
    expect(page.locator("tbody tr")).to_have_count(1)
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    assert len(download.value.path().read_text().splitlines()) == 2

    row.press("Enter")
    page.get_by_role("button", name="Draft a rule").press("Enter")
    expect(page.locator(".draft")).to_contain_text('context.path == "/etc/shadow"')
    expect(page.locator(".draft")).to_contain_text("It would change 1 of")
    look(page, "draft")
    assert page.locator("main img, dialog img, body script").count() == 0
    page.keyboard.press("Escape")
    expect(row).to_be_focused()
    page.get_by_role("button", name="Verify the log").click()
    expect(page.get_by_text("The log is whole")).to_be_visible()


def test_a_timeline_has_each_connection_under_its_command(page, net, become):
    become(net.gateway.agent())
    with Sandbox.create() as sandbox:
        attempt(
            sandbox, "uname -a", f"curl -s http://files.test:{net.plain.server_port}/", "curl https://unlisted.test"
        )
        sign_in(page, net, at="sandboxes")
        page.get_by_role("link", name=sandbox.sandbox_id).click()
        expect(page.locator(".timeline > li", has_text="curl -s").locator("ol")).to_contain_text("files.test")
    look(page, "timeline")
    page.get_by_role("link", name="Overview").click()
    expect(page.locator(".ranking a", has_text="unlisted.test")).to_be_visible()
    grounds = []
    for scheme in ["light", "dark"]:
        page.emulate_media(color_scheme=scheme)
        grounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        look(page, f"overview-{scheme}")
    page.get_by_role("button", name="Switch theme").click()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == grounds[0] != grounds[1]


def test_an_approval_in_the_inbox_lets_the_held_call_go_on(page, net, become):
    become(net.gateway.agent())
    sign_in(page, net, at="approvals")
    with Sandbox.create() as sandbox, ThreadPoolExecutor() as pool:
        held = pool.submit(sandbox.commands.run, "git init -q one")
        page.get_by_label("Approval covers").select_option(label="Any call running git init, for 15 minutes")
        page.get_by_label("Comment").fill("fine")
        page.keyboard.press("Enter")
        look(page, "approvals")
        assert len(net.gateway.json("approvals", "list")) == 1
        page.get_by_role("button", name="Approve").click()
        assert held.result().exit_code == sandbox.commands.run("git init -q two").exit_code == 0
    page.get_by_role("button", name="Withdraw").click()
    expect(page.locator("tbody")).to_contain_text("rejected")


def test_the_kill_switch_needs_the_role_and_the_consoles_header(page, net):
    agent = net.gateway.agent("--purpose", MARKUP)
    for role in ["auditor", "admin"]:
        sign_in(page, net, role, at="agents")
        expect(page.locator("footer b")).to_have_text(role)
        page.get_by_role("button", name=f"Suspend {agent.id}").click()
        page.keyboard.type("a drill\n")
        if role == "auditor":
            expect(page.locator("dialog")).to_contain_text("auditor has no role that permits suspendAgents")
    expect(page.locator("tr", has_text=MARKUP)).to_contain_text("suspended")
    look(page, "agents")
    forged = """id => fetch(`/v1/agents/${encodeURIComponent(id)}/resume`,
        {method: "POST", headers: {"Content-Type": "application/json"}, body: "{}"}).then(reply => reply.status)"""
    assert page.evaluate(forged, agent.id) == 403
    assert net.gateway.http(agent).get("/v2/sandboxes").is_client_error


def test_the_playground_tries_rules_and_names_the_line_of_a_mistake(page, net):
    sign_in(page, net, "auditor", at="playground")
    page.get_by_label("Shell line").fill("ls; whoami")
    rule = '@id("tried")\nforbid (principal, action == Action::"exec", resource) when { context.program == "whoami" };'
    page.get_by_label("More rules").fill(rule)
    page.keyboard.press("Control+Enter")
    expect(page.locator(".verdict")).to_contain_text("refused by rule tried")
    look(page, "playground")
    page.get_by_label("More rules").fill(rule.replace("program", "programme"))
    page.get_by_role("button", name="Decide").click()
    expect(page.locator("form .problem")).to_contain_text("playground.cedar:2")


def test_the_evidence_pack_opens_from_a_file(page, net, tmp_path):
    sign_in(page, net, "auditor", at="reports")
    with page.expect_download() as download:
        page.get_by_role("link", name="Evidence pack as html").click()
    download.value.save_as(tmp_path / "pack.html")
    page.goto((tmp_path / "pack.html").as_uri())
    expect(page.get_by_text("no claim of compliance")).to_be_visible()
    expect(page.get_by_role("img", name="Calls over time")).to_be_visible()
    look(page, "evidence")


def test_a_large_build_is_folded_and_paged_under_its_command(page, new_gateway):
    gateway, exec_id = new_gateway(), str(uuid.uuid4())

    def record(seq, action, summary, **more):
        time, id = datetime.now(UTC), more.pop("id", str(uuid.uuid4()))
        columns = {"id": id, "agent": "spiffe://test/a", "provider": "e2b", "sandbox": "s", "action": action}
        body = {"time": time.isoformat(), "summary": summary, "decision": "allow", "policies": [], "policy_version": ""}
        body |= columns | more
        stored = json.dumps(body, separators=(",", ":"))
        values = "', '".join([*columns.values(), body["decision"], f"action:{action}", stored])
        gateway.sql(
            f"INSERT INTO audit_records VALUES ('planted', {seq}, {int(time.timestamp() * 1e6)}, 'decision', "
            f"'{values}', x'', x'')"
        )

    def started(id):
        path, arguments = ("/usr/bin/cc", ["-c", f"{id}.c"]) if id > 1 else ("/usr/bin/make", [MARKUP])
        parent = None if id == 1 else id - 1 if id % 2 else 1
        return {"kind": "started", "id": id, "parent": parent, "pid": 40 + id, "path": path, "arguments": arguments}

    record(0, "exec", "make", id=exec_id, guard="enforce")
    record(1, "readFile", "/home/user/.aws/credentials", parent=exec_id, decision="deny")
    for batch in range(10):
        events = [started(batch * 1000 + id) for id in range(1, 1001)]
        events.append({"kind": "written", "by": 2, "path": f"/home/user/{batch}.o"})
        record(2 + batch, "activity", "a batch", parent=exec_id, activity={"events": events, "dropped": 0})
    record(12, "exec", "ls", guard="unguarded")

    page.goto(f"http://{gateway.settings['admin']['listen']}/#token={ADMIN_TOKEN}")
    page.get_by_role("link", name="Audit log", exact=True).click()
    expect(page.locator("tbody tr", has_not_text=re.compile("signIn|loadPolicies|loadRoles"))).to_have_count(3)
    page.get_by_role("link", name="s", exact=True).first.click()
    expect(page.locator(".timeline > li", has_text="unguarded")).to_have_count(1)
    expect(page.locator(".lines")).to_have_count(0)
    page.get_by_text("Processes and files").click()
    expect(page.get_by_text("10000 programs started, 10 files written")).to_be_visible()
    processes = page.get_by_role("group", name="Processes", exact=True).locator("div")
    expect(processes).to_have_count(100)
    expect(processes.first).to_contain_text(MARKUP)
    page.get_by_role("button", name="Show more").click()
    expect(processes).to_have_count(200)
    page.set_viewport_size({"width": 1360, "height": 1100})
    look(page, "activity")
    assert page.locator("main img").count() == 0

    printed = gateway.cli("audit", "query", "--parent", exec_id, "--limit", "3")
    assert "\n  42  /usr/bin/cc -c 2.c\n    43  /usr/bin/cc -c 3.c\n… and 9997 more" in printed
    assert "written  /home/user/0.o  (by /usr/bin/cc)" in printed


def test_a_lead_and_an_approver_each_see_their_own_part(page, new_gateway, tmp_path, become):
    people = {"lead": ["team-lead", "a"], "approver": ["approver", "security"]}
    for name in people:
        (tmp_path / name).write_text(token(name))
    tokens = {name: {"value": {"file": tmp_path / name}, "groups": groups} for name, groups in people.items()}
    files = {"teams.toml": "[a]\n[b]", "own.cedar": RULES, "allowlists.toml": "granted.hosts = []"}
    gateway = new_gateway(policies=files, admin={"tokens": tokens})
    for team in "ab":
        become(gateway.agent("--group", team))
        with Sandbox.create() as sandbox:
            pytest.raises(SandboxException, sandbox.commands.run, f"git status of-team-{team}")
    site = SimpleNamespace(console=f"http://{gateway.settings['admin']['listen']}")

    sign_in(page, site, "lead", at="audit")
    expect(page.locator("tbody")).to_contain_text("of-team-a")
    expect(page.locator("tbody")).not_to_contain_text("of-team-b")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_text("Signed in as")).to_have_count(0)
    sign_in(page, site, "approver", at="approvals")
    expect(page.locator("main")).to_contain_text("of-team-b")
    expect(page.get_by_role("link", name="Audit log")).to_have_count(0)
