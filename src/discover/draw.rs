//! Draws small graphs in the form of a rule's left side.
//!
//! The checker's instances are as odd as can be. These are mostly plain instead: sizes divide among
//! the ranks and are seldom 1, so that many right sides are well typed and few agree by chance.

use fastrand::Rng;
use itertools::Itertools;

use super::terms::{members, variables};
use crate::dsl::{Application, Bound, Head, Match, Rule, Sort, Term};
use crate::ir::{
    Attr, AttrKind, AttrSpec, Class, DType, Graph, Group, Int, NodeId, Op, Operator, TensorType,
};

/// A graph whose only output matches a left side.
#[derive(Clone)]
pub(super) struct Instance {
    pub graph: Graph,
    pub found: Match<NodeId>,
}

/// The instances that `draws` tries give. Guards are not looked at.
pub(super) fn instances(rule: &Rule, draws: usize) -> impl Iterator<Item = Instance> {
    let mut random = Rng::with_seed(0);
    (0..draws).filter_map(move |_| Draft::draw(rule, random.fork()))
}

struct Draft<'a> {
    rule: &'a Rule,
    random: Rng,
    graph: Graph,
    bound: Vec<Option<Bound<NodeId>>>,
    groups: Vec<Group>,
    /// The dtype of the operands that are neither indices nor conditions.
    dtype: DType,
}

impl<'a> Draft<'a> {
    fn draw(rule: &'a Rule, mut random: Rng) -> Option<Instance> {
        use DType::*;
        let named = variables(rule, Sort::Group);
        let groups = groups(named.len(), &mut random);
        let mut bound = vec![None; rule.variables.len()];
        for (slot, group) in named.iter().flat_map(Term::slots).zip(&groups) {
            bound[slot] = Some(Bound::Attr(group.clone().into()));
        }
        let dtype = random.choice([F32, F32, F32, F32, F32, BF16, I32, I64, Bool])?;
        let graph = Graph::new(groups[0].world_size());
        let mut draft = Self { rule, random, graph, bound, groups, dtype };
        let ty = draft.first_type();
        let root = draft.tensor(&rule.left[0], ty, false)?;
        let mut graph = draft.graph;
        graph.outputs = vec![root];

        // What a collective does to a replica is one rule, which need not be found in each context.
        let is_idle = |operator: &Operator, sent: NodeId| {
            graph[sent].replication.covers(operator.group()) && graph.len() > 2
        };
        if graph.collectives().any(|(_, node)| is_idle(&node.operator, node.operands[0])) {
            return None;
        }
        let found = rule.matches(&graph, root, 1).pop()?;
        Some(Instance { graph, found })
    }

