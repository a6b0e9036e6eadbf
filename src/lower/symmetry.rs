//! Finds the matrices that equal their transposes, but for the order of their sums.

use crate::ir::{Graph, Node, NodeId, Op};

/// For each node, in its last two dimensions. A product that is symmetric needs only half of its
/// elements computed.
pub(super) fn symmetric(graph: &Graph) -> Vec<bool> {
    let mut known = Vec::<bool>::with_capacity(graph.len());
    for (_, node) in graph.nodes() {
        let is = |id: &NodeId| known[id.0];
        // Each matrix of a batch may have a number of its own.
        let is_number = |id: &NodeId| {
            graph[*id].ty.shape().iter().rev().take(2).all(|n| n.as_const() == Some(1))
        };
        let transposes =
            |a: NodeId, b: NodeId| graph[a].operands == [b] && transposes_each_matrix(&graph[a]);
        let is_symmetric = match (node.op(), &node.operands[..]) {
            (Op::Matmul | Op::Addmm, [addend @ .., a, b]) => {
                let mirrored = transposes(*a, *b) || transposes(*b, *a) || (a == b && is(a));
                mirrored && addend.iter().all(is)
            }
            (Op::Add | Op::Sub | Op::Mul | Op::Div, operands) => {
                operands.iter().any(is) && operands.iter().all(|id| is(id) || is_number(id))
            }
            (Op::Neg | Op::Cast | Op::Wait, [x]) => is(x),
            (Op::Transpose, [x]) => is(x) && transposes_each_matrix(node),
            // It holds on every rank, and so for their sum.
            (Op::AllReduce, [x]) => is(x),
            _ => false,
        };
        known.push(is_symmetric);
    }
    known
}

fn transposes_each_matrix(node: &Node) -> bool {
    let Some(batch) = node.ty.shape().len().checked_sub(2) else { return false };
    let swapped = Vec::from_iter((0..batch).chain([batch + 1, batch]));
    node.op() == Op::Transpose && node.operator.perm() == swapped
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnostic::Source;
    use crate::format::text;

    #[test]
    fn a_gram_matrix_and_its_square_are_symmetric() {
        let text = r#"commsat graph 1
            world 2
            input x: f32[4, 4]
            input row: f32[1, 4]
            gram = matmul(transpose(x, perm=[1, 0]), x)
            total = all_reduce(gram, op="sum", group=world)
            step = addmm(total, total, total, alpha=2)
            scaled = mul(step, 3)
            square = matmul(x, x)
            shifted = add(gram, row)
            biased = addmm(x, gram, gram)
            mixed = matmul(gram, total)
            input xs: f32[4, 4, 4]
            input norms: f32[4, 1, 1]
            grams = matmul(xs, transpose(xs, perm=[0, 2, 1]))
            normed = div(grams, norms)
            turned = transpose(grams, perm=[1, 0, 2])
            shuffled = matmul(xs, transpose(xs, perm=[2, 1, 0]))
            output scaled"#;
        let graph = text::parse(&Source::new("test", text)).unwrap().graph;
        let known = symmetric(&graph);
        let found = graph.nodes().filter(|(id, _)| known[id.0]).map(|(_, node)| &*node.name);
        assert_eq!(Vec::from_iter(found), ["gram", "total", "step", "scaled", "grams", "normed"]);
    }
}
