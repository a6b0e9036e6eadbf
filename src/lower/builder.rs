//! The state of one rank's lowering: its values so far, and the steps that made them.

use std::collections::{HashMap, HashSet};

use commsat_runtime::plan::{
    Binary, BufferId, ExprId, Kernel, Op as Expr, Plan, Share, Step, View, Work,
};
use commsat_runtime::{DType, Number};
use itertools::Itertools;

use super::layout::Layouts;
use super::{arena, vocabulary};
use crate::ir::{Class, Graph, Int, NodeId, Op, Operator};

/// A tensor that kernels can read. Views apply to it alike, wherever its elements come from.
#[derive(Clone)]
pub(super) struct Value {
    pub view: View,
    pub source: Source,
}

#[derive(Clone, Copy)]
pub(super) enum Source {
    Memory,
    /// One number everywhere.
    Constant(Number),
    /// As if the buffer held 0, 1, 2, ...
    Counter,
}

impl From<View> for Value {
    fn from(view: View) -> Self {
        Self { view, source: Source::Memory }
    }
}

impl Value {
    pub fn generated(source: Source, dtype: DType, shape: &[usize]) -> Self {
        let view = View::row_major(BufferId(usize::MAX), dtype, shape);
        let uniform = View { strides: vec![0; shape.len()], ..view.clone() };
        Self { view: if matches!(source, Source::Counter) { view } else { uniform }, source }
    }

    /// The value's element at each point of `kernel`.
    pub fn read(&self, kernel: &mut Kernel) -> ExprId {
        match self.source {
            Source::Memory => kernel.load(&self.view),
            Source::Constant(number) => kernel.constant(self.view.dtype, number),
            Source::Counter => {
                let weights = self.view.broadcast(&kernel.shape).strides;
                let steps = kernel.push(DType::I64, Expr::Coordinate(weights));
                let start = kernel.constant(DType::I64, Number::Int(self.view.offset as i64));
                kernel.binary(Binary::Add, start, steps)
            }
        }
    }
}

pub(super) struct Builder<'a> {
    pub graph: &'a Graph,
    pub layouts: &'a Layouts,
    pub rank: usize,
    values: Vec<Option<Value>>,
    /// Its buffers all start at 0 until the arena is laid out.
    plan: Plan,
    /// The node being lowered, after which new steps are named.
    current: NodeId,
    /// The collectives that have a `wait`.
    pub awaited: HashSet<NodeId>,
    /// For each collective not yet awaited, its number and where its result arrives.
    in_flight: HashMap<NodeId, (usize, View)>,
    launched: usize,
    /// For a pointwise result that only a `concat` uses, that node and the operand that it becomes.
    parts: HashMap<NodeId, (NodeId, usize)>,
    /// The memory of each such `concat`, once a part has been written there.
    joined: HashMap<NodeId, View>,
}

impl<'a> Builder<'a> {
    pub fn new(graph: &'a Graph, layouts: &'a Layouts, rank: usize) -> Self {
        let (values, plan) = (vec![None; graph.len()], Plan { rank, ..Plan::default() });
        let waits = graph.nodes().filter(|(_, node)| node.op() == Op::Wait);
        let awaited = waits.map(|(_, wait)| wait.operands[0]).collect();
        let (current, in_flight) = (NodeId(0), HashMap::new());
        let (parts, joined) = (parts_of_concats(graph), HashMap::new());
        Self {
            graph,
            layouts,
            rank,
            values,
            plan,
            current,
            awaited,
            in_flight,
            launched: 0,
            parts,
            joined,
        }
    }

    pub fn passive(&mut self, id: NodeId) {
        self.current = id;
        let node = &self.graph[id];
        let (dtype, shape) = (vocabulary::dtype(&node.ty), self.shape(id));
        self.values[id.0] = Some(match node.op() {
            Op::Input => {
                let view = self.allocate(id);
                self.plan.inputs.push((node.name.to_string(), view.clone()));
                view.into()
            }
            Op::Iota => Value::generated(Source::Counter, dtype, &shape),
            Op::Literal | Op::Full => self.filled(id, &shape),
            _ => self.view(id),
        });
    }

    /// Lowers the members of one launch that this rank needs.
    pub fn launch(&mut self, nodes: &[NodeId], writes: &[NodeId]) {
        let Some(&id) = nodes.last() else { return };
        self.current = id;
        let op = self.graph[id].op();
        if op.is(Class::Pointwise) || op.is(Class::Reduction) {
            self.fused(nodes, writes);
        } else if let Some(op) = op.collective() {
            let arrived = self.collective(id, op);
            self.in_flight.insert(id, (self.launched, arrived));
            self.launched += 1;
            if !self.awaited.contains(&id) {
                self.receive(id, id);
            }
        } else if op == Op::Wait {
            let collective = self.graph[id].operands[0];
            self.step(Work::Wait(self.in_flight[&collective].0));
            self.receive(collective, id);
        } else {
            let view = self.single(id);
            self.define(id, view);
        }
    }

    pub fn end_epilogue(&mut self, shares_rows: bool) {
        for (since, step) in self.plan.steps.iter_mut().rev().enumerate() {
            if let Work::Collective(collective) = &mut step.work {
                if let Some(kernel) = &mut collective.peer_kernel {
                    kernel.epilogue = since;
                    kernel.share = if shares_rows { Share::Rows } else { kernel.share };
                }
                return;
            }
        }
    }

