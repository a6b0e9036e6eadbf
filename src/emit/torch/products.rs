//! Finds the products that commsat's own operator computes, and the matrices that lie by columns.

use std::collections::{HashMap, HashSet};

use crate::ir::{Class, DType, Graph, Node, Op};

/// Both are by the nodes' names, which outlast the changes that prepare a graph for writing.
#[derive(Default)]
pub(super) struct Products {
    /// For each such product, whether one triangle of it is enough.
    pub own: HashMap<String, bool>,
    /// The values whose columns are expected to be contiguous. An all_to_all sends them as they lie.
    pub by_columns: HashSet<String>,
}

impl Products {
    pub fn of(graph: &Graph) -> Self {
        let mut found = Self::default();
        let is_marked = |node: &Node| node.op().multiplies_matrices() && node.operator.mirror();
        let has_marks = graph.nodes().any(|(_, node)| is_marked(node));
        for (_, node) in graph.nodes() {
            let (is_own, mirrors) = (has_marks && is_own(graph, node), node.symmetry.mirrors());
            let mut operands = node.operands.iter().map(|&id| &graph[id]);
            let lies_so = |x: &Node| found.by_columns.contains(&*x.name);
            let by_columns = match node.op() {
                _ if node.operator.transposes_each_matrix() => !operands.any(lies_so),
                Op::AllToAll | Op::Wait | Op::Fence => operands.any(lies_so),
                op if op.is(Class::Pointwise) || (is_own && !mirrors) => {
                    operands.find(|x| x.ty.shape() == node.ty.shape()).is_some_and(lies_so)
                }
                _ => false,
            };
            found.by_columns.extend(by_columns.then(|| node.name.to_string()));
            found.own.extend(is_own.then(|| (node.name.to_string(), mirrors)));
        }
        found
    }
}

/// Whether `node` is a 16-bit product that is symmetric, or has a symmetric factor as in Newton-Schulz.
fn is_own(graph: &Graph, node: &Node) -> bool {
    let (mut factors, whole) =
        (node.operands.iter().rev().take(2).map(|&id| &graph[id]), node.ty.shape());
    let fits = |x: &Node| {
        let shape = x.ty.shape();
        x.ty.tensor().is_some_and(|x| matches!(x.dtype, DType::BF16 | DType::F16))
            && shape.iter().all(|size| size.is_static() && !size.somewhere_below(&1i64.into()))
            && shape.len() == whole.len()
            && (shape.len() == 2 || (shape.len() == 3 && shape[0] == whole[0]))
    };
    node.op().multiplies_matrices()
        && (node.op() == Op::Matmul || graph[node.operands[0]].ty == node.ty)
        && factors.clone().chain([node]).all(fits)
        && (node.symmetry.mirrors() || factors.any(|x| x.symmetry.mirrors()))
}
