//! Has Jupyter start its kernels under the guard. A kernel's spec says how it is started and restarted, and a spec in the
//! user's own directory comes before the system's of that name.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fs, io};

use sandgate_guard_protocol::LAUNCH_FILE;
use serde_json::Value;

use crate::settings::{Settings, replace};

const SYSTEM_DIRECTORIES: [&str; 3] =
    ["/usr/local/share/jupyter/kernels", "/usr/share/jupyter/kernels", "/opt/conda/share/jupyter/kernels"];
const SPEC: &str = "kernel.json";

/// Hands the guarded kernels over to the call that this process was started for, and puts a guarded spec for each kind
/// of kernel in `own`. Returns the ids of the kernels that run under the guard.
pub fn take_over(own: &Path) -> io::Result<BTreeSet<String>> {
    let launch = Settings::of_variable()?.launch;
    let file = Path::new(launch.state.as_deref().ok_or(io::ErrorKind::InvalidInput)?).join(LAUNCH_FILE);
    replace(&file, &serde_json::to_vec(&launch)?)?;

    let start = [&std::env::current_exe()?, Path::new("resident"), &file].map(|word| word.display().to_string());
    let mut names = BTreeSet::new();
    for directory in [own].into_iter().chain(SYSTEM_DIRECTORIES.map(Path::new)) {
        for kind in fs::read_dir(directory).into_iter().flatten().flatten() {
            if kind.path().join(SPEC).is_file() && names.insert(kind.file_name()) {
                guard_spec(&kind.path(), &own.join(kind.file_name()), &start)?;
            }
        }
    }
    running(&start)
}

/// A spec that cannot be read is left alone. The gateway runs no code in a kernel that it does not find guarded.
fn guard_spec(from: &Path, to: &Path, start: &[String]) -> io::Result<()> {
    let mut spec: Value = serde_json::from_slice(&fs::read(from.join(SPEC))?).unwrap_or_default();
    let Some(Value::Array(argv)) = spec.get_mut("argv") else { return Ok(()) };
    let words: Vec<_> = argv.iter().filter_map(Value::as_str).collect();
    if words.first().copied() == start.first().map(String::as_str) {
        return Ok(());
    }
    let resources = from.display().to_string();
    let own_words = words.iter().map(|word| word.replace("{resource_dir}", &resources));
    *argv = start.iter().cloned().chain(own_words).map(Value::from).collect();
    fs::create_dir_all(to)?;
    replace(&to.join(SPEC), spec.to_string().as_bytes())
}

/// A supervisor keeps the arguments that the guard was started with, and Jupyter names a kernel's id in one of them.
fn running(start: &[String]) -> io::Result<BTreeSet<String>> {
    let (start, mut ids) = (start.join("\0"), BTreeSet::new());
    for process in fs::read_dir("/proc")?.flatten() {
        let arguments = fs::read_to_string(process.path().join("cmdline")).unwrap_or_default();
        let names = arguments.strip_prefix(&start).into_iter().flat_map(|rest| rest.split(['\0', '/']));
        ids.extend(names.filter_map(|name| name.strip_prefix("kernel-")?.strip_suffix(".json")).map(String::from));
    }
    Ok(ids)
}
