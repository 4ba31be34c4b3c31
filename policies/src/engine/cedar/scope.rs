//! Whom a rule can apply to.

use cedar_policy::Policy;
use cedar_policy_core::ast::{BinaryOp, Expr, ExprKind, Var};

use super::{entity_literal, is_variable, tree};

/// The agents and groups outside which a policy never matches. `None` means that it could match anyone.
pub fn principals(policy: &Policy) -> Option<Vec<String>> {
    let tree = tree(policy);
    required(&tree.principal_constraint().as_expr()).or_else(|| required(tree.non_scope_constraints()?))
}

/// The agents and groups outside which `expr` is false, by the test that Cedar evaluates first.
fn required(expr: &Expr) -> Option<Vec<String>> {
    let is_principal = |expr: &Expr| is_variable(expr, Var::Principal);
    let is_type_test = |expr: &Expr| matches!(expr.expr_kind(), ExprKind::Is { expr, .. } if is_principal(expr));
    match expr.expr_kind() {
        ExprKind::And { left, right } if is_type_test(left) => required(right),
        ExprKind::And { left, .. } => required(left),
        ExprKind::BinaryApp { op: BinaryOp::Eq | BinaryOp::In, arg1, arg2 } if is_principal(arg1) => {
            match arg2.expr_kind() {
                ExprKind::Set(members) => members.iter().map(id).collect(),
                _ => Some(vec![id(arg2)?]),
            }
        }
        _ => None,
    }
}

fn id(expr: &Expr) -> Option<String> {
    entity_literal(expr).map(|uid| AsRef::<str>::as_ref(uid.eid()).to_owned())
}
