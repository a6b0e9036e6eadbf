//! The arguments that several commands share.

use std::path::PathBuf;

use crate::api::{ImportOptions, Program};
use crate::diagnostic::Result;
use crate::execute::launch::{self, Device};

#[derive(clap::Args)]
pub(super) struct Input {
    /// A job folder, a job.json, a .graph file, or the ranks' .pt2 files, FX dumps or logs in rank
    /// order; `-` is standard input
    #[arg(required = true, value_name = "INPUT")]
    pub paths: Vec<PathBuf>,
    #[command(flatten)]
    pub options: ImportOptions,
}

impl Input {
    pub fn read(&self) -> Result<Program> {
        Program::read(&self.paths, &self.options)
    }
}

#[derive(clap::Args)]
pub(super) struct Launch {
    /// Where the ranks run
    #[arg(long, value_enum, default_value_t = Device::Cpu)]
    backend: Device,
    /// End a job of several processes that makes no progress for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// On CUDA, move all data through NCCL, even where a kernel could read its peers' memory
    #[arg(long)]
    no_peer_memory: bool,
    /// On CUDA, time cuBLASLt's algorithms for each product, and remember the fastest
    #[arg(long)]
    tune: bool,
    /// On CUDA, run all ranks at once as streams on one GPU. For plans that need no NCCL
    #[arg(long, conflicts_with = "no_peer_memory")]
    streams: bool,
}

impl Launch {
    pub fn options(&self) -> launch::Options {
        let Self { backend, timeout, no_peer_memory, tune, streams } = *self;
        launch::Options { backend, timeout, no_peer_memory, tune, streams }
    }
}
