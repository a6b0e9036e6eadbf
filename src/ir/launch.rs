//! Fuses a graph's nodes into launches. Pricing, scheduling and lowering share this one decision.
//!
//! Fusion only delays pure work, which no edge of the graph's [order](super::order) leads to.

use itertools::Itertools;

use super::epilogue::with_epilogues;
use super::{Class, Graph, Int, NodeId, Op};

/// Keeps a generated kernel's parameters and registers within bounds.
const MAX_FUSED_NODES: usize = 48;

/// One kernel or collective. Inputs, views and generators belong to no launch: whoever uses one
/// reads it in place or computes it on the spot.
#[derive(Clone, Debug, Default)]
pub(crate) struct Launch {
    /// In graph order. Either one node of any kind, or pointwise nodes of one shape together with
    /// reductions of that shape over one set of dimensions, whose results no member uses.
    pub nodes: Vec<NodeId>,
    /// The members' operands that are not members, each once.
    pub reads: Vec<NodeId>,
    /// The members whose values are needed outside the launch.
    pub writes: Vec<NodeId>,
    /// If this is an all_reduce with an [epilogue](super::epilogue): the launches that it replaces,
    /// the collective first. It then has their nodes and their writes, in that order.
    pub parts: Vec<Launch>,
    /// The values that its epilogue reads from memory or writes to it.
    pub epilogue_traffic: Vec<NodeId>,
    /// Whether each rank runs the epilogue on its share of the rows, and then fetches the others'.
    pub shares_rows: bool,
}

impl Graph {
    /// The launches in an order in which they can run: each stands where its last member does.
    pub fn launches(&self) -> Vec<Launch> {
        with_epilogues(self, fused(self))
    }
}

fn fused(graph: &Graph) -> Vec<Launch> {
    let mut fuser = Fuser { graph, kernels: vec![], kernel_of: vec![None; graph.len()] };
    for (id, _) in graph.nodes().filter(|(_, node)| is_launched(node.op())) {
        fuser.place(id);
    }

    let mut needed_outside = vec![false; graph.len()];
    graph.results().for_each(|id| needed_outside[id.0] = true);
    for (id, node) in graph.nodes() {
        for operand in &node.operands {
            needed_outside[operand.0] |= fuser.kernel_of[operand.0] != fuser.kernel_of[id.0];
        }
    }
    let kernels = fuser.kernels.into_iter().filter(|kernel| !kernel.nodes.is_empty());
    let launches = kernels.map(|Kernel { nodes, .. }| {
        let operands = nodes.iter().flat_map(|&id| &graph[id].operands).copied();
        let reads = operands.filter(|id| !nodes.contains(id)).unique().collect();
        let writes =
            nodes.iter().copied().filter(|id| nodes.len() == 1 || needed_outside[id.0]).collect();
        Launch { nodes, reads, writes, ..Launch::default() }
    });
    launches.sorted_by_key(|launch| launch.nodes.last().copied()).collect()
}

fn is_launched(op: Op) -> bool {
    op != Op::Input && !op.is(Class::View) && !op.is(Class::Generator)
}

struct Kernel {
    nodes: Vec<NodeId>,
    /// The dimensions that its reductions fold.
    reduced: Option<Vec<usize>>,
    /// It can take members, and so move later, only until another launch needs one of its values.
    open: bool,
}

struct Fuser<'a> {
    graph: &'a Graph,
    kernels: Vec<Kernel>,
    kernel_of: Vec<Option<usize>>,
}

impl Fuser<'_> {
    fn place(&mut self, id: NodeId) {
        let (graph, node) = (self.graph, &self.graph[id]);
        let reduces = node.op().is(Class::Reduction);
        let fusible = reduces || node.op().is(Class::Pointwise);
        let shape: &[Int] =
            if reduces { graph[node.operands[0]].ty.shape() } else { node.ty.shape() };
        let streams = |operand: &NodeId| {
            let operand = &graph[*operand];
            fusible
                && operand.op().is(Class::Pointwise)
                && operand.pin == node.pin
                && operand.ty.shape() == shape
                && !shape.contains(&Int::Unknown)
        };
        node.operands
            .iter()
            .filter(|operand| !streams(operand))
            .for_each(|&operand| self.close(operand));

        let reduced = reduces.then(|| node.operator.dims());
        let mut joined = Kernel { nodes: vec![id], reduced, open: fusible };
        let producers =
            node.operands.iter().filter(|o| streams(o)).filter_map(|o| self.kernel_of[o.0]);
        for index in producers.unique().collect_vec() {
            let kernel = &mut self.kernels[index];
            let agree = kernel.reduced.iter().chain(&joined.reduced).all_equal();
            let fits = kernel.nodes.len() + joined.nodes.len() <= MAX_FUSED_NODES;
            if kernel.open && agree && fits {
                joined.nodes.append(&mut kernel.nodes);
                joined.reduced = joined.reduced.or(kernel.reduced.take());
            }
            kernel.open = false;
        }
        joined.nodes.sort();
        joined.nodes.iter().for_each(|member| self.kernel_of[member.0] = Some(self.kernels.len()));
        self.kernels.push(joined);
    }

    /// Fixes the place of the kernels that hold `value`, which may be a view.
    fn close(&mut self, value: NodeId) {
        let mut pending = vec![value];
        while let Some(id) = pending.pop() {
            match self.kernel_of[id.0] {
                Some(index) => self.kernels[index].open = false,
                None => pending.extend(self.graph[id].operands.iter().dedup()),
            }
        }
    }
}
