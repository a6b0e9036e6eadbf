//! Functional collectives and their waits. Whether the ranks' calls meet is not judged here.

use std::collections::HashMap;

use itertools::Itertools;

use super::Translator;
use super::memory::View;
use super::value::{Call, Stop, Translated, Value, split_target, supported};
use crate::import::mesh::Calls;
use crate::import::torch::program::{Argument, Body};
use crate::import::trace::Step;
use crate::ir::{Attr, DType, Group, Int, NodeId, Op, Operator, ReduceOp, Type};

pub(super) const NAMESPACES: &[&str] =
    &["_c10d_functional", "_c10d_functional_autograd", "_dtensor", "symm_mem", "vllm"];

/// The groups that `body` calls, with the sizes that the calls tell.
pub(crate) fn groups_called(body: &Body) -> Calls {
    let mut calls = vec![];
    note_calls(body, &mut calls);
    let sizes: HashMap<_, _> = calls.iter().rev().filter_map(|(g, n)| Some((g, (*n)?))).collect();
    let groups = calls.iter().map(|(group, _)| group).unique();
    groups.map(|group| (group.clone(), sizes.get(group).copied())).collect()
}

fn note_calls(body: &Body, calls: &mut Calls) {
    for statement in &body.statements {
        let (namespace, name, _) = split_target(&statement.target);
        if !NAMESPACES.contains(&namespace) {
            statement.walk(&mut |argument| {
                if let Argument::Subgraph(inner) = argument {
                    note_calls(inner, calls);
                }
            });
            continue;
        }
        let keywords = statement.keywords.iter().filter(|(keyword, _)| &**keyword != "out");
        let arguments = statement.arguments.iter().chain(keywords.map(|(_, value)| value));
        let given = arguments.filter(|argument| !matches!(argument, Argument::None));
        let [.., before, Argument::Text(group)] = *given.collect_vec() else { continue };
        let is = |kinds: &[&str]| kinds.iter().any(|kind| name.starts_with(kind));
        let size = match before {
            Argument::Int(size) if is(&["all_gather", "reduce_scatter"]) => Some(*size as usize),
            Argument::List(splits) if is(&["all_to_all"]) => Some(splits.len()).filter(|&n| n > 0),
            _ if is(&["all_reduce", "all_to_all", "broadcast", "shard_dim_alltoall"]) => None,
            _ if namespace == "symm_mem" => None,
            _ => continue,
        };
        calls.push((group.clone(), size));
    }
}

pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
    // A last `config` tunes the library. Only a call without one is understood.
    let mut call = call.clone();
    call.arguments.pop_if(|config| config.is_none());
    // A collective is never pure on its own rank.
    collective(t, &call)
        .map_err(|stop| if let Stop::Unsupported = stop { Stop::Unknown } else { stop })
}

fn collective(t: &mut Translator, call: &Call) -> Translated<Value> {
    if let Some(name) = call.name.strip_suffix("_coalesced") {
        let tensors = call.arguments.first().ok_or(Stop::Unknown)?.items()?;
        // The call can stay opaque only before any of its collectives is launched.
        tensors.iter().try_for_each(|x| t.type_of(x).map(drop))?;
        let results = tensors.iter().enumerate().map(|(index, x)| {
            let arguments = [std::slice::from_ref(x), &call.arguments[1..]].concat();
            let result = collective(t, &Call { name, arguments, ..call.clone() });
            result.map_err(|stop| stop.midway(index))
        });
        return Ok(Value::List(results.try_collect()?));
    }
    if let Some(x) = kept_by_one_rank(t, call) {
        let x = t.memory.read(&mut t.b, x.tensor()?)?;
        return Ok(t.fresh(x));
    }
    let dim = ("dim", Attr::from(0i64));
    let result = match call.name {
        _ if call.namespace == "symm_mem" => return super::symmetric::translate(t, call),
        _ if call.namespace == "vllm" => vllm(t, call)?,
        "wait_tensor" => return wait(t, &call.bind(["tensor"])?[0]),
        "wait_tensors" => return wait(t, &call.bind(["tensors"])?[0]),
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
            let attrs = vec![reduction(&op, t.b.dtype(x)?)?, dim];
            launch(t, Op::ReduceScatter, x, attrs, &group, &size)?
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

/// The operand of an all_reduce or a broadcast that changes nothing, of whatever dtype, since its
/// group has one rank.
fn kept_by_one_rank<'a>(t: &Translator, call: &'a Call) -> Option<&'a Value> {
    let ("all_reduce" | "broadcast", [x, how, group]) = (call.name, &*call.arguments) else {
        return None;
    };
    let is_plain = how.equals(0.0) || how.text().is_ok_and(|op| !op.starts_with("premul"));
    (is_plain && t.job.group_size(group.text().ok()?, t.rank) == Ok(1)).then_some(x)
}

