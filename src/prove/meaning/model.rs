//! Gives the symbols of a case concrete values, and works out terms under them.

use std::collections::HashMap;

use itertools::{Itertools, izip};

use crate::ir::{Attr, DType, Graph, Group, Int, Op, TensorType};
use crate::prove::term::{DTypeTag, Function, GroupId, Kind, Monoid, SymbolId, Term};
use crate::verify::{Cell, Inputs, Precision, Tensor, Value, evaluate};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Number {
    Whole(i128),
    Real(f64),
}

use Number::{Real, Whole};

/// A number for each rank, axis and member.
pub(super) type Table = Box<dyn Fn(usize, i128, usize) -> Number>;

#[derive(Default)]
pub(super) struct Model {
    pub symbols: HashMap<SymbolId, Table>,
    pub permutations: HashMap<SymbolId, Vec<usize>>,
    /// Each member's value.
    pub tensors: HashMap<SymbolId, Vec<Value>>,
    pub groups: HashMap<GroupId, Group>,
    /// The coordinates of each index vector, by axis.
    pub vectors: HashMap<Term, Vec<i128>>,
}

impl Number {
    pub fn of(attr: &Attr, rank: usize) -> Self {
        match attr {
            Attr::Int(value) => Whole(value.at(rank).unwrap().into()),
            other => Real(other.to_real().unwrap().at(rank)),
        }
    }

    pub fn in_cell(cell: Cell, dtype: DType) -> Self {
        if dtype.is_float() { Real(cell.real()) } else { Whole(cell.whole(dtype)) }
    }

    pub fn real(self) -> f64 {
        match self {
            Whole(n) => n as f64,
            Real(x) => x,
        }
    }

    fn whole(self) -> i128 {
        if let Whole(n) = self { n } else { panic!("{self:?} is no integer") }
    }

    fn join(self, other: Self, monoid: Monoid) -> Self {
        match (monoid, self, other) {
            (Monoid::Sum, Whole(a), Whole(b)) => Whole(a.wrapping_add(b)),
            (Monoid::Product, Whole(a), Whole(b)) => Whole(a.wrapping_mul(b)),
            (Monoid::Max, Whole(a), Whole(b)) => Whole(a.max(b)),
            (Monoid::Min, Whole(a), Whole(b)) => Whole(a.min(b)),
            (Monoid::Sum, a, b) => Real(a.real() + b.real()),
            (Monoid::Product, a, b) => Real(a.real() * b.real()),
            (Monoid::Max, a, b) => {
                if a.real() < b.real() {
                    b
                } else {
                    a
                }
            }
            (Monoid::Min, a, b) => {
                if a.real() < b.real() {
                    a
                } else {
                    b
                }
            }
            (Monoid::And, a, b) => Whole(a.whole() & b.whole()),
            (Monoid::Or, a, b) => Whole(a.whole() | b.whole()),
            (Monoid::Xor, a, b) => Whole(a.whole() ^ b.whole()),
        }
    }

    /// What an element of `dtype` holds when it is given this.
    pub fn wrapped(self, dtype: DType) -> Self {
        match dtype.integer_range() {
            None => self,
            Some(_) if dtype == DType::Bool => Whole((self.whole() != 0).into()),
            Some((low, high)) => Whole((self.whole().wrapping_sub(low) & (high - low)) + low),
        }
    }
}

