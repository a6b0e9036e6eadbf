//! Draws hostile groups, types and attributes. Knows the operators, but nothing of rules.
//!
//! One generator serves one small program. It holds few sizes, groups and dtypes, so that values
//! drawn apart often fit together, and so that mistaking one for another is often well typed.

mod attention;

use fastrand::Rng;
use itertools::Itertools;

use crate::ir::{
    ATTENTION_KERNELS, Attr, AttrKind, DType, Group, Int, Op, Real, ReduceOp, TensorType, Type,
};

/// A rule that mentions such a number is also tried on about that many ranks.
const LARGE_WORLDS: std::ops::RangeInclusive<i64> = 6..=32;

/// How large a program may be.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scale {
    pub ranks: usize,
    pub ndim: usize,
    pub size: i64,
}

pub(crate) struct Generator {
    pub random: Rng,
    pub groups: Vec<Group>,
    pub dtype: DType,
    /// How many draws were thrown away as ill typed.
    pub misfits: usize,
    ndim: usize,
    sizes: Vec<Int>,
    /// Numbers, dtypes and strings to try besides the usual ones.
    mentioned: Vec<Attr>,
}

impl Generator {
    pub fn new(mut random: Rng, scale: Scale, mentioned: Vec<Attr>) -> Self {
        let numbers = mentioned.iter().filter_map(|attr| attr.as_int()?.as_const());
        let ranks = match random.choice(numbers.filter(|n| LARGE_WORLDS.contains(n)).collect_vec())
        {
            Some(near) if random.u8(..4) == 0 => (near + random.i64(-1..=1)) as usize,
            _ => random.usize(2..=scale.ranks),
        };
        let first = group(ranks, &mut random);
        let crossing = other_axis(&first, &mut random).filter(|_| random.u8(..4) > 0);
        let groups = vec![first, crossing.unwrap_or_else(|| group(ranks, &mut random))];
        let ndim = random.usize(0..=scale.ndim).max(random.usize(0..=scale.ndim));
        let mut generator =
            Self { random, groups, dtype: DType::F32, misfits: 0, ndim, sizes: vec![], mentioned };
        if generator.chance(0.6) {
            generator.dtype = generator.any_dtype();
        }
        for _ in 0..generator.random.usize(1..=3) {
            let size = generator.new_size(scale.size);
            generator.sizes.push(size);
        }
        generator
    }

    pub fn world_size(&self) -> usize {
        self.groups[0].world_size()
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.random.f64() < probability
    }

