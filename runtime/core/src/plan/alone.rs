//! A rank's work without its peers, for timing compute apart from communication.

use super::{ALIGNMENT, BufferId, Collective, CollectiveKind, Kernel, Plan, Step, View, Work};

impl Plan {
    /// Returns the plan without communication, for timing only. Its results are meaningless.
    ///
    /// An in-place all_reduce does nothing. A fused one adds new inputs instead of its peers'
    /// buffers. Any other collective fills its output with copies of its input, because later steps
    /// would run unrealistically fast on zeros.
    pub fn without_collectives(&self) -> Self {
        let mut alone = Self { rank: 0, steps: vec![], ..self.clone() };
        let local = |step: &Step| match &step.work {
            Work::Collective(
                own @ Collective {
                    kind: CollectiveKind::AllReduce(_), input, out, peer_kernel, ..
                },
            ) if peer_kernel.is_some() || self.bytes_of(input) == self.bytes_of(out) => {
                let mut collective = Collective { members: vec![0], ..own.clone() };
                if let Some(peer_kernel) = &mut collective.peer_kernel {
                    let peers = 1..own.members.len();
                    peer_kernel.stand_ins = peers.map(|peer| alone.stand_in(peer, input)).collect();
                }
                vec![Step { name: step.name.clone(), work: Work::Collective(collective) }]
            }
            Work::Collective(Collective { input, out, .. }) => {
                let step = |kernel| Step { name: step.name.clone(), work: Work::Kernel(kernel) };
                tile(input, out).into_iter().map(step).collect()
            }
            Work::Wait(_) => vec![],
            _ => vec![step.clone()],
        };
        Self { steps: self.steps.iter().flat_map(local).collect(), ..alone }
    }

    /// Returns an input that replaces a peer's buffer. Collectives of the same type share it.
    fn stand_in(&mut self, peer: usize, like: &View) -> View {
        let name = format!("{}{:?} of peer {peer}", like.dtype, like.shape);
        if let Some((_, view)) = self.inputs.iter().find(|(known, _)| *known == name) {
            return view.clone();
        }
        let view = View::row_major(BufferId(self.buffers.len()), like.dtype, &like.shape);
        let start = self.arena_bytes().next_multiple_of(ALIGNMENT);
        self.buffers.push(start..start + view.len() * view.dtype.size());
        self.inputs.push((name, view.clone()));
        view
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
