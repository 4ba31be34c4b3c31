//! A refused command, answered as a process that exited 126 with the reason on stderr.
//!
//! Agent frameworks end their run at an exception, and hand a failed command to the model. The gateway plays the whole
//! process, so the provider hears nothing of it. Where output is read by later calls, the reason is kept with the sandbox.

use std::collections::BTreeMap;

use sandgate_policies::Operation;

use crate::wire::{Response, scoped};
use crate::{Call, Caller, Kind, Link, Refusal};

/// A shell's code for a command that cannot be run.
pub const EXIT_CODE: u8 = 126;
/// The name of the error that refused code ends in.
pub const ERROR_NAME: &str = "PermissionError";
/// For a provider that numbers its processes. Linux has none this high.
pub const PID: u32 = i32::MAX as u32;
const ID_PREFIX: &str = "sandgate-refused-";
/// The secret that lists a sandbox's kept reasons, oldest first.
const INDEX: &str = "refused";
/// Nothing says when a reason has been read, so new ones replace old.
const MOST_KEPT: usize = 64;

/// How a call is answered if it is refused.
pub struct RefusedRun {
    /// The name by which later calls ask about it.
    process: Option<String>,
    /// The adapter's own text, which is kept before the reason.
    note: &'static str,
    /// The SDK would hide an error, so it is answered this way whatever the agent's style.
    pub is_only_style: bool,
    answer: Box<dyn FnOnce(&str) -> Response + Send + Sync>,
}

impl Call {
    /// `answer` gets the refusal as a line for stderr.
    pub(crate) fn or_result(self, answer: impl FnOnce(&str) -> Response + Send + Sync + 'static) -> Self {
        let run = RefusedRun { process: None, note: "", is_only_style: false, answer: Box::new(answer) };
        Self { refused_run: Some(run), ..self }
    }

    /// The same for a process that later calls [`find`] by this name.
    pub(crate) fn or_process(
        self,
        process: String,
        answer: impl FnOnce(&str) -> Response + Send + Sync + 'static,
    ) -> Self {
        self.or_result(answer).changed(|run| run.process = Some(process))
    }

    pub(crate) fn noting(self, note: &'static str) -> Self {
        self.changed(|run| run.note = note)
    }

    pub(crate) fn in_any_style(self) -> Self {
        self.changed(|run| run.is_only_style = true)
    }

    fn changed(mut self, change: impl FnOnce(&mut RefusedRun)) -> Self {
        self.refused_run.as_mut().map(change);
        self
    }

    /// A later call about a refused process.
    pub(crate) fn answered(response: Response) -> Self {
        Self::new(Operation::Inspect, async move |_| Ok(response))
    }
}

impl RefusedRun {
    pub fn has_later_calls(&self) -> bool {
        self.process.is_some()
    }

    /// Adds what later calls need to a sandbox's secrets.
    pub fn keep(&self, agent: &str, refusal: &Refusal, secrets: &mut BTreeMap<String, String>) {
        let Some(key) = self.process.as_ref().map(|process| key(agent, process)) else { return };
        let index = secrets.remove(INDEX).unwrap_or_default();
        let mut kept: Vec<_> = index.split_whitespace().filter(|other| *other != key).chain([key.as_str()]).collect();
        for oldest in kept.drain(..kept.len().saturating_sub(MOST_KEPT)) {
            secrets.remove(oldest);
        }
        secrets.insert(INDEX.into(), kept.join(" "));
        secrets.insert(key, format!("{}{}", self.note, stderr(refusal)));
    }

    pub fn answer(self, refusal: &Refusal) -> Response {
        (self.answer)(&stderr(refusal))
    }
}

pub fn stderr(refusal: &Refusal) -> String {
    format!("{}\n", refusal.for_agent())
}

/// For a command on a socket, whose refusal the adapter has in hand: its stderr, if it is to be a result.
pub fn as_result(link: &dyn Link, refusal: &Refusal) -> Option<String> {
    (refusal.kind == Kind::Forbidden && link.wants_results()).then(|| stderr(refusal))
}

/// For a provider that names its processes itself.
pub fn new_id() -> String {
    format!("{ID_PREFIX}{}", uuid::Uuid::new_v4().simple())
}

/// The stderr of the refused process with this [`new_id`]. `None` if the id is the provider's.
pub async fn find(caller: &mut dyn Caller, id: &str) -> Result<Option<String>, Refusal> {
    if !id.starts_with(ID_PREFIX) {
        return Ok(None);
    }
    let gone = || Refusal::new(Kind::NotFound, format!("only a sandbox's last {MOST_KEPT} refused commands are kept"));
    find_named(caller, id).await?.map(Some).ok_or_else(gone)
}

/// The same for a name that the agent chose. It reads the database unless there is such a process.
pub async fn find_named(caller: &mut dyn Caller, process: &str) -> Result<Option<String>, Refusal> {
    let key = key(caller.agent(), process);
    caller.secret(&key).await
}

/// The same from memory alone.
pub fn recall(link: &dyn Link, process: &str) -> Option<String> {
    link.sandboxes().secret(&key(link.agent(), process))
}

/// For a name that has been used again, or output that is given only once.
pub async fn forget(link: &dyn Link, process: &str) -> Result<(), Refusal> {
    link.sandboxes().store_secrets([(key(link.agent(), process), String::new())].into()).await
}

fn key(agent: &str, process: &str) -> String {
    format!("{INDEX}:{}", scoped(agent, process))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_reasons_replace_the_oldest() {
        let mut secrets = BTreeMap::from([("token".to_owned(), "kept".to_owned())]);
        for number in 0..=MOST_KEPT {
            let call = Call::answered(Response::default()).or_process(number.to_string(), |_| Response::default());
            call.refused_run.unwrap().keep("agent", &Refusal::forbidden(number), &mut secrets);
        }
        assert_eq!(secrets.len(), MOST_KEPT + 2);
        assert_eq!((secrets.get(&key("agent", "0")), &*secrets[&key("agent", "1")]), (None, "Sandgate: 1\n"));
    }
}
