//! Hosts, patterns, and the hosts that commands name.

use sandgate_policies::{Connect, ExecCause, Host, HostPattern, Operation, Verdict};

use crate::commands::decided_by;
use crate::{decide, policies, run};

fn pattern(text: &str) -> HostPattern {
    text.parse().unwrap()
}

#[test]
fn every_spelling_of_a_host_is_one_host() {
    for (normal, spellings) in [
        ("example.com", &["Example.COM", "example.com.", "u:p@example.com", "ｅxample。com", "ex%61mple.com"][..]),
        ("xn--bcher-kva.example", &["bücher.example", "BÜCHER.example."]),
        (
            "127.0.0.1",
            &["2130706433", "0x7f000001", "0177.0.0.1", "127.1", "127.0.0.1.", "::ffff:127.0.0.1", "[::ffff:7f00:1]"],
        ),
        ("2001:db8::1", &["[2001:DB8:0::1]", "2001:0db8::0001"]),
    ] {
        for spelling in spellings {
            assert_eq!(Host::parse(spelling).unwrap().to_string(), normal, "{spelling}");
        }
    }
    for bad in
        ["", ".", "a..b", "a.b..", "a b", "a/b", "a:80", "*.a", "1.2.3.256", "a\0", "fe80::1%eth0", &"a".repeat(64)]
    {
        assert!(Host::parse(bad).is_err(), "{bad:?}");
    }
}

#[test]
fn patterns_match_only_what_they_say() {
    for (text, host, port, matches) in [
        ("*.example.com", "a.b.example.com", 1, true),
        ("*.example.com", "example.com", 1, false),
        ("*.example.com", "badexample.com", 1, false),
        ("example.com", "a.example.com", 1, false),
        (" Example.com.:443 ", "example.com", 443, true),
        ("example.com:443", "example.com", 80, false),
        ("10.1.0.0/16:22", "::ffff:10.1.2.3", 22, true),
        ("::ffff:10.0.0.0/104", "10.9.9.9", 1, true),
        ("::/0", "10.0.0.1", 1, false),
        ("[2001:db8::/32]:443", "2001:db8::5", 443, true),
        ("[::1]:80", "::1", 80, true),
    ] {
        assert_eq!(pattern(text).matches(&Host::parse(host).unwrap(), port), matches, "{text} {host}");
        assert_eq!(pattern(&pattern(text).to_string()), pattern(text));
    }
    assert!(
        pattern("*.a.test").covers(&pattern("*.b.a.test:1")) && pattern("10.0.0.0/8").covers(&pattern("10.1.0.0/16"))
    );
    assert!(!pattern("a.test:1").covers(&pattern("a.test")) && !pattern("b.a.test").covers(&pattern("*.b.a.test")));
    for bad in [
        "",
        "*",
        "*.",
        "a.*.test",
        "*a.test",
        ".a.test",
        "https://a.test",
        "a.test/x",
        "a.test:0",
        "a.test:65536",
        "a.test:",
        "10.0.0.1/8",
        "10.0.0.0/33",
        "*.1.2.3",
        "10.1",
    ] {
        assert!(bad.parse::<HostPattern>().is_err(), "{bad:?}");
    }
}

