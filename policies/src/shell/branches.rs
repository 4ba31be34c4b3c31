//! The states that the shell could be in once a line has branched.

use super::state::ShellState;

/// Past this many, states are merged into one that knows only what they agree on.
const MAX_WORLDS: usize = 16;

#[derive(Clone, Default, PartialEq)]
pub struct ShellStates(Vec<ShellState>);

/// The states after a command, by its exit status.
#[derive(Default)]
pub struct Outcome {
    pub ok: ShellStates,
    pub failed: ShellStates,
}

impl ShellStates {
    pub fn add(&mut self, state: ShellState) {
        if self.0.iter().all(|known| known.ended) {
            self.0.clear();
        } else if state.ended || self.0.contains(&state) {
            return;
        }
        self.0.push(state);
        if self.0.len() > MAX_WORLDS {
            self.merge();
        }
    }

    pub fn with(mut self, others: impl IntoIterator<Item = ShellState>) -> Self {
        for state in others {
            self.add(state);
        }
        self
    }

    pub fn merge(&mut self) {
        if let Some((first, rest)) = self.0.split_first_mut() {
            for other in rest.iter() {
                first.merge(other);
            }
        }
        self.0.truncate(1);
    }

    pub fn first(&self) -> Option<&ShellState> {
        self.0.first()
    }

    pub fn map(self, mut change: impl FnMut(&mut ShellState)) -> Self {
        Self::default().with(self.into_iter().map(|mut state| {
            change(&mut state);
            state
        }))
    }
}

impl IntoIterator for ShellStates {
    type Item = ShellState;
    type IntoIter = std::vec::IntoIter<ShellState>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl From<ShellState> for ShellStates {
    fn from(state: ShellState) -> Self {
        Self(vec![state])
    }
}

impl Outcome {
    pub fn all(self) -> ShellStates {
        self.ok.with(self.failed)
    }

    pub fn with(self, other: Self) -> Self {
        Self { ok: self.ok.with(other.ok), failed: self.failed.with(other.failed) }
    }

    pub fn map(self, mut change: impl FnMut(&mut ShellState)) -> Self {
        Self { ok: self.ok.map(&mut change), failed: self.failed.map(change) }
    }
}

/// Either status is possible.
impl<T: Into<ShellStates>> From<T> for Outcome {
    fn from(states: T) -> Self {
        let ok: ShellStates = states.into();
        Self { failed: ok.clone(), ok }
    }
}
