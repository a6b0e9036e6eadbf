//! Cuts a matmul and the collective next to it into chunks, so that one can hide the other.
//!
//! It only cuts. The passes that order the work make a pipeline of the chunks.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::rebuild::{Rebuild, constant_shape};
use crate::cost::{Cluster, bytes, kernel_us};
use crate::ir::{Attr, Graph, Int, NodeId, Op, Operator, TensorType, Type};

const CHUNK_COUNTS: [i64; 3] = [2, 4, 8];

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
    let (mut rebuild, mut chunks) = (Rebuild::new(graph), BTreeMap::new());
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
struct Gather {
    collective: NodeId,
    products: Vec<NodeId>,
    /// The gathered value is `[ranks, batch, rows, _]`, but for the order of the first two.
    ranks: i64,
    batch: i64,
    rows: i64,
    chunks: i64,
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
struct Reduce {
    product: NodeId,
    collective: NodeId,
    chunks: i64,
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

/// Finds the pairs, and the number of chunks that suits each.
struct Sites<'a> {
    graph: &'a Graph,
    cluster: &'a Cluster,
    /// For each node, the node that it is up to reshapes that keep the last dimension.
    bases: Vec<NodeId>,
    /// For each base, how often it is used by anything but such a reshape.
    uses: Vec<usize>,
}

impl<'a> Sites<'a> {
    fn new(graph: &'a Graph, cluster: &'a Cluster) -> Self {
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

    fn gathers(&self) -> Vec<Gather> {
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
                self.time_us(id, Op::Matmul, &[], &factors)
            };
            let gather = self.time_us(collective, Op::AllGather, &attrs, &[vec![height, depth]]);
            Some([gather?, products.iter().map(multiply).sum::<Option<f64>>()?])
        })?;
        Some(Gather { collective, products, ranks, batch, rows, chunks })
    }

    fn reduce(&self, collective: NodeId) -> Option<Reduce> {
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
                self.time_us(product, Op::Matmul, &[], &factors)?,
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
        let dim = if op == Op::AllReduce { 0 } else { node.operator.dim("dim") };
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

fn shape(graph: &Graph, id: NodeId) -> Vec<i64> {
    constant_shape(graph, id).expect("only values of constant shape are cut")
}

/// The size of the last dimension.
fn width(graph: &Graph, id: NodeId) -> i64 {
    shape(graph, id).last().copied().unwrap_or(1)
}

fn attrs(operator: &Operator) -> Vec<(&'static str, Attr)> {
    operator.named_attrs().map(|(name, value)| (name, value.clone())).collect()
}
