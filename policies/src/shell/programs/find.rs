//! `find`, whose arguments are an expression rather than options.

use super::{Arguments, Role};
use crate::shell::ANY_DEPTH;
use crate::shell::field::Field;

const NO_VALUE: [&str; 25] = [
    "-a",
    "-and",
    "-daystart",
    "-depth",
    "-empty",
    "-executable",
    "-false",
    "-follow",
    "-ignore_readdir_race",
    "-ls",
    "-mount",
    "-nogroup",
    "-noleaf",
    "-not",
    "-nouser",
    "-o",
    "-or",
    "-print",
    "-print0",
    "-prune",
    "-quit",
    "-readable",
    "-true",
    "-writable",
    "-xdev",
];
/// With only these, every file is found.
const NO_FILTER: [&str; 9] =
    ["-delete", "-exec", "-execdir", "-depth", "-mindepth", "-maxdepth", "-type", "-xdev", "-print"];

pub fn read(args: &[Field], parsed: &mut Arguments) {
    let mut rest = args.iter().peekable();
    while rest
        .next_if(|arg| matches!(arg.text.as_str(), "-H" | "-L" | "-P" | "--") || arg.text.starts_with("-O"))
        .is_some()
    {}
    let mut roots: Vec<_> =
        std::iter::from_fn(|| rest.next_if(|arg| !arg.text.starts_with(['-', '(', '!']))).cloned().collect();
    if roots.is_empty() {
        roots.push(Field::literal("."));
    }

    let (mut commands, mut names) = (Vec::new(), Vec::new());
    while let Some(arg) = rest.next() {
        parsed.is_shifty |= arg.splits;
        if !arg.text.starts_with('-') {
            continue;
        }
        parsed.flags.insert(arg.text.clone());
        match arg.text.as_str() {
            "-exec" | "-execdir" | "-ok" | "-okdir" => {
                let mut after_braces = false;
                let words = rest.by_ref().take_while(|word| {
                    let ends = word.text == ";" || (word.text == "+" && after_braces);
                    after_braces = word.text.contains("{}");
                    !ends
                });
                commands.push(words.collect::<Vec<_>>());
            }
            "-fprint" | "-fprint0" | "-fls" | "-fprintf" => {
                parsed.values.extend(rest.next().map(|file| (Role::Write, file.clone())));
                rest.next_if(|_| arg.text == "-fprintf");
            }
            "-name" | "-iname" => names.extend(rest.next()),
            test if test == "-delete" || NO_VALUE.contains(&test) => {}
            _ => drop(rest.next_if(|value| !value.text.starts_with("-exec"))),
        }
    }

    // What is found is written as a glob below each root, or as `{}` where tests other than a name narrow it.
    let finds_all = parsed.flags.iter().all(|flag| NO_FILTER.contains(&flag.as_str()));
    let name = match names.as_slice() {
        [name]
            if !parsed.flags.contains("-not")
                && name.text != "*"
                && name.text.len() < 256
                && !name.text.contains([';', '$', '`', '\'', '"', ' ']) =>
        {
            &name.text
        }
        _ if finds_all || names.iter().any(|name| name.text == "*") => "*",
        _ => "{}",
    };
    let is_shallow =
        args.windows(2).any(|pair| matches!(pair, [test, depth] if test.text == "-maxdepth" && depth.text == "1"));
    let name = format!("{}{name}", if name == "*" || is_shallow { "/" } else { ANY_DEPTH });
    let found: Vec<_> = roots
        .iter()
        .map(|root| Field { text: format!("{}{name}", root.text.trim_end_matches('/')), glob: true, ..root.clone() })
        .collect();
    if parsed.flags.contains("-delete") {
        parsed.values.extend(found.iter().map(|path| (Role::Delete, path.clone())));
    }
    // Roots times commands must stay small, and one root stands in well enough for the rest.
    let per_command = if commands.iter().map(Vec::len).sum::<usize>() > 64 { 1 } else { 16 };
    for command in commands {
        parsed.is_shifty |= command.first().is_some_and(|program| program.text.contains("{}"));
        for path in found.iter().take(per_command) {
            let fill = |word: &&Field| match word.text.as_str() {
                text if text.contains("{}") && path.text.len() > 256 => Field::unknown("…", false),
                "{}" => path.clone(),
                text if text.contains("{}") && !path.is_known() => Field::unknown("…", false),
                text => Field { text: text.replace("{}", &path.text), ..(*word).clone() },
            };
            parsed.commands.push(command.iter().map(fill).collect());
        }
    }
    parsed.found = found;
}
