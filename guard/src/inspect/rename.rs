//! Renaming a directory renames all that is in it. Each file whose rules could change by that is checked as if it had been
//! renamed by itself.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use sandgate_guard_protocol::Access::{Delete, List, Read, Write};
use sandgate_guard_protocol::WatchList;

use super::Use;
use crate::paths::{Entry, join, text};

const MOST_VISITED: usize = 200_000;
const MOST_ASKED: usize = 1_000;
/// What a rename gets that is too large to check. `mv` and its kin then move the files one by one.
const MOVE_ONE_BY_ONE: Errno = Errno::XDEV;

pub fn uses_within(watch: &WatchList, from: &Entry, to: &Entry, flags: u32) -> Result<Vec<Use>> {
    let mut uses = moved(watch, from, to)?;
    if flags & libc::RENAME_EXCHANGE != 0 {
        uses.extend(moved(watch, to, from)?);
    }
    Ok(uses)
}

fn moved(watch: &WatchList, from: &Entry, to: &Entry) -> Result<Vec<Use>> {
    let mut uses = Vec::new();
    if from.kind() != Some(FileType::Directory) {
        return Ok(uses);
    }
    let (inside_old, inside_new) = (text(&from.path) + "/", text(&to.path) + "/");
    let mut patterns = watch.path_patterns();
    patterns.retain(|pattern| pattern.can_tell_apart(&inside_old, &inside_new));
    let mut unread = if patterns.is_empty() { Vec::new() } else { vec![(from.path.clone(), to.path.clone())] };
    let mut visited = 0;
    while let Some((old_directory, new_directory)) = unread.pop() {
        for file in std::fs::read_dir(OsStr::from_bytes(&old_directory)).map_err(|_| MOVE_ONE_BY_ONE)? {
            let file = file.map_err(|_| MOVE_ONE_BY_ONE)?;
            let is_directory = file.file_type().map_err(|_| MOVE_ONE_BY_ONE)?.is_dir();
            let [old, new] = [&old_directory, &new_directory].map(|it| join(it, file.file_name().as_bytes()));
            let (old_text, new_text) = (text(&old), text(&new));
            if patterns.iter().any(|pattern| pattern.matches(&old_text) != pattern.matches(&new_text)) {
                let all = [(if is_directory { List } else { Read }, &old), (Delete, &old), (Write, &new)];
                let all = all.map(|(access, path)| Use::new(access, path, false));
                uses.extend(all.into_iter().filter(|it| watch.holds_file(it.access, &it.path)));
            }
            visited += 1;
            if visited > MOST_VISITED || uses.len() > MOST_ASKED {
                return Err(MOVE_ONE_BY_ONE);
            }
            if is_directory {
                unread.push((old, new));
            }
        }
    }
    Ok(uses)
}
