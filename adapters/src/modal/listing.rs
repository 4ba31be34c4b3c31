//! Modal lists and finds the whole account's sandboxes. An agent sees only those that policy lets it inspect.

use sandgate_policies::Operation;

use super::rpc::Rpc;
use crate::wire::Response;
use crate::wire::proto::Message;
use crate::{Call, Kind, Link, Refusal};

/// The most pages of the account's list that are read to find one of the agent's sandboxes.
const PAGES: usize = 50;
/// In a `SandboxInfo`.
const TUNNELS: u32 = 15;
const CREATED_AT: u32 = 3;

pub fn decode(rpc: Rpc) -> Call {
    Call::new(Operation::Inspect, async move |link| {
        let unknown = || Refusal::new(Kind::NotFound, "this agent has no sandbox of that name");
        match rpc.method.as_str() {
            "SandboxList" | "SandboxListV2" => list(&*link, rpc).await,
            // Field 1 holds entries, each with its sandbox in field 1.
            "SandboxListPage" | "SandboxGetByName" => {
                rpc.rewrite(&*link, async |reply| {
                    let all = reply.messages(1)?.iter().map(|entry| entry.message(1)).collect::<Result<_, _>>()?;
                    let own = visible(&*link, all).await?;
                    if own.is_empty() && rpc.method == "SandboxGetByName" {
                        return Err(unknown());
                    }
                    Ok(reply.with_all(1, own.into_iter().map(|sandbox| Message::of(1, sandbox))))
                })
                .await
            }
            _ => rpc.rewrite(&*link, async |reply| visible(&*link, vec![reply]).await?.pop().ok_or_else(unknown)).await,
        }
    })
}

/// The SDKs stop at an empty page, and ask for the next by the time of the last sandbox (field 2 of the request).
async fn list(link: &dyn Link, mut rpc: Rpc) -> Result<Response, Refusal> {
    for _ in 0..PAGES {
        let mut answer = rpc.call(link).await?;
        let Some(page) = answer.message.take() else { return Ok(answer.into_response()) };
        let all = page.messages(1)?;
        let oldest = all.last().map(|sandbox| sandbox.one(CREATED_AT)).transpose()?.flatten().cloned();
        let own = visible(link, all).await?;
        match oldest.filter(|_| own.is_empty()) {
            Some(time) => rpc.message = rpc.message.with(2, time),
            None => return Ok(super::grpc::reply(page.with_all(1, own))),
        }
    }
    Err(Refusal::failed("the account has too many sandboxes to search; name an app or tags"))
}

async fn visible(link: &dyn Link, sandboxes: Vec<Message>) -> Result<Vec<Message>, Refusal> {
    let ids: Vec<_> = sandboxes.iter().map(|sandbox| sandbox.text(1)).collect::<Result<_, _>>()?;
    let visible = link.sandboxes().visible(ids.clone()).await;
    Ok(sandboxes
        .into_iter()
        .zip(ids)
        .filter(|(_, id)| visible.contains(id))
        .map(|(sandbox, _)| sandbox.without(&[TUNNELS]))
        .collect())
}
