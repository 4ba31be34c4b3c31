//! Follows a line's control flow. Every branch is read, since exit statuses cannot be known.

use std::mem::{replace, take};
use std::rc::Rc;

use super::branches::{Outcome, ShellStates};
use super::field::{Field, unknown_names};
use super::state::{Feed, Function, Input, ShellState};
use super::syntax::{self, Dialect, Node, Word};
use super::{Hint, Limit, Reader, output};

/// How many turns of `for` loops, nested ones multiplied, are read one value at a time.
const MAX_TURNS: usize = 256;
/// A loop's states are merged after this many passes, and given up on after twice as many.
const EXACT_PASSES: usize = 3;

/// What belongs to one shell process, apart from its states.
#[derive(Default)]
pub struct Flow {
    /// The states at a `break`, a `return`, or a `continue` of an outer loop.
    pub jumps: ShellStates,
    /// The states at a plain `continue`, in this turn of the innermost loop.
    pub continues: ShellStates,
    /// The states at an expansion that can fail, after which bash skips the rest of the line.
    pub aborts: ShellStates,
    pub loops: usize,
    /// The variables made local by the function being read, if any is.
    pub locals: Option<Vec<String>>,
    calls: Vec<Rc<Node>>,
    turns: usize,
}

impl Reader<'_> {
    /// Reads shell text in the shell of `state`.
    pub(super) fn script(&mut self, text: &str, state: ShellState) -> Result<Outcome, Limit> {
        self.script_as(Dialect::Bash, text, state)
    }

    pub(super) fn script_as(&mut self, dialect: Dialect, text: &str, mut state: ShellState) -> Result<Outcome, Limit> {
        self.spend(text.len() * 4)?;
        match syntax::parse(text, dialect) {
            Ok(parsed) => self.walk(&parsed.script, state.into()),
            Err(syntax::Error::TooDeep) => Err(Limit::Depth),
            Err(syntax::Error::TooLong) => Err(Limit::Words),
            Err(error) => {
                let why = match error {
                    syntax::Error::Unsupported => Hint::UNREAD_SYNTAX,
                    _ => Hint::SYNTAX_ERROR,
                };
                self.unreadable(text, why, &state)?;
                state.blind = true;
                Ok(state.into())
            }
        }
    }

    /// Reads something that runs in another process, and gives the programs that it ran.
    pub(super) fn apart<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T, Limit>) -> Result<&[String], Limit> {
        let flow = Flow { calls: self.flow.calls.clone(), turns: self.flow.turns, ..Flow::default() };
        let (outer, start) = (replace(&mut self.flow, flow), self.ran.len());
        read(self)?;
        self.flow = outer;
        self.spend(self.ran.len() - start)?;
        Ok(self.ran.get(start..).unwrap_or_default())
    }

    pub(super) fn walk(&mut self, node: &Node, states: ShellStates) -> Result<Outcome, Limit> {
        self.spend(8)?;
        self.nested(|reader| match node {
            Node::Script(lines) => reader.lines(lines, states),
            Node::Sequence(nodes) => {
                nodes.iter().try_fold(states.into(), |so_far: Outcome, node| reader.step(node, so_far.all()))
            }
            Node::AndOr(first, rest) => reader.and_or(first, rest, states),
            Node::Not(inner) => {
                reader.condition(inner, states).map(|Outcome { ok, failed }| Outcome { ok: failed, failed: ok })
            }
            Node::Subshell(inner) => reader.apart(|reader| reader.walk(inner, states.clone())).map(|_| states.into()),
            Node::If { arms, otherwise } => reader.if_arms(arms, otherwise, states),
            Node::Loop { test, body } => reader.repeat(states, |reader, states| {
                let Outcome { ok, failed } = reader.condition(test, states)?;
                Ok(reader.walk(body, ok)?.all().with(failed))
            }),
            _ => states
                .into_iter()
                .try_fold(Outcome::default(), |so_far, state| Ok(so_far.with(reader.in_state(node, state)?))),
        })
    }

    /// One command of a list. Under `set -e`, the list does not go on from a `cd` that failed.
    fn step(&mut self, node: &Node, mut states: ShellStates) -> Result<Outcome, Limit> {
        if self.is_coarse {
            states.merge();
        }
        let mut outcome = self.walk(node, states)?;
        if self.conditions == 0 && matches!(node, Node::Simple { .. }) {
            outcome.failed = outcome.failed.map(|state| state.ended |= state.exits_on_error && state.missed.is_some());
        }
        Ok(outcome)
    }

    fn condition(&mut self, node: &Node, states: ShellStates) -> Result<Outcome, Limit> {
        self.conditions += 1;
        let outcome = self.walk(node, states)?;
        self.conditions -= 1;
        Ok(outcome)
    }

    /// The commands that expand words, which each state does in its own way.
    fn in_state(&mut self, node: &Node, mut state: ShellState) -> Result<Outcome, Limit> {
        // A change may copy these, and a function's definition keeps its copy.
        let each = if matches!(node, Node::Function { .. }) { 64 } else { 4 };
        self.spend((state.variables.len() + state.functions.len()) * each)?;
        match node {
            Node::Simple { words, redirects } => self.simple(words, redirects, state),
            Node::Redirected(inner, redirects) => {
                self.redirected(redirects, state, |reader, state| reader.walk(inner, state.into()))
            }
            Node::Pipeline(stages) => self.pipeline(stages, state),
            Node::Case { words, bodies } => self.case(words, bodies, state),
            Node::For { name, values, body } => self.for_values(name, values.as_deref(), body, state),
            Node::Function { name, body } => Ok(self.define(name, body, state)),
            Node::Test { words, arithmetic } => {
                for word in words {
                    let field = self.expand_whole(word, &mut state)?;
                    self.checked.extend(unknown_names(&field.text).map(str::to_owned));
                    if *arithmetic {
                        self.evaluate(&field, &mut state);
                    }
                }
                Ok(state.into())
            }
            _ => self.walk(node, state.into()),
        }
    }

    fn lines(&mut self, lines: &[Node], states: ShellStates) -> Result<Outcome, Limit> {
        let outer = take(&mut self.flow.aborts);
        let mut outcome = Outcome::from(states);
        for line in lines {
            outcome = self.step(line, outcome.all())?;
            outcome.failed = outcome.failed.with(take(&mut self.flow.aborts));
        }
        self.flow.aborts = outer;
        Ok(outcome)
    }

    fn and_or(&mut self, first: &Node, rest: &[(bool, Node)], states: ShellStates) -> Result<Outcome, Limit> {
        let mut outcome = self.condition(first, states)?;
        for (on_success, node) in rest {
            let taken = take(if *on_success { &mut outcome.ok } else { &mut outcome.failed });
            outcome = self.condition(node, taken)?.with(outcome);
        }
        Ok(outcome)
    }

    fn if_arms(&mut self, arms: &[(Node, Node)], otherwise: &Node, mut states: ShellStates) -> Result<Outcome, Limit> {
        let mut outcome = Outcome::default();
        for (test, body) in arms {
            let Outcome { ok, failed } = self.condition(test, states)?;
            outcome = outcome.with(self.walk(body, ok)?);
            states = failed;
        }
        Ok(outcome.with(self.walk(otherwise, states)?))
    }

    fn case(&mut self, words: &[Word], bodies: &[Node], mut state: ShellState) -> Result<Outcome, Limit> {
        let mut states = ShellStates::from(state.clone());
        for word in words {
            self.expand_whole(word, &mut state)?;
            states.add(state.clone());
        }
        // With `;&`, any arm may follow those before it.
        bodies
            .iter()
            .try_fold(states, |states, body| Ok(self.walk(body, states.clone())?.all().with(states)))
            .map(Outcome::from)
    }

    fn pipeline(&mut self, stages: &[Node], state: ShellState) -> Result<Outcome, Limit> {
        let mut stage_state = state.clone();
        for stage in stages {
            let mut feed = match &stage_state.input {
                Input::Pipe(feed) => Feed { all: feed.all.clone(), ..Feed::default() },
                _ => Feed::default(),
            };
            let ran = self.apart(|reader| reader.walk(stage, stage_state.clone().into()))?;
            feed.last = ran.last().cloned().unwrap_or_default();
            feed.all.extend(ran.iter().cloned());
            feed.printed = take(&mut self.printed);
            feed.text = output::exactly(stage, &state).map(Field::literal);
            self.spend(feed.all.len() * 16)?;
            stage_state.input = Input::Pipe(Rc::new(feed));
        }
        Ok(state.into())
    }

    fn for_values(
        &mut self,
        name: &str,
        values: Option<&[Word]>,
        body: &Node,
        mut state: ShellState,
    ) -> Result<Outcome, Limit> {
        let values = values.map(|words| self.expand_all(words, &mut state)).transpose()?;
        let turns = self.flow.turns.max(1);
        let most = if self.is_coarse { 0 } else { MAX_TURNS };
        let values = values.filter(|values| !values.is_empty() && values.len() * turns <= most);
        self.checked.insert(name.into());
        let values = values.unwrap_or_else(|| vec![Field::unknown(name, true)]);
        self.flow.turns = turns * values.len();
        let (mut states, mut left) = (ShellStates::from(state), ShellStates::default());
        for value in values {
            let is_one_turn = value.is_literal() && !value.splits;
            let turn = |reader: &mut Self, states: ShellStates| {
                let mut entered = ShellStates::default();
                for mut state in states {
                    reader.assign(name, Some(vec![Field { splits: false, ..value.clone() }]), &mut state)?;
                    entered.add(state);
                }
                Ok(reader.walk(body, entered)?.all())
            };
            states = if is_one_turn { self.pass(states, turn)? } else { self.repeat(states, turn)?.all() };
            left = left.with(self.flow.jumps.clone());
        }
        self.flow.turns = turns;
        // After a `break`, the turns that follow may not have run.
        Ok(states.with(left).into())
    }

    /// Reads a loop's body until another pass would find no new state.
    fn repeat(
        &mut self,
        mut states: ShellStates,
        mut body: impl FnMut(&mut Self, ShellStates) -> Result<ShellStates, Limit>,
    ) -> Result<Outcome, Limit> {
        for pass in 1..=2 * EXACT_PASSES {
            if pass == 2 * EXACT_PASSES {
                states = states.map(|state| state.blind = true);
            }
            let mut next = states.clone().with(self.pass(states.clone(), &mut body)?);
            if next != states && (pass >= EXACT_PASSES || self.is_coarse) {
                next.merge();
            }
            if next == replace(&mut states, next.clone()) {
                break;
            }
        }
        Ok(states.into())
    }

    fn pass(
        &mut self,
        states: ShellStates,
        body: impl FnOnce(&mut Self, ShellStates) -> Result<ShellStates, Limit>,
    ) -> Result<ShellStates, Limit> {
        // Jumps stay on record while an enclosing loop or function could be their target.
        if self.flow.loops == 0 && self.flow.locals.is_none() {
            self.flow.jumps = ShellStates::default();
        }
        self.flow.loops += 1;
        let outer = take(&mut self.flow.continues);
        let after = body(self, states)?.with(replace(&mut self.flow.continues, outer));
        self.flow.loops -= 1;
        Ok(after.with(self.flow.jumps.clone()))
    }

    fn define(&mut self, name: &str, body: &Rc<Node>, mut state: ShellState) -> Outcome {
        let function = Function { id: self.definitions.len(), body: Rc::clone(body), is_certain: true };
        self.definitions.push((Rc::clone(body), state.clone(), false));
        // Bash calls this one by itself, with any command that it cannot find.
        if name != "command_not_found_handle" {
            Rc::make_mut(&mut state.functions).insert(name.into(), function);
        }
        state.into()
    }

    pub(super) fn call(
        &mut self,
        function: &Function,
        words: &[Field],
        mut state: ShellState,
    ) -> Result<Outcome, Limit> {
        if self.flow.calls.iter().any(|open| Rc::ptr_eq(open, &function.body)) {
            self.unreadable(&Field::join(words).text, Hint::RECURSION, &state)?;
            return Ok(state.into());
        }
        // The body is read once, as that of a function that is called out of sight.
        if self.is_coarse {
            (state.blind, state.cwd_is_known) = (true, false);
            return Ok(state.into());
        }
        if let Some((_, _, is_read)) = self.definitions.get_mut(function.id) {
            *is_read = true;
        }
        let arguments = replace(&mut state.arguments, words.get(1..).map(Rc::from));
        let outer = (take(&mut self.flow.jumps), take(&mut self.flow.loops), self.flow.locals.replace(Vec::new()));
        self.flow.calls.push(Rc::clone(&function.body));
        let outcome = self.walk(&function.body, state.into())?;
        self.flow.calls.pop();
        let outcome = outcome.with(replace(&mut self.flow.jumps, outer.0).into());
        self.flow.loops = outer.1;
        let locals = replace(&mut self.flow.locals, outer.2).unwrap_or_default();
        Ok(outcome.map(|state| {
            state.arguments.clone_from(&arguments);
            for name in locals.iter() {
                state.reset(name);
            }
        }))
    }

    /// Reads the functions that could be called out of sight, with nothing known of their arguments.
    pub(super) fn uncalled_functions(&mut self) -> Result<(), Limit> {
        let mut next = 0;
        while let Some((body, mut state, is_read)) = self.definitions.get(next).cloned() {
            next += 1;
            if !is_read || self.interactive {
                state.forget_all();
                self.apart(|reader| reader.walk(&body, state.into()))?;
            }
        }
        Ok(())
    }
}
