"""A real Docker Engine in namespaces of its own. It touches neither this machine's network nor any other engine."""

import atexit
import contextlib
import ctypes
import functools
import json
import os
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import docker
import pytest
from local_provider import eventually

from .docker_image import write_tree
from .gateway import free_port
from .relay import accepting, relay

NEEDS_ROOT = "the tests on a real Docker Engine need root"
IMAGE = "debian"
# A container's first process ignores SIGTERM unless it has a handler, and each stop would wait ten seconds.
IDLE = ["sh", "-c", "trap exit TERM; sleep infinity & wait"]
# An internal network, and the engine's own address on it.
NETWORK, HOST_ADDRESS = "sandboxes", "198.18.0.1"
# The conformance suite checks that no agent is told this name.
DATA_ROOT = "/run/never-for-agents"
CLONE_NEWNET = 0x40000000
# The engine's state is in memory that only its mount namespace sees, and ends with it.
START = f"""
mount -t tmpfs tmpfs /run
if [ -d /etc/docker ]; then mount -t tmpfs tmpfs /etc/docker; fi
ip link set lo up
exec dockerd --host "unix://$0" --data-root {DATA_ROOT} --storage-driver vfs --iptables=false
"""


@functools.cache
def engine():
    """This process's engine, started on first use."""
    if os.geteuid() != 0:
        assert os.environ.get("CI") != "true", f"{NEEDS_ROOT}, and CI may not leave them out: run tests/run as root"
        pytest.skip(NEEDS_ROOT)
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return Engine(stack)


class Engine:
    """`client` is Docker's SDK with no gateway in between, for setting a scene and for seeing what really happened."""

    def __init__(self, stack):
        env = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
        assert shutil.which("dockerd", path=env["PATH"]), "this test needs dockerd: apt-get install docker.io"
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sandgate-docker.")))
        self.socket, self.log_file, self.tree = (directory / name for name in ["engine.sock", "log", "tree.tar"])
        apart = "setpriv --pdeathsig KILL unshare --net --mount --pid --fork --mount-proc --kill-child".split()
        with self.log_file.open("w") as log:
            self.process = subprocess.Popen([*apart, "sh", "-ec", START, self.socket], stdout=log, stderr=log, env=env)
        stack.callback(self.stop)
        write_tree(self.tree)
        self.client = eventually(self.connect)
        self.add_image(IMAGE)
        addresses = docker.types.IPAMPool(subnet="198.18.0.0/24", gateway=HOST_ADDRESS)
        self.client.networks.create(NETWORK, internal=True, ipam=docker.types.IPAMConfig(pool_configs=[addresses]))

    def connect(self):
        assert self.process.poll() is None, self.log_file.read_text()
        with contextlib.suppress(docker.errors.DockerException):
            return docker.DockerClient(f"unix://{self.socket}", version="auto")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def add_image(self, name, *instructions):
        """The usual tree, with these Dockerfile instructions."""
        changes = ["ENV PATH=/usr/bin", f"CMD {json.dumps(IDLE)}", *instructions]
        self.client.api.import_image_from_data(self.tree.read_bytes(), repository=name, changes=changes)

    def containers(self):
        return {container["Id"] for container in self.client.api.containers(all=True)}

    def listen(self, address, port=0):
        """A listening socket in the engine's network namespace."""

        def inside():
            with open(f"/proc/{self.process.pid}/ns/net") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
            return socket.create_server((address, port))

        # Only the calling thread changes namespace, and this one ends here.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()

    @contextlib.contextmanager
    def egress(self):
        """Gives `[egress]` settings for a proxy on this machine's loopback that containers on NETWORK can reach."""
        proxy = ("127.0.0.1", free_port())
        listener = self.listen(HOST_ADDRESS)
        with accepting(listener, lambda container: relay(container, socket.create_connection(proxy))):
            yield {"listen": f"127.0.0.1:{proxy[1]}", "address": f"{HOST_ADDRESS}:{listener.getsockname()[1]}"}
