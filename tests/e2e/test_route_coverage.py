"""Each path in a further provider's pinned SDK is one that the gateway knows, or one that is listed here as left out.

A release that adds a path fails this test until someone has chosen which. E2B, Daytona, Modal, Beam and Cloudflare have
theirs beside their other tests.
"""

import re
from pathlib import Path

import docker
import pytest
from further.base import world
from further.codesandbox import CodeSandbox
from further.docker import Docker
from further.sprites import Sprites
from further.vercel import Vercel
from local_provider import JS

PACKAGES = JS / "node_modules"


def found(pattern, directory, files):
    return {path for file in directory.rglob(files) for path in re.findall(pattern, file.read_text())}


def vercel(box, provider):
    session = next(iter(provider.state.values()))["session"]
    for path in found(r'[`"](/v\d/[^`"]*)', PACKAGES / "@vercel/sandbox/dist/api-client", "api-client.js"):
        path = path.replace("${querystring}", "").replace("${params.sessionId}", session)
        yield re.sub(r"\$\{encodeURIComponent.*?\}", box, path)


def sprites(box, _):
    sdk = PACKAGES / "@fly/sprites/dist"
    for path in found(r"/v1/[^`\"' ]*", sdk, "*.js"):
        path = re.sub(r"(?<=/sprites/)\$\{.*?\}", box, path).replace("${kind}", "resources")
        if path.endswith("${endpoint}"):
            yield from (path.replace("${endpoint}", end) for end in found(r"URL\('(/\w+)'", sdk, "filesystem.js"))
        else:
            yield re.sub(r"\$\{(suffix\}|query)$", "", path)


def codesandbox(box, _):
    for path in found(r'url: ?"(/[^"]*)"', PACKAGES / "@codesandbox/sdk/dist/esm", "index.js"):
        yield path.replace("{id}", box)


def docker_engine(box, _):
    for path in found(r"""_url\(\s*['"](/[^'"?]*)""", Path(docker.__file__).parent / "api", "*.py"):
        yield path.replace("/containers/{0}", f"/containers/{box}")


# For each: its driver, its SDK's paths, how many those are at least, and the paths that are left out.
PROVIDERS = {
    "vercel": (Vercel, vercel, 20, ["/v2/sandboxes/snapshots/tree"]),
    "sprites": (Sprites, sprites, 20, ["/v1/organizations/x/tokens", ".*/(fs|ports)/watch"]),
    "codesandbox": (
        CodeSandbox,
        codesandbox,
        30,
        ["/(api/v1|meta|org|workspace|templates).*", "/sandbox/.*/tokens.*", "/vm/(alias.*|.*/update_specs)"],
    ),
    "docker": (
        Docker,
        docker_engine,
        80,
        [
            "/(auth|build|commit|configs|distribution|events|info|networks|nodes|plugins|secrets|services).*",
            "/(swarm|system|tasks|volumes).*",
            "/images/(json|load|prune|search|x|x/(get|history|push|tag))",
            "/containers/(prune|.*/(attach/ws|export|rename|update))",
        ],
    ),
}


@pytest.mark.parametrize("name", PROVIDERS)
def test_every_path_in_the_sdk_is_known_or_left_out_on_purpose(tmp_path, name):
    driver, paths, at_least, left_out = PROVIDERS[name]
    with world(driver, tmp_path) as it, it.gateway.http() as client:
        it.client().create()
        # The sandbox is another's, so policy lets nothing about it through.
        headers = {"Authorization": f"Bearer {it.gateway.agent().token}"}
        box = it.gateway.calls(action="createSandbox")[0]["sandbox"]

        def is_known(path):
            methods = ["GET", "POST", "PUT", "PATCH", "DELETE"]
            replies = (client.request(method, f"/providers/{name}{path}", headers=headers) for method in methods)
            return any("does not know the route" not in reply.text for reply in replies)

        paths = {re.sub(r"\$?\{.*?\}", "x", path) for path in paths(box, it.provider)}
        unknown = {path for path in paths if not is_known(path)}
    assert len(paths) >= at_least
    assert unknown == {path for path in paths if re.fullmatch("|".join(left_out), path)}
