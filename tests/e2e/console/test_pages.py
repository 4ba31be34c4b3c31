"""Each page's everyday job."""

import json
import os
import re
import subprocess
import uuid
from datetime import UTC, datetime

import pytest
from e2b import Sandbox, SandboxException
from harness.admin import token
from harness.gateway import ADMIN_TOKEN, DOMAIN
from local_provider import eventually
from playwright.sync_api import expect

from . import MARKUP, RULES, attempt, console, look, sign_in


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


def test_search_is_live_and_works_by_keyboard(page, net, become):
    become(net.gateway.agent())
    sign_in(page, net.other, at="audit")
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
    expect(page.locator("dialog")).to_contain_text("credential-files")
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
        sign_in(page, net.other, at="sandboxes")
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


def test_the_kill_switch_needs_the_role_and_the_consoles_header(page, net):
    agent = net.gateway.agent("--purpose", MARKUP)
    sign_in(page, net.other, "auditor", at="agents")
    expect(page.locator("tr", has_text=MARKUP)).to_contain_text("active")
    expect(page.locator("tbody button")).to_have_count(0)
    sign_in(page, net.other, at="agents")
    page.get_by_role("button", name=f"Suspend {agent.id}").click()
    page.keyboard.type("a drill\n")
    expect(page.locator("tr", has_text=MARKUP)).to_contain_text("suspended")
    look(page, "agents")
    forged = """id => fetch(`/v1/agents/${encodeURIComponent(id)}/resume`,
        {method: "POST", headers: {"Content-Type": "application/json"}, body: "{}"}).then(reply => reply.status)"""
    assert page.evaluate(forged, agent.id) == 403
    assert net.gateway.http(agent).get("/v2/sandboxes").is_client_error


def test_the_playground_tries_rules_and_names_the_line_of_a_mistake(page, net):
    sign_in(page, net.other, "auditor", at="playground")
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
    sign_in(page, net.other, "auditor", at="reports")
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

    page.goto(f"{console(gateway)}/#token={ADMIN_TOKEN}")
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

    sign_in(page, gateway, "lead", at="audit")
    expect(page.locator("tbody")).to_contain_text("of-team-a")
    expect(page.locator("tbody")).not_to_contain_text("of-team-b")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_text("Signed in as")).to_have_count(0)
    sign_in(page, gateway, "approver", at="approvals")
    expect(page.locator("main")).to_contain_text("of-team-b")
    expect(page.get_by_role("link", name="Audit log")).to_have_count(0)


def test_one_box_finds_an_audit_id_a_sandbox_and_an_agent(page, net, become):
    for _ in range(2):
        agent = become(net.gateway.agent())
        with Sandbox.create() as sandbox:
            attempt(sandbox, "true")
    calls = net.gateway.calls(agent)
    assert len(calls) == 3
    sign_in(page, net.other, at="audit")
    short = agent.id.removeprefix(f"spiffe://{DOMAIN}/")
    for typed, rows in [(calls[1]["id"], 1), (f" {sandbox.sandbox_id} ", 3), ("no such thing", 0), (short, 3)]:
        page.get_by_role("searchbox").fill(typed)
        page.keyboard.press("Enter")
        expect(page.locator("tbody tr", has_not_text=re.compile("registerAgent|issue"))).to_have_count(rows)


def test_older_calls_are_older_after_more_traffic(page, net, become):
    agent = become(net.gateway.agent())
    with Sandbox.create() as sandbox:
        attempt(sandbox, *(f"cat /etc/shadow {number}" for number in range(105)))
        sign_in(page, net.other, at=f"audit?agent={agent.id}&action=exec")
        rows = page.locator("tbody button.summary")
        expect(rows).to_have_count(100)
        page.get_by_label("Live").uncheck()
        attempt(sandbox, *["cat /etc/shadow newer"] * 10)
    page.get_by_role("button", name="Show older calls").click()
    expect(rows).to_have_text([f"cat /etc/shadow {number}" for number in reversed(range(105))])


