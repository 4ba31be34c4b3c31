//! Volumes, which can be made, listed and deleted. They have no contents, so none can be mounted.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::web::Failure;

#[derive(Clone)]
pub struct Volume {
    pub id: String,
    pub name: String,
}

#[derive(Clone, Default)]
pub struct Volumes(Arc<Mutex<Vec<Volume>>>);

impl Volumes {
    pub fn create(&self, id: String, name: &str) -> Result<Volume, Failure> {
        if !name.is_empty() && self.find(name).is_ok() {
            return Err(Failure::conflict(format!("a volume named {name} already exists")));
        }
        let volume = Volume { id, name: name.to_owned() };
        self.0.lock().push(volume.clone());
        Ok(volume)
    }

    pub fn all(&self) -> Vec<Volume> {
        self.0.lock().clone()
    }

    /// By name or id.
    pub fn find(&self, name: &str) -> Result<Volume, Failure> {
        let found = self.all().into_iter().find(|it| it.id == name || it.name == name);
        found.ok_or_else(|| Failure::not_found(format!("volume {name} not found")))
    }

    pub fn delete(&self, name: &str) -> Result<Volume, Failure> {
        self.find(name).inspect(|volume| self.0.lock().retain(|it| it.id != volume.id))
    }

    /// Fails if there is any: for one that does not exist, as a provider would.
    pub fn mount<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<(), Failure> {
        let found: Result<Vec<_>, _> = names.into_iter().map(|name| self.find(name)).collect();
        if found?.is_empty() { Ok(()) } else { Err(Failure::unsupported("mounting a volume")) }
    }
}
