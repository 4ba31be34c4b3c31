//! Hijacked connections: after `Upgrade: tcp`, input goes one way and output the other, with no HTTP around them.

use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http::StatusCode;
use http::request::Parts;
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use sandgate_policies::Operation;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, ReadHalf, WriteHalf};
use tokio::sync::Mutex;

use super::execs::ExecId;
use super::screened;
use crate::drivers::exec::Execution;
use crate::drivers::screen::{Piece, Screening};
use crate::wire::rest::JsonRequest;
use crate::wire::socket::{Unsent, broke_off};
use crate::wire::{CONTROL_LIMIT, Response, chunks, empty, header, raw_upgrade, relay, streamed, typed};
use crate::{Call, Input, Link, Refusal};

const HEADER: usize = 8;
const STDERR: u8 = 2;
const READ_AT_ONCE: usize = 256 << 10;
/// The Python SDK loses output that arrives together with the reply's head.
const PYTHON_PAUSE: Duration = Duration::from_millis(25);
/// How long the agent gets to close its side, so that it reads all that came before.
const LINGER: Duration = Duration::from_secs(5);

type Io = TokioIo<Upgraded>;

/// What a stream is joined to.
#[derive(Default)]
struct Process {
    /// `None` is a container's own process.
    exec: Option<ExecId>,
    takes_input: bool,
    has_terminal: bool,
    /// Its output comes in frames, each of which says whether it is stdout or stderr.
    is_framed: bool,
}

struct Hijack {
    upgrade: OnUpgrade,
    pause: Duration,
}

/// A container's own process starts afresh whenever the container does, so its input could not be followed.
pub fn attach(request: JsonRequest) -> Result<Call, Refusal> {
    let mut request = request.with_query(&["logs", "stream", "stdin", "stdout", "stderr", "detachKeys"])?;
    request.query.0.remove("detachKeys");
    if request.query.0.remove("stdin").is_some_and(|stdin| !["", "0", "false"].contains(&stdin.to_lowercase().as_str()))
    {
        return Err(Refusal::forbidden(
            "input to a container's own process is not governed; start it detached, and use exec",
        ));
    }
    let hijack = Hijack::of(&request.head)?;
    let call = Call::new(Operation::Inspect, async move |link| open(link, request, hijack, Process::default()).await);
    Ok(screened::body(call))
}

pub fn start(request: JsonRequest, id: ExecId) -> Result<Call, Refusal> {
    let (hijack, is_framed) = (Hijack::of(&request.head)?, !request.get_or_default::<bool>("Tty")?);
    Ok(screened::body(Call::new(Operation::Inspect, async move |link| {
        let exec = id.look(&*link).await?;
        let is = |pointer| exec.pointer(pointer) == Some(&Value::Bool(true));
        let process = Process {
            exec: Some(id),
            takes_input: is("/OpenStdin"),
            has_terminal: is("/ProcessConfig/tty"),
            is_framed,
        };
        open(link, request, hijack, process).await
    })))
}

/// The output of an exec that was refused.
pub fn replay(request: &JsonRequest, stderr: String) -> Result<Call, Refusal> {
    let is_framed = !request.get_or_default::<bool>("Tty")?;
    let output = if request.get_or_default("Detach")? { Vec::new() } else { as_stderr(&stderr, is_framed) };
    let kind =
        if is_framed { "application/vnd.docker.multiplexed-stream" } else { "application/vnd.docker.raw-stream" };
    let Some(hijack) = Hijack::of(&request.head)? else { return Ok(Call::answered(typed(kind, output))) };
    Ok(Call::new(Operation::Inspect, async move |_| {
        tokio::spawn(tokio::time::timeout(LINGER, async move {
            let mut agent = TokioIo::new(hijack.upgrade.await.map_err(std::io::Error::other)?);
            tokio::time::sleep(hijack.pause).await;
            agent.write_all(&output).await?;
            agent.shutdown().await?;
            tokio::io::copy(&mut agent, &mut tokio::io::sink()).await
        }));
        let mut response = typed(kind, "");
        *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
        response.headers_mut().extend(raw_upgrade());
        Ok(response)
    }))
}

