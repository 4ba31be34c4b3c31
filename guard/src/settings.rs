//! Where a guard's [`Launch`] comes from: a variable, or for a resident process a file that the gateway may replace.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandgate_guard_protocol::{LAUNCH_VARIABLE, Launch};

pub struct Settings {
    pub launch: Launch,
    pub file: Option<LaunchFile>,
}

pub struct LaunchFile {
    path: PathBuf,
    /// The version that was last read. While it is open, no later one can get its inode.
    read: (File, u64),
}

impl Settings {
    pub fn of_variable() -> io::Result<Self> {
        let unset = |_| io::Error::other(format!("{LAUNCH_VARIABLE} is not set"));
        Ok(Self { launch: parse(std::env::var(LAUNCH_VARIABLE).map_err(unset)?.as_bytes())?, file: None })
    }

    pub fn of_file(path: &Path) -> io::Result<Self> {
        let (launch, read) = read(path).map_err(|error| io::Error::other(format!("{}: {error}", path.display())))?;
        Ok(Self { launch, file: Some(LaunchFile { path: path.into(), read }) })
    }
}

impl LaunchFile {
    /// What the file says, if it has been replaced since it was last read.
    pub fn newer(&mut self) -> Option<Launch> {
        fs::metadata(&self.path).ok().filter(|now| now.ino() != self.read.1)?;
        let (launch, read) = read(&self.path).ok()?;
        self.read = read;
        Some(launch)
    }

    pub fn descriptor(&self) -> &File {
        &self.read.0
    }
}

fn read(path: &Path) -> io::Result<(Launch, (File, u64))> {
    let (mut file, mut text) = (File::open(path)?, Vec::new());
    file.read_to_end(&mut text)?;
    let inode = file.metadata()?.ino();
    Ok((parse(&text)?, (file, inode)))
}

fn parse(text: &[u8]) -> io::Result<Launch> {
    // The parser's own message could quote the token.
    serde_json::from_slice(text).map_err(|_| io::Error::other("its settings cannot be read"))
}

/// Whoever reads the file gets the old text or the new, and never a part.
pub fn replace(path: &Path, text: &[u8]) -> io::Result<()> {
    let draft = path.with_extension(std::process::id().to_string());
    fs::write(&draft, text)?;
    fs::rename(draft, path)
}
