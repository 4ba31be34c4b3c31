//! What the gateway offers an adapter: a [`Caller`] before the decision, and a [`Link`] after it.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use sandgate_policies::{Operation, Sandbox};

use crate::wire::{Request, Response};
use crate::{Account, ApiKey, Guard, Intent, Network, NetworkRequest, Refusal, Site};

#[async_trait]
pub trait Caller: Send + Sync {
    /// The agent's SPIFFE ID.
    fn agent(&self) -> &str;

    fn site(&self) -> &Site;

    /// The selected sandbox's account, or else the agent's.
    fn account(&self) -> Result<Arc<Account>, Refusal>;

    /// The guard's program, if this account's new sandboxes get it.
    fn guard_program(&self) -> Option<&'static [u8]>;

    /// Whether the selected sandbox has the guard, or is about to get it.
    fn has_guard(&self) -> bool;

    /// The sandbox that the call's token was issued for.
    fn bound_sandbox(&self) -> Option<&str>;

    /// Makes this the sandbox that the call is about. Refuses one that was not made through the gateway, and any but
    /// the bound one.
    async fn select(&mut self, sandbox: &str) -> Result<Arc<Sandbox>, Refusal>;

    /// What [`Sandboxes::store_secrets`] stored for the selected sandbox.
    async fn secret(&mut self, name: &str) -> Result<Option<String>, Refusal>;

    /// What [`Sandboxes::claim_name`] stored, whoever stored it. Reads the database.
    async fn lookup_name(&self, name: &str) -> Result<Option<NameClaim>, Refusal>;

    /// Whether policy would deny these outright. It chooses between two ways to serve a call, and decides neither.
    fn would_deny(&self, operations: Vec<Operation>) -> bool;

    /// As [`Link::wants_results`].
    fn wants_results(&self) -> bool;

    /// What [`Link::seal`] sealed for this agent and purpose.
    fn unseal(&self, purpose: &str, sealed: &str) -> Result<String, Refusal>;

    /// The rules for a new sandbox. Refuses a request for more than policy grants. With none, those of the selected
    /// sandbox carry over.
    fn new_network(&self, request: Option<NetworkRequest>) -> Result<Network, Refusal>;

    /// The same for the selected sandbox, within what policy grants its owner today.
    fn network(&self, request: Option<NetworkRequest>) -> Result<Network, Refusal>;
}

/// A call that is allowed and on record. Its outcome is written when the last handle to it is dropped.
#[async_trait]
pub trait Link: Send + Sync {
    fn audit_id(&self) -> String;

    fn agent(&self) -> &str;

    fn site(&self) -> &Site;

    fn account(&self) -> &Account;

    fn api_key(&self) -> ApiKey;

    /// Sends exactly this request, to its absolute URL, and follows no redirect. `Version::HTTP_2` forces HTTP/2. Both
    /// bodies end in an error if the provider dies or the agent is suspended; such an error is a [`Refusal`].
    async fn send(&self, request: Request) -> Result<Response, Refusal>;

    /// Decides and records more of the same call: the next file of an upload, a message on a WebSocket. Drop the new
    /// link once that part is sent, or report on it that sending `failed`.
    async fn admit(&self, intent: Intent) -> Result<Arc<dyn Link>, Refusal>;

    /// Gives a command that was decided with this call a record of its own, to hold its exit code.
    async fn record_part(&self, exec: Operation) -> Result<Arc<dyn Link>, Refusal>;

    /// Records a part of the call that is refused without being decided, and adds the record's id to the refusal.
    async fn refuse(&self, what: &str, refusal: Refusal) -> Refusal;

    /// Whether the agent takes a refused command as one that failed, and not as an error.
    fn wants_results(&self) -> bool;

    /// Ends when the agent is suspended or the gateway stops, for connections that have left HTTP behind.
    async fn cut(&self) -> Refusal;

    /// A JWT that lets this agent alone reach this sandbox, if one is named, where `purpose` is expected.
    fn issue_token(&self, sandbox: Option<&str>, purpose: &str, ttl: Duration) -> Result<String, Refusal>;

    /// The same for a token that an SDK signs URLs with. One caller always gets the same, once the adapter has stored it
    /// as the secret whose name comes with it.
    fn issue_signing_token(&self, sandbox: &str, purpose: &str, ttl: Duration) -> Result<(String, String), Refusal>;

    /// A URL that needs no other credential, and stands for this agent in the call's sandbox. Its label starts with `prefix`.
    async fn issue_link(&self, prefix: &str, ttl: Duration) -> Result<IssuedLink, Refusal>;

    /// Text that the agent can hand back, and can neither read nor change. It is safe in a URL.
    fn seal(&self, purpose: &str, text: &str) -> Result<String, Refusal>;

    /// Counts bytes that did not pass through [`Link::send`].
    fn moved(&self, sent: u64, received: u64);

    /// What the call's output or file has to pass, if any rule asks for that.
    fn screen(&self, channel: sandgate_policies::Channel) -> Option<Box<dyn Screen>>;

