//! Batch, instance and group norms, whose channels lie along dimension 1.

use itertools::Itertools;

use super::Translator;
use super::build::{ONE, ZERO, computed_in, same_shape};
use super::formula::formula;
use super::value::{Call, Stop, Translated, Value, supported};
use crate::ir::{DType, Int, NodeId, Op, TensorType};

pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
    let arguments = match call.name {
        "group_norm" => {
            let [x, groups, weight, bias, epsilon, _] =
                call.bind(["input", "num_groups", "weight", "bias", "eps", "cudnn_enabled"])?;
            return group_norm(t, call, [x, weight, bias, groups, epsilon]);
        }
        "native_group_norm" => {
            let [x, weight, bias, batch, channels, area, groups, epsilon] =
                call.bind(["input", "weight", "bias", "N", "C", "HxW", "group", "eps"])?;
            let shape = t.type_of(&x)?.shape;
            let [own_batch, own_channels, rest @ ..] = &*shape else {
                return Err(Stop::Unsupported);
            };
            let own = [own_batch.clone(), own_channels.clone(), Int::product(rest)];
            supported(same_shape(&own, &[batch.int()?, channels.int()?, area.int()?]))?;
            return group_norm(t, call, [x, weight, bias, groups, epsilon]);
        }
        "_native_batch_norm_legit" if call.overload == "no_stats" => {
            let [x, weight, bias, training, momentum, epsilon] =
                call.bind(["input", "weight", "bias", "training", "momentum", "eps"])?;
            [x, weight, bias, Value::None, Value::None, training, momentum, epsilon, Value::None]
        }
        "_native_batch_norm_legit_no_training" => {
            let names =
                ["input", "weight", "bias", "running_mean", "running_var", "momentum", "eps"];
            let [x, weight, bias, mean, variance, momentum, epsilon] = call.bind(names)?;
            [x, weight, bias, mean, variance, Value::Bool(false), momentum, epsilon, Value::None]
        }
        "batch_norm"
        | "instance_norm"
        | "native_batch_norm"
        | "_native_batch_norm_legit"
        | "_native_batch_norm_legit_functional" => call.bind([
            "input",
            "weight",
            "bias",
            "running_mean",
            "running_var",
            if call.name == "instance_norm" { "use_input_stats" } else { "training" },
            "momentum",
            "eps",
            "cudnn_enabled",
        ])?,
        _ => return Err(Stop::Unknown),
    };
    batch_norm(t, call, arguments)
}

fn batch_norm(t: &mut Translator, call: &Call, arguments: [Value; 9]) -> Translated<Value> {
    let [x, weight, bias, running_mean, running_variance, training, momentum, epsilon, _] =
        arguments;
    let (x, ty) = read_input(t, &x)?;
    let (training, mut running) = (training.flag()?, [running_mean, running_variance]);
    let dims = (0..ty.ndim()).filter(|&dim| dim > 1 || dim == 0 && call.name != "instance_norm");
    let dims = dims.collect_vec();
    let mut updates = [None, None];
    let (mean, deviation, variance) = if training {
        let (mean, deviation, squares) = moments(t, x, &dims)?;
        let count = t.b.count(x, &dims);
        let unbiased = t.b.with(Op::Div, squares, &count - &ONE)?;
        for (index, observed) in [mean, unbiased].into_iter().enumerate() {
            if !running[index].is_none() {
                updates[index] =
                    Some(blend(t, &running[index], observed, momentum.float()?, &count)?);
            }
        }
        (mean, deviation, t.b.with(Op::Div, squares, count)?)
    } else {
        let (mean, variance) = (per_channel(t, &running[0], x)?, per_channel(t, &running[1], x)?);
        (mean, t.b.binary(Op::Sub, x, mean)?, variance)
    };
    let (normal, factor) = standardize(t, deviation, variance, &epsilon)?;
    let result = affine(t, normal, [weight, bias], ty.dtype)?;
    let mut results = vec![result];
    if call.name.contains("native") {
        let alike = training && ty.dtype.bytes() > 2;
        results.extend(saved(t, call, [mean, factor], &ty.shape[1..2], alike)?);
    }
    if call.name.ends_with("_functional") {
        for statistic in &mut running {
            *statistic = t.aten("clone", [statistic.clone()])?;
        }
        results.extend(running.clone());
    }
    // The writes come last, because a call cannot fall back to being opaque after a write.
    for (statistic, update) in running.iter().zip(updates) {
        if let Some(update) = update {
            t.store(statistic, &update)?;
        }
    }
    Ok(if results.len() == 1 { results.remove(0) } else { Value::list(results) })
}

