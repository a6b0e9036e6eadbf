//! Looks for a small change that makes an unsound rule hold, by trying the usual ones.

use std::cell::Cell;

use itertools::{Itertools, iproduct};

use super::search::{Counterexample, Finding, Search};
use super::trial::Trial;
use super::work::{Effort, Work};
use crate::dsl::{
    Application, Basis, Floats, Function, Guard, Head, Numerics, Refusal, Rule, RuleSet, Sort, Term,
};
use crate::ir::{Attr, AttrKind, Class, Op, ReduceOp};

/// The work after which no further amended rule is checked.
const BUDGET: Work = 30_000_000;

/// The clause to add, such as `where replicated(w, g)`.
pub(super) fn remedy(
    set: &RuleSet,
    rule: &Rule,
    found: &Counterexample,
    effort: Effort,
    seed: u64,
) -> Option<String> {
    // A property's rules are not the user's to amend, and a heavy fault takes too long to find again.
    if matches!(rule.basis, Basis::Property { .. }) || found.instance.weight > BUDGET / 10 {
        return None;
    }
    let spent = Cell::new(0);
    let check = |rule: &Rule, near: &Counterexample| {
        // Most amendments fail where the rule did, or on the first small instances.
        [Effort::LIGHT, effort].into_iter().try_for_each(|effort| {
            let mut search = Search::new(set, rule, effort.without_hunt(), seed);
            // A user's rule passes if it keeps its bound in f32.
            if !matches!(found.trial, Trial::Accuracy(_)) {
                search.floats = Floats::Wide;
            }
            let nearby = search.around(&near.instance.recipe).map_err(Finding::Refuted);
            let finding = nearby.and_then(|()| search.run());
            spent.set(spent.get() + search.sampler.spent);
            finding
        })
    };
    let mut looser = Numerics::ALL.into_iter().filter(|&numerics| numerics > rule.numerics);
    let holds = |&numerics: &Numerics| {
        let rule = Rule { numerics, ..rule.clone() };
        let fails =
            |trial: Trial| matches!(trial.run(&found.instance, &found.inputs), Some(Err(_)));
        let mut same_data = Trial::all(&rule).filter(|trial| trial.data() == found.trial.data());
        !same_data.any(fails) && check(&rule, found).is_ok()
    };
    if let Some(numerics) = looser.find(holds) {
        return Some(format!("numerics {}", numerics.name()));
    }

    // Breadth first, so that one guard is preferred to two.
    let candidates = candidates(rule);
    let mut pending =
        std::collections::VecDeque::from([(Vec::<&Expression>::new(), found.clone())]);
    while let Some((added, found)) = pending.pop_front() {
        for candidate in &candidates {
            let added = added.iter().copied().chain([candidate]).collect_vec();
            let amended = with_guards(rule, &added);
            let outcome = amended.instantiate(&found.instance.whole, &found.instance.found);
            if !matches!(outcome, Err(Refusal::Guard(_))) {
                continue;
            }
            if spent.get() > BUDGET {
                return None;
            }
            match check(&amended, &found) {
                Ok(()) => {
                    return Some(format!("where {}", added.iter().map(|g| &g.text).format(", ")));
                }
                Err(Finding::Refuted(next)) if added.len() < 2 => pending.push_back((added, *next)),
                _ => {}
            }
        }
    }
    None
}

fn with_guards(rule: &Rule, guards: &[&Expression]) -> Rule {
    let added = guards.iter().map(|Expression { text, term }| Guard {
        condition: term.clone(),
        span: 0..0,
        text: text.clone(),
        only_limits: false,
    });
    let guards = rule.guards.iter().cloned().chain(added).collect();
    Rule { guards, ..rule.clone() }
}

/// A term, and how a user would write it.
#[derive(Clone)]
struct Expression {
    text: String,
    term: Term,
}

impl Expression {
    fn constant(value: impl Into<Attr>) -> Self {
        let value = value.into();
        Self { text: value.to_string(), term: Term::Constant(value) }
    }

