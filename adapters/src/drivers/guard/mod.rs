//! The guard's way into a provider's sandboxes: what an adapter has to offer for it, and what a command is started with.

mod install;
mod variables;

use async_trait::async_trait;
use bytes::Bytes;
use sandgate_guard_protocol::{Installed, Launch, Presence};

pub use self::install::{by_shell, is_guard, presence};
pub use self::variables::{acts_early, inert, restore, shorten};
use super::exec::Env;
use crate::wire::json::Object;
use crate::{Link, Ran, Refusal};

/// A provider whose sandboxes can have the guard.
#[async_trait]
pub trait Guest: Send + Sync {
    /// Where the provider's own daemons start processes for whoever connects.
    fn closed_ports(&self) -> &[u16] {
        &[]
    }

    /// What the provider runs or reads before a command reaches the guard. A trailing `/` takes in all that is under it.
    fn protected_paths(&self, home: &str) -> Vec<String>;

    /// Shell text that is run as the guard is installed, with `$guard` and its directory `$state`.
    fn set_up_script(&self) -> &str {
        ""
    }

    /// Whether a [`Job`] can ask to be root.
    fn offers_root(&self) -> bool {
        false
    }

    /// Runs a program of the gateway's own, with no record and no guard.
    async fn run(&self, inside: &Inside<'_>, job: Job) -> Result<Ran, Refusal>;

    /// An error means that the sandbox could not be asked, and says nothing of whether it can have the guard.
    async fn install(&self, inside: &Inside<'_>, program: &'static [u8]) -> Result<Presence, Refusal> {
        install::by_shell(self, inside, program).await
    }

    /// Where the provider's file calls would find each path. `guard` is `None` while it is yet to be installed.
    async fn resolve(
        &self,
        inside: &Inside<'_>,
        guard: Option<&Installed>,
        paths: &[Lookup],
    ) -> Result<Vec<String>, Refusal> {
        resolve(self, inside, guard.ok_or_else(|| Refusal::unavailable("the sandbox is not running"))?, paths).await
    }
}

/// Asks the guard, which also keeps links from being put on these paths until the call has ended.
pub async fn resolve<G: Guest + ?Sized>(
    guest: &G,
    inside: &Inside<'_>,
    guard: &Installed,
    paths: &[Lookup],
) -> Result<Vec<String>, Refusal> {
    let mut real = Vec::new();
    for batch in paths.chunks(PATHS_AT_ONCE) {
        let asked = batch.iter().map(|lookup| lookup.split().0);
        let argv = [&guard.path, "resolve", &guard.state, &inside.call].into_iter().chain(asked).map(String::from);
        real.extend(report(guest, inside, argv.collect()).await?.into_iter().zip(batch).map(|(it, to)| to.join(it)));
    }
    (real.len() == paths.len()).then_some(real).ok_or_else(|| Refusal::failed("the guard left out a path"))
}

/// Runs one of the guard's own commands, which print a list of texts.
pub async fn report<G: Guest + ?Sized>(
    guest: &G,
    inside: &Inside<'_>,
    argv: Vec<String>,
) -> Result<Vec<String>, Refusal> {
    let verb = argv.get(1).cloned().unwrap_or_default();
    let ran = guest.run(inside, Job { argv, as_root: true, ..Job::default() }).await?;
    serde_json::from_str(&ran.stdout)
        .map_err(|_| Refusal::invalid(format!("the guard's `{verb}` failed: {}", install::complaint(&ran))))
}

/// Keeps a line of them, at a provider that takes only lines, under the length of one argument.
const PATHS_AT_ONCE: usize = 200;

/// One sandbox, over the link of a call that is about it.
pub struct Inside<'a> {
    pub link: &'a dyn Link,
    pub sandbox: &'a str,
    /// The audit id of the whole call, of which the link may be for one part.
    pub call: String,
    /// The variables that a [`Job`] needs, to keep the sandbox's own from running anything.
    pub env: Env,
}

#[derive(Default)]
pub struct Job {
    pub argv: Vec<String>,
    /// The program cannot count on its input being closed after this.
    pub input: Bytes,
    /// Where the provider offers that. Otherwise it runs as the default user.
    pub as_root: bool,
}

/// An absolute path in a file call.
#[derive(Clone)]
pub struct Lookup {
    pub path: String,
    /// False if the call is about a link itself, where the path ends in one.
    pub follows_last: bool,
}

/// What one exec is started under.
#[derive(Clone)]
pub struct Guard {
    /// `None` for a caller of the decision API, which brings its own.
    pub installed: Option<Installed>,
    pub launch: Launch,
    /// Every variable that the exec was decided with, its sandbox's among them.
    pub env: Env,
}

/// For a reply that repeats a command as a program and its arguments, in these fields: puts back the agent's own.
pub fn unwrap_command(fields: &mut Object, program: &str, arguments: &str) {
    let is_wrapped = fields.get(program).and_then(|path| path.as_str()).is_some_and(is_guard);
    let words = fields.get(arguments).and_then(|words| words.as_array()).filter(|_| is_wrapped).cloned();
    if let Some([verb, own, rest @ ..]) = words.as_deref()
        && verb == "run"
    {
        fields.extend([(program.to_owned(), own.clone()), (arguments.to_owned(), rest.into())]);
    }
}

impl Lookup {
    /// The part whose links are followed, and the name after it.
    pub(crate) fn split(&self) -> (&str, &str) {
        match self.path.rsplit_once('/').filter(|(_, name)| !self.follows_last && !["", ".", ".."].contains(name)) {
            Some(("", name)) => ("/", name),
            Some(parts) => parts,
            None => (&self.path, ""),
        }
    }

    pub(crate) fn join(&self, real: String) -> String {
        match self.split().1 {
            "" => real,
            name => format!("{}/{name}", real.trim_end_matches('/')),
        }
    }
}
