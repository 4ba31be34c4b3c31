"""What is Docker's own, through its Python SDK and its command line, on a real engine."""

import gzip
import socket
import ssl

import docker
import httpx
import pytest
from docker.errors import APIError, ContainerError, NotFound
from docker.types import DeviceRequest, LogConfig, Mount
from docker.utils.socket import frames_iter
from further.base import CONTENT, EXIT_CODE, OUTPUT, POLICIES, world
from further.docker import Docker, connect, packed, unpacked
from harness import free_port
from harness.docker_engine import NETWORK
from harness.relay import accepting, relay
from local_provider import eventually

LINE = "echo out; exit 3"
GRANT = {
    "mounts.cedar": """
@id("datasets") permit (principal, action == Action::"manageProvider", resource)
when { context.route like "create with read-only bind /run/data/*" };
@id("no-apps-files") forbid (principal, action == Action::"readFile", resource) when { context.path == "/srv/key" };"""
}


@pytest.fixture(scope="module")
def it(tmp_path_factory):
    with world(Docker, tmp_path_factory.mktemp("docker"), GRANT) as it:
        it.engine = it.provider.engine
        it.engine.add_image("wrapped", 'ENTRYPOINT ["sh", "-c"]')
        it.engine.add_image("app", "USER app", "WORKDIR /srv")
        it.me = it.client()
        it.box = it.me.create()
        yield it


def creates(it):
    return [seen.json for seen in it.provider.seen if seen.path.endswith("/containers/create")]


def typed(it):
    return b"".join(seen.body for seen in it.provider.seen if seen.method == "INPUT")


def raw(it, client):
    headers = {"Authorization": f"Bearer {client.agent.token}"}
    return httpx.Client(base_url=f"{it.gateway.url}/providers/docker/v1.41", headers=headers, trust_env=False)


@pytest.mark.parametrize(
    ("options", "route"),
    [
        ({"privileged": True}, "Privileged"),
        ({"volumes": ["/etc:/host"]}, "bind /etc"),
        ({"volumes": ["/run/data/a:/a"]}, "bind /run/data/a"),
        ({"volumes": ["/run/data/a:/a:ro,Z"]}, "bind /run/data/a"),
        ({"mounts": [Mount("/host", "//etc/./ssl", "bind", read_only=True)]}, "read-only bind /etc/ssl"),
        ({"volumes": ["shared:/shared"]}, "volume shared"),
        ({"volumes_from": ["other"]}, "VolumesFrom other"),
        ({"network_mode": "host"}, "NetworkMode host"),
        ({"network": "backend"}, "NetworkMode backend"),
        ({"pid_mode": "host"}, "PidMode host"),
        ({"ipc_mode": "container:other"}, "IpcMode container:other"),
        ({"userns_mode": "host"}, "UsernsMode host"),
        ({"cap_add": ["SYS_ADMIN"]}, "CapAdd SYS_ADMIN"),
        ({"devices": ["/dev/kvm"]}, "Devices /dev/kvm"),
        ({"device_requests": [DeviceRequest(count=1)]}, "DeviceRequests"),
        ({"security_opt": ["seccomp=unconfined"]}, "SecurityOpt seccomp=unconfined"),
        ({"log_config": LogConfig(type="syslog")}, "LogConfig syslog"),
    ],
)
def test_access_to_the_host_is_shown_to_policy_and_denied(it, options, route):
    before = creates(it)
    with pytest.raises(APIError) as refusal:
        it.me.create(**options)
    assert f"create with {route}" in refusal.value.explanation and refusal.value.status_code == 403
    assert creates(it) == before


