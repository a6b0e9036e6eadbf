//! Finds the matmuls and collectives that gain from being cut. `chunk` cuts them.

use itertools::Itertools;

use super::chunk::{Gather, Reduce, attrs, width};
use super::rebuild::constant_shape;
use crate::cost::{Cluster, bytes, kernel_us};
use crate::ir::{Attr, Graph, Int, NodeId, Op, Operator, TensorType, Type};

const CHUNK_COUNTS: [i64; 3] = [2, 4, 8];

/// Finds the pairs, and the number of chunks that suits each.
pub(super) struct Sites<'a> {
    graph: &'a Graph,
    cluster: &'a Cluster,
    /// For each node, the node that it is up to reshapes that keep the last dimension.
    bases: Vec<NodeId>,
    /// For each base, how often it is used by anything but such a reshape.
    uses: Vec<usize>,
}

impl<'a> Sites<'a> {
    pub fn new(graph: &'a Graph, cluster: &'a Cluster) -> Self {
        let (mut bases, mut uses) = (Vec::<NodeId>::new(), vec![0; graph.len()]);
        for (id, node) in graph.nodes() {
            let keeps_rows = |&&x: &&NodeId| graph[x].ty.shape().last() == node.ty.shape().last();
            let reshaped = node.operands.first().filter(|_| node.op() == Op::Reshape);
            bases.push(reshaped.filter(keeps_rows).map_or(id, |operand| bases[operand.0]));
            if bases[id.0] == id {
                node.operands.iter().for_each(|operand| uses[bases[operand.0].0] += 1);
            }
        }
        graph.results().for_each(|id| uses[bases[id.0].0] += 1);
        Self { graph, cluster, bases, uses }
    }

    pub fn gathers(&self) -> Vec<Gather> {
        let products = self.graph.nodes().filter_map(|(id, _)| {
            let left = self.left_factor(id)?;
            Some((self.bases[left.0], id))
        });
        let by_factor = products.into_group_map().into_iter().sorted();
        by_factor.filter_map(|(factor, products)| self.gather(factor, products)).collect()
    }

    fn gather(&self, collective: NodeId, products: Vec<NodeId>) -> Option<Gather> {
        let (graph, node) = (self.graph, &self.graph[collective]);
        let (own, dim) = self.along_rows(collective, Op::AllGather)?;
        let (ranks, depth) = (node.operator.group().size().as_const()?, own[own.len() - 1]);
        let (batch, rows) = (own[..dim].iter().product(), own[dim..own.len() - 1].iter().product());
        let is_used_whole = self.uses[collective.0] > products.len();
        let joined = products.iter().chain(is_used_whole.then_some(&collective));
        let chunks = self.best_count(rows, joined, |chunks| {
            let height: i64 = batch * rows / chunks;
            let attrs = [("dim", 0i64.into()), ("group", node.operator.group().clone().into())];
            let multiply = |&id: &NodeId| {
                let factors = [vec![ranks * height, depth], vec![depth, width(graph, id)]];
                self.product_us(id, &factors)
            };
            let gather = self.time_us(collective, Op::AllGather, &attrs, &[vec![height, depth]]);
            Some([gather?, products.iter().map(multiply).sum::<Option<f64>>()?])
        })?;
        Some(Gather { collective, products, ranks, batch, rows, chunks })
    }

    pub fn reduce(&self, collective: NodeId) -> Option<Reduce> {
        let node = &self.graph[collective];
        let mut ops = [Op::ReduceScatter, Op::AllReduce].into_iter();
        let (sent, _) = ops.find_map(|op| self.along_rows(collective, op))?;
        let product = self.bases[node.operands[0].0];
        let left = self.left_factor(product).filter(|_| self.uses[product.0] == 1)?;
        let ((&columns, rows), depth) = (sent.split_last()?, width(self.graph, left));
        let chunks = self.best_count(columns, [&collective], |chunks| {
            let factors = [vec![rows.iter().product(), depth], vec![depth, columns / chunks]];
            let part = [rows, &[columns / chunks]].concat();
            Some([
                self.product_us(product, &factors)?,
                self.time_us(collective, node.op(), &attrs(&node.operator), &[part])?,
            ])
        })?;
        Some(Reduce { product, collective, chunks })
    }

