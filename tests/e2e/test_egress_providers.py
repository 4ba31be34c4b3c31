"""The egress proxy, from every provider's sandboxes. Its own behaviour is in test_egress.py."""

import pytest
from daytona import v0
from harness.drivers import DRIVERS, DaytonaV0, DaytonaV2, E2b, Modal
from harness.internet import world

# The command is in a file, so that it is the proxy that decides and not the shell reader.
CURL = "sh /tmp/fetch"


def policies(plain, _):
    rule = '@id("granted") permit (principal, action == Action::"connect", resource in Allowlist::"granted");'
    return {"own.cedar": rule, "allowlists.toml": f'granted.hosts = ["files.test", "code.test", "127.0.0.1:{plain}"]'}


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    with world(tmp_path_factory.mktemp("egress"), policies) as net:
        net.url = lambda name: f"http://{name}.test:{net.plain.server_port}"
        yield net


@pytest.fixture
def agent(net, become):
    return become(net.gateway.agent())


@pytest.mark.parametrize("driver", DRIVERS)
def test_each_connection_is_decided_and_tied_to_its_exec(net, agent, driver):
    with driver() as box:
        box.write("/tmp/fetch", f"curl -sSf {net.url('files')}")
        assert box.run(CURL) == (0, "hello")
        box.write("/tmp/fetch", f"curl -sSf {net.url('unlisted')}")
        code, output = box.run(CURL)
    allowed, denied = net.gateway.calls(agent, action="connect")
    assert code != 0 and denied["id"] in output
    execs = [call["id"] for call in net.gateway.calls(agent, action="exec")]
    assert [(call["decision"], call["parent"]) for call in (allowed, denied)] == [
        ("allow", execs[0]),
        ("deny", execs[1]),
    ]


@pytest.mark.parametrize("driver", DRIVERS)
def test_the_proxy_keeps_to_what_the_agent_narrowed_it_to(net, agent, driver):
    with driver(only=["code.test"]) as box:
        box.write("/tmp/fetch", f"curl -sSf {net.url('files')}")
        assert box.run(CURL)[0] != 0
    assert [call["decision"] for call in net.gateway.calls(agent, action="connect")] == ["deny"]


def test_the_firewalls_allow_only_the_proxy(net, agent):
    with DaytonaV2(), DaytonaV0(), Modal(), E2b():
        new, old, modal, e2b = (call["network"] for call in net.gateway.calls(agent, action="createSandbox"))
    assert new["allow_cidrs"] == modal["allowed_cidrs"] == [old["networkAllowList"]] == ["127.0.0.1/32"]
    assert e2b == {"allowOut": ["127.0.0.1"], "denyOut": ["0.0.0.0/0"]}
    assert not (new["allow_domains"] or old["domainAllowList"] or modal["allowed_domains"])


def test_daytonas_other_ways_to_run_things_get_a_credential_and_never_show_it(net, agent):
    fetch = f"import urllib.request as r; print(r.urlopen('{net.url('files')}').read().decode())"
    with DaytonaV2() as new, DaytonaV0() as old:
        for driver in (new, old):
            driver.write("/tmp/fetch", f"curl -sSf {net.url('files')}")
            driver.box.git.clone(f"{net.url('code')}/repo.git", "/tmp/repo")
        assert (
            new.box.interpreter.run(fetch).logs.stdout == old.box.code_interpreter.run_code(fetch).stdout == "hello\n"
        )
        session = new.box.process.create_session()
        assert session.run(CURL).stdout == "hello"
        old.box.process.create_session("s")
        assert old.box.process.execute_session_command("s", v0.SessionExecuteRequest(command=CURL)).stdout == "hello"
        assert old.box.process.get_session("s").commands[0].command == CURL

        new.write("/tmp/fetch", f"curl -sSf {net.url('unlisted')}")
        events = session.start(CURL).stream_logs()
        assert "Sandgate: " in "".join(event.frame.data for event in events if event.type == "log")
        terminal = old.box.process.create_pty_session("t")
        old.box.refresh_data()
        shown = [new.box.process.list(), old.box.process.list_pty_sessions(), old.box.env, old.box.outbound_proxy_url]
        assert CURL in repr(shown) and net.proxy not in repr(shown)
        terminal.disconnect()
