//! Reads the graphs that PyTorch prints, alone or in a log. Knows nothing of what the operators
//! mean, and runs nothing.

mod argument;
mod choose;
mod expression;
mod line;
mod log;
mod prefix;
mod reader;
mod script;

use std::sync::Arc;

pub(crate) use self::expression::parse_size;
use self::prefix::Prefix;
use super::program::{Recording, Selection};
use crate::diagnostic::{Diagnostic, Error, Result, Source};
use crate::threads::try_map;

const UNFINISHED: &str = "the graph ends here without a `return`; is the file cut off?";

/// Whether `text` has a graph in it, or is at least a log of PyTorch's.
pub(crate) fn is_dump(text: &str) -> bool {
    text.contains(log::FORWARD)
        || text.contains(log::MODULE)
        || text.lines().take(1000).any(|line| !Prefix::split(line).0.logger.is_empty())
}

/// Reads one graph of each rank in `source`, or only that of `rank` if there are several ranks.
pub(crate) fn read(
    source: &Arc<Source>,
    selection: &Selection,
    rank: Option<usize>,
) -> Result<Recording> {
    let choice = choose::choose(source, log::scan(source)?, selection.graph, rank)?;
    let programs = try_map(&choice.graphs, |graph| {
        let mut program = reader::read(source, graph, selection)?;
        program.assumptions.splice(..0, choice.assumption.clone());
        program.guesses.splice(..0, choice.guess.clone());
        Ok((graph.rank, program))
    })?;
    Ok(Recording { programs, listing: choice.listing })
}

pub(crate) fn no_graph(file: &str) -> Error {
    let help = "with `TORCH_LOGS=post_grad_graphs TORCHINDUCTOR_FORCE_DISABLE_CACHES=1`, PyTorch \
        logs each graph that it compiles";
    Diagnostic::error(format!("{file} holds no graph")).help(help).into()
}