/// Text for a process's stderr, or its screen.
fn as_stderr(text: &str, is_framed: bool) -> Vec<u8> {
    match is_framed {
        true => [&[STDERR, 0, 0, 0], &(text.len() as u32).to_be_bytes(), text.as_bytes()].concat(),
        false => text.replace('\n', "\r\n").into(),
    }
}

impl Hijack {
    fn of(head: &Parts) -> Result<Option<Self>, Refusal> {
        let is_python = header(&head.headers, "user-agent")?.is_some_and(|name| name.starts_with("docker-sdk-python"));
        let pause = if is_python { PYTHON_PAUSE } else { Duration::ZERO };
        let is_asked = header(&head.headers, "upgrade")?.is_some_and(|name| name.eq_ignore_ascii_case("tcp"));
        Ok(head
            .extensions
            .get::<OnUpgrade>()
            .filter(|_| is_asked)
            .map(|upgrade| Self { upgrade: upgrade.clone(), pause }))
    }
}

async fn open(
    link: Arc<dyn Link>,
    request: JsonRequest,
    hijack: Option<Hijack>,
    process: Process,
) -> Result<Response, Refusal> {
    let mut upstream = request.to_upstream(&*link)?;
    if hijack.is_some() {
        upstream.headers_mut().extend(raw_upgrade());
    }
    let mut reply = link.send(upstream).await?;
    let Some(hijack) = hijack.filter(|_| reply.status() == StatusCode::SWITCHING_PROTOCOLS) else {
        // With no upgrade there is only output, as an ordinary body.
        let end = stream::once(async move { process.report_end(&*link).await }).filter_map(async |()| None);
        return Ok(relay(reply, &[]).map(|body| streamed(chunks(body).chain(end))));
    };
    let engine = hyper::upgrade::on(&mut reply);
    tokio::spawn(async move {
        let Ok((agent, engine)) = tokio::try_join!(hijack.upgrade, engine) else { return link.failed(&broke_off()) };
        join(link, TokioIo::new(agent), TokioIo::new(engine), process, hijack.pause).await;
    });
    let mut response = relay(reply, &[]).map(|_| empty());
    response.headers_mut().extend(raw_upgrade());
    Ok(response)
}

async fn join(link: Arc<dyn Link>, agent: Io, engine: Io, process: Process, pause: Duration) {
    let ((mut from_agent, to_agent), (from_engine, to_engine)) = (tokio::io::split(agent), tokio::io::split(engine));
    let joined = Joined { link, process, to_agent: Mutex::new(to_agent) };
    let inward = async {
        tokio::time::sleep(pause).await;
        joined.inward(&mut from_agent, to_engine).await?;
        tokio::io::copy(&mut from_agent, &mut tokio::io::sink()).await.map_err(|_| broke_off())?;
        std::future::pending().await
    };
    let outward = async {
        tokio::time::sleep(pause).await;
        joined.outward(BufReader::new(from_engine)).await
    };
    let ending = tokio::select! {
        ending = inward => ending,
        ending = outward => ending,
        refusal = joined.link.cut() => Err(refusal),
    };
    let Joined { link, process, to_agent } = joined;
    match ending {
        Ok(()) => process.report_end(&*link).await,
        Err(refusal) => link.failed(&refusal),
    }
    drop(link);
    let closing = async {
        to_agent.into_inner().shutdown().await?;
        tokio::io::copy(&mut from_agent, &mut tokio::io::sink()).await
    };
    let _ = tokio::time::timeout(LINGER, closing).await;
}

impl Process {
    async fn report_end(&self, link: &dyn Link) {
        if let Some(id) = &self.exec {
            let _ = id.look(link).await;
        }
    }
}

struct Joined {
    link: Arc<dyn Link>,
    process: Process,
    to_agent: Mutex<WriteHalf<Io>>,
}

