"""One `sandgate serve`, and the command line pointed at it."""

import contextlib
import fcntl
import itertools
import json
import os
import socket
import sqlite3
import ssl
import subprocess
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import httpx
import psycopg
from local_provider import KEY, eventually

from .sdks import account, sdk_env
from .stores import Postgres

DOMAIN = "corp.test"
# Above 10080, the last port that the Fetch standard bars Node and browsers from.
PORTS = itertools.count(11_000)
# A test process claims a port by locking that byte of this file, and so holds it until the process ends.
PORT_CLAIMS = Path(tempfile.gettempdir(), f"sandgate-test-ports.{os.getuid()}").open("w")
ADMIN_TOKEN = "harness".ljust(32, "-")


@dataclass
class Agent:
    id: str
    token: str
    env: dict


def free_port():
    """From below the range that the system hands out, so that nothing takes it before its server starts."""
    for port in PORTS:
        with contextlib.suppress(OSError):
            fcntl.lockf(PORT_CLAIMS, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            socket.create_server(("127.0.0.1", port)).close()
            return port


def to_toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(key)} = {to_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(to_toml, value)) + "]"
    return json.dumps(value if isinstance(value, bool | int | float) else str(value))


def merged(base, changes):
    """None removes a key."""
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        base = base | {key: merged(base[key], value) if nested else value}
    return {key: value for key, value in base.items() if value is not None}


