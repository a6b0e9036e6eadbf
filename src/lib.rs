//! Rewrites the collectives of multi-GPU tensor programs by checked rules.

mod diagnostic;
mod ir;

pub use diagnostic::Error;
