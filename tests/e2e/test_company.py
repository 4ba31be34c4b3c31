"""The company in `examples/company`, from a team's pull request to two replicas, and back."""

import csv
import json
import os
import shutil
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox, SandboxException
from harness.gateway import Gateway, free_port
from harness.internet import world
from local_provider import eventually
from test_policy_files import SOLVER, policy

EXAMPLE = Path(__file__).parents[2] / "examples/company"
PEOPLE = {"security": ["admin"], "ci": ["auditor", "publisher"], "lead": ["team-lead", "support"]}


class Company:
    """Each person works in the repository, through the admin API, with no config and no database."""

    def __init__(self, directory, upstream, store):
        self.repository = shutil.copytree(EXAMPLE, directory / "repository")
        self.policies, self.metrics = self.repository / "policies", f"127.0.0.1:{free_port()}"
        for name in PEOPLE:
            (directory / name).write_text(name.ljust(32, "-"))
        tokens = {name: {"value": {"file": name}, "groups": groups} for name, groups in PEOPLE.items()}
        gaps = {"e2b": {"accept_gaps": ["dns"]}}
        self.gateway = Gateway(directory, upstream, store, admin={"tokens": tokens}, providers=gaps)
        key = policy("keygen", "--out", self.repository / "key").stdout.strip()
        self.gateway.configure(policies={"dir": None, "push_keys": [key]})
        self.replica = self.gateway.replica()
        self.gateway.configure(telemetry={"listen": self.metrics})

    def run(self, person, *arguments):
        url = f"http://{self.gateway.settings['admin']['listen']}"
        env = {"SANDGATE_ADMIN_URL": url, "SANDGATE_ADMIN_TOKEN": person.ljust(32, "-")}
        command = [os.environ["SANDGATE_BIN"], *arguments]
        return subprocess.run(command, env=env, cwd=self.repository, capture_output=True, text=True)

    def cli(self, person, *arguments):
        done = self.run(person, *arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def json(self, person, *arguments):
        return [json.loads(line) for line in self.cli(person, *arguments, "--json").splitlines()]

    def edit(self, name, old, new):
        text = (self.policies / name).read_text()
        assert old in text
        (self.policies / name).write_text(text.replace(old, new))

    def push(self, out="bundle"):
        self.cli("ci", "policy", "bundle", "policies", "--key", "key", "--out", out)
        return self.json("ci", "policy", "push", out)[0]

    def sandbox(self, agent, through):
        token = self.cli("security", "agents", "token", f"spiffe://corp.test/{agent}").strip()
        with pytest.MonkeyPatch.context() as patch:
            for name, value in through.sdk_env(token).items():
                patch.setenv(name, value)
            return Sandbox.create()


@pytest.fixture
def company(tmp_path, upstream, request):
    company = Company(tmp_path, upstream, getattr(request, "param", "postgres"))
    with company.gateway, company.replica:
        company.cli("security", "agents", "apply", "-f", "agents.yaml")
        pytest.raises(SandboxException, company.sandbox, "payments/1", company.gateway).match("no rule permits it")
        eventually(lambda: len(company.json("ci", "policy", "status")[0]["replicas"]) == 2)
        company.push("first")
        yield company


def test_the_example_passes_the_checks_that_its_readme_lists():
    commands = (EXAMPLE / "README.md").read_text().split("```sh\n")[1].split("```")[0].splitlines()
    env = os.environ | {"CVC5": SOLVER, "PATH": f"{Path(os.environ['SANDGATE_BIN']).parent}:{os.environ['PATH']}"}
    done = [subprocess.run(line, shell=True, cwd=EXAMPLE, env=env, capture_output=True, text=True) for line in commands]
    assert [(each.returncode, each.stderr) for each in done] == [(0, "")] * 4 + [(1, "")], done


@pytest.mark.parametrize("company", ["sqlite", "postgres"], indirect=True)
def test_a_team_is_observed_then_enforced_and_rolled_back(company):
    sandbox = company.sandbox("support/1", company.replica)
    for line in ["whoami", "echo '`@all` | <b>' https://a.test; curl --version https://a.test"]:
        sandbox.commands.run(line)
    company.sandbox("payments/1", company.gateway).kill()

    rows = company.json("lead", "audit", "report", "would-refuse")
    assert {(row["rule"], row["denied"]) for row in rows} == {("support-no-whoami", 1), ("(no rule permits it)", 1)}
    assert company.cli("lead", "audit", "query", "--would-refuse").count("allow (would deny)") == 2
    text = company.cli("lead", "audit", "export", "--format", "csv").removeprefix("\ufeff")
    exported = list(csv.DictReader(text.splitlines()))
    assert [row["would_be"] for row in exported if row["action"] == "exec"] == ["deny", "deny"]
    assert "payments" not in json.dumps(exported)
    assert 'Group::"support"' in company.cli("lead", "policy", "suggest", "--group", "support")
    assert "support-no-whoami" in company.cli("lead", "policy", "show", exported[-1]["id"])

    assert company.cli("lead", "policy", "replay", "--policies", "policies").startswith("0 of 3 ")
    company.edit("organisation.toml", 'observe = ["support"]', "")
    summary = company.cli("ci", "policy", "replay", "--policies", "policies", "--markdown")
    # The one that is loosened came before the first push.
    assert "### Loosened: 1 call\n\n- **deny → allow**" in summary and "### Tightened: 2 calls" in summary
    assert "`` exec echo '`@all` | <b>' https" in summary and "**allow → deny** by `support-no-whoami`" in summary

    status = company.push()
    loaded = [(each["release"], each["version"]) for each in status["replicas"]]
    assert loaded == [(2, status["release"]["version"])] * 2
    pytest.raises(SandboxException, sandbox.commands.run, "whoami").match("support-no-whoami")
    assert "use `sandgate policy rollback`" in company.run("ci", "policy", "push", "first").stderr

    (company.repository / "key").unlink()
    assert "no role that permits rollBackPolicies" in company.run("lead", "policy", "rollback").stderr
    assert "in step" in company.cli("ci", "policy", "rollback", "--reason", "too soon")
    assert "no earlier release" in company.run("ci", "policy", "rollback").stderr
    company.replica.stop()
    company.replica.start()
    sandbox.commands.run("whoami")
    sandbox.kill()

    told = company.json("security", "audit", "query", "--provider", "sandgate", "--limit", "1000")
    changes = [(each["action"], each["decision"]) for each in told if each.get("person") == "ci"]
    pushed = ("pushPolicies", "allow")
    assert changes[1:] == [pushed, pushed, ("pushPolicies", "deny"), ("rollBackPolicies", "allow")]
    assert len([each for each in told if each["summary"].endswith("loads release 3")]) == 3
    assert company.run("security", "audit", "verify").returncode == 0


def test_a_replica_checks_the_signature_of_what_is_in_the_store(company):
    forged = "2, version, serial, 1, NULL, person, NULL, time, replace(bundle, 'forbid', 'permit')"
    company.gateway.sql(f"INSERT INTO policy_releases SELECT {forged} FROM policy_releases")
    eventually(lambda: company.run("ci", "policy", "status").stdout.count("not signed by a trusted key") == 2)
    assert company.run("ci", "policy", "status").returncode == 1
    with company.sandbox("payments/1", company.replica) as sandbox:
        pytest.raises(SandboxException, sandbox.commands.run, "deploy").match("deployers-only")
    assert company.json("ci", "policy", "rollback")[0]["in_step"]

    with company.sandbox("support/1", company.gateway) as sandbox:
        sandbox.commands.run("whoami")
    metrics = httpx.get(f"http://{company.metrics}/metrics", trust_env=False).text
    assert 'sandgate_calls_unenforced_total{action="exec",decision="deny",provider="e2b"} 1' in metrics


def test_an_exception_is_on_record_and_its_host_leaves_a_running_sandboxs_firewall(company, upstream):
    def allowed():
        sent = [entry for entry in upstream.journal() if entry["path"] == f"/sandboxes/{sandbox.sandbox_id}/network"]
        return sent and json.loads(sent[-1]["body"])["allowOut"]

    line = "curl --version https://huggingface.co"
    with company.sandbox("research/trainer", company.gateway) as sandbox:
        sandbox.commands.run(line)
        [created, ran] = company.gateway.calls()[-2:]
        assert "huggingface.co" in created["network"]["allowOut"] and "model-download" in ran["policies"]

        company.edit("exceptions.toml", "2099-03-31", (datetime.now(UTC) + timedelta(seconds=4)).isoformat())
        company.push()
        assert eventually(allowed) == ["files.pythonhosted.org", "pypi.org"]
        pytest.raises(SandboxException, sandbox.commands.run, line).match("no ceiling does")


def test_teams_exceptions_and_observe_mode_hold_inside_scripts_and_at_the_proxy(tmp_path, become):
    def policies(port, _):
        (tmp_path / "policies/teams/a").mkdir(parents=True)
        connect, start = (f'(principal, action == Action::"{action}", resource' for action in ["connect", "exec"])
        return {
            "teams.toml": "[a]\n[b]",
            "organisation.toml": 'groups = ["excused", "new"]\nobserve = ["new"]',
            "allowlists.toml": f'vetted.hosts = ["files.test", "127.0.0.1:{port}"]',
            "roof.cedar": f'@id("roof") @mode("ceiling") permit {connect} in Allowlist::"vetted");',
            "teams/a/rules.cedar": f'@id("net") permit {connect});\n'
            f'@id("no-whoami") forbid {start}) when {{ context.program == "whoami" }};',
            "teams/a/exceptions.toml": '[[exception]]\nid = "excuse"\nrule = "no-whoami"\ngroup = "excused"\n'
            'owner = "a"\nreason = "a drill"\nexpires = 2999-01-01',
        }

    with world(tmp_path, policies, guard={"mode": "enforce"}) as net:
        fetch = "curl -so /dev/null -w '%{{http_code}} ' http://{}.test:{}/echo"
        script = [fetch.format(host, net.plain.server_port) for host in ["files", "code"]]
        for groups, printed, rule in [
            (["a"], "200 403 stopped", "no-whoami"),
            (["b"], "403 403 ran", None),
            (["a", "excused"], "200 403 ran", "excuse"),
            (["a", "new"], "200 200 ran", "sandgate.observe-mode"),
        ]:
            agent = become(net.gateway.agent(*(f"--group={group}" for group in groups)))
            with Sandbox.create() as sandbox:
                sandbox.files.write("s.sh", "\n".join([*script, "whoami > /dev/null && echo ran || echo stopped"]))
                assert sandbox.commands.run("sh s.sh").stdout.strip() == printed, groups
            asked = [call["policies"][-1] for call in net.gateway.calls(agent) if call["summary"].endswith("whoami")]
            assert asked == ([rule] if rule else []), groups
