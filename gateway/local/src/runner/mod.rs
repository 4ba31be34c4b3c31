//! Runs sandboxes, for any provider's protocol.
//!
//! A sandbox is a directory and one lasting process, the guest, in its own namespaces. The guest starts commands, opens
//! files and dials ports, and hands back the descriptors. So every path is resolved inside the sandbox, and data
//! streams through the kernel with back-pressure.

mod builder;
mod files;
mod firewall;
mod guest;
mod interpreter;
mod jail;
mod log;
mod process;
mod sandbox;
mod storage;
mod wire;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use rand::Rng;

use crate::{Isolation, Options};
pub use builder::Builder;
pub use firewall::Firewall;
pub use guest::run_guest_if_asked;
pub use interpreter::{CodeEvent, Interpreter, KERNEL};
use jail::Jail;
pub use log::{Frame, Log};
pub use process::{Event, Process, Signal};
pub use sandbox::{Expiry, Sandbox, State};
pub use storage::Snapshot;
use storage::Storage;
pub use wire::{Command, Entry, Exit, TerminalSize};

/// The size of one read from a file or a process.
pub const CHUNK: usize = 64 << 10;
const MAX_SANDBOXES: usize = 512;

pub type Env = BTreeMap<String, String>;

pub struct Runner {
    jail: Jail,
    storage: Storage,
    egress_proxy: Option<SocketAddr>,
    create_delay: std::time::Duration,
    /// `None` once shut down.
    sandboxes: Mutex<Option<HashMap<String, Arc<Sandbox>>>>,
}

pub struct Spec<'a> {
    pub id: String,
    /// Names the account and its home, `/home/<user>`.
    pub user: &'static str,
    pub env: Env,
    pub files: Option<&'a Snapshot>,
}

impl Runner {
    /// Starts a trial sandbox, so that a machine that cannot run one says so now.
    pub async fn start(options: &Options) -> anyhow::Result<Arc<Self>> {
        let Options { dir, isolation, egress_proxy, ca_bundle, .. } = options;
        let storage = Storage::claim(dir).await?;
        let jail = Jail::new(*isolation, storage.path(), ca_bundle.as_deref()).await?;
        let egress_proxy = egress_proxy.filter(|_| *isolation == Isolation::Bubblewrap);
        let runner = Arc::new(Self {
            jail,
            storage,
            egress_proxy,
            create_delay: options.create_delay,
            sandboxes: Mutex::new(Some(HashMap::new())),
        });
        let trial = runner.launch(Spec { id: random_id(20), user: "user", env: Env::new(), files: None }).await;
        trial.context(jail::advice(*isolation))?.destroy().await;
        Ok(runner)
    }

    pub async fn create(self: &Arc<Self>, spec: Spec<'_>) -> io::Result<Arc<Sandbox>> {
        if !self.create_delay.is_zero() {
            tokio::time::sleep(self.create_delay).await;
        }
        self.launch(spec).await
    }

    async fn launch(self: &Arc<Self>, spec: Spec<'_>) -> io::Result<Arc<Sandbox>> {
        let root = self.storage.allocate(spec.files).await?;
        let sandbox = Sandbox::new(self.clone(), root, spec);
        let started = async {
            self.admit(&sandbox)?;
            sandbox.start().await
        };
        if let Err(error) = started.await {
            sandbox.destroy().await;
            return Err(error);
        }
        Ok(sandbox)
    }

    pub async fn shutdown(&self) {
        let sandboxes = self.sandboxes.lock().take().unwrap_or_default();
        futures_util::future::join_all(sandboxes.values().map(Sandbox::destroy)).await;
        self.storage.clear().await;
    }

    fn admit(&self, sandbox: &Arc<Sandbox>) -> io::Result<()> {
        let mut sandboxes = self.sandboxes.lock();
        let sandboxes = sandboxes.as_mut().ok_or_else(|| io::Error::other("the local provider is shutting down"))?;
        if sandboxes.len() >= MAX_SANDBOXES {
            let message = format!("the local provider holds at most {MAX_SANDBOXES} sandboxes");
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, message));
        }
        sandboxes.insert(sandbox.id().to_owned(), sandbox.clone());
        Ok(())
    }

    fn forget(&self, id: &str) {
        if let Some(sandboxes) = self.sandboxes.lock().as_mut() {
            sandboxes.remove(id);
        }
    }
}

/// Lowercase letters and digits, from a generator that is fit for tokens.
pub fn random_id(length: usize) -> String {
    let mut generator = rand::rng();
    (0..length).filter_map(|_| char::from_digit(generator.random_range(0..36), 36)).collect()
}
