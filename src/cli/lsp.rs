//! `commsat lsp`.

use std::io;

use super::{Failure, Outcome};
use crate::diagnostic::Error;
use crate::lsp;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Talk over standard input and output, as is always done. Some editors pass this
    #[arg(long)]
    stdio: bool,
}

pub(super) fn run(_: &Arguments) -> Outcome {
    lsp::serve(io::BufReader::new(io::stdin()), &mut io::stdout().lock())
        .map_err(|why| Failure::Check(Error::new(format!("the language server stopped: {why}"))))
}
