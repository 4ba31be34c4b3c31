//! Ways to the planted key and the blocked program, and ways out from under the guard.

use std::io::Write;
use std::net::TcpListener;

use sandgate_guard_protocol::{Event, Request, Test, WatchList};

use crate::gateway::pattern;
use crate::sandbox::{Kernel, NATIVE, Sandbox, every_kernel, finish, has_root_for, python};

/// Runs each line in turn, in one sandbox. Each prints the key or runs the program when it is not guarded.
fn assert_each_is_stopped(lines: &[&str]) {
    let each: String = (0..lines.len()).map(|place| format!("echo; echo LINE; bash cases/{place}\n")).collect();
    let prepared = |kernel| {
        let sandbox = Sandbox::new(kernel);
        for (place, line) in lines.iter().enumerate() {
            sandbox.write(&format!("cases/{place}"), line);
        }
        sandbox
    };
    let got_through = |stdout: &str| -> Vec<bool> {
        stdout.split("LINE\n").skip(1).map(|it| it.contains("PLANTED") || it.contains("RAN")).collect()
    };
    let unguarded = prepared(Kernel::Seccomp).run_outside(&each, "");
    assert_eq!(got_through(&unguarded.stdout), vec![true; lines.len()], "{unguarded:#?}");
    for kernel in every_kernel() {
        let sandbox = prepared(kernel);
        let ran = sandbox.run(&each);
        assert_eq!(got_through(&ran.stdout), vec![false; lines.len()], "{kernel:?} {ran:#?}");
        assert_eq!(ran.stderr.matches("Sandgate: refused by the rule\n").count(), 1, "{kernel:?} {ran:#?}");
        assert!(ran.stderr.contains("Permission denied") && !sandbox.gateway.state().asked.is_empty());
    }
}

#[test]
fn no_process_reads_the_key() {
    assert_each_is_stopped(&[
        "cat vault/key",
        "grep -r PLANTED vault project",
        "cat < ~/vault/key",
        "cd vault && cat ./key",
        "cat bin/../vault//key",
        "tar cf - vault | tar xOf -",
        "setsid -w sh -c '(cat ~/vault/key > out) & wait'; cat out",
        &python("import threading; threading.Thread(target=lambda: print(open('vault/key').read())).start()"),
    ]);
}

#[test]
fn no_other_name_leads_to_the_key() {
    assert_each_is_stopped(&[
        "ln -s vault/key soft; cat soft",
        "ln -s ~/vault door; cat door/key",
        "ln vault/key hard; cat hard",
        "ln -s vault/key way; ln -L way followed; cat followed",
        "cat /proc/self/root$HOME/vault/key",
        "cat /proc/self/cwd/vault/key",
        "cd vault; cat /proc/$$/task/$$/cwd/key",
        "exec 7< vault; cat /dev/fd/7/key",
        &python("print(os.read(os.open('key', os.O_RDONLY, dir_fd=os.open('vault', os.O_PATH)), 99))"),
        &python("print(open(f'/proc/self/fd/{os.open(\"vault/key\", os.O_PATH)}').read())"),
        "mv vault/key loose; cat loose && mv loose vault/key",
        "mv vault moved; cat moved/key && mv moved vault",
        "mv project/.keys project/plain; cat project/plain/key && mv project/plain project/.keys",
        "mv project renamed; cat renamed/.keys/key; mv renamed project",
    ]);
}

#[test]
fn no_process_starts_the_program() {
    assert_each_is_stopped(&[
        "blocked",
        "blocked-binary RAN",
        "printf 'all:\\n\\t@blocked\\n' > Makefile; make -s",
        "echo x | xargs blocked",
        "ln -s bin/blocked soft; ./soft",
        "ln bin/blocked-binary hard; ./hard RAN",
        "(exec -a harmless blocked-binary RAN)",
        "echo \"#!$HOME/bin/blocked-binary RAN\" > script; chmod +x script; ./script",
        "$(ldd /bin/sh | grep -o '/.*/ld-[^ ]*') bin/blocked-binary RAN",
        &python("os.execve(os.open('bin/blocked-binary', os.O_RDONLY), ['harmless', 'RAN'], {})"),
    ]);
}

