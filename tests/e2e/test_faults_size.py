"""Inputs that are too large or too many. Each ends in an answer, and other agents are served meanwhile."""

import collections
import hashlib
import http.server
import json
import os
import pty
import resource
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psycopg
from harness import free_port
from harness.faults import frame, rigged
from harness.internet import serving
from local_provider import eventually

MIB = 1 << 20


def start(line, **process):
    return frame({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", line]} | process, "stdin": False})


def send(rig, body):
    headers = rig.headers | {"Content-Type": "application/connect+json"}
    url = f"{rig.gateways[0].url}/process.Process/Start"
    return httpx.post(url, content=body, headers=headers, timeout=100, trust_env=False, verify=False).text


def test_two_hundred_of_the_largest_requests_stay_under_512_mib(tmp_path, upstream):
    largest = {
        "over 2 MiB": start("echo " + "a" * (8 * MIB - 200)),
        "over 65536 words": start("echo" + " a" * (MIB - 10)),
        "over 100000 values": start("true", envs={f"A{number}": "" for number in range(400_000)}),
        '"pid"': start("a=aaaa;" + "a=$a$a;" * 30 + "echo $a #" + "a" * (2 * MIB - 300)),
        '"end"': start("cat <<'END' > file\n" + "some text\n" * 200_000 + "END\necho fine"),
    }
    with rigged(tmp_path, upstream) as rig, ThreadPoolExecutor(200) as pool:
        [gateway] = rig.gateways
        for expected, body in largest.items():
            assert expected in send(rig, body)
        replies = [pool.submit(send, rig, body) for body in list(largest.values()) * 40]
        with gateway.http(gateway.agent()) as other:
            while not all(reply.done() for reply in replies):
                assert "does not know the route" in other.post("/nowhere").text
        kinds = [*largest, "too many large requests"]
        ends = collections.Counter(next((kind for kind in kinds if kind in it.result()), it.result()) for it in replies)
        print(f"Peak: {gateway.resident_mib('VmHWM'):.0f} MiB", ends)
        assert set(ends) <= set(kinds) and gateway.resident_mib("VmHWM") < 512

        line = "echo " + "a" * (8 * MIB - 200)
        [(stored,)] = gateway.sql("SELECT body FROM audit_records WHERE action = 'exec' ORDER BY time LIMIT 1")
        assert f"[{len(line)} bytes, SHA-256 {hashlib.sha256(line.encode()).hexdigest()}]" in stored
        assert len(stored) < 10_000 and gateway.run("audit", "verify").returncode == 0


class FussySiem(http.server.BaseHTTPRequestHandler):
    """Takes no request over 100 KiB, and none that holds one of its `banned` words."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status = 413 if len(body) > 100 << 10 else 400 if self.server.banned in body else 200
        self.server.seen += [json.loads(line) for line in body.splitlines() if status == 200]
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_a_record_that_the_siem_rejects_holds_up_no_other_and_none_is_lost(tmp_path, upstream):
    with serving(FussySiem, banned=b"{") as siem:
        port, forward = free_port(), {"forward": {"url": f"http://127.0.0.1:{siem.server_port}"}}
        with rigged(tmp_path, upstream, audit=forward, telemetry={"listen": f"127.0.0.1:{port}"}) as rig:
            [gateway] = rig.gateways
            for line in ["echo first", "echo " + "a" * 200_000, "echo poison", "echo last"]:
                send(rig, start(line))

            def metric(name):
                lines = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text.splitlines()
                return sum(float(line.split()[-1]) for line in lines if line.startswith(name) and "SIEM" in line)

            eventually(lambda: "it rejects every form" in gateway.log() and metric("sandgate_job_overdue_seconds") > 2)
            siem.banned = b"poison"
            ids = [call["id"] for call in gateway.calls(action="exec")]
            eventually(lambda: set(ids) <= {call["id"] for call in siem.seen})
            got = {call["id"]: call["summary"][:8] for call in siem.seen}
            assert [got[each] for each in ids] == ["echo fir", "echo aaa", "see `san", "echo las"]


def test_idle_connections_with_no_credential_leave_descriptors_for_agents(tmp_path, upstream):
    port = free_port()
    with rigged(tmp_path, upstream, telemetry={"listen": f"127.0.0.1:{port}"}) as rig:
        [gateway] = rig.gateways
        resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE, (256, 256))
        with gateway.http(gateway.agent()) as agent:
            stream, idle = agent.post("/nowhere").extensions["network_stream"], []
            for each in [port, gateway.port] * 200:
                idle.append(socket.create_connection(("127.0.0.1", each), timeout=30))
                idle[-1].sendall(b"GET /healthz HTTP/1.1\r\nhost: a\r\n\r\n")
                assert b"200 OK" in idle[-1].recv(999)
            assert '"end"' in send(rig, start("echo fine"))
            assert agent.post("/nowhere").extensions["network_stream"] is stream
        [each.close() for each in idle]


def test_a_long_command_shows_progress_on_a_terminal(tmp_path, upstream):
    with rigged(tmp_path, upstream) as rig:
        [gateway] = rig.gateways
        with psycopg.connect(gateway.postgres.url) as lock:
            lock.execute("LOCK audit_checkpoints")
            screen, terminal = pty.openpty()
            command = [os.environ["SANDGATE_BIN"], "--config", gateway.config, "audit", "verify"]
            verifying = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, text=True)
            shown = b""
            while b"\rVerifying: " not in shown:
                shown += os.read(screen, 999)
        assert verifying.communicate()[0].startswith("The log is whole")
