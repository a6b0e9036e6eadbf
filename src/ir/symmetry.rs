//! Proves that a matrix equals its transpose, apart from the order of its sums.
//!
//! A symmetric product needs only one triangle of its elements computed.

use super::{Graph, NodeId, Op, Operator};

impl Graph {
    /// Whether `operator` on these operands is symmetric in its last two dimensions.
    pub(super) fn is_symmetric(&self, operator: &Operator, operands: &[NodeId]) -> bool {
        let is = |id: &NodeId| self[*id].is_symmetric;
        // Each matrix of a batch may have a scalar of its own.
        let is_scalar = |id: &NodeId| {
            self[*id].ty.shape().iter().rev().take(2).all(|n| n.as_const() == Some(1))
        };
        let transposes = |a: NodeId, b: NodeId| {
            self[a].operands == [b] && transposes_each_matrix(&self[a].operator)
        };
        match (operator.op(), operands) {
            (Op::Matmul | Op::Addmm, [addend @ .., a, b]) => {
                let mirrored = transposes(*a, *b) || transposes(*b, *a) || (a == b && is(a));
                mirrored && addend.iter().all(is)
            }
            (Op::Add | Op::Sub | Op::Mul | Op::Div, _) => {
                operands.iter().any(is) && operands.iter().all(|id| is(id) || is_scalar(id))
            }
            (Op::Neg | Op::Cast | Op::Wait | Op::AllReduce, [x]) => is(x),
            (_, [x]) => is(x) && transposes_each_matrix(operator),
            _ => false,
        }
    }
}

fn transposes_each_matrix(operator: &Operator) -> bool {
    operator.op() == Op::Transpose && {
        let perm = operator.perm();
        let swapped = |batch| (0..batch).chain([batch + 1, batch]).eq(perm.iter().copied());
        perm.len().checked_sub(2).is_some_and(swapped)
    }
}

#[cfg(test)]
mod tests {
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
        let found =
            graph.nodes().filter(|(_, node)| node.is_symmetric).map(|(_, node)| &*node.name);
        assert_eq!(Vec::from_iter(found), ["gram", "total", "step", "scaled", "grams", "normed"]);
    }
}
