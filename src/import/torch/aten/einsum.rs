//! `einsum`, as products of two operands at a time.

use itertools::Itertools;

use super::Translator;
use super::build::{Builder, ONE};
use super::value::{Call, Stop, Translated, Value, supported};
use crate::ir::{DType, Int, NodeId, Op};

/// An operand, with a letter for each of its dimensions.
type Term = (String, Value);

pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
    if call.name != "einsum" {
        return Err(Stop::Unknown);
    }
    let [equation, operands, path] = call.bind(["equation", "tensors", "path"])?;
    let (equation, operands) = (with_output(&equation.text()?.replace(' ', "")), operands.items()?);
    let (inputs, output) = equation.split_once("->").ok_or(Stop::Unsupported)?;
    supported(inputs.split(',').count() == operands.len() && output.chars().all_unique())?;
    supported(output.chars().all(|letter| letter != ',' && inputs.contains(letter)))?;
    if let [x] = operands {
        return of_one(t, inputs, output, x);
    }
    let dtypes: Vec<_> = operands.iter().map(|x| t.type_of(x).map(|ty| ty.dtype)).try_collect()?;
    supported(operands.len() == 2 || dtypes.iter().all_equal())?;
    let mut terms = inputs.split(',').map(str::to_owned).zip(operands.to_vec()).collect_vec();
    // A path names the two terms of each product, which then goes last. Without one, it goes first.
    let mut pairs = path.items().unwrap_or_default().iter().tuples();
    while terms.len() > 1 {
        let (i, j) = match pairs.next() {
            Some((i, j)) => (i.dim(terms.len())?, j.dim(terms.len())?),
            None => supported(path.is_none()).map(|()| (0, 1))?,
        };
        supported(i != j)?;
        let (right, left) = (terms.remove(i.max(j)), terms.remove(i.min(j)));
        let needed = terms.iter().flat_map(|term| term.0.chars()).chain(output.chars());
        let kept = needed.unique().filter(|&l| left.0.contains(l) || right.0.contains(l));
        let kept: String = kept.collect();
        let product = of_two(t, left, right, &kept)?;
        terms.insert(if path.is_none() { 0 } else { terms.len() }, product);
    }
    let (letters, product) = &terms[0];
    let product = t.read(product)?;
    let order = output.chars().filter_map(|letter| letters.find(letter)).collect_vec();
    t.b.transpose(product, &order).map(|result| t.fresh(result))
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
fn of_one(t: &mut Translator, letters: &str, output: &str, x: &Value) -> Translated<Value> {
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

/// The product of two terms, summed over the letters that are not `kept`.
fn of_two(t: &mut Translator, left: Term, right: Term, kept: &str) -> Translated<Term> {
    let dtype = t.promoted(&[&left.1, &right.1])?;
    supported(dtype != DType::Bool)?;
    let mut simplified = |(letters, x): &Term, other: &str| -> Translated<(String, NodeId)> {
        let shared = letters.chars().unique().filter(|&l| kept.contains(l) || other.contains(l));
        let shared: String = shared.collect();
        let x = of_one(t, letters, &shared, x)?;
        Ok((shared, t.read_as(&x, dtype)?))
    };
    let ((left, a), (right, b)) = (simplified(&left, &right.0)?, simplified(&right, &left.0)?);
    let (letters, product) = contract(&mut t.b, [&left, &right, kept], a, b)?;
    Ok((letters, t.fresh(product)))
}

/// Each letter stands in at least two of `left`, `right` and `kept`, and at most once in each.
fn contract(
    builder: &mut Builder,
    [left, right, kept]: [&str; 3],
    a: NodeId,
    b: NodeId,
) -> Translated<(String, NodeId)> {
    let sizes = left.chars().zip(builder.shape(a)).chain(right.chars().zip(builder.shape(b)));
    let sizes = sizes.unique().collect_vec();
    supported(sizes.iter().map(|(letter, _)| letter).all_unique())?;
    let letters_in = |places: [bool; 3]| {
        let fits = |letter: &char| [left, right, kept].map(|term| term.contains(*letter)) == places;
        sizes.iter().filter(|(letter, _)| fits(letter)).cloned().collect_vec()
    };
    let (batch, inner) = (letters_in([true, true, true]), letters_in([true, true, false]));
    let (rows, columns) = (letters_in([true, false, true]), letters_in([false, true, true]));
    let (letters, shape): (String, Vec<Int>) =
        [&*batch, &rows, &columns].concat().into_iter().unzip();
    if inner.is_empty() {
        let mut aligned = |x, term: &str| {
            let x = builder
                .transpose(x, &letters.chars().filter_map(|l| term.find(l)).collect_vec())?;
            let sizes = letters.chars().zip(&shape);
            let sizes = sizes.map(|(l, size)| if term.contains(l) { size.clone() } else { ONE });
            builder.reshape(x, &sizes.collect_vec())
        };
        let (a, b) = (aligned(a, left)?, aligned(b, right)?);
        return Ok((letters, builder.binary(Op::Mul, a, b)?));
    }
    let mut matrix = |x, term: &str, sides: [&Vec<(char, Int)>; 2]| {
        let order = batch.iter().chain(sides.into_iter().flatten());
        let x = builder.transpose(x, &order.filter_map(|(l, _)| term.find(*l)).collect_vec())?;
        let sides = sides.map(|side| Int::product(side.iter().map(|(_, size)| size)));
        builder.reshape(x, &batch.iter().map(|(_, size)| size.clone()).chain(sides).collect_vec())
    };
    let (a, b) = (matrix(a, left, [&rows, &inner])?, matrix(b, right, [&inner, &columns])?);
    let product = builder.binary(Op::Matmul, a, b)?;
    Ok((letters, builder.reshape(product, &shape)?))
}