/// Waits for a tensor, or for each of a list.
fn wait(t: &mut Translator, awaited: &Value) -> Translated<Value> {
    let models = awaited.tensors().into_iter().map(|tensor| t.memory.model(tensor)).collect_vec();
    // Nothing else would wait for a collective that is not understood.
    supported(!models.iter().any(|&id| is_opaque_launch(&t.b.steps, id)))?;
    if models.iter().any(|id| t.b.steps[id.0].op == Op::Input) {
        t.assumptions.push("the inputs that the program waits for have arrived".to_owned());
    }
    if let Value::List(items) = awaited {
        return Ok(Value::List(items.iter().map(|item| wait(t, item)).try_collect()?));
    }
    let value = t.memory.read(&mut t.b, awaited.tensor()?)?;
    t.b.wait(value);
    t.view(awaited, View::Same)
}

fn is_opaque_launch(steps: &[Step], id: NodeId) -> bool {
    let step = &steps[id.0];
    match (step.op, step.attr("target").and_then(Attr::as_text)) {
        (Op::Get | Op::AsReal, _) => is_opaque_launch(steps, step.operands[0]),
        (_, Some(target)) => {
            let (namespace, name, _) = split_target(target);
            !["aten", "prims", "_operator"].contains(&namespace) && !name.starts_with("wait_tensor")
        }
        _ => false,
    }
}

/// vLLM's own collectives always sum, take a dimension, and have no wait.
fn vllm(t: &mut Translator, call: &Call) -> Translated<NodeId> {
    let (op, [x, dim, size, group]) = match call.name {
        "all_reduce" => {
            let [x, group] = call.bind(["tensor", "group_name"])?;
            (Op::AllReduce, [x, Value::None, Value::None, group])
        }
        "all_gather" | "reduce_scatter" => {
            let op = Op::named(call.name).ok_or(Stop::Unknown)?;
            (op, call.bind(["tensor", "dim", "world_size", "group_name"])?)
        }
        _ => return Err(Stop::Unknown),
    };
    let x = t.read(&x)?;
    let sum = (op != Op::AllGather).then_some(reduction(&"sum".into(), t.b.dtype(x)?)?);
    let dim = if op == Op::AllReduce { None } else { Some(("dim", dim.int()?.into())) };
    let result = launch(t, op, x, sum.into_iter().chain(dim).collect(), &group, &size)?;
    t.b.wait(result);
    Ok(result)
}

pub(super) fn reduction(name: &Value, dtype: DType) -> Translated<(&'static str, Attr)> {
    let op = match (name.text()?.to_lowercase().as_str(), dtype) {
        ("sum", DType::Bool) => ReduceOp::Max,
        ("product", DType::Bool) => ReduceOp::Min,
        ("product", _) => ReduceOp::Prod,
        (name, _) => ReduceOp::named(name).ok_or(Stop::Unknown)?,
    };
    supported(if dtype.is_float() { !op.is_bitwise() } else { op != ReduceOp::Avg })?;
    Ok(("op", op.into()))
}

/// The size of the group, which must be what the call says, if it does.
fn group_size(t: &Translator, group: &Value, stated: &Value) -> Translated<usize> {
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
    attrs: Vec<(&str, Attr)>,
    group: &Value,
    stated_size: &Value,
) -> Translated<NodeId> {
    group_size(t, group, stated_size)?;
    launch_on(t, op, &[x], attrs, group)
}

pub(super) fn launch_on(
    t: &mut Translator,
    op: Op,
    operands: &[NodeId],
    mut attrs: Vec<(&str, Attr)>,
    group: &Value,
) -> Translated<NodeId> {
    let size = group_size(t, group, &Value::None)?;
    if size == 1 {
        return Ok(operands[0]);
    }
    attrs
        .push(("group", t.worlds.entry(size).or_insert_with(|| Group::world(size)).clone().into()));
    let types: Vec<Type> = operands.iter().map(|&x| t.b.ty(x).map(Type::from)).try_collect()?;
    let (operator, ty) = Operator::new(op, &attrs, &types.iter().collect_vec())?;
    let name = Attr::from(group.text()?);
    let attrs = operator.attrs().iter().map(|attr| attr.as_group().map_or(attr, |_| &name).clone());
    let collective = t.b.push(op, attrs.collect(), operands, ty);
    t.b.launch(collective);
    Ok(collective)
}

/// Whether the splits are equal can only be told from all ranks, so this is an `all_to_all_v`.
fn exchange(t: &mut Translator, call: &Call) -> Translated<NodeId> {
    let [x, receive, send, group] =
        call.bind(["input", "output_split_sizes", "input_split_sizes", "group_name"])?;
    let x = t.read(&x)?;
    let (rows, size) = (t.b.size(x, 0)?, group_size(t, &group, &Value::None)?);
    let splits = |given: &Value| -> Translated<Vec<Int>> {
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
