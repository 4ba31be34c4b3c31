"""Real tools in a local sandbox, whose only route is the egress proxy, against servers that the tests start."""

import base64
import json
import socket
import ssl
import struct

import pytest
from e2b import CommandExitException, Sandbox, SandboxException
from harness import free_port
from harness.internet import CorporateProxy, serving, world
from local_provider import eventually

SECRET = "real-value/of+the-secret-0123"
# A host that never closes its half of a connection.
STUBBORN = free_port()
RULES = """
@id("leave-it-to-the-proxy")
permit (principal, action == Action::"connect", resource) when { context.stage == "command" };
@id("granted") permit (principal, action == Action::"connect", resource in Allowlist::"granted");
@id("index-for-installers") permit (principal, action == Action::"connect", resource in Allowlist::"index")
when { context.programs.containsAny(["pip", "npm"]) };
@id("no-push") @advice("Open a pull request instead.")
forbid (principal, action == Action::"connect", resource == Host::"code.test")
when { context.path like "*/git-receive-pack" || context.query like "*git-receive-pack*" };
@id("no-admin") forbid (principal, action == Action::"connect", resource == Host::"api.test")
when { context.path like "/admin*" };
"""


def policies(plain, secure):
    granted = ["files.test", "code.test", "api.test", "inside.test", f"127.0.0.1:{plain}", f"127.0.0.1:{secure}"]
    granted.append(f"127.0.0.1:{STUBBORN}")
    return {
        "own.cedar": RULES,
        "allowlists.toml": f'[granted]\nhosts = {json.dumps(granted)}\n[index]\nhosts = ["index.test"]',
    }


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    directory = tmp_path_factory.mktemp("egress")
    (directory / "secret").write_text(SECRET)
    secret = {"value": {"file": "secret"}, "header": "Authorization", "groups": ["trusted"]}
    secrets = {
        "API_TOKEN": secret | {"hosts": ["api.test", "index.test"]},
        "CODE_TOKEN": secret | {"hosts": ["code.test"], "format": "token {}"},
    }
    egress = {"secrets": secrets, "hosts": {"inside.test": "127.0.0.2"}}
    with world(directory, policies, store="postgres", egress=egress) as net:
        socks = {"kind": "e2b", "groups": ["socks"], "options": {"egress": "socks5"}}
        net.gateway.stop()
        net.gateway.configure(providers={"socks": net.gateway.settings["providers"]["e2b"] | socks})
        net.gateway.start()
        net.http = lambda name: f"http://{name}.test:{net.plain.server_port}"
        net.https = lambda name: f"https://{name}.test:{net.secure.server_port}"
        yield net


@pytest.fixture
def box(net, become):
    """A sandbox. `box.run` puts a URL in a line, and returns the result even if the command fails."""
    agent = become(net.gateway.agent("--group", "trusted"))
    with Sandbox.create() as sandbox:

        def run(line, url="", **options):
            try:
                return sandbox.commands.run(line.replace("URL", url), **options)
            except CommandExitException as failed:
                return failed

        sandbox.run, sandbox.agent = run, agent
        yield sandbox


TOOLS = {
    "curl": "curl -sSf URL",
    "python": "python3 -c 'import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())' URL",
    "node": "node -e 'fetch(process.argv[1]).then((r) => r.text()).then(console.log)' URL",
}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_listed_host_works_and_an_unlisted_one_fails_with_the_reason(net, box, tool, scheme):
    url = getattr(net, scheme)
    assert box.run(TOOLS[tool], url("files")).stdout.strip() == "hello"
    refused = box.run(TOOLS[tool], url("unlisted"))

    allowed, denied = net.gateway.settled_calls(box.agent, action="connect")
    execs = net.gateway.calls(box.agent, action="exec")
    assert refused.exit_code != 0 and "unlisted.test" in refused.stderr and denied["id"] in refused.stderr
    assert [(call["decision"], call["parent"]) for call in (allowed, denied)] == [
        ("allow", execs[0]["id"]),
        ("deny", execs[1]["id"]),
    ]
    assert allowed["outcome"]["bytes_received"] >= len("hello") and allowed["sandbox"] == box.sandbox_id
    assert not [seen for seen in net.plain.seen + net.secure.seen if "unlisted" in seen.headers["Host"]]


def test_installers_reach_the_index_and_curl_in_the_same_sandbox_does_not(net, box):
    pip = "pip install -q --disable-pip-version-check --retries 0 --target lib tiny -i URL"
    npm = "npm install --no-audit --no-fund --no-update-notifier --fetch-retries 0 @scope/tiny --registry URL"
    for line, path in [(pip, "/simple"), (npm, "")]:
        refused = box.run(line, net.https("unlisted") + path)
        assert refused.exit_code != 0 and "Sandgate: " in refused.stderr
        assert box.run(line, net.https("index") + path).exit_code == 0
    assert box.run("python3 lib/tiny.py; ls node_modules/@scope").stdout == "from the index\ntiny\n"
    assert "/@scope%2ftiny" in [seen.path for seen in net.secure.seen]
    assert "Sandgate: " in box.run("curl -sSf URL", net.https("index")).stderr


