#!/bin/sh
# Stands in for su and sudo. A local sandbox has one account, so the command runs as that, whichever user is named.

if [ "${0##*/}" = sudo ]; then
    while [ $# -gt 0 ]; do
        case $1 in
        --) shift && break ;;
        -u | -g | --user | --group) shift ;;
        -i | -s | --login | --shell) [ $# -gt 1 ] || exec /bin/bash ;;
        -*) ;;
        *) break ;;
        esac
        shift
    done
    [ $# -eq 0 ] || exec env "$@"
    exit 0
fi

shell=/bin/bash
unset command login
while [ $# -gt 0 ]; do
    case $1 in
    -s | --shell) shell=$2 && shift ;;
    --shell=*) shell=${1#*=} ;;
    -c | --command | -[lmp]c) command=$2 && shift ;;
    --command=*) command=${1#*=} ;;
    -g | -G | -w) shift ;;
    - | -l | --login) login=yes ;;
    esac
    shift
done
[ -z "${login-}" ] || cd || exit
exec "$shell" ${command+-c "$command"}
