"""S3-compatible storage: a real SeaweedFS on loopback."""

import contextlib
import json
import subprocess

import httpx
from local_provider import eventually

from .gateway import free_port

ACCESS_KEY, SECRET_KEY = "archivist", "storage-secret-key"


@contextlib.contextmanager
def seaweedfs(directory):
    """Gives the URL of its S3 API, which has one bucket, `logs`."""
    key = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
    identity = {"name": "sandgate", "credentials": [key], "actions": ["Admin", "Read", "Write", "List"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ["master", "volume", "filer", "s3"]
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ["", ".grpc"]}
    options = ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": directory, "s3.config": directory / "s3.json"}
    options |= {"master.telemetry": "false", "s3.port.iceberg": 0, "master.volumeSizeLimitMB": 16, "volume.max": 32}
    command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    s3, files = f"http://127.0.0.1:{ports['s3.port']}", f"http://127.0.0.1:{ports['filer.port']}/buckets/logs"

    def is_ready():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(s3, trust_env=False) and httpx.post(f"{files}/", trust_env=False).is_success

    with (directory / "log").open("w") as log, subprocess.Popen(command, cwd=directory, stderr=log) as server:
        try:
            eventually(is_ready)
            yield s3
        finally:
            server.kill()
