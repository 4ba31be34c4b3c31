// Expect: cannot initialize a tuple struct which contains private fields

use sandgate::pipeline::*;

fn allow() -> sandgate::pipeline::Allowed {
    Allowed(todo!())
}
