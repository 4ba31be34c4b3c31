"""Forwarding to stand-ins for Splunk, Elasticsearch and Datadog, each as strict as its vendor's API reference."""

import http.server
import json
import time

import pytest
from harness.internet import serving
from local_provider import eventually


def splunk(server, kind, body):
    events = [json.loads(line) for line in body.splitlines()]
    allowed = {"time", "host", "source", "sourcetype", "index", "event", "fields"}
    assert all(event["event"] and set(event) <= allowed and abs(event["time"] - time.time()) < 600 for event in events)
    server.seen += [event["event"] for event in events]
    return {"text": "Success", "code": 0}


def elastic(server, kind, body):
    assert kind == "application/x-ndjson" and body.endswith(b"\n")
    lines, items = map(json.loads, body.splitlines()), []
    for action, document in zip(lines, lines, strict=True):
        key = action["create"]["_id"]
        assert document["@timestamp"]
        # Every third document meets a full queue, once.
        server.tries[key] = server.tries.get(key, 0) + 1
        status = 429 if server.tries[key] == 1 and len(server.tries) % 3 == 0 else 409 if key in server.kept else 201
        if status == 201:
            server.kept.add(key)
            server.seen.append(json.loads(document["event"]["original"]))
        items.append({"create": {"_id": key, "status": status}})
    return {"errors": any(item["create"]["status"] > 201 for item in items), "items": items}


def datadog(server, kind, body):
    logs = json.loads(body)
    assert kind == "application/json" and len(logs) <= 1000 and len(body) <= 5 << 20
    assert all(isinstance(log["message"], str) and log["ddsource"] for log in logs)
    server.seen += [log["sandgate"] for log in logs]
    return {}


class Siem(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body, (kind,) = self.rfile.read(int(self.headers["Content-Length"])), self.headers.get_all("Content-Type")
        self.server.posts.append((time.monotonic(), self.headers["webhook-id"], body, kind))
        status, answer = self.server.refusal or (200, self.server.intake(self.server, kind, body))
        self.send_response(status)
        self.send_header("Retry-After", "3")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


def siem(intake, refusal=None):
    return serving(Siem, intake=intake, refusal=refusal, posts=[], tries={}, kept=set())


@pytest.mark.parametrize("intake", [splunk, elastic, datadog])
def test_every_call_arrives_in_the_vendors_form(new_gateway, intake):
    with siem(intake) as server:
        forward = {"url": f"http://127.0.0.1:{server.server_port}", "format": intake.__name__}
        gateway = new_gateway(audit={"forward": forward})
        with gateway.http(gateway.agent()) as client:
            for path in ["/v2/sandboxes", "/nowhere"] * 3:
                client.get(path)
        wanted = {(call["id"], call["state"]) for call in gateway.settled_calls()}
        eventually(lambda: wanted <= {(call["id"], call["state"]) for call in server.seen})
    assert len(wanted) == 6


def test_a_refusal_is_logged_without_the_key_and_waited_out_under_one_id(new_gateway):
    key = "plain-words-that-are-the-key"
    with siem(splunk, (503, {"text": f"Server is busy for {key}", "code": 9})) as server:
        headers = {"Authorization": f"Splunk {key}", "Content-Type": "text/plain"}
        forward = {"url": f"http://127.0.0.1:{server.server_port}", "headers": headers, "secret": {"file": "keys"}}
        gateway = new_gateway(audit={"forward": forward | {"format": "splunk"}})
        eventually(lambda: len(server.posts) > 1 and server.posts[-1][2] == server.posts[-2][2])
        (first, first_id, *_), (second, second_id, _, kind) = server.posts[-2:]
        assert (first_id, kind) == (second_id, "text/plain") and second - first >= 3
        assert "Server is busy for REDACTED" in gateway.log() and key not in gateway.log()
        server.refusal = None
        eventually(lambda: server.seen)
