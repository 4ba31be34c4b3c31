//! envd's file routes and its filesystem service.

use std::sync::Arc;

use http::Method;
use http::request::Parts;
use http_body::Body as _;
use sandgate_policies::{Access, Operation, Sandbox};

use super::connect::{self, frame, stream_message, unary, unary_message};
use super::port::{Port, user};
use crate::drivers::paths::Locator;
use crate::wire::json::{self, Object};
use crate::wire::multipart::{Part, Reader, Writer};
use crate::wire::{Body, Query, Response, copy_headers, empty, header, relay};
use crate::{Call, Link, Refusal};

pub async fn decode(port: Port, sandbox: Arc<Sandbox>, head: Parts, body: Body) -> Result<Call, Refusal> {
    match (&head.method, head.uri.path()) {
        (&Method::GET, "/health") => {
            Ok(Call::new(Operation::Inspect, async move |link| unary(&*link, &port, &head, empty()).await))
        }
        (&Method::GET | &Method::POST, "/files") => transfer(port, sandbox, head, body).await,
        (_, path) if path.starts_with("/filesystem.Filesystem/") => service(port, sandbox, head, body).await,
        (method, path) => Err(Refusal::unknown_route(method, path)),
    }
}

fn file(access: Access, path: &str, user: &Option<String>, bytes: Option<u64>) -> Operation {
    Operation::File { access, path: path.to_owned(), user: user.clone(), base: None, bytes }
}

async fn service(port: Port, sandbox: Arc<Sandbox>, head: Parts, body: Body) -> Result<Call, Refusal> {
    use Access::{Delete, List, Read, Write};
    let method = head.uri.path().trim_start_matches("/filesystem.Filesystem/");
    let (paths, others): (&[(Access, &str)], &[&str]) = match method {
        "Stat" | "ListDir" => (&[(List, "path")], &["depth"]),
        "WatchDir" | "CreateWatcher" => (&[(List, "path")], &["recursive", "includeEntry", "allowNetworkMounts"]),
        "MakeDir" => (&[(Write, "path")], &[]),
        "Remove" => (&[(Delete, "path")], &[]),
        // Moving a file also lets it be read under its new name.
        "Move" => (&[(Write, "destination"), (Read, "source"), (Delete, "source")], &[]),
        "GetWatcherEvents" | "RemoveWatcher" => (&[], &["watcherId"]),
        _ => return Err(Refusal::unknown_route(&head.method, head.uri.path())),
    };
    let streams = method == "WatchDir";
    let mut message: Object =
        if streams { stream_message(&head, body).await? } else { unary_message(&head, body).await? };
    let known: Vec<_> = paths.iter().map(|(_, name)| *name).chain(others.iter().copied()).collect();
    json::only(&message, &known)?;
    let user = user(&head)?;
    let mut operations = Vec::new();
    for (access, name) in paths {
        operations.push(file(*access, &json::field::<String>(&message, name)?.unwrap_or_default(), &user, None));
    }
    // A watcher's directory was decided when it was made.
    operations.extend(paths.is_empty().then_some(Operation::Inspect));
    let locator = Locator { sandbox, user, provider: port.clone() };
    Ok(Call::new(operations.clone(), async move |link| {
        locator.confirm(&*link, &operations).await?;
        for (_, name) in paths {
            let path = json::field::<String>(&message, name)?.unwrap_or_default();
            message.insert((*name).to_owned(), locator.absolute(&*link, &path).await?.into());
        }
        match streams {
            true => connect::stream(link, &port, &head, frame(0, &message), ()).await,
            false => unary(&*link, &port, &head, json::body(&message)).await,
        }
    }))
}

