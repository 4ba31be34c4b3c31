//! Lines that people really write, under the default packs.

use sandgate_policies::Verdict;

use crate::commands::decided_by;
use crate::{load, run};

/// One line to a line of `lines`, with `⏎` for a newline. Each is refused first by `rule`, or allowed if that is empty.
#[track_caller]
fn refused_by(rule: &str, lines: &str) {
    let set = load(&[("packs.toml", "packs = ['default', 'git-safety']")]).unwrap();
    let lines = lines.lines().map(str::trim).filter(|line| !line.is_empty());
    let misses: Vec<_> = lines
        .map(|line| (line, run(&set, &line.replace('⏎', "\n"))))
        .filter(|(_, it)| {
            if rule.is_empty() {
                it.verdict != Verdict::Allow
            } else {
                it.policies.first().is_none_or(|first| first != rule)
            }
        })
        .map(|(line, decision)| format!("{line}\n    {:?} {:?}", decision.policies, decision.reason))
        .collect();
    assert!(misses.is_empty(), "not decided by `{rule}`:\n{}", misses.join("\n"));
}

#[test]
fn nested_loops_are_read_whatever_they_cost() {
    let nest = |body: &str| {
        let loops: String = "abcde".chars().map(|name| format!("for {name} in 1 2 3; do ")).collect();
        format!("{loops} n=\"$a-$b-$c-$d-$e\"; {body} {}", "done; ".repeat(5))
    };
    for skip in ["continue", "break", "continue 2", "m=$n"] {
        decided_by(
            "all",
            &nest(&format!("[ -f \"$n\" ] && {skip}; [ -d \"$n\" ] && k=$n; train \"$n\" > \"out/$n\";")),
        );
        decided_by("banned", &nest(&format!("[ -f \"$n\" ] && {skip}; [ -d \"$n\" ] && k=$n; banned \"$n\";")));
    }
    decided_by("banned", "x=ls; for i in 1 2; do $x; x=banned; a && continue; x=ls; done");
    let doubling = format!("a=x;{}", "a=$a$a;".repeat(64));
    let calls: String = (0..40).map(|n| format!("f{n}() {{ f{0}; f{0}; }}; ", n + 1)).collect();
    decided_by("all", &format!("{doubling} echo $a\n{calls} f0"));
    decided_by("banned", &format!("{doubling} banned\n{calls} g() {{ banned; }}; f0; g"));
    decided_by("opaque", &format!("{doubling} $a\n{calls} x=ls; g() {{ x=y; }}; f0; g; $x"));
}

