//! Creating a sandbox: ask the provider, prepare what it made, adopt it as the agent's, put the guard in it, and answer.
//!
//! A sandbox with no owner escapes quotas and the kill switch. So after any failure all that was made is deleted, except
//! a sandbox that turns out to be another agent's.

use async_trait::async_trait;
use http::StatusCode;

use crate::wire::Response;
use crate::wire::json::{Reply, succeeded};
use crate::{Call, Intent, Kind, Link, NewSandbox, Refusal};

/// One create, in its provider's words. The methods are called in this order.
#[async_trait]
pub trait Provision: Send + Sync + 'static {
    /// What the provider answers a create with.
    type Reply: Send;

    /// Must not fail once it knows what was made: that is what the later steps are for.
    async fn create(&mut self, link: &dyn Link) -> Result<Created<Self::Reply>, Refusal>;

    /// Completes the sandbox's record from the reply, and does what has to be done before the agent may have it.
    async fn prepare(&mut self, _: &dyn Link, _: &mut Self::Reply, _: &mut NewSandbox) -> Result<(), Refusal> {
        Ok(())
    }

    /// What the agent is told. The sandbox is the call's by now; of several, the last.
    async fn answer(&self, link: &dyn Link, reply: Self::Reply, id: &str) -> Result<Response, Refusal>;

    async fn delete(&self, link: &dyn Link, id: &str) -> Result<(), Refusal>;
}

pub enum Created<R> {
    /// Only a fork makes more than one sandbox.
    Made { ids: Vec<String>, reply: R },
    /// The provider made nothing, and the agent gets its answer.
    Declined(Response),
}

/// The call that makes `sandbox`, whose id the provider gives.
pub fn call(intent: impl Into<Intent>, sandbox: NewSandbox, provider: impl Provision) -> Call {
    Call::new(intent, async move |link| run(&*link, sandbox, provider).await)
}

async fn run<P: Provision>(link: &dyn Link, sandbox: NewSandbox, mut provider: P) -> Result<Response, Refusal> {
    let (ids, reply) = match provider.create(link).await? {
        Created::Made { ids, reply } => (ids, reply),
        Created::Declined(response) => return Ok(response),
    };
    let mut made = Made { ids, is_adopted: false };
    match made.hand_over(link, &sandbox, &mut provider, reply).await {
        Ok(response) => Ok(response),
        Err(cause) => Err(made.roll_back(link, &provider, cause).await),
    }
}

/// What a failure has to undo.
struct Made {
    ids: Vec<String>,
    /// Whether one of them is the call's sandbox. Until then, a fork's call is about its parent.
    is_adopted: bool,
}

impl Made {
    async fn hand_over<P: Provision>(
        &mut self,
        link: &dyn Link,
        described: &NewSandbox,
        provider: &mut P,
        mut reply: P::Reply,
    ) -> Result<Response, Refusal> {
        for id in self.ids.clone() {
            // The link is about the last sandbox that it adopted.
            if self.is_adopted {
                link.install_guard().await;
            }
            if id.is_empty() {
                return Err(unnamed());
            }
            let mut sandbox = NewSandbox { id: id.clone(), ..described.clone() };
            provider.prepare(link, &mut reply, &mut sandbox).await?;
            if let Err(refusal) = link.sandboxes().adopt(sandbox).await {
                if refusal.kind == Kind::Forbidden {
                    self.ids.retain(|own| *own != id);
                }
                return Err(refusal);
            }
            self.is_adopted = true;
        }
        // A provider may learn only here how to reach into the sandbox.
        let answer = provider.answer(link, reply, self.ids.last().ok_or_else(unnamed)?).await?;
        link.install_guard().await;
        Ok(answer)
    }

    /// A sandbox that cannot be deleted is named in the refusal, and so in the audit log.
    async fn roll_back(self, link: &dyn Link, provider: &impl Provision, cause: Refusal) -> Refusal {
        let mut left = Vec::new();
        for id in self.ids.into_iter().filter(|id| !id.is_empty()) {
            if provider.delete(link, &id).await.is_err() {
                left.push(id);
            }
        }
        if !left.is_empty() {
            return Refusal::failed(format!("{cause}; the sandbox {:.500} could not be deleted", left.join(", ")));
        }
        if self.is_adopted {
            link.sandboxes().ended().await;
        }
        cause
    }
}

impl<R> Created<R> {
    pub fn one(id: Option<String>, reply: R) -> Result<Self, Refusal> {
        Ok(Self::Made { ids: vec![id.filter(|id| !id.is_empty()).ok_or_else(unnamed)?], reply })
    }
}

impl Created<Reply> {
    /// From a JSON reply that has the id at `pointer`. `chosen` is the id that the gateway asked for, if it chose one.
    pub fn from_json(reply: Reply, pointer: &str, chosen: Option<&str>) -> Result<Self, Refusal> {
        if !reply.response.status().is_success() {
            return Ok(Self::Declined(reply.close()));
        }
        Self::one(reply.text(pointer).or(chosen).map(str::to_owned), reply)
    }
}

/// Reads the reply to a delete over HTTP.
pub async fn deleted(reply: Response) -> Result<(), Refusal> {
    if reply.status() == StatusCode::NOT_FOUND { Ok(()) } else { succeeded(reply).await.map(drop) }
}

fn unnamed() -> Refusal {
    Refusal::failed("the provider's reply names no sandbox")
}
