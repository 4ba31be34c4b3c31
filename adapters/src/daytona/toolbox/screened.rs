//! Where output is in the toolbox's replies: in a result, in a page of frames, in events, or in a log as it is.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use sandgate_policies::Channel;
use serde_json::Value;

use crate::daytona::api::text_in;
use crate::drivers::screen::{self, Field, text_of};
use crate::wire::json::Reply;
use crate::wire::{Response, lines};
use crate::{Call, Link, Refusal, Screen};

pub fn output(call: Call, is_base64: bool) -> Call {
    call.then(async move |link, reply| screened(&*link, reply, is_base64).await)
}

async fn screened(link: &dyn Link, reply: Response, is_base64: bool) -> Result<Response, Refusal> {
    if lines::is_stream(&reply) {
        let locate = move |name: &str, event: &Value| {
            (name == "log")
                .then(|| Field { is_base64, ..Field::text(text_in(event, "channel").unwrap_or_default(), "/data") })
        };
        return Ok(screen::events(link, reply, locate));
    }
    let is_json =
        reply.headers().get("content-type").is_some_and(|kind| kind.as_bytes().starts_with(b"application/json"));
    if !is_json {
        return screen::reply(link, Channel::Output, reply).await;
    }
    let Some(mut screen) = link.screen(Channel::Output) else { return Ok(reply) };
    let mut reply = Reply::open(reply, &[]).await?;
    if let Some(value) = &mut reply.value {
        for pointer in ["/frames", "/logs/frames"] {
            if let Some(Value::Array(frames)) = value.pointer_mut(pointer) {
                page(&mut *screen, frames, is_base64).await?;
            }
        }
        screen::texts(&mut *screen, value).await?;
    }
    Ok(reply.close())
}

/// A value may lie across the frames of one channel.
async fn page(screen: &mut dyn Screen, frames: &mut [Value], is_base64: bool) -> Result<(), Refusal> {
    let mut channels = BTreeMap::<String, Vec<&mut Value>>::new();
    for frame in frames {
        let channel = text_in(frame, "channel").unwrap_or_default().to_owned();
        channels.entry(channel).or_default().extend(frame.get_mut("data").filter(|data| data.is_string()));
    }
    for places in channels.into_values() {
        let bytes = |text: &str| if is_base64 { BASE64_STANDARD.decode(text).ok() } else { Some(text.into()) };
        let parts: Option<Vec<_>> = places.iter().map(|data| bytes(data.as_str()?)).collect();
        let parts = parts.ok_or_else(|| Refusal::failed("the provider's output is not base64"))?;
        let whole = screen.pass("", &parts.concat(), true).await?;
        for (place, bytes) in places.into_iter().zip(screen::cut_like(whole, &parts)) {
            *place = if is_base64 { BASE64_STANDARD.encode(bytes) } else { text_of(bytes) }.into();
        }
    }
    Ok(())
}
