//! Each shipped pack passes its own tests, which cover every one of its rules.

use std::fs;
use std::path::Path;

use sandgate_policies::workbench::run_tests;

use crate::load;

#[test]
fn every_pack_passes_tests_that_cover_it() {
    let packs = Path::new(env!("CARGO_MANIFEST_DIR")).join("packs");
    let paths = fs::read_dir(&packs).unwrap().map(|entry| entry.unwrap().path());
    let mut failures = Vec::new();
    for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "cedar")) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        load(&[("packs.toml", &format!("packs = ['{name}']"))]).unwrap();

        let (rules, tests) =
            (fs::read_to_string(&path).unwrap(), fs::read_to_string(packs.join(format!("tests/{name}.toml"))).unwrap());
        let base = if name == "baseline" { "packs = []" } else { "packs = ['baseline']" };
        let set = load(&[("packs.toml", base), ("pack.cedar", &rules), ("tests/pack.toml", &tests)]).unwrap();
        assert!(set.warnings().is_empty(), "{:?}", set.warnings());
        let run = run_tests(&set, &[]).unwrap();
        failures.extend(
            run.results.into_iter().filter_map(|result| Some(format!("{name}: {}: {}", result.name, result.failure?))),
        );
        failures.extend(run.uncovered.into_iter().map(|id| format!("{name}: no test covers {id}")));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
