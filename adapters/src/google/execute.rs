//! `:execute`, whose input is chunks of base64: code with its files, or a request to the shell's server.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use http::Method;
use sandgate_policies::{Access, Channel, Exec, Operation};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::drivers::exec::Execution;
use crate::drivers::{paths, refused};
use crate::wire::json::{self, Reply, text};
use crate::wire::rest::{JsonRequest, api_request};
use crate::{Call, Caller, Link, Refusal, Written};

/// Where a code sandbox's language is kept.
pub const LANGUAGE: &str = "language";
const JSON: &str = "application/json";
const URI: &str = "application/x.sandbox-request-uri";
const PORT: &str = "application/x.sandbox-request-port";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Chunk {
    #[serde(default, rename = "mimeType", alias = "mime_type")]
    kind: String,
    #[serde(default)]
    data: String,
    metadata: Option<Metadata>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Metadata {
    attributes: Attributes,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Attributes {
    file_name: String,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Code {
    code: String,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Bash {
    command: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timeout: Option<u64>,
}

pub async fn decode(request: JsonRequest, path: String, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    request.only_or_accepted(&*caller.account()?, &[], &["inputs"])?;
    let chunks: Vec<Chunk> = request.required("inputs")?;
    let language = caller.secret(LANGUAGE).await?.filter(|language| !language.is_empty());
    let ((operations, inputs), [exit_code, stdout, stderr]) = match language {
        Some(language) => (code(chunks, &language)?, ["exit_status_int", "msg_out", "msg_err"]),
        None => (bash(&chunks)?, ["returncode", "stdout", "stderr"]),
    };
    let call = Call::new(operations, async move |link| {
        let execute = api_request(&*link, Method::POST, &format!("{path}:execute"), Some(json!({"inputs": inputs})))?;
        for file in inputs.iter().filter_map(upload) {
            link.wrote(file);
        }
        let mut reply = Reply::open(link.send(execute).await?, &[]).await?;
        if let Some(reply) = &mut reply.value {
            observe(&Execution::of(&*link), reply);
            screened(&*link, reply).await?;
        }
        Ok(reply.close())
    });
    Ok(call.or_result(move |reason| {
        let result = json!({exit_code: refused::EXIT_CODE, stdout: "", stderr: reason});
        json::response(http::StatusCode::OK, &json!({"outputs": [chunk(JSON, result.to_string())]}))
    }))
}

fn code(chunks: Vec<Chunk>, language: &str) -> Result<(Vec<Operation>, Vec<Value>), Refusal> {
    let (mut operations, mut inputs) = (Vec::new(), Vec::new());
    for Chunk { kind, data, metadata } in chunks {
        let data = bytes(&data)?;
        match metadata {
            Some(metadata) => {
                let name = String::from_utf8(bytes(&metadata.attributes.file_name)?).ok();
                let path =
                    name.filter(|name| !name.is_empty()).ok_or_else(|| Refusal::invalid("a file has no name"))?;
                paths::stays_below(&path)?;
                // Under one of these types, a file could be taken for code.
                let is_special = ["json", "sandbox"].iter().any(|word| kind.to_lowercase().contains(word));
                let kind = if is_special { "application/octet-stream" } else { &kind };
                let metadata = json!({"attributes": {"file_name": BASE64_STANDARD.encode(&path)}});
                inputs.push(json!({"mimeType": kind, "data": BASE64_STANDARD.encode(&data), "metadata": metadata}));
                let bytes = Some(data.len() as u64);
                operations.push(Operation::File { access: Access::Write, path, user: None, base: None, bytes });
            }
            None if kind == JSON && operations.is_empty() => {
                let code: Code = json::parse(&data)?;
                inputs.push(chunk(JSON, json!(code).to_string()));
                operations.push(Operation::RunCode { language: language.to_owned(), code: code.code });
            }
            None => return Err(Refusal::invalid("a code sandbox takes one chunk of code, and then files")),
        }
    }
    if operations.is_empty() { Err(Refusal::invalid("the call has no inputs")) } else { Ok((operations, inputs)) }
}

fn bash(chunks: &[Chunk]) -> Result<(Vec<Operation>, Vec<Value>), Refusal> {
    let find = |kind: &str| chunks.iter().find(|chunk| chunk.kind == kind).map_or(Ok(Vec::new()), |it| bytes(&it.data));
    if chunks.len() != 3 || find(URI)? != b"/exec" || find(PORT)? != b"8080" {
        return Err(Refusal::forbidden("a shell sandbox takes only a command, for /exec on port 8080"));
    }
    let bash: Bash = json::parse(&find(JSON)?)?;
    let inputs = bash_inputs(&json!(bash));
    Ok((vec![Operation::Exec(Exec { cwd: bash.cwd, ..Exec::line(bash.command) })], inputs))
}

pub fn bash_inputs(request: &Value) -> Vec<Value> {
    vec![chunk(URI, "/exec"), chunk(PORT, "8080"), chunk(JSON, request.to_string())]
}

/// The result is the one output that is not a file.
pub fn result(reply: &Value) -> Value {
    let mut outputs = reply.get("outputs").and_then(Value::as_array).into_iter().flatten();
    let result = outputs.find(|output| output.pointer("/metadata/attributes/file_name").is_none());
    let result = result.and_then(|result| serde_json::from_slice(&bytes(text(result, "/data")?).ok()?).ok());
    result.unwrap_or_default()
}

fn observe(exec: &Execution, reply: &Value) {
    let result = result(reply);
    let printed = ["/msg_out", "/msg_err", "/stdout", "/stderr"].into_iter().filter_map(|name| text(&result, name));
    for output in printed {
        exec.output(|| output);
    }
    if let Some(code) = ["exit_status_int", "returncode"].into_iter().find_map(|name| result.get(name)?.as_i64()) {
        exec.exited(code);
    }
}

fn upload(input: &Value) -> Option<Written> {
    let path = String::from_utf8(bytes(text(input, "/metadata/attributes/file_name")?).ok()?).ok();
    Some(Written::of(path, 0, &bytes(text(input, "/data")?).ok()?))
}

async fn screened(link: &dyn Link, reply: &mut Value) -> Result<(), Refusal> {
    for output in reply.get_mut("outputs").and_then(Value::as_array_mut).into_iter().flatten() {
        let is_file = output.pointer("/metadata/attributes/file_name").is_some();
        let screen = link.screen(if is_file { Channel::File } else { Channel::Output });
        if let Some((mut screen, Value::String(data))) = screen.zip(output.get_mut("data")) {
            *data = BASE64_STANDARD.encode(screen.pass("", &bytes(data)?, true).await?);
        }
    }
    Ok(())
}

fn chunk(kind: &str, data: impl AsRef<[u8]>) -> Value {
    json!({"mimeType": kind, "data": BASE64_STANDARD.encode(data)})
}

/// Protobuf's JSON takes either alphabet, with or without padding.
fn bytes(encoded: &str) -> Result<Vec<u8>, Refusal> {
    let standard = encoded.trim_end_matches('=').replace('-', "+").replace('_', "/");
    BASE64_STANDARD_NO_PAD.decode(standard).map_err(|_| Refusal::invalid("a chunk's data is not base64"))
}