    fn chance(&mut self, probability: f64) -> bool {
        self.random.f64() < probability
    }

    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.random.usize(..items.len())].clone()
    }

    fn size(&mut self) -> Int {
        let largest = self.groups.iter().map(|group| group.peers(0).len()).max().unwrap_or(1);
        let unit = if self.groups.len() > 1 { self.graph.world_size() } else { largest };
        Int::from(unit * self.random.usize(1..=if unit == 2 { 3 } else { 2 }))
    }

    /// A number below `end`, which now and then is another on each rank.
    fn below(&mut self, end: i64) -> Int {
        let count = if self.chance(0.15) { self.graph.world_size() } else { 1 };
        Int::per_rank((0..count).map(|_| self.random.i64(0..end.max(1))))
    }

    fn first_type(&mut self) -> TensorType {
        let ndim = self.pick(if self.graph.world_size() > 2 { &[1, 2, 2] } else { &[2, 3, 3] });
        let mut shape = (0..ndim).map(|_| self.size()).collect_vec();
        let odd = self.random.usize(..ndim);
        match self.random.u8(..8) {
            0 => shape[odd] = Int::Const(1),
            1 | 2 => shape[odd] = Int::per_rank((2..).take(self.graph.world_size())),
            _ => {}
        }
        TensorType::new(self.dtype, shape)
    }

    /// The first variable within `term` gets the type `ty`.
    fn tensor(&mut self, term: &Term, ty: TensorType, is_sent: bool) -> Option<NodeId> {
        match term {
            Term::Apply(application) => self.application(application, ty),
            Term::Variable(slot) => {
                if let Some(Bound::Tensor(id)) = self.bound[*slot] {
                    return Some(id);
                }
                let is_plain = ty.ndim() == 0 && ty.dtype != DType::Bool && self.chance(0.7);
                let id = if is_plain { self.number() } else { self.input(*slot, ty, is_sent) }?;
                self.bound[*slot] = Some(Bound::Tensor(id));
                Some(id)
            }
            _ => self.graph.add_literal(term.attr_in(&self.graph, &self.bound).ok()?).ok(),
        }
    }

    fn number(&mut self) -> Option<NodeId> {
        // A mask often chooses 0, while arithmetic with it is only trivial.
        let masks = self.rule.left[0].application()?.head == Head::Op(Op::Where);
        let value = if masks && self.chance(0.6) { 0i64 } else { self.pick(&[2, 3, -2]) };
        self.graph.add_literal(value).ok()
    }

    fn input(&mut self, slot: usize, ty: TensorType, is_sent: bool) -> Option<NodeId> {
        let is_alone = self.rule.left[0].application()?.operands == [Term::Variable(slot)];
        let is_even = ty.shape.iter().all(|size| size.as_const().is_some());
        let is_replicated = is_even && (!is_sent || is_alone) && self.chance(0.7);
        let sets = is_replicated.then(|| self.pick(&self.groups.clone()));
        self.graph.add_input(&self.rule.variables[slot].name, ty.into(), sets).ok()
    }

    fn application(&mut self, application: &Application, ty: TensorType) -> Option<NodeId> {
        let terms = &application.operands;
        let ops = members(self.rule, application).iter().copied();
        let op = self
            .random
            .choice(ops.filter(|op| op.info().arity.allows(terms.len())).collect_vec())?;
        // One operand leads, and the attributes and the other operands are drawn to fit it.
        let usual = usize::from(op == Op::Where || op == Op::Addmm);
        let lead = terms.iter().position(|term| term.application().is_some()).unwrap_or(usual);
        let lead_type = ty.with_dtype(self.dtype_at(op, lead));
        let leader = self.tensor(&terms[lead], lead_type, op.is(Class::Collective))?;
        let model = self.graph[leader].ty.tensor()?.clone();

        let mut attrs = vec![];
        for spec in op.info().attrs {
            let written = application.attr(spec.name);
            if written.is_some() || matches!(application.head, Head::Variable(_)) {
                let known = written.and_then(|term| term.attr_in(&self.graph, &self.bound).ok());
                let value = known.or_else(|| self.attr(op, spec, &model, &attrs))?;
                attrs.push((spec.name, value));
            }
        }
        let (mut operands, length) = (vec![leader; terms.len()], self.size());
        for position in (0..terms.len()).rev().filter(|&position| position != lead) {
            let ty = match terms[position].application() {
                Some(_) if op.multiplies_matrices() => self.factor(&ty, true)?,
                Some(_) => ty.with_dtype(self.dtype_at(op, position)),
                None => self.beside(op, (position, lead), &model, dim(&attrs, &model), &length)?,
            };
            operands[position] = self.tensor(&terms[position], ty, false)?;
        }

        let id = self.graph.add("", op, &operands, &attrs).ok()?;
        let operator = &self.graph[id].operator;
        for (name, term) in &application.attrs {
            if let Term::Variable(slot) = term {
                self.bound[*slot].get_or_insert_with(|| Bound::Attr(operator.attr(name).clone()));
            }
        }
        Some(id)
    }

    fn dtype_at(&self, op: Op, position: usize) -> DType {
        if op == Op::Where && position == 0 { DType::Bool } else { self.dtype }
    }

    /// A type for the operand at `position`, given the `model` at `lead`. Indices have `length`.
    fn beside(
        &mut self,
        op: Op,
        (position, lead): (usize, usize),
        model: &TensorType,
        dim: usize,
        length: &Int,
    ) -> Option<TensorType> {
        let mut shape = model.shape.to_vec();
        if op.is(Class::Pointwise) {
            let at = self.random.usize(..shape.len().max(1));
            match self.random.u8(..8) {
                0..3 => shape.clear(),
                3 => drop(shape.drain(..at)),
                4 => *shape.get_mut(at)? = Int::Const(1),
                5 if shape.len() < 3 => shape.insert(0, Int::Const(2)),
                _ => {}
            }
        } else if op == Op::Addmm && position == 0 {
            shape.drain(..self.pick(&[0, shape.len().saturating_sub(1)]));
        } else if op.multiplies_matrices() {
            let (mut factor, last) = (self.factor(model, false)?, model.ndim() - 1);
            factor = factor.with_size(last - usize::from(position < lead), self.size());
            shape = factor.shape[self.pick(&[0, last - 1])..].to_vec();
        } else if op.takes_indices() && position == 1 {
            let length = if lead == 0 { length } else { model.shape.get(dim)? };
            return Some(match op {
                Op::TakeAlong => model.with_size(dim, length.clone()).with_dtype(DType::I64),
                _ => TensorType::new(DType::I64, [length.clone()]),
            });
        } else {
            *shape.get_mut(dim)? = length.clone();
        }
        Some(TensorType::new(self.dtype_at(op, position), shape))
    }

    /// A type that `model` can be multiplied with: its transpose or, if it `may_stay`, its own.
    fn factor(&mut self, model: &TensorType, may_stay: bool) -> Option<TensorType> {
        let (mut shape, rows) = (model.shape.to_vec(), model.ndim().checked_sub(2)?);
        if !may_stay || self.chance(0.8) {
            shape.swap(rows, rows + 1);
        }
        Some(TensorType::new(model.dtype, shape))
    }

    fn attr(
        &mut self,
        op: Op,
        spec: &AttrSpec,
        x: &TensorType,
        earlier: &[(&str, Attr)],
    ) -> Option<Attr> {
        let given = |name| earlier.iter().find(|(own, _)| *own == name).map(|(_, value)| value);
        let group = given("group").and_then(Attr::as_group).unwrap_or(&self.groups[0]).clone();
        let (extent, ranks) = (x.shape.get(dim(earlier, x))?, group.peers(0).len() as i64);
        let least = *extent.values()?.iter().min()?;
        Some(match (spec.name, spec.kind) {
            ("sizes", _) if op == Op::AllGather => extent.clone().into(),
            // The shares are 2, 3 and so on, as in an uneven gather, if those add up.
            ("sizes", _) if 2 * least == ranks * (ranks + 3) => {
                (&group.positions() + &Int::Const(2)).into()
            }
            ("sizes", _) if least > ranks && self.chance(0.25) => {
                let share = |rank| if group.position(rank) == 0 { least - ranks + 1 } else { 1 };
                Int::per_rank((0..group.world_size()).map(share)).into()
            }
            ("start", _) => self.below(least / 2 + 1).into(),
            ("end", _) => {
                let start = given("start")?.as_int()?;
                let room = least - start.values()?.iter().max()?;
                (start + &Int::Const(self.random.i64(1..=room.max(1)))).into()
            }
            ("step", _) => self.pick(&[1i64, 1, 2]).into(),
            ("after", _) => (&self.below(2) + &Int::Const(1)).into(),
            ("count", _) => self.random.i64(1..=least.max(1)).into(),
            ("root", _) => self.random.i64(0..ranks).into(),
            ("source", _) => match &group.positions() + &Int::Const(1) {
                next if self.chance(0.5) => next.modulo(&ranks.into()).into(),
                next => next.into(),
            },
            ("send", _) => {
                Attr::list((0..ranks).map(|at| if at == 0 { least - ranks + 1 } else { 1 }))
            }
            ("receive", _) => {
                let (send, ranks) = (given("send")?.as_list()?, 0..group.world_size());
                let own = ranks.map(|rank| send[group.position(rank)].as_int()?.as_const());
                Attr::list(vec![Int::per_rank(own.collect::<Option<Vec<_>>>()?); send.len()])
            }
            ("shape", _) if op == Op::Expand => Attr::list(self.expanded(&x.shape)),
            ("shape", _) => Attr::list(self.reshaped(&x.shape)),
            ("alpha" | "beta", _) => (&self.below(2) + &Int::Const(1)).into(),
            (_, AttrKind::Dim) => self.random.usize(..x.ndim()).into(),
            (_, AttrKind::Dims) => {
                let sure = self.random.usize(..x.ndim());
                Attr::list((0..x.ndim()).filter(|&dim| dim == sure || self.chance(0.25)))
            }
            (_, AttrKind::Permutation) => {
                let mut order = (0..x.ndim()).collect_vec();
                self.random.shuffle(&mut order);
                Attr::list(order)
            }
            (_, AttrKind::ReduceOp) if x.dtype.is_float() => {
                self.pick(&["sum", "sum", "avg", "max", "min", "prod"]).into()
            }
            (_, AttrKind::ReduceOp) => {
                self.pick(&["sum", "max", "min", "prod", "band", "bor", "bxor"]).into()
            }
            (_, AttrKind::DType) => {
                self.pick(&[DType::F32, DType::F64, DType::BF16, DType::I64]).into()
            }
            (_, AttrKind::Bool) => self.random.bool().into(),
            (_, AttrKind::Int | AttrKind::Number) => self.below(3).into(),
            _ => spec.default?(),
        })
    }

    fn expanded(&mut self, shape: &[Int]) -> Vec<Int> {
        let one = Int::Const(1);
        let new = (!shape.contains(&one) || self.chance(0.3)).then_some(&one);
        let sizes = new.into_iter().chain(shape);
        sizes.map(|size| if *size == one { self.size() } else { size.clone() }).collect()
    }

    fn reshaped(&mut self, shape: &[Int]) -> Vec<Int> {
        let (mut new, two) = (shape.to_vec(), Int::Const(2));
        let at = self.random.usize(..shape.len());
        match (self.random.u8(..3), &shape[at..]) {
            (0, [a, b, ..]) => drop(new.splice(at..at + 2, [a * b])),
            (1, [size, ..]) => drop(new.splice(at..=at, [size.floor_div(&two), two])),
            _ => new.insert(at, Int::Const(1)),
        }
        new
    }
}

/// The `dim` among `attrs`, counted from 0 in `x`.
fn dim(attrs: &[(&str, Attr)], x: &TensorType) -> usize {
    let dim = attrs.iter().find(|(name, _)| *name == "dim").and_then(|(_, dim)| dim.as_int());
    dim.and_then(Int::as_const).unwrap_or(0).rem_euclid(x.ndim().max(1) as i64) as usize
}

/// One group, or two that are mostly the axes of a mesh.
fn groups(count: usize, random: &mut Rng) -> Vec<Group> {
    let group = |parts: [[usize; 2]; 2]| Group::new(4, parts.map(Vec::from).into());
    let [rows, columns, twisted] = [[[0, 1], [2, 3]], [[0, 2], [1, 3]], [[0, 1], [3, 2]]]
        .map(|parts| group(parts).expect("each rank is listed once"));
    let mut groups = match (count, random.u8(..8)) {
        (..2, 0) => vec![twisted],
        (..2, 1..3) => vec![Group::world(3)],
        (..2, _) => vec![Group::world(2)],
        (_, 0) => vec![twisted, columns],
        (_, 1..3) => vec![rows, Group::world(4)],
        _ => vec![rows, columns],
    };
    random.shuffle(&mut groups);
    groups
}
