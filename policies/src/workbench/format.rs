//! Lays rules out as `cedar format` does.

use cedar_policy_formatter::{Config, policies_str_to_pretty};

use crate::engine::compile::parse;
use crate::{LoadError, Sources, packs};

/// The name and new text of each of the directory's `.cedar` files that is laid out otherwise.
pub fn formatted(sources: &Sources) -> Result<Vec<(&str, String)>, LoadError> {
    let mut changed = Vec::new();
    for file in sources.cedar_files().filter(|file| !file.name.starts_with(packs::PREFIX)) {
        // The formatter has no limit on depth, and would move a file's only comment down a line each time.
        if parse(&file).map_err(LoadError::of)?.is_empty() {
            continue;
        }
        let text = policies_str_to_pretty(&file.text, &Config::default());
        let text = text.map_err(|error| LoadError::new(file.name, format!("Cedar's formatter failed: {error}")))?;
        if *text != *file.text {
            changed.push((file.name, text));
        }
    }
    Ok(changed)
}
