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
        for view in step.work.reads().into_iter().chain(step.work.writes()) {
            last_use[view.buffer.0] = index;
        }
    }
    inputs.iter().chain(&*outputs).for_each(|(_, view)| last_use[view.buffer.0] = FOREVER);

    // A collective holds its memory until it is awaited.
    let mut held = last_use.clone();
    let collectives = steps.iter().filter(|step| matches!(step.work, Work::Collective(_)));
    for (step, done) in collectives.zip(completions) {
        for view in step.work.reads().into_iter().chain(step.work.writes()) {
            held[view.buffer.0] = held[view.buffer.0].max(done);
        }
    }

    // In one kernel, the last step of an epilogue may be done with a row before the first starts on another.
    for (index, step) in steps.iter().enumerate() {
        let end = index + step.epilogue();
        let views = |step: &'_ Step| {
            [step.work.reads(), step.work.writes()]
                .concat()
                .iter()
                .map(|view| view.buffer.0)
                .collect::<Vec<_>>()
        };
        steps[index..=end]
            .iter()
            .flat_map(views)
            .for_each(|buffer| held[buffer] = held[buffer].max(end));
    }

    let mut arena = Arena::default();
    let mut sent = vec![false; buffers.len()];
    let mut starts = vec![None; buffers.len()];
    for (_, view) in &*inputs {
        starts[view.buffer.0] = Some(arena.claim(buffers[view.buffer.0].len(), FOREVER));
    }
    for (index, step) in steps.iter().enumerate() {
        arena.live.retain(|_, claim| claim.last_use >= index);
        // An all_reduce overwrites an operand that nothing else needs, and no other collective may still hold.
        if let Work::Collective(Collective {
            kind: CollectiveKind::AllReduce(_),
            input,
            out,
            peer_kernel: None,
            ..
        }) = &step.work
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
        let used = step.work.writes().into_iter().chain(step.work.reads());
        for buffer in used.map(|view| view.buffer.0) {
            starts[buffer].get_or_insert_with(|| arena.claim(buffers[buffer].len(), held[buffer]));
        }
    }
    for (buffer, start) in buffers.iter_mut().zip(starts) {
        let start = start.unwrap_or(0);
        *buffer = start..start.saturating_add(buffer.len());
    }
}

#[derive(Default)]
struct Arena {
    /// By where they start.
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
