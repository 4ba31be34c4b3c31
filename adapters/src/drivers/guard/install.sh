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
for guard in /usr/local/bin/sandgate-guard "$own"; do
    if [ -x "$guard" ] && [ "$(sha256sum <"$guard")" = "$1  -" ]; then
        eval "$3"
        printf '%s\n' "$user" "$HOME" "$PWD" "$(readlink -f "$guard")" "$(readlink -f "$state")"
        exec "$guard" probe
    fi
done
echo "no file has the guard's SHA-256" >&2
exit 3