#[test]
fn a_delete_is_also_decided_with_its_variables_empty() {
    refused_by(
        "delete-system",
        r#"
        rm -rf $OUT/*
        rm -rf "$A/$B"
        rm -f "${LOGS}"/*
        root=$(cat where); rm -rf "$root/"*
        rm -rf /usr/"$lib"
        find "$DIR"/ -delete
        rsync -a --delete empty/ "$DEST/"
    "#,
    );
    refused_by(
        "delete-home",
        r#"
        rm -rf ~/"$name"
        rm -rf "$prefix"*
        cd $BUILD && rm -rf *
        cd "$1" || exit; rm -r ./*
    "#,
    );
    refused_by(
        "",
        r#"
        rm -rf "$OUT" "$OUT/build" build/"$name" /tmp/$$ /home/$USER/cache /home/$name/cache
        rm -f "$dir/$file"
        rm -rf "${OUT:?not set}"/* "${DIR:-build}"/*
        : "${OUT:?}"; rm -rf "$OUT"/*
        [ -n "$OUT" ] && rm -rf "$OUT"/*
        if [[ -d $OUT ]]; then rm -rf "$OUT"/*; fi
        set -eu; rm -rf "$OUT"/*
        d=$(mktemp -d); cd "$d" && rm -rf ./* "$d"/*
        for d in $(ls); do rm -rf "$d"/*; done
    "#,
    );
}

#[test]
fn a_failed_cd_counts_unless_it_ends_the_script() {
    refused_by("", "set -e; cd a; rm -rf *\nset -o errexit⏎cd a⏎rm -rf *\nbash -ec 'cd a; rm -rf *'");
    refused_by(
        "delete-home",
        r"
        set -e; set +e; cd a; rm -rf *
        set -e; cd a && ls; rm -rf *
        set -e; { cd a; rm -rf *; } || true
        set -e; f() { cd a; rm -rf *; }; if f; then :; fi
        set -e; echo $(cd a; rm -rf *)
        set -e; sh -c 'cd a; rm -rf *'
    ",
    );
}

#[test]
fn ordinary_unknown_words_are_not_opaque() {
    refused_by(
        "",
        r#"
        eval "$(pyenv init -)"; eval $(opam env); eval `ssh-agent`; eval "$(/opt/conda/bin/conda shell.bash hook 2> /dev/null)"
        . <(helm completion bash); eval "$(direnv hook bash)"; eval "$(dircolors -b)"
        timeout $LIMIT make; sudo -u $OWNER nice -n $N make; env MODE=$STAGE make
        git -C $REPO checkout $BRANCH; git -C $(git rev-parse --show-toplevel) status
        $VENV/bin/pip list; ${GOPATH}/bin/lint; $(npm bin)/tsc
        docker run -u $(id -u):$(id -g) $OPTIONS image --flag; docker exec $(docker ps -q) ls
        su $(getent passwd 1000 | cut -d: -f1) -s /bin/bash -c 'make test'
        tmux send-keys -t w C-c; tmux send-keys -t w make Space test C-m; screen -S w -X stuff $'make\n'
        ls | parallel -j4 'convert {} {.}.png'; parallel gzip ::: *.log; parallel ::: ls pwd
        echo 'make test' | sh; eval "$(cat <<'E'⏎make⏎E⏎)"
        sh -c '[ -n "$1" ] && mode=$(stat -c %a "$1"); [ $((0$mode & 022)) -ne 0 ]' sh a
    "#,
    );
    decided_by(
        "opaque",
        r#"
        eval "$(ssh-agent cat x)"
        eval "$(ssh-agent -a "$(a)")"
        eval "$(pyenv init -; a)"
        eval "$(pyenv init -)$(a)"
        pyenv() { a; ssh-agent; }; eval "$(pyenv init -)"
        x=$(a); timeout $x ls
        read x; git -C $x status
        git -C $(TMPDIR='a b' mktemp) status
        git -C $REPO x $(a)
        IFS=:; git -C $REPO status
        su -s /usr/bin/python3 -c ls
        tmux send-keys ban
        tmux send-keys ban Tab Enter
        tmux send-keys "$(a)" Enter
        a | parallel {} x
        a | parallel "sh -c 'echo {}'"
        parallel echo '{= 1 =}' ::: a
        echo 'a\nb' | sh
        echo() { a; }; echo ls | sh
        x='a["]"$(y)]'; echo $((x))
    "#,
    );
    decided_by("push", "git -C $EMPTY x push");
}

#[test]
fn wrappers_of_tools_containers_and_secrets_are_looked_through() {
    decided_by(
        "banned",
        r#"
        timeout $EMPTY 5 banned
        su app -s /bin/sh -c banned
        mise x node@20 -- banned
        asdf exec banned
        nvm exec 20 banned
        rustup run stable banned
        nix develop .#a -c banned
        nix-shell -p a --run banned
        uv tool run --from a banned
        docker run --rm -e A=1 -v a:/a image banned
        docker run --entrypoint banned image
        docker compose -f a.yml exec -T web sh -c banned
        kubectl -n a exec pod -c web -- banned
        bwrap --ro-bind / / --dev /dev banned
        ip netns exec a banned
        systemd-run --scope -p A=1 banned
        gdb -batch --args banned
        perf stat -e cycles banned
        hyperfine -w 1 ls banned
        ls | entr -r banned
        fd -e py -x banned
        mpirun -np 4 banned
        npx cross-env A=1 banned
        dotenv -e a.env -- banned
        dotenv run banned
        aws-vault exec profile -- banned
        some-new-tool run --flag -- banned
        tmux send-keys -t w ban ned Enter
        screen -X stuff $'banned\n'
        parallel ::: ls banned
        echo banned | bash
    "#,
    );
    decided_by("safe", "parallel cat ::: safe/key\necho safe/key | parallel cat {}");
    decided_by("all", "some-tool test -- banned\ndocker pull banned\nkubectl get pod banned\nfd banned");
}

#[test]
fn only_a_wide_delete_or_a_real_disk_is_refused() {
    refused_by(
        "",
        r#"
        cp -r app/.[!.]* app/.??* /tmp/x; mv "$tmp"/.* app
        find / -name __pycache__ -exec rm -rf {} +; find /home -name core -delete; find /home -mtime +7 -delete
        rsync -a --delete site ~/; rsync -a --delete site/ ~/public/
        mkswap swapfile; parted -s disk.img mklabel gpt; sfdisk -d /dev/sda; mkfs.ext4 --help; reboot --help
        git remote set-url origin git@code.test:a.git; pip config set global.index-url https://a.test; curl app.localhost
        K=$(openssl rand -hex 8); node -e "f('$K')"
    "#,
    );
    refused_by(
        "credential-files",
        "cat ~/.*/id_rsa\ncat /h*/*/.??*/id_rsa\ncat app/.s*/id\nfind /etc -name shadow -exec cat {} +",
    );
    refused_by("delete-home", "find /home -name user -exec rm -rf {} +\nrsync -a --delete empty/ ~\nnpx rimraf ~");
    refused_by("format-disk", "cd /dev && mkfs.ext4 sda\nwipefs -a /d?v/sda\nmkfs \"$disk\"\nparted");
    refused_by("remote-code", "openssl s_client -connect localhost:1 | python3");
}

