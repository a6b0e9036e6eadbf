//! Translates the expressions of a rule, as `Builder` evaluates them for a match.

use itertools::Itertools;

use super::list::from_start;
use super::typing::Call;
use super::{Case, Claim, Halt, List, Meant, Operand, TensorId, Value, unsupported};
use crate::dsl::{Application, Head, Slot, Term as Expression};
use crate::ir::{Attr, AttrKind, Int, Op};
use crate::prove::term::{AXIS, Kind, ONE, Term, ZERO};
use crate::prove::theory::{NODES, WORLD};

/// Takes an expression, and for how many tensors it stands if that can be any number.
type Work<'w, C> = &'w mut dyn FnMut(&mut C, &Expression, Option<Term>) -> Meant<()>;

impl Case<'_> {
    pub(super) fn value(&mut self, expression: &Expression) -> Meant<Value> {
        self.check_work()?;
        Ok(match expression {
            Expression::Variable(slot) => return self.variable_in(*slot),
            Expression::Constant(attr) => return self.constant(attr),
            Expression::World => Value::Group(WORLD),
            Expression::Nodes => Value::Group(NODES),
            Expression::List(items) => return self.list(items),
            Expression::Apply(call) => return self.call(call),
            Expression::Function(function, arguments) => return self.function(function, arguments),
            Expression::If(parts) => {
                let holds = self.value(&parts[0])? == Value::Bool(true);
                return self.value(&parts[if holds { 1 } else { 2 }]);
            }
            Expression::Each(..) => return Err(Halt::Impossible),
        })
    }

    fn variable_in(&self, slot: Slot) -> Meant<Value> {
        self.bound[slot].clone().map_or_else(|| unsupported("a variable of another root"), Ok)
    }

    pub(super) fn constant(&mut self, attr: &Attr) -> Meant<Value> {
        Ok(match attr {
            Attr::None => Value::None,
            Attr::Bool(truth) => Value::Bool(*truth),
            Attr::Int(Int::Const(n)) => Value::Number(Term::number((*n).into())),
            Attr::Real(real) if let Ok(x) = real.values().exactly_one() => Value::Number(match x {
                _ if !x.is_finite() => return unsupported("an infinite number"),
                _ if x.fract() == 0.0 && x.abs() < 9e15 => Term::number(x as i128),
                _ if x < 0.0 => -Term::new(Kind::Real((-x).to_bits()), []),
                _ => Term::new(Kind::Real(x.to_bits()), []),
            }),
            Attr::Text(text) => Value::Text(text.clone()),
            Attr::DType(dtype) => Value::DType(self.dtypes.one_of(&[*dtype])),
            Attr::List(items) => listed(items.iter().map(|x| self.constant(x)).try_collect()?),
            other => return unsupported(format!("the constant `{other}`")),
        })
    }

    fn list(&mut self, items: &[Expression]) -> Meant<Value> {
        let items = self.unpacked(items)?;
        if items.iter().all(|(_, count)| count.is_none()) {
            return Ok(listed(items.into_iter().map(|(item, _)| item).collect()));
        }
        // Only the length of such a list is known.
        let len = items.iter().map(|(_, count)| count.unwrap_or(ONE)).sum();
        Ok(Value::List(self.unknown_list(len, false)))
    }

    /// The values of `expressions`. One with a count stands for that many, one for each `MEMBER`.
    pub(super) fn unpacked(
        &mut self,
        expressions: &[Expression],
    ) -> Meant<Vec<(Value, Option<Term>)>> {
        let mut values = vec![];
        // The matcher meets the last operand first, and later calls inherit from that.
        for expression in expressions.iter().rev() {
            let mut own = vec![];
            self.for_each(expression, &mut |case, expression, count| {
                own.push((case.value(expression)?, count));
                Ok(())
            })?;
            values.splice(..0, own);
        }
        Ok(values)
    }

    /// Does `work` on `expression`, or for each tensor if it is a `...`.
    pub(super) fn for_each(&mut self, expression: &Expression, work: Work<Self>) -> Meant<()> {
        let Expression::Each(slot, each) = expression else { return work(self, expression, None) };
        let Value::Tensors(operands) = self.variable_in(*slot)? else {
            return self.for_each_again(*slot, each, work);
        };
        self.unpacking.push((*slot, operands.clone()));
        let result = self.for_each_of(*slot, &operands, each, work);
        self.unpacking.pop();
        result
    }

    /// A `...` within another over the same variable.
    fn for_each_again(&mut self, slot: Slot, each: &Expression, work: Work<Self>) -> Meant<()> {
        let outer = self.unpacking.iter().find(|outer| outer.0 == slot).ok_or(Halt::Impossible)?;
        self.for_each_of(slot, &outer.1.clone(), each, work)
    }

    fn for_each_of(
        &mut self,
        slot: Slot,
        operands: &[Operand],
        each: &Expression,
        work: Work<Self>,
    ) -> Meant<()> {
        for &Operand { tensor, count } in operands {
            if self.is_in_family && count.is_some() {
                return unsupported("a `...` of any length within another");
            }
            let outer = (self.bound[slot].replace(Value::Tensor(tensor)), self.is_in_family);
            self.is_in_family |= count.is_some();
            let result = work(self, each, count);
            (self.bound[slot], self.is_in_family) = outer;
            result?;
        }
        Ok(())
    }

    /// A number in an operand's place becomes a literal.
    pub(super) fn operand(&mut self, value: &Value) -> Meant<TensorId> {
        match value {
            Value::Number(number) => Ok(self.literal(as_real(*number))),
            other => other.tensor(),
        }
    }

    fn call(&mut self, call: &Application) -> Meant<Value> {
        let operands = self.unpacked(&call.operands)?;
        let (ops, inherited) = match &call.head {
            Head::Declared(declaration) => return self.declared(declaration, call, &operands),
            Head::Op(Op::Get) => return self.result(call, &operands),
            Head::Op(op) => (vec![*op], None),
            Head::Variable(slot) => match self.variable_in(*slot)? {
                Value::Operator(member) => (member.ops.clone(), Some((*slot, member))),
                _ => return Err(Halt::Impossible),
            },
        };
        let operands = operands.iter().map(|(value, count)| {
            Ok::<_, Halt>(Operand { tensor: self.operand(value)?, count: *count })
        });
        let operands: Vec<_> = operands.try_collect()?;
        let ndim = operands.first().map_or(ZERO, |first| self.tensors[first.tensor].shape.len);
        let mut attrs = vec![];
        for (index, spec) in ops[0].info().attrs.iter().enumerate() {
            let value = match (call.attr(spec.name), &inherited, spec.default) {
                (Some(written), ..) => self.value(written)?,
                (None, Some((_, member)), _) => match &member.attrs[index] {
                    Some(value) => value.clone(),
                    None => return unsupported("a call that inherits a computed attribute"),
                },
                (None, None, default) => self.constant(&default.ok_or(Halt::Impossible)?())?,
            };
            attrs.push(self.canonical(spec.kind, value, ndim)?);
        }
        let slot = inherited.as_ref().map(|(slot, _)| *slot);
        if let Some((slot, mut member)) = inherited.filter(|x| std::ptr::eq(x.1.first_call, call)) {
            member.attrs = attrs.iter().cloned().map(Some).collect();
            self.bound[slot] = Some(Value::Operator(member));
        }
        match ops[..] {
            [op @ Op::Attention] if operands.iter().all(|operand| operand.count.is_none()) => {
                self.attention(Call { op, attrs: &attrs }, &operands).map(Value::Results)
            }
            _ => self.apply(&ops, slot, &attrs, &operands).map(Value::Tensor),
        }
    }

    fn result(&mut self, call: &Application, operands: &[(Value, Option<Term>)]) -> Meant<Value> {
        let index = self.value(call.attr("index").ok_or(Halt::Impossible)?)?.number()?;
        let [(Value::Results(results), None)] = operands else { return unsupported("this result") };
        for (&result, position) in results.iter().zip(0..) {
            if self.choose(Claim::Holds(as_real(index).equals(Term::number(position))))? {
                return Ok(Value::Tensor(result));
            }
        }
        Err(Halt::Impossible)
    }

    /// An attribute as an operator stores it, whose first operand has `ndim` dimensions.
    pub(super) fn canonical(&mut self, kind: AttrKind, value: Value, ndim: Term) -> Meant<Value> {
        Ok(match (kind, &value) {
            (AttrKind::Dim, _) => Value::Number(self.index_into(value.number()?, ndim)?),
            (AttrKind::Int, _) | (AttrKind::Sizes, Value::Number(_)) => {
                Value::Number(self.whole(value.number()?))
            }
            (AttrKind::Number, _) => Value::Number(as_real(value.number()?)),
            (AttrKind::Ints, _) => Value::List(self.whole_list(&value.list()?)),
            (AttrKind::Dims | AttrKind::Permutation, _) => {
                let list = self.whole_list(&value.list()?);
                if kind == AttrKind::Permutation {
                    self.know(list.len.equals(ndim))?;
                }
                Value::List(match (&list.items, list.has) {
                    (Some(items), _) => {
                        let dims = items.iter().map(|&dim| self.index_into(dim, ndim));
                        List { is_natural: true, ..List::written(dims.try_collect()?) }
                    }
                    _ if list.is_natural => list,
                    (_, has) => {
                        let either = |has: Term| Term::any([has, has.with(AXIS, AXIS - ndim)]);
                        let has = has.map(|has| Term::all([AXIS.indexes(ndim), either(has)]));
                        let dims = List::from_fn(list.len, |at| from_start(list.item(at), ndim));
                        List { has, is_natural: true, ..dims }
                    }
                })
            }
            _ => value,
        })
    }

    /// `index` counted from 0, where it is known to be an index into `len` items.
    pub(super) fn index_into(&mut self, index: Term, len: Term) -> Meant<Term> {
        let index = self.whole(index);
        let index = self.if_negative(index, index + len, index);
        self.know(index.indexes(len))?;
        Ok(index)
    }

    /// `then` if `number` is negative. That is mostly plain, and the sides are then spelled alike.
    pub(super) fn if_negative(&self, number: Term, then: Term, otherwise: Term) -> Term {
        match number.below(ZERO) {
            is_negative if self.is_natural(number) || self.is_known(!is_negative) => otherwise,
            is_negative if self.is_known(is_negative) => then,
            is_negative => is_negative.select(then, otherwise),
        }
    }

    pub(super) fn is_natural(&self, number: Term) -> bool {
        matches!(number.kind(), Kind::Symbol(id) if self.theory.symbols[id].is_natural)
    }

    /// A number that is known to be an integer. Arithmetic gives one only from integers, and by
    /// divisions that are exact.
    pub(super) fn whole(&mut self, number: Term) -> Term {
        let atoms = number.monomials().into_iter().flat_map(|(monomial, _)| monomial.factors());
        for atom in atoms {
            let node = atom.node();
            match (node.kind, &*node.args) {
                (Kind::Symbol(id), _) if !self.theory.symbols[id].is_list => {
                    self.theory.symbols[id].is_whole = true
                }
                (Kind::Ratio, parts) => parts.iter().for_each(|&part| _ = self.whole(part)),
                _ => {}
            }
        }
        as_whole(number)
    }

    pub(super) fn whole_list(&mut self, list: &List) -> List {
        list.items.iter().flatten().for_each(|&item| _ = self.whole(item));
        list.map(as_whole)
    }
}

fn listed(items: Vec<Value>) -> Value {
    match items.iter().map(|item| item.number().ok()).collect() {
        Some(numbers) => Value::List(List::written(numbers)),
        None => Value::Items(items),
    }
}

fn as_whole(number: Term) -> Term {
    number.with_ratios(&|a, b| a.shared_among(b))
}

/// A number that need not be an integer.
pub(super) fn as_real(number: Term) -> Term {
    number.with_ratios(&|a, b| a * b.inverse())
}
