//! Build contexts: the archives of local files that an image's build copies from.

pub mod v0;
pub mod v2;
