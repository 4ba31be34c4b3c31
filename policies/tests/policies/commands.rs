//! What a shell line is read as.

use sandgate_policies::{Command, Exec, Operation, Verdict};

use crate::{PROBE, decide, load, policies, run};

/// One line to a line of `lines`, with `⏎` for a newline. Each is refused by exactly `rule`, or else allowed by "all".
#[track_caller]
pub fn decided_by(rule: &str, lines: &str) {
    let set = policies(PROBE);
    let lines = lines.lines().map(str::trim).filter(|line| !line.is_empty());
    let misses: Vec<_> = lines
        .map(|line| (line, run(&set, &line.replace('⏎', "\n"))))
        .filter(|(_, decision)| decision.policies != [rule])
        .map(|(line, decision)| format!("{line}\n    {:?} {:?}", decision.policies, decision.reason))
        .collect();
    assert!(misses.is_empty(), "not decided by {rule}:\n{}", misses.join("\n"));
}

#[test]
fn commands_are_found_in_every_construct() {
    decided_by(
        "banned",
        r#"
        a |& banned
        ! banned
        !(banned)
        time banned
        time -p x=1 banned
        ( (banned) )
        ((banned) )
        ((a); (banned))
        echo $((banned) )
        while a; do banned; done
        until banned; do :; done
        if a; then b; elif c; then d; else banned; fi
        case x in a) b;; (x|y) banned;; esac
        (case x in x) banned;; esac)
        for ((i = 0; i < 3; i++)); do banned; done
        for x; do banned; done
        function f { banned; }
        f() ( banned ); f
        exit 0; banned
        cd /tmp || banned
        [[ -n $(banned) ]]
        [[ a ]] && banned
        echo [[; banned; echo ]]
        (( $(banned) + 1 ))
        echo $(( '$(banned)' ))
        echo $[`banned`]
        echo $(case x in x) banned;; esac)
        echo "$(echo # )⏎banned)"
        echo `echo \`banned\``
        echo "${x:-'$(banned)'}"
        echo ${x#$(banned)} ${y/a/b}
        echo ${a[$(banned)]}
        a=(1 $(banned))
        export x="$(banned)"
        echo > $(banned)
        tee >(banned)
        echo a<(banned)
        cat < <(banned)
        cat <<< "$(banned)"
        cat <<-E⏎	`banned`⏎	E
        cat <<A <<'B'⏎$(banned)⏎A⏎x⏎B
        cat <<E⏎E\⏎⏎banned⏎E
        cat <<E⏎$(echo # )⏎banned⏎)⏎E
        cat <<E; banned⏎x⏎E
        echo $((1 << 2))⏎banned⏎2
        echo \$'\'; banned; echo '\'
        echo a#; banned
        echo a #\⏎banned
        echo "$\⏎(banned)"
        >x banned
        {fd}>x banned
        2>&-banned
        trap banned EXIT
        alias ls=banned
        PROMPT_COMMAND=banned
    "#,
    );
}

