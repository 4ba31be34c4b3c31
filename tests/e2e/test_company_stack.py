"""What stands in front of a gateway, and what vouches for its agents: proxies, meshes, bundle endpoints, CI."""

import http.server
import json
import os
import socket
import subprocess
import sys
from urllib.parse import parse_qs, urlsplit

import pytest
from harness import Gateway
from harness.internet import serving
from harness.issuers import Authority, OidcIssuer
from local_provider import eventually

FROM_OFFICE = """@id("office") forbid (principal, action, resource)
unless { context.source_ip.isInRange(ip("192.0.2.0/24")) };"""


def test_a_listed_balancer_names_the_source_and_nobody_else_can(new_gateway):
    proxies = {"forwarded_for": ["127.0.0.2"], "proxy_protocol": ["127.0.0.3/32"]}
    gateway = new_gateway(policies={"own.cedar": FROM_OFFICE}, proxies=proxies)
    agent = gateway.agent()

    def status(source, before="", header=""):
        request = f"{before}GET /v2/sandboxes HTTP/1.1\r\nHost: a\r\nX-API-Key: {agent.token}\r\n{header}\r\n"
        with socket.create_connection(("127.0.0.1", gateway.port), source_address=(source, 0)) as connection:
            connection.sendall(request.encode())
            try:
                return connection.recv(12)[9:].decode()
            except ConnectionResetError:
                return ""

    forwarded, line = "X-Forwarded-For: 192.0.2.7\r\n", "PROXY TCP4 192.0.2.7 127.0.0.1 4711 8700\r\n"
    assert [status(f"127.0.0.{host}", header=forwarded) for host in [1, 2, 3]] == ["403", "200", ""]
    assert [status(f"127.0.0.{host}", before=line) for host in [1, 2, 3]] == ["400", "400", "200"]
    assert status("127.0.0.2", header="X-Forwarded-For: 192.0.2.7, 198.51.100.1\r\n") == "403"


def test_a_mesh_names_the_agent(new_gateway):
    workload = "spiffe://cluster.test/ns/ci/sa/coder"
    gateway = new_gateway(proxies={"mesh": ["127.0.0.1"], "mesh_domains": ["cluster.test"]})
    gateway.cli("agents", "register", workload)
    mesh = {"X-Forwarded-Client-Cert": f'By=spiffe://cluster.test/gw;Hash=ab;Subject="";URI={workload}'}
    with gateway.http() as client:
        assert client.get("/v2/sandboxes", headers=mesh | {"X-API-Key": "filler"}).status_code == 200
        assert client.get("/v2/sandboxes", headers={"X-API-Key": "filler"}).status_code == 401
        assert client.get("/v2/sandboxes", headers=mesh | {"X-API-Key": gateway.agent().token}).status_code == 401
    assert [call["agent"] for call in gateway.calls()] == [workload]


class Answers(http.server.BaseHTTPRequestHandler):
    """With the JSON that the server's `answer` makes of the request."""

    def do_GET(self):
        body = json.dumps(self.server.answer(self)).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def test_a_bundle_endpoint_is_followed_and_known_by_its_svid(new_gateway, tmp_path):
    server, old, new, workload = Authority(), Authority(), Authority(), "spiffe://partner.test/a"
    files, signers = server.write(tmp_path / "tls", spiffe_id="spiffe://partner.test/server"), [old]

    def bundle(_):
        root = {"use": "x509-svid", "kty": "EC", "x5c": ["".join((files / "bundle.pem").read_text().split("\n")[1:-2])]}
        return {"keys": [root, *(it.jwk() | {"use": "jwt-svid"} for it in signers)], "spiffe_refresh_hint": 1}

    def trusting(name):
        endpoint = {"url": f"https://127.0.0.1:{site.server_port}/", "spiffe_id": f"spiffe://partner.test/{name}"}
        identity = {"bundles": {"partner.test": files / "bundle.pem"}, "bundle_endpoints": {"partner.test": endpoint}}
        gateway = new_gateway(identity=identity)
        gateway.cli("agents", "register", workload)
        return gateway

    def accepts(gateway, signer):
        return gateway.http().get("/v2/sandboxes", headers={"X-API-Key": signer.token(sub=workload)}).is_success

    with serving(Answers, files, answer=bundle) as site:
        gateway, misled = trusting("server"), trusting("another")
        eventually(lambda: accepts(gateway, old))
        signers[:] = [new]
        eventually(lambda: accepts(gateway, new))
        assert not accepts(gateway, old)
        assert "not spiffe://partner.test/another" in misled.log() and not accepts(misled, new)


