//! Finds new rules, and writes them as a pack. Knows no rule in advance, and opens no file.
//!
//! For each left side that the operator table suggests, it enumerates right sides on examples, finds
//! the weakest guards under which the prover accepts one, drops it if known rules derive it, and has
//! the checker find its numerics class. Every step is bounded by a count, so a run repeats exactly.

mod conjecture;
mod derive;
mod draw;
mod examples;
mod numerics;
mod pack;
mod patterns;
#[cfg(test)]
mod recall;
mod search;
mod spell;
mod synthesis;
mod targeted;
mod terms;
#[cfg(test)]
mod tests;
mod tidy;
mod vocabulary;
mod words;

pub(crate) use numerics::Checked;
pub(crate) use pack::Written;
pub(crate) use targeted::Gain;

use crate::diagnostic::Result;
use crate::dsl::RuleSet;
use crate::ir::Graph;
use crate::optimize::Options;
use crate::threads::with_deep_stacks;
use search::Search;
use targeted::Target;

/// The doc comment of each pack that a search writes.
pub(crate) const ABOUT: &str = "Rules that `commsat rules discover` found and proved.";

#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub known: &'a RuleSet,
    /// The loosest class of rule to keep, and how a graph's plans are chosen.
    pub options: &'a Options,
    /// How many left sides may be examined.
    pub budget: usize,
    /// Is told how many steps of a phase are done, and how many it has.
    pub progress: &'a (dyn Fn(Phase, usize, usize) + Sync),
}

#[derive(Clone, Copy)]
pub(crate) enum Phase {
    Examining,
    Checking,
}

/// What became of the left sides, and of the identities that were not kept.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub examined: usize,
    /// The left sides for which no budget was left.
    pub unexamined: usize,
    /// They follow from known rules or from earlier finds, or have no use in the graph.
    pub derived: usize,
    /// They held on every example, but got no proof.
    pub unproved: usize,
    /// They need a looser numerics class than is allowed.
    pub too_loose: usize,
}

pub(crate) struct Discovery {
    /// Each is proved, and has passed the check. If there was a graph, each has a gain, and the
    /// greatest comes first.
    pub rules: Vec<(Checked, Option<Gain>)>,
    pub tally: Tally,
}

/// The rules that the known ones do not derive. With a `graph`, only those that improve its plan.
pub(crate) fn discover(graph: Option<&Graph>, request: Request) -> Result<Discovery> {
    with_deep_stacks(|| {
        let mut search = Search::new(request);
        let rules = if let Some(graph) = graph {
            let ranked = Target { graph, request }.rules(&mut search)?;
            ranked.into_iter().map(|(rule, gain)| (rule, Some(gain))).collect()
        } else {
            search.examine(&patterns::patterns(), |_| true);
            let checked = numerics::checked(&search.found, request)?;
            checked.into_iter().map(|rule| (rule, None)).collect()
        };
        Ok(Discovery { rules, tally: search.tally })
    })?
}

impl Discovery {
    /// The pack of its rules. `describe` puts a gain into a sentence for the rule's doc comment.
    pub fn written(&self, describe: impl Fn(&Gain) -> String) -> Result<Written> {
        let remark = |gain: &Option<Gain>| gain.as_ref().map(&describe).unwrap_or_default();
        let rules = Vec::from_iter(self.rules.iter().map(|(rule, x)| (rule.clone(), remark(x))));
        with_deep_stacks(|| pack::write(ABOUT, &rules))?
    }
}
