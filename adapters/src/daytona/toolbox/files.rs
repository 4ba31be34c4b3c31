//! The toolbox's file calls.

use std::collections::HashMap;
use std::sync::Arc;

use http_body::Body as _;
use sandgate_policies::Access::{self, Delete, List, Read, Write};
use sandgate_policies::{Operation, Sandbox};

use crate::daytona::api::{DaytonaRequest, Endpoint};
use crate::drivers::paths::Locator;
use crate::wire::multipart::{Part, Reader, Writer};
use crate::wire::{Body, Response, header, relay};
use crate::{Call, Kind, Link, Refusal, manage};

/// The most files in one call.
const MAX_FILES: usize = 10_000;

pub fn decode(mut request: DaytonaRequest, sandbox: Arc<Sandbox>, rest: &[&str]) -> Result<Call, Refusal> {
    let locator = locator(&request, sandbox);
    let (paths, others): (&[(Access, &str)], &[&str]) = match (request.head.method.as_str(), rest) {
        ("POST", ["bulk-download"]) => return many(request, locator, &[Read], &["paths"]),
        ("POST", ["replace"]) => return many(request, locator, &[Write, Read], &["files", "pattern", "newValue"]),
        ("GET", [] | ["info" | "search" | "watch"]) => {
            (&[(List, "path")], &["depth", "pattern", "recursive", "follow"])
        }
        ("GET", ["download" | "find"]) => (&[(Read, "path")], &["pattern"]),
        ("DELETE", []) => (&[(Delete, "path")], &["recursive"]),
        ("POST", ["folder" | "permissions"]) => (&[(Write, "path")], &["mode", "owner", "group"]),
        // Moving a file also lets it be read under its new name.
        ("POST", ["move"]) => (&[(Write, "destination"), (Read, "source"), (Delete, "source")], &[]),
        _ => return Err(request.unknown_route()),
    };
    request.only(&paths.iter().map(|(_, name)| *name).chain(others.iter().copied()).collect::<Vec<_>>(), &[])?;
    let operations: Vec<_> =
        paths.iter().map(|(access, name)| file(*access, request.query.get(name).unwrap_or("."), None)).collect();
    Ok(Call::new(operations.clone(), async move |link| {
        locator.confirm(&*link, &operations).await?;
        for (_, name) in paths {
            let path = locator.absolute(&*link, request.query.get(name).unwrap_or(".")).await?;
            request.query.0.insert((*name).to_owned(), path);
        }
        request.send(&*link).await
    }))
}

fn locator(request: &DaytonaRequest, sandbox: Arc<Sandbox>) -> Locator<Endpoint> {
    Locator { sandbox, user: None, provider: request.api.clone() }
}

/// A language server reads the project, and tells of the file that a call names.
pub fn language_server(request: DaytonaRequest) -> Result<Call, Refusal> {
    let names = ["languageId", "pathToProject", "uri", "query", "position", "context"];
    request.only(&names, &names)?;
    let mut operations = vec![manage("language-server")];
    for name in ["pathToProject", "uri"] {
        let paths = request.text(name)?.into_iter().chain(request.query.get(name).map(String::from));
        operations.extend(paths.map(|path| file(Read, path.strip_prefix("file://").unwrap_or(&path), None)));
    }
    Ok(request.relayed(operations))
}

/// The first of `fields` lists the paths. They are sent as they came, since the SDKs find each one's result by its spelling.
fn many(
    request: DaytonaRequest,
    locator: Locator<Endpoint>,
    accesses: &[Access],
    fields: &[&str],
) -> Result<Call, Refusal> {
    request.only(&[], fields)?;
    let paths: Vec<String> = request.get_or_default(fields.first().copied().unwrap_or_default())?;
    if !(1..=MAX_FILES).contains(&paths.len()) {
        return Err(Refusal::invalid(format!("a call takes from 1 to {MAX_FILES} files")));
    }
    let operations: Vec<_> =
        paths.iter().flat_map(|path| accesses.iter().map(|access| file(*access, path, None))).collect();
    if paths.iter().any(|path| path.starts_with('~') && path.contains("..")) {
        return Err(Refusal::invalid("a path that starts with `~` cannot hold `..` in a call for several files"));
    }
    Ok(Call::new(operations.clone(), async move |link| {
        locator.confirm(&*link, &operations).await?;
        request.send(&*link).await
    }))
}

fn file(access: Access, path: &str, bytes: Option<u64>) -> Operation {
    Operation::File { access, path: path.to_owned(), user: None, base: None, bytes }
}

