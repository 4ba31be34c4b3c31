//! One connection to a sandbox's agent. Each command and each use of a path is decided, and written anew.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::BytesMut;
use cbor4ii::core::Value as Cbor;
use parking_lot::Mutex;
use sandgate_policies::{Access, Channel, Exec, Operation};
use serde::Deserialize;
use serde_json::Value;

use super::frame::{self, FIRST, Frame, LAST};
use crate::drivers::exec::{self, Execution, Launch};
use crate::drivers::screen::Piece;
use crate::drivers::{paths, refused};
use crate::wire::json::{convert, text};
use crate::wire::socket::{Message, Script, Verdict, Watcher};
use crate::wire::variables;
use crate::{Input, Link, Refusal, Written, manage};

/// The most requests and open files that one connection may have at once.
const OPEN_LIMIT: usize = 4096;

#[derive(Clone, Default)]
pub struct Guest(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    from_agent: BytesMut,
    from_guest: BytesMut,
    is_greeted: bool,
    requests: HashMap<u32, Open>,
    /// The path of each file that this connection has opened, and the call that did, by its handle.
    files: HashMap<u64, (String, Arc<dyn Link>)>,
    /// What each request to write has sent, and the call that opened the file.
    uploads: HashMap<u32, (Written, Arc<dyn Link>)>,
}

#[derive(Clone)]
enum Open {
    Exec {
        link: Arc<dyn Link>,
        has_had_input: bool,
    },
    /// With the path, if it opens one.
    File {
        link: Option<Arc<dyn Link>>,
        path: Option<String>,
    },
}

#[derive(Deserialize)]
struct Start {
    cmd: String,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    env: Vec<String>,
    cwd: Option<String>,
    user: Option<String>,
    #[serde(default)]
    tty: bool,
}

impl Script for Guest {
    fn split(&mut self, message: Message) -> Result<Vec<Message>, Refusal> {
        let held = &mut self.0.lock().from_agent;
        held.extend_from_slice(&message.into_data());
        frame::split(held)
    }

    async fn decide(&mut self, link: &dyn Link, message: &Message) -> Verdict {
        let decided = async { self.decide_frame(link, Frame::read(message)?).await };
        decided.await.unwrap_or_else(|refusal| Verdict::Close(Vec::new(), refusal))
    }
}

impl Guest {
    async fn decide_frame(&self, link: &dyn Link, mut frame: Frame) -> Result<Verdict, Refusal> {
        let (number, payload) = (frame.number, frame.json()?);
        let (open, count) = {
            let state = self.0.lock();
            (state.requests.get(&number).cloned(), state.requests.len() + state.files.len())
        };
        if let Some((upload, _)) = self.0.lock().uploads.get_mut(&number).filter(|_| frame.kind == "fs.data") {
            upload.add(&frame.data().unwrap_or_default());
        }
        let words = |refusal: Refusal| Cbor::Text(refusal.for_agent());
        let answer = |kind, fields: Vec<_>, flags| Verdict::Answer(Frame::new(number, kind, fields).write(flags));
        Ok(match (frame.kind.as_str(), open) {
            ("exec.request" | "fs.request", None) if count >= OPEN_LIMIT => {
                return Err(Refusal::invalid(format!("a connection can have {OPEN_LIMIT} requests and files open")));
            }
            ("exec.request", None) => self.exec(link, &mut frame, payload).await.unwrap_or_else(|refusal| {
                if let Some(reason) = refused::as_result(link, &refusal) {
                    let started = Frame::new(number, "exec.started", [("pid", Cbor::Integer(refused::PID.into()))]);
                    let exited =
                        Frame::new(number, "exec.exited", [("code", Cbor::Integer(refused::EXIT_CODE.into()))]);
                    return Verdict::AnswerAll(vec![started.write(0), stderr(number, reason), exited.write(LAST)]);
                }
                let fields = vec![("kind", Cbor::Text("permission_denied".into())), ("message", words(refusal))];
                answer("exec.failed", fields, LAST)
            }),
            ("fs.request", None) => self.file(link, &mut frame, &payload).await.unwrap_or_else(|refusal| {
                answer("fs.response", vec![("ok", Cbor::Bool(false)), ("error", words(refusal))], LAST)
            }),
            ("exec.stdin", Some(Open::Exec { link: exec, has_had_input })) => {
                frame.keep_only(&["data"]);
                let data = frame.data()?;
                // The SDK ends the input of every command.
                if data.is_empty() && !has_had_input {
                    return Ok(Verdict::Send(None, frame.write(0)));
                }
                if let Some(Open::Exec { has_had_input, .. }) = self.0.lock().requests.get_mut(&number) {
                    *has_had_input = true;
                }
                match link.admit(Input { process: exec.audit_id(), eof: data.is_empty(), data }.into()).await {
                    Ok(part) => Verdict::Send(Some(part), frame.write(0)),
                    Err(refusal) => Verdict::Answer(stderr(number, format!("{}\n", refusal.for_agent()))),
                }
            }
            ("exec.signal", Some(Open::Exec { .. })) => match link.admit(manage("signal").into()).await {
                Ok(part) => Verdict::Send(Some(part), frame.write(0)),
                Err(refusal) => Verdict::Answer(stderr(number, format!("{}\n", refusal.for_agent()))),
            },
            ("exec.resize", Some(Open::Exec { .. }))
            | ("fs.data", Some(Open::File { .. }))
            | ("ping" | "touch", None) => Verdict::Send(None, frame.write(0)),
            // Its request was refused, or has just ended.
            ("exec.stdin" | "exec.signal" | "exec.resize" | "fs.data", None) => Verdict::Ignore,
            (kind, _) => {
                return Err(Refusal::forbidden(format!("this gateway does not take the message {kind:.50} here")));
            }
        })
    }

