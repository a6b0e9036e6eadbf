//! `commsat rules fmt`.

use std::path::PathBuf;

use itertools::Itertools;
use similar::TextDiff;

use crate::api::files::{self, Staged};
use crate::cli::{Failure, Outcome};
use crate::diagnostic::Error;
use crate::dsl;

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// Rule files, or folders of them
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Change no file: print what would change, and fail if anything would
    #[arg(long)]
    check: bool,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    let paths = super::rule_files(&arguments.paths)?.into_iter();
    let paths = paths.unique_by(|path| path.canonicalize().unwrap_or_else(|_| path.clone()));
    let (mut changes, errors): (Vec<_>, Vec<Error>) = paths
        .map(|path| files::read_verbatim(&path).and_then(|old| Ok((path, dsl::format(&old)?, old))))
        .partition_result();
    if !errors.is_empty() {
        return Err(Error(errors.into_iter().flat_map(|error| error.0).collect()).into());
    }
    changes.retain(|(_, new, old)| *new != old.text);

    if !arguments.check {
        let mut staged = Staged::default();
        changes.iter().try_for_each(|(path, new, _)| staged.add(path, new.as_bytes()))?;
        return Ok(staged.commit()?);
    }
    for (_, new, old) in &changes {
        let diff = TextDiff::from_lines(&old.text, new);
        files::print(&diff.unified_diff().header(&old.name, &old.name).to_string())?;
    }
    if changes.is_empty() {
        return Ok(());
    }
    let names = changes.iter().map(|(_, _, old)| &old.name).join(", ");
    Err(Failure::Check(Error::new(format!("`commsat rules fmt` would change {names}"))))
}
