import base64
import json
import uuid

from .base import CONTENT, EXIT_CODE, HIDDEN, OUTPUT, NodeSandboxes

TIMES = {"createdAt": 1, "updatedAt": 1}


class Vercel(NodeSandboxes):
    kind = "vercel"
    error_class = "APIError$1"
    account = {"options": {"team_id": "team_real", "project_id": "prj_real"}, "accept_gaps": ["dns"]}

    def write(self, box, path, text):
        self.call("write", box, {path: text})

    @staticmethod
    def allowed_hosts(provider):
        return [seen for seen in provider.seen if seen.path == "/v3/sandboxes"][-1].json["networkPolicy"]["allow"]

    @staticmethod
    def check(request):
        from vercel.sandbox._internal import api_client as models

        match request.method, request.path.split("/")[3:]:
            case "POST", []:
                model = models._CreateSandboxRequest
            case "POST", [_, "fork"]:
                model = models._ForkSandboxRequest
            case "POST", ["sessions", _, "cmd"]:
                model = models._RunCommandRequest
            case "POST", ["sessions", _, "network-policy"]:
                return models._parse_network_policy(request.json)
            case _:
                return
        known = {field.serialization_alias or name for name, field in model.model_fields.items()}
        assert request.json.keys() <= known, request.json
        models._parse_network_policy(request.json.get("networkPolicy"))

    @staticmethod
    def answer(request, state):
        match request.method, request.path.split("/")[3:]:
            case "POST", [] | [_, "fork"]:
                state[request.json["name"]] = {"ports": request.json["ports"], "session": f"sbx_{uuid.uuid4().hex}"}
                return described(request.json["name"], state)
            case "GET", []:
                sandboxes = [described(name, state)["sandbox"] for name in state]
                return {"sandboxes": sandboxes, "pagination": {"count": len(state), "next": None}}
            case _, ["sessions", session, *rest]:
                (box,) = [box for box in state if state[box]["session"] == session]
                return in_session(request, rest, described(box, state), state[box])
            case method, [box] if box in state:
                reply = described(box, state)
                if method == "DELETE":
                    del state[box]
                return reply
        return 404, {"error": {"code": "not_found", "message": "no such sandbox"}}


def described(name, state):
    session = {"id": state[name]["session"], "status": "running", "cwd": "/vercel/sandbox", "region": "iad1"}
    session |= {"memory": 2048, "vcpus": 1, "timeout": 1000, "requestedAt": 1, "interactivePort": 26661}
    sandbox = {"name": name, "persistent": True, "status": "running", "currentSessionId": session["id"]}
    routes = [(port, f"sb-{port}") for port in state[name]["ports"]] + [(26661, HIDDEN)]
    routes = [{"port": port, "subdomain": label, "url": f"https://{label}.invalid"} for port, label in routes]
    return {"sandbox": sandbox | TIMES, "session": session | TIMES, "routes": routes}


def in_session(request, rest, box, state):
    session = box["session"]["id"]
    command = {"id": "cmd_1", "name": "sh", "args": [], "cwd": "/", "sessionId": session, "startedAt": 1}
    started, ended = ({"command": command | {"exitCode": code}} for code in (None, EXIT_CODE))
    match rest:
        case ["cmd"] if request.json.get("wait"):
            events = [started, {"stream": "stdout", "data": OUTPUT}, ended]
            return 200, "".join(json.dumps(event) + "\n" for event in events).encode(), "application/x-ndjson"
        case ["cmd"]:
            return started
        case ["cmd", _]:
            return ended
        case ["cmd", _, "logs"]:
            return 200, json.dumps({"stream": "stdout", "data": OUTPUT}).encode() + b"\n", "application/x-ndjson"
        case ["cmd", _, "stdin"]:
            state["written"] = state.get("written", 0) + len(base64.b64decode(request.json.get("data", "")))
            return started | {"bytesWritten": state["written"]}
        case ["fs", "read"]:
            return 200, CONTENT.encode(), "application/octet-stream"
        case ["fs", _]:
            return {}
        case ["snapshot"]:
            snapshot = {"id": f"snap_{session}", "sourceSessionId": session, "region": "iad1", "status": "created"}
            return box | {"snapshot": snapshot | TIMES | {"sizeBytes": 1}}
    return box
