//! Reads and writes programs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::ImportOptions;
use super::files::{self, Disk, Staged};
use crate::diagnostic::{Error, Result, Source};
use crate::emit::torch;
use crate::format::{self, json, text, weights};
use crate::import::{self, Imported, Selection};
use crate::ir::Graph;
use crate::report;

/// One SPMD graph for all ranks: a job, or a plan for one.
#[derive(Clone)]
pub struct Program {
    pub(crate) graph: Graph,
    /// The graph that [`ImportOptions::own_chunks`] would have given, if it is a different one.
    pub(super) with_own_chunks: Option<Graph>,
}

/// The formats in which a program can be written.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    /// The .graph text format
    Graph,
    /// The same graph as JSON
    Json,
    /// A module for PyTorch
    Python,
    /// A picture, for Graphviz
    Dot,
}

impl Form {
    /// The form that the suffix of `path` stands for.
    pub fn of(path: &Path) -> Self {
        match path.extension().and_then(|suffix| suffix.to_str()) {
            Some("json") => Self::Json,
            Some("py") => Self::Python,
            Some("dot") => Self::Dot,
            _ => Self::Graph,
        }
    }
}

impl Program {
    pub(super) fn new(graph: Graph) -> Self {
        Self { graph, with_own_chunks: None }
    }

    /// Reads a job folder, a `job.json`, a `.graph` file, or the ranks' files in rank order.
    pub fn read(paths: &[PathBuf], options: &ImportOptions) -> Result<Self> {
        let ImportOptions { world_size, graph, dynamic, own_chunks, accept_guesses, .. } = *options;
        let sizes = options.sizes.iter().cloned().collect();
        let selection = Selection { graph, sizes, uses_hints: !dynamic };
        let Imported { mut graph, with_own_chunks, listing } =
            import::import(&Disk, paths, &import::Options { world_size, selection, own_chunks })?;
        if accept_guesses {
            format::accept_guesses(&mut graph);
        }
        listing.iter().for_each(|listing| eprintln!("note: {listing}"));
        Ok(Self { graph, with_own_chunks })
    }

    /// Parses `.graph` text that has no stored weights.
    pub fn parse(text: &str) -> Result<Self> {
        import::from_text(&Source::new("the graph", text)).map(Self::new)
    }

    /// Merges the FX dumps of all ranks. `groups` has the ranks of each process group, and
    /// `replicated` has, for an input, the sets of ranks that hold the same value.
    pub fn from_dumps(
        dumps: &[String],
        groups: BTreeMap<String, Vec<usize>>,
        replicated: BTreeMap<String, Vec<Vec<usize>>>,
    ) -> Result<Self> {
        import::from_dumps(dumps, groups, replicated).map(Self::new)
    }

    /// Confirms what import guessed, so that the program can run.
    pub fn with_guesses_accepted(mut self) -> Self {
        format::accept_guesses(&mut self.graph);
        self
    }

    /// The `.graph` text, in which stored inputs are plain ones.
    pub fn text(&self) -> String {
        text::print(&self.graph, None)
    }

    /// The Python module for all ranks or for one, in which stored inputs are plain ones.
    pub fn python(&self, only_rank: Option<usize>) -> Result<String> {
        if let Some(rank) = only_rank.filter(|&rank| rank >= self.graph.world_size()) {
            return Err(Error::new(format!("the graph has no rank {rank}")));
        }
        format::refuse_guesses(&self.graph)?;
        torch::print(&self.graph, None, only_rank)
    }

    /// For each output, the sets of ranks on which it is proved equal.
    pub fn replicas(&self) -> Vec<Vec<Vec<usize>>> {
        let Self { graph, .. } = self;
        let sets = |&id| graph[id].replication.to_group(graph.world_size());
        graph.outputs.iter().map(|id| sets(id).map_or(vec![], |g| g.parts().to_vec())).collect()
    }

    /// Writes the program to `path`, and its stored weights beside it.
    pub fn save(&self, path: &Path, form: Form) -> Result<()> {
        let mut staged = Staged::default();
        self.stage(&mut staged, path, form)?;
        staged.commit()
    }

    pub(crate) fn stage(&self, staged: &mut Staged, path: &Path, form: Form) -> Result<()> {
        let plan = &self.graph;
        if form == Form::Python {
            format::refuse_guesses(plan)?;
        }
        let has_weights = !plan.stored.is_empty() && form != Form::Dot;
        if has_weights && files::is_dash(path) {
            return Err(Error::new("the plan has stored weights, so it must be written to a file"));
        }
        let weights_file = has_weights
            .then(|| format!("{}.safetensors", path.file_name().unwrap_or_default().display()));
        if let Some(name) = &weights_file {
            staged.add(&path.with_file_name(name), &weights::serialize(plan)?)?;
        }
        let contents = match form {
            Form::Graph => text::print(plan, weights_file.as_deref()),
            Form::Json => json::print(plan, weights_file.as_deref()),
            Form::Python => torch::print(plan, weights_file.as_deref(), None)?,
            Form::Dot => report::dot(plan),
        };
        staged.add(path, contents.as_bytes())
    }
}
