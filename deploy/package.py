#!/usr/bin/env python3
"""Builds a release archive, a Debian package and a wheel, each of which holds the same binary."""

import argparse
import base64
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tarfile
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SUMMARY = "A policy-enforcing reverse proxy between AI agents and sandbox providers"
UNIT = ROOT / "deploy/systemd/sandgate.service"
AFTER_INSTALL = """#!/bin/sh
set -e
grep -q '^sandgate:' "$DPKG_ROOT/etc/passwd" ||
    useradd ${DPKG_ROOT:+--prefix "$DPKG_ROOT"} --system --home-dir /var/lib/sandgate --shell /usr/sbin/nologin sandgate
if [ -z "$DPKG_ROOT" ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl try-restart sandgate
fi
"""
BEFORE_REMOVAL = """#!/bin/sh
set -e
if [ "$1" = remove ] && [ -z "$DPKG_ROOT" ] && [ -d /run/systemd/system ]; then
    systemctl disable --now sandgate
fi
"""


@dataclass
class Release:
    binary: Path
    version: str
    # The minor version of the oldest glibc 2 that the binary runs on.
    glibc: int

    def archive(self, out: Path) -> Path:
        name = f"sandgate-{self.version}-linux-{platform.machine()}"
        with tarfile.open(path := out / f"{name}.tar.gz", "w:gz", compresslevel=6) as archive:
            for file in [self.binary, UNIT, ROOT / "LICENSE", ROOT / "README.md", ROOT / "docs"]:
                archive.add(file, f"{name}/{file.name}", filter=owned_by_root)
        return path

    def deb(self, out: Path) -> Path:
        architecture = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
        control = (
            f"Package: sandgate\nVersion: {self.version}\nArchitecture: {architecture}\nMaintainer: Sandgate\n"
            f"Section: net\nPriority: optional\nDepends: libc6 (>= 2.{self.glibc}), libgcc-s1, passwd\n"
            f"Recommends: ca-certificates\nSuggests: bubblewrap\nDescription: {SUMMARY}\n"
        )
        files = [
            ("DEBIAN/control", control.encode(), 0o644),
            ("DEBIAN/postinst", AFTER_INSTALL.encode(), 0o755),
            ("DEBIAN/prerm", BEFORE_REMOVAL.encode(), 0o755),
            ("usr/bin/sandgate", self.binary.read_bytes(), 0o755),
            ("lib/systemd/system/sandgate.service", UNIT.read_bytes().replace(b"/usr/local/", b"/usr/"), 0o644),
            ("usr/share/doc/sandgate/copyright", (ROOT / "LICENSE").read_bytes(), 0o644),
        ]
        tree, path = self.binary.with_name("deb"), out / f"sandgate_{self.version}_{architecture}.deb"
        for name, content, mode in files:
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            (tree / name).write_bytes(content)
            (tree / name).chmod(mode)
        subprocess.check_output(["dpkg-deb", "--root-owner-group", "-Zgzip", "-z6", "--build", tree, path])
        return path

    def wheel(self, out: Path) -> Path:
        name, tag = f"sandgate-{self.version}", f"py3-none-manylinux_2_{self.glibc}_{platform.machine()}"
        metadata = f"Metadata-Version: 2.1\nName: sandgate\nVersion: {self.version}\nSummary: {SUMMARY}\n"
        files = {
            f"{name}.data/scripts/sandgate": self.binary.read_bytes(),
            f"{name}.dist-info/LICENSE": (ROOT / "LICENSE").read_bytes(),
            f"{name}.dist-info/METADATA": f"{metadata}License: Apache-2.0\n".encode(),
            f"{name}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
        }
        record = "".join(f"{file},sha256={wheel_hash(content)},{len(content)}\n" for file, content in files.items())
        files[f"{name}.dist-info/RECORD"] = f"{record}{name}.dist-info/RECORD,,\n".encode()
        with zipfile.ZipFile(path := out / f"{name}-{tag}.whl", "w") as wheel:
            for file, content in files.items():
                entry = zipfile.ZipInfo(file)
                entry.external_attr = (0o100755 if "/scripts/" in file else 0o100644) << 16
                wheel.writestr(entry, content, zipfile.ZIP_DEFLATED)
        return path


def owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "root", "root"
    return entry


def wheel_hash(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")


def build() -> Path:
    subprocess.check_call(["cargo", "build", "--profile", "dist", "--locked", "--package", "sandgate"], cwd=ROOT)
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "dist/sandgate"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, help="package this one, and build nothing")
    parser.add_argument("--out", type=Path, default=ROOT / "target/packages")
    options = parser.parse_args()
    for program, package in [("dpkg-deb", "dpkg"), ("strip", "binutils")]:
        if not shutil.which(program):
            parser.error(f"{program} is missing: install {package}")
    os.umask(0o022)
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        binary = Path(scratch, "sandgate")
        subprocess.check_call(["strip", "-o", binary, options.binary or build()])
        version = subprocess.check_output([binary, "--version"], text=True).split()[1]
        release = Release(binary, version, max(map(int, re.findall(rb"\0GLIBC_2\.(\d+)", binary.read_bytes()))))
        packages = [release.archive(options.out), release.deb(options.out), release.wheel(options.out)]
    sums = [f"{hashlib.sha256(package.read_bytes()).hexdigest()}  {package.name}\n" for package in packages]
    (options.out / "SHA256SUMS").write_text("".join(sums))
    print(*packages, sep="\n")


if __name__ == "__main__":
    main()
