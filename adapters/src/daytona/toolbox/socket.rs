//! The toolbox's WebSockets.

use std::sync::Arc;

use serde_json::Value;
use tokio::sync::watch;

use crate::daytona::ask::{Ask, text_in};
use crate::wire::socket::{Handshake, Message, PROTOCOL, Script, Verdict, Watcher};
use crate::wire::{Response, empty, secret_header};
use crate::{Input, Link, Refusal};

/// A terminal's socket. A refused input is answered on the screen, and the terminal lives on.
#[derive(Clone)]
pub struct Terminal {
    process: String,
    /// Input waits for a new terminal to be there. Were its id taken, that terminal's state must stay as it is.
    is_open: watch::Sender<bool>,
}

impl Terminal {
    pub fn running(process: String) -> Self {
        Self { process, is_open: watch::Sender::new(true) }
    }

    pub fn starting(process: String) -> Self {
        Self { process, is_open: watch::Sender::new(false) }
    }

    pub async fn relay(self, link: Arc<dyn Link>, ask: Ask, protocols: Vec<String>) -> Result<Response, Refusal> {
        let mut request = ask.request(&*link, empty())?;
        if !protocols.is_empty() {
            secret_header(request.headers_mut(), PROTOCOL, &protocols.join(", "))?;
        }
        Handshake::of(&ask.head)?.relay(link, request, self.clone(), self).await
    }
}

pub async fn relay(link: Arc<dyn Link>, ask: Ask, script: impl Script) -> Result<Response, Refusal> {
    let request = ask.request(&*link, empty())?;
    Handshake::of(&ask.head)?.relay(link, request, script, ()).await
}

impl Script for Terminal {
    async fn decide(&mut self, link: &dyn Link, message: &Message) -> Verdict {
        drop(self.is_open.subscribe().wait_for(|is_open| *is_open).await);
        let input = Input { process: self.process.clone(), data: message.clone().into_data(), eof: false };
        match link.admit(input.into()).await {
            Ok(part) => Verdict::Pass(part),
            Err(refusal) => Verdict::Answer(Message::binary(format!("\r\n{}\r\n", refusal.for_agent()))),
        }
    }
}

/// Follows a terminal's life in the control messages of v0, and gives the egress proxy's refusals for its screen.
impl Watcher for Terminal {
    async fn see(&mut self, link: &Arc<dyn Link>, message: &Message) -> Result<Option<Message>, Refusal> {
        let control: Value = if let Message::Text(text) = message {
            serde_json::from_str(text).unwrap_or_default()
        } else {
            Value::Null
        };
        if text_in(&control, "status") == Some("connected") && !*self.is_open.borrow() {
            link.exec().started(&self.process, true).await?;
            link.exec().await_exit(&self.process);
            self.is_open.send_replace(true);
        }
        let Some(exec) = link.sandboxes().pending_exec(&self.process) else { return Ok(None) };
        let notices = exec.notices().concat();
        match control.get("exitCode").and_then(Value::as_i64) {
            Some(code) => exec.exited(code as i32),
            None if message.is_binary() => exec.printed(&mut || message.clone().into_data().into()),
            None => {}
        }
        Ok((!notices.is_empty()).then(|| Message::binary(notices.replace('\n', "\r\n"))))
    }
}