def test_a_date_range_is_shared_by_its_address(page, browser, net):
    sign_in(page, net.other, at="audit")
    expect(page.locator("tbody tr").first).to_be_visible()
    page.get_by_label("Period").select_option("Last quarter")
    expect(page.get_by_text("No calls match")).to_be_visible()
    assert re.fullmatch(r"\d{4}-(01|04|07|10)-01", page.get_by_label("From").input_value())
    page.get_by_label("From").fill("2026-01-01")
    page.get_by_label("To", exact=True).fill("2026-03-31")
    bounds = "since=2026-01-01T08%3A00%3A00.000Z&until=2026-04-01T07%3A00%3A00.000Z"
    expect(page).to_have_url(re.compile(bounds))

    with browser.new_context(timezone_id="Asia/Tokyo", storage_state=page.context.storage_state()) as colleague:
        theirs = colleague.new_page()
        for name, link in [("audit", "CSV"), ("reports", "Evidence pack as html")]:
            theirs.goto(page.url.replace("#/audit", f"#/{name}"))
            expect(theirs.get_by_role("link", name=link, exact=True)).to_have_attribute("href", re.compile(bounds))


def test_a_pending_agent_is_admitted_and_a_fleets_member_is_found(page, net, become):
    stranger = net.gateway.agent(register=False)
    assert net.gateway.http(stranger).get("/v2/sandboxes").is_client_error
    sign_in(page, net.other, at="agents")
    page.get_by_role("button", name=f"Admit {stranger.id}").click()
    page.get_by_label("Owner").fill("platform")
    page.keyboard.press("Enter")
    eventually(lambda: net.gateway.http(stranger).get("/v2/sandboxes").is_success)

    member = f"spiffe://{DOMAIN}/ci/job-4711"
    net.gateway.cli("agents", "register", f"spiffe://{DOMAIN}/ci/*", "--owner", "builds")
    exception = f'[[exception]]\nid = "e"\nrule = "review-git"\nagent = "{member}"\nowner = "o"\nreason = "r"\n'
    (net.gateway.directory / "policies/exceptions.toml").write_text(f"{exception}expires = 2099-01-01")
    with Sandbox.create(api_key=net.gateway.cli("agents", "token", member).strip(), **urls(net.gateway)) as sandbox:
        page.reload()
        page.get_by_role("searchbox").fill("4711")
        page.get_by_role("link", name="ci/job-4711").click()
        for words in ["builds", sandbox.sandbox_id, "files.test", "e lifts review-git"]:
            expect(page.locator("main")).to_contain_text(words)
        look(page, "agent")


def urls(gateway):
    return {"api_url": gateway.url, "sandbox_url": gateway.url}


def test_an_alert_leads_to_a_quarantine(page, net, become):
    become(net.gateway.agent())
    sandbox = Sandbox.create()
    attempt(sandbox, "id", "id")
    sign_in(page, net.other, at="alerts")
    card = page.locator("article", has_text=sandbox.sandbox_id)
    expect(card).to_contain_text("2, the last at")
    look(page, "alerts")
    card.get_by_role("button", name="Acknowledge").click()
    page.locator("tbody").get_by_role("link", name="watch-id").click()
    page.get_by_role("link", name=sandbox.sandbox_id).click()
    page.get_by_role("button", name="Quarantine").click()
    page.keyboard.type("a drill\n")
    expect(page.locator("dl")).to_contain_text("network: done")
    look(page, "quarantine")
    pytest.raises(SandboxException, sandbox.commands.run, "true").match("quarantine")


def test_each_replicas_version_and_a_failed_reload_are_shown(page, net):
    sign_in(page, net.other, "auditor", at="policies")
    expect(page.locator("tr", has_text="its own files")).to_have_count(2)
    broken = net.gateway.directory / "policies/broken.cedar"
    broken.write_text("permit (")
    try:
        expect(page.locator(".banners")).to_contain_text(re.compile("2 of 2 replicas could not reload.*broken.cedar"))
        look(page, "policies")
    finally:
        broken.unlink()
