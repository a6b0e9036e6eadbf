//! What attention means, in the other operators. The evaluator and the back ends run this form.
//!
//! It works on one block of queries at a time, so that its memory grows only linearly with the
//! sequence. Scores are kept in f32, and rounded to the queries' dtype where they enter a product.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

use itertools::Itertools;

use super::{Attr, DType, Graph, Int, Node, NodeId, Op, Rebuild};

/// The kernels of PyTorch that emitted Python can be asked to prefer.
pub(crate) const ATTENTION_KERNELS: [&str; 4] = ["any", "flash", "efficient", "cudnn"];

/// How attention is cut into blocks of queries.
#[derive(Clone, Copy)]
pub(crate) struct Blocking {
    /// A block has about this many scores, unless that leaves it fewer than `least_queries`.
    pub scores: i64,
    pub least_queries: i64,
    /// Whether a causal block leaves out the keys that none of its queries sees.
    pub skips_hidden_keys: bool,
}

impl Blocking {
    /// Fewer queries would make the products slow.
    pub const FAST: Self = Self { scores: 1 << 24, least_queries: 64, skips_hidden_keys: true };
}

const ZERO: Int = Int::Const(0);
const ONE: Int = Int::Const(1);

impl Graph {
    /// The graph with attention spelled out, and the nodes that spell each one. Its sizes must be
    /// static.
    pub(crate) fn without_attention(
        &self,
        blocking: Blocking,
    ) -> (Cow<'_, Self>, Vec<Range<NodeId>>) {
        if !self.nodes().any(|(_, node)| node.op().attends()) {
            return (Cow::Borrowed(self), vec![]);
        }
        let (mut rebuild, mut results) = (Rebuild::with_inputs(self), HashMap::new());
        let mut spelled = vec![];
        for (id, node) in self.nodes() {
            if node.op().attends() {
                let (operands, first) = (rebuild.operands(id), NodeId(rebuild.new.len()));
                let mut blocks = Blocks { graph: &mut rebuild.new, node, operands };
                results.insert(id, blocks.results(blocking));
                spelled.push(first..NodeId(rebuild.new.len()));
            } else if let Some(all) = node.operands.first().and_then(|tuple| results.get(tuple)) {
                rebuild.replace(id, all[node.operator.index().as_const().unwrap_or(0) as usize]);
            } else {
                rebuild.value(id);
            }
        }
        (Cow::Owned(rebuild.finish()), spelled)
    }
}

/// Writes one node out.
struct Blocks<'a> {
    graph: &'a mut Graph,
    node: &'a Node,
    operands: Vec<NodeId>,
}

/// Some queries, and the first `keys` keys, beyond which they see none.
struct Block {
    start: Int,
    end: Int,
    keys: Int,
}

