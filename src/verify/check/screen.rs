//! A quick look at a proved rule, for callers that have many to choose from.

use super::search::Search;
use super::without_limits;
use super::work::Effort;
use crate::dsl::{Floats, Rule, RuleSet};

const EFFORT: Effort =
    Effort { all_rounds: 0, hunt: 5_000_000, rounding: 3_000_000, ..Effort::LIGHT };

/// Whether a few instances show no counterexample to `rule`, which is held to its bound on rounding
/// in `floats`. A failure costs little, since nothing is shrunk or explained.
pub(crate) fn survives(rule: &Rule, floats: Floats) -> bool {
    let (set, rule) = (RuleSet::default(), without_limits(rule));
    let mut search = Search::new(&set, &rule, EFFORT, 0);
    search.floats = floats;
    search.run().is_ok()
}
