import asyncio
import base64
import io
import json
import os
import uuid

from .base import CONTENT, EXIT_CODE, OUTPUT, Driver


class Cloudflare(Driver):
    """Through the OpenAI Agents SDK, which is the client that the bridge was made for."""

    kind = "cloudflare"
    account = {"accept_gaps": ["network"]}
    directory = ""

    def __init__(self, url, token):
        os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
        # These take seconds to import.
        from agents.extensions.sandbox import cloudflare
        from agents.sandbox.errors import SandboxError

        self.refusal, self.sdk, self.token, self.loop = SandboxError, cloudflare, token, asyncio.new_event_loop()
        self.options = cloudflare.CloudflareSandboxClientOptions(f"{url}/providers/cloudflare", api_key=token)
        self.sessions = {}

    def wait(self, work):
        try:
            return self.loop.run_until_complete(work)
        except self.refusal as error:
            # For a file, the SDK has the reply's message only in the context.
            error.args = (f"{error} {error.context}",)
            error.message = error.args[0]
            raise

    def create(self):
        session = self.wait(self.sdk.CloudflareSandboxClient().create(options=self.options))
        self.sessions[session.state.sandbox_id] = session
        return session.state.sandbox_id

    def session(self, box):
        from agents.sandbox import Manifest
        from agents.sandbox.snapshot import NoopSnapshot

        if box not in self.sessions:
            place = {"worker_url": self.options.worker_url, "sandbox_id": box}
            state = self.sdk.CloudflareSandboxSessionState(manifest=Manifest(), snapshot=NoopSnapshot(id=box), **place)
            self.sessions[box] = self.sdk.CloudflareSandboxSession(state=state, api_key=self.token)
        return self.sessions[box]

    def run(self, box, line):
        done = self.wait(self.session(box).exec(line))
        return done.exit_code, (done.stdout + done.stderr).decode()

    def write(self, box, path, text):
        self.wait(self.session(box).write(path, io.BytesIO(text.encode())))

    def read(self, box, path):
        return self.wait(self.session(box).read(path)).read().decode()

    def delete(self, box):
        self.wait(self.sessions.pop(box).shutdown())

    def only_prepares(self, seen):
        return b"resolve_workspace_path" in seen.body

    def close(self):
        for session in self.sessions.values():
            self.wait(session.shutdown())
        self.loop.close()

    @staticmethod
    def answer(request, _):
        match request.method, request.path.split("/")[4:]:
            case "POST", []:
                return {"id": base64.b32encode(uuid.uuid4().bytes).decode().strip("=").lower()}
            case "POST", ["exec"]:
                # The SDK runs scripts of its own, as one to resolve each file's path, which have to succeed.
                code = EXIT_CODE if request.json["argv"][-1].endswith(f"exit {EXIT_CODE}") else 0
                events = {"stdout": base64.b64encode(OUTPUT.encode()).decode(), "exit": json.dumps({"exit_code": code})}
                stream = "".join(f"event: {name}\ndata: {data}\n\n" for name, data in events.items())
                return 200, stream.encode(), "text/event-stream"
            case ("GET", ["file", *_]) | ("POST", ["persist"]):
                return 200, CONTENT.encode(), "application/octet-stream"
        return {"ok": True, "running": True}
