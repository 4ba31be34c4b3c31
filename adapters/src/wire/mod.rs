//! The pieces of HTTP that adapters share. Each refuses what could be read in two ways.

pub mod archive;
mod body;
pub mod frames;
pub(crate) mod grpc;
mod head;
pub mod in_memory;
pub mod json;
pub mod lines;
pub mod multipart;
pub(crate) mod proto;
pub(crate) mod quoting;
pub(crate) mod rest;
pub(crate) mod rpc;
pub(crate) mod sigv4;
pub(crate) mod socket;
mod tunnel;
pub(crate) mod variables;

pub use body::{Body, BoxError, CONTROL_LIMIT, chunks, empty, full, read, read_reply, refusal_in, streamed, typed};
pub use head::{
    Query, bearer, copy_headers, encode, header, outbound, relay, scoped, secret_header, segments, with_reason,
};
pub use tunnel::{end_to_end, pass_through, raw_upgrade};

pub type Request = http::Request<Body>;
pub type Response = http::Response<Body>;
