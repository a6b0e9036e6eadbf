//! The record in which kernels leave the first fault of a run, as `Fault` in `prelude.cu` writes it.

use commsat_runtime::Error;
use commsat_runtime::plan::{BadSplits, Plan, Work};

/// A record holds the step (from 1), the kind, three numbers and a flag for a barrier time-out.
pub(crate) const BYTES: usize = 6 * size_of::<i64>();

/// Returns the error that `record` describes, if any.
pub(crate) fn read(record: &[u8], plan: &Plan) -> Option<Error> {
    let [step, kind, a, b, c] =
        std::array::from_fn(|i| i64::from_le_bytes(record.as_chunks().0[i]));
    let step = &plan.steps[(step as usize).checked_sub(1)?];
    let (name, rank) = (&step.name, || match &step.work {
        Work::Collective(collective) => collective.members[a as usize],
        _ => unreachable!("only a collective has peers"),
    });
    Some(match kind {
        0 => Error::index_out_of_range(name, a, b as usize),
        1 => Error::Failed(format!("`{name}`: rank {} did not arrive (see --timeout)", rank())),
        2 => BadSplits::Unfit { rank: rank(), rows: b as usize }.at(name),
        3 => BadSplits::Disagree { rank: rank(), sent: b, expected: c }.at(name),
        _ => BadSplits::Overflow { rows: a, capacity: b as usize }.at(name),
    })
}
