//! A user's own operators, as calls in a graph.
//!
//! A call is "in declared form" if it has one positional argument for each declared parameter. If
//! it has several results or writes an operand, its value is one flat tuple: its own results, and
//! then the final value of each tensor that it is given to write.

mod build;
mod recognize;
mod spelling;

use std::sync::Arc;

use itertools::Itertools;

pub(super) use self::build::can_name_groups;
use super::{Application, Bound, Guard, Head, Numerics, Slot, Sort, Term};
use crate::diagnostic::{Source, Span};
use crate::ir::{Attr, AttrKind, Op, Operator, Purity};

#[derive(Debug)]
pub(crate) struct Declaration {
    pub name: String,
    pub doc: String,
    pub source: Arc<Source>,
    /// Where its name is written.
    pub span: Span,
    /// Its PyTorch name, without `torch.ops.` and with its overload.
    pub target: String,
    /// In PyTorch's order. The terms below refer to them by slot.
    pub parameters: Vec<Parameter>,
    /// A call that fails one of these is not described, and stays opaque.
    pub conditions: Vec<Guard>,
    pub purity: Purity,
    /// How near it is to its definition.
    pub numerics: Numerics,
    /// How many tensors it returns.
    pub returns: usize,
    /// For each of those a type, or a tensor that has its type. Empty if the definition gives them.
    pub types: Vec<Term>,
    /// What it returns, and then what it leaves in each written parameter.
    pub definition: Option<Vec<Term>>,
    /// Whether its definition has a collective in it.
    pub communicates: bool,
    /// Whether it names a group, and so may give equal operands other results on other ranks.
    pub knows_ranks: bool,
    /// In microseconds.
    pub price: Option<Term>,
    pub properties: Vec<Property>,
}

#[derive(Debug)]
pub(crate) struct Parameter {
    pub name: String,
    /// `None` for a tensor.
    pub kind: Option<AttrKind>,
    pub is_written: bool,
    pub default: Option<Attr>,
}

/// A law of an operator that its declaration states, for one of its operands.
#[derive(Debug)]
pub(crate) struct Property {
    /// Where its clause is written.
    pub span: Span,
    /// That clause, on one line.
    pub text: String,
    pub operand: Slot,
    /// The other operands that are cut together with this one.
    pub partners: Vec<Slot>,
    /// The list of dimensions along which it is independent, or `None` if it is linear.
    pub dims: Option<Term>,
}

impl PartialEq for Declaration {
    fn eq(&self, other: &Self) -> bool {
        self.target == other.target
    }
}

/// A PyTorch operator's name in the one form that is compared.
pub(super) fn full_target(name: &str) -> String {
    let name = name.strip_prefix("torch.ops.").unwrap_or(name).replace("::", ".");
    if name.matches('.').count() == 1 { name + ".default" } else { name }
}

/// The index of the operand that an argument of a call is, and whether the call writes it.
fn operand_in(argument: &Attr) -> Option<(usize, bool)> {
    match argument {
        Attr::Operand(index) => Some((*index, false)),
        Attr::Form(name, items) => match (&**name, &**items) {
            ("written", [Attr::Operand(index)]) => Some((*index, true)),
            _ => None,
        },
        _ => None,
    }
}

impl Parameter {
    pub fn sort(&self) -> Sort {
        self.kind.map_or(Sort::Tensor, Sort::of)
    }

    pub fn is_optional(&self) -> bool {
        self.default == Some(Attr::None)
    }

    fn canonical(&self, kind: AttrKind, value: Attr) -> Result<Attr, String> {
        match (kind, &value) {
            (_, Attr::None) if self.is_optional() => Ok(value),
            // Import puts a group in the place of its name.
            (AttrKind::Text, Attr::Group(_)) => Ok(value),
            (AttrKind::Group, Attr::Text(name)) => Err(format!(
                "argument `{}` is the string {name:?}, and no group of the job; list the group \
                 under `groups` in job.json, and the operator under `schemas`",
                self.name
            )),
            _ => kind.canonical("it", value, 0, None).map_err(|why| {
                format!("argument `{}`: {}", self.name, why.replacen("`it`", "it", 1))
            }),
        }
    }
}

impl Declaration {
    /// The parameters that take tensors, with their slots.
    pub fn tensors(&self) -> impl Iterator<Item = (Slot, &Parameter)> + Clone {
        self.parameters.iter().enumerate().filter(|(_, parameter)| parameter.kind.is_none())
    }

    /// The slots of the written parameters.
    pub fn written(&self) -> impl Iterator<Item = Slot> {
        self.parameters.iter().positions(|parameter| parameter.is_written)
    }

    /// How many results a rule can pick from: those that it returns, and then those that it writes.
    pub fn results(&self) -> usize {
        self.returns + self.written().count()
    }

