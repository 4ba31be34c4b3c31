"""The four stacks that the benchmark compares, all in front of one upstream."""

import contextlib
import json
import os
import re
import socket
import struct
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import psycopg

HERE = Path(__file__).parent
AGENT = "spiffe://bench.test/agent/{}"
BIG_MIB = 64
# A real provider's send buffers are on another machine, so these are kept small.
UPSTREAM = """log_format body escape=none $request_body;
server {
    listen 127.0.0.1:PROVIDER_PORT backlog=4096 sndbuf=512k; root .; sendfile on; default_type application/connect+json;
    location = /v2/sandboxes { access_log creates body; proxy_pass http://provider/created; }
    location = /created { return 201 '{"sandboxID":"s$request_id","envdAccessToken":"real"}'; }
    location = /process.Process/Start { error_page 405 =200 /ran; try_files /ran =404; }
    location = /process.Process/Connect { error_page 405 =200 /running; try_files /running =404; }
    location = /running { limit_rate 300; limit_rate_after 1k; }
    location = /files { try_files /big =404; }
}"""
PLAIN = "server { listen 127.0.0.1:PLAIN_PORT; location / { proxy_pass http://provider; } }"
CHECKED = """server {
    listen 127.0.0.1:CHECKED_PORT;
    location / { auth_request /check; proxy_pass http://provider; }
    location = /check {
        internal; proxy_method POST; proxy_pass_request_headers off; proxy_pass http://opa/v0/data/sandgate/allow;
        proxy_set_body '{"token":"$http_x_api_key","sandbox":"$http_e2b_sandbox_id","command":"$http_x_command"}';
    }
}"""


@dataclass
class Stack:
    name: str
    url: str
    headers: dict[str, str]
    pids: list[int]
    """The roots of the process trees whose CPU and memory are this stack's."""
    database: str = ""
    token: str = ""
    wire: str = "e2b"
    """The provider whose execs load.lua sends."""

    def processes(self) -> list[list[str]]:
        found = []
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                fields = path.read_text().rpartition(")")[2].split()
                if int(path.parent.name) in self.pids or int(fields[1]) in self.pids:
                    found.append([path.parent.name, *fields])
        return found

    def cpu_seconds(self) -> list[float]:
        """Of the first tree, and of all."""
        trees = [replace(self, pids=self.pids[:1]).processes(), self.processes()]
        return [sum(int(n) for fields in tree for n in fields[12:16]) / os.sysconf("SC_CLK_TCK") for tree in trees]

    def resident_mib(self) -> float:
        """Without Postgres, whose shared buffers would be counted once for each backend."""
        own = replace(self, pids=self.pids[:1]) if self.database else self
        return sum(int(fields[22]) for fields in own.processes()) * os.sysconf("SC_PAGESIZE") / 2**20


def frame(message: object, flags: int = 0) -> bytes:
    body = json.dumps(message).encode()
    return struct.pack(">BI", flags, len(body)) + body


