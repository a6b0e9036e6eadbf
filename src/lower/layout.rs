//! Chooses how each value lies in memory, so that transposes stay free.
//!
//! The choice must not depend on the rank: the members of a collective have to agree on it, and
//! replicated values must be summed in one order everywhere.

use std::cmp::Reverse;
use std::ops::Index;

use commsat_runtime::plan::{BufferId, View};

use super::{Task, vocabulary};
use crate::ir::{Class, CollectiveOp, Graph, Int, Launch, Node, NodeId, Op};

/// A value's dimensions, outermost first.
pub(super) type Order = Vec<usize>;

pub(super) struct Layouts {
    orders: Vec<Order>,
    /// An element's bytes, or 0 if it is not stored. A kernel takes its widest operand's layout.
    weights: Vec<usize>,
}

impl Index<NodeId> for Layouts {
    type Output = [usize];

    fn index(&self, id: NodeId) -> &[usize] {
        &self.orders[id.0]
    }
}

impl Layouts {
    pub fn choose(graph: &Graph, tasks: &[Task]) -> Self {
        let orders = graph.nodes().map(|(_, node)| row_major(node)).collect();
        let weights = graph.nodes().map(|(_, node)| vocabulary::dtype(&node.ty).size()).collect();
        let mut layouts = Self { orders, weights };
        let mut is_result = vec![false; graph.len()];
        graph.results().for_each(|id| is_result[id.0] = true);
        for task in tasks {
            match task {
                Task::Passive(id) => layouts.passive(graph, *id),
                Task::EndEpilogue { .. } => {}
                Task::Launch(launch) => {
                    let order = layouts.launched(graph, launch);
                    // Graph results must be row-major. Only a kernel can write them so directly.
                    for &id in &launch.writes {
                        let op = graph[id].op();
                        if !is_result[id.0] || op.is(Class::Collective) || op == Op::Wait {
                            layouts.orders[id.0] = order.clone();
                        }
                    }
                }
            }
        }
        layouts
    }

    fn passive(&mut self, graph: &Graph, id: NodeId) {
        let node = &graph[id];
        if node.op().is(Class::Generator) || node.op() == Op::Expand {
            self.weights[id.0] = 0;
        } else if let Some(&operand) = node.operands.first() {
            self.weights[id.0] = self.weights[operand.0];
            self.orders[id.0] = match node.op() {
                Op::Transpose => {
                    let new_dim = inverse(&node.operator.perm());
                    self[operand].iter().map(|&dim| new_dim[dim]).collect()
                }
                Op::Reshape => reshaped(&graph[operand], &self[operand], node),
                _ => self[operand].to_vec(),
            };
        }
    }

    fn launched(&self, graph: &Graph, launch: &Launch) -> Order {
        use CollectiveOp::*;
        let node = &graph[launch.nodes[0]];
        let (operator, first) = (&node.operator, node.operands[0]);
        match node.op() {
            op if op.is(Class::Pointwise) => {
                let whole =
                    launch.reads.iter().filter(|&&id| graph[id].ty.shape() == node.ty.shape());
                self.heaviest(whole).unwrap_or_else(|| row_major(node))
            }
            Op::Concat => self.heaviest(&node.operands).unwrap_or_else(|| row_major(node)),
            Op::Matmul | Op::Addmm => self.product(graph, node),
            op if let Some(op) = op.collective() => match op {
                AllGather | ReduceScatter => outermost(operator.dim(), &self[first]),
                AllToAll => outermost(operator.concat_dim(), &self[first]),
                AllToAllV | AllToAllVDev => outermost(0, &self[first]),
                // The kernel's epilogue works on whole rows.
                AllReduce if operator.shots() > 0 => row_major(node),
                AllReduce | Broadcast | Permute => self[first].to_vec(),
            },
            _ => self[first].to_vec(),
        }
    }

    fn heaviest<'a>(&self, candidates: impl IntoIterator<Item = &'a NodeId>) -> Option<Order> {
        let stored = candidates.into_iter().filter(|id| self.weights[id.0] > 0);
        stored.min_by_key(|id| Reverse(self.weights[id.0])).map(|&id| self[id].to_vec())
    }

    /// A product lies as its first operand of the same size does: the addend, if there is one.
    /// An iteration such as `x = a * x + b @ x` then keeps one layout throughout.
    fn product(&self, graph: &Graph, node: &Node) -> Order {
        let matrix = |node: &Node| node.ty.shape().last_chunk::<2>().cloned();
        let alike = |id: &&NodeId| self.weights[id.0] > 0 && matrix(&graph[**id]) == matrix(node);
        let column_major = node.operands.iter().find(alike).is_some_and(|&id| {
            let place = inverse(&self[id]);
            place[place.len() - 1] < place[place.len() - 2]
        });
        let mut order = row_major(node);
        if let (true, Some(last_two)) = (column_major, order.last_chunk_mut::<2>()) {
            last_two.reverse();
        }
        order
    }
}

fn row_major(node: &Node) -> Order {
    (0..node.ty.shape().len()).collect()
}

pub(super) fn outermost(dim: usize, order: &[usize]) -> Order {
    [dim].into_iter().chain(order.iter().copied().filter(|&other| other != dim)).collect()
}

fn inverse(permutation: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; permutation.len()];
    permutation.iter().enumerate().for_each(|(index, &value)| inverse[value] = index);
    inverse
}

/// The order that a reshape leaves if it is a view on the first rank, and row-major if it copies.
fn reshaped(from: &Node, order: &[usize], to: &Node) -> Order {
    let view =
        View::dense(BufferId(0), vocabulary::dtype(&from.ty), &vocabulary::shape(from, 0), order);
    let mut new_order = row_major(to);
    if let Some(view) = view.reshape(&vocabulary::shape(to, 0)) {
        new_order
            .sort_by_key(|&dim| (to.ty.shape()[dim] != Int::Const(1), Reverse(view.strides[dim])));
    }
    new_order
}
