//! Says which nodes must stay in order although neither is an operand of the other.
//!
//! - Effects keep their order among themselves, so a generator's stream of numbers is unchanged.
//! - A barrier, which may hide a collective, also keeps its place among the collectives, and none
//!   is in flight while it runs.
//! - A size that depends on data is used only after the effect that yields it.
//!
//! A write needs no edge. Its new value is a node of its own, and an input is overwritten only
//! after the last node has run.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;

use super::{Class, Graph, NodeId, Op};

/// The edges of a graph other than its operands. Each leads to an earlier node.
pub(crate) struct Order<'a> {
    graph: &'a Graph,
    earlier: Vec<Vec<NodeId>>,
    /// For each symbol that an effect yields, the effect after which it may be used.
    known_after: BTreeMap<&'a str, NodeId>,
}

impl Graph {
    pub fn order(&self) -> Order<'_> {
        let earlier = vec![vec![]; self.len()];
        let mut order = Order { graph: self, earlier, known_after: self.symbol_sources() };
        order.chain_effects();
        if !order.known_after.is_empty() {
            order.follow_symbols();
        }
        order
    }

    /// For each symbol that is not known from the start, the effect that yields it.
    pub fn symbol_sources(&self) -> BTreeMap<&str, NodeId> {
        let mut sources = BTreeMap::new();
        if !self.nodes().any(|(_, node)| node.operator.has_effect()) {
            return sources;
        }
        let given = self.inputs().flat_map(|(_, x)| x.symbols().into_iter().chain([&*x.name]));
        let mut seen: HashSet<&str> = given.collect();
        for (id, node) in self.nodes() {
            if node.op() == Op::Item {
                sources.entry(node.operator.symbol()).or_insert(id);
            }
            for symbol in node.symbols() {
                if seen.insert(symbol) && node.op() == Op::Call && node.operator.has_effect() {
                    sources.entry(symbol).or_insert(id);
                }
            }
        }
        sources
    }
}

impl Order<'_> {
    /// The nodes that must run before `id`, besides its operands. None is a view or a generator.
    pub fn before(&self, id: NodeId) -> &[NodeId] {
        &self.earlier[id.0]
    }

    /// The effect that a node with `symbol` in its sizes must follow.
    pub fn known_after(&self, symbol: &str) -> Option<NodeId> {
        self.known_after.get(symbol).copied()
    }

    fn chain_effects(&mut self) {
        let (mut effect, mut barrier, mut transfers) = (None, None, vec![]);
        for (id, node) in self.graph.nodes() {
            let earlier = &mut self.earlier[id.0];
            if node.operator.has_effect() {
                earlier.extend(effect.replace(id));
            }
            if node.operator.is_barrier() {
                earlier.append(&mut transfers);
                barrier = Some(id);
            } else if node.op().is(Class::Collective) || node.op() == Op::Wait {
                earlier.extend(barrier);
                transfers.push(id);
            }
        }
    }

    /// The host waits once for all the items that precede a use. So that it waits no more often in
    /// another order, a use of any of them follows the last.
    fn follow_symbols(&mut self) {
        let (graph, mut unread) = (self.graph, Vec::<NodeId>::new());
        for (id, node) in graph.nodes() {
            // A generator runs where it is used.
            let generators = node.operands.iter().map(|&operand| &graph[operand]);
            let generators = generators.filter(|operand| operand.op().is(Class::Generator));
            for symbol in generators.chain([node]).flat_map(|node| node.symbols()).unique() {
                if let Some(&last) = unread.last()
                    && self.known_after(symbol).is_some_and(|source| unread.contains(&source))
                {
                    let read = unread.drain(..).map(|item| (graph[item].operator.symbol(), last));
                    self.known_after.extend(read);
                }
                let source = self.known_after(symbol).filter(|&source| source < id);
                self.earlier[id.0].extend(source);
            }
            unread.extend((node.op() == Op::Item).then_some(id));
        }
    }
}