    /// Makes the result of `collective`, which is done, the value of `id`.
    fn receive(&mut self, collective: NodeId, id: NodeId) {
        let (_, arrived) =
            self.in_flight.remove(&collective).expect("it is launched, and awaited once");
        let view = self.unpack(collective, arrived);
        self.define(id, view);
    }

    pub fn finish(mut self, results: impl Iterator<Item = (String, NodeId)>) -> Plan {
        for (name, id) in results {
            self.current = id;
            let value = self.value(id);
            let view = self.dense(&value, &Vec::from_iter(0..value.view.shape.len()));
            self.plan.outputs.push((name, view));
        }
        arena::place(&mut self.plan);
        self.plan
    }

    pub fn shape(&self, id: NodeId) -> Vec<usize> {
        vocabulary::shape(&self.graph[id], self.rank)
    }

    /// An integer attribute of the node, on this rank.
    pub fn size(&self, id: NodeId, attr: fn(&Operator) -> &Int) -> usize {
        vocabulary::size(attr(&self.graph[id].operator), self.rank)
    }

    /// A tensor of the node's dtype that holds its attribute `value` everywhere.
    pub fn filled(&self, id: NodeId, shape: &[usize]) -> Value {
        let node = &self.graph[id];
        let number = vocabulary::number(node.operator.value(), self.rank);
        Value::generated(Source::Constant(number), vocabulary::dtype(&node.ty), shape)
    }

    pub fn value(&self, id: NodeId) -> Value {
        self.values[id.0].clone().expect("a value is lowered before its uses")
    }

    pub fn define(&mut self, id: NodeId, view: View) {
        self.values[id.0] = Some(view.into());
    }

    /// The node's value in memory, where a generated one is put only now.
    pub fn stored(&mut self, id: NodeId) -> View {
        let value = self.value(id);
        if matches!(value.source, Source::Memory) {
            return value.view;
        }
        let view = self.dense(&value, &self.layouts[id]);
        self.define(id, view.clone());
        view
    }

    /// Memory for the node's result, in its layout.
    pub fn allocate(&mut self, id: NodeId) -> View {
        self.joined.get(&id).cloned().unwrap_or_else(|| {
            self.buffer(vocabulary::dtype(&self.graph[id].ty), &self.shape(id), &self.layouts[id])
        })
    }

    /// The same for a pointwise result, which is written straight into the `concat` that uses it.
    pub fn allocate_part(&mut self, id: NodeId) -> View {
        let Some(&(concat, nth)) = self.parts.get(&id) else { return self.allocate(id) };
        let (node, whole) = (&self.graph[concat], self.allocate(concat));
        let (dim, shape) = (node.operator.dim(), self.shape(id));
        let length = |&part: &NodeId| self.shape(part)[dim];
        let start = node.operands[..nth].iter().map(length).sum();
        let place = whole.slice(dim, start, length(&node.operands[nth]), 1).reshape(&shape);
        self.joined.insert(concat, whole);
        let lies_as_chosen = |place: &View| place.permute(&self.layouts[id]).is_contiguous();
        place.filter(lies_as_chosen).unwrap_or_else(|| self.allocate(id))
    }

    pub fn buffer(&mut self, dtype: DType, shape: &[usize], order: &[usize]) -> View {
        let view = View::dense(BufferId(self.plan.buffers.len()), dtype, shape, order);
        self.plan.buffers.push(0..view.len() * dtype.size());
        view
    }

    /// The value with no gaps and its dimensions nested in `order`: itself if it is so, or a copy.
    pub fn dense(&mut self, value: &Value, order: &[usize]) -> View {
        if matches!(value.source, Source::Memory) && value.view.permute(order).is_contiguous() {
            return value.view.clone();
        }
        let copy = self.buffer(value.view.dtype, &value.view.shape, order);
        self.copy(value, &copy);
        copy
    }

    pub fn copy(&mut self, from: &Value, to: &View) {
        let mut kernel = Kernel::new(&to.shape);
        let element = from.read(&mut kernel);
        kernel.store(element, to);
        let is_there = matches!(from.source, Source::Memory) && from.view.buffer == to.buffer;
        if !to.is_empty() && !is_there {
            self.step(Work::Kernel(kernel));
        }
    }

    /// Copies `parts` into `to`, one after another along `dim`.
    pub fn join(&mut self, parts: &[Value], dim: usize, to: &View) {
        let mut start = 0;
        for part in parts {
            self.copy(part, &to.slice(dim, start, part.view.shape[dim], 1));
            start += part.view.shape[dim];
        }
    }

    pub fn step(&mut self, work: Work) {
        self.plan.steps.push(Step { name: self.graph[self.current].name.to_string(), work });
    }
}

fn parts_of_concats(graph: &Graph) -> HashMap<NodeId, (NodeId, usize)> {
    let operands = graph.nodes().flat_map(|(_, node)| node.operands.iter().copied());
    let uses = operands.chain(graph.results()).counts();
    let source = |mut id: NodeId| {
        while uses[&id] == 1 && graph[id].op() == Op::Reshape {
            id = graph[id].operands[0];
        }
        (uses[&id] == 1 && graph[id].op().is(Class::Pointwise)).then_some(id)
    };
    let concats = graph.nodes().filter(|(_, node)| node.op() == Op::Concat);
    let parts = concats.flat_map(|(id, node)| (0..).zip(&node.operands).map(move |x| (id, x)));
    parts.filter_map(|(concat, (nth, &part))| Some((source(part)?, (concat, nth)))).collect()
}
