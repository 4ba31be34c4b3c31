//! `sandgate serve`: the gateway alone.

use std::process::ExitCode;

use tokio::signal::unix::{SignalKind, signal};

use super::Common;
use crate::config::Config;
use crate::net::Lifecycle;
use crate::server::{Listeners, Server};
use crate::sidecar::Sidecar;

pub async fn run(common: &Common) -> anyhow::Result<ExitCode> {
    let (config, mut stop) = (Config::find(common.config.as_deref())?, Box::pin(stop_signal()?));
    config.check_complete()?;
    if config.is_relay() {
        let sidecar = Sidecar::start(config).await?;
        tracing::info!(url = sidecar.url, "ready");
        stop.await;
        begin_stopping(&sidecar.lifecycle)?;
        sidecar.stop().await;
    } else {
        let listeners = Listeners::bind(&config)?;
        // Starting may have to wait for the database.
        let server = tokio::select! {
            server = Server::start(config, listeners) => server?,
            () = &mut stop => return Ok(ExitCode::SUCCESS),
        };
        tracing::info!(url = server.gateway.site.url, "ready");
        if let Some(warning) = server.gateway.config.guard_warning() {
            tracing::warn!("{warning}");
        }
        stop.await;
        begin_stopping(&server.gateway.lifecycle)?;
        server.stop().await;
    }
    Ok(ExitCode::SUCCESS)
}

/// Listens from now on, so that a signal during start-up is not lost.
pub fn stop_signal() -> anyhow::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// A second signal ends the wait for open streams.
pub fn begin_stopping(lifecycle: &Lifecycle) -> anyhow::Result<()> {
    tracing::info!("stopping once open calls have ended; signal again to cut them");
    let (again, halt) = (stop_signal()?, lifecycle.halt.clone());
    tokio::spawn(async move {
        again.await;
        halt.cancel();
    });
    Ok(())
}