class Gateway:
    def __init__(self, directory, provider, store="sqlite", policies=None, tls=False, **settings):
        """`policies` is the files of its policy directory, and `settings` are merged into its config.

        `agent` and `calls` use its admin API while it runs, which costs far less than a process for each.
        With `admin=None` it has no admin listener, and they use the command line.
        """
        self.directory, self.provider, self.process = directory, provider, None
        self.postgres = Postgres() if store == "postgres" else None
        (directory / "provider.key").write_text(KEY)
        (directory / "keys").write_text(uuid.uuid4().hex)
        (directory / "harness.token").write_text(ADMIN_TOKEN)
        (directory / "policies").mkdir()
        for name, text in ({"packs.toml": 'packs = ["default"]'} | (policies or {})).items():
            (directory / "policies" / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / "policies" / name).write_text(text)
        self.settings = {
            "database": self.postgres.url if self.postgres else "sqlite:sandgate.db",
            "keys": {"file": "keys"},
            "identity": {"ca": {"trust_domain": DOMAIN, "dir": "ca"}},
            "policies": {"dir": "policies"},
            "providers": {kind: made for kind, url in provider.urls.items() if (made := account(kind, url))},
            "shutdown": {"grace": "1s"},
            "approvals": {"hold": "0s"},
            "admin": {
                "listen": f"127.0.0.1:{free_port()}",
                "tokens": {"harness": {"value": {"file": "harness.token"}, "groups": ["admin"]}},
            },
        }
        self.place("sandgate", "https" if tls else "http")
        if tls:
            hosts = ["--host=127.0.0.1", "--host=localhost", f"--host=*.sandbox.{DOMAIN}"]
            self.cli("agents", "cert", f"spiffe://{DOMAIN}/gateway", *hosts, "--out", directory / "tls")
            self.configure(tls={"certificate": "tls/svid.pem", "key": "tls/svid.key"})
        self.configure(**settings)

    def place(self, name, scheme):
        self.port = free_port()
        self.url = f"{scheme}://127.0.0.1:{self.port}"
        self.config, self.log_file = self.directory / f"{name}.toml", self.directory / f"{name}.log"
        self.configure(listen=f"127.0.0.1:{self.port}")

    def configure(self, **changes):
        self.settings = merged(self.settings, changes)
        self.config.write_text("".join(f"{key} = {to_toml(value)}\n" for key, value in self.settings.items()))

    def replica(self, **changes):
        """Another gateway with the same store, keys and policies and no admin listener, not yet started."""
        other = object.__new__(Gateway)
        other.__dict__ |= self.__dict__ | {"process": None}
        other.place(f"replica-{uuid.uuid4().hex[:6]}", self.url.split(":")[0])
        other.configure(**{"admin": None} | changes)
        return other

    def start(self, wait=True, env=None):
        with self.log_file.open("a") as log:
            command = [os.environ["SANDGATE_BIN"], "serve", "--config", self.config]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {}))
        if wait:
            eventually(self.is_ready)
        return self

    def is_ready(self):
        assert self.process.poll() is None, self.log()
        return self.answers_ready()

    def answers_ready(self):
        with contextlib.suppress(httpx.TransportError), self.http() as client:
            return client.get("/readyz").is_success
        return False

    def stop(self):
        if self.process:
            self.process.terminate()
            self.process.wait(30)
            assert "panicked" not in self.log(), self.log()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def log(self):
        return self.log_file.read_text()

    def run(self, *arguments, **options):
        command = [os.environ["SANDGATE_BIN"], "--config", self.config, *arguments]
        return subprocess.run(command, capture_output=True, text=True, **options)

    def cli(self, *arguments):
        done = self.run(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, *arguments):
        return [json.loads(line) for line in self.cli(*arguments, "--json").splitlines()]

    def admin_api(self, method, path, **options):
        """The answer's JSON, or None if there is no success to be had, as when a test has stopped or broken it."""
        if "admin" not in self.settings or not self.process or self.process.poll() is not None:
            return None
        url = f"{self.url.split(':')[0]}://{self.settings['admin']['listen']}{path}"
        with contextlib.suppress(httpx.TransportError), self.http() as client:
            reply = client.request(method, url, headers={"Authorization": f"Bearer {ADMIN_TOKEN}"}, **options)
            return reply.json() if reply.is_success else None

    def agent(self, *flags, register=True):
        """A new agent, with the variables that make every SDK that agent."""
        spiffe_id = f"spiffe://{DOMAIN}/agent/{uuid.uuid4().hex[:8]}"
        path = f"/v1/agents/{quote(spiffe_id, safe='')}"
        if register and (flags or not self.admin_api("PUT", path, json={"owner": "team"})):
            self.cli("agents", "register", spiffe_id, "--owner", "team", *flags)
        issued = self.admin_api("POST", f"{path}/tokens", json={"ttl_seconds": 3600})
        token = issued["token"] if issued else self.cli("agents", "token", spiffe_id).strip()
        return Agent(spiffe_id, token, self.sdk_env(token))

    def sdk_env(self, token):
        return sdk_env(self.url, token, self.directory / "ca/bundle.pem" if "tls" in self.settings else None)

    def http(self, agent=None, cert=None, **options):
        trust = False
        if self.url.startswith("https"):
            trust = ssl.create_default_context(cafile=self.directory / "ca/bundle.pem")
            if cert:
                trust.load_cert_chain(cert / "svid.pem", cert / "svid.key")
        headers = {"X-API-Key": agent.token} if agent else {}
        return httpx.Client(base_url=self.url, headers=headers, verify=trust, trust_env=False, timeout=60, **options)

    def calls(self, agent=None, **filters):
        """An agent's calls to providers, oldest first."""
        filters |= {"agent": agent.id} if agent else {}
        page = self.admin_api("GET", "/v1/audit/calls", params=filters | {"limit": 1000})
        if page and not page.get("next"):
            found = reversed(page["items"])
        else:
            flags = [f"--{key}={value}" for key, value in filters.items()]
            found = self.json("audit", "query", "--limit=100000", *flags)
        return [call for call in found if call["provider"] != "sandgate"]

    def settled_calls(self, agent=None, **filters):
        """The same, once each allowed one has its outcome."""

        def settled():
            calls = self.calls(agent, **filters)
            return all(call["outcome"] for call in calls if call["decision"] == "allow") and calls

        return eventually(settled)

    def sql(self, statement):
        store = psycopg.connect(self.postgres.url) if self.postgres else sqlite3.connect(self.directory / "sandgate.db")
        with contextlib.closing(store), store:
            cursor = store.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def stored_text(self):
        """Everything that it has written to its store and its log."""
        tables = ["audit_records", "sandboxes", "agents", "notes"]
        return repr([self.sql(f"SELECT * FROM {table}") for table in tables]) + self.log()

    def resident_mib(self, field="VmRSS"):
        with open(f"/proc/{self.process.pid}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024
