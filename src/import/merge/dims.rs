//! PyTorch's collectives work on dimension 0 only. This finds how it spells the other dimensions.

use std::collections::HashMap;

use itertools::Itertools;

use crate::ir::{Attr, Graph, Int, Node, NodeId, Op, Rebuild};

const ONE: Int = Int::Const(1);

/// `graph` with each such spelling as one collective, and without dead nodes.
pub(super) fn restore(graph: Graph) -> Result<Graph, String> {
    let graph = pruned(graph);
    let mut users = vec![vec![]; graph.len()];
    for (id, node) in graph.nodes() {
        node.operands.iter().for_each(|operand| users[operand.0].push(Some(id)));
    }
    graph.results().for_each(|id| users[id.0].push(None));

    let respellings = graph.collectives().filter_map(|(id, node)| {
        let respelled = match node.op() {
            Op::AllGather => {
                gathered(&graph, &users, id).map(|(dim, ends)| (node.operands[0], dim, ends))
            }
            Op::ReduceScatter => {
                rechunked(&graph, node.operands[0], node, 0).map(|(x, dim)| (x, dim, vec![]))
            }
            _ => None,
        };
        Some((id, respelled?))
    });
    let mut respellings: HashMap<_, _> = respellings.collect();
    if respellings.is_empty() {
        return Ok(graph);
    }

    let mut rebuild = Rebuild::new(&graph);
    // The nodes that a collective stands for, or that now reshape its result.
    let mut replaced = HashMap::new();
    for (id, node) in graph.nodes() {
        let value = match (respellings.remove(&id), replaced.remove(&id)) {
            (Some((x, dim, ends)), _) => {
                let attrs = node.operator.named_attrs().filter(|(name, _)| *name != "dim");
                let attrs = attrs
                    .map(|(name, attr)| (name, attr.clone()))
                    .chain([("dim", Attr::from(dim))]);
                let collective =
                    rebuild.new.add(&node.name, node.op(), &[rebuild[x]], &attrs.collect_vec())?;
                rebuild.new.set_source(collective, node.source.clone());
                replaced.extend(ends.into_iter().map(|end| (end, collective)));
                collective
            }
            (_, Some(collective))
                if node.op() != Op::Reshape || rebuild.new[collective].ty == node.ty =>
            {
                collective
            }
            _ => rebuild.value(id),
        };
        rebuild.replace(id, value);
    }
    Ok(pruned(rebuild.finish()))
}

fn pruned(graph: Graph) -> Graph {
    let live = graph.liveness();
    let is_tidy = graph.nodes().all(|(id, node)| live[id.0] || node.op() == Op::Input);
    if is_tidy { graph } else { graph.pruned() }
}

/// The dimension on which the `gather` is meant, and the nodes that give that away, if its result
/// is put to no other use.
fn gathered(
    graph: &Graph,
    users: &[Vec<Option<NodeId>>],
    gather: NodeId,
) -> Option<(usize, Vec<NodeId>)> {
    let direct: Vec<NodeId> = users[gather.0].iter().copied().collect::<Option<_>>()?;
    if direct.iter().all(|&user| graph[user].op() == Op::Reshape) {
        let dim = direct
            .iter()
            .filter_map(|&user| viewed_dim(graph, &graph[gather], &graph[user]))
            .max()?;
        return Some((dim, direct));
    }
    let concat =
        direct.iter().flat_map(|chunk| &users[chunk.0]).all_equal_value().ok()?.as_ref()?;
    let dim = graph[*concat].operator.attrs().first()?.as_int()?.as_const()? as usize;
    let (x, 0) = rechunked(graph, *concat, &graph[gather], dim)? else { return None };
    (x == gather && direct.len() == graph[*concat].operands.len())
        .then(|| (dim, [direct, vec![*concat]].concat()))
}

/// With only sizes of 1 before a dimension, a gather on it has the layout of a gather on the first.
fn viewed_dim(graph: &Graph, gather: &Node, reshape: &Node) -> Option<usize> {
    let (piece, viewed) = (graph[gather.operands[0]].ty.tensor()?, reshape.ty.shape());
    let last = piece.shape.iter().position(|size| *size != ONE).unwrap_or(piece.ndim() - 1);
    let ranks = gather.operator.group().size();
    let exact =
        (1..=last).find(|&dim| *piece.with_size(dim, ranks * &piece.shape[dim]).shape == *viewed);
    // A later reshape may have absorbed the view, but then the ranks still share a dimension.
    let joined = viewed.iter().find(|size| **size != ONE) != Some(ranks);
    exact.or((last > 0 && joined).then_some(last))
}

/// If `concat` joins along `joined_dim` one equal chunk for each rank of the collective, in order:
/// the tensor that they are cut from, and the dimension.
fn rechunked(
    graph: &Graph,
    concat: NodeId,
    collective: &Node,
    joined_dim: usize,
) -> Option<(NodeId, usize)> {
    let (concat, ranks) = (&graph[concat], collective.operator.group().size());
    let chunks = concat.operands.iter().map(|&chunk| &graph[chunk]).collect_vec();
    let is_join = concat.op() == Op::Concat && concat.operator.dim() == joined_dim;
    if !is_join || Int::from(chunks.len()) != *ranks || chunks.iter().any(|c| c.op() != Op::Slice) {
        return None;
    }
    let (x, dim) =
        chunks.iter().map(|c| (c.operands[0], c.operator.dim())).all_equal_value().ok()?;
    let total = &graph[x].ty.shape()[dim];
    let piece = total.floor_div(ranks);
    let in_order = chunks.iter().enumerate().all(|(index, chunk)| {
        let start = &piece * &index.into();
        let bounds = [chunk.operator.start(), chunk.operator.end(), chunk.operator.step()];
        bounds == [&start, &(&start + &piece), &ONE]
    });
    (in_order && (&piece * ranks).same_as(total)).then_some((x, dim))
}
