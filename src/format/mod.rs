//! commsat's own formats. Knows nothing of PyTorch, rules or costs, and opens no file itself.

mod guess;
pub(crate) mod json;
pub(crate) mod limits;
pub(crate) mod saved;
pub(crate) mod text;
pub(crate) mod updates;
pub(crate) mod weights;

use std::path::Path;

use crate::diagnostic::Result;

pub(crate) use guess::{accept_guesses, refuse_guesses};
pub(crate) use limits::{file_limit, more_than};

/// Where the files that an input names come from.
pub(crate) trait Files: Sync {
    /// The error names the path and the cause.
    fn read(&self, path: &Path) -> Result<Vec<u8>>;
    fn is_folder(&self, path: &Path) -> bool;
    fn exists(&self, path: &Path) -> bool;
}
