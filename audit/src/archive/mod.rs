//! Months that have ended, in object storage. `docs/archive.md` describes the layout.
//!
//! Each chain has its own files and its own signed manifest, which is written last. So a run can stop at any moment,
//! and replicas that archive at once write the same bytes.

mod file;
mod read;
mod write;

use std::sync::Arc;

use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use serde::{Deserialize, Serialize};

use self::file::File;
pub use self::read::Extract;
pub use self::write::Archived;
use crate::Error;
use crate::checkpoint::Checkpoint;
use crate::keys::{Keyring, Signer};
use crate::notice::Notice;

const CHAINS: &str = "chains";

#[derive(Clone)]
pub struct Archive {
    objects: Arc<dyn ObjectStore>,
    keys: Keyring,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    month: String,
    chain: String,
    checkpoints: Vec<Checkpoint>,
    /// Of its erasures.
    notices: Vec<Notice>,
    files: Vec<File>,
}

impl Manifest {
    fn path(month: &str, chain: &str) -> Path {
        Path::from_iter([CHAINS, month, &format!("{chain}.json")])
    }

    fn length(&self) -> u64 {
        self.files.iter().map(|file| file.records).sum()
    }
}

impl Archive {
    pub fn new(objects: Arc<dyn ObjectStore>, keys: Keyring) -> Self {
        Self { objects, keys }
    }

    async fn get(&self, path: &Path) -> Result<Option<Vec<u8>>, Error> {
        match self.objects.get(path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            found => Ok(Some(found?.bytes().await?.into())),
        }
    }

    async fn manifest(&self, path: &Path) -> Result<Option<Manifest>, Error> {
        let Some(bytes) = self.get(path).await? else { return Ok(None) };
        let notice: Notice = serde_json::from_slice(&bytes).map_err(|_| damaged(path, "is not a manifest"))?;
        let manifest: Manifest = notice.open(&self.keys).map_err(|problem| damaged(path, &problem))?;
        match Manifest::path(&manifest.month, &manifest.chain) == *path {
            true => Ok(Some(manifest)),
            false => Err(damaged(path, "is another chain's")),
        }
    }

    /// Then deletes those of the `earlier` files that it no longer lists.
    async fn publish(&self, manifest: &Manifest, earlier: Vec<File>, signer: &Signer) -> Result<(), Error> {
        let signed = serde_json::to_vec(&Notice::sign(signer, manifest))?;
        self.objects.put(&Manifest::path(&manifest.month, &manifest.chain), signed.into()).await?;
        for file in earlier.iter().filter(|file| !manifest.files.contains(file)) {
            match self.objects.delete(&file.path.as_str().into()).await {
                Err(object_store::Error::NotFound { .. }) => {}
                deleted => deleted?,
            }
        }
        Ok(())
    }
}

fn damaged(path: &Path, problem: &str) -> Error {
    Error::Damaged(format!("{path} {problem}"))
}
