//! One connection to Pitcher: requests, replies and notifications in MessagePack.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rmpv::Value as Packed;
use sandgate_policies::{Access, Channel, Command, Exec, Operation};
use serde_json::Value;

use super::HOME;
use crate::drivers::exec::Execution;
use crate::drivers::screen::{Piece, text_of};
use crate::drivers::{paths, refused};
use crate::wire::json::{Object, text};
use crate::wire::socket::{Message, Script, Verdict, Watcher};
use crate::{Input, Intent, Link, Refusal, Written, manage};

/// The most requests and commands that one connection may have under way.
const OPEN_LIMIT: usize = 4096;
const DEPTH_LIMIT: usize = 64;

#[derive(Clone, Default)]
pub struct Pitcher(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// Requests with no reply yet, each with its link if it starts a command.
    asked: HashMap<u64, Option<Arc<dyn Link>>>,
    /// Commands that run, by their shell's id.
    shells: HashMap<String, Execution>,
    /// The output of each refused command that the SDK has yet to listen to.
    refused: HashMap<String, String>,
}

impl Script for Pitcher {
    async fn decide(&mut self, link: &dyn Link, message: &Message) -> Verdict {
        // The SDK's heartbeat.
        if message.is_empty() {
            return Verdict::Send(None, message.clone());
        }
        let request = unpack(message).and_then(|packed| to_json(&packed)).unwrap_or_default();
        let Some((id, method)) = request.get("id").and_then(Value::as_u64).zip(text(&request, "/method")) else {
            return Verdict::Close(Vec::new(), Refusal::invalid("a message is not a request that can be read"));
        };
        // A reply is matched to its command by this id.
        if !self.0.lock().is_free(id) {
            return Verdict::Close(Vec::new(), Refusal::invalid("a request's id is in use, or too many are under way"));
        }
        let reply = |result| pack(&map([("id", id.into()), ("method", method.into()), ("result", result)]));
        let shell = text(&request, "/params/shellId").unwrap_or_default();
        // The SDK names or opens a command's shell once it listens to it.
        if let Some(output) = self.0.lock().refused.remove(shell) {
            let tell = |method: &str, field| {
                pack(&map([("method", method.into()), ("params", map([("shellId", shell.into()), field]))]))
            };
            let exit = tell("shell/exit", ("exitCode", refused::EXIT_CODE.into()));
            return Verdict::AnswerAll(vec![reply(running(shell)), tell("shell/out", ("out", output.into())), exit]);
        }
        let admitted = async {
            match intent(method, request.get("params").unwrap_or(&Value::Null)) {
                Ok(Some(intent)) => link.admit(intent).await.map(Some),
                Ok(None) => Ok(None),
                Err(refusal) => Err(link.refuse(method, refusal).await),
            }
        };
        match admitted.await {
            Ok(part) => {
                if let Some((part, packed)) = part.as_ref().filter(|_| method == "fs/writeFile").zip(unpack(message)) {
                    part.wrote(Written::of(
                        None,
                        0,
                        at(&packed, &["params", "content"]).as_slice().unwrap_or_default(),
                    ));
                }
                self.0.lock().asked.insert(id, part.clone().filter(|_| method == "shell/create"));
                Verdict::Send(part, message.clone())
            }
            Err(refusal) => {
                if let Some(output) = refused::as_result(link, &refusal).filter(|_| method == "shell/create") {
                    let shell = refused::new_id();
                    self.0.lock().refused.insert(shell.clone(), output);
                    return Verdict::Answer(reply(running(&shell)));
                }
                let error = map([("code", 0.into()), ("message", refusal.for_agent().into())]);
                Verdict::Answer(pack(&map([("id", id.into()), ("method", method.into()), ("error", error)])))
            }
        }
    }
}

impl State {
    fn is_free(&self, id: u64) -> bool {
        !self.asked.contains_key(&id) && self.asked.len() + self.shells.len() + self.refused.len() < OPEN_LIMIT
    }
}

fn running(shell: &str) -> Packed {
    map([("shellId", shell.into()), ("status", "RUNNING".into()), ("buffer", Packed::Array(Vec::new()))])
}

