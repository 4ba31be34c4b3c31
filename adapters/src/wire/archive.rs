//! Tar uploads, read entry by entry and written anew, so that the provider sees only names that were decided on.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::pin::Pin;

use async_compression::Level;
use async_compression::tokio::bufread::{GzipDecoder, GzipEncoder};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, TryStreamExt};
use sandgate_policies::{Access, Operation};
use tar::{EntryType, Header, PaxExtensions};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::io::{ReaderStream, StreamReader};

use super::{Body, Request, Response, chunks, streamed};
use crate::{Link, Refusal, Written};

const BLOCK: u64 = 512;
/// The most that the extended headers before one entry may hold.
const HEADER_LIMIT: u64 = 64 << 10;
const CHUNK: u64 = 64 << 10;
/// The most that [`Archive::find`] keeps: of the file that it looks for, and of links' names.
const FIND_LIMIT: u64 = 1 << 20;

pub struct Archive {
    source: Pin<Box<dyn AsyncRead + Send>>,
    is_gzip: bool,
    /// Where it is unpacked, if not in the sandbox's home.
    base: Option<String>,
    next: Option<Entry>,
    takes_links: bool,
}

struct Entry {
    name: String,
    kind: EntryType,
    size: u64,
    mode: u32,
    modified: u64,
    /// User and group.
    owner: (u64, u64),
}

type Sender = futures_channel::mpsc::Sender<std::io::Result<Bytes>>;

impl Archive {
    /// With the write of its first entry, for the call's own decision. [`Archive::send`] decides the others.
    pub async fn open(body: Body, is_gzip: bool, base: Option<String>) -> Result<(Self, Operation), Refusal> {
        let mut archive = Self::new(body, is_gzip, base);
        let first = archive.entry().await?;
        let operation = first.as_ref().map_or(Operation::Inspect, |entry| archive.write(entry));
        Ok((Self { next: first, ..archive }, operation))
    }

    /// The text of one file of an uncompressed archive. No other entry may be able to take its place.
    pub async fn find(body: Body, path: &str) -> Result<String, Refusal> {
        let tidy = |name: &str| name.split('/').filter(|part| !["", "."].contains(part)).collect::<PathBuf>();
        let mut archive = Self { takes_links: true, ..Self::new(body, false, None) };
        let (wanted, mut found, mut links, mut kept) = (tidy(path), None, BTreeSet::new(), 0);
        while let Some(entry) = archive.entry().await? {
            let name = tidy(&entry.name);
            if name.ancestors().any(|above| links.contains(above)) {
                return Err(Refusal::invalid("an entry of the archive is under a link"));
            }
            let mut left = entry.size.saturating_add(padding(entry.size));
            if name == wanted {
                if found.is_some() || !entry.kind.is_file() || entry.size > FIND_LIMIT {
                    return Err(Refusal::invalid(format!(
                        "the archive must hold {path:.200} once, as a file of at most 1 MiB"
                    )));
                }
                found = Some(String::from_utf8(archive.take(entry.size).await?).map_err(unreadable)?);
                left -= entry.size;
            } else if entry.kind.is_symlink() {
                kept += entry.name.len() as u64;
                if kept > FIND_LIMIT || wanted.starts_with(&name) {
                    return Err(Refusal::invalid(format!("the archive has too many links, or one above {path:.200}")));
                }
                links.insert(name);
            }
            while left > 0 {
                left -= archive.take(CHUNK.min(left)).await?.len() as u64;
            }
        }
        // Some readers go on past the first empty block.
        let mut rest = ReaderStream::new(archive.source);
        while let Some(chunk) = rest.try_next().await.map_err(unreadable)? {
            if chunk.iter().any(|byte| *byte != 0) {
                return Err(Refusal::invalid("the archive goes on after its end"));
            }
        }
        found.ok_or_else(|| Refusal::invalid(format!("the archive has no {path:.200}")))
    }

    fn new(body: Body, is_gzip: bool, base: Option<String>) -> Self {
        let plain = StreamReader::new(chunks(body).map_err(std::io::Error::other));
        let source: Pin<Box<dyn AsyncRead + Send>> =
            if is_gzip { Box::pin(GzipDecoder::new(plain)) } else { Box::pin(plain) };
        Self { source, is_gzip, base, next: None, takes_links: false }
    }

    /// Sends `request` with the archive as its body. A refused entry breaks the upload off, and that is the answer.
    pub async fn send(mut self, link: &dyn Link, mut request: Request) -> Result<Response, Refusal> {
        let (mut out, written) = futures_channel::mpsc::channel(0);
        let written = match self.is_gzip {
            true => ReaderStream::new(GzipEncoder::with_quality(StreamReader::new(written), Level::Fastest)).boxed(),
            false => written.boxed(),
        };
        *request.body_mut() = streamed(written.map_err(Refusal::failed));
        let writing = async move {
            let refusal = self.copy(link, &mut out).await.err()?;
            // A provider that stopped reading has an answer of its own.
            let is_ours = !out.is_closed();
            let _ = out.send(Err(std::io::Error::other(refusal.clone()))).await;
            is_ours.then_some(refusal)
        };
        match tokio::join!(writing, link.send(request)) {
            (Some(refusal), _) => Err(refusal),
            (None, reply) => reply,
        }
    }

