"""The admin API: who gets in, what each role may do, and the registry behind it."""

import json
import os
import subprocess
from urllib.parse import quote

import httpx
import jsonschema
import pytest
from e2b import Sandbox, SandboxException
from harness.admin import token, with_admin
from harness.internet import serving
from harness.issuers import Authority, OidcIssuer
from local_provider import eventually


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, upstream):
    with with_admin(tmp_path_factory.mktemp("admin"), upstream, store="postgres") as gateway:
        yield gateway


def path(agent, rest=""):
    return f"/v1/agents/{quote(agent.id, safe='')}{rest}"


def test_each_role_may_do_only_its_part_and_changes_are_on_record(gateway, agent):
    def statuses(role):
        with gateway.api(role) as api:
            return api.get("/v1/audit/calls").status_code, api.post(
                path(agent, "/suspend"), json={"reason": "drill"}
            ).status_code

    assert [statuses(role) for role in [None, "nobody", "auditor", "approver", "admin"]] == [
        (401, 401),
        (403, 403),
        (200, 403),
        (403, 403),
        (200, 200),
    ]
    changes = [(call["person"], call["decision"]) for call in gateway.json("audit", "query", "--agent", agent.id)[2:]]
    assert changes == [("nobody", "deny"), ("auditor", "deny"), ("approver", "deny"), ("admin", "allow")]
    assert token("admin") not in gateway.stored_text()


def test_an_agent_never_gets_in(tmp_path, upstream):
    people = Authority()
    person = people.write(tmp_path / "person", subject="CN=operator,OU=auditor")
    disguised = people.write(tmp_path / "disguised", subject="CN=agent,OU=admin", spiffe_id="spiffe://corp.test/a")
    with with_admin(tmp_path, upstream, {"client_ca": person / "bundle.pem"}, tls=True) as gateway:
        agent = gateway.agent("--group", "admin")
        gateway.cli("agents", "cert", agent.id, "--out", tmp_path / "svid")
        assert gateway.api(cert=person).get("/v1/me").json()["groups"] == ["auditor"]
        assert "an agent's identity" in gateway.api(bearer=agent.token).get("/v1/me").json()["detail"]
        assert [gateway.api(cert=cert).get("/v1/me").status_code for cert in (tmp_path / "svid", disguised)] == [
            401,
            401,
        ]
        assert gateway.http(agent).get("/v1/agents").status_code == 403

        env = {"SANDGATE_ADMIN_URL": gateway.admin_url, "SANDGATE_CA_FILE": tmp_path / "ca/bundle.pem"}
        env |= {"SANDGATE_ADMIN_CERT": person / "svid.pem", "SANDGATE_ADMIN_KEY": person / "svid.key"}
        assert agent.id in subprocess.check_output([os.environ["SANDGATE_BIN"], "agents", "list"], env=env, text=True)


def test_a_person_signs_in_by_oidc_with_a_token_or_a_browser(tmp_path, upstream):
    person = {"sub": "1", "email": "operator@corp.test", "groups": ["admin"]}
    with serving(OidcIssuer, authorities=[Authority()], person=person) as issuer:
        url = f"http://127.0.0.1:{issuer.server_port}"
        with with_admin(tmp_path, upstream, {"oidc": {"issuer": url, "client_id": "console"}}) as gateway:
            agent, sign = gateway.agent(), issuer.authorities[0].token
            for changes, status in [({}, 200), ({"aud": "other"}, 401), ({"email_verified": False}, 401)]:
                assert (
                    gateway.api(bearer=sign(**person | {"iss": url, "aud": "console"} | changes))
                    .get("/v1/me")
                    .status_code
                    == status
                )

            browser = gateway.api()
            callback = httpx.get(browser.get("/auth/login").headers["location"], trust_env=False).headers["location"]
            assert gateway.api().get(callback).status_code == 401
            assert "HttpOnly; SameSite=Strict" in browser.get(callback).headers["set-cookie"]
            assert browser.get("/v1/me").json()["name"] == "operator@corp.test"
            assert browser.post(path(agent, "/suspend"), json={}).status_code == 403
            assert browser.post(path(agent, "/suspend"), json={}, headers={"X-Sandgate-Console": "1"}).is_success


