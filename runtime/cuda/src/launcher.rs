//! Launches a program's kernels and products. Must not know who owns the stream or the memory.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use commsat_runtime::plan::EXTERNAL_SPAN;
use commsat_runtime::{Error, Result};
use cudarc::driver::CudaFunction;
use itertools::Itertools;

use crate::api::blas::{Blas, Prepared};
use crate::api::driver::{Gpu, Stream};
use crate::program::{Argument, DeviceProgram, KernelLaunch, Launch};
use crate::{compiler, symmetric_product};

/// What programs on one GPU can share. Each part is loaded when a program first needs it.
#[derive(Default)]
pub(crate) struct Libraries {
    pub blas: Option<Blas>,
    symmetric_products: HashMap<symmetric_product::Variant, symmetric_product::Kernels>,
}

/// A program's kernels and products, ready to launch.
pub(crate) struct Launcher {
    kernels: Vec<CudaFunction>,
    pub gemms: Vec<Prepared>,
}

/// Where a program's addresses lie on the GPU.
pub(crate) trait Memory {
    fn arena(&self) -> u64;
    /// The tensors that the plan uses but does not own.
    fn external(&self) -> &[u64];
    /// The start of cuBLASLt's workspace.
    fn workspace(&self) -> u64;
    /// What `rank` has published in `slot`.
    fn peer(&self, rank: usize, slot: usize) -> Result<u64>;

    /// The address of an empty view may be anywhere.
    fn address(&self, address: usize) -> u64 {
        let nth = (address / EXTERNAL_SPAN).checked_sub(1);
        let base = nth.and_then(|nth| self.external().get(nth).copied());
        base.unwrap_or(self.arena()) + (address % EXTERNAL_SPAN) as u64
    }
}

impl Launcher {
    /// With `for_tuning`, each product has several algorithms to choose from.
    pub(crate) fn new(
        gpu: &Gpu,
        libraries: &mut Libraries,
        program: &DeviceProgram,
        for_tuning: bool,
    ) -> Result<Self> {
        let mut kernels = vec![];
        if program.kernel_names().next().is_some() {
            let cubin = compiler::cubin(&program.source(), program.architecture)?;
            kernels = gpu.load(cubin, program.kernel_names())?;
        }
        for variant in program.symmetric_variants() {
            if let Entry::Vacant(entry) = libraries.symmetric_products.entry(variant) {
                entry.insert(symmetric_product::Kernels::load(gpu, variant)?);
            }
        }
        if libraries.blas.is_none() && !program.gemms.is_empty() {
            libraries.blas = Some(Blas::new()?);
        }
        let gemms = libraries.blas.iter().cartesian_product(&program.gemms);
        let gemms = gemms.map(|(blas, gemm)| blas.prepare(gemm, for_tuning)).try_collect()?;
        Ok(Self { kernels, gemms })
    }

    /// Launches a kernel or a product, and ignores a collective or a wait.
    ///
    /// # Safety
    /// `launch` must be one of the program's, and `memory` must hold all that the program uses
    /// until the stream has passed it.
    pub(crate) unsafe fn compute(
        &self,
        libraries: &Libraries,
        launch: &Launch,
        stream: Stream,
        memory: &impl Memory,
    ) -> Result<()> {
        let at = |address| memory.address(address);
        match launch {
            // SAFETY: by the caller's promise.
            Launch::Kernel(kernel) => unsafe { self.kernel(kernel, stream, memory) },
            Launch::Gemm(gemm) => {
                let blas = libraries.blas.as_ref().expect("a program with products has cuBLASLt");
                // SAFETY: by the caller's promise.
                unsafe { blas.launch(stream, &self.gemms[*gemm], memory.workspace(), at) }
            }
            Launch::Symmetric(product) => {
                let kernels = &libraries.symmetric_products[&product.variant];
                // SAFETY: by the caller's promise.
                unsafe { kernels.launch(stream, product, at) }
            }
            Launch::Collective { .. } | Launch::Wait(_) => Ok(()),
        }
    }

    /// # Safety
    /// As for [`Self::compute`].
    pub(crate) unsafe fn kernel(
        &self,
        launch: &KernelLaunch,
        stream: Stream,
        memory: &impl Memory,
    ) -> Result<()> {
        let KernelLaunch { kernel, blocks, threads, arguments, table } = launch;
        let blocks = i32::try_from(*blocks)
            .map_err(|_| Error::Failed("a kernel is too large for one launch".into()))?;
        let arguments = arguments.iter().map(|argument| match *argument {
            Argument::Address(offset) => Ok(memory.address(offset)),
            Argument::Value(value) => Ok(value as u64),
            Argument::Peer { rank, slot } => memory.peer(rank, slot),
        });
        let mut arguments: Vec<_> = arguments.try_collect()?;
        let [rows, room] = table.unwrap_or([1, 1]);
        let each = if table.is_some() { arguments.len() / rows * room } else { 1 };
        arguments.resize(arguments.len().max(each), 0);
        let (grid, parameters) = ([blocks as u32, rows as u32], arguments.chunks(each));
        // SAFETY: the kernel's parameters were generated together with these arguments.
        unsafe { stream.launch(&self.kernels[*kernel], grid, *threads as u32, parameters) }
    }
}
