//! The options that say which plans may be considered and how they are priced.

use std::path::PathBuf;

use super::{Failure, rules};
use crate::cost::{Cluster, Objective};
use crate::dsl::{Numerics, RuleSet};
use crate::pipeline::Options;

#[derive(clap::Args)]
pub(super) struct Search {
    /// The machines to price for: h100-sxm or a100-sxm
    #[arg(long, value_name = "NAME", default_value = Cluster::default().name)]
    cluster: String,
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
}

impl Search {
    pub fn load(&self) -> Result<(RuleSet, Options), Failure> {
        let cluster = Cluster::preset(&self.cluster)?;
        let rules = rules::load(&self.rule_paths, !self.no_default_rules)?;
        if !self.no_check_rules {
            rules::vet(&rules)?;
        }
        Ok((rules, Options { cluster, objective: self.objective, numerics: self.numerics }))
    }
}
