//! The guard: runs a command so that every program which it starts, and every file which those open, delete, rename or
//! link, meets the agent's policy. `docs/guard.md` says what that does and does not hold.
//!
//! [`launch`] forks a supervisor, puts a system-call [`filter`] on itself and becomes the command. The filter stops the
//! [`calls`] that matter and hands them to the supervisor, by [`seccomp`] notification or by [`ptrace`]. There
//! [`inspect`] finds the real [`paths`] and tests them against the watch list, and what the list holds goes to the
//! [`gateway`] to be decided.

mod account;
mod calls;
mod filter;
mod gateway;
mod hashes;
mod holds;
mod inspect;
mod kernels;
mod launch;
mod notices;
mod paths;
mod port;
mod programs;
mod ptrace;
mod seccomp;
mod settings;
mod sys;
mod task;
mod tools;

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use sandgate_guard_protocol::CANNOT_START;

use self::settings::Settings;

const USAGE: &str = "usage: sandgate-guard run PROGRAM [ARGUMENT...] | resident FILE PROGRAM [ARGUMENT...] | probe \
                     | resolve STATE CALL PATH... | kernels DIRECTORY";

fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let ended = match arguments.split_first().map(|(verb, rest)| (verb.to_str(), rest)) {
        Some((Some("run"), [program, arguments @ ..])) => run(Settings::of_variable(), program, arguments),
        Some((Some("resident"), [file, program, arguments @ ..])) => {
            run(Settings::of_file(file.as_ref()), program, arguments)
        }
        Some((Some("probe"), [])) => launch::probe().and_then(|probe| print(serde_json::to_string(&probe)?)),
        Some((Some("resolve"), [state, call, paths @ ..])) => resolve(state.as_ref(), call.as_ref(), paths),
        Some((Some("kernels"), [directory])) => {
            kernels::take_over(directory.as_ref()).and_then(|ids| print(serde_json::to_string(&ids)?))
        }
        _ => Err(io::Error::other(USAGE)),
    };
    ended.unwrap_or_else(|error| {
        eprintln!("Sandgate: the guard cannot start: {error}");
        ExitCode::from(CANNOT_START)
    })
}

fn run(settings: io::Result<Settings>, program: &OsString, arguments: &[OsString]) -> io::Result<ExitCode> {
    let error = launch::run(settings?, program, arguments)?;
    eprintln!("{}: {error}", program.to_string_lossy());
    Ok(ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }))
}

/// Prints a JSON array of the paths' real paths, and holds them for a file call. A path that does not exist yet has the
/// one that it would get.
fn resolve(state: &Path, call: &Path, paths: &[OsString]) -> io::Result<ExitCode> {
    let paths: Vec<_> = paths.iter().map(std::path::absolute).collect::<io::Result<_>>()?;
    paths::enter_own_entry()?;
    holds::take(state, call, &paths)?;
    let resolve = |path: &PathBuf| match paths::eventual(path.as_os_str().as_bytes())? {
        // The provider's daemon would find its own files there, and not this process's.
        real if real.starts_with(&format!("/proc/{}/", std::process::id())) => {
            Err(io::Error::other("a path leads through /proc/self"))
        }
        real => Ok(real),
    };
    let real: io::Result<Vec<_>> = paths.iter().map(resolve).collect();
    print(serde_json::to_string(&real?)?)
}

fn print(line: String) -> io::Result<ExitCode> {
    io::Write::write_all(&mut io::stdout(), format!("{line}\n").as_bytes()).map(|()| ExitCode::SUCCESS)
}
