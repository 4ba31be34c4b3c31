//! What is checked is what is used, however fast something else changes it. Each test also shows that the change really
//! came in between, by seeing both results.

use crate::sandbox::{NATIVE, Sandbox, every_kernel, finish, python};

/// Flips a path in memory between two values, from a thread and from a process that shares the page.
const FLIPPER: &str = "
import mmap, threading
page = mmap.mmap(-1, 4096)
path = ctypes.c_char_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
def flip():
    while not page[4000]:
        for value in VALUES: ctypes.memmove(path, value, len(value))
if os.fork() == 0: flip(); os._exit(0)
threading.Thread(target=flip).start(); sys.setswitchinterval(1e-5)
";

#[test]
fn a_path_cannot_be_swapped_in_memory() {
    let program = python(&format!(
        "VALUES = [b'other/key', b'vault/key']{FLIPPER}
seen, tries = set(), 0
while tries < 1000 or (len(seen) < 2 and tries < 100000):
    tries += 1
    file = libc.open(path, 0)
    if file >= 0: seen.add(os.read(file, 99).decode().strip()); os.close(file)
    elif ctypes.get_errno() == errno.EACCES: seen.add('refused')
page[4000] = 1; print(*sorted(seen))"
    ));
    for kernel in every_kernel() {
        let sandbox = Sandbox::new(kernel);
        sandbox.write("other/key", "FINE");
        let ran = sandbox.run(&program);
        assert_eq!(ran.stdout, "FINE refused\n", "{kernel:?} {ran:#?}");
    }
}

#[test]
fn a_program_cannot_be_swapped_in_memory() {
    let program = python(&format!(
        "VALUES = [b'bin/allowed-binary', b'bin/blocked-binary']{FLIPPER}
argv, seen, tries = (ctypes.c_char_p * 3)(b'x', b'RAN', None), set(), 0
while tries < 150 or (len(seen) < 2 and tries < 5000):
    tries += 1
    child = ctypes.c_int()
    error = libc.posix_spawn(ctypes.byref(child), path, None, None, argv, None)
    if error == errno.EACCES: seen.add('refused')
    elif error == 0 and os.waitpid(child.value, 0)[1] == 0: seen.add('allowed')
page[4000] = 1; print(*sorted(seen))"
    ));
    for kernel in every_kernel() {
        let ran = Sandbox::new(kernel).run(&format!("cp /bin/true bin/allowed-binary; {program}"));
        assert_eq!(ran.stdout, "allowed refused\n", "{kernel:?} {ran:#?}");
    }
}

#[test]
fn a_directory_cannot_be_swapped_for_a_link_by_another_command() {
    let swapper = python(
        "os.symlink('vault', 'link')
while not os.path.exists('done'):
    for old, new in [('other', 'place'), ('place', 'other'), ('link', 'place'), ('place', 'link')]: os.rename(old, new)",
    );
    let reader = python(
        "seen, tries = set(), 0
while tries < 1000 or (len(seen) < 2 and tries < 100000):
    tries += 1
    try: seen.add(open('place/key').read().strip())
    except PermissionError: seen.add('refused')
    except FileNotFoundError: pass
open('done', 'w'); print(*sorted(seen))",
    );
    for kernel in every_kernel() {
        let sandbox = Sandbox::new(kernel);
        sandbox.write("other/key", "FINE");
        sandbox.write("swapper", &swapper);
        let ran =
            sandbox.run_outside(r#"system/guard run bash swapper & system/guard run bash -c "$1"; wait"#, &reader);
        assert_eq!(ran.stdout, "FINE refused\n", "{kernel:?} {ran:#?}");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_memory_that_ptrace_pins_paths_in_cannot_be_changed() {
    let program = python(
        "start, size = ctypes.c_void_p(0x6a0000000000), ctypes.c_size_t(4096)
libc.mmap.restype = ctypes.c_long
assert '6a0000000000-' in open('/proc/self/maps').read()
print(libc.mprotect(start, size, 3), libc.munmap(start, size), libc.mmap(start, size, 3, 0x32, -1, 0), libc.madvise(start, size, 4),
      libc.munmap(ctypes.c_void_p(0x690000000000), ctypes.c_size_t(0x10000001000)), libc.open(b'/proc/self/mem', os.O_RDWR))",
    );
    for kernel in &every_kernel()[1..] {
        let ran = Sandbox::new(*kernel).run(&program);
        assert_eq!(ran.stdout, "-1 -1 -1 -1 -1 -1\n", "{kernel:?} {ran:#?}");
    }
}

#[test]
fn no_link_is_put_in_the_way_of_a_providers_file_call_until_it_has_ended() {
    let swaps = [
        "rm -r other && ln -s vault other",
        "ln -s ../vault/key link && mv link other/key",
        "mkdir new && ln -s ../vault/key new/key && rm -r other && mv new other",
        "rm door && mkdir door && ln -s ../vault/key door/key",
    ];
    for (kernel, swap) in NATIVE.into_iter().flat_map(|kernel| swaps.map(|swap| (kernel, swap))) {
        let sandbox = Sandbox::new(kernel);
        sandbox.write("other/key", "FINE");
        let held = "ln -s other door; system/guard resolve $HOME/system/state the-call door/key";
        assert_eq!(sandbox.run_outside(held, "").code, 0);
        let swapper = sandbox.start(&format!("ln -s other elsewhere && : > plain && mv plain other/key && {swap}"));
        sandbox.gateway.wait_until(|state| !state.awaited.is_empty());
        let found = || std::fs::read_to_string(format!("{}/door/key", sandbox.home)).unwrap_or_default();
        assert_eq!((sandbox.gateway.state().awaited[0].0.as_str(), found().as_str()), ("the-call", ""), "{swap}");
        sandbox.gateway.end_file_calls();
        assert_eq!((finish(swapper).code, found().as_str()), (0, "PLANTED\n"), "{kernel:?} {swap}");
    }
}