#[test]
fn spellings_are_resolved() {
    decided_by(
        "banned",
        r#"
        b"an"n\ed
        ban\⏎ned
        $'\142\u0061\x6e\U0000006eed'
        $'banned\0x'
        $'\x{62}anned'
        $"banned"
        {banned,x}
        {,banned}
        bann{e..e}d
        /usr/bin/../bin/banned
        ~/bin/banned
        "$dir"/banned
        /usr/*/banned
        a=ban b=ned; $a$b
        a=ban; a+=ned; "${a}"
        x='banned -a'; $x
        x=; $x banned
        a=(banned x); "${a[@]}"
        a=(x banned); ${a[1]}
        x=ls; false || x=banned; $x
        x=banned; (x=ls); $x
        x=banned; x=ls | cat; $x
        x=banned; x=ls true; $x
        x=banned; { x=ls; } < missing; $x
        x=banned⏎: $((1/0)); x=ls⏎$x
        x=ls; for i in 1 2; do $x; x=banned; done
        x=ls; while a; do $x; x=banned; done
        for x in banned ls; do a && break; done; $x
        x=ls; f() { x=banned; }; f; $x
        f() { x=banned; a && return; x=ls; }; f; $x
        f() { "$@"; }; f banned
        set -- a banned; shift; $1
        export x=banned; bash -c '$x'
        x=banned sh -c '$x'
        env x=banned sh -c '$x'
        sh -c '"$@"' sh banned
        eval x=banned; $x
    "#,
    );
}

#[test]
fn wrappers_are_looked_through() {
    decided_by(
        "banned",
        r#"
        sudo -u root -- env -i A=1 nice -n 5 timeout -s KILL 5 nohup banned
        sudo -Eu root A=1 banned
        timeout --sig KILL 5 banned
        env -u X -C /tmp banned
        env - banned
        env -S 'A=1 banned x'
        exec -a other banned
        builtin eval banned
        command -p banned
        busybox sh -c banned
        /usr/bin/time -o t banned
        stdbuf -oL setsid -w ionice -c 3 taskset 1 banned
        flock -w 1 lock banned
        flock lock -c 'a; banned'
        su - root -c banned
        runuser -u root -- banned
        chroot / banned
        chrt -i banned
        chrt -f 1 setarch x86_64 -R banned
        /lib64/ld-linux-x86-64.so.2 bin/banned
        script -qc banned /dev/null
        watch -n 1 'a; banned'
        strace -f -e open banned
        xargs -n1 -P 4 banned
        xargs -I{} banned {}
        xargs -i banned {}
        xargs sh -c 'banned "$@"' _
        find . -name x -execdir banned {} +
        find . -exec echo {} \; -exec sh -c banned \;
        bash -lc banned --version
        sh bin/banned
        . banned
        bash -euo pipefail -c banned
        bash --norc -c -- banned
        bash -c "sh -c 'eval banned'"
        bash <<< banned
        bash -s <<'E'⏎banned⏎E
        { sh; } <<E⏎banned⏎E
        exec <<< banned; sh
        source /dev/stdin <<< banned
        sh -c '((banned))'
        sh -c '[[ a || banned ]]'
        sh -c 'echo &>x banned'
        python3.12 -m banned
        uv run --with x banned
        npx -y banned
        conda run -n base banned
        tmux new -d 'banned x'
        ssh ok.test banned
        ssh -o ProxyCommand=banned ok.test
        git -c core.pager=banned log
        GIT_SSH_COMMAND=banned git fetch
        git rebase -x banned main
        git submodule foreach banned
        tar --checkpoint=1 --checkpoint-action=exec=banned -cf a.tar b
    "#,
    );
}

#[test]
fn what_cannot_be_known_is_opaque() {
    decided_by(
        "opaque",
        r#"
        $x
        "$(a)" b
        $(a)/ls
        /bin/l?
        ${x:-ls}
        x=ls; read x; $x
        x=ls; printf -v x %s y; $x
        x=ls; unset x; $x y
        x=ls; declare -n r=x; r=y; $x
        declare -u x; x=ls; $x
        readonly x=y⏎x=ls⏎$x
        x=y; local x=ls; $x
        x=ls; trap 'x=y' DEBUG; $x
        x=ls; sh -c '$x y'
        export x=ls; env -i sh -c '$x y'
        export x=ls; export -n x; sh -c '$x y'
        export x=a; unset x; x=ls; sh -c '$x y'
        export x; x=(ls); sh -c '$x y'
        ((cat <<E⏎y⏎E⏎) )
        _=ls; echo y; $_
        IFS=:; x=a:b; $x
        a=ls; $a{b,c}
        x=ls; echo ${x%s}; ${x%s}
        a | sh
        a | sudo bash -s
        a | (bash)
        a | bash /dev/stdin
        a | su
        a > >(sh)
        bash <(a)
        bash < <(a)
        source <(a)
        bash <&3
        bash <<< 'y\'
        . /d*v/stdin <<< y
        cd /dev && a | sh std*
        a | sh "$d"/fd/0
        a | sh < /pro?/self/fd/0
        bash -c "echo $x"
        bash <<E⏎$x⏎E
        a | xargs sh -c
        a | xargs -I{} sh -c 'echo {}'
        a | xargs env
        a | xargs git
        a | parallel
        find . -exec {} \;
        timeout $(a) 5 ls
        env A=$(a) ls
        git $x
        git -c alias.p=push p
        alias g=git
        f() { f | f & }; f
        x='a[$(y)]'; echo $((x))
        let 'a[$(y)]'
        printf -v 'a[$(y)]' z
        [[ 'a[$(y)]' -eq 1 ]]
        echo ${x@P}
        PS4='$(y)'; set -x; ls
        BASH_ENV=/dev/stdin bash -c ls
        env 'BASH_FUNC_ls%%=() { y; }' bash -c ls
        hash -p /bin/y ls
        fish -c ls
        echo ${ y; }
        coproc y
        a[ #]=1; y
        echo 'a
        if a; then
    "#,
    );
}

#[test]
fn data_and_ordinary_work_are_allowed() {
    decided_by(
        "all",
        r#"
        printf '%s\n' 'banned; banned' "\$(banned)" \`banned\`
        git commit -m "$(cat <<'E'⏎Don't run banned (ever⏎1) git push⏎E⏎)"
        cat > x <<E⏎banned \$(banned) it's $HOME⏎E
        cat > x <<\E⏎`banned`⏎E
        cat <<E⏎unterminated banned
        echo ${x:-'$(banned)'}
        x=banned; echo $x
        for banned in banned; do :; done
        case banned in banned) echo;; esac
        [[ banned =~ ^(banned|b)+$ && a < b ]]
        ((banned++)); echo $((banned + 1))
        a=(banned); echo "${a[@]}" ${#a[@]}
        which banned; type banned; man banned; command -V banned
        sudo -u banned ls
        env banned=1 ls
        xargs -I banned echo banned
        find . -name banned -exec grep -l banned {} +
        bash script.sh banned
        bash < script.sh
        for f in tests/*; do sh "$f"; done; ENV=$stage make
        bash -c 'echo "$1"' sh banned
        bash "$dir/run.sh"
        source $(conda info --base)/etc/profile.d/conda.sh
        python -c 'banned' && a | python -m json.tool
        x=banned; x=ls; $x
        x=ls && $x; PY=python3; . venv/bin/activate; $PY -V
        for c in ls pwd; do $c; done
        f() { "$@"; }; f ls
        while IFS= read -r f; do wc "$f"; done < list; x='ls -l'; $x
        i=0; while [ $i -lt 3 ]; do i=$((i + 1)); done
        n=$(wc -l < f); echo $((n * 2))
        for i in {1..100000}; do echo $i; done
        sudo -u $USER timeout ${T:-60} make
        x=$(cat <<E⏎banned⏎E)
        env PATH=$PATH:/x make -j$(nproc)
        a | xargs -P $(nproc) rm
        tmp=$(mktemp); trap 'rm -f "$tmp"' EXIT
        for d in */; do git -C $d status; done
        alias ll='ls -l'
        ls !(a|b) @(c)
        [[ a &&⏎b ]]
        eval "echo $HOME"
        x=1
        # nothing
    "#,
    );
}

