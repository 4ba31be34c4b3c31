# shellcheck shell=sh disable=SC2154
# Writes the start-up file by which a shell that the daemon has started becomes the guard, before it reads any command.
mkdir -p "$state/start"
tee "$state/start/.zshenv" >"$state/start/.profile" <<END
unset ZDOTDIR BASH_ENV
HOME='$HOME'
case \$- in *i*) set -- -i -l ;; esac
exec '$guard' run "\${ZSH_ARGZERO:-\$0}" "\$@"
exit 125
END
