//! A plain copy of the e-graph for extraction, and the graph that a selection from it makes.

use std::collections::HashMap;

use egg::Id;
use itertools::Itertools;

use super::Saturated;
use super::language::ENode;
use crate::dsl::{Facts, Values};
use crate::extract::{Choice, Cost, Problem, Selection};
use crate::ir::{Graph, NodeId, Op, Operator, Type};

/// The e-graph with its classes numbered as in [`Self::problem`].
pub(crate) struct Choices<'a> {
    saturated: &'a Saturated,
    input: &'a Graph,
    classes: Vec<Id>,
    /// For each node of the input, its class.
    pub class_of: Vec<usize>,
    pub problem: Problem,
    /// The input itself.
    pub start: Selection,
}

/// A graph equal to the input. It has only the inputs that it uses.
#[derive(Clone, Debug)]
pub(crate) struct Chosen {
    pub graph: Graph,
    /// For each node, where it came from.
    pub origins: Vec<Origin>,
}

impl Chosen {
    pub fn unchanged(graph: &Graph) -> Self {
        let origins = graph.nodes().map(|(id, _)| Origin { node: id, same_value: true, place: id });
        Self { graph: graph.clone(), origins: origins.collect() }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin {
    /// The node of the input that has the same value, or else the one that it was made for.
    pub node: NodeId,
    pub same_value: bool,
    /// The node of the input in whose place it runs. These never decrease.
    pub place: NodeId,
}

impl Saturated {
    /// `price` is given an operator, its operands' types and the facts that it proves of its result.
    pub fn choices<'a>(
        &'a self,
        input: &'a Graph,
        price: impl Fn(&Operator, &[&Type], Facts) -> Cost,
    ) -> Choices<'a> {
        let egraph = &self.egraph;
        let classes = egraph.classes().map(|class| class.id).sorted().collect_vec();
        let number = |id: Id| self.number_among(&classes, id);
        let choice = |class: Id, node: &ENode| {
            let operands = node.children.iter().map(|&child| &egraph[child].data.ty).collect_vec();
            let symmetry = super::symmetry::of(egraph, class, node);
            Choice {
                children: node.children.iter().map(|&child| number(child)).unique().collect(),
                // One more than the input's own nodes get below, so that a tie changes nothing.
                cost: price(&node.operator, &operands, Facts { symmetry, ..egraph.facts(class) })
                    + 1,
                // A call with several results pays, as a collective does, only if its users share it.
                pivotal: node.operator.communicates()
                    || matches!(egraph[class].data.ty, Type::Tuple(_)),
            }
        };
        let options = classes
            .iter()
            .map(|&class| egraph[class].iter().map(|node| choice(class, node)).collect());
        let mut problem = Problem {
            classes: options.collect(),
            roots: self.outputs.iter().map(|&id| number(id)).collect(),
        };

        let class_of = self.originals.iter().map(|&id| number(id)).collect_vec();
        let mut start: Selection = vec![None; classes.len()];
        // The first of two equal nodes uses only earlier classes, which keeps the start acyclic.
        for (id, node) in input.nodes().unique_by(|(id, _)| class_of[id.0]) {
            let (class, operands) =
                (class_of[id.0], node.operands.iter().map(|operand| class_of[operand.0]));
            start[class] = egraph[classes[class]].iter().position(|other| {
                other.operator == node.operator
                    && other.children.iter().map(|&child| number(child)).eq(operands.clone())
            });
            start[class].into_iter().for_each(|own| problem.classes[class][own].cost -= 1);
        }
        Choices { saturated: self, input, classes, class_of, problem, start }
    }

    /// Where the class of `id` stands among all `classes`, which are sorted.
    fn number_among(&self, classes: &[Id], id: Id) -> usize {
        classes.binary_search(&self.egraph.find(id)).expect("every class is listed")
    }
}

impl Choices<'_> {
    /// The operator of each choice of `class`.
    pub fn operators(&self, class: usize) -> impl Iterator<Item = &Operator> {
        self.saturated.egraph[self.classes[class]].iter().map(|node| &node.operator)
    }

    /// The graph that `selection` stands for, as nearly in the input's order as it can be.
    pub fn build(&self, selection: &Selection) -> Chosen {
        let first_node: HashMap<usize, NodeId> =
            self.input.nodes().rev().map(|(id, _)| (self.class_of[id.0], id)).collect();
        let mut chosen = Chosen { graph: Graph::new(self.input.world_size()), origins: vec![] };
        let mut built = vec![None; self.classes.len()];
        for (class, pick, place) in self.in_order(selection) {
            let eclass = &self.saturated.egraph[self.classes[class]];
            let ENode { operator, children } = &eclass.nodes[pick];
            let operand = |&child: &Id| built[self.saturated.number_among(&self.classes, child)];
            let operands = children.iter().map(operand).collect::<Option<_>>();
            let operands = operands.expect("a class comes after its children");
            let name = if operator.op() == Op::Input { operator.input_name() } else { "" };
            built[class] = Some(chosen.graph.add_typed(
                name,
                operator.clone(),
                operands,
                eclass.data.ty.clone(),
            ));
            let same = first_node.get(&class).copied();
            let node = same.unwrap_or(eclass.data.origin);
            chosen.origins.push(Origin { node, same_value: same.is_some(), place });
        }
        chosen.graph.outputs = self.problem.roots.iter().filter_map(|&root| built[root]).collect();
        chosen
    }

    /// Each class of `selection` after its children, with its choice and the first node of the
    /// input that needs it.
    fn in_order(&self, selection: &Selection) -> Vec<(usize, usize, NodeId)> {
        let (mut order, mut is_listed) = (vec![], vec![false; self.classes.len()]);
        for (place, _) in self.input.nodes() {
            let own = self.class_of[place.0];
            let mut pending = Vec::from_iter(selection[own].and(Some(own)));
            while let Some(&class) = pending.last().filter(|&&class| !is_listed[class]) {
                let pick = selection[class].expect("a selection is closed");
                let children = &self.problem.classes[class][pick].children;
                if let Some(&child) = children.iter().find(|&&child| !is_listed[child]) {
                    pending.push(child);
                    continue;
                }
                is_listed[class] = true;
                order.push((class, pick, place));
                pending.pop();
            }
        }
        order
    }
}
