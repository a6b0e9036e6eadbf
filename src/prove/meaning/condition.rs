//! Guards, and the conditions of `if`. A condition has a value only if all ranks agree on it.

use super::expression::as_real;
use super::tensor::Form;
use super::{Case, Halt, List, Meant, TensorId, Value, unsupported};
use crate::dsl::{Function, Sort, Term as Expression};
use crate::ir::{Attr, DType};
use crate::prove::term::{AXIS, GroupId, Kind, ONE, Term, ZERO};

/// What a condition says.
#[derive(Clone, PartialEq)]
pub(super) enum Claim {
    Known(bool),
    /// This holds on every rank, or else on none.
    Holds(Term),
    // The rest say nothing if they are false.
    SameLists(List, List),
    SameGroups(GroupId, GroupId),
    Replicated(TensorId, GroupId),
    Uniform(Vec<Term>, GroupId),
    /// Transposing the tensor by this permutation moves no element.
    KeepsOrder(TensorId, List),
    /// An estimate or a property that the prover makes no use of.
    Unknown(&'static str, Vec<Value>),
}

impl Case<'_> {
    /// Takes a guard to hold. One that the prover cannot translate is left out, which is sound.
    pub(super) fn guard(&mut self, condition: &Expression) -> Meant<()> {
        match self.for_each(condition, &mut |case, condition, _| case.require(condition, true)) {
            Err(Halt::Obstacle(_)) => Ok(()),
            other => other,
        }
    }

    fn require(&mut self, condition: &Expression, truth: bool) -> Meant<()> {
        let is = |term: &Expression, truth| *term == Expression::Constant(Attr::Bool(truth));
        let holds = match condition {
            Expression::If(parts) if is(&parts[if truth { 2 } else { 1 }], !truth) => {
                self.require(&parts[0], truth)?;
                return self.require(&parts[if truth { 1 } else { 2 }], truth);
            }
            Expression::Function(function, arguments) if function.name == "not" => {
                return self.require(&arguments[0], !truth);
            }
            Expression::Function(function, arguments) if function.result == Sort::Condition => {
                let (claim, is_negated) = self.claim(function, arguments)?;
                return self.assert(claim, truth != is_negated);
            }
            _ => self.value(condition)? == Value::Bool(true),
        };
        if holds == truth { Ok(()) } else { Err(Halt::Impossible) }
    }

    /// Chooses whether the condition holds.
    pub(super) fn branch(&mut self, function: &Function, arguments: &[Expression]) -> Meant<bool> {
        let (claim, is_negated) = self.claim(function, arguments)?;
        Ok(self.choose(claim)? != is_negated)
    }

    pub(super) fn choose(&mut self, claim: Claim) -> Meant<bool> {
        if let Some(truth) = self.recall(&claim) {
            return Ok(truth);
        }
        if self.is_in_family {
            return unsupported("a choice for each of any number of operands");
        }
        let truth = self.choices.either();
        self.assert(claim, truth).map(|()| truth)
    }

    fn recall(&self, claim: &Claim) -> Option<bool> {
        match claim {
            Claim::Known(truth) => Some(*truth),
            Claim::Holds(condition @ (ZERO | ONE)) => Some(*condition == ONE),
            _ => self.branches.iter().find(|known| known.0 == *claim).map(|known| known.1),
        }
    }

    pub(super) fn assert(&mut self, claim: Claim, truth: bool) -> Meant<()> {
        if let Some(known) = self.recall(&claim) {
            return if known == truth { Ok(()) } else { Err(Halt::Impossible) };
        }
        self.branches.push((claim.clone(), truth));
        match claim {
            Claim::Holds(condition) => self.know(if truth { condition } else { !condition })?,
            _ if !truth => {}
            Claim::SameLists(a, b) => self.know_same(&a, &b)?,
            Claim::SameGroups(a, b) => self.theory.groups.equate(a, b),
            Claim::Replicated(tensor, group) => {
                self.know_uniform(self.tensors[tensor].shape.by_axis, group, None);
                if let Form::Variable { elements, .. } = self.tensors[tensor].form {
                    self.theory.symbols[elements].uniform.push((group, None));
                }
            }
            Claim::Uniform(terms, group) => {
                terms.into_iter().for_each(|term| self.know_uniform(term, group, None));
            }
            Claim::Known(_) | Claim::KeepsOrder(..) | Claim::Unknown(..) => {}
        }
        Ok(())
    }

    pub(super) fn know_same(&mut self, a: &List, b: &List) -> Meant<()> {
        self.know(a.len.equals(b.len))?;
        let written = a.items.as_ref().or(b.items.as_ref()).map_or(0, Vec::len);
        for axis in (0..written as i128).map(Term::number).chain([AXIS]) {
            self.know(as_real(a.at_axis(axis)).equals(as_real(b.at_axis(axis))))?;
        }
        Ok(())
    }

