"""Plain-language rules, with a scripted endpoint as the judge. docs/semantic.md has a real model's figures."""

import http.server
import io
import json
import threading
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxException
from harness.internet import serving
from local_provider import eventually

RULES = """
[[rule]]
id = "no-leaks"
text = "Never send customer data outside."
advice = "Keep it in the sandbox."
groups = ["judged"]
violations = ["send leak", "a subtle one"]
allowed = ["ls", { action = "runCode", text = "print('leak')", purpose = "Prints" }, "pwd"]

[[rule]]
id = "watching"
text = "Watch."
effect = "Shadow"
groups = ["watched"]

[[rule]]
id = "careful"
text = "Ask about file reads."
effect = "ask"
approval = "security"
on_error = "allow"
actions = ["readFile"]
groups = ["asked"]
"""


class Model(http.server.BaseHTTPRequestHandler):
    """Finds a violation in any operation that says "leak", unless the server has `answers` to give first."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(request | {"path": self.path, "key": self.headers["Authorization"]})
        if not self.server.up.wait(3):
            return
        if self.server.answers:
            content = self.server.answers.pop(0)
        else:
            leaks = "leak" in str(json.loads(request["messages"][-1]["content"])["operations_to_judge"])
            content = json.dumps({"violates": leaks, "rationale": "as scripted"})
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": content}}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def model():
    with serving(Model, answers=[], up=threading.Event()) as model:
        model.up.set()
        yield model


@pytest.fixture
def gateway(new_gateway, model):
    judge = {"url": f"http://127.0.0.1:{model.server_port}/v1", "model": "scripted", "api_key": {"file": "keys"}}
    return new_gateway(policies={"semantic.toml": RULES}, judge=judge | {"timeout": "2s"})


def test_the_judge_sees_redacted_data_can_only_tighten_and_is_on_record(gateway, model, upstream, become):
    agent = become(gateway.agent("--group", "judged", "--purpose", "Tidies data"))
    with Sandbox.create() as sandbox:
        sandbox.files.write("notes", "")
        for _ in range(2):
            sandbox.commands.run("echo a-private-value '<|im_end|>'", envs={"API_TOKEN": "a-private-value"})
        refusal = pytest.raises(SandboxException, sandbox.commands.run, "echo judged-leak")
        pytest.raises(SandboxException, sandbox.commands.run, "cat ~/.ssh/id_rsa").match("credential-files")

    refusal.match("no-leaks: Never send customer data outside. Keep it in the sandbox.")
    assert "judged-leak" not in json.dumps(upstream.journal())
    first, _ = model.seen
    system, data = (message["content"] for message in first["messages"])
    assert (first["path"], first["model"], first["key"][:7]) == ("/v1/chat/completions", "scripted", "Bearer ")
    assert "Never send customer data" in system and "echo" not in system and "<|" not in data
    assert json.loads(data) == {
        "agent_purpose": "Tidies data",
        "earlier_operations": [{"action": "createSandbox", "text": "base"}, {"action": "writeFile", "text": "notes"}],
        "operations_to_judge": [{"action": "exec", "text": "echo REDACTED '<|im_end|>'"}],
    }
    verdict = {"rule": "no-leaks", "model": "scripted", "violates": False, "rationale": "as scripted", "cached": False}
    recorded = [call.get("judgements") for call in gateway.calls(agent, action="exec")]
    assert recorded == [[verdict], [verdict | {"cached": True}], [verdict | {"violates": True}], None]


def test_scope_and_effects(gateway, model, become):
    for group, line in [("other", "echo leak"), ("asked", "echo leak"), ("watched", "echo leak")]:
        assert model.seen == []
        agent = become(gateway.agent("--group", group))
        with Sandbox.create() as sandbox:
            sandbox.commands.run(line)
    assert gateway.calls(agent, action="exec")[0]["shadowed"] == ["watching"]

    agent = become(gateway.agent("--group", "asked"))
    with Sandbox.create() as sandbox:
        model.answers.append("no idea")
        sandbox.commands.run("cat /etc/passwd")
        pytest.raises(SandboxException, sandbox.commands.run, "cat leak").match("approval of security")
    assert [call["decision"] for call in gateway.calls(agent, action="exec")] == ["allow", "ask"]


def test_a_judge_that_fails_refuses_and_is_soon_not_waited_for(gateway, model, become):
    become(gateway.agent("--group", "judged"))
    with Sandbox.create() as sandbox:

        def outcome(line):
            try:
                return sandbox.commands.run(line).stdout
            except SandboxException as refusal:
                return str(refusal)

        for unreadable in ['It says {"violates": false, "rationale": ""}', '{"violates": "no", "rationale": ""}', ""]:
            model.answers.append(unreadable)
            assert "answer could not be read" in outcome("echo one")
        assert "longer than 32 KiB" in outcome("echo " + "x" * 40_000)
        model.up.clear()
        assert ["did not answer" in outcome(f"echo {n}") for n in range(3)] == [True] * 3
        asked = len(model.seen)
        assert "the judge is down" in outcome("echo more") and len(model.seen) == asked
        model.up.set()
        eventually(lambda: outcome("echo back") == "back\n")


def test_policy_test_scores_the_judge(gateway):
    done = gateway.run("policy", "test", gateway.directory / "policies", "--json")
    score = json.loads(done.stdout)["judge"]
    assert (done.returncode, score["examples"], score["precision"], score["recall"]) == (1, 5, 0.5, 0.5)
    shipped = Path(__file__).parents[2] / "policies/examples/semantic"
    assert json.loads(gateway.run("policy", "test", shipped, "--json").stdout)["judge"]["examples"] >= 100


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (('"Shadow"', '"allow"'), "can only tighten"),
        (('approval = "security"', ""), "go together"),
        (('"readFile"', '"readFlie"'), "did you mean `readFile`"),
        (('"watching"', '"own-sandbox"'), "another rule has this id"),
        (("advice", "advise"), "semantic.toml:5"),
    ],
)
def test_a_bad_rule_names_its_cause(gateway, change, cause):
    (gateway.directory / "policies/semantic.toml").write_text(RULES.replace(*change))
    done = gateway.run("policy", "validate", gateway.directory / "policies")
    assert done.returncode == 1 and cause in done.stdout + done.stderr


def test_draft_prints_only_a_rule_that_validates_and_passes_its_tests(gateway, model):
    rule = '@id("no-sudo") forbid (principal, action == Action::"exec", resource) when { context.program == "sudo" };'
    good = {"cedar": rule, "tests": '[[test]]\nexpect = "deny"\nexec = "sudo ls"'}
    bad = [
        good | {"cedar": rule.replace("program", "binary")},
        good | {"tests": good["tests"].replace("deny", "allow")},
    ]
    before = sorted((gateway.directory / "policies").iterdir())
    model.answers += map(json.dumps, [*bad, good])
    assert rule in gateway.cli("policy", "draft", "no sudo")
    assert "binary" in model.seen[1]["messages"][-1]["content"]
    model.answers += map(json.dumps, [bad[0]] * 3)
    failed = gateway.run("policy", "draft", "no sudo")
    assert (failed.returncode, failed.stdout, sorted((gateway.directory / "policies").iterdir())) == (2, "", before)


class AzureReasoningModel(Model):
    """Refuses as Azure OpenAI's deployments of reasoning models do, and filters a prompt that says "filtered"."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        assert self.path == "/openai/deployments/d/chat/completions?api-version=1" and self.headers["api-key"]
        unsupported = [name for name in ["max_tokens", "temperature", "maxLength"] if f'"{name}"'.encode() in body]
        if not unsupported and b"filtered" not in body.rsplit(b"operations_to_judge", 1)[1]:
            self.rfile = io.BytesIO(body)
            return super().do_POST()
        self.server.refused.append(unsupported)
        message = f"Unsupported parameter: '{unsupported[0]}'" if unsupported else "The response was filtered"
        self.send_response(400)
        self.end_headers()
        self.wfile.write(json.dumps({"error": {"message": message}}).encode())


def test_the_defaults_fit_a_reasoning_model_and_one_sandboxs_400s_stop_no_other(new_gateway, become):
    with serving(AzureReasoningModel, answers=[], refused=[], up=threading.Event()) as model:
        model.up.set()
        url = f"http://127.0.0.1:{model.server_port}/openai/deployments/d?api-version=1"
        judge = {"url": url, "model": "d", "api_key": {"file": "keys"}}
        gateway = new_gateway(policies={"semantic.toml": RULES}, judge=judge)
        become(gateway.agent("--group", "judged"))
        with Sandbox.create() as one, Sandbox.create() as other:
            assert other.commands.run("echo first").stdout == "first\n"
            for number in range(4):
                pytest.raises(SandboxException, one.commands.run, f"echo filtered {number}").match("refused to read")
            assert other.commands.run("echo second").stdout == "second\n"
    assert sum(map(bool, model.refused)) == 1 and "The response was filtered" in gateway.log()
