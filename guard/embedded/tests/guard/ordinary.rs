//! Ordinary work is the same with the guard as without it.

use sandgate_guard_protocol::RunAs;

use crate::sandbox::{Kernel, NATIVE, Sandbox, every_kernel, has_root_for, python};

fn assert_same_as_unguarded(kernels: &[Kernel], line: &str, shows: &str) {
    for &kernel in kernels {
        let (plain, guarded) = (Sandbox::new(kernel), Sandbox::new(kernel));
        let seen = |sandbox: &Sandbox, ran: crate::sandbox::Ran| {
            (ran.code, (ran.stdout + &ran.stderr).replace(&sandbox.home, "~"))
        };
        let expected = seen(&plain, plain.run_outside(r#"bash -c "$1""#, line));
        assert!(expected.1.contains(shows), "{kernel:?} {expected:?}");
        assert_eq!(seen(&guarded, guarded.run(line)), expected, "{kernel:?}");
        assert_eq!(guarded.gateway.state().asked, [], "{kernel:?}");
    }
}

#[test]
fn files_behave_as_they_do() {
    let line = r#"umask 027; mkdir -p a/b; echo 1 > a/f; echo 2 >> a/f; find a a/f -maxdepth 0 -printf '%m %p\n'; ln a/f a/h; ln -s f a/s; cat a/s a/h
        mv a c; mv c/b c/d/; rmdir c; rmdir c/d/; rm c/missing; cat c; cat c/f/; mkdir c; echo > c; echo > none/f; ln -s loop loop
        cat loop; ln -s new dangling; echo 3 > dangling; cat new; ln dangling same; readlink same; (set -C; echo > new)
        truncate -s 1 new; wc -c < new; cp -a c e; find c e | sort; rm -r c e; touch 'odd name
'; echo odd*; touch $'\xff'; rm $'\xff'; cat $(printf 'x%.0s' {1..300}); exec 5> gone; rm gone; echo 4 >&5; cat /dev/fd/5; echo END"#;
    assert_same_as_unguarded(&every_kernel(), line, "640 a/f");
}

#[test]
fn pipes_streams_and_proc_self_are_the_processs_own() {
    let line = "mkfifo p; cat p & echo 1 > p; wait; cat <(echo 2); echo 3 > /dev/stdout; echo 4 | cat /dev/stdin; cat /proc/self/comm
        ln -s /dev/stdout log; echo 5 > log; cd /proc; head -c 9 self/status; cd ~; timeout 0.2 cat p; echo 6 > p & sleep 0.2; cat p";
    assert_same_as_unguarded(&every_kernel(), line, "cat\n5\nName:\thea6");
}

#[test]
fn a_signal_ends_a_wait_for_a_named_pipe() {
    let program = python(
        "import signal
os.mkfifo('p'); signal.signal(signal.SIGALRM, lambda *_: sys.exit('interrupted')); signal.setitimer(0, 0.2); open('p')",
    );
    assert_same_as_unguarded(&every_kernel(), &program, "interrupted");
}

#[test]
fn programs_start_as_they_do() {
    let line = r#"printf '#!/bin/sh -e\necho "$0" "$@"\n' > s; printf '#! ./s  two words \n' > nested; echo 'echo plain' > bare
        printf '#!/usr/bin/env sh\necho env\n' > e; printf '#!/missing\n' > m; touch dull; chmod +x s nested bare e m
        ./s a 'b c' ''; ./nested x; ./bare; ./e; ./m; ./dull; ./bin; absent; (exec -a other sh -c 'echo $0'); /bin/echo $(seq 20000) | wc -c
        python3 -c 'import os, threading; threading.Thread(target=lambda: os.execv("/bin/echo", ["echo", "thread"])).start()'"#;
    assert_same_as_unguarded(&every_kernel(), line, "./nested x\nplain");
}

#[test]
fn a_build_works() {
    let line = "git init -q r && cd r && echo 'int main() { return 7; }' > m.c && printf 'm: m.c\\n\\tcc -o m m.c\\n' > Makefile
        make -s; ./m; echo exit $?; git add m.c; git -c user.name=n -c user.email=e commit -qm first; git clone -q . ../c; (cd ../c; echo *)";
    assert_same_as_unguarded(&every_kernel(), line, "exit 7\nm.c");
}

#[test]
fn the_command_keeps_its_pid_signals_and_exit_code() {
    let script = r#"system/guard run sh -c 'echo $$ > pid; trap "exit 5" TERM; while :; do sleep 0.01; done' & pid=$!
        until [ -s pid ]; do sleep 0.01; done; sleep 0.1; [ $pid = $(cat pid) ] && echo same; kill $pid; wait $pid; echo $?
        system/guard run sh -c 'kill -KILL $$'; echo $?; system/guard run absent; echo $?"#;
    for kernel in every_kernel() {
        let ran = Sandbox::new(kernel).run_outside(script, "");
        assert_eq!(ran.stdout, "same\n5\n137\n127\n", "{kernel:?} {ran:#?}");
    }
}

#[test]
fn a_terminal_has_job_control() {
    let driver = python(
        r#"import pty, time
pid, terminal = pty.fork()
if pid == 0:
    os.environ['PS1'] = 'ready> '
    os.execv('system/guard', ['guard', 'run', 'bash', '--norc', '-i'])
def type(keys, awaited):
    os.write(terminal, keys); shown = b''
    while awaited not in shown: shown += os.read(terminal, 4096)
type(b'', b'ready> ')
type(b'echo $((6 * 7)) > /dev/tty\n', b'42')
type(b'sh -c "echo \\$((6 * 8)); exec cat"\n', b'48'); type(b'\x1a', b'Stopped')
type(b'fg\n', b'exec cat'); time.sleep(0.3); type(b'\x03', b'ready> ')
type(b'cat vau\tk\t\n', b'refused by the rule')
type(b'exit 3\n', b'exit'); print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))"#,
    );
    for kernel in NATIVE {
        let ran = Sandbox::new(kernel).run_outside(r#"timeout 60 sh -c "$1""#, &driver);
        assert_eq!(ran.stdout, "3\n", "{kernel:?} {ran:#?}");
    }
}

#[test]
fn a_process_that_is_left_behind_stays_guarded_and_holds_up_nobody() {
    let line = "nohup sh -c 'until [ -e go ]; do sleep 0.01; done; cat vault/key bin/blocked > out; mv out done' > /dev/null 2>&1 &";
    let script = r#"system/guard run bash -c "$1" 2>&1 | cat; sleep 0.3; touch go; until [ -e done ]; do sleep 0.01; done; cat done"#;
    for kernel in every_kernel() {
        let sandbox = Sandbox::new(kernel);
        assert_eq!(sandbox.run_outside(script, line).stdout, "#!/bin/sh\necho RAN\n", "{kernel:?}");
        assert!(sandbox.gateway.settled().detached > 0, "{kernel:?}");
    }
}

#[test]
fn under_a_guard_that_is_root_each_process_has_its_own_rights_and_sudo_works() {
    if !has_root_for("sudo") {
        return;
    }
    let script = r#"mkdir etc work; mount -t overlay overlay -o lowerdir=/etc,upperdir=etc,workdir=work /etc
        echo 'tester:x:4321:4321::/:/bin/sh' >> /etc/passwd; echo 'tester:*:1:0:99999:7:::' >> /etc/shadow
        printf 'Defaults !syslog, !fqdn\ntester ALL=(ALL) NOPASSWD: ALL\n' > /etc/sudoers; mount -t tmpfs tmpfs /run
        echo private > private; chmod 600 private; mkdir -m 700 closed; echo x > closed/f; system/guard run bash -c "$1""#;
    let line = "echo $USER; cat private closed/f; touch own; echo 1 > /dev/stdout; sudo cat private; sudo touch roots; sudo cat vault/key
        sudo -u nobody touch nobodys; sudo -u nobody cat private; stat -c %U own roots nobodys; sudo rm system/guard; ls system
        sudo grep CapBnd /proc/self/status | { read _ caps; echo can trace $(( 0x$caps >> 19 & 1 )); }";
    for kernel in NATIVE {
        let mut sandbox = Sandbox::new(kernel);
        sandbox.launch.run_as = Some(RunAs { user: "tester".into(), sets: vec!["USER".into()], cwd: None });
        let ran = sandbox.run_with_privileges(script, line);
        assert_eq!(
            ran.stdout, "tester\n1\nprivate\ntester\nroot\nnobody\nguard\nstate\ncan trace 0\n",
            "{kernel:?} {ran:#?}"
        );
    }
}
