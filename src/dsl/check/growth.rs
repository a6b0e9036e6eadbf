//! Finds a rule that would rewrite its own result for ever.

use itertools::Itertools;

use crate::dsl::{Application, Rule, Slot, Term};

/// A variable that stands for a larger expression each time `rule` matches what it has just made.
/// A rule is given the benefit of the doubt if a guard, or a function that may have no value, reads
/// something that changes on the way.
pub(super) fn growing_variable(rule: &Rule) -> Option<Slot> {
    let ([left], [right]) = (&rule.left[..], &rule.right[..]) else { return None };
    let computed = rule.subterms().into_iter().filter(|term| matches!(term, Term::Function(..)));
    let conditions = rule.guards.iter().map(|guard| &guard.condition).chain(computed);
    let read = conditions.flat_map(Term::slots).collect_vec();
    parts(right, None).into_iter().find_map(|part| {
        let mut next = vec![None; rule.variables.len()];
        bind(left, part, &mut next).then_some(())?;
        let changes = |slot: Slot| next[slot].is_some_and(|term| *term != Term::Variable(slot));
        if read.iter().copied().any(changes) {
            return None;
        }
        // A copy of the left side under the new root is the root's own value, so nothing new.
        let known = (part == right).then_some(left);
        let holds = |slot: Slot| next[slot].map_or(vec![], |term| variables(term, known));
        (0..next.len()).filter(|&slot| matches!(next[slot], Some(Term::Apply(_)))).find(|&slot| {
            let step = |held: &Vec<Slot>| held.iter().flat_map(|&s| holds(s)).unique().collect();
            let rounds = std::iter::successors(Some(holds(slot)), |held| Some(step(held)));
            rounds.take(next.len()).any(|held| held.contains(&slot))
        })
    })
}

/// `term` and its operands at every depth, apart from `skipped` and what is under it.
fn parts<'a>(term: &'a Term, skipped: Option<&Term>) -> Vec<&'a Term> {
    match term {
        _ if Some(term) == skipped => vec![],
        Term::Each(_, inner) => parts(inner, skipped),
        Term::Apply(Application { operands, .. }) => {
            let inner = operands.iter().flat_map(|operand| parts(operand, skipped));
            std::iter::once(term).chain(inner).collect()
        }
        _ => vec![term],
    }
}

fn variables(term: &Term, skipped: Option<&Term>) -> Vec<Slot> {
    let slot = |part: &Term| if let Term::Variable(slot) = part { Some(*slot) } else { None };
    parts(term, skipped).into_iter().filter_map(slot).collect()
}

/// Whether `pattern` is sure to match what `term` builds. Notes what its variables then stand for.
fn bind<'a>(pattern: &Term, term: &'a Term, bound: &mut [Option<&'a Term>]) -> bool {
    match (pattern, term) {
        (Term::Each(_, pattern), Term::Each(_, term)) => bind(pattern, term, bound),
        (_, Term::Each(..)) => false,
        (Term::Variable(slot), _) => *bound[*slot].get_or_insert(term) == term,
        (Term::Apply(pattern), Term::Apply(made)) => {
            pattern.head == made.head
                && pattern.operands.len() == made.operands.len()
                && pattern
                    .attrs
                    .iter()
                    .map(|attr| &attr.0)
                    .eq(made.attrs.iter().map(|attr| &attr.0))
                && pattern.arguments().zip(made.arguments()).all(|(a, b)| bind(a, b, bound))
        }
        (Term::Constant(_) | Term::World | Term::Nodes, _) => pattern == term,
        _ => false,
    }
}
