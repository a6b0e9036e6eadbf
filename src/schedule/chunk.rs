//! Cuts a matmul and the collective next to it into chunks, so that one can hide the other.
//!
//! It only cuts. The passes that order the work make a pipeline of the chunks.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::cut::{Cut, ProductCut, shape};
use crate::ir::{Attr, DType, Graph, NodeId, Op, Operator, Rebuild};

/// A collective, and the products that are cut with it.
pub(super) struct Pipeline {
    pub collective: NodeId,
    /// The cuts of its operand and of its result.
    pub cuts: [Cut; 2],
    /// Those that use its result, or the one that makes its operand.
    pub products: Vec<Product>,
}

pub(super) struct Product {
    pub id: NodeId,
    pub cut: ProductCut,
    /// Which of its operands the collective delivers. `None` if the collective sends its result.
    pub place: Option<usize>,
    /// The views between the two, in order, with the cut of each.
    pub views: Vec<(NodeId, Cut)>,
}

impl Pipeline {
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.products.iter().map(|product| product.id).chain([self.collective])
    }

    /// Adds the collective's chunks, and replaces it with them.
    fn send(&self, rebuild: &mut Rebuild, made: &BTreeMap<NodeId, Vec<NodeId>>) -> Vec<NodeId> {
        let (id, node, [sent, received]) =
            (self.collective, &rebuild.old[self.collective], self.cuts);
        let maker = self.products.iter().find(|product| product.place.is_none());
        let chunks = (0..sent.chunks).map(|index| {
            let part = match maker {
                Some(product) => product.viewed(rebuild, made[&product.id][index as usize]),
                None => part(rebuild, id, node.operands[0], sent, index),
            };
            rebuild.add((id, "_chunk"), node.op(), &[part], &attrs(&node.operator))
        });
        let chunks = chunks.collect_vec();
        join(rebuild, id, &chunks, received);
        chunks
    }
}

/// `graph` with `pipelines` cut, which have no node in common.
pub(super) fn chunked(graph: &Graph, pipelines: &[&Pipeline]) -> Graph {
    let pipeline_of: BTreeMap<NodeId, &Pipeline> =
        pipelines.iter().flat_map(|&own| own.nodes().map(move |id| (id, own))).collect();
    // Each chunk stands where its whole did, so that none passes a barrier.
    let (mut rebuild, mut made) = (Rebuild::with_inputs(graph), BTreeMap::new());
    for (id, _) in graph.nodes() {
        let Some(pipeline) = pipeline_of.get(&id) else {
            rebuild.value(id);
            continue;
        };
        let chunks = match pipeline.products.iter().find(|product| product.id == id) {
            Some(product) => product.multiply(&mut rebuild, pipeline, &made),
            None => pipeline.send(&mut rebuild, &made),
        };
        made.insert(id, chunks);
    }
    rebuild.finish().pruned()
}

impl Product {
    pub fn gets_right_factor(&self) -> bool {
        self.place == Some(self.cut.operands.len() - 1)
    }

    /// Whether cutting it takes a reshape that may name the length of a batch, though the
    /// collective does not.
    pub fn fixes_lengths(&self) -> bool {
        let others = self.cut.operands.iter().enumerate().filter(|&(at, _)| Some(at) != self.place);
        let result = self.cut.result.filter(|_| self.gets_right_factor());
        others.filter_map(|(_, cut)| *cut).chain(result).any(|cut| cut.runs > 1)
    }

    /// Adds the product's chunks, and replaces it with them.
    fn multiply(
        &self,
        rebuild: &mut Rebuild,
        pipeline: &Pipeline,
        made: &BTreeMap<NodeId, Vec<NodeId>>,
    ) -> Vec<NodeId> {
        let (id, node) = (self.id, &rebuild.old[self.id]);
        let mut chunks = Vec::<NodeId>::new();
        for index in 0..pipeline.cuts[0].chunks {
            let operands = node.operands.iter().enumerate().map(|(place, &operand)| {
                match self.cut.operands[place] {
                    _ if self.place == Some(place) => {
                        self.viewed(rebuild, made[&pipeline.collective][index as usize])
                    }
                    Some(cut) => part(rebuild, id, operand, cut, index),
                    None => rebuild.value(operand),
                }
            });
            let operands = operands.collect_vec();
            chunks.push(match self.cut.result {
                Some(_) => {
                    rebuild.add((id, "_chunk"), node.op(), &operands, &attrs(&node.operator))
                }
                None => accumulate(rebuild, id, chunks.last().copied(), &operands),
            });
        }
        match self.cut.result {
            Some(cut) => join(rebuild, id, &chunks, cut),
            None => round(rebuild, id, chunks[chunks.len() - 1]),
        }
        chunks
    }

