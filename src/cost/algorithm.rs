//! The ways in which NCCL can run a collective, of which it takes the fastest. Knows nothing of
//! operators or measurements.
//!
//! Each way takes the latency of its hops, the time its bytes need on the slowest link that they
//! cross, and some time to fill its pipeline.

use super::Cluster;
use super::cluster::{ByProtocol, Library, Link};
use super::collective::{Collective, Kind};

/// With its chunks sized well, a pipeline takes a multiple of sqrt(latency × transfer) to fill.
/// All the ranks of a ring start to send at once; a tree's must wait for their children.
const RING_FILL: f64 = 0.35;
const TREE_FILL: f64 = 1.0;

/// The share of a link that a tree sustains, since each rank both reduces and broadcasts.
const TREE_EFFICIENCY: f64 = 0.8;

/// How much longer LL's hops within a node take in a tree that also crosses the network.
const LL_SLOWDOWN: f64 = 1.8;

/// The messages that Simple posts for each step of a ring that crosses the network.
const SIMPLE_MESSAGES: f64 = 3.0;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub algorithm: &'static str,
    pub protocol: Option<Protocol>,
    pub time_us: f64,
}

impl Route {
    pub(super) fn plain(algorithm: &'static str, time_us: f64) -> Self {
        Self { algorithm, protocol: None, time_us }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    /// A flag beside every 4 bytes: no fence, half the bandwidth.
    Ll,
    /// A flag in every 128 bytes.
    Ll128,
    /// Plain data, and a fence after each chunk.
    Simple,
}

use Protocol::{Ll, Ll128, Simple};

impl Protocol {
    pub fn name(self) -> &'static str {
        match self {
            Ll => "LL",
            Ll128 => "LL128",
            Simple => "Simple",
        }
    }

    fn pick(self, figures: ByProtocol) -> Option<f64> {
        match self {
            Ll => Some(figures.ll),
            Ll128 => figures.ll128,
            Simple => Some(figures.simple),
        }
    }

    /// The time that `bytes` of payload need on `ports` of `link` together.
    fn transfer_us(self, bytes: f64, link: &Link, ports: f64) -> f64 {
        let raw = link.gb_per_s * ports;
        let gb_per_s = match self {
            Ll => link.ll_gb_per_s.min(raw / 2.0),
            Ll128 => raw * 0.92,
            Simple => raw,
        };
        bytes / (gb_per_s * 1e3)
    }

    fn route(self, algorithm: &'static str, latency: f64, transfer: f64, fill: f64) -> Route {
        // LL forwards each word as it arrives.
        let filling = if self == Ll { 0.0 } else { fill * (latency * transfer).sqrt() };
        Route { algorithm, protocol: Some(self), time_us: latency + transfer + filling }
    }
}

pub(super) fn fastest(cluster: &Cluster, collective: Collective, bytes: f64) -> Route {
    let Collective { kind, ranks, nodes } = collective;
    if ranks == 1 {
        return Route::plain("local", cluster.gpu.launch_us);
    }
    let kind = match (cluster.library, kind) {
        // gloo reduces the whole tensor on every rank, and then keeps a share of it.
        (Library::Gloo, Kind::ReduceScatter) => Kind::AllReduce,
        _ => kind,
    };
    let message = Message {
        cluster,
        kind,
        bytes,
        ranks: ranks as f64,
        nodes: nodes as f64,
        local_ranks: ranks.div_ceil(nodes) as f64,
        tree_depth: libm::log2(nodes as f64),
    };
    if kind == Kind::AllToAll {
        return message.exchange();
    }
    let rings = [Ll, Ll128, Simple].into_iter().filter_map(|protocol| message.ring(protocol));
    let trees = [Ll, Ll128, Simple].into_iter().filter_map(|protocol| message.tree(protocol));
    let routes = rings.chain(trees).chain(message.switched());
    routes.min_by(|a, b| a.time_us.total_cmp(&b.time_us)).expect("every cluster has a Simple ring")
}

struct Message<'a> {
    cluster: &'a Cluster,
    kind: Kind,
    /// Of the whole tensor.
    bytes: f64,
    ranks: f64,
    nodes: f64,
    /// The ranks in one node, each of which brings its share of the node's network ports.
    local_ranks: f64,
    tree_depth: f64,
}

