//! Text as one word of a shell line.

pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// The text of the word that [`quote`] made at the start of `line`, and what follows that word.
pub fn unquote(line: &str) -> Option<(String, &str)> {
    let (mut text, mut rest) = (String::new(), line);
    loop {
        let (part, after) = rest.strip_prefix('\'')?.split_once('\'')?;
        text.push_str(part);
        let Some(more) = after.strip_prefix(r"\'") else { return Some((text, after)) };
        text.push('\'');
        rest = more;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_and_unquote_both_read_the_text_back() {
        for text in ["", "'", "''a'", r"\'", "$(b) `c` \"d\"\n;e"] {
            assert_eq!(unquote(&format!("{} rest", quote(text))), Some((text.to_owned(), " rest")));
            let line = format!("printf %s {}", quote(text));
            assert_eq!(std::process::Command::new("sh").args(["-c", &line]).output().unwrap().stdout, text.as_bytes());
        }
    }
}