impl Model {
    /// Panics if `term` uses a part where what that takes for granted does not hold.
    pub fn value(&mut self, term: Term) -> Number {
        let node = term.node();
        let truth = |holds: bool| Whole(holds.into());
        match (node.kind, &*node.args) {
            (Kind::Sum, args) => izip!(args, &node.weights).fold(Whole(0), |sum, (&x, &weight)| {
                sum.join(self.value(x).join(Whole(weight), Monoid::Product), Monoid::Sum)
            }),
            (Kind::Product, args) => self.fold(Monoid::Product, args.to_vec()),
            (Kind::Coordinate, &[vector, axis]) => {
                let axis = self.index(axis);
                Whole(self.vectors[&vector].get(axis).copied().unwrap_or(0))
            }
            (Kind::Symbol(id), &[rank, axis, member]) => {
                let (rank, axis, member) = (self.rank(rank), self.whole(axis), self.index(member));
                self.symbols[&id](rank, axis, member)
            }
            (Kind::Image { of, is_inverse }, &[index]) => {
                let (index, perm) = (self.whole(index), &self.permutations[&of]);
                let mut pairs = (0..).zip(perm).map(|(from, &to)| (from, to as i128));
                let pair = pairs.find(|pair| index == if is_inverse { pair.1 } else { pair.0 });
                Whole(pair.map_or(index, |pair| if is_inverse { pair.0 } else { pair.1 }))
            }
            (Kind::Ranks(group) | Kind::Position(group) | Kind::Peer(group), args) => {
                let (rank, position) = (self.rank(args[0]), args.get(1).map(|&x| self.index(x)));
                let group = &self.groups[&group];
                Whole(match (node.kind, position) {
                    (_, Some(position)) => group.peers(rank)[position],
                    (Kind::Ranks(_), _) => group.peers(rank).len(),
                    _ => group.position(rank),
                } as i128)
            }
            (Kind::IsZero, &[x]) => truth(self.value(x).real() == 0.0),
            (Kind::NotNegative, &[x]) => truth(self.value(x).real() >= 0.0),
            (Kind::All, args) => truth(args.iter().filter(|&&x| !self.holds(x)).count() == 0),
            (Kind::If, &[condition, a, b]) => {
                let branch = if self.holds(condition) { a } else { b };
                self.value(branch)
            }
            (Kind::Assuming, &[fact, x]) => {
                assert!(self.holds(fact), "an assumption fails");
                self.value(x)
            }
            (Kind::Within, &[index, count]) => {
                assert!(self.holds(index.indexes(count)), "an index is out of range");
                self.value(index)
            }
            (Kind::Greater, args) => self.fold(Monoid::Max, args.to_vec()),
            (Kind::Quotient, &[a, b]) => {
                let (a, b) = (self.whole(a), self.whole(b));
                Whole((a * b.signum()).div_euclid(b.abs()))
            }
            (Kind::Inverse { .. }, &[x]) => Real(1.0 / self.value(x).real()),
            (Kind::Real(bits), _) => Real(f64::from_bits(bits)),
            (Kind::Offset, &[series, index]) => {
                let items = self.items(series)[..self.index(index)].to_vec();
                self.fold(Monoid::Sum, items)
            }
            (Kind::Owner, &[series, index]) => {
                let mut rest = self.index(index) as i128;
                let owner = self.items(series).into_iter().position(|size| {
                    rest -= self.whole(size);
                    rest < 0
                });
                Whole(owner.expect("some piece has the element") as i128)
            }
            (Kind::Volume, &[_, series]) => self.value(series.fold(Monoid::Product)),
            (Kind::Flat, &[sizes, coordinates]) => {
                let digits = izip!(self.items(sizes), self.items(coordinates)).rev();
                Whole(digits.fold(0, |outer, (size, at)| outer * self.whole(size) + self.whole(at)))
            }
            (Kind::Last, &[conditions]) => {
                let last = self.items(conditions).into_iter().rposition(|x| self.holds(x));
                Whole(last.map_or(-1, |last| last as i128))
            }
            (Kind::Read { tensor, is_flat }, args) => self.read(tensor, is_flat, args),
            (Kind::Fold(monoid), &[items]) => {
                let items = self.items(items);
                self.fold(monoid, items)
            }
            (Kind::Join(monoid), args) => self.fold(monoid, args.to_vec()),
            (Kind::Wrap(DTypeTag::Known(dtype)), &[x]) => self.value(x).wrapped(dtype),
            (Kind::Whole, &[x]) => Whole(self.whole(x)),
            (Kind::Apply(function, dtype), args) => self.apply(function, dtype_of(dtype), args),
            (kind, _) => panic!("{kind:?} has no value"),
        }
    }

    pub fn holds(&mut self, condition: Term) -> bool {
        [false, true][self.index(condition)]
    }

    pub fn whole(&mut self, term: Term) -> i128 {
        self.value(term).whole()
    }

    fn index(&mut self, term: Term) -> usize {
        self.whole(term).try_into().expect("an index is not negative")
    }

    /// A symbol that is the same on every rank is asked for on any.
    fn rank(&mut self, term: Term) -> usize {
        if matches!(term.kind(), Kind::Variable(_)) { 0 } else { self.index(term) }
    }

    fn items(&mut self, items: Term) -> Vec<Term> {
        if items.kind() == Kind::Series {
            let count = self.index(items.count()) as i128;
            return (0..count).map(|index| items.at(Term::number(index))).collect();
        }
        let extents = (0..MAX_AXES).map(|axis| 0..self.whole(items.count().at(Term::number(axis))));
        let vectors = extents.collect_vec().into_iter().multi_cartesian_product();
        let item = |coordinates| {
            let vector = Term::variable();
            self.vectors.insert(vector, coordinates);
            items.at(vector)
        };
        vectors.map(item).collect()
    }

