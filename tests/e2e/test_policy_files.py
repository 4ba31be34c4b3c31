"""The `policy` commands that need no gateway."""

import json
import os
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

SOLVER = os.environ.get("CVC5") or str(Path(__file__).parents[1] / "tools/cvc5_solver.py")
ALL = '@id("all") permit (principal, action, resource);\n'


def forbid(name, condition, action="exec", notes=""):
    return f'@id("{name}") {notes} forbid (principal, action == Action::"{action}", resource) when {{ {condition} }};\n'


def policy(*arguments, solver=SOLVER):
    command = [os.environ["SANDGATE_BIN"], "policy", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CVC5": solver})


def write(directory, rules, **files):
    (directory / "tests").mkdir(parents=True)
    (directory / "rules.cedar").write_text(rules)
    for name, text in files.items():
        (directory / ("tests/a.toml" if name == "tests" else f"{name}.toml")).write_text(text)
    return directory


def test_check_answers_by_exit_code_and_says_where_each_rule_is(tmp_path):
    ask = forbid("deploy", 'context.program == "deploy"', notes='@approval("ops")')
    write(tmp_path, ALL + forbid("no-a", 'context.program == "a"', notes='@advice("Use b.")') + ask)
    for line, code, decision in [("ls", 0, "allow"), ("ls; a", 1, "deny"), ("deploy", 3, "ask")]:
        done = policy("check", "--policies", tmp_path, "--exec", line, "--json")
        assert (done.returncode, json.loads(done.stdout)["decision"]) == (code, decision)
    assert json.loads(done.stdout)["requests"][0]["rules"] == [{"id": "deploy", "file": "rules.cedar", "line": 3}]

    shown = policy("check", "--policies", tmp_path, "--exec", "ls; a '\x1b[2J'").stdout
    assert all(part in shown for part in ["all (rules.cedar:1)", "no-a (rules.cedar:2)", "advice: Use b."])
    assert "\x1b" not in shown
    assert policy("check", "--policies", tmp_path / "missing", "--exec", "ls").returncode == 2


def test_check_decides_a_file_of_lines_with_the_default_packs(tmp_path):
    lines = tmp_path / "lines"
    lines.write_bytes(b'\xef\xbb\xbf"rm -rf *"\r\n\r\n"rm -rf /"\r\n"cat ~/.ssh/id_rsa"\r\n')
    done = policy("check", "--exec-file", lines, "--cwd", "/work", "--json")
    assert done.returncode == 0
    assert [json.loads(line)["decision"] for line in done.stdout.splitlines()] == ["allow", "deny", "deny"]
    lines.write_text('"ls"\nls\n')
    done = policy("check", "--exec-file", lines)
    assert (done.returncode, done.stdout) == (2, "") and "line 2 is not one JSON string" in done.stderr


def test_validate_points_at_every_slip(tmp_path):
    assert policy("validate", write(tmp_path / "good", ALL)).returncode == 0
    bad = write(tmp_path / "bad", ALL + forbid("a", 'context.progam == "a"') + forbid("b", "true", action="exce"))
    done = policy("validate", "--policies", bad)
    assert done.returncode == 1
    for part in ["rules.cedar:2:", "^^^^^^^^^^^^^^", "did you mean `program`?", 'did you mean `Action::"exec"`?']:
        assert part in done.stderr
    report = json.loads(policy("validate", bad, "--json").stdout)
    assert not report["valid"] and {error["line"] for error in report["errors"]} == {2, 3}


def test_test_reports_failures_and_uncovered_rules(tmp_path):
    rules = ALL + forbid("no-a", 'context.program == "a"') + forbid("untested", 'context.program == "z"')
    passing = '[[test]]\nexec = ["a", "sudo a"]\nexpect = "deny"\nrule = "no-a"\n'
    good = write(tmp_path / "good", rules, tests=passing)
    done = policy("test", good)
    assert done.returncode == 0 and "no test covers untested (rules.cedar:3)" in done.stdout
    assert policy("test", good, "--require-coverage").returncode == 1

    bad = write(tmp_path / "bad", rules, tests=passing + '[[test]]\nexec = "b < \\"&\\u0001\\""\nexpect = "deny"\n')
    done = policy("test", bad, "--junit", tmp_path / "junit.xml")
    assert done.returncode == 1 and "FAILED tests/a.toml:5" in done.stdout and "2 passed, 1 failed" in done.stdout
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("3", "1")
    assert suite.find("*/failure").get("message") == "expected deny, got allow: permitted by all"

    for name, tests, cause in [("none", "", "no [[test]]"), ("vague", "[[test]]\nexec = 'a'", "tests/a.toml:1")]:
        done = policy("test", write(tmp_path / name, rules, tests=tests))
        assert done.returncode == 2 and cause in done.stderr


def test_sarif_points_at_the_line_from_the_working_directory(tmp_path, monkeypatch):
    def findings(command):
        policy(command, "our rules", "--sarif", "out.sarif")
        log = json.loads(Path("out.sarif").read_text())
        [run] = log["runs"]
        assert log["version"] == "2.1.0"
        assert {rule["id"] for rule in run["tool"]["driver"]["rules"]} == {each["ruleId"] for each in run["results"]}
        places = [(each["level"], each["locations"][0]["physicalLocation"]) for each in run["results"]]
        return [(level, place["artifactLocation"]["uri"], place["region"]["startLine"]) for level, place in places]

    monkeypatch.chdir(tmp_path)
    rules = ALL + forbid("f", 'principal in Group::"codres"')
    write(tmp_path / "our rules", rules, tests='\n[[test]]\nexec = "a"\nexpect = "deny"')
    assert findings("test") == [("error", "our%20rules/tests/a.toml", 2), ("note", "our%20rules/rules.cedar", 2)]
    assert findings("validate") == [("warning", "our%20rules/rules.cedar", 2)]
    Path("agents.yaml").write_text("agents: [{id: 'spiffe://corp.test/a', groups: [Codres]}]")
    Path("our rules/teams.toml").write_text("[codres]")
    assert findings("validate") == [("error", "agents.yaml", 1)]


def test_fmt_rewrites_only_when_asked_and_never_a_broken_file(tmp_path):
    rules = write(tmp_path, ALL) / "rules.cedar"
    assert (policy("fmt", tmp_path, "--check").returncode, rules.read_text()) == (1, ALL)
    assert policy("fmt", tmp_path).stdout == "formatted rules.cedar\n"
    assert rules.read_text() == ALL.replace(") p", ")\np")
    assert policy("fmt", tmp_path, "--check").returncode == 0
    rules.write_text("permit (")
    assert "rules.cedar:1" in policy("fmt", tmp_path).stderr and rules.read_text() == "permit ("


def test_bundle_warns_of_a_failing_test_and_can_refuse(tmp_path):
    rules = write(tmp_path / "rules", ALL, tests='[[test]]\nexec = "a"\nexpect = "deny"')
    policy("keygen", "--out", tmp_path / "key")
    for flags, code in [(["--require-tests"], 1), ([], 0)]:
        done = policy("bundle", rules, "--key", tmp_path / "key", "--out", tmp_path / "bundle", *flags)
        assert (done.returncode, (tmp_path / "bundle").exists()) == (code, code == 0)
        assert "the test at tests/a.toml:1 fails" in done.stderr


def prove(old, *more):
    done = policy("prove", old, *more, "--json")
    assert done.returncode in (0, 1), done.stderr
    report = json.loads(done.stdout)
    assert report["proved"] == (done.returncode == 0)
    return report["counterexamples"]


def test_prove_finds_the_request_that_a_change_lets_through(tmp_path):
    wide = write(tmp_path / "wide", ALL + forbid("f", 'context.program == "a"'))
    narrow = write(tmp_path / "narrow", ALL + forbid("f", '["a", "b"].contains(context.program)'))
    assert prove(wide, narrow) == []
    [example] = prove(narrow, wide)
    assert (example["action"], example["context"]) == ("exec", {"program": "b"})
    assert '"program":"b"' in policy("prove", narrow, wide).stdout


@pytest.mark.parametrize(("notes", "approved"), [('@mode("shadow")', None), ('@approval("ops")', True)])
def test_prove_sees_a_forbid_being_softened(tmp_path, notes, approved):
    hard = write(tmp_path / "hard", ALL + forbid("f", 'context.program == "a"'))
    soft = write(tmp_path / "soft", ALL + forbid("f", 'context.program == "a"', notes=notes))
    assert prove(soft, hard) == []
    assert [example["context"].get("approved") for example in prove(hard, soft)] == [approved]


@pytest.mark.parametrize(
    ("new", "host"),
    [
        (["a.x.test", "10.0.1.0/24:443"], None),
        (["*.x.test", "x.test"], "x.test"),
        (["10.0.0.0/15:443"], "10.1.0.0"),
        (["10.0.0.5"], "10.0.0.5"),
    ],
)
def test_prove_reads_the_allowlists(tmp_path, new, host):
    rule = '@id("net") permit (principal, action == Action::"connect", resource in Allowlist::"net");'
    old = write(tmp_path / "old", rule, allowlists='net.hosts = ["*.x.test", "10.0.0.0/16:443"]')
    examples = prove(old, write(tmp_path / "new", rule, allowlists=f"net.hosts = {json.dumps(new)}"))
    assert [example["resource"] for example in examples] == ([f'Host::"{host}"'] if host else [])


def test_prove_compares_the_shipped_packs(tmp_path):
    default = write(tmp_path / "default", "", packs='packs = ["default"]')
    safer = write(tmp_path / "safer", "", packs='packs = ["default", "git-safety"]')
    online = write(tmp_path / "online", "", packs='packs = ["default", "package-registries"]')
    assert prove(default, safer) == []
    assert [example["action"] for example in prove(default, online)] == ["connect"]


def test_prove_holds_a_team_under_the_ceiling_that_was_there_before(tmp_path):
    def company(name, ceiling, granted, **files):
        rule = '@id("{}") {} permit (principal, action == Action::"connect", resource in Allowlist::"net");'
        files |= {"teams": "[a]\n[b]", "allowlists": f"net.hosts = {ceiling}"}
        team = write(tmp_path / name, rule.format("roof", '@mode("ceiling")'), **files) / "teams/a"
        team.mkdir(parents=True)
        (team / "rules.cedar").write_text(rule.format("own", ""))
        (team / "allowlists.toml").write_text(f"net.hosts = {granted}")
        return tmp_path / name

    def hosts(*arguments):
        return [example["resource"].split('"')[1] for example in prove(*arguments)]

    old = company("old", ["a.test", "b.test"], ["a.test"], organisation='observe = ["b"]')
    within = company("within", ["a.test", "b.test"], ["a.test", "b.test"], organisation='observe = ["b"]')
    greedy = company("greedy", ["a.test", "b.test"], ["a.test", "c.test"])
    raised = company("raised", ["a.test", "c.test"], ["a.test", "c.test"])
    assert (hosts(old, within), hosts(old, within, "--team", "a")) == (["b.test"], [])
    assert (hosts(old, greedy), hosts(greedy)) == ([], ["c.test"])
    assert hosts(old, raised, "--team", "a") == ["c.test"]
    assert "declares no team `c`" in policy("prove", old, "--team", "c").stderr


def test_prove_sees_exceptions_observe_mode_and_the_hours_of_a_day(tmp_path):
    rules = ALL + forbid("f", 'context.program == "a" && context.hour < 24')
    exception = '[[exception]]\nid = "e"\nrule = "f"\nagent = "spiffe://t/a"\nowner = "o"\nreason = "r"\nexpires = {}'
    plain = write(tmp_path / "plain", ALL + forbid("f", 'context.program == "a"'))
    ended, brief, long = (
        write(tmp_path / day, rules, exceptions=exception.format(day))
        for day in ["2001-01-01", "2998-01-01", "2999-01-01"]
    )
    assert prove(plain, ended) == []
    [example] = prove(brief, long)
    assert example["principal"] == 'Agent::"spiffe://t/a"' and "now" in example["context"]
    [example] = prove(plain, write(tmp_path / "observed", rules, organisation='observe = ["new"]'))
    assert example["action"] == "exec" and '"new"' in json.dumps(example["entities"])


def test_prove_says_how_to_get_a_missing_solver(tmp_path):
    done = policy("prove", write(tmp_path, ALL), tmp_path, solver=str(tmp_path / "no-cvc5"))
    assert done.returncode == 2 and "cvc5 1.3" in done.stderr
