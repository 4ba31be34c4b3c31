"""The main job on a real Docker Engine: commands run, one is refused, the network is held, and all is on record."""

import socket

import pytest
from further.base import world
from further.docker import Docker
from harness.docker_engine import HOST_ADDRESS, IMAGE, NETWORK, engine
from harness.internet import Site, serving

pytestmark = pytest.mark.quick

MAKEFILE = "answer:\n\tpython3 -c 'print(6 * 7)' > answer\n"


class Sdk:
    def __init__(self, client):
        self.client, self.box = client, client.create()

    def run(self, line):
        try:
            return self.client.run(self.box, line)
        except Docker.refusal as refusal:
            return None, refusal.explanation

    def write(self, path, text):
        self.client.write(self.box, path, text)


class CommandLine:
    def __init__(self, client):
        self.client, self.box = client, client.cli("run", "--detach", IMAGE)[1].strip()

    def run(self, line):
        code, output, errors = self.client.cli("exec", self.box, "sh", "-c", line)
        return (None, errors) if errors.startswith("Error response from daemon") else (code, output + errors)

    def write(self, path, text):
        assert self.client.cli("exec", "-i", self.box, "tee", path, input=text)[:2] == (0, text)


@pytest.fixture(scope="module")
def it(tmp_path_factory):
    with engine().egress() as egress, serving(Site) as site:
        egress["hosts"] = dict.fromkeys(["a.test", "unlisted.test"], "127.0.0.1")
        account = {"accept_gaps": [], "options": {"network": NETWORK}}
        # A name that leads to loopback is refused unless a list has the address too.
        lists = {"allowlists.toml": f'a.hosts = ["a.test", "127.0.0.1:{site.server_port}"]'}
        with world(Docker, tmp_path_factory.mktemp("docker"), lists, account, egress=egress) as it:
            it.site, it.proxy = site, egress["address"]
            yield it


@pytest.fixture(scope="module", params=[Sdk, CommandLine])
def user(request, it):
    """`run` gives the exit code and output, or None and the refusal."""
    return request.param(it.client())


def last(it, user, action):
    return it.gateway.settled_calls(user.client.agent, action=action)[-1]


def in_a_script(user, line):
    """The gateway does not read a script's text, so only the network's rules hold it."""
    user.write("/tmp/script", line)
    return user.run("sh /tmp/script")


def really(it, user, *command):
    """The exit code and output of a command that the engine is asked for directly."""
    code, output = it.provider.engine.client.containers.get(user.box).exec_run(command)
    return code, output.decode()


def test_commands_run_and_are_on_record(it, user):
    user.write("/tmp/Makefile", MAKEFILE)
    line = "cd /tmp && make --silent && bash -c 'cat answer; exit 3'"
    assert user.run(line) == (3, "42\n") and really(it, user, "cat", "/tmp/answer") == (0, "42\n")
    record = last(it, user, "exec")
    assert "make --silent" in record["summary"] and (record["decision"], record["sandbox"]) == ("allow", user.box)
    assert record["outcome"]["exit_code"] == 3


def test_no_part_of_a_forbidden_line_runs(it, user):
    code, refusal = user.run("touch /tmp/began; blocked")
    record = last(it, user, "exec")
    assert code is None and "it is blocked here" in refusal and record["id"] in refusal
    assert (record["decision"], record["policies"]) == ("deny", ["no-blocked"])
    assert really(it, user, "test", "-e", "/tmp/began")[0] == 1


def test_a_granted_host_is_reached_by_the_proxy_and_recorded_against_its_command(it, user):
    assert user.run(f"curl --silent http://a.test:{it.site.server_port}/") == (0, "hello")
    connection, command = last(it, user, "connect"), last(it, user, "exec")
    assert (connection["decision"], connection["policies"], connection["sandbox"]) == ("allow", ["listed"], user.box)
    assert connection["question"]["operations"][0]["exec"]["id"] == command["id"]


def test_the_proxy_refuses_a_host_that_only_a_script_names(it, user):
    before = len(it.site.seen)
    code, answer = in_a_script(user, f"curl --silent --fail-with-body http://unlisted.test:{it.site.server_port}/")
    record = last(it, user, "connect")
    assert code == 22 and record["id"] in answer and record["decision"] == "deny"
    assert len(it.site.seen) == before


def test_a_granted_host_is_out_of_reach_without_the_proxy_or_its_credential(it, user):
    before, port = len(it.site.seen), it.site.server_port
    curl = f"curl --silent --max-time 10 --output /dev/null --write-out '%{{http_code}}' http://a.test:{port}/"
    for address in ["127.0.0.1", HOST_ADDRESS]:
        assert in_a_script(user, f"{curl} --noproxy '*' --resolve a.test:{port}:{address}") == (7, "000")
    assert in_a_script(user, f"{curl} --proxy http://{it.proxy}") == (0, "407")
    assert len(it.site.seen) == before
    networks = it.provider.engine.client.api.inspect_container(user.box)["NetworkSettings"]["Networks"]
    assert list(networks) == [NETWORK]


def test_the_containers_address_is_never_told(it, user):
    networks = it.provider.engine.client.api.inspect_container(user.box)["NetworkSettings"]["Networks"]
    address = networks[NETWORK]["IPAddress"]
    assert socket.inet_aton(address) and user.client.cli("inspect", user.box)[0] == user.client.cli("ps")[0] == 0
    assert address.encode() not in it.told()


def test_the_log_in_postgres_verifies(it, user):
    assert user.run("true") == (0, "")
    record = last(it, user, "exec")
    assert it.gateway.postgres and record["id"] in it.gateway.stored_text()
    assert it.gateway.run("audit", "verify").returncode == 0
