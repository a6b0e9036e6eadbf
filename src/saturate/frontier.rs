//! Finds the few classes at which a rule can match anew.

use std::collections::BTreeMap;

use egg::Id;

use super::language::EGraph;
use crate::dsl::{Rule, Term};
use crate::ir::Op;

/// A bit for each operator.
type Ops = u128;

const _: () = assert!(Op::ALL.len() <= Ops::BITS as usize);

fn ops(all: impl Iterator<Item = Op>) -> Ops {
    all.fold(0, |set, op| set | 1 << op as usize)
}

/// The top of a rule's first root.
pub(super) struct Outline {
    root: Ops,
    /// For each operand that is an application, what it can be.
    operands: Vec<Ops>,
    /// How far below the root its deepest variable is.
    pub reach: usize,
    /// Whether the rule's other roots, if any, are parts of it.
    pub holds_all_roots: bool,
}

impl Outline {
    pub fn of(rule: &Rule) -> Self {
        let heads = |term: &Term| match term {
            Term::Apply(applied) => {
                Some(ops(Op::ALL.iter().copied().filter(|&op| rule.admits(&applied.head, op))))
            }
            _ => None,
        };
        let root = &rule.left[0];
        Self {
            holds_all_roots: (0..rule.left.len()).all(|root| rule.is_in_first_root(root)),
            root: heads(root).unwrap_or(0),
            operands: operands(root).iter().filter_map(heads).collect(),
            reach: depth(root),
        }
    }
}

fn operands(pattern: &Term) -> &[Term] {
    if let Term::Apply(applied) = pattern { &applied.operands } else { &[] }
}

fn depth(pattern: &Term) -> usize {
    let below = operands(pattern).iter().map(depth).max().unwrap_or(0);
    below + usize::from(matches!(pattern, Term::Apply(_)))
}

/// The classes near a change, in order.
#[derive(Default)]
pub(super) struct Frontier(Vec<Near>);

struct Near {
    class: Id,
    /// How far above the change it is.
    distance: usize,
    ops: Ops,
    /// For each of its nodes, the operator and those that its operands can be.
    nodes: Vec<(Ops, Ops)>,
}

impl Frontier {
    pub fn around(egraph: &EGraph, touched: Vec<Id>, reach: usize) -> Self {
        let (mut distances, mut level) = (BTreeMap::new(), touched);
        for distance in 0..=reach {
            let mut above = vec![];
            for class in level.into_iter().map(|id| egraph.find(id)) {
                distances.entry(class).or_insert_with(|| {
                    above.extend(egraph[class].parents());
                    distance
                });
            }
            level = above;
        }
        let within = |class: Id| egraph[class].iter().map(|node| node.operator.op());
        let near = distances.into_iter().map(|(class, distance)| {
            let nodes = egraph[class].iter().map(|node| {
                let below = node.children.iter().flat_map(|&child| within(child));
                (ops([node.operator.op()].into_iter()), ops(below))
            });
            Near { class, distance, ops: ops(within(class)), nodes: nodes.collect() }
        });
        Self(near.collect())
    }

    pub fn candidates(&self, outline: &Outline) -> impl Iterator<Item = Id> {
        let fits = |&(op, below): &(Ops, Ops)| {
            op & outline.root != 0 && outline.operands.iter().all(|wanted| wanted & below != 0)
        };
        let near = self.0.iter().filter(move |near| {
            near.distance <= outline.reach
                && near.ops & outline.root != 0
                && near.nodes.iter().any(fits)
        });
        near.map(|near| near.class)
    }
}
