//! Observe mode: a group's calls are decided and recorded, and go on even where policy would refuse them.

use super::PolicySet;
use crate::{Agent, Decision, Operation, Question};

/// Stands in a decision for the rules that would have refused.
pub const OBSERVE_MODE: &str = "sandgate.observe-mode";

impl PolicySet {
    /// [`Self::decide`], with observe mode applied.
    pub fn decide_in_effect(&self, question: &Question) -> Decision {
        let mut decision = self.decide(question);
        if self.only_observes(question) {
            decision.waive(OBSERVE_MODE);
        }
        decision
    }

    pub fn is_observed(&self, agent: &Agent) -> bool {
        !self.organisation.observed.is_disjoint(&agent.groups)
    }

    /// It never covers another agent's sandbox, nor an account-level call, which could reach everybody's.
    pub fn only_observes(&self, question: &Question) -> bool {
        self.is_observed(&question.agent)
            && !question.is_about_anothers()
            && !question.operations.iter().any(|operation| matches!(operation, Operation::ManageProvider { .. }))
    }
}