    async fn copy(&mut self, link: &dyn Link, out: &mut Sender) -> Result<(), Refusal> {
        if let Some(first) = self.next.take() {
            self.copy_entry(link, first, out).await?;
            while let Some(entry) = self.entry().await? {
                let decided = link.admit(self.write(&entry).into()).await?;
                self.copy_entry(&*decided, entry, out).await.inspect_err(|refusal| decided.failed(refusal))?;
            }
        }
        put(out, vec![0; 2 * BLOCK as usize]).await
    }

    async fn copy_entry(&mut self, link: &dyn Link, entry: Entry, out: &mut Sender) -> Result<(), Refusal> {
        let (mut header, mut builder) = (Header::new_gnu(), tar::Builder::new(Vec::new()));
        header.set_entry_type(entry.kind);
        header.set_size(entry.size);
        header.set_mode(entry.mode);
        header.set_mtime(entry.modified);
        header.set_uid(entry.owner.0);
        header.set_gid(entry.owner.1);
        builder.append_data(&mut header, &entry.name, std::io::empty()).map_err(unreadable)?;
        put(out, std::mem::take(builder.get_mut())).await?;
        let mut written = Written::new(None);
        while written.bytes < entry.size {
            let chunk = self.take(CHUNK.min(entry.size - written.bytes)).await?;
            written.add(&chunk);
            put(out, chunk).await?;
        }
        if entry.kind.is_file() {
            link.wrote(written);
        }
        put(out, vec![0; self.take(padding(entry.size)).await?.len()]).await
    }

    async fn entry(&mut self) -> Result<Option<Entry>, Refusal> {
        let (mut name, mut size, mut extended) = (None, None, 0);
        loop {
            let block = self.take(BLOCK).await?;
            if block.iter().all(|byte| *byte == 0) {
                return Ok(None);
            }
            let header = Header::from_byte_slice(&block);
            let (kind, length) = (header.entry_type(), header.entry_size().map_err(unreadable)?);
            if kind.is_file() || kind.is_dir() || (self.takes_links && kind.is_symlink()) {
                let name = plain_name(name.unwrap_or_else(|| header.path_bytes().into_owned()))?;
                // Some readers take such a file for a directory, and its contents for further entries.
                if kind.is_file() && name.ends_with('/') {
                    return Err(Refusal::invalid("a file's name in an archive ends with a slash"));
                }
                let (mode, modified) = (header.mode().unwrap_or(0o644), header.mtime().unwrap_or_default());
                let size = if kind.is_file() { size.unwrap_or(length) } else { 0 };
                let owner = (header.uid().unwrap_or(0), header.gid().unwrap_or(0));
                return Ok(Some(Entry { name, kind, size, mode, modified, owner }));
            }
            // A link would let a later entry land somewhere other than its name says.
            if !kind.is_pax_local_extensions() && !kind.is_gnu_longname() {
                return Err(Refusal::invalid("an archive may hold only files and directories"));
            }
            extended = length.saturating_add(extended + BLOCK);
            if extended > HEADER_LIMIT {
                return Err(Refusal::invalid("an entry's header in the archive is too long"));
            }
            let data = self.take(length).await?;
            self.take(padding(length)).await?;
            if kind.is_gnu_longname() {
                name = data.split(|byte| *byte == 0).next().map(<[u8]>::to_vec);
                continue;
            }
            for field in PaxExtensions::new(&data) {
                let field = field.map_err(unreadable)?;
                match field.key_bytes() {
                    b"path" => name = Some(field.value_bytes().to_vec()),
                    b"size" => size = Some(field.value().map_err(unreadable)?.parse().map_err(unreadable)?),
                    _ => {}
                }
            }
        }
    }

    async fn take(&mut self, length: u64) -> Result<Vec<u8>, Refusal> {
        let mut bytes = vec![0; length as usize];
        self.source.read_exact(&mut bytes).await.map_err(unreadable)?;
        Ok(bytes)
    }

    fn write(&self, entry: &Entry) -> Operation {
        let path = match &self.base {
            Some(base) => format!("{}/{}", base.trim_end_matches('/'), entry.name),
            None => format!("./{}", entry.name),
        };
        Operation::File { access: Access::Write, path, user: None, base: None, bytes: Some(entry.size) }
    }
}

/// Servers differ in where they put a name that is absolute or climbs.
fn plain_name(bytes: Vec<u8>) -> Result<String, Refusal> {
    let is_plain = |name: &String| {
        !name.is_empty() && !name.starts_with('/') && !name.contains('\0') && name.split('/').all(|part| part != "..")
    };
    String::from_utf8(bytes)
        .ok()
        .filter(is_plain)
        .ok_or_else(|| Refusal::invalid("each name in an archive must be relative UTF-8 text, with no .."))
}

fn padding(size: u64) -> u64 {
    (BLOCK - size % BLOCK) % BLOCK
}

async fn put(out: &mut Sender, bytes: Vec<u8>) -> Result<(), Refusal> {
    out.send(Ok(bytes.into())).await.map_err(|_| Refusal::failed("the provider stopped reading the upload"))
}

fn unreadable(error: impl std::fmt::Display) -> Refusal {
    Refusal::invalid(format!("the archive cannot be read: {:.200}", error.to_string()))
}

/// An archive of one file.
pub(crate) fn of_one(name: &str, mode: u32, content: &[u8]) -> Result<Vec<u8>, Refusal> {
    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_size(content.len() as u64);
    header.set_mode(mode);
    archive.append_data(&mut header, name, content).and_then(|()| archive.into_inner()).map_err(Refusal::failed)
}
