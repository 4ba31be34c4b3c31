//! Puts an exec's batches of activity back together, as its process tree and the files that it changed.

use std::collections::HashMap;

use chrono::{DateTime, Utc};
use sandgate_guard_protocol::Event;
use sandgate_store::Store;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Activity, Error, Filter, page};

/// A batch can be large, so few are read at a time.
const BATCHES_PER_QUERY: u32 = 20;
/// Bounds the memory of one reading. An export has the rest.
const MOST_EVENTS: usize = 200_000;
/// A chain of processes can be any length, and a line's indent cannot.
const DEEPEST_INDENT: usize = 24;

#[derive(Debug, Default)]
pub struct Tree {
    /// Of the first batch.
    pub time: DateTime<Utc>,
    pub summary: String,
    /// Each program is followed by its closed calls and the programs that it started.
    pub processes: Vec<Line>,
    pub files: Vec<Line>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Line {
    /// As an event's: `started`, `closed`, `written` or `deleted`.
    pub kind: String,
    pub depth: usize,
    /// The command, the closed call or the path.
    pub text: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pid: Option<i32>,
    /// The program that changed a file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
    /// Of a written file, as the command left it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
}

/// The tree of each exec that has activity among the records that match, by the exec's id.
pub async fn trees(store: &Store, filter: Filter) -> Result<HashMap<Uuid, Tree>, Error> {
    let mut filter = Filter { action: Some(Activity::ACTION.into()), oldest_first: true, ..filter };
    let (mut execs, mut events) = (HashMap::<Uuid, (DateTime<Utc>, Activity)>::new(), 0);
    let is_whole = loop {
        let page = page(store, &filter, BATCHES_PER_QUERY).await?;
        let is_last = !page.is_full;
        for record in page.items.into_iter().map(|call| call.record) {
            filter.before = Some((record.time, record.id));
            let (Some(parent), Some(batch)) = (record.parent, record.activity) else { continue };
            let (_, all) = execs.entry(parent).or_insert_with(|| (record.time, Activity::default()));
            events += batch.events.len().max(1);
            all.events.extend(batch.events);
            all.dropped = all.dropped.saturating_add(batch.dropped);
        }
        if is_last || events >= MOST_EVENTS {
            break is_last;
        }
    };
    let tree = |(time, activity): (_, Activity)| {
        let summary = format!("{}{}", if is_whole { "" } else { "at least " }, activity.summary());
        Tree { time, summary, ..Tree::of(activity.events) }
    };
    Ok(execs.into_iter().map(|(id, exec)| (id, tree(exec))).collect())
}

impl Tree {
    /// The events come from a sandbox. A parent counts only if it came earlier, so no ids can make a cycle.
    fn of(events: Vec<Event>) -> Self {
        let (mut tree, mut lines) = (Self::default(), Vec::new());
        // The place in `lines` and the path of each program, and the places of each place's children.
        let mut programs = HashMap::<u64, (usize, String)>::new();
        let mut children = HashMap::<Option<usize>, Vec<usize>>::new();
        let mut hashes = HashMap::new();
        for event in events {
            let by = match &event {
                Event::Started { parent: by, .. }
                | Event::Written { by, .. }
                | Event::Deleted { by, .. }
                | Event::Closed { by, .. } => *by,
                Event::Hashed { .. } => None,
            };
            let (above, by) = by.and_then(|id| programs.get(&id).cloned()).unzip();
            let line = match event {
                Event::Started { id, pid, path, arguments, .. } => {
                    programs.insert(id, (lines.len(), path.clone()));
                    let words: Vec<_> = std::iter::once(path).chain(arguments).map(quoted).collect();
                    Line { pid: Some(pid), ..Line::new("started", words.join(" ")) }
                }
                Event::Closed { what, .. } => Line::new("closed", what),
                Event::Written { path, .. } => {
                    tree.files.push(Line { by, ..Line::new("written", path) });
                    continue;
                }
                Event::Hashed { path, sha256, .. } => {
                    hashes.insert(path, sha256);
                    continue;
                }
                Event::Deleted { path, .. } => {
                    tree.files.push(Line { by, ..Line::new("deleted", path) });
                    continue;
                }
            };
            children.entry(above).or_default().push(lines.len());
            lines.push(Some(line));
        }
        for file in tree.files.iter_mut().filter(|file| file.kind == "written") {
            file.sha256 = hashes.remove(&file.text);
        }
        let mut below =
            |place, depth: usize| children.remove(&place).into_iter().flatten().rev().map(move |at| (at, depth));
        let mut unvisited: Vec<_> = below(None, 0).collect();
        while let Some((at, depth)) = unvisited.pop() {
            let line = lines.get_mut(at).and_then(Option::take);
            tree.processes.extend(line.map(|line| Line { depth: depth.min(DEEPEST_INDENT), ..line }));
            unvisited.extend(below(Some(at), depth + 1));
        }
        tree
    }
}

impl Line {
    fn new(kind: &str, text: String) -> Self {
        Self { kind: kind.into(), depth: 0, text, pid: None, by: None, sha256: None }
    }
}

/// Joined by spaces, `a b` would look like two arguments.
fn quoted(word: String) -> String {
    let is_plain = !word.is_empty() && !word.contains(|letter: char| letter.is_whitespace() || letter == '"');
    if is_plain { word } else { serde_json::Value::from(word).to_string() }
}

/// On one line, whatever its text holds.
impl std::fmt::Display for Line {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let label = self.pid.map_or_else(|| self.kind.clone(), |pid| pid.to_string());
        let by = self.by.as_ref().map(|by| format!("  (by {by})")).unwrap_or_default();
        let hash = self.sha256.as_ref().map(|hash| format!("  sha256:{hash:.64}")).unwrap_or_default();
        let text = format!("{label}  {}{by}{hash}", self.text).replace('\n', "\\n");
        write!(f, "{}{text}", "  ".repeat(self.depth.min(DEEPEST_INDENT)))
    }
}
