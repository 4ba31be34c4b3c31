//! Scans what a call gives back or sends out. A finding is a call of its own, which is decided and on record before the
//! bytes that hold it go on.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use sandgate_adapters::{Refusal, Screen, off_runtime_if_long};
use sandgate_policies::{Disclose, Operation};
use sandgate_scanner::{Kind, Kinds, Stream};

use super::{OpenCall, Permit};
use crate::pipeline::decide::question;
use crate::pipeline::{CallContext, decide, record};

/// A stream's further findings of the same kinds share one decision for this long.
const DECISION_LIFE: Duration = Duration::from_secs(10);

struct Screener {
    call: Arc<OpenCall>,
    context: CallContext,
    place: Disclose,
    wanted: Kinds,
    streams: HashMap<String, Stream>,
    last: Option<Decided>,
}

struct Decided {
    found: Kinds,
    masked: Kinds,
    at: Instant,
}

impl Permit {
    /// `None` unless a rule or a decoy asks for what could be found in that place.
    pub fn screen_at(&self, place: Disclose) -> Option<Box<dyn Screen>> {
        if !self.is_screened() {
            return None;
        }
        let context = CallContext { slot: None, ..self.part() };
        let (gateway, sandbox) = (&context.gateway, context.sandbox.as_ref().map(|sandbox| sandbox.facts().clone()));
        let (policies, asking) = (gateway.policies.current(), question(&context, sandbox, Vec::new()).ok());
        let asking = asking.map(|question| sandgate_policies::Question { agent: self.agent_by_now(), ..question });
        let is_wanted = |(kind, name): &(Kind, &str)| match *kind {
            Kind::DECOY => !gateway.decoys.is_empty(),
            _ => asking.as_ref().is_none_or(|question| policies.asks_about(question, &place, name)),
        };
        let wanted: Kinds = gateway.scanner.kinds().filter(is_wanted).map(|(kind, _)| kind).collect();
        let screener =
            Screener { call: self.call.clone(), context, place, wanted, streams: HashMap::new(), last: None };
        (!wanted.is_empty()).then(|| Box::new(screener) as Box<dyn Screen>)
    }

    /// Its groups may have changed since a socket was opened.
    fn agent_by_now(&self) -> Arc<sandgate_policies::Agent> {
        self.call.context.gateway.records.registry.principal(&self.call.context.caller().id)
    }

    pub(super) fn is_screened(&self) -> bool {
        let CallContext { gateway, principal, .. } = &self.call.context;
        let is_asked = || !gateway.decoys.is_empty() || gateway.policies.current().screens_for(&self.agent_by_now());
        principal.mandate().is_none() && is_asked()
    }
}

#[async_trait]
impl Screen for Screener {
    async fn pass(&mut self, stream: &str, bytes: &[u8], is_last: bool) -> Result<Vec<u8>, Refusal> {
        let fresh = || Stream::new(self.context.gateway.scanner.clone(), self.wanted);
        let scanning = self.streams.entry(stream.to_owned()).or_insert_with(fresh);
        // Scanning is some hundred times as fast as reading a command.
        let scanned = off_runtime_if_long(bytes.len() / 100, || scanning.push(bytes, is_last));
        if is_last {
            self.streams.remove(stream);
        }
        if scanned.findings.is_empty() {
            return Ok(scanned.bytes);
        }
        let found = scanned.kinds().union(self.last.as_ref().map(|last| last.found).unwrap_or_default());
        let masked = match self.last.as_ref().filter(|last| last.found == found && last.at.elapsed() < DECISION_LIFE) {
            Some(last) => last.masked,
            None => Box::pin(self.decide(found)).await.inspect_err(|refusal| self.call.failed(refusal))?,
        };
        Ok(scanned.masked(masked))
    }
}

impl Screener {
    /// Gives the kinds that are to be masked.
    async fn decide(&mut self, found: Kinds) -> Result<Kinds, Refusal> {
        let mut context = self.context.clone();
        let gateway = context.gateway.clone();
        context.principal = context.principal.renewed(&gateway, &context.origin).await?;
        let findings =
            gateway.scanner.kinds().filter(|(kind, _)| found.contains(*kind)).map(|(_, name)| name.to_owned());
        let disclose = Disclose { findings: findings.collect(), ..self.place.clone() };
        let decided = decide(context, Operation::Disclose(disclose).into()).await;
        let is_masked = |(_, name): &(Kind, &str)| decided.as_ref().is_ok_and(|allowed| allowed.masks(name));
        let masked = gateway.scanner.kinds().filter(is_masked).map(|(kind, _)| kind).collect();
        record(decided).await?;
        self.last = Some(Decided { found, masked, at: Instant::now() });
        Ok(masked)
    }
}
