import asyncio
import struct
import uuid

import cbor2
import microsandbox

from .base import CONTENT, EXIT_CODE, OUTPUT, Driver

TERMINAL = 1


class Microsandbox(Driver):
    kind = "microsandbox"
    refusal = microsandbox.MicrosandboxError

    def __init__(self, url, token):
        super().__init__(url, token)
        self.backend = {"url": f"{url}/providers/microsandbox", "api_key": token}
        self.loop, self.boxes = asyncio.new_event_loop(), {}

    def wait(self, work):
        """`work` makes the coroutine, since the SDK needs a running loop and a backend by then."""

        async def run():
            with microsandbox.backend_scope(microsandbox.BackendKind.CLOUD, **self.backend):
                return await work()

        return self.loop.run_until_complete(run())

    def create(self, name=None, **options):
        name = name or uuid.uuid4().hex[:8]
        self.boxes[name] = self.wait(lambda: microsandbox.Sandbox.create(name, image="python", **options))
        return name

    def box(self, name):
        if name not in self.boxes:
            self.boxes[name] = self.wait(self.wait(lambda: microsandbox.Sandbox.get(name)).connect)
        return self.boxes[name]

    def run(self, name, line):
        box = self.box(name)
        done = self.wait(lambda: box.exec("sh", ["-c", line]))
        return done.exit_code, done.stdout_text + done.stderr_text

    def write(self, name, path, text):
        self.wait(lambda: self.boxes[name].fs.write(path, text.encode()))

    def read(self, name, path):
        return self.wait(lambda: self.boxes[name].fs.read_text(path))

    def visible(self):
        return [handle.name for handle in self.wait(microsandbox.Sandbox.list).sandboxes]

    def delete(self, name):
        self.wait(lambda: microsandbox.Sandbox.remove(name))

    def close(self):
        self.loop.close()

    @staticmethod
    def allowed_hosts(provider):
        made = [seen.json for seen in provider.seen if (seen.method, seen.path) == ("POST", "/v1/sandboxes")][-1]
        policy = made["network"]["policy"]
        assert policy["default_egress"] == "deny"
        return [rule["destination"]["domain"] for rule in policy["rules"]]

    @staticmethod
    def answer(request, state):
        match request.method, request.path.split("/")[3:]:
            case "POST", []:
                made = {"id": str(uuid.uuid4()), "org_id": "org", "name": request.json["name"], "slug": "slug"}
                made |= {"status": "running", "ephemeral": False, "created_at": "2026-01-01T00:00:00Z"}
                return state.setdefault(made["id"], made | {"spec": request.json})
            case "GET", []:
                return {"data": list(state.values()), "next_cursor": None}
            case "GET", [key, "agent"] if key in state:
                return agent()
            case method, ["by-name", key, *rest] | [key, *rest]:
                for box in [box for box in state.values() if key in (box["id"], box["name"])]:
                    box["status"] = {"stop": "stopped", "start": "running"}.get("".join(rest), box["status"])
                    return state.pop(box["id"]) and {"message": "gone"} if method == "DELETE" else box
        return 404, {"error": {"code": "sandbox_not_found", "message": "no such sandbox"}}


def frame(number, flags, kind, payload, version=7):
    body = cbor2.dumps({"v": version, "t": f"core.{kind}", "p": cbor2.dumps(payload)})
    return struct.pack(">IIB", len(body) + 5, number, flags) + body


def unframe(data):
    message = cbor2.loads(data[9:])
    return struct.unpack(">I", data[4:8])[0], message["t"].removeprefix("core."), cbor2.loads(message["p"])


def agent():
    """A sandbox's agent, of a later generation than the gateway reads. It cuts its messages across frames."""
    ready = frame(0, 0, "ready", {"boot_time_ns": 1, "init_time_ns": 1, "ready_time_ns": 1}, version=99)
    out, held, interactive = struct.pack(">II", 1, 1000) + ready, b"", set()
    while True:
        while len(held) < (end := 4 + int.from_bytes(held[:4])):
            held += yield [part for part in (out[:5], out[5:]) if part]
            out = b""
        (number, kind, payload), held = unframe(held[:end]), held[end:]
        done = [(0, "exec.stdout", {"data": OUTPUT.encode()}), (TERMINAL, "exec.exited", {"code": EXIT_CODE})]
        match kind, payload:
            case "exec.request", {"args": []}:
                replies = [(0, "exec.started", {"pid": 1})]
                interactive.add(number)
            case "exec.request", _:
                replies = [(0, "exec.started", {"pid": 1}), *done]
            case "exec.stdin", {"data": b""} if number in interactive:
                replies = done
            case "fs.request", {"op": {"OpenFile": _}}:
                replies = [(TERMINAL, "fs.response", {"ok": True, "data": {"Handle": 1}})]
            case "fs.request", {"op": {"Read": _}}:
                replies = [(0, "fs.data", {"data": CONTENT.encode()}), (TERMINAL, "fs.response", {"ok": True})]
            case "fs.request", {"op": {"Write": _}}:
                replies = []
            case ("fs.request", _) | ("fs.data", {"data": b""}):
                replies = [(TERMINAL, "fs.response", {"ok": True})]
            case _:
                replies = []
        out += b"".join(frame(number, *reply) for reply in replies)
