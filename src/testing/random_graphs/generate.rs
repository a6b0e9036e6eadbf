//! Grows random graphs in which rules have work to do.

use std::sync::Arc;

use itertools::Itertools;

use crate::dsl::Rule;
use crate::ir::{
    Arity, Attr, Class, DType, Graph, Int, NodeId, Op, Operator, Purity, Replication, TensorType,
    Type, Update,
};
use crate::verify::{Generator, Scale, draft};

const SCALE: Scale = Scale { ranks: 6, ndim: 3, size: 3 };
const MAX_ELEMENTS: i64 = 1500;

/// Half of the graphs start as the left side of one of `rules`. All go on with random operators
/// on gathered, replicated and plain inputs, and most end by sharding what was gathered.
pub(super) fn generate(seed: u64, rules: &[&Arc<Rule>]) -> Graph {
    let mut generator = Generator::new(fastrand::Rng::with_seed(seed), SCALE, vec![]);
    if generator.chance(0.3) {
        generator.dtype = generator.pick(&[DType::BF16, DType::F16]);
    }
    let graph = Graph::new(generator.world_size());
    let mut grower = Grower { generator, graph, values: vec![], gathers: vec![] };
    if grower.generator.chance(0.5) {
        let rule = grower.generator.pick(rules);
        (0..20).find_map(|_| grower.graft(rule));
    }
    while grower.values.is_empty() {
        let ty = grower.generator.tensor(&[]).into();
        let leaf = grower.leaf(ty);
        grower.values.extend(leaf);
    }
    for _ in 0..grower.generator.random.usize(1..=10) {
        let op = grower.operator();
        let added = (0..8).find_map(|_| grower.apply(op));
        grower.values.extend(added);
    }
    grower.finish()
}

struct Grower {
    generator: Generator,
    graph: Graph,
    /// The tensors that later operators may use.
    values: Vec<NodeId>,
    /// The gathers so far, each with the size that it gave.
    gathers: Vec<(Operator, Int)>,
}

impl Grower {
    fn graft(&mut self, rule: &Rule) -> Option<()> {
        let left = draft(rule, &mut self.generator).ok()?;
        let (live, mut moved) = (left.liveness(), vec![NodeId(0); left.len()]);
        for (id, node) in left.nodes().filter(|(id, _)| live[id.0]) {
            let operands = node.operands.iter().map(|operand| moved[operand.0]).collect();
            moved[id.0] = match node.op() {
                Op::Input => self.leaf(node.ty.clone())?,
                _ => self.graph.add_copy(node, operands),
            };
            self.note_gather(moved[id.0]);
        }
        self.values.extend(left.outputs.iter().map(|root| moved[root.0]));
        Some(())
    }

    /// An input of this type, or a gather of one that has it.
    fn leaf(&mut self, ty: Type) -> Option<NodeId> {
        let name = format!("x{}", self.graph.len());
        let sets = match self.generator.random.u8(..8) {
            0..2 => Replication::Nowhere,
            2..4 => Replication::Everywhere,
            4 => Replication::within(&self.generator.group()),
            _ => {
                let attrs = self.attrs(Op::Shard, &[&ty]);
                let (_, part) = Operator::new(Op::Shard, &attrs, &[&ty]).ok()?;
                let part = self.graph.add_input(&name, part, None).ok()?;
                let whole = self.graph.add("", Op::AllGather, &[part], &attrs).ok()?;
                self.note_gather(whole);
                return (self.graph[whole].ty == ty).then_some(whole);
            }
        };
        let sets = sets.meet(&Replication::of_attr(&Attr::list(ty.shape().iter().cloned())));
        self.graph.add_input(&name, ty, sets.to_group(self.graph.world_size())).ok()
    }

    fn note_gather(&mut self, id: NodeId) {
        let node = &self.graph[id];
        if node.op() == Op::AllGather {
            self.gathers
                .push((node.operator.clone(), node.ty.shape()[node.operator.dim()].clone()));
        }
    }

