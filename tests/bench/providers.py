"""Daytona's and Modal's execs beside E2B's, through one gateway."""

import base64
import json
import statistics
import struct
import uuid
from dataclasses import replace
from pathlib import Path

import httpx
import psycopg
from load import CONNECTIONS, execs, report
from stacks import Bench, Stack

DAYTONA_SANDBOX = str(uuid.UUID(int=1))
# In each round, load.lua never waits for about 200 of Modal's execs, and some calls are under way at the end.
UNFINISHED = 400
CLAIMS = base64.urlsafe_b64encode(b'{"exp":9999999999}').decode()
# Modal's upstream speaks HTTP/2. Each of its replies is a file that is named for the method.
UPSTREAM = """server {
    listen 127.0.0.1:DAYTONA_PORT; default_type application/json;
    location = /sandbox { return 200 '{"id":"SANDBOX","name":"s","state":"started"}'; }
    location ~ /process/execute$ { return 200 '{"exitCode":0,"result":"ok"}'; }
}
server {
    listen 127.0.0.1:MODAL_PORT http2; root .; default_type application/grpc; types {}
    location ~ ^/modal\\..*/(\\w+)$ { error_page 405 =200 /replies/$1; try_files /replies/$1 =404; }
    location /replies/ { add_trailer grpc-status 0; }
}""".replace("SANDBOX", DAYTONA_SANDBOX)
ACCOUNTS = """
[providers.daytona]
api_url = "{daytona}"
sandbox_url = "{daytona}"
api_key.file = "key"
accept_gaps = ["ports", "dns", "network"]
[providers.modal]
api_url = "{modal}"
api_key_id = "ak-bench"
api_key.file = "key"
accept_gaps = ["ports", "dns"]
"""


def field(tag: int, value: str | bytes) -> bytes:
    """A protobuf field of under 128 bytes."""
    data = value.encode() if isinstance(value, str) else value
    return bytes([tag << 3 | 2, len(data)]) + data


def grpc(message: bytes) -> bytes:
    return struct.pack(">BI", 0, len(message)) + message


def daytona(gateway: Stack) -> Stack:
    headers = {"Authorization": f"Bearer {gateway.token}", "Content-Type": "application/json"}
    url = f"{gateway.url}/daytona/v0"
    httpx.post(f"{url}/sandbox", json={"snapshot": "base"}, headers=headers, trust_env=False).raise_for_status()
    return replace(gateway, url=f"{url}/toolbox/{DAYTONA_SANDBOX}/process/execute", headers=headers, wire="daytona")


def modal(gateway: Stack) -> Stack:
    kind = {"Content-Type": "application/grpc"}
    made = httpx.post(
        f"{gateway.url}/modal.client.ModalClient/SandboxCreateV2",
        content=grpc(field(1, "ap-1") + field(2, field(3, "im-1"))),
        headers=kind | {"x-modal-token-secret": gateway.token},
        trust_env=False,
    )
    if b"eyJ" not in made.content:
        raise SystemExit(f"no Modal sandbox was made: {made.headers.get('grpc-message')}")
    # The token is followed by the next field's tag, which is a control character.
    token = made.content[made.content.index(b"eyJ") :].split(b"\x12")[0].decode()
    return replace(gateway, headers=kind | {"Authorization": f"Bearer {token}"}, wire="modal")


def compare(bench: Bench, commands: Path, seconds: int, rounds: int) -> None:
    urls, jwt = {name: bench.url(f"{name.upper()}_PORT") for name in ("daytona", "modal")}, f"e30.{CLAIMS}.c2ln"
    replies = {
        "AuthTokenGet": field(1, jwt),
        "SandboxCreateV2": field(1, "sb-1") + field(3, "ta-1") + field(5, field(1, jwt) + field(2, urls["modal"])),
        "TaskExecStart": b"",
        "TaskExecWait": bytes([1 << 3, 0]),
    }
    (bench.directory / "replies").mkdir()
    for method, reply in replies.items():
        (bench.directory / "replies" / method).write_bytes(grpc(reply))
    bench.nginx("others", "1", UPSTREAM, "DAYTONA_PORT")
    e2b = bench.sandgate("providers", 10, 10, settings=ACCOUNTS.format(**urls))
    stacks = {"e2b": e2b, "daytona": daytona(e2b), "modal": modal(e2b)}

    runs = [{name: execs(it, commands, seconds, CONNECTIONS) for name, it in stacks.items()} for _ in range(rounds)]
    rates = {name: [run[name]["rate"] for run in runs] for name in stacks}
    with psycopg.connect(e2b.database) as store:
        failed = "SELECT body FROM audit_records WHERE kind = 'outcome' AND body::json ->> 'status' <> '200'"
        allowed = "SELECT provider, count(*) FROM audit_records WHERE action = 'exec' AND decision = 'allow' GROUP BY 1"
        failures = [body for (body,) in store.execute(failed) if json.loads(body).get("sandbox") is None]
        counts: dict[str, int] = dict(store.execute(allowed).fetchall())
        # Modal's errors come with the status 200, so only an exit code shows that an exec went through.
        exited = """SELECT d.provider, count(DISTINCT id) FROM audit_records d JOIN audit_records o USING (id)
                    WHERE d.action = 'exec' AND o.kind = 'outcome' AND o.body::json ->> 'exit_code' = '0' GROUP BY 1"""
        exits: dict[str, int] = dict(store.execute(exited).fetchall())
    for name in stacks:
        calls = sum(run[name]["calls"] for run in runs)
        print(f"{name}: {statistics.median(rates[name]):.0f} calls/s, {counts.get(name, 0)} execs in {calls:.0f} calls")
        if (missing := counts.get(name, 0) - exits.get(name, 0)) > rounds * UNFINISHED:
            raise SystemExit(f"{missing} of {name}'s execs have no exit code")
    if failures:
        raise SystemExit(f"{len(failures)} calls failed, such as {failures[0]}")
    report("Daytona's execs against E2B's", rates["daytona"], rates["e2b"], "0.7")
    report("Modal's calls against E2B's", rates["modal"], rates["e2b"], "0.7")
    report("Modal's execs, of two calls each, against E2B's", [it / 2 for it in rates["modal"]], rates["e2b"], "0.7")
