//! `commsat doctor`.

use std::path::PathBuf;

use commsat_cuda::Survey;

use super::Outcome;
use crate::api::files::{self, Disk};
use crate::execute::Executable;
use crate::import;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Instead, check that the kernels of this job's rank 0 compile. Needs NVRTC, but no GPU
    #[arg(long, value_name = "INPUT")]
    compile: Option<PathBuf>,
    /// The number of ranks, for a graph file that comes without a job.json
    #[arg(long, value_name = "N", requires = "compile")]
    world_size: Option<usize>,
    /// The architecture to compile for, as in 90 for sm_90
    #[arg(long, value_name = "N", default_value_t = 90, requires = "compile")]
    sm: u32,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    let Some(path) = &arguments.compile else { return survey() };
    let Arguments { world_size, sm, .. } = *arguments;
    let graph = import::load(&Disk, std::slice::from_ref(path), world_size)?;
    let code = commsat_cuda::compile(&Executable::new(&graph)?.plan(0)?, sm)?;
    Ok(files::print(&format!("compiled {} bytes of code for sm_{sm}\n", code.len()))?)
}

/// A machine with no GPU is not a fault, so this reports and succeeds.
fn survey() -> Outcome {
    let Survey { driver, gpus, libraries } = Survey::take();
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let version = driver.clone().map(|(major, minor)| format!("CUDA {major}.{minor}"));
    let mut rows =
        vec![("CPU".into(), Ok(format!("{threads} threads"))), ("driver".into(), version)];
    match gpus {
        Ok(gpus) => rows.extend(gpus.iter().enumerate().map(|(index, (name, architecture))| {
            (format!("GPU {index}"), Ok(format!("{name} (sm_{architecture})")))
        })),
        Err(why) if driver.is_ok() => rows.push(("GPU".into(), Err(why))),
        Err(_) => {}
    }
    rows.extend(libraries.map(|library| {
        let found = library.found.map(|(path, version)| format!("{version} in {}", path.display()));
        (library.name.to_owned(), found)
    }));

    let mut text = String::new();
    for (part, found) in &rows {
        let state = found.clone().unwrap_or_else(|why| format!("missing: {why}"));
        text += &format!("{part:<10}{state}\n");
    }
    text += match rows.iter().all(|(_, found)| found.is_ok()) {
        true => "\nBoth back ends can run: --backend cpu and --backend cuda.\n",
        false => "\n--backend cpu can run. --backend cuda needs what is missing above.\n",
    };
    Ok(files::print(&text)?)
}
