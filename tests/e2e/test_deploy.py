"""What deploy/ holds, as far as it can be run with no registry and no cluster."""

import contextlib
import io
import json
import os
import re
import subprocess
import tarfile
import tomllib
from pathlib import Path

import httpx
import kubernetes_validate
import pytest
import yaml
from harness import Agent, free_port
from harness.docker_engine import engine
from harness.docker_image import add, shared_libraries
from harness.drivers import DRIVERS
from harness.gateway import to_toml
from harness.issuers import Authority, WorkloadApi
from harness.pools import POOL_AGENT
from harness.sdks import account
from harness.stores import Postgres
from local_provider import KEY, eventually

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/sandgate"
EXAMPLES = sorted((CHART / "examples").iterdir())


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def sandgate(config, *arguments):
    return run(os.environ["SANDGATE_BIN"], "--config", config, *arguments)


def render(*flags):
    text = run("helm", "template", "sandgate", CHART, "--namespace=agents", *flags)
    return {(made["kind"], made["metadata"]["name"]): made for made in yaml.safe_load_all(text) if made}


@contextlib.contextmanager
def running(command, ready_url, log):
    def is_ready():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(ready_url, trust_env=False).is_success

    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            eventually(is_ready)
            yield
        finally:
            process.kill()


class Pod:
    """A Deployment's Sandgate container, with its volumes laid out under `root` as the kubelet does it."""

    def __init__(self, objects, name, root, secret=None, port=8700):
        self.spec = objects["Deployment", name]["spec"]["template"]["spec"]
        self.container = (self.spec.get("initContainers") or self.spec["containers"])[0]
        self.root, self.probes, volumes = root, free_port(), {volume["name"]: volume for volume in self.spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            volume, directory = volumes[mount["name"]], root / mount["mountPath"][1:]
            files = objects.get(("ConfigMap", volume.get("configMap", {}).get("name")), {}).get("data", {})
            (directory / "..2024").mkdir(parents=True)
            (directory / "..data").symlink_to("..2024")
            for file, text in ((secret or {}) if "secret" in volume else files).items():
                text = re.sub(r'("|unix://)/(run|etc)/', rf"\1{root}/\2/", text)
                text = text.replace("0.0.0.0:8703", f"127.0.0.1:{self.probes}")
                text = re.sub(r'listen = "[\d.]+:8700"', f'listen = "127.0.0.1:{port}"', text)
                (directory / "..2024" / file).write_text(text)
                (directory / file).symlink_to(f"..data/{file}")
        self.config = root / self.container["env"][0]["value"][1:]

    @contextlib.contextmanager
    def started(self, spiffe_id, domains):
        probe = f"http://127.0.0.1:{self.probes}{self.container['readinessProbe']['httpGet']['path']}"
        with (
            WorkloadApi(self.root / "run/spire/spire-agent.sock", spiffe_id, domains),
            running([os.environ["SANDGATE_BIN"], "serve", "--config", self.config], probe, self.root / "log"),
        ):
            yield


@pytest.mark.parametrize("values", [CHART / "values.yaml", *EXAMPLES], ids=lambda path: path.stem)
def test_the_chart_renders_valid_objects_and_configs(tmp_path, values):
    run("helm", "lint", "--strict", CHART, "--values", values)
    objects, program = render("--values", values), os.environ["SANDGATE_BIN"]
    for (kind, name), made in objects.items():
        # Kubernetes's own schemas have no custom resources.
        if kind != "ServiceMonitor":
            kubernetes_validate.validate(made, "1.33", strict=True)
        if kind == "Deployment":
            pod = Pod(objects, name, tmp_path / name)
            if bundle := tomllib.loads(pod.config.read_text()).get("policies", {}).get("bundle"):
                key = run(program, "policy", "keygen", "--out", tmp_path / "key").strip()
                source = DEPLOY / "compose/gateway/policies"
                run(program, "policy", "bundle", source, "--key", tmp_path / "key", "--out", bundle)
                pod.config.write_text(pod.config.read_text().replace("ed25519:YOUR-KEY", key))
            assert "valid" in sandgate(pod.config, "config", "check")


def test_any_config_key_can_be_set_over_the_charts_own(tmp_path):
    given = """sandbox_domain = "boxes.test"
        database = { env = "DATABASE_URL" }
        tls.require_client_certificate = true
        identity.audience = "ours"
        policies.shadow = false
        limits.calls_per_agent = 5000000"""
    (tmp_path / "config").write_text(given)
    objects = render("--set-file", f"config={tmp_path}/config", "--set", "policies.shadow=true")
    config = tomllib.loads(objects["ConfigMap", "sandgate-central"]["data"]["sandgate.toml"])
    expected = tomllib.loads(given)
    expected["identity"]["workload_api"] = "unix:///run/spire/spire-agent.sock"
    expected["policies"]["dir"] = "/etc/sandgate-policies"
    assert repr(config["limits"]) == repr(expected["limits"])
    assert {key: config[key] for key in expected} == expected


def test_the_ingress_and_the_monitor_lead_to_ports_that_exist():
    objects = render("--values", CHART / "examples/production.yaml")
    pod, monitor = objects["Deployment", "sandgate"]["spec"]["template"], objects["ServiceMonitor", "sandgate"]["spec"]
    (scraped,) = (
        made
        for (kind, _), made in objects.items()
        if kind == "Service" and monitor["selector"]["matchLabels"] == made["metadata"].get("labels")
    )
    assert scraped["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert scraped["spec"]["ports"] == [{"name": monitor["endpoints"][0]["port"], "port": 8703}]
    assert scraped["metadata"]["labels"][monitor["jobLabel"]] == "sandgate"
    for name, port in [("agents", 8700), ("admin", 8702)]:
        backend = objects["Ingress", f"sandgate-{name}"]["spec"]["rules"][0]["http"]["paths"][0]["backend"]["service"]
        assert backend["port"] | {"port": port} in objects["Service", backend["name"]]["spec"]["ports"]


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("spire.enabled=false", "needs central.tlsSecret"),
        ("agents.a.container.image=a", "central.spiffeId"),
        ("central.enabled=false,agents.a.container.image=a", "networkPolicy.extraEgress"),
        ("central.replica=3", "replica"),
        ("central.egress.enabled=true", "sourceRanges"),
        ("config=[", "not valid TOML"),
    ],
)
def test_the_chart_refuses_values_that_could_not_work(setting, cause):
    pytest.raises(AssertionError, render, "--set", setting).match(cause)


