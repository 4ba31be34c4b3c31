//! A rule's condition as tests that the guard can run with no Cedar.
//!
//! Each test may say yes too often, and never too seldom. A part that cannot be translated could come out either way.

use cedar_policy_core::ast::{BinaryOp, Expr, ExprKind, Literal, UnaryOp, Var};
use sandgate_guard_protocol::{Pattern, Test};

use super::evaluator::Evaluator;
use super::{Condition, Like, attribute, is_marks, is_variable};
use crate::engine::watch::{all, any, in_system_directory, not, size};

/// An `if` repeats its test in both results, which must not double at every level.
const LARGEST_REPEATED_TEST: usize = 64;
/// Cedar's extension functions that have an answer for every input.
const TOTAL_FUNCTIONS: &str = "isInRange isIpv4 isIpv6 isLoopback isMulticast toTime toDays toHours toMinutes toSeconds \
    toMilliseconds lessThan lessThanOrEqual greaterThan greaterThanOrEqual";

/// When a condition could be true, could be false, and could fail to evaluate.
pub struct Outcomes {
    pub holds: Test,
    pub misses: Test,
    pub fails: Test,
}

/// What the guard's tests are about.
#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    Program,
    File,
}

impl Evaluator<'_> {
    /// The attributes that the request's context has are fixed. The others, and the sandbox's marks, could be anything.
    pub fn outcomes(&self, condition: &Condition, subject: Subject) -> Outcomes {
        self.part(&condition.given_action, subject)
    }

    fn part(&self, expr: &Expr, subject: Subject) -> Outcomes {
        let part = |expr| self.part(expr, subject);
        match expr.expr_kind() {
            ExprKind::And { left, right } => part(left).and(|| part(right)),
            ExprKind::Or { left, right } => part(left).negated().and(|| part(right).negated()).negated(),
            ExprKind::UnaryApp { op: UnaryOp::Not, arg } => part(arg).negated(),
            ExprKind::If { test_expr, then_expr, else_expr } => {
                part(test_expr).choose(part(then_expr), part(else_expr))
            }
            _ if self.is_fixed(expr) => {
                let result = self.evaluate(expr);
                let when = |happens| if happens { Test::ALWAYS } else { Test::NEVER };
                Outcomes {
                    holds: when(result == Ok(true)),
                    misses: when(result == Ok(false)),
                    fails: when(result.is_err()),
                }
            }
            _ => comparison(expr, subject).unwrap_or_else(|| Outcomes {
                fails: if expr.subexpressions().any(|part| self.could_fail(part)) { Test::ALWAYS } else { Test::NEVER },
                ..Outcomes::only_if(Test::ALWAYS)
            }),
        }
    }

    fn is_fixed(&self, expr: &Expr) -> bool {
        let uses = expr.subexpressions().filter(|part| is_variable(part, Var::Context)).count();
        let fixed = expr.subexpressions().filter_map(attribute).filter(|name| self.context.contains_key(*name)).count();
        uses == fixed && !expr.subexpressions().any(is_marks)
    }

    /// Whether this step itself could fail. Rules are validated, which leaves overflow and entities that are not there.
    fn could_fail(&self, step: &Expr) -> bool {
        let is_partial = match step.expr_kind() {
            ExprKind::GetAttr { expr, .. } => !is_variable(expr, Var::Context) && !is_variable(expr, Var::Resource),
            ExprKind::BinaryApp { op, .. } => {
                matches!(op, BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul | BinaryOp::GetTag)
            }
            ExprKind::UnaryApp { op, .. } => *op == UnaryOp::Neg,
            ExprKind::ExtensionFunctionApp { fn_name, .. } => {
                !TOTAL_FUNCTIONS.split_whitespace().any(|name| fn_name.to_string() == name)
            }
            _ => false,
        };
        is_partial && (!self.is_fixed(step) || self.evaluate(step).is_err())
    }
}

impl Outcomes {
    fn exactly(test: Test) -> Self {
        Self { misses: not(test.clone()), holds: test, fails: Test::NEVER }
    }

    fn only_if(test: Test) -> Self {
        Self { holds: test, misses: Test::ALWAYS, fails: Test::NEVER }
    }

    fn negated(self) -> Self {
        Self { holds: self.misses, misses: self.holds, fails: self.fails }
    }

