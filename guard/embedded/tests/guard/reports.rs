//! What the guard tells the gateway of a command.

use std::collections::BTreeMap;

use sandgate_guard_protocol::Event;

use crate::sandbox::{Kernel, Sandbox, every_kernel};

#[test]
fn programs_are_reported_as_a_tree_and_each_change_once() {
    for kernel in every_kernel() {
        let sandbox = Sandbox::new(kernel);
        sandbox.write("job", "(touch made; true); echo 1 > log; echo 2 >> log; echo 3 > /dev/null; mv made kept; true");
        sandbox.run("sh job; cat log; rm log; true");

        let mut names = BTreeMap::from([(None, "nobody".to_owned())]);
        let mut seen = Vec::new();
        for event in sandbox.gateway.settled().events.iter() {
            let last = |path: &str| path.rsplit('/').next().unwrap().to_owned();
            seen.push(match event {
                Event::Started { id, parent, path, arguments, .. } => {
                    names.insert(Some(*id), last(path));
                    format!("{} started {} {:.3}", names[parent], last(path), arguments[0])
                }
                Event::Written { by, path } => format!("{} wrote {}", names[by], last(path)),
                Event::Deleted { by, path } => format!("{} deleted {}", names[by], last(path)),
                Event::Closed { what, .. } => what.clone(),
                Event::Hashed { path, bytes, sha256 } => format!("{} has {bytes} bytes {sha256:.8}", last(path)),
            });
        }
        let expected = "nobody started bash -c, bash started sh job, sh started touch mad, touch wrote made, sh wrote log, \
            sh started mv mad, mv deleted made, mv wrote kept, bash started cat log, bash started rm log, rm deleted log, \
            kept has 0 bytes e3b0c442";
        assert_eq!(seen.join(", "), expected, "{kernel:?}");
    }
}

#[test]
fn no_program_of_a_long_run_is_left_out() {
    let sandbox = Sandbox::new(Kernel::Seccomp);
    sandbox.run("seq 1500 | xargs -P 4 -n 1 true");
    let state = sandbox.gateway.settled();
    let by_xargs =
        |it: &&Event| matches!(it, Event::Started { path, parent: Some(2 | 3), .. } if path.ends_with("/true"));
    assert_eq!(state.events.iter().filter(by_xargs).count(), 1500);
}