def test_git_can_read_from_a_code_host_and_not_push(net, box):
    assert "Sandgate: " in box.run("git clone -q URL", net.https("unlisted") + "/repo.git").stderr
    assert (
        box.run("git clone -q URL && git -C repo log --format=%s", net.https("code") + "/repo.git").stdout
        == "first commit\n"
    )
    pushed = box.run("git -C repo push origin HEAD:other")
    assert pushed.exit_code != 0 and "Open a pull request instead." in pushed.stderr
    to_git = [seen for seen in net.secure.seen if seen.path.startswith("/repo.git")]
    assert {seen.headers["Authorization"] for seen in to_git} == {f"token {SECRET}"}
    assert not [seen for seen in to_git if "receive-pack" in seen.path]


def test_ignoring_the_proxy_reaches_nothing(net, box):
    before = len(net.plain.seen)
    for url in [net.http("files"), f"http://127.0.0.1:{net.plain.server_port}"]:
        assert box.run("curl -sS --noproxy '*' URL", url).exit_code in (6, 7)
    assert "407" in box.run(f"curl -sS -x http://{net.proxy} URL", net.https("files")).stderr
    assert len(net.plain.seen) == before


def test_a_name_for_a_private_address_is_refused_unless_the_address_is_listed(net, box):
    with socket.create_server(("127.0.0.2", 0)) as listener:
        listener.setblocking(False)
        refused = box.run("curl -sSf URL", f"http://inside.test:{listener.getsockname()[1]}")
        assert "sandgate.private-address" in refused.stderr
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_tunnel_cannot_ask_for_another_host(net, box):
    port = net.secure.server_port
    fronted = box.run(f"curl -sS --connect-to ::files.test:{port} URL", net.https("unlisted"))
    assert fronted.exit_code != 0 and "TLS server name unlisted.test differs" in fronted.stderr
    for url in [net.http("files"), net.https("api")]:
        assert "Host header differs" in box.run("curl -sS -H 'Host: unlisted.test' URL", url).stdout


def test_a_secret_is_used_and_never_seen(net, box):
    shown = box.run("env").stdout
    assert "API_TOKEN=sandgate-placeholder-" in shown
    for flags in ['-H "Authorization: Bearer $API_TOKEN"', '-u "me:$API_TOKEN"']:
        shown += box.run(f"curl -sSi {flags} URL", net.https("api") + "/echo").stdout
    bearer, basic = (seen.headers["Authorization"] for seen in net.secure.seen[-2:])
    assert (bearer, base64.b64decode(basic.split()[1]).decode()) == (f"Bearer {SECRET}", f"me:{SECRET}")
    assert "X-Echo: Bearer ****" in shown.replace("x-echo", "X-Echo") and basic not in shown

    with_token = 'curl -sS --compressed -H "Authorization: Bearer $API_TOKEN" -H "Other: $API_TOKEN" URL'
    assert "compressed reply" in box.run(with_token, net.https("api") + "/zipped").stdout
    assert "placeholder" in net.secure.seen[-1].headers["Other"]
    for url in [net.https("files"), net.http("api")]:
        assert "Bearer sandgate-placeholder-" in box.run(with_token, url + "/echo").stdout
    assert SECRET not in shown + net.gateway.stored_text() + json.dumps(net.provider.journal())


def test_only_hosts_bound_to_one_of_the_agents_secrets_are_intercepted(net, box, become):
    def issuer(sandbox, name):
        return "Sandgate egress CA" in sandbox.commands.run(f"curl -sv {net.https(name)}").stderr

    assert (issuer(box, "api"), issuer(box, "files")) == (True, False)
    become(net.gateway.agent())
    with Sandbox.create() as untrusted:
        assert not issuer(untrusted, "api") and "API_TOKEN" not in untrusted.commands.run("env").stdout


def test_an_encoded_path_does_not_escape_a_rule(net, box):
    for path in ["/admin", "/public/..%2fadmin", "/public/%2e%2e/admin", "//admin", "/%61dmin"]:
        assert "Sandgate: " in box.run("curl -sS --path-as-is URL", net.https("api") + path).stdout, path
    assert box.run("curl -sS URL", net.https("api") + "/public/a%2fb").stdout == "hello"


def test_a_credential_ends_with_its_exec_on_every_replica(net, box):
    running = box.run("echo $HTTPS_PROXY; until [ -e go ]; do sleep 0.1; done", background=True)
    credential = next(iter(running))[0].strip().removeprefix("http://").split("@")[0]
    assert credential.split(":")[1] not in str(box.commands.list()) + net.gateway.stored_text()

    elsewhere = f"127.0.0.1:{free_port()}"
    with net.gateway.replica(egress={"listen": elsewhere}):

        def status(proxy, name="files"):
            with socket.create_connection(proxy.split(":")) as connection:
                login = base64.b64encode(credential.encode()).decode()
                connection.sendall(
                    f"GET {net.http(name)} HTTP/1.1\r\nProxy-Authorization: Basic {login}\r\n\r\n".encode()
                )
                return int(connection.recv(100).split()[1])

        assert (status(net.proxy), status(elsewhere), status(elsewhere, "unlisted")) == (200, 200, 403)
        box.files.write("go", "")
        assert "unlisted.test" in running.wait().stderr
        assert status(net.proxy) == 407
        eventually(lambda: status(elsewhere) == 407)


