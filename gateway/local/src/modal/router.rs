//! Modal's task command router, which runs commands in a sandbox.

use std::sync::Arc;

use futures_util::StreamExt;

use super::execs::Exec;
use super::grpc::{Call, Reply, many, one};
use super::messages::{self, *};
use super::network;
use super::sandboxes::{Instance, Modal};
use crate::runner::{Command, Exit};
use crate::web::Failure;

const STDERR: i32 = 1;
const STDERR_TO_STDOUT: i32 = 2;

pub async fn serve(modal: &Modal, instance: &Instance, method: &str, call: &mut Call) -> Reply {
    match method {
        "TaskExecStart" => start(modal, instance, call.decode()?).await,
        "TaskExecPoll" => one(exited(find(instance, &call.decode::<Pair>()?.second).await?.log.exit())),
        "TaskExecWait" => one(exited(Some(find(instance, &call.decode::<Pair>()?.second).await?.log.wait().await))),
        "TaskExecStdioRead" => {
            let Read { exec_id, offset, descriptor } = call.decode()?;
            many(find(instance, &exec_id).await?.read(descriptor == STDERR, offset).map(|(_, data)| Output { data }))
        }
        "TaskExecStdinWrite" => {
            let Write { exec_id, offset, data, eof, .. } = call.decode()?;
            one(find(instance, &exec_id).await?.write(Some(offset), &data, eof).await?)
        }
        "TaskExecStdinWriteStream" => write_stream(instance, call).await,
        "TaskExecStdinStatus" => {
            one(find(instance, &call.decode::<Pair>()?.second).await?.written.lock().await.clone())
        }
        "SandboxStdioReadV2" => {
            let ReadEntrypoint { offset, descriptor } = call.decode()?;
            many(
                instance
                    .entrypoint
                    .read(descriptor == STDERR, offset)
                    .map(|(offset, data)| EntrypointOutput { data, offset }),
            )
        }
        "SandboxStdinWriteV2" => {
            let WriteEntrypoint { offset, data, eof } = call.decode()?;
            one(instance.entrypoint.write(Some(offset), &data, eof).await?)
        }
        "TaskSnapshotFilesystem" => one(Named { name: modal.save_image(instance).await? }),
        "TaskSetNetworkAccess" => {
            one(network::set_access(instance, &call.decode::<SetAccess>()?.access.unwrap_or_default())?)
        }
        _ => Err(Failure::unsupported(method)),
    }
}

/// The caller chooses the id, so a retry starts nothing new.
async fn start(modal: &Modal, instance: &Instance, request: messages::Exec) -> Reply {
    let mut execs = instance.execs.lock().await;
    if execs.contains_key(&request.exec_id) {
        return one(());
    }
    let mut env = modal.environment(&request.secret_ids, request.secret_sources)?;
    env.extend(request.env);
    let cwd = if request.workdir.is_empty() { instance.definition.workdir.clone() } else { request.workdir };
    let command = Command { argv: request.argv, env, cwd: Some(cwd), ..Command::default() };
    let (terminal, merges_stderr) = (request.terminal.as_ref(), request.stderr == STDERR_TO_STDOUT);
    let exec = Exec::start(&instance.sandbox, command, terminal, merges_stderr, request.timeout_secs).await?;
    execs.insert(request.exec_id, exec);
    one(())
}

/// The SDKs send file contents this way, so the data is not journalled.
async fn write_stream(instance: &Instance, call: &mut Call) -> Reply {
    let Write { exec_id, mut offset, .. } = call.decode::<WriteStream>()?.start.unwrap_or_default();
    let exec = find(instance, &exec_id).await?;
    while call.advance().await? {
        let WriteStream { data, end, .. } = call.decode()?;
        exec.write(Some(offset), &data, end.is_some()).await?;
        offset += data.len() as u64;
    }
    one(())
}

async fn find(instance: &Instance, id: &str) -> Result<Arc<Exec>, Failure> {
    instance.execs.lock().await.get(id).cloned().ok_or_else(|| Failure::not_found(format!("no exec {id}")))
}

fn exited(exit: Option<Exit>) -> Exited {
    match exit {
        Some(Exit::Code(code)) => Exited { code: Some(code), signal: None },
        Some(Exit::Signal(signal)) => Exited { code: None, signal: Some(signal) },
        None => Exited::default(),
    }
}
