//! E-nodes, and the facts that each e-class keeps.

use std::collections::BTreeSet;

use egg::{Analysis, DidMerge, Id, Language};
use itertools::Itertools;

use rustc_hash::FxHashSet;

use super::Step;
use super::frontier::Frontier;
use crate::dsl::{Facts, Values};
use crate::ir::{Attr, Group, NodeId, Op, Operator, Replication, Symmetry, Type};

pub(super) type EGraph = egg::EGraph<ENode, FactAnalysis>;

/// Ordered by structure alone, so that the order of a class's nodes is the same in every process.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct ENode {
    pub operator: Operator,
    pub children: Vec<Id>,
}

impl Language for ENode {
    type Discriminant = Op;

    fn discriminant(&self) -> Op {
        self.operator.op()
    }

    fn matches(&self, other: &Self) -> bool {
        self.operator == other.operator && self.children.len() == other.children.len()
    }

    fn children(&self) -> &[Id] {
        &self.children
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.children
    }
}

#[derive(Debug)]
pub(super) struct ClassFacts {
    pub ty: Type,
    pub replication: Replication,
    /// As of the last [refresh](super::symmetry::refresh). A base is the id of a class.
    pub symmetry: Symmetry<NodeId>,
    pub literal: Option<Attr>,
    /// The least over its forms, as they were when they came.
    pub rounds: usize,
    /// The least over its forms too.
    pub least_width: usize,
    /// How often the facts above have changed.
    pub revision: u32,
    /// The earliest node of the input that this value is, or that was being rewritten when it arose.
    pub origin: NodeId,
}

/// What one saturation records besides the e-graph itself.
pub(super) struct FactAnalysis {
    world: Group,
    nodes: Group,
    pub node_limit: usize,
    /// Whether a limit dropped matches that were found.
    pub cut_short: bool,
    /// The origin that new classes get.
    pub origin: NodeId,
    /// The classes that changed since the iteration began.
    pub touched: Vec<Id>,
    /// The classes from this id on were added in this iteration.
    pub first_new: Id,
    pub frontier: Frontier,
    /// The fingerprints of the matches that were tried.
    pub tried: FxHashSet<u64>,
    /// Every union that a rule made. egg's proofs refer to them by index.
    pub steps: Vec<Step>,
    pub fired: BTreeSet<String>,
}

impl FactAnalysis {
    pub fn new(world_size: usize, ranks_per_node: usize, node_limit: usize) -> Self {
        Self {
            world: Group::world(world_size),
            nodes: Group::runs(world_size, ranks_per_node),
            node_limit,
            cut_short: false,
            origin: NodeId(0),
            touched: vec![],
            first_new: Id::from(0),
            frontier: Frontier::default(),
            tried: FxHashSet::default(),
            steps: vec![],
            fired: BTreeSet::new(),
        }
    }
}

impl Analysis<ENode> for FactAnalysis {
    type Data = ClassFacts;

    fn make(egraph: &mut EGraph, node: &ENode, _: Id) -> ClassFacts {
        let operands = node.children.iter().map(|&child| &egraph[child].data).collect_vec();
        let ty = node.operator.result_type(&operands.iter().map(|facts| &facts.ty).collect_vec());
        let ty = ty.expect("a node is typed before it is added, and equal values have equal types");
        let facts = node.children.iter().map(|&child| egraph.facts(child)).collect_vec();
        ClassFacts {
            least_width: Facts::least_width_after(node.operator.op(), &ty, &facts),
            ty,
            replication: Replication::of(
                &node.operator,
                operands.iter().map(|facts| &facts.replication),
            ),
            symmetry: Symmetry::Unknown,
            literal: node.operator.literal().cloned(),
            rounds: Facts::rounds_after(node.operator.op(), operands.iter().map(|f| f.rounds)),
            revision: 0,
            origin: egraph.analysis.origin,
        }
    }

    fn remake(egraph: &mut EGraph, node: &ENode, id: Id) -> ClassFacts {
        let ClassFacts { origin, rounds, least_width, .. } = egraph[id].data;
        ClassFacts { origin, rounds, least_width, ..Self::make(egraph, node, id) }
    }

    /// Replication that is proved of one form of a value holds for all its forms.
    fn merge(&mut self, kept: &mut ClassFacts, other: ClassFacts) -> DidMerge {
        let joined = kept.replication.join(&other.replication);
        let changed = DidMerge(joined != kept.replication, joined != other.replication);
        let learns = other.rounds < kept.rounds || other.least_width < kept.least_width;
        kept.revision += u32::from(changed.0 || learns);
        kept.least_width = kept.least_width.min(other.least_width);
        kept.replication = joined;
        kept.origin = kept.origin.min(other.origin);
        kept.rounds = kept.rounds.min(other.rounds);
        changed
    }

    fn modify(egraph: &mut EGraph, id: Id) {
        egraph.analysis.touched.push(id);
    }
}

impl Values for EGraph {
    type Id = Id;

    fn world(&self) -> Group {
        self.analysis.world.clone()
    }

    fn nodes(&self) -> Group {
        self.analysis.nodes.clone()
    }

    fn facts(&self, id: Id) -> Facts<'_> {
        let ClassFacts { ty, replication, symmetry, literal, rounds, least_width, .. } =
            &self[id].data;
        Facts {
            ty,
            replication,
            symmetry: *symmetry,
            literal: literal.as_ref(),
            rounds: *rounds,
            least_width: *least_width,
        }
    }

    fn definitions(&self, id: Id) -> impl Iterator<Item = (&Operator, &[Id])> {
        self[id].iter().map(|node| (&node.operator, node.children.as_slice()))
    }

    fn all(&self) -> impl Iterator<Item = Id> {
        self.classes().map(|class| class.id)
    }

    fn same(&self, a: Id, b: Id) -> bool {
        self.find(a) == self.find(b)
    }
}
