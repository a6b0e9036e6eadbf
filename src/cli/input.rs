//! The INPUT that most commands take.

use std::path::PathBuf;

use super::files::Disk;
use crate::diagnostic::Result;
use crate::format;
use crate::import::{self, Imported, Options, Selection};
use crate::ir::Graph;

#[derive(clap::Args)]
pub(super) struct Input {
    /// A job folder, a job.json, a .graph file, or the ranks' .pt2 files, FX dumps or logs in rank
    /// order; `-` is standard input
    #[arg(required = true, value_name = "INPUT")]
    pub paths: Vec<PathBuf>,
    /// The number of ranks, for graph files that come without a job.json
    #[arg(long, value_name = "N")]
    pub world_size: Option<usize>,
    /// Which of a log's graphs to read, counted from 1 [default: the last post-grad graph with
    /// collectives]
    #[arg(long, value_name = "N")]
    graph: Option<usize>,
    /// A value for a symbolic size, such as s0=4096; repeatable [default: as when it was traced]
    #[arg(long = "size", value_name = "SYMBOL=N", value_delimiter = ',', value_parser = size)]
    sizes: Vec<(String, i64)>,
    /// Keep symbolic the sizes that --size does not give, so that the plan holds for any values
    #[arg(long)]
    dynamic: bool,
    /// Where the only rank given keeps the chunk at its own position, take every rank to do so
    #[arg(long)]
    own_chunks: bool,
    /// Confirm what import guesses, such as a rank without a graph, so that the graph can run
    #[arg(long)]
    pub accept_guesses: bool,
}

impl Input {
    pub fn load(&self) -> Result<Graph> {
        Ok(self.import()?.graph)
    }

    pub fn import(&self) -> Result<Imported> {
        self.read(!self.dynamic)
    }

    /// The graph for a run, which takes its sizes from the tensors that it is given.
    pub fn load_to_run(&self) -> Result<Graph> {
        let graph = self.read(false)?.graph;
        format::refuse_guesses(&graph)?;
        Ok(import::without_size_inputs(graph))
    }

    fn read(&self, uses_hints: bool) -> Result<Imported> {
        let selection = Selection {
            graph: self.graph,
            sizes: self.sizes.iter().cloned().collect(),
            uses_hints,
        };
        let options =
            Options { world_size: self.world_size, selection, own_chunks: self.own_chunks };
        let mut imported = import::import(&Disk, &self.paths, &options)?;
        if self.accept_guesses {
            format::accept_guesses(&mut imported.graph);
        }
        imported.listing.iter().for_each(|listing| eprintln!("note: {listing}"));
        Ok(imported)
    }
}

fn size(text: &str) -> Result<(String, i64), &'static str> {
    let parsed = text.split_once('=').and_then(|(name, value)| {
        Some((name.trim().to_owned(), value.trim().parse().ok().filter(|&n| n >= 0)?))
    });
    parsed.ok_or("expected a symbol and a whole number, such as s0=4096")
}