def test_what_policy_grants_and_what_is_harmless_arrive(it):
    options = {"cap_drop": ["ALL"], "security_opt": ["no-new-privileges"], "mem_limit": "1g", "tmpfs": {"/t": ""}}
    # The engine makes the directory, in a /run of its own.
    box = it.me.create(volumes=["/run/data/sets:/sets:ro"], **options)
    assert "Read-only file system" in it.me.run(box, "touch /sets/new")[1]
    host = creates(it)[-1]["HostConfig"]
    assert (host["Binds"], host["CapDrop"], host["Memory"]) == (["/run/data/sets:/sets:ro"], ["ALL"], 1 << 30)
    pytest.raises(APIError, it.me.create, volumes=["/run/data/../etc:/sets:ro"]).match("no `..`")
    pytest.raises(APIError, it.me.create, ports={80: 8080}).match("direct-link")
    pytest.raises(APIError, it.me.container(it.box).exec_run, "id", privileged=True).match("exec with Privileged")
    pytest.raises(APIError, it.me.client.images.pull, "a.test/b", "1").match("pull a.test/b:1")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"HostConfig": {"Novel": True}}, "HostConfig.Novel"),
        ({"HostConfig": {"privileged": True}}, "HostConfig.privileged"),
        ({"HostConfig": {"MaskedPaths": []}}, "create with MaskedPaths"),
        ({"HostConfig": {"Mounts": [{"Type": "volume", "VolumeOptions": {"DriverConfig": {}}}]}}, "VolumeOptions"),
        ({"HostConfig": {"Mounts": [{"Type": "tmpfs", "type": "bind", "Source": "/"}]}}, "Mounts.type"),
        ({"Privileged": True}, "Privileged"),
        ({"NetworkingConfig": {"EndpointsConfig": {"host": {}}}}, "NetworkingConfig"),
        ({"Healthcheck": {"Test": ["CMD-SHELL", "blocked"]}}, "no-blocked"),
    ],
)
def test_a_create_fails_closed(it, fields, cause):
    before = creates(it)
    with raw(it, it.me) as client:
        reply = client.post("/containers/create", json={"Image": "debian"} | fields)
    assert reply.status_code == 403 and cause in reply.json()["message"] and creates(it) == before


def test_an_empty_field_in_another_spelling_is_not_sent(it):
    with raw(it, it.me) as client:
        assert client.post("/containers/create", json={"Image": "debian", "HostConfig": {"maskedpaths": []}}).is_success
    assert creates(it)[-1]["HostConfig"] == {"NetworkMode": "bridge"}


def test_a_containers_own_command_is_decided_with_its_images_entrypoint(it):
    pytest.raises(APIError, it.me.create, command="blocked").match("no-blocked")
    before = it.engine.containers()
    pytest.raises(APIError, it.me.create, "wrapped", command=["true; blocked"]).match("no-blocked")
    assert it.engine.containers() == before
    failure = pytest.raises(ContainerError, it.me.containers.run, "debian", ["sh", "-c", LINE]).value
    assert failure.exit_status == EXIT_CODE
    assert EXIT_CODE in [call["outcome"].get("exit_code") for call in it.gateway.settled_calls(it.me.agent)[-4:]]


def test_an_exec_starts_in_its_images_directory(it):
    box = it.me.create("app")
    assert it.me.run(box, "whoami; pwd") == (0, "app\n/srv\n")
    pytest.raises(APIError, it.me.run, box, "cat key").match("no-apps-files")


def test_names_and_execs_are_each_agents_own(it):
    other = it.client()
    mine, theirs = it.me.create(name="web"), other.create(name="web")
    assert [client.containers.get("web").id for client in (it.me, other)] == [mine, theirs]
    assert it.me.containers.get(mine[:12]).name == "web"
    assert len({it.engine.client.containers.get(box).name for box in (mine, theirs)}) == 2
    pytest.raises(APIError, it.me.create, name="web").match("already has")
    pytest.raises(NotFound, other.containers.get, mine[:12])

    made = it.me.client.api.exec_create(mine, "echo out")["Id"]
    pytest.raises(APIError, other.client.api.exec_start, made).match("audit id")
    pytest.raises(NotFound, other.client.api.exec_start, made.replace(mine, theirs))
    assert it.me.client.api.exec_start(made) == OUTPUT.encode()


def shell(it, tty):
    stream = it.me.container(it.box).exec_run("sh", stdin=True, tty=tty, socket=True).output
    stream._sock.settimeout(30)
    return stream._sock, frames_iter(stream, tty)


