//! Commands. One call starts a process, and others ask for its output and its end.

use sandgate_policies::{Exec, Operation};

use super::api::BeamRequest;
use super::create::WORKSPACE;
use super::proto::{
    AnySandboxRequest, AnySandboxResponse, ExecRequest, ExecResponse, ListProcessesResponse, ProcessInfo,
    StatusResponse, StderrResponse, StdoutResponse,
};
use crate::drivers::exec::{self, AsIs, Execution, Launch};
use crate::drivers::{paths, refused};
use crate::wire::grpc;
use crate::wire::proto::Message;
use crate::{Call, Caller, Link, Refusal, account_wide};

/// Linux has none this high.
const REFUSED_PIDS: std::ops::RangeInclusive<u32> = 1 << 30..=refused::PID;

pub fn exec(mut rpc: BeamRequest) -> Result<Call, Refusal> {
    let argv = words(&rpc.message.text(ExecRequest::COMMAND)?)?;
    let env = rpc.message.map(ExecRequest::ENV)?;
    let cwd = rpc.message.optional_text(ExecRequest::CWD)?.unwrap_or_else(|| WORKSPACE.into());
    rpc.message = rpc.message.with(ExecRequest::CWD, &cwd);
    paths::stays_below(&cwd)?;
    let mut operations =
        vec![Operation::Exec(Exec { cwd: Some(cwd), env: env.clone(), ..Exec::new(exec::argv(argv)?) })];
    if rpc.message.is_set(ExecRequest::SECRETS) {
        operations.push(account_wide("exec with secrets"));
    }
    let call = Call::new(operations, async move |link| {
        let Launch { mut env, exec, .. } = exec::launch(&*link, AsIs, env);
        // This keeps it out of a careless `env`, and no more: the sandbox's first process still has it.
        env.insert("BETA9_TOKEN".into(), String::new());
        rpc.message = rpc.message.with_map(ExecRequest::ENV, env);
        rpc.rewrite(&*link, async |reply| started(&*link, &exec, reply)).await
    });
    let pid = REFUSED_PIDS.start() | (uuid::Uuid::new_v4().as_fields().0 >> 2);
    Ok(call.or_process(pid.to_string(), move |stderr| {
        let ended = Message::of(ExecResponse::OK, true).with(ExecResponse::PID, u64::from(pid));
        let ended = ended.with(ExecResponse::DONE, true).with(ExecResponse::EXIT_CODE, u64::from(refused::EXIT_CODE));
        grpc::reply(ended.with(ExecResponse::STDERR, stderr))
    }))
}

fn started(link: &dyn Link, exec: &Execution, reply: Message) -> Result<Message, Refusal> {
    if !reply.is_set(ExecResponse::OK) {
        link.failed(&Refusal::failed("the provider did not start the command"));
        return Ok(reply);
    }
    if !reply.is_set(ExecResponse::DONE) {
        exec.await_exit(&reply.small(ExecResponse::PID)?.to_string());
        return Ok(reply);
    }
    let (stdout, mut stderr) = (reply.text(ExecResponse::STDOUT)?, reply.text(ExecResponse::STDERR)?);
    exec.output(|| format!("{stdout}{stderr}"));
    stderr.extend(exec.finish(reply.number(ExecResponse::EXIT_CODE)?.unwrap_or(0) as i64));
    Ok(reply.with(ExecResponse::STDERR, &stderr))
}

/// `SandboxStatus`, `SandboxStdout` and `SandboxStderr`.
pub async fn follow(rpc: BeamRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let pid = rpc.message.small(AnySandboxRequest::PID)?;
    if REFUSED_PIDS.contains(&pid) {
        return follow_refused(rpc, pid.to_string(), caller).await;
    }
    let pid = pid.to_string();
    Ok(Call::new(Operation::Inspect, async move |link| {
        let answer = rpc.call(&*link).await?;
        let Some(mut reply) = answer.message.clone().filter(|reply| reply.is_set(AnySandboxResponse::OK)) else {
            return Ok(answer.into_response());
        };
        if rpc.method == "SandboxStatus" {
            // A process that still runs has a negative code.
            let code = reply.number(StatusResponse::EXIT_CODE)?.unwrap_or(0) as i32;
            if code >= 0 {
                exec::exited_elsewhere(&*link, &pid, code.into()).await?;
            }
            return Ok(grpc::reply(reply));
        }
        let is_stderr = rpc.method == "SandboxStderr";
        let text = reply.text(if is_stderr { StderrResponse::STDERR } else { StdoutResponse::STDOUT })?;
        if let Some(exec) = Execution::pending(&*link, &pid) {
            exec.output(|| text.as_str());
        }
        if is_stderr {
            reply = reply.with(StderrResponse::STDERR, &(text + &exec::take_notices(&*link, &pid).await?));
        }
        Ok(grpc::reply(reply))
    }))
}

async fn follow_refused(rpc: BeamRequest, pid: String, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let ok = Message::of(AnySandboxResponse::OK, true);
    if rpc.method != "SandboxStderr" {
        let code = (rpc.method == "SandboxStatus").then_some(u64::from(refused::EXIT_CODE));
        return Ok(Call::answered(grpc::reply(ok.with_all(StatusResponse::EXIT_CODE, code))));
    }
    let stderr = refused::find_named(caller, &pid).await?.unwrap_or_default();
    Ok(Call::new(Operation::Inspect, async move |link| {
        // The SDK reads until it gets nothing.
        refused::forget(&*link, &pid).await?;
        Ok(grpc::reply(ok.with(StderrResponse::STDERR, &stderr)))
    }))
}

/// Without each process's `env`, which holds Beam's token.
pub fn list(rpc: BeamRequest) -> Call {
    Call::new(Operation::Inspect, async move |link| {
        let reply = rpc.fetch(&*link).await?;
        let processes = reply
            .messages(ListProcessesResponse::PROCESSES)?
            .into_iter()
            .map(|process| process.without(&[ProcessInfo::ENV]));
        Ok(grpc::reply(reply.with_all(ListProcessesResponse::PROCESSES, processes)))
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
            (None, '\'' | '"') => {
                quote = Some(letter);
                word.get_or_insert_default();
            }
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
