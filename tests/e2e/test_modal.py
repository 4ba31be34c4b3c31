"""What is particular to governing Modal. Ordinary work is in test_modal_sdk.py."""

import re
import subprocess
import sys
import uuid
from urllib.parse import unquote

import httpx
import modal
import pytest
from harness import Gateway
from harness.drivers import Modal, modal_client
from local_provider import JS, KEY
from modal.exception import PermissionDeniedError
from modal_proto import api_pb2 as api
from modal_proto import task_command_router_pb2 as router

CONTROL, ROUTER = "modal.client.ModalClient", "modal.task_command_router.TaskCommandRouter"
POLICIES = {
    "own.cedar": """
        @id("no-blocked") forbid (principal, action == Action::"exec", resource) when { context.program == "blocked" };
        @id("no-debug")
        forbid (principal, action == Action::"exec", resource) when { context.env_names.contains("DEBUG") };
        @id("no-9000") forbid (principal, action == Action::"exposePort", resource) when { context.port == 9000 };
        @id("listed")
        permit (principal in Group::"listed", action == Action::"connect", resource in Allowlist::"listed");
    """,
    "allowlists.toml": 'listed.hosts = ["a.test", "b.test", "192.0.2.0/24"]',
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, upstream):
    with Gateway(tmp_path_factory.mktemp("gateway"), upstream, policies=POLICIES) as gateway:
        yield gateway


class Wire:
    """Calls as the SDK would not make them. Each gives the status's message, and the reply's bytes."""

    def __init__(self, gateway, agent):
        self.client = httpx.Client(base_url=gateway.url, http1=False, http2=True)
        self.headers = {"content-type": "application/grpc", "x-modal-token-secret": agent.token}

    def call(self, method, message, service=CONTROL):
        data = message if isinstance(message, bytes) else message.SerializeToString()
        framed = len(data).to_bytes(5, "big") + data
        reply = self.client.post(f"/{service}/{method}", content=framed, headers=self.headers)
        return unquote(reply.headers.get("grpc-message", "")), reply.content[5:]

    def create(self):
        self.made = api.SandboxCreateV2Response.FromString(self.call("SandboxCreateV2", b"")[1])
        self.headers["authorization"] = f"Bearer {self.made.command_router_access.jwt}"
        return self.made

    def task(self, method, **fields):
        return self.call(method, getattr(router, f"{method}Request")(task_id=self.made.task_id, **fields), ROUTER)


@pytest.fixture
def wire(gateway, agent):
    wire = Wire(gateway, agent)
    with wire.client:
        yield wire


def create(*entrypoint, **options):
    client = modal_client()
    app = modal.App.lookup("tests", create_if_missing=True, client=client)
    return modal.Sandbox.create(*entrypoint, app=app, client=client, **options)


def test_no_reply_holds_a_real_token_or_address(gateway, upstream, wire):
    made = wire.create()
    replies = [made.SerializeToString(), wire.call("AuthTokenGet", b"")[1]]
    for fields in [{"sandbox_id": made.sandbox_id}, {"task_id": made.task_id}]:
        replies.append(
            wire.call("SandboxGetCommandRouterAccess", api.SandboxGetCommandRouterAccessRequest(**fields))[1]
        )
    replies.append(
        wire.call("TaskGetCommandRouterAccess", api.TaskGetCommandRouterAccessRequest(task_id=made.task_id))[1]
    )
    assert all(replies) and made.command_router_access.url == gateway.url
    for real in [KEY, "sandboxtoken", "e30.", upstream.urls["modal"]]:
        assert real not in repr(replies) + gateway.stored_text()

    other = api.SandboxCreateV2Response.FromString(wire.call("SandboxCreateV2", b"")[1])
    start = router.TaskExecStartRequest(task_id=other.task_id, exec_id="1", command_args=["true"])
    assert "is not that of a sandbox" in wire.call("TaskExecStart", start, ROUTER)[0]


@pytest.mark.parametrize("is_v2", ["1", "0"])
def test_all_that_a_create_runs_or_opens_is_decided(upstream, agent, monkeypatch, is_v2):
    monkeypatch.setenv("MODAL_SANDBOX_V2", is_v2)
    before = len(upstream.journal())
    for entrypoint, options, cause in [
        (["sh", "-c", "blocked"], {}, "no-blocked"),
        (["true"], {"env": {"DEBUG": "1"}}, "no-debug"),
        ([], {"readiness_probe": modal.Probe.with_exec("blocked")}, "no-blocked"),
        ([], {"encrypted_ports": [9000]}, "no-9000"),
        ([], {"include_oidc_identity_token": True}, "create with include_oidc_identity_token"),
        ([], {"secrets": [modal.Secret.from_name("production")]}, "SecretGetOrCreate"),
    ]:
        with pytest.raises(PermissionDeniedError, match=cause):
            create(*entrypoint, **options)
    assert not [entry for entry in upstream.journal()[before:] if "SandboxCreate" in entry["path"]]


def test_an_entrypoints_input_and_a_connect_token_are_decided(agent):
    box = create("bash")
    with pytest.raises(PermissionDeniedError, match="no-9000"):
        box.create_connect_token(port=9000)
    with pytest.raises(PermissionDeniedError, match="direct-link.*port-publishers"):
        box.create_connect_token()
    box.stdin.write("blocked\n")
    with pytest.raises(PermissionDeniedError, match="no-blocked"):
        box.stdin.drain()
    box.terminate()


