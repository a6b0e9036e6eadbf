//! Losses and similarities. Where PyTorch defines one by other operators, each of those rounds.

use itertools::Itertools;

use super::Translator;
use super::build::{ONE, ZERO, same_shape, without};
use super::formula::formula;
use super::index::without_wrapping;
use super::network::softmax;
use super::pointwise::{fused, scaled};
use super::reduction::widened;
use super::value::{Call, Stop, Translated, Value, supported};
use crate::ir::{DType, Int, NodeId, Op};

const CLASS_PARAMETERS: [&str; 6] =
    ["self", "target", "weight", "reduction", "ignore_index", "label_smoothing"];

pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
    let result = match call.name {
        "cross_entropy_loss" if t.type_of(&call.bind(CLASS_PARAMETERS)?[1])?.dtype.is_float() => {
            return soft_cross_entropy(t, call);
        }
        "cross_entropy_loss" | "nll_loss" | "nll_loss_nd" => class_loss(t, call)?,
        "mse_loss" => {
            let [x, target, reduction] = call.bind(["self", "target", "reduction"])?;
            fused(t, &[x, target], |t, [x, target]| {
                let error = t.b.binary(Op::Sub, x, target)?;
                let losses = t.b.binary(Op::Mul, error, error)?;
                let count = t.b.literal(t.b.ty(losses)?.numel())?;
                reduce_losses(t, losses, &reduction, count)
            })?
        }
        "smooth_l1_loss" | "huber_loss" => huber(t, call)?,
        "l1_loss" => {
            let [x, target, reduction] = call.bind(["self", "target", "reduction"])?;
            let error = t.aten("sub", [x, target])?;
            let losses = t.aten("abs", [error])?;
            return reduce_rounded(t, losses, &reduction);
        }
        "kl_div" => return kl_div(t, call),
        "binary_cross_entropy_with_logits" => return binary_cross_entropy(t, call),
        "cosine_similarity" => return cosine_similarity(t, call),
        _ => return Err(Stop::Unknown),
    };
    Ok(t.fresh(result))
}

/// Quadratic in an error below a bound, and linear above it.
fn huber(t: &mut Translator, call: &Call) -> Translated<NodeId> {
    let is_huber = call.name == "huber_loss";
    let [x, target, reduction, bound] =
        call.bind(["self", "target", "reduction", if is_huber { "delta" } else { "beta" }])?;
    let bound = bound.or(1).float()?;
    fused(t, &[x, target], |t, [x, target]| {
        let error = formula!(t.b, Abs(Sub(x, target)))?;
        let mut near = formula!(t.b, Mul(Mul(error, 0.5), error))?;
        let mut far = t.b.with(Op::Sub, error, 0.5 * bound)?;
        if is_huber {
            far = scaled(t, far, &bound.into())?;
        } else {
            near = t.b.with(Op::Div, near, bound)?;
        }
        let losses = formula!(t.b, Where(Lt(error, bound), near, far))?;
        let count = t.b.literal(t.b.ty(losses)?.numel())?;
        reduce_losses(t, losses, &reduction, count)
    })
}

fn kl_div(t: &mut Translator, call: &Call) -> Translated<Value> {
    let [x, target, reduction, is_log] =
        call.bind(["self", "target", "reduction", "log_target"])?;
    let losses = if is_log.flag()? {
        let factors = [t.aten("exp", [target.clone()])?, t.aten("sub", [target, x])?];
        t.aten("mul", factors)?
    } else {
        let own = t.aten("xlogy", [target.clone(), target.clone()])?;
        let cross = t.aten("mul", [target, x])?;
        t.aten("sub", [own, cross])?
    };
    reduce_rounded(t, losses, &reduction)
}

/// The steps that work in place keep the dtype of their first operand.
fn binary_cross_entropy(t: &mut Translator, call: &Call) -> Translated<Value> {
    let [x, target, weight, positive_weight, reduction] =
        call.bind(["self", "target", "weight", "pos_weight", "reduction"])?;
    supported(t.type_of(&target)?.dtype.is_float())?;
    let likelihood = t.aten("log_sigmoid", [x.clone()])?;
    if !positive_weight.is_none() {
        let extra = t.aten("sub", [positive_weight, 1.into()])?;
        let extra = t.aten("mul", [extra, target.clone()])?;
        let factor = t.aten("add", [extra, 1.into()])?;
        t.aten("mul_", [likelihood.clone(), factor])?;
    }
    let losses = t.aten("rsub", [target, 1.into()])?;
    t.aten("mul_", [losses.clone(), x])?;
    t.aten("sub_", [losses.clone(), likelihood])?;
    if !weight.is_none() {
        t.aten("mul_", [losses.clone(), weight])?;
    }
    reduce_rounded(t, losses, &reduction)
}

fn cosine_similarity(t: &mut Translator, call: &Call) -> Translated<Value> {
    let [a, b, dim, epsilon] = call.bind(["x1", "x2", "dim", "eps"])?;
    supported(t.type_of(&a)?.dtype.is_float() && t.type_of(&b)?.dtype.is_float())?;
    let (both, dim) = (t.aten("broadcast_tensors", [Value::list([a, b])])?, dim.or(1));
    let [a, b] = both.items()? else { return Err(Stop::Unsupported) };
    let mut unit = |x: &Value| {
        let norm =
            t.aten("linalg_vector_norm", [x.clone(), 2.into(), dim.clone(), Value::Bool(true)])?;
        let norm = t.aten("clamp_min", [norm, epsilon.or(1e-8)])?;
        t.aten("div", [x.clone(), norm])
    };
    let units = [unit(a)?, unit(b)?];
    let products = t.aten("mul", units)?;
    t.aten("sum", [products, dim])
}

