//! Collectives on the host: every rank shows its input, and takes what it needs from its group.

use super::arithmetic;
use super::memory::Memory;
use crate::dtype::{Word, specialized};
use crate::plan::{Binary, Collective, CollectiveKind, Combine, Reduce};
use crate::{DType, Number, Peers, Result};

pub(super) fn run(
    collective: &Collective,
    memory: &mut Memory,
    peers: &mut dyn Peers,
) -> Result<()> {
    let Collective { members, kind, input, out } = collective;
    let own = collective.position(peers.rank()).expect("a valid plan's rank is in its groups");
    let all = peers.share(memory.bytes(input).to_vec())?;
    let mut parts: Vec<&[u8]> = members.iter().map(|&rank| &all[rank][..]).collect();
    let (dtype, out) = (out.dtype, memory.bytes_mut(out));
    match kind {
        CollectiveKind::AllGather => concatenate(&parts, out),
        CollectiveKind::Broadcast { root } => out.copy_from_slice(parts[*root]),
        CollectiveKind::AllToAll { counts } => {
            for (part, sent) in parts.iter_mut().zip(counts) {
                let before: usize = sent[..own].iter().sum();
                *part = &part[before * dtype.size()..][..sent[own] * dtype.size()];
            }
            concatenate(&parts, out);
        }
        CollectiveKind::AllReduce(how) => combine(*how, dtype, &parts, out),
        CollectiveKind::ReduceScatter(how) => {
            parts.iter_mut().for_each(|part| *part = &part[own * out.len()..][..out.len()]);
            combine(*how, dtype, &parts, out);
        }
    }
    Ok(())
}

fn concatenate(parts: &[&[u8]], mut out: &mut [u8]) {
    for part in parts {
        let (filled, rest) = out.split_at_mut(part.len());
        filled.copy_from_slice(part);
        out = rest;
    }
}

/// Combines in 64 bits and in the group's order, so that every member gets the same bits.
fn combine(how: Combine, dtype: DType, parts: &[&[u8]], out: &mut [u8]) {
    let len = out.len() / dtype.size();
    let words = |part: &[u8]| -> Vec<Word> {
        specialized!(dtype, (0..len).map(|index| dtype.load(part, index)).collect())
    };
    let reduce = match how {
        Combine::Reduce(reduce) => reduce,
        Combine::Average => Reduce::Sum,
    };
    let mut totals = words(parts[0]);
    for part in &parts[1..] {
        arithmetic::binary(reduce.combiner(), dtype, &mut totals, &words(part));
    }
    if how == Combine::Average {
        let count = dtype.compute().word(Number::Int(parts.len() as i64));
        arithmetic::binary(Binary::Div, dtype, &mut totals, &vec![count; len]);
    }
    specialized!(dtype, {
        totals.iter().enumerate().for_each(|(index, &word)| dtype.store(out, index, word))
    })
}
