//! Follows the database's URL, and keeps what has ended from piling up.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use chrono::Utc;
use parking_lot::Mutex;
use sandgate_store::Store;

use crate::config::{Source, Text};
use crate::jobs::{Jobs, SECOND};
use crate::pipeline::Gateway;

/// A URL that is a secret, and the store that it is for.
struct Url {
    source: Source,
    dir: PathBuf,
    store: Store,
    read: Mutex<Instant>,
}

pub fn start(jobs: &mut Jobs, gateway: &Arc<Gateway>) {
    let (config, records) = (&gateway.config, &gateway.records);
    let urls = [
        ("the database's URL", Some(&config.database), &records.store),
        ("the replica's URL", config.store.replica.as_ref(), &records.reader),
    ];
    for (what, url, store) in urls {
        if let Some(Text::From(source)) = url {
            let (source, dir, store) = (source.clone(), config.dir.clone(), store.clone());
            jobs.refresh(what, SECOND, &Arc::new(Url { source, dir, store, read: Instant::now().into() }), follow);
        }
    }
    if !config.quotas.is_empty() {
        jobs.refresh("the quotas' totals", SECOND, records, |records| async move {
            let began = Instant::now();
            while records.registry.total_ended_leases(Utc::now().timestamp_micros()).await?
                && began.elapsed() < 10 * SECOND
            {}
            Ok(())
        });
    }
    jobs.refresh("the list of ended sandboxes", 3600 * SECOND, gateway, forget);
}

/// A command's answer is asked for again at once when the database refuses it.
async fn follow(url: Arc<Url>) -> anyhow::Result<()> {
    if url.read.lock().elapsed() >= url.source.life() || url.store.is_refusing() {
        url.store.follow(&url.source.read(&url.dir).await?)?;
        *url.read.lock() = Instant::now();
    }
    Ok(())
}

async fn forget(gateway: Arc<Gateway>) -> anyhow::Result<()> {
    let registry = &gateway.records.registry;
    registry.forget_totals(gateway.records.store.now().await?).await?;
    // A caller's own machine is stored as ended, and keeps its marks.
    let is_proxied = |name: &&String| gateway.providers.named(name).is_some_and(|it| it.adapter.is_proxied());
    for account in gateway.config.providers.keys().filter(is_proxied) {
        while registry.forget_sandboxes(account, gateway.config.store.keep_ended).await? {
            tokio::time::sleep(SECOND / 10).await;
        }
    }
    Ok(())
}