@pytest.mark.parametrize("host", ["files", "api"])
def test_suspending_the_agent_cuts_its_tunnels(net, become, host):
    agent = become(net.gateway.agent("--group", "trusted"))
    running = Sandbox.create().commands.run(f"curl -sN {net.https(host)}/drip", background=True)
    next(iter(running))
    net.gateway.cli("agents", "suspend", agent.id)
    [tunnel] = net.gateway.settled_calls(agent, action="connect")
    assert tunnel["outcome"]["error"] == "the agent has been suspended"


def test_a_sandbox_that_its_agent_narrowed_stays_narrow(net, box):
    box.update_network({"allow_out": ["code.test"], "deny_out": ["0.0.0.0/0"]})
    assert "sandgate.sandbox-network" in box.run("curl -sSf URL", net.https("files")).stderr


def socks(proxy, login, host, port):
    """Returns the connection and the reply's code, or None for a refused login."""
    connection = socket.create_connection(proxy.split(":"))
    connection.sendall(b"\5\1\2")
    assert connection.recv(2) == b"\5\2"
    connection.sendall(b"\1" + b"".join(bytes([len(part)]) + part.encode() for part in login))
    if connection.recv(2) != b"\1\0":
        return connection, None
    connection.sendall(b"\5\1\0\3" + bytes([len(host)]) + host.encode() + struct.pack(">H", port))
    return connection, connection.recv(10, socket.MSG_WAITALL)[1]


def test_the_providers_own_socks_route_is_decided_against_the_sandbox(net, become):
    agent = become(net.gateway.agent("--group=socks"))
    pytest.raises(SandboxException, Sandbox.create).match("not enabled for this team")
    with net.provider.switched("e2b-egress-proxy"):
        box = Sandbox.create()
    create = [entry for entry in net.provider.journal() if entry["path"] == "/v2/sandboxes"][-1]
    given = json.loads(create["body"])["network"]["egressProxy"]
    login, port = (given["username"], given["password"]), net.secure.server_port
    assert given["address"] == net.proxy and given["password"] not in net.gateway.stored_text() + str(box.get_info())

    connection, code = socks(net.proxy, login, "FILES.test.", port)
    trust = ssl.create_default_context(cafile=net.gateway.directory / "site/bundle.pem")
    with trust.wrap_socket(connection, server_hostname="files.test") as secure:
        secure.sendall(b"GET / HTTP/1.1\r\nHost: files.test\r\n\r\n")
        assert (code, secure.recv(12)) == (0, b"HTTP/1.1 200")
    assert socks(net.proxy, login, "unlisted.test", port)[1] == 2
    assert socks(net.proxy, (login[0], "00" * 32), "files.test", port)[1] is None
    connection, code = socks(net.proxy, login, "127.0.0.1", int(net.proxy.split(":")[1]))
    connection.sendall(b"CONNECT files.test:443 HTTP/1.1\r\n\r\n")
    assert (code, connection.recv(12)) == (0, b"HTTP/1.1 407")
    calls = net.gateway.calls(agent, action="connect")
    assert [(call["decision"], call["sandbox"], call.get("parent")) for call in calls] == [
        ("allow", box.sandbox_id, None),
        ("deny", box.sandbox_id, None),
    ]


@pytest.mark.parametrize("by_name", [False, True])
def test_provider_calls_and_egress_chain_through_a_corporate_proxy(tmp_path, become, by_name):
    with serving(CorporateProxy) as corporate:
        upstream = {"proxy": f"http://me:p%40ss@127.0.0.1:{corporate.server_port}", "proxy_resolves": by_name}
        with world(
            tmp_path, policies, upstream=upstream, egress={"hosts": {"files.test": None if by_name else "127.0.0.1"}}
        ) as net:
            become(net.gateway.agent())
            with Sandbox.create() as sandbox:
                assert sandbox.commands.run(f"curl -sS https://files.test:{net.secure.server_port}").stdout == "hello"
    asked = {head.split()[1] for head in corporate.seen}
    site = f"{'files.test' if by_name else '127.0.0.1'}:{net.secure.server_port}"
    assert asked == {net.provider.urls["e2b"].removeprefix("http://"), site}
    assert all(base64.b64encode(b"me:p@ss").decode() in head for head in corporate.seen)


def test_a_half_closed_tunnel_ends_with_its_sandbox(net, become):
    agent = become(net.gateway.agent())
    with socket.create_server(("127.0.0.1", STUBBORN)) as host, Sandbox.create() as sandbox:
        sandbox.commands.run(f"curl -sm 3 --proxytunnel http://files.test:{STUBBORN}; true")
        host.settimeout(30)
        with host.accept()[0]:
            assert [call["state"] for call in net.gateway.calls(agent, action="connect")] == ["running"]
            sandbox.kill()
            (tunnel,) = net.gateway.settled_calls(agent, action="connect")
    assert tunnel["outcome"]["error"] == "its sandbox has ended"