    fn and(self, right: impl FnOnce() -> Self) -> Self {
        if self.holds == Test::NEVER {
            return self;
        }
        let right = right();
        Self {
            fails: any([self.fails, all([repeatable(&self.holds), right.fails])]),
            holds: all([self.holds, right.holds]),
            misses: any([self.misses, right.misses]),
        }
    }

    fn choose(self, then: Self, otherwise: Self) -> Self {
        let either = |one, other| any([all([repeatable(&self.holds), one]), all([repeatable(&self.misses), other])]);
        Self {
            holds: either(then.holds, otherwise.holds),
            misses: either(then.misses, otherwise.misses),
            fails: any([either(then.fails, otherwise.fails), self.fails.clone()]),
        }
    }
}

fn repeatable(test: &Test) -> Test {
    if size(test) > LARGEST_REPEATED_TEST { Test::ALWAYS } else { test.clone() }
}

/// A test of one attribute against literals.
fn comparison(expr: &Expr, subject: Subject) -> Option<Outcomes> {
    let (op, left, right) = match expr.expr_kind() {
        ExprKind::Like { expr, pattern } => {
            return one_of(attribute(expr)?, vec![Like::new(pattern).pattern()], subject);
        }
        ExprKind::BinaryApp { op, arg1, arg2 } => (op, arg1, arg2),
        _ => return None,
    };
    match (op, attribute(left)) {
        (BinaryOp::Eq, Some(name)) => one_of(name, vec![literal(right)?], subject),
        (BinaryOp::Eq, None) => one_of(attribute(right)?, vec![literal(left)?], subject),
        (BinaryOp::Contains, None) => one_of(attribute(right)?, literals(left)?, subject),
        (BinaryOp::Contains, Some("args")) => Some(Outcomes::exactly(Test::Argument(literal(right)?))),
        (BinaryOp::ContainsAny, Some("args")) => {
            Some(Outcomes::exactly(any(literals(right)?.into_iter().map(Test::Argument))))
        }
        (BinaryOp::ContainsAll, Some("args")) => {
            Some(Outcomes::exactly(all(literals(right)?.into_iter().map(Test::Argument))))
        }
        _ => None,
    }
}

/// The attribute `name` matches one of `patterns`.
fn one_of(name: &str, patterns: Vec<Pattern>, subject: Subject) -> Option<Outcomes> {
    let matches_empty = patterns.iter().any(|pattern| pattern.matches(""));
    let patterns = patterns.into_iter();
    Some(match (subject, name) {
        (Subject::File, "path") => Outcomes::exactly(any(patterns.map(Test::Path))),
        (Subject::Program, "program") => Outcomes::exactly(any(patterns.map(Test::Name))),
        // A version may follow the tool's name.
        (Subject::Program, "tool") => {
            Outcomes::only_if(any(patterns.map(|it| Test::Name(Pattern([it.0, vec![String::new()]].concat())))))
        }
        (Subject::Program, "program_path") => {
            let elsewhere = any(patterns.filter(|pattern| pattern.0 != [""]).map(Test::Path));
            Outcomes::exactly(match matches_empty {
                true => any([in_system_directory(), elsewhere]),
                false => all([elsewhere, not(in_system_directory())]),
            })
        }
        (Subject::Program, "subcommand") if !matches_empty => Outcomes::only_if(any(patterns.map(Test::Argument))),
        (Subject::Program, "command" | "line") => Outcomes::only_if(any(patterns.map(|pattern| has_words(&pattern)))),
        _ => return None,
    })
}

/// A command is its program and arguments joined by spaces, so text with no space in it lies within one of them.
fn has_words(pattern: &Pattern) -> Test {
    let words = pattern.0.iter().flat_map(|piece| piece.split(' ')).filter(|word| !word.is_empty());
    all(words.map(|word| {
        let within = Pattern(vec![String::new(), word.to_owned(), String::new()]);
        any([Test::Path(within.clone()), Test::Argument(within)])
    }))
}

fn literal(expr: &Expr) -> Option<Pattern> {
    match expr.expr_kind() {
        ExprKind::Lit(Literal::String(text)) => Some(Pattern(vec![text.to_string()])),
        _ => None,
    }
}

fn literals(expr: &Expr) -> Option<Vec<Pattern>> {
    match expr.expr_kind() {
        ExprKind::Set(members) => members.iter().map(literal).collect(),
        _ => None,
    }
}