/// `None` for what is part of holding the connection, which has been decided.
fn intent(method: &str, params: &Value) -> Result<Option<Intent>, Refusal> {
    let required = |name: &str| {
        let value = params.get(name).and_then(Value::as_str).map(str::to_owned);
        value.ok_or_else(|| Refusal::invalid(format!("the request has no {name}")))
    };
    let file = |access, name| {
        let path = required(name)?;
        paths::stays_below(&path).map(|()| Operation::File { access, path, user: None, base: None, bytes: None })
    };
    let files = |uses: &[(Access, &'static str)]| {
        uses.iter().map(|(access, name)| file(*access, name)).collect::<Result<Vec<_>, Refusal>>()
    };
    let opaque = |what: &str| vec![Operation::Exec(Exec::new(Command::Opaque(what.to_owned())))];
    let operations = match method {
        "client/join" | "setup/get" | "fs/unwatch" | "shell/rename" => return Ok(None),
        "shell/create" => {
            let known = ["command", "size", "type", "isSystemShell", "cwd"];
            if let Some(name) =
                params.as_object().into_iter().flat_map(Object::keys).find(|name| !known.contains(&name.as_str()))
            {
                return Err(Refusal::invalid(format!("the field {name:.50} is unknown to this gateway")));
            }
            let cwd = if params.get("cwd").is_some() { required("cwd")? } else { HOME.to_owned() };
            // Every command gets a terminal.
            vec![Operation::Exec(Exec { cwd: Some(cwd), interactive: true, ..Exec::line(required("command")?) })]
        }
        "shell/in" => {
            return Ok(Some(
                Input { process: required("shellId")?, data: required("input")?.into(), eof: false }.into(),
            ));
        }
        "shell/restart" => opaque("a shell's command, run again"),
        "task/run" | "setup/init" => opaque("a command from the sandbox's tasks.json"),
        "shell/terminate" | "task/stop" => vec![manage("signal")],
        "shell/list" | "shell/open" | "port/list" | "task/list" => vec![Operation::Inspect],
        "fs/readFile" => files(&[(Access::Read, "path")])?,
        "fs/writeFile" | "fs/mkdir" => files(&[(Access::Write, "path")])?,
        "fs/readdir" | "fs/stat" | "fs/watch" => files(&[(Access::List, "path")])?,
        "fs/remove" => files(&[(Access::Delete, "path")])?,
        "fs/copy" => files(&[(Access::Write, "to"), (Access::Read, "from")])?,
        "fs/rename" => files(&[(Access::Write, "to"), (Access::Read, "from"), (Access::Delete, "from")])?,
        "fs/download" => return Err(Refusal::forbidden("a download's URL leads around the gateway; read the files")),
        _ => return Err(Refusal::forbidden(format!("this gateway does not know the method {method:.50}"))),
    };
    Ok(Some(operations.into()))
}

impl Watcher for Pitcher {
    /// Takes the token out of the reply to `client/join`. The SDK never sends it back.
    fn split(&mut self, message: Message) -> Result<Vec<Message>, Refusal> {
        let Some(Packed::Map(mut fields)) = unpack(&message) else { return Ok(vec![message]) };
        let result = fields.iter_mut().find(|(name, _)| name.as_str() == Some("result"));
        let Some((_, Packed::Map(result))) = result else { return Ok(vec![message]) };
        let Some(token) = result.iter().position(|(name, _)| name.as_str() == Some("reconnectToken")) else {
            return Ok(vec![message]);
        };
        result.remove(token);
        Ok(vec![pack(&Packed::Map(fields))])
    }

    fn piece(&self, message: &Message) -> Piece<Message> {
        let Some(packed) = unpack(message) else { return Piece::Other };
        let shell = at(&packed, &["params", "shellId"]).as_str().unwrap_or_default().to_owned();
        let (result, method) =
            (at(&packed, &["result"]).clone(), at(&packed, &["method"]).as_str().unwrap_or_default().to_owned());
        let out = at(&packed, &["params", "out"]).as_slice().unwrap_or_default().to_vec();
        let with = move |outer: &str, inner: &str, value| {
            pack(&replaced(&packed, outer, replaced(at(&packed, &[outer]), inner, value)))
        };
        match (method.as_str(), at(&result, &["content"]).as_slice(), at(&result, &["buffer"]).as_array()) {
            ("shell/out", ..) => Piece::output(shell, out, move |out| with("params", "out", text_of(out).into())),
            ("shell/exit" | "shell/terminate", ..) => Piece::End(shell),
            (_, Some(content), _) => {
                let wrap = Box::new(move |content: Vec<u8>| with("result", "content", content.into()));
                Piece::Whole { channel: Channel::File, bytes: content.into(), wrap }
            }
            // What a shell has printed so far.
            (_, _, Some(buffer)) => {
                let parts = buffer.iter().map(|part| part.as_slice().unwrap_or_default().into()).collect();
                Piece::joined(Channel::Output, parts, move |parts| {
                    with("result", "buffer", parts.into_iter().map(text_of).collect())
                })
            }
            _ => Piece::Other,
        }
    }

    async fn see(&mut self, _: &Arc<dyn Link>, message: &Message) -> Result<Option<Message>, Refusal> {
        let said = unpack(message).and_then(|packed| to_json(&packed)).unwrap_or_default();
        let starting = said.get("id").and_then(Value::as_u64).and_then(|id| self.0.lock().asked.remove(&id));
        match (starting.flatten(), text(&said, "/result/shellId")) {
            (Some(part), Some(shell)) => {
                let exec = Execution::of(&*part);
                exec.started(shell, true).await?;
                self.0.lock().shells.insert(shell.to_owned(), exec);
            }
            (Some(part), None) => part.failed(&Refusal::failed("the sandbox did not start the command")),
            _ => {}
        }
        let (shells, shell) = (&mut self.0.lock().shells, text(&said, "/params/shellId").unwrap_or_default());
        match text(&said, "/method") {
            Some("shell/out") => {
                let output = text(&said, "/params/out").unwrap_or_default();
                if let Some(exec) = shells.get(shell) {
                    exec.output(|| output);
                }
            }
            Some("shell/exit" | "shell/terminate") => {
                let ended = shells.remove(shell).zip(said.pointer("/params/exitCode").and_then(Value::as_i64));
                if let Some((exec, code)) = ended {
                    exec.exited(code);
                }
            }
            _ => {}
        }
        Ok(None)
    }
}

/// A map with another value in one field.
fn replaced(map: &Packed, name: &str, value: Packed) -> Packed {
    let others = map.as_map().into_iter().flatten().filter(|(key, _)| key.as_str() != Some(name)).cloned();
    Packed::Map(others.chain([(name.into(), value)]).collect())
}

/// The value at these names, or nil.
fn at<'a>(value: &'a Packed, names: &[&str]) -> &'a Packed {
    let field =
        |map: &'a Packed, name: &&str| Some(&map.as_map()?.iter().find(|(key, _)| key.as_str() == Some(name))?.1);
    names.iter().try_fold(value, field).unwrap_or(&Packed::Nil)
}