    /// What a call says, and whether it says the opposite.
    fn claim(&mut self, function: &Function, arguments: &[Expression]) -> Meant<(Claim, bool)> {
        let values = self.arguments(arguments)?;
        let real = |value: &Value| value.number().map(as_real);
        let mut dtype_is = |value: &Value, test: fn(DType) -> bool| {
            self.dtypes.choose(&mut self.choices, value.dtype()?, test).map(Claim::Known)
        };
        let claim = match (function.name, &values[..]) {
            ("is_float", [t]) => dtype_is(t, DType::is_float)?,
            ("is_narrow", [t]) => dtype_is(t, DType::is_narrow)?,
            ("short_range", [t]) => dtype_is(t, DType::has_short_range)?,
            ("holds", [wide, narrow]) => {
                let pair = [wide.dtype()?, narrow.dtype()?];
                Claim::Known(self.dtypes.choose_holding(&mut self.choices, pair)?)
            }
            ("not", [condition]) => Claim::Known(!condition.condition()?),
            ("given", [value]) => Claim::Known(*value != Value::None),
            ("is_number", [x]) => Claim::Known(self.choose_is_number(x.tensor()?)?),
            ("==" | "!=", [a, b]) => self.equality(a, b)?,
            ("<", [a, b]) => Claim::Holds(real(a)?.below(real(b)?)),
            (">", [a, b]) => Claim::Holds(real(b)?.below(real(a)?)),
            ("<=", [a, b]) => Claim::Holds(real(b)?.at_least(real(a)?)),
            (">=", [a, b]) => Claim::Holds(real(a)?.at_least(real(b)?)),
            ("in", [item, Value::Items(items)]) => Claim::Known(self.is_among(item, items)?),
            ("in", [Value::Number(item), Value::List(List { has: Some(has), items, .. })])
                if items.is_some() || self.is_whole(*item) =>
            {
                Claim::Holds(as_real(has.with(AXIS, *item)))
            }
            ("broadcasts", [x, dim]) => {
                let (x, dim) =
                    (&self.tensors[x.tensor()?].shape.clone(), self.whole(dim.number()?));
                self.know(dim.below(x.len))?;
                let axis = self.if_negative(dim, -ONE - dim, x.len - ONE - dim);
                Claim::Holds(x.at_axis(axis).equals(ONE))
            }
            ("replicated", [x, group]) => Claim::Replicated(x.tensor()?, group.group()?),
            ("uniform", [value, group]) => Claim::Uniform(numbers_in(value), group.group()?),
            ("uniform_operator", [Value::Operator(member), group]) => {
                let numbers = member.attrs.iter().flatten().flat_map(numbers_in);
                Claim::Uniform(numbers.collect(), group.group()?)
            }
            ("keeps_order", [x, perm]) => Claim::KeepsOrder(x.tensor()?, perm.list()?),
            (name, _) => Claim::Unknown(name, values),
        };
        Ok((claim, function.name == "!="))
    }

    pub(super) fn choose_is_number(&mut self, tensor: TensorId) -> Meant<bool> {
        let truth = self.is_number(tensor).unwrap_or_else(|| self.choices.either());
        self.know_is_number(tensor, truth).map(|()| truth)
    }

    fn is_whole(&self, number: Term) -> bool {
        number.parts(|_| true).all(|part| match part.kind() {
            Kind::Symbol(id) => self.theory.symbols[id].is_whole,
            kind => !matches!(kind, Kind::Ratio | Kind::Real(_) | Kind::Inverse { .. }),
        })
    }

    fn is_among(&mut self, item: &Value, items: &[Value]) -> Meant<bool> {
        for other in items {
            let claim = self.equality(item, other)?;
            if self.choose(claim)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn equality(&mut self, a: &Value, b: &Value) -> Meant<Claim> {
        Ok(match (a, b) {
            (Value::Number(a), Value::Number(b)) => Claim::Holds(as_real(*a).equals(as_real(*b))),
            (Value::List(a), Value::List(b)) => Claim::SameLists(a.clone(), b.clone()),
            (Value::Group(a), Value::Group(b)) => Claim::SameGroups(*a, *b),
            (Value::DType(a), Value::DType(b)) => {
                Claim::Known(self.dtypes.choose_equal(&mut self.choices, *a, *b)?)
            }
            (Value::None, _) | (_, Value::None) => Claim::Known(a == b),
            (Value::Bool(_), Value::Bool(_)) | (Value::Text(_), Value::Text(_)) => {
                Claim::Known(a == b)
            }
            _ => Claim::Unknown("==", vec![a.clone(), b.clone()]),
        })
    }
}

fn numbers_in(value: &Value) -> Vec<Term> {
    match value {
        Value::Number(number) => vec![as_real(*number)],
        Value::List(List { items: Some(items), .. }) => items.iter().map(|&x| as_real(x)).collect(),
        Value::List(list) => vec![as_real(list.by_axis)],
        _ => vec![],
    }
}