    fn fold(&mut self, monoid: Monoid, items: Vec<Term>) -> Number {
        let identity = match monoid {
            Monoid::Sum | Monoid::Or | Monoid::Xor => Whole(0),
            Monoid::Product => Whole(1),
            Monoid::And => Whole(-1),
            Monoid::Max => Real(f64::NEG_INFINITY),
            Monoid::Min => Real(f64::INFINITY),
        };
        items.into_iter().fold(identity, |all, item| all.join(self.value(item), monoid))
    }

    fn read(&mut self, tensor: SymbolId, is_flat: bool, args: &[Term]) -> Number {
        let (rank, member) = (self.rank(args[0]), self.index(args[1]));
        let x = self.tensors[&tensor][member][rank].clone();
        let position = izip!(&x.shape, (0..x.shape.len()).rev()).fold(0, |outer, (&size, axis)| {
            let at = if size == 1 { 0 } else { self.index(args[4].at(Term::number(axis as i128))) };
            assert!(at < size, "a coordinate is out of range");
            outer * size + at
        });
        assert!(!is_flat || position == self.index(args[3]), "the two forms of an index differ");
        Number::in_cell(x.cells[position], x.dtype)
    }

    fn reals(&mut self, series: Term) -> Vec<f64> {
        self.items(series).into_iter().map(|item| self.value(item).real()).collect()
    }

    fn attend(&mut self, args: &[Term]) -> f64 {
        let &[query, keys, biases, scale, values, last] = args else { panic!("not attention") };
        let (query, scale, last) = (self.reals(query), self.value(scale).real(), self.reals(last));
        let scores =
            izip!(0.., self.items(keys), self.reals(biases)).filter_map(|(at, key, bias)| {
                let product: f64 = izip!(&query, self.reals(key)).map(|(q, k)| q * k).sum();
                last.iter().all(|&last| f64::from(at) <= last).then_some(scale * product + bias)
            });
        let scores = scores.collect_vec();
        let peak = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let log_sum = peak + scores.iter().map(|score| (score - peak).exp()).sum::<f64>().ln();
        let Some(&values) = self.items(values).first() else { return log_sum };
        izip!(scores, self.reals(values))
            .map(|(score, value)| (score - log_sum).exp() * value)
            .sum()
    }

    /// An unknown function is what the evaluator makes of it.
    fn apply(&mut self, function: Function, dtype: DType, args: &[Term]) -> Number {
        let (op, attrs, operands, at) = match (function, args) {
            (Function::Number, &[x]) => return self.value(x).wrapped(dtype),
            (Function::Op(Op::Attention), _) => return Real(self.attend(args)),
            (Function::Extreme(monoid), _) => {
                let op = if monoid == Monoid::Max { Op::Amax } else { Op::Amin };
                (op, vec![("dims", Attr::list([0i64]))], vec![vec![]], 0)
            }
            (Function::Cast(to), &[x]) => {
                (Op::Cast, vec![("dtype", dtype_of(to).into())], vec![vec![x]], 0)
            }
            (Function::Op(op), &[lane, descending, at]) if lane.kind() == Kind::Series => {
                let order =
                    (op == Op::Argsort).then(|| ("descending", self.holds(descending).into()));
                let attrs = order.into_iter().chain([("dim", 0i64.into())]).collect();
                (op, attrs, vec![self.items(lane)], self.index(at))
            }
            (Function::Op(op), _) => (op, vec![], args.iter().map(|&x| vec![x]).collect(), 0),
            _ => panic!("{function:?} has no value"),
        };
        let (mut graph, mut inputs, mut ids) = (Graph::new(1), Inputs::new(), vec![]);
        for (name, items) in izip!(["a", "b"], operands) {
            let numbers = items.into_iter().map(|item| self.value(item)).collect_vec();
            if let [number @ Whole(n)] = numbers[..]
                && number.wrapped(dtype) != number
            {
                ids.push(graph.add_literal(n as i64).unwrap());
                continue;
            }
            let cell =
                |x: &Number| if dtype.is_float() { x.real().into() } else { x.whole().into() };
            let x = Tensor {
                dtype,
                shape: vec![numbers.len()],
                cells: numbers.iter().map(cell).collect(),
            };
            let ty = TensorType::new(dtype, [Int::from(numbers.len())]);
            ids.push(graph.add_input(name, ty.into(), None).unwrap());
            inputs.insert(name.into(), vec![x.into()]);
        }
        graph.outputs = vec![graph.add("", op, &ids, &attrs).unwrap()];
        let result = &evaluate(&graph, &inputs, Precision::Wide).unwrap()[0][0];
        Number::in_cell(result.cells[at], result.dtype)
    }
}

/// No tensor of the tests has more.
pub(super) const MAX_AXES: i128 = 10;

fn dtype_of(tag: DTypeTag) -> DType {
    if let DTypeTag::Known(dtype) = tag { dtype } else { DType::F64 }
}
