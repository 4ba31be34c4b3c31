// Expect: no method named `send` found for struct

use sandgate::pipeline::*;

use sandgate_adapters::Link;

async fn send(allowed: Allowed) {
    allowed.send(Default::default()).await;
}
