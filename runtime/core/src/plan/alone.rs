//! A rank's work without its peers, for timing compute apart from communication.

use super::{Collective, CollectiveKind, Kernel, Plan, Step, View, Work};

impl Plan {
    /// The plan as the only rank of its job would time it. Its results mean nothing.
    ///
    /// An all_reduce in place is left with no peer, and so no work. Any other collective fills its
    /// output with copies of its input, since later steps would run faster on zeros.
    pub fn without_collectives(&self) -> Self {
        let local = |step: &Step| match &step.work {
            Work::Collective(
                own @ Collective { kind: CollectiveKind::AllReduce(_), input, out, .. },
            ) if self.bytes_of(input) == self.bytes_of(out) => {
                let work = Work::Collective(Collective { members: vec![0], ..own.clone() });
                vec![Step { name: step.name.clone(), work }]
            }
            Work::Collective(Collective { input, out, .. }) => {
                let step = |kernel| Step { name: step.name.clone(), work: Work::Kernel(kernel) };
                tile(input, out).into_iter().map(step).collect()
            }
            Work::Wait(_) => vec![],
            _ => vec![step.clone()],
        };
        Self { rank: 0, steps: self.steps.iter().flat_map(local).collect(), ..self.clone() }
    }
}

fn tile(input: &View, out: &View) -> Vec<Kernel> {
    let Some(whole) = out.len().checked_div(input.len()) else { return vec![] };
    let rows = |view: &View, skip: usize, shape: [usize; 2]| View {
        offset: view.offset + skip as isize,
        ..View::row_major(view.buffer, view.dtype, &shape)
    };
    [(0, whole, input.len()), (whole * input.len(), 1, out.len() % input.len())]
        .into_iter()
        .filter(|&(_, count, len)| count * len > 0)
        .map(|(skip, count, len)| {
            Kernel::copy(&rows(input, 0, [1, len]), &rows(out, skip, [count, len]))
        })
        .collect()
}
