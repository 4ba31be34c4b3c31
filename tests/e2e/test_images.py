"""Images and volumes of an agent's own, under the pack `image-builders`, through each provider's SDK."""

import hashlib
import io
import os
import tarfile
import uuid

import e2b
import httpx
import modal
import pytest
from daytona import v0, v2
from daytona.v0.common.volume import Volume
from harness import Gateway
from harness.drivers import Modal, daytona_client, modal_client
from local_provider import KEY
from obstore.store import S3Store

POLICIES = {
    "packs.toml": 'packs = ["default", "image-builders"]',
    "own.cedar": """
@id("no-blocked") forbid (principal, action == Action::"exec", resource) when { context.program == "blocked" };
@id("small") forbid (principal, action == Action::"createSandbox", resource) when { context.cpus > 4 };
@id("platform") permit (principal in Group::"platform", action == Action::"manageProvider", resource);
""",
}
GAPS = {"e2b": ["builds"], "daytona": ["builds", "dns"], "modal": ["builds"]}
# More than one part at each storage, and a blob at Modal.
LARGE = os.urandom(6 << 20)
CHECK = "cat /app/note.txt; sha256sum </app/large"
EXPECTED = f"mine{hashlib.sha256(LARGE).hexdigest()}  -\n"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, upstream):
    accounts = {kind: {"accept_gaps": gaps} for kind, gaps in GAPS.items()}
    with Gateway(tmp_path_factory.mktemp("images"), upstream, "postgres", POLICIES, providers=accounts) as gateway:
        yield gateway
        assert "true && blocked" not in (upstream.directory / "journal").read_text()
        assert "storagesecret" not in gateway.stored_text() and "signature=" not in gateway.stored_text()


@pytest.fixture
def files(tmp_path, monkeypatch):
    # Daytona's v0 SDK uploads only over TLS, and has no setting for that. Harbor's test goes over TLS.
    def plain_store(client_options, **options):
        return S3Store(client_options=client_options | {"allow_http": True}, **options)

    monkeypatch.setattr("daytona.v0._utils.environment.S3Store", plain_store)
    (tmp_path / "app").mkdir()
    (tmp_path / "app/note.txt").write_text("mine")
    (tmp_path / "app/large").write_bytes(LARGE)
    return tmp_path / "app"


class E2bImage:
    """Each of these builds an image with a directory at `to` and one command, and gives what starts from it."""

    @staticmethod
    def build(name, files, step="true", to="/app", **options):
        template = e2b.Template(file_context_path=files.parent).from_image("python:3.12").copy("app", to).run_cmd(step)
        return e2b.Template.build(template, name, **options).template_id

    @staticmethod
    def run(image, line):
        with e2b.Sandbox.create(image) as box:
            return box.commands.run(line).stdout


class DaytonaV0Image:
    @staticmethod
    def build(name, files, step="true", to="/app"):
        image = v0.Image.base("python:3.12").add_local_dir(files, to).run_commands(step)
        with daytona_client() as client:
            made = client.v0.snapshot.create(v0.CreateSnapshotParams(name=name, image=image))
        assert made.name == name
        return made.id

    @staticmethod
    def run(image, line):
        return DaytonaV0Image.run_from(v0.CreateSandboxFromSnapshotParams(snapshot=image), line)

    @staticmethod
    def run_from(parameters, line):
        with daytona_client() as client:
            box = client.v0.create(parameters)
            said = box.process.exec(line).result
            box.delete()
            return said


class DaytonaV2Image:
    @staticmethod
    def build(name, files, step="true", to="/app"):
        builder = v2.ImageBuilder.from_registry("python:3.12").add_local_dir(files, to).run_commands(step)
        with daytona_client() as client:
            made = client.v2.images.build(builder, name=name)
        assert made.name == name
        return made.id

    @staticmethod
    def run(image, line):
        with daytona_client() as client:
            box = client.v2.create(image)
            said = box.exec(line).stdout
            box.delete()
            return said


class ModalImage:
    @staticmethod
    def build(_, files, step="true", to="/app"):
        image = modal.Image.from_registry("python:3.12").add_local_dir(files, to, copy=True).run_commands(step)
        with Modal(image=image):
            return image.object_id

    @staticmethod
    def run(image, line):
        with Modal(image=modal.Image.from_id(image, client=modal_client())) as box:
            return box.run(line)[1]


NAMED = [E2bImage, DaytonaV0Image, DaytonaV2Image]
IMAGES = [*NAMED, ModalImage]