def test_roles_are_cedar_policies(tmp_path, upstream):
    roles = tmp_path / "roles.cedar"
    roles.write_text(
        'permit (principal, action == Action::"suspendAgents", resource is Agent)\n'
        "when { resource.owner == principal.name };"
    )
    with with_admin(tmp_path, upstream, {"roles": roles}) as gateway, gateway.api("nobody") as api:
        own, other = gateway.agent(), gateway.agent()
        gateway.cli("agents", "register", own.id, "--owner", "nobody")
        eventually(lambda: api.post(path(own, "/suspend"), json={}).is_success)
        assert [
            api.post(target, json={}).status_code for target in (path(other, "/suspend"), path(own, "/resume"))
        ] == [403, 403]
        roles.write_text(roles.read_text().replace(".owner", ".ownr"))
        assert "roles.cedar:2" in gateway.run("config", "check").stderr


def test_answers_match_the_openapi_document_and_lists_page(gateway, agent):
    with Sandbox.create(), gateway.api("admin") as api:
        document = gateway.api().get("/openapi.json").json()
        for template, methods in document["paths"].items():
            if "get" in methods and (schema := methods["get"]["responses"]["200"]["content"].get("application/json")):
                reply = api.get(template.replace("/v1/agents/{id}", path(agent)))
                if "{" not in template.replace("/v1/agents/{id}", "") and not any(
                    each.get("required") for each in methods["get"].get("parameters", [])
                ):
                    jsonschema.validate(
                        reply.raise_for_status().json(), schema["schema"] | {"components": document["components"]}
                    )

        [gateway.agent() for _ in range(3)]
        found, page = [], {"next": ""}
        while page["next"] is not None:
            page = api.get("/v1/agents", params={"limit": 2, "after": page["next"]}).json()
            found += page["items"]
        assert [each["id"] for each in found] == [each["id"] for each in gateway.json("agents", "list")] and len(
            found
        ) > 3

        bad = [
            api.get("/v1/agents?limit=x"),
            api.get("/v1/none"),
            api.put(path(agent), json={"ownr": ""}),
            api.delete("/v1/agents"),
        ]
        assert [(reply.status_code, reply.json()["status"]) for reply in bad] == [
            (code, code) for code in (400, 404, 400, 405)
        ]
        assert {reply.headers["content-type"] for reply in bad} == {"application/problem+json"}


def test_the_cli_works_through_the_api_with_no_config(gateway, tmp_path):
    def cli(role, *arguments):
        env = {"SANDGATE_ADMIN_URL": gateway.admin_url, "SANDGATE_ADMIN_TOKEN": token(role)}
        return subprocess.run(
            [os.environ["SANDGATE_BIN"], *arguments], env=env, cwd=tmp_path, capture_output=True, text=True
        )

    assert cli("admin", "agents", "register", "spiffe://corp.test/remote", "--owner", "far").returncode == 0
    assert json.loads(cli("auditor", "agents", "show", "spiffe://corp.test/remote", "--json").stdout)["owner"] == "far"
    assert (
        "no role that permits suspendAgents" in cli("auditor", "agents", "suspend", "spiffe://corp.test/remote").stderr
    )
    assert cli("auditor", "audit", "verify").returncode == 0


FILE = """\
agents:
  - id: spiffe://corp.test/ns/ci/*
    owner: platform
    version: 1.10
    groups: [ci]
    expires: 2099-01-31
    templates: [base]
    mcp_servers: [{ name: docs, url: "https://docs.test/mcp" }]
  - id: spiffe://corp.test/solo
    tags: { on: no }
"""


