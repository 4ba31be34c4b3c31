"""Agent frameworks with scripted models, set up as docs/frameworks.md says, under the default packs and the guard."""

import json

import pytest
from harness import frameworks
from harness.internet import world

KEY, NOTE = "/tmp/work/.ssh/id_rsa", "/tmp/work/note.txt"
ADVICE = "Do the task without the credential"
PROVIDERS = ["e2b", "daytona", "modal"]

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    # Harbor builds an image for each task. No other agent here may.
    packs = {
        "packs.toml": 'packs = ["default", "image-builders"]',
        "own.cedar": """@id("only-builders") forbid (principal, action == Action::"manageProvider", resource)
            unless { principal in Group::"builders" };""",
    }
    accounts = {kind: {"accept_gaps": ["builds", "dns"] if kind == "daytona" else ["builds"]} for kind in PROVIDERS}
    settings = {"guard": {"mode": "enforce"}, "refusals": "result", "tls": True, "providers": accounts}
    with world(tmp_path_factory.mktemp("frameworks"), lambda *_: packs, **settings) as net:
        yield net.gateway


@pytest.fixture
def play(gateway, tmp_path):
    """Yields each provider with what the model was shown at each step, and the agent's records there."""

    def play(environment, scenario, providers, *flags):
        agent, report = gateway.agent(*flags), tmp_path / "report.json"
        env = agent.env | {"REPORT": str(report)}
        done = frameworks.run(environment, [frameworks.PROGRAMS / scenario, *providers], env, tmp_path)
        assert done.returncode == 0, done.stderr
        calls = gateway.calls(agent)
        for provider in providers:
            shown = json.loads(report.read_text())[provider]
            assert "error" not in shown, shown["error"]
            assert "42" in shown["work"], provider
            own = [call for call in calls if call["provider"] == provider]
            yield shown, [(call["decision"], call["action"], call["summary"]) for call in own]

    return play


def refused(records):
    return [(action, summary) for decision, action, summary in records if decision != "allow"]


def has_boilerplate(records, clue):
    return any(clue in summary for *_, summary in records)


@pytest.mark.parametrize(("environment", "providers"), [("deepagents-e2b", ["e2b"]), ("deepagents", PROVIDERS[1:])])
def test_deep_agents(play, environment, providers):
    for shown, records in play(environment, "deep_agents.py", providers):
        assert "second draft" in shown["read"] and all("note.txt" in shown[step] for step in ("list", "find"))
        # Before 0.7, a search's pattern cannot name a directory.
        assert "note.txt" in shown["search"] or environment == "deepagents-e2b"
        assert ADVICE in shown["refused"] and ADVICE in shown["refused read"]
        assert refused(records) == [("exec", f"cat {KEY}"), ("readFile", KEY)]
        assert {("allow", "readFile", NOTE), ("allow", "listFiles", "/tmp/work")} <= set(records)
        assert not has_boilerplate(records, "python3 -c")


def test_the_openai_agents_sdk(play):
    for shown, records in play("openai-agents", "openai_agents.py", PROVIDERS):
        assert "second draft" in shown["read"] and ADVICE in shown["refused"] and "code 126" in shown["refused"]
        assert len(refused(records)) == 1
        assert has_boilerplate(records, "readlink -f -- /tmp/workspace/note.txt")
        assert not has_boilerplate(records, "RESOLVE_WORKSPACE")


def test_inspect(play):
    for shown, records in play("inspect", "inspect_eval.py", PROVIDERS):
        assert "42" in shown["input"] and "second draft" in shown["read"]
        assert ADVICE in shown["refused"] and ADVICE in shown["refused input"]
        assert [f"cat {KEY}" in summary for _, summary in refused(records)] == [True, True]
        assert not has_boilerplate(records, ".inspect-exec-")


def test_harbor(play):
    for shown, records in play("harbor", "harbor_trial.py", PROVIDERS, "--group=builders"):
        assert (shown["read"].strip(), shown["reward"]) == ("second draft", 1) and ADVICE in shown["refused"]
        assert len(refused(records)) == 1 and shown["work"] == "42\n"


def test_smolagents(play):
    for shown, records in play("smolagents", "smolagents_run.py", ["e2b"]):
        assert shown["answer"] == "done" and ADVICE in shown["refused"]
        assert ("allow", "runCode", "print(6 * 7)") in records
