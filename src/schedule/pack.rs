//! Writes like collectives as one, between copies. Knows nothing of which ones should be.
//!
//! A bucket is a matrix with one row for each share of a rank, or with a single row where the
//! collective has no shares. Each member has a range of its columns.

use itertools::Itertools;

use super::rebuild::constant_shape;
use crate::cost::{Cluster, bytes};
use crate::ir::{
    Attr, CollectiveOp, DType, Graph, Int, NodeId, Op, Operator, Rebuild, ReduceOp, TensorType,
    Type,
};

/// What the members of a bucket have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Kind {
    /// The collective of the bucket, which works along its rows.
    operator: Operator,
    dtype: DType,
    ranks: i64,
    rows_sent: i64,
    rows_received: i64,
}

impl Kind {
    /// NCCL combines the ranks in an order that depends on an element's place in the message.
    pub fn rounds(&self) -> bool {
        let reduces = matches!(self.operator.op(), Op::AllReduce | Op::ReduceScatter);
        let is_exact = || matches!(self.operator.reduce_op(), ReduceOp::Max | ReduceOp::Min);
        reduces && self.dtype.is_float() && self.ranks > 2 && !is_exact()
    }

    pub fn time_us(&self, width: i64, cluster: &Cluster) -> f64 {
        let [sent, received] = self.matrices(width);
        cluster.price(&self.operator, &[&sent], &received).time_us
    }

    /// The bytes that packing and unpacking read and write.
    pub fn copy_traffic(&self, width: i64) -> f64 {
        let [sent, received] = self.matrices(width).map(|ty| bytes(&ty));
        2.0 * if self.rows_received > 1 { sent + received } else { sent }
    }

    fn matrices(&self, width: i64) -> [Type; 2] {
        let matrix = |rows| TensorType::new(self.dtype, [rows, width].map(Int::Const)).into();
        [self.rows_sent, self.rows_received].map(matrix)
    }
}

/// A collective that can go into a bucket.
pub(super) struct Member {
    pub kind: Kind,
    /// How many columns it takes.
    pub width: i64,
    node: NodeId,
    /// The shape of its result.
    shape: Vec<i64>,
    /// The dimension that is outermost within a row.
    leading: usize,
    /// The dimension of the result along which the rows follow each other.
    joined: usize,
}

impl Member {
    /// `None` for any other operator, and for one that is pinned or has sizes that vary.
    pub fn of(graph: &Graph, id: NodeId) -> Option<Self> {
        use CollectiveOp::*;
        let (node, operator) = (&graph[id], &graph[id].operator);
        let op = node.op().collective().filter(|_| node.pin.is_none() && !node.takes_epilogue())?;
        let ranks = operator.group().size().as_const()?;
        let (rows_sent, rows_received, leading, joined) = match op {
            AllReduce => (1, 1, 0, 0),
            AllGather => (1, ranks, operator.dim(), operator.dim()),
            ReduceScatter => (ranks, 1, operator.dim(), 0),
            AllToAll => (ranks, ranks, operator.split_dim(), operator.concat_dim()),
            AllToAllV | AllToAllVDev | Broadcast | Permute => return None,
        };
        let width = constant_shape(graph, node.operands[0])?.iter().product::<i64>() / rows_sent;
        let along_rows = operator.named_attrs().map(|(name, value)| {
            (name, if name.ends_with("dim") { Attr::from(0i64) } else { value.clone() })
        });
        let dtype = node.ty.tensor()?.dtype;
        let matrix = TensorType::new(dtype, [rows_sent, width].map(Int::Const)).into();
        let operator = Operator::new(node.op(), &along_rows.collect_vec(), &[&matrix]).ok()?.0;
        let kind = Kind { operator, dtype, ranks, rows_sent, rows_received };
        Some(Self { kind, width, node: id, shape: constant_shape(graph, id)?, leading, joined })
    }

    /// Its dimensions in the order in which they lie within a row.
    fn layout(&self) -> Vec<usize> {
        (0..self.shape.len()).sorted_by_key(|&dim| dim != self.leading).collect()
    }

    fn columns(&self, rebuild: &mut Rebuild) -> NodeId {
        let operand = rebuild.value(rebuild.old[self.node].operands[0]);
        let laid = rebuild.transpose((self.node, "_laid"), operand, &self.layout());
        rebuild.reshape((self.node, "_flat"), laid, &[self.kind.rows_sent, self.width])
    }

    /// Its result, from its columns of what the bucket received.
    fn result(&self, rebuild: &mut Rebuild, mut part: NodeId) -> NodeId {
        let (name, rows) = ((self.node, "_part"), self.kind.rows_received);
        if (self.leading, self.joined) != (0, 0) {
            let layout = self.layout();
            let size = |&dim: &usize| self.shape[dim] / if dim == self.joined { rows } else { 1 };
            let laid = std::iter::once(rows).chain(layout.iter().map(size)).collect_vec();
            let mut perm = (1..=layout.len()).sorted_by_key(|at| layout[at - 1]).collect_vec();
            perm.insert(self.joined, 0);
            part = rebuild.reshape(name, part, &laid);
            part = rebuild.transpose(name, part, &perm);
        }
        // The rows lie apart. The copy that joins them is spelled out, so that it is priced.
        if rows > 1 {
            part = rebuild.concat((self.node, "_copy"), &[part], 0);
        }
        rebuild.reshape((self.node, ""), part, &self.shape)
    }
}

/// Adds one collective in place of `members`, which are of one kind.
pub(super) fn pack(rebuild: &mut Rebuild, members: &[&Member]) {
    let Member { node: first, kind: Kind { operator, .. }, .. } = members[0];
    let columns = members.iter().map(|member| member.columns(rebuild)).collect_vec();
    let packed = rebuild.concat((*first, "_packed"), &columns, 1);
    let attrs = operator.named_attrs().map(|(name, value)| (name, value.clone())).collect_vec();
    let bucket = rebuild.add((*first, "_bucket"), operator.op(), &[packed], &attrs);
    let mut start = 0;
    for member in members {
        let part = rebuild.slice((member.node, "_part"), bucket, 1, start..start + member.width);
        let result = member.result(rebuild, part);
        rebuild.replace(member.node, result);
        start += member.width;
    }
}
