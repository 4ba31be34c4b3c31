//! The only module that uses `cedar-policy-core`, whose interface may change in any release.
//!
//! The public crate can only evaluate a whole policy set at a time, and builds every value by way of an expression.
//! The engine needs each rule's own answer, for approvals, marks and shadow mode, and has to look inside rules, to index
//! them and to work out a firewall. `tests/policies/against_cedar.rs` checks that it decides as the public
//! `Authorizer` does.

mod condition;
mod evaluator;
mod facts;
mod filter;
mod like;
mod outcomes;
mod scope;

use std::ops::Range;

use cedar_policy::{Policy, Template};
use cedar_policy_core::ast::{self, EntityUID, Expr, ExprKind, Literal, Var};

pub use self::condition::Condition;
pub use self::evaluator::Fixed;
pub use self::facts::{ContextBuilder, Facts, Query, Reads, Resource};
pub use self::like::Like;
pub use self::outcomes::Subject;
pub use self::scope::principals;

/// Where a policy is in its file.
pub fn span(policy: &Policy) -> Range<usize> {
    tree(policy).loc().map_or(0..0, |loc| loc.start()..loc.end())
}

pub fn template_span(template: &Template) -> Range<usize> {
    AsRef::<ast::Template>::as_ref(template).loc().map_or(0..0, |loc| loc.start()..loc.end())
}

fn tree(policy: &Policy) -> &ast::Policy {
    policy.as_ref()
}

/// The `name` of `context.name`.
fn attribute(expr: &Expr) -> Option<&str> {
    match expr.expr_kind() {
        ExprKind::GetAttr { expr, attr } if is_variable(expr, Var::Context) => Some(attr),
        _ => None,
    }
}

fn entity_literal(expr: &Expr) -> Option<&EntityUID> {
    match expr.expr_kind() {
        ExprKind::Lit(Literal::EntityUID(uid)) => Some(uid),
        _ => None,
    }
}

fn is_marks(expr: &Expr) -> bool {
    matches!(expr.expr_kind(), ExprKind::GetAttr { attr, .. } if attr == "marks")
}

fn is_variable(expr: &Expr, variable: Var) -> bool {
    matches!(expr.expr_kind(), ExprKind::Var(found) if *found == variable)
}
