//! `commsat calibrate`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::Outcome;
use super::files::{self, Staged};
use crate::api::Prices;
use crate::cost::nccl_tests::{self, Table};
use crate::cost::{Calibration, Cluster, Collective, Kind, Timing, calibrate};
use crate::diagnostic::{Diagnostic, Error, Result, Source};
use crate::report;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The output of nccl-tests
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Write the cluster to this file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The collective that was timed [default: from the header, else from the file's name]
    #[arg(long, value_enum)]
    kind: Option<Kind>,
    /// The preset or file that gives what the tables do not [default: by the GPUs' name]
    #[arg(long, value_name = "NAME|FILE")]
    cluster: Option<String>,
}

/// A table, with what it timed.
pub(crate) struct Run {
    collective: Collective,
    table: Table,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    let runs = arguments.files.iter().map(|path| read(&*files::read_text(path)?, arguments.kind));
    let runs: Vec<Run> = runs.flatten_ok().try_collect()?;
    let base = match &arguments.cluster {
        Some(name) => Prices { cluster: name.clone(), costs: None }.load()?,
        None => nearest_preset(runs.iter().find_map(|run| run.table.gpu.as_deref())),
    };
    let mut calibration = fit(&base, runs);
    if let Some(path) = &arguments.output {
        calibration.cluster.name = path.file_stem().unwrap_or_default().display().to_string();
        let mut staged = Staged::default();
        staged.add(path, calibration.cluster.to_toml().as_bytes())?;
        staged.commit()?;
    }
    Ok(files::print(&report::residuals(&calibration, &base.name))?)
}

pub(crate) fn fit(base: &Cluster, runs: Vec<Run>) -> Calibration {
    let mut base = base.clone();
    // A run within one node may have left some of its GPUs idle.
    let filled = runs.iter().map(|run| run.collective.ranks.div_ceil(run.collective.nodes));
    let unseen = runs.iter().all(|run| run.collective.nodes == 1).then_some(base.gpus_per_node);
    base.gpus_per_node = filled.chain(unseen).max().unwrap_or(base.gpus_per_node);

    let mut timings = BTreeMap::<_, Vec<_>>::new();
    for Run { collective, table } in runs {
        timings.entry(collective).or_default().extend(table.rows.iter().map(|row| Timing {
            bytes: row.bytes,
            time_us: row.out_of_place_us,
            repeat_us: row.in_place_us,
        }));
    }
    calibrate(&base, &timings)
}

pub(crate) fn read(source: &Source, given: Option<Kind>) -> Result<Vec<Run>> {
    let name = &source.name;
    let refusal = |message: String, help| Error::from(Diagnostic::error(message).help(help));
    let mut runs = vec![];
    for table in nccl_tests::parse(&source.text) {
        let file_name = Path::new(name).file_name().unwrap_or_default().to_string_lossy();
        let named = given.or_else(|| kind_named_in(table.program.as_deref().unwrap_or(&file_name)));
        let (ranks, nodes) = (table.hosts.len(), table.hosts.values().unique().count());
        match (named, &table.program) {
            (None, Some(program)) => {
                let message = format!("{name}: `{program}` is left out, since no plan uses it");
                eprintln!("{}\n", Diagnostic::warning(message));
            }
            (None, None) => {
                let message = format!("{name} does not say which collective it timed");
                return Err(refusal(message, "give `--kind`"));
            }
            _ if ranks < 2 || table.hosts.keys().ne(&(0..ranks).collect_vec()) => {
                let message = format!("{name} needs a `Rank` line for each of two or more ranks");
                return Err(refusal(message, "keep all the lines under `# Using devices`"));
            }
            (Some(kind), _) => {
                runs.push(Run { collective: Collective { kind, ranks, nodes }, table })
            }
        }
    }
    if runs.is_empty() {
        let help = "a row of nccl-tests has a size above 0, a count, a type and a time";
        return Err(refusal(format!("{name} has no usable rows"), help));
    }
    Ok(runs)
}

/// In any spelling: `all_reduce`, `AllReduce` or `all-reduce`.
fn kind_named_in(name: &str) -> Option<Kind> {
    let letters = |text: &str| text.to_lowercase().replace(['_', '-'], "");
    let kinds = Kind::ALL.into_iter();
    kinds.filter(|kind| letters(name).contains(&letters(kind.name()))).exactly_one().ok()
}

/// The first preset of the same generation and form, or else of the same generation or form.
fn nearest_preset(gpu: Option<&str>) -> Cluster {
    let gpu = gpu.unwrap_or_default().to_lowercase();
    let misses =
        |preset: &&Cluster| preset.name.split('-').map(|word| !gpu.contains(word)).collect_vec();
    Cluster::presets().iter().min_by_key(misses).cloned().unwrap_or_default()
}
