"""Single sign-on against npm's oidc-provider, and `sandgate login`."""

import json
import os
import re
import stat
import subprocess
import uuid

import pytest
from harness import free_port
from harness.admin import token, with_admin
from local_provider import JS
from playwright.sync_api import expect

from . import console, look, sign_in

SECRET = "a secret: with+marks&to/escape"
GROUPS = [str(uuid.uuid4()) for _ in range(200)]
PEOPLE = {
    "many": {"email": "many@corp.test", "email_verified": "true", "realm_access": {"roles": GROUPS}},
    "one": {"realm_access": {"roles": "/Auditors"}},
    "named": {"email": "Named@corp.test"},
    "outsider": {"email": "outsider@corp.test", "realm_access": {"roles": ["admin", "sales"]}},
    "unverified": {"email": "named@corp.test", "email_verified": False},
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, upstream):
    directory, port = tmp_path_factory.mktemp("sign-in"), free_port()
    (directory / "secret").write_text(SECRET)
    oidc = {
        "issuer": f"http://127.0.0.1:{port}",
        "client_id": "sandgate",
        "client_secret": {"file": "secret"},
        "groups_claim": "/realm_access/roles",
        "groups": {GROUPS[-1]: ["admin"], "/Auditors": ["auditor"]},
        "people": {"named@corp.test": ["approver"]},
    }
    gateway = with_admin(directory, upstream, {"oidc": oidc}, store="postgres")
    settings = {"port": port, "callback": f"{gateway.admin_url}/auth/callback", "secret": SECRET, "people": PEOPLE}
    command, env = ["node", JS / "identity-provider.js"], os.environ | {"SETTINGS": json.dumps(settings)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as provider:
        try:
            assert "ready\n" in provider.stdout
            with gateway:
                yield gateway
        finally:
            provider.kill()


def single_sign_on(page, address, login):
    page.goto(address)
    page.get_by_role("link", name="single sign-on").click()
    page.get_by_role("textbox").fill(login)
    page.get_by_role("button", name="Continue").click()


@pytest.mark.parametrize(
    ("login", "name", "groups"),
    [("many", "many@corp.test", ["admin"]), ("one", "one", ["auditor"]), ("named", "Named@corp.test", ["approver"])],
)
def test_a_person_gets_their_role_and_the_page_that_they_asked_for(page, gateway, login, name, groups):
    single_sign_on(page, f"{console(gateway)}/#/approvals", login)
    expect(page.get_by_role("heading", name="Approvals")).to_be_visible()
    me = page.evaluate("fetch('/v1/me').then(reply => reply.json())")
    assert (page.url, me["name"], me["groups"]) == (f"{console(gateway)}/#/approvals", name, groups)


@pytest.mark.parametrize(
    ("login", "why"),
    [("outsider", "sent: admin, sales"), ("unverified", "email_verified"), ("stranger", "not assigned to this app")],
)
def test_a_failure_is_shown_and_logged(page, gateway, login, why):
    single_sign_on(page, console(gateway), login)
    expect(page.locator(".problem").first).to_contain_text(why)
    look(page, f"sign-in-{login}")
    assert why in gateway.log() and SECRET not in gateway.log()
    page.reload()
    expect(page.locator(".problem").first).to_be_empty()


def test_a_sign_in_never_leads_to_another_site(page, gateway):
    page.goto(f"{console(gateway)}/auth/login?next=//127.0.0.1:1/")
    page.get_by_role("textbox").fill("one")
    page.keyboard.press("Enter")
    expect(page).to_have_url(f"{console(gateway)}/")


def test_login_saves_a_context_that_logout_ends(page, gateway, tmp_path):
    binary, env = os.environ["SANDGATE_BIN"], {"XDG_CONFIG_HOME": str(tmp_path)}
    options = {"env": env, "cwd": tmp_path, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}

    def cli(*arguments, **more):
        return subprocess.run([binary, *arguments], **options | more)

    agent, file = gateway.agent(), tmp_path / "sandgate/contexts.toml"
    with subprocess.Popen([binary, "login", console(gateway), "--context", "work"], **options) as login:
        try:
            code = re.search(r"code (\S+):", login.stderr.readline())[1]
            single_sign_on(page, next(line for line in login.stderr if "http" in line).strip(), "one")
            expect(page.locator("pre")).to_have_text(code)
            look(page, "terminal")
            page.get_by_role("button", name="Sign it in as one").click()
            assert "Signed in as one" in login.stdout.read()
        finally:
            login.kill()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert agent.id in cli("agents", "list").stdout
    assert "one has no role that permits" in cli("agents", "suspend", agent.id).stderr

    assert cli("login", console(gateway), "--with-token", input="wrong").returncode == 2
    assert cli("login", console(gateway), "--with-token", "--context", "ci", input=token("admin")).returncode == 0
    assert cli("agents", "suspend", agent.id).returncode == 0
    chosen = map(json.loads, cli("contexts", "--use", "work", "--json").stdout.splitlines())
    assert {one["name"]: one["current"] for one in chosen} == {"ci": False, "work": True}

    saved = file.read_text()
    assert cli("logout").returncode == 0
    assert "work" not in cli("contexts").stdout
    file.write_text(saved)
    assert "the session has ended" in cli("agents", "list").stderr


def test_another_site_cannot_sign_a_terminal_in(page, gateway):
    sign_in(page, gateway)
    forged = """fetch("/auth/terminals", {method: "POST", headers: {"Content-Type": "application/json"},
        body: JSON.stringify({session: "A".repeat(43)})}).then(reply => reply.status)"""
    assert page.evaluate(forged) == 403
