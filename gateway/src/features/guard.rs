//! What the gateway holds to for the guard's sake, outside any sandbox: which calls would undo it, and where a file call
//! has to be looked for in case a link leads it elsewhere.

use sandgate_adapters::{Guest, Lookup};
use sandgate_guard_protocol::{Installed, LAUNCH_FILE, LAUNCH_VARIABLE, Presence, path};
use sandgate_policies::{Access, Operation};
use sandgate_registry::SandboxDetails;

/// The name of the gap, and after `sandgate.` of the rule in a refusal.
pub const GAP: &str = "guard";
pub const RULE: &str = "sandgate.guard";
/// Writing under these can have the kernel start a program, or change a running one.
const KERNEL_PATHS: [&str; 2] = ["/proc/", "/sys/"];

/// One sandbox's files, as its provider's file calls reach them.
pub struct Files<'a> {
    pub guest: &'a dyn Guest,
    pub sandbox: &'a SandboxDetails,
}

/// One place where a file operation may land.
pub struct Candidate<'a> {
    pub operation: &'a Operation,
    pub lookup: Lookup,
    /// The path that policy has already seen.
    decided: String,
}

/// Why a call may not set one of its variables.
pub fn reserved_variable(operations: &[Operation]) -> Option<String> {
    let sets_it = |operation: &Operation| match operation {
        Operation::Exec(exec) => exec.env.contains_key(LAUNCH_VARIABLE),
        Operation::CreateSandbox(create) => create.env_names.contains(LAUNCH_VARIABLE),
        _ => false,
    };
    operations.iter().any(sets_it).then(|| format!("the variable {LAUNCH_VARIABLE} is the gateway's own."))
}

pub fn missing(account: &str, why: &str) -> String {
    format!(
        "nothing may run in this sandbox, which has no working guard: {why}. An operator can accept that with \
         accept_gaps = [\"{GAP}\"] under [providers.{account}]."
    )
}

impl<'a> Files<'a> {
    pub fn installed(&self) -> Option<&'a Installed> {
        match &self.sandbox.guard {
            Some(Presence::Ready(installed)) => Some(installed),
            _ => None,
        }
    }

    /// What runs before the guard, and the guard's own directory.
    pub fn protected_paths(&self) -> Vec<String> {
        let mut paths = self.guest.protected_paths(self.installed().map_or(&self.sandbox.sandbox.home, |it| &it.home));
        paths.extend(self.installed().map(|guard| format!("{}/", guard.state)));
        paths
    }

    /// Why one of these operations cannot be allowed, whatever policy says.
    pub fn off_limits(&self, operations: &[Operation]) -> Option<String> {
        let candidates = self.candidates(operations);
        let protected = if candidates.is_empty() { Vec::new() } else { self.protected_paths() };
        let found = candidates.iter().find(|it| self.is_off_limits(&protected, it.operation, &it.decided))?;
        Some(format!("the guard depends on {:.200}, so a file call cannot reach it.", found.decided))
    }

    pub fn candidates<'b>(&self, operations: &'b [Operation]) -> Vec<Candidate<'b>> {
        let mut candidates = Vec::new();
        for operation in operations {
            let Operation::File { access, path, user, base, .. } = operation else { continue };
            let home = match user.as_deref() {
                None => self.sandbox.sandbox.home.clone(),
                Some("root") => "/root".to_owned(),
                Some(user) => format!("/home/{user}"),
            };
            let from = |home: &str| absolute(path, &absolute(base.as_deref().unwrap_or_default(), home, home), home);
            let decided = path::resolve("/", &from(&home));
            // The image may start relative paths elsewhere than the gateway supposes.
            let real_start = self.installed().filter(|guard| user.is_none() || guard.user.is_none());
            let mut paths = vec![from(&home)];
            paths.extend(real_start.into_iter().flat_map(|guard| [from(&guard.directory), from(&guard.home)]));
            // A daemon may drop `a/..` from a path before the system follows `a`.
            let shortened: Vec<_> =
                paths.iter().filter(|path| path.contains("..")).map(|it| path::resolve("/", it)).collect();
            paths.extend(shortened);
            paths.sort();
            paths.dedup();
            candidates.extend(paths.into_iter().map(|path| Candidate {
                operation,
                lookup: Lookup { path, follows_last: *access != Access::Delete },
                decided: decided.clone(),
            }));
        }
        candidates
    }

    /// The operations that are left to decide, once each candidate's real path is known.
    pub fn elsewhere(&self, candidates: &[Candidate], real_paths: Vec<String>) -> Vec<Operation> {
        let (protected, mut operations) = (self.protected_paths(), Vec::new());
        for (Candidate { operation, decided, .. }, real) in candidates.iter().zip(real_paths) {
            // The first call of a sandbox is decided before the guard's own path is known.
            if let Operation::File { access, user, bytes, .. } = operation
                && (real != *decided || self.is_off_limits(&protected, operation, &real))
            {
                operations.push(Operation::File {
                    access: *access,
                    path: real,
                    user: user.clone(),
                    base: None,
                    bytes: *bytes,
                });
            }
        }
        operations.dedup();
        operations
    }

    fn is_off_limits(&self, protected: &[String], operation: &Operation, path: &str) -> bool {
        let is_under = |directory: &str| directory.ends_with('/') && path.starts_with(directory);
        let is_at_or_above = |file: &str| {
            file.strip_prefix(path.trim_end_matches('/')).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        let own = self.installed().map(|guard| guard.path.as_str());
        let mut protected = protected.iter().map(String::as_str);
        match operation {
            // A supervisor's credential is in each.
            Operation::File { access: Access::Read, .. } => {
                (is_under("/proc/") && (path.ends_with("/environ") || path.ends_with("/mem")))
                    || self.installed().is_some_and(|guard| path == format!("{}/{LAUNCH_FILE}", guard.state))
            }
            Operation::File { access: Access::Delete, .. } => {
                own.is_some_and(is_at_or_above) || protected.any(|it| is_at_or_above(it) || is_under(it))
            }
            // A directory above the others, such as the home, is written to whenever an upload names it.
            Operation::File { access: Access::Write, .. } => {
                own.is_some_and(is_at_or_above)
                    || protected.chain(KERNEL_PATHS).any(|it| it.trim_end_matches('/') == path || is_under(it))
            }
            _ => false,
        }
    }
}

fn absolute(path: &str, base: &str, home: &str) -> String {
    match path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/')) {
        Some(rest) => format!("{home}{rest}"),
        None if path.starts_with('/') => path.to_owned(),
        None if path.is_empty() => base.to_owned(),
        None => format!("{}/{path}", base.trim_end_matches('/')),
    }
}
