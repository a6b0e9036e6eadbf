//! Reads and writes graphs. Knows nothing of rules, costs or back ends, and opens no file itself.

pub(crate) mod json;
mod load;
pub(crate) mod text;
pub(crate) mod weights;

pub(crate) use load::{Files, load};