    fn call(name: &str, arguments: &[&Self]) -> Self {
        let function = Function::named(name).expect("the language has this function");
        let text = match arguments {
            [a, b] if !function.usage.contains('(') => format!("{} {name} {}", a.text, b.text),
            [a] if name == "not" => format!("not {}", a.text),
            _ => format!("{name}({})", arguments.iter().map(|a| &a.text).format(", ")),
        };
        let terms = arguments.iter().map(|a| a.term.clone()).collect();
        Self { text, term: Term::Function(function, terms) }
    }
}

/// The guards that rules most often lack, the likeliest first.
fn candidates(rule: &Rule) -> Vec<Expression> {
    let applications = rule.left.iter().flat_map(Term::subterms).filter_map(Term::application);
    let applications = applications.collect_vec();
    let spell = |term: &Term| match term {
        Term::Variable(slot) if rule.variables[*slot].name != "_" => {
            Some(Expression { text: rule.variables[*slot].name.clone(), term: term.clone() })
        }
        Term::Constant(value) => Some(Expression::constant(value.clone())),
        Term::World => Some(Expression { text: "world".to_owned(), term: Term::World }),
        _ => None,
    };
    let attrs = |kind| {
        let built_in = applications.iter().filter(|call| !matches!(call.head, Head::Declared(_)));
        let written = built_in.flat_map(|call| &call.attrs);
        let terms = written.filter(|(name, _)| has_kind(name, kind)).map(|(_, term)| term);
        terms.filter_map(spell).unique_by(|found| found.text.clone()).collect_vec()
    };
    let variables = |sort| {
        let slots = rule.variables.iter().positions(|variable| variable.sort == sort);
        slots.filter_map(|slot| spell(&Term::Variable(slot))).collect_vec()
    };
    // Replicating what a collective sends fixes many a rule, by making the collective pointless.
    let is_sent = |x: &&Expression| {
        let sends = |a: &Application| matches!(a.head, Head::Op(op) if op.is(Class::Collective));
        applications.iter().any(|a| sends(a) && a.operands.contains(&x.term))
    };
    let (tensors, groups, dims) =
        (variables(Sort::Tensor), attrs(AttrKind::Group), attrs(AttrKind::Dim));
    let local = tensors.iter().filter(|x| !is_sent(x)).collect_vec();
    let (call, number) = (Expression::call, |n: i64| Expression::constant(n));
    let sum = Expression::constant(ReduceOp::Sum);

    let mut guards = vec![];
    guards.extend(iproduct!(&local, &groups).map(|(x, g)| call("replicated", &[x, g])));
    guards.extend(groups.iter().tuple_combinations().map(|(g, h)| call("==", &[g, h])));
    for relation in ["!=", "=="] {
        guards.extend(dims.iter().tuple_combinations().map(|(d, e)| call(relation, &[d, e])));
    }
    for (d, list) in iproduct!(&dims, &attrs(AttrKind::Dims)) {
        let inside = call("in", &[d, list]);
        guards.extend([call("not", &[&inside]), inside]);
    }
    let reductions = attrs(AttrKind::ReduceOp);
    guards.extend(reductions.iter().tuple_combinations().map(|(a, b)| call("==", &[a, b])));
    guards.extend(reductions.iter().map(|op| call("==", &[op, &sum])));
    guards.extend(tensors.first().map(|x| call("is_float", &[&call("dtype", &[x])])));
    guards.extend(local.iter().map(|x| call(">", &[&call("value", &[x]), &number(0)])));
    for (t, x) in iproduct!(&attrs(AttrKind::DType), &tensors) {
        guards.push(call("holds", &[t, &call("dtype", &[x])]));
    }
    guards.extend(tensors.iter().map(|x| call("==", &[&call("ndim", &[x]), &number(2)])));
    guards.retain(|guard| !guard.term.slots().is_empty());
    guards
}

/// An attribute has the same kind in every built-in operator that has it.
fn has_kind(name: &str, kind: AttrKind) -> bool {
    Op::ALL.iter().flat_map(|op| op.info().attrs).any(|spec| (spec.name, spec.kind) == (name, kind))
}
