// Expect: expected `Allowed`, found `Denied`

use sandgate::pipeline::*;

async fn go_on(denied: Denied) {
    record(Ok(denied)).await;
}