    /// One of `items`, which must not be empty.
    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.random.usize(..items.len())].clone()
    }

    pub fn group(&mut self) -> Group {
        let other = self.chance(0.35);
        self.groups[usize::from(other)].clone()
    }

    /// A tensor's type, often much like one of those `seen`.
    pub fn tensor(&mut self, seen: &[TensorType]) -> TensorType {
        let model = (!seen.is_empty() && self.chance(0.7)).then(|| self.pick(seen));
        let dtype = match self.random.u8(..16) {
            0 => DType::Bool,
            1 => DType::I64,
            2 => self.any_dtype(),
            _ => model.as_ref().map_or(self.dtype, |model| model.dtype),
        };
        let mut shape = match model {
            // A scale, which goes with a tensor of any shape.
            Some(_) if self.chance(0.12) => vec![],
            Some(model) => model.shape.to_vec(),
            None => (0..self.ndim).map(|_| self.size()).collect(),
        };
        while self.chance(0.4) {
            let (len, size) = (shape.len(), self.size());
            match self.random.u8(..5) {
                0 if len <= self.ndim => shape.insert(0, size),
                1 if len > 0 => drop(shape.remove(0)),
                2 if len > 1 => shape.swap(len - 1, len - 2),
                3 if len > 0 => shape[self.random.usize(..len)] = Int::Const(1),
                4 if len > 0 => shape[self.random.usize(..len)] = size,
                _ => {}
            }
        }
        if seen.is_empty() && !shape.is_empty() && self.chance(0.08) {
            let dim = self.random.usize(..shape.len());
            shape[dim] = Int::Const(0);
        }
        TensorType::new(dtype, shape)
    }

    /// A plain number, which may differ between ranks.
    pub fn number(&mut self) -> Attr {
        const USUAL: [f64; 10] = [-3.0, -1.0, 0.0, 1.0, 2.0, 2.0, 3.0, 0.5, -1.5, 0.1];
        if self.chance(0.15) {
            return Attr::Real(Real::per_rank((0..self.world_size()).map(|_| self.pick(&USUAL))));
        }
        if self.chance(0.1) {
            return self.pick(&[1e-4, 1e4]).into();
        }
        let mentioned = self.mentioned(Attr::to_real).filter(|_| self.chance(0.4));
        mentioned.map_or_else(|| self.pick(&USUAL).into(), Attr::Real)
    }

    /// A value for the attribute `name` of `op`, likely to suit its operands and the attributes
    /// `before` it. A user's own operator is a `call`.
    pub fn attr(
        &mut self,
        op: Op,
        (name, kind): (&str, AttrKind),
        operands: &[&Type],
        before: &[(&str, Attr)],
    ) -> Attr {
        let shape = operands.first().map_or(&[][..], |first| first.shape());
        let earlier = |name| before.iter().find(|(known, _)| *known == name).map(|(_, attr)| attr);
        let dim = earlier("dim").and_then(Attr::as_int).and_then(Int::as_const).unwrap_or(0);
        let extent = shape.get(dim.rem_euclid(shape.len().max(1) as i64) as usize);
        let extent = extent.cloned().unwrap_or(Int::Const(1));
        let group = earlier("group").and_then(Attr::as_group).unwrap_or(&self.groups[0]).clone();
        match (op, name, kind) {
            (Op::AllGather, "sizes", _) => extent.into(),
            (Op::Shard, "sizes", _) if self.chance(0.5) => self.shares(&extent, &group).into(),
            (Op::Slice, "start", _) => self.up_to(&extent).smaller(&self.up_to(&extent)).into(),
            (Op::Slice, "end", _) => {
                let start = earlier("start").and_then(Attr::as_int).unwrap_or(&Int::Const(0));
                let spare = self.up_to(&(&extent - start));
                if self.chance(0.5) { start + &spare } else { &extent - &spare }.into()
            }
            (Op::Slice, "step", _) => (&self.up_to(&Int::Const(1)) + &Int::Const(1)).into(),
            (Op::Broadcast, "root", _) => self.random.usize(..group.peers(0).len()).into(),
            (Op::Permute, "source", _) => self.sources().into(),
            (Op::Permute, "group", _) => self.groups[0].clone().into(),
            (Op::TopK, "count", _) => self.up_to(&extent).at(0).unwrap_or(0).into(),
            (_, "offset", _) if op.attends() => {
                (&self.up_to(&Int::Const(4)) - &self.up_to(&Int::Const(2))).into()
            }
            (_, "kernel", _) if op.attends() => self.pick(&ATTENTION_KERNELS).into(),
            (Op::ByRank, "pick", _) => {
                let picks =
                    (0..self.world_size()).map(|_| self.random.usize(..operands.len().max(1)));
                Int::per_rank(picks.map(|pick| pick as i64)).into()
            }
            (Op::Iota, ..) => self.size().into(),
            (Op::Reshape, ..) => Attr::list(self.reshaped(shape)),
            (Op::Expand, ..) => {
                let new = self.chance(0.3).then_some(&Int::Const(1));
                let grow =
                    |size: &Int| if *size == Int::Const(1) { self.size() } else { size.clone() };
                Attr::list(new.into_iter().chain(shape).map(grow))
            }
            (Op::AllToAllV, "send", _) => Attr::list(self.splits(&extent)),
            (Op::AllToAllV, "receive", _) => received(earlier("send"), &self.groups[0]),
            (Op::AllToAllV, "group", _) => self.groups[0].clone().into(),
            (.., AttrKind::Dim) => self.random.usize(..shape.len().max(1)).into(),
            (.., AttrKind::Dims) => Attr::list((0..shape.len()).filter(|_| self.random.bool())),
            (.., AttrKind::Permutation) => {
                let mut order = (0..shape.len()).collect_vec();
                self.random.shuffle(&mut order);
                Attr::list(order)
            }
            (.., AttrKind::Int) => {
                let mentioned = self.mentioned(|attr| attr.as_int().cloned());
                let usual = self.up_to(&Int::Const(2));
                mentioned.filter(|_| self.chance(0.3)).unwrap_or(usual).into()
            }
            (.., AttrKind::Ints) => Attr::list(self.tensor(&[]).shape.iter().cloned()),
            (.., AttrKind::Number) => self.number(),
            (Op::Matmul, "wide", _) => {
                let is_narrow = |x: &&Type| x.tensor().is_some_and(|x| x.dtype.is_narrow());
                (operands.iter().all(is_narrow) && self.chance(0.3)).into()
            }
            (_, "mirror", _) => false.into(),
            (.., AttrKind::Bool) => self.random.bool().into(),
            (.., AttrKind::ReduceOp) => self.pick(ReduceOp::NAMES).into(),
            (.., AttrKind::DType) if self.chance(0.3) => self.dtype.into(),
            (.., AttrKind::DType) => self.any_dtype().into(),
            (.., AttrKind::Group) => self.group().into(),
            (.., AttrKind::Text) => {
                let mentioned = self.mentioned(|attr| attr.as_text().map(Attr::from));
                mentioned.filter(|_| self.chance(0.7)).unwrap_or_else(|| "other".into())
            }
            (.., AttrKind::Arguments) => Attr::list([self.number()]),
            _ => Attr::None,
        }
    }

    pub fn size(&mut self) -> Int {
        self.sizes[self.random.usize(..self.sizes.len())].clone()
    }

    fn mentioned<T: Clone>(&mut self, select: impl Fn(&Attr) -> Option<T>) -> Option<T> {
        self.random.choice(self.mentioned.iter().filter_map(select).collect_vec())
    }

    fn any_dtype(&mut self) -> DType {
        use DType::*;
        match self.mentioned(|attr| if let Attr::DType(dtype) = attr { Some(*dtype) } else { None })
        {
            Some(dtype) if self.chance(0.5) => dtype,
            _ if self.chance(0.5) => self.pick(&[BF16, F16, F32, F64, I32]),
            _ => self.pick(&DType::ALL),
        }
    }

    fn new_size(&mut self, largest: i64) -> Int {
        let (plain, group) = (Int::Const(self.random.i64(1..=largest)), self.group());
        let mentioned = self.mentioned(|attr| attr.as_int()?.as_const().filter(|&n| n > largest));
        match (self.random.u8(..16), mentioned) {
            (0..4, Some(size)) => size.saturating_add(self.random.i64(-1..=1)).into(),
            (4, _) => Int::Const(0),
            (5..8, _) => {
                Int::per_rank((0..self.world_size()).map(|_| self.random.i64(0..=largest)))
            }
            (8..11, _) => &plain.smaller(&Int::Const(2)) * group.size(),
            _ => plain,
        }
    }

    /// A number from 0 to `most`, now and then another on each rank.
    fn up_to(&mut self, most: &Int) -> Int {
        let most =
            (0..self.world_size()).map(|rank| most.at(rank).unwrap_or(0).max(0)).collect_vec();
        match most.iter().min() {
            Some(&least) if self.chance(0.75) => self.random.i64(0..=least).into(),
            _ => Int::per_rank(most.iter().map(|&most| self.random.i64(0..=most))),
        }
    }

    /// `count` numbers that add up to `total`.
    fn cut(&mut self, total: i64, count: usize) -> Vec<i64> {
        let cuts = (1..count).map(|_| self.random.i64(0..=total.max(0))).chain([0, total]);
        cuts.sorted().tuple_windows().map(|(a, b)| b - a).collect()
    }

    /// Shares of `total` for the ranks of each part.
    fn shares(&mut self, total: &Int, group: &Group) -> Int {
        let mut shares = vec![0; self.world_size()];
        for part in group.parts() {
            let cut = self.cut(total.at(part[0]).unwrap_or(0), part.len());
            part.iter().zip(cut).for_each(|(&rank, share)| shares[rank] = share);
        }
        Int::per_rank(shares)
    }

    /// For each rank, a position in the first group that none of its peers has, or else none.
    fn sources(&mut self) -> Int {
        let mut sources = vec![0; self.world_size()];
        for part in self.groups[0].parts() {
            let mut positions = (-i64::from(self.random.bool())..part.len() as i64).collect_vec();
            self.random.shuffle(&mut positions);
            part.iter().zip(positions).for_each(|(&rank, position)| sources[rank] = position);
        }
        Int::per_rank(sources)
    }

    /// How many of its `rows` each rank sends to each position of the first group.
    fn splits(&mut self, rows: &Int) -> Vec<Int> {
        let count = self.groups[0].peers(0).len();
        let cuts = (0..self.world_size()).map(|r| self.cut(rows.at(r).unwrap_or(0), count));
        let cuts = cuts.collect_vec();
        (0..count).map(|position| Int::per_rank(cuts.iter().map(|cut| cut[position]))).collect()
    }

    /// A shape with as many elements, now and then another on some ranks.
    fn reshaped(&mut self, shape: &[Int]) -> Vec<Int> {
        let mut new = shape.to_vec();
        for _ in 0..self.random.usize(..3) {
            let (at, factor) = (self.random.usize(..=new.len()), self.size());
            let divides = |size: &Int| size.modulo(&factor) == Int::Const(0);
            match (self.random.u8(..4), &new[at..]) {
                (0, [a, b, ..]) => drop(new.splice(at..at + 2, [a * b])),
                (1, [_, _, ..]) => new.swap(at, at + 1),
                (2, [size, ..]) if divides(size) => {
                    drop(new.splice(at..=at, [size.floor_div(&factor), factor]));
                }
                _ => new.insert(at, Int::Const(1)),
            }
        }
        if let [.., a, b] = &mut new[..]
            && self.chance(0.15)
        {
            let swapped = Int::per_rank((0..self.world_size()).map(|_| self.random.i64(0..=1)));
            let gap = &(&*b - &*a) * &swapped;
            (*a, *b) = (&*a + &gap, &*b - &gap);
        }
        new
    }
}

