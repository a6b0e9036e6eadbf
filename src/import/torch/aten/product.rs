//! Products of matrices and vectors.

use itertools::Itertools;

use super::Translator;
use super::build::{Builder, ONE};
use super::pointwise::scaled;
use super::value::{Call, Stop, Translated, Value, supported};
use crate::ir::{NodeId, Op};

/// More factors than any product has. Ordering them takes cubic time.
const MAX_FACTORS: usize = 64;

pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
    let result = match call.name {
        "mm" | "bmm" | "matmul" | "mv" | "dot" | "outer" => {
            let second = match call.name {
                "mm" | "bmm" => "mat2",
                "mv" => "vec",
                "dot" => "tensor",
                "outer" => "vec2",
                _ => "other",
            };
            let [a, b] = call.bind(["self", second])?;
            let dtype = t.promoted(&[&a, &b])?;
            let (a, b) = (t.read_as(&a, dtype)?, t.read_as(&b, dtype)?);
            if call.name == "outer" {
                let column = t.b.reshape(a, &[t.b.size(a, 0)?, ONE])?;
                t.b.binary(Op::Mul, column, b)?
            } else {
                on_matrices(&mut t.b, a, b, |builder, a, b| builder.binary(Op::Matmul, a, b))?
            }
        }
        "addmm" | "baddbmm" => {
            let [first, second] =
                if call.name == "addmm" { ["mat1", "mat2"] } else { ["batch1", "batch2"] };
            let [c, a, b, beta, alpha] = call.bind(["self", first, second, "beta", "alpha"])?;
            let operands = [t.read(&c)?, t.read(&a)?, t.read(&b)?];
            addmm(t, operands, &alpha.or(1), &beta.or(1))?
        }
        "linear" => {
            let [x, weight, bias] = call.bind(["input", "weight", "bias"])?;
            let (x, weight) = (t.read(&x)?, t.read(&weight)?);
            let bias = if bias.is_none() { None } else { Some(t.read(&bias)?) };
            supported(t.b.dtype(x)? == t.b.dtype(weight)?)?;
            supported(bias.is_none() || t.b.dtype(x)?.is_float() && t.b.ndim(weight) == 2)?;
            let weight = t.b.transpose_matrix(weight)?;
            on_matrices(&mut t.b, x, weight, |builder, x, weight| match bias {
                Some(bias) => builder.add(Op::Addmm, &[bias, x, weight], &[]),
                None => builder.binary(Op::Matmul, x, weight),
            })?
        }
        "linalg_multi_dot" => multi_dot(t, call.bind(["tensors"])?[0].items()?)?,
        _ => return Err(Stop::Unknown),
    };
    Ok(t.fresh(result))
}

/// Applies `product` with a vector on the left taken as a row and one on the right as a column.
fn on_matrices(
    builder: &mut Builder,
    mut a: NodeId,
    mut b: NodeId,
    product: impl FnOnce(&mut Builder, NodeId, NodeId) -> Translated<NodeId>,
) -> Translated<NodeId> {
    let mut added = vec![];
    if let [size] = &*builder.shape(a) {
        a = builder.reshape(a, &[ONE, size.clone()])?;
        added.push(2);
    }
    if let [size] = &*builder.shape(b) {
        b = builder.reshape(b, &[size.clone(), ONE])?;
        added.push(1);
    }
    let result = product(builder, a, b)?;
    let ndim = builder.ndim(result);
    builder.squeeze(result, &added.iter().map(|from_end| ndim - from_end).collect_vec())
}

fn addmm(
    t: &mut Translator,
    [c, a, b]: [NodeId; 3],
    alpha: &Value,
    beta: &Value,
) -> Translated<NodeId> {
    let (factors, dtype) = ([alpha.float()?, beta.float()?], t.b.dtype(a)?);
    if dtype.is_float() && factors.iter().all(|&factor| (factor as f32).is_normal()) {
        let attrs = [("alpha", factors[0].into()), ("beta", factors[1].into())];
        return t.b.add(Op::Addmm, &[c, a, b], &attrs);
    }
    let product = t.b.binary(Op::Matmul, a, b)?;
    let mut terms = vec![];
    // A term whose factor is 0 is not read, so that its NaNs do not spread.
    for (term, factor) in [(c, beta), (product, alpha)] {
        if !factor.equals(0.0) {
            terms.push(scaled(t, term, factor)?);
        }
    }
    match *terms {
        [first, second] => t.b.binary(Op::Add, first, second),
        [only] => t.b.expand(only, &t.b.shape(product)),
        _ => t.b.full(0i64, &t.b.shape(product), dtype),
    }
}

fn multi_dot(t: &mut Translator, factors: &[Value]) -> Translated<NodeId> {
    supported((2..=MAX_FACTORS).contains(&factors.len()))?;
    let mut factors: Vec<NodeId> = factors.iter().map(|factor| t.read(factor)).try_collect()?;
    let last = factors.len() - 1;
    on_matrices(&mut t.b, factors[0], factors[last], |builder, left, right| {
        (factors[0], factors[last]) = (left, right);
        supported(factors.iter().all(|&factor| builder.ndim(factor) == 2))?;
        if last == 1 {
            return builder.binary(Op::Matmul, left, right);
        }
        let edges = factors.iter().map(|&factor| (factor, 0)).chain([(right, 1)]);
        let sizes = edges.map(|(factor, dim)| Some(builder.shape(factor)[dim].as_const()?.into()));
        let sizes: Vec<i128> = sizes.collect::<Option<_>>().ok_or(Stop::Unsupported)?;
        multiply(builder, &factors, &cheapest_splits(&sizes), 0, last)
    })
}

/// Where PyTorch splits the product of factors `i..=j`, at `[i][j]`, if factor `i` has `sizes[i]`
/// rows. Another order would round differently.
fn cheapest_splits(sizes: &[i128]) -> Vec<Vec<usize>> {
    let count = sizes.len() - 1;
    let mut costs = vec![vec![0i128; count]; count];
    let mut splits = vec![vec![0; count]; count];
    for i in (0..count).rev() {
        for j in i + 1..count {
            let options = (i..j).map(|k| {
                let own = (sizes[i] * sizes[k + 1]).saturating_mul(sizes[j + 1]);
                (own.saturating_add(costs[i][k]).saturating_add(costs[k + 1][j]), k)
            });
            // A tie goes to the last split among three factors, and else to the first.
            let best = options.min_by_key(|&(cost, k)| (cost, if count == 3 { j - k } else { k }));
            (costs[i][j], splits[i][j]) = best.unwrap_or_default();
        }
    }
    splits
}

fn multiply(
    builder: &mut Builder,
    factors: &[NodeId],
    splits: &[Vec<usize>],
    first: usize,
    last: usize,
) -> Translated<NodeId> {
    if first == last {
        return Ok(factors[first]);
    }
    let left = multiply(builder, factors, splits, first, splits[first][last])?;
    let right = multiply(builder, factors, splits, splits[first][last] + 1, last)?;
    builder.binary(Op::Matmul, left, right)
}
