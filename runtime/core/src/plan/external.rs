//! Lets a plan use its caller's tensors in place, without copying them.

use std::collections::HashSet;

use super::{ALIGNMENT, BufferId, Plan, View};

/// Addresses from here on denote external buffers, one span each. No arena is this large.
pub const EXTERNAL_SPAN: usize = 1 << 44;

impl Plan {
    /// The inputs, and then the outputs.
    pub fn tensors(&self) -> impl Iterator<Item = &(String, View)> {
        self.inputs.iter().chain(&self.outputs)
    }

    /// The plan in which the n-th of its [tensors](Self::tensors), counted from 1, starts at n times
    /// [`EXTERNAL_SPAN`], and the arena is smaller by as much.
    ///
    /// A tensor stays where it is if it is only part of a buffer, shares one with an earlier tensor,
    /// or is read by other ranks' kernels, which can map nothing but the arena.
    pub fn with_external_buffers(&self) -> Self {
        let mapped = self.collectives().flat_map(|collective| collective.mapped());
        let mut settled: HashSet<BufferId> = mapped.map(|view| view.buffer).collect();
        let mut plan = self.clone();
        for (nth, (_, view)) in (1..).zip(self.tensors()) {
            let buffer = &self.buffers[view.buffer.0];
            if !view.is_empty() && self.bytes_of(view) == *buffer && settled.insert(view.buffer) {
                plan.buffers[view.buffer.0] =
                    nth * EXTERNAL_SPAN..nth * EXTERNAL_SPAN + buffer.len();
            }
        }
        plan.close_gaps();
        plan
    }

    fn close_gaps(&mut self) {
        let mut own = Vec::from_iter(self.buffers.iter_mut().filter(|b| b.start < EXTERNAL_SPAN));
        own.sort_by_key(|buffer| buffer.start);
        let (mut end, mut gaps) = (0, 0);
        for buffer in own {
            gaps += buffer.start.saturating_sub(end);
            end = buffer.end.next_multiple_of(ALIGNMENT).max(end);
            *buffer = buffer.start - gaps..buffer.end - gaps;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    #[test]
    fn whole_tensors_leave_the_arena() {
        let view = |buffer, len| View::row_major(BufferId(buffer), DType::U8, &[len]);
        let named = |views: &[View]| views.iter().map(|v| (String::new(), v.clone())).collect();
        let plan = Plan {
            buffers: vec![0..300, 512..520, 512..800, 1024..1100, 1280..1300],
            inputs: named(&[view(0, 300)]),
            outputs: named(&[view(0, 300), view(3, 76), view(4, 5)]),
            ..Plan::default()
        };
        let moved = plan.with_external_buffers();
        let external = |nth: usize, len| nth * EXTERNAL_SPAN..nth * EXTERNAL_SPAN + len;
        assert_eq!(moved.buffers, [external(1, 300), 0..8, 0..288, external(3, 76), 512..532]);
        assert_eq!(moved.arena_bytes(), 532);
    }
}
