//! The calls of Modal's control plane that sandboxes need.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};

use super::CONNECT;
use super::grpc::{Call, Reply, many, one};
use super::messages::*;
use super::sandboxes::{Instance, Modal, new_jwt};
use super::{images, network, open_files};
use crate::runner::{Env, random_id};
use crate::switches::Switch;
use crate::web::Failure;

const DEFAULT_CONNECT_PORT: u16 = 8080;
const STDERR: i32 = 2;
const READY: i32 = 4;
const ENDED: i32 = 6;

pub async fn serve(modal: &Modal, instance: Option<Arc<Instance>>, method: &str, call: &Call) -> Reply {
    let built = Some(Outcome { status: SUCCESS, exitcode: 0 });
    let builder = if modal.backend.switches.is_on(Switch::ModalOldBuilder) { "2024.10" } else { "2025.06" };
    match method {
        "ClientHello" => one(Pair { first: String::new(), second: builder.into() }),
        "AuthTokenGet" => one(Named { name: new_jwt() }),
        "AppGetOrCreate" => one(Named { name: format!("ap-{}", call.decode::<Named>()?.name) }),
        "EnvironmentGetOrCreate" => {
            let settings = Some(Named { name: builder.into() });
            one(Environment {
                id: "en-main".into(),
                metadata: Some(EnvironmentMetadata { name: "main".into(), settings }),
            })
        }
        "ImageGetOrCreate" => {
            one(Finished { id: images::build(modal, &call.decode::<Build>()?.recipe).await?, result: built })
        }
        _ if ["Mount", "Blob", "Volume"].iter().any(|start| method.starts_with(start)) => {
            images::serve(modal, method, call).await
        }
        "ImageJoinStreaming" => one(ImageJoined { result: built, eof: true }),
        "ImageFromId" => one(call.decode::<Named>()?),
        "ImageDelete" => {
            modal.images.lock().remove(&call.decode::<Named>()?.name);
            one(())
        }
        "SecretGetOrCreate" => {
            let NewSecret { name, env } = call.decode()?;
            if !name.is_empty() {
                return Err(Failure::unsupported("named secrets"));
            }
            let id = format!("st-{}", random_id(22));
            modal.secrets.lock().insert(id.clone(), env);
            one(Named { name: id })
        }
        "SandboxCreate" => one(found(&*modal.launch(call.decode()?, Env::new(), false).await?)),
        "SandboxCreateV2" => {
            let env = call.decode::<CreateV2>()?.ephemeral_secrets.unwrap_or_default().contents;
            let it = modal.launch(call.decode()?, env, true).await?;
            one(CreatedV2 {
                id: it.sandbox.id().to_owned(),
                tunnels: it.tunnels(),
                task_id: it.task_id.clone(),
                handle: it.handle(),
                router: Some(router_access(&it, call)),
                token: format!("sandboxtoken{}", random_id(32)),
            })
        }
        "SandboxList" | "SandboxListV2" => {
            let List { app_id, before, tags } = call.decode()?;
            let sandboxes = matching(modal, &app_id, &tags).filter(|it| before == 0.0 || it.created_at < before);
            one(Infos { sandboxes: sandboxes.collect() })
        }
        "SandboxListPage" => {
            let ListPage { app_id, tags } = call.decode()?;
            one(entries(matching(modal, &app_id, &tags)))
        }
        "SandboxGetByName" => one(entries([modal.by_name(&call.decode::<Named>()?.name)?.info()])),
        "SandboxGetFromName" | "SandboxGetFromNameV2" => one(found(&*modal.by_name(&call.decode::<Named>()?.name)?)),
        _ => serve_sandbox(modal, instance, method.strip_suffix("V2").unwrap_or(method), call).await,
    }
}

