//! Follows a line's control flow. Every branch is read, since exit statuses cannot be known.

use std::mem::{replace, take};
use std::rc::Rc;

use super::branches::{Outcome, Worlds};
use super::field::Field;
use super::syntax::{self, Dialect, Node, Word};
use super::world::{Feed, Function, Input, World};
use super::{Limit, Reader};

/// How many turns of `for` loops, nested ones multiplied, are read one value at a time.
const MAX_TURNS: usize = 256;
/// A loop's worlds are merged after this many passes, and given up on after twice as many.
const EXACT_PASSES: usize = 3;

/// What belongs to one shell process, apart from its worlds.
#[derive(Default)]
pub struct Flow {
    /// Worlds at a `break`, `continue` or `return`.
    pub jumps: Worlds,
    /// Worlds at an expansion that can fail, after which bash skips the rest of the line.
    pub aborts: Worlds,
    pub loops: usize,
    /// The variables made local by the function being read, if any is.
    pub locals: Option<Vec<String>>,
    calls: Vec<Rc<Node>>,
    turns: usize,
}

impl Reader<'_> {
    /// Reads shell text in the shell of `world`.
    pub(super) fn script(&mut self, text: &str, world: World) -> Result<Outcome, Limit> {
        self.script_as(Dialect::Bash, text, world)
    }

    pub(super) fn script_as(&mut self, dialect: Dialect, text: &str, mut world: World) -> Result<Outcome, Limit> {
        self.spend(text.len() * 4)?;
        match syntax::parse(text, dialect) {
            Ok(parsed) => self.walk(&parsed.script, world.into()),
            Err(syntax::Error::TooDeep) => Err(Limit::Depth),
            Err(error) => {
                let why = match error {
                    syntax::Error::Unsupported => "it uses shell syntax that is not read",
                    _ => "it has a syntax error",
                };
                self.unreadable(text, why, &world)?;
                world.blind = true;
                Ok(world.into())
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

    pub(super) fn walk(&mut self, node: &Node, worlds: Worlds) -> Result<Outcome, Limit> {
        self.spend(8)?;
        self.nested(|reader| match node {
            Node::Script(lines) => reader.lines(lines, worlds),
            Node::Sequence(nodes) => {
                nodes.iter().try_fold(worlds.into(), |so_far: Outcome, node| reader.walk(node, so_far.all()))
            }
            Node::AndOr(first, rest) => reader.and_or(first, rest, worlds),
            Node::Not(inner) => {
                reader.walk(inner, worlds).map(|Outcome { ok, failed }| Outcome { ok: failed, failed: ok })
            }
            Node::Subshell(inner) => reader.apart(|reader| reader.walk(inner, worlds.clone())).map(|_| worlds.into()),
            Node::If { arms, otherwise } => reader.if_arms(arms, otherwise, worlds),
            Node::Loop { test, body } => reader.repeat(worlds, |reader, worlds| {
                let Outcome { ok, failed } = reader.walk(test, worlds)?;
                Ok(reader.walk(body, ok)?.all().with(failed))
            }),
            _ => worlds
                .into_iter()
                .try_fold(Outcome::default(), |so_far, world| Ok(so_far.with(reader.in_world(node, world)?))),
        })
    }

    /// The commands that expand words, which each world does in its own way.
    fn in_world(&mut self, node: &Node, mut world: World) -> Result<Outcome, Limit> {
        // A change may copy these, and a function's definition keeps its copy.
        let each = if matches!(node, Node::Function { .. }) { 64 } else { 4 };
        self.spend((world.variables.len() + world.functions.len()) * each)?;
        match node {
            Node::Simple { words, redirects } => self.simple(words, redirects, world),
            Node::Redirected(inner, redirects) => {
                self.redirected(redirects, world, |reader, world| reader.walk(inner, world.into()))
            }
            Node::Pipeline(stages) => self.pipeline(stages, world),
            Node::Case { words, bodies } => self.case(words, bodies, world),
            Node::For { name, values, body } => self.for_values(name, values.as_deref(), body, world),
            Node::Function { name, body } => Ok(self.define(name, body, world)),
            Node::Test { words, arithmetic } => {
                for word in words {
                    let field = self.expand_whole(word, &mut world)?;
                    if *arithmetic {
                        self.evaluate(&field, &mut world);
                    }
                }
                Ok(world.into())
            }
            _ => self.walk(node, world.into()),
        }
    }

    fn lines(&mut self, lines: &[Node], worlds: Worlds) -> Result<Outcome, Limit> {
        let outer = take(&mut self.flow.aborts);
        let mut outcome = Outcome::from(worlds);
        for line in lines {
            outcome = self.walk(line, outcome.all())?;
            outcome.failed = outcome.failed.with(take(&mut self.flow.aborts));
        }
        self.flow.aborts = outer;
        Ok(outcome)
    }

    fn and_or(&mut self, first: &Node, rest: &[(bool, Node)], worlds: Worlds) -> Result<Outcome, Limit> {
        let mut outcome = self.walk(first, worlds)?;
        for (on_success, node) in rest {
            let taken = take(if *on_success { &mut outcome.ok } else { &mut outcome.failed });
            outcome = self.walk(node, taken)?.with(outcome);
        }
        Ok(outcome)
    }

    fn if_arms(&mut self, arms: &[(Node, Node)], otherwise: &Node, mut worlds: Worlds) -> Result<Outcome, Limit> {
        let mut outcome = Outcome::default();
        for (test, body) in arms {
            let Outcome { ok, failed } = self.walk(test, worlds)?;
            outcome = outcome.with(self.walk(body, ok)?);
            worlds = failed;
        }
        Ok(outcome.with(self.walk(otherwise, worlds)?))
    }

    fn case(&mut self, words: &[Word], bodies: &[Node], mut world: World) -> Result<Outcome, Limit> {
        let mut worlds = Worlds::from(world.clone());
        for word in words {
            self.expand_whole(word, &mut world)?;
            worlds.add(world.clone());
        }
        // With `;&`, any arm may follow those before it.
        bodies
            .iter()
            .try_fold(worlds, |worlds, body| Ok(self.walk(body, worlds.clone())?.all().with(worlds)))
            .map(Outcome::from)
    }

    fn pipeline(&mut self, stages: &[Node], world: World) -> Result<Outcome, Limit> {
        let mut stage_world = world.clone();
        for stage in stages {
            let mut feed = match &stage_world.input {
                Input::Pipe(feed) => Feed { all: feed.all.clone(), ..Feed::default() },
                _ => Feed::default(),
            };
            let ran = self.apart(|reader| reader.walk(stage, stage_world.clone().into()))?;
            feed.last = ran.last().cloned().unwrap_or_default();
            feed.all.extend(ran.iter().cloned());
            feed.printed = take(&mut self.printed);
            self.spend(feed.all.len() * 16)?;
            stage_world.input = Input::Pipe(Rc::new(feed));
        }
        Ok(world.into())
    }

    fn for_values(
        &mut self,
        name: &str,
        values: Option<&[Word]>,
        body: &Node,
        mut world: World,
    ) -> Result<Outcome, Limit> {
        let values = values.map(|words| self.expand_all(words, &mut world)).transpose()?;
        let turns = self.flow.turns.max(1);
        let values = values.filter(|values| !values.is_empty() && values.len() * turns <= MAX_TURNS);
        let values = values.unwrap_or_else(|| vec![Field::unknown(name, true)]);
        self.flow.turns = turns * values.len();
        let (mut worlds, mut left) = (Worlds::from(world), Worlds::default());
        for value in values {
            let is_one_turn = value.is_literal() && !value.splits;
            let turn = |reader: &mut Self, worlds: Worlds| {
                let mut entered = Worlds::default();
                for mut world in worlds {
                    reader.assign(name, Some(vec![Field { splits: false, ..value.clone() }]), &mut world)?;
                    entered.add(world);
                }
                Ok(reader.walk(body, entered)?.all())
            };
            worlds = if is_one_turn { self.pass(worlds, turn)? } else { self.repeat(worlds, turn)?.all() };
            left = left.with(self.flow.jumps.clone());
        }
        self.flow.turns = turns;
        // After a `break`, the turns that follow may not have run.
        Ok(worlds.with(left).into())
    }

    /// Reads a loop's body until another pass would find no new world.
    fn repeat(
        &mut self,
        mut worlds: Worlds,
        mut body: impl FnMut(&mut Self, Worlds) -> Result<Worlds, Limit>,
    ) -> Result<Outcome, Limit> {
        for pass in 1..=2 * EXACT_PASSES {
            if pass == 2 * EXACT_PASSES {
                worlds = worlds.map(|world| world.blind = true);
            }
            let mut next = worlds.clone().with(self.pass(worlds.clone(), &mut body)?);
            if next != worlds && pass >= EXACT_PASSES {
                next.merge();
            }
            if next == replace(&mut worlds, next.clone()) {
                break;
            }
        }
        Ok(worlds.into())
    }

    fn pass(
        &mut self,
        worlds: Worlds,
        body: impl FnOnce(&mut Self, Worlds) -> Result<Worlds, Limit>,
    ) -> Result<Worlds, Limit> {
        // Jumps stay on record while an enclosing loop or function could be their target.
        if self.flow.loops == 0 && self.flow.locals.is_none() {
            self.flow.jumps = Worlds::default();
        }
        self.flow.loops += 1;
        let after = body(self, worlds)?;
        self.flow.loops -= 1;
        Ok(after.with(self.flow.jumps.clone()))
    }

    fn define(&mut self, name: &str, body: &Rc<Node>, mut world: World) -> Outcome {
        let function = Function { id: self.definitions.len(), body: Rc::clone(body), is_certain: true };
        self.definitions.push((Rc::clone(body), world.clone(), false));
        // Bash calls this one by itself, with any command that it cannot find.
        if name != "command_not_found_handle" {
            Rc::make_mut(&mut world.functions).insert(name.into(), function);
        }
        world.into()
    }

    pub(super) fn call(&mut self, function: &Function, words: &[Field], mut world: World) -> Result<Outcome, Limit> {
        if self.flow.calls.iter().any(|open| Rc::ptr_eq(open, &function.body)) {
            self.unreadable(&Field::join(words).text, "the function calls itself", &world)?;
            return Ok(world.into());
        }
        if let Some((_, _, is_read)) = self.definitions.get_mut(function.id) {
            *is_read = true;
        }
        let arguments = replace(&mut world.arguments, words.get(1..).map(Rc::from));
        let outer = (take(&mut self.flow.jumps), take(&mut self.flow.loops), self.flow.locals.replace(Vec::new()));
        self.flow.calls.push(Rc::clone(&function.body));
        let outcome = self.walk(&function.body, world.into())?;
        self.flow.calls.pop();
        let outcome = outcome.with(replace(&mut self.flow.jumps, outer.0).into());
        self.flow.loops = outer.1;
        let locals = replace(&mut self.flow.locals, outer.2).unwrap_or_default();
        Ok(outcome.map(|world| {
            world.arguments.clone_from(&arguments);
            for name in locals.iter() {
                world.reset(name);
            }
        }))
    }

    /// Reads the functions that could be called out of sight, with nothing known of their arguments.
    pub(super) fn uncalled_functions(&mut self) -> Result<(), Limit> {
        let mut next = 0;
        while let Some((body, mut world, is_read)) = self.definitions.get(next).cloned() {
            next += 1;
            if !is_read || self.interactive {
                world.forget_all();
                self.apart(|reader| reader.walk(&body, world.into()))?;
            }
        }
        Ok(())
    }
}
