"""Tools that ignore the usual proxy variables, or the usual CA variables, in a guarded sandbox."""

import contextlib
import json
import socket
import subprocess
import threading

import paramiko
import pytest
from harness import free_port
from harness.drivers import DRIVERS, E2b
from harness.internet import world
from harness.relay import accepting

SSH = free_port()
RULES = """
@id("leave-it-to-the-proxy")
permit (principal, action == Action::"connect", resource) when { context.stage == "command" };
@id("granted") permit (principal, action == Action::"connect", resource in Allowlist::"granted");
"""
JAVA = """
import java.net.*;
import java.net.http.*;
class Fetch {
    public static void main(String[] urls) throws Exception {
        for (String url : urls) {
            System.out.println(new String(URI.create(url).toURL().openStream().readAllBytes()));
            var request = HttpRequest.newBuilder(URI.create(url)).build();
            System.out.println(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
"""
POM = """<project><modelVersion>4.0.0</modelVersion>
<parent><groupId>a</groupId><artifactId>parent</artifactId><version>1</version></parent><artifactId>b</artifactId>
<repositories><repository><id>central</id><url>URL</url></repository></repositories></project>"""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tools")
    (directory / "secret").write_text("real-value-of-the-secret")
    secret = {"value": {"file": "secret"}, "header": "Authorization", "groups": ["trusted"], "hosts": ["api.test"]}

    def files(*ports):
        hosts = ["files.test", "api.test", "code.test", *(f"127.0.0.1:{port}" for port in (*ports, SSH))]
        return {"own.cedar": RULES, "allowlists.toml": f"granted.hosts = {json.dumps(hosts)}"}

    with world(directory, files, guard={"mode": "enforce"}, egress={"secrets": {"TOKEN": secret}}) as net:
        net.directory = directory
        net.plain_url = f"http://files.test:{net.plain.server_port}"
        # The gateway answers for this host with its own CA.
        net.intercepted = f"https://api.test:{net.secure.server_port}"
        yield net


@pytest.fixture
def agent(net, become):
    return become(net.gateway.agent("--group=trusted"))


def test_wget_trusts_the_gateways_ca(net, agent):
    with E2b() as box:
        assert box.run(f"wget -qO- {net.intercepted}") == (0, "hello")


def test_java_and_maven_use_the_proxy_and_trust_its_ca(net, agent):
    with E2b() as box:
        box.write("Fetch.java", JAVA)
        urls = f"{net.plain_url} {net.intercepted} {net.plain_url.replace('files', 'unlisted')}"
        code, said = box.run(f"java Fetch.java {urls}", env={"JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1"})
        assert code == 1 and said.startswith("hello\n" * 4) and "Sandgate: " in said and "TieredStop" in said
        box.write("pom.xml", POM.replace("URL", net.intercepted))
        assert box.run("mvn -B validate")[0] == 1
        assert "/a/parent/1/parent-1.pom" in [seen.path for seen in net.secure.seen]


class GitServer(paramiko.ServerInterface):
    """Serves one repository, to anyone."""

    def __init__(self, repository):
        self.repository = repository

    def check_auth_none(self, _):
        return paramiko.AUTH_SUCCESSFUL

    def check_channel_request(self, *_):
        return paramiko.OPEN_SUCCEEDED

    def check_channel_exec_request(self, channel, _):
        threading.Thread(target=self.upload_pack, args=[channel], daemon=True).start()
        return True

    def upload_pack(self, channel):
        git = subprocess.Popen(["git", "upload-pack", self.repository], stdin=-1, stdout=-1, bufsize=0)

        def feed():
            with contextlib.suppress(OSError), git.stdin:
                while data := channel.recv(65536):
                    git.stdin.write(data)

        threading.Thread(target=feed, daemon=True).start()
        while data := git.stdout.read(65536):
            channel.sendall(data)
        channel.send_exit_status(git.wait())
        channel.close()


@pytest.mark.parametrize("driver", DRIVERS)
def test_git_clones_over_ssh_and_a_server_of_its_own_is_not_proxied(net, agent, driver):
    def serve(connection):
        with paramiko.Transport(connection) as transport:
            transport.add_server_key(paramiko.ECDSAKey.generate())
            transport.start_server(server=GitServer(net.directory / "repo.git"))
            transport.join()

    env = {"GIT_SSH_COMMAND": "ssh -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR"}
    with accepting(socket.create_server(("127.0.0.1", SSH)), serve), driver() as box:
        line = f"git clone -q ssh://git@code.test:{SSH}/repo && git -C repo log --format=%s"
        assert box.run(line, env=env) == (0, "first commit\n")
        code, said = box.run(f"git clone -q ssh://git@unlisted.test:{SSH}/other")
        assert code != 0 and "Sandgate: " in said and "unlisted.test" in said
        # Nothing listens there, and the proxy would have answered.
        assert box.run("curl -s http://0.0.0.0:9")[0] == 7
