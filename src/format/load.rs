//! Tells an input's form from its content and reads it.

use std::path::{Path, PathBuf};

use super::{json, text, weights};
use crate::diagnostic::{Error, Result, Source};
use crate::ir::Graph;

/// Where the files that an input names come from.
pub(crate) trait Files {
    /// The error names the path and the cause.
    fn read(&self, path: &Path) -> Result<Vec<u8>>;
    fn is_folder(&self, path: &Path) -> bool;
}

pub(crate) fn load(
    files: &dyn Files,
    paths: &[PathBuf],
    _world_size: Option<usize>,
) -> Result<Graph> {
    let [path] = paths else { return Err(Error::new("give one graph")) };
    let source =
        Source::new(path.display().to_string(), String::from_utf8_lossy(&files.read(path)?));
    let document =
        if json::is_graph(&source.text) { json::parse(&source)? } else { text::parse(&source)? };
    weights::attach(document, files, path)
}
