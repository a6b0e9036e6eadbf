//! Predicts what one pipeline saves, if nothing else could hide its collective.

use itertools::Itertools;

use super::chunk::{Pipeline, Product, adds_in_place, attrs, dtype};
use super::cut::Cut;
use crate::cost::{Cluster, bytes, kernel_us};
use crate::ir::{Attr, Graph, Int, NodeId, Op, Operator, TensorType, Type};

/// Negative for a loss. The collective's chunks are joined only if its result `is_used_whole`.
pub(super) fn gain_us(
    graph: &Graph,
    cluster: &Cluster,
    pipeline: &Pipeline,
    is_used_whole: bool,
) -> Option<f64> {
    let (prices, Pipeline { collective, cuts: [sent, _], products }) =
        (Prices { graph, cluster }, pipeline);
    let whole_us = pipeline.nodes().map(|id| prices.chunk_us(id, &[])).sum::<Option<f64>>()?;
    let wire_us = prices.chunk_us(*collective, &[Some(*sent)])?;
    let mut compute_us = products.iter().map(|own| prices.product_us(own)).sum::<Option<f64>>()?;

    let users = products.iter().filter(|product| product.place.is_some()).collect_vec();
    if !users.is_empty() {
        compute_us += prices.part_us(graph[*collective].operands[0], *sent, true);
    }
    let joined = users.iter().filter(|user| user.cut.result.is_some()).map(|user| user.id);
    let joined = joined.chain(is_used_whole.then_some(*collective));
    let joins_us: f64 = joined.map(|id| kernel_us(cluster, 2.0 * bytes(&graph[id].ty))).sum();
    let steady_us = (sent.chunks - 1) as f64 * wire_us.max(compute_us);
    Some(whole_us - (wire_us + compute_us + steady_us + joins_us))
}

struct Prices<'a> {
    graph: &'a Graph,
    cluster: &'a Cluster,
}

impl Prices<'_> {
    /// Of one chunk of a product, with the copies of its operands and the addition to its total.
    fn product_us(&self, Product { id, cut, place, .. }: &Product) -> Option<f64> {
        let (operands, result) = (&self.graph[*id].operands, &self.graph[*id].ty);
        let parts = (0..operands.len()).filter(|&at| Some(at) != *place);
        let parts =
            parts.filter_map(|at| Some(self.part_us(operands[at], cut.operands[at]?, false)));
        let parts_us: f64 = parts.sum();
        if cut.result.is_some() {
            return Some(parts_us + self.chunk_us(*id, &cut.operands)?);
        }
        let (types, dtype) = (self.types(*id, &cut.operands), dtype(self.graph, operands[0]));
        let factors = &types[types.len() - 2..];
        if adds_in_place(dtype) {
            let operands = [std::slice::from_ref(result), factors].concat();
            return Some(parts_us + self.price(Op::Addmm, &[], &operands)?.0);
        }
        let (own_us, total) =
            self.price(Op::Matmul, &[("wide", dtype.is_narrow().into())], factors)?;
        Some(parts_us + own_us + kernel_us(self.cluster, 3.0 * bytes(&total)))
    }

    /// Of taking one chunk of `id`.
    fn part_us(&self, id: NodeId, cut: Cut, is_sent: bool) -> f64 {
        match cut.needs_copy(self.graph, id, is_sent) {
            true => kernel_us(self.cluster, 2.0 * bytes(&self.graph[id].ty) / cut.chunks as f64),
            false => 0.0,
        }
    }

    /// Of the operator of `id`, on a chunk of each operand that has a cut.
    fn chunk_us(&self, id: NodeId, cuts: &[Option<Cut>]) -> Option<f64> {
        let node = &self.graph[id];
        Some(self.price(node.op(), &attrs(&node.operator), &self.types(id, cuts))?.0)
    }

    fn types(&self, id: NodeId, cuts: &[Option<Cut>]) -> Vec<Type> {
        let operands = self.graph[id].operands.iter().enumerate();
        let types = operands.map(|(place, &x)| match cuts.get(place).copied().flatten() {
            Some(cut) => {
                let shape = cut.chunk_shape(self.graph, x).into_iter().map(Int::Const);
                TensorType::new(dtype(self.graph, x), shape).into()
            }
            None => self.graph[x].ty.clone(),
        });
        types.collect()
    }

    /// The time and the result of `op`. `None` if its attributes do not suit these operands.
    fn price(&self, op: Op, attrs: &[(&str, Attr)], operands: &[Type]) -> Option<(f64, Type)> {
        let operands = operands.iter().collect_vec();
        let (operator, result) = Operator::new(op, attrs, &operands).ok()?;
        Some((self.cluster.price(&operator, &operands, &result).time_us, result))
    }
}
