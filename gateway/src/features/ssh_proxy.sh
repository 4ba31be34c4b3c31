# shellcheck shell=bash disable=SC2154
# ssh's ProxyCommand: joins its input and output to port $2 of the host $1, through the proxy in $https_proxy.
proxy=${https_proxy#*//}
address=${proxy##*@}
host=${address%:*}
case $1 in
localhost | 127.* | ::1) exec 3<>"/dev/tcp/$1/$2" || exit ;;
*)
    [[ $https_proxy == http:* ]] || { echo "sandgate: with egress.tls_name, SSH needs the guard" >&2 && exit 1; }
    exec 3<>"/dev/tcp/${host//[][]/}/${address##*:}" || exit
    credential=$(printf %s "${proxy%@*}" | base64)
    printf 'CONNECT %s HTTP/1.1\r\nHost: %s\r\nProxy-Authorization: Basic %s\r\n\r\n' \
        "$1:$2" "$1:$2" "${credential//$'\n'/}" >&3
    read -r status <&3
    while read -r header <&3 && [[ $header != $'\r' ]]; do :; done
    [[ $status == *" 200 "* ]] || { echo "${status#* * }" >&2 && exit 1; }
    ;;
esac
cat <&3 &
cat >&3
kill $!
