//! The gateway's modules depend one way.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

#[test]
fn a_module_uses_only_those_listed_before_it() {
    let lib = std::fs::read_to_string("src/lib.rs").unwrap();
    let order: Vec<_> = lib
        .lines()
        .filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';'))
        .collect();
    assert!(order.len() > 10, "{order:?}");
    let mut wrong = Vec::new();
    for (place, module) in order.iter().enumerate() {
        for file in sources(&Path::new("src").join(module)) {
            let depth = file.components().count() - if file.ends_with("mod.rs") { 2 } else { 1 };
            let used = top_level_names(&std::fs::read_to_string(&file).unwrap(), depth);
            let later = order[place + 1..].iter().filter(|later| used.contains(**later));
            wrong
                .extend(later.map(|later| format!("{} uses {later}, which src/lib.rs lists after it", file.display())));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn every_way_to_name_a_module_is_seen() {
    let source = "use crate::a::X; use crate::{b, c::{Y, inner}, d as e}; fn f() { super::super::g::h(); super::i() }";
    assert_eq!(top_level_names(source, 2), ["a", "b", "c", "d", "g"].map(str::to_owned).into());
}

/// With no such item, what another crate cannot do with the pipeline, the gateway's other modules cannot do either.
#[test]
fn the_pipeline_gives_the_rest_of_the_crate_no_more_than_it_gives_outsiders() {
    for file in sources(Path::new("src/pipeline")) {
        let source = std::fs::read_to_string(&file).unwrap();
        let is_root = file == Path::new("src/pipeline/mod.rs");
        assert!(!source.contains("pub(crate)") && !source.contains("pub(in crate)"), "{}", file.display());
        assert!(!(is_root && source.contains("pub(super)")), "{}", file.display());
    }
}

fn sources(module: &Path) -> Vec<PathBuf> {
    if !module.is_dir() {
        return vec![module.with_extension("rs")];
    }
    let entries = module.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let is_source = |path: &PathBuf| path.is_dir() || path.extension().is_some_and(|ending| ending == "rs");
    entries.filter(is_source).flat_map(|path| sources(&path)).collect()
}

/// The first name of each path that starts at the crate's root, in a file that is `depth` modules below it.
fn top_level_names(source: &str, depth: usize) -> BTreeSet<String> {
    let first_word = |text: &str| text.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    let mut names = BTreeSet::new();
    for root in ["crate::".to_owned(), "super::".repeat(depth)] {
        for rest in source.split(&root).skip(1) {
            let Some(group) = rest.strip_prefix('{') else {
                names.insert(first_word(rest));
                continue;
            };
            let mut nesting = 0;
            for item in group.split_once(';').map_or(group, |(group, _)| group).split(',') {
                if nesting == 0 {
                    names.insert(first_word(item));
                }
                nesting += item.matches('{').count() as i32 - item.matches('}').count() as i32;
            }
        }
    }
    names
}
