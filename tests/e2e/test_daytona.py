"""What is particular to governing Daytona. Ordinary work is in test_daytona_sdk.py."""

import base64
import json
import re
import subprocess
import sys
import uuid
from pathlib import Path

import daytona
import daytona_api_client
import daytona_toolbox_api_client
import httpx
import pytest
from daytona import v0, v2
from harness import Gateway
from harness.drivers import DaytonaV0, DaytonaV2, daytona_client
from local_provider import KEY, eventually

POLICIES = {
    "packs.toml": 'packs = ["default", "git-safety"]',
    "own.cedar": """
        @id("no-blocked") forbid (principal, action == Action::"exec", resource) when { context.program == "blocked" };
        @id("no-vault") forbid (principal, action in [Action::"readFile", Action::"writeFile"], resource)
        when { context.path like "/tmp/vault*" };
        @id("no-sockets")
        forbid (principal, action == Action::"runCode", resource) when { context.code like "*socket*" };
        @id("no-debug")
        forbid (principal, action == Action::"exec", resource) when { context.env_names.contains("DEBUG") };
        @id("no-9000") forbid (principal, action == Action::"exposePort", resource) when { context.port == 9000 };
        @id("named") permit (principal in Group::"named", action == Action::"connect", resource in Allowlist::"named");
        @id("numbered")
        permit (principal in Group::"numbered", action == Action::"connect", resource in Allowlist::"numbered");
        @id("ported")
        permit (principal in Group::"ported", action == Action::"connect", resource in Allowlist::"ported");
    """,
    "allowlists.toml": """
        named.hosts = ["a.test", "*.b.test"]
        numbered.hosts = ["192.0.2.0/24"]
        ported.hosts = ["c.test:443"]
    """,
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, upstream):
    with Gateway(tmp_path_factory.mktemp("gateway"), upstream, policies=POLICIES) as gateway:
        yield gateway


@pytest.fixture
def new(agent):
    with DaytonaV2() as driver:
        yield driver.box


@pytest.fixture
def old(agent):
    with DaytonaV0() as driver:
        yield driver.box


@pytest.fixture
def api(gateway, agent):
    headers = {"Authorization": f"Bearer {agent.token}"}
    with httpx.Client(base_url=f"{gateway.url}/daytona", headers=headers) as client:
        yield client


def last_body(upstream, route):
    return json.loads(next(entry for entry in reversed(upstream.journal()) if entry["path"].endswith(route))["body"])


def test_no_reply_holds_a_real_token_or_address(gateway, upstream, api):
    made, made0 = api.post("/v2/sandboxes", json={}).json(), api.post("/v0/sandbox", json={}).json()
    new, old = f"/v2/sandboxes/{made['id']}", f"/v0/sandbox/{made0['id']}"
    calls = [("GET", path) for path in (new, old, "/v2/sandboxes", "/v0/sandbox", f"{old}/toolbox-proxy-url")]
    calls += [("GET", f"{old}/ports/80/preview-url"), ("PUT", f"{new}/ports/80"), ("GET", f"{new}/ports")]
    calls += [("POST", f"{new}/{route}") for route in ("access-token", "ports/80/preview-url", "fork")]
    calls += [("POST", f"{old}/{route}") for route in ("fork", "stop", "start", "network-settings")]
    replies = [api.request(method, path).raise_for_status().text for method, path in calls]
    seen = json.dumps([made, made0, replies]) + gateway.stored_text()
    for real in [KEY, "sandboxtoken", "ssh.invalid", upstream.urls["daytona"]]:
        assert real not in seen

    token = {"Authorization": f"Bearer {made['access_token']}"}
    assert api.get(f"/v2/toolbox/{made['id']}/version", headers=token).status_code == 200
    assert api.get(f"/v0/toolbox/{made0['id']}/version", headers=token).status_code == 403
    assert api.get(new, headers=token).status_code == 401


def test_a_session_is_decided_where_it_stands(new, old):
    with new.process.create_session() as session:
        session.run("cd /tmp")
        with pytest.raises(v2.ForbiddenError, match="no-vault"):
            session.run("cat vault")
    old.process.create_session("s")
    old.process.execute_session_command("s", v0.SessionExecuteRequest(command="cd /tmp"))
    with pytest.raises(v0.DaytonaError, match="no-vault"):
        old.process.execute_session_command("s", v0.SessionExecuteRequest(command="cat vault"))


