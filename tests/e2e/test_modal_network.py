"""The outbound policies that Modal is sent, read from the provider's side with Modal's own protos."""

import base64
import json
import socket
import subprocess
import sys

import modal
import pytest
from google.protobuf.json_format import MessageToDict
from harness.drivers import Modal
from harness.relay import accepting, relay
from local_provider import eventually
from modal import OutboundPolicy
from modal import OutboundRoute as Route
from modal.exception import PermissionDeniedError
from modal_proto import api_pb2 as api

pytestmark = pytest.mark.filterwarnings("ignore::modal.exception.DeprecationError")
BLOCK = {"any": {"redirect": {"block": {}}}}
RULES = """
@id("listed") permit (principal, action == Action::"connect", resource in Allowlist::"listed");
@id("headers") permit (principal in Group::"injecting", action == Action::"manageProvider", resource);"""


def granting(*hosts):
    return {"own.cedar": RULES, "allowlists.toml": f"listed.hosts = {json.dumps(hosts)}"}


def regrant(gateway, *hosts):
    (gateway.directory / "policies/allowlists.toml").write_text(granting(*hosts)["allowlists.toml"])


def sent(upstream, method, message, box=None):
    entries = [it for it in upstream.journal() if it["path"].endswith(method) and it["sandbox"] == (box and box.id)]
    return [message.FromString(base64.b64decode(entry["base64"])) for entry in entries]


def created(upstream):
    return sent(upstream, "SandboxCreateV2", api.SandboxCreateV2Request)[-1].definition


def routes(message):
    return MessageToDict(message.outbound_policy)["routes"]


def updates(upstream, box):
    return sent(upstream, "SandboxSetOutboundPolicyV2", api.SandboxSetOutboundPolicyRequest, box)


def test_the_grants_become_routes_with_no_gap_and_the_last_one_can_be_taken_away(new_gateway, upstream, become):
    gateway = new_gateway(policies=granting("*.a.test", "b.test:443", "ssh.test:22", "plain", "192.0.2.0/24"))
    agent = become(gateway.agent())
    with Modal() as box:
        names, ranges = ["b.test", "*.a.test"], ["192.0.2.0/24"]
        assert routes(created(upstream)) == [{"tls": {"domains": names}}, {"ip": {"cidrs": ranges}}, BLOCK]
        regrant(gateway)
        assert routes(eventually(lambda: updates(upstream, box))[0]) == [BLOCK]
        eventually(lambda: gateway.json("agents", "show", agent.id)[0]["sandboxes"][0]["allowed_hosts"] == [])
    recorded = {"network_access_type": "ALLOWLIST", "allowed_cidrs": ranges, "allowed_domains": names}
    assert gateway.calls(agent, action="createSandbox")[0]["network"] == recorded


def test_a_sandbox_that_was_made_open_is_narrowed_too(new_gateway, upstream, become):
    gateway = new_gateway(
        policies={"own.cedar": '@id("all") permit (principal, action == Action::"connect", resource);'}
    )
    become(gateway.agent())
    with Modal() as box:
        assert routes(created(upstream)) == [{"any": {}}]
        (gateway.directory / "policies/own.cedar").unlink()
        assert routes(eventually(lambda: updates(upstream, box))[0]) == [BLOCK]


def test_an_agent_narrows_in_each_spelling_and_never_widens(new_gateway, upstream, become):
    become(new_gateway(policies=granting("*.a.test")).agent())

    def only(name):
        return OutboundPolicy(routes=[Route.tls(domains=[name]), Route.any().block()])

    with Modal(outbound_policy=only("x.a.test")) as box:
        assert routes(created(upstream)) == [{"tls": {"domains": ["x.a.test"]}}, BLOCK]
        box.box.set_outbound_policy(only("y.a.test"))
        box.box._experimental_set_outbound_network_policy(
            outbound_domain_allowlist=["z.a.test"], outbound_cidr_allowlist=[]
        )
        box.box.set_outbound_policy(OutboundPolicy(routes=[Route.any()]))
        pytest.raises(PermissionDeniedError, box.box.set_outbound_policy, only("a.test")).match("a.test is outside")
        expected = [[{"tls": {"domains": [name]}}, BLOCK] for name in ("y.a.test", "z.a.test", "*.a.test")]
        assert [routes(update) for update in updates(upstream, box)] == expected
    with Modal(block_network=True):
        assert created(upstream).network_access.network_access_type == api.NetworkAccess.BLOCKED


def test_replaced_headers_need_leave_and_outlast_a_narrower_policy(new_gateway, upstream, become):
    gateway = new_gateway(policies=granting("a.test", "b.test"))

    def replacing(name):
        replacement = {"secret": modal.Secret.from_dict({"KEY": "hush"}), "headers": {"X-Key": "$KEY"}}
        route = Route.https(domains=[name], header_replacements=[replacement])
        return Modal(outbound_policy=OutboundPolicy(allow_tls_decryption=True, routes=[route, Route.any()]))

    become(gateway.agent())
    pytest.raises(PermissionDeniedError, replacing, "a.test").match("header_replacements")
    become(gateway.agent("--group=injecting"))
    pytest.raises(PermissionDeniedError, replacing, "other.test").match("only for a granted host")
    with replacing("a.test") as box:
        https = routes(created(upstream))[0]
        regrant(gateway, "a.test")
        (update,) = eventually(lambda: updates(upstream, box))
    assert https["https"]["domains"] == ["a.test"] and routes(update) == [
        https,
        {"tls": {"domains": ["a.test"]}},
        BLOCK,
    ]
    assert update.outbound_policy_ephemeral_secrets["0"].contents == {"KEY": "hush"}
    assert "hush" not in gateway.stored_text()


def test_an_old_image_builder_is_refused_with_the_way_out(gateway, upstream, agent):
    """In a process of its own, since the SDK keeps the first builder that it hears of."""
    work = "import modal; modal.Sandbox.create(app=modal.App.lookup('tests', create_if_missing=True))"
    with upstream.switched("modal-old-builder"):
        done = subprocess.run([sys.executable, "-c", work], env=agent.env, capture_output=True, text=True)
    assert "MODAL_IMAGE_BUILDER_VERSION=2025.06" in done.stderr


def test_a_wait_outlasts_a_reset_of_the_providers_connection(new_gateway, upstream, become):
    connections = []

    def tap(client):
        connections.append(client)
        relay(client, socket.create_connection(("127.0.0.1", int(upstream.urls["modal"].rsplit(":")[-1]))))

    with accepting(socket.create_server(("127.0.0.1", 0)), tap) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        become(new_gateway(providers={"modal": {"api_url": url, "sandbox_url": url}}).agent())
        with Modal() as box:
            process = box.box.exec("bash", "-c", "echo one; read -r; echo two; exit 3", bufsize=1)
            lines = iter(process.stdout)
            assert next(lines) == "one\n"
            for connection in list(connections):
                connection.shutdown(socket.SHUT_RDWR)
            process.stdin.write("\n")
            process.stdin.drain()
            assert (list(lines), process.wait()) == (["two\n"], 3)
