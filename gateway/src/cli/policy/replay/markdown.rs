//! A replay for a pull request, with what a change loosens apart from what it tightens.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::{Calls, Change, EXAMPLES};
use crate::cli::print;

/// In each section. With the widths below, that keeps it within the 65,536 characters of a GitHub comment.
const LISTED: usize = 15;
const WIDTH: usize = 120;

pub fn summary(totals: &str, changes: &BTreeMap<Change, Calls>) -> String {
    let mut text = format!("## Policy replay\n\n{totals}.\n");
    for (title, loosens) in [("Loosened", true), ("Tightened", false)] {
        // A reviewer of 200 agents wants each rule once.
        let mut by_rule = BTreeMap::<_, Vec<_>>::new();
        for (change, calls) in changes.iter().filter(|(change, _)| (change.to < change.from) == loosens) {
            by_rule.entry((change.from, change.to, &change.policies)).or_default().push((&change.agent, calls));
        }
        let count = |agents: &[(&String, &Calls)]| agents.iter().map(|(_, calls)| calls.count).sum::<u64>();
        let mut groups = Vec::from_iter(by_rule);
        groups.sort_by_key(|(_, agents)| std::cmp::Reverse(count(agents)));
        let total = groups.iter().map(|(_, agents)| count(agents)).sum();
        let _ = write!(text, "\n### {title}: {}\n\n", counted(total, "call"));
        for ((from, to, rules), agents) in groups.iter().take(LISTED) {
            let by = if rules.is_empty() {
                "as no rule permits it".into()
            } else {
                format!("by {}", code(&rules.join(", ")))
            };
            let (calls, of) = (counted(count(agents), "call"), counted(agents.len() as u64, "agent"));
            let _ = writeln!(text, "- **{from} → {to}** {by}: {calls} of {of}");
            let examples = (0..EXAMPLES)
                .flat_map(|at| agents.iter().filter_map(move |(agent, calls)| Some((agent, calls.examples.get(at)?))));
            for (agent, example) in examples.take(EXAMPLES) {
                let _ = writeln!(
                    text,
                    "  - {} by {}",
                    code(&format!("{} {}", example.action, example.summary)),
                    code(agent)
                );
            }
        }
        if groups.len() > LISTED {
            let _ = writeln!(text, "- and {} more", groups.len() - LISTED);
        }
    }
    text.replace("\n\n\n", "\n\n").trim_end().to_owned()
}

fn counted(count: u64, what: &str) -> String {
    format!("{count} {what}{}", if count == 1 { "" } else { "s" })
}

/// In a code span, an agent's text can neither link, mention nor add HTML. The fence is longer than any run inside it.
fn code(text: &str) -> String {
    let text = print::plain(text).replace('\n', "\\n");
    let text = if text.chars().count() > WIDTH { format!("{text:.WIDTH$}…") } else { text };
    let fence = "`".repeat(1 + text.split(|letter| letter != '`').map(str::len).max().unwrap_or(0));
    let gap = if text.contains('`') { " " } else { "" };
    format!("{fence}{gap}{}{gap}{fence}", text.trim())
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_text_gets_out_of_its_code_span() {
        assert_eq!(super::code("a | b <img> @c"), "`a | b <img> @c`");
        assert_eq!(super::code("`x` ``\n\n# y"), "``` `x` ``\\n\\n# y ```");
    }
}
