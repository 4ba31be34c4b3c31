//! The files that a command names.

use std::collections::HashSet;

use super::field::{Field, unknown_names};
use super::network::is_remote;
use super::programs::{Arguments, Role};
use super::state::ShellState;
use super::{Depth, FileUse, Hint, Limit, Reader, ShellEffect, Tool, is_stream};
use crate::{Access, path};

/// Variables that every shell has a value for.
const NEVER_EMPTY: [&str; 9] = ["…", "HOME", "PWD", "USER", "LOGNAME", "RANDOM", "$", "?", "#"];

impl Reader<'_> {
    pub(super) fn files(
        &mut self,
        by: &Tool,
        arguments: &Arguments,
        inner: &ShellState,
        outer: &ShellState,
    ) -> Result<(), Limit> {
        use Access::*;
        let (inside, everything) = match arguments.is_recursive {
            true => (Depth::Inside, Depth::Everything),
            false => (Depth::Itself, Depth::Itself),
        };
        let writes_archive =
            ["-c", "-r", "-u", "--create", "--append", "--update"].iter().any(|flag| arguments.flags.contains(*flag));
        let moves = arguments.is(|entry| &entry.moves);
        for (role, value) in &arguments.values {
            // `tar -C` moves the members, not the archive.
            let state = if *role == Role::Archive { outer } else { inner };
            let uses: &[_] = match role {
                Role::CopyFrom | Role::CopyTo if is_remote(&value.text) => &[],
                Role::Any if looks_like_path(&value.text) => &[(Read, Depth::Itself)],
                Role::Read | Role::ReadTree | Role::CopyFrom if moves => {
                    &[(Read, Depth::Inside), (Delete, Depth::Everything)]
                }
                Role::Read | Role::Script | Role::CopyFrom => &[(Read, inside)],
                Role::Archive if writes_archive => &[(Write, Depth::Itself)],
                Role::Archive | Role::UrlList => &[(Read, Depth::Itself)],
                Role::ReadOrLink if !value.text.contains("://") => &[(Read, Depth::Itself)],
                Role::ReadTree => &[(Read, Depth::Inside)],
                Role::Write => &[(Write, inside)],
                Role::WriteInto | Role::CopyTo => &[(Write, Depth::Inside)],
                Role::Edit => &[(Read, inside), (Write, inside)],
                Role::Delete => &[(Delete, everything)],
                Role::Move => &[(Read, Depth::Inside), (Delete, Depth::Everything)],
                _ => &[],
            };
            uses.iter().try_for_each(|&(access, depth)| self.file_of(by, access, depth, value, state))?;

            let named = match role {
                Role::Upload => uploaded(&value.text),
                Role::Url | Role::Link => {
                    value.text.strip_prefix("file:").map(|path| path.trim_start_matches("//localhost"))
                }
                _ => None,
            };
            if let Some(path) = named {
                let text = percent_encoding::percent_decode_str(path).decode_utf8_lossy().into_owned();
                self.file_of(by, Read, Depth::Itself, &Field { text, ..value.clone() }, state)?;
            }
        }
        mirrored(arguments).try_for_each(|path| self.file_of(by, Delete, Depth::Everything, &path, inner))
    }

    pub(super) fn file(
        &mut self,
        access: Access,
        depth: Depth,
        field: &Field,
        state: &ShellState,
    ) -> Result<(), Limit> {
        self.file_of(&Tool::default(), access, depth, field, state)
    }

    pub(super) fn file_of(
        &mut self,
        by: &Tool,
        access: Access,
        depth: Depth,
        field: &Field,
        state: &ShellState,
    ) -> Result<(), Limit> {
        let path = state.account.resolve(&state.cwd, &field.text);
        self.spend(path.len() + by.program.len() + by.program_path.len())?;
        let is_device = matches!(path.strip_prefix("/dev/"), Some("null" | "zero" | "random" | "urandom" | "tty"));
        if matches!(field.text.as_str(), "" | "-") || is_stream(&path) || (is_device && access != Access::Delete) {
            return Ok(());
        }
        let is_relative = !field.text.starts_with('/');
        let computed = !field.is_known() || (is_relative && !state.cwd_is_known);
        let hint = state.missed.as_deref().filter(|_| is_relative).map(Hint::failed_cd);
        let file = FileUse { access, path, depth, glob: field.glob || computed, computed, by: by.clone(), hint };
        let is_sweeping = access == Access::Delete && by.program != "mv" && (depth == Depth::Everything || field.glob);
        let at_worst = (computed && is_sweeping).then(|| self.with_empty_variables(&file, field, state)).flatten();
        [Some(file), at_worst].into_iter().flatten().try_for_each(|file| self.record_effect(ShellEffect::File(file)))
    }

    /// What a delete such as `rm -r "$dir"/*` takes if its variables are empty, unless the line has checked them.
    fn with_empty_variables(&self, file: &FileUse, field: &Field, state: &ShellState) -> Option<FileUse> {
        let may_be_empty = |name: &&str| {
            !(NEVER_EMPTY.contains(name)
                || self.checked.contains(*name)
                || self.stops_at_unset && state.is_ambient(name))
        };
        let names: HashSet<_> =
            unknown_names(&field.text).chain(unknown_names(&state.cwd)).filter(may_be_empty).collect();
        let text = emptied(&field.text, &names);
        let path = emptied(&state.account.resolve(&state.cwd, &text), &names);
        let path = path::resolve("/", &path);
        let name = unknown_names(&file.path).find(|name| names.contains(name))?;
        let hint = Some(Hint::empty_variable(name));
        (!text.is_empty() && path != file.path).then(|| FileUse { path, hint, ..file.clone() })
    }
}

