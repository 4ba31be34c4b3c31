//! Arguments from which a program builds shell text: the keys of `tmux send-keys`, and the template of GNU parallel.

use std::sync::LazyLock;

use regex::Regex;

use super::{Arguments, Role};
use crate::shell::field::Field;
use crate::shell::quote;

const MAX_JOBS: usize = 16;

/// A key by tmux's name for it. tmux types any other word as it stands.
static KEY_NAME: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let names = "Up|Down|Left|Right|BSpace|BTab|DC|IC|End|Home|Escape|Tab|F[0-9]+|[NP]Page|Page(Up|Down)|Pg(Up|Dn)|Delete|Insert";
    Regex::new(&format!(r"(?i)^({names}|[CMS]-.*|\^.|KP.*|0x[0-9a-f]+)$")).ok()
});
static REPLACEMENT: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"\{[0-9]*(\.|/|//|/\.|#|%)?\}").ok());

impl Arguments<'_> {
    /// The lines that its keys type. `None` if they edit a line, or leave one for later keys to finish.
    pub fn typed_lines(&self) -> Option<Field> {
        let mut lines = Field::default();
        let has_names = !self.flags.contains("-l");
        for key in self.all(Role::Keys) {
            let is_at_start = lines.text.is_empty() || lines.text.ends_with('\n');
            match key.text.to_ascii_lowercase().as_str() {
                "enter" | "kpenter" | "c-m" | "c-j" if has_names => lines.text.push('\n'),
                "space" if has_names => lines.text.push(' '),
                "c-c" | "c-d" | "c-z" | "c-l" | "c-u" if has_names && is_at_start => {}
                _ if has_names && KEY_NAME.as_ref()?.is_match(&key.text) => return None,
                _ => lines.push(key),
            }
        }
        let is_edited = lines.text.contains(|c: char| c.is_control() && c != '\n') || self.flags.contains("-H");
        (!is_edited && (lines.text.is_empty() || lines.text.ends_with('\n'))).then_some(lines)
    }

    /// The shell text of each job, given what is known of the program's input. `None` if that is not followed.
    pub fn jobs(&self, inputs: &[Field]) -> Option<Vec<Field>> {
        let words: Vec<_> = self.all(Role::Template).cloned().collect();
        let is_separator = |word: &Field| word.text.starts_with(":::");
        let (template, lists) = words.split_at(words.iter().position(is_separator).unwrap_or(words.len()));
        let listed = lists.iter().filter(|word| !is_separator(word));
        let reads_files = lists.is_empty() || lists.iter().any(|word| word.text.starts_with("::::"));
        let template = Field::join(template);
        // With no template each value is a command, and `{= … =}` holds Perl.
        if template.text.is_empty() {
            let has_one_list = lists.iter().filter(|word| is_separator(word)).count() == 1;
            return (!reads_files && has_one_list).then(|| listed.cloned().collect());
        }
        if template.text.starts_with('{') || template.text.contains("=}") {
            return None;
        }
        let replacement = REPLACEMENT.as_ref()?;
        // Inside the template's own quotes, a value is shell text. `$_` is never known.
        let is_quoted = template.text.contains('\'');
        let unknown = if is_quoted { "'\"$_\"'" } else { "\"$_\"" };
        let known = listed.chain(inputs).filter(|value| value.is_known()).take(MAX_JOBS);
        let is_bare =
            |value: &&Field| !value.text.contains(|c: char| c.is_whitespace() || ";&|<>()`$'\"\\#{".contains(c));
        let values = known.map(|value| if is_bare(&value) { value.text.clone() } else { quote(&value.text).into() });
        let job = |value: String| match replacement.is_match(&template.text) {
            true => replacement.replace_all(&template.text, regex::NoExpand(&value)).into_owned(),
            false => format!("{} {value}", template.text),
        };
        Some(values.chain([unknown.to_owned()]).map(|value| Field { text: job(value), ..template.clone() }).collect())
    }
}