fn group_norm(t: &mut Translator, call: &Call, arguments: [Value; 5]) -> Translated<Value> {
    let [x, weight, bias, groups, epsilon] = arguments;
    let ((x, ty), groups) = (read_input(t, &x)?, groups.constant()?);
    supported(groups > 0 && !ty.shape[1].modulo(&groups.into()).differs_from(&ZERO))?;
    let members = &ty.shape[1].floor_div(&groups.into()) * &Int::product(&ty.shape[2..]);
    let shape = [ty.shape[0].clone(), groups.into(), members.clone()];
    let grouped = t.b.reshape(x, &shape)?;
    let (mean, deviation, squares) = moments(t, grouped, &[2])?;
    let variance = t.b.with(Op::Div, squares, members)?;
    let (normal, factor) = standardize(t, deviation, variance, &epsilon)?;
    let normal = t.b.reshape(normal, &ty.shape)?;
    let result = affine(t, normal, [weight, bias], ty.dtype)?;
    if call.name == "group_norm" {
        return Ok(result);
    }
    let statistics = saved(t, call, [mean, factor], &shape[..2], ty.dtype.bytes() > 2)?;
    Ok(Value::list([result].into_iter().chain(statistics)))
}

/// The input in the dtype in which it is computed with, and its own type.
fn read_input(t: &mut Translator, x: &Value) -> Translated<(NodeId, TensorType)> {
    let ty = t.type_of(x)?;
    supported(ty.dtype.is_float() && ty.ndim() >= 2)?;
    Ok((t.read_as(x, computed_in(ty.dtype))?, ty))
}

/// A vector with a number for each channel, in the dtype of `x` and shaped to meet it.
fn per_channel(t: &mut Translator, vector: &Value, x: NodeId) -> Translated<NodeId> {
    let vector = t.read_as(vector, t.b.dtype(x)?)?;
    t.b.reshape(vector, &[vec![t.b.size(x, 1)?], vec![ONE; t.b.ndim(x) - 2]].concat())
}

/// The mean, the deviations from it, and the sum of their squares.
fn moments(t: &mut Translator, x: NodeId, dims: &[usize]) -> Translated<(NodeId, NodeId, NodeId)> {
    let mean = t.b.mean(x, dims)?;
    let deviation = t.b.binary(Op::Sub, x, mean)?;
    let square = t.b.binary(Op::Mul, deviation, deviation)?;
    Ok((mean, deviation, t.b.reduce(Op::Sum, square, dims)?))
}

/// The deviations at unit variance, and the factor that brought them there.
pub(super) fn standardize(
    t: &mut Translator,
    deviation: NodeId,
    variance: NodeId,
    epsilon: &Value,
) -> Translated<(NodeId, NodeId)> {
    let epsilon = epsilon.or(1e-5).float()?;
    let factor = formula!(t.b, Rsqrt(Add(variance, epsilon)))?;
    Ok((t.b.binary(Op::Mul, deviation, factor)?, factor))
}

/// Applies a weight and a bias, where given, and rounds to `dtype`.
fn affine(
    t: &mut Translator,
    mut x: NodeId,
    parameters: [Value; 2],
    dtype: DType,
) -> Translated<Value> {
    for (op, parameter) in [Op::Mul, Op::Add].into_iter().zip(parameters) {
        if !parameter.is_none() {
            let parameter = per_channel(t, &parameter, x)?;
            x = t.b.binary(op, x, parameter)?;
        }
    }
    t.b.cast(x, dtype).map(|result| t.fresh(result))
}

/// The next value of a running statistic, once it has been `observed` on `count` elements.
fn blend(
    t: &mut Translator,
    running: &Value,
    observed: NodeId,
    momentum: f64,
    count: &Int,
) -> Translated<Value> {
    let (ty, old) = (t.type_of(running)?, per_channel(t, running, observed)?);
    let decay = 1.0 - momentum;
    let mut new = formula!(t.b, Add(Mul(observed, momentum), Mul(old, decay)))?;
    // An empty input leaves it as it is.
    if count.as_const().is_none_or(|count| count == 0) {
        let count = t.b.full(count.clone(), &[], DType::I64)?;
        new = formula!(t.b, Where(Gt(count, 0i64), new, old))?;
    }
    // Instance norm rounds each instance's value, and takes their mean.
    if t.b.size(new, 0)? != ONE {
        let rounded = t.b.cast(new, ty.dtype)?;
        let rounded = t.b.widen(rounded)?;
        new = t.b.mean(rounded, &[0])?;
    }
    t.b.reshape(new, &ty.shape).map(|new| t.fresh(new))
}

/// Results 1 and 2, which the backward pass reads. Unless they are `alike` on all devices, the file
/// must give the type of each that is used: a CPU may round them, or leave them empty.
fn saved(
    t: &mut Translator,
    call: &Call,
    statistics: [NodeId; 2],
    shape: &[Int],
    alike: bool,
) -> Translated<Vec<Value>> {
    let each = (1..).zip(statistics).map(|(index, statistic)| {
        let mut statistic = t.b.reshape(statistic, shape)?;
        if !alike {
            let picks = call.picked.ok_or(Stop::Unsupported)?;
            let Some((_, pick)) = picks.iter().find(|pick| pick.0 == index) else {
                return Ok(Value::None);
            };
            let ty = &pick.recorded.layout().ok_or(Stop::Unsupported)?.ty;
            statistic = if *ty.shape == [ZERO] {
                t.b.full(0i64, &ty.shape, ty.dtype)?
            } else {
                t.b.cast(statistic, ty.dtype)?
            };
        }
        Ok(t.fresh(statistic))
    });
    each.collect()
}
