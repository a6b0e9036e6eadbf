//! An all_to_all whose sizes the host reads from the GPU, since NCCL takes no others.

use std::ops::Range;

use crate::api::nccl::{Call, CallKind};

/// What is known of such an exchange before the run.
#[derive(Debug)]
pub(crate) struct UnsizedCall {
    /// Holds each member's table of how many rows it sends to each.
    pub tables: Range<usize>,
    pub ranks: usize,
    /// Of this rank among the members.
    pub position: usize,
    pub row_bytes: usize,
    /// The first byte and the number of rows, which is the same on all members.
    pub input: (usize, usize),
    pub out: (usize, usize),
}

impl UnsizedCall {
    /// `None` if any member would reach outside a tensor, which a kernel reports. All members see
    /// the same tables, so all make the call or none does.
    pub(crate) fn sized(&self, tables: &[u8]) -> Option<Call> {
        let Self {
            ranks, position, row_bytes, input: (input, height), out: (out, capacity), ..
        } = *self;
        let counts = tables.as_chunks().0.iter().map(|&word| i64::from_le_bytes(word).try_into());
        let counts: Vec<usize> = counts.collect::<Result<_, _>>().ok()?;
        let count = |from: usize, to: usize| counts[from * ranks + to];
        let sent = |from| (0..ranks).map(|to| count(from, to)).fold(0, usize::saturating_add);
        let received = |to| (0..ranks).map(|from| count(from, to)).fold(0, usize::saturating_add);
        if (0..ranks).any(|member| sent(member) > height || received(member) > capacity) {
            return None;
        }
        let bytes = |peer| (count(position, peer) * row_bytes, count(peer, position) * row_bytes);
        Some(Call {
            kind: CallKind::AllToAll((0..ranks).map(bytes).collect()),
            input: input..input + sent(position) * row_bytes,
            out: out..out + received(position) * row_bytes,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The call of the second of two ranks, which send up to 3 rows of 10 bytes and take up to 4.
    fn sized(tables: [i64; 4]) -> Option<Call> {
        let (input, out) = ((100, 3), (200, 4));
        let call = UnsizedCall { tables: 0..32, ranks: 2, position: 1, row_bytes: 10, input, out };
        call.sized(tables.map(i64::to_le_bytes).as_flattened())
    }

    #[test]
    fn only_the_rows_that_a_peer_is_due_travel() {
        let kind = CallKind::AllToAll(vec![(20, 30), (10, 10)]);
        assert_eq!(sized([0, 3, 2, 1]), Some(Call { kind, input: 100..130, out: 200..240 }));
    }

    #[test]
    fn nothing_travels_if_any_rank_has_bad_splits() {
        for tables in [[-1, 3, 1, 1], [2, 2, 1, 1], [3, 0, 2, 1], [i64::MAX; 4]] {
            assert_eq!(sized(tables), None, "{tables:?}");
        }
    }
}
