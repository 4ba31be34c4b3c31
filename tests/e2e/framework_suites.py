"""Runs the frameworks' own test suites straight at the local provider and through the gateway, and compares them.

    tests/run -- python tests/e2e/framework_suites.py [SUITE-PROVIDER...]

The gateway has the default packs, an enforcing guard and refusals as results. It exits 1 if any test's result differs.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import local_provider
from harness import frameworks
from harness.internet import world
from harness.sdks import sdk_env

SUITES = {
    "langchain-e2b": ("deepagents-e2b", "deep_agents_suite.py"),
    "langchain-daytona": ("deepagents", "deep_agents_suite.py"),
    "langchain-modal": ("deepagents", "deep_agents_suite.py"),
    "inspect-e2b": ("inspect", "inspect_suite.py"),
    "inspect-daytona": ("inspect", "inspect_suite.py"),
    "inspect-modal": ("inspect", "inspect_suite.py"),
}


def faults(name, env, directory):
    """For each test, why it did not pass, or None."""
    (environment, file), report = SUITES[name], directory / "report.xml"
    # An empty config keeps this repository's own settings and fixtures out.
    (directory / "pytest.ini").write_text("[pytest]\nasyncio_mode = auto\n")
    options = ["-c", "pytest.ini", "--noconftest", "-p", "no:cacheprovider", f"--junitxml={report}"]
    env = env | {"PROVIDER": name.split("-")[1]}
    done = frameworks.run(environment, ["-m", "pytest", *options, frameworks.PROGRAMS / file], env, directory)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    tests = ElementTree.parse(report).iter("testcase")
    return {test.get("name"): next((f"{it.tag}: {it.get('message')}" for it in test), None) for test in tests}


def compare(name, net, directory):
    urls, agent = net.provider.urls, net.gateway.agent()
    direct = sdk_env(urls["e2b"], local_provider.KEY, None) | {"DAYTONA_API_URL": urls["daytona"]}
    before, after = faults(name, direct, directory), faults(name, agent.env, directory)
    differing = [
        test for test in before | after if bool(before.get(test, "missing")) != bool(after.get(test, "missing"))
    ]
    passed = [sum(fault is None for fault in results.values()) for results in (before, after)]
    print(f"{name}: of {len(before)} tests, {passed[0]} pass direct and {passed[1]} through the gateway", flush=True)
    for test in before:
        if before[test] or test in differing:
            kind = "DIFFERS" if test in differing else "neither"
            print(f"  {kind} {test}: {after.get(test) or before[test]!s:.300}".splitlines()[0], flush=True)
    return not differing


def main():
    subprocess.run(["cargo", "build", "--workspace", "--bin", "sandgate"], check=True)
    with tempfile.TemporaryDirectory() as name:
        with world(Path(name), lambda *_: {}, guard={"mode": "enforce"}, refusals="result") as net:
            return 0 if all([compare(suite, net, Path(name)) for suite in sys.argv[1:] or SUITES]) else 1


if __name__ == "__main__":
    sys.exit(main())
