# shellcheck shell=bash
# A throwaway Postgres on loopback that lasts as long as the calling script.

# Prints the directory of the server's programs, which Debian keeps off PATH.
postgres_directory() {
    local initdb
    initdb=$(command -v initdb || compgen -G '/usr/lib/postgresql/*/bin/initdb' | sort -V | tail -1)
    [[ -n $initdb ]] && dirname "$(readlink -f "$initdb")"
}

# Exports the superuser's URL as SANDGATE_TEST_POSTGRES, unless that already names a server.
# Its arguments are options for the server.
start_postgres() {
    SANDGATE_TEST_POSTGRES_BIN=$(postgres_directory)
    export SANDGATE_TEST_POSTGRES_BIN
    [[ -n ${SANDGATE_TEST_POSTGRES-} ]] && return
    local password port
    postgres_home=$(mktemp -d /tmp/sandgate-postgres.XXXXXX)
    trap stop_postgres EXIT
    password=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
    scram_verifier "$password" >"$postgres_home/password"
    if ((EUID == 0)); then chown -R nobody "$postgres_home"; fi
    run_postgres initdb --pgdata data --username postgres --pwfile password --auth scram-sha-256 \
        --encoding UTF8 --no-locale --no-sync
    port=$(python3 -I -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
    run_postgres pg_ctl start --pgdata data --log log \
        --options "-h 127.0.0.1 -p $port -k $postgres_home -c max_connections=300 $*" || {
        cat "$postgres_home/log" >&2
        exit 1
    }
    export SANDGATE_TEST_POSTGRES=postgres://postgres:$password@127.0.0.1:$port/postgres
}

# scram_verifier PASSWORD: with one round of hashing. The usual 4,096 are most of what a short unoptimised command does.
scram_verifier() {
    python3 -I - "$1" <<'PYTHON'
import base64, hashlib, hmac, os, sys

salt = os.urandom(16)
key = hashlib.pbkdf2_hmac("sha256", sys.argv[1].encode(), salt, 1)
client, server = (hmac.digest(key, name, "sha256") for name in (b"Client Key", b"Server Key"))
parts = (base64.b64encode(part).decode() for part in (salt, hashlib.sha256(client).digest(), server))
print("SCRAM-SHA-256$1:{}${}:{}".format(*parts))
PYTHON
}

stop_postgres() {
    run_postgres pg_ctl stop --pgdata data --mode immediate || true
    rm -rf "$postgres_home"
}

# Runs one of the server's programs, which refuse to run as root.
run_postgres() {
    local as=()
    if ((EUID == 0)); then as=(setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups); fi
    (cd "$postgres_home" && "${as[@]}" "$SANDGATE_TEST_POSTGRES_BIN/$1" "${@:2}" >/dev/null)
}
