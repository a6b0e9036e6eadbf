//! Follows the chunks of a tensor through views, collectives and products. Knows nothing of costs.

use itertools::Itertools;

use super::rebuild::constant_shape;
use crate::ir::{CollectiveOp, Graph, NodeId, Op, Operator};

/// Dimension `dim` is `runs` equal runs, and each chunk takes its share of every run. A gathered
/// dimension, for one, has a run for each rank.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    pub dim: usize,
    pub runs: i64,
    pub chunks: i64,
}

impl Cut {
    /// The cuts of what a collective sends and receives, if each chunk can travel by itself.
    pub fn of_collective(graph: &Graph, id: NodeId, dim: usize, chunks: i64) -> Option<[Self; 2]> {
        let (operator, sent) = (&graph[id].operator, shape(graph, graph[id].operands[0]));
        let ranks = operator.group().size().as_const()?;
        let cuts = shared_dims(operator)?.map(|shared| Self {
            dim,
            runs: if shared == Some(dim) { ranks } else { 1 },
            chunks,
        });
        (sent[dim] % (cuts[0].runs * chunks) == 0).then_some(cuts)
    }

    /// The shape of one chunk of `id`.
    pub fn chunk_shape(self, graph: &Graph, id: NodeId) -> Vec<i64> {
        let mut shape = shape(graph, id);
        shape[self.dim] /= self.chunks;
        shape
    }

    /// Whether a chunk of `id` must be copied before a product reads it, or before it `is_sent`.
    pub fn needs_copy(self, graph: &Graph, id: NodeId, is_sent: bool) -> bool {
        self.runs > 1 || is_sent && shape(graph, id)[..self.dim].iter().any(|&size| size > 1)
    }

    /// The cut of a view, if this is the cut of its operand.
    pub fn after_view(self, graph: &Graph, view: NodeId) -> Option<Self> {
        let node = &graph[view];
        if node.op() == Op::Reshape {
            return self.reshaped(&shape(graph, node.operands[0]), &shape(graph, view));
        }
        Some(Self {
            dim: node.operator.perm().into_iter().position(|dim| dim == self.dim)?,
            ..self
        })
    }

    /// The cut of a view's operand, if this is the cut of the view.
    pub fn before_view(self, graph: &Graph, view: NodeId) -> Option<Self> {
        let node = &graph[view];
        if node.op() == Op::Reshape {
            return self.reshaped(&shape(graph, view), &shape(graph, node.operands[0]));
        }
        Some(Self { dim: node.operator.perm().into_iter().nth(self.dim)?, ..self })
    }

    /// `None` if the chunks do not alternate within one dimension of the new shape.
    fn reshaped(self, old: &[i64], new: &[i64]) -> Option<Self> {
        let mut runs = old[..self.dim].iter().product::<i64>() * self.runs;
        for (dim, size) in new.iter().enumerate() {
            if runs % size != 0 {
                return (size % (runs * self.chunks) == 0).then_some(Self { dim, runs, ..self });
            }
            runs /= size;
        }
        None
    }
}

/// The dimensions of a collective's operand and of its result that hold a share for each rank.
/// `None` for a collective that is never cut.
pub(super) fn shared_dims(operator: &Operator) -> Option<[Option<usize>; 2]> {
    use CollectiveOp::*;
    match operator.op().collective()? {
        AllReduce => Some([None, None]),
        AllGather => Some([None, Some(operator.dim())]),
        ReduceScatter => Some([Some(operator.dim()), None]),
        AllToAll => Some([Some(operator.split_dim()), Some(operator.concat_dim())]),
        AllToAllV | AllToAllVDev | Broadcast | Permute => None,
    }
}

/// How a matmul or an addmm is computed chunk by chunk.
pub(super) struct ProductCut {
    /// `None` for an operand that is not cut.
    pub operands: Vec<Option<Cut>>,
    /// `None` if the contracted dimension is cut, so that the chunks' products are added.
    pub result: Option<Cut>,
}

impl ProductCut {
    pub fn of_result(graph: &Graph, id: NodeId, cut: Cut) -> Self {
        let from_end = graph[id].ty.shape().len() - cut.dim;
        let operands = graph[id].operands.iter().enumerate().map(|(place, &operand)| {
            let shape = shape(graph, operand);
            let dim = shape.len().checked_sub(from_end)?;
            let is_cut = shape[dim] > 1 && contracted_dim(graph, id, place) != Some(dim);
            is_cut.then_some(Cut { dim, ..cut })
        });
        Self { operands: operands.collect(), result: Some(cut) }
    }

    /// The cut that follows from that of the factor at `place` among the operands.
    pub fn of_factor(graph: &Graph, id: NodeId, place: usize, cut: Cut) -> Self {
        let node = &graph[id];
        if contracted_dim(graph, id, place) != Some(cut.dim) {
            let missing = node.ty.shape().len() - graph[node.operands[place]].ty.shape().len();
            return Self::of_result(graph, id, Cut { dim: cut.dim + missing, ..cut });
        }
        let operands = (0..node.operands.len())
            .map(|place| Some(Cut { dim: contracted_dim(graph, id, place)?, ..cut }));
        Self { operands: operands.collect_vec(), result: None }
    }
}

/// The dimension that a product sums over in its operand at `place`. An addend has none.
fn contracted_dim(graph: &Graph, id: NodeId, place: usize) -> Option<usize> {
    let operands = &graph[id].operands;
    let ndim = graph[operands[place]].ty.shape().len();
    match operands.len() - place {
        1 => Some(ndim - 2),
        2 => Some(ndim - 1),
        _ => None,
    }
}

pub(super) fn shape(graph: &Graph, id: NodeId) -> Vec<i64> {
    constant_shape(graph, id).expect("only values of constant shape are cut")
}