/// The world, a mesh axis, or parts of any sizes, with the ranks in order or shuffled.
fn group(ranks: usize, random: &mut Rng) -> Group {
    let mut order = (0..ranks).collect_vec();
    if random.bool() {
        random.shuffle(&mut order);
    }
    let divisors = (2..=ranks).filter(|&size| ranks.is_multiple_of(size)).collect_vec();
    let size = match random.u8(..8) {
        0..3 => ranks,
        3..7 => divisors[random.usize(..divisors.len())],
        _ => random.usize(1..=ranks),
    };
    let parts = order.chunks(size).map(<[usize]>::to_vec).collect();
    Group::new(ranks, parts).expect("each rank is listed once")
}

/// The ranks at equal positions of `axis`, if it is an axis of a mesh. Now and then it is a near
/// miss: it crosses `axis` at unequal positions, or leaves the ranks at one position apart.
fn other_axis(axis: &Group, random: &mut Rng) -> Option<Group> {
    let size = axis.size().as_const().filter(|&size| size > 1 && axis.parts().len() > 1)?;
    let column = |at: usize| axis.parts().iter().map(|part| part[at]).collect_vec();
    let mut columns = (0..size as usize).map(column).collect_vec();
    match random.u8(..6) {
        0 => (columns[0][0], columns[1][0]) = (columns[1][0], columns[0][0]),
        1 => {
            let apart = columns.remove(0);
            columns.extend(apart.into_iter().map(|rank| vec![rank]));
        }
        _ => {}
    }
    Group::new(axis.world_size(), columns).ok()
}

/// The `receive` that matches `send` in an `all_to_all_v` on `group`.
fn received(send: Option<&Attr>, group: &Group) -> Attr {
    let send = send.and_then(Attr::as_list).unwrap_or_default();
    let sent = |position: usize, to: usize| {
        send.get(group.position(to))?.as_int()?.at(*group.peers(to).get(position)?)
    };
    let from = |position| (0..group.world_size()).map(move |to| sent(position, to).unwrap_or(0));
    Attr::list((0..send.len()).map(|position| Int::per_rank(from(position))))
}
