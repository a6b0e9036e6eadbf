//! The INPUT that most commands take.

use std::path::PathBuf;

use super::files::Disk;
use crate::diagnostic::Result;
use crate::format;
use crate::ir::Graph;

#[derive(clap::Args)]
pub(super) struct Input {
    /// A job folder, a job.json, a .graph file, or per-rank .pt2 files or FX dumps in rank order
    #[arg(required = true, value_name = "INPUT")]
    pub paths: Vec<PathBuf>,
    /// The number of ranks, for graph files that come without a job.json
    #[arg(long, value_name = "N")]
    pub world_size: Option<usize>,
}

impl Input {
    pub fn load(&self) -> Result<Graph> {
        format::load(&Disk, &self.paths, self.world_size)
    }
}
