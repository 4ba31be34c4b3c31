//! The states that the shell could be in once a line has branched.

use super::world::World;

/// Past this many, worlds are merged into one that knows only what they agree on.
const MAX_WORLDS: usize = 16;

#[derive(Clone, Default, PartialEq)]
pub struct Worlds(Vec<World>);

/// The worlds after a command, by its exit status.
#[derive(Default)]
pub struct Outcome {
    pub ok: Worlds,
    pub failed: Worlds,
}

impl Worlds {
    pub fn add(&mut self, world: World) {
        if self.0.iter().all(|known| known.ended) {
            self.0.clear();
        } else if world.ended || self.0.contains(&world) {
            return;
        }
        self.0.push(world);
        if self.0.len() > MAX_WORLDS {
            self.merge();
        }
    }

    pub fn with(mut self, others: impl IntoIterator<Item = World>) -> Self {
        for world in others {
            self.add(world);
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

    pub fn first(&self) -> Option<&World> {
        self.0.first()
    }

    pub fn map(self, mut change: impl FnMut(&mut World)) -> Self {
        Self::default().with(self.into_iter().map(|mut world| {
            change(&mut world);
            world
        }))
    }
}

impl IntoIterator for Worlds {
    type Item = World;
    type IntoIter = std::vec::IntoIter<World>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl From<World> for Worlds {
    fn from(world: World) -> Self {
        Self(vec![world])
    }
}

impl Outcome {
    pub fn all(self) -> Worlds {
        self.ok.with(self.failed)
    }

    pub fn with(self, other: Self) -> Self {
        Self { ok: self.ok.with(other.ok), failed: self.failed.with(other.failed) }
    }

    pub fn map(self, mut change: impl FnMut(&mut World)) -> Self {
        Self { ok: self.ok.map(&mut change), failed: self.failed.map(change) }
    }
}

/// Either status is possible.
impl<T: Into<Worlds>> From<T> for Outcome {
    fn from(worlds: T) -> Self {
        let ok: Worlds = worlds.into();
        Self { failed: ok.clone(), ok }
    }
}
