//! Finds the matmuls and collectives that gain from being cut. `chunk` cuts them.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::Goal;
use super::chunk::{Pipeline, Product, chunked};
use super::cut::{Cut, ProductCut, shared_dims};
use super::gain::gain_us;
use super::rebuild::constant_shape;
use crate::ir::{Graph, NodeId, Op};

const CHUNK_COUNTS: [i64; 3] = [2, 4, 8];

/// `graph` with every pair cut that would gain if nothing else could hide its collective. A gather
/// of a right factor is often a weight that can be fetched early, so it is also tried whole.
pub(super) fn chunkings(graph: &Graph, goal: &Goal) -> impl Iterator<Item = Graph> {
    let sites = Sites::new(graph, goal);
    let collectives = || graph.collectives().map(|(id, _)| id).filter(|&id| sites.is_even(id));
    let before = collectives().filter_map(|id| sites.before_products(id));
    let all = before.chain(collectives().filter_map(|id| sites.after_product(id))).collect_vec();
    let is_weight = |pipeline: &Pipeline| {
        graph[pipeline.collective].op() == Op::AllGather
            && pipeline.products.iter().any(Product::gets_right_factor)
    };
    let (weights, others): (Vec<_>, Vec<_>) = (0..all.len()).partition(|&at| is_weight(&all[at]));
    let choices = [apart(&all, &others), apart(&all, &[weights, others].concat())];
    let choices = choices.into_iter().filter(|chosen| !chosen.is_empty()).dedup();
    choices.map(move |chosen| chunked(graph, &chosen.iter().map(|&at| &all[at]).collect_vec()))
}

/// Of the pipelines at the indices `wanted`, those that share no node with an earlier one.
fn apart(pipelines: &[Pipeline], wanted: &[usize]) -> Vec<usize> {
    let (mut taken, mut chosen) = (BTreeSet::new(), vec![]);
    for &at in wanted {
        if pipelines[at].nodes().all(|id| !taken.contains(&id)) {
            taken.extend(pipelines[at].nodes());
            chosen.push(at);
        }
    }
    chosen
}

/// Finds the pairs, and the cut that suits each.
struct Sites<'a> {
    graph: &'a Graph,
    goal: &'a Goal<'a>,
    /// For each node, the node that it is up to reshapes and transposes.
    bases: Vec<NodeId>,
    /// For each base, how often it is used by anything but such a view.
    uses: Vec<usize>,
    /// For each base, the products that have it as one factor, and its place among their operands.
    factors: BTreeMap<NodeId, Vec<(NodeId, usize)>>,
}

impl<'a> Sites<'a> {
    fn new(graph: &'a Graph, goal: &'a Goal) -> Self {
        let (bases, uses, factors) = (vec![], vec![0; graph.len()], BTreeMap::new());
        let mut sites = Self { graph, goal, bases, uses, factors };
        for (id, node) in graph.nodes() {
            if matches!(node.op(), Op::Reshape | Op::Transpose) && sites.is_even(id) {
                sites.bases.push(sites.bases[node.operands[0].0]);
                continue;
            }
            sites.bases.push(id);
            node.operands.iter().for_each(|operand| sites.uses[sites.bases[operand.0].0] += 1);
            if sites.is_product(id) {
                let bases = node.operands.iter().map(|x| sites.bases[x.0]).collect_vec();
                let places = (bases.len() - 2..bases.len())
                    .filter(|_| bases[bases.len() - 2] != bases[bases.len() - 1]);
                places.for_each(|at| sites.factors.entry(bases[at]).or_default().push((id, at)));
            }
        }
        graph.results().for_each(|id| sites.uses[sites.bases[id.0].0] += 1);
        sites
    }

    /// Whether a node is free to be cut, and all its tensors have elements and constant shapes.
    fn is_even(&self, id: NodeId) -> bool {
        let node = &self.graph[id];
        let is_even = |&x: &NodeId| constant_shape(self.graph, x).is_some_and(|s| !s.contains(&0));
        node.pin.is_none()
            && !node.takes_epilogue()
            && node.operands.iter().chain([&id]).all(is_even)
    }