    /// Whether its `where` says that the optional parameter in `slot` is not given.
    pub fn excludes(&self, slot: Slot) -> bool {
        let absent = Term::function("not", [Term::function("given", [Term::Variable(slot)])]);
        self.conditions.iter().any(|guard| guard.condition == absent)
    }

    fn has_tuple(&self) -> bool {
        self.returns != 1 || self.results() != 1
    }

    /// The term for the result with this index of a `call` of this operator.
    pub fn result(&self, call: &Application, index: usize) -> Term {
        if !self.has_tuple() {
            return Term::Apply(call.clone());
        }
        // A written tensor that is left out has no place in the tuple, so the later ones move up.
        let written = self.tensors().zip(&call.operands).filter(|((_, p), _)| p.is_written);
        let optional =
            (self.returns..=index).zip(written).filter(|(_, ((_, p), _))| p.is_optional());
        let optional = optional.map(|(own, (_, operand))| (own, operand)).collect_vec();
        let earlier = optional.iter().filter(|(own, _)| *own < index).count();
        let mut place = Term::Constant((index - earlier).into());
        for (own, operand) in optional {
            place = if own < index {
                let count = Term::Constant(1i64.into()).if_given(operand.clone(), 0i64.into());
                Term::function("+", [place, count])
            } else {
                place.if_given(operand.clone(), (-1i64).into())
            };
        }
        let (operands, attrs) = (vec![Term::Apply(call.clone())], vec![("index".into(), place)]);
        Term::Apply(Application { head: Head::Op(Op::Get), operands, attrs })
    }

    /// A call whose argument for the parameter in each slot is `argument(slot)`.
    pub fn call(self: &Arc<Self>, argument: impl Fn(Slot) -> Term) -> Application {
        let attrs = self.parameters.iter().enumerate().filter(|(_, p)| p.kind.is_some());
        Application {
            head: Head::Declared(self.clone()),
            operands: self.tensors().map(|(slot, _)| argument(slot)).collect(),
            attrs: attrs.map(|(slot, p)| (p.name.as_str().into(), argument(slot))).collect(),
        }
    }

    /// The arguments of `call`, one for each parameter, if it is this operator in declared form.
    pub(super) fn arguments_of<'a>(&self, call: &'a Operator) -> Option<&'a [Attr]> {
        let ours = call.op() == Op::Call && call.target() == self.target && call.kept().is_none();
        let fits = |(parameter, argument): (&Parameter, &Attr)| match operand_in(argument) {
            Some((_, is_written)) => parameter.kind.is_none() && parameter.is_written == is_written,
            None => parameter.kind.is_some() || parameter.default.as_ref() == Some(argument),
        };
        let arguments = ours.then(|| call.args()).filter(|x| x.len() == self.parameters.len())?;
        self.parameters.iter().zip(arguments).all(fits).then_some(arguments)
    }

    /// For each parameter that takes a tensor, whether `call`, in declared form, leaves it out.
    pub(super) fn absent_in(&self, call: &Operator) -> Vec<bool> {
        self.tensors().map(|(slot, _)| call.args()[slot] == Attr::None).collect()
    }

    /// The arguments and the operands of a call in declared form. `tensors` has an entry for each
    /// parameter that takes one.
    fn positional<Id: Copy>(
        &self,
        tensors: &[Option<Id>],
        attrs: &[(&str, Attr)],
    ) -> Result<(Vec<Attr>, Vec<Id>), String> {
        let wanted = self.tensors().count();
        if tensors.len() != wanted {
            return Err(format!("`{}` takes {wanted} tensors, not {}", self.name, tensors.len()));
        }
        let (mut tensors, mut operands) = (tensors.iter(), vec![]);
        let argument = |parameter: &Parameter| {
            let Parameter { name, default, .. } = parameter;
            let missing = || format!("argument `{name}` is missing");
            if let Some(kind) = parameter.kind {
                let given = attrs.iter().find(|(own, _)| own == name).map(|(_, value)| value);
                let value = given.or(default.as_ref()).ok_or_else(missing)?;
                return parameter.canonical(kind, value.clone());
            }
            let Some(&Some(id)) = tensors.next() else {
                return default.clone().ok_or_else(missing);
            };
            let operand = Attr::Operand(operands.len());
            operands.push(id);
            Ok(match parameter.is_written {
                true => Attr::Form("written".into(), [operand].into()),
                false => operand,
            })
        };
        let arguments = self.parameters.iter().map(argument).try_collect()?;
        Ok((arguments, operands))
    }

    /// The slots of this declaration's terms, for a call in declared form.
    pub(super) fn bind<Id: Copy>(
        &self,
        arguments: &[Attr],
        operands: &[Id],
    ) -> Vec<Option<Bound<Id>>> {
        let bound = |argument: &Attr| match operand_in(argument) {
            Some((index, _)) => operands.get(index).copied().map(Bound::Tensor),
            None => Some(Bound::Attr(argument.clone())),
        };
        arguments.iter().map(bound).collect()
    }
}
