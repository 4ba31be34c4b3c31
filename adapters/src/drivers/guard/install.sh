# shellcheck shell=sh
# Finds the guard whose SHA-256 is $1, after storing $2 bytes of input as that. Runs $3, prints where the guard is, and
# probes it.
PATH=/usr/bin:/bin:/usr/local/bin
set -e
umask 022
user=$(id -u)
state=/var/tmp/.sandgate-$user
mkdir -p "$state"
own=$state/guard
if [ "$2" -gt 0 ]; then
    head -c "$2" >"$own.$$"
    chmod 755 "$own.$$"
    mv -f "$own.$$" "$own"
fi
# sudo would drop the variables that lead to the egress proxy.
keep_variables() {
    proxy='http_proxy https_proxy no_proxy HTTP_PROXY HTTPS_PROXY NO_PROXY NODE_USE_ENV_PROXY'
    trust='SSL_CERT_FILE CURL_CA_BUNDLE GIT_SSL_CAINFO REQUESTS_CA_BUNDLE PIP_CERT NODE_EXTRA_CA_CERTS'
    [ ! -d /etc/sudoers.d ] || echo "Defaults env_keep += \"$proxy $trust\"" | "$@" tee /etc/sudoers.d/sandgate
}
for guard in /usr/local/bin/sandgate-guard "$own"; do
    if [ -x "$guard" ] && [ "$(sha256sum <"$guard")" = "$1  -" ]; then
        eval "$3"
        (keep_variables || keep_variables sudo -n) </dev/null >/dev/null 2>&1 || true
        printf '%s\n' "$user" "$HOME" "$PWD" "$(readlink -f "$guard")" "$(readlink -f "$state")"
        exec "$guard" probe
    fi
done
echo "no file has the guard's SHA-256" >&2
exit 3