def test_a_refused_line_shows_on_the_terminal_which_lives_on(upstream, new, old):
    marker = uuid.uuid4().hex
    keys = [f"blocked {marker}\n", "blo", "cked", "\n", "\x15echo al''ive; exit\n"]
    with new.pty.attach() as terminal:
        for typed in keys:
            terminal.write(typed)
        screens = [b"".join(terminal)]
    terminal, seen = old.process.create_pty_session("t"), []
    for typed in keys:
        terminal.send_input(typed)
    terminal.wait(on_data=seen.append)
    for screen in [*screens, b"".join(seen)]:
        assert screen.count(b"no-blocked") == 2 and b"alive" in screen and b"not found" not in screen
    assert marker not in json.dumps(upstream.journal())


def test_input_cannot_go_by_a_name(new):
    new.process.start("bash", stdin="open", name="shell")
    with pytest.raises(v2.BadRequestError, match="by its id"):
        new.process.connect("shell").write_stdin("true\n")


def test_code_is_decided(gateway, upstream, agent, new, old):
    code, errors = f"import socket # {uuid.uuid4().hex}", []
    with pytest.raises(v2.ForbiddenError, match="no-sockets"):
        new.interpreter.run(code)
    with pytest.raises(daytona_toolbox_api_client.ApiException, match="no-sockets"):
        old.process.code_run(code)
    with pytest.raises(v0.DaytonaError) as refusal:
        old.code_interpreter.run_code(code, on_error=errors.append)
    assert gateway.calls(agent, decision="deny")[-1]["id"] in str(refusal.value) and "no-sockets" in errors[0].value
    assert code not in json.dumps(upstream.journal())


def test_git_is_decided_as_the_command(gateway, agent, new, old):
    for box, refusal in [(new, v2.ForbiddenError), (old, v0.DaytonaError)]:
        with pytest.raises(refusal, match="git-push-main"):
            box.git.push("repo", branch="main", username="me", password="hunter2")
        with pytest.raises(refusal, match="git-discard-work"):
            box.git.reset("repo", mode="hard")
        with pytest.raises(refusal, match="unlisted.test"):
            box.git.clone("https://unlisted.test/repo.git", "repo")
    expected = ["git push origin main", "git reset --hard", "git clone https://unlisted.test/repo.git repo"]
    assert [call["summary"] for call in gateway.calls(agent, decision="deny")] == expected * 2
    assert "hunter2" not in gateway.stored_text()


def test_calls_on_many_files_are_decided_for_each(new, old):
    with pytest.raises(v2.ForbiddenError, match="no-vault"):
        new.fs.write_many({"/tmp/fine": b"1", "/tmp/vault": b"2"})
    with pytest.raises(v0.DaytonaError, match="no-vault"):
        old.fs.upload_files([v0.FileUpload(b"1", "/tmp/fine"), v0.FileUpload(b"2", "/tmp/vault")])
    assert "vault" not in new.exec("ls /tmp").stdout + old.process.exec("ls /tmp").result
    for attempt in [
        lambda: new.fs.read_many(["/tmp/fine", "/tmp/vault"]),
        lambda: new.fs.replace(["/tmp/vault"], "a", "b"),
        lambda: new.fs.grep("/tmp/vault", "a"),
        lambda: new.fs.move("/tmp/vault", "/tmp/fine"),
    ]:
        with pytest.raises(v2.ForbiddenError, match="no-vault"):
            attempt()


def test_a_large_file_streams_both_ways(gateway, new, api, tmp_path):
    with (tmp_path / "big").open("wb") as sparse:
        sparse.truncate(256 << 20)
    before = gateway.resident_mib("VmHWM")
    new.fs.upload_file(tmp_path / "big", "/tmp/big")
    with api.stream("POST", f"/v2/toolbox/{new.id}/files/bulk-download", json={"paths": ["/tmp/big"]}) as reply:
        assert sum(map(len, reply.iter_raw())) > 256 << 20
    assert gateway.resident_mib("VmHWM") - before < 32


def test_an_encoded_slash_cannot_change_the_route(api, old):
    assert "encoded slash" in api.get(f"/v0/toolbox/{old.id}/process/pty/t%2Fconnect").text


def test_variables_are_decided_however_they_are_set(new):
    for attempt in [lambda: new.update_env({"DEBUG": "1"}), lambda: new.process.create_session(env={"DEBUG": "1"})]:
        with pytest.raises(v2.ForbiddenError, match="no-debug"):
            attempt()
    new.update_env({"TOOL": "blocked"})
    with pytest.raises(v2.ForbiddenError, match="no-blocked"):
        new.exec("$TOOL")


