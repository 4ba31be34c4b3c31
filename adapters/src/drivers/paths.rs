//! Relative paths. Policy supposes where they start, and a provider looks that up in the image. So the provider is sent
//! only absolute paths, and one that is not what policy supposed is decided again.

use std::sync::Arc;

use async_trait::async_trait;
use sandgate_policies::{Exec, Operation, Sandbox};

use crate::{Link, Refusal};

/// Where a relative path starts.
#[derive(Clone, Copy, Debug)]
pub enum Start {
    Home,
    WorkingDirectory,
}

/// A provider that can say where relative paths start.
#[async_trait]
pub trait Directories: Send + Sync {
    async fn ask(&self, link: &dyn Link, start: Start, user: Option<&str>) -> Result<String, Refusal>;
}

/// Finds the paths of one call.
pub struct Locator<D> {
    pub sandbox: Arc<Sandbox>,
    pub user: Option<String>,
    pub provider: D,
}

impl<D: Directories> Locator<D> {
    /// The path to send in place of this one.
    pub async fn absolute(&self, link: &dyn Link, path: &str) -> Result<String, Refusal> {
        let (start, rest) = match path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/')) {
            Some(rest) => (Start::Home, rest),
            None if path.starts_with('/') => return Ok(path.to_owned()),
            None => (Start::WorkingDirectory, path),
        };
        Ok(self.sandbox.decided_path(None, None, &format!("{}/{rest}", self.directory(link, start).await?)))
    }

    /// Decides again those of these allowed operations that lead elsewhere than policy supposed.
    pub async fn confirm(&self, link: &dyn Link, operations: &[Operation]) -> Result<(), Refusal> {
        let mut elsewhere = Vec::new();
        for mut operation in operations.iter().cloned() {
            let path = match &mut operation {
                Operation::File { path, .. } => path,
                Operation::Exec(Exec { cwd: Some(cwd), .. }) => cwd,
                _ => continue,
            };
            let real = self.absolute(link, path).await?;
            if !path.starts_with('/') && real != self.sandbox.decided_path(self.user.as_deref(), None, path) {
                *path = real;
                elsewhere.push(operation);
            }
        }
        if elsewhere.is_empty() { Ok(()) } else { link.admit(elsewhere.into()).await.map(drop) }
    }

    /// The sandbox is asked once. Whatever it answers, that answer is what is decided on and sent.
    async fn directory(&self, link: &dyn Link, start: Start) -> Result<String, Refusal> {
        let name = format!("directory:{start:?}:{}", self.user.as_deref().unwrap_or_default());
        if let Some(known) = link.sandboxes().secret(&name) {
            return Ok(known);
        }
        let found = self.provider.ask(link, start, self.user.as_deref()).await?;
        if !found.starts_with('/') || found.len() > 4096 {
            return Err(Refusal::failed("the sandbox did not say where relative paths start; give an absolute path"));
        }
        link.sandboxes().store_secrets([(name, found.clone())].into()).await?;
        Ok(found)
    }
}

/// For a provider that cannot be asked where relative paths start: refuses one that climbs out of there.
pub fn stays_below(path: &str) -> Result<(), Refusal> {
    if path.starts_with('/') || !path.split('/').any(|part| part == "..") {
        return Ok(());
    }
    Err(Refusal::invalid("a relative path cannot hold `..` at this provider; give the absolute path"))
}
