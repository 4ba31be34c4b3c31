// Expect: expected `WithinLimits`, found `Identity`

use sandgate::pipeline::*;

async fn let_in(identity: Identity) {
    admit(identity).await;
}
