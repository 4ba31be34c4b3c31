"""What a driver is, and the parts that drivers share."""

import contextlib
import http.server
import json
import os
import socket
import subprocess
from collections.abc import Generator
from dataclasses import dataclass, replace
from email.message import Message
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import wsproto
from harness import Gateway
from harness.internet import serving
from harness.relay import accepting, relay
from local_provider import JS
from wsproto.events import AcceptConnection, BytesMessage, CloseConnection

# A stand-in puts this in each token and each direct address that it gives out.
HIDDEN = "never-for-agents"
# What a stand-in answers to every command, and every read.
EXIT_CODE, OUTPUT, CONTENT = 3, "out\n", "text"
POLICIES = {
    "own.cedar": """
@id("no-blocked") @reason("it is blocked here")
forbid (principal, action == Action::"exec", resource) when { context.program == "blocked" };
@id("no-blocked-code") @reason("it is blocked here")
forbid (principal, action == Action::"runCode", resource) when { context.code like "*blocked*" };
@id("no-vault")
forbid (principal, action in [Action::"readFile", Action::"writeFile"], resource) when { context.path like "*/vault" };
@id("listed") permit (principal, action == Action::"connect", resource in Allowlist::"a");""",
    "allowlists.toml": 'a.hosts = ["a.test", "b.test"]',
}


class Driver:
    """One agent's client. A scenario that needs a method which the driver lacks is not run for it.

    create() -> id               A new sandbox, by a name that its id in the audit log starts with.
                                 Without this, `box` is None.
    run(box, line) -> (exit code, stdout and stderr)
    write(box, path, text), read(box, path) -> text
    visible() -> ids
    delete(box)
    allowed_hosts(provider)      Static: the hosts that the provider's firewall was last told to allow.
    """

    kind = None
    # What the client raises for a refusal.
    refusal = None
    # Keys for the account's table, beside api_url and api_key.
    account = {}
    store = "sqlite"
    action = "exec"
    records_exit_code = True
    # With no `create`: whether every agent's client leads to the same sandbox.
    is_shared = False
    # Where scenarios put files.
    directory = "/tmp/"

    def __init__(self, url, token):
        self.url, self.token = url, token

    def close(self):
        pass

    def only_prepares(self, seen):
        """Whether this is something that the client asks on its way to a call, and so may arrive before a refusal."""
        return seen.method == "GET" and "vault" not in str(seen)

    @classmethod
    @contextlib.contextmanager
    def provider(cls, directory):
        """Gives something with `account`, and `seen`: a list with a `Seen` for each thing that has reached it."""
        with serving(StandIn, answer=cls.answer, state={}) as server:
            url = f"http://127.0.0.1:{server.server_port}"
            server.account = {"api_url": url, "api_key": {"file": "provider.key"}} | cls.account
            yield server

    @staticmethod
    def check(request):
        """Raises if a `Seen` does not fit the models that the provider publishes."""

    @staticmethod
    def answer(request, state):
        """The stand-in's reply to a `Seen`: JSON, or (status, JSON), or (status, bytes, content type).

        For a WebSocket, a generator that is sent each binary message and yields lists of them.
        """
        raise NotImplementedError


@dataclass
class Seen:
    method: str
    path: str
    query: dict
    headers: Message
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    def __str__(self):
        return f"{self.method} {self.path} {self.query}\n{self.headers}{self.body.decode(errors='replace')}"


class StandIn(http.server.BaseHTTPRequestHandler):
    """Keeps each request, and runs nothing."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Transfer-Encoding" in self.headers and (
            chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]
        ):
            body += chunk
        url = urlsplit(self.path)
        request = Seen(self.command, url.path, dict(parse_qsl(url.query)), self.headers, body)
        self.server.seen.append(request)
        reply = self.server.answer(request, self.server.state)
        if isinstance(reply, Generator):
            return self.talk(request, reply)
        status, content, *kind = reply if isinstance(reply, tuple) else (200, reply)
        content = content if kind else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", kind[0] if kind else "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def talk(self, request, conversation):
        connection, message = wsproto.WSConnection(wsproto.ConnectionType.SERVER), b""
        headers = [(name.encode(), value.encode()) for name, value in self.headers.items()]
        connection.initiate_upgrade_connection(headers, self.path)
        self.wfile.write(connection.send(AcceptConnection()))

        def say(replies):
            self.wfile.write(b"".join(connection.send(BytesMessage(reply)) for reply in replies))

        say(next(conversation))
        while data := self.rfile.read1():
            connection.receive_data(data)
            for event in connection.events():
                if isinstance(event, CloseConnection):
                    return self.wfile.write(connection.send(event.response()))
                if isinstance(event, BytesMessage):
                    message += event.data
                    if event.message_finished:
                        self.server.seen.append(replace(request, method="MESSAGE", body=message))
                        say(conversation.send(message))
                        message = b""

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def log_message(self, *_):
        pass


class NodeError(Exception):
    """What a JavaScript client threw, as `ItsClass: message`."""


class NodeDriver(Driver):
    """For a JavaScript client: `call` runs a function that js/further/KIND.js gives to `serve`."""

    refusal = NodeError
    # The class of the client's own errors, or several with spaces between. Any other is a fault.
    error_class = None

    def __init__(self, url, token):
        super().__init__(url, token)
        env = os.environ | {"SANDGATE_URL": url, "SANDGATE_TOKEN": token}
        command = ["node", JS / f"further/{self.kind}.js"]
        self.node = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def call(self, name, *arguments):
        print(json.dumps([name, *arguments]), file=self.node.stdin, flush=True)
        reply = json.loads(self.node.stdout.readline())
        if "error" in reply:
            assert reply["error"].split(":")[0] in self.error_class.split(), reply["error"]
            raise NodeError(reply["error"])
        return reply.get("value")

    def close(self):
        self.node.kill()
        self.node.communicate()


class NodeSandboxes(NodeDriver):
    """For a script whose functions have the usual names."""

    def create(self, **options):
        return self.call("create", options)

    def run(self, box, line):
        return tuple(self.call("run", box, line))

    def read(self, box, path):
        return self.call("read", box, path)

    def visible(self):
        return self.call("list")

    def delete(self, box):
        self.call("delete", box)


@contextlib.contextmanager
def world(driver, directory, policies=None, account=None, **settings):
    """A provider, a gateway before it, and `client(agent)`. `told()` is every byte that those clients were sent."""
    with contextlib.ExitStack() as stack:
        provider = stack.enter_context(driver.provider(directory))
        accounts = {driver.kind: provider.account | (account or {})}
        settings = {"store": driver.store, "policies": POLICIES | (policies or {})} | settings
        gateway = Gateway(directory, SimpleNamespace(urls={}), **settings)
        gateway.configure(providers=accounts)
        stack.enter_context(gateway)
        told = bytearray()

        def tap(client):
            relay(client, socket.create_connection(("127.0.0.1", gateway.port)), told.extend)

        port = stack.enter_context(accepting(socket.create_server(("127.0.0.1", 0)), tap)).getsockname()[1]

        def client(agent=None):
            agent = agent or gateway.agent()
            made = driver(f"http://127.0.0.1:{port}", agent.token)
            made.agent = agent
            return stack.enter_context(contextlib.closing(made))

        yield SimpleNamespace(provider=provider, gateway=gateway, client=client, told=lambda: bytes(told))
        for request in provider.seen:
            driver.check(request)