impl Joined {
    /// A terminal lives on after a refusal. A pipe ends there, since the rest of a script may depend on what was refused.
    async fn inward(&self, from_agent: &mut ReadHalf<Io>, mut to_engine: WriteHalf<Io>) -> Result<(), Refusal> {
        let Some(id) = self.process.exec.as_ref().filter(|_| self.process.takes_input) else { return Ok(()) };
        loop {
            let mut data = BytesMut::with_capacity(READ_AT_ONCE);
            if from_agent.read_buf(&mut data).await.map_err(|_| broke_off())? == 0 {
                break;
            }
            let data = data.freeze();
            self.link.moved(data.len() as u64, 0);
            // Hanging up closes a pipe, which cannot be refused. So each input is decided as if it were the last.
            let input = Input { process: id.exec.clone(), data: data.clone(), eof: !self.process.has_terminal };
            match self.link.admit(input.into()).await {
                Ok(part) => {
                    let mut unsent = Unsent(Some(part));
                    // A process may end without reading its input, and its output still has to arrive.
                    if to_engine.write_all(&data).await.and(to_engine.flush().await).is_err() {
                        return Ok(());
                    }
                    unsent.0 = None;
                }
                Err(refusal) if self.process.has_terminal => self.say(&format!("\n{}\n", refusal.for_agent())).await?,
                Err(refusal) => {
                    self.say(&format!("{}\n", refusal.for_agent())).await?;
                    break;
                }
            }
        }
        let _ = to_engine.shutdown().await;
        Ok(())
    }

    async fn outward(&self, mut from_engine: BufReader<ReadHalf<Io>>) -> Result<(), Refusal> {
        let exec = self.process.exec.as_ref().and_then(|id| Execution::pending(&*self.link, &id.exec));
        let mut screening = Screening::of(&*self.link);
        loop {
            let output = self.next(&mut from_engine).await.map_err(|_| broke_off())?;
            if let Some(exec) = &exec {
                let start = if self.process.is_framed { HEADER } else { 0 };
                exec.output(|| output.get(start..).unwrap_or_default().to_vec());
                self.say(&exec.notices().unwrap_or_default()).await?;
            }
            self.link.moved(0, output.len() as u64);
            match &mut screening {
                Some(screening) => self.tell_screened(screening, output.clone()).await?,
                None if output.is_empty() => {}
                None => self.tell(&output).await?,
            }
            if output.is_empty() {
                return Ok(());
            }
        }
    }

    async fn tell_screened(&self, screening: &mut Screening<Bytes>, output: Bytes) -> Result<(), Refusal> {
        let piece = if output.is_empty() {
            Piece::End(String::new())
        } else {
            screened::piece(&output, self.process.is_framed)
        };
        match screening.relay(output, piece).await {
            Ok(parts) => self.tell(&parts.concat()).await,
            Err(refusal) => self.say(&format!("\n{}\n", refusal.for_agent())).await.and(Err(refusal)),
        }
    }

    /// One whole frame, so that the gateway's own words can go between any two. Empty at the end.
    async fn next(&self, from_engine: &mut BufReader<ReadHalf<Io>>) -> std::io::Result<Bytes> {
        let mut length = from_engine.fill_buf().await?.len();
        let mut output = Vec::new();
        if self.process.is_framed && length > 0 {
            let header = from_engine.read_u64().await?;
            length = header as u32 as usize;
            output.put_u64(header);
        }
        if length > CONTROL_LIMIT || from_engine.take(length as u64).read_to_end(&mut output).await? < length {
            return Err(std::io::ErrorKind::InvalidData.into());
        }
        Ok(output.into())
    }

    async fn say(&self, text: &str) -> Result<(), Refusal> {
        if text.is_empty() { Ok(()) } else { self.tell(&as_stderr(text, self.process.is_framed)).await }
    }

    async fn tell(&self, bytes: &[u8]) -> Result<(), Refusal> {
        let mut to_agent = self.to_agent.lock().await;
        to_agent.write_all(bytes).await.and(to_agent.flush().await).map_err(|_| broke_off())
    }
}
