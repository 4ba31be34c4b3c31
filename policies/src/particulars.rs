//! All that makes an operation what it is, by name. An exception can be pinned to these.

use std::collections::BTreeMap;

use sandgate_guard_protocol::Request;

use crate::{Operation, Question};

/// Stands for any value of a variable. The log keeps only their names.
const ANY_VALUE: &str = "*";

pub type Particulars = BTreeMap<String, String>;

impl Operation {
    /// Its `action` and `text`, and whatever else it states. A variable is `$NAME`.
    pub fn particulars(&self) -> Particulars {
        let variables = match self {
            Self::Exec(exec) => exec.env.keys().collect(),
            Self::CreateSandbox(create) => create.env_names.iter().collect(),
            _ => Vec::new(),
        };
        let variables = variables.into_iter().map(|name| (format!("${name}"), ANY_VALUE.to_owned()));
        let named = [("action", self.action().to_owned()), ("text", self.summary())].into_iter().chain(self.details());
        named.map(|(name, value)| (name.to_owned(), value)).chain(variables).collect()
    }

    /// What it states beside its summary and its variables.
    pub fn details(&self) -> Vec<(&'static str, String)> {
        let (yes, number) = (|holds: bool| holds.then(|| "yes".to_owned()), |it: Option<u64>| Some(it?.to_string()));
        let details = match self {
            Self::Exec(exec) => vec![
                ("user", exec.user.clone()),
                ("directory", exec.cwd.clone()),
                ("takes later input", yes(exec.interactive)),
            ],
            Self::File { user, base, .. } => vec![("user", user.clone()), ("directory", base.clone())],
            Self::Runtime(Request::Exec { program, cwd, user }) => vec![
                ("started by", Some("a running command".into())),
                ("program", Some(program.paths.join(" -> "))),
                ("user", Some(user.clone())),
                ("directory", Some(cwd.clone())),
            ],
            Self::Runtime(Request::File { by, .. }) => {
                vec![("asked by the running program", Some(by.paths.join(" -> ")))]
            }
            Self::Connect(connect) => vec![("method", connect.method.clone()), ("path", connect.path.clone())],
            Self::RunCode { language, .. } => vec![("language", Some(language.clone()))],
            Self::CreateSandbox(create) => vec![
                ("CPUs", number(create.cpus)),
                ("MiB", number(create.memory_mib)),
                ("GPU", create.gpu.clone()),
                ("GPUs", number(create.gpu_count)),
                ("seconds", number(create.ttl_seconds)),
                ("region", create.region.clone()),
                ("internet", yes(create.wants_internet)),
            ],
            _ => Vec::new(),
        };
        details.into_iter().filter_map(|(name, value)| Some((name, value.filter(|it| !it.is_empty())?))).collect()
    }
}

impl Question {
    /// Those of each operation. The bytes that carry a line to a shell are no part of it.
    pub fn particulars(&self) -> Vec<Particulars> {
        let operations = self.operations.iter().filter(|operation| !matches!(operation, Operation::SendInput { .. }));
        operations.map(Operation::particulars).collect()
    }
}
