//! Reads what the `where` of a user's operator asks of its arguments, so that a draft can meet it.
//! These are only hints: the guards themselves still judge every instance.

use crate::dsl::{Application, Declaration, Head, Rule, Slot, Term};
use crate::ir::Attr;

/// The two sides of each `==` in the `where` of `declaration`, both ways round.
fn equations(declaration: &Declaration) -> impl Iterator<Item = (&Term, &Term)> {
    let parts = declaration.conditions.iter().flat_map(|guard| guard.condition.subterms());
    parts.flat_map(|part| match part {
        Term::Function(function, sides) if function.name == "==" => {
            vec![(&sides[0], &sides[1]), (&sides[1], &sides[0])]
        }
        _ => vec![],
    })
}

/// What the attribute in `slot` is asked to equal, in terms of the other parameters.
pub(super) fn required(declaration: &Declaration, slot: Slot) -> Option<&Term> {
    equations(declaration).find(|(own, _)| **own == Term::Variable(slot)).map(|(_, value)| value)
}

/// The shapes that the calls on both sides of `rule` ask of its variables.
pub(super) fn required_shapes(rule: &Rule) -> Vec<(Slot, Term)> {
    let mut shapes = vec![];
    for call in rule.subterms().into_iter().filter_map(Term::application) {
        let Head::Declared(declaration) = &call.head else { continue };
        let in_rule = |term: &Term| {
            term.replaced(&|part| match part {
                Term::Variable(slot) => Some(argument(declaration, call, *slot)),
                _ => None,
            })
        };
        for (own, shape) in equations(declaration) {
            if let Term::Function(function, arguments) = in_rule(own)
                && let ("shape", &[Term::Variable(slot)]) = (function.name, &arguments[..])
            {
                shapes.push((slot, in_rule(shape)));
            }
        }
    }
    shapes
}

/// What `call` passes to the parameter in `slot`, as far as that shows.
fn argument(declaration: &Declaration, call: &Application, slot: Slot) -> Term {
    let parameter = &declaration.parameters[slot];
    let operand = declaration.tensors().position(|(own, _)| own == slot);
    let given = operand.map_or(call.attr(&parameter.name), |index| call.operands.get(index));
    let default = || Term::Constant(parameter.default.clone().unwrap_or(Attr::None));
    given.cloned().unwrap_or_else(default)
}