def test_apply_reconciles_and_never_undoes_the_kill_switch(new_gateway, tmp_path, become):
    gateway, file = new_gateway(), tmp_path / "agents.yaml"
    unlisted = gateway.agent()

    def apply(text, *flags):
        file.write_text(text)
        return [
            (step["id"].split("/")[-1], step["change"], step["status"])
            for step in gateway.json("agents", "apply", "-f", file, *flags)
        ]

    registered = [("*", "register", None), ("solo", "register", None)]
    assert apply(FILE, "--dry-run") == apply("\ufeff" + FILE.replace("\n", "\r\n")) == registered
    assert apply(FILE) == []
    _, fleet, solo = gateway.json("agents", "list")
    assert (fleet["version"], fleet["expires"], solo["tags"]) == ("1.10", "2099-01-31T00:00:00Z", {"on": "no"})

    become(unlisted)
    member = gateway.cli("agents", "token", "spiffe://corp.test/ns/ci/job-1").strip()
    Sandbox.create(api_key=member).kill()
    pytest.raises(SandboxException, Sandbox.create, "other", api_key=member).match("not approved.*may use base")

    gateway.cli("agents", "suspend", "spiffe://corp.test/solo")
    assert apply(FILE + "    owner: new\n", "--prune") == [
        ("solo", "update", None),
        (unlisted.id.split("/")[-1], "update", "suspended"),
    ]
    assert [each["status"] for each in gateway.json("agents", "list")] == ["suspended", "active", "suspended"]

    before = gateway.json("agents", "list")
    for text, cause in [
        ("    ownr: x\n", "agents.yaml:11"),
        ("    risk: huge\n", "risk"),
        ("    owner:\u00a0x\n", "U+00A0"),
        ("  - id: spiffe://corp.test/solo\n", "twice"),
    ]:
        file.write_text(FILE.replace("platform", "changed") + text)
        done = gateway.run("agents", "apply", "-f", file)
        assert done.returncode == 2 and cause in done.stderr
    assert [each["owner"] for each in gateway.json("agents", "list")] == [each["owner"] for each in before]


def test_an_agent_card_fills_the_catalog_and_grants_nothing(gateway, tmp_path):
    card = {
        "name": "Helper",
        "description": "Finds recipes",
        "version": "2.0",
        "skills": [{"id": "search"}],
        "groups": ["admin"],
    }
    (tmp_path / "card.json").write_text(
        json.dumps(card | {"supportedInterfaces": [{"url": "https://helper.test/a2a"}]})
    )
    [shown] = gateway.json("agents", "show", gateway.agent("--card", tmp_path / "card.json").id)
    assert (shown["purpose"], shown["version"], shown["tools"], shown["groups"]) == (
        "Finds recipes",
        "2.0",
        ["search"],
        [],
    )
    assert shown["tags"] == {"a2a.name": "Helper", "a2a.url": "https://helper.test/a2a"}


def test_init_writes_a_config_that_serves(tmp_path):
    def cli(*arguments):
        return subprocess.run([os.environ["SANDGATE_BIN"], *arguments], cwd=tmp_path, capture_output=True, text=True)

    assert cli("init", "--trust-domain", "corp.test").returncode == 0
    assert "already exists" in cli("init").stderr
    assert cli("config", "check").returncode == cli("agents", "apply", "-f", "agents.yaml").returncode == 0
    assert "no-publishing" in cli("policy", "check", "--policies", "policies", "--exec", "npm publish").stdout
    assert (tmp_path / "policies/sandgate.cedarschema").read_text() == cli("policy", "schema").stdout
    config = tmp_path / "sandgate.toml"
    assert "sandboxes of [providers.e2b] cannot reach" in cli("config", "check").stderr
    config.write_text(config.read_text().replace('# address = "203', 'address = "203'))
    assert cli("config", "check").stderr == ""
    config.write_text(config.read_text().replace(":8700", ":0").replace(":8701", ":0").replace(":8702", ":0"))
    with subprocess.Popen(
        [os.environ["SANDGATE_BIN"], "serve"], cwd=tmp_path, env={"E2B_API_KEY": "unused"}, stderr=subprocess.PIPE
    ) as server:
        ready = server.stderr.readline()
        server.terminate()
        assert b"ready" in ready + server.stderr.read()
