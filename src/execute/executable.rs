//! Runs a graph as it stands, on tensors that are already in memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use commsat_runtime::plan::Plan;
use commsat_runtime::{self as runtime, Backend, Cpu, Number, Peers, Tensor, Tensors, on_threads};
use itertools::Itertools;

use super::launch::fingerprint;
use crate::diagnostic::{Error, Result};
use crate::ir::{Graph, Int, Node, Stage, Stages, Symbols};
use crate::lower::{self, Lowering};

/// A graph that has been found runnable.
pub(crate) struct Executable<'a> {
    graph: &'a Graph,
    /// `None` if sizes depend on data, so that the graph is lowered in stages as it runs.
    lowering: Option<Lowering<'a>>,
}

/// What one rank produced, and what that took.
#[derive(Default)]
pub(crate) struct Ran {
    /// `out0`, `out1`, ..., and each update under its input's name.
    pub outputs: Tensors,
    pub collectives: BTreeMap<&'static str, usize>,
    pub host_syncs: usize,
    /// The memory that the largest stage needs.
    pub arena_bytes: usize,
}

impl<'a> Executable<'a> {
    /// Refuses, by name, a node that no back end can run.
    pub fn new(graph: &'a Graph) -> Result<Self> {
        let lowering = lower::is_static(graph)?.then(|| Lowering::new(graph));
        Ok(Self { graph, lowering })
    }

    /// Runs all ranks on CPU threads. `inputs` holds each rank's tensors by name; stored inputs may
    /// be left out.
    pub fn run_on_cpu(&self, inputs: &[Tensors]) -> runtime::Result<Vec<Ran>> {
        on_threads(self.graph.world_size(), |peers| {
            let mut inputs = inputs[peers.rank()].clone();
            self.complete(peers.rank(), &mut inputs)?;
            self.run(&mut Cpu::default(), inputs, 1, peers)
        })
    }

    /// The whole of a rank's work, if its sizes are known ahead of the run.
    pub fn plan(&self, rank: usize) -> runtime::Result<Plan> {
        let why = "the graph's sizes depend on data, so it has no plan until it runs";
        let plan = self.lowering.as_ref().map(|lowering| lowering.plan(rank));
        plan.ok_or_else(|| runtime::Error::Input(why.into()))
    }

    /// Runs one rank `steps` times on its complete inputs, each time with those that the last updated.
    pub fn run(
        &self,
        backend: &mut dyn Backend,
        mut inputs: Tensors,
        steps: usize,
        peers: &mut dyn Peers,
    ) -> runtime::Result<Ran> {
        self.check_replicas(&inputs, peers)?;
        let mut ran = Ran::default();
        if let Some(lowering) = &self.lowering {
            let plan = Plan { repeats: steps - 1, ..lowering.plan(peers.rank()) };
            return ran.add(backend, &plan, &inputs, peers).map(|()| ran);
        }
        for _ in 0..steps {
            for update in &self.graph.updates {
                inputs.extend(ran.outputs.remove_entry(&*self.graph[update.input].name));
            }
            ran = self.run_in_stages(backend, &inputs, peers)?;
        }
        Ok(ran)
    }

    /// Every rank learns every rank's sizes, so that tables that disagree fail before they are used.
    fn run_in_stages(
        &self,
        backend: &mut dyn Backend,
        inputs: &Tensors,
        peers: &mut dyn Peers,
    ) -> runtime::Result<Ran> {
        let (mut stages, mut ran) = (Stages::new(self.graph), Ran::default());
        stages.symbols = shared(self.input_sizes(inputs), peers)?;
        while let Some(stage) = stages.next() {
            // All ranks meet the same error, which names those at fault.
            let stage = stage.map_err(|why| runtime::Error::Failed(why).on_rank(0))?;
            ran.add(backend, &stage_plan(&stage, peers.rank()), inputs, peers)?;
            if !stage.reads.is_empty() {
                let read =
                    |symbol: Arc<str>| match ran.outputs[&read_name(&symbol)].numbers().next() {
                        Some(Number::Int(number)) => (symbol, number),
                        _ => unreachable!("an item is whole"),
                    };
                stages.symbols.extend(shared(stage.reads.into_iter().map(read).collect(), peers)?);
                ran.host_syncs += 1;
            }
        }
        Ok(ran)
    }

    /// The symbols that stand alone in the inputs' shapes, with their values on this rank.
    fn input_sizes(&self, inputs: &Tensors) -> Vec<(Arc<str>, i64)> {
        let sizes = self.graph.inputs().flat_map(|(_, node)| {
            node.ty.shape().iter().zip(inputs.get(&*node.name).map_or(&[][..], Tensor::shape))
        });
        let named = sizes.filter_map(|(size, &given)| Some((size.as_symbol()?, given as i64)));
        named.unique_by(|&(symbol, _)| symbol).map(|(symbol, size)| (symbol.into(), size)).collect()
    }

