//! `commsat run`.

use std::path::{Path, PathBuf};
use std::{fs, io};

use commsat_runtime::{Error, Result, Tensors, from_safetensors, to_safetensors};

use super::Outcome;
use super::files::Staged;
use super::input::{Input, Launch};
use crate::api::{ImportOptions, Program};
use crate::execute::Executable;
use crate::execute::launch::{self, Job, Rank, unwritable};
use crate::format::{self, text};
use crate::import;

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    input: Input,
    /// The folder that holds rank0.safetensors, rank1.safetensors, ..., with tensors named as the inputs
    #[arg(long, value_name = "DIR")]
    inputs: PathBuf,
    /// The folder for each rank's results: out0, out1, ..., and the inputs that the graph updates
    #[arg(long, value_name = "DIR")]
    outputs: PathBuf,
    /// Write the collectives that were launched to this file, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// On CUDA, capture the plan as a CUDA graph and replay that, as `bench` does
    #[arg(long)]
    replay: bool,
    /// Run the graph this many times, each time on the inputs that the last run updated
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
    #[command(flatten)]
    launch: Launch,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    arguments.launch.options().share_streams();
    // A run takes its sizes from the tensors that it is given.
    let options = ImportOptions { dynamic: true, ..arguments.input.options.clone() };
    let graph = Program::read(&arguments.input.paths, &options)?.graph;
    format::refuse_guesses(&graph)?;
    let graph = import::without_size_inputs(graph);
    let executable = Executable::new(&graph)?;
    let job = Job {
        options: arguments.launch.options(),
        world_size: graph.world_size(),
        fingerprint: launch::fingerprint((text::print(&graph, None), arguments.steps)),
        replay: arguments.replay,
    };
    Ok(job.run(|rank| run_rank(arguments, &executable, rank))?)
}

fn run_rank(arguments: &Arguments, executable: &Executable, rank: Rank) -> Result<()> {
    let Rank { backend, peers, hardware } = rank;
    let file = format!("rank{}.safetensors", peers.rank());
    let inputs = read_inputs(&arguments.inputs.join(&file), executable, peers.rank())?;
    let outcome = executable.run(backend, inputs, arguments.steps as usize, peers)?;

    // No rank writes until all have their results, and none commits until all have written.
    peers.share(vec![])?;
    let folder = &arguments.outputs;
    fs::create_dir_all(folder)
        .map_err(|why| Error::Input(format!("cannot create {}: {why}", folder.display())))?;
    let mut staged = Staged::default();
    staged.add(&folder.join(file), &to_safetensors(&outcome.outputs)?).map_err(unwritable)?;
    if let Some(path) = arguments.report.as_ref().filter(|_| peers.rank() == 0) {
        let report = serde_json::json!({
            "collectives": outcome.collectives,
            "host_syncs": outcome.host_syncs,
            "hardware": hardware,
            "arena_bytes": outcome.arena_bytes,
        });
        staged.add(path, format!("{report:#}\n").as_bytes()).map_err(unwritable)?;
    }
    peers.share(vec![])?;
    staged.commit().map_err(unwritable)
}

fn read_inputs(path: &Path, executable: &Executable, rank: usize) -> Result<Tensors> {
    let refuse = |why: &dyn std::fmt::Display| Error::Input(format!("{}: {why}", path.display()));
    let (mut inputs, absent) = match fs::read(path) {
        Ok(bytes) => (from_safetensors(&bytes).map_err(|why| refuse(&why))?, None),
        // A graph that needs no tensors needs no file.
        Err(why) if why.kind() == io::ErrorKind::NotFound => (Tensors::new(), Some(why)),
        Err(why) => return Err(refuse(&why)),
    };
    executable
        .complete(rank, &mut inputs)
        .map_err(|why| absent.map_or_else(|| refuse(&why), |absent| refuse(&absent)))?;
    Ok(inputs)
}
