# shellcheck shell=bash disable=SC1090,SC2154
# Runs $2 with the variables, functions and directory that the session's last command left in the file $1.
__state=$1
if [ -f "$__state" ]; then . "$__state" 2>/dev/null; else (umask 077 && : >"$__state"); fi
trap '{
    set +eux
    for __name in $(compgen -v); do
        case $__name in
        BASH* | EPOCH* | *RANDOM | SECONDS | LINENO | FUNCNAME | DIRSTACK | PIPESTATUS | SHLVL | _ | __name | __state) ;;
        *_proxy | *_PROXY) ;;
        *) declare -p "$__name" ;;
        esac
    done
    declare -f
    printf "cd %q\n" "$PWD"
} 2>/dev/null >|"$__state"' EXIT
eval "set --; $2"
