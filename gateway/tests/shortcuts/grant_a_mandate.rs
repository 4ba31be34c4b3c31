// Expect: field `principal` of struct

use sandgate::pipeline::*;

fn bypass_policy(context: &mut CallContext) {
    let _ = &mut context.principal;
}
