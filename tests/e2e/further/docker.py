"""Docker's SDK and command line, and a real engine behind a recorder."""

import contextlib
import http.client
import io
import json
import os
import socket
import subprocess
import tarfile
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from urllib.parse import parse_qsl, urlsplit

import docker
from harness.docker_engine import IMAGE, engine
from harness.relay import accepting

from .base import Driver, Seen


class Docker(Driver):
    kind, refusal, store = "docker", docker.errors.APIError, "postgres"
    account = {"accept_gaps": ["network"]}

    def __init__(self, url, token):
        self.config = tempfile.TemporaryDirectory()
        headers = {"HttpHeaders": {"Authorization": f"Bearer {token}"}}
        Path(self.config.name, "config.json").write_text(json.dumps(headers))
        self.env = {"DOCKER_HOST": f"{url.replace('http', 'tcp')}/providers/docker", "DOCKER_CONFIG": self.config.name}
        with mock.patch.dict(os.environ, self.env):
            self.client = docker.from_env(environment=self.env)
        self.containers = self.client.containers

    def close(self):
        self.client.close()
        self.config.cleanup()

    def cli(self, *arguments, **options):
        """The `docker` command's exit code, output and errors."""
        env = {"PATH": os.environ["PATH"]} | self.env
        done = subprocess.run(["docker", *arguments], env=env, capture_output=True, text=True, timeout=60, **options)
        return done.returncode, done.stdout, done.stderr

    def create(self, image=IMAGE, **options):
        return self.containers.run(image, detach=True, **options).id

    def container(self, box):
        """With no call to look it up."""
        return self.containers.prepare_model({"Id": box})

    def run(self, box, line):
        code, output = self.container(box).exec_run(["sh", "-c", line])
        return code, output.decode()

    def write(self, box, path, text):
        directory, name = path.rsplit("/", 1)
        self.container(box).put_archive(directory, packed({name: text}))

    def read(self, box, path):
        (text,) = unpacked(b"".join(self.container(box).get_archive(path)[0])).values()
        return text

    def visible(self):
        return [container.id for container in self.containers.list()]

    def delete(self, box):
        self.container(box).remove(force=True)

    @classmethod
    @contextlib.contextmanager
    def provider(cls, directory):
        """Also has `engine`, and the recorder's `socket`."""
        provider = SimpleNamespace(engine=engine(), seen=[], socket=str(directory / "engine.sock"))
        provider.account = {"api_url": f"unix://{provider.socket}", "api_key": {"file": "provider.key"}} | cls.account
        listener = socket.create_server(provider.socket, family=socket.AF_UNIX)
        others = provider.engine.containers()
        with accepting(listener, lambda gateway: record(gateway, provider.engine.socket, provider.seen)):
            yield provider
        # Each container holds two copies of its image in memory.
        for container in provider.engine.containers() - others:
            provider.engine.client.api.remove_container(container, force=True)


def record(gateway, engine_socket, seen):
    """Passes one connection to the engine unchanged, and keeps its requests and any input that follows an upgrade."""
    with connect(engine_socket) as server, gateway.makefile("rb") as incoming:
        replies = threading.Thread(target=copy_replies, args=[server, gateway], daemon=True)
        replies.start()
        while request_line := incoming.readline():
            method, target, _ = request_line.decode().split()
            head = b"".join(iter(incoming.readline, b"\r\n")) + b"\r\n"
            headers, url = http.client.parse_headers(io.BytesIO(head)), urlsplit(target)
            body, as_sent = read_body(incoming, headers)
            seen.append(Seen(method, url.path, dict(parse_qsl(url.query)), headers, body))
            server.sendall(request_line + head + as_sent)
            while "Upgrade" in headers and (data := incoming.read1()):
                seen.append(Seen("INPUT", "", {}, "", data))
                server.sendall(data)
        server.shutdown(socket.SHUT_WR)
        replies.join()


def connect(path):
    server = socket.socket(socket.AF_UNIX)
    server.connect(str(path))
    return server


def copy_replies(server, gateway):
    with contextlib.suppress(OSError):
        while data := server.recv(1 << 16):
            gateway.sendall(data)
        gateway.shutdown(socket.SHUT_WR)


def read_body(incoming, headers):
    """The body, and the same with its chunks' framing."""
    body = as_sent = incoming.read(int(headers.get("Content-Length", 0)))
    while "Transfer-Encoding" in headers and (size := incoming.readline()):
        chunk = incoming.read(int(size, 16) + 2)
        body += chunk[:-2]
        as_sent += size + chunk
        if len(chunk) == 2:
            break
    return body, as_sent


def packed(files, mode="w"):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode=mode) as tar:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.uid = len(text), 1000
            tar.addfile(entry, io.BytesIO(text.encode()))
    return archive.getvalue()


def unpacked(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {entry.name: tar.extractfile(entry).read().decode() for entry in tar if entry.isfile()}
