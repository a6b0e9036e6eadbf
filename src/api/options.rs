//! The options, each defined once. clap reads them from a command line, and serde from Python.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytesize::ByteSize;
use clap::ArgAction::SetFalse;
use clap::builder::PossibleValue;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::files;
use crate::cost::{Cluster, Objective};
use crate::diagnostic::{Error, Result, Source};
use crate::dsl::Numerics;
use crate::execute::launch::Device;
use crate::optimize::{Capacity, Pass};

/// Which plans may be considered, and how they are priced.
#[derive(Clone, Debug, clap::Args, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Options {
    /// What operators cost
    #[command(flatten)]
    #[serde(flatten)]
    pub prices: Prices,
    /// What the plan is chosen for
    #[arg(long, value_enum, default_value_t)]
    pub objective: Objective,
    /// The loosest class of rule allowed
    #[arg(long, value_enum, default_value_t)]
    pub numerics: Numerics,
    /// Also use the rules in this file or folder; repeatable
    #[arg(long, value_name = "PATH")]
    #[serde(deserialize_with = "one_or_many")]
    pub rules: Vec<PathBuf>,
    /// Whether the built-in packs are used
    #[arg(long = "no-default-rules", action = SetFalse, help = "Leave out the built-in packs")]
    pub default_rules: bool,
    /// Leave out these packs or rules, separated by commas; repeatable
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    #[serde(deserialize_with = "comma_separated")]
    pub without: Vec<String>,
    /// Whether `rules` are checked for soundness
    #[arg(long = "no-check-rules", action = SetFalse)]
    #[arg(help = "Use the rules of --rules without checking them for soundness")]
    pub check_rules: bool,
    /// Schedule with only these passes, separated by commas [default: all]
    #[arg(long, value_enum, value_name = "LIST", value_delimiter = ',')]
    #[serde(deserialize_with = "comma_separated")]
    pub passes: Option<Vec<Pass>>,
    /// Keep these values together, and fuse them only with each other; repeatable
    #[arg(long = "pin", value_name = "A,B,...", value_parser = pin)]
    pub pins: Vec<Names>,
    /// The most memory that a rank may hold, such as 60GiB [default: the input's peak, plus 10% or
    /// 1 GiB, whichever is more]
    #[arg(long, value_name = "SIZE", value_parser = byte_size)]
    #[serde(deserialize_with = "number_or_size")]
    pub memory_limit: Option<u64>,
    /// Keep the sizes of uneven exchanges on the device. ROWS is the most that a rank receives at
    /// once, or `proved` for all the rows of its peers
    #[arg(long, value_name = "ROWS")]
    pub capacity: Option<Capacity>,
}

/// The alias makes clap take such a list as one value.
type Names = Vec<String>;

impl Default for Options {
    fn default() -> Self {
        Self {
            prices: Prices::default(),
            objective: Objective::default(),
            numerics: Numerics::default(),
            rules: vec![],
            default_rules: true,
            without: vec![],
            check_rules: true,
            passes: None,
            pins: vec![],
            memory_limit: None,
            capacity: None,
        }
    }
}

/// Where the cost model gets its figures.
#[derive(Clone, Debug, clap::Args, Deserialize, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Prices {
    /// The machines to price for: a TOML file, h100-sxm, a100-sxm, h200-sxm, b200-sxm or a100-pcie
    #[arg(long, value_name = "NAME|FILE", default_value_t = Cluster::default().name)]
    pub cluster: String,
    /// Take operators' times from this TOML file, in microseconds
    #[arg(long, value_name = "FILE")]
    pub costs: Option<PathBuf>,
}

impl Default for Prices {
    fn default() -> Self {
        Self { cluster: Cluster::default().name, costs: None }
    }
}

impl Prices {
    /// A preset wins over a file of the same name.
    pub(crate) fn load(&self) -> Result<Cluster> {
        let path = Path::new(&self.cluster);
        let is_file = path.exists() || path.extension().is_some() || path.components().count() > 1;
        let cluster = match Cluster::preset(&self.cluster) {
            Err(_) if is_file => Cluster::parse(&read_toml(path)?)?,
            preset => preset?,
        };
        match &self.costs {
            Some(path) => cluster.with_overrides(&read_toml(path)?),
            None => Ok(cluster),
        }
    }
}

