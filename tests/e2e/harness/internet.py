"""What a sandbox might want from the network: one server on loopback, under several names, with and without TLS."""

import base64
import contextlib
import gzip
import http.server
import io
import json
import select
import socket
import socketserver
import ssl
import subprocess
import tarfile
import threading
import time
import zipfile
from types import SimpleNamespace

import local_provider

from .gateway import Gateway, free_port, merged

NAMES = ["files.test", "index.test", "code.test", "api.test", "unlisted.test"]


def wheel():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("tiny.py", "print('from the index')")
        archive.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        archive.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("tiny-1.0.dist-info/RECORD", "")
    return data.getvalue()


def npm_tarball():
    manifest = b'{"name": "@scope/tiny", "version": "1.0.0"}'
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        (entry := tarfile.TarInfo("package/package.json")).size = len(manifest)
        archive.addfile(entry, io.BytesIO(manifest))
    return data.getvalue()


class Site(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(SimpleNamespace(method=self.command, path=self.path, headers=self.headers))
        if self.path.startswith("/repo.git/"):
            return self.git(body)
        if self.path == "/drip":
            return self.drip()
        given = self.headers.get("Authorization", "")
        version = {
            "name": "@scope/tiny",
            "version": "1.0.0",
            "dist": {"tarball": f"https://{self.headers['Host']}/t.tgz"},
        }
        package = {"name": "@scope/tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
        pages = {
            "/simple/tiny/": lambda: b'<a href="/tiny-1.0-py3-none-any.whl">tiny</a>',
            "/tiny-1.0-py3-none-any.whl": wheel,
            "/@scope%2ftiny": lambda: json.dumps(package).encode(),
            "/t.tgz": npm_tarball,
            "/echo": lambda: f"{given} {base64.b64encode(given.encode()).decode()}".encode(),
            "/zipped": lambda: gzip.compress(given.encode()),
        }
        headers = {"Content-Type": "text/html", "X-Echo": given} | (
            {"Content-Encoding": "gzip"} if self.path == "/zipped" else {}
        )
        self.answer(pages.get(self.path, lambda: b"hello")(), headers)

    do_POST = do_GET

    def answer(self, body, headers):
        self.send_response(200)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def git(self, body):
        path, _, query = self.path.partition("?")
        env = {
            "GIT_PROJECT_ROOT": self.server.root,
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "anyone",
            "PATH_INFO": path,
        }
        env |= {
            "QUERY_STRING": query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        head, _, body = subprocess.check_output(["git", "http-backend"], input=body, env=env).partition(b"\r\n\r\n")
        self.answer(body, dict(line.split(": ", 1) for line in head.decode().splitlines()))

    def drip(self):
        self.close_connection = True
        with contextlib.suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1000\r\n\r\n")
            for _ in range(1000):
                self.wfile.write(b".")
                time.sleep(0.1)

    def log_message(self, *_):
        pass


class CorporateProxy(socketserver.StreamRequestHandler):
    """Tunnels to loopback, whatever name it is asked for."""

    def handle(self):
        head = b"".join(iter(self.rfile.readline, b"\r\n")).decode()
        self.server.seen.append(head)
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", int(head.split()[1].rsplit(":")[-1]))) as far,
        ):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {self.connection: far, far: self.connection}
            while data := (source := select.select(other, [], [])[0][0]).recv(65536):
                other[source].sendall(data)


@contextlib.contextmanager
def serving(handler, tls=None, **attributes):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.__dict__ |= {"seen": [], "handle_error": lambda *_: None} | attributes
        if tls:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(tls / "svid.pem", tls / "svid.key")
            server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@contextlib.contextmanager
def world(directory, policies, **settings):
    """A gateway with an egress proxy, a provider whose sandboxes reach only that, and the servers beyond it.

    `policies` makes the policy files from the two servers' ports.
    """
    listen, proxy = (f"127.0.0.1:{free_port()}" for _ in range(2))
    urls = {"e2b": f"http://{listen}", "daytona": f"http://{listen}/daytona", "modal": f"http://{listen}"}
    egress = {"listen": proxy, "address": proxy, "ca_dir": "egress-ca", "sandbox_ca_file": "/etc/sandgate/ca.pem"}
    usual = {
        "egress": egress | {"hosts": dict.fromkeys(NAMES, "127.0.0.1")},
        "upstream": {"ca_file": "site/bundle.pem"},
    }
    gateway = Gateway(directory, SimpleNamespace(urls=urls), **merged(usual, settings))
    gateway.cli(
        "agents", "cert", "spiffe://corp.test/site", *(f"--host={name}" for name in NAMES), "--out", directory / "site"
    )
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-C", directory / "repo.git"]
    subprocess.run(["git", "init", "-q", directory / "repo.git"], check=True)
    subprocess.run([*git, "commit", "-qm", "first commit", "--allow-empty"], check=True)
    with serving(Site, root=directory) as plain, serving(Site, directory / "site", root=directory) as secure:
        for name, text in policies(plain.server_port, secure.server_port).items():
            (directory / "policies" / name).write_text(text)
        flags = ["--listen", listen, "--egress-proxy", proxy, "--ca-bundle", directory / "egress-ca/sandbox-ca.pem"]
        with gateway, local_provider.running(directory, *flags) as provider:
            gateway.provider = provider
            yield SimpleNamespace(gateway=gateway, provider=provider, plain=plain, secure=secure, proxy=proxy)


@contextlib.contextmanager
def guarded(directory):
    """A gateway with the default packs and an enforcing guard, before a provider whose sandboxes can ask it."""
    with world(directory, lambda *_: {}, guard={"mode": "enforce"}) as net:
        yield net.gateway
