//! What an adapter file can describe, and none of those that ship has: an exec that gets the egress proxy's notices.

use std::sync::Arc;

use sandgate_adapters::Declared;

use crate::assert_transcript;
use crate::conversation::Conversation;

const FILE: &str = r#"
kind = "acme"
home = "/home/acme"
sandboxes = "created"
error = { error = "{message}" }

[[route]]
request = "POST /boxes"
action = "createSandbox"
fields = { sandbox = "reply.id" }

[[route]]
request = "POST /boxes/{id}/run"
action = "exec"
fields = { sandbox = "path.id", line = "body.cmd", env = "body.env", stdout = "reply.out", stderr = "reply.err", exit_code = "reply.code" }

[[route]]
request = "POST /boxes/{id}/events"
action = "exec"
fields = { sandbox = "path.id", line = "body.cmd", env = "body.env", stdout = "event.out", exit_code = "reply.code" }
"#;

#[tokio::test]
async fn output_is_captured_and_notices_are_added_in_each_form_of_reply() {
    let adapter = Declared::new(toml::from_str(FILE).unwrap()).unwrap();
    let conversation = Conversation { adapters: vec![Arc::new(adapter)], ..Conversation::default() };
    for (route, accept, reply) in [
        ("run", "application/json", r#"{"out":"out","err":"err\n","code":1}"#),
        ("run", "application/x-ndjson", "{\"out\":\"out\"}\n{\"code\":1}\n"),
        ("events", "text/event-stream", "event: out\ndata: b3V0\n\nevent: exit\ndata: {\"code\":1}\n\n"),
    ] {
        let call =
            format!("POST /providers/acme/boxes/a/{route}\naccept: {accept}\n\n{{\"cmd\":\"ls\"}}\n---\n{reply}");
        conversation.play(call.as_bytes(), http::Extensions::new()).await.unwrap();
    }
    assert_transcript("adapter-file", &conversation.take_transcript());
}
