"""The release archive, the Debian package and the wheel, made of the tests' binary and installed elsewhere."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    out, script = tmp_path_factory.mktemp("packages"), Path(__file__).parents[2] / "deploy/package.py"
    subprocess.check_output([sys.executable, script, "--binary", os.environ["SANDGATE_BIN"], "--out", out])
    subprocess.check_output(["sha256sum", "--check", "SHA256SUMS"], cwd=out)
    return out


def from_archive(packages, root):
    subprocess.check_call(["tar", "-xf", *packages.glob("*.tar.gz"), "--strip-components=1"], cwd=root)
    return root / "sandgate"


def from_deb(packages, root):
    (root / "etc").mkdir()
    for name in ["passwd", "group"]:
        (root / "etc" / name).touch()
    forced = "--force-depends,not-root,script-chrootless,bad-path"
    install = ["dpkg", f"--root={root}", f"--log={root}/log", forced, "--install", *packages.glob("*.deb")]
    (root / "var/lib/dpkg").mkdir(parents=True)
    subprocess.check_output(install, env=os.environ | {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"})
    assert (root / "etc/passwd").read_text().startswith("sandgate:")
    assert "ExecStart=/usr/bin/sandgate serve" in (root / "lib/systemd/system/sandgate.service").read_text()
    return root / "usr/bin/sandgate"


def from_wheel(packages, root):
    install = ["install", "--no-index", "--disable-pip-version-check", "--prefix", root, *packages.glob("*.whl")]
    subprocess.check_output([sys.executable, "-m", "pip", *install])
    return root / "bin/sandgate"


@pytest.mark.parametrize("install", [from_archive, from_deb, from_wheel])
def test_a_package_installs_and_runs_the_demo(packages, tmp_path, install):
    shown = subprocess.check_output([install(packages, tmp_path), "demo"], cwd="/", text=True)
    assert "is refused by rule credential-files" in shown and "The log is whole" in shown
