//! The prover: shows that a rule's sides are equal over the reals, for all sizes, numbers of
//! dimensions and groups that its guards allow. `docs/proving.md` has the argument.
//!
//! Must not evaluate anything on data, and must not know the e-graph.

mod meaning;
mod obstacle;
mod solver;
mod term;
#[cfg(test)]
mod tests;
mod theory;

use std::cell::Cell;

use self::meaning::{Case, Choices, Claims, Halt, Style};
pub(crate) use self::obstacle::Obstacle;
use self::solver::Solver;
use crate::dsl::{Head, Rule, RuleSet, Term as Expression};
use crate::ir::Op;

/// The steps that one rule may take, and one of its cases.
const WORK: u64 = 1_500_000;
const WORK_PER_CASE: u64 = 450_000;

/// Proves `rule`, which must be true without its `limit` guards, or says what stopped the proof.
pub(crate) fn prove(_set: &RuleSet, rule: &Rule) -> Result<(), Obstacle> {
    term::allow_work(WORK);
    let all = Vec::from_iter(0..rule.left.len());
    let mut roots = all.iter().copied().filter(|&root| rule.left[root] != rule.right[root]);
    roots.try_for_each(|root| {
        // The other roots only add to what is known, and their classes multiply the cases.
        let mut calls = rule.left[root].subterms().filter_map(Expression::application);
        let stands_alone = all.len() > 1 && calls.all(|x| !matches!(x.head, Head::Variable(_)));
        match stands_alone && prove_root(rule, root, &[root]).is_ok() {
            true => Ok(()),
            false => prove_root(rule, root, &all),
        }
    })
}

/// Proves one root, where the roots `matched` are known to match.
fn prove_root(rule: &Rule, root: usize, matched: &[usize]) -> Result<(), Obstacle> {
    let mut suspects = vec![];
    if meaning::can_merge_members(rule) {
        match prove_cases(rule, root, matched, None) {
            Ok(()) => return Ok(()),
            Err((Obstacle::TooLarge, _)) => return Err(Obstacle::TooLarge),
            Err((_, members)) => suspects = members,
        }
    }
    prove_cases(rule, root, matched, Some(&suspects)).map_err(|(obstacle, _)| obstacle)
}

/// Without `suspects`, unknown functions stand for the members of classes. With them, each member
/// is a case, and those come first. A failure names the members in its case.
fn prove_cases(
    rule: &Rule,
    root: usize,
    matched: &[usize],
    suspects: Option<&[Op]>,
) -> Result<(), (Obstacle, Vec<Op>)> {
    let (mut choices, mut applies, mut suited) = (Some(Choices::default()), false, None);
    while let Some(made) = choices {
        term::start_afresh();
        let spare = term::work_left().saturating_sub(WORK_PER_CASE);
        term::allow_work(term::work_left() - spare);
        let mut case = Case::new(rule, made, suspects.is_none(), suspects.unwrap_or_default());
        let outcome = match case.sides(root, matched) {
            Ok(sides) => prove_case(&mut case, sides, &mut suited),
            Err(Halt::Impossible) => Ok(false),
            Err(Halt::Obstacle(obstacle)) => Err(obstacle),
        };
        term::allow_work(term::work_left() + spare);
        let outcome = term::fault().map_or(outcome, |fault| Err(fault.into()));
        applies |= outcome.map_err(|obstacle| (obstacle, case.members()))?;
        choices = case.next_choices();
    }
    applies.then_some(()).ok_or((Obstacle::NeverApplies, vec![]))
}

/// Returns whether the case may hold an element.
fn prove_case(
    case: &mut Case,
    sides: [meaning::TensorId; 2],
    suited: &mut Option<Style>,
) -> Result<bool, Obstacle> {
    for (op, claim) in case.index_claims()? {
        let solver =
            Solver::new(&case.theory).within(claim.vector, claim.extents).given(claim.given);
        if !solver.proves(&|solver| solver.decide(claim.terms)) {
            return Err(Obstacle::Index(op));
        }
    }
    let mut styles = case.styles();
    // What suited the last case is likely to suit this one.
    styles.sort_by_key(|style| Some(*style) != *suited);
    for style in styles {
        let Claims { vector, extents, given, terms: [left, right] } =
            case.elements(sides, style)?;
        let is_reached = Cell::new(false);
        let solver = Solver::new(&case.theory).within(vector, extents).given(given);
        if solver.proves(&|solver| {
            is_reached.set(true);
            solver.equal(left, right)
        }) {
            *suited = Some(style);
            return Ok(is_reached.get());
        }
    }
    Err(case.unequal())
}
