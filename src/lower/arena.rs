//! Gives each buffer its place in the arena, reusing the memory of those that are dead.

use std::collections::BTreeMap;

use commsat_runtime::plan::{ALIGNMENT, Collective, CollectiveKind, Plan, Step, Work};

const FOREVER: usize = usize::MAX;

/// Moves the plan's buffers, which all start at 0, so that those live together lie apart.
pub(super) fn place(plan: &mut Plan) {
    let completions = plan.completions();
    let Plan { buffers, inputs, outputs, steps, .. } = plan;
    let mut last_use = vec![0; buffers.len()];
    for (index, step) in steps.iter().enumerate() {
        buffers_of(step).for_each(|buffer| last_use[buffer] = index);
    }
    inputs.iter().chain(&*outputs).for_each(|(_, view)| last_use[view.buffer.0] = FOREVER);

    // A collective holds its memory until it is awaited.
    let mut held = last_use.clone();
    let collectives = steps.iter().filter(|step| matches!(step.work, Work::Collective(_)));
    for (step, done) in collectives.zip(completions) {
        buffers_of(step).for_each(|buffer| held[buffer] = held[buffer].max(done));
    }

    // A fused kernel can finish one row before it starts another, so all the buffers of its steps
    // are in use until its end.
    for (index, step) in steps.iter().enumerate() {
        let end = index + step.epilogue();
        for buffer in steps[index..=end].iter().flat_map(buffers_of) {
            held[buffer] = held[buffer].max(end);
        }
    }

    let mut arena = Arena::default();
    let mut sent = vec![false; buffers.len()];
    let mut starts = vec![None; buffers.len()];
    for (_, view) in &*inputs {
        starts[view.buffer.0] = Some(arena.claim(buffers[view.buffer.0].len(), FOREVER));
    }
    for (index, step) in steps.iter().enumerate() {
        arena.live.retain(|_, claim| claim.last_use >= index);
        // An all_reduce runs in place if no later step and no earlier collective uses its operand.
        if let Work::Collective(Collective { kind, input, out, peer_kernel: None, .. }) = &step.work
            && let CollectiveKind::AllReduce(_) = kind
            && let (from, to) = (input.buffer.0, out.buffer.0)
            && last_use[from] == index
            && !sent[from]
            && buffers[from] == buffers[to]
            && !input.is_empty()
            && let Some(claim) = starts[from].and_then(|start| arena.live.get_mut(&start))
        {
            claim.last_use = held[to];
            starts[to] = starts[from];
        }
        if let Work::Collective(_) = &step.work {
            step.work.reads().iter().for_each(|view| sent[view.buffer.0] = true);
        }
        // A buffer that holds nothing but padding is read without having been written.
        for buffer in buffers_of(step) {
            starts[buffer].get_or_insert_with(|| arena.claim(buffers[buffer].len(), held[buffer]));
        }
    }
    for (buffer, start) in buffers.iter_mut().zip(starts) {
        let start = start.unwrap_or(0);
        *buffer = start..start.saturating_add(buffer.len());
    }
}

fn buffers_of(step: &Step) -> impl Iterator<Item = usize> {
    step.work.writes().into_iter().chain(step.work.reads()).map(|view| view.buffer.0)
}

#[derive(Default)]
struct Arena {
    /// The ranges that are in use, keyed by their first byte.
    live: BTreeMap<usize, Claim>,
}

struct Claim {
    end: usize,
    last_use: usize,
}

impl Arena {
    /// Takes the tightest gap that is large enough, or else extends the arena.
    fn claim(&mut self, bytes: usize, last_use: usize) -> usize {
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        let mut end = 0;
        let gaps =
            self.live.iter().map(|(&start, claim)| std::mem::replace(&mut end, claim.end)..start);
        let tightest = gaps.filter(|gap| gap.len() >= bytes).min_by_key(|gap| gap.len());
        let start = tightest.map_or(end, |gap| gap.start);
        if bytes > 0 {
            self.live.insert(start, Claim { end: start.saturating_add(bytes), last_use });
        }
        start
    }
}