@pytest.mark.parametrize("refused", [b"blocked\n", b"blocked", b"blocked \\\n"])
def test_a_refused_line_ends_a_shells_input(it, refused):
    stream, frames = shell(it, tty=False)
    stream.sendall(b"echo fine\n")
    assert next(frames) == (1, b"fine\n")
    stream.sendall(refused)
    ((channel, text),) = frames
    assert channel == 2 and b"audit id" in text and b"blocked" not in typed(it)
    stream.close()


def test_a_terminal_lives_on_after_a_refused_line(it):
    stream, frames = shell(it, tty=True)
    assert next(frames)[1] == b"# "
    stream.sendall(b"blocked\r")
    assert b"no-blocked" in next(frames)[1]
    stream.sendall(b"echo $((6 * 7)); exit\r")
    assert b"".join(text for _, text in frames) == b"echo $((6 * 7)); exit\r\n42\r\n" and b"blocked" not in typed(it)
    stream.close()


def test_each_file_in_an_archive_is_decided(it):
    container = it.me.container(it.box)
    files = {"a": "1", "long/" * 30 + "b": "2"}
    container.put_archive("/root", packed(files, "w:gz"))
    assert unpacked(gzip.decompress(it.provider.seen[-1].body)) == files
    pytest.raises(APIError, container.put_archive, "/tmp", packed({"a": "1", "b/vault": "2"})).match("no-vault")
    assert unpacked(b"".join(container.get_archive("/root")[0])) == {f"root/{name}": files[name] for name in files}
    assert it.me.run(it.box, "ls /tmp/b")[0] != 0
    it.engine.client.api.put_archive(it.box, "/", packed({"secrets/note": CONTENT, "secrets/deep/vault": CONTENT}))
    pytest.raises(APIError, container.get_archive, "/secrets").match("/secrets/deep/vault")


def test_other_routes_are_refused(it):
    before, api = len(it.provider.seen), it.me.client.api
    for call in [api.info, api.volumes, api.prune_containers, lambda: api.commit(it.box), api.networks]:
        pytest.raises(APIError, call).match("does not know the route")
    # This one call of the SDK ignores the config's headers.
    api.headers["Authorization"] = f"Bearer {it.me.agent.token}"
    pytest.raises(APIError, api.attach_socket, it.box, {"stdin": 1, "stream": 1}).match("use exec")
    pytest.raises(APIError, api.top, it.box, "aux").match("ps_args")
    assert len(it.provider.seen) == before


def test_the_command_line(it, tmp_path):
    cli = it.client().cli
    assert cli("run", "-d", "--name=work", "debian")[0] == 0
    assert cli("ps", "--format={{.Names}}")[1] == "work\n"
    assert cli("exec", "work", "sh", "-c", LINE)[:2] == (EXIT_CODE, OUTPUT)
    assert cli("exec", "-i", "work", "sh", input="printf text | tee /tmp/note\n")[:2] == (0, CONTENT)
    assert cli("cp", "work:/tmp/note", tmp_path)[0] == 0 and (tmp_path / "note").read_text() == CONTENT
    assert cli("cp", tmp_path / "note", "work:/root")[0] == 0
    assert cli("exec", "work", "cat", "/root/note")[:2] == (0, CONTENT)
    assert cli("run", "--rm", "debian", "sh", "-c", LINE)[:2] == (EXIT_CODE, OUTPUT)
    assert "no-blocked" in cli("exec", "work", "blocked")[2]
    assert "create with Privileged" in cli("run", "--privileged", "debian")[2]
    assert [cli(verb, "work")[0] for verb in ("stop", "rm")] == [0, 0]


def test_with_no_firewall_a_container_is_cut_off_or_the_gap_is_named(tmp_path):
    with world(Docker, tmp_path, account={"accept_gaps": []}) as it:
        me = it.client()
        pytest.raises(APIError, me.create).match(r'accept_gaps = \["network"\]')
        me.create(network_disabled=True)
        (tmp_path / "policies/own.cedar").write_text("")

        def is_made():
            with raw(it, me) as client:
                return client.post("/containers/create", json={"Image": "debian"}).is_success

        eventually(is_made)
        assert [create["HostConfig"]["NetworkMode"] for create in creates(it)] == ["none", "none"]


