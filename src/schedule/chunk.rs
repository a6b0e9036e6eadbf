//! Cuts a matmul and the collective next to it into chunks, so that one can hide the other.
//!
//! It only cuts. The passes that order the work make a pipeline of the chunks.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::rebuild::constant_shape;
use super::sites::Sites;
use crate::cost::Cluster;
use crate::ir::{Attr, Graph, Int, NodeId, Op, Operator, Rebuild};

/// `graph` with every pair cut that would gain if nothing else could hide its collective.
pub(super) fn chunked(graph: &Graph, cluster: &Cluster) -> Option<Graph> {
    let sites = Sites::new(graph, cluster);
    let gathers = sites.gathers();
    let mut reduces = graph.collectives().filter_map(|(id, _)| sites.reduce(id)).collect_vec();
    reduces.retain(|r| !gathers.iter().any(|gather| gather.products.contains(&r.product)));
    if gathers.is_empty() && reduces.is_empty() {
        return None;
    }

    let mut site_of = BTreeMap::new();
    for gather in &gathers {
        let nodes = gather.products.iter().chain([&gather.collective]);
        site_of.extend(nodes.map(|&id| (id, Site::Gather(gather))));
    }
    for reduce in &reduces {
        site_of.extend([reduce.product, reduce.collective].map(|id| (id, Site::Reduce(reduce))));
    }
    // Each chunk stands where its whole did, so that none passes a barrier.
    let (mut rebuild, mut chunks) = (Rebuild::with_inputs(graph), BTreeMap::new());
    for (id, _) in graph.nodes() {
        match site_of.get(&id) {
            Some(Site::Gather(g)) if id == g.collective => {
                _ = chunks.insert(id, g.cut(&mut rebuild))
            }
            Some(Site::Gather(g)) => g.multiply(&mut rebuild, id, &chunks[&g.collective]),
            Some(Site::Reduce(r)) if id == r.product => _ = chunks.insert(id, r.cut(&mut rebuild)),
            Some(Site::Reduce(r)) => r.combine(&mut rebuild, &chunks[&r.product]),
            None => _ = rebuild.value(id),
        }
    }
    Some(rebuild.finish().pruned())
}

enum Site<'a> {
    Gather(&'a Gather),
    Reduce(&'a Reduce),
}

/// An all_gather of the rows of the left factor of `products`. It is cut along each rank's rows.
pub(super) struct Gather {
    pub collective: NodeId,
    pub products: Vec<NodeId>,
    /// The gathered value is `[ranks, batch, rows, _]`, but for the order of the first two.
    pub ranks: i64,
    pub batch: i64,
    pub rows: i64,
    pub chunks: i64,
}

impl Gather {
    fn cut(&self, rebuild: &mut Rebuild) -> Vec<NodeId> {
        let (id, node) = (self.collective, &rebuild.old[self.collective]);
        let (width, height) = (width(rebuild.old, id), self.rows / self.chunks);
        let own = rebuild.value(node.operands[0]);
        let own = rebuild.reshape((id, "_rows"), own, &[1, self.batch, self.rows, width]);
        let attrs = [("dim", 0i64.into()), ("group", node.operator.group().clone().into())];
        let chunks = (0..self.chunks).map(|index| {
            let part = rebuild.slice((id, "_part"), own, 2, index * height..(index + 1) * height);
            rebuild.add((id, "_chunk"), Op::AllGather, &[part], &attrs)
        });
        let chunks = chunks.collect_vec();
        self.join(rebuild, id, &chunks);
        chunks
    }

    fn multiply(&self, rebuild: &mut Rebuild, id: NodeId, gathered: &[NodeId]) {
        let node = &rebuild.old[id];
        let mut operands = node.operands.iter().map(|&id| rebuild.value(id)).collect_vec();
        let left = operands.len() - 2;
        let height = self.ranks * self.batch * self.rows / self.chunks;
        let matrix = [height, width(rebuild.old, self.collective)];
        let products = gathered.iter().map(|&chunk| {
            operands[left] = rebuild.reshape((id, "_rows"), chunk, &matrix);
            rebuild.add((id, "_chunk"), node.op(), &operands, &attrs(&node.operator))
        });
        let products = products.collect_vec();
        self.join(rebuild, id, &products);
    }

    /// Replaces `id` with its chunks, their rows back in order.
    fn join(&self, rebuild: &mut Rebuild, id: NodeId, chunks: &[NodeId]) {
        let by_rank = [self.ranks, self.batch, self.rows / self.chunks, width(rebuild.old, id)];
        let perm = if self.batch > 1 { [1, 0, 2, 3] } else { [0, 1, 2, 3] };
        let parts = chunks.iter().map(|&chunk| {
            let chunk = rebuild.reshape((id, "_part"), chunk, &by_rank);
            rebuild.transpose((id, "_part"), chunk, &perm)
        });
        let parts = parts.collect_vec();
        let joined = rebuild.concat((id, "_joined"), &parts, 2);
        let whole = rebuild.reshape((id, ""), joined, &shape(rebuild.old, id));
        rebuild.replace(id, whole);
    }
}

/// A product whose only use is an all_reduce, or a reduce_scatter of its rows. It is cut along its
/// columns.
pub(super) struct Reduce {
    pub product: NodeId,
    pub collective: NodeId,
    pub chunks: i64,
}

impl Reduce {
    fn cut(&self, rebuild: &mut Rebuild) -> Vec<NodeId> {
        let (id, node) = (self.product, &rebuild.old[self.product]);
        let (columns, left) = (width(rebuild.old, id), node.operands.len() - 2);
        let each = columns / self.chunks;
        let chunks = (0..self.chunks).map(|index| {
            let operands = node.operands.iter().enumerate().map(|(place, &operand)| {
                let (whole, shape) = (rebuild.value(operand), rebuild.old[operand].ty.shape());
                if place == left || shape.last() != Some(&Int::Const(columns)) {
                    return whole;
                }
                rebuild.slice(
                    (id, "_part"),
                    whole,
                    shape.len() - 1,
                    index * each..(index + 1) * each,
                )
            });
            let operands = operands.collect_vec();
            rebuild.add((id, "_chunk"), node.op(), &operands, &attrs(&node.operator))
        });
        chunks.collect()
    }

    fn combine(&self, rebuild: &mut Rebuild, products: &[NodeId]) {
        let (id, node) = (self.collective, &rebuild.old[self.collective]);
        let mut sent = shape(rebuild.old, node.operands[0]);
        let last = sent.len() - 1;
        sent[last] /= self.chunks;
        let parts = products.iter().map(|&product| {
            let part = rebuild.reshape((id, "_part"), product, &sent);
            rebuild.add((id, "_chunk"), node.op(), &[part], &attrs(&node.operator))
        });
        let parts = parts.collect_vec();
        let whole = rebuild.concat((id, ""), &parts, last);
        rebuild.replace(id, whole);
    }
}

fn shape(graph: &Graph, id: NodeId) -> Vec<i64> {
    constant_shape(graph, id).expect("only values of constant shape are cut")
}

/// The size of the last dimension.
pub(super) fn width(graph: &Graph, id: NodeId) -> i64 {
    shape(graph, id).last().copied().unwrap_or(1)
}

pub(super) fn attrs(operator: &Operator) -> Vec<(&'static str, Attr)> {
    operator.named_attrs().map(|(name, value)| (name, value.clone())).collect()
}
