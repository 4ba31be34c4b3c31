"""Several gateways on one Postgres, and sandboxes kept in line with the provider."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import Sandbox, SandboxException
from harness import Gateway
from local_provider import KEY, eventually


@pytest.fixture
def replicas(tmp_path, upstream):
    """They start together on an empty database, so they race to migrate it and to make the CA."""
    first = Gateway(tmp_path, upstream, "postgres", admin=None, shutdown={"notice": "1s", "grace": "20s"})
    with contextlib.ExitStack() as running:
        replicas = [first, first.replica(), first.replica()]
        for replica in replicas:
            running.callback(replica.start(wait=False).stop)
        for replica in replicas:
            eventually(replica.is_ready)
        yield replicas


def through(replica, sandbox):
    return Sandbox.connect(sandbox.sandbox_id, api_url=replica.url, sandbox_url=replica.url)


def test_a_sandbox_and_its_shell_work_through_any_replica_at_once(replicas, become):
    agent = become(replicas[0].agent())
    with replicas[0].http(agent) as one, replicas[1].http(agent) as other:
        for _ in range(5):
            made = one.post("/v2/sandboxes", json={"templateID": "base"}).json()
            route = {"E2b-Sandbox-Id": made["sandboxID"], "X-Access-Token": made["envdAccessToken"]}
            assert other.get("/health", headers=route).is_success
            assert [each["sandboxID"] for each in other.get("/v2/sandboxes").json()] == [made["sandboxID"]]
            other.delete(f"/sandboxes/{made['sandboxID']}")

    with Sandbox.create() as sandbox:
        shell, ways = (
            sandbox.commands.run("bash", background=True, stdin=True),
            [through(each, sandbox) for each in replicas],
        )
        ways[1].commands.send_stdin(shell.pid, "cat ~/.s")
        ways[2].commands.send_stdin(shell.pid, "sh/id_rsa")
        pytest.raises(SandboxException, ways[0].commands.send_stdin, shell.pid, "\n").match("id_rsa")
    [verified] = replicas[0].json("audit", "verify")
    assert verified["chains"] > 3 and verified["breaks"] == []


@pytest.mark.parametrize("notified", [True, False])
def test_the_kill_switch_holds_everywhere_even_if_its_notification_is_lost(replicas, upstream, become, notified):
    agent = become(replicas[0].agent())
    sandbox = Sandbox.create()
    streams = [through(replica, sandbox).commands.run("sleep 100", background=True) for replica in replicas]
    if not notified:
        replicas[0].sql("DROP FUNCTION notify_registry CASCADE")
    replicas[0].cli("agents", "suspend", agent.id, "--kill-sandboxes")
    for replica, stream in zip(replicas, streams, strict=True):
        pytest.raises(SandboxException, stream.wait).match("suspended|ended|killed")
        with replica.http(agent) as client:
            assert "is suspended" in client.get("/v2/sandboxes").text
    assert not is_at_provider(upstream, sandbox)
    assert {call["policies"][0] for call in replicas[0].calls(agent, action="deleteSandbox")} == {
        "sandgate.kill-switch"
    }


def is_at_provider(upstream, sandbox):
    return httpx.get(
        f"{upstream.urls['e2b']}/sandboxes/{sandbox.sandbox_id}", headers={"X-API-Key": KEY}, trust_env=False
    ).is_success


def test_a_rolling_restart_fails_no_call(replicas, become):
    agent = become(replicas[0].agent())
    sandbox, done, ready = Sandbox.create(), threading.Event(), list(replicas)
    ways = {replica: through(replica, sandbox) for replica in replicas}

    def balance():
        while not done.wait(0.05):
            ready[:] = [replica for replica in replicas if replica.answers_ready()]

    def work():
        for count in itertools.count():
            if done.is_set():
                return count
            choice = ready[:]
            assert ways[choice[count % len(choice)]].commands.run("sleep 0.2; echo ran").stdout == "ran\n"

    with ThreadPoolExecutor() as pool:
        pool.submit(balance)
        workers = [pool.submit(work) for _ in range(4)]
        try:
            for replica in replicas:
                replica.stop()
                replica.start()
                eventually(lambda: len(ready) == len(replicas))
        finally:
            done.set()
        made = sum(worker.result() for worker in workers)
    assert [call["outcome"]["exit_code"] for call in replicas[0].settled_calls(agent, action="exec")] == [0] * made
    sandbox.kill()


def test_expired_and_orphaned_sandboxes_are_reconciled(new_gateway, upstream, become):
    gateway = new_gateway(reconcile_every="1s")
    agent = become(gateway.agent())
    Sandbox.create(timeout=1)
    lasting = Sandbox.create()

    def live():
        return [each["id"] for each in gateway.json("agents", "show", agent.id)[0]["sandboxes"]]

    eventually(lambda: live() == [lasting.sandbox_id])
    gateway.cli("agents", "register", agent.id, "--expires", "1s")
    eventually(lambda: live() == [])
    assert not is_at_provider(upstream, lasting)
    pytest.raises(SandboxException, Sandbox.create).match("expiry")
    gateway.stop()
    assert gateway.json("agents", "show", agent.id)[0]["last_seen"]
