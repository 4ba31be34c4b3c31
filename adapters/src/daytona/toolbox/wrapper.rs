//! Older v0 SDKs wrap a command as `sh -c "export A=$(echo 'BASE64' | base64 -d); echo 'BASE64' | base64 -d | sh"`.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::drivers::exec::Env;

/// The user's own command and variables, if the line is exactly such a wrapper.
pub fn unwrap(line: &str) -> Option<(String, Env)> {
    let inner = line.strip_prefix("sh -c \"").and_then(|rest| rest.strip_suffix('"')).unwrap_or(line);
    let mut steps = inner.split(';').map(|step| step.trim_matches(' '));
    let command = decoded(steps.next_back()?.strip_suffix(" | sh")?)?;
    let variable = |step: &str| {
        let (name, value) = step.strip_prefix("export ")?.split_once("=$(")?;
        let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        // Inside the quotes, the outer shell pastes the value into the inner one's text.
        let value = decoded(value.strip_suffix(')')?)?;
        let is_inert = value.chars().all(|c| c.is_alphanumeric() || "_-.,/:@+=%".contains(c));
        (is_name && is_inert).then(|| (name.to_owned(), value))
    };
    Some((command, steps.map(variable).collect::<Option<_>>()?))
}

fn decoded(pipeline: &str) -> Option<String> {
    let text = pipeline.strip_prefix("echo '")?.strip_suffix("' | base64 -d")?;
    String::from_utf8(BASE64_STANDARD.decode(text).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_the_users_command_and_variables() {
        let line = r#"sh -c "export A=$(echo 'Yg==' | base64 -d); echo 'bHMgLWw=' | base64 -d | sh""#;
        assert_eq!(unwrap(line), Some(("ls -l".into(), [("A".into(), "b".into())].into())));
    }

    #[test]
    fn leaves_anything_more_to_the_shell_reader() {
        for line in [
            r#"sh -c "other; echo 'bHM=' | base64 -d | sh""#,
            r#"sh -c "echo 'bHM=' | base64 -d | sh" && other """#,
            r#"sh -c "echo '$(other)' | base64 -d | sh""#,
            r#"sh -c "export $(other)=$(echo 'Yg==' | base64 -d); echo 'bHM=' | base64 -d | sh""#,
            // The value is `; other`.
            r#"sh -c "export A=$(echo 'OyBvdGhlcg==' | base64 -d); echo 'bHM=' | base64 -d | sh""#,
        ] {
            assert_eq!(unwrap(line), None, "{line}");
        }
    }
}