    async fn exec(&self, link: &dyn Link, frame: &mut Frame, payload: Value) -> Result<Verdict, Refusal> {
        frame.keep_only(&["cmd", "args", "cwd", "user", "tty", "rows", "cols", "rlimits"]);
        let Start { cmd, args, env, cwd, user, tty } = match convert(payload.as_object().cloned().unwrap_or_default()) {
            Ok(start) => start,
            Err(refusal) => return Err(link.refuse(&frame.kind, refusal).await),
        };
        let argv = [vec![cmd], args].concat();
        let env = variables::parse(env);
        // The request does not say whether input will follow.
        let command = match exec::argv(argv.clone()) {
            Ok(command) => command,
            Err(refusal) => return Err(link.refuse(&frame.kind, refusal).await),
        };
        let exec = Exec { command, user, cwd, env: env.clone(), interactive: true };
        let part = link.admit(Operation::Exec(exec).into()).await?;
        let Launch { command: argv, env, exec } = exec::launch(&*part, argv, env);
        exec.started(&part.audit_id(), tty).await.inspect_err(|refusal| part.failed(refusal))?;
        let mut argv = argv.into_iter().map(Cbor::Text);
        frame.set("cmd", argv.next().unwrap_or(Cbor::Null));
        frame.set("args", Cbor::Array(argv.collect()));
        frame.set("env", Cbor::Array(variables::list(env).into_iter().map(Cbor::Text).collect()));
        self.0.lock().requests.insert(frame.number, Open::Exec { link: part.clone(), has_had_input: false });
        Ok(Verdict::Send(Some(part), frame.write(FIRST)))
    }

    async fn file(&self, link: &dyn Link, frame: &mut Frame, payload: &Value) -> Result<Verdict, Refusal> {
        frame.keep_only(&["op"]);
        let (name, op, operations) = match self.read_file_request(payload) {
            Ok(read) => read,
            Err(refusal) => return Err(link.refuse(&frame.kind, refusal).await),
        };
        let handle = op.get("handle").and_then(Value::as_u64);
        let part = if operations.is_empty() { None } else { Some(link.admit(operations.into()).await?) };
        let (mut state, path) =
            (self.0.lock(), text(op, "/path").filter(|_| name.starts_with("Open")).map(str::to_owned));
        if let Some((_, opener)) = handle.filter(|_| name == "Write").and_then(|it| state.files.get(&it).cloned()) {
            let offset = op.get("offset").and_then(Value::as_u64).unwrap_or(0);
            state.uploads.insert(frame.number, (Written::of(None, offset, &[]), opener));
        }
        state.files.retain(|open, _| name != "CloseHandle" || Some(*open) != handle);
        state.requests.insert(frame.number, Open::File { link: part.clone(), path });
        Ok(Verdict::Send(part, frame.write(FIRST)))
    }

    /// The request's name, its fields, and what it does.
    fn read_file_request<'a>(&self, payload: &'a Value) -> Result<(&'a str, &'a Value, Vec<Operation>), Refusal> {
        let only = payload.get("op").and_then(Value::as_object).filter(|op| op.len() == 1);
        let (name, op) =
            only.and_then(|op| op.iter().next()).ok_or_else(|| Refusal::invalid("a file request has no op"))?;
        let handle = op.get("handle").and_then(Value::as_u64);
        let opened = handle.and_then(|handle| Some(self.0.lock().files.get(&handle)?.0.clone()));
        let is = |option: &str| op.pointer(&format!("/options/{option}")) == Some(&Value::Bool(true));
        let uses = match name.as_str() {
            "RealPath" | "Stat" | "List" | "ReadLink" | "OpenDir" => vec![(Access::List, "/path")],
            "SetStat" | "Mkdir" => vec![(Access::Write, "/path")],
            "Remove" | "RemoveDir" => vec![(Access::Delete, "/path")],
            "Symlink" => vec![(Access::Write, "/link_path"), (Access::Read, "/target")],
            "Copy" => vec![(Access::Write, "/dst"), (Access::Read, "/src")],
            "Rename" => vec![(Access::Write, "/dst"), (Access::Read, "/src"), (Access::Delete, "/src")],
            "OpenFile" if !["write", "append", "create", "truncate", "create_new"].into_iter().any(is) => {
                vec![(Access::Read, "/path")]
            }
            "OpenFile" => {
                [(Access::Write, "/path")].into_iter().chain(is("read").then_some((Access::Read, "/path"))).collect()
            }
            // Opening the file decided these.
            "Read" | "Write" | "ReadDir" | "FStat" | "CloseHandle" if opened.is_some() => Vec::new(),
            "FSetStat" if opened.is_some() => vec![(Access::Write, "")],
            _ => {
                return Err(Refusal::forbidden(format!(
                    "the file request {name:.50}, or its handle, is unknown to this gateway"
                )));
            }
        };
        let operation = |(access, place): (Access, &str)| {
            let path = if place.is_empty() { opened.as_deref() } else { text(op, place) };
            let path = path.ok_or_else(|| Refusal::invalid("a file request has no path"))?.to_owned();
            if place != "/target" {
                paths::stays_below(&path)?;
            }
            // A link's target starts where the link is.
            let parent = text(op, "/link_path").filter(|_| place == "/target").and_then(|link| link.rsplit_once('/'));
            let base = Some(format!("/{}", parent.unwrap_or_default().0));
            Ok(Operation::File { access, path, user: None, base, bytes: None })
        };
        Ok((name, op, uses.into_iter().map(operation).collect::<Result<_, Refusal>>()?))
    }
}

