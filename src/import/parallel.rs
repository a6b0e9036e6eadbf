//! Does the same for each rank on all cores.

use std::num::NonZero;
use std::{panic, thread};

use itertools::Itertools;

use crate::diagnostic::Result;

/// The parsers recurse, as deep as their limits on nesting allow.
const STACK_BYTES: usize = 16 << 20;

/// The result of `work` for each item, in order, or the first error.
pub(crate) fn map<T: Sync, U: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let mut shares = items.chunks(items.len().div_ceil(cores).max(1));
    let run = |share: &[T]| share.iter().map(&work).collect::<Result<Vec<U>>>();
    thread::scope(|scope| {
        let own = shares.next().unwrap_or_default();
        let spawn = |share| {
            let builder = thread::Builder::new().stack_size(STACK_BYTES);
            builder.spawn_scoped(scope, move || run(share)).map_err(|_| share)
        };
        let threads = shares.map(spawn).collect_vec();
        let others = threads.into_iter().map(|thread| match thread {
            Ok(thread) => thread.join().unwrap_or_else(|why| panic::resume_unwind(why)),
            Err(share) => run(share),
        });
        [run(own)].into_iter().chain(others).flatten_ok().collect()
    })
}
