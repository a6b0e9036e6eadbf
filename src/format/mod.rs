//! commsat's own formats. Knows nothing of PyTorch, rules or costs, and opens no file itself.

mod guess;
pub(crate) mod json;
pub(crate) mod limits;
pub(crate) mod saved;
pub(crate) mod text;
pub(crate) mod updates;
pub(crate) mod weights;

pub(crate) use guess::{accept_guesses, refuse_guesses};
pub(crate) use limits::{file_limit, more_than};
