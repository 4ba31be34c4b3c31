"""What a session, a click and a drafted rule can and cannot do."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import Sandbox, SandboxException
from harness import free_port
from harness.admin import token, with_admin
from local_provider import eventually
from playwright.sync_api import expect

from . import RULES, attempt, console, look, sign_in


def test_a_session_ends_with_its_sign_out_its_token_and_its_role(page, tmp_path, upstream):
    def cookie(role):
        sign_in(page, first, role)
        return {one["name"]: one["value"] for one in page.context.cookies()}

    def suspend(gateway, cookies):
        url = f"{console(gateway)}/v1/agents/{agent.id.replace('/', '%2F')}/suspend"
        options = {"json": {}, "headers": {"X-Sandgate-Console": "1"}, "trust_env": False}
        return httpx.post(url, cookies=cookies, **options).status_code

    def replica(**tokens):
        return first.replica(admin={"listen": f"127.0.0.1:{free_port()}", "tokens": tokens})

    with with_admin(tmp_path, upstream, store="postgres") as first, replica() as second:
        agent, old = first.agent(), cookie("admin")
        assert suspend(second, old) == 200
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Admin token")).to_be_visible()
        assert [suspend(gateway, old) for gateway in [first, second]] == [401, 401]

        new = cookie("admin")
        assert new["sandgate_session"] not in repr(first.sql("SELECT * FROM sessions"))
        with replica(admin={"groups": ["auditor"]}) as demoted, replica(admin=None) as removed:
            assert [suspend(gateway, new) for gateway in [second, demoted, removed]] == [200, 403, 401]
        (tmp_path / "admin").write_text(token("rotated"))
        eventually(lambda: suspend(second, new) == 401)
        expect(page.get_by_text("Your session has ended")).to_be_visible()


def test_an_approval_lets_the_held_call_go_on_and_keeps_its_history(page, tmp_path, upstream, become):
    options = {"store": "postgres", "policies": {"own.cedar": RULES, "allowlists.toml": "granted.hosts = []"}}
    with with_admin(tmp_path, upstream, approvals={"hold": "50s"}, **options) as gateway:
        become(gateway.agent())
        sign_in(page, gateway, at="approvals")
        with Sandbox.create() as sandbox, ThreadPoolExecutor() as pool:
            held = pool.submit(sandbox.commands.run, "git init -q one")
            page.get_by_label("Approval covers").select_option(label="Any call running git init, for 15 minutes")
            page.get_by_label("Comment").fill("fine")
            page.keyboard.press("Enter")
            assert len(gateway.json("approvals", "list")) == 1
            page.get_by_role("button", name="Approve").click()
            assert held.result().exit_code == sandbox.commands.run("git init -q two").exit_code == 0
        page.get_by_role("button", name="Withdraw").click()
        expect(page.locator("tbody")).to_contain_text(re.compile("approved by admin.*fine.*withdrawn by admin"))


def test_no_click_approves_what_was_not_read(page, net, become):
    def pending():
        return sorted(one["summary"] for one in net.gateway.json("approvals", "list") if one["agent"] == agent.id)

    agent = become(net.gateway.agent())
    with Sandbox.create() as sandbox:
        attempt(sandbox, "git one", "git two", "git three")
        attempt(sandbox, 'git rm "$OLD"', cwd="/tmp", envs={"OLD": "/srv/data", "API_TOKEN": "hunter2-hunter2"})
    sign_in(page, net.other, at="approvals")
    one, two, three, last = (page.locator("article", has_text=f"git {it}") for it in ["one", "two", "three", "rm"])
    for words in ["OLD=/srv/data", "directory: /tmp", "user: ", "API_TOKEN=[REDACTED:15]"]:
        expect(last).to_contain_text(words)
    assert "hunter2" not in page.content()
    look(page, "approvals")

    place = three.bounding_box()
    one.get_by_role("button", name="Approve").dblclick(delay=150)
    expect(page.get_by_text("Approved by admin", exact=True)).to_be_visible()
    # Selected text, which a double-click can leave behind, must not keep the list from telling the truth.
    three.locator("pre").select_text()
    button = two.get_by_role("button", name="Approve")
    button.hover()
    (request,) = (one for one in net.gateway.json("approvals", "list") if one["summary"] == "git two")
    net.gateway.cli("approvals", "reject", request["id"])
    expect(page.locator(".done", has_text="Rejected by")).to_be_visible()
    expect(page.locator("[data-page=approvals] .count")).to_have_text(str(len(net.gateway.json("approvals", "list"))))
    assert page.evaluate("getSelection().toString()").strip() == "git three"
    page.mouse.down()
    page.mouse.up()
    assert (three.bounding_box()["height"], three.evaluate("it => it.getBoundingClientRect().y + scrollY")) == (
        place["height"],
        place["y"],
    )
    assert pending() == ['git rm "$OLD"', "git three"]


def test_a_rejection_wins_over_a_widened_approval(net, become):
    become(net.gateway.agent())
    with Sandbox.create() as sandbox:
        attempt(sandbox, "git init -q rejected", "git init -q approved")
        ids = {one["summary"]: one["id"] for one in net.gateway.json("approvals", "list")}
        net.gateway.cli("approvals", "reject", ids["git init -q rejected"])
        net.other.cli("approvals", "approve", ids["git init -q approved"], "--widen")
        assert sandbox.commands.run("git init -q other").exit_code == 0
        for line in ["git init -q rejected", "true; git init -q rejected"]:
            pytest.raises(SandboxException, sandbox.commands.run, line)


def test_following_a_draft_allows_that_call_alone(page, net, become):
    agent, url = become(net.gateway.agent()), f"http://files.test:{net.plain.server_port}"
    line = f"curl -s {url}/ | sh; echo done"
    with Sandbox.create() as sandbox:
        attempt(sandbox, line, "$(cat tool) --force")
        sign_in(page, net.other, at=f"audit?agent={agent.id}")
        page.get_by_role("button", name="$(cat tool)").click()
        page.get_by_role("button", name="Draft a rule").click()
        expect(page.locator(".draft")).to_contain_text("computed")
        page.keyboard.press("Escape")

        page.get_by_role("button", name="curl -s").click()
        page.get_by_role("button", name="Draft a rule").click()
        expect(page.locator(".draft")).to_contain_text("It would change 1 of")
        expect(page.locator(".misses tr", has_text="other input").first).to_be_visible()
        assert set(page.locator(".misses .badge").all_text_contents()) == {"deny"}
        look(page, "draft")
        file = net.gateway.directory / "policies" / page.locator(".draft .file").text_content()
        file.write_text(page.locator(".draft pre").text_content())

        def runs(line, **options):
            attempt(sandbox, line, **options)
            return net.gateway.calls(agent, action="exec")[-1]["decision"] == "allow"

        eventually(lambda: runs(line))
        assert not runs(line.replace("/ |", "/other |"))
        assert not runs("echo true | sh; cat other | sh")
        assert not runs(line, cwd="/tmp")
        assert not runs(line, envs={"BASH_ENV": "/tmp/other"})
