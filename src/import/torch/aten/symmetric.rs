//! The collectives of `torch.ops.symm_mem`, which keep their kind of kernel.

use super::Translator;
use super::collective::{launch_on, reduction};
use super::value::{Call, Stop, Translated, Value, supported};
use crate::ir::{Attr, NodeId, Op};

pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
    match call.name {
        "one_shot_all_reduce" | "two_shot_all_reduce" => {
            let [x, op, group] = call.bind(["input", "reduce_op", "group_name"])?;
            let (x, shots) = (t.read(&x)?, if call.name.starts_with("one") { 1i64 } else { 2 });
            let attrs = vec![reduction(&op, t.b.dtype(x)?)?, ("shots", shots.into())];
            let sum = launch_on(t, Op::AllReduce, &[x], attrs, &group)?;
            Ok(t.fresh(sum))
        }
        "nvshmem_all_to_all" => {
            let [x, out, group] = call.bind(["input", "out", "group_name"])?;
            let (x, shape) = (t.read(&x)?, t.type_of(&out)?.shape);
            let flat = t.b.flatten(x)?;
            let arrived = equal_shares(t, flat, &group)?;
            let arrived = t.b.reshape(arrived, &shape)?;
            write(t, &out, arrived)
        }
        "all_to_all_vdev" => uneven_shares(t, call).map(|()| Value::None),
        _ => Err(Stop::Unknown),
    }
}

fn equal_shares(t: &mut Translator, x: NodeId, group: &Value) -> Translated<NodeId> {
    let attrs = [("split_dim", 0i64), ("concat_dim", 0), ("shots", 1)];
    launch_on(t, Op::AllToAll, &[x], attrs.map(|(name, n)| (name, Attr::from(n))).into(), group)
}

/// The table's last two rows receive the splits and offsets of what arrives. The splits to send are
/// a vector of their own or, in the older form, the row before those.
fn uneven_shares(t: &mut Translator, call: &Call) -> Translated<()> {
    let names = ["input", "out", "in_splits", "out_splits_offsets", "group_name"];
    let [x, out, sent, table, group] = match call.bind(names)? {
        [x, out, table, group, Value::None] => [x, out, Value::None, table, group],
        all => all,
    };
    let send = if sent.is_none() {
        let table = t.read(&table)?;
        let first = t.b.slice(table, 0, &0i64.into(), &1i64.into())?;
        t.b.flatten(first)?
    } else {
        t.read(&sent)?
    };
    let (x, before) = (t.read(&x)?, t.read(&out)?);
    let (capacity, ranks) = (t.b.size(before, 0)?, t.b.size(send, 0)?);
    supported(ranks != 1i64.into() && capacity.is_static())?;
    let receive = equal_shares(t, send, &group)?;
    let attrs = vec![("capacity", capacity.clone().into()), ("padded", true.into())];
    let arrived = launch_on(t, Op::AllToAllVDev, &[x, send, receive], attrs, &group)?;

    // PyTorch leaves the rows after the last as they were.
    let (row, count) =
        (t.b.iota(&capacity, t.b.ndim(before) - 1)?, t.b.reduce(Op::Sum, receive, &[0])?);
    let is_new = t.b.binary(Op::Lt, row, count)?;
    let rows = t.b.add(Op::Where, &[is_new, arrived, before], &[])?;
    write(t, &out, rows)?;

    let ends = t.b.along(Op::Cumsum, &[receive], 0)?;
    let offsets = t.b.binary(Op::Sub, ends, receive)?;
    let rows = &[send, receive, offsets][usize::from(!sent.is_none())..];
    let joined = t.b.concat(rows, 0)?;
    let joined = t.b.reshape(joined, &[rows.len().into(), ranks])?;
    write(t, &table, joined).map(drop)
}

fn write(t: &mut Translator, target: &Value, value: NodeId) -> Translated<Value> {
    let value = t.fresh(value);
    t.store(target, &value)
}
