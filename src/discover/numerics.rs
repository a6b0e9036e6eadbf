//! Finds the strictest numerics class of a proved rule. The prover knows nothing of rounding, so
//! this is up to the checker.

use std::sync::Arc;

use itertools::Itertools;

use super::conjecture::is_proved;
use super::spell::spell;
use super::terms::{
    self, applications, apply, call, communicates, constant, guard, is_local, members, named_op,
    variables,
};
use super::{Phase, Request};
use crate::diagnostic::Result;
use crate::dsl::{Floats, Numerics, Pack, Rule, Sort, Term, Validity};
use crate::ir::{DType, Exactness, Op};
use crate::optimize::{Judgement, check_packs};
use crate::verify::survives;

/// How many rules are checked between two reports of progress.
const BATCH: usize = 20;

/// `rule` in the class that a quick look suggests. If that is `aggressive`, a copy for integers
/// comes first, since they neither round nor have a NaN.
pub(super) fn classified(rule: &Rule) -> Vec<Rule> {
    let [exact, bounded, loose] = Numerics::ALL.map(|numerics| Rule { numerics, ..rule.clone() });
    if survives(&exact, Floats::All) {
        return vec![exact];
    }
    // Parts that cancel are rare among few instances, so a sum or a product is widened in any case.
    let mut locals = applications(&rule.left[0]).into_iter().filter(|call| is_local(call));
    let accumulates = |op: &Op| op.info().exactness == Exactness::Accumulates;
    let adds = locals.any(|call| members(rule, call).iter().all(accumulates));
    let wide = in_wide_parts(&bounded).filter(|_| adds || !survives(&bounded, Floats::All));
    if let Some(wide) = wide.filter(|wide| survives(wide, Floats::All) && is_proved(wide)) {
        return vec![wide];
    }
    if survives(&bounded, Floats::Wide) {
        return vec![bounded];
    }
    let is_float = call("is_float", [&call("dtype", [&variables(rule, Sort::Tensor)[0]])]);
    let whole = [exact, bounded].into_iter().map(|mut rule| {
        rule.guards.push(guard(call("not", [&is_float]), false));
        rule
    });
    whole.filter(|rule| survives(rule, Floats::All)).take(1).chain([loose]).collect()
}

/// If the right side combines partial results across ranks, the same with those of narrow floats
/// made and sent in f32.
fn in_wide_parts(rule: &Rule) -> Option<Rule> {
    let plain = &rule.right[0];
    let mut sent =
        plain.application().filter(|x| communicates(x) && x.attr("op").is_some())?.clone();
    let Term::Apply(part) = &mut sent.operands[0] else { return None };
    let cast = |x: &Term, dtype: Term| apply(Op::Cast, &[x], &[("dtype", dtype)]);
    if named_op(part) == Some(Op::Matmul) {
        part.attrs.push(("wide".into(), constant(true)));
    } else if part.attr("dims").is_some() {
        part.operands[0] = cast(&part.operands[0], constant(DType::F32));
    } else {
        return None;
    }
    let dtype = call("dtype", [&variables(rule, Sort::Tensor)[0]]);
    let choice = [call("is_narrow", [&dtype]), cast(&Term::Apply(sent), dtype), plain.clone()];
    Some(Rule { right: vec![Term::If(choice.into())], ..rule.clone() })
}

/// A rule that has passed the full check.
#[derive(Clone)]
pub(crate) struct Checked {
    pub rule: Arc<Rule>,
    /// The floats in which it has its class. In the others it is `aggressive`.
    pub floats: Floats,
}

/// A pack of `rules`, as `--rules` would load them.
pub(super) fn confined(rules: &[Checked]) -> Pack {
    let mut pack =
        Pack { rules: rules.iter().map(|x| x.rule.clone()).collect(), ..Pack::default() };
    let validity =
        |x: &Checked| Validity { floats: x.floats, is_irreversible: x.rule.is_irreversible };
    pack.confine(&rules.iter().map(validity).collect_vec());
    pack
}

/// Checks `rules` as `rules check` will, and returns those that pass in some class that is allowed.
pub(super) fn checked(rules: &[Arc<Rule>], request: Request) -> Result<Vec<Checked>> {
    let mut passed = vec![];
    for (index, batch) in rules.chunks(BATCH).enumerate() {
        (request.progress)(Phase::Checking, index * BATCH, rules.len());
        passed.extend(strictest(batch, request.options.numerics)?);
    }
    Ok(passed)
}

/// A rule that fails is tried in the next class, up to `loosest`.
fn strictest(rules: &[Arc<Rule>], loosest: Numerics) -> Result<Vec<Checked>> {
    let (mut pending, mut passed) = (rules.iter().map(|x| Rule::clone(x)).collect_vec(), vec![]);
    while !pending.is_empty() {
        let set = terms::load("candidates", &pending.drain(..).map(|x| spell(&x)).join(""))?;
        for (_, rule, judgement) in check_packs(&set, &[&set.packs[0]], 0)? {
            match judgement {
                // Each member of a class was proved alone, but what counts is the rule as written.
                Judgement::Sound(held) if held.obstacle.is_some() => {}
                Judgement::Sound(held) if held.overstated.is_none() => {
                    let is_irreversible = held.validity.is_irreversible;
                    let rule = Arc::new(Rule { is_irreversible, ..rule.clone() });
                    passed.push(Checked { rule, floats: held.validity.floats });
                }
                Judgement::Sound(_) | Judgement::Unsound(_) => {
                    let looser = Numerics::ALL.into_iter().find(|&class| class > rule.numerics);
                    let looser = looser.filter(|&class| class <= loosest);
                    pending.extend(looser.map(|numerics| Rule { numerics, ..rule.clone() }));
                }
                Judgement::Endless(_) => {}
            }
        }
    }
    passed.sort_by_key(|own| rules.iter().position(|rule| rule.name == own.rule.name));
    Ok(passed)
}
