//! A place where a rule applies, with both of its sides.

use itertools::Itertools;

use super::apply::least_replicated;
use super::draft::draft;
use super::work::{self, Work};
use crate::dsl::{Floats, Match, Rule, RuleSet, Term};
use crate::ir::{Attr, Class, Exactness, Graph, Group, Int, Node, NodeId, Op, ReduceOp, Type};
use crate::verify::rounding::is_inexact;
use crate::verify::{Generator, Probe, Recipe};

/// A probe for up to this many ranks may also divide them among the axes of a mesh.
const LONGEST_MESH: usize = 256;

/// Why a draw gave no instance that tests the rule, from the earliest obstacle to the latest.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Obstacle {
    IllTyped(String),
    NoMatch,
    /// The guard with this index failed.
    Guard(usize),
    Unfit(String),
    Trivial,
    TooLarge,
}

impl Obstacle {
    /// How far the draw got.
    pub fn stage(&self) -> Self {
        match self {
            Self::IllTyped(_) => Self::IllTyped(String::new()),
            Self::Unfit(_) => Self::Unfit(String::new()),
            other => other.clone(),
        }
    }
}

#[derive(Clone)]
pub(super) struct Instance {
    /// Both sides, with every node as an output, and a user's operators as calls.
    pub whole: Graph,
    pub found: Match<NodeId>,
    /// The graph lists the left side's nodes first. This is the index of the right side's first.
    pub first_right: usize,
    /// Both sides together and each alone, with a user's operators replaced by their definitions.
    pub expanded: Graph,
    pub left: Graph,
    pub right: Graph,
    /// The rule's, or 0.
    pub tolerance: f64,
    /// The work of evaluating both sides once.
    pub weight: Work,
    /// What `nodes` stands for, if the rule names it.
    pub machines: Option<Group>,
    pub recipe: Recipe,
}

impl Instance {
    /// `generator` follows `recipe`. Both sides together may weigh up to `heaviest`.
    pub fn draw(
        set: &RuleSet,
        rule: &Rule,
        (recipe, generator): (&Recipe, &mut Generator),
        heaviest: Work,
    ) -> Result<Self, Obstacle> {
        let machines = rule.subterms().contains(&&Term::Nodes).then(|| generator.machines());
        let placed = machines.is_some().then(|| placed(rule, &machines));
        let rule = placed.as_ref().unwrap_or(rule);
        let draft = draft(rule, generator).map_err(Obstacle::IllTyped)?;
        let (mut whole, found, roots) = least_replicated(rule, &draft, generator)?;
        let first_right = whole.outputs.len();
        whole.outputs = whole.nodes().map(|(id, _)| value_for(&whole, id)).collect();
        let expanded = set.expand_operators(&whole);
        let expanded = expanded.map_err(|why| Obstacle::IllTyped(why.0[0].message.clone()))?;
        let weight = work::to_evaluate(&expanded);
        if weight > heaviest {
            return Err(Obstacle::TooLarge);
        }
        let side = |roots: &[NodeId]| {
            let mut side = expanded.clone();
            side.outputs = roots.iter().map(|root| expanded.outputs[root.0]).collect();
            side
        };
        let (left, right) = (side(&found.roots), side(&roots));
        let tolerance = rule.tolerance.unwrap_or(0.0);
        let recipe = recipe.clone();
        Ok(Self {
            whole,
            found,
            first_right,
            expanded,
            left,
            right,
            tolerance,
            weight,
            machines,
            recipe,
        })
    }

    pub fn is_probed(&self) -> bool {
        !self.recipe.probes.is_empty()
    }

    /// Whether the draw made use of `probe`.
    pub fn shows(&self, probe: Probe) -> bool {
        let mut shapes = self.whole.nodes().map(|(_, node)| node.ty.shape());
        match probe {
            Probe::Size(least) => shapes.flatten().any(|size| largest(size) >= least),
            Probe::Dims(least) => shapes.any(|shape| shape.len() >= least),
            Probe::Ranks(least) if least > LONGEST_MESH => {
                let attrs = self.expanded.nodes().flat_map(|(_, node)| node.operator.attrs());
                attrs.filter_map(Attr::as_group).any(|x| largest(x.size()) >= least as i64)
            }
            Probe::Ranks(_) | Probe::Mesh | Probe::Number(_) | Probe::DType(_) => true,
        }
    }

    /// Whether some operator grows or levels off so fast that ordinary numbers can exhaust f64.
    pub fn exponentiates(&self) -> bool {
        use Op::*;
        self.expanded.nodes().any(|(_, node)| match node.op() {
            Exp | Exp2 | Expm1 | Sigmoid | Tanh | Erf | Pow | Prod => true,
            AllReduce | ReduceScatter => node.operator.reduce_op() == ReduceOp::Prod,
            op => op.attends(),
        })
    }

