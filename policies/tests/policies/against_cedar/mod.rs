//! The engine evaluates rules itself, behind an index and a prefilter. Random rules and questions, over every action,
//! must get the answers that Cedar's public `Authorizer` gives.

mod questions;
mod rules;

use std::collections::{BTreeMap, BTreeSet};

use cedar_policy::Authorizer;
use rand::prelude::*;
use sandgate_policies::{Operation, Verdict};

use crate::policies;

const SETS_PER_ACTION: usize = 12;
const QUESTIONS_PER_ACTION: usize = 12;

#[test]
fn decisions_agree_with_cedars_authorizer_for_every_action() {
    for (seed, action) in (0..).zip(Operation::ACTIONS) {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut outcomes = BTreeMap::<_, usize>::new();
        let cases: Vec<_> = (0..QUESTIONS_PER_ACTION).map(|_| questions::random(&mut rng, action)).collect();
        // Most rules are about commands, and most of the prefilter's tests are too.
        let sets = if action == "exec" { 6 * SETS_PER_ACTION } else { SETS_PER_ACTION };
        for _ in 0..sets {
            let text = rules::random(&mut rng, action);
            let (ours, theirs) = (policies(&text), text.parse::<cedar_policy::PolicySet>().unwrap());
            for case in &cases {
                *outcomes.entry(compare(&ours, &theirs, case, &text)).or_default() += 1;
            }
        }
        // Agreement would mean little if one answer were all that the cases ever got.
        assert!(outcomes.len() == 4 && outcomes.values().all(|&count| count >= 2), "{action}: {outcomes:?}");
    }
}

/// Asserts that both decide alike and by the same rules, and names the outcome.
fn compare(
    ours: &sandgate_policies::PolicySet,
    theirs: &cedar_policy::PolicySet,
    case: &questions::Case,
    text: &str,
) -> &'static str {
    let decision = ours.decide(&case.question);
    let response = Authorizer::new().is_authorized(&case.request, theirs, &case.entities);
    let shown = || format!("{text}\n{:#?}\n{decision:#?}", case.question);

    // Cedar passes over a rule that fails to evaluate. The engine denies by it.
    let failed: BTreeSet<_> = response
        .diagnostics()
        .errors()
        .map(|cedar_policy::AuthorizationError::PolicyEvaluationError(error)| error.policy_id().to_string())
        .collect();
    let is_permitted = response.decision() == cedar_policy::Decision::Allow;
    let mut deciding: BTreeSet<_> = response.diagnostics().reason().map(ToString::to_string).collect();
    if is_permitted && !failed.is_empty() {
        deciding.clear();
    }
    let outcome = match (failed.is_empty(), is_permitted, deciding.is_empty()) {
        (false, ..) => "failed",
        (_, true, _) => "allowed",
        (_, _, false) => "forbidden",
        (_, _, true) => "not permitted",
    };
    let verdict = if outcome == "allowed" { Verdict::Allow } else { Verdict::Deny };
    assert_eq!(decision.verdict, verdict, "{}", shown());
    assert_eq!(BTreeSet::from_iter(decision.policies.clone()), &deciding | &failed, "{}", shown());
    let says_failed = decision.reason.as_ref().is_some_and(|reason| reason.contains("failed to evaluate"));
    assert_eq!(says_failed, !failed.is_empty(), "{}", shown());
    outcome
}