def test_an_older_sdks_wrapper_is_seen_through(gateway, agent, api, old):
    def run(line):
        wrapped = f"""sh -c "echo '{base64.b64encode(line.encode()).decode()}' | base64 -d | sh\""""
        return api.post(f"/v0/toolbox/{old.id}/process/execute", json={"command": wrapped}).json()

    assert run("echo plain")["result"] == "plain\n" and "no-blocked" in run("blocked")["message"]
    assert [call["summary"] for call in gateway.calls(agent, action="exec")] == ["echo plain", "blocked"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('{"command":"true","Command":"blocked"}', "Command is unknown"),
        ('{"command":"true","command":"blocked"}', "is repeated"),
        ('{"command":["blocked"]}', "wrong type"),
        ('{"command":"true\\u0000"}', "NUL"),
    ],
)
def test_an_ambiguous_body_is_refused(api, old, body, cause):
    reply = api.post(f"/v0/toolbox/{old.id}/process/execute", content=body)
    assert reply.status_code == 400 and cause in reply.text


def test_ways_around_the_gateway_are_decided_or_refused(gateway, become, new, old):
    for attempt in [lambda: new.ports.preview_link(9000), lambda: new.ports.signed_preview_link(9000)]:
        with pytest.raises(v2.ForbiddenError, match="no-9000"):
            attempt()
    for attempt, cause in [
        (lambda: old.get_preview_link(9000), "no-9000"),
        (lambda: old.create_signed_preview_url(2280), "daemon"),
        (old.create_ssh_access, "ssh-access"),
        (lambda: new.ports.expose(8000, public=True), "direct-link"),
        (new.mcp.endpoint, "MCP"),
    ]:
        with pytest.raises((v0.DaytonaError, v2.ForbiddenError), match=cause):
            attempt()
    publisher = become(gateway.agent("--group=port-publishers"))
    with DaytonaV0() as own:
        assert "signed" in own.box.create_signed_preview_url(8000).url
    assert [call["summary"] for call in gateway.calls(publisher, action="exposePort")] == ["port 8000"]


def test_what_belongs_to_the_account_needs_leave(api):
    for path, body, cause in [
        ("/v0/sandbox", {"public": True}, "create with public"),
        ("/v0/sandbox", {"buildInfo": {"dockerfileContent": "FROM a\nRUN b"}}, "create with buildInfo"),
        ("/v0/sandbox", {"outboundProxyUrl": "http://mine.test"}, "around the allowlist"),
        ("/v2/sandboxes", {"secrets": ["TOKEN"]}, "create with secrets"),
        ("/v2/sandboxes", {"tunnel": True}, "accept_fields"),
        ("/v2/sandboxes", {"network_policy": {"allow_all": True}}, "network_policy.allow_all"),
        ("/v2/volumes", {}, "POST /volumes"),
    ]:
        reply = api.post(path, json=body)
        assert reply.status_code == 403 and cause in reply.text
    assert api.post("/v0/sandbox", json={"buildInfo": {"dockerfileContent": "FROM python:3.12\n"}}).is_success


def test_names_and_snapshots_are_each_agents_own(gateway, become):
    made, saved = [], uuid.uuid4().hex
    for _ in range(2):
        become(gateway.agent())
        with daytona_client() as client:
            new, old = client.v2.create(name="same"), client.v0.create(v0.CreateSandboxFromSnapshotParams(name="same0"))
            assert (new.name, client.v0.get("same0").id) == ("same", old.id)
            if not made:
                by_id = new.create_snapshot(saved).id
            else:
                for name in (saved, by_id):
                    with pytest.raises(v2.ForbiddenError):
                        client.v2.create_from_snapshot(name)
                with pytest.raises(v2.ForbiddenError, match="another agent's"):
                    new.create_snapshot(saved)
                assert saved not in [snapshot.name for snapshot in client.v0.snapshot.list().items]
            made += [new.id, old.id]
    assert len(set(made)) == 4


@pytest.mark.parametrize(
    ("groups", "v2_rules", "v0_rules"),
    [
        ([], {"allow_cidrs": [], "allow_domains": []}, {"networkBlockAll": True}),
        (
            ["named"],
            {"allow_cidrs": [], "allow_domains": ["*.b.test", "a.test"]},
            {"domainAllowList": "*.b.test,a.test"},
        ),
        (["numbered"], {"allow_cidrs": ["192.0.2.0/24"], "allow_domains": None}, {"networkAllowList": "192.0.2.0/24"}),
    ],
)
def test_the_provider_gets_the_allowlist(gateway, upstream, become, groups, v2_rules, v0_rules):
    agent = become(gateway.agent(*(f"--group={group}" for group in groups)))
    with DaytonaV2(), DaytonaV0():
        assert last_body(upstream, "/sandboxes")["network_policy"] == {"block_all": True} | v2_rules
        sent = last_body(upstream, "/sandbox")
        assert {name: value for name, value in sent.items() if "llowList" in name or "Block" in name} == v0_rules
    assert gateway.calls(agent, action="createSandbox")[0]["network"] == {"block_all": True} | v2_rules


