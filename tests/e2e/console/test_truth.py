"""What the console says is what happened."""

import csv
import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import modal
import pytest
from e2b import Sandbox
from harness.admin import with_admin
from harness.drivers import Modal
from playwright.sync_api import expect

from . import attempt, look, sign_in


def test_a_background_command_is_detached_until_any_replica_learns_its_exit(page, net, become):
    agent = become(net.gateway.agent())
    with Sandbox.create() as sandbox:
        command = sandbox.commands.run("until test -e go; do sleep 0.05; done", background=True)
        sign_in(page, net.other, at=f"audit?agent={agent.id}")
        row = page.locator("tr", has_text="until test")
        expect(row).to_contain_text("running")
        command.disconnect()
        expect(row).to_contain_text("detached")

        there = Sandbox.connect(sandbox.sandbox_id, api_url=net.other.url, sandbox_url=net.other.url)
        joined = there.commands.connect(command.pid)
        there.files.write("go", "")
        assert joined.wait().exit_code == 0
        expect(row).to_contain_text("exit 0")


# Playwright keeps an event loop on this thread.
@pytest.mark.filterwarnings("ignore:A blocking Modal interface")
def test_arguments_breaks_polls_and_an_entrypoint_read_as_they_are(page, net, become):
    agent = become(net.gateway.agent())
    with Modal() as driver:
        driver.box.exec("echo", "a; rm -rf /").wait()
        driver.run("echo one\necho two")
        driver.box.poll()
        app = modal.App.lookup("console", create_if_missing=True, client=driver.client)
        modal.Sandbox.create("sh", "-c", "exit 7", app=app, client=driver.client).wait()
    sign_in(page, net.other, at=f"audit?agent={agent.id}")
    expect(page.locator("tr", has_text="exec").filter(has_text="exit 7 ·")).to_have_count(1)
    for words in ["echo 'a; rm -rf /'", "echo one ⏎ echo two"]:
        expect(page.locator("tbody")).to_contain_text(words)
    expect(page.locator("tbody time").first).to_contain_text(re.compile("P[SD]T"))
    polls = page.get_by_role("cell", name="inspect", exact=True)
    expect(polls).to_have_count(0)
    page.get_by_label("Show polling").check()
    expect(polls.first).to_be_visible()
    printed = net.gateway.cli("audit", "query", "--agent", agent.id, "--no-polls")
    assert "echo 'a; rm -rf /'" in printed and "echo one echo two" not in printed and "inspect" not in printed


def test_what_has_expired_or_is_paused_says_so(page, net, become):
    agent = become(net.gateway.agent())
    brief, paused, running = Sandbox.create(timeout=1), Sandbox.create(), Sandbox.create()
    paused.pause()
    sign_in(page, net.other, at=f"agents?id={agent.id}")
    for sandbox, state in [(brief, "expired"), (paused, "paused"), (running, "running")]:
        expect(page.locator("tr", has_text=sandbox.sandbox_id).locator(".badge")).to_have_text(state)
    net.gateway.cli("agents", "register", agent.id, "--expires", (datetime.now(UTC) + timedelta(seconds=2)).isoformat())
    expect(page.locator("dl .badge").first).to_have_text("expired")


def test_the_playground_refuses_where_the_gateway_would(page, net):
    active, suspended = net.gateway.agent(), net.gateway.agent()
    net.gateway.cli("agents", "suspend", suspended.id)
    sign_in(page, net.other, "auditor", at="playground")
    for line, agent, template, words in [
        ("date", active.id, "", "Every part of it is allowed"),
        ("date", suspended.id, "", "is suspended"),
        ("date", f"{active.id}x", "", "not registered"),
        ("date", active.id, "gpu", "no-dates-in-gpu"),
        ("tty", active.id, "", "certificates-only"),
    ]:
        for label, text in {"Shell line": line, "Agent": agent, "Template of a new sandbox": template}.items():
            page.get_by_label(label, exact=True).fill(text)
        page.get_by_role("button", name="Decide").click()
        expect(page.locator(".verdict")).to_contain_text(words)
    page.get_by_label("Identity").select_option("A certificate")
    page.get_by_role("button", name="Decide").click()
    expect(page.locator(".verdict")).to_contain_text("Every part of it is allowed")


def test_a_figure_is_the_list_that_it_opens_and_a_day_is_the_readers(page, net, become):
    become(net.gateway.agent())
    with Sandbox.create() as sandbox:
        attempt(sandbox, "true", "cat /etc/shadow", "curl https://unlisted.test")
    sign_in(page, net.other, at="overview?period=30d")
    last = net.gateway.calls()[-1]["time"]
    day = datetime.fromisoformat(last).astimezone(ZoneInfo("America/Los_Angeles"))
    expect(page.locator(".columns div:has(i)").last).to_have_attribute("title", re.compile(f"^{day:%b} {day.day}:"))
    figures = page.locator("a.figure[href*=audit], .ranking a")
    links = figures.evaluate_all("all => all.map(it => [it.href, Number(it.querySelector('b').textContent)])")
    assert len(links) > 6
    for address, count in links:
        page.goto(address)
        expect(page.locator("tbody tr, .empty").first).to_be_visible()
        expect(page.locator("tbody tr")).to_have_count(count)


def test_a_csv_has_the_whole_command_and_how_it_ended(page, net, become):
    agent, line = become(net.gateway.agent()), f"echo {'long ' * 400}end"
    with Sandbox.create() as sandbox:
        attempt(sandbox, line)
    net.gateway.settled_calls(agent)
    sign_in(page, net.other, at=f"audit?agent={agent.id}&action=exec")
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    (row,) = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    assert (row["summary"], row["status"], row["error"]) == (line, "200", "")


def test_shadow_mode_and_a_failed_verification_stand_out(page, tmp_path, upstream, become):
    with with_admin(tmp_path, upstream) as gateway:
        gateway.stop()
        gateway.configure(policies={"shadow": True})
        become(gateway.start().agent())
        with Sandbox.create() as sandbox:
            attempt(sandbox, "true || cat /etc/shadow")
        sign_in(page, gateway)
        page.locator(".card", has_text="Would have been refused").get_by_role("link").click()
        expect(page.locator("tbody .badge")).to_have_text(["would deny"])
        page.get_by_role("link", name="Playground").click()
        page.get_by_role("button", name="sudo rm").click()
        expect(page.get_by_text("The gateway is in shadow mode")).to_be_visible()

        gateway.settled_calls()
        gateway.sql("UPDATE audit_records SET body = replace(body, 'shadow', 'passwd')")
        page.get_by_role("link", name="Reports").click()
        with page.expect_download() as download:
            page.get_by_role("link", name="Evidence pack as html").click()
    download.value.save_as(tmp_path / "pack.html")
    page.goto((tmp_path / "pack.html").as_uri())
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(page.get_by_role("alert")).to_contain_text("FAILED verification")
    look(page, "failed-evidence")
