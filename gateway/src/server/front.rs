//! What answers on the agents' port and on the telemetry port.

use std::sync::Arc;

use http::StatusCode;
use sandgate_adapters::wire::{Request, Response};

use super::enquiry;
use crate::net::{Peer, text};
use crate::pipeline::{self, Gateway};
use crate::sidecar;
use crate::trust::OwnCertificate;

pub struct Front {
    pub gateway: Arc<Gateway>,
    /// In a sidecar, the identity of every caller.
    pub workload: Option<Arc<OwnCertificate>>,
}

impl Front {
    pub async fn agents(self: Arc<Self>, request: Request, mut peer: Arc<Peer>) -> Response {
        let site = sidecar::site_asked(request.headers()).map_or_else(|| self.gateway.site.clone(), Arc::new);
        let is_ours = !site.names_a_port(request.uri(), request.headers());
        if is_ours && matches!(request.uri().path(), "/healthz" | "/readyz") {
            return self.probe(request.uri().path() == "/readyz").await;
        }
        if let Some(svid) = self.workload.as_ref().and_then(|own| own.current()) {
            if let Some(refusal) = sidecar::refuse_web_page(&request) {
                return refusal;
            }
            peer = Arc::new(Peer { certificates: svid.cert.clone(), ..Peer::at(peer.ip) });
        }
        if is_ours && request.uri().path() == crate::mcp::PATH {
            return Box::pin(crate::mcp::serve(&self.gateway, request, &peer)).await;
        }
        if is_ours && request.uri().path() == crate::mcp::METADATA_PATH {
            return crate::mcp::metadata(&self.gateway);
        }
        if is_ours && matches!(request.uri().path(), enquiry::RIGHTS | enquiry::CHECK) {
            return Box::pin(enquiry::serve(&self.gateway, request, &peer)).await;
        }
        pipeline::handle(&self.gateway, request, &peer, site).await
    }

    pub async fn probe(&self, readiness: bool) -> Response {
        let (records, lifecycle) = (&self.gateway.records, &self.gateway.lifecycle);
        if readiness && lifecycle.leaving.is_cancelled() {
            return text(StatusCode::SERVICE_UNAVAILABLE, "shutting down");
        }
        if readiness
            && (records.audit.is_down()
                || self.gateway.is_out_of_date()
                || !(self.gateway.config.audit.spools() || records.store.is_up().await))
        {
            return text(StatusCode::SERVICE_UNAVAILABLE, "the store is unavailable");
        }
        text(StatusCode::OK, "ok")
    }
}