def test_a_builds_steps_are_decided(new_gateway, gateway, become):
    base = modal.Image.from_registry("python:3.12")
    become(gateway.agent())
    with pytest.raises(PermissionDeniedError, match='accept_gaps = ."builds"'):
        create(image=base.run_commands("true"))

    lenient = new_gateway(policies=POLICIES, providers={"modal": {"accept_gaps": ["builds"]}})
    agent, base = become(lenient.agent()), modal.Image.from_registry("python:3.12")
    with pytest.raises(PermissionDeniedError, match="no-blocked"):
        create(image=base.run_commands("true && blocked"))
    create(image=base.run_commands("echo built")).terminate()
    done = [(call["action"], call["summary"]) for call in lenient.calls(agent, decision="allow") if call["summary"]]
    assert done == [("exec", "echo built"), ("createSandbox", "python:3.12")]


def test_a_snapshot_and_a_name_are_their_agents(gateway, become):
    become(gateway.agent())
    with Modal(name=(name := uuid.uuid4().hex)) as owner:
        image = owner.box.snapshot_filesystem().object_id
        wire = Wire(gateway, become(gateway.agent()))
        with pytest.raises(modal.exception.NotFoundError):
            modal.Sandbox.from_name("tests", name, client=modal_client())
    direct = api.SandboxCreateV2Request(definition=api.Sandbox(image_id=image))
    assert "no rule permits it" in wire.call("SandboxCreateV2", direct)[0]
    layered = api.Image(
        base_images=[api.BaseImage(image_id=image, docker_tag="base")], dockerfile_commands=["FROM base"]
    )
    assert "another agent's" in wire.call("ImageGetOrCreate", api.ImageGetOrCreateRequest(image=layered))[0]


def test_the_rest_of_modal_is_denied_by_default(gateway, agent, wire):
    for method in ["FunctionCreate", "AppDeploy", "VolumeGetOrCreate"]:
        assert method in wire.call(method, b"")[0]
        assert gateway.calls(agent)[-1]["action"] == "manageProvider"
    borrowed = api.SandboxCreateV2Request(definition=api.Sandbox(secret_ids=["st-theirs"]))
    assert "use secrets" in wire.call("SandboxCreateV2", borrowed)[0]


def test_an_unknown_field_is_refused_by_name_unless_accepted(new_gateway, upstream, wire):
    field = b"\xa2\x06\x06future"  # Field 100.
    request = b"\x12" + bytes([len(field)]) + field
    assert 'accept_fields = ["Sandbox.100"]' in wire.call("SandboxCreateV2", request)[0]
    lenient = new_gateway(providers={"modal": {"accept_fields": ["Sandbox.100"]}})
    assert Wire(lenient, lenient.agent()).call("SandboxCreateV2", request)[0] == ""
    assert "future" in upstream.journal()[-1]["body"]


@pytest.mark.parametrize("message", [b"\x12\x00\x12\x00", b"\x12\x7f", b"\x10\x01", b"\x13"])
def test_an_ambiguous_or_broken_message_is_refused(wire, message):
    assert "cannot be read" in wire.call("SandboxCreateV2", message)[0]


def test_input_cannot_be_made_to_mean_something_else(upstream, wire):
    wire.create()
    assert wire.task("TaskExecStart", exec_id="shell", command_args=["bash"])[0] == ""
    assert wire.task("TaskExecStdinWrite", exec_id="shell", data=b"true\n")[0] == ""
    before = len(upstream.journal())
    # A repeat is answered without being sent. At an earlier offset, Modal would drop the "echo ".
    assert wire.task("TaskExecStdinWrite", exec_id="shell", data=b"true\n")[0] == ""
    assert "starts inside" in wire.task("TaskExecStdinWrite", exec_id="shell", data=b"echo blocked\n")[0]
    assert upstream.journal()[before:] == []
    # Starting another program under the shell's id does not make its input mere data.
    assert wire.task("TaskExecStart", exec_id="shell", command_args=["cat"])[0] == ""
    assert "no-blocked" in wire.task("TaskExecStdinWrite", exec_id="shell", offset=5, data=b"blocked\n")[0]


def test_the_async_sdk_over_tls(new_gateway):
    work = """if True:
        import asyncio, modal
        async def main():
            box = await modal.Sandbox.create.aio(app=await modal.App.lookup.aio("tests", create_if_missing=True))
            print(await (await box.exec.aio("echo", "over tls")).stdout.read.aio(), end="")
            await box.terminate.aio()
        asyncio.run(main())"""
    assert subprocess.check_output([sys.executable, "-c", work], env=new_gateway(tls=True).agent().env) == b"over tls\n"


def test_every_method_in_the_sdks_is_mapped_or_refused_on_purpose(wire):
    wire.create()
    services = [service for module in (api, router) for service in module.DESCRIPTOR.services_by_name.values()]
    methods = {(service.full_name, method.name) for service in services for method in service.methods}
    bundle = (JS / "node_modules/modal/dist/index.js").read_text()
    for service, text in re.findall(r'fullName: "(modal\.[\w.]+)",\s+methods: \{(.*?)\n\};', bundle, re.S):
        methods |= {(service, name) for name in re.findall(r'name: "(\w+)"', text)}
    assert len(methods) > 320 and (CONTROL, "PersistentSandboxCreate") in methods

    def is_known(service, method):
        return "does not know the route" not in wire.call(method, b"", service)[0]

    assert [method for method in sorted(methods) if not is_known(*method)] == []
    assert not is_known(CONTROL, "SandboxNew") and not is_known(CONTROL, "Novel") and not is_known(ROUTER, "TaskNew")