def test_an_open_container_is_flagged_when_policy_narrows(tmp_path):
    everything = {"all.cedar": '@id("all") permit (principal, action == Action::"connect", resource);'}
    with world(Docker, tmp_path, everything, {"accept_gaps": []}) as it:
        it.client().create()
        assert creates(it)[0]["HostConfig"]["NetworkMode"] == "bridge"
        (tmp_path / "policies/all.cedar").write_text("")
        eventually(lambda: "can still reach more than policy grants" in it.gateway.log())


@pytest.mark.parametrize("network", [NETWORK, "bridge"])
def test_with_an_egress_proxy_a_container_joins_an_internal_network(tmp_path, network):
    proxy, account = f"127.0.0.1:{free_port()}", {"accept_gaps": [], "options": {"network": network}}
    with world(Docker, tmp_path, account=account, egress={"listen": proxy}) as it:
        me = it.client()
        if network == "bridge":
            pytest.raises(APIError, me.create).match("is not internal")
            assert creates(it) == []
            return
        assert me.run(me.create(), "true") == (0, "")
        (create,), (run,) = creates(it), [seen.json for seen in it.provider.seen if seen.path.endswith("/exec")]
        urls = {dict(entry.split("=", 1) for entry in call["Env"])["HTTPS_PROXY"] for call in (create, run)}
        assert create["HostConfig"]["NetworkMode"] == network and [url.split("@")[1] for url in urls] == [proxy] * 2


def test_certificates_on_both_sides_and_no_key(new_gateway, tmp_path):
    gateway = new_gateway(tls=True, policies=POLICIES)
    agent, ca = gateway.agent(), gateway.directory / "ca/bundle.pem"
    gateway.cli("agents", "cert", agent.id, "--out", tmp_path)
    own = gateway.directory / "tls"
    (tmp_path / "both.pem").write_text((own / "svid.pem").read_text() + (own / "svid.key").read_text())
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=ca)
    context.load_cert_chain(own / "svid.pem", own / "svid.key")
    context.verify_mode = ssl.CERT_REQUIRED

    # The engine's own TCP port would be in its namespace, out of the gateway's reach.
    def end_tls(connection):
        with context.wrap_socket(connection, server_side=True) as secure:
            relay(secure, connect(provider.socket))

    with Docker.provider(tmp_path) as provider, accepting(socket.create_server(("127.0.0.1", 0)), end_tls) as front:
        account = {"api_url": f"https://127.0.0.1:{front.getsockname()[1]}", "accept_gaps": ["network"], "ca_file": ca}
        gateway.stop()
        gateway.configure(providers={"docker": account | {"client_certificate": {"file": tmp_path / "both.pem"}}})
        gateway.start()
        tls = docker.TLSConfig((str(tmp_path / "svid.pem"), str(tmp_path / "svid.key")), str(ca), verify=True)
        client = docker.APIClient(f"tcp://127.0.0.1:{gateway.port}/providers/docker", version="1.41", tls=tls)
        client.trust_env = False
        client.start(box := client.create_container("debian"))
        assert client.exec_start(client.exec_create(box, "echo out")) == OUTPUT.encode()
        assert not any("Authorization" in seen.headers for seen in provider.seen)


def test_through_sandgate_run(it):
    # Docker has no variables of its own from `run`, so this borrows E2B's for the relay's address and key.
    headers = 'DOCKER_CUSTOM_HEADERS="Authorization=Bearer $E2B_API_KEY" DOCKER_CONFIG="$0"'
    line = f'{headers} docker -H "tcp${{E2B_API_URL#http}}/providers/docker" exec {it.box} sh -c "{LINE}"'
    empty = it.gateway.directory / "no-config"
    done = it.gateway.run("run", "--agent", it.me.agent.id, "--", "sh", "-c", line, empty)
    assert (done.returncode, done.stdout) == (EXIT_CODE, OUTPUT), done.stderr
