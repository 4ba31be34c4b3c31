//! A sandbox's files. Paths may be relative to its home.

use std::collections::BTreeMap;
use std::io;

use tokio::fs::File;
use tokio::io::{AsyncRead, BufReader};

use super::wire::Call;
use super::{CHUNK, Entry, Sandbox};

impl Sandbox {
    pub async fn open(&self, path: &str) -> io::Result<File> {
        Ok(File::from_std(self.descriptor(Call::Open { path: self.resolve(path) }).await?.into()))
    }

    /// `mode` is that of C's `fopen`.
    pub async fn open_as(&self, path: &str, mode: &str) -> io::Result<File> {
        Ok(File::from_std(self.descriptor(Call::OpenAs { path: self.resolve(path), mode: mode.into() }).await?.into()))
    }

    /// Replaces a file's contents and labels, and makes missing parents.
    pub async fn write(
        &self,
        path: &str,
        labels: BTreeMap<String, String>,
        contents: impl AsyncRead + Unpin,
    ) -> io::Result<Entry> {
        let mut file = File::from_std(self.descriptor(Call::Create { path: self.resolve(path), labels }).await?.into());
        tokio::io::copy_buf(&mut BufReader::with_capacity(4 * CHUNK, contents), &mut file).await?;
        self.stat(path).await
    }

    pub async fn stat(&self, path: &str) -> io::Result<Entry> {
        self.ask(Call::Stat { path: self.resolve(path) }).await
    }

    pub async fn list(&self, path: &str, depth: u32) -> io::Result<Vec<Entry>> {
        self.ask(Call::List { path: self.resolve(path), depth }).await
    }

    /// Makes missing parents, and fails if the directory itself exists.
    pub async fn make_dir(&self, path: &str) -> io::Result<()> {
        self.ask(Call::MakeDir { path: self.resolve(path) }).await
    }

    pub async fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.ask(Call::Rename { from: self.resolve(from), to: self.resolve(to) }).await
    }

    /// Removes a file, or a directory with all that it holds.
    pub async fn remove(&self, path: &str) -> io::Result<()> {
        self.ask(Call::Remove { path: self.resolve(path) }).await
    }
}
