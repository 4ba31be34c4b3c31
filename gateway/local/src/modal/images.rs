//! Local files, the images that copy them, and volumes.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use bytes::Bytes;
use prost::Message;

use super::grpc::{Call, Reply, one};
use super::messages::*;
use super::sandboxes::Modal;
use crate::objects::sha256;
use crate::runner::{Builder, random_id};
use crate::web::Failure;

const LOOK_UP: i32 = 0;

pub async fn serve(modal: &Modal, method: &str, call: &Call) -> Reply {
    let (objects, volumes) = (&modal.backend.objects, &modal.volumes);
    match method {
        "MountBatchedCheckExistence" => {
            let items = call.decode::<Texts>()?.items.into_iter().filter(|hash| objects.get(&key(hash)).is_err());
            one(Texts { items: items.collect() })
        }
        "MountPutFile" => {
            let PutFile { sha256: hash, data, blob } = call.decode()?;
            if let Some(data) = data.map(Ok).or((!blob.is_empty()).then(|| objects.get(&blob))).transpose()? {
                if sha256(&data) != hash {
                    return Err(Failure::invalid("the file does not have the SHA-256 that was stated"));
                }
                objects.put(&key(&hash), data)?;
            }
            one(Exists { exists: objects.get(&key(&hash)).is_ok() })
        }
        "BlobCreate" => {
            let id = format!("bl-{}", random_id(22));
            let urls = Texts { items: vec![objects.signed_url(&call.request, &id)] };
            one(Blob { ids: vec![id], urls: Some(urls) })
        }
        "MountGetOrCreate" => {
            let mount: Mount = call.decode()?;
            let id = format!("mo-{:022x}", digest(&mount.encode_to_vec()));
            modal.mounts.lock().insert(id.clone(), mount);
            one(Named { name: id })
        }
        "VolumeGetOrCreate" => {
            let NewVolume { name, creation } = call.decode()?;
            let volume = match volumes.find(&name) {
                found if creation == LOOK_UP || (found.is_ok() && !name.is_empty()) => found?,
                _ => volumes.create(format!("vo-{}", random_id(22)), &name)?,
            };
            one(Named { name: volume.id })
        }
        "VolumeList" => one(VolumeList {
            items: volumes.all().into_iter().map(|it| Pair { first: it.name, second: it.id }).collect(),
        }),
        "VolumeHeartbeat" => one(()),
        "VolumeDelete" => volumes.delete(&call.decode::<Named>()?.name).and_then(|_| one(())),
        _ => Err(Failure::unsupported(method)),
    }
}

/// Returns the image's id. Modal builds a recipe once, and gives its image to whoever asks again.
pub async fn build(modal: &Modal, recipe: &[u8]) -> Result<String, Failure> {
    let (id, recipe) = (format!("im-{:022x}", digest(recipe)), Recipe::decode(recipe).map_err(Failure::invalid)?);
    let mut files = recipe.bases.first().and_then(|base| modal.images.lock().get(&base.name).cloned());
    if !recipe.context.is_empty() {
        let mut builder = Builder::start(&modal.backend.runner, "user", files.as_deref()).await?;
        for (file, contents) in mounted(modal, &recipe.context)? {
            builder.add(&file.name, file.mode, &contents).await?;
        }
        builder.follow(&recipe.commands.join("\n"), false).await?;
        files = Some(Arc::new(builder.finish().await?));
    }
    modal.images.lock().extend(files.map(|files| (id.clone(), files)));
    Ok(id)
}

pub fn mounted(modal: &Modal, id: &str) -> Result<Vec<(MountFile, Bytes)>, Failure> {
    let mount = modal.mounts.lock().get(id).cloned().ok_or_else(|| Failure::not_found(format!("no mount {id}")))?;
    mount.files.into_iter().map(|file| modal.backend.objects.get(&key(&file.sha256)).map(|it| (file, it))).collect()
}

fn key(hash: &str) -> String {
    format!("modal/{hash}")
}

fn digest(bytes: &[u8]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(bytes)
}
