//! Passes keys and values around a ring, so that attention to one block hides the next one's way.
//!
//! It only unrolls the ring. The passes that order the work make a pipeline of it.

use itertools::Itertools;

use super::chunk::{attrs, dtype};
use super::rebuild::constant_shape;
use crate::ir::{Attr, Graph, Group, Int, NodeId, Op, Rebuild};

/// The dimension of attention's tensors that counts positions.
const POSITIONS: usize = 2;

/// A longer ring would fill the plan with its steps, each too short to hide anything.
const MOST_RANKS: i64 = 32;

/// Attention whose keys and values are gathered for it alone.
struct Site<'a> {
    id: NodeId,
    group: &'a Group,
    ranks: i64,
    /// For the keys and for the values: the gather, and then the transposes that follow it.
    paths: [Vec<NodeId>; 2],
}

/// `graph` with a ring wherever one can be, if there is such a place.
pub(super) fn with_rings(graph: &Graph) -> Option<Graph> {
    graph.nodes().find(|(_, node)| node.op() == Op::Attention)?;
    let operands = graph.nodes().flat_map(|(_, node)| node.operands.iter().copied());
    let uses = operands.chain(graph.results()).counts();
    let sites = graph.nodes().filter_map(|(id, _)| Some((id, site(graph, id, &|x| uses[&x])?)));
    let sites = sites.into_group_map();
    if sites.is_empty() {
        return None;
    }
    let (mut rebuild, mut results) = (Rebuild::with_inputs(graph), vec![None; graph.len()]);
    for (id, node) in graph.nodes() {
        if let Some([site]) = sites.get(&id).map(Vec::as_slice) {
            results[id.0] = Some(site.unroll(&mut rebuild));
        } else if let Some(both) = node.operands.first().and_then(|tuple| results[tuple.0]) {
            rebuild.replace(id, both[usize::from(*node.operator.index() != Int::Const(0))]);
        } else {
            rebuild.value(id);
        }
    }
    Some(rebuild.finish().pruned())
}

fn site<'a>(graph: &'a Graph, id: NodeId, uses: &dyn Fn(NodeId) -> usize) -> Option<Site<'a>> {
    let (Op::Attention, &[_, keys, values, ..], None) =
        (graph[id].op(), &*graph[id].operands, graph[id].pin)
    else {
        return None;
    };
    let path = |mut x: NodeId| {
        let (mut path, mut dim) = (vec![x], POSITIONS);
        while graph[x].op() == Op::Transpose {
            (x, dim) = (graph[x].operands[0], graph[x].operator.perm()[dim]);
            path.insert(0, x);
        }
        let is_gather = graph[x].op() == Op::AllGather && graph[x].operator.dim() == dim;
        let is_free = path.iter().all(|&x| uses(x) == 1 && graph[x].pin.is_none());
        (is_gather && is_free && constant_shape(graph, graph[x].operands[0]).is_some())
            .then_some(path)
    };
    let paths = [path(keys)?, path(values)?];
    graph[id].operands.iter().try_for_each(|&x| constant_shape(graph, x).map(drop))?;
    let groups = paths.iter().map(|path| graph[path[0]].operator.group());
    let group = groups.dedup().exactly_one().ok()?;
    let ranks = group.size().as_const().filter(|ranks| (2..=MOST_RANKS).contains(ranks))?;
    Some(Site { id, group, ranks, paths })
}

impl Site<'_> {
    /// The output and the log-sum-exp.
    fn unroll(&self, rebuild: &mut Rebuild) -> [NodeId; 2] {
        let (old, name) = (rebuild.old, (self.id, "_ring"));
        let (node, queries) = (&old[self.id], rebuild.value(old[self.id].operands[0]));
        let back = |steps: i64| (&self.group.positions() - &steps.into()).modulo(self.group.size());
        let length = old[node.operands[1]].ty.shape()[POSITIONS].floor_div(self.group.size());
        let shift = [("source", back(1).into()), ("group", self.group.clone().into())];

        let mut blocks = self.paths.each_ref().map(|path| rebuild.value(old[path[0]].operands[0]));
        let mut total = None;
        for step in 0..self.ranks {
            let [keys, values] = [0, 1].map(|side| {
                self.paths[side][1..].iter().fold(blocks[side], |block, &view| {
                    rebuild.transpose((view, "_part"), block, &old[view].operator.perm())
                })
            });
            if step + 1 < self.ranks {
                blocks = blocks.map(|block| rebuild.add(name, Op::Permute, &[block], &shift));
            }
            let (mut attrs, start) = (attrs(&node.operator), &back(step) * &length);
            if node.operator.causal() {
                attrs.insert(0, ("offset", (node.operator.offset() - &start).into()));
            }
            let mut operands = vec![queries, keys, values];
            operands.extend(node.operands.get(3).map(|&bias| {
                let (end, whole) = (&start + &length, rebuild.value(bias));
                let columns = [("dim", 3i64.into()), ("start", start.into()), ("end", end.into())];
                let is_shared = old[bias].ty.shape()[3] == Int::Const(1);
                if is_shared { whole } else { rebuild.add(name, Op::Slice, &[whole], &columns) }
            }));
            let part = rebuild.add(name, Op::Attention, &operands, &attrs);
            let [output, log_sum] = [0i64, 1]
                .map(|index| rebuild.add(name, Op::Get, &[part], &[("index", index.into())]));
            let part = [cast(rebuild, name, output, log_sum), log_sum];
            total = Some(total.map_or(part, |total| merged(rebuild, name, total, part)));
        }
        let [output, log_sum] = total.expect("a ring has ranks");
        [cast(rebuild, name, output, queries), log_sum]
    }
}

type Name<'a> = (NodeId, &'a str);

/// `x` in the dtype of `model`.
fn cast(rebuild: &mut Rebuild, name: Name, x: NodeId, model: NodeId) -> NodeId {
    match [x, model].map(|id| dtype(&rebuild.new, id)) {
        [own, wanted] if own == wanted => x,
        [_, wanted] => rebuild.add(name, Op::Cast, &[x], &[("dtype", wanted.into())]),
    }
}

/// The output and the log-sum-exp over two sets of keys, from those over each. Either may be empty.
fn merged(rebuild: &mut Rebuild, name: Name, a: [NodeId; 2], b: [NodeId; 2]) -> [NodeId; 2] {
    let numbers = [f64::NEG_INFINITY, 0.0, 1.0].map(Attr::from);
    let [least, zero, one] = numbers.map(|x| rebuild.new.add_literal(x).expect("it is a number"));
    let mut add = |op, operands: &[NodeId]| rebuild.add(name, op, operands, &[]);
    let peak = add(Op::Maximum, &[a[1], b[1]]);
    let is_empty = add(Op::Eq, &[peak, least]);
    let peak = add(Op::Where, &[is_empty, zero, peak]);
    let weights = [a[1], b[1]].map(|log_sum| {
        let gap = add(Op::Sub, &[log_sum, peak]);
        add(Op::Exp, &[gap])
    });
    let sum = add(Op::Add, &weights);
    let (divisor, log) = (add(Op::Maximum, &[sum, one]), add(Op::Log, &[sum]));
    let terms = [(a[0], weights[0]), (b[0], weights[1])].map(|(output, weight)| {
        let share = add(Op::Div, &[weight, divisor]);
        add(Op::Mul, &[output, share])
    });
    [add(Op::Add, &terms), add(Op::Add, &[log, peak])]
}