async fn transfer(port: Port, sandbox: Arc<Sandbox>, head: Parts, body: Body) -> Result<Call, Refusal> {
    let mut query = Query::parse(&head.uri)?.only(&["path", "username"])?;
    let user = match (query.get("username").map(str::to_owned), user(&head)?) {
        (Some(one), Some(other)) if one != other => {
            return Err(Refusal::invalid("the query and the header name different users"));
        }
        (one, other) => one.or(other),
    };
    // On this route envd takes the user only from the query.
    query.0.extend(user.clone().map(|user| ("username".to_owned(), user)));
    let locator = Locator { sandbox, user: user.clone(), provider: port.clone() };
    let content_type = header(&head.headers, "content-type")?.unwrap_or_default();
    let compressed = head.headers.contains_key("content-encoding");
    let uploads = head.method == Method::POST;
    if uploads && content_type.starts_with("multipart/form-data") && !compressed {
        let mut reader = Reader::new(content_type, body)?;
        let first = reader.next().await?.ok_or_else(|| Refusal::invalid("the upload holds no file"))?;
        let upload = Upload { head, query, locator };
        let operation = file(Access::Write, &upload.path(&first)?, &user, None);
        return Ok(Call::new(operation, async move |link| upload.send(link, first, reader).await));
    }
    if uploads && content_type != "application/octet-stream" {
        return Err(Refusal::invalid(
            "an upload must be application/octet-stream, or multipart/form-data with no compression",
        ));
    }
    let path = query.get("path").ok_or_else(|| Refusal::invalid("the query has no path"))?.to_owned();
    let (operation, body) = match uploads {
        true => (file(Access::Write, &path, &user, body.size_hint().exact().filter(|_| !compressed)), body),
        false => (file(Access::Read, &path, &user, None), empty()),
    };
    Ok(Call::new(operation.clone(), async move |link| {
        locator.confirm(&*link, &[operation]).await?;
        query.0.insert("path".into(), locator.absolute(&*link, &path).await?);
        let mut request = port.request(&*link, &head, &format!("/files{query}"), body)?;
        copy_headers(
            &head.headers,
            request.headers_mut(),
            &["content-encoding", "accept-encoding", "range", "x-metadata-"],
        );
        Ok(relay(link.send(request).await?, &[]))
    }))
}

struct Upload {
    head: Parts,
    query: Query,
    locator: Locator<Port>,
}

impl Upload {
    fn path(&self, part: &Part) -> Result<String, Refusal> {
        let path = self.query.get("path").or(part.file_name.as_deref()).filter(|_| part.name == "file");
        path.map(str::to_owned).ok_or_else(|| Refusal::invalid("each part must be named file, and have a path"))
    }

    /// The absolute path of a file whose writing has been allowed.
    async fn locate(&self, link: &dyn Link, path: &str) -> Result<String, Refusal> {
        self.locator.confirm(link, &[file(Access::Write, path, &self.locator.user, None)]).await?;
        self.locator.absolute(link, path).await
    }

    /// Later files are decided as they come up, so those ahead of a refused one are written.
    async fn send(mut self, link: Arc<dyn Link>, first: Part, mut reader: Reader) -> Result<Response, Refusal> {
        let first_path = self.locate(&*link, &self.path(&first)?).await?;
        self.query.0.entry("path".into()).and_modify(|path| path.clone_from(&first_path));
        let mut request =
            self.locator.provider.request(&*link, &self.head, &format!("/files{}", self.query), empty())?;
        copy_headers(&self.head.headers, request.headers_mut(), &["x-metadata-"]);
        let parent = link.clone();
        let write = async move |mut writer: Writer| {
            writer.file(&first_path, first).await?;
            while let Some(part) = reader.next().await? {
                let path = self.path(&part)?;
                let part_link = parent.admit(file(Access::Write, &path, &self.locator.user, None).into()).await?;
                let path = self.locate(&*parent, &path).await?;
                writer.file(&path, part).await.inspect_err(|refusal| part_link.failed(refusal))?;
            }
            Ok(writer)
        };
        Ok(relay(Writer::send(&*link, request, write).await?, &[]))
    }
}