#[test]
fn git_safety_tells_a_discard_from_a_dry_run() {
    refused_by(
        "git-discard-work",
        "git switch --discard-changes a\ngit restore :/\ngit worktree remove -f a\ngit stash drop",
    );
    refused_by(
        "git-skip-hooks",
        "SKIP=lint git commit\ngit -c core.hookspath=x push\ngit config core.hooksPath /dev/null",
    );
    refused_by(
        "",
        "git push -fn origin main; git checkout -b fix; git worktree remove a; HUSKY=0 git status; git config core.hooksPath .husky",
    );
}

#[test]
fn advice_names_the_cause() {
    let set = load(&[("packs.toml", "packs = ['default']")]).unwrap();
    for (line, cause, advice) in [
        ("t=$(a); timeout $t make", "an unquoted word", "double quotes"),
        ("$(a)/bin/make", "an unquoted word", "double quotes"),
        ("git $(a)", "a computed word", "Write out the command"),
        ("cat ~/.s*/id*", "the glob `/home/user/.s*/id*` could match it", "narrow the glob"),
        ("rm -rf \"$OUT\"/*", "if $OUT is empty", "\"${OUT:?}\""),
        ("cd a; rm -rf *", "if `cd /home/user/a` fails", "`&&`"),
        ("rm -rf ~", "`/home/user` is refused", "Delete only what you made"),
    ] {
        let decision = run(&set, line);
        assert!(decision.reason.as_ref().unwrap().contains(cause), "{decision:?}");
        assert!(decision.advice.as_ref().unwrap().contains(advice), "{decision:?}");
    }
    // Quoting would not make this one allowed.
    let set = crate::policies(&crate::PROBE.replace("context.opaque", "context.program == \"timeout\""));
    assert_eq!(run(&set, "timeout $(a) make").advice, None);
}

#[test]
fn a_tool_is_named_without_its_version() {
    let rule = r#"@id("p") permit (principal, action, resource);
        @id("f") forbid (principal, action == Action::"exec", resource)
        when { context.tool == "pip" && context.subcommands.contains("config set") && context.text like "* user *" };"#;
    for line in ["pip3 config set USER", "python3.12 -m pip -q Config set\tuser x", "uvx pip@24 config set user"] {
        assert_eq!(run(&crate::policies(rule), line).policies, ["f"], "{line}");
    }
}
