"""The MCP server, through the official client and by hand."""

import json
import os

import pytest
from harness.drivers import E2b
from local_provider import run_js

CURRENT = "2026-07-28"


@pytest.mark.parametrize(
    ("transport", "kind", "revision"),
    [("stdio", "e2b", ""), ("stdio", "e2b", CURRENT), ("http", "daytona", ""), ("http", "modal", CURRENT)],
)
def test_the_official_client_gets_a_governed_sandbox(gateway, agent, transport, kind, revision):
    seen = run_js("mcp.js", {"TRANSPORT": transport, "PROVIDER": kind, "REVISION": revision})
    assert seen["tools"][:5] == ["create_sandbox", "exec", "read_file", "write_file", "delete_sandbox"]
    assert (seen["tried"]["decision"], seen["rights"]["agent"]) == ("deny", agent.id)
    assert (seen["write"], seen["read"], seen["deleted"]) == ("Written.", "é\n", "Deleted.")
    assert seen["exec"] == {"exit_code": 3, "stdout": "é\n", "stderr": "oh\n"}
    assert seen["long"] == "a\n[10 more bytes are left out]" and "unknown field `cmd`" in seen["mistyped"]["error"]
    execs = gateway.calls(agent, action="exec", sandbox=seen["sandbox"])[-3:]
    assert [(call["decision"], call["provider"]) for call in execs] == [("allow", kind)] * 2 + [("deny", kind)]
    assert execs[2]["id"] in seen["refused"]["error"]


def request(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def test_it_keeps_to_identity_and_ownership(gateway, agent):
    own, other = ({"Authorization": f"Bearer {who.token}"} for who in (agent, gateway.agent()))
    with E2b() as box, gateway.http() as client:
        call = request("tools/call", name="exec", arguments={"sandbox": box.id, "command": "true"})
        assert [client.post("/mcp", json=call, headers=it).json()["result"]["isError"] for it in (own, other)] == [
            False,
            True,
        ]
        refused = [client.post("/mcp", json=call, headers=it) for it in ({}, own | {"Origin": "https://site.test"})]
        assert [reply.status_code for reply in refused] == [401, 403]


def test_stdio_answers_every_request_whatever_goes_wrong(gateway, agent):
    def codes(*lines, **env):
        done = gateway.run("mcp", input="\r\n".join(lines), env=os.environ | env)
        return {(reply["id"], reply["error"]["code"]) for reply in map(json.loads, done.stdout.splitlines())}

    unknown = [json.dumps(request("resources/list")), json.dumps(request("tools/call", name="other"))]
    assert codes(*unknown, "", "{") == {(1, -32601), (1, -32602), (None, -32000)}
    assert codes(json.dumps(request("ping")), SANDGATE_TOKEN="wrong") == {(1, -32000)}


def test_the_version_is_checked_before_anything_is_done(gateway, agent):
    def answer(version, **headers):
        meta = {"protocolVersion": version, "clientCapabilities": {}} if version else {}
        meta = {f"io.modelcontextprotocol/{name}": value for name, value in meta.items()}
        headers = {f"mcp-{name.replace('_', '-')}": value for name, value in headers.items()}
        call = request("tools/call", name="create_sandbox", _meta=meta)
        reply = gateway.http().post("/mcp", json=call, headers=headers | {"Authorization": f"Bearer {agent.token}"})
        return reply.status_code, reply.json()["id"], reply.json()["error"]["code"]

    mirrored = {"method": "tools/call", "name": "create_sandbox"}
    assert answer(None, protocol_version="1999-01-01") == (400, 1, -32022)
    assert answer("2099-01-01", protocol_version="2099-01-01", **mirrored) == (400, 1, -32022)
    assert answer(None, protocol_version=CURRENT, **mirrored) == (400, 1, -32602)
    assert answer(CURRENT, **mirrored) == (400, 1, -32020)
    assert answer(CURRENT, protocol_version=CURRENT, **mirrored | {"name": "read_file"}) == (400, 1, -32020)
    assert gateway.calls(agent) == []
