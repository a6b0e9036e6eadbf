//! Functional collectives and their waits. Whether the ranks' calls meet is not judged here.

use std::sync::Arc;

use itertools::Itertools;

use super::Translator;
use super::memory::View;
use super::value::{Call, Outcome, Stop, Value, split_target, supported};
use crate::format::program::{Argument, Body};
use crate::ir::{Attr, DType, Group, Int, NodeId, Op, Operator, ReduceOp};

/// The groups whose sizes the calls in `body` tell, with those sizes.
pub(in crate::format) fn recorded_group_sizes(body: &Body) -> Vec<(Arc<str>, usize)> {
    let mut sizes = vec![];
    for statement in &body.statements {
        let (namespace, name, _) = split_target(&statement.target);
        match &*statement.arguments {
            _ if !namespace.starts_with("_c10d_functional") => statement.walk(&mut |argument| {
                if let Argument::Subgraph(inner) = argument {
                    sizes.extend(recorded_group_sizes(inner));
                }
            }),
            [.., Argument::Int(size), Argument::Text(group)] if !name.starts_with("broadcast") => {
                sizes.push((group.clone(), *size as usize));
            }
            [_, _, Argument::List(splits), Argument::Text(group)] => {
                sizes.push((group.clone(), splits.len()));
            }
            _ => {}
        }
    }
    sizes
}

pub(super) fn translate(t: &mut Translator, call: &Call) -> Outcome<Value> {
    // A collective is never pure on its own rank.
    collective(t, call)
        .map_err(|stop| if let Stop::Unsupported = stop { Stop::Unknown } else { stop })
}

fn collective(t: &mut Translator, call: &Call) -> Outcome<Value> {
    if let Some(name) = call.name.strip_suffix("_coalesced") {
        let tensors = call.arguments.first().ok_or(Stop::Unknown)?.items()?;
        let results = tensors.iter().enumerate().map(|(index, x)| {
            let arguments = [std::slice::from_ref(x), &call.arguments[1..]].concat();
            let result = collective(t, &Call { name, arguments, ..call.clone() });
            result.map_err(|stop| stop.midway(index))
        });
        return Ok(Value::List(results.try_collect()?));
    }
    let dim = ("dim", Attr::from(0i64));
    let result = match call.name {
        "wait_tensor" => {
            let [x] = call.bind(["tensor"])?;
            let value = t.memory.read(&mut t.b, x.tensor()?)?;
            t.b.wait(value);
            return t.view(&x, View::Same);
        }
        "_wrap_tensor_autograd" => return t.view(&call.bind(["input"])?[0], View::Same),
        "all_gather_into_tensor" | "all_gather_into_tensor_out" => {
            let [x, size, group] = call.bind(["input", "group_size", "group_name"])?;
            let x = t.read(&x)?;
            let x = if t.b.ndim(x) == 0 { t.b.flatten(x)? } else { x };
            launch(t, Op::AllGather, x, vec![dim], &group, &size)?
        }
        "all_reduce" => {
            let [x, op, group] = call.bind(["input", "reduce_op", "group_name"])?;
            let x = t.read(&x)?;
            launch(t, Op::AllReduce, x, vec![reduction(&op, t.b.dtype(x)?)?], &group, &Value::None)?
        }
        "reduce_scatter_tensor" | "reduce_scatter_tensor_out" => {
            let [x, op, size, group] =
                call.bind(["input", "reduce_op", "group_size", "group_name"])?;
            let x = t.read(&x)?;
            launch(
                t,
                Op::ReduceScatter,
                x,
                vec![reduction(&op, t.b.dtype(x)?)?, dim],
                &group,
                &size,
            )?
        }
        "broadcast" => {
            let [x, root, group] = call.bind(["input", "src", "group_name"])?;
            let x = t.read(&x)?;
            launch(t, Op::Broadcast, x, vec![("root", root.int()?.into())], &group, &Value::None)?
        }
        "shard_dim_alltoall" => {
            let [x, joined, split, group] =
                call.bind(["input", "gather_dim", "shard_dim", "group_name"])?;
            let attrs =
                vec![("split_dim", split.int()?.into()), ("concat_dim", joined.int()?.into())];
            let x = t.read(&x)?;
            launch(t, Op::AllToAll, x, attrs, &group, &Value::None)?
        }
        "all_to_all_single" => exchange(t, call)?,
        _ => return Err(Stop::Unknown),
    };
    Ok(t.fresh(result))
}

fn reduction(name: &Value, dtype: DType) -> Outcome<(&'static str, Attr)> {
    let op = match (name.text()?.to_lowercase().as_str(), dtype) {
        ("sum", DType::Bool) => ReduceOp::Max,
        ("product", DType::Bool) => ReduceOp::Min,
        ("product", _) => ReduceOp::Prod,
        (name, _) => ReduceOp::named(name).ok_or(Stop::Unknown)?,
    };
    supported(op != ReduceOp::Avg || dtype.is_float())?;
    Ok(("op", op.into()))
}

/// The size of the group, which must be what the call says, if it does.
fn group_size(t: &Translator, group: &Value, stated: &Value) -> Outcome<usize> {
    let name = group.text()?;
    let size = t.job.group_size(name, t.rank)?;
    match stated.constant() {
        Ok(stated) if stated != size as i64 => {
            Err(format!("it is for {stated} ranks, but group '{name}' has {size}").into())
        }
        _ => Ok(size),
    }
}

fn launch(
    t: &mut Translator,
    op: Op,
    x: NodeId,
    mut attrs: Vec<(&str, Attr)>,
    group: &Value,
    stated_size: &Value,
) -> Outcome<NodeId> {
    let size = group_size(t, group, stated_size)?;
    if size == 1 {
        return Ok(x);
    }
    attrs
        .push(("group", t.worlds.entry(size).or_insert_with(|| Group::world(size)).clone().into()));
    let (operator, ty) = Operator::new(op, &attrs, &[&t.b.ty(x)?.into()])?;
    let name = Attr::from(group.text()?);
    let attrs = operator.attrs().iter().map(|attr| attr.as_group().map_or(attr, |_| &name).clone());
    let collective = t.b.push(op, attrs.collect(), &[x], ty);
    t.b.launch(collective);
    Ok(collective)
}

/// Whether the splits are equal can only be told from all ranks, so this is an `all_to_all_v`.
fn exchange(t: &mut Translator, call: &Call) -> Outcome<NodeId> {
    let [x, receive, send, group] =
        call.bind(["input", "output_split_sizes", "input_split_sizes", "group_name"])?;
    let x = t.read(&x)?;
    let (rows, size) = (t.b.size(x, 0)?, group_size(t, &group, &Value::None)?);
    let splits = |given: &Value| -> Outcome<Vec<Int>> {
        match given.or(Value::list([])).ints()? {
            none if none.is_empty() => Ok(vec![rows.floor_div(&size.into()); size]),
            splits => group_size(t, &group, &Value::Int(splits.len().into())).map(|_| splits),
        }
    };
    let (send, receive) = (splits(&send)?, splits(&receive)?);
    if Int::total(&send).differs_from(&rows) {
        return Err(format!("it sends {} of {rows} rows", Int::total(&send)).into());
    }
    if size == 1 {
        return Ok(x);
    }
    let ty = t.b.ty(x)?.with_size(0, Int::total(&receive));
    let attrs = vec![Attr::list(send), Attr::list(receive), group.text()?.into()];
    let collective = t.b.push(Op::AllToAllV, attrs, &[x], ty.into());
    t.b.launch(collective);
    Ok(collective)
}
