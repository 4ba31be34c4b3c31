//! What an `exec` would start: the program under each of its names, and the interpreter or loader that would run it.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt};

use rustix::fs::{Access, AtFlags, CWD, FileType, accessat};
use rustix::io::{Errno, Result};
use sandgate_guard_protocol::{Program, Request, WatchList};

use super::Identity;
use crate::account::user_name;
use crate::calls::PathArgument;
use crate::paths::{Given, Located, text};
use crate::programs::Image;
use crate::task::Task;

/// How much of a script's first line the kernel reads, and how many interpreters it follows.
const FIRST_LINE: usize = 256;
const MOST_INTERPRETERS: usize = 5;
const SYSTEM_DIRECTORIES: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// One file under many names, which goes by `argv[0]`.
const MULTI_CALL: [&str; 3] = ["busybox", "toybox", "coreutils"];
/// The dynamic loader's options that take a value.
const LOADER_OPTIONS: [&str; 7] = [
    "--library-path",
    "--preload",
    "--audit",
    "--argv0",
    "--inhibit-rpath",
    "--glibc-hwcaps-prepend",
    "--glibc-hwcaps-mask",
];
/// What is kept of a program's arguments where they are only shown.
const SHOWN_BYTES: usize = 1_024;

pub struct Start {
    /// The one that was named, then each that it runs in turn.
    programs: Vec<Program>,
    image: Image,
}

impl Start {
    pub fn read(task: &Task, path: PathArgument, argv: u64, envp: u64, identity: &impl Identity) -> Result<Self> {
        let mut given = Given::read(task, path)?;
        // A search of PATH fails here for most of its tries, so the arguments are read only afterwards.
        let mut file = identity.act(|| executable(&given))?;
        let mut argv = task.read_texts(argv)?;
        if argv.is_empty() {
            argv.push(Vec::new());
        }
        let mut script_path = match (path.directory, given.text.as_slice()) {
            (libc::AT_FDCWD, _) | (_, [b'/', ..]) => given.text.clone(),
            (descriptor, []) => format!("/dev/fd/{descriptor}").into_bytes(),
            (descriptor, rest) => [format!("/dev/fd/{descriptor}/").as_bytes(), rest].concat(),
        };
        let mut programs = vec![program(task, &given, &file, &argv, envp)];
        while let Some(interpreter) = interpreter(&file) {
            if programs.len() > MOST_INTERPRETERS {
                return Err(Errno::LOOP);
            }
            given = Given::new(task, libc::AT_FDCWD, interpreter.first().cloned().unwrap_or_default())?;
            file = identity.act(|| executable(&given))?;
            argv.splice(..1, interpreter.into_iter().chain([std::mem::replace(&mut script_path, given.text.clone())]));
            programs.push(program(task, &given, &file, &argv, envp));
        }
        if let Some(loaded) = loaded_by(&file, &argv)
            && let Some(path) = loaded.first()
            && let Ok(given) = Given::new(task, libc::AT_FDCWD, path.clone())
            && let Ok(file) = given.locate()
        {
            programs.push(program(task, &given, &file, loaded, envp));
        }
        let command_line = argv.iter().flat_map(|argument| argument.iter().copied().chain([0])).collect();
        Ok(Self { programs, image: Image { executable: file.stat, command_line } })
    }

    /// Adds what only the inspector knows of it.
    pub fn describe(&mut self, is_command: bool, secrets: &[String]) {
        for program in &mut self.programs {
            program.is_command = is_command;
            let is_used = |secret: &&String| program.arguments.iter().any(|argument| argument.contains(*secret));
            program.secrets = secrets.iter().filter(is_used).cloned().collect();
        }
    }

    pub fn requests(&self, task: &Task, watch: &WatchList) -> Result<Vec<Request>> {
        let cwd = task.cwd();
        let request = |program: &Program| {
            Ok(Request::Exec {
                program: program.clone(),
                cwd: cwd.clone(),
                user: user_name(task.status()?.credentials.user),
            })
        };
        self.programs.iter().filter(|program| watch.holds_exec(program, &cwd)).map(request).collect()
    }

    /// The program that was named, and what the process will look like.
    pub fn into_parts(self) -> (Program, Image) {
        (self.programs.into_iter().next().unwrap_or_default(), self.image)
    }
}

/// For a report, or to say who asks for a file.
pub fn abridged(mut program: Program) -> Program {
    for secret in std::mem::take(&mut program.secrets) {
        for argument in &mut program.arguments {
            *argument = argument.replace(&secret, "REDACTED");
        }
    }
    let mut size = 0;
    let fitting = program.arguments.iter().take_while(|argument| {
        size += argument.len() + 1;
        size <= SHOWN_BYTES
    });
    // An argument is left out whole, since half of a secret would not be recognised as one.
    let count = fitting.count();
    if count < program.arguments.len() {
        program.arguments.truncate(count);
        program.arguments.push("…".into());
    }
    program
}

