//! Standard input and pipes can be read only once, so the ranks that commsat starts get from their
//! parent what it has read there.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// What each stream held, by the path under which it was read.
pub(crate) type Contents = BTreeMap<PathBuf, Arc<Vec<u8>>>;

/// `None` in a process that has no use for a copy.
static KEPT: Mutex<Option<Contents>> = Mutex::new(None);

/// From now on, serves reads from `contents`, and keeps a copy of any other stream that is read.
pub(crate) fn keep(contents: Contents) {
    *lock() = Some(contents);
}

/// Returns all that was kept, and keeps no more.
pub(crate) fn take() -> Contents {
    lock().take().unwrap_or_default()
}

/// What was kept of `path`, or else what `read` returns.
pub(crate) fn read(path: &Path, read: impl FnOnce() -> io::Result<Vec<u8>>) -> io::Result<Vec<u8>> {
    if let Some(bytes) = lock().as_ref().and_then(|kept| kept.get(path)) {
        return Ok(bytes.to_vec());
    }
    let bytes = read()?;
    // A descriptor's path may lead to a plain file, but to another one in each process.
    let is_descriptor = ["-", "/dev/stdin", "/dev/fd"].iter().any(|name| path.starts_with(name));
    if let Some(kept) = lock().as_mut().filter(|_| is_descriptor || !path.is_file()) {
        kept.insert(path.to_owned(), Arc::new(bytes.clone()));
    }
    Ok(bytes)
}

fn lock() -> MutexGuard<'static, Option<Contents>> {
    KEPT.lock().unwrap_or_else(PoisonError::into_inner)
}
