//! The kinds of statement in SQL text. It knows no grammar, only which keywords start what.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;

/// A comment, a string, a quoted name, a word, or a mark. MySQL runs what is in `/*! … */`, so that is not a comment.
static TOKEN: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r#"(?s)--[^\n]*|/\*[^!].*?\*/|'[^']*'|"[^"]*"|`[^`]*`|[\w.]+|[;()=]"#).ok());

/// Each statement's first word, each `drop KIND`, and `delete without where` or `update without where`.
pub fn statements(text: &str) -> BTreeSet<String> {
    let text = text.to_lowercase();
    let tokens = TOKEN.iter().flat_map(|token| token.find_iter(&text)).map(|token| token.as_str());
    let tokens: Vec<_> = tokens.filter(|token| !token.starts_with("--") && !token.starts_with("/*")).collect();
    let mut found = BTreeSet::new();
    for statement in tokens.split(|token| *token == ";") {
        let first = statement.first().filter(|first| first.chars().all(char::is_alphabetic));
        found.extend(first.map(ToString::to_string));
        if first == Some(&"explain") && !statement.contains(&"analyze") {
            continue;
        }
        let limited = limited(statement);
        for (at, is_limited) in limited.into_iter().enumerate() {
            let before = at.checked_sub(1).and_then(|at| statement.get(at)).copied();
            // Elsewhere these words are part of a grant, a trigger, a constraint or a lock.
            let starts = matches!(before, None | Some("(" | ")" | "begin" | "then" | "else" | "loop" | "analyze"))
                || before.is_some_and(|word| word.bytes().all(|byte| byte.is_ascii_digit()));
            match statement.get(at..).unwrap_or_default() {
                ["drop", kind, ..] if starts => found.extend(["drop".into(), format!("drop {kind}")]),
                ["drop", kind, ..] if first == Some(&"alter") => {
                    let is_named = matches!(*kind, "partition" | "constraint" | "index" | "key" | "default" | "not")
                        || matches!(*kind, "foreign" | "primary" | "check" | "identity" | "expression");
                    found.insert(format!("drop {}", if is_named { kind } else { "column" }));
                }
                ["truncate", "partition", ..] if first == Some(&"alter") => drop(found.insert("truncate".into())),
                ["truncate", table, ..] if starts && *table != "(" => drop(found.insert("truncate".into())),
                [verb @ ("delete" | "update"), _, ..] if starts => {
                    found.insert((*verb).into());
                    found.extend((!is_limited).then(|| format!("{verb} without where")));
                }
                _ => {}
            }
        }
    }
    found
}

/// For each token, whether a `where` that leaves some rows out follows it within the same parentheses.
fn limited(statement: &[&str]) -> Vec<bool> {
    let (mut outer, mut is_limited) = (Vec::new(), false);
    let mut limited: Vec<_> = (0..statement.len())
        .rev()
        .map(|at| {
            match statement.get(at..).unwrap_or_default() {
                [")", ..] => outer.push(std::mem::take(&mut is_limited)),
                ["(", ..] => is_limited = outer.pop().unwrap_or_default(),
                ["where", "true" | "1"] | ["where", "1", "=", "1"] => {}
                ["where", ..] => is_limited = true,
                _ => {}
            }
            is_limited
        })
        .collect();
    limited.reverse();
    limited
}

#[cfg(test)]
mod tests {
    #[test]
    fn keywords_count_only_where_they_start_something() {
        for (text, kinds) in [
            ("DROP /* x */\n TABLE a", "drop, drop table"),
            ("select 'drop table a', \"truncate\" -- ; drop table a", "select"),
            ("select truncate(1.5, 0) from dropped for update of a", "select"),
            ("delete from a where b = 1; Delete From a", "delete, delete without where"),
            ("delete from a where id in (select id from b)", "delete"),
            ("delete from a where 1=1", "delete, delete without where"),
            ("update a set b = (select c from d where e)", "update, update without where"),
            (
                "with gone as (delete from a returning *) select * from gone where b",
                "delete, delete without where, with",
            ),
            ("do $$ begin truncate a; end $$", "do, end, truncate"),
            ("alter table a drop b, drop constraint c", "alter, drop column, drop constraint"),
            ("create table a (b int references c on delete cascade)", "create"),
            ("grant update, delete, truncate on a to b", "grant"),
            ("alter table a truncate partition b", "alter, truncate"),
            ("explain delete from a", "explain"),
            ("/*!40000 DROP DATABASE a */", "drop, drop database"),
        ] {
            assert_eq!(Vec::from_iter(super::statements(text)).join(", "), kinds, "{text}");
        }
    }
}
