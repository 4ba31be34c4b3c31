"""What somebody on the way to the egress port can see and do."""

import contextlib
import json
import socket
import ssl
import subprocess
import sys
from types import SimpleNamespace

import pytest
from harness import free_port
from harness.drivers import E2b
from harness.internet import world
from harness.relay import accepting, relay

RULES = '@id("granted") permit (principal, action == Action::"connect", resource in Allowlist::"granted");'
TLS_HANDSHAKE = 0x16


def files(*ports):
    hosts = ["files.test", *(f"127.0.0.1:{port}" for port in ports)]
    return {"own.cedar": RULES, "allowlists.toml": f"granted.hosts = {json.dumps(hosts)}"}


@contextlib.contextmanager
def tapped(directory, egress=None, **settings):
    """The sandboxes' way to the port leads through a tap, which notes how each connection starts."""
    tap, port = SimpleNamespace(openings=[], impostor=None), free_port()

    def carry(client):
        tap.openings.append(client.recv(4096, socket.MSG_PEEK))
        client = tap.impostor.wrap_socket(client, server_side=True) if tap.impostor else client
        relay(client, socket.create_connection(("127.0.0.1", port)))

    with world(directory, files, egress={"listen": f"127.0.0.1:{port}"} | (egress or {}), **settings) as net:
        with accepting(socket.create_server(("127.0.0.1", int(net.proxy.split(":")[1]))), carry):
            net.tap, net.url = tap, f"http://files.test:{net.plain.server_port}"
            yield net


def test_under_the_guard_all_of_it_is_tls_and_another_key_is_refused(tmp_path, become):
    with tapped(tmp_path, {"more_addresses": ["203.0.113.9"]}, guard={"mode": "enforce"}) as net:
        agent = become(net.gateway.agent())
        with E2b() as box:
            assert box.run(f"curl -s {net.url}; wget -qO- {net.url}") == (0, "hellohello")
            assert len(net.tap.openings) >= 3 and {opening[0] for opening in net.tap.openings} == {TLS_HANDSHAKE}

            net.tap.impostor = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            net.tap.impostor.load_cert_chain(tmp_path / "site/svid.pem", tmp_path / "site/svid.key")
            assert box.run(f"curl -s {net.url}")[0] != 0 and len(net.plain.seen) == 2
        [create] = net.gateway.calls(agent, action="createSandbox")
        assert "203.0.113.9" in json.dumps(create["network"])


@pytest.mark.parametrize("guard", ["off", "enforce"])
def test_with_a_name_for_it_a_command_gets_an_https_proxy(tmp_path, guard):
    with tapped(tmp_path, {"tls_name": "127.0.0.1"}, tls=True, guard={"mode": guard}) as net:
        line = f"echo '{(tmp_path / 'ca/bundle.pem').read_text()}' > ca.pem; curl -s --proxy-cacert ca.pem {net.url}"
        # The SDK reads its trusted roots once in a process.
        work = "import e2b, sys; print(e2b.Sandbox.create().commands.run(sys.argv[1]).stdout)"
        assert subprocess.check_output([sys.executable, "-c", work, line], env=net.gateway.agent().env) == b"hello\n"
        assert {opening[0] for opening in net.tap.openings} == {TLS_HANDSHAKE}