    /// The call has sent these contents of a file. A body that is nothing else needs no report.
    fn wrote(&self, file: crate::Written);

    /// The call did not run to its end.
    fn failed(&self, cause: &Refusal);

    /// Puts the guard in the call's sandbox, if that is meant to have it and has not. What cannot be done now is left to
    /// the first call that needs the guard.
    async fn install_guard(&self);

    fn sandboxes(&self) -> &dyn Sandboxes;

    /// The process that this call starts.
    fn exec(&self) -> Arc<dyn ExecHandle>;
}

/// What the gateway knows of the call's sandbox, and of the other things that its agent has made at the provider.
#[async_trait]
pub trait Sandboxes: Send + Sync {
    /// Registers a sandbox that this call made as the agent's. Refuses as `Forbidden` if the id is another agent's.
    async fn adopt(&self, sandbox: NewSandbox) -> Result<(), Refusal>;

    /// Claims a warm pool's sandbox of this shape, which becomes the call's, and returns its id. Adopt it or discard it.
    async fn claim_warm(&self, shape: &str, ttl_seconds: Option<u64>) -> Option<String>;

    async fn discard_warm(&self, cause: &Refusal);

    /// The provider now enforces these rules on the call's sandbox.
    async fn network_applied(&self, network: &Network) -> Result<(), Refusal>;

    /// The call's sandbox no longer exists.
    async fn ended(&self);

    /// Stores values with the call's sandbox, encrypted: its real tokens, above all. An empty value removes one.
    async fn store_secrets(&self, secrets: BTreeMap<String, String>) -> Result<(), Refusal>;

    /// Removes those whose names start with this.
    async fn forget_secrets(&self, prefix: &str) -> Result<(), Refusal>;

    fn secret(&self, name: &str) -> Option<String>;

    /// Claims a name in this account for the agent. Refuses if another agent has it.
    async fn claim_name(&self, name: &str, value: &str) -> Result<(), Refusal>;

    async fn lookup_name(&self, name: &str) -> Result<Option<NameClaim>, Refusal>;

    /// Those of these sandboxes that policy lets the agent inspect.
    async fn visible(&self, sandboxes: Vec<String>) -> HashSet<String>;

    /// The exec of that name in the call's sandbox that awaits its exit code, if this replica has it.
    fn pending_exec(&self, process: &str) -> Option<Arc<dyn ExecHandle>>;

    /// An exec that an earlier call started has exited. That call may have ended, or gone to another replica.
    fn exec_exited(&self, process: &str, code: i32);
}

/// Scans streams for what policy wants kept in the sandbox.
#[async_trait]
pub trait Screen: Send {
    /// What may go on now of the named stream. A mask keeps the length, and an end may be held back until the next bytes.
    async fn pass(&mut self, stream: &str, bytes: &[u8], is_last: bool) -> Result<Vec<u8>, Refusal>;
}

/// One exec's life, as its adapter reports it. A handle keeps the exec's outcome open.
#[async_trait]
pub trait ExecHandle: Send + Sync {
    /// The SPIFFE ID of the agent that started it.
    fn started_by(&self) -> &str;

    /// Variables to add to its environment: its own credential for the egress proxy.
    fn env(&self) -> BTreeMap<String, String>;

    /// What it has to be started under. Only a call whose intent `takes_guard` has one.
    fn guard(&self) -> Option<Guard>;

    /// It has started, and input for it will come under this name. Call it before the agent can know.
    /// `terminal` is whether it has one, which gives erase and interrupt keys their meaning.
    async fn started(&self, process: &str, terminal: bool) -> Result<(), Refusal>;

    /// Holds its outcome open, for a provider that reports its end in another call.
    fn await_exit(self: Arc<Self>, process: &str);

    /// Takes the lines for its stderr: its connections that the egress proxy has refused.
    fn notices(&self) -> Vec<String>;

    /// Shows the gateway what it printed, which is kept only where the config asks for that.
    fn printed(&self, output: &mut dyn FnMut() -> Vec<u8>);

    fn exited(&self, code: i32);
}

#[derive(Clone, Default)]
pub struct NewSandbox {
    pub id: String,
    pub template: String,
    pub tags: BTreeMap<String, String>,
    /// The default user's home, or wherever else relative paths start.
    pub home: String,
    /// What its execs inherit. A fork starts with its parent's.
    pub env: BTreeMap<String, String>,
    pub secrets: BTreeMap<String, String>,
    pub network: Network,
    /// When the gateway has to end it, because the provider would let it live longer than was asked.
    pub ends_after: Option<Duration>,
    /// Why it cannot have the guard, though its provider can.
    pub unguardable: Option<String>,
}

pub struct IssuedLink {
    pub label: String,
    /// With no trailing slash.
    pub url: String,
}

pub struct NameClaim {
    pub owner: String,
    pub value: String,
}

/// A request extension: the reply is never quiet for this long unless the provider has died.
#[derive(Clone, Copy)]
pub struct Heartbeat(pub Duration);
