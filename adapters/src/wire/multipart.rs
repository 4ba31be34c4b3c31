//! Multipart uploads, read part by part and written anew, so that the provider sees only names that were decided on.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::{SinkExt, TryStreamExt, stream};
use http::HeaderValue;

use super::{Body, Request, Response, chunks, streamed};
use crate::{Link, Refusal, Written};

/// The parser holds what it cannot place yet, such as a part's header that never ends.
const UNPLACED_LIMIT: usize = 4 << 20;

pub struct Reader {
    parts: multer::Multipart<'static>,
    unplaced: Arc<AtomicUsize>,
}

pub struct Part {
    pub name: String,
    pub file_name: Option<String>,
    field: multer::Field<'static>,
    unplaced: Arc<AtomicUsize>,
}

pub struct Writer {
    boundary: String,
    out: futures_channel::mpsc::Sender<Result<Bytes, Refusal>>,
    /// The last form field, which is the path of a file that has no name of its own.
    field: Option<String>,
    written: Arc<parking_lot::Mutex<Vec<Written>>>,
}

impl Reader {
    pub fn new(content_type: &str, body: Body) -> Result<Self, Refusal> {
        let boundary =
            multer::parse_boundary(content_type).map_err(|_| Refusal::invalid("the multipart boundary is missing"))?;
        let unplaced = Arc::new(AtomicUsize::new(0));
        let source = stream::try_unfold((chunks(body), unplaced.clone()), |(mut chunks, unplaced)| async move {
            // The parser takes all that is ready. Pausing makes it hand on one chunk before it takes the next.
            tokio::task::yield_now().await;
            let Some(chunk) = chunks.try_next().await? else { return Ok(None) };
            match unplaced.fetch_add(chunk.len(), Relaxed) > UNPLACED_LIMIT {
                true => Err(Refusal::invalid("a part's header is too long")),
                false => Ok(Some((chunk, (chunks, unplaced)))),
            }
        });
        Ok(Self { parts: multer::Multipart::new(source, boundary), unplaced })
    }

    pub async fn next(&mut self) -> Result<Option<Part>, Refusal> {
        let Some(field) = self.parts.next_field().await.map_err(unreadable)? else { return Ok(None) };
        let (name, file_name) = (field.name().unwrap_or_default().to_owned(), field.file_name());
        let file_name = file_name.map(|name| name.replace(r"\\", r"\"));
        Ok(Some(Part { name, file_name, field, unplaced: self.unplaced.clone() }))
    }
}

impl Part {
    /// The value of a form field.
    pub async fn text(self) -> Result<String, Refusal> {
        String::from_utf8(self.field.bytes().await.map_err(unreadable)?.into())
            .map_err(|_| Refusal::invalid("a form field is not text"))
    }
}

impl Writer {
    /// Sends `request` with the parts that `write` gives. If `write` fails, the upload is broken off and that is the answer.
    pub async fn send<F>(
        link: &dyn Link,
        mut request: Request,
        write: impl FnOnce(Self) -> F,
    ) -> Result<Response, Refusal>
    where
        F: Future<Output = Result<Self, Refusal>>,
    {
        let (mut out, chunks) = futures_channel::mpsc::channel(0);
        let boundary = uuid::Uuid::new_v4().simple().to_string();
        let content_type = HeaderValue::try_from(format!("multipart/form-data; boundary={boundary}"));
        request.headers_mut().insert("content-type", content_type.map_err(Refusal::failed)?);
        *request.body_mut() = streamed(chunks);
        let files = Arc::default();
        let writer = Self { boundary, out: out.clone(), field: None, written: Arc::clone(&files) };
        let writing = async move {
            let written = async {
                let mut writer = write(writer).await?;
                writer.put(format!("--{}--\r\n", writer.boundary).into()).await
            };
            let written = written.await;
            std::mem::take(&mut *files.lock()).into_iter().for_each(|file| link.wrote(file));
            if let Err(refusal) = &written {
                let _ = out.send(Err(refusal.clone())).await;
            }
            // A provider that stopped reading has an answer of its own.
            written.err().filter(|refusal| refusal.message != STOPPED)
        };
        match tokio::join!(writing, link.send(request)) {
            (Some(refusal), _) => Err(refusal),
            (None, reply) => reply,
        }
    }

    pub async fn text(&mut self, name: &str, value: &str) -> Result<(), Refusal> {
        self.field = Some(value.to_owned());
        self.put(
            format!("--{}\r\nContent-Disposition: form-data; name={}\r\n\r\n{value}\r\n", self.boundary, quoted(name)?)
                .into(),
        )
        .await
    }

    pub async fn file(&mut self, file_name: &str, mut part: Part) -> Result<(), Refusal> {
        let mut written = Written::new(self.field.take().or((file_name != "file").then(|| file_name.to_owned())));
        let (name, file_name) = (quoted(&part.name)?, quoted(file_name)?);
        let disposition = format!("Content-Disposition: form-data; name={name}; filename={file_name}");
        self.put(
            format!("--{}\r\n{disposition}\r\nContent-Type: application/octet-stream\r\n\r\n", self.boundary).into(),
        )
        .await?;
        while let Some(chunk) = part.field.chunk().await.map_err(unreadable)? {
            part.unplaced.store(0, Relaxed);
            written.add(&chunk);
            self.put(chunk).await?;
        }
        self.written.lock().push(written);
        self.put("\r\n".into()).await
    }

    async fn put(&mut self, bytes: Bytes) -> Result<(), Refusal> {
        self.out.send(Ok(bytes)).await.map_err(|_| Refusal::failed(STOPPED))
    }
}

const STOPPED: &str = "the provider stopped reading the upload";

fn quoted(text: &str) -> Result<String, Refusal> {
    if text.contains(char::is_control) {
        return Err(Refusal::invalid("a part's name holds a control character"));
    }
    Ok(format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"")))
}

fn unreadable(error: multer::Error) -> Refusal {
    Refusal::invalid(format!("the multipart body cannot be read: {error}"))
}

/// Makes a request the upload of one file, in a part named `file`.
pub(crate) fn attach(request: &mut Request, file_name: &str, content: &[u8]) -> Result<(), Refusal> {
    let boundary = uuid::Uuid::new_v4().simple();
    let head =
        format!("--{boundary}\r\nContent-Disposition: form-data; name=\"file\"; filename=\"{file_name}\"\r\n\r\n");
    *request.body_mut() =
        super::full([head.as_bytes(), content, format!("\r\n--{boundary}--\r\n").as_bytes()].concat());
    super::secret_header(request.headers_mut(), "content-type", &format!("multipart/form-data; boundary={boundary}"))
}
