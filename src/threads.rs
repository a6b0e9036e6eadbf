//! Runs work on all cores.

use rayon::prelude::*;

use crate::diagnostic::{Error, Result};

/// The parsers recurse as deep as their input nests, and egg as deep as the longest chain of nodes.
const STACK_BYTES: usize = 32 << 20;

/// Runs `work` on a pool with a thread for each core.
pub(crate) fn with_deep_stacks<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    let pool = rayon::ThreadPoolBuilder::new().stack_size(STACK_BYTES).build();
    Ok(pool.map_err(|why| Error::new(format!("cannot start a thread: {why}")))?.install(work))
}

/// Maps `items` on the current pool. The error is that of the first item that fails, so that it is
/// the same in every run.
pub(crate) fn try_map<T: Sync, U: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    items.par_iter().map(&work).collect::<Vec<_>>().into_iter().collect()
}