/// An empty file is valid TOML, but it is more likely left over from a failed export.
pub(super) fn read_toml(path: &Path) -> Result<Arc<Source>> {
    let source = files::read_text(path)?;
    if source.text.trim().is_empty() {
        return Err(Error::new(format!("{} is empty", source.name)));
    }
    Ok(source)
}

/// How a program's files are read.
#[derive(Clone, Debug, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ImportOptions {
    /// The number of ranks, for graph files that come without a job.json
    #[arg(long, value_name = "N")]
    pub world_size: Option<usize>,
    /// Which of a log's graphs to read, counted from 1 [default: the last post-grad graph with
    /// collectives]
    #[arg(long, value_name = "N")]
    pub graph: Option<usize>,
    /// A value for a symbolic size, such as s0=4096; repeatable [default: as when it was traced]
    #[arg(long = "size", value_name = "SYMBOL=N", value_delimiter = ',', value_parser = binding)]
    #[serde(deserialize_with = "bindings")]
    pub sizes: Vec<(String, i64)>,
    /// Keep symbolic the sizes that --size does not give, so that the plan holds for any values
    #[arg(long)]
    pub dynamic: bool,
    /// Where the only rank given keeps the chunk at its own position, take every rank to do so
    #[arg(long)]
    pub own_chunks: bool,
    /// Confirm what import guesses, such as a rank without a graph, so that the graph can run
    #[arg(long)]
    pub accept_guesses: bool,
}

macro_rules! value_enums {
    ($($Enum:ty),*) => {$(
        impl clap::ValueEnum for $Enum {
            fn value_variants<'a>() -> &'a [Self] {
                &Self::ALL
            }

            fn to_possible_value(&self) -> Option<PossibleValue> {
                Some(PossibleValue::new(self.name()).help(self.about()))
            }
        }
    )*};
}

value_enums!(Objective, Numerics, Pass, Device);

pub(crate) fn byte_size(text: &str) -> Result<u64, &'static str> {
    let size = text.parse::<ByteSize>().map(|size| size.as_u64());
    size.map_err(|_| "expected a number of bytes, or a size such as 512MiB or 60GB")
}

fn names(list: &str) -> Names {
    list.split(',').map(|name| name.trim().to_owned()).collect()
}

fn pin(list: &str) -> Result<Names> {
    Ok(names(list))
}

fn binding(text: &str) -> Result<(String, i64), &'static str> {
    let parsed = text.split_once('=').and_then(|(name, value)| {
        Some((name.trim().to_owned(), value.trim().parse().ok().filter(|&n| n >= 0)?))
    });
    parsed.ok_or("expected a symbol and a whole number, such as s0=4096")
}

fn bindings<'a, D: Deserializer<'a>>(given: D) -> Result<Vec<(String, i64)>, D::Error> {
    let sizes = BTreeMap::<String, i64>::deserialize(given)?;
    match sizes.values().any(|&size| size < 0) {
        true => Err(D::Error::custom("a size must not be negative")),
        false => Ok(sizes.into_iter().collect()),
    }
}

fn one_or_many<'a, D: Deserializer<'a>, T: DeserializeOwned>(given: D) -> Result<T, D::Error> {
    list_or(given, |one| vec![one.to_owned()])
}

fn comma_separated<'a, D: Deserializer<'a>, T: DeserializeOwned>(given: D) -> Result<T, D::Error> {
    list_or(given, names)
}

/// Reads a list, or a string that `split` turns into one.
fn list_or<'a, D: Deserializer<'a>, T: DeserializeOwned>(
    given: D,
    split: fn(&str) -> Names,
) -> Result<T, D::Error> {
    let given = Value::deserialize(given)?;
    T::deserialize(given.as_str().map(split).map_or(given, Value::from)).map_err(D::Error::custom)
}

fn number_or_size<'a, D: Deserializer<'a>>(given: D) -> Result<Option<u64>, D::Error> {
    let text = |size: Value| size.as_str().map_or_else(|| size.to_string(), str::to_owned);
    let size = Option::deserialize(given)?.map(|size| byte_size(&text(size)));
    size.transpose().map_err(D::Error::custom)
}
