"""A gateway under load, between a provider and a wire to Postgres that both misbehave on demand."""

import collections
import contextlib
import http.server
import itertools
import json
import random
import select
import socket
import socketserver
import ssl
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
from local_provider import eventually

from .gateway import Gateway
from .internet import serving


def frame(message, flags=0):
    return struct.pack(">BI", flags, len(body := json.dumps(message).encode())) + body


class Provider(http.server.BaseHTTPRequestHandler):
    """Notes each exec, and misbehaves as its last word says."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v2/sandboxes":
            return self.answer(201, b'{"sandboxID": "one"}')
        self.server.seen.append(line := json.loads(body[5:])["process"]["args"][-1])
        whole = frame({"event": {"start": {"pid": 1}}}) + frame({"event": {"end": {}}}) + frame({}, 2)
        match line.split()[-1]:
            case "429" | "500" as status:
                self.answer(int(status), b"{}")
            case "hang" | "drop" | "reset" as fault:
                time.sleep(1 if fault == "hang" else 0)
                self.wfile.write(
                    b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n" + whole[:9] if fault == "reset" else b""
                )
                self.close_connection = True
            case _:
                self.answer(200, whole)

    def answer(self, status, body):
        self.wfile.write(f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)


class Wire(socketserver.BaseRequestHandler):
    """Between a gateway and Postgres. `cut` drops every connection, and `swallow` the reply to the next commit.

    Raising `epoch` silences the connections that are open, as a lost route does, and `target` is where new ones go.
    """

    def handle(self):
        state, doomed, epoch = self.server, False, self.server.epoch
        with contextlib.suppress(OSError), socket.create_connection(state.target) as far:
            other = {self.request: far, far: self.request}
            [end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1) for end in other]
            while not state.cut.is_set():
                for source in select.select(other, [], [], 0.05)[0]:
                    if not (data := source.recv(1 << 20)) or (doomed and source is far):
                        return
                    if epoch != state.epoch:
                        if source is far:
                            continue
                        return self.stay_silent()
                    if source is self.request and b'"kind":"decision"' in data and state.swallow.is_set():
                        doomed = not state.swallow.clear()
                    other[source].sendall(data)

    def stay_silent(self):
        while self.request.recv(1 << 20):
            pass


class Rig:
    def __init__(self, gateway, provider, wire):
        self.gateways, self.provider, self.wire = [gateway], provider, wire
        self.done, self.numbers, self.ran = threading.Event(), itertools.count(), []
        with gateway.http(gateway.agent()) as client:
            made = client.post("/v2/sandboxes", json={"templateID": "base"}).json()
        self.headers = {"E2b-Sandbox-Id": "one", "X-Access-Token": made["envdAccessToken"]}

    def exec(self, client, gateway, fault="fine", timeout=10):
        line = f"echo {next(self.numbers)} {fault}"
        start = frame({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", line]}, "stdin": False})
        with contextlib.suppress(httpx.TransportError):
            headers = self.headers | {"Content-Type": "application/connect+json"}
            reply = client.post(f"{gateway.url}/process.Process/Start", content=start, headers=headers, timeout=timeout)
            if b'"end"' in reply.content:
                return self.ran.append(line)
        time.sleep(0.02)

    def work(self, seed, faults, impatient):
        choose, timeouts = random.Random(seed).choice, [10] * 9 + [0.002] * impatient
        while not self.done.is_set():
            with self.gateways[0].http() as client:
                for _ in itertools.takewhile(lambda _: not self.done.is_set(), range(50)):
                    self.exec(client, choose(self.gateways), choose(faults), timeout=choose(timeouts))

    def certificate(self):
        return ssl.get_server_certificate(("127.0.0.1", self.gateways[0].port))

    def makes_progress(self):
        """Returns how many seconds that took."""
        before, began = len(self.ran), time.monotonic()
        eventually(lambda: len(self.ran) >= before + 10)
        return time.monotonic() - began

    @contextlib.contextmanager
    def under_load(self, faults=("fine",), impatient=True):
        """Impatient agents hang up on a tenth of their calls."""
        with ThreadPoolExecutor() as pool:
            workers = [pool.submit(self.work, seed, faults, impatient) for seed in range(4)]
            try:
                self.makes_progress()
                yield random.Random(0)
                self.makes_progress()
            finally:
                self.done.set()
            [worker.result() for worker in workers]
        self.check()

    def check(self):
        gateway, arrived = self.gateways[0], collections.Counter(self.provider.seen)

        def allowed():
            calls = gateway.calls(action="exec", decision="allow")
            return collections.Counter(call["question"]["operations"][0]["command"]["line"] for call in calls)

        if "on_outage" in gateway.settings.get("audit", {}):  # A spool drains in its own time.
            eventually(lambda: set(arrived) <= set(allowed()))
        recorded = allowed()
        assert max(arrived.values()) == max(recorded.values()) == 1
        assert set(self.ran) <= set(arrived) <= set(recorded)
        assert gateway.run("audit", "verify").returncode == 0


@contextlib.contextmanager
def rigged(directory, upstream, prepare=lambda gateway: None, **settings):
    """`prepare` gets the gateway before it starts."""
    with serving(Provider) as provider, contextlib.ExitStack() as running:
        url = f"http://127.0.0.1:{provider.server_port}"
        settings = {"providers": {"e2b": {"api_url": url, "sandbox_url": url}}} | settings
        gateway = Gateway(directory, upstream, "postgres", **settings)
        database, events = urlsplit(gateway.postgres.url), {"cut": threading.Event(), "swallow": threading.Event()}
        wire = running.enter_context(serving(Wire, target=(database.hostname, database.port), epoch=0, **events))
        gateway.configure(
            database=gateway.postgres.url.replace(f":{database.port}/", f":{wire.server_port}/") + "?sslmode=disable"
        )
        prepare(gateway)
        rig = Rig(running.enter_context(gateway), provider, wire)
        try:
            yield rig
        finally:
            [each.stop() for each in rig.gateways]
