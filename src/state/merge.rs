//! How the values of one key are combined. An empty value stands for a key that is not there.

use bincode::Options;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::error::{Error, Result};

/// What becomes of a key that several runs have.
#[derive(Clone, Copy)]
pub enum Merge {
    /// The newest value counts, and an empty one removes the key.
    LastWins,
    /// The function adds a newer value to an older one. A key whose sum is empty is gone.
    Add(fn(&mut Vec<u8>, &[u8]) -> Result<()>),
}

impl Merge {
    /// For values that are [encoded](Difference::encode) differences of one type.
    pub fn adding<D: Difference>() -> Self {
        Self::Add(|older, newer| {
            let mut sum = D::decode(older)?;
            sum.add(&D::decode(newer)?);
            sum.encode(older)
        })
    }

    #[inline]
    pub(super) fn apply(self, older: &mut Vec<u8>, newer: &[u8]) -> Result<()> {
        match self {
            Self::Add(add) => return add(older, newer),
            Self::LastWins => newer.clone_into(older),
        }
        Ok(())
    }
}

/// Replaces `bytes` with the value, as bincode with numbers of variable length.
#[inline]
pub fn encode(value: &impl Serialize, bytes: &mut Vec<u8>) -> Result<()> {
    bytes.clear();
    bincode::options().serialize_into(bytes, value).map_err(Error::internal)
}

/// Reads what [`encode`] has written at the start of `bytes`.
#[inline]
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    bincode::options().allow_trailing_bytes().deserialize(bytes).map_err(Error::internal)
}

/// A value that changes by having others added to it, in any order. Its default is zero.
pub trait Difference: Default + PartialEq + Serialize + DeserializeOwned + 'static {
    fn add(&mut self, other: &Self);

    /// Replaces `bytes`, which zero leaves empty.
    #[inline]
    fn encode(&self, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.clear();
        if *self == Self::default() { Ok(()) } else { encode(self, bytes) }
    }

    #[inline]
    fn decode(bytes: &[u8]) -> Result<Self> {
        if bytes.is_empty() { Ok(Self::default()) } else { decode(bytes) }
    }
}

impl Difference for i64 {
    fn add(&mut self, other: &Self) {
        *self = self.wrapping_add(*other);
    }
}

impl<const N: usize> Difference for [i64; N]
where
    Self: Default + Serialize + DeserializeOwned,
{
    fn add(&mut self, other: &Self) {
        for (own, other) in self.iter_mut().zip(other) {
            own.add(other);
        }
    }
}
