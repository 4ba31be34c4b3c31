//! No shortcut through the pipeline compiles. Each file in `tests/shortcuts` starts with the error that it must get.

use std::path::{Path, PathBuf};
use std::process::Command;

#[test]
fn each_shortcut_fails_for_its_own_reason() {
    let files: Vec<_> = Path::new("tests/shortcuts").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(files.len() > 1);
    for file in files {
        let source = std::fs::read_to_string(&file).unwrap();
        let expected: Vec<_> = source.lines().filter_map(|line| line.strip_prefix("// Expect: ")).collect();
        let output = compile(&file);
        let errors: Vec<_> = output.lines().filter(|line| line.contains("error[")).collect();
        let is_as_expected = errors.len() == expected.len()
            && expected.iter().all(|expected| errors.iter().any(|error| error.contains(expected)))
            && expected.is_empty() == output.is_empty();
        assert!(is_as_expected, "{} should get {expected:#?}, and got:\n{output}", file.display());
    }
}

/// Checks a file against the libraries that this test was linked with. A project of its own would build them all again.
fn compile(file: &Path) -> String {
    let deps = std::env::current_exe().unwrap().parent().unwrap().to_owned();
    let scratch = tempfile::tempdir().unwrap();
    let mut rustc = Command::new("rustc");
    rustc.args(["--edition=2024", "--crate-type=lib", "--emit=metadata", "--error-format=short", "-Awarnings"]);
    rustc.arg(file).arg("--out-dir").arg(scratch.path()).arg("-L").arg(&deps);
    for name in ["sandgate", "sandgate_adapters", "sandgate_audit"] {
        rustc.arg(format!("--extern={name}={}", library(&deps, name).display()));
    }
    String::from_utf8(rustc.output().unwrap().stderr).unwrap()
}

/// The newest build of it that is not newer than this test.
fn library(deps: &Path, name: &str) -> PathBuf {
    let built = |path: &Path| path.metadata().unwrap().modified().unwrap();
    let linked = built(&std::env::current_exe().unwrap());
    let is_it = |path: &PathBuf| {
        let file = path.file_name().unwrap().to_string_lossy();
        file.starts_with(&format!("lib{name}-")) && file.ends_with(".rlib") && built(path) <= linked
    };
    deps.read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(is_it).max_by_key(|path| built(path)).unwrap()
}
