// Expect: field `access` of struct

use sandgate::pipeline::*;

fn take_key(provider: &Provider) {
    let _ = &provider.access;
}