/// Exactly one value.
pub fn unpack(message: &Message) -> Option<Packed> {
    let Message::Binary(bytes) = message else { return None };
    let mut rest = bytes.as_ref();
    rmpv::decode::read_value_with_max_depth(&mut rest, DEPTH_LIMIT).ok().filter(|_| rest.is_empty())
}

pub fn pack(value: &Packed) -> Message {
    let mut bytes = Vec::new();
    let _ = rmpv::encode::write_value(&mut bytes, value);
    Message::binary(bytes)
}

pub fn map<const N: usize>(fields: [(&str, Packed); N]) -> Packed {
    Packed::Map(fields.into_iter().map(|(name, value)| (name.into(), value)).collect())
}

/// With null for whatever is not JSON. `None` if another reader could take it differently.
fn to_json(value: &Packed) -> Option<Value> {
    Some(match value {
        Packed::Boolean(value) => (*value).into(),
        Packed::Integer(number) => number.as_i64().into(),
        Packed::String(text) => text.as_str()?.into(),
        Packed::Array(list) => list.iter().map(to_json).collect::<Option<_>>()?,
        Packed::Map(fields) => {
            let object: Object = fields
                .iter()
                .map(|(name, value)| Some((name.as_str()?.to_owned(), to_json(value)?)))
                .collect::<Option<_>>()?;
            (object.len() == fields.len() && !object.contains_key("__proto__")).then_some(object)?.into()
        }
        _ => Value::Null,
    })
}
