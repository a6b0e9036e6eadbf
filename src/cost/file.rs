//! Reads TOML so that every mistake, a number out of range too, is shown at its place.

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};

use crate::diagnostic::{Diagnostic, Result, Source};

/// Within these bounds no price is infinite.
pub(super) const RATES: RangeInclusive<f64> = 1e-6..=1e12;
pub(super) const DURATIONS: RangeInclusive<f64> = 0.0..=1e12;

pub(crate) fn parse<T: DeserializeOwned>(source: &Arc<Source>) -> Result<T> {
    toml::from_str(&source.text).map_err(|why| {
        Diagnostic::error(why.message()).at(source, why.span().unwrap_or_default()).into()
    })
}

/// A checked time, for the places where serde cannot be told to call [`duration`].
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(transparent)]
pub(super) struct Microseconds(#[serde(deserialize_with = "duration")] pub f64);

pub(super) fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    within(f64::deserialize(from)?, &DURATIONS, "a time")
}

pub(super) fn optional_duration<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<Option<f64>, D::Error> {
    duration(from).map(Some)
}

pub(super) fn rate<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    within(f64::deserialize(from)?, &RATES, "a rate")
}

pub(super) fn share<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    let share = f64::deserialize(from)?;
    (0.0..=1.0)
        .contains(&share)
        .then_some(share)
        .ok_or(Error::custom("a share must be from 0 to 1"))
}

pub(super) fn count<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
    within(i64::deserialize(from)? as f64, &(1.0..=1e9), "a count").map(|count| count as usize)
}

fn within<E: Error>(value: f64, range: &RangeInclusive<f64>, what: &str) -> Result<f64, E> {
    let (least, most) = (range.start(), range.end());
    let outside = || E::custom(format!("{what} must be from {least} to {most:e}"));
    range.contains(&value).then_some(value).ok_or_else(outside)
}
