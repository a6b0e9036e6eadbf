//! What each operator means: one element of its result, on one rank, as a term.

use itertools::Itertools;

use super::tensor::{Form, Tensor};
use super::{Case, Claim, Index, List, Meant, TensorId};
use crate::ir::Op;
use crate::prove::term::{AXIS, Function, Kind, MEMBER, Monoid, ONE, RANK, Term, ZERO};

impl Case<'_> {
    /// `index` must be within the tensor's shape on `rank`, wherever the result is used.
    pub(super) fn element(&mut self, id: TensorId, rank: Term, index: Index) -> Meant<Term> {
        if let Some(&known) = self.elements.get(&(id, rank, index)) {
            return Ok(known);
        }
        self.check_work()?;
        let element = self.new_element(id, rank, index)?;
        let element = self.with_index_facts(id, rank, element);
        if self.is_number(id) == Some(false) && self.is_stored(id) {
            self.stored.insert((element, self.dtypes.tag(self.tensors[id].dtype)));
        }
        self.elements.insert((id, rank, index), element);
        Ok(element)
    }

    fn new_element(&mut self, id: TensorId, rank: Term, index: Index) -> Meant<Term> {
        let tensor = self.tensors[id].clone();
        let here = |term: Term| term.with(RANK, rank);
        let x = tensor.operands.first().map_or(id, |first| first.tensor);
        let (shape, source) = (tensor.shape.on(rank), self.tensors[x].clone());
        let shapes = [&source.shape, &tensor.shape];
        Ok(match tensor.form {
            Form::Variable { is_number: Some(true), .. } => here(self.number_in(id)?),
            Form::Variable { elements, .. } => {
                let member = self.theory.symbols[elements].members.map_or(ZERO, |_| MEMBER);
                let sizes = Term::series(shape.len, |axis| shape.at_axis(axis));
                let coordinates = index.loosely_at(AXIS).function_of(AXIS);
                let kind = Kind::Read { tensor: elements, is_flat: index.flat.is_some() };
                Term::new(kind, [rank, member, sizes, index.flat.unwrap_or(ZERO), coordinates])
            }
            Form::Literal(value) | Form::Full(value) => here(value),
            Form::Iota => index.flat.unwrap_or(index.at(ZERO, &shape)),
            Form::Pointwise(..) => return self.pointwise_element(id, rank, index),
            Form::Reduction(op, ref axes) => return self.reduced(id, (op, axes), rank, index),
            Form::Cumsum { axis } => {
                let term = |case: &mut Self, at| case.element(x, rank, index.with(axis, at));
                self.series(index.at(axis, &shape) + ONE, term)?.fold(Monoid::Sum)
            }
            Form::Ranking { op, axis, descending } => {
                let key = |case: &mut Self, at| case.stored_element(x, rank, index.with(axis, at));
                let lane = self.series(source.size(rank, axis), key)?;
                let kind = Kind::Apply(Function::Op(op), self.dtypes.arithmetic(source.dtype));
                Term::new(kind, [lane, descending.into(), index.at(axis, &shape)])
            }
            Form::Matmul => self.multiplied(&tensor, rank, index)?,
            Form::Addmm { alpha, beta } => {
                let addend = self.broadcast_element(x, &shape, rank, index)?;
                here(beta) * addend + here(alpha) * self.multiplied(&tensor, rank, index)?
            }
            Form::Attention { .. } => self.attended(&tensor, rank, index)?,
            Form::Transpose(ref perm) => {
                let keeps_order =
                    self.branches.contains(&(Claim::KeepsOrder(x, perm.clone()), true));
                let axis = perm.index_of(source.axis(AXIS)).map_or(ZERO, |dim| tensor.axis(dim));
                let index = match index.flat.filter(|_| keeps_order) {
                    Some(flat) => Index::from_flat(flat, &source.shape.on(rank)),
                    None => index.permuted(here(axis), shape.len),
                };
                self.element(x, rank, index)?
            }
            Form::Reshape => {
                let index = Index::from_flat(index.to_flat(&shape), &source.shape.on(rank));
                self.element(x, rank, index)?
            }
            Form::Expand => self.broadcast_element(x, &shape, rank, index)?,
            Form::Window { axis, start, step: ONE } => {
                let index =
                    self.within_whole([shapes[1], shapes[0]], axis, here(start), rank, index)?;
                self.element(x, rank, index)?
            }
            Form::Window { axis, start, step } => self.element(
                x,
                rank,
                index.with(axis, here(start) + here(step) * index.at(axis, &shape)),
            )?,
            Form::Same => self.element(x, rank, index)?,
            Form::ByRank(pick) => self.picked(&tensor.operands, here(pick), &mut |case, x| {
                case.element(x, rank, index)
            })?,
            Form::Concat { axis } => {
                self.concatenated(&tensor.operands, axis, index.at(axis, &shape), rank, index)?
            }
            Form::Pad { axis, before, value } => {
                let at = index.at(axis, &shape) - here(before);
                let own = self.element(x, rank, index.with(axis, at))?;
                at.indexes(source.size(rank, axis)).select(own, here(value))
            }
            Form::Indexing { op, axis } => self.indexed(&tensor, (op, axis), rank, index)?,
            Form::Gather { axis, group, sizes } => {
                let (peer, index) = self.within_part(shapes, axis, (group, sizes), rank, index)?;
                self.element(x, peer, index)?
            }
            Form::Reduce(how, group) => self.combined(x, (how, group), rank, index)?,
            Form::Exchange { split, concat, group, piece } => {
                let (peer, index) =
                    self.within_part([&piece, shapes[1]], concat, (group, None), rank, index)?;
                let start = here(Term::position(group, RANK) * piece.at_axis(split));
                let index = self.within_whole([&piece, shapes[0]], split, start, peer, index)?;
                self.element(x, peer, index)?
            }
            Form::Route { send, receive, group } => {
                let (rows, ranks) = (shape.len - ONE, Term::ranks(group, rank));
                let splits =
                    |list: &List, rank| Term::series(ranks, |at| list.item(at).with(RANK, rank));
                let (position, at) = splits(&receive, rank).locate(index.at(rows, &shape));
                let peer = Term::peer(group, rank, position);
                let start = splits(&send, peer).offset(Term::position(group, rank));
                self.element(x, peer, index.with(rows, start + at))?
            }
            Form::Receive { source, group, is_sure } => {
                let sent = self.element(x, Term::peer(group, rank, here(source)), index)?;
                let is_sent = here(source.indexes(Term::ranks(group, RANK)));
                if is_sure { sent } else { is_sent.select(sent, ZERO) }
            }
            Form::Unknown(function, numbers) => {
                let mut arguments = numbers.into_iter().map(here).collect_vec();
                for operand in &tensor.operands {
                    arguments.extend(self.whole_tensor(operand.tensor, rank)?);
                }
                arguments.push(index.at(AXIS, &shape).function_of(AXIS));
                Term::new(Kind::Apply(function, self.dtypes.tag(tensor.dtype)), arguments)
            }
        })
    }

    pub(super) fn stored_element(&mut self, id: TensorId, rank: Term, index: Index) -> Meant<Term> {
        let element = self.element(id, rank, index)?;
        Ok(self.stored(id, element))
    }

    pub(super) fn series(
        &mut self,
        count: Term,
        item: impl FnOnce(&mut Self, Term) -> Meant<Term>,
    ) -> Meant<Term> {
        let variable = Term::variable();
        Ok(Term::new(Kind::Series, [count, item(self, variable)?.function_of(variable)]))
    }

    pub(super) fn array(
        &mut self,
        extents: Term,
        item: impl FnOnce(&mut Self, Index) -> Meant<Term>,
    ) -> Meant<Term> {
        let vector = Term::variable();
        let items = item(self, Index::of_vector(vector))?.function_of(vector);
        Ok(Term::new(Kind::Array, [extents.function_of(AXIS), items]))
    }

    /// All that an unknown function can see of a tensor.
    fn whole_tensor(&mut self, id: TensorId, rank: Term) -> Meant<[Term; 3]> {
        let (shape, dtype) = (self.tensors[id].shape.on(rank), self.tensors[id].dtype);
        let elements =
            self.array(shape.by_axis, |case, index| case.stored_element(id, rank, index))?;
        Ok([self.dtype_term(dtype), shape.len, elements])
    }

    /// The element of `x` that is broadcast to `index` of `shape`.
    pub(super) fn broadcast_element(
        &mut self,
        x: TensorId,
        shape: &List,
        rank: Term,
        index: Index,
    ) -> Meant<Term> {
        let own = self.tensors[x].shape.on(rank);
        let narrowed = self.element(x, rank, index.narrowed(&own, shape, ZERO))?;
        let Some(flat) = index.flat.filter(|_| own.by_axis != shape.by_axis && own.len != ZERO)
        else {
            return Ok(narrowed);
        };
        // Broadcasting that adds no element moves none.
        let in_place = self.element(x, rank, Index::from_flat(flat, &own))?;
        Ok(own.product().equals(shape.product()).select(in_place, narrowed))
    }

    fn pointwise_element(&mut self, id: TensorId, rank: Term, index: Index) -> Meant<Term> {
        let (shape, operands) =
            (self.tensors[id].shape.on(rank), self.tensors[id].operands.clone());
        let elements =
            operands.iter().map(|x| self.broadcast_element(x.tensor, &shape, rank, index));
        let elements: Vec<_> = elements.try_collect()?;
        Ok(self.pointwise_value(id, &elements))
    }

    fn indexed(
        &mut self,
        tensor: &Tensor,
        (op, axis): (Op, Term),
        rank: Term,
        index: Index,
    ) -> Meant<Term> {
        let [x, indices] = [0, 1].map(|at| tensor.operands[at].tensor);
        let (size, own) =
            (self.tensors[x].size(rank, axis), index.at(axis, &tensor.shape.on(rank)));
        let place = |case: &mut Self, at: Index| {
            let given = Term::new(Kind::Whole, [case.stored_element(indices, rank, at)?]);
            Ok(given.in_blocks_of(size).1)
        };
        let Some(source) = tensor.operands.get(2).map(|source| source.tensor) else {
            let at = place(self, if op == Op::TakeAlong { index } else { Index::single(own) })?;
            return self.element(x, rank, index.with(axis, at));
        };
        let (count, old) = (self.tensors[indices].size(rank, ZERO), self.element(x, rank, index)?);
        let hits = |case: &mut Self, at| Ok(place(case, Index::single(at))?.equals(own));
        if op == Op::IndexAdd {
            let added = self.series(count, |case, at| {
                Ok(hits(case, at)?.select(case.element(source, rank, index.with(axis, at))?, ZERO))
            });
            return Ok(old + added?.fold(Monoid::Sum));
        }
        let last = Term::new(Kind::Last, [self.series(count, hits)?]);
        let last = count.equals(ONE).select(hits(self, ZERO)?.select(ZERO, -ONE), last);
        Ok(last.below(ZERO).select(old, self.element(source, rank, index.with(axis, last))?))
    }
}
