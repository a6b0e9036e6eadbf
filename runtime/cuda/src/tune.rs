//! Chooses among cuBLASLt's algorithms by timing them.
//!
//! The first rank that has a product times it, and all that have it use that choice. Otherwise they
//! could round differently, and their replicated values would drift apart.

use std::collections::HashMap;

use commsat_runtime::{CacheEntry, Peers, Result};
use itertools::Itertools;

use crate::api::blas::{self, Blas, Prepared};
use crate::api::driver::{self, Gpu};
use crate::launcher::Memory;

const ROUNDS: usize = 3;
const LAUNCHES: usize = 4;
/// A later candidate must take less than this share of the time, so that noise changes nothing.
const MARGIN: f64 = 0.98;

/// `model` names the GPU.
///
/// # Safety
/// The products' matrices must lie in `memory`, and their results must not be needed.
pub(crate) unsafe fn tune(
    (gpu, model): (&Gpu, &str),
    (blas, memory): (Option<&Blas>, &impl Memory),
    products: &mut [Prepared],
    peers: &mut dyn Peers,
) -> Result<()> {
    let version = blas.map(|_| blas::locate()).transpose()?.unwrap_or_default().1;
    let key = |product: &Prepared| format!("{model}, cuBLASLt {version}: {}\n", product.problem());
    let keys = products.iter().map(key).collect_vec();
    let earlier = peers.share(keys.concat().into_bytes())?[..peers.rank()].to_vec();
    let is_taken = |key: &str| earlier.iter().any(|keys| lines(keys).contains(&key.as_bytes()));

    let mut chosen = Vec::new();
    for (key, product) in keys.iter().zip(&mut *products).unique_by(|(key, _)| *key) {
        if let Some(blas) = blas.filter(|_| !is_taken(key)) {
            // SAFETY: by the caller's promise.
            let mut time = || unsafe { fastest(gpu, blas, product, memory) };
            let entry = CacheEntry::new("kernels", key.clone());
            let choice = entry.read_or_make(|| time().map(|index| vec![b'0' + index as u8]))?;
            chosen.extend([&choice, key.as_bytes()].concat());
        }
    }
    let all = peers.share(chosen)?;
    let choices = all.iter().flat_map(|chosen| lines(chosen)).filter_map(<[u8]>::split_first);
    let choices: HashMap<_, _> = choices.map(|(choice, key)| (key, choice - b'0')).collect();
    for (key, product) in keys.iter().zip(products) {
        product.choose(choices[key.as_bytes()].into());
    }
    Ok(())
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|&byte| byte == b'\n')
}

/// The candidates take turns, so that all meet the same clocks.
///
/// # Safety
/// As for [`tune`].
unsafe fn fastest(
    gpu: &Gpu,
    blas: &Blas,
    product: &mut Prepared,
    memory: &impl Memory,
) -> Result<usize> {
    let mut times = vec![f64::INFINITY; product.candidates()];
    for (_, index) in (0..ROUNDS).cartesian_product(0..times.len()) {
        product.choose(index);
        let (workspace, at) = (memory.workspace(), |address| memory.address(address));
        // SAFETY: by the caller's promise.
        let launch = |_| unsafe { blas.launch(gpu.compute(), product, workspace, at) };
        launch(0)?;
        let start = gpu.mark()?;
        (0..LAUNCHES).try_for_each(launch)?;
        let end = gpu.mark()?;
        gpu.synchronize()?;
        times[index] = times[index].min(driver::elapsed(&start, &end)?.as_secs_f64());
    }
    let better =
        |best: usize, index: usize| if times[index] < MARGIN * times[best] { index } else { best };
    Ok((0..times.len()).fold(0, better))
}
