//! The toolbox's git calls, each decided as the command that does the same.

use sandgate_policies::{Command, Exec, Operation};
use serde_json::Value;

use super::{inheriting, lend_env};
use crate::daytona::api::{DaytonaRequest, Generation};
use crate::drivers::exec::{self, AsIs, Env, Execution};
use crate::{Call, Caller, Refusal};

/// How a field of the request shows in the command.
enum Word {
    Fixed(&'static str),
    /// The field's text or list of texts.
    Value(&'static str),
    /// The same, or a default.
    Or(&'static str, &'static str),
    /// A flag, if the field is true.
    Flag(&'static str, &'static str),
    /// A prefix joined to the field's text.
    Joined(&'static str, &'static str),
    /// A field that the command does not show.
    Hidden(&'static str),
}

use Word::{Fixed, Flag, Hidden, Joined, Or};

const CREDENTIALS: [&str; 2] = ["username", "password"];

fn words(request: &DaytonaRequest, rest: &[&str]) -> Option<&'static [Word]> {
    use Word::Value as V;
    Some(match (request.head.method.as_str(), rest) {
        ("POST", ["clone"]) => &[
            Flag("insecure_skip_tls", "-c http.sslVerify=false"),
            Flag("insecureSkipTls", "-c http.sslVerify=false"),
            Fixed("clone"),
            Joined("--branch=", "branch"),
            Joined("--depth=", "depth"),
            V("url"),
            V("path"),
            Hidden("commit_id"),
        ],
        ("POST", ["init"]) => {
            &[Fixed("init"), Flag("bare", "--bare"), Joined("--initial-branch=", "initial_branch"), V("path")]
        }
        ("POST", ["add"]) => &[Fixed("add"), V("files")],
        ("POST", ["commit"]) => &[
            Fixed("commit"),
            Flag("allow_empty", "--allow-empty"),
            Joined("--message=", "message"),
            Hidden("author"),
            Hidden("email"),
        ],
        ("POST", ["push"]) => {
            &[Fixed("push"), Flag("set_upstream", "-u"), Flag("setUpstream", "-u"), Or("remote", "origin"), V("branch")]
        }
        ("POST", ["pull"]) => &[Fixed("pull"), Or("remote", "origin"), V("branch")],
        ("POST", ["checkout"]) => &[Fixed("checkout"), V("branch")],
        ("POST", ["branches"]) => &[Fixed("checkout -b"), V("name")],
        ("DELETE", ["branches"]) if request.generation() == Generation::V0 => &[Fixed("branch -D"), V("name")],
        ("DELETE", ["branches"]) => &[Fixed("branch -d"), Flag("force", "--force"), V("name")],
        ("POST", ["remotes"]) => &[Fixed("remote add"), Flag("fetch", "-f"), V("name"), V("url"), Hidden("overwrite")],
        ("POST", ["reset"]) => &[Fixed("reset"), Joined("--", "mode"), V("target"), V("files")],
        ("POST", ["restore"]) => &[
            Fixed("restore"),
            Flag("staged", "--staged"),
            Flag("worktree", "--worktree"),
            Joined("--source=", "source"),
            V("files"),
        ],
        ("POST", ["config"]) => &[Fixed("config"), Joined("--", "scope"), V("key"), V("value")],
        ("POST", ["config", "user"]) => {
            &[Fixed("config"), Joined("--", "scope"), Fixed("user.name"), V("name"), Hidden("email")]
        }
        ("POST", ["credentials"]) => &[Fixed("credential approve"), Hidden("host"), Hidden("protocol")],
        ("GET", ["status"]) => &[Fixed("status")],
        ("GET", ["history"]) => &[Fixed("log")],
        ("GET", ["branches"]) => &[Fixed("branch")],
        ("GET", ["remotes"]) => &[Fixed("remote -v")],
        ("GET", ["config"]) => &[Fixed("config"), Joined("--", "scope"), Fixed("--get"), V("key")],
        _ => return None,
    })
}

pub async fn decode(request: DaytonaRequest, rest: &[&str], caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let words = words(&request, rest).ok_or_else(|| request.unknown_route())?;
    let known: Vec<_> = words.iter().filter_map(Word::field).chain(CREDENTIALS).chain(["path"]).collect();
    let mut fields = request.clone();
    if request.head.method == http::Method::GET {
        request.only(&known, &[])?;
        fields.body = request.query.0.iter().map(|(name, value)| (name.clone(), value.as_str().into())).collect();
    } else {
        request.only(&[], &known)?;
    }
    let mut argv = vec!["git".to_owned()];
    for word in words {
        argv.extend(word.spell(&fields)?);
    }
    let cwd = fields.text("path")?.filter(|_| !matches!(rest, ["clone" | "init"]));
    let exec = inheriting(Exec { cwd, ..Exec::new(Command::Argv(argv)) }, caller).await?;
    let needs_proxy = request.generation() == Generation::V2 && matches!(rest, ["clone" | "push" | "pull"]);
    Ok(Call::new(Operation::Exec(exec), async move |link| {
        if needs_proxy {
            lend_env(&*link, &request, exec::launch(&*link, AsIs, Env::new()).env).await?;
        }
        let reply = request.send(&*link).await?;
        match Execution::of(&*link).notices().filter(|_| !reply.status().is_success()) {
            Some(notices) => Err(Refusal::forbidden(notices.trim().trim_start_matches("Sandgate: "))),
            None => Ok(reply),
        }
    }))
}

impl Word {
    fn field(&self) -> Option<&'static str> {
        match self {
            Fixed(_) => None,
            Self::Value(name) | Or(name, _) | Flag(name, _) | Joined(_, name) | Hidden(name) => Some(name),
        }
    }

    fn spell(&self, request: &DaytonaRequest) -> Result<Vec<String>, Refusal> {
        let split = |text: &str| text.split(' ').map(String::from).collect();
        let texts = match self.field().and_then(|name| request.body.get(name)) {
            Some(Value::Array(_)) => request.get_or_default(self.field().unwrap_or_default())?,
            Some(Value::String(text)) if !text.is_empty() => vec![text.clone()],
            Some(Value::Number(number)) => vec![number.to_string()],
            _ => Vec::new(),
        };
        Ok(match self {
            Fixed(text) => split(text),
            Flag(name, flag) if request.get_or_default(name)? => split(flag),
            Or(_, default) if texts.is_empty() => split(default),
            // Whether git took it for an option would be up to the daemon.
            Self::Value(name) | Or(name, _) if *name != "value" && texts.iter().any(|text| text.starts_with('-')) => {
                return Err(Refusal::invalid(format!("git's {name} cannot start with a dash")));
            }
            Self::Value(_) | Or(..) => texts,
            Joined(prefix, _) => texts.iter().map(|text| format!("{prefix}{text}")).collect(),
            Flag(..) | Hidden(_) => Vec::new(),
        })
    }
}
