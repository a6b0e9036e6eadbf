//! Finds the symmetric e-classes. A merge can make two factors each other's transposes without
//! changing any of their facts, so this is a pass over all classes and no e-class analysis.

use egg::Id;
use itertools::Itertools;

use super::language::{EGraph, ENode};
use crate::dsl::Values;
use crate::ir::{NodeId, Symmetry};

/// Updates every class, and marks those that change as touched.
pub(super) fn refresh(egraph: &mut EGraph) {
    let classes = egraph.classes().map(|class| class.id).sorted().collect_vec();
    let before = classes.iter().map(|&id| std::mem::take(&mut egraph[id].data.symmetry));
    let before = before.collect_vec();
    let mut pending = classes.iter().rev().copied().collect_vec();
    while let Some(class) = pending.pop() {
        let known = egraph[class].data.symmetry;
        let forms = egraph[class].iter().map(|node| of(egraph, class, node));
        let best = forms.fold(known, |best, form| better(egraph, best, form));
        if best != known {
            egraph[class].data.symmetry = best;
            pending.extend(egraph[class].parents().map(|parent| egraph.find(parent)));
        }
    }
    for (class, before) in classes.into_iter().zip(before) {
        if egraph[class].data.symmetry != before {
            egraph[class].data.revision += 1;
            egraph.analysis.touched.push(class);
        }
    }
}

/// What this one form of `class` proves.
pub(super) fn of(egraph: &EGraph, class: Id, node: &ENode) -> Symmetry<NodeId> {
    let transposes = |a: Id, b: Id| match egraph.same(a, b) {
        true => egraph[a].data.symmetry.mirrors(),
        false => egraph[a]
            .iter()
            .any(|x| x.operator.transposes_each_matrix() && egraph.same(x.children[0], b)),
    };
    let is_gram = node.operator.op().multiplies_matrices()
        && matches!(node.children[..], [.., a, b] if transposes(a, b) || transposes(b, a));
    let operands = node.children.iter().map(|&x| (&egraph[x].data.ty, egraph[x].data.symmetry));
    let (ty, own) = (&egraph[class].data.ty, NodeId(class.into()));
    Symmetry::of(&node.operator, &operands.collect_vec(), ty, own, is_gram)
}

/// Of two bases, the earlier in the input has more polynomials to commute with.
fn better(egraph: &EGraph, a: Symmetry<NodeId>, b: Symmetry<NodeId>) -> Symmetry<NodeId> {
    match (a, b) {
        (Symmetry::Polynomial { base: first, .. }, Symmetry::Polynomial { base: second, .. }) => {
            let age = |base: &NodeId| (egraph[Id::from(base.0)].data.origin, *base);
            let base = std::cmp::min_by_key(first, second, age);
            Symmetry::Polynomial { base, mirrors: a.mirrors() || b.mirrors() }
        }
        (Symmetry::Unknown, _) | (Symmetry::Polynomial { .. }, Symmetry::Identity) => b,
        _ => a,
    }
}
