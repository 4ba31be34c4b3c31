//! `Sandbox.open`, `ls`, `mkdir` and `rm`, of SDKs up to 1.5. One call takes a step, and another fetches its output.

use std::collections::HashMap;
use std::io::{self, SeekFrom};

use futures_util::stream;
use tokio::fs::File;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncSeekExt, AsyncWriteExt, BufReader};

use super::grpc::{Reply, many, one};
use super::messages::{FileOutput, FileStep, FileStepStarted, SystemError};
use super::sandboxes::Instance;
use crate::runner::{Sandbox, random_id};
use crate::web::Failure;

/// The most that the SDK reads at once.
const READ_LIMIT: u64 = 100 << 20;
const BATCH: usize = 1 << 20;

#[derive(Default)]
pub struct OpenFiles {
    files: HashMap<String, BufReader<File>>,
    outputs: HashMap<String, io::Result<Vec<u8>>>,
}

pub async fn step(instance: &Instance, step: FileStep) -> Reply {
    let (mut open, descriptor) = (instance.open_files.lock().await, step.open.as_ref().map(|_| random_id(20)));
    let output = open.take(&instance.sandbox, step, descriptor.clone()).await;
    let id = format!("{}:{}", instance.task_id, random_id(20));
    open.outputs.insert(id.clone(), output);
    one(FileStepStarted { id, descriptor })
}

pub async fn output(instance: &Instance, id: &str) -> Reply {
    let output = instance.open_files.lock().await.outputs.remove(id);
    let batches: Vec<_> = match output.ok_or_else(|| Failure::not_found("no such step"))? {
        Ok(data) => data.chunks(BATCH).map(|it| FileOutput { output: vec![it.into()], ..Default::default() }).collect(),
        Err(error) => {
            let error = SystemError { code: errno(error.kind()), message: error.to_string() };
            vec![FileOutput { error: Some(error), ..FileOutput::default() }]
        }
    };
    many(stream::iter(batches.into_iter().chain([FileOutput { eof: true, ..FileOutput::default() }])))
}

impl OpenFiles {
    async fn take(&mut self, sandbox: &Sandbox, step: FileStep, descriptor: Option<String>) -> io::Result<Vec<u8>> {
        let mut output = Vec::new();
        match step {
            FileStep { open: Some(open), .. } => {
                let file = BufReader::new(sandbox.open_as(&open.path, &open.mode).await?);
                self.files.insert(descriptor.unwrap_or_default(), file);
            }
            FileStep { write: Some(write), .. } => {
                let file = self.file(&write.descriptor)?;
                // What was read ahead is dropped, so that the write lands where the reader is.
                let position = file.stream_position().await?;
                file.seek(SeekFrom::Start(position)).await?;
                file.write_all(&write.data).await?;
                file.flush().await?;
            }
            FileStep { read: Some(read), .. } => {
                let limit = read.bytes.map_or(READ_LIMIT, u64::from);
                self.file(&read.descriptor)?.take(limit).read_to_end(&mut output).await?;
            }
            FileStep { read_line: Some(file), .. } => _ = self.file(&file.name)?.read_until(b'\n', &mut output).await?,
            FileStep { flush: Some(file), .. } => self.file(&file.name)?.flush().await?,
            FileStep { seek: Some(seek), .. } => {
                let place = match seek.whence {
                    0 => SeekFrom::Start(seek.offset.try_into().map_err(|_| io::ErrorKind::InvalidInput)?),
                    1 => SeekFrom::Current(seek.offset.into()),
                    _ => SeekFrom::End(seek.offset.into()),
                };
                self.file(&seek.descriptor)?.seek(place).await?;
            }
            FileStep { close: Some(file), .. } => drop(self.files.remove(&file.name)),
            FileStep { list: Some(directory), .. } => {
                let entries = sandbox.list(&directory.name, 1).await?;
                let names: Vec<_> = entries.iter().filter_map(|entry| entry.path.rsplit('/').next()).collect();
                output = serde_json::json!({"paths": names}).to_string().into();
            }
            FileStep { make_directory: Some(made), .. } => match sandbox.make_dir(&made.path).await {
                Err(error) if made.is_deep && error.kind() == io::ErrorKind::AlreadyExists => {}
                other => other?,
            },
            FileStep { remove: Some(gone), .. } if !gone.is_deep && sandbox.stat(&gone.path).await?.is_dir => {
                return Err(io::ErrorKind::IsADirectory.into());
            }
            FileStep { remove: Some(gone), .. } => sandbox.remove(&gone.path).await?,
            _ => return Err(io::Error::other("the local provider does not support this step with a file")),
        }
        Ok(output)
    }

    fn file(&mut self, descriptor: &str) -> io::Result<&mut BufReader<File>> {
        self.files
            .get_mut(descriptor)
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidInput, "the file is not open"))
    }
}

/// Modal's codes are Linux's.
fn errno(kind: io::ErrorKind) -> i32 {
    match kind {
        io::ErrorKind::NotFound => 2,
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => 13,
        io::ErrorKind::AlreadyExists => 17,
        io::ErrorKind::NotADirectory => 20,
        io::ErrorKind::IsADirectory => 21,
        io::ErrorKind::InvalidInput => 22,
        _ => 0,
    }
}