impl Watcher for Guest {
    /// The stream starts with the range of numbers for this connection, and a frame that says what the guest can do.
    fn split(&mut self, message: Message) -> Result<Vec<Message>, Refusal> {
        let state = &mut *self.0.lock();
        state.from_guest.extend_from_slice(&message.into_data());
        if state.is_greeted {
            return frame::split(&mut state.from_guest);
        }
        let Some((range, rest)) = state.from_guest.split_at_checked(8) else { return Ok(Vec::new()) };
        let (range, mut rest) = (Message::binary(range.to_vec()), BytesMut::from(rest));
        let mut frames = frame::split(&mut rest)?;
        let Some(first) = frames.first_mut() else { return Ok(frames) };
        let mut ready = Frame::read(first)?;
        ready.keep_only(&["boot_time_ns", "init_time_ns", "ready_time_ns", "agent_version"]);
        *first = Message::binary([range.into_data(), ready.write(0).into_data()].concat());
        (state.from_guest, state.is_greeted) = (rest, true);
        Ok(frames)
    }

    fn piece(&self, message: &Message) -> Piece<Message> {
        let Ok(frame) = Frame::read(message) else { return Piece::Other };
        let channel = match frame.kind.as_str() {
            "exec.stdout" | "exec.stderr" => Channel::Output,
            "fs.data" => Channel::File,
            _ => return Piece::End(format!("{} ", frame.number)),
        };
        let (stream, bytes) = (format!("{} {}", frame.number, frame.kind), frame.data().unwrap_or_default().into());
        let wrap = Box::new(move |bytes| {
            let mut next = frame.followed_by(frame.number, &frame.kind, &serde_json::json!({}));
            next.set("data", Cbor::Bytes(bytes));
            next.write(0)
        });
        Piece::Part { channel, stream, bytes, wrap }
    }

    async fn see(&mut self, _: &Arc<dyn Link>, message: &Message) -> Result<Option<Message>, Refusal> {
        let Ok(frame) = Frame::read(message) else { return Ok(None) };
        let mut state = self.0.lock();
        let is_last = matches!(frame.kind.as_str(), "exec.exited" | "exec.failed" | "fs.response" | "error");
        if let Some((upload, opener)) = is_last.then(|| state.uploads.remove(&frame.number)).flatten() {
            opener.wrote(upload);
        }
        let open =
            if is_last { state.requests.remove(&frame.number) } else { state.requests.get(&frame.number).cloned() };
        let payload = frame.json().unwrap_or_default();
        let failure = ["/message", "/error"].into_iter().find_map(|name| text(&payload, name)).filter(|_| is_last);
        match open {
            Some(Open::Exec { link, .. }) => {
                let exec = Execution::of(&*link);
                exec.output(|| frame.data().unwrap_or_default());
                let notices = match payload.get("code").and_then(Value::as_i64) {
                    Some(code) => exec.finish(code),
                    None => exec.notices(),
                };
                if let Some(cause) = failure {
                    link.failed(&Refusal::failed(format!("{cause:.500}")));
                }
                return Ok(notices.map(|notices| stderr(frame.number, notices)));
            }
            Some(Open::File { link, path }) => {
                state.files.extend(payload.pointer("/data/Handle").and_then(Value::as_u64).zip(path.zip(link.clone())));
                if let Some((link, cause)) = link.zip(failure) {
                    link.failed(&Refusal::failed(format!("{cause:.500}")));
                }
            }
            None => {}
        }
        Ok(None)
    }
}

fn stderr(number: u32, text: String) -> Message {
    Frame::new(number, "exec.stderr", [("data", Cbor::Bytes(text.into()))]).write(0)
}
