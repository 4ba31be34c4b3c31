//! Builds the guard's tests, folding constants as it goes.

use sandgate_guard_protocol::{Pattern, Test};

use crate::shell::SYSTEM_DIRECTORIES;

pub fn all(tests: impl IntoIterator<Item = Test>) -> Test {
    let mut parts = Vec::new();
    for test in tests {
        match test {
            Test::All(inner) => parts.extend(inner),
            test if test == Test::NEVER => return test,
            test => parts.push(test),
        }
    }
    <[Test; 1]>::try_from(parts).map_or_else(Test::All, |[only]| only)
}

pub fn any(tests: impl IntoIterator<Item = Test>) -> Test {
    let mut parts = Vec::new();
    for test in tests {
        match test {
            Test::Any(inner) => parts.extend(inner),
            test if test == Test::ALWAYS => return test,
            test => parts.push(test),
        }
    }
    <[Test; 1]>::try_from(parts).map_or_else(Test::Any, |[only]| only)
}

pub fn not(test: Test) -> Test {
    match test {
        Test::Not(inner) => *inner,
        test if test == Test::ALWAYS => Test::NEVER,
        test if test == Test::NEVER => Test::ALWAYS,
        test => Test::Not(Box::new(test)),
    }
}

pub fn named(name: &str) -> Test {
    Test::Name(Pattern(vec![name.to_owned()]))
}

pub fn in_system_directory() -> Test {
    any(SYSTEM_DIRECTORIES.map(|directory| {
        let below = Pattern(vec![format!("{directory}/"), String::new()]);
        let deeper = Pattern(vec![format!("{directory}/"), "/".into(), String::new()]);
        all([Test::Path(below), not(Test::Path(deeper))])
    }))
}

pub fn size(test: &Test) -> usize {
    1 + parts(test).iter().map(size).sum::<usize>()
}

pub fn depth(test: &Test) -> usize {
    1 + parts(test).iter().map(depth).max().unwrap_or(0)
}

fn parts(test: &Test) -> &[Test] {
    match test {
        Test::All(tests) | Test::Any(tests) => tests,
        Test::Not(test) | Test::Operand(test) => std::slice::from_ref(test),
        Test::Path(_) | Test::Name(_) | Test::Argument(_) => &[],
    }
}