/// The calls about one sandbox, which are alike in both generations.
async fn serve_sandbox(modal: &Modal, instance: Option<Arc<Instance>>, method: &str, call: &Call) -> Reply {
    let it = instance.ok_or_else(|| Failure::not_found("no such sandbox"));
    match method {
        "SandboxGetTaskId" => it.and_then(|it| one(Finished { id: it.task_id.clone(), result: it.outcome() })),
        "SandboxGetCommandRouterAccess" | "TaskGetCommandRouterAccess" => one(router_access(&*it?, call)),
        "SandboxWait" => {
            let (it, limit) = (it?, Duration::try_from_secs_f32(call.decode::<Wait>()?.timeout).unwrap_or_default());
            let _ = tokio::time::timeout(limit, it.outcome.subscribe().wait_for(Option::is_some)).await;
            one(Waited { result: it.outcome(), handle: it.handle() })
        }
        "SandboxTerminate" => {
            it?.end(TERMINATED, 0).await;
            one(())
        }
        "SandboxGetStatus" => {
            let exit_code = it?.outcome().map(|outcome| outcome.exitcode);
            let is_running = exit_code.is_none();
            one(Status { status: Some(State { state: if is_running { READY } else { ENDED }, exit_code, is_running }) })
        }
        "SandboxGetTunnels" => one(Tunnels { tunnels: it?.tunnels() }),
        "SandboxCreateConnectToken" => {
            let port = u16::try_from(call.decode::<NewConnectToken>()?.port).map_err(Failure::invalid)?;
            let token = format!("connect{}", random_id(32));
            it?.connect_tokens.lock().insert(token.clone(), if port == 0 { DEFAULT_CONNECT_PORT } else { port });
            one(Pair { first: format!("http://{}{CONNECT}", authority(call)), second: token })
        }
        "ContainerFilesystemExec" => open_files::step(&*it?, call.decode()?).await,
        "ContainerFilesystemExecGetOutput" => open_files::output(&*it?, &call.decode::<Named>()?.name).await,
        "SandboxTagsGet" => one(Tags { tags: it?.tags.lock().clone() }),
        "SandboxTagsSet" => {
            *it?.tags.lock() = call.decode::<SetTags>()?.tags;
            one(())
        }
        "SandboxGetLogs" => {
            let GetLogs { descriptor, last_entry } = call.decode()?;
            let output = it?.entrypoint.read(descriptor == STDERR, last_entry.parse().unwrap_or(0));
            let batches = output.map(|(offset, data)| Logs {
                items: vec![Named { name: String::from_utf8_lossy(&data).into_owned() }],
                entry: (offset + data.len() as u64).to_string(),
                eof: false,
            });
            many(batches.chain(stream::iter([Logs { eof: true, ..Logs::default() }])))
        }
        "SandboxStdinWrite" => {
            let WriteV1 { data, eof } = call.decode()?;
            one(it?.entrypoint.write(None, &data, eof).await?)
        }
        "SandboxSnapshotFs" => {
            one(Finished { id: modal.save_image(&*it?).await?, result: Some(Outcome { status: SUCCESS, exitcode: 0 }) })
        }
        "SandboxSetOutboundPolicy" => {
            one(network::set_policy(&*it?, &call.decode::<SetPolicy>()?.policy.unwrap_or_default())?)
        }
        _ => Err(Failure::unsupported(method)),
    }
}

/// The JavaScript SDK insists on an `https` URL, and on loopback then connects without TLS. Python's takes it at its word.
fn router_access(instance: &Instance, call: &Call) -> Pair {
    let is_javascript = call.header("user-agent").is_some_and(|agent| agent.contains("grpc-node"));
    let has_tls_in_front = call.request.uri.scheme_str() == Some("https");
    Pair {
        first: instance.jwt.clone(),
        second: format!("http{}://{}", if is_javascript || has_tls_in_front { "s" } else { "" }, authority(call)),
    }
}

fn authority(call: &Call) -> &str {
    call.request.uri.authority().map_or("", |it| it.as_str())
}

fn matching(modal: &Modal, app_id: &str, tags: &[Pair]) -> impl Iterator<Item = Info> {
    let is_wanted =
        move |it: &Info| (app_id.is_empty() || it.app_id == app_id) && tags.iter().all(|tag| it.tags.contains(tag));
    modal.all().into_iter().map(|it| it.info()).filter(is_wanted)
}

fn entries(sandboxes: impl IntoIterator<Item = Info>) -> Entries {
    Entries { entries: sandboxes.into_iter().map(|info| Infos { sandboxes: vec![info] }).collect() }
}

fn found(instance: &Instance) -> Found {
    Found { id: instance.sandbox.id().to_owned(), handle: instance.handle() }
}
