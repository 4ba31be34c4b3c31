//! Output as the engine sends it: a terminal's as it is, and any other in frames that name their stream.

use bytes::{Bytes, BytesMut};

use crate::Call;
use crate::drivers::screen::{self, Piece, Screening};

const HEADER: usize = 8;

/// `output` is one whole frame, if it `is_framed`.
pub fn piece(output: &Bytes, is_framed: bool) -> Piece<Bytes> {
    match output.split_at_checked(HEADER).filter(|_| is_framed) {
        Some((&[stream, ..], bytes)) => Piece::output(stream, bytes, move |bytes| {
            [&[stream, 0, 0, 0], &(bytes.len() as u32).to_be_bytes(), &bytes[..]].concat().into()
        }),
        _ => Piece::output("", output.clone(), Bytes::from),
    }
}

/// For output in an ordinary body. Older engines do not say in its type whether it has frames.
pub fn body(call: Call) -> Call {
    let is_framed = |bytes: &[u8]| matches!(bytes, [0..=2] | [0..=2, 0] | [0..=2, 0, 0] | [0..=2, 0, 0, 0, ..]);
    let cut = move |held: &mut BytesMut| {
        let length = match is_framed(held) {
            true => HEADER + u64::from_be_bytes(*held.first_chunk()?) as u32 as usize,
            false => held.len(),
        };
        (1..=held.len()).contains(&length).then(|| held.split_to(length).freeze())
    };
    call.then(async move |link, reply| {
        Ok(match Screening::of(&*link).filter(|_| reply.status().is_success()) {
            Some(screening) => screen::messages(screening, reply, cut, move |output| piece(output, is_framed(output))),
            None => reply,
        })
    })
}
