//! Compiles kernels, each source only once on a machine.

use commsat_runtime::{CacheEntry, Result};

use crate::api::nvrtc;
use crate::symmetric_product;

/// How kernels are compiled. Contracting to FMA would let fusion change a result's bits.
pub(crate) fn options(architecture: u32) -> Vec<String> {
    let fixed = ["--std=c++17", "--fmad=false", "--device-as-default-execution-space"];
    // Hopper's matrix instructions exist only in code that no later GPU runs.
    let suffix = if architecture == symmetric_product::ARCHITECTURE { "a" } else { "" };
    let target = format!("-arch=sm_{architecture}{suffix}");
    fixed.map(String::from).into_iter().chain([target]).collect()
}

/// The machine code of `source`, compiled now or on an earlier run.
pub(crate) fn cubin(source: &str, architecture: u32) -> Result<Vec<u8>> {
    let (options, (_, version)) = (options(architecture), nvrtc::locate(Some(architecture))?);
    let key = format!("// NVRTC {version} {}\n{source}", options.join(" "));
    CacheEntry::new("kernels", key).read_or_make(|| nvrtc::compile(source, architecture, &options))
}