    /// Whether some operator rounds floats.
    pub fn rounds(&self) -> bool {
        self.expanded.nodes().any(|(_, node)| {
            let selects = node.op().is(Class::Collective)
                && is_inexact(node.op())
                && matches!(node.operator.reduce_op(), ReduceOp::Max | ReduceOp::Min);
            let is_whole = node.ty.tensor().is_some_and(|x| !x.dtype.is_float());
            node.op() != Op::Input && is_inexact(node.op()) && !selects && !is_whole
        })
    }

    pub fn floats(&self) -> Floats {
        Floats::among(self.whole.nodes().map(|(_, node)| &node.ty))
    }

    /// Whether the right side adds narrow floats across more ranks at once than the left side does.
    /// Such a sum rounds at each hop.
    pub fn adds_hops(&self) -> bool {
        let ring = |node: &Node| {
            let adds = node.op().is(Class::Collective)
                && node.op().info().exactness == Exactness::Accumulates
                && matches!(node.operator.reduce_op(), ReduceOp::Sum | ReduceOp::Avg)
                && node.ty.tensor().is_some_and(|x| x.dtype.is_narrow());
            adds.then(|| largest(node.operator.group().size()))
        };
        let rings = self.whole.nodes().map(|(_, node)| ring(node)).collect_vec();
        let (left, right) = rings.split_at(self.first_right);
        right.iter().flatten().max() > left.iter().flatten().max()
    }

    /// The right side without a last cast that stands for the rounding of the left side's root.
    pub fn right_before_rounding(&self) -> Graph {
        let mut right = self.right.clone();
        for (root, &original) in right.outputs.iter_mut().zip(&self.left.outputs) {
            let (node, original) = (&self.right[*root], &self.left[original]);
            let attends = original.operands.iter().any(|&id| self.left[id].op().attends());
            let rounds = attends || is_inexact(original.op());
            let is_float =
                |id: NodeId| self.right[id].ty.tensor().is_some_and(|x| x.dtype.is_float());
            if rounds && node.op() == Op::Cast && is_float(*root) && is_float(node.operands[0]) {
                *root = node.operands[0];
            }
        }
        right
    }

    pub fn has_empty_product(&self) -> bool {
        let mut products = self.expanded.nodes().filter(|(_, node)| node.op() == Op::Matmul);
        products.any(|(_, node)| largest_numel(&self.expanded[node.operands[0]]) == 0)
    }

    /// Whether the roots are empty, or a group has no two ranks together.
    pub fn is_trivial(&self) -> bool {
        let attrs = self.whole.nodes().flat_map(|(_, node)| node.operator.attrs());
        attrs.filter_map(Attr::as_group).any(|group| group.parts().len() == group.world_size())
            || self.found.roots.iter().all(|&root| largest_numel(&self.whole[root]) == 0)
    }
}

/// `rule` on a cluster with these `machines`.
fn placed(rule: &Rule, machines: &Option<Group>) -> Rule {
    let mut rule = rule.clone();
    let conditions = rule.guards.iter_mut().map(|guard| &mut guard.condition);
    for term in rule.left.iter_mut().chain(&mut rule.right).chain(conditions) {
        *term = on_machines(term, machines);
    }
    rule
}

pub(super) fn on_machines(term: &Term, machines: &Option<Group>) -> Term {
    let nodes = || machines.clone().map(|machines| Term::Constant(machines.into()));
    term.replaced(&|part| if *part == Term::Nodes { nodes() } else { None })
}

/// A call with several results has no value once it is expanded, so one of them stands for it.
fn value_for(graph: &Graph, id: NodeId) -> NodeId {
    let mut picks = graph.nodes().filter(|(_, x)| x.op() == Op::Get && x.operands == [id]);
    let is_tuple = matches!(graph[id].ty, Type::Tuple(_));
    is_tuple.then(|| picks.next()).flatten().map_or(id, |(pick, _)| pick)
}

/// The sum over the nodes of the most elements that a rank holds.
pub(super) fn elements(graph: &Graph) -> i64 {
    graph.nodes().map(|(_, node)| largest_numel(node)).fold(0, i64::saturating_add)
}

fn largest_numel(node: &Node) -> i64 {
    largest(&Int::product(node.ty.shape()))
}

fn largest(count: &Int) -> i64 {
    count.values().and_then(|counts| counts.iter().copied().max()).unwrap_or(i64::MAX)
}
