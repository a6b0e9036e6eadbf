//! Products of matrices and vectors.

use itertools::Itertools;

use super::Translator;
use super::build::{Builder, ONE};
use super::pointwise::scaled;
use super::value::{Call, Outcome, Stop, Value, supported};
use crate::ir::{Int, NodeId, Op};

pub(super) fn translate(t: &mut Translator, call: &Call) -> Outcome<Value> {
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
        "einsum" => {
            let [equation, operands, _] = call.bind(["equation", "tensors", "path"])?;
            let equation = with_output(&equation.text()?.replace(' ', ""));
            let [a, b] = match operands.items()? {
                [x] => return einsum_of_one(t, &equation, x),
                [a, b] => [a, b],
                _ => return Err(Stop::Unsupported),
            };
            let dtype = t.promoted(&[a, b])?;
            let operands = [t.read_as(a, dtype)?, t.read_as(b, dtype)?];
            einsum(&mut t.b, &equation, operands)?
        }
        _ => return Err(Stop::Unknown),
    };
    Ok(t.fresh(result))
}

/// Applies `product` with a vector on the left taken as a row and one on the right as a column.
fn on_matrices(
    builder: &mut Builder,
    mut a: NodeId,
    mut b: NodeId,
    product: impl FnOnce(&mut Builder, NodeId, NodeId) -> Outcome<NodeId>,
) -> Outcome<NodeId> {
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
) -> Outcome<NodeId> {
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

/// An equation with no `->` keeps the letters that occur once, in alphabetical order.
fn with_output(equation: &str) -> String {
    if equation.contains("->") {
        return equation.to_owned();
    }
    let once = equation.chars().filter(|&c| c != ',' && equation.matches(c).count() == 1);
    format!("{equation}->{}", String::from_iter(once.sorted()))
}

/// Takes the diagonal for a letter that is repeated, and sums over those that the output lacks.
fn einsum_of_one(t: &mut Translator, equation: &str, x: &Value) -> Outcome<Value> {
    let (letters, output) = equation.split_once("->").ok_or(Stop::Unsupported)?;
    let (mut letters, mut y) = (letters.chars().collect_vec(), x.clone());
    let ty = t.type_of(x)?;
    supported(letters.len() == ty.ndim() && letters.iter().all(char::is_ascii_alphabetic))?;
    while let Some((a, b)) =
        (0..letters.len()).tuple_combinations().find(|&(a, b)| letters[a] == letters[b])
    {
        y = t.aten("diagonal", [y, 0.into(), (a as i64).into(), (b as i64).into()])?;
        letters.remove(b);
        letters[a..].rotate_left(1);
    }
    let summed = letters.iter().positions(|&letter| !output.contains(letter)).collect_vec();
    if !summed.is_empty() {
        supported(ty.dtype.is_float())?;
        y = t.aten("sum", [y, Value::list(summed.iter().map(|&dim| (dim as i64).into()))])?;
    }
    letters.retain(|&letter| output.contains(letter));
    let place = |letter| letters.iter().position(|&l| l == letter).map(|dim| (dim as i64).into());
    let order: Option<Vec<Value>> = output.chars().map(place).collect();
    t.aten("permute", [y, Value::list(order.ok_or(Stop::Unsupported)?)])
}

/// A contraction of two operands whose equation gives each dimension its own letter.
fn einsum(builder: &mut Builder, equation: &str, [a, b]: [NodeId; 2]) -> Outcome<NodeId> {
    let (inputs, output) = equation.split_once("->").ok_or(Stop::Unsupported)?;
    let (left, right) = inputs.split_once(',').ok_or(Stop::Unsupported)?;
    for (letters, ndim) in
        [(left, builder.ndim(a)), (right, builder.ndim(b)), (output, output.len())]
    {
        let plain = letters.chars().all(|letter| letter.is_ascii_alphabetic());
        supported(plain && letters.len() == ndim && letters.chars().all_unique())?;
    }
    let sizes = left.chars().zip(builder.shape(a)).chain(right.chars().zip(builder.shape(b)));
    let sizes = sizes.unique().collect_vec();
    supported(sizes.iter().map(|(letter, _)| letter).all_unique())?;
    let letters_in = |places: [bool; 3]| {
        let fits =
            |letter: &char| [left, right, output].map(|term| term.contains(*letter)) == places;
        sizes.iter().filter(|(letter, _)| fits(letter)).cloned().collect_vec()
    };
    let (batch, inner) = (letters_in([true, true, true]), letters_in([true, true, false]));
    let (rows, columns) = (letters_in([true, false, true]), letters_in([false, true, true]));
    let result = [&*batch, &rows, &columns].concat();
    supported(result.len() + inner.len() == sizes.len() && result.len() == output.len())?;

    let mut matrix = |x, term: &str, sides: [&Vec<(char, Int)>; 2]| {
        let order = batch.iter().chain(sides.into_iter().flatten());
        let x = builder.transpose(x, &order.filter_map(|(l, _)| term.find(*l)).collect_vec())?;
        let sides = sides.map(|side| Int::product(side.iter().map(|(_, size)| size)));
        builder.reshape(x, &batch.iter().map(|(_, size)| size.clone()).chain(sides).collect_vec())
    };
    let (a, b) = (matrix(a, left, [&rows, &inner])?, matrix(b, right, [&inner, &columns])?);
    let product = builder.binary(Op::Matmul, a, b)?;
    let (letters, shape): (String, Vec<Int>) = result.into_iter().unzip();
    let product = builder.reshape(product, &shape)?;
    builder.transpose(product, &output.chars().filter_map(|l| letters.find(l)).collect_vec())
}
