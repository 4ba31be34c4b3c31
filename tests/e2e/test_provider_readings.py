"""Where a provider's server would read a path or a command differently from policy."""

import json

import e2b
import pytest
from daytona import v0, v2
from harness.drivers import DaytonaV0, DaytonaV2, E2b, Modal


def test_a_relative_path_is_decided_where_the_users_real_home_puts_it(gateway, upstream, agent):
    with E2b() as box:
        before = len(upstream.journal())
        for call in (box.box.files.read, lambda path, user: box.box.commands.run(f"cat {path}", user=user)):
            pytest.raises(e2b.SandboxException, call, "../etc/shadow", user="bin").match("credential")
        assert "shadow" not in json.dumps(upstream.journal()[before:])
        assert box.box.files.read("../etc/passwd", user="bin").startswith("root:")
        assert "path=/etc/passwd&username=bin" in [entry["query"] for entry in upstream.journal()[before:]]


@pytest.mark.parametrize("driver", [E2b, DaytonaV0])
def test_the_provider_is_sent_the_absolute_path(gateway, upstream, agent, driver):
    with driver() as box:
        home = box.run("pwd")[1].strip()
        box.write("a/../note", "text")
        assert box.run("cat note") == (0, "text")
        box.remove("~/note")
        last = upstream.journal()[-1]
        assert f"{home}/note" in f"{last['query']} {last['body']}" and box.run("cat note")[0] == 1
    assert [call["summary"] for call in gateway.calls(agent, action="deleteFile")] == ["~/note"]


def test_a_working_directory_at_modal_is_not_taken_for_a_home(gateway, agent):
    with Modal(workdir="/tmp") as box:
        assert box.run("pwd") == (0, "/tmp\n")
        pytest.raises(box.refusal, box.run, "cat ../etc/shadow").match("/etc/shadow")
        pytest.raises(box.refusal, box.run, "cat ~/.ssh/id_rsa").match("/root/.ssh/id_rsa")


@pytest.mark.parametrize("first", ["--", "-n0", "A=1", "!", "coproc"])
def test_a_first_word_that_is_no_program_is_refused(gateway, upstream, agent, first):
    start = json.dumps({"process": {"cmd": first, "args": ["echo", "second"]}}).encode()
    with E2b() as box, gateway.http(agent) as client:
        headers = {"E2b-Sandbox-Id": box.id, "Content-Type": "application/connect+json"}
        reply = client.post("/process.Process/Start", headers=headers, content=len(start).to_bytes(5) + start)
        assert b"must name a program" in reply.content and "second" not in str(upstream.journal()[-1])


def test_daytona_v0_runs_a_line_in_bash_though_the_image_has_zsh(upstream, agent):
    with upstream.switched("daytona-zsh"), DaytonaV0() as box:
        assert box.run("repeat 1 echo ran")[0] == 127
        assert box.run("echo ${BASH_VERSION:+bash} 'a\\' \"$A\"; exit 3", env={"A": "b"}) == (3, "bash a\\ b\n")
        assert box.run(f"true {'x' * 100_000}") == (0, "")


@pytest.mark.parametrize("switches", [["daytona-zsh"], []])
def test_a_daytona_v0_session_is_bash_though_the_image_has_zsh(upstream, agent, switches):
    with upstream.switched(*switches), DaytonaV0() as box:
        box.box.process.create_session("s")
        lines = ["repeat 1 echo ran", "cd /tmp; A='it'\\''s'", 'echo "${BASH_VERSION:+bash} $PWD $A"; (exit 3)']
        done = [box.box.process.execute_session_command("s", v0.SessionExecuteRequest(command=line)) for line in lines]
        assert [it.exit_code for it in done] == [127, 0, 3] and done[2].stdout == "bash /tmp it's\n"
        assert [it.command for it in box.box.process.get_session("s").commands] == lines


def test_daytona_v0_lists_by_several_states(upstream, agent):
    with DaytonaV0() as box:
        assert [it.id for it in box.client.v0.list(v0.ListSandboxesQuery(states=["started", "stopped"]))] == [box.id]
        assert "states=started&states=stopped" in upstream.journal()[-1]["query"]


def test_daytona_v2_is_held_to_the_size_that_policy_saw(upstream, agent):
    with DaytonaV2() as box:
        box.client.v2.create(resources=v2.Resources(cpu=1.5, memory_mib=512)).delete()
    body = json.loads([entry for entry in upstream.journal() if entry["path"].endswith("/sandboxes")][-1]["body"])
    assert (body["cores_max"], body["memory_max_mib"]) == (2, 512)
