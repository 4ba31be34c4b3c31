//! The guard's connection, which comes over the egress port. What it asks takes the steps of any call, what it reports is
//! recorded under its exec, and it is sent a new watch list whenever the old one no longer fits.

use std::time::{Duration, Instant};

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, SinkExt, StreamExt};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use sandgate_adapters::Refusal;
use sandgate_audit::{Activity, Pending};
use sandgate_guard_protocol::{self as protocol, Event, FromGateway, FromGuard, LONGEST_MESSAGE, Request};
use sandgate_policies::Operation;
use tokio_util::codec::{Framed, LinesCodec};
use uuid::Uuid;

use super::session::Login;
use crate::features::running_execs::ANNOUNCE_EVERY;
use crate::pipeline::{GuardedExec, decide, record};

/// How soon a change to the policies or to the agent reaches a running command.
const REVIEW_EVERY: Duration = Duration::from_millis(250);
/// The guard's further questions wait in its socket.
const MOST_UNDER_WAY: usize = 64;
const MOST_REQUESTS: usize = 2_000;
const EVENTS_IN_A_RECORD: usize = 1_000;
/// How long a report waits for a store that is away.
const RECORD_TRIES: u32 = 120;

struct Connection {
    login: Login,
    exec: GuardedExec,
    id: Uuid,
    /// The version of the watch list that the guard has, once it has said.
    watch_version: Option<String>,
    /// When the other replicas are next told that the exec lives on. Set once its command has ended.
    announce_at: Option<Instant>,
    /// The last report's record. Each waits for the one before it, so that a guard cannot fill the queue.
    last_record: Option<Pending>,
}

/// Checks the guard's credential, and serves it once the connection has been handed over.
pub async fn accept(login: Login, upgrade: OnUpgrade) -> Result<(), Refusal> {
    let context = login.session().await?.context;
    let id = context.exec().ok_or_else(|| Refusal::invalid("the credential names no exec"))?.record;
    let exec = GuardedExec::new(context);
    let mut connection = Connection { login, exec, id, watch_version: None, announce_at: None, last_record: None };
    tokio::spawn(async move {
        let gateway = connection.login.egress.gateway.clone();
        let (Ok(io), Some(credentials)) = (upgrade.await, &gateway.proxy_credentials) else { return };
        let lines = Framed::new(TokioIo::new(io), LinesCodec::new_with_max_length(LONGEST_MESSAGE));
        let alive = credentials.execs.keep_alive(id);
        if let Some(Err(error)) = gateway.lifecycle.halt.run_until_cancelled(connection.serve(lines)).await {
            tracing::debug!(exec = %id, "a guard's connection ended: {error:#}");
        }
        drop(alive);
        if connection.announce_at.is_some() {
            credentials.execs.announce(id, false).await;
        }
    });
    Ok(())
}

impl Connection {
    async fn serve(&mut self, mut lines: Framed<TokioIo<hyper::upgrade::Upgraded>, LinesCodec>) -> anyhow::Result<()> {
        let mut under_way = FuturesUnordered::new();
        let mut review = tokio::time::interval_at((Instant::now() + REVIEW_EVERY).into(), REVIEW_EVERY);
        loop {
            let reply = tokio::select! {
                line = lines.next(), if under_way.len() < MOST_UNDER_WAY => {
                    let Some(line) = line else { return Ok(()) };
                    // A parser's message could quote an argument, and that may be a secret.
                    match serde_json::from_str(&line?).map_err(|_| anyhow::anyhow!("a message cannot be read"))? {
                        FromGuard::Ask { id, requests } => {
                            under_way.push(answer(self.login.clone(), id, requests).boxed());
                            None
                        }
                        FromGuard::Await { id, call } => {
                            let ended = self.exec.end_of_file_call(call.parse()?);
                            under_way.push(ended.map(move |()| FromGateway::Answer { id, refusal: None }).boxed());
                            None
                        }
                        message => self.take(message).await?,
                    }
                }
                Some(answer) = under_way.next() => Some(answer),
                _ = review.tick() => self.review().await?,
            };
            if let Some(reply) = reply {
                lines.send(serde_json::to_string(&reply)?).await?;
            }
        }
    }

    async fn take(&mut self, message: FromGuard) -> anyhow::Result<Option<FromGateway>> {
        match message {
            FromGuard::Hello { watch_version, .. } => self.watch_version = Some(watch_version.unwrap_or_default()),
            FromGuard::Detached => self.announce_at = Some(Instant::now()),
            FromGuard::Report { events, dropped } => return self.record(events, dropped).await.map(|()| None),
            FromGuard::Ask { .. } | FromGuard::Await { .. } => {}
        }
        self.review().await
    }

    async fn review(&mut self) -> anyhow::Result<Option<FromGateway>> {
        if let Some(credentials) = &self.login.egress.gateway.proxy_credentials
            && let Some(due) = self.announce_at.as_mut().filter(|due| **due <= Instant::now())
        {
            *due = Instant::now() + ANNOUNCE_EVERY;
            credentials.execs.announce(self.id, true).await;
        }
        let Some(version) = &mut self.watch_version else { return Ok(None) };
        let newer = self.exec.newer_watch_list()?.filter(|newer| newer.version != *version);
        Ok(newer.inspect(|newer| version.clone_from(&newer.version)).map(FromGateway::Watch))
    }

    async fn record(&mut self, events: Vec<Event>, dropped: u64) -> anyhow::Result<()> {
        anyhow::ensure!(events.len() <= EVENTS_IN_A_RECORD, "a report is too long");
        if let Some(last) = self.last_record.take() {
            let _ = last.committed().await;
        }
        let activity = Activity { events, dropped };
        for _ in 0..RECORD_TRIES {
            if let Ok(pending) = self.exec.record(activity.clone()) {
                self.last_record = Some(pending);
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        tracing::error!(exec = %self.id, "the audit store is down: a guard's report is lost");
        Ok(())
    }
}

async fn answer(login: Login, id: u64, requests: Vec<Request>) -> FromGateway {
    let mut cause = String::new();
    let permitted = async {
        if !(1..=MOST_REQUESTS).contains(&requests.len()) {
            return Err(Refusal::invalid(format!("a guard can ask about 1 to {MOST_REQUESTS} things at once")));
        }
        let operations: Vec<_> = requests.into_iter().map(Operation::Runtime).collect();
        let decided = decide(login.session().await?.context, operations.into()).await;
        if let Err(denied) = &decided {
            cause = denied.cause();
        }
        record(decided).await
    };
    let refusal = Box::pin(permitted).await.err().map(|refusal| protocol::Refusal { cause, message: refusal.message });
    FromGateway::Answer { id, refusal }
}
