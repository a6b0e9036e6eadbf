//! The CPU back end. It favours accuracy over speed, but works a block of elements at a time.

mod arithmetic;
mod collective;
mod kernel;
mod matmul;
mod memory;
mod rows;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use self::memory::Memory;
use crate::dtype::Word;
use crate::plan::{Plan, Work};
use crate::{Backend, DType, Error, Kept, Peers, Result, RunOutput, Tensors};

/// Runs a rank on the calling thread.
#[derive(Clone, Debug, Default)]
pub struct Cpu {
    kept: Kept<Vec<u8>>,
}

impl Backend for Cpu {
    fn run(&mut self, plan: &Plan, inputs: &Tensors, peers: &mut dyn Peers) -> Result<RunOutput> {
        let mut memory = self.load(plan, inputs, peers)?;
        let collectives = execute(plan, &mut memory, peers)?;
        for _ in 0..plan.repeats {
            let updates = plan.updates().map(|(from, to)| (memory.arena[from].to_vec(), to));
            for (bytes, to) in Vec::from_iter(updates) {
                memory.arena[to].copy_from_slice(&bytes);
            }
            execute(plan, &mut memory, peers)?;
        }
        let read = |place| Ok(Vec::from(&memory.arena[place]));
        self.kept.save(plan, read)?;
        RunOutput::new(plan, collectives, read)
    }

    fn time(
        &mut self,
        plan: &Plan,
        inputs: &Tensors,
        peers: &mut dyn Peers,
        runs: usize,
    ) -> Result<Vec<Duration>> {
        let mut memory = self.load(plan, inputs, peers)?;
        execute(plan, &mut memory, peers)?;
        let timed = |_| {
            peers.share(vec![])?;
            let start = Instant::now();
            execute(plan, &mut memory, peers).map(|_| start.elapsed())
        };
        (0..runs).map(timed).collect()
    }
}

impl Cpu {
    fn load<'a>(
        &mut self,
        plan: &'a Plan,
        inputs: &Tensors,
        peers: &mut dyn Peers,
    ) -> Result<Memory<'a>> {
        let tensors = plan.admit(inputs, peers)?;
        let mut memory = Memory::new(plan)?;
        for (place, tensor) in tensors {
            memory.arena[place].copy_from_slice(tensor.bytes());
        }
        self.kept.restore(plan, |bytes, place| {
            memory.arena[place].copy_from_slice(bytes);
            Ok(())
        })?;
        Ok(memory)
    }
}

/// Returns the collectives that were executed, counted by kind.
fn execute(
    plan: &Plan,
    memory: &mut Memory,
    peers: &mut dyn Peers,
) -> Result<BTreeMap<&'static str, usize>> {
    let (mut collectives, completions) = (BTreeMap::new(), plan.completions());
    let (mut launched, mut done) = (Vec::new(), 0);
    for (index, step) in plan.steps.iter().enumerate() {
        let bad_index = |bad: BadIndex| Error::index_out_of_range(&step.name, bad.index, bad.size);
        match &step.work {
            Work::Kernel(kernel) => kernel::run(kernel, memory).map_err(bad_index)?,
            Work::Matmul(matmul) => matmul::run(matmul, memory),
            Work::Cumsum { input, out } => rows::cumsum(input, out, memory),
            Work::Argsort { input, descending, out } => {
                rows::argsort(input, *descending, out, memory);
            }
            Work::Scatter(scatter) => rows::scatter(scatter, memory).map_err(bad_index)?,
            Work::Collective(collective) => {
                launched.push((&step.name, collective));
                *collectives.entry(collective.kind.name()).or_default() += 1;
            }
            Work::Wait(_) => {}
        }
        // Collectives run as late as allowed, so a missing wait gives a wrong result.
        let due = match step.work {
            Work::Wait(nth) => nth + 1,
            Work::Collective(_) if completions[launched.len() - 1] == index => launched.len(),
            _ => 0,
        };
        for (name, collective) in launched.iter().take(due).skip(done) {
            collective::run(name, collective, memory, peers)?;
        }
        done = done.max(due);
    }
    Ok(collectives)
}

struct BadIndex {
    index: i64,
    size: usize,
}

/// The position that `index` names in a dimension of `size`.
fn position(dtype: DType, index: Word, size: usize) -> std::result::Result<usize, BadIndex> {
    let index = if dtype == DType::U64 { index.min(i64::MAX as Word) } else { index } as i64;
    let wrapped = if index < 0 { index + size as i64 } else { index };
    usize::try_from(wrapped).ok().filter(|&at| at < size).ok_or(BadIndex { index, size })
}