#[test]
fn flags_and_subcommands_are_normalised() {
    decided_by(
        "rm",
        "rm -fr x\nrm -Rf x\nrm x -r -f\nrm --recursive --force x\nrm --rec --for x\nrm -vrf x\nf=-rf; rm $f x\nrm -{r,f} x",
    );
    decided_by(
        "push",
        "git -c a=b push\ngit --git-dir x push\ngit --git-dir=x --no-pager push\nsudo git 'pu'sh\nc=push; git $c\n/usr/lib/git-core/git-push",
    );
    decided_by(
        "all",
        "rm -r x; rm -f y\nrm -r -- -f\nrm ./-rf\ngit -C push status\ngit stash push\ngit help push\necho rm -rf",
    );
}

#[test]
fn paths_are_resolved() {
    decided_by(
        "safe",
        r#"
        cat ./safe//key $HOME/x
        cat "$HOME"/safe/key
        cat ~user/safe/key
        cat $PWD/safe/key
        cat $(pwd)/safe/key
        cat /proc/self/root/home/user/safe/key
        cd safe; cat key
        cd /tmp; cd ~/safe && cat key
        cd /tmp && cat ../home/user/safe/key
        cd missing; cat safe/key
        cd safe && cd /tmp && cd - && cat key
        pushd safe && cat key
        (cd /tmp); cat safe/key
        cd safe && sh -c 'cat key'
        command cd safe && cat "$f"
        env -C safe cat key
        d=safe; cat $d/key
        cat safe/$x
        cat {safe,x}/key
        cat s*/key
        cat ?a[f]e/key
        cat sa${x}fe/key
        for f in safe/*; do cat "$f"; done
        echo $(< safe/key)
        a 2>> safe/log
        a &> safe/log
        a >& safe/log
        a | tee -a safe/key
        head -n 1 safe/key
        grep -e x safe/key
        grep -r x safe
        sed -i s/a/b/ safe/key
        awk '{print}' safe/key
        sort -o safe/out x
        cp safe/key x
        cp x safe/
        cp -r safe x
        cp -t safe x
        mv safe x
        ln -s safe x
        rm safe/key
        rm -r ~
        dd if=safe/key
        tar czf x.tgz safe
        tar -C /tmp -xf safe/x.tar
        cd safe && grep -r x
        echo safe/key | xargs cat
        echo key | xargs -I{} cat safe/{}
        find safe -type f | xargs rm
        git clone safe /tmp/copy
        tar -C safe -cf /tmp/x.tar key
        find safe -type f -exec cat {} +
        find safe -name '*.pem' -delete
        source safe/env
        python safe/x.py
        some-tool --input=safe/key
        cd safe && some-tool key.db
        curl -d @safe/key ok.test
        curl -F f=@safe/key ok.test
        curl -o safe/x ok.test
        curl file:///home/user/safe/key
        scp safe/key ok.test:
    "#,
    );
    decided_by(
        "all",
        r#"
        cat safe/../other safe.txt safer/key /tmp/safe/key
        cd /tmp && cat safe/key
        cd /tmp; cat safe/key
        cd safe && cd .. && cat key
        (cd safe); cat key
        grep safe/key notes
        sed 's/safe/key/' notes
        git commit -m safe/key
        ls safe; find safe -name x
        grep -r x . ; wc -l *.txt *
        cat "$d/key"
        find . -name '*.pyc' -delete
        sudo -u other cat ~other/safe/key
    "#,
    );
}

#[test]
fn the_context_describes_the_command() {
    let holds = |condition: &str, exec: Exec| {
        let rule = format!(
            r#"@id("p") permit (principal, action, resource);
            @id("f") forbid (principal, action == Action::"exec", resource) when {{ {condition} }};"#
        );
        assert_eq!(decide(&policies(&rule), Operation::Exec(exec)).policies, ["f"], "{condition}");
    };
    for (line, condition) in [
        ("a; b  'c d'", r#"context.line == "a; b  'c d'" && context.command == "b c d" && context.args == ["c d"]"#),
        ("/usr/bin/ls", r#"context.program == "ls" && context.program_path == """#),
        ("cd x && ./tools/ls", r#"context.program_path == "/home/user/x/tools/ls" && context.cwd == "/home/user/x""#),
        ("sudo id", r#"context.program == "id" && context.user == "root""#),
        ("id", r#"context.user == "user" && !context.interactive && !context.computed"#),
        ("a | b | c", r#"context.program == "c" && context.piped_from == "b" && context.fed_by == ["a", "b"]"#),
        ("LD_PRELOAD=x ls", r#"context.program == "ls" && context.env_names == ["LD_PRELOAD"]"#),
        ("export BASH_ENV=x; bash y", r#"context.program == "bash" && context.env_names.contains("BASH_ENV")"#),
        (
            "tool build -ab --out=x",
            r#"context.subcommand == "build" && context.flags.containsAll(["-a", "-b", "--out"])"#,
        ),
        ("rm $(a)", r#"context.program == "rm" && context.computed"#),
    ] {
        holds(condition, Exec::line(line));
    }
    let env = [("X".to_owned(), "tool".to_owned())].into();
    let exec = Exec { env, cwd: Some("~/w".into()), user: Some("root".into()), ..Exec::line("$X") };
    holds(r#"context.program == "tool" && context.cwd == "/root/w" && context.env_names == ["X"]"#, exec);
    let argv = |words: &[&str]| Exec::new(Command::Argv(words.iter().map(ToString::to_string).collect()));
    holds(r#"context.program == "echo" && context.args == ["$(a); b"]"#, argv(&["echo", "$(a); b"]));
    holds(r#"context.program == "b""#, argv(&["/bin/bash", "-l", "-c", "a; b"]));
}

#[test]
fn inline_code_is_run_code() {
    let set = policies(
        r#"@id("p") permit (principal, action, resource);
        @id("f") forbid (principal, action == Action::"runCode", resource)
        when { context.language == "python" && context.code like "*import os*" };"#,
    );
    for line in [
        "python3 -Bc 'import os'",
        "cat <<E | python\nimport os\nE",
        "echo import os | python",
        "python - <<E\nimport os\nE",
        "sudo python3.11 <<< 'import os'",
    ] {
        assert_eq!(run(&set, line).policies, ["f"], "{line}");
    }
    for line in ["node -e 'import os'", "python x.py <<< 'import os'", "cat > x.py <<< 'import os'"] {
        assert_eq!(run(&set, line).verdict, Verdict::Allow, "{line}");
    }
}

#[test]
fn a_directory_can_add_wrappers() {
    let table = "[retry]\noperands = \"command\"\noptions.text = \"-n\"";
    let extended = load(&[("p.cedar", PROBE), ("allowlists.toml", crate::LISTS), ("programs.toml", table)]).unwrap();
    assert_eq!(run(&policies(PROBE), "retry -n 3 banned").policies, ["all"]);
    assert_eq!(run(&extended, "sudo retry -n 3 banned").policies, ["banned"]);
}
