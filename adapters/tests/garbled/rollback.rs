//! One rule for every create: after a failure, what was made is deleted, unless it is another agent's.

use sandgate_adapters::{Kind, Refusal};

use crate::conversation::stage::State;
use crate::conversation::{Conversation, calls};
use crate::conversations;

/// A conversation, how one of its creates starts, and a part of the request that deletes the sandbox.
type Create = (&'static str, &'static str, &'static str);

const BEAM: Create = ("beam", "POST /pod.PodService/CreatePod", "/gateway.GatewayService/StopContainer");
const E2B_FORK: Create = ("e2b", "POST /sandboxes/s1/fork", "DELETE https://api.provider.test/sandboxes/s2 ");

/// Those that claim a name for the sandbox once it is adopted.
const NAMED: [Create; 6] = [
    ("daytona", "POST /daytona/v2/sandboxes\n", "DELETE https://api.provider.test/sandboxes/s1 "),
    ("docker", "POST /providers/docker/v1.47/containers/create", "DELETE https://api.provider.test/containers/c1?v=1 "),
    (
        "microsandbox",
        "POST /providers/microsandbox/v1/sandboxes?",
        "DELETE https://api.provider.test/v1/sandboxes/by-name/a-sg",
    ),
    ("modal", "POST /modal.client.ModalClient/SandboxCreateV2", "/modal.client.ModalClient/SandboxTerminateV2 "),
    ("sprites", "POST /providers/sprites/v1/sprites\n", "DELETE https://api.provider.test/v1/sprites/web-sg"),
    ("vercel", "POST /providers/vercel/v3/sandboxes", "DELETE https://api.provider.test/v2/sandboxes/a?"),
];
const UNNAMED: [Create; 9] = [
    BEAM,
    ("cloudflare", "POST /providers/cloudflare/v1/sandbox\n", "DELETE https://api.provider.test/v1/sandbox/a "),
    ("codesandbox", "POST /providers/codesandbox/sandbox/t/fork", "DELETE https://api.provider.test/vm/a "),
    ("daytona", "POST /daytona/v0/sandbox\n", "DELETE https://api.provider.test/sandbox/00000000-"),
    ("daytona", "POST /daytona/v2/sandboxes/s1/fork", "DELETE https://api.provider.test/sandboxes/s3 "),
    ("e2b", "POST /v2/sandboxes", "DELETE https://api.provider.test/sandboxes/s1 "),
    E2B_FORK,
    ("google", "POST /providers/google/", "DELETE https://api.provider.test/v1beta1/any/sandboxEnvironments/1 "),
    ("modal", "POST /modal.client.ModalClient/SandboxCreate\n", "/modal.client.ModalClient/SandboxTerminate "),
];

struct Failed {
    refusal: Option<Refusal>,
    transcript: Vec<String>,
}

impl Failed {
    fn sent(&self, request: &str) -> bool {
        self.transcript.iter().any(|line| line.starts_with("sent ") && line.contains(request))
    }

    fn has_ended(&self) -> bool {
        self.transcript.iter().any(|line| line == "ended")
    }
}

/// Plays a conversation up to the create, and then the create with the gateway broken and these further replies.
async fn fail((name, start, _): Create, replies: &str, break_gateway: impl FnOnce(&mut State)) -> Failed {
    let text = conversations().into_iter().find(|(found, _)| found == name).unwrap_or_default().1;
    let conversation = Conversation::default();
    for call in calls(&text) {
        if call.starts_with(start.as_bytes()) {
            conversation.take_transcript();
            break_gateway(&mut conversation.state.lock());
            let refusal = conversation.play(&[call, replies.as_bytes()].concat(), http::Extensions::new()).await.err();
            return Failed { refusal, transcript: conversation.take_transcript() };
        }
        assert!(conversation.play(call, http::Extensions::new()).await.is_ok());
    }
    Failed { refusal: None, transcript: vec![format!("{name} has no call {start}")] }
}

fn store_is_down(state: &mut State) {
    state.adopt_error = Some(Refusal::failed("the store is down"));
}

#[tokio::test]
async fn a_sandbox_that_cannot_be_adopted_is_deleted() {
    for create @ (_, _, delete) in NAMED.into_iter().chain(UNNAMED) {
        let failed = fail(create, "", store_is_down).await;
        // A fork's call is still about its parent, which lives on.
        assert!(failed.sent(delete) && !failed.has_ended(), "{:#?}", failed.transcript);
        assert_eq!(failed.refusal.unwrap().message, "the store is down");
    }
}

#[tokio::test]
async fn another_agents_sandbox_is_left_alone() {
    for create @ (_, _, delete) in NAMED.into_iter().chain(UNNAMED) {
        let failed = fail(create, "", |state| state.adopt_error = Some(Refusal::forbidden("another agent's"))).await;
        assert!(!failed.sent(delete) && !failed.has_ended(), "{:#?}", failed.transcript);
        assert_eq!(failed.refusal.unwrap().kind, Kind::Forbidden);
    }
}

#[tokio::test]
async fn an_adopted_sandbox_is_deleted_and_ended_if_a_later_step_is_refused() {
    for create @ (_, _, delete) in NAMED {
        let failed = fail(create, "", |state| state.claim_error = Some(Refusal::forbidden("the name is taken"))).await;
        assert!(failed.sent(delete) && failed.has_ended(), "{:#?}", failed.transcript);
        assert_eq!(failed.refusal.unwrap().message, "the name is taken");
    }
}

#[tokio::test]
async fn every_fork_of_a_failed_call_is_deleted() {
    let failed = fail(E2B_FORK, "", store_is_down).await;
    assert!(failed.sent("DELETE https://api.provider.test/sandboxes/s3 "), "{:#?}", failed.transcript);
}

#[tokio::test]
async fn a_sandbox_that_cannot_be_deleted_is_named() {
    let failed = fail(BEAM, "\n---\n{\"2\":\"busy\"}", store_is_down).await;
    assert_eq!(failed.refusal.unwrap().message, "the store is down; the sandbox s1 could not be deleted");
}
