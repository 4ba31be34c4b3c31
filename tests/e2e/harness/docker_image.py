"""A small root file system for containers, made from this machine's own programs, so that no registry is needed."""

import io
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

SYSTEM_PATH = "/usr/bin:/bin"
# The vfs driver copies the whole tree twice for each container, so it holds little beyond what tests run.
PROGRAMS = """
    sh bash curl make python3 grep sed find xargs tar setsid
    base64 basename cat chmod chown cp cut date dd dirname echo env false head id ln ls mkdir mkfifo mktemp mv nohup
    printenv printf pwd readlink realpath rm rmdir seq sha256sum sleep sort stat stty tail tee test timeout touch tr
    true tty uname uniq wc whoami
""".split()
UNUSED_MODULES = re.compile(r"__pycache__|config-.*|_?test.*|.*-packages|distutils|idlelib|lib2to3|pydoc_data|tkinter")
FILES = {
    "etc/passwd": "root:x:0:0::/root:/bin/bash\napp:x:1000:1000::/home/app:/bin/bash\n",
    "etc/group": "root:x:0:\napp:x:1000:\n",
}


def write_tree(path):
    """Writes the tree as a tar file, for `docker import`."""
    programs = {f"usr/bin/{name}": find(name) for name in PROGRAMS}
    library = python_library(programs["usr/bin/python3"])
    modules = [file for file in library.rglob("*") if file.is_file() and is_used(file.relative_to(library))]
    linked = shared_libraries([*programs.values(), *(file for file in modules if file.suffix == ".so")])
    with tarfile.open(path, "w", dereference=True) as tar:
        add(tar, "bin", type=tarfile.SYMTYPE, linkname="usr/bin")
        add(tar, "tmp", type=tarfile.DIRTYPE, mode=0o1777)
        add(tar, "root", type=tarfile.DIRTYPE, mode=0o700)
        add(tar, "home/app", type=tarfile.DIRTYPE, mode=0o755, uid=1000, gid=1000)
        # The engine would make a missing parent that only root can enter.
        names = [*FILES, *programs, *map(str, modules), *linked, "home/app"]
        for directory in sorted({parent for name in names for parent in Path(name.lstrip("/")).parents}):
            add(tar, str(directory), type=tarfile.DIRTYPE, mode=0o755)
        for name, text in FILES.items():
            add(tar, name, text.encode())
        for name, program in programs.items():
            tar.add(program, name)
        for file in [*modules, *linked]:
            tar.add(file)


def find(name):
    program = shutil.which(name, path=SYSTEM_PATH)
    assert program, f"the containers' image needs {name} in {SYSTEM_PATH}: install the system's package for it"
    return program


def python_library(python):
    script = "import sysconfig; print(sysconfig.get_path('stdlib'))"
    return Path(subprocess.check_output([python, "-I", "-c", script], text=True).strip())


def is_used(module):
    return not any(UNUSED_MODULES.fullmatch(part) for part in module.parts)


def shared_libraries(files):
    listing = subprocess.run(["ldd", *files], capture_output=True, text=True).stdout
    return sorted(set(re.findall(r"(/\S+) \(0x", listing)))


def add(tar, name, content=b"", **attributes):
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    for attribute, value in attributes.items():
        setattr(entry, attribute, value)
    tar.addfile(entry, io.BytesIO(content))
