//! A cheap test that most rules do not apply, so that Cedar need not evaluate them.
//!
//! It follows Cedar's order of evaluation and gives up at the first thing that it does not know. So it says "false"
//! only where Cedar would, and never hides an evaluation error.

use cedar_policy_core::ast::{BinaryOp, Expr, ExprKind, Literal, Set, UnaryOp, Value, ValueKind};
use smol_str::SmolStr;

use super::facts::Context;
use super::{Like, attribute};

pub enum Filter {
    Unknown,
    And(Box<Filter>, Box<Filter>),
    Or(Box<Filter>, Box<Filter>),
    Not(Box<Filter>),
    /// A test of one context attribute.
    Attribute(SmolStr, Test),
}

pub enum Test {
    OneOf(Set),
    /// Comparing with a few is quicker than hashing.
    OneOfFew(Vec<Value>),
    Like(Like),
    ContainsAny(Vec<Value>),
    ContainsAll(Vec<Value>),
}

impl Filter {
    pub fn new(expr: &Expr) -> Self {
        let boxed = |expr| Box::new(Self::new(expr));
        match expr.expr_kind() {
            ExprKind::And { left, right } => Self::And(boxed(left), boxed(right)),
            ExprKind::Or { left, right } => Self::Or(boxed(left), boxed(right)),
            ExprKind::UnaryApp { op: UnaryOp::Not, arg } => Self::Not(boxed(arg)),
            _ => Self::attribute(expr).unwrap_or(Self::Unknown),
        }
    }

    fn attribute(expr: &Expr) -> Option<Self> {
        let one_of = |values: Vec<Value>| match values.len() {
            ..=8 => Test::OneOfFew(values),
            _ => Test::OneOf(values.into_iter().collect()),
        };
        let (subject, test): (&Expr, _) = match expr.expr_kind() {
            ExprKind::Like { expr, pattern } => (expr, Test::Like(Like::new(pattern))),
            ExprKind::BinaryApp { op, arg1, arg2 } => match (op, attribute(arg1).is_some()) {
                (BinaryOp::Eq, true) => (arg1, one_of(vec![literal(arg2)?])),
                (BinaryOp::Eq, false) => (arg2, one_of(vec![literal(arg1)?])),
                (BinaryOp::Contains, false) => (arg2, one_of(literals(arg1)?)),
                (BinaryOp::Contains, true) => (arg1, Test::ContainsAny(vec![literal(arg2)?])),
                (BinaryOp::ContainsAny, true) => (arg1, Test::ContainsAny(literals(arg2)?)),
                (BinaryOp::ContainsAll, true) => (arg1, Test::ContainsAll(literals(arg2)?)),
                _ => return None,
            },
            _ => (expr, one_of(vec![true.into()])),
        };
        Some(Self::Attribute(attribute(subject)?.into(), test))
    }

    /// What Cedar would say, if that is plain.
    pub fn evaluate(&self, context: &Context) -> Option<bool> {
        Some(match self {
            Self::Unknown => return None,
            Self::And(left, right) => left.evaluate(context)? && right.evaluate(context)?,
            Self::Or(left, right) => left.evaluate(context)? || right.evaluate(context)?,
            Self::Not(inner) => !inner.evaluate(context)?,
            Self::Attribute(name, test) => {
                let value = context.get(name)?;
                match (test, value.value_kind()) {
                    (Test::OneOf(set), _) => set.contains(value),
                    (Test::OneOfFew(values), _) => values.contains(value),
                    (Test::Like(pattern), ValueKind::Lit(Literal::String(text))) => pattern.matches(text),
                    (Test::ContainsAny(wanted), ValueKind::Set(set)) => wanted.iter().any(|one| set.contains(one)),
                    (Test::ContainsAll(wanted), ValueKind::Set(set)) => wanted.iter().all(|one| set.contains(one)),
                    _ => return None,
                }
            }
        })
    }
}

fn literal(expr: &Expr) -> Option<Value> {
    match expr.expr_kind() {
        ExprKind::Lit(literal) => Some(literal.clone().into()),
        _ => None,
    }
}

fn literals(expr: &Expr) -> Option<Vec<Value>> {
    match expr.expr_kind() {
        ExprKind::Set(members) => members.iter().map(literal).collect(),
        _ => None,
    }
}
