//! Reads the programs that PyTorch records, and translates them to commsat's operators.

pub(crate) mod aten;
pub(crate) mod fx;
pub(crate) mod messages;
pub(crate) mod program;
pub(crate) mod pt2;
pub(crate) mod schema;
