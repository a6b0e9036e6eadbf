//! Splits an extraction problem into pieces that can be solved independently.
//!
//! Every solution computes each root, so the choices above a root and below it are independent,
//! unless a cycle runs through the root.

use itertools::Itertools;
use petgraph::algo::kosaraju_scc;
use petgraph::graph::DiGraph;
use petgraph::unionfind::UnionFind;

use super::table::{Candidate, Node, Table};

/// Returns the forced part of the plan, and the pieces that still have a choice to make.
pub(super) fn split(table: &Table) -> (Candidate, Vec<Table>) {
    let count = table.class_count();
    let mut is_root = vec![false; count];
    table.roots.iter().for_each(|&root| is_root[root] = true);
    let cycle_of = cycles(table);
    let ties = |node: usize| {
        let (is_root, cycle_of, class) = (&is_root, &cycle_of, table.nodes[node].class);
        let children = table.children(node).iter().copied();
        children.filter(move |&child| !is_root[child] || cycle_of[child] == cycle_of[class])
    };
    let mut sets = UnionFind::new(count);
    for (node, &Node { class, .. }) in table.nodes.iter().enumerate() {
        ties(node).for_each(|child| _ = sets.union(class, child));
    }

    let piece_of = sets.into_labeling();
    let members = (0..count).sorted_by_key(|&class| piece_of[class]).collect_vec();
    let (mut settled, mut pieces, mut numbers) = (vec![], vec![], vec![0; count]);
    for classes in members.chunk_by(|&a, &b| piece_of[a] == piece_of[b]) {
        let nodes = classes.iter().flat_map(|&class| table.choices(class));
        if classes.iter().all(|&class| table.choices(class).len() == 1) {
            settled.extend(nodes);
            continue;
        }
        classes.iter().enumerate().for_each(|(number, &class)| numbers[class] = number);
        let rows = nodes.map(|node| {
            let class = numbers[table.nodes[node].class];
            let children = ties(node).map(|child| numbers[child]);
            (Node { class, ..table.nodes[node] }, table.names[node], children)
        });
        let roots = classes.iter().positions(|&class| is_root[class]).collect();
        pieces.push(Table::new(classes.len(), roots, rows));
    }
    (table.plan(settled), pieces)
}

/// Labels each class that has a child or a user with its strongly connected component.
fn cycles(table: &Table) -> Vec<usize> {
    let edges = table.nodes.iter().enumerate().flat_map(|(node, &Node { class, .. })| {
        table.children(node).iter().map(move |&child| (class, child))
    });
    let graph = DiGraph::<(), (), usize>::from_edges(edges);
    let mut cycle_of = vec![0; table.class_count()];
    for (number, cycle) in kosaraju_scc(&graph).into_iter().enumerate() {
        cycle.into_iter().for_each(|class| cycle_of[class.index()] = number);
    }
    cycle_of
}