def test_an_agents_pod_has_no_key_and_no_route_but_the_gateway():
    objects = render("--set", "agents.coder.container.image=a,central.spiffeId=spiffe://a/b")
    central, agent = (objects["Deployment", name]["spec"]["template"] for name in ["sandgate", "coder"])
    policy = objects["NetworkPolicy", "sandgate-agents"]["spec"]
    dns, gateway = policy["egress"]
    assert policy["podSelector"]["matchLabels"].items() <= agent["metadata"]["labels"].items()
    assert gateway["to"] == [{"podSelector": {"matchLabels": central["metadata"]["labels"]}}]
    assert [port["port"] for port in dns["ports"] + gateway["ports"]] == [53, 53, 8700]
    assert not [volume for volume in agent["spec"]["volumes"] if "secret" in volume]
    assert "volumeMounts" not in agent["spec"]["containers"][0]


@pytest.mark.parametrize("example", ["sidecars", "sidecar-alone"])
def test_the_rendered_pods_govern_every_sdk(tmp_path_factory, upstream, become, example):
    # A socket's path has to be short.
    root, domains, port, central_port = (
        tmp_path_factory.mktemp("p"),
        {"example.org": [Authority()]},
        *[free_port() for _ in "ab"],
    )
    key = {"api_key": {"file": "/run/secrets/sandgate/key"}}
    accounts = {kind: to_toml(made | key) for kind, url in upstream.urls.items() if (made := account(kind, url))}
    (root / "providers").write_text("[providers]\n" + "".join(f"{kind} = {made}\n" for kind, made in accounts.items()))
    objects = render("--values", CHART / f"examples/{example}.yaml", "--set-file", f"config={root}/providers")
    objects = json.loads(
        json.dumps(list(objects.values())).replace("sandgate.agents.svc:8700", f"127.0.0.1:{central_port}")
    )
    objects = {(made["kind"], made["metadata"]["name"]): made for made in objects}
    secret = {"database-url": Postgres().url, "keys": "k" * 32, "key": KEY}
    pods = {"coder": Pod(objects, "coder", root / "a", secret, port)}
    if example == "sidecars":
        pods = {"sandgate": Pod(objects, "sandgate", root / "c", secret, central_port)} | pods
    decider, coder = next(iter(pods.values())), "spiffe://example.org/ns/agents/sa/coder"
    with contextlib.ExitStack() as cluster:
        for name, pod in pods.items():
            cluster.enter_context(pod.started(f"spiffe://example.org/ns/agents/sa/{name}", domains))
        sandgate(decider.config, "agents", "register", coder)
        env = pods["coder"].spec["containers"][0]["env"]
        become(Agent(coder, "", {each["name"]: each["value"].replace("8700", str(port)) for each in env}))
        for driver in DRIVERS:
            with driver() as box:
                assert box.run("echo through") == (0, "through\n")
                pytest.raises(driver.refusal, box.run, "cat ~/.ssh/id_rsa").match("audit id")


def test_compose_gives_the_gateway_what_its_config_names():
    env = dict.fromkeys(["POSTGRES_PASSWORD", "SANDGATE_KEYS", "ADMIN_TOKEN", "E2B_API_KEY"], "x")
    text = run("docker-compose", "--file", DEPLOY / "compose/compose.yaml", "config", env=os.environ | env)
    services, config = yaml.safe_load(text)["services"], DEPLOY / "compose/gateway/sandgate.toml"
    assert "valid" in sandgate(config, "config", "check")
    assert set(re.findall(r'env = "(\w+)"', config.read_text())) == set(services["gateway"]["environment"])
    mounts = [mount for service in services.values() for mount in service["volumes"] if mount["type"] == "bind"]
    assert mounts and all(Path(mount["source"]).exists() for mount in mounts)


