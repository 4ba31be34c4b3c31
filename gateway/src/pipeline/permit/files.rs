//! What the gateway does with files at every provider: it screens one that is read, hashes one that is written, and plants
//! the decoys.

use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, RANGE};
use sandgate_adapters::wire::{Request, Response};
use sandgate_adapters::{Kind, Refusal, Written, screen};
use sandgate_audit::WrittenFile;
use sandgate_policies::{Access, Channel, Operation, Question, is_staged_input};

use super::{OpenCall, Permit};
use crate::pipeline::{InternalClient, Mandate};

/// The most files whose text one record holds.
const MOST_WITH_CONTENT: usize = 16;

/// The first file that a call reads or writes. A copy or a move counts as neither: no contents pass.
#[derive(Default)]
pub struct FileUse {
    pub read: Option<String>,
    written: Option<String>,
    /// It runs something, or looks at files.
    could_see_decoys: bool,
}

impl FileUse {
    pub fn of(question: &Question) -> Self {
        let first = |wanted: Access| {
            question.operations.iter().find_map(|operation| match (operation, &question.sandbox) {
                (Operation::File { access, path, user, base, .. }, Some(sandbox)) if *access == wanted => {
                    Some(sandbox.decided_path(user.as_deref(), base.as_deref(), path))
                }
                _ => None,
            })
        };
        let looks =
            |it: &Operation| matches!(it, Operation::Exec(_) | Operation::RunCode { .. } | Operation::File { .. });
        let (read, written) = match (first(Access::Read), first(Access::Write)) {
            (Some(_), Some(_)) => (None, None),
            one => one,
        };
        Self { read, written, could_see_decoys: question.sandbox.is_some() && question.operations.iter().any(looks) }
    }
}

impl Permit {
    pub(super) fn watch_files(&self, mut request: Request) -> Request {
        // A compressed or partial reply could hold a secret where it cannot be seen.
        if self.call.files.read.is_some() && self.is_screened() {
            request.headers_mut().remove(ACCEPT_ENCODING);
            request.headers_mut().remove(RANGE);
        }
        let is_contents = request.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == "application/octet-stream");
        if self.call.files.written.is_none() || !is_contents {
            return request;
        }
        let (call, is_gzip) =
            (self.call.clone(), request.headers().get(CONTENT_ENCODING).is_some_and(|it| it == "gzip"));
        request.map(|body| Written::tap(body, is_gzip, move |file| call.wrote(file)))
    }

    /// An adapter screens what it takes out of gRPC messages or a socket itself.
    pub(in crate::pipeline) async fn screen_file(&self, reply: Response) -> Result<Response, Refusal> {
        let is_grpc =
            reply.headers().get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"));
        match self.call.files.read.is_some() && !is_grpc {
            true => Box::pin(screen::reply(self, Channel::File, reply)).await,
            false => Ok(reply),
        }
    }

    /// Before the first call that could come across them, since a provider may answer a create before its sandbox runs.
    /// A write that fails is on record, and does not hold the call up.
    pub(in crate::pipeline) async fn plant_decoys(&self) {
        let (call, gateway) = (&self.call, &self.call.context.gateway);
        if gateway.decoys.files.is_empty() || !call.files.could_see_decoys || call.context.principal.mandate().is_some()
        {
            return;
        }
        let Some(sandbox) = call.sandbox().ok().filter(|it| !it.record.details.has_decoys && !it.record.ended) else {
            return;
        };
        let planting = async {
            let client = InternalClient::mandated(gateway, &call.provider, &sandbox.facts().owner, Mandate::Decoy);
            for (path, content) in &gateway.decoys.files {
                let path = sandbox.facts().decided_path(None, None, path);
                match call.provider.adapter.write_file(&client, sandbox.id(), &path, content.clone().into()).await {
                    Err(refusal) if matches!(refusal.kind, Kind::Unavailable | Kind::Broken) => return Err(refusal),
                    Err(refusal) => tracing::warn!(sandbox = sandbox.id(), path, "cannot plant a decoy: {refusal}"),
                    Ok(()) => {}
                }
            }
            call.edit(|record, _| record.details.has_decoys = true).await
        };
        if let Err(refusal) = Box::pin(planting).await {
            tracing::debug!(sandbox = sandbox.id(), "the decoys are left to the next call: {refusal}");
        }
    }
}

impl OpenCall {
    pub(super) fn wrote(&self, file: Written) {
        let (limit, sha256) = (self.context.gateway.config.audit.capture_file_bytes, file.sha256());
        let path = file.path.or_else(|| self.files.written.clone()).unwrap_or_default();
        let progress = &mut *self.progress.lock();
        if is_staged_input(&path) && file.offset == 0 {
            let text = file.content.clone().and_then(|bytes| String::from_utf8(bytes).ok());
            progress.staged = text.filter(|text| !text.contains('\0')).map(|text| (path.clone(), text));
        }
        let files = &mut progress.outcome.files;
        let is_kept =
            |text: &Vec<u8>| limit > 0 && text.len() <= limit && files.len() < MOST_WITH_CONTENT && !text.contains(&0);
        // A decoy need not look like a secret.
        let content = file.content.filter(|_| self.context.principal.mandate().is_none()).filter(is_kept);
        files.push(WrittenFile {
            path,
            offset: Some(file.offset).filter(|offset| *offset > 0),
            bytes: file.bytes,
            sha256,
            content: content.and_then(|bytes| String::from_utf8(bytes).ok()),
        });
    }
}
