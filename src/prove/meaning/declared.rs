//! A user's operators. One with a definition means that, and any other is an unknown function.

use std::sync::Arc;

use itertools::Itertools;

use super::tensor::Form;
use super::{Case, DTypeId, Halt, Meant, Operand, TensorId, Value, unsupported};
use crate::dsl::{Application, Declaration, Term as Expression};
use crate::ir::{AttrKind, Purity};
use crate::prove::term::{Function, Kind, Term, ZERO};

impl Case<'_> {
    pub(super) fn bind_declared(
        &mut self,
        declaration: &Declaration,
        pattern: &Application,
    ) -> Meant<()> {
        let mut operands = pattern.operands.iter();
        for parameter in &declaration.parameters {
            let written = match parameter.kind {
                Some(_) => pattern.attr(&parameter.name),
                None => operands.next(),
            };
            match (written, parameter.kind) {
                (Some(Expression::Variable(slot)), _) if self.bound[*slot].is_some() => {}
                (Some(Expression::Variable(slot)), _)
                    if parameter.is_optional() && self.choices.either() =>
                {
                    self.bound[*slot] = Some(Value::None);
                }
                // Unlike those of a built-in operator, these can be negative.
                (Some(Expression::Variable(slot)), Some(AttrKind::Ints)) => {
                    let len = self.natural();
                    self.bound[*slot] = Some(Value::List(self.unknown_list(len, true)));
                }
                (Some(written), Some(kind)) => self.bind_attr(kind, written)?,
                _ => {}
            }
        }
        let count = declaration.tensors().count();
        self.bind_operands(pattern, (count, Some(count)))
    }

    pub(super) fn declared(
        &mut self,
        declaration: &Arc<Declaration>,
        call: &Application,
        operands: &[(Value, Option<Term>)],
    ) -> Meant<Value> {
        if operands.iter().any(|(_, count)| count.is_some()) {
            return unsupported(format!("any number of operands of `{}`", declaration.name));
        } else if operands.len() != declaration.tensors().count() {
            return Err(Halt::Impossible);
        }
        let (mut operands, mut arguments) = (operands.iter().map(|(value, _)| value), vec![]);
        for parameter in &declaration.parameters {
            let value = match (parameter.kind, call.attr(&parameter.name)) {
                (None, _) => operands.next().cloned().ok_or(Halt::Impossible)?,
                (_, Some(written)) => self.value(written)?,
                (_, None) => self.constant(parameter.default.as_ref().ok_or(Halt::Impossible)?)?,
            };
            arguments.push(match (parameter.kind, &value) {
                (_, Value::None) if parameter.is_optional() => value,
                (Some(kind), _) => self.canonical(kind, value, ZERO)?,
                (None, _) => self.know_is_number(value.tensor()?, false).map(|()| value)?,
            });
        }
        let outer =
            std::mem::replace(&mut self.bound, arguments.iter().cloned().map(Some).collect());
        let unpacking = std::mem::take(&mut self.unpacking);
        let results = self.results(declaration, &arguments);
        (self.bound, self.unpacking) = (outer, unpacking);
        Ok(match results? {
            results if declaration.returns == 1 && declaration.results() == 1 => {
                Value::Tensor(results[0])
            }
            results => Value::Results(results),
        })
    }

    /// Those that it returns, and then those that it is given to write.
    fn results(&mut self, declaration: &Declaration, arguments: &[Value]) -> Meant<Vec<TensorId>> {
        declaration.conditions.iter().try_for_each(|guard| self.guard(&guard.condition))?;
        let is_given = |slot: &usize| arguments[*slot] != Value::None;
        if let Some(terms) = &declaration.definition {
            let (returned, written) = terms.split_at(declaration.returns);
            let written = declaration.written().zip(written).filter(|(slot, _)| is_given(slot));
            let terms = returned.iter().chain(written.map(|(_, term)| term));
            return terms.map(|term| self.value(term)?.tensor()).collect();
        }
        if declaration.purity != Purity::Pure || declaration.knows_ranks || declaration.communicates
        {
            return unsupported(format!(
                "`{}`, which is no function of its operands",
                declaration.name
            ));
        }
        let mut types: Vec<_> =
            declaration.types.iter().map(|term| self.value(term)).try_collect()?;
        types.extend(declaration.written().filter(is_given).map(|slot| arguments[slot].clone()));
        if types.is_empty() {
            return Err(Halt::Impossible);
        }
        let (mut key, mut numbers, mut operands) = (declaration.name.clone(), vec![], vec![]);
        key += &format!(" {}", declaration.target);
        for argument in arguments {
            match argument {
                Value::Tensor(tensor) => operands.push(Operand::from(*tensor)),
                Value::Number(number) => numbers.push(*number),
                Value::List(list) => numbers.push(Term::series(list.len, |at| list.item(at))),
                Value::DType(dtype) => numbers.push(self.dtype_term(*dtype)),
                Value::Bool(truth) => numbers.push((*truth).into()),
                Value::Text(text) => key += &format!(" {text:?}"),
                Value::AnyText(id) => key += &format!(" {id}"),
                Value::None => key += " none",
                _ => return unsupported(format!("an argument of `{}`", declaration.name)),
            }
            key += ",";
        }
        let call = self.unknown.iter().position(|known| *known == key).unwrap_or_else(|| {
            self.unknown.push(key);
            self.unknown.len() - 1
        });
        let results = types.into_iter().enumerate().map(|(result, ty)| {
            let (dtype, shape) = match ty {
                Value::Type(dtype, shape) => (dtype, shape),
                like => {
                    (self.tensors[like.tensor()?].dtype, self.tensors[like.tensor()?].shape.clone())
                }
            };
            let form = Form::Unknown(Function::Declared { call, result }, numbers.clone());
            Ok(self.add(form, &operands, dtype, shape))
        });
        results.collect()
    }

    /// A term that is equal only for equal dtypes.
    pub(super) fn dtype_term(&self, dtype: DTypeId) -> Term {
        let tag = self.dtypes.tag(dtype);
        Term::new(Kind::Apply(Function::Cast(tag), tag), [])
    }
}
