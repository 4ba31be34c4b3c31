"""Traces, metrics and logs, as a collector and Prometheus get them."""

import http.server
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
from harness import free_port
from harness.internet import serving
from local_provider import eventually
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = {"traceparent": f"00-{TRACE}-{PARENT}-01"}


class Collector(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.seen.append(
            (self.path, self.headers["X-Team"], self.rfile.read(int(self.headers["Content-Length"])))
        )
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def test_a_collector_gets_spans_in_the_callers_trace_and_metrics_and_logs(new_gateway):
    with serving(Collector) as collector:
        telemetry = {"otlp_url": f"http://127.0.0.1:{collector.server_port}", "otlp_headers": {"X-Team": "security"}}
        gateway = new_gateway(telemetry=telemetry)
        agent = gateway.agent()
        with gateway.http(agent) as client:
            client.get("/v2/sandboxes?metadata=private-text", headers=TRACEPARENT)
            client.get("/private-text")
        gateway.stop()

    def received(signal, message):
        return message.FromString(
            b"".join(body for path, team, body in collector.seen if (path, team) == (f"/v1/{signal}", "security"))
        )

    continued, fresh = gateway.calls(agent)
    spans = received("traces", ExportTraceServiceRequest).resource_spans
    spans = {span.trace_id.hex(): span for batch in spans for scope in batch.scope_spans for span in scope.spans}
    assert (continued["trace_id"], spans[TRACE].parent_span_id.hex(), spans[TRACE].name) == (
        TRACE,
        PARENT,
        "sandgate inspect",
    )
    assert continued["id"] in str(spans[TRACE]) and fresh["id"] in str(spans[fresh["trace_id"]])
    assert 'name: "sandgate.calls"' in str(received("metrics", ExportMetricsServiceRequest))
    assert 'string_value: "ready"' in str(received("logs", ExportLogsServiceRequest))
    assert not [body for *_, body in collector.seen if b"private-text" in body or agent.token.encode() in body]


def test_calls_go_on_past_a_collector_that_never_answers(new_gateway, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "4")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        gateway = new_gateway(telemetry={"otlp_url": f"http://127.0.0.1:{mute.getsockname()[1]}"})
        with gateway.http(gateway.agent()) as client:
            client.get("/v2/sandboxes")
            with mute.accept()[0]:
                # Waiting out the exporter's time-out on each of these would outlast this test's.
                assert all(client.get("/v2/sandboxes").is_success for _ in range(100))


def test_prometheus_and_the_trace_id_need_no_collector(new_gateway):
    address = f"127.0.0.1:{free_port()}"
    gateway = new_gateway(telemetry={"listen": address})
    agent, probes = gateway.agent(), httpx.Client(base_url=f"http://{address}", trust_env=False)
    with gateway.http(agent) as client:
        client.get("/v2/sandboxes", headers=TRACEPARENT)
        client.get("/v2/sandboxes", headers={"X-API-Key": "wrong"})
    (gateway.directory / "policies/broken.cedar").write_text("permit")
    eventually(lambda: 'sandgate_refresh_failing{what="the policies"} 1' in probes.get("/metrics").text)
    lines = probes.get("/metrics").text.splitlines()
    counted = [
        'calls_total{action="inspect",decision="allow",provider="e2b"}',
        "unauthenticated_total",
        "decision_seconds_count",
        "audit_up",
    ]
    assert [name for name in counted if f"sandgate_{name} 1" not in lines] == []
    assert probes.get("/readyz").is_success and gateway.calls(agent)[0]["trace_id"] == TRACE


def one_call(new_gateway, monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    gateway = new_gateway()
    gateway.http(gateway.agent()).get("/v2/sandboxes", headers=TRACEPARENT)
    gateway.stop()
    return gateway


@pytest.mark.parametrize(
    ("variables", "paths"),
    [
        ({"EXPORTER_OTLP_ENDPOINT": "{}", "SDK_DISABLED": "TRUE"}, set()),
        ({"EXPORTER_OTLP_ENDPOINT": "{}", "LOGS_EXPORTER": "none", "METRICS_EXPORTER": "none"}, {"/v1/traces"}),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "{}/own"}, {"/own"}),
    ],
)
def test_the_standard_variables_choose_what_goes_where(new_gateway, monkeypatch, variables, paths):
    with serving(Collector) as collector:
        url = f"http://127.0.0.1:{collector.server_port}"
        one_call(new_gateway, monkeypatch, **{name: value.format(url) for name, value in variables.items()})
    assert {path for path, *_ in collector.seen} == paths


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_a_grpc_collector_gets_spans_and_its_refusal_is_logged(new_gateway, monkeypatch, compression):
    class Traces(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            seen.append((dict(context.invocation_metadata())["x-team"], str(request)))
            return trace_service_pb2.ExportTraceServiceResponse()

    seen, server = [], grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Traces(), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    options = {"ENDPOINT": address, "INSECURE": "true", "PROTOCOL": "grpc", "HEADERS": "x-team=security"}
    options = {f"EXPORTER_OTLP_{name}": value for name, value in (options | {"COMPRESSION": compression}).items()}
    server.start()
    try:
        gateway = one_call(new_gateway, monkeypatch, RESOURCE_ATTRIBUTES="service.name=front-door", **options)
    finally:
        server.stop(0)
    assert any(team == "security" and "front-door" in text and "sandgate inspect" in text for team, text in seen)
    # This server has no service for the other two signals.
    assert "gRPC status 12" in gateway.log()