impl Message<'_> {
    /// As many rings as there are ports, each of which visits a node's ranks and then leaves it.
    fn ring(&self, protocol: Protocol) -> Option<Route> {
        let Cluster { link, network, start_us, .. } = self.cluster;
        let mut hops = (self.ranks - 1.0) * protocol.pick(link.ring_hop_us)?;
        if self.nodes > 1.0 {
            // The ring moves in lockstep, so no step is quicker than the posting of a crossing.
            let messages = if protocol == Simple { SIMPLE_MESSAGES } else { 1.0 };
            let local_hop = protocol.pick(link.ring_hop_us)?.max(messages * network.message_us);
            hops = (self.ranks - self.nodes) * local_hop
                + (self.nodes - 1.0) * protocol.pick(network.ring_hop_us)?;
        }
        let latency = protocol.pick(*start_us)? + self.kind.passes() * hops;
        let sent = match self.kind {
            Kind::Broadcast => self.bytes,
            kind => kind.wire_bytes(self.bytes, self.ranks),
        };
        let transfer = self.within_us(protocol, sent).max(self.across_us(protocol, sent));
        Some(protocol.route("ring", latency, transfer, RING_FILL))
    }

    /// Up and down a chain within each node, and two binary trees between the nodes.
    fn tree(&self, protocol: Protocol) -> Option<Route> {
        let Cluster { link, start_us, .. } = self.cluster;
        if self.kind != Kind::AllReduce {
            return None;
        }
        let slowdown = if protocol == Ll && self.nodes > 1.0 { LL_SLOWDOWN } else { 1.0 };
        let chain = 2.0 * (self.local_ranks - 1.0) * protocol.pick(link.tree_hop_us)? * slowdown;
        let (hops, across) = self.tree_of_nodes(protocol)?;
        let within = self.within_us(protocol, 2.0 * self.bytes);
        let latency = protocol.pick(*start_us)? + chain + hops;
        Some(protocol.route("tree", latency, within.max(across) / TREE_EFFICIENCY, TREE_FILL))
    }

    /// The switch reduces within each node, and two binary trees between the nodes.
    fn switched(&self) -> Option<Route> {
        let switch = self.cluster.switch?;
        if self.kind != Kind::AllReduce || self.local_ranks <= 2.0 {
            return None;
        }
        // A rank's tensor is read once, and then it multicasts its share of the sum.
        let within = self.bytes * (1.0 + 1.0 / self.local_ranks) / (switch.gb_per_s * 1e3);
        let (hops, across) = self.tree_of_nodes(Simple)?;
        let algorithm = if self.nodes > 1.0 { "NVLS tree" } else { "NVLS" };
        Some(Simple.route(algorithm, switch.latency_us + hops, within.max(across), TREE_FILL))
    }

    /// A message to every other rank, which leaves by the sender's own port.
    fn exchange(&self) -> Route {
        let Cluster { link, network, start_us, .. } = self.cluster;
        let (near, far) = (self.local_ranks - 1.0, self.ranks - self.local_ranks);
        let crossing = if far > 0.0 { network.ring_hop_us.simple } else { 0.0 };
        let latency = start_us.simple + near * link.message_us + far * network.message_us;
        let share = self.bytes / self.ranks;
        let within = Simple.transfer_us(near * share, link, 1.0);
        let across = Simple.transfer_us(far * share, network, 1.0);
        Simple.route("direct", latency + crossing, within.max(across), RING_FILL)
    }

    /// The latency and the transfer time of an all_reduce between the nodes.
    fn tree_of_nodes(&self, protocol: Protocol) -> Option<(f64, f64)> {
        if self.nodes == 1.0 {
            return Some((0.0, 0.0));
        }
        // Each tree carries half of the tensor. A node is a leaf of one and, if there are more
        // than two nodes, has a parent and two children in the other.
        let halves = if self.nodes > 2.0 { 4.0 } else { 2.0 };
        let hops = 2.0 * self.tree_depth * protocol.pick(self.cluster.network.tree_hop_us)?;
        Some((hops, self.across_us(protocol, halves * self.bytes / 2.0)))
    }

    fn within_us(&self, protocol: Protocol, bytes_of_a_rank: f64) -> f64 {
        let bytes = if self.local_ranks > 1.0 { bytes_of_a_rank } else { 0.0 };
        protocol.transfer_us(bytes, &self.cluster.link, 1.0)
    }

    fn across_us(&self, protocol: Protocol, bytes_of_a_node: f64) -> f64 {
        let bytes = if self.nodes > 1.0 { bytes_of_a_node } else { 0.0 };
        protocol.transfer_us(bytes, &self.cluster.network, self.local_ranks)
    }
}