impl Blocks<'_> {
    fn results(&mut self, blocking: Blocking) -> Vec<NodeId> {
        let blocks = self.blocks(blocking);
        if self.node.op() == Op::Attention {
            let (outputs, sums): (Vec<_>, Vec<_>) = blocks.iter().map(|b| self.forward(b)).unzip();
            return vec![self.joined(&outputs), self.joined(&sums)];
        }
        let (mut of_queries, mut sums) = (vec![], None);
        for block in &blocks {
            let (own, parts) = self.backward(block);
            of_queries.push(own);
            // The fence ends the kernel, which would otherwise wait for the parts of all blocks.
            let mut plus = |sum: NodeId, part: NodeId| {
                let total = self.add(Op::Add, &[sum, part], &[]);
                self.add(Op::Fence, &[total], &[])
            };
            sums =
                Some(sums.map_or(parts, |[k, v]: [_; 2]| [plus(k, parts[0]), plus(v, parts[1])]));
        }
        let [of_keys, of_values] = sums.expect("there is a block").map(|sum| self.narrowed(sum));
        vec![self.joined(&of_queries), of_keys, of_values]
    }

    fn blocks(&self, blocking: Blocking) -> Vec<Block> {
        let Blocking { scores, least_queries, skips_hidden_keys } = blocking;
        let skips = skips_hidden_keys && self.node.operator.causal();
        let shape = self.shape(self.operands[0]);
        let (queries, keys) = (&shape[2], self.shape(self.operands[1])[2].clone());
        let most = |size: &Int| size.values().into_iter().flatten().fold(1, |a, &b| b.max(a));
        let row = most(&Int::product([&shape[0], &shape[1], &keys]));
        let length = (scores / row / least_queries).max(1) * least_queries;
        let starts = (0..most(queries)).step_by(length as usize);
        let blocks = starts.map(|start| {
            let [start, end] = [start, start + length].map(|at| queries.smaller(&at.into()));
            let seen = (&end + &self.offset()).larger(&ZERO).smaller(&keys);
            Block { start, end, keys: if skips { seen } else { keys.clone() } }
        });
        blocks.collect()
    }

    /// The block's output and its log-sum-exp. A query that sees no key gets 0 and -inf.
    fn forward(&mut self, block: &Block) -> (NodeId, NodeId) {
        let scores = self.scores(block, self.operands.get(3).copied());
        let peak = self.add(Op::Amax, &[scores], &[("dims", Attr::list([3i64]))]);
        let peak = self.replaced(peak, f64::NEG_INFINITY, 0.0);
        let weights = self.exp_of_difference(scores, peak);
        let total = self.row_sum(weights);
        let values = self.keys_of(self.operands[2], block);
        let mixed = self.times_shared(weights, values);
        let divisor = self.replaced(total, 0.0, 1.0);
        let output = self.add(Op::Div, &[mixed, divisor], &[]);
        let log = self.add(Op::Log, &[total], &[]);
        (self.narrowed(output), self.add(Op::Add, &[log, peak], &[]))
    }

    /// The gradient of the block's queries, and its part of those of the keys and the values.
    fn backward(&mut self, block: &Block) -> (NodeId, [NodeId; 2]) {
        let [k, v] = [1, 2].map(|index| self.keys_of(self.operands[index], block));
        let [q, output, log_sum, gradient] =
            [0, 3, 4, 5].map(|index| self.slice(self.operands[index], 2, &block.start, &block.end));
        let scores = self.scores(block, self.operands.get(6).copied());
        let log_sum = self.replaced(log_sum, f64::NEG_INFINITY, 0.0);
        let weights = self.exp_of_difference(scores, log_sum);

        let factors = [output, gradient].map(|x| self.widened(x));
        let mean = self.add(Op::Mul, &factors, &[]);
        let (mean, v) = (self.row_sum(mean), self.transposed(v));
        let of_weights = self.times_shared(gradient, v);
        let centered = self.add(Op::Sub, &[of_weights, mean], &[]);
        let of_scores = self.add(Op::Mul, &[weights, centered], &[]);
        let (weights, of_scores) = (self.narrowed(weights), self.narrowed(of_scores));

        let of_queries = self.times_shared(of_scores, k);
        let of_queries = self.scaled(of_queries);
        let of_queries = self.narrowed(of_queries);
        let of_keys = self.summed_over_queries(of_scores, q);
        let parts = [self.scaled(of_keys), self.summed_over_queries(weights, gradient)];
        let unseen = &self.shape(self.operands[1])[2] - &block.keys;
        let attrs = [("dim", 2i64.into()), ("after", unseen.clone().into())];
        let padded = |part| if unseen == ZERO { part } else { self.add(Op::Pad, &[part], &attrs) };
        (of_queries, parts.map(padded))
    }

    fn scores(&mut self, block: &Block, bias: Option<NodeId>) -> NodeId {
        let q = self.slice(self.operands[0], 2, &block.start, &block.end);
        let k = self.keys_of(self.operands[1], block);
        let k = self.transposed(k);
        let products = self.times_shared(q, k);
        let mut scores = self.scaled(products);
        if let Some(mut bias) = bias {
            for (dim, start, end) in [(2, &block.start, &block.end), (3, &ZERO, &block.keys)] {
                let size = &self.shape(bias)[dim];
                let is_long = (size - &ONE).zip(&ZERO, |spare, _| Some((spare != 0).into()));
                // Where the bias has one row or column, that one serves every block.
                let is_long = is_long.unwrap_or(ONE);
                let end = &(&is_long * &(end - &ONE)) + &ONE;
                bias = self.slice(bias, dim, &(&is_long * start), &end);
            }
            let bias = self.widened(bias);
            scores = self.add(Op::Add, &[scores, bias], &[]);
        }
        if !self.node.operator.causal() {
            return scores;
        }
        let length = &block.end - &block.start;
        let [queries, keys] =
            [&length, &block.keys].map(|n| self.add(Op::Iota, &[], &[("size", n.clone().into())]));
        let (queries, first) =
            (self.reshaped(queries, &[length, ONE]), &block.start + &self.offset());
        let (first, hidden) = (self.number(first), self.number(f64::NEG_INFINITY));
        let last = self.add(Op::Add, &[queries, first], &[]);
        let is_seen = self.add(Op::Le, &[keys, last], &[]);
        self.add(Op::Where, &[is_seen, scores, hidden], &[])
    }

    /// An offset beyond the sizes means no more than one at their ends, and could overflow.
    fn offset(&self) -> Int {
        let [queries, keys] = [0, 1].map(|index| self.shape(self.operands[index])[2].clone());
        self.node.operator.offset().smaller(&keys).larger(&(&ZERO - &queries))
    }

    /// The product of `x`, which has the queries' heads, and `shared`, which has the keys'.
    fn times_shared(&mut self, x: NodeId, shared: NodeId) -> NodeId {
        let (mut shape, grouped) = (self.shape(x), self.grouped(x));
        shape[3] = self.shape(shared)[3].clone();
        let product = self.product(grouped, shared);
        self.reshaped(product, &shape)
    }

    /// `aᵀ b`, summed over all the queries that share a head of the keys.
    fn summed_over_queries(&mut self, a: NodeId, b: NodeId) -> NodeId {
        let (a, b) = (self.grouped(a), self.grouped(b));
        let a = self.transposed(a);
        self.product(a, b)
    }

    /// `x` with one matrix for all the heads that share their keys.
    fn grouped(&mut self, x: NodeId) -> NodeId {
        let (mut shape, shared) = (self.shape(x), self.shape(self.operands[1])[1].clone());
        shape[2] = &shape[2] * &shape[1].floor_div(&shared.larger(&ONE));
        shape[1] = shared;
        self.reshaped(x, &shape)
    }

    fn product(&mut self, a: NodeId, b: NodeId) -> NodeId {
        let (a, wide) = (self.narrowed(a), self.dtype().is_narrow());
        self.add(Op::Matmul, &[a, b], &[("wide", wide.into())])
    }

    fn exp_of_difference(&mut self, a: NodeId, b: NodeId) -> NodeId {
        let difference = self.add(Op::Sub, &[a, b], &[]);
        self.add(Op::Exp, &[difference], &[])
    }

    fn row_sum(&mut self, x: NodeId) -> NodeId {
        self.add(Op::Sum, &[x], &[("dims", Attr::list([3i64]))])
    }

    fn scaled(&mut self, x: NodeId) -> NodeId {
        let scale = self.number(self.node.operator.scale().clone());
        self.add(Op::Mul, &[x, scale], &[])
    }

    /// `x` with `new` in the place of each `old`.
    fn replaced(&mut self, x: NodeId, old: f64, new: f64) -> NodeId {
        let (old, new) = (self.number(old), self.number(new));
        let is_old = self.add(Op::Eq, &[x, old], &[]);
        self.add(Op::Where, &[is_old, new, x], &[])
    }

    fn keys_of(&mut self, x: NodeId, block: &Block) -> NodeId {
        self.slice(x, 2, &ZERO, &block.keys)
    }

    fn slice(&mut self, x: NodeId, dim: usize, start: &Int, end: &Int) -> NodeId {
        let (start, end) = (start.clone().into(), end.clone().into());
        self.add(Op::Slice, &[x], &[("dim", dim.into()), ("start", start), ("end", end)])
    }

    fn joined(&mut self, parts: &[NodeId]) -> NodeId {
        let only = parts.iter().copied().exactly_one();
        only.unwrap_or_else(|_| self.add(Op::Concat, parts, &[("dim", 2i64.into())]))
    }

    fn transposed(&mut self, x: NodeId) -> NodeId {
        self.add(Op::Transpose, &[x], &[("perm", Attr::list([0i64, 1, 3, 2]))])
    }

    fn reshaped(&mut self, x: NodeId, shape: &[Int]) -> NodeId {
        match self.shape(x) == shape {
            true => x,
            false => self.add(Op::Reshape, &[x], &[("shape", Attr::list(shape.to_vec()))]),
        }
    }

    fn narrowed(&mut self, x: NodeId) -> NodeId {
        self.cast(x, self.dtype())
    }

    fn widened(&mut self, x: NodeId) -> NodeId {
        self.cast(x, if self.dtype().is_narrow() { DType::F32 } else { self.dtype() })
    }

    fn cast(&mut self, x: NodeId, dtype: DType) -> NodeId {
        match self.graph[x].ty.tensor().is_some_and(|ty| ty.dtype == dtype) {
            true => x,
            false => self.add(Op::Cast, &[x], &[("dtype", dtype.into())]),
        }
    }

    fn dtype(&self) -> DType {
        self.graph[self.operands[0]].ty.tensor().expect("queries are a tensor").dtype
    }

    fn shape(&self, x: NodeId) -> Vec<Int> {
        self.graph[x].ty.shape().to_vec()
    }

    fn number(&mut self, value: impl Into<Attr>) -> NodeId {
        self.add(Op::Literal, &[], &[("value", value.into())])
    }

    fn add(&mut self, op: Op, operands: &[NodeId], attrs: &[(&str, Attr)]) -> NodeId {
        let name = format!("{}_{}", self.node.name, op.name());
        self.graph.add(&name, op, operands, attrs).expect("attention's type rule covers its parts")
    }
}