    /// Adds to a rank's inputs the values that came with the graph, and refuses those that are unfit.
    pub fn complete(&self, rank: usize, inputs: &mut Tensors) -> runtime::Result<()> {
        self.add_stored(rank, inputs)?;
        self.graph.inputs().try_for_each(|(_, node)| check_input(node, rank, inputs))
    }

    pub fn add_stored(&self, rank: usize, inputs: &mut Tensors) -> runtime::Result<()> {
        for (_, node) in self.graph.inputs() {
            if !inputs.contains_key(&*node.name)
                && let Some(ranks) = self.graph.stored.get(&*node.name)
                && let Some(shape) = node.ty.tensor().and_then(|tensor| tensor.shape_at(rank))
            {
                let tensor = Tensor::new(lower::dtype(&node.ty), shape, ranks[rank].to_vec())?;
                inputs.insert(node.name.to_string(), tensor);
            }
        }
        Ok(())
    }

    /// Rewrites rely on inputs declared replicated, so a false declaration would give wrong numbers.
    fn check_replicas(&self, inputs: &Tensors, peers: &mut dyn Peers) -> runtime::Result<()> {
        let declared = self.graph.inputs().filter(|(_, node)| node.operator.replicated().is_some());
        let declared = Vec::from_iter(declared.map(|(_, node)| node));
        let digests = declared.iter().map(|node| fingerprint(inputs.get(&*node.name)));
        let all = peers.share(digests.flat_map(u64::to_le_bytes).collect())?;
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

impl Ran {
    fn add(
        &mut self,
        backend: &mut dyn Backend,
        plan: &Plan,
        inputs: &Tensors,
        peers: &mut dyn Peers,
    ) -> runtime::Result<()> {
        let outcome = backend.run(plan, inputs, peers)?;
        self.host_syncs += outcome.host_syncs;
        for (kind, count) in outcome.collectives {
            *self.collectives.entry(kind).or_default() += count;
        }
        self.arena_bytes = self.arena_bytes.max(plan.arena_bytes());
        self.outputs = outcome.outputs;
        Ok(())
    }
}

fn stage_plan(Stage { graph, reads, keeps, inherits }: &Stage, rank: usize) -> Plan {
    let mut plan = Lowering::new(graph).plan(rank);
    let names = reads.iter().map(|symbol| read_name(symbol));
    let names = names.chain(keeps.iter().map(|name| kept_name(name)));
    plan.outputs.iter_mut().zip(names).for_each(|(output, name)| output.0 = name);
    plan.kept = keeps.iter().chain(inherits).map(|name| kept_name(name)).collect();
    for (name, _) in plan.inputs.iter_mut().filter(|(name, _)| plan.kept.contains(&kept_name(name)))
    {
        *name = kept_name(name);
    }
    plan
}

/// Values that pass between stages get names with a space, which no input or result can have.
fn read_name(symbol: &str) -> String {
    format!("symbol {symbol}")
}

fn kept_name(node: &str) -> String {
    format!("value {node}")
}

/// Each symbol's values on all ranks, from those on this one.
fn shared(own: Vec<(Arc<str>, i64)>, peers: &mut dyn Peers) -> runtime::Result<Symbols> {
    let all = peers.share(own.iter().flat_map(|(_, value)| value.to_le_bytes()).collect())?;
    let values =
        |index| Int::per_rank(all.iter().map(|m| i64::from_le_bytes(m.as_chunks().0[index])));
    Ok(own.into_iter().enumerate().map(|(index, (symbol, _))| (symbol, values(index))).collect())
}

fn check_input(node: &Node, rank: usize, inputs: &Tensors) -> runtime::Result<()> {
    let (name, dtype) = (&*node.name, lower::dtype(&node.ty));
    let sizes = node.ty.shape().iter().map(|size| size.at(rank).map_or(size.clone(), Int::Const));
    let wanted = format!("{dtype}[{}]", sizes.clone().format(", "));
    let fits = |shape: &[usize]| {
        sizes.len() == shape.len()
            && sizes.clone().zip(shape).all(|(size, &given)| !size.differs_from(&given.into()))
    };
    Err(runtime::Error::Input(match inputs.get(name) {
        Some(given) if given.dtype() == dtype && fits(given.shape()) => return Ok(()),
        Some(given) => {
            format!("input `{name}` must be {wanted}, but is {}{:?}", given.dtype(), given.shape())
        }
        None => format!("input `{name}` ({wanted}) is missing"),
    }))
}

impl From<runtime::Error> for Error {
    fn from(error: runtime::Error) -> Self {
        Self::new(error.to_string())
    }
}
