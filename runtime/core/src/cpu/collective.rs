//! Runs collectives on the host: every rank publishes its input, and reads what it needs.

use super::arithmetic;
use super::memory::Memory;
use crate::dtype::{Word, specialized};
use crate::plan::{BadSplits, Binary, Collective, CollectiveKind, Combine, Reduce, Splits};
use crate::{DType, Number, Peers, Result};

pub(super) fn run(
    step: &str,
    collective: &Collective,
    memory: &mut Memory,
    peers: &mut dyn Peers,
) -> Result<()> {
    let Collective { members, kind, input, out, .. } = collective;
    let own = collective.position(peers.rank()).expect("a valid plan's rank is in its groups");
    if let CollectiveKind::AllToAllOnDevice(splits) = kind {
        return exchange_rows(step, collective, splits, own, memory, peers);
    }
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
        CollectiveKind::AllToAllOnDevice(_) => unreachable!("it has returned"),
        CollectiveKind::AllReduce(how) => combine(*how, dtype, &parts, out),
        CollectiveKind::ReduceScatter(how) => {
            parts.iter_mut().for_each(|part| *part = &part[own * out.len()..][..out.len()]);
            combine(*how, dtype, &parts, out);
        }
    }
    Ok(())
}

/// Each rank checks its split table against its rows, and then publishes both.
fn exchange_rows(
    step: &str,
    Collective { members, input, out, .. }: &Collective,
    Splits { send, receive, padded }: &Splits,
    own: usize,
    memory: &mut Memory,
    peers: &mut dyn Peers,
) -> Result<()> {
    let table =
        |bytes: &[u8]| Vec::from_iter(bytes.as_chunks().0.iter().map(|&n| i64::from_le_bytes(n)));
    let (rows, capacity) = (input.shape[0], out.shape[0]);
    let take = |left: usize, &count: &i64| left.checked_sub(count.try_into().ok()?);
    if !table(memory.bytes(send))
        .iter()
        .try_fold(rows, take)
        .is_some_and(|left| left == 0 || *padded)
    {
        return Err(BadSplits::Unfit { rank: peers.rank(), rows }.at(step));
    }
    let all = peers.share([memory.bytes(send), memory.bytes(input)].concat())?;

    let row_bytes = input.shape[1..].iter().product::<usize>() * input.dtype.size();
    let (mut parts, mut arrived) = (Vec::new(), 0);
    for (&rank, expected) in members.iter().zip(table(memory.bytes(receive))) {
        let (theirs, rows) = all[rank].split_at(members.len() * size_of::<i64>());
        let theirs = table(theirs);
        let (before, sent) = (theirs[..own].iter().sum::<i64>(), theirs[own]);
        if sent != expected {
            return Err(BadSplits::Disagree { rank, sent, expected }.at(step));
        }
        parts.push(&rows[before as usize * row_bytes..][..sent as usize * row_bytes]);
        arrived += sent;
    }
    if arrived as usize > capacity {
        return Err(BadSplits::Overflow { rows: arrived, capacity }.at(step));
    }
    memory.bytes_mut(out).fill(0);
    concatenate(&parts, memory.bytes_mut(out));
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
