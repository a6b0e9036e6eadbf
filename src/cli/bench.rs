//! `commsat bench`.

use std::path::PathBuf;

use commsat_runtime::plan::Plan;
use commsat_runtime::{DType, Error, Number, Result, Tensor, Tensors};
use serde::Serialize;

use super::Outcome;
use super::files::{self, Disk};
use super::input::{Input, Launch};
use crate::api::{Optimizer, Options};
use crate::cost::Target;
use crate::execute::Executable;
use crate::execute::launch::{self, Job, Rank};
use crate::format::{self, text};
use crate::import;

/// A larger input repeats itself after this many elements, a prime so that its rows still differ.
const RANDOM_ELEMENTS: usize = 262_139;

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    input: Input,
    /// Time this plan against INPUT, instead of the one that `optimize` makes
    #[arg(long, value_name = "FILE")]
    plan: Option<PathBuf>,
    /// Time rank 0 alone, with no communication. Needs one GPU, however many ranks the job has
    #[arg(long)]
    compute_only: bool,
    /// How many runs to time
    #[arg(long, value_name = "N", default_value_t = 20)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    launch: Launch,
    #[command(flatten)]
    options: Options,
}

#[derive(Serialize)]
struct Report {
    hardware: String,
    ranks: usize,
    compute_only: bool,
    runs: u16,
    original: Timing,
    plan: Timing,
    speedup: f64,
}

#[derive(Serialize)]
struct Timing {
    median_us: f64,
    min_us: f64,
    max_us: f64,
    arena_bytes: usize,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    let Arguments { compute_only, runs, json, .. } = *arguments;
    arguments.launch.options().share_streams();
    let input = arguments.input.read()?;
    let original = &input.graph;
    let runnable = Executable::new(original)?;
    let plan = match &arguments.plan {
        Some(path) => import::load(&Disk, std::slice::from_ref(path), None)?,
        None => {
            let optimizer = Optimizer::new(&arguments.options, Target::runtime())?;
            optimizer.with_progress_bar().optimize(&input, false)?.plan().graph
        }
    };
    // A rank alone has no peer to hang, and only its time is reported.
    if !compute_only && !arguments.input.options.accept_guesses {
        [original, &plan].into_iter().try_for_each(format::refuse_guesses)?;
    }
    let ranks = original.world_size();
    if plan.world_size() != ranks {
        let why = format!("the plan has {} ranks, but the job has {ranks}", plan.world_size());
        return Err(Error::Input(why).into());
    }
    let sides = [runnable, Executable::new(&plan)?];
    let texts = [original, &plan].map(|graph| text::print(graph, None));
    let job = Job {
        options: arguments.launch.options(),
        world_size: if compute_only { 1 } else { ranks },
        fingerprint: launch::fingerprint((texts, runs)),
        replay: true,
    };
    let work = |mut rank: Rank| {
        let original = time(arguments, &sides[0], &mut rank)?;
        let plan = time(arguments, &sides[1], &mut rank)?;
        if rank.peers.rank() != 0 {
            return Ok(());
        }
        let (hardware, speedup) = (rank.hardware, original.median_us / plan.median_us);
        let report = Report { hardware, ranks, compute_only, runs, original, plan, speedup };
        let text = if json { format!("{:#}\n", serde_json::json!(report)) } else { report.table() };
        files::print(&text).map_err(launch::unwritable)
    };
    Ok(if compute_only { job.run_here(work) } else { job.run(work) }?)
}

fn time(arguments: &Arguments, executable: &Executable, rank: &mut Rank) -> Result<Timing> {
    let mut plan = executable.plan(rank.peers.rank())?;
    if arguments.compute_only {
        plan = plan.without_collectives();
    }
    let mut inputs = Tensors::new();
    executable.add_stored(plan.rank, &mut inputs)?;
    add_random(&plan, &mut inputs);
    let own = rank.backend.time(&plan, &inputs, rank.peers, arguments.runs.into())?;

    // A run takes as long as its slowest rank.
    let own_bytes = own.iter().flat_map(|time| (time.as_secs_f64() * 1e6).to_le_bytes());
    let all = rank.peers.share(own_bytes.collect())?;
    let slowest = |run| {
        all.iter().map(|times| f64::from_le_bytes(times.as_chunks().0[run])).fold(0.0, f64::max)
    };
    let mut times = Vec::from_iter((0..own.len()).map(slowest));
    times.sort_by(f64::total_cmp);
    let (median_us, min_us, max_us) = (times[times.len() / 2], times[0], times[times.len() - 1]);
    Ok(Timing { median_us, min_us, max_us, arena_bytes: plan.arena_bytes() })
}

/// Floats are roughly normal, since a GPU is faster on zeros. Integers are 0, a valid index anywhere.
/// All ranks draw the same numbers, so that inputs which are declared replicated are equal.
fn add_random(plan: &Plan, inputs: &mut Tensors) {
    for (name, view) in &plan.inputs {
        let mut random = fastrand::Rng::with_seed(launch::fingerprint(name));
        let element = |_| match view.dtype {
            DType::Bool => Number::Int(random.bool().into()),
            dtype if dtype.is_float() => {
                Number::Float((0..3).map(|_| 2.0 * random.f64() - 1.0).sum())
            }
            _ => Number::Int(0),
        };
        let block = Tensor::from_fn(view.dtype, &[view.len().min(RANDOM_ELEMENTS)], element);
        let mut bytes = block.bytes().repeat(view.len().div_ceil(RANDOM_ELEMENTS));
        bytes.truncate(view.len() * view.dtype.size());
        let tensor = Tensor::new(view.dtype, view.shape.clone(), bytes);
        inputs.entry(name.clone()).or_insert(tensor.expect("it has as many bytes as the view"));
    }
}

impl Report {
    fn table(&self) -> String {
        let Self { hardware, ranks, runs, speedup, .. } = self;
        let what = match self.compute_only {
            true => format!("Compute only: rank 0 of {ranks}, with no communication"),
            false => format!("The slowest of {ranks} ranks"),
        };
        let mut table = format!("{what}, over {runs} runs on {hardware}\n\n");
        table += &format!(
            "{:8}{:>12}{:>12}{:>12}{:>12}\n",
            "", "median µs", "min µs", "max µs", "memory MiB"
        );
        for (side, timing) in [("original", &self.original), ("plan", &self.plan)] {
            let Timing { median_us, min_us, max_us, arena_bytes } = timing;
            let memory = *arena_bytes as f64 / f64::from(1 << 20);
            table += &format!("{side:8}{median_us:12.1}{min_us:12.1}{max_us:12.1}{memory:12.1}\n");
        }
        table + &format!("\nspeedup {speedup:.2}x\n")
    }
}