def test_the_images_final_stage_serves_composes_config_as_its_user_and_read_only():
    """The binary is this build's, and the base image holds only the C libraries that distroless does."""
    client, binary, context = engine().client, os.environ["SANDGATE_BIN"], io.BytesIO()
    final = (DEPLOY / "Dockerfile").read_text().rsplit("\nFROM ", 1)[1].split("\n", 1)[1]
    libraries = shared_libraries([binary])
    assert {re.split(r"[.-]", Path(file).name)[0] for file in libraries} <= {"libc", "libm", "libgcc_s", "ld"}
    with tarfile.open(fileobj=context, mode="w", dereference=True) as tar:
        stages = "FROM scratch AS build\nCOPY built /\nFROM scratch\nCOPY base /\n"
        add(tar, "Dockerfile", (stages + final).encode())
        add(tar, "built/state", type=tarfile.DIRTYPE, mode=0o755)
        tar.add(binary, "built/sandgate")
        for file in libraries:
            tar.add(file, f"base{file}")
    context.seek(0)
    image, _ = client.images.build(fileobj=context, custom_context=True, rm=True)
    env = dict.fromkeys(["SANDGATE_KEYS", "ADMIN_TOKEN", "E2B_API_KEY"], "k" * 32)
    container = client.containers.run(
        image.id,
        detach=True,
        network_mode="none",
        environment=env | {"DATABASE_URL": "sqlite:/var/lib/sandgate/db", "OTEL_SDK_DISABLED": "true"},
        volumes=[f"{DEPLOY}/compose/gateway:/etc/sandgate:ro", "/var/lib/sandgate"],
        read_only=True,
        cap_drop=["ALL"],
        security_opt=["no-new-privileges:true"],
    )
    try:
        eventually(lambda: re.search(b"ready|error", container.logs()))
        through_the_console = {"SANDGATE_ADMIN_URL": "http://127.0.0.1:8702", "SANDGATE_ADMIN_TOKEN": "k" * 32}
        for verb, variables in [("register", {}), ("token", through_the_console)]:
            done = container.exec_run(["sandgate", "agents", verb, "spiffe://example.org/a"], environment=variables)
            assert done.exit_code == 0, done.output + container.logs()
        container.stop()
        assert (container.wait()["StatusCode"], image.attrs["Config"]["User"]) == (0, "65532:65532")
    finally:
        container.remove(force=True, v=True)
        client.images.remove(image.id)


def test_the_image_is_built_with_a_compiler_that_is_new_enough():
    needed = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["rust-version"]
    used = re.search(r"FROM rust:1\.(\d+)", (DEPLOY / "Dockerfile").read_text())[1]
    assert int(used) >= int(needed.split(".")[1])


def test_prometheus_runs_the_alerts_and_the_dashboard_on_real_metrics(new_gateway, tmp_path):
    scraped, address = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    pools = {"unfilled": {"provider": "e2b", "agent": POOL_AGENT, "size": 1}}
    gateway = new_gateway(
        telemetry={"listen": scraped},
        pools=pools,
        providers={"daytona": {"api_url": f"http://127.0.0.1:{free_port()}"}},
    )
    agent = gateway.agent()
    with gateway.http(agent) as client:
        client.get("/v2/sandboxes", headers={"X-API-Key": "wrong"})
        client.get("/daytona/v2/sandboxes", headers={"Authorization": f"Bearer {agent.token}"})
    (gateway.directory / "policies/broken.cedar").write_text("permit")

    alerts, shipped = (DEPLOY / "monitoring/alerts.yaml").read_text(), (DEPLOY / "compose/prometheus.yaml").read_text()
    (tmp_path / "alerts.yaml").write_text(alerts)
    (tmp_path / "config").write_text(shipped.replace("gateway:8703", scraped).replace("15s", "1s"))
    dashboard = (DEPLOY / "monitoring/dashboard.json").read_text()
    queries = [target["expr"] for panel in json.loads(dashboard)["panels"] for target in panel["targets"]]
    flags = [
        f"--config.file={tmp_path}/config",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
    ]
    with (
        running(["prometheus", *flags], f"http://{address}/-/ready", tmp_path / "log"),
        httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False) as api,
    ):

        def ask(query):
            return api.get("/query", params={"query": query.replace("$__rate_interval", "1m")}).json()["data"]["result"]

        eventually(lambda: all(map(ask, queries)))
        assert [name for name in set(re.findall(r"sandgate_\w+", alerts)) if not ask(name)] == []
        raised = {"SandgateCannotReload", "SandgatePoolEmpty"}
        eventually(lambda: raised <= {alert["metric"]["alertname"] for alert in ask("ALERTS")})
        assert {rule["health"] for rule in api.get("/rules").json()["data"]["groups"][0]["rules"]} == {"ok"}
        assert ask('ALERTS{severity="critical"}') == []
