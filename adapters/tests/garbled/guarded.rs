//! What each provider is sent for a command under the guard, and what the agent is shown of it afterwards.

use sandgate_adapters::Guard;
use serde_json::{from_value, json};

use crate::conversation::{Conversation, calls};

#[tokio::test]
async fn commands_are_wrapped_and_replies_show_the_agents_own() {
    let installed = json!({
        "path": "/.sandgate/guard", "state_directory": "/.sandgate", "mechanism": "seccomp", "keeps_setuid": true, "user": "1000",
        "home": "/home/user", "directory": "/home/user",
    });
    let launch = json!({"gateway": "192.0.2.1:8701", "token": "TOKEN", "enforces": true});
    let conversation = Conversation::default();
    conversation.state.lock().guard = Some(Guard {
        installed: Some(from_value(installed).unwrap()),
        launch: from_value(launch).unwrap(),
        env: [("LD_PRELOAD".into(), "/of/the/sandbox.so".into())].into(),
    });
    for call in calls(include_bytes!("guarded.txt").trim_ascii_end()) {
        conversation.play(call, http::Extensions::new()).await.unwrap();
    }
    // The padding of Docker's archive would make the transcript a binary file.
    let transcript: Vec<_> = conversation.take_transcript().iter().map(|line| line.replace('\0', "")).collect();
    crate::assert_transcript("guarded", &transcript);
    let mut answers = transcript.iter().filter(|line| line.starts_with("answered"));
    assert!(answers.all(|line| !line.contains("TOKEN") && !line.contains("/guard")));
}
