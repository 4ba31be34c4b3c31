"""The MCP server, through the official client and by hand."""

import json
import os

import pytest
from harness.drivers import E2b
from local_provider import run_js


@pytest.mark.parametrize(
    ("transport", "kind"), [("stdio", "e2b"), ("http", "e2b"), ("http", "daytona"), ("http", "modal")]
)
def test_the_official_client_gets_a_governed_sandbox(gateway, agent, transport, kind):
    seen = run_js("mcp.js", {"TRANSPORT": transport, "PROVIDER": kind})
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
