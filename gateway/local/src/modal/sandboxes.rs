//! The sandboxes, secrets and images that Modal's calls work on.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use chrono::Utc;
use parking_lot::Mutex;
use prost::Message;
use tokio::io::copy_bidirectional;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::execs::Exec;
use super::messages::{
    self, Definition, FileStep, Handle, Info, Named, Outcome, Pair, SecretSource, SetTags, Tunnel, WriteStream,
};
use super::open_files::OpenFiles;
use crate::Backend;
use crate::runner::{Command, Env, Exit, Sandbox, Snapshot, Spec, random_id};
use crate::web::Failure;

const DEFAULT_TIMEOUT: u32 = 300;
/// Finished sandboxes past this many are forgotten, oldest first.
const MAX_REMEMBERED: usize = 1000;

pub struct Modal {
    pub backend: Backend,
    sandboxes: Mutex<Vec<Arc<Instance>>>,
    pub secrets: Mutex<HashMap<String, Env>>,
    /// The images that have files: snapshots, and builds that copy. Any other stands for this machine's programs.
    pub images: Mutex<HashMap<String, Arc<Snapshot>>>,
    pub mounts: Mutex<HashMap<String, messages::Mount>>,
    pub volumes: crate::volumes::Volumes,
}

/// A sandbox, with what Modal keeps about it, also after its end.
pub struct Instance {
    pub sandbox: Arc<Sandbox>,
    pub task_id: String,
    pub app_id: String,
    pub definition: Definition,
    pub created_at: f64,
    pub jwt: String,
    /// Whether its network follows an outbound policy, and no longer the older allowlists.
    pub has_policy: AtomicBool,
    pub tags: Mutex<Vec<Pair>>,
    pub entrypoint: Arc<Exec>,
    pub execs: tokio::sync::Mutex<HashMap<String, Arc<Exec>>>,
    pub open_files: tokio::sync::Mutex<OpenFiles>,
    tunnels: Mutex<Vec<(Tunnel, AbortOnDropHandle<()>)>>,
    /// The port that each token opens.
    pub connect_tokens: Mutex<HashMap<String, u16>>,
    pub outcome: watch::Sender<Option<Outcome>>,
}

impl Modal {
    pub fn new(backend: Backend) -> Self {
        Self {
            backend,
            sandboxes: Mutex::default(),
            secrets: Mutex::default(),
            images: Mutex::default(),
            mounts: Mutex::default(),
            volumes: Default::default(),
        }
    }

    /// The SDKs tell a sandbox's generation by the shape of its ids.
    pub async fn launch(&self, request: messages::Create, more: Env, is_v2: bool) -> Result<Arc<Instance>, Failure> {
        let definition = request.definition.unwrap_or_default();
        if !definition.name.is_empty() && self.by_name(&definition.name).is_ok() {
            return Err(Failure::conflict(format!("a sandbox named {} is already running", definition.name)));
        }
        self.volumes.mount(definition.volumes.iter().map(|volume| &*volume.name))?;
        let firewall = super::network::at_creation(&definition)?;
        let mut env = self.environment(&definition.secret_ids, request.secret_sources)?;
        env.extend(definition.env.clone().unwrap_or_default().contents.into_iter().chain(more));
        let suffix = if is_v2 { format!("{}V", random_id(25)) } else { random_id(22) };
        let image = self.images.lock().get(&definition.image_id).cloned();
        let spec = Spec { id: format!("sb-{suffix}"), user: "user", env, files: image.as_deref() };
        let sandbox = self.backend.runner.create(spec).await?;
        sandbox.set_firewall(firewall);
        let entrypoint = match boot(self, &sandbox, &definition).await {
            Ok(entrypoint) => entrypoint,
            Err(failure) => {
                sandbox.destroy().await;
                return Err(failure);
            }
        };
        let mut tunnels = Vec::new();
        for open in definition.open_ports.iter().flat_map(|open| &open.ports) {
            tunnels.push(tunnel(sandbox.clone(), open.port).await?);
        }
        let instance = Arc::new(Instance {
            tunnels: tunnels.into(),
            open_files: Default::default(),
            sandbox,
            task_id: format!("ta-{suffix}"),
            app_id: request.app_id,
            has_policy: definition.policy.is_some().into(),
            definition,
            created_at: Utc::now().timestamp_micros() as f64 / 1e6,
            jwt: new_jwt(),
            tags: request.tags.into(),
            entrypoint,
            execs: Default::default(),
            connect_tokens: Mutex::default(),
            outcome: watch::Sender::default(),
        });
        tokio::spawn(instance.clone().supervise());
        let mut sandboxes = self.sandboxes.lock();
        if sandboxes.len() > MAX_REMEMBERED
            && let Some(oldest) = sandboxes.iter().position(|it| it.outcome().is_some())
        {
            sandboxes.remove(oldest);
        }
        sandboxes.push(instance.clone());
        Ok(instance)
    }

    /// The running sandboxes, newest first.
    pub fn all(&self) -> Vec<Arc<Instance>> {
        self.sandboxes.lock().iter().rev().filter(|it| it.outcome().is_none()).cloned().collect()
    }

    pub fn by_name(&self, name: &str) -> Result<Arc<Instance>, Failure> {
        let found = self.all().into_iter().find(|it| it.definition.name == name);
        found.ok_or_else(|| Failure::not_found(format!("no sandbox is named {name}")))
    }

