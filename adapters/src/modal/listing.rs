//! Modal lists and finds the whole account's sandboxes. An agent sees only those that policy lets it inspect.

use sandgate_policies::Operation;

use super::api::ModalRequest;
use super::proto::{SandboxEntry, SandboxInfo, SandboxListRequest, SandboxListResponse};
use crate::wire::Response;
use crate::wire::proto::Message;
use crate::{Call, Kind, Link, Refusal};

/// The most pages of the account's list that are read to find one of the agent's sandboxes.
const PAGES: usize = 50;

pub fn decode(rpc: ModalRequest) -> Call {
    Call::new(Operation::Inspect, async move |link| {
        let unknown = || Refusal::new(Kind::NotFound, "this agent has no sandbox of that name");
        match rpc.method.as_str() {
            "SandboxList" | "SandboxListV2" => list(&*link, rpc).await,

            "SandboxListPage" | "SandboxGetByName" => {
                rpc.rewrite(&*link, async |reply| {
                    let all = reply
                        .messages(SandboxListResponse::SANDBOXES)?
                        .iter()
                        .map(|entry| entry.message(SandboxEntry::SANDBOX))
                        .collect::<Result<_, _>>()?;
                    let own = visible(&*link, all).await?;
                    if own.is_empty() && rpc.method == "SandboxGetByName" {
                        return Err(unknown());
                    }
                    Ok(reply.with_all(
                        SandboxListResponse::SANDBOXES,
                        own.into_iter().map(|sandbox| Message::of(SandboxEntry::SANDBOX, sandbox)),
                    ))
                })
                .await
            }
            _ => rpc.rewrite(&*link, async |reply| visible(&*link, vec![reply]).await?.pop().ok_or_else(unknown)).await,
        }
    })
}

/// The SDKs stop at an empty page, and ask for the next by the time of the last sandbox.
async fn list(link: &dyn Link, mut rpc: ModalRequest) -> Result<Response, Refusal> {
    for _ in 0..PAGES {
        let mut answer = rpc.call(link).await?;
        let Some(page) = answer.message.take() else { return Ok(answer.into_response()) };
        let all = page.messages(SandboxListResponse::SANDBOXES)?;
        let oldest = all.last().map(|sandbox| sandbox.one(SandboxInfo::CREATED_AT)).transpose()?.flatten().cloned();
        let own = visible(link, all).await?;
        match oldest.filter(|_| own.is_empty()) {
            Some(time) => rpc.message = rpc.message.with(SandboxListRequest::BEFORE_TIMESTAMP, time),
            None => return Ok(super::grpc::reply(page.with_all(SandboxListResponse::SANDBOXES, own))),
        }
    }
    Err(Refusal::failed("the account has too many sandboxes to search; name an app or tags"))
}

async fn visible(link: &dyn Link, sandboxes: Vec<Message>) -> Result<Vec<Message>, Refusal> {
    let ids: Vec<_> = sandboxes.iter().map(|sandbox| sandbox.text(SandboxInfo::ID)).collect::<Result<_, _>>()?;
    let visible = link.sandboxes().visible(ids.clone()).await;
    Ok(sandboxes
        .into_iter()
        .zip(ids)
        .filter(|(_, id)| visible.contains(id))
        .map(|(sandbox, _)| sandbox.without(&[SandboxInfo::TUNNELS]))
        .collect())
}