    /// The operand's shape and the dimension of a collective `op` that leaves each row whole.
    fn along_rows(&self, id: NodeId, op: Op) -> Option<(Vec<i64>, usize)> {
        let node = Some(&self.graph[id]).filter(|node| node.op() == op && node.pin.is_none())?;
        let shape =
            constant_shape(self.graph, node.operands[0]).filter(|_| !node.takes_epilogue())?;
        let dim = if op == Op::AllReduce { 0 } else { node.operator.dim() };
        constant_shape(self.graph, id)?;
        (dim + 1 < shape.len() && !shape.contains(&0)).then_some((shape, dim))
    }

    /// Of a product that treats all rows alike: by one matrix, and with at most one row added.
    fn left_factor(&self, id: NodeId) -> Option<NodeId> {
        let (graph, node) = (self.graph, &self.graph[id]);
        let (Op::Matmul | Op::Addmm, [addend @ .., left, right]) = (node.op(), &*node.operands)
        else {
            return None;
        };
        let is_row = |&id: &NodeId| matches!(graph[id].ty.shape(), [] | [_] | [Int::Const(1), _]);
        let is_constant = node.operands.iter().all(|&id| constant_shape(graph, id).is_some());
        let is_alike = addend.iter().all(is_row) && graph[*right].ty.shape().len() == 2;
        (is_constant && is_alike && node.pin.is_none()).then_some(*left)
    }

    /// Into how many chunks `size` is best cut, given the times of one chunk's two stages and the
    /// values that are copied together afterwards. `None` if it is best left whole.
    fn best_count<'n>(
        &self,
        size: i64,
        joined: impl IntoIterator<Item = &'n NodeId>,
        stages_us: impl Fn(i64) -> Option<[f64; 2]>,
    ) -> Option<i64> {
        let copy_us = |&id: &NodeId| kernel_us(self.cluster, 2.0 * bytes(&self.graph[id].ty));
        let copies_us: f64 = joined.into_iter().map(copy_us).sum();
        let pipelined = CHUNK_COUNTS.into_iter().filter(|chunks| size % chunks == 0);
        let pipelined = pipelined.filter_map(|chunks| {
            let [first, second] = stages_us(chunks)?;
            Some((first + second + (chunks - 1) as f64 * first.max(second) + copies_us, chunks))
        });
        let (time_us, chunks) = pipelined.min_by(|a, b| a.0.total_cmp(&b.0))?;
        (time_us < stages_us(1)?.iter().sum()).then_some(chunks)
    }

    /// Of a product of these shapes, in the dtypes of `product`.
    fn product_us(&self, product: NodeId, factors: &[Vec<i64>]) -> Option<f64> {
        let node = &self.graph[product];
        let attrs = if node.op() == Op::Matmul { attrs(&node.operator) } else { vec![] };
        self.time_us(node.operands[0], Op::Matmul, &attrs, factors)
    }

    /// Of `op` on operands of these shapes, in the dtype of `like`.
    fn time_us(
        &self,
        like: NodeId,
        op: Op,
        attrs: &[(&str, Attr)],
        shapes: &[Vec<i64>],
    ) -> Option<f64> {
        let dtype = self.graph[like].ty.tensor()?.dtype;
        let ty = |shape: &Vec<i64>| TensorType::new(dtype, shape.iter().map(|&n| Int::Const(n)));
        let types = shapes.iter().map(|shape| Type::from(ty(shape))).collect_vec();
        let operands = types.iter().collect_vec();
        let (operator, result) = Operator::new(op, attrs, &operands).ok()?;
        Some(self.cluster.price(&operator, &operands, &result).time_us)
    }
}
