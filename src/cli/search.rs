//! The options that say which plans may be considered and how they are priced.

use std::path::PathBuf;

use bytesize::ByteSize;

use super::cost::Prices;
use super::{Failure, progress, rules};
use crate::cost::Objective;
use crate::dsl::{Numerics, RuleSet};
use crate::optimize::{Capacity, Options, Pass, Passes};

#[derive(clap::Args)]
pub(super) struct Search {
    #[command(flatten)]
    prices: Prices,
    /// What the plan is chosen for
    #[arg(long, value_enum, default_value_t)]
    objective: Objective,
    /// The loosest class of rule allowed
    #[arg(long, value_enum, default_value_t)]
    numerics: Numerics,
    /// Also use the rules in this file or folder; repeatable
    #[arg(long = "rules", value_name = "PATH")]
    rule_paths: Vec<PathBuf>,
    /// Leave out the built-in packs
    #[arg(long)]
    no_default_rules: bool,
    /// Use the rules of --rules without checking them for soundness
    #[arg(long)]
    no_check_rules: bool,
    /// Schedule with only these passes, separated by commas [default: all]
    #[arg(long, value_enum, value_name = "LIST", value_delimiter = ',')]
    passes: Option<Vec<Pass>>,
    /// Keep these values together, and fuse them only with each other; repeatable
    #[arg(long = "pin", value_name = "A,B,...")]
    pins: Vec<String>,
    /// The most memory that a rank may hold, such as 60GiB [default: the input's peak, plus 10% or
    /// 1 GiB, whichever is more]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_limit: Option<u64>,
    /// Keep the sizes of uneven exchanges on the device. ROWS is the most that a rank receives at
    /// once, or `proved` for all the rows of its peers
    #[arg(long, value_name = "ROWS")]
    capacity: Option<Capacity>,
}

impl Search {
    pub fn load(&self) -> Result<(RuleSet, Options), Failure> {
        let cluster = self.prices.load()?;
        let mut rules = rules::load(&self.rule_paths, !self.no_default_rules)?;
        if !self.no_check_rules {
            rules::vet(&mut rules)?;
        }
        let names = |list: &String| list.split(',').map(|name| name.trim().to_owned()).collect();
        let options = Options {
            cluster,
            objective: self.objective,
            numerics: self.numerics,
            passes: self.passes.clone().map(Passes::from_iter).unwrap_or_default(),
            pins: self.pins.iter().map(names).collect(),
            memory_limit: self.memory_limit,
            capacity: self.capacity,
            progress: progress::on_terminal(),
        };
        Ok((rules, options))
    }
}

pub(super) fn size(text: &str) -> Result<u64, &'static str> {
    let size = text.parse::<ByteSize>().map(|size| size.as_u64());
    size.map_err(|_| "expected a number of bytes, or a size such as 512MiB or 60GB")
}