    /// One chunk, taken through the views.
    fn viewed(&self, rebuild: &mut Rebuild, chunk: NodeId) -> NodeId {
        self.views.iter().fold(chunk, |chunk, &(view, cut)| {
            let (old, name) = (rebuild.old, (view, "_part"));
            match old[view].op() == Op::Reshape {
                true => rebuild.reshape(name, chunk, &cut.chunk_shape(old, view)),
                false => rebuild.add(name, Op::Transpose, &[chunk], &attrs(&old[view].operator)),
            }
        })
    }
}

/// The chunk at `index` of the operand `x` of `user`.
fn part(rebuild: &mut Rebuild, user: NodeId, x: NodeId, cut: Cut, index: i64) -> NodeId {
    let (old, name) = (rebuild.old, (user, "_part"));
    let (by_runs, dim) = by_runs(shape(old, x), cut);
    let (whole, each) = (rebuild.value(x), by_runs[dim] / cut.chunks);
    let whole = rebuild.reshape(name, whole, &by_runs);
    let mut part = rebuild.slice(name, whole, dim, index * each..(index + 1) * each);
    // The elements lie apart. The copy that joins them is spelled out, so that it is priced.
    if cut.needs_copy(old, x, old[user].operator.communicates()) {
        part = rebuild.concat((user, "_copy"), &[part], 0);
    }
    rebuild.reshape(name, part, &cut.chunk_shape(old, x))
}

/// Replaces `id` with its chunks, their elements back in order.
fn join(rebuild: &mut Rebuild, id: NodeId, chunks: &[NodeId], cut: Cut) {
    let (by_runs, dim) = by_runs(cut.chunk_shape(rebuild.old, id), cut);
    let parts = chunks.iter().map(|&chunk| rebuild.reshape((id, "_part"), chunk, &by_runs));
    let parts = parts.collect_vec();
    let joined = rebuild.concat((id, if cut.runs > 1 { "_joined" } else { "" }), &parts, dim);
    let whole = rebuild.reshape((id, ""), joined, &shape(rebuild.old, id));
    rebuild.replace(id, whole);
}

/// `shape` with a dimension for the runs, if there are several, and the dimension along one run.
fn by_runs(mut shape: Vec<i64>, cut: Cut) -> (Vec<i64>, usize) {
    if cut.runs == 1 {
        return (shape, cut.dim);
    }
    shape[cut.dim] /= cut.runs;
    shape.insert(cut.dim, cut.runs);
    (shape, cut.dim + 1)
}

/// Whether a GEMM on factors of `dtype` can add to a running total with no loss of precision.
pub(super) fn adds_in_place(dtype: DType) -> bool {
    dtype.is_float() && !dtype.is_narrow()
}

/// Adds one chunk of the contracted dimension to `total`, which is kept in f32 for narrow floats.
fn accumulate(
    rebuild: &mut Rebuild,
    id: NodeId,
    total: Option<NodeId>,
    operands: &[NodeId],
) -> NodeId {
    let (node, name) = (&rebuild.old[id], (id, "_chunk"));
    let (dtype, factors) = (dtype(rebuild.old, node.operands[0]), &operands[operands.len() - 2..]);
    let mut attrs = attrs(&node.operator);
    if !adds_in_place(dtype) {
        let part = rebuild.add(name, Op::Matmul, factors, &[("wide", dtype.is_narrow().into())]);
        return total.map_or(part, |total| rebuild.add((id, "_sum"), Op::Add, &[total, part], &[]));
    }
    let Some(total) = total else { return rebuild.add(name, node.op(), operands, &attrs) };
    attrs.retain(|(name, _)| *name == "alpha");
    rebuild.add(name, Op::Addmm, &[total, factors[0], factors[1]], &attrs)
}

/// Replaces `id` with the `total` of its chunks. A narrow result is rounded once, as it was.
fn round(rebuild: &mut Rebuild, id: NodeId, mut total: NodeId) {
    let (node, name) = (&rebuild.old[id], (id, "_sum"));
    let wanted = dtype(rebuild.old, id);
    if wanted.is_narrow() {
        if node.op() == Op::Addmm {
            let addend = rebuild.value(node.operands[0]);
            let addend = rebuild.add(name, Op::Cast, &[addend], &[("dtype", DType::F32.into())]);
            let terms = [(total, node.operator.alpha()), (addend, node.operator.beta())];
            let terms = terms.map(|(term, factor)| {
                let factor = rebuild.new.add_literal(factor.clone()).expect("it is a number");
                rebuild.add(name, Op::Mul, &[term, factor], &[])
            });
            total = rebuild.add(name, Op::Add, &terms, &[]);
        }
        total = rebuild.add((id, ""), Op::Cast, &[total], &[("dtype", wanted.into())]);
    }
    rebuild.replace(id, total);
}

pub(super) fn dtype(graph: &Graph, id: NodeId) -> DType {
    graph[id].ty.tensor().expect("only tensors are cut").dtype
}

pub(super) fn attrs(operator: &Operator) -> Vec<(&'static str, Attr)> {
    operator.named_attrs().map(|(name, value)| (name, value.clone())).collect()
}
