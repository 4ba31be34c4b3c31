//! An image's build steps, as operations: each command is an `exec`, and each copy a `writeFile`.

use std::collections::BTreeMap;

use sandgate_policies::{Access, Command, Exec, Operation};

use crate::{Caller, Refusal};

/// Instructions that run nothing, and change nothing that policy sees.
const INERT: [&str; 6] = ["ARG", "LABEL", "MAINTAINER", "EXPOSE", "STOPSIGNAL", "VOLUME"];
const SHELLS: [&str; 2] = ["sh", "bash"];

/// The steps so far, and what they leave for the next.
pub struct Build {
    pub operations: Vec<Operation>,
    pub user: Option<String>,
    directory: String,
    env: BTreeMap<String, String>,
    /// Whether a step runs during the build, and not only when a sandbox starts.
    pub runs: bool,
}

impl Default for Build {
    fn default() -> Self {
        Self { operations: Vec::new(), user: None, directory: "/".into(), env: BTreeMap::new(), runs: false }
    }
}

impl Build {
    /// From [`instructions`].
    pub fn of_dockerfile<'a>(instructions: impl IntoIterator<Item = &'a String>) -> Self {
        let mut build = Self::default();
        for instruction in instructions {
            if build.follow(instruction).is_none() {
                build.run(Command::Opaque(instruction.clone()));
            }
        }
        build
    }

    pub fn run(&mut self, command: Command) {
        self.runs = true;
        self.start_with(command);
    }

    /// A command that runs when a sandbox starts.
    pub fn start_with(&mut self, command: Command) {
        let (user, cwd, env) = (self.user.clone(), Some(self.directory.clone()), self.env.clone());
        self.operations.push(Operation::Exec(Exec { user, cwd, env, ..Exec::new(command) }));
    }

    pub fn copy_to(&mut self, path: &str) {
        let (path, base) = (self.expanded(path).unwrap_or(path.to_owned()), Some(self.directory.clone()));
        self.operations.push(Operation::File { access: Access::Write, path, user: None, base, bytes: None });
    }

    pub fn enter(&mut self, directory: &str) {
        let directory = self.expanded(directory).unwrap_or(directory.to_owned());
        self.directory = std::path::Path::new(&self.directory).join(directory).to_string_lossy().into_owned();
    }

    /// A value that depends on the base image is left unknown.
    pub fn set(&mut self, name: &str, value: &str) {
        match self.expanded(value) {
            Some(value) => self.env.insert(name.to_owned(), value),
            None => self.env.remove(name),
        };
    }

    /// Refuses steps that would run with more network than the agent has, unless the account accepts that.
    pub fn check_network(&self, caller: &dyn Caller, limit: &str) -> Result<(), Refusal> {
        match self.runs && caller.new_network(None)?.hosts.is_some() {
            true => caller.account()?.gap("builds", limit),
            false => Ok(()),
        }
    }

    /// `None` if it cannot be followed.
    fn follow(&mut self, instruction: &str) -> Option<()> {
        let (keyword, rest) = instruction.split_once(' ').unwrap_or((instruction, ""));
        // A here-document's lines would be taken for instructions.
        if rest.contains("<<") && serde_json::from_str::<Vec<String>>(rest).is_err() {
            return None;
        }
        let (flags, rest) = flags(rest);
        let list = serde_json::from_str::<Vec<String>>(rest).ok();
        let command = || list.clone().map_or_else(|| Command::Line(rest.to_owned()), Command::Argv);
        match keyword {
            _ if INERT.contains(&keyword) => {}
            "FROM" => (self.user, self.directory, self.env) = (None, "/".into(), BTreeMap::new()),
            "USER" => self.user = rest.split(':').next().map(String::from),
            "WORKDIR" => self.enter(rest.trim_matches('"')),
            "ENV" => match (rest.split_once(char::is_whitespace), shlex::split(rest)) {
                (Some((name, value)), _) if !name.contains('=') => self.set(name, value.trim().trim_matches('"')),
                (_, words) => {
                    words?.iter().filter_map(|word| word.split_once('=')).for_each(|(name, to)| self.set(name, to));
                }
            },
            "ADD" if rest.contains("://") || rest.contains("git@") => return None,
            "COPY" | "ADD" => self.copy_to(list.or_else(|| shlex::split(rest))?.last()?),
            "SHELL" => {
                let list = list?;
                let is_plain = |word: &String| word.starts_with('-') || word == "pipefail";
                let (shell, options) = list.split_first()?;
                (SHELLS.contains(&shell.rsplit('/').next()?) && options.iter().all(is_plain)).then_some(())?;
            }
            // Other mounts bring in the account's secrets, or another image's programs.
            "RUN" if flags.iter().all(|flag| is_scratch_mount(flag)) => self.run(command()),
            "CMD" | "ENTRYPOINT" => match list.as_deref() {
                Some([]) => {}
                Some([program, _]) if program == "sleep" => {}
                _ => self.start_with(command()),
            },
            "HEALTHCHECK" if rest.eq_ignore_ascii_case("none") => {}
            "HEALTHCHECK" => self.follow(&format!("CMD {}", rest.strip_prefix("CMD")?.trim()))?,
            _ => return None,
        }
        Some(())
    }

    /// `None` if it has a variable that is not known, or grows past what a system would take.
    fn expanded(&self, text: &str) -> Option<String> {
        let mut parts = text.split('$');
        let mut whole = parts.next()?.to_owned();
        for part in parts {
            let end = part.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(part.len());
            let (name, rest) = part.strip_prefix('{').map_or(Some(part.split_at(end)), |it| it.split_once('}'))?;
            whole.extend([self.env.get(name)?, rest]);
            (whole.len() <= 4096).then_some(())?;
        }
        Some(whole)
    }
}

