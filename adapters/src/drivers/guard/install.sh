# shellcheck shell=sh
# Finds the guard whose SHA-256 is $1, after storing $2 bytes of input as that. Prints where it is, and probes it.
PATH=/usr/bin:/bin:/usr/local/bin
set -e
own=/var/tmp/.sandgate-$(id -u)/guard
if [ "$2" -gt 0 ]; then
    umask 022
    mkdir -p "${own%/*}"
    head -c "$2" >"$own.$$"
    chmod 755 "$own.$$"
    mv -f "$own.$$" "$own"
fi
for guard in /usr/local/bin/sandgate-guard "$own"; do
    if [ -x "$guard" ] && [ "$(sha256sum <"$guard")" = "$1  -" ]; then
        printf '%s\n' "$(id -u)" "$HOME" "$PWD" "$(readlink -f "$guard")"
        exec "$guard" probe
    fi
done
echo "no file has the guard's SHA-256" >&2
exit 3