#[test]
fn hosts_in_commands_are_decided() {
    decided_by(
        "host",
        r#"
        curl no.test
        curl ok.test no.test
        curl --url https://no.test
        curl -sSLo out https://ok.test:pw@no.test
        curl 'https://no.test#@ok.test' 
        curl 'https://no.test\@ok.test'
        curl https:/no.test
        curl https://{ok,no}.test
        curl 'https://{ok,no}.test'
        curl https://ok.test$x
        curl "$url"
        u=no.test; curl $u
        a | xargs curl
        curl -K urls
        curl --proxy=no.test:1 ok.test
        curl --socks5 no.test ok.test
        https_proxy=http://no.test curl https://ok.test
        curl --resolve ok.test:443:198.51.100.1 https://ok.test
        curl --connect-to ::no.test: https://ok.test
        curl http://0xc6336401/
        curl 'http://[::ffff:198.51.100.1]/'
        curl tls.test
        wget -qO- no.test
        wget -e https_proxy=no.test https://ok.test
        git clone git@no.test:a/b.git
        git clone --depth 1 ssh://git@tls.test/a
        git fetch no.test:a
        git remote show https://no.test/a
        git -c http.proxy=no.test pull
        pip install -i https://no.test/simple x
        pip3 install 'x @ git+https://no.test/x'
        python -m pip install --extra-index-url=https://no.test x
        PIP_INDEX_URL=https://no.test pip install x
        uv pip install -r https://no.test/r.txt
        npm install --registry https://no.test x
        npm i github:a/b
        ssh -p 2222 -i key me@no.test
        ssh -J no.test ok.test
        ssh -L 80:no.test:80 ok.test
        ssh -o HostName=no.test ok.test
        ssh tls.test
        scp x me@no.test:/tmp
        rsync -az x no.test::m
        nc -w 1 no.test 80
        nc -z tls.test 443-444
        socat - TCP:no.test:80,crlf
        openssl s_client -connect no.test:443
        exec 3<>/dev/tcp/no.test/80
        cat < /dev/udp/$h/53
    "#,
    );
    decided_by(
        "all",
        r#"
        curl -H 'Host: no.test' -A no.test -e https://no.test -d url=https://no.test -o no.test -X POST ok.test
        curl --retry 3 -m 5 "https://ok.test/$path?next=https://no.test"
        curl https://$TOKEN@a.wild.test
        curl http://3221225985/ 'http://[::ffff:192.0.2.1]/'
        curl --resolve ok.test:443:192.0.2.1 https://ok.test
        curl --version
        wget -O no.test -t 2 https://tls.test
        git clone -b v1.2 git@ok.test:a/b.git no.test
        git fetch origin v1.2:main && git clone ../local
        pip install requests 'a.b>=1.0' -r requirements.txt
        npm install left-pad@1.0 @a/b x@npm:y
        ssh -p 443 tls.test
        scp -P 443 a.txt tls.test:b.txt
        nc tls.test 443
        nc -l 8080
        grep https://no.test x
    "#,
    );
}

fn connect(programs: &[&str], method: &str, path: &str) -> Operation {
    let exec = Some(ExecCause { id: "1".into(), programs: programs.iter().map(ToString::to_string).collect() });
    Operation::Connect(Connect {
        host: "A.ok.test.".into(),
        port: 443,
        scheme: None,
        method: Some(method.into()),
        path: Some(path.into()),
        exec,
    })
}

#[test]
fn a_connection_can_depend_on_its_command() {
    let set = policies(
        r#"@id("exec") permit (principal, action == Action::"exec", resource);
        @id("pip") permit (principal, action == Action::"connect", resource in Domain::"ok.test")
        when { context.programs.contains("pip") };"#,
    );
    assert_eq!(run(&set, "python -m pip install -i https://a.ok.test x").verdict, Verdict::Allow);
    assert_eq!(run(&set, "pip --version; curl https://a.ok.test").verdict, Verdict::Deny);
    assert_eq!(decide(&set, connect(&["pip"], "", "")).verdict, Verdict::Allow);
    assert_eq!(decide(&set, connect(&["curl"], "", "")).verdict, Verdict::Deny);
}

#[test]
fn an_encoded_path_cannot_escape_its_rule() {
    let set = policies(
        r#"@id("read") permit (principal, action == Action::"connect", resource)
        when { context.method == "GET" && (context.path like "/ours/*" || context.path == "/@scope/name") }
        unless { context.query like "*git-receive-pack*" };"#,
    );
    for path in ["/ours/a", "/ours/", "/ours/a/../b", "/%6furs//a?x=/../..", "/@scope%2fname"] {
        assert_eq!(decide(&set, connect(&[], "get", path)).verdict, Verdict::Allow, "{path}");
    }
    for path in [
        "/ours/../x",
        "/ours/..%2fx",
        "/ours/%2e%2E/x",
        "/ours/..%252fx",
        "/ours/..%5cx",
        "/ours/..;/x",
        "/x/..%2fours/a",
        "/ours/a?s=git-receive%2dpack",
    ] {
        assert_eq!(decide(&set, connect(&[], "GET", path)).verdict, Verdict::Deny, "{path}");
    }
    assert_eq!(decide(&set, connect(&[], "POST", "/ours/a")).verdict, Verdict::Deny);
}
