# shellcheck shell=bash
# Finds or fetches the programs and SDKs that the tests need, and puts them on PATH.

tools=$PWD/target/test-tools
PATH=$tools/venv/bin:$tools/conda/bin:$PATH

fetch_linters() {
    lock_tools
    need "command -v shellcheck" shellcheck shellcheck
    need python_is_usable python3-venv python=3.12
    need node_is_usable "" nodejs=24
    when_changed tests/tools/requirements.txt "$tools/venv/linters" install_python_linters
    when_changed tests/tools/eslint/package-lock.json tests/tools/eslint/node_modules/.pins install_node_packages
    unlock_tools
}

fetch_test_tools() {
    lock_tools
    need "command -v bwrap" bubblewrap bubblewrap
    need "command -v curl" curl curl
    # conda-forge has no Chromium. Without one, only the browser tests fail.
    (need "command -v chromium" chromium "") || true
    need postgres_directory postgresql postgresql
    # Without these, only the tests of a pooler and of a wrong clock fail.
    (need "system_has pgbouncer" pgbouncer "") || true
    (need "system_has faketime" faketime "") || true
    need python_is_usable python3-venv python=3.12
    need node_is_usable "" nodejs=24
    need "command -v helm" "" kubernetes-helm
    need "command -v docker-compose" "" docker-compose
    need "command -v docker" "" docker-cli
    need "command -v prometheus" "" prometheus
    need "command -v weed" "" seaweedfs
    # Sandboxes and the containers' image are made from the system's own programs.
    need "system_has make" make ""
    need "system_has python3" python3 ""
    need "system_has zsh" zsh ""
    need "system_has wget" wget ""
    need "system_has ssh" openssh-client ""
    need "system_has sshd" openssh-server ""
    need "system_has javac" default-jdk-headless ""
    need "system_has mvn" maven ""
    # Only root can start a Docker Engine or gVisor.
    if ((EUID == 0)); then
        need "system_has dockerd" docker.io ""
        need "system_has ip" iproute2 ""
        need "system_has runsc" runsc ""
        need "system_has sudo" sudo ""
    fi
    when_changed tests/tools/requirements.txt "$tools/venv/installed" install_python_packages
    when_changed tests/tools/clients.txt "$tools/venv/clients" install_python_packages
    when_changed tests/e2e/js/package-lock.json tests/e2e/js/node_modules/.pins install_node_packages
    fetch_frameworks
    unlock_tools
}

# Each agent framework pins its own SDKs, so each has its own environment. uv links their files from one cache.
fetch_frameworks() {
    local pins
    # Harbor needs it.
    need "python3.12 --version" "" python=3.12
    for pins in tests/tools/frameworks/*.txt; do
        when_changed "$pins" "$tools/frameworks/$(basename "$pins" .txt)/pins" install_framework
    done
}

install_framework() {
    local environment
    environment=$tools/frameworks/$(basename "$1" .txt)
    local -x UV_CACHE_DIR=$tools/uv-cache UV_SYSTEM_CERTS=true
    uv venv --quiet --allow-existing --python "$(command -v python3.12)" "$environment"
    uv pip sync --quiet --python "$environment" "$1"
}

# Two runs in one checkout must not install over each other.
lock_tools() {
    mkdir -p "$tools"
    exec 8>"$tools/lock"
    flock 8
}

unlock_tools() {
    exec 8>&-
    hash -r
}

# need CHECK DEBIAN-PACKAGE CONDA-PACKAGE: installs one of the packages unless CHECK already passes.
need() {
    local check=$1 debian=$2 conda=$3 verb=create
    $check &>/dev/null && return
    if [[ $debian ]] && ((EUID == 0)) && command -v apt-get >/dev/null; then
        echo "tests/run: installing $debian" >&2
        { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "$debian"; } >&2 || true
        hash -r
        $check &>/dev/null && return
    fi
    if [[ $conda ]] && command -v micromamba >/dev/null; then
        echo "tests/run: installing $conda from conda-forge" >&2
        if [[ -d $tools/conda ]]; then verb=install; fi
        micromamba "$verb" -qy -r "$tools/mamba" -p "$tools/conda" --override-channels -c conda-forge "$conda" >&2 || true
        hash -r
        $check &>/dev/null && return
    fi
    echo "tests/run: the tests need ${conda:-$debian}. Install it${debian:+ (on Debian: sudo apt-get install $debian)}." \
        "${conda:+Or install micromamba (https://mamba.readthedocs.io) and this script will fetch it.}" >&2
    exit 1
}

system_has() {
    PATH=/usr/bin:/usr/sbin:/bin:/sbin command -v "$1"
}

python_is_usable() {
    [[ -x $tools/venv/bin/pip ]] || python3 -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))'
}

# The versions whose fetch can follow proxy variables. Debian's is older.
node_is_usable() {
    command -v npm && [[ $(node --version) =~ ^v(22\.(2[1-9]|[3-9][0-9])|2[4-9]|[3-9][0-9])\. ]]
}

# when_changed PINS STAMP INSTALL: runs INSTALL unless it last succeeded with these very pins.
when_changed() {
    cmp -s "$1" "$2" && return
    echo "tests/run: installing the packages in $1" >&2
    "$3" "$1" >&2
    cp "$1" "$2"
}

install_python_packages() {
    pip_install --no-deps --requirement "$1"
}

# With the packages whose types mypy reads.
install_python_linters() {
    pip_install --constraint "$1" ruff mypy cvc5 httpx psycopg
}

# Python compiles a module when it is first imported, which most of the SDKs' modules never are.
pip_install() {
    [[ -x $tools/venv/bin/pip ]] || python3 -m venv "$tools/venv"
    "$tools/venv/bin/pip" install --quiet --disable-pip-version-check --no-compile "$@"
}

install_node_packages() {
    npm ci --prefix "$(dirname "$1")" --ignore-scripts --no-audit --no-fund --loglevel error
}
