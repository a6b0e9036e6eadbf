//! What the Python package calls: `optimize` in pieces, on graphs in memory. It is no stable API,
//! since the package is always built from the same source as this crate.

mod on_cuda;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::{Parser, ValueEnum};

pub use self::on_cuda::{OnCuda, RankPlan, TensorType};
use super::files::Staged;
use super::input::Input;
use super::optimize::{Form, stage_plan};
use super::search::Search;
use super::{Arguments, Failure, dispatch};
use crate::diagnostic::{Error, Result};
use crate::dsl::RuleSet;
use crate::emit::torch;
pub use crate::emit::torch::HELPERS;
use crate::execute::launch::INTERPRETER;
use crate::format::{self, text};
use crate::import::{self, Files};
use crate::ir::Graph;
use crate::optimize::{self, Optimized, Options, Verdict, Verification};
use crate::report;

/// Runs the `commsat` command inside `interpreter`, and returns its exit status.
pub fn run_command(interpreter: PathBuf, arguments: Vec<OsString>) -> u8 {
    INTERPRETER.get_or_init(|| interpreter);
    dispatch(Arguments::parse_from(arguments))
}

fn misused(why: clap::Error) -> Error {
    let why = why.to_string();
    let cause = why.split("\n\nUsage").next().unwrap_or_default();
    Error::new(cause.trim_start_matches("error: ").trim_end().to_owned())
}

/// A job or a plan.
pub struct Program(Graph);

struct InMemory(BTreeMap<PathBuf, String>);

impl Files for InMemory {
    fn read(&self, path: &Path) -> Result<Vec<u8>> {
        let text = self.0.get(path).map(|text| text.as_bytes().to_vec());
        text.ok_or_else(|| Error::new(format!("{} was not given", path.display())))
    }

    fn is_folder(&self, _: &Path) -> bool {
        false
    }

    fn exists(&self, path: &Path) -> bool {
        self.0.contains_key(path)
    }
}

impl Program {
    /// Reads an INPUT, given with its options as on the command line.
    pub fn read(arguments: &[OsString]) -> Result<Self> {
        #[derive(Parser)]
        #[command(no_binary_name = true, disable_help_flag = true)]
        struct Given {
            #[command(flatten)]
            input: Input,
        }
        Given::try_parse_from(arguments).map_err(misused)?.input.load().map(Self)
    }

    /// Reads the INPUT `entry` from `files`, which are texts by their names.
    pub fn parse(entry: PathBuf, files: BTreeMap<PathBuf, String>) -> Result<Self> {
        import::load(&InMemory(files), &[entry], None).map(Self)
    }

    /// The same, with the user's word for what import guessed.
    pub fn with_guesses_accepted(&self) -> Self {
        let mut graph = self.0.clone();
        format::accept_guesses(&mut graph);
        Self(graph)
    }

    /// The `.graph` text, in which stored inputs are plain ones.
    pub fn text(&self) -> String {
        text::print(&self.0, None)
    }

    /// The Python module for all ranks or for one, in which stored inputs are plain ones.
    pub fn python(&self, only_rank: Option<usize>) -> Result<String> {
        if let Some(rank) = only_rank.filter(|&rank| rank >= self.0.world_size()) {
            return Err(Error::new(format!("the graph has no rank {rank}")));
        }
        format::refuse_guesses(&self.0)?;
        torch::print(&self.0, None, only_rank)
    }

    /// Writes what `optimize --emit FORM -o PATH` would.
    pub fn save(&self, path: &Path, form: Option<&str>) -> Result<()> {
        let form = form.map_or(Ok(Form::of(path)), |form| Form::from_str(form, false));
        let mut staged = Staged::default();
        stage_plan(&mut staged, &self.0, path, form.map_err(Error::new)?)?;
        staged.commit()
    }

    /// For each output, the sets of ranks on which it is proved equal.
    pub fn replicas(&self) -> Vec<Vec<Vec<usize>>> {
        let sets = |&id| self.0[id].replication.to_group(self.0.world_size());
        self.0.outputs.iter().map(|id| sets(id).map_or(vec![], |g| g.parts().to_vec())).collect()
    }
}

/// The options of `optimize` that choose a plan, before any file that they name is read.
#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
pub struct Request {
    #[command(flatten)]
    search: Search,
}

impl Request {
    /// Checks options that are spelled as on the command line.
    pub fn new(arguments: &[String]) -> Result<Self> {
        Self::try_parse_from(arguments).map_err(misused)
    }

    /// Reads the rules and the cluster, and checks the user's rules.
    pub fn load(&self) -> Result<Optimizer> {
        let loaded = self.search.load().map_err(|(Failure::Check(why) | Failure::Input(why))| why);
        let (rules, mut options) = loaded?;
        options.cluster.is_nccl_only = true;
        Ok(Optimizer { rules, options })
    }
}

/// Rules and options.
pub struct Optimizer {
    rules: RuleSet,
    options: Options,
}

impl Optimizer {
    /// All that a plan depends on besides its input.
    pub fn description(&self) -> String {
        let texts = Vec::from_iter(self.rules.packs.iter().map(|pack| &pack.source.text));
        let Options {
            cluster,
            objective,
            numerics,
            passes,
            pins,
            memory_limit,
            capacity,
            progress: _,
        } = &self.options;
        let options = (cluster, objective, numerics, passes, pins, memory_limit, capacity);
        format!("{} {options:?} {texts:?}", env!("CARGO_PKG_VERSION"))
    }

    /// With `verify`, a plan that does not give the input's results is an error.
    pub fn optimize(&self, input: &Program, verify: bool) -> Result<Outcome> {
        let optimized = optimize::optimize(&input.0, &self.rules, &self.options)?;
        let verification = match verify.then(|| optimized.verify(&self.rules)).transpose()? {
            Some(Verdict::Differs(why)) => return Err(why),
            Some(Verdict::Agrees(verification)) => Some(verification),
            None => None,
        };
        Ok(Outcome { optimized, options: self.options.clone(), verification })
    }
}

/// A plan, and what is known of it.
pub struct Outcome {
    optimized: Optimized,
    options: Options,
    verification: Option<Verification>,
}

impl Outcome {
    /// The plan.
    pub fn plan(&self) -> Program {
        Program(self.optimized.plan.clone())
    }

    /// The report, as JSON.
    pub fn report(&self) -> String {
        report::json(&self.optimized, &self.options, self.verification).to_string()
    }

    /// What the command prints.
    pub fn summary(&self) -> String {
        report::summary(&self.optimized, &self.options, self.verification)
    }

    /// The page that `--html` writes.
    pub fn html(&self) -> String {
        report::html(&self.optimized, &self.options)
    }
}
