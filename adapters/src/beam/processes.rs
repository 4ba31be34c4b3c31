//! Commands. One call starts a process, and others ask for its output and its end.

use sandgate_policies::{Command, Exec, Operation};

use super::create::WORKSPACE;
use super::rpc::Rpc;
use crate::wire::grpc;
use crate::wire::proto::Message;
use crate::{Call, Link, Refusal, notices};

// Fields of `PodSandboxExecRequest`.
const COMMAND: u32 = 2;
const CWD: u32 = 3;
const ENV: u32 = 4;
const SECRETS: u32 = 6;
/// In `ProcessInfo`.
const PROCESS_ENV: u32 = 5;

pub fn exec(mut rpc: Rpc) -> Result<Call, Refusal> {
    let (argv, mut env) = (words(&rpc.message.text(COMMAND)?)?, rpc.message.map(ENV)?);
    let cwd = Some(rpc.message.text(CWD)?).filter(|cwd| !cwd.is_empty()).unwrap_or_else(|| WORKSPACE.into());
    rpc.message = rpc.message.with(CWD, &cwd);
    let exec = Exec { cwd: Some(cwd), env: env.clone(), ..Exec::new(Command::Argv(argv)) };
    let secrets = rpc.message.is_set(SECRETS).then(|| Operation::ManageProvider { route: "exec with secrets".into() });
    Ok(Call::new([Operation::Exec(exec)].into_iter().chain(secrets).collect::<Vec<_>>(), async move |link| {
        env.extend(link.exec().env());
        // This keeps it out of a careless `env`, and no more: the sandbox's first process still has it.
        env.insert("BETA9_TOKEN".into(), String::new());
        rpc.message = rpc.message.with_map(ENV, env);
        let mut answer = rpc.call(&*link).await?;
        answer.message = answer.message.take().map(|reply| started(link, reply)).transpose()?;
        Ok(answer.into_response())
    }))
}

/// The reply's fields are `ok`, `error_msg`, `pid`, `done`, `exit_code`, `stdout` and `stderr`.
fn started(link: std::sync::Arc<dyn Link>, reply: Message) -> Result<Message, Refusal> {
    if !reply.is_set(1) {
        link.failed(&Refusal::failed("the provider did not start the command"));
    } else if reply.is_set(4) {
        let (stdout, stderr) = (reply.text(6)?, reply.text(7)? + &link.exec().notices().concat());
        link.exec().printed(&mut || format!("{stdout}{stderr}").into());
        link.exec().exited(reply.number(5)?.unwrap_or(0) as i32);
        return Ok(reply.with(7, &stderr));
    } else {
        link.exec().await_exit(&reply.small(3)?.to_string());
    }
    Ok(reply)
}

/// `SandboxStatus`, whose reply has the exit code in field 4, or a call whose reply has output in field 3.
pub fn follow(rpc: Rpc, method: &str) -> Result<Call, Refusal> {
    let (pid, method) = (rpc.message.small(2)?.to_string(), method.to_owned());
    Ok(Call::new(Operation::Inspect, async move |link| {
        let answer = rpc.call(&*link).await?;
        let Some(mut reply) = answer.message.clone().filter(|reply| reply.is_set(1)) else {
            return Ok(answer.into_response());
        };
        let (text, code) = (reply.text(3)?, reply.number(4)?.unwrap_or(0) as i32);
        match (method.as_str(), link.sandboxes().pending_exec(&pid)) {
            ("SandboxStatus", Some(exec)) if code >= 0 => {
                notices::hold(&*link, &pid, exec.notices().concat()).await?;
                exec.exited(code);
            }
            ("SandboxStdout" | "SandboxStderr", Some(exec)) => exec.printed(&mut || text.clone().into()),
            _ => {}
        }
        if method == "SandboxStderr" {
            reply = reply.with(3, &(text + &notices::take(&*link, &pid).await?));
        }
        Ok(grpc::reply(reply))
    }))
}

/// Without each process's `env`, which holds Beam's token.
pub fn list(rpc: Rpc) -> Call {
    Call::new(Operation::Inspect, async move |link| {
        let reply = rpc.call(&*link).await?.succeeded()?;
        let processes = reply.messages(3)?.into_iter().map(|process| process.without(&[PROCESS_ENV]));
        Ok(grpc::reply(reply.with_all(3, processes)))
    })
}

/// Beam splits a command into words, with no shell. This takes only the quoting that its SDK writes, which can be
/// read in one way.
fn words(command: &str) -> Result<Vec<String>, Refusal> {
    let unreadable = || Refusal::invalid("the command is not quoted as Beam's SDK quotes it");
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    for letter in command.chars() {
        match (quote, letter) {
            (Some(open), _) if open == letter => quote = None,
            (Some('\''), _) | (Some('"'), '\'') => word.get_or_insert_default().push(letter),
            (None, '\'' | '"') => (quote, word) = (Some(letter), Some(word.unwrap_or_default())),
            (None, ' ') => words.extend(word.take()),
            (None, _) if letter.is_ascii_alphanumeric() || "_@%+=:,./-".contains(letter) => {
                word.get_or_insert_default().push(letter);
            }
            _ => return Err(unreadable()),
        }
    }
    words.extend(word);
    if quote.is_some() || words.is_empty() { Err(unreadable()) } else { Ok(words) }
}

#[cfg(test)]
mod tests {
    use super::words;

    #[test]
    fn reads_what_the_sdk_writes_and_nothing_else() {
        assert_eq!(words(r#"sh -c 'echo '"'"'a  b'"'"' \ #' ''"#).unwrap(), ["sh", "-c", r"echo 'a  b' \ #", ""]);
        for command in ["", "a 'b", r"a\ b", "a #b", "a\tb", r#"a "b\" c""#] {
            assert!(words(command).is_err(), "{command}");
        }
    }
}
