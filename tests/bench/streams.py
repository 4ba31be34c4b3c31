"""Bulk bytes through the gateway and through its egress proxy, and many streams held open."""

import contextlib
import json
import re
import resource
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from load import wrk
from stacks import BIG_MIB, Bench, Stack, frame

# The gateway needs two descriptors for each.
STREAMS = min(10_000, (resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 200 - 1) * 100)
FILES = 48


def download_rate(stack: Stack, seconds: int) -> float:
    output = wrk(stack, seconds, 4, f"{stack.url}/files?path=/big")
    size, unit = re.findall(r"Transfer/sec:\s+([\d.]+)(\w)", output)[0]
    return float(size) * float(1024 ** ("BKMG".index(unit) - 2))


def curl_rate(url: str, *flags: str) -> float:
    """wrk cannot open a tunnel."""
    began, command = time.perf_counter(), ["curl", "-sSf", "-w", "%{stderr}%{size_download} ", *flags]
    done = subprocess.run([*command, f"{url}/files?[1-{FILES}]"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    if done.stderr.split() != [str(BIG_MIB << 20).encode()] * FILES:
        raise SystemExit(f"curl did not get the whole file: {done.stderr[:400]!r}")
    return FILES * BIG_MIB / (time.perf_counter() - began)


@contextlib.contextmanager
def held_open(stack: Stack, count: int, request_line: str, body: bytes = b"") -> Iterator[None]:
    """Calls whose replies have begun, and are then not read."""
    head = "".join(f"{name}: {value}\r\n" for name, value in stack.headers.items())
    request = f"{request_line} HTTP/1.1\r\nHost: gateway\r\n{head}Content-Length: {len(body)}\r\n\r\n"
    address = ("127.0.0.1", int(stack.url.rsplit(":", 1)[1]))
    with contextlib.ExitStack() as held:
        for _ in range(count // 100):
            batch = [held.enter_context(socket.create_connection(address, timeout=60)) for _ in range(100)]
            for stream in batch:
                stream.sendall(request.encode() + body)
            for stream in batch:
                if not (answer := stream.recv(4096)).startswith(b"HTTP/1.1 200") or b'{"error"' in answer:
                    raise SystemExit(f"a stream did not stay open: {answer[:400]!r}")
        yield


def compare(bench: Bench, _: Path, seconds: int, rounds: int) -> None:
    gateway = bench.sandgate("streams", 10, 10)
    before = gateway.resident_mib()
    with held_open(gateway, STREAMS, "POST /process.Process/Connect", frame({"process": {"pid": 1}})):
        each = (gateway.resident_mib() - before) * 1024 / STREAMS
    print(f"each of {STREAMS} open streams: {each:.0f} KiB (under 64)")

    gateway, nginx = bench.sandgate("downloads", 10, 10, egress=True), bench.plain_nginx(gateway)
    proxy = json.loads((bench.directory / "creates").read_text().splitlines()[-1])["network"]["egressProxy"]
    tunnel = ["--noproxy", "", "-p", "-x", proxy["address"], "-U", f"{proxy['username']}:{proxy['password']}"]
    downloads = statistics.median(download_rate(gateway, 2) / download_rate(nginx, 2) for _ in range(rounds))
    tunnels = statistics.median(
        curl_rate(bench.url("PROVIDER_PORT"), *tunnel) / curl_rate(nginx.url, "--noproxy", "*") for _ in range(rounds)
    )
    print(f"downloads against nginx: {downloads:.2f}x, and through CONNECT: {tunnels:.2f}x (0.9)")