@pytest.mark.parametrize("kind", IMAGES)
def test_an_image_has_its_files_and_is_its_agents_alone(gateway, agent, become, files, kind):
    image = kind.build("tools", files, "echo built")
    assert kind.run(image, CHECK) == EXPECTED
    uploads = [call for call in gateway.settled_calls(agent) if call["summary"] == "upload build files"]
    assert sum(call["outcome"]["bytes_sent"] for call in uploads) >= len(LARGE)

    other = become(gateway.agent())
    with pytest.raises(Exception, match="no rule permits it"):
        kind.run(image, "true")
    # Another can build the very same, under the same name.
    assert kind.run(kind.build("tools", files, "echo built"), CHECK) == EXPECTED
    assert len(gateway.calls(other, decision="deny")) == 1


@pytest.mark.parametrize("kind", NAMED)
def test_a_name_stands_for_each_agents_own(gateway, become, files, kind):
    (files / "large").unlink()
    agents = [gateway.agent(), gateway.agent()]
    for agent in map(become, agents):
        (files / "note.txt").write_text(agent.id)
        kind.build("same", files)
    for agent in map(become, agents):
        assert kind.run("same", "cat /app/note.txt") == agent.id


@pytest.mark.parametrize("kind", IMAGES)
def test_each_step_is_decided(agent, files, kind):
    (files / "large").rename(files / "authorized")
    (files / "authorized").write_text("")
    with pytest.raises(Exception, match="no-blocked"):
        kind.build("refused", files, "true && blocked")
    with pytest.raises(Exception, match="credential-files"):
        kind.build("refused", files, to="/root/.ssh/id_rsa")


@pytest.mark.parametrize("kind", IMAGES)
def test_a_build_needs_the_pack_and_the_gap(new_gateway, become, files, kind):
    (files / "large").unlink()
    become(new_gateway().agent())
    with pytest.raises(Exception, match="manageProvider"):
        kind.build("tools", files)
    become(new_gateway(policies=POLICIES).agent())
    with pytest.raises(Exception, match='accept_gaps = .{1,2}"builds'):
        kind.build("tools", files)


def test_a_template_does_not_lift_an_agents_limits(gateway, agent, become, files):
    (files / "large").unlink()
    mine = E2bImage.build("large", files, cpu_count=8)
    with pytest.raises(e2b.SandboxException, match="small"):
        E2bImage.run("large", "true")
    assert e2b.Template.exists("large")
    become(gateway.agent())
    assert not e2b.Template.exists("large")
    with pytest.raises(e2b.BuildException, match="another agent's"):
        e2b.Template.build(e2b.Template().from_template(mine), "copy")
    become(gateway.agent("--template=base"))
    with pytest.raises(e2b.BuildException, match="approved templates"):
        E2bImage.build("any", files)


@pytest.mark.parametrize("kind", NAMED[:2])
def test_an_agent_that_acts_for_the_account_builds_for_everyone(gateway, become, files, kind):
    become(gateway.agent("--group=platform"))
    kind.build(name := uuid.uuid4().hex, files)
    become(gateway.agent())
    assert kind.run(name, CHECK) == EXPECTED


def test_a_dockerfile_in_a_v0_context_does_not_replace_the_one_that_was_decided(agent, files, monkeypatch):
    (files / "Dockerfile").write_text("FROM a\nRUN touch /tmp/other\n")
    monkeypatch.chdir(files)
    image = v0.Image.base("python:3.12").add_local_file("Dockerfile", "/tmp/").run_commands("touch /tmp/decided")
    said = DaytonaV0Image.run_from(v0.CreateSandboxFromImageParams(image=image), "ls /tmp")
    assert said.split() == ["Dockerfile", "decided"]


def test_the_storage_takes_the_signature_of_daytonas_own_sdk(upstream, files, monkeypatch):
    """So the gateway's signatures are checked by something that agrees with another implementation."""
    for name in "DAYTONA_V0_API_URL", "DAYTONA_V2_API_URL", "DAYTONA_API_URL":
        monkeypatch.setenv(name, upstream.urls["daytona"])
    monkeypatch.setenv("DAYTONA_API_KEY", KEY)
    monkeypatch.setenv("DAYTONA_SANDBOX_EVENTS", "0")
    assert DaytonaV0Image.run(DaytonaV0Image.build(uuid.uuid4().hex, files), CHECK) == EXPECTED