@pytest.mark.parametrize(("groups", "gap"), [(["ported"], "ports"), (["named", "numbered"], "addresses")])
def test_a_rule_that_daytona_cannot_express_is_refused(gateway, become, groups, gap):
    become(gateway.agent(*(f"--group={group}" for group in groups)))
    with pytest.raises(v0.DaytonaError, match=f'accept_gaps = ."{gap}"'):
        DaytonaV0()


def test_an_update_narrows_a_reset_does_not_open_and_a_copy_keeps_the_rules(gateway, upstream, become):
    become(gateway.agent("--group=named"))
    with DaytonaV2() as driver:
        box = driver.box
        narrowed = box.update_network_policy(network_policy={"allow_domains": ["a.test"]}, if_match='"1"')
        assert narrowed.applied.allow_domains == box.fork().get_network_policy().applied.allow_domains == ("a.test",)
        with pytest.raises(v2.ForbiddenError, match="wider.test"):
            box.update_network_policy(network_policy={"allow_domains": ["wider.test"]}, if_match=narrowed.etag)
        reset = box.reset_network_policy(if_match=narrowed.etag).applied
        assert (reset.block_all, reset.allow_domains) == (True, ("*.b.test", "a.test"))


def test_a_narrower_policy_reaches_running_and_stopped_sandboxes(new_gateway, upstream, become):
    gateway = new_gateway(policies=POLICIES)
    become(gateway.agent("--group=named"))
    with DaytonaV2() as new, DaytonaV0() as old:
        old.box.stop()
        (gateway.directory / "policies/allowlists.toml").write_text(
            POLICIES["allowlists.toml"].replace(', "*.b.test"', "")
        )
        eventually(lambda: new.box.get_network_policy().applied.allow_domains == ("a.test",))
        old.box.start()
        assert last_body(upstream, f"{old.id}/network-settings")["domainAllowList"] == "a.test"


def test_the_async_sdk_over_tls(new_gateway):
    work = """if True:
        import asyncio, daytona
        async def main():
            async with daytona.AsyncDaytona() as client:
                box = await client.v2.create()
                async with await box.pty.attach() as terminal:
                    await terminal.write("echo over''tls; exit\\n")
                    print(b"overtls" in b"".join([chunk async for chunk in terminal]))
                await box.delete()
        asyncio.run(main())"""
    assert subprocess.check_output([sys.executable, "-c", work], env=new_gateway(tls=True).agent().env) == b"True\n"


def v2_routes():
    """Each method with the path beside it, and with no method each other path that the SDK spells out."""
    found = set()
    for source in Path(daytona.v2.__file__).parent.glob("*.py"):
        text = re.sub(r"\{[^{}]*\}", "x", source.read_text().replace("{self._port_path(port)}", "/sandboxes/x/ports/1"))
        found |= set(re.findall(r'"(GET|POST|PUT|PATCH|DELETE)",\s+f?"(/[^"]*)"', text))
        found |= {(method.upper(), path) for method, path in re.findall(r'\.(get|put|post)\(\s*f"(/[^"]*)"', text)}
        found |= {(None, path) for path in re.findall(r'(?:path = |return |\(\s*|, )f?"(/[a-z]{3,}[a-z/x-]*)"', text)}
    return found


def v0_routes(package):
    sources = (source.read_text() for source in Path(package.__file__).parent.glob("api/*.py"))
    return {route for text in sources for route in re.findall(r"method='(\w+)',\s+resource_path='([^']+)'", text)}


def test_every_route_in_the_sdks_is_mapped_or_refused_on_purpose(api):
    ids = {"v0": api.post("/v0/sandbox", json={}).json()["id"], "v2": api.post("/v2/sandboxes", json={}).json()["id"]}

    def is_known(generation, planes, method, path):
        path = re.sub(r"^(/sandbox(?:es)?)/(x|\{\w+\})", rf"\1/{ids[generation]}", path)
        path = re.sub(r"\{\w+\}", "1", path)
        bases = [{"api": f"/{generation}", "toolbox": f"/{generation}/toolbox/{ids[generation]}"}[it] for it in planes]
        methods = [method] if method else ["GET", "POST", "PUT", "DELETE"]
        replies = (api.request(method, base + path) for base in bases for method in methods)
        return any("does not know the route" not in reply.text for reply in replies)

    routes = [("v2", ["api", "toolbox"], *route) for route in v2_routes()]
    routes += [("v0", ["api"], *route) for route in v0_routes(daytona_api_client)]
    routes += [("v0", ["toolbox"], *route) for route in v0_routes(daytona_toolbox_api_client)]
    assert len(routes) > 350
    assert [route for route in routes if not is_known(*route)] == []
    assert not is_known("v2", ["api", "toolbox"], None, "/sandboxes/x/new") and not is_known(
        "v0", ["toolbox"], None, "/new"
    )
