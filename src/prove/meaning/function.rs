//! The functions of the rule language that give a number, a list, a dtype or a group. A rule does
//! not apply where one has no value, so what it needs in order to have one is a fact.

use itertools::Itertools;

use super::expression::as_real;
use super::list::from_start;
use super::{Case, Halt, List, Meant, Value, unsupported};
use crate::dsl::{Function, Sort, Term as Expression};
use crate::ir::DType;
use crate::prove::term::{AXIS, GroupId, Kind, ONE, RANK, Term, ZERO};
use crate::prove::theory::Group;

impl Case<'_> {
    pub(super) fn function(
        &mut self,
        function: &Function,
        arguments: &[Expression],
    ) -> Meant<Value> {
        if function.result == Sort::Condition {
            return self.branch(function, arguments).map(Value::Bool);
        }
        let (name, values) = (function.name, self.arguments(arguments)?);
        if let Some((.., known)) =
            self.calls.iter().find(|call| (call.0, &call.1) == (name, &values))
        {
            return Ok(known.clone());
        }
        let result = match (function.result, name, &values[..]) {
            (Sort::Number, "offset", [n, group]) => {
                let is_size =
                    matches!(&arguments[0], Expression::Function(of, _) if of.name == "size");
                if !is_size && !self.is_natural(n.number()?) {
                    return unsupported("an `offset` of other numbers than sizes");
                }
                let group = group.group()?;
                Value::Number(across(n.number()?, group, RANK).offset(Term::position(group, RANK)))
            }
            (Sort::Number, ..) => Value::Number(self.number(name, &values)?),
            (Sort::List, ..) => Value::List(self.list_from(name, &values)?),
            (_, "dtype", [x]) => {
                self.know_is_number(x.tensor()?, false)?;
                Value::DType(self.tensors[x.tensor()?].dtype)
            }
            (_, "tensor", [t, shape]) => Value::Type(t.dtype()?, self.whole_list(&shape.list()?)),
            (_, "combiner", [Value::Operator(member)]) => {
                Value::Text(member.ops[0].combiner().ok_or(Halt::Impossible)?.name().into())
            }
            (_, "ascending", [group]) => {
                Value::Group(self.theory.groups.add(Group::Reordered(group.group()?)))
            }
            (_, "nested", [inner, outer]) => {
                let nested = Group::Nested { inner: inner.group()?, outer: outer.group()? };
                Value::Group(self.theory.groups.add(nested))
            }
            (_, "within" | "across", [group, _]) => {
                let [inner, outer] = self.theory.groups.levels(group.group()?).map(Value::Group);
                self.calls.push(("within", values.clone(), inner.clone()));
                self.calls.push(("across", values.clone(), outer.clone()));
                if name == "within" { inner } else { outer }
            }
            _ => return unsupported(format!("`{name}`")),
        };
        self.calls.push((name, values, result.clone()));
        Ok(result)
    }

    pub(super) fn arguments(&mut self, arguments: &[Expression]) -> Meant<Vec<Value>> {
        arguments.iter().map(|argument| self.value(argument)).collect()
    }

    fn number(&mut self, name: &str, values: &[Value]) -> Meant<Term> {
        let shape = |case: &Self, x: &Value| Ok(case.tensors[x.tensor()?].shape.clone());
        Ok(match (name, values) {
            ("+", [a, b]) => a.number()? + b.number()?,
            ("-", [a, b]) => a.number()? - b.number()?,
            ("*", [a, b]) => a.number()? * b.number()?,
            ("/", [a, b]) => Term::new(Kind::Ratio, [a.number()?, b.number()?]),
            ("%" | "min" | "max", [a, b]) => {
                let (a, b) = (self.whole(a.number()?), self.whole(b.number()?));
                match name {
                    "%" => a.divided_by(b).1,
                    "min" => a.below(b).select(a, b),
                    _ => a.below(b).select(b, a),
                }
            }
            ("ndim", [x]) => shape(self, x)?.len,
            ("size", [x, dim]) => self.item(&shape(self, x)?, dim.number()?)?,
            ("numel", [x]) => self.numel(&shape(self, x)?)?,
            ("value", [x]) => self.number_in(x.tensor()?)?,
            ("width", [t]) => {
                Term::number(
                    self.dtypes.choose(&mut self.choices, t.dtype()?, DType::bytes)? as i128
                )
            }
            ("ranks", [group]) => Term::ranks(group.group()?, RANK),
            ("position", [group]) => Term::position(group.group()?, RANK),
            ("at_position", [n, position, group]) => {
                let (n, group) = (self.whole(n.number()?), group.group()?);
                let position = self.index_into(position.number()?, Term::ranks(group, RANK))?;
                n.with(RANK, Term::peer(group, RANK, position))
            }
            ("len", [Value::Items(items)]) => Term::number(items.len() as i128),
            ("len", [list]) => list.list()?.len,
            ("[]", [list, index]) => self.item(&list.list()?, index.number()?)?,
            ("index", [list, item]) => {
                let (list, item) = (list.list()?, as_real(item.number()?));
                let Some(index) = list.index_of(item) else { return unsupported("this `index`") };
                list.has.map(|has| self.know(has.with(AXIS, item))).transpose()?;
                index
            }
            ("product_of", [list]) => self.sizes_in(&list.list()?)?.product(),
            ("aligned_dim", [x, dim, sizes]) => {
                let (x, sizes) = (shape(self, x)?, self.sizes_in(&sizes.list()?)?);
                let (dim, aligned) = (self.whole(dim.number()?), self.unknown_number()?);
                self.know(Term::all([dim.indexes(x.len + ONE), aligned.below(sizes.len)]))?;
                let outer = |list: &List, dim: Term| list.outer(list.len - ONE - dim);
                self.know(outer(&x, dim).equals(outer(&sizes, aligned)))?;
                aligned
            }
            ("divisible_dim", [x, count]) => {
                let (dim, count) = (self.unknown_number()?, self.whole(count.number()?));
                let size = self.item(&shape(self, x)?, dim)?;
                self.know(size.divided_by(count).1.is_zero())?;
                dim
            }
            ("rounds", _) => self.unknown_number()?,
            _ => return unsupported(format!("`{name}`")),
        })
    }

    fn list_from(&mut self, name: &str, values: &[Value]) -> Meant<List> {
        let axis = |case: &mut Self, list: &List, index: &Value| {
            Ok(list.len - ONE - case.index_into(index.number()?, list.len)?)
        };
        Ok(match (name, values) {
            ("shape", [x]) => self.tensors[x.tensor()?].shape.clone(),
            ("range", [len]) => {
                let len = self.whole(len.number()?);
                List::range(self.if_negative(len, ZERO, len))
            }
            ("swapped", [len]) => {
                let len = self.whole(len.number()?);
                self.know(len.at_least(Term::number(2)))?;
                let [last, before] = [len - ONE, len - Term::number(2)];
                let other = |dim: Term| dim.below(before).select(dim, last + before - dim);
                List::permutation(len, other, other)
            }
            ("repeated", [item, count]) => {
                let (item, count) = (item.number()?, self.whole(count.number()?));
                self.know(count.at_least(ZERO))?;
                List::from_fn(count, |_| item)
            }
            ("replaced", [Value::List(list), index, item]) => {
                list.with_axis(axis(self, list, index)?, item.number()?)
            }
            ("inserted", [Value::List(list), index, item]) => {
                list.with_new_axis(axis(self, list, index)? + ONE, item.number()?)
            }
            ("removed", [Value::List(list), index]) => list.without_axis(axis(self, list, index)?),
            ("joined", [a, b]) => a.list()?.joined(&b.list()?),
            ("moved", [Value::List(list), from, to]) => {
                let from = self.index_into(from.number()?, list.len)?;
                let to = self.index_into(to.number()?, list.len)?;
                self.permuted(list, &List::moving(list.len, from, to))?
            }
            ("reversed", [Value::List(list)]) => {
                let mirrored = |index| list.len - ONE - index;
                self.permuted(list, &List::permutation(list.len, mirrored, mirrored))?
            }
            ("permuted", [list, indices]) => self.permuted(&list.list()?, &indices.list()?)?,
            ("sliced", [Value::List(list), start, end]) => {
                let (start, end) = (self.whole(start.number()?), self.whole(end.number()?));
                self.know(Term::all([
                    start.at_least(ZERO),
                    end.at_least(start),
                    list.len.at_least(end),
                ]))?;
                List::from_fn(end - start, |index| list.item(start + index))
            }
            ("shifted", [list, by]) => {
                let (list, by) = (self.whole_list(&list.list()?), self.whole(by.number()?));
                match &list.items {
                    Some(items) => List::written(items.iter().map(|&item| item + by).collect()),
                    None => List {
                        has: list.has.map(|has| has.with(AXIS, AXIS - by)),
                        ..List::from_fn(list.len, |index| list.item(index) + by)
                    },
                }
            }
            ("sorted" | "common" | "without", [list, rest @ ..]) => {
                let (list, other) = (list.list()?, rest.first().map(Value::list).transpose()?);
                let is_kept = other.map_or(Some(ONE), |other| other.has);
                let is_kept = is_kept.map(|has| if name == "without" { !has } else { has });
                // Only which items it has is known.
                let has = list.has.zip(is_kept).map(|(has, is_kept)| Term::all([has, is_kept]));
                let len = self.unknown_number()?;
                List { has, is_natural: list.is_natural, ..self.unknown_list(len, false) }
            }
            _ => return unsupported(format!("`{name}`")),
        })
    }

    fn item(&mut self, list: &List, index: Term) -> Meant<Term> {
        let item = list.item(self.index_into(index, list.len)?);
        if let (Some(has), None) = (list.has, &list.items) {
            self.know(has.with(AXIS, item))?;
        }
        Ok(item)
    }

    fn permuted(&mut self, list: &List, indices: &List) -> Meant<List> {
        let mut indices = self.whole_list(indices);
        if let Some(items) = &indices.items {
            return Ok(List::written(items.iter().map(|&at| self.item(list, at)).try_collect()?));
        }
        if !indices.is_natural {
            indices = List::from_fn(indices.len, |at| from_start(indices.item(at), list.len));
        }
        let result = list.permuted(&indices);
        let (Some(own), Some(other)) = (list.inverse, indices.inverse) else { return Ok(result) };
        // Fewer indices than items would pick only some.
        let is_whole = self.are_known_equal(indices.len, list.len);
        Ok(if is_whole {
            List { has: list.has, inverse: Some(other.with(AXIS, own)), ..result }
        } else {
            result
        })
    }

    /// A list whose product is taken. The solver takes every such product to be of sizes.
    fn sizes_in(&mut self, list: &List) -> Meant<List> {
        match list.is_natural {
            true => Ok(self.whole_list(list)),
            false => unsupported("a product of a list that may have negative items"),
        }
    }

    /// A new natural number. There is none that can differ between the members of an operand.
    fn unknown_number(&mut self) -> Meant<Term> {
        match self.is_in_family {
            true => unsupported("this function for each of any number of operands"),
            false => Ok(self.natural()),
        }
    }
}

/// The value of `number`, which mentions `RANK`, at each position of the part of `rank`.
pub(super) fn across(number: Term, group: GroupId, rank: Term) -> Term {
    let item = |position| number.with(RANK, Term::peer(group, rank, position));
    Term::series(Term::ranks(group, rank), item)
}
