//! Makes one launch of neighbouring steps that run the same kernel on different tensors, as an
//! optimizer's do. Each step becomes a row of the grid, with its own row of a table of arguments.

use commsat_runtime::plan::{Step, View};

use super::source::Source;
use super::{Builder, Launch};

/// The arguments of one launch are limited to 4 KiB.
const MAX_ARGUMENTS: usize = 500;
const MAX_ROWS: usize = 32;

impl Builder<'_> {
    /// Merges the last launch, which is all of the current step, into the one before it if it can.
    /// That one is all of the steps `earlier`.
    pub(super) fn join_launches(&mut self, earlier: &[Step]) -> bool {
        let current = &self.plan.steps[self.step];
        let is_apart = earlier.iter().all(|step| self.are_independent(step, current));
        let kernels = &self.program.kernels;
        let [.., Launch::Kernel(first), Launch::Kernel(last)] = &self.program.launches[..] else {
            return false;
        };
        let rows = MAX_ROWS.min(MAX_ARGUMENTS / last.arguments.len().max(1));
        let tabled = Source { rows: Some(rows), ..kernels[last.kernel].clone() };
        let is_alike = first.kernel == last.kernel || kernels[first.kernel] == tabled;
        if !(is_apart && is_alike && first.blocks == last.blocks && earlier.len() < rows) {
            return false;
        }
        let (kernel, launches) = (self.intern(tabled), &mut self.program.launches);
        let Some(Launch::Kernel(last)) = launches.pop() else { unreachable!("it has matched") };
        let Some(Launch::Kernel(first)) = launches.last_mut() else {
            unreachable!("it has matched")
        };
        first.arguments.extend(last.arguments);
        (first.kernel, first.table) = (kernel, Some([earlier.len() + 1, rows]));
        true
    }

    /// Steps that write one buffer write different parts of it.
    fn are_independent(&self, a: &Step, b: &Step) -> bool {
        let apart = |x: &View, y: &View| {
            let [x, y] = [x, y].map(|view| &self.buffers[view.buffer.0]);
            x.end <= y.start || y.end <= x.start
        };
        [(a, b), (b, a)].into_iter().all(|(writer, other)| {
            writer.work.writes().into_iter().all(|written| {
                other.work.reads().into_iter().all(|read| apart(written, read))
                    && other
                        .work
                        .writes()
                        .into_iter()
                        .all(|x| x.buffer == written.buffer || apart(written, x))
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use commsat_runtime::DType;
    use commsat_runtime::plan::{BufferId, Kernel, Plan, Work};

    use super::*;
    use crate::program::{Device, DeviceProgram, PeerAccess};

    /// How many launches it takes to copy these buffers, which lie at these multiples of their size.
    fn launches(places: &[usize], copies: &[[usize; 2]]) -> usize {
        let view = |buffer| View::row_major(BufferId(buffer), DType::U8, &[256]);
        let step = |&[from, to]: &[usize; 2]| Step {
            name: String::new(),
            work: Work::Kernel(Kernel::copy(&view(from), &view(to))),
        };
        let buffers = places.iter().map(|place| place * 256..(place + 1) * 256).collect();
        let plan = Plan { buffers, steps: copies.iter().map(step).collect(), ..Plan::default() };
        DeviceProgram::new(&plan, Device::H100, &PeerAccess::default()).launches.len()
    }

    #[test]
    fn like_steps_share_a_launch_unless_their_memory_overlaps() {
        assert_eq!(launches(&[0, 1, 2, 3, 4], &[[0, 1], [2, 3], [0, 4]]), 1);
        assert_eq!(launches(&[0, 1, 2], &[[0, 1], [1, 2]]), 2);
        assert_eq!(launches(&[0, 1, 2, 0], &[[0, 1], [2, 3]]), 2);
    }
}
