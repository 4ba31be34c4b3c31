//! The calls that the gateway makes by itself, which an adapter words and then reads like an agent's.

use async_trait::async_trait;
use sandgate_adapters::wire::{Request, Response};
use sandgate_adapters::{Client, Refusal};

use crate::conversation::{Conversation, calls};
use crate::{assert_transcript, conversations};

const OK_JSON: &[u8] = b"{}";
/// A gRPC frame whose first field, Beam's `ok`, is true.
const OK_BEAM: &[u8] = b"\0\0\0\0\x02\x08\x01";
/// A gRPC frame whose first field is the task of the conversation's sandbox.
const OK_MODAL: &[u8] = b"\0\0\0\0\x06\x0a\x04ta-1";

/// Each adapter that can change a running sandbox's rules, a sandbox of its conversation, and a reply that accepts.
const FIREWALLS: [(&str, &str, &[u8]); 8] = [
    ("beam", "s1", OK_BEAM),
    ("daytona", "00000000-0000-4000-8000-000000000001", OK_JSON),
    ("daytona", "s1", br#"{"status":"applied"}"#),
    ("docker", "c1", OK_JSON),
    ("e2b", "s1", OK_JSON),
    ("modal", "sb-1", OK_MODAL),
    ("sprites", "web", OK_JSON),
    ("vercel", "a", OK_JSON),
];

#[async_trait]
impl Client for Conversation {
    async fn call(&self, request: Request) -> Result<Response, Refusal> {
        self.answer(request).await
    }
}

/// Plays the adapter's conversation, and then restates the sandbox's rules to a provider that answers thus.
async fn restate(kind: &str, sandbox: &str, status: u16, reply: &'static [u8]) -> (bool, Vec<String>) {
    let conversation = Conversation::default();
    for (_, text) in conversations().iter().filter(|(name, _)| name == kind) {
        for call in calls(text) {
            assert!(conversation.play(call, http::Extensions::new()).await.is_ok());
        }
    }
    conversation.take_transcript();
    conversation.state.lock().replies = [(status.try_into().unwrap_or_default(), reply.into())].into();
    let mut has_succeeded = false;
    for adapter in conversation.adapters.iter().filter(|adapter| adapter.describe().kind == kind) {
        has_succeeded = adapter.restate_network(&conversation, sandbox).await.is_ok();
    }
    (has_succeeded, conversation.take_transcript())
}

#[tokio::test]
async fn restating_sends_the_rules_that_policy_has_now() {
    let mut transcript = Vec::new();
    for (kind, sandbox, reply) in FIREWALLS {
        let (has_succeeded, lines) = restate(kind, sandbox, 200, reply).await;
        assert!(has_succeeded && lines.contains(&"network applied []".into()), "{kind}: {lines:#?}");
        transcript.push(format!("## {kind}"));
        transcript.extend(lines);
    }
    assert_transcript("restate-network", &transcript);
}

#[tokio::test]
async fn rules_that_the_provider_refuses_do_not_count_as_applied() {
    // Docker's engine is told nothing. Beam also refuses by leaving out `ok`.
    let failing = FIREWALLS.into_iter().filter(|(kind, ..)| *kind != "docker");
    let failing = failing.map(|(kind, sandbox, reply)| (kind, sandbox, 500, reply));
    for (kind, sandbox, status, reply) in failing.chain([("beam", "s1", 200, &b"\0\0\0\0\0"[..])]) {
        let (has_succeeded, lines) = restate(kind, sandbox, status, reply).await;
        assert!(!has_succeeded && !lines.iter().any(|line| line.starts_with("network applied")), "{kind}: {lines:#?}");
    }
}