class Bench(contextlib.ExitStack):
    def __init__(self, directory: Path, binary: str, postgres: str) -> None:
        super().__init__()
        self.directory, self.binary, self.postgres = directory, binary, postgres
        names = ["PROVIDER_PORT", "OPA_PORT", "PLAIN_PORT", "CHECKED_PORT", "DAYTONA_PORT", "MODAL_PORT"]
        self.ports = dict(zip(names, self.free_ports(), strict=False))

    @staticmethod
    def free_ports(start: int = 31000) -> Iterator[int]:
        for port in range(start, 32000):
            with contextlib.suppress(OSError):
                socket.create_server(("127.0.0.1", port)).close()
                yield port

    def spawn(self, name: str, port: int, *command: str) -> int:
        log = self.enter_context((self.directory / f"{name}.out").open("w"))
        process = self.enter_context(subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log))
        self.callback(process.terminate)
        url = f"http://127.0.0.1:{port}/healthz"
        while process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                httpx.get(url, trust_env=False, timeout=120)
                return process.pid
            time.sleep(0.1)
        raise SystemExit(f"{name} did not start: {(self.directory / f'{name}.out').read_text()}")

    def nginx(self, name: str, workers: str, servers: str, port: str) -> int:
        text = (HERE / "nginx.conf").read_text().replace("SERVERS", servers)
        for key, value in (self.ports | {"NAME": name, "WORKERS": workers}).items():
            text = text.replace(key, str(value))
        (self.directory / f"{name}.conf").write_text(text)
        return self.spawn(
            name, self.ports[port], "nginx", "-p", str(self.directory), "-c", f"{name}.conf", "-e", "stderr"
        )

    def url(self, port: str) -> str:
        return f"http://127.0.0.1:{self.ports[port]}"

    def upstream(self) -> None:
        events = [{"start": {"pid": 1}}, {"data": {"stdout": "b2sK"}}, {"end": {"exited": True}}]
        (self.directory / "ran").write_bytes(b"".join(frame({"event": event}) for event in events) + frame({}, 2))
        (self.directory / "running").write_bytes(frame({"event": {"keepalive": {}}}) * 10_000)
        (self.directory / "big").write_bytes(bytes(BIG_MIB << 20))
        self.nginx("upstream", "1", UPSTREAM, "PROVIDER_PORT")

    def sandgate(
        self,
        name: str,
        agents: int,
        sandboxes: int,
        egress: bool = False,
        via: int | None = None,
        rules: str = "",
        settings: str = "",
        under: Sequence[str] = (),
    ) -> Stack:
        """With that many agents, one policy for each, and sandboxes. `via` is another port for Postgres."""
        with psycopg.connect(self.postgres, autocommit=True) as server:
            server.execute(f"CREATE DATABASE {name}")
            backend = server.info.backend_pid
            postmaster = int(Path(f"/proc/{backend}/stat").read_text().rpartition(")")[2].split()[1])
        database, port = f"{self.postgres.rsplit('/', 1)[0]}/{name}", next(self.free_ports(31100))
        (policies := self.directory / name).mkdir()
        (policies / "packs.toml").write_text('packs = ["default"]')
        rule = '@id("a{0}") forbid (principal == Agent::"spiffe://bench.test/agent/{0}", action, resource) '
        rule += 'when {{ context.auth == "x509" }};\n'
        (policies / "own.cedar").write_text("".join(rule.format(number) for number in range(agents)) + rules)
        if egress:
            (policies / "allowlists.toml").write_text(f'upstream.hosts = ["127.0.0.1:{self.ports["PROVIDER_PORT"]}"]')
            (policies / "network.cedar").write_text(
                '@id("upstream") permit (principal, action == Action::"connect", resource in Allowlist::"upstream");'
            )
        (self.directory / "key").write_text("k" * 32)
        upstream = self.url("PROVIDER_PORT")
        (self.directory / f"{name}.toml").write_text(f"""
            listen = "127.0.0.1:{port}"
            database = "{database}"
            keys.file = "key"
            identity.ca = {{ trust_domain = "bench.test", dir = "ca" }}
            policies.dir = "{name}"
            limits.calls_per_agent = 20000
            shutdown.grace = "1s"
            {settings}
            {f'egress.listen = "127.0.0.1:{next(self.free_ports(31200))}"' if egress else ""}
            [providers.e2b]
            api_url = "{upstream}"
            sandbox_url = "{upstream}"
            api_key.file = "key"
            accept_gaps = ["ports"]
            options.egress = "socks5"
        """)
        subprocess.run([*self.cli(name), "agents", "register", AGENT.format(0)], check=True, capture_output=True)
        with psycopg.connect(database) as store:
            store.execute(f"""INSERT INTO agents SELECT 'spiffe://bench.test/agent/' || n, 'active', '{{}}', NULL, 1, 0
                              FROM generate_series(1, {agents - 1}) n""")
            store.execute(f"""INSERT INTO sandboxes SELECT 'e2b', 's' || n, owner, false, json_build_object(
                                  'id', 's' || n, 'owner', owner, 'template', 'base', 'tags', '{{}}'::json, 'home', '/',
                                  'created', now(), 'allowed_hosts', '[]'::json), '', 1, 0
                              FROM generate_series(1, {sandboxes - 1}) n,
                                   concat('spiffe://bench.test/agent/', n % {agents}) owner""")
        config = (self.directory / f"{name}.toml").read_text()
        far = re.sub(r":\d+/", f":{via}/", database) if via else database
        (self.directory / f"{name}_served.toml").write_text(config.replace(database, far))
        pid = self.spawn(name, port, *under, *self.cli(f"{name}_served"), "serve")
        return self.another_agent(Stack(name, f"http://127.0.0.1:{port}", {}, [pid, postmaster], database), 0)

    def cli(self, name: str) -> list[str]:
        return [self.binary, "--config", str(self.directory / f"{name}.toml")]

    def another_agent(self, gateway: Stack, number: int) -> Stack:
        """The gateway as that agent calls it, with a sandbox of its own."""
        issue = [*self.cli(gateway.name), "agents", "token", AGENT.format(number), "--ttl", "1d"]
        token = subprocess.check_output(issue, text=True).strip()
        create = httpx.post(
            f"{gateway.url}/v2/sandboxes", json={"templateID": "base"}, headers={"X-API-Key": token}, trust_env=False
        )
        made = create.raise_for_status().json()
        headers = {"E2b-Sandbox-Id": made["sandboxID"], "X-Access-Token": made["envdAccessToken"]}
        return replace(gateway, headers=headers | {"Content-Type": "application/connect+json"}, token=token)

    def direct(self, gateway: Stack) -> Stack:
        return Stack("direct", self.url("PROVIDER_PORT"), gateway.headers, [])

    def plain_nginx(self, gateway: Stack) -> Stack:
        return Stack(
            "nginx", self.url("PLAIN_PORT"), gateway.headers, [self.nginx("plain", "auto", PLAIN, "PLAIN_PORT")]
        )

    def nginx_and_opa(self, gateway: Stack) -> Stack:
        bundle = json.loads((self.directory / "ca/bundle.json").read_text())
        keys = {"keys": [key | {"use": "sig"} for key in bundle["keys"] if "kid" in key]}
        data = {"keys": json.dumps(keys), "owners": {gateway.headers["E2b-Sandbox-Id"]: AGENT.format(0)}}
        (self.directory / "data.json").write_text(json.dumps(data))
        settings = [
            "decision_logs.console=true",
            "caching.inter_query_builtin_value_cache.named.io_jwt.max_num_entries=99",
        ]
        serve = ["opa", "run", "--server", "--skip-version-check", "--log-level=error"]
        serve += [f"--addr=127.0.0.1:{self.ports['OPA_PORT']}", *(f"--set={setting}" for setting in settings)]
        opa = self.spawn("opa", self.ports["OPA_PORT"], *serve, str(HERE / "policy.rego"), "data.json")
        nginx = self.nginx("checked", "auto", CHECKED, "CHECKED_PORT")
        headers = {name: value for name, value in gateway.headers.items() if name != "X-Access-Token"}
        headers |= {"X-API-Key": gateway.token, "X-Command": "-"}
        return Stack("nginx + OPA", self.url("CHECKED_PORT"), headers, [nginx, opa])
