"""Beam's gRPC services, made of its SDK's own messages, and the store that takes uploads. It runs nothing."""

import contextlib
import hashlib
import itertools
import os
import shlex
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

from harness.internet import serving

from .base import CONTENT, EXIT_CODE, HIDDEN, OUTPUT, Driver, Seen, StandIn

# The SDK reads these as it is imported, and would otherwise look in the home directory and at Beam's own hosts.
OFFLINE = {"CONFIG_PATH": os.devnull, "GATEWAY_HOST": "127.0.0.1", "API_HOST": "127.0.0.1", "GRPC_VERBOSITY": "NONE"}


def sdk():
    with mock.patch.dict(os.environ, OFFLINE), mock.patch("sys.excepthook"):
        import beam
        import beta9.abstractions.base
        import beta9.clients.gateway
        import beta9.clients.image
        import beta9.clients.pod
        import beta9.clients.types
    return beam, beta9


class Cloud:
    def __init__(self, store):
        self.store, self.seen, self.beta9 = store, store.seen, sdk()[1]
        self.containers, self.objects, self.processes, self.pids = set(), {}, {}, itertools.count(1)
        self.has_store, self.uploaded, self.requests = True, b"", {}

    def service(self, call):
        import grpc

        service, method = call.method[1:].split("/")
        module = getattr(self.beta9.clients, service.split(".")[0])
        name = {"PutObjectStream": "PutObject", "SandboxUpdateTTL": "SandboxUpdateTtl"}.get(method, method)
        name = f"Pod{name}" if name.startswith("Sandbox") else name

        def handle(requests, _):
            request = getattr(module, f"{name}Request")().parse(next(requests))
            assert not request._unknown_fields, f"{method} has a field that Beam's proto lacks"
            self.requests[method] = request
            self.seen.append(Seen("POST", method, {}, str(call.invocation_metadata), repr(request).encode()))
            yield bytes(getattr(module, f"{name}Response")(**self.answer(method, request)))

        return grpc.stream_stream_rpc_method_handler(handle)

    def answer(self, method, request):
        made, ok, types = uuid.uuid4().hex, {"ok": True}, self.beta9.clients.types
        match method:
            case "VerifyImageBuild":
                exists = not request.python_packages
                return {"image_id": request.image_id or f"image-{request.python_version}", "exists": exists}
            case "HeadObject":
                found = self.objects.get(request.hash, "")
                return ok | {"exists": bool(found), "object_id": found, "use_workspace_storage": self.has_store}
            case "CreateObject":
                url = f"http://127.0.0.1:{self.store.server_port}/{HIDDEN}"
                return ok | {"object_id": self.objects.setdefault(request.hash, made), "presigned_url": url}
            case "PutObjectStream":
                return ok | {"object_id": self.objects.setdefault(request.hash, made)}
            case "GetOrCreateStub":
                return ok | {"stub_id": f"stub-{made}"}
            case "CreatePod":
                self.containers.add(f"sandbox-{made}")
                return ok | {"container_id": f"sandbox-{made}"}
            case "ListContainers":
                return ok | {"containers": [types.Container(container_id=one) for one in self.containers]}
            case "StopContainer":
                self.containers.remove(request.container_id)
            case "SandboxExec":
                pid, program = next(self.pids), shlex.split(request.command)[0]
                digest = hashlib.sha256(self.uploaded).hexdigest()
                code, output = {"sha256sum": (0, digest), "mv": (0, "")}.get(program, (EXIT_CODE, OUTPUT))
                self.processes[pid] = SimpleNamespace(code=code, output=[output])
                return ok | {"pid": pid} | ({"done": True, "exit_code": code, "stdout": output} if request.wait else {})
            case "SandboxStatus":
                return ok | {"exit_code": self.processes[request.pid].code}
            case "SandboxStdout":
                return ok | {"stdout": (self.processes[request.pid].output or [""]).pop()}
            case "SandboxListProcesses":
                return ok | {"processes": [types.ProcessInfo(pid=1, cmd="tail", env=[f"BETA9_TOKEN={HIDDEN}"])]}
            case "SandboxUploadFile":
                self.uploaded = request.data
            case "SandboxDownloadFile":
                return ok | {"data": CONTENT.encode()}
            case "SandboxCreateImageFromFilesystem":
                return ok | {"image_id": made}
        return ok


class Beam(Driver):
    kind = "beam"
    account = {"accept_gaps": ["token", "network"]}

    def __init__(self, url, token):
        import grpc

        self.beam, self.beta9 = sdk()
        errors = self.beam.SandboxConnectionError, self.beam.SandboxProcessError, self.beam.SandboxFileSystemError
        self.refusal = *errors, grpc.RpcError
        host, port = url.removeprefix("http://").split(":")
        env = OFFLINE | {"BEAM_TOKEN": token, "BETA9_GATEWAY_HOST": host, "BETA9_GATEWAY_PORT": port}
        with mock.patch.dict(os.environ, env):
            self.beta9.config.set_settings()
            self.context = self.beta9.config.get_config_context()
        self.channel = self.beta9.channel.get_channel(self.context)

    def close(self):
        self.channel.close()

    def sandbox(self, **options):
        # The SDK has one channel for the whole process.
        self.beta9.abstractions.base.set_channel(self.channel)
        sandbox = self.beam.Sandbox(**{"image": self.beam.Image(python_version="python3.11")} | options)
        sandbox.config_context = self.context
        return sandbox

    def instance(self, box):
        self.beta9.abstractions.base.set_channel(self.channel)
        return self.beam.SandboxInstance(container_id=box, stub_id="")

    def create(self, **options):
        return self.sandbox(**options).create().container_id

    def run(self, box, line):
        process = self.instance(box).process.exec("sh", "-c", line)
        return process.wait(), process.stdout.read() + process.stderr.read()

    def write(self, box, path, text):
        self.instance(box).fs.write_text(path, text)

    def read(self, box, path):
        return self.instance(box).fs.read_text(path)

    def visible(self):
        gateway = self.beta9.clients.gateway
        listed = gateway.GatewayServiceStub(self.channel).list_containers(gateway.ListContainersRequest())
        return [container.container_id for container in listed.containers]

    def delete(self, box):
        assert self.instance(box).terminate()

    @staticmethod
    def only_prepares(seen):
        # After a refused upload, the SDK deletes the temporary file that it would have made.
        return seen.path == "SandboxDeleteFile" and b".beta9-" in seen.body

    @classmethod
    @contextlib.contextmanager
    def provider(cls, directory):
        import grpc

        with serving(StandIn, answer=lambda *_: {}, state={}) as store, ThreadPoolExecutor(4) as threads:
            cloud = Cloud(store)
            server = grpc.server(threads, [cloud])
            url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
            cloud.account = {"api_url": url, "api_key": {"file": "provider.key"}} | cls.account
            server.start()
            try:
                yield cloud
            finally:
                server.stop(0).wait()
