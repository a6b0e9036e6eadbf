//! Narrows a rule that has no proof to the cases in which the proof fails, for the tester to aim at.

use itertools::Itertools;

use crate::dsl::{Guard, Rule, RuleSet, Sort, Term};
use crate::ir::{Attr, DType, ReduceOp};
use crate::prove::{Obstacle, prove};

/// How many narrower rules the prover is asked about at most.
const MOST_PROOFS: usize = 100;

/// `rule` without the members of its classes, the reductions and the dtypes for which it is proved.
/// `None` if there are none.
pub(super) fn suspects(set: &RuleSet, rule: &Rule, obstacle: &Obstacle) -> Option<Rule> {
    let mut proofs_left = if *obstacle == Obstacle::TooLarge { 0 } else { MOST_PROOFS };
    let (mut narrowed, mut is_narrower) = (rule.clone(), false);
    let mut is_open = |case: Rule| {
        let Some(fewer) = proofs_left.checked_sub(1) else { return true };
        let proof = prove(set, &case);
        proofs_left = if proof == Err(Obstacle::TooLarge) { 0 } else { fewer };
        is_narrower |= proof.is_ok();
        proof.is_err_and(|obstacle| obstacle != Obstacle::NeverApplies)
    };
    for slot in 0..rule.variables.len() {
        let mut members = rule.variables[slot].members.clone();
        members.retain(|&member| {
            let mut case = narrowed.clone();
            case.variables[slot].members = vec![member];
            is_open(case)
        });
        narrowed.variables[slot].members = members;
    }
    for (term, values) in finite_choices(rule) {
        let among = |values: &[Attr]| guarded(&narrowed, &term, values);
        let open = values.iter().filter(|&value| is_open(among(std::slice::from_ref(value))));
        let open = open.cloned().collect_vec();
        if open.len() < values.len() {
            narrowed = among(&open);
        }
    }
    is_narrower.then_some(narrowed)
}

/// The rule's reductions, its dtypes and that of its first tensor, each with all its values.
fn finite_choices(rule: &Rule) -> Vec<(Term, Vec<Attr>)> {
    let calls = rule.left.iter().flat_map(Term::subterms).filter_map(Term::application);
    let reductions = calls.filter_map(|call| call.attr("op"));
    let reductions = reductions.filter(|term| matches!(term, Term::Variable(_))).dedup();
    let of_sort =
        |sort| rule.variables.iter().positions(move |x| x.sort == sort).map(Term::Variable);
    let first = of_sort(Sort::Tensor).take(1).map(|x| Term::function("dtype", [x]));
    let dtypes = of_sort(Sort::DType).chain(first);
    let names = ReduceOp::NAMES.iter().map(|&name| name.into()).collect_vec();
    let reductions = reductions.map(|term| (term.clone(), names.clone()));
    reductions.chain(dtypes.map(|term| (term, DType::ALL.map(Attr::from).into()))).collect()
}

/// `rule` where `term` has one of `values`.
fn guarded(rule: &Rule, term: &Term, values: &[Attr]) -> Rule {
    let condition =
        Term::function("in", [term.clone(), Term::Constant(Attr::list(values.to_vec()))]);
    let guard =
        Guard { condition, span: rule.span.clone(), text: String::new(), only_limits: false };
    Rule { guards: rule.guards.iter().cloned().chain([guard]).collect(), ..rule.clone() }
}