    fn is_product(&self, id: NodeId) -> bool {
        matches!(self.graph[id].op(), Op::Matmul | Op::Addmm) && self.is_even(id)
    }

    /// The views that lead from its base to `id`, in order.
    fn views(&self, id: NodeId) -> Vec<NodeId> {
        let chain = std::iter::successors(Some(id), |&id| self.graph[id].operands.first().copied());
        let mut views = chain.take_while(|&view| view != self.bases[id.0]).collect_vec();
        views.reverse();
        views
    }

    /// An all_gather or an all_to_all, with the products that have it as a factor.
    fn before_products(&self, collective: NodeId) -> Option<Pipeline> {
        let (graph, op) = (self.graph, self.graph[collective].op());
        let users =
            self.factors.get(&collective).filter(|_| matches!(op, Op::AllGather | Op::AllToAll))?;
        let users = users.iter().filter(|&&(id, place)| {
            let is_left = place + 2 == graph[id].operands.len();
            op == Op::AllToAll || is_left || self.contracts_gathered(collective, id, place)
        });
        let users = users.collect_vec();
        self.best(collective, |[_, received]| {
            users.iter().filter_map(|&&(id, place)| self.user(id, place, received)).collect()
        })
    }

    /// Whether the product `id` sums over the dimension that `gather` joins.
    fn contracts_gathered(&self, gather: NodeId, id: NodeId, place: usize) -> bool {
        let cuts = Cut::of_collective(self.graph, gather, self.graph[gather].operator.dim(), 2);
        let product = cuts.and_then(|[_, received]| self.user(id, place, received));
        product.is_some_and(|product| product.cut.result.is_none())
    }

    /// The product `id`, if the base of its operand at `place` has this `cut`.
    fn user(&self, id: NodeId, place: usize, mut cut: Cut) -> Option<Product> {
        let views = self.views(self.graph[id].operands[place]).into_iter().map(|view| {
            cut = cut.after_view(self.graph, view)?;
            Some((view, cut))
        });
        let views = views.collect::<Option<_>>()?;
        let cut = ProductCut::of_factor(self.graph, id, place, cut);
        Some(Product { id, cut, place: Some(place), views })
    }

    /// A reduction or an all_to_all, with the product that has no other use.
    fn after_product(&self, collective: NodeId) -> Option<Pipeline> {
        let (graph, node) = (self.graph, &self.graph[collective]);
        let id = self.bases[node.operands[0].0];
        if node.op() == Op::AllGather || !self.is_product(id) || self.uses[id.0] > 1 {
            return None;
        }
        let maker = |mut cut: Cut| {
            let mut views = vec![];
            for view in self.views(node.operands[0]).into_iter().rev() {
                views.insert(0, (view, cut));
                cut = cut.before_view(graph, view)?;
            }
            Some(Product { id, cut: ProductCut::of_result(graph, id, cut), place: None, views })
        };
        self.best(collective, |[sent, _]| Vec::from_iter(maker(sent)))
    }

    /// The pipeline that gains the most, given the `products` that can follow a collective's cuts.
    fn best(
        &self,
        collective: NodeId,
        products: impl Fn([Cut; 2]) -> Vec<Product>,
    ) -> Option<Pipeline> {
        let (graph, node) = (self.graph, &self.graph[collective]);
        shared_dims(&node.operator)?;
        let ways = (0..node.ty.shape().len()).cartesian_product(CHUNK_COUNTS);
        let gains = ways.filter_map(|(dim, chunks)| {
            let cuts = Cut::of_collective(graph, collective, dim, chunks)?;
            let mut products = products(cuts);
            products.retain(|product| !(self.goal.has_own_lengths && product.fixes_lengths()));
            products.first()?;
            let users = products.iter().filter(|product| product.place.is_some()).count();
            let pipeline = Pipeline { collective, cuts, products };
            let is_used_whole = self.uses[collective.0] > users;
            Some((gain_us(graph, self.goal.cluster, &pipeline, is_used_whole)?, pipeline))
        });
        let (gain_us, pipeline) = gains.max_by(|a, b| a.0.total_cmp(&b.0))?;
        (gain_us > 0.0).then_some(pipeline)
    }
}