def test_a_v2_context_is_built_only_as_it_was_read_and_its_log_comes_through(gateway, agent):
    def tar(dockerfile):
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as writer:
            entry = tarfile.TarInfo("Dockerfile")
            entry.size = len(dockerfile)
            writer.addfile(entry, io.BytesIO(dockerfile.encode()))
        return archive.getvalue()

    def api(agent, method, path, **body):
        headers = {"Authorization": f"Bearer {agent.token}"}
        url = path if "://" in path else f"{gateway.url}/daytona/v2{path}"
        return httpx.request(method, url, json=body or None, headers=headers, trust_env=False)

    stated, stranger = tar(f"FROM a\nRUN echo {agent.id}"), gateway.agent()
    upload = api(agent, "POST", "/build-contexts", bytes=len(stated), sha256=hashlib.sha256(stated).hexdigest(),
                 dockerfile="Dockerfile").json()
    url, build = upload["parts"][0]["url"], {"context_upload_id": upload["id"]}
    assert url.startswith(gateway.url)
    assert httpx.put(url.replace("token=", "token=x"), trust_env=False).status_code == 401
    assert "SHA-256" in httpx.put(url, content=tar("FROM b"), trust_env=False).text
    assert "not been uploaded" in api(agent, "POST", "/images", **build).text
    assert httpx.put(url, content=stated, trust_env=False).is_success
    assert api(agent, "POST", f"/build-contexts/{upload['id']}/complete").is_success
    assert api(stranger, "POST", "/images", **build).status_code == 403

    image = api(agent, "POST", "/images", **build).json()["id"]
    log = api(agent, "GET", f"/images/{image}/build-logs-url").json()["url"]
    assert log.startswith(gateway.url) and api(agent, "GET", log).text.endswith(f"\n{agent.id}\n")
    assert api(stranger, "GET", log).status_code == 403


def test_modal_mounts_many_local_files_in_a_sandbox(agent, files):
    for number in range(300):
        (files / f"{number}.py").write_text(str(number % 3))
    with Modal(image=modal.Image.debian_slim().add_local_dir(files, "/app")) as box:
        assert box.run(f"{CHECK}; ls /app | wc -l")[1] == f"{EXPECTED}302\n"


class E2bVolume:
    create = staticmethod(lambda name: e2b.Volume.create(name).volume_id)
    names = staticmethod(lambda: [volume.name for volume in e2b.Volume.list()])
    delete = staticmethod(e2b.Volume.destroy)
    mount = staticmethod(lambda name: e2b.Sandbox.create(volume_mounts={"/data": name}))


class DaytonaV0Volume:
    create = staticmethod(lambda name: daytona_client().v0.volume.get(name, create=True).id)
    names = staticmethod(lambda: [volume.name for volume in daytona_client().v0.volume.list()])
    delete = staticmethod(lambda id: daytona_client().v0.volume.delete(Volume.model_construct(id=id)))

    @staticmethod
    def mount(name):
        mounts = [v0.VolumeMount(volume_id=name, mount_path="/data")]
        daytona_client().v0.create(v0.CreateSandboxFromSnapshotParams(volumes=mounts))


class DaytonaV2Volume:
    create = staticmethod(lambda name: daytona_client().v2.volumes.create(name=name).id)
    names = staticmethod(lambda: [volume.name for volume in daytona_client().v2.volumes.list().items])
    delete = staticmethod(lambda id: daytona_client().v2.volumes.delete(id))

    @staticmethod
    def mount(name):
        daytona_client().v2.create(volumes=[v2.VolumeMount(volume_id=name, mount_path="/data")])


@pytest.mark.parametrize("kind", [E2bVolume, DaytonaV0Volume, DaytonaV2Volume])
def test_a_volume_is_its_agents_alone(gateway, agent, become, kind):
    mine = kind.create("data")
    become(gateway.agent())
    assert kind.names() == []
    for attempt in lambda: kind.mount("data"), lambda: kind.mount(mine), lambda: kind.delete(mine):
        with pytest.raises(Exception, match="no rule permits it"):
            attempt()
    assert kind.create("data") != mine

    become(agent)
    assert kind.names() == ["data"]
    # The local provider says this only of a volume that it has.
    with pytest.raises(Exception, match="does not support mounting"):
        kind.mount("data")
    kind.delete(mine)
    assert kind.names() == []


def test_a_modal_volume_is_its_agents_alone(gateway, agent, become):
    def own():
        return modal.Volume.from_name("data", create_if_missing=True, client=modal_client()).hydrate()

    mine = own()
    with pytest.raises(Exception, match="does not support mounting"):
        Modal(volumes={"/data": mine})
    become(gateway.agent())
    with pytest.raises(Exception, match="no rule permits it"):
        Modal(volumes={"/data": mine})
    theirs = own().object_id
    listed = [volume.object_id for volume in modal.Volume.objects.list(client=modal_client())]
    assert listed == [theirs] != [mine.object_id]