    /// Each class of operators is about as likely as another, whatever its size.
    fn operator(&mut self) -> Op {
        use Op::*;
        let class = match self.generator.random.u8(..10) {
            0..2 => return self.generator.pick(&[Add, Sub, Mul, Matmul, Matmul, Addmm, AllGather]),
            2..4 => Some(Class::Pointwise),
            4..6 => Some(Class::View),
            6 => Some(Class::Reduction),
            7 => Some(Class::Collective),
            8 => self.generator.pick(&[Some(Class::Lanewise), Some(Class::Generator)]),
            _ => None,
        };
        let usable =
            |op: &&Op| op.info().class == class && ![Input, Literal, Wait, Item, Get].contains(op);
        *self.generator.pick(&Op::ALL.iter().filter(usable).collect_vec())
    }

    fn apply(&mut self, op: Op) -> Option<NodeId> {
        let count = match op.info().arity {
            Arity::Exactly(count) => count,
            Arity::AtLeast(_) => self.generator.random.usize(1..=3),
        };
        let latest = self.generator.random.usize(..count.max(1));
        let operands = (0..count).map(|position| self.operand(op, position, position == latest));
        let operands: Vec<NodeId> = operands.collect::<Option<_>>()?;
        let types = operands.iter().map(|&id| self.graph[id].ty.clone()).collect_vec();
        let attrs = if op == Op::Call {
            let purity = self.generator.pick(Purity::NAMES).into();
            let (arguments, ty) =
                (Attr::list((0..count).map(Attr::Operand)), types[latest].clone());
            vec![
                ("target", "lib.f".into()),
                ("args", arguments),
                ("result", ty.into()),
                ("purity", purity),
            ]
        } else {
            self.attrs(op, &types.iter().collect_vec())
        };
        let (operator, ty) = Operator::new(op, &attrs, &types.iter().collect_vec()).ok()?;
        if Int::Const(MAX_ELEMENTS).somewhere_below(&ty.tensor()?.numel()) {
            return None;
        }
        let id = self.graph.add_typed("", operator, operands, ty);
        self.note_gather(id);
        Some(id)
    }

    /// An index is always an input, since only those are sure to be in range.
    fn operand(&mut self, op: Op, position: usize, latest: bool) -> Option<NodeId> {
        let seen = self.values.iter().filter_map(|&id| self.graph[id].ty.tensor().cloned());
        let ty = self.generator.tensor(&seen.rev().take(2).collect_vec());
        if op.takes_indices() && position == 1 {
            let vector = TensorType::new(ty.dtype, [self.generator.size()]);
            let ty = if op == Op::TakeAlong { ty } else { vector };
            return self.leaf(ty.with_dtype(DType::I64).into());
        }
        match self.generator.random.u8(..8) {
            _ if latest && self.generator.chance(0.8) => self.values.last().copied(),
            0..3 => Some(self.generator.pick(&self.values)),
            3 => self.graph.add_literal(self.generator.number()).ok(),
            _ => self.leaf(ty.into()),
        }
    }

    fn attrs(&mut self, op: Op, operands: &[&Type]) -> Vec<(&'static str, Attr)> {
        let mut attrs = vec![];
        for spec in op.info().attrs {
            attrs.push((
                spec.name,
                self.generator.attr(op, (spec.name, spec.kind), operands, &attrs),
            ));
        }
        attrs
    }

    /// Makes outputs of the values that nothing uses, and of a few others.
    fn finish(mut self) -> Graph {
        for value in self.values.clone() {
            let used = self.values.iter().any(|&user| self.graph[user].operands.contains(&value));
            if !used || self.generator.chance(0.05) {
                let output = self.own_part(value).filter(|_| self.generator.chance(0.8));
                self.graph.outputs.push(output.unwrap_or(value));
            }
        }
        let value = self.generator.pick(&self.values);
        let input = self.graph.inputs().find(|(_, input)| input.ty == self.graph[value].ty);
        if let Some((input, _)) = input.filter(|_| self.generator.chance(0.2)) {
            self.graph.add_update(Update { input, value }).unwrap();
        }
        self.graph.pruned()
    }

    /// The shard of `value` that would undo one of the gathers.
    fn own_part(&mut self, value: NodeId) -> Option<NodeId> {
        let dims = self.graph[value].ty.shape().iter().enumerate();
        let fits =
            dims.cartesian_product(&self.gathers).filter(|((_, size), (_, total))| *size == total);
        let ((dim, _), (gather, _)) = self.generator.random.choice(fits.collect_vec())?;
        let like = |name| (name, gather.attr(name).clone());
        let attrs = [("dim", dim.into()), like("group"), like("sizes")];
        self.graph.add("", Op::Shard, &[value], &attrs).ok()
    }
}
