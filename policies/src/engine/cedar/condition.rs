//! A rule's scope and conditions, ready to be evaluated and searched.

use cedar_policy::Policy;
use cedar_policy_core::ast::{BinaryOp, Expr, ExprKind, Literal, UnaryOp};

use super::filter::Filter;
use super::{Like, attribute, entity_literal, is_marks, tree};

pub struct Condition {
    pub(super) whole: Expr,
    /// The same without the action's test, for a rule that the index has found for the request's action.
    pub(super) given_action: Expr,
    pub(super) filter: Filter,
}

impl Condition {
    pub fn of(policy: &Policy) -> Self {
        let tree = tree(policy);
        let scope = [tree.principal_constraint().as_expr(), tree.resource_constraint().as_expr()];
        let parts = scope.into_iter().chain(tree.non_scope_constraints().cloned());
        Self {
            whole: balance(&tree.condition()),
            given_action: balance(&parts.fold(Expr::val(true), Expr::and)),
            filter: tree.non_scope_constraints().map_or(Filter::Unknown, Filter::new),
        }
    }

    /// The (type, id) of each entity that it names.
    pub fn entities(&self) -> impl Iterator<Item = (String, &str)> {
        let uids = self.whole.subexpressions().filter_map(entity_literal);
        uids.map(|uid| (uid.entity_type().to_string(), uid.eid().as_ref()))
    }

    /// Each number that it names.
    pub fn numbers(&self) -> impl Iterator<Item = i64> {
        self.whole.subexpressions().filter_map(|expr| match expr.expr_kind() {
            ExprKind::Lit(Literal::Long(number)) => Some(*number),
            _ => None,
        })
    }

    /// Each string that it holds.
    pub fn strings(&self) -> impl Iterator<Item = &str> {
        self.whole.subexpressions().filter_map(|expr| match expr.expr_kind() {
            ExprKind::Lit(Literal::String(text)) => Some(text.as_str()),
            _ => None,
        })
    }

    /// Whether it reads this attribute of the context.
    pub fn reads(&self, name: &str) -> bool {
        self.whole.subexpressions().any(|expr| attribute(expr) == Some(name))
    }

    /// The strings that it looks for in one of the context's sets.
    pub fn members_of(&self, name: &str) -> Vec<String> {
        let tests = self.whole.subexpressions().filter(|expr| match expr.expr_kind() {
            ExprKind::BinaryApp { arg1, arg2, .. } => [arg1, arg2].iter().any(|arg| attribute(arg) == Some(name)),
            _ => false,
        });
        let strings = tests.flat_map(Expr::subexpressions).filter_map(|expr| match expr.expr_kind() {
            ExprKind::Lit(Literal::String(text)) => Some(text.to_string()),
            _ => None,
        });
        strings.collect()
    }

    pub fn reads_marks(&self) -> bool {
        self.whole.subexpressions().any(is_marks)
    }

    /// The patterns and strings that it compares one attribute of the context with.
    pub fn patterns_for(&self, name: &str) -> Vec<Like> {
        let is_it = |expr: &Expr| attribute(expr) == Some(name);
        let mut patterns = Vec::new();
        for expr in self.whole.subexpressions() {
            match expr.expr_kind() {
                ExprKind::Like { expr, pattern } if is_it(expr) => patterns.push(Like::new(pattern)),
                ExprKind::BinaryApp { op: BinaryOp::Eq | BinaryOp::Contains, arg1, arg2 }
                    if is_it(arg1) || is_it(arg2) =>
                {
                    patterns.extend(expr.subexpressions().filter_map(|part| match part.expr_kind() {
                        ExprKind::Lit(Literal::String(text)) => Some(Like::exactly(text)),
                        _ => None,
                    }));
                }
                _ => {}
            }
        }
        patterns
    }
}

impl std::fmt::Display for Condition {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.whole.fmt(f)
    }
}

/// Regroups chains of `&&` and `||` as trees, in the same order. Cedar recurses on them, and can run out of stack.
fn balance(expr: &Expr) -> Expr {
    fn links(expr: &Expr, is_and: bool, found: &mut Vec<Expr>) {
        match (expr.expr_kind(), is_and) {
            (ExprKind::And { left, right }, true) | (ExprKind::Or { left, right }, false) => {
                links(left, is_and, found);
                links(right, is_and, found);
            }
            _ => found.push(balance(expr)),
        }
    }
    let (is_and, mut level) = (matches!(expr.expr_kind(), ExprKind::And { .. }), Vec::new());
    match expr.expr_kind() {
        ExprKind::And { .. } | ExprKind::Or { .. } => links(expr, is_and, &mut level),
        ExprKind::UnaryApp { op: UnaryOp::Not, arg } => return Expr::not(balance(arg)),
        _ => return expr.clone(),
    }
    while level.len() > 1 {
        level = level
            .chunks(2)
            .filter_map(|pair| pair.iter().cloned().reduce(if is_and { Expr::and } else { Expr::or }))
            .collect();
    }
    level.pop().unwrap_or_else(|| expr.clone())
}