    /// The sandbox that a call is about, by its own id or its task's.
    pub fn named_in(&self, path: &str, message: &[u8]) -> Option<Arc<Instance>> {
        let id = match path.rsplit('/').next()? {
            "SandboxTagsSet" | "SandboxTagsSetV2" => SetTags::decode(message).ok()?.id,
            "TaskExecStdinWriteStream" => WriteStream::decode(message).ok()?.start?.task_id,
            "SandboxGetCommandRouterAccess" => Pair::decode(message).ok().map(|it| it.first + &it.second)?,
            "ContainerFilesystemExec" => FileStep::decode(message).ok()?.task_id,
            "ContainerFilesystemExecGetOutput" => Named::decode(message).ok()?.name.split(':').next()?.to_owned(),
            _ => Named::decode(message).ok()?.name,
        };
        self.sandboxes.lock().iter().find(|it| it.sandbox.id() == id || it.task_id == id).cloned()
    }

    pub fn environment(&self, secret_ids: &[String], sources: Vec<SecretSource>) -> Result<Env, Failure> {
        let stored =
            |id: &String| self.secrets.lock().get(id).cloned().ok_or_else(|| Failure::not_found("no such secret"));
        let sources = sources.into_iter().map(|it| it.env.map_or_else(|| stored(&it.id), |env| Ok(env.contents)));
        let all: Result<Vec<_>, _> = secret_ids.iter().map(stored).chain(sources).collect();
        Ok(all?.into_iter().flatten().collect())
    }

    pub async fn save_image(&self, instance: &Instance) -> Result<String, Failure> {
        let (id, files) = (format!("im-{}", random_id(22)), instance.sandbox.snapshot().await?);
        self.images.lock().insert(id.clone(), Arc::new(files));
        Ok(id)
    }
}

impl Instance {
    pub fn outcome(&self) -> Option<Outcome> {
        self.outcome.borrow().clone()
    }

    /// The first end is the one on record.
    pub async fn end(&self, status: i32, exitcode: i32) {
        self.outcome.send_modify(|outcome| *outcome = outcome.take().or(Some(Outcome { status, exitcode })));
        self.sandbox.destroy().await;
        self.execs.lock().await.clear();
        *self.open_files.lock().await = OpenFiles::default();
        self.tunnels.lock().clear();
    }

    pub fn handle(&self) -> Option<Handle> {
        Some(Handle { result: self.outcome(), app_id: self.app_id.clone() })
    }

    pub fn tunnels(&self) -> Vec<Tunnel> {
        self.tunnels.lock().iter().map(|(tunnel, _)| tunnel.clone()).collect()
    }

    pub fn info(&self) -> Info {
        Info {
            id: self.sandbox.id().to_owned(),
            created_at: self.created_at,
            task: Some(Named { name: self.task_id.clone() }),
            app_id: self.app_id.clone(),
            tags: self.tags.lock().clone(),
            name: self.definition.name.clone(),
            tunnels: self.tunnels(),
            handle: self.handle(),
        }
    }

    /// A sandbox lasts as long as its entrypoint, or until its time-out.
    async fn supervise(self: Arc<Self>) {
        let seconds = Some(self.definition.timeout_secs).filter(|it| *it > 0).unwrap_or(DEFAULT_TIMEOUT);
        match tokio::time::timeout(Duration::from_secs(seconds.into()), self.entrypoint.log.wait()).await {
            Ok(Exit::Code(0)) => self.end(messages::SUCCESS, 0).await,
            Ok(exit) => self.end(messages::FAILURE, exit.code()).await,
            Err(_) => self.end(messages::TIMEOUT, 0).await,
        }
    }
}

/// A port of this machine's loopback that leads to the sandbox's. Unlike Modal's, it has no TLS.
async fn tunnel(sandbox: Arc<Sandbox>, container_port: u32) -> Result<(Tunnel, AbortOnDropHandle<()>), Failure> {
    let inside = u16::try_from(container_port).map_err(Failure::invalid)?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let tunnel =
        Tunnel { host: Ipv4Addr::LOCALHOST.to_string(), port: listener.local_addr()?.port().into(), container_port };
    let serving = tokio::spawn(async move {
        while let Ok((mut outside, _)) = listener.accept().await {
            let sandbox = sandbox.clone();
            tokio::spawn(async move { copy_bidirectional(&mut outside, &mut sandbox.connect(inside).await?).await });
        }
    });
    Ok((tunnel, AbortOnDropHandle::new(serving)))
}

async fn boot(modal: &Modal, sandbox: &Arc<Sandbox>, definition: &Definition) -> Result<Arc<Exec>, Failure> {
    for mount in &definition.mounts {
        for (file, contents) in super::images::mounted(modal, mount)? {
            sandbox.put(&file.name, file.mode, &contents).await?;
        }
    }
    // If it cannot be made, starting the entrypoint in it says why.
    let _ = sandbox.make_dir(&definition.workdir).await;
    let argv = Some(definition.entrypoint.clone()).filter(|argv| !argv.is_empty());
    let command = Command {
        argv: argv.unwrap_or(vec!["sleep".into(), "infinity".into()]),
        cwd: Some(definition.workdir.clone()),
        ..Command::default()
    };
    Exec::start(sandbox, command, definition.terminal.as_ref(), false, 0).await
}

/// The SDKs read a token's expiry, and never its signature.
pub fn new_jwt() -> String {
    let claims = format!(r#"{{"exp":{}}}"#, Utc::now().timestamp() + 24 * 3600);
    format!("e30.{}.{}", BASE64_URL_SAFE_NO_PAD.encode(claims), random_id(43))
}
