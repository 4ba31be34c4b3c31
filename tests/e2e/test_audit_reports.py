"""Searching, reports, exports and the forwarder."""

import contextlib
import csv
import html
import io
import json
import os
import subprocess
from types import SimpleNamespace

import jsonschema
import pytest
from e2b import Sandbox, SandboxException
from google.protobuf.json_format import Parse
from harness import STORES, Gateway
from harness.receiver import receiving
from local_provider import eventually
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

RULES = """
@id("no-whoami") forbid (principal, action == Action::"exec", resource) when { context.program == "whoami" };
@id("spare") permit (principal in Group::"ci", action == Action::"manageProvider", resource);
"""
FORMULA = "=1+1 '<script>\x1b[2J'; true"


@pytest.fixture(scope="module", params=STORES)
def day(request, tmp_path_factory, upstream):
    """One agent's work in one sandbox, and an agent that did none."""
    options = {"policies": {"own.cedar": RULES}, "prices": {"e2b": {"sandbox_hour": 36000}}}
    with Gateway(tmp_path_factory.mktemp("reports"), upstream, request.param, **options) as gateway:
        agent, idle = gateway.agent("--group", "ci"), gateway.agent()
        gateway.cli("agents", "register", idle.id, "--owner", "")
        with pytest.MonkeyPatch.context() as patch:
            for name, value in agent.env.items():
                patch.setenv(name, value)
            with Sandbox.create() as sandbox:
                for line in ["sleep 0.3", FORMULA, "whoami", "whoami -x", "curl https://Far.test/x"]:
                    with contextlib.suppress(SandboxException):
                        sandbox.commands.run(line)
        gateway.settled_calls(agent)
        yield SimpleNamespace(gateway=gateway, agent=agent, idle=idle, sandbox=sandbox.sandbox_id)


def test_filters_combine(day):
    def found(**filters):
        return [call["summary"] for call in day.gateway.calls(**filters)]

    assert found(rule="no-whoami", group="ci", since="1h", until="2999-01-01") == ["whoami", "whoami -x"]
    assert found(text="-X") == ["whoami -x"]
    assert found(host="far.test", decision="DENY") == ["curl https://Far.test/x"]
    assert found(group="other") == found(until="1h") == []
    assert "since must be before until" in day.gateway.run("audit", "query", "--since=1h", "--until=2h").stderr


def test_reports_add_up(day):
    def report(name, *flags):
        return day.gateway.json("audit", "report", name, *flags)

    [activity] = report("activity")
    assert [activity[key] for key in ["agent", "denied", "sandboxes", "commands"]] == [day.agent.id, 4, 1, 1]
    refusals = {row["rule"]: row["denied"] for row in report("refusals")}
    assert (refusals["no-whoami"], refusals["(no rule permits it)"]) == (2, 1)
    assert [(row["host"], row["denied"]) for row in report("destinations")] == [("far.test", 1)]
    timeline = [row["action"] for row in report("timeline", "--sandbox", day.sandbox)]
    assert timeline == ["createSandbox", *["exec"] * 5, "deleteSandbox"]
    access = {row["agent"]: row for row in report("access")}
    assert access[day.idle.id]["findings"] == ["no owner", "not used"] and "spare" not in access[day.idle.id]["permits"]
    assert "spare" in access[day.agent.id]["unused_permits"]
    [usage] = report("usage")
    # At ten dollars a second, and it no longer grows.
    assert usage["sandboxes"] == 1 and 3 < usage["estimated_usd"] < 600 and report("usage") == [usage]
    pack = report("evidence")
    assert {"table": "integrity", "check": "result", "found": "whole"} in pack
    assert any(row.get("action") == "registerAgent" for row in pack) and any(
        "CC7.2" in row.get("soc_2", "") for row in pack
    )


def test_an_agents_text_stays_text_in_every_form(day, tmp_path):
    timeline = ["audit", "report", "timeline", "--sandbox", day.sandbox]
    for text in [day.gateway.cli("audit", "export", "--format=csv"), day.gateway.cli(*timeline, "--format=csv")]:
        summaries = [row["summary"] for row in csv.DictReader(io.StringIO(text.removeprefix("\ufeff")))]
        assert "'" + FORMULA.replace("\x1b", r"\u001b") in summaries
    day.gateway.cli(*timeline, "--out", tmp_path / "timeline.HTML")
    page = (tmp_path / "timeline.HTML").read_text()
    assert "<script>" in html.unescape(page) and "<script" not in page
    assert "\x1b" not in page + day.gateway.cli(*timeline)


def test_exports_hold_every_call_and_ocsf_meets_its_schema(day):
    calls = day.gateway.json("audit", "query")
    assert [json.loads(line) for line in day.gateway.cli("audit", "export").splitlines()] == calls
    *events, first_export = map(json.loads, day.gateway.cli("audit", "export", "--format=ocsf").splitlines())
    assert first_export["api"]["operation"] == "exportAudit"
    about = events[0]["metadata"]
    schema = OcsfJsonSchemaEmbedded(get_ocsf_schema(about["version"])).get_class_schema(
        "api_activity", about["profiles"]
    )
    validator = jsonschema.Draft202012Validator(schema)
    for event, call in zip(events, calls, strict=True):
        validator.validate(event)
        assert (event["api"]["request"]["uid"], event["action"] == "Allowed") == (
            call["id"],
            call["decision"] == "allow",
        )
    assert not validator.is_valid(events[0] | {"severity_id": 77})


def test_follow_prints_each_new_call_once(gateway, agent):
    command = [os.environ["SANDGATE_BIN"], "--config", gateway.config, "--json", "audit", "query", "--follow"]
    with gateway.http(agent) as client:
        client.get("/old")
        client.get("/0")
        with subprocess.Popen([*command, "--limit=1", "--agent", agent.id], stdout=subprocess.PIPE) as follower:
            try:
                for number in range(3):
                    assert json.loads(follower.stdout.readline())["summary"].endswith(f"/{number}")
                    client.get(f"/{number + 1}")
            finally:
                follower.terminate()


def ids_in(form, body):
    if form == "otlp":
        request = Parse(body, ExportLogsServiceRequest())
        return [json.loads(log.body.string_value)["id"] for log in request.resource_logs[0].scope_logs[0].log_records]
    events = map(json.loads, body.splitlines())
    return [event["api"]["request"]["uid"] if form == "ocsf" else event["id"] for event in events]


@pytest.mark.parametrize(("store", "form"), [("sqlite", "jsonl"), ("postgres", "ocsf"), ("postgres", "otlp")])
def test_the_forwarder_resumes_after_an_outage_and_a_restart(new_gateway, store, form):
    with receiving() as siem:
        forward = {"url": siem.url, "format": form, "headers": {"Authorization": "Splunk token"}}
        gateway = new_gateway(store=store, audit={"forward": forward})
        agent = gateway.agent()
        eventually(lambda: siem.seen)
        siem.status = 503
        with gateway.http(agent) as client:
            for number in range(20):
                client.get(f"/nowhere/{number}")
        eventually(lambda: siem.refused)
        gateway.stop()
        siem.status = 200
        with gateway.replica():
            wanted = {call["id"] for call in gateway.json("audit", "query")}
            eventually(lambda: wanted == {id for post in siem.seen for id in ids_in(form, post.body)})
    assert len(wanted) > 20 and siem.seen[0].headers["authorization"] == "Splunk token"
