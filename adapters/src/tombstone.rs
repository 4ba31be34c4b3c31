//! For providers that may start a deleted sandbox again when its id is used. That one would escape quotas and the kill switch.

use crate::{Kind, Link, Refusal};

const DELETED: &str = "deleted";

pub async fn set(link: &dyn Link) -> Result<(), Refusal> {
    link.sandboxes().store_secrets([(DELETED.to_owned(), "yes".to_owned())].into()).await
}

pub fn check(link: &dyn Link) -> Result<(), Refusal> {
    link.sandboxes()
        .secret(DELETED)
        .map_or(Ok(()), |_| Err(Refusal::new(Kind::NotFound, "this sandbox has been deleted")))
}
