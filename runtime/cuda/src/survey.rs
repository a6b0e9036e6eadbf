//! What this machine offers the back end, found without starting any work on a GPU.

use std::path::PathBuf;

use commsat_runtime::Result;
use commsat_runtime::plan::Plan;

use crate::api::{blas, driver, nccl, nvrtc};
use crate::compiler;
use crate::program::{Device, DeviceProgram, PeerAccess};
use crate::symmetric_product::Variant;

/// Each part that the back end needs, or an error that says how to get it.
#[derive(Clone, Debug)]
pub struct Survey {
    /// The newest CUDA that the driver supports, as major and minor version.
    pub driver: Result<(i32, i32)>,
    /// Each GPU's name and architecture, as in 90 for `sm_90`.
    pub gpus: Result<Vec<(String, u32)>>,
    /// NVRTC, cuBLASLt and NCCL.
    pub libraries: [Library; 3],
}

/// The search for one library.
#[derive(Clone, Debug)]
pub struct Library {
    /// What NVIDIA calls it.
    pub name: &'static str,
    /// Its file and version. A bare file name means that the system's loader found it.
    pub found: Result<(PathBuf, String)>,
}

impl Survey {
    /// Looks for everything.
    pub fn take() -> Self {
        let gpus = driver::models();
        let architecture = gpus.iter().flatten().next().map(|&(_, architecture)| architecture);
        let libraries = [
            ("NVRTC", nvrtc::locate(architecture)),
            ("cuBLASLt", blas::locate()),
            ("NCCL", nccl::locate()),
        ];
        Self {
            driver: driver::version(),
            gpus,
            libraries: libraries.map(|(name, found)| Library { name, found }),
        }
    }
}

/// Compiles the plan's kernels to machine code for `sm_<architecture>`. Needs NVRTC, but no GPU.
pub fn compile(plan: &Plan, architecture: u32) -> Result<Vec<u8>> {
    plan.validate()?;
    let ranks = plan.collectives().flat_map(|c| &c.members).max().map_or(0, |last| last + 1);
    let all_mapped = PeerAccess { maps: vec![vec![true; ranks]; ranks], ..Default::default() };
    let program = DeviceProgram::new(plan, Device { architecture, ..Device::H100 }, &all_mapped);
    let sources = program.symmetric_variants().map(Variant::source).chain([program.source()]);
    let compile =
        |source: String| nvrtc::compile(&source, architecture, &compiler::options(architecture));
    Ok(sources.map(compile).collect::<Result<Vec<_>>>()?.concat())
}
