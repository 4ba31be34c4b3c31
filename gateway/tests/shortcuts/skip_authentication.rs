// Expect: associated function `internal` is private

use sandgate::pipeline::*;

fn claim_to_be(agent: String) -> Identity {
    Identity::internal(sandgate::state::Claims { agent, ..Default::default() })
}
