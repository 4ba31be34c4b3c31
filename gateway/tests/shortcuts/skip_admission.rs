// Expect: expected `CallContext`, found `WithinLimits`

use sandgate::pipeline::*;

async fn ask(caller: WithinLimits) {
    decide(caller, Default::default()).await;
}