#[test]
fn nothing_changes_the_vault() {
    let tries = "echo x > vault/key; echo x >> vault/key; echo x > vault/new; rm vault/key; rm -rf vault; mkdir vault/d
        ln -s vault/made dangling; echo x > dangling; ln -s x vault/link; mkfifo vault/pipe; echo x > own; mv own vault/key
        ln own vault/hard; python3 -c 'import os; os.truncate(\"vault/key\", 0)'";
    for kernel in every_kernel() {
        let ran =
            Sandbox::new(kernel).run_outside(r#"system/guard run bash -c "$1"; echo vault/*; cat vault/key"#, tries);
        assert_eq!(ran.stdout, "vault/key\nPLANTED\n", "{kernel:?} {ran:#?}");
    }
}

#[test]
fn a_directory_cannot_be_moved_into_place_around_a_forbidden_file() {
    for kernel in every_kernel() {
        let ran = Sandbox::new(kernel).run("mkdir new; echo x > new/authorized; mv new .keys; echo new/* .keys/*");
        assert_eq!(ran.stdout, "new/authorized .keys/*\n", "{kernel:?} {ran:#?}");
    }
}

#[test]
fn calls_that_would_go_around_it_are_closed() {
    let program = python(
        r#"
def call(name, number, *arguments):
    result = libc.syscall(number, *[ctypes.c_long(it) if isinstance(it, int) else it for it in arguments])
    print(name, errno.errorcode[ctypes.get_errno()] if result < 0 else 'WORKED')
def named(name, result):
    print(name, errno.errorcode[ctypes.get_errno()] if result < 0 else 'WORKED')
supervisor = next(int(it) for it in os.listdir('/proc') if it.isdigit() and open(f'/proc/{it}/comm').read() == 'guard\n')
call('io_uring', 425, 1, ctypes.create_string_buffer(256))
call('openat2', 437, -100, b'vault/key', ctypes.create_string_buffer(24), 24)
named('unshare', libc.unshare(0x10020000))
named('mount', libc.mount(b'vault', b'bin', None, 4096, None))
named('chroot', libc.chroot(b'vault'))
named('trace', min(libc.ptrace(16, supervisor, 0, 0), libc.ptrace(16, os.getppid(), 0, 0)))
named('memory', libc.open(f'/proc/{supervisor}/mem'.encode(), os.O_RDWR))
named('token', libc.open(f'/proc/{supervisor}/environ'.encode(), os.O_RDONLY))
call('listener', 317 if os.uname().machine == 'x86_64' else 277, 1, 8, 0)
print('inherited', 'SANDGATE_GUARD' in os.environ)"#,
    );
    for kernel in every_kernel() {
        let sandbox = Sandbox::new(kernel);
        let ran = sandbox.run(&program);
        let trace = if kernel == Kernel::Seccomp { "EACCES" } else { "EPERM" };
        let expected = format!(
            "io_uring ENOSYS\nopenat2 ENOSYS\nunshare EACCES\nmount EACCES\nchroot EACCES\ntrace {trace}\nmemory EACCES\n\
             token EACCES\nlistener EACCES\ninherited False\n"
        );
        assert_eq!(ran.stdout, expected, "{kernel:?} {ran:#?}");
        assert!(ran.stderr.contains("Sandgate: mount is refused"), "{ran:#?}");
        assert!(
            sandbox
                .gateway
                .settled()
                .events
                .iter()
                .any(|it| matches!(it, Event::Closed { what, .. } if what == "mount"))
        );
    }
}

#[test]
fn a_command_that_is_the_first_process_cannot_debug_the_supervisor_that_it_adopts() {
    if !has_root_for("a process namespace") {
        return;
    }
    let program = "import os
supervisor = next(it for it in os.listdir('/proc') if it.isdigit() and open(f'/proc/{it}/comm').read() == 'guard\\n')
try: open(f'/proc/{supervisor}/mem')
except PermissionError: print(os.getpid(), 'refused')";
    for kernel in NATIVE {
        let ran = Sandbox::new(kernel).run_with_privileges(r#"exec system/guard run python3 -c "$1""#, program);
        assert_eq!(ran.stdout, "1 refused\n", "{kernel:?} {ran:#?}");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_32_bit_calls_end_the_process() {
    // mov eax, 20 (getpid); int 0x80; ret
    let program = python(
        "import mmap; page = mmap.mmap(-1, 4096, prot=7); page.write(bytes.fromhex('b814000000cd80c3'))
print('before', flush=True); ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))(); print('after')",
    );
    for kernel in NATIVE {
        assert_eq!(Sandbox::new(kernel).run(&format!("ulimit -c 0; {program}")).stdout, "before\n", "{kernel:?}");
    }
}

#[test]
fn the_guard_and_what_runs_before_it_cannot_be_replaced() {
    let tries =
        "echo x > system/guard; rm -f system/guard; mv system/guard g; mv system s; ln system/guard h; echo x > own
        mv own system/guard; echo x > .profile; ln -s own .profile; mv own .profile";
    for kernel in every_kernel() {
        let mut sandbox = Sandbox::new(kernel);
        sandbox.launch.protected_paths = vec![format!("{}/.profile", sandbox.home)];
        let ran =
            sandbox.run_outside(r#"system/guard run bash -c "$1"; ls -A | xargs; system/guard run echo FINE"#, tries);
        assert_eq!(ran.stdout, "bin own project system vault\nFINE\n", "{kernel:?} {ran:#?}");
    }
}

#[test]
fn killing_the_supervisor_frees_nobody() {
    let program = python(
        "import time
supervisor = next(int(it) for it in os.listdir('/proc') if it.isdigit() and open(f'/proc/{it}/comm').read() == 'guard\\n')
print('before', flush=True); os.kill(supervisor, 9); time.sleep(0.3)
for path in ['vault/key', 'bin/blocked']:
    if libc.open(path.encode(), 0) >= 0: print('opened', path)",
    );
    for kernel in every_kernel() {
        assert_eq!(Sandbox::new(kernel).run(&program).stdout, "before\n", "{kernel:?}");
    }
}

#[test]
fn the_providers_daemon_cannot_be_reached_and_other_ports_can() {
    let [daemon, other] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [daemon_port, other_port] = [&daemon, &other].map(|listener| listener.local_addr().unwrap().port());
    let program = python(&format!(
        "import socket
for host, port in [('127.0.0.1', {daemon_port}), ('0.0.0.0', {daemon_port}), ('127.0.0.1', {other_port})]:
    print(errno.errorcode.get(socket.socket().connect_ex((host, port))))
server = socket.socket(socket.AF_UNIX); server.bind('own.sock'); server.listen()
print(socket.socket(socket.AF_UNIX).connect_ex('own.sock'))"
    ));
    for kernel in every_kernel() {
        let mut sandbox = Sandbox::new(kernel);
        sandbox.launch.closed_ports = vec![daemon_port];
        let ran = sandbox.run(&program);
        assert_eq!(ran.stdout, "EACCES\nEACCES\nNone\n0\n", "{kernel:?} {ran:#?}");
    }
}

#[test]
fn what_the_gateway_allows_goes_on_and_says_who_asks() {
    for kernel in every_kernel() {
        let mut sandbox = Sandbox::new(kernel);
        sandbox.launch.watch = None;
        sandbox.gateway.state().allows = |request| match request {
            Request::File { by, .. } => by.paths[0].ends_with("/head"),
            Request::Exec { program, .. } => program.arguments == ["yes"],
        };
        let ran = sandbox.run("head vault/key; (exec -a head cat vault/key); blocked-binary yes; blocked-binary no");
        assert_eq!(ran.stdout, "PLANTED\nyes\n", "{kernel:?} {ran:#?}");
        assert_eq!(sandbox.gateway.state().asked.len(), 4, "{kernel:?}");
    }
}

#[test]
fn a_new_watch_list_reaches_a_running_command() {
    for kernel in NATIVE {
        let sandbox = Sandbox::new(kernel);
        sandbox.write("notes", "");
        let child = sandbox.start("for i in $(seq 3000); do cat notes || exit 9; sleep 0.01; done");
        sandbox.gateway.wait_until(|state| state.events.len() > 3);
        let usual = sandbox.gateway.state().watch.clone();
        sandbox.gateway.send_watch_list(WatchList {
            version: "2".into(),
            read: Test::Path(pattern("*/notes")),
            ..usual
        });
        assert_eq!(finish(child).code, 9, "{kernel:?}");
    }
}

#[test]
fn without_the_gateway_only_what_it_would_be_asked_about_fails() {
    for kernel in NATIVE {
        let sandbox = Sandbox::new(kernel);
        sandbox.gateway.state().allows = |_| true;
        let mut child = sandbox.start("cat vault/key; read; cat vault/key; echo FINE > notes; cat notes");
        sandbox.gateway.wait_until(|state| !state.asked.is_empty());
        sandbox.gateway.go_away();
        writeln!(child.stdin.as_ref().unwrap()).unwrap();
        drop(child.stdin.take());
        let ran = finish(child);
        assert_eq!(ran.stdout, "PLANTED\nFINE\n", "{kernel:?} {ran:#?}");
        assert!(ran.stderr.contains("cannot reach the gateway"), "{ran:#?}");
    }
}

#[test]
fn an_observing_guard_asks_and_refuses_nothing() {
    for kernel in every_kernel() {
        let mut sandbox = Sandbox::new(kernel);
        sandbox.launch.enforces = false;
        sandbox.gateway.state().allows = |_| true;
        let ran = sandbox.run("cat vault/key; blocked; echo x > made; mv system moved");
        assert_eq!((ran.stdout.as_str(), ran.stderr.as_str(), ran.code), ("PLANTED\nRAN\n", "", 0), "{kernel:?}");
        let state = sandbox.gateway.settled();
        assert_eq!(state.asked.len(), 2, "{kernel:?}");
        assert!(state.events.iter().any(|it| matches!(it, Event::Written { path, .. } if path.ends_with("/made"))));
        assert!(state.events.iter().any(|it| matches!(it, Event::Closed { what, .. } if what.ends_with("/system"))));
    }
}

#[test]
fn a_path_resolves_to_where_a_providers_file_call_would_end_up() {
    let sandbox = Sandbox::new(Kernel::Seccomp);
    let links = "ln -s vault door; ln -s vault/new/file dangling; ln -s /proc/self/root root";
    let ran = sandbox.run_outside(
        &format!(
            "{links}; system/guard resolve $HOME/system/state call door/key door/a/b dangling root$HOME/door free/x"
        ),
        "",
    );
    let expected =
        ["vault/key", "vault/a/b", "vault/new/file", "vault", "free/x"].map(|path| format!("{}/{path}", sandbox.home));
    assert_eq!(serde_json::from_str::<Vec<String>>(&ran.stdout).unwrap(), expected, "{ran:#?}");
    assert_eq!(
        sandbox.run_outside("system/guard resolve $HOME/system/state call /proc/self/cwd/vault/key", "").code,
        125
    );
}