/// The cross entropy with a probability for each class.
fn soft_cross_entropy(t: &mut Translator, call: &Call) -> Translated<Value> {
    let [x, mut target, weight, reduction, _, smoothing] = call.bind(CLASS_PARAMETERS)?;
    let (shape, smoothing) = (t.type_of(&x)?.shape, smoothing.or(0).float()?);
    let dim = usize::from(shape.len() > 1);
    let classes = shape.get(dim).ok_or(Stop::Unsupported)?;
    supported(same_shape(&shape, &t.type_of(&target)?.shape) && *classes != ZERO)?;
    if smoothing > 0.0 {
        let uniform = smoothing / Value::Int(classes.clone()).float()?;
        let sharp = t.aten("mul", [target, (1.0 - smoothing).into()])?;
        target = t.aten("add", [sharp, uniform.into()])?;
    }
    let likelihood = t.aten("log_softmax", [x, (dim as i64).into()])?;
    let mut terms = t.aten("mul", [likelihood, target])?;
    if !weight.is_none() {
        let column = [vec![classes.clone()], vec![ONE; shape.len() - dim - 1]].concat();
        let weight = t.aten("view", [weight, Value::list(column.into_iter().map(Value::Int))])?;
        terms = t.aten("mul", [terms, weight])?;
    }
    let reduction = reduction.or(1).constant()?;
    let sum =
        t.aten("sum", [terms, if reduction == 0 { (dim as i64).into() } else { Value::None }])?;
    let losses = t.aten("neg", [sum])?;
    match reduction {
        0 | 2 => Ok(losses),
        1 => t.aten("div", [losses, Value::Int(Int::product(&without(&shape, &[dim])))]),
        _ => Err(Stop::Unsupported),
    }
}

/// The negative log-likelihood of classes that are given by index.
fn class_loss(t: &mut Translator, call: &Call) -> Translated<NodeId> {
    let [x, target, weight, reduction, ignored, smoothing] = call.bind(CLASS_PARAMETERS)?;
    let (mut x, target) = (t.read(&x)?, t.read(&target)?);
    supported(t.b.dtype(target)? == DType::I64 && t.b.ndim(x) > 0)?;
    let (dim, smoothing) = (usize::from(t.b.ndim(x) > 1), smoothing.or(0).float()?);
    supported(weight.is_none() || smoothing == 0.0)?;
    if call.name == "cross_entropy_loss" {
        x = softmax(t, x, &[dim], true)?;
    }
    widened(t, x, |t, x| {
        let ty = t.b.ty(x)?;
        let column = t.b.reshape(target, &ty.with_size(dim, ONE).shape)?;
        let counted = t.b.with(Op::Ne, column, ignored.or(-100).int()?)?;
        let class = t.b.keep(counted, column, 0i64)?;
        let class = without_wrapping(&mut t.b, class, &ty.shape[dim])?;
        let mut likelihood = t.b.along(Op::TakeAlong, &[x, class], dim)?;
        let mut weights = t.b.cast(counted, ty.dtype)?;
        if smoothing != 0.0 {
            let uniform = t.b.mean(x, &[dim])?;
            let uniform = t.b.with(Op::Mul, uniform, smoothing)?;
            let sharp = t.b.with(Op::Mul, likelihood, 1.0 - smoothing)?;
            likelihood = t.b.binary(Op::Add, sharp, uniform)?;
        } else if !weight.is_none() {
            let (table, classes) = (t.read_as(&weight, ty.dtype)?, t.b.flatten(class)?);
            let chosen = t.b.along(Op::IndexSelect, &[table, classes], 0)?;
            let chosen = t.b.reshape(chosen, &t.b.shape(class))?;
            weights = t.b.keep(counted, chosen, 0i64)?;
            likelihood = t.b.binary(Op::Mul, likelihood, chosen)?;
        }
        let losses = formula!(t.b, Where(counted, Neg(likelihood), 0i64))?;
        let (losses, count) = (t.b.squeeze(losses, &[dim])?, total(t, weights)?);
        reduce_losses(t, losses, &reduction, count)
    })
}

fn total(t: &mut Translator, x: NodeId) -> Translated<NodeId> {
    let sum = t.b.reduce(Op::Sum, x, &(0..t.b.ndim(x)).collect_vec())?;
    t.b.reshape(sum, &[])
}

/// `reduction` is 0 for none, 1 for the mean over `count` and 2 for the sum.
fn reduce_losses(
    t: &mut Translator,
    losses: NodeId,
    reduction: &Value,
    count: NodeId,
) -> Translated<NodeId> {
    match reduction.or(1).constant()? {
        0 => Ok(losses),
        1 => total(t, losses).and_then(|sum| t.b.binary(Op::Div, sum, count)),
        2 => total(t, losses),
        _ => Err(Stop::Unsupported),
    }
}

/// As [`reduce_losses`], for the mean of all losses, which are rounded to their dtype already.
fn reduce_rounded(t: &mut Translator, losses: Value, reduction: &Value) -> Translated<Value> {
    match reduction.or(1).constant()? {
        0 => Ok(losses),
        1 => t.aten("mean", [losses]),
        2 => t.aten("sum", [losses]),
        _ => Err(Stop::Unsupported),
    }
}