fn executable(given: &Given) -> Result<Located> {
    let file = given.locate()?;
    match file.kind() {
        FileType::Symlink => Err(Errno::LOOP),
        FileType::RegularFile if file.stat.st_mode & 0o111 != 0 => {
            match accessat(CWD, file.own_path(), Access::EXEC_OK, AtFlags::EACCESS) {
                Err(Errno::ACCESS) => Err(Errno::ACCESS),
                // The kernel has the last word, and may lack this way of asking.
                _ => Ok(file),
            }
        }
        _ => Err(Errno::ACCESS),
    }
}

fn program(task: &Task, given: &Given, file: &Located, argv: &[Vec<u8>], envp: u64) -> Program {
    let real = text(&file.path);
    let named = if given.text == file.path { Vec::new() } else { given.entries().unwrap_or_default() };
    let mut paths: Vec<_> =
        named.iter().map(|entry| text(&entry.path)).filter(|path| !path.starts_with("/proc/")).collect();
    if paths.last() != Some(&real) {
        paths.push(real.clone());
    }
    let mut aliases = if file.stat.st_nlink > 1 { hard_links(task, file, envp) } else { Vec::new() };
    aliases.retain(|alias| !paths.contains(alias));
    let mut arguments: Vec<_> = argv.iter().map(|argument| text(argument)).collect();
    let called = arguments.drain(..1).next().unwrap_or_default();

    if paths.iter().chain(&aliases).any(|path| MULTI_CALL.contains(&base_name(path))) {
        // Its other names are other programs. With its own name first, the next argument picks one.
        let mut applet = base_name(&called).trim_start_matches('-').to_owned();
        if MULTI_CALL.iter().any(|name| applet.starts_with(name))
            && arguments.first().is_some_and(|it| !it.starts_with('-'))
        {
            applet = base_name(&arguments.remove(0)).to_owned();
        }
        paths.insert(0, format!("{}{applet}", real.trim_end_matches(|letter| letter != '/')));
        paths.dedup();
        aliases.clear();
    }
    Program { paths, aliases, arguments, ..Program::default() }
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn hard_links(task: &Task, file: &Located, envp: u64) -> Vec<String> {
    let environment = task.read_texts(envp).unwrap_or_default();
    let search_path =
        environment.iter().find_map(|variable| variable.strip_prefix(b"PATH=")).map(text).unwrap_or_default();
    let directories =
        SYSTEM_DIRECTORIES.split(':').chain(search_path.split(':')).filter(|it| it.starts_with('/')).take(64);
    let directories: BTreeSet<_> = directories.flat_map(std::fs::canonicalize).collect();
    let entries = directories.iter().flat_map(std::fs::read_dir).flatten().flatten();
    let is_it = |entry: &std::fs::DirEntry| {
        entry.ino() == file.stat.st_ino && entry.metadata().is_ok_and(|it| it.dev() == file.stat.st_dev)
    };
    entries.filter(is_it).map(|entry| entry.path().to_string_lossy().into_owned()).collect()
}

/// A script's interpreter, and the one argument that the rest of its first line is.
fn interpreter(file: &Located) -> Option<Vec<Vec<u8>>> {
    let mut start = [0; FIRST_LINE - 1];
    let length = File::open(file.own_path()).ok()?.read_at(&mut start, 0).ok()?;
    let line = start.get(..length)?.strip_prefix(b"#!")?.split(|byte| matches!(byte, b'\n' | 0)).next()?;
    let is_space = |byte: &u8| matches!(byte, b' ' | b'\t');
    let trimmed = |text: &[u8]| {
        let (first, last) =
            (text.iter().position(|byte| !is_space(byte))?, text.iter().rposition(|byte| !is_space(byte))?);
        text.get(first..=last).map(<[u8]>::to_vec)
    };
    Some(trimmed(line)?.splitn(2, is_space).filter_map(trimmed).collect())
}

/// The dynamic loader runs the program that it is given, with no `exec`. Returns that program's `argv`.
fn loaded_by<'a>(file: &Located, argv: &'a [Vec<u8>]) -> Option<&'a [Vec<u8>]> {
    let path = text(&file.path);
    if !(base_name(&path).starts_with("ld-") && path.contains(".so")) {
        return None;
    }
    let mut rest = argv.get(1..)?;
    while let Some(option) = rest.first().map(|it| text(it)).filter(|it| it.starts_with("--")) {
        rest = rest.get(if LOADER_OPTIONS.contains(&option.as_str()) { 2 } else { 1 }..)?;
    }
    Some(rest)
}