def test_run_gets_and_renews_a_github_actions_token(new_gateway):
    def issue(request):
        asked = parse_qs(urlsplit(request.path).query)
        assert (request.headers["Authorization"], asked["api-version"]) == ("Bearer the-jobs-own", ["2.0"])
        return {"value": signer.token(3, iss=url, aud=asked["audience"][0], sub="job", repository="acme/app")}

    signer = Authority()
    with serving(OidcIssuer, authorities=[signer]) as issuer, serving(Answers, answer=issue) as runner:
        url = f"http://127.0.0.1:{issuer.server_port}"
        gateway = new_gateway(identity={"oidc": [{"issuer": url, "spiffe_id": "spiffe://ci.test/{repository}"}]})
        gateway.cli("agents", "register", "spiffe://ci.test/acme/app")
        env = {
            "ACTIONS_ID_TOKEN_REQUEST_URL": f"http://127.0.0.1:{runner.server_port}/token?api-version=2.0",
            "ACTIONS_ID_TOKEN_REQUEST_TOKEN": "the-jobs-own",
        }
        work = """import os, time, httpx
time.sleep(4)
reply = httpx.get(os.environ["E2B_API_URL"] + "/v2/sandboxes", headers={"X-API-Key": os.environ["E2B_API_KEY"]})
print(reply.status_code, "the-jobs-own" in str(os.environ))"""
        command = ["run", "--github-actions", "--", sys.executable, "-c", work]
        done = gateway.run(*command, env=os.environ | env)
        assert done.stdout == "200 False\n", done.stderr
        assert "id-token: write" in gateway.run(*command).stderr
        metadata = gateway.http().post("/mcp").headers["www-authenticate"].split('"')[1]
        assert gateway.http().get(metadata).json()["authorization_servers"] == [url]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"audit": {"forward": {"url": "http://collector:4318/v1/logs"}}}, "allow_plaintext"),
        ({"alerts": {"webhook": {"url": "https://hook.test", "headers": {"a b": "c"}}}}, "headers.a b"),
        ({"upstream": {"proxy": "socks5://proxy.test"}}, "upstream.proxy"),
        ({"upstream": {"ca_file": "keys"}}, "neither PEM"),
        ({"identity": {"bundles": {"partner.test": "keys"}}}, "neither PEM"),
        ({"tls": {"certificate": "keys", "key": "keys"}}, "no PEM certificate"),
        ({"database": "mysql://db"}, "postgres"),
        ({"database": "postgres://127.0.0.1:1/db", "keys": None}, "share `keys`"),
        ({"listen": "127.0.0.1:9", "telemetry": {"listen": "0.0.0.0:9"}}, "port 9"),
        ({"egress": {"listen": "127.0.0.1:9", "hosts": {"a b": "192.0.2.1"}}}, "egress.hosts"),
        ({"proxies": {"forwarded_for": ["balancer"]}}, "not an address"),
    ],
)
def test_config_check_refuses_what_could_not_start(tmp_path, upstream, settings, cause):
    gateway = Gateway(tmp_path, upstream)
    gateway.configure(**settings)
    done = gateway.run("config", "check")
    assert done.returncode == 2 and cause in done.stderr


def test_bash_completes_commands():
    script = 'eval "$("$0" completions bash)"; COMP_WORDS=(sandgate agents su); COMP_CWORD=2'
    script += '; _sandgate sandgate su agents; echo "${COMPREPLY[@]}"'
    assert subprocess.check_output(["bash", "-c", script, os.environ["SANDGATE_BIN"]], text=True) == "suspend\n"
