//! Evaluates rules against one request, one at a time.

use cedar_policy_core::ast::{Expr, ExprKind, SlotEnv, UnaryOp, Var};
use cedar_policy_core::evaluator;
use cedar_policy_core::extensions::Extensions;

use super::facts::Context;
use super::{Condition, Query, attribute, is_variable};

pub struct Evaluator<'a> {
    cedar: evaluator::Evaluator<'a>,
    pub(super) context: &'a Context,
    slots: SlotEnv,
}

/// What is settled about a request, beside its principal and action.
#[derive(Clone, Copy)]
pub struct Fixed {
    pub context: &'static [&'static str],
    pub resource: bool,
}

impl Query<'_> {
    pub fn evaluator(&self) -> Evaluator<'_> {
        let cedar = evaluator::Evaluator::new(self.request.clone(), &self.entities, Extensions::all_available());
        Evaluator { cedar, context: &self.context, slots: SlotEnv::new() }
    }
}

impl Evaluator<'_> {
    /// Whether a rule that covers the request's action matches it. An `Err` is why it failed to evaluate.
    pub fn matches(&self, condition: &Condition) -> Result<bool, String> {
        if condition.filter.evaluate(self.context) == Some(false) {
            return Ok(false);
        }
        self.evaluate(&condition.given_action)
    }

    /// Whether the condition could come out as `wanted`, if only what is `known` is fixed. Tests of anything else
    /// are taken to be independent.
    pub fn could_be(&self, wanted: bool, condition: &Condition, known: Fixed) -> bool {
        self.part_could_be(wanted, &condition.whole, known)
    }

    fn part_could_be(&self, wanted: bool, expr: &Expr, known: Fixed) -> bool {
        let could = |wanted, expr| self.part_could_be(wanted, expr, known);
        match expr.expr_kind() {
            ExprKind::And { left, right } if wanted => could(true, left) && could(true, right),
            ExprKind::Or { left, right } if !wanted => could(false, left) && could(false, right),
            ExprKind::And { left, right } | ExprKind::Or { left, right } => could(wanted, left) || could(wanted, right),
            ExprKind::UnaryApp { op: UnaryOp::Not, arg } => could(!wanted, arg),
            ExprKind::If { test_expr, then_expr, else_expr } => {
                (could(true, test_expr) && could(wanted, then_expr))
                    || (could(false, test_expr) && could(wanted, else_expr))
            }
            _ => {
                let uses = |variable| expr.subexpressions().filter(|part| is_variable(part, variable)).count();
                let fixed =
                    expr.subexpressions().filter_map(attribute).filter(|name| known.context.contains(name)).count();
                match (uses(Var::Context) == fixed, uses(Var::Resource) > 0) {
                    (_, true) if !known.resource => true,
                    (true, _) => self.evaluate(expr) == Ok(wanted),
                    // One test of both host and context cannot be taken apart, and must not open the firewall.
                    (false, is_about_resource) => !is_about_resource,
                }
            }
        }
    }

    pub(super) fn evaluate(&self, expr: &Expr) -> Result<bool, String> {
        match self.cedar.interpret(expr, &self.slots) {
            Ok(value) => Ok(value == true.into()),
            Err(error) => Err(error.to_string()),
        }
    }
}