/// A path without those of `names` that make up its first part, or its last parts. One in the middle does little harm.
fn emptied(path: &str, names: &HashSet<&str>) -> String {
    let without = |part: &str| {
        let mut rest = part;
        while let Some((_, after)) =
            rest.strip_prefix("${").and_then(|rest| rest.split_once('}')).filter(|(name, _)| names.contains(name))
        {
            rest = after;
        }
        matches!(rest, "" | "*").then(|| rest.to_owned())
    };
    let mut parts: Vec<_> = path.split('/').map(str::to_owned).collect();
    let last_named = parts.iter().rposition(|part| without(part).is_none());
    for (_, part) in parts.iter_mut().enumerate().filter(|(at, _)| *at == 0 || Some(*at) > last_named) {
        *part = without(part).unwrap_or_else(|| part.clone());
    }
    parts.join("/")
}

/// What a copy such as `rsync --delete` may clear out at its destination.
fn mirrored(arguments: &Arguments) -> impl Iterator<Item = Field> {
    let destination = arguments.all(Role::CopyTo).last().filter(|to| !is_remote(&to.text));
    let destination = destination.filter(|_| arguments.is(|entry| &entry.mirrors));
    arguments.all(Role::CopyFrom).filter_map(move |from| {
        let mut path = destination?.clone();
        // With no slash at its end, the source becomes a directory inside the destination.
        let name = path::base_name(from.text.rsplit(':').next().unwrap_or_default());
        let inside = if matches!(name, "" | ".") { "/*".to_owned() } else { format!("/{name}/*") };
        path.push(&Field { glob: true, ..Field::literal(inside) });
        Some(path)
    })
}

fn looks_like_path(text: &str) -> bool {
    (text.contains('/') || (text.contains('.') && text.contains(char::is_alphabetic)))
        && !text.contains("://")
        && !text.contains(char::is_whitespace)
        && !text.starts_with('-')
}

/// The file in curl's `@file`, `name=@file;type=…` or `name=<file`.
fn uploaded(text: &str) -> Option<&str> {
    let value = text.split_once('=').filter(|_| !text.starts_with('@')).map_or(text, |(_, value)| value);
    value.strip_prefix(['@', '<'])?.split(';').next()
}
