// Expect: associated function `new` is private

use sandgate::pipeline::*;

fn permit(durable: sandgate_audit::Durable) {
    Permit::new(durable, todo!(), None);
}
