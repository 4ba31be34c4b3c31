"""Calls that wait for a person, and the rules that are drafted from refusals."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import standardwebhooks
from e2b import AuthenticationException, Sandbox, SandboxException
from harness import STORES
from harness.admin import with_admin
from harness.internet import world
from harness.receiver import receiving
from local_provider import eventually

RULES = """
@id("git") @approval("approver")
forbid (principal, action == Action::"exec", resource) when { context.program == "git" };
@id("both-1") @approval("approver")
forbid (principal, action == Action::"exec", resource) when { context.program == "uname" };
@id("both-2") @approval("legal")
forbid (principal, action == Action::"exec", resource) when { ["uname", "id"].contains(context.program) };
// Never.
@id("no-whoami") forbid (principal, action == Action::"exec", resource) when { context.program == "whoami" };
"""
SECRET = "whsec_" + "c2VjcmV0" * 4


@pytest.fixture(scope="module", params=STORES)
def gateway(request, tmp_path_factory, upstream):
    directory = tmp_path_factory.mktemp("approvals")
    (directory / "secret").write_text(SECRET)
    with receiving() as hook:
        approvals = {"webhook": {"url": hook.url, "secret": {"file": "secret"}}}
        options = {"store": request.param, "policies": {"own.cedar": RULES}, "approvals": approvals}
        with with_admin(directory, upstream, **options) as gateway:
            gateway.hook = hook
            yield gateway


@pytest.fixture
def sandbox(agent):
    with Sandbox.create() as sandbox:
        yield sandbox


def asks(sandbox, line, **options):
    """The id of the request that the line is refused with."""
    refusal = pytest.raises(SandboxException, sandbox.commands.run, line, **options)
    refusal.match("send the same call again")
    return re.search(r"Approval request (\S+) is waiting", str(refusal.value))[1]


def runs(sandbox, line):
    try:
        return sandbox.commands.run(line).exit_code == 0
    except SandboxException as refusal:
        assert "Approval request" in str(refusal)
        return False


def answer(gateway, role, request, verb="approve", **body):
    with gateway.api(role) as api:
        return api.post(f"/v1/approvals/{request}/{verb}", json=body)


def test_an_approval_covers_that_very_call_once(gateway, agent, sandbox):
    request = asks(sandbox, "git version")
    assert asks(sandbox, "git version") == request
    assert request in gateway.cli("approvals", "list")
    answer(gateway, "approver", request).raise_for_status()

    with Sandbox.create() as other:
        others = [asks(other, "git version"), asks(sandbox, "git version; ls")]
    others += [asks(sandbox, "git version", cwd="/tmp"), asks(sandbox, "git version", envs={"A": "b"})]
    assert len({request, *others}) == 5
    with ThreadPoolExecutor() as pool:
        assert sum(pool.map(runs, [sandbox] * 6, ["git version"] * 6)) == 1
    [call] = gateway.calls(agent, action="exec", decision="allow")
    assert call["approval"] == {"id": request, "approver": "approver"}
    assert answer(gateway, "approver", request).status_code == 409


def test_a_quick_answer_on_another_replica_lets_the_call_go_on(gateway, become):
    def waiting():
        return [one["id"] for one in gateway.json("approvals", "list") if one["agent"] == agent.id]

    with gateway.replica(approvals={"hold": "50s"}) as replica, ThreadPoolExecutor() as pool:
        agent = become(replica.agent())
        sandbox = Sandbox.create()
        held = pool.submit(sandbox.commands.run, "git version")
        answer(gateway, "approver", eventually(waiting)[0]).raise_for_status()
        assert held.result().stdout.startswith("git version")

        held = pool.submit(sandbox.commands.run, "git version")
        gateway.cli("approvals", "reject", eventually(waiting)[0], "--comment", "not today")
        pytest.raises(SandboxException, held.result).match("was rejected: not today")

        held = pool.submit(sandbox.commands.run, "git init made")
        [request] = eventually(waiting)
        gateway.cli("agents", "suspend", agent.id, "--kill-sandboxes")
        eventually(lambda: replica.http(agent).get("/v2/sandboxes").is_client_error)
        gateway.cli("approvals", "approve", request)
        pytest.raises((SandboxException, AuthenticationException), held.result).match("suspended")


def test_an_approval_can_last_and_be_widened_withdrawn_or_run_out(gateway, sandbox):
    request = asks(sandbox, "git init -q a")
    [approved] = gateway.json("approvals", "approve", request, "--widen")
    assert approved["similar"] == ["running git init"]
    assert [runs(sandbox, line) for line in ["git init -q b", "ls; git init -q c"]] == [True, True]
    assert not any(runs(sandbox, line) for line in ["git version", "git init d; git version", "./git init"])
    pytest.raises(SandboxException, sandbox.commands.run, "git init e; whoami").match("no-whoami")
    gateway.cli("approvals", "reject", request)
    assert not runs(sandbox, "git init -q b")

    request = asks(sandbox, "git --version")
    assert answer(gateway, "approver", request, seconds=10**9).status_code == 400
    answer(gateway, "approver", request, seconds=4).raise_for_status()
    assert runs(sandbox, "git --version") and runs(sandbox, "git --version")
    time.sleep(4)
    assert asks(sandbox, "git --version") != request


def test_only_the_named_groups_approve_and_nobody_their_own(gateway, agent, sandbox):
    request = asks(sandbox, "id")
    assert [answer(gateway, role, request).status_code for role in ["auditor", "approver"]] == [403, 403]

    request = asks(sandbox, "uname")
    assert answer(gateway, "approver", request, seconds=60).status_code == 400
    assert answer(gateway, "approver", request).json()["status"] == "pending"
    assert answer(gateway, "admin", request).json()["answered_by"] == ["approver", "admin"]
    assert runs(sandbox, "uname")

    request = asks(sandbox, "git version")
    gateway.cli("agents", "register", agent.id, "--owner", "Approver")
    assert "their own request" in answer(gateway, "approver", request).json()["detail"]
    for_admin = gateway.cli("agents", "token", agent.id, "--person", "admin").strip()
    with Sandbox.create(api_key=for_admin) as theirs:
        assert "their own request" in answer(gateway, "admin", asks(theirs, "git version")).json()["detail"]


def test_the_webhook_is_signed_and_keeps_the_agents_words_plain(gateway, sandbox):
    request = asks(sandbox, "git log '<!channel>' https://me:hidden-value@host", envs={"A_TOKEN": "hidden-value"})
    [post] = eventually(lambda: [post for post in gateway.hook.seen if request.encode() in post.body])
    message = standardwebhooks.Webhook(SECRET).verify(post.body, post.headers)
    kinds = {block["text"]["type"] for block in message["blocks"] if "<!channel>" in block["text"]["text"]}
    assert kinds == {"plain_text"} and "needs the approval of approver" in message["text"]
    assert "hidden-value" not in json.dumps(message) + repr(gateway.sql("SELECT * FROM approvals"))


def test_an_agent_cannot_flood_the_inbox(sandbox):
    assert len({asks(sandbox, f"git log -{number}") for number in range(20)}) == 20
    pytest.raises(SandboxException, sandbox.commands.run, "git log").match("20 requests waiting")


def test_an_approved_command_makes_its_connection(tmp_path, become):
    def policies(plain, _):
        rules = """@id("granted") permit (principal, action == Action::"connect", resource in Allowlist::"granted");
        @id("ask") @approval("ops") forbid (principal, action == Action::"connect", resource == Host::"files.test");"""
        return {"own.cedar": rules, "allowlists.toml": f'[granted]\nhosts = ["files.test", "127.0.0.1:{plain}"]'}

    with world(tmp_path, policies) as net:
        become(net.gateway.agent())
        with Sandbox.create() as sandbox:
            line = f"curl -sSf http://files.test:{net.plain.server_port}/"
            net.gateway.cli("approvals", "approve", asks(sandbox, line))
            assert sandbox.commands.run(line).stdout == "hello"
            net.gateway.cli("approvals", "approve", asks(sandbox, line), "--widen")
            assert sandbox.commands.run(f"{line}other").stdout == "hello"


def test_a_draft_allows_the_refused_call_and_nothing_else(gateway, agent, sandbox, tmp_path):
    line = "whoami '\"}; x'; curl https://far.test/a"
    for refused in ["whoami", line]:
        pytest.raises(SandboxException, sandbox.commands.run, refused)
    with gateway.api("auditor") as api:
        draft = api.get(f"/v1/audit/calls/{gateway.calls(agent)[-1]['id']}/draft").raise_for_status().json()
    assert [example["summary"] for example in draft["replay"]["examples"]] == [line]
    assert {edit["file"] for edit in draft["edits"]} == {"exceptions.cedar", "exceptions.toml"}
    assert {miss["decision"] for miss in draft["near_misses"]} == {"deny"}

    (tmp_path / "packs.toml").write_text('packs = ["default"]')
    (tmp_path / "own.cedar").write_text(RULES)
    for edit in draft["edits"]:
        with (tmp_path / edit["file"]).open("a") as file:
            file.write(edit["text"])
    check = ["policy", "check", "--policies", tmp_path, "--exec"]
    tries = [[line, "--agent", agent.id], [line], ["whoami", "--agent", agent.id]]
    assert [gateway.run(*check, *one).returncode for one in tries] == [0, 1, 1]
