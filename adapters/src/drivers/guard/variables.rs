//! The variables of a guarded command. A provider may start the guard through a shell, which some variables would make
//! run other code first. The provider gets those with values that do nothing, and the guard sets the real ones.

use sandgate_guard_protocol::{LAUNCH_VARIABLE, Launch, RunAs};

use super::Guard;
use crate::drivers::exec::Env;
use crate::wire::json::Object;

const READ_BY_SHELLS_AND_LOADERS: [&str; 18] = [
    "BASH",
    "BASHOPTS",
    "BASH_ENV",
    "ENV",
    "FPATH",
    "GCONV_PATH",
    "GLIBC_TUNABLES",
    "HOME",
    "LOCPATH",
    "PATH",
    "PS4",
    "SHELL",
    "SHELLOPTS",
    "SSH2_CLIENT",
    "SSH_CLIENT",
    "XDG_CONFIG_HOME",
    "XDG_DATA_DIRS",
    "ZDOTDIR",
];
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn acts_early(name: &str) -> bool {
    READ_BY_SHELLS_AND_LOADERS.contains(&name) || name.starts_with("LD_") || name.starts_with("BASH_FUNC_")
}

/// Those of these variables that act early, each with a value that does nothing.
pub fn inert<'a>(names: impl IntoIterator<Item = &'a String>) -> Env {
    let value = |name: &str| match name {
        "PATH" => SYSTEM_PATH,
        "SHELL" => "/bin/sh",
        "HOME" | "XDG_CONFIG_HOME" | "XDG_DATA_DIRS" | "ZDOTDIR" => "/dev/null",
        _ => "",
    };
    names.into_iter().filter(|name| acts_early(name)).map(|name| (name.clone(), value(name).to_owned())).collect()
}

impl Guard {
    pub(crate) fn add_to(self, env: &mut Env, mut run_as: Option<RunAs>) {
        let mut given = self.env;
        given.extend(env.clone());
        if let Some(run_as) = &mut run_as {
            run_as.sets.retain(|name| !given.contains_key(name));
        }
        given.retain(|name, _| acts_early(name));
        env.extend(inert(given.keys()));
        let launch = Launch { run_as, env: given, ..self.launch };
        env.insert(LAUNCH_VARIABLE.into(), serde_json::to_string(&launch).unwrap_or_default());
    }
}

/// For variables that travel in a header: leaves the watch list out of the guard's, so that it asks for that.
pub fn shorten(env: &mut Env) {
    if let Some(text) = env.get_mut(LAUNCH_VARIABLE)
        && let Ok(launch) = serde_json::from_str(text)
    {
        *text = serde_json::to_string(&Launch { watch: None, ..launch }).unwrap_or_default();
    }
}

/// For a reply that repeats a command's variables: takes out the guard's, and puts back the values that it held.
pub fn restore(env: &mut Object) {
    let launch = env.remove(LAUNCH_VARIABLE).and_then(|text| serde_json::from_str::<Launch>(text.as_str()?).ok());
    env.extend(launch.into_iter().flat_map(|launch| launch.env).map(|(name, value)| (name, value.into())));
}