fn flags(mut rest: &str) -> (Vec<&str>, &str) {
    let mut flags = Vec::new();
    while let Some((flag, more)) = rest.split_once(char::is_whitespace).filter(|_| rest.starts_with("--")) {
        flags.push(flag);
        rest = more.trim_start();
    }
    (flags, rest)
}

fn is_scratch_mount(flag: &str) -> bool {
    let options: Vec<_> = flag.strip_prefix("--mount=").unwrap_or_default().split(',').collect();
    let is_plain = |option: &&str| ["target=", "dst=", "id=", "sharing="].iter().any(|name| option.starts_with(name));
    let others: Vec<_> = options.into_iter().filter(|option| !is_plain(option)).collect();
    matches!(others[..], ["type=cache" | "type=tmpfs"])
}

/// The image that the last stage starts from.
pub fn base(instructions: &[String]) -> Option<&str> {
    instructions.iter().rev().find_map(|step| flags(step.strip_prefix("FROM ")?).1.split_whitespace().next())
}

/// A Dockerfile's instructions, each on one line with its keyword in capitals.
pub fn instructions(dockerfile: &str) -> Vec<String> {
    let (mut found, mut current) = (Vec::new(), String::new());
    let lines = dockerfile.trim_start_matches('\u{feff}').lines().filter(|line| !line.trim().is_empty());
    for line in lines.chain([""]) {
        if let Some(comment) = line.trim_start().strip_prefix('#') {
            // It stays, to be found unreadable.
            found.extend(changes_the_language(comment).then(|| line.trim().to_owned()));
            continue;
        }
        let continued = line.trim_end().strip_suffix('\\');
        current.push_str(continued.unwrap_or(line));
        if continued.is_none() && !current.trim().is_empty() {
            let text = std::mem::take(&mut current);
            let (keyword, rest) = text.trim().split_once(char::is_whitespace).unwrap_or((text.trim(), ""));
            found.push(format!("{} {}", keyword.to_uppercase(), rest.trim()));
        }
    }
    found
}

fn changes_the_language(comment: &str) -> bool {
    let (name, value) = comment.split_once('=').unwrap_or_default();
    match name.trim().to_lowercase().as_str() {
        "escape" => value.trim() != "\\",
        "syntax" => !value.trim().trim_start_matches("docker.io/").starts_with("docker/dockerfile:"),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn execs(dockerfile: &str) -> Vec<Exec> {
        let operations = Build::of_dockerfile(&instructions(dockerfile)).operations.into_iter();
        operations.filter_map(|it| if let Operation::Exec(exec) = it { Some(exec) } else { None }).collect()
    }

    #[test]
    fn finds_each_command_however_it_is_spelled() {
        let dockerfile = "\u{feff}# syntax=docker/dockerfile:1\nFROM a\r\n# a=b\n  run\tone \\\n# inside\n  two\n\
            SHELL [\"/bin/bash\", \"-o\", \"pipefail\", \"-c\"]\nRUN --mount=type=cache,target=/c [\"three\"]\n\
            HEALTHCHECK --interval=5s CMD check\nCMD fo\\\nur \\";
        let line = |text: &str| Command::Line(text.into());
        let commands: Vec<_> = execs(dockerfile).into_iter().map(|exec| exec.command).collect();
        assert_eq!(commands, [line("one   two"), Command::Argv(vec!["three".into()]), line("check"), line("four")]);
    }

    #[test]
    fn a_step_has_what_the_earlier_ones_of_its_stage_left() {
        let dockerfile = "FROM a\nENV A=/srv B=\"x y\" PATH=/b:$PATH\nENV C ${A}/c\nWORKDIR $C\nWORKDIR d\nUSER app:app\n\
            COPY --chown=app one \"two 2\"\nRUN first\nFROM --platform=linux/amd64 b AS last\nRUN second";
        let [first, second] = &execs(dockerfile)[..] else { panic!() };
        assert_eq!((first.cwd.as_deref(), first.user.as_deref()), (Some("/srv/c/d"), Some("app")));
        assert_eq!(Vec::from_iter(first.env.values()), ["/srv", "x y", "/srv/c"]);
        assert_eq!(second, &Exec { cwd: Some("/".into()), ..Exec::line("second") });
        let steps = instructions(dockerfile);
        assert_eq!((Build::of_dockerfile(&steps).operations[0].summary().as_str(), base(&steps)), ("two 2", Some("b")));
    }

    #[test]
    fn what_it_cannot_follow_is_opaque() {
        for step in [
            "SHELL [\"other\"]",
            "SHELL [\"sh\", \"-c\", \"other\"]",
            "ONBUILD RUN a",
            "RUN --mount=type=secret,id=a b",
            "RUN --mount=type=cache,from=a b",
            "RUN <<END",
            "# escape=`",
            "# syntax = example.com/other",
            "ADD https://a.test /",
        ] {
            assert!(matches!(&execs(step)[..], [Exec { command: Command::Opaque(_), .. }]), "{step}");
        }
    }
}
