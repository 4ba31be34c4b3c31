// Expect: cannot initialize a tuple struct which contains private fields

use sandgate::pipeline::*;

use sandgate_audit::Durable;

fn as_if_committed() -> Durable {
    Durable(Default::default())
}
