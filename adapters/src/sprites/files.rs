//! A sprite's files.

use sandgate_policies::{Access, Command, Exec, Operation};

use crate::wire::rest::JsonRequest;
use crate::wire::{Body, header, relay};
use crate::{Call, Refusal};

pub async fn decode(request: JsonRequest, body: Body, verb: &str) -> Result<Call, Refusal> {
    let (access, options): (_, &[&str]) = match (request.head.method.clone().as_str(), verb) {
        ("GET", "read") => (Access::Read, &[]),
        ("GET", "list") => (Access::List, &["pattern", "recursive"]),
        ("PUT", "write") => (Access::Write, &["mkdirParents", "mode"]),
        ("DELETE", "delete") => (Access::Delete, &["asRoot", "recursive"]),
        ("POST", "rename" | "copy" | "chmod" | "chown") => return change(request, body, verb).await,
        _ => return Err(request.unknown_route()),
    };
    let mut request = request.with_query(&[&["path", "workingDir"], options].concat())?;
    let base = absolute(request.query.get("workingDir"))?;
    request.query.0.insert("workingDir".into(), base.clone());
    let path = request.query.get("path").ok_or_else(|| Refusal::invalid("the call names no path"))?.to_owned();
    let user = request.query.get("asRoot").map(|_| "root".to_owned());
    let bytes = header(&request.head.headers, "content-length")?.and_then(|length| length.parse().ok());
    let operation = Operation::File { access, path, user, base: Some(base), bytes };
    if access != Access::Write {
        return Ok(request.relayed(operation));
    }
    Ok(Call::new(operation, async move |link| {
        Ok(relay(link.send(request.upload(&*link, "application/octet-stream", body)?).await?, &[]))
    }))
}

async fn change(request: JsonRequest, body: Body, verb: &str) -> Result<Call, Refusal> {
    let (paths, options): (&[_], &[&str]) = match verb {
        "rename" => (&[(Access::Write, "dest"), (Access::Read, "source"), (Access::Delete, "source")], &[]),
        "copy" => (&[(Access::Write, "dest"), (Access::Read, "source")], &["preserveAttrs"]),
        _ => (&[(Access::Write, "path")], &["gid", "mode", "uid"]),
    };
    let names: Vec<_> = paths.iter().map(|(_, name)| *name).collect();
    let mut request = request
        .with_query(&[])?
        .with_body(body, &[&["asRoot", "recursive", "workingDir"], options, &names].concat())
        .await?;
    let (base, user) = (
        absolute(request.text("workingDir")?.as_deref())?,
        request.get_or_default::<bool>("asRoot")?.then(|| "root".to_owned()),
    );
    request.set("workingDir", base.clone());
    let mut operations = Vec::new();
    for (access, name) in paths {
        let (path, user, base) = (request.get_or_default(name)?, user.clone(), Some(base.clone()));
        operations.push(Operation::File { access: *access, path, user, base, bytes: None });
    }
    // Only a command can tell policy that all of a directory is read.
    if verb == "copy" && request.get_or_default("recursive")? {
        let argv = vec![
            "cp".into(),
            "-r".into(),
            "--".into(),
            request.get_or_default("source")?,
            request.get_or_default("dest")?,
        ];
        operations.push(Operation::Exec(Exec { user, cwd: Some(base), ..Exec::new(Command::Argv(argv)) }));
    }
    Ok(request.relayed(operations))
}

fn absolute(directory: Option<&str>) -> Result<String, Refusal> {
    match directory.unwrap_or("/") {
        directory if directory.starts_with('/') => Ok(directory.to_owned()),
        _ => Err(Refusal::invalid("the working directory has to be absolute")),
    }
}
