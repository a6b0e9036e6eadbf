//! Runs a graph as it stands, on tensors that are already in memory.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use commsat_runtime::plan::Plan;
use commsat_runtime::{self as runtime, Backend, Cpu, Outcome, Peers, Tensor, Tensors, on_threads};

use crate::diagnostic::{Error, Result};
use crate::ir::Graph;
use crate::lower::Lowering;

/// A graph that has been found runnable.
pub(crate) struct Executable<'a> {
    graph: &'a Graph,
    lowering: Lowering<'a>,
}

impl<'a> Executable<'a> {
    /// Refuses, by name, a node that no back end can run.
    pub fn new(graph: &'a Graph) -> Result<Self> {
        Ok(Self { graph, lowering: Lowering::new(graph)? })
    }

    /// Runs all ranks on CPU threads. `inputs` holds each rank's tensors by name; stored inputs may
    /// be left out. The outputs are `out0`, `out1`, ..., and each update under its input's name.
    pub fn run_on_cpu(&self, inputs: &[Tensors]) -> runtime::Result<Vec<Outcome>> {
        on_threads(self.graph.world_size(), |peers| {
            let (plan, mut inputs) = (self.plan(peers.rank()), inputs[peers.rank()].clone());
            self.add_stored(&plan, &mut inputs)?;
            self.check_replicas(&inputs, peers)?;
            Cpu.run(&plan, &inputs, peers)
        })
    }

    pub fn plan(&self, rank: usize) -> Plan {
        self.lowering.plan(rank)
    }

    /// Completes a rank's inputs with the values that came with the graph.
    pub fn add_stored(&self, plan: &Plan, inputs: &mut Tensors) -> runtime::Result<()> {
        for (name, view) in &plan.inputs {
            if let Some(ranks) = self.graph.stored.get(name).filter(|_| !inputs.contains_key(name))
            {
                let tensor =
                    Tensor::new(view.dtype, view.shape.clone(), ranks[plan.rank].to_vec())?;
                inputs.insert(name.clone(), tensor);
            }
        }
        Ok(())
    }

    /// Rewrites rely on inputs declared replicated, so a false declaration would give wrong numbers.
    pub fn check_replicas(&self, inputs: &Tensors, peers: &mut dyn Peers) -> runtime::Result<()> {
        let declared = self
            .graph
            .inputs()
            .filter(|(_, node)| node.operator.attr("replicated").as_group().is_some());
        let declared = Vec::from_iter(declared.map(|(_, node)| node));
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let digests =
            declared.iter().flat_map(|node| hasher.hash_one(inputs.get(&*node.name)).to_le_bytes());
        let all = peers.share(digests.collect())?;
        for (index, node) in declared.iter().enumerate() {
            let digest = |rank: usize| all[rank].as_chunks::<8>().0.get(index);
            let leader = |rank| node.replication.leader(rank);
            if let Some(rank) = (0..all.len()).find(|&rank| digest(rank) != digest(leader(rank))) {
                let (name, leader) = (&node.name, leader(rank));
                let why = format!(
                    "input `{name}` is declared replicated, but differs from that of rank {leader}"
                );
                return Err(runtime::Error::Input(why).on_rank(rank));
            }
        }
        Ok(())
    }
}

impl From<runtime::Error> for Error {
    fn from(error: runtime::Error) -> Self {
        Self::new(error.to_string())
    }
}
