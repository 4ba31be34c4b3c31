//! A protobuf message as its list of fields, so that those which the gateway does not read pass on unchanged.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

use crate::Refusal;

const MAX_FIELDS: usize = 100_000;

/// Names the field numbers of each message, as `Message::FIELD`.
macro_rules! fields {
    ($($(#[$doc:meta])* $message:ident { $($field:ident = $number:literal),* $(,)? })*) => {$(
        $(#[$doc])*
        pub enum $message {}

        impl $message {
            $(pub const $field: u32 = $number;)*
        }
    )*};
}
pub(crate) use fields;

fields! {
    MapEntry { KEY = 1, VALUE = 2 }
}

#[derive(Clone, Default)]
pub struct Message(Vec<(u32, Field)>);

#[derive(Clone)]
pub enum Field {
    Number(u64),
    /// Text, bytes or a message.
    Delimited(Bytes),
    Fixed(WireType, Bytes),
}

impl Message {
    pub fn parse(mut bytes: Bytes) -> Result<Self, Refusal> {
        let mut fields = Vec::new();
        while !bytes.is_empty() {
            let (tag, kind) = decode_key(&mut bytes).map_err(unreadable)?;
            let length = match kind {
                WireType::Varint | WireType::LengthDelimited => decode_varint(&mut bytes).map_err(unreadable)?,
                WireType::SixtyFourBit => 8,
                WireType::ThirtyTwoBit => 4,
                WireType::StartGroup | WireType::EndGroup => return Err(unreadable("it holds a group")),
            };
            let field = match kind {
                _ if fields.len() == MAX_FIELDS => return Err(unreadable(format!("it has over {MAX_FIELDS} fields"))),
                WireType::Varint => Field::Number(length),
                _ if length > bytes.len() as u64 => return Err(unreadable("it ends inside a field")),
                WireType::LengthDelimited => Field::Delimited(bytes.split_to(length as usize)),
                _ => Field::Fixed(kind, bytes.split_to(length as usize)),
            };
            fields.push((tag, field));
        }
        Ok(Self(fields))
    }

    pub fn encode(&self) -> Bytes {
        let mut out = Vec::new();
        for (tag, field) in &self.0 {
            let (kind, number, bytes) = match field {
                Field::Number(number) => (WireType::Varint, Some(*number), &[][..]),
                Field::Delimited(bytes) => (WireType::LengthDelimited, Some(bytes.len() as u64), bytes.as_ref()),
                Field::Fixed(kind, bytes) => (*kind, None, bytes.as_ref()),
            };
            encode_key(*tag, kind, &mut out);
            if let Some(number) = number {
                encode_varint(number, &mut out);
            }
            out.extend_from_slice(bytes);
        }
        out.into()
    }

    pub fn tags(&self) -> impl Iterator<Item = u32> {
        self.0.iter().map(|(tag, _)| *tag)
    }

    /// Whether the field holds anything but its zero.
    pub fn is_set(&self, tag: u32) -> bool {
        self.all(tag).any(|field| match field {
            Field::Number(number) => *number != 0,
            Field::Delimited(bytes) | Field::Fixed(_, bytes) => !bytes.is_empty(),
        })
    }

    /// A field that may appear once. Protobuf would take the last of several, or merge them.
    pub fn one(&self, tag: u32) -> Result<Option<&Field>, Refusal> {
        let mut found = self.all(tag);
        match (found.next(), found.next()) {
            (first, None) => Ok(first),
            _ => Err(unreadable(format!("field {tag} is repeated"))),
        }
    }

    /// Only the low 32 bits count in a field of that size, so a larger value could be read in two ways.
    pub fn small(&self, tag: u32) -> Result<u32, Refusal> {
        self.number(tag)?.unwrap_or(0).try_into().map_err(|_| mistyped(tag))
    }

    pub fn number(&self, tag: u32) -> Result<Option<u64>, Refusal> {
        self.one(tag)?
            .map(|field| if let Field::Number(number) = field { Ok(*number) } else { Err(mistyped(tag)) })
            .transpose()
    }

    pub fn bytes(&self, tag: u32) -> Result<Bytes, Refusal> {
        self.one(tag)?.map_or(Ok(Bytes::new()), |field| delimited(tag, field))
    }

    pub fn text(&self, tag: u32) -> Result<String, Refusal> {
        text(tag, self.bytes(tag)?)
    }

    /// The text, unless it is absent or empty.
    pub fn optional_text(&self, tag: u32) -> Result<Option<String>, Refusal> {
        Ok(Some(self.text(tag)?).filter(|text| !text.is_empty()))
    }

    pub fn message(&self, tag: u32) -> Result<Self, Refusal> {
        Self::parse(self.bytes(tag)?)
    }

    pub fn texts(&self, tag: u32) -> Result<Vec<String>, Refusal> {
        self.all(tag).map(|field| text(tag, delimited(tag, field)?)).collect()
    }

    pub fn messages(&self, tag: u32) -> Result<Vec<Self>, Refusal> {
        self.all(tag).map(|field| Self::parse(delimited(tag, field)?)).collect()
    }

    /// A map of text to text, or a list of such pairs.
    pub fn map(&self, tag: u32) -> Result<BTreeMap<String, String>, Refusal> {
        let mut map = BTreeMap::new();
        for entry in self.messages(tag)? {
            if map.insert(entry.text(MapEntry::KEY)?, entry.text(MapEntry::VALUE)?).is_some() {
                return Err(unreadable(format!("field {tag} repeats a key")));
            }
        }
        Ok(map)
    }

    /// Replaces the field.
    pub fn with(self, tag: u32, value: impl Into<Field>) -> Self {
        self.with_all(tag, [value])
    }

    pub fn with_all(self, tag: u32, values: impl IntoIterator<Item = impl Into<Field>>) -> Self {
        let mut message = self.without(&[tag]);
        message.0.extend(values.into_iter().map(|value| (tag, value.into())));
        message
    }

    pub fn with_map(self, tag: u32, map: BTreeMap<String, String>) -> Self {
        self.with_all(tag, map.iter().map(|(key, value)| Self::of(MapEntry::KEY, key).with(MapEntry::VALUE, value)))
    }

    pub fn without(mut self, tags: &[u32]) -> Self {
        self.0.retain(|(tag, _)| !tags.contains(tag));
        self
    }

    pub fn of(tag: u32, value: impl Into<Field>) -> Self {
        Self::default().with(tag, value)
    }

    fn all(&self, tag: u32) -> impl Iterator<Item = &Field> {
        self.0.iter().filter(move |(found, _)| *found == tag).map(|(_, field)| field)
    }
}

impl From<u64> for Field {
    fn from(number: u64) -> Self {
        Self::Number(number)
    }
}

impl From<bool> for Field {
    fn from(flag: bool) -> Self {
        Self::Number(flag.into())
    }
}

impl From<f32> for Field {
    fn from(number: f32) -> Self {
        Self::Fixed(WireType::ThirtyTwoBit, number.to_le_bytes().to_vec().into())
    }
}

impl From<Bytes> for Field {
    fn from(bytes: Bytes) -> Self {
        Self::Delimited(bytes)
    }
}

impl<T: AsRef<str> + ?Sized> From<&T> for Field {
    fn from(text: &T) -> Self {
        Bytes::copy_from_slice(text.as_ref().as_bytes()).into()
    }
}

impl From<Message> for Field {
    fn from(message: Message) -> Self {
        message.encode().into()
    }
}

fn delimited(tag: u32, field: &Field) -> Result<Bytes, Refusal> {
    if let Field::Delimited(bytes) = field { Ok(bytes.clone()) } else { Err(mistyped(tag)) }
}

fn text(tag: u32, bytes: Bytes) -> Result<String, Refusal> {
    String::from_utf8(bytes.into()).map_err(|_| mistyped(tag))
}

fn mistyped(tag: u32) -> Refusal {
    unreadable(format!("field {tag} has the wrong type"))
}

fn unreadable(cause: impl std::fmt::Display) -> Refusal {
    Refusal::invalid(format!("the message cannot be read: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The number 150, the text "hi", a float and a double.
    const SAMPLE: &[u8] = b"\x08\x96\x01\x12\x02hi\x1d\0\0\x80\x3f\x21\0\0\0\0\0\0\xf0\x3f";

    #[test]
    fn what_is_not_edited_passes_unchanged() {
        let message = Message::parse(SAMPLE.into()).unwrap();
        assert_eq!((message.small(1).unwrap(), message.text(2).unwrap().as_str()), (150, "hi"));
        assert_eq!(message.encode(), SAMPLE);
    }

    #[test]
    fn a_message_cut_inside_a_field_is_refused() {
        let whole: Vec<_> = (0..=SAMPLE.len()).filter(|end| Message::parse(SAMPLE[..*end].into()).is_ok()).collect();
        assert_eq!(whole, [0, 3, 7, 12, 21]);
    }

    #[test]
    fn what_could_be_read_in_two_ways_is_refused() {
        assert!(Message::default().with_all(1, ["a", "b"]).text(1).is_err());
        assert!(Message::default().with_all(1, [Message::of(1, "k"), Message::of(1, "k")]).map(1).is_err());
        assert!(Message::of(1, (1 << 32) + 2).small(1).is_err());
        assert!(Message::of(1, 7).text(1).is_err());
    }
}