pub async fn upload(mut request: DaytonaRequest, sandbox: Arc<Sandbox>, body: Body) -> Result<Call, Refusal> {
    let is_bulk = request.path.last().is_some_and(|route| route == "bulk-upload");
    request.only(if is_bulk { &["atomic"] } else { &["atomic", "path"] }, &[])?;
    if request.head.headers.contains_key("content-encoding") {
        return Err(Refusal::invalid("a compressed upload is not accepted"));
    }
    let content_type = header(&request.head.headers, "content-type")?.unwrap_or_default().to_owned();
    let locator = locator(&request, sandbox);
    if is_bulk {
        let mut bulk = Bulk { reader: Reader::new(&content_type, body)?, paths: HashMap::new(), locator };
        let (named, first) = bulk.next().await?.ok_or_else(|| Refusal::invalid("the upload holds no file"))?;
        return Ok(Call::new(named.clone(), async move |link| {
            bulk.locator.confirm(&*link, &named).await?;
            bulk.send(link, request, first).await
        }));
    }
    let path = request.query.get("path").ok_or_else(|| Refusal::invalid("the query has no path"))?.to_owned();
    let is_raw = content_type == "application/octet-stream";
    let write = file(Write, &path, body.size_hint().exact().filter(|_| is_raw));
    let writes = [write.clone()];
    let locate = async move |link: &dyn Link| {
        locator.confirm(link, &writes).await?;
        locator.absolute(link, &path).await
    };
    if is_raw {
        return Ok(Call::new(write, async move |link| {
            request.query.0.insert("path".into(), locate(&*link).await?);
            Ok(relay(link.send(request.upload(&*link, "application/octet-stream", body)?).await?, &[]))
        }));
    }
    let mut reader = Reader::new(&content_type, body)?;
    let part = reader
        .next()
        .await?
        .filter(|part| part.name == "file")
        .ok_or_else(|| Refusal::invalid("the first part must be named file"))?;
    Ok(Call::new(write, async move |link| {
        request.query.0.insert("path".into(), locate(&*link).await?);
        let write = async move |mut writer: Writer| writer.file("file", part).await.map(|()| writer);
        Ok(relay(Writer::send(&*link, request.without_body(&*link)?, write).await?, &[]))
    }))
}

/// An upload in which `files[N].path` names the later `files[N].file`.
struct Bulk {
    reader: Reader,
    paths: HashMap<u32, String>,
    locator: Locator<Endpoint>,
}

impl Bulk {
    /// The next file, and the writes of the paths that came up on the way to it.
    async fn next(&mut self) -> Result<Option<(Vec<Operation>, Part)>, Refusal> {
        let mut named = Vec::new();
        while let Some(part) = self.reader.next().await? {
            match slot(&part.name)? {
                (number, "file") if self.paths.contains_key(&number) => return Ok(Some((named, part))),
                (_, "path") if self.paths.len() >= MAX_FILES => {
                    return Err(Refusal::new(Kind::TooLarge, format!("an upload holds at most {MAX_FILES} files")));
                }
                (number, "path") if !self.paths.contains_key(&number) => {
                    let path = part.text().await?;
                    // The daemon trims a path.
                    if path.is_empty() || path != path.trim() || path.len() > 4096 {
                        return Err(Refusal::invalid("a path is empty or too long, or starts or ends with a space"));
                    }
                    named.push(file(Write, &path, None));
                    self.paths.insert(number, path);
                }
                _ => return Err(Refusal::invalid("each file needs one path, which comes before it")),
            }
        }
        Ok(None)
    }

    /// Paths that come later are decided as they come up, so files ahead of a refused one are written.
    async fn send(mut self, link: Arc<dyn Link>, request: DaytonaRequest, first: Part) -> Result<Response, Refusal> {
        let parent = link.clone();
        let write = async move |mut writer: Writer| {
            let mut next = Some((Vec::new(), first));
            while let Some((named, part)) = next {
                let admitted =
                    if named.is_empty() { parent.clone() } else { parent.admit(named.clone().into()).await? };
                self.locator.confirm(&*parent, &named).await?;
                let (number, _) = slot(&part.name)?;
                let path = self.locator.absolute(&*parent, self.paths.get(&number).map_or("", String::as_str)).await?;
                writer.text(&format!("files[{number}].path"), &path).await?;
                writer.file("file", part).await.inspect_err(|refusal| admitted.failed(refusal))?;
                next = self.next().await?;
            }
            Ok(writer)
        };
        Ok(relay(Writer::send(&*link, request.without_body(&*link)?, write).await?, &[]))
    }
}

fn slot(name: &str) -> Result<(u32, &str), Refusal> {
    let parts = name.strip_prefix("files[").and_then(|rest| rest.split_once("]."));
    let slot = parts.and_then(|(digits, kind)| {
        Some((digits.parse::<u32>().ok().filter(|number| number.to_string() == digits)?, kind))
    });
    slot.ok_or_else(|| Refusal::invalid("each part must be named files[N].path or files[N].file"))
}
