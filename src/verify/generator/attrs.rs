//! Draws the attributes of an operator, so that they are likely to suit its operands.

use itertools::Itertools;

use super::Generator;
use crate::ir::{ATTENTION_KERNELS, Attr, AttrKind, Group, Int, Op, ReduceOp, Type};

impl Generator {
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
            (Op::Slice, "start" | "end" | "step", _) | (Op::TopK, "count", _)
                if let Some(number) = self.favourite().map(Int::Const)
                    && !extent.somewhere_below(&number) =>
            {
                number.into()
            }
            // A program often takes the chunk at its own position.
            (Op::Slice, "start", _) if self.chance(0.1) => {
                (&group.positions() * &extent.floor_div(group.size())).into()
            }
            (Op::Slice, "start", _) => self.up_to(&extent).smaller(&self.up_to(&extent)).into(),
            (Op::Slice, "end", _) => {
                let start = earlier("start").and_then(Attr::as_int).unwrap_or(&Int::Const(0));
                let chunk = extent.floor_div(group.size());
                if *start == &group.positions() * &chunk && self.chance(0.7) {
                    return (start + &chunk).into();
                }
                let spare = self.up_to(&(&extent - start));
                if self.chance(0.5) { start + &spare } else { &extent - &spare }.into()
            }
            (Op::Slice, "step", _) => {
                let most = if self.chance(0.3) { 3 } else { 1 };
                (&self.up_to(&Int::Const(most)) + &Int::Const(1)).into()
            }
            (Op::Broadcast, "root", _) => self.random.usize(..group.peers(0).len()).into(),
            (Op::Permute, "source", _) => self.sources().into(),
            (Op::Permute, "group", _) => self.groups[0].clone().into(),
            (Op::TopK, "count", _) => self.up_to(&extent).at(0).unwrap_or(0).into(),
            (_, "offset", _) if op.attends() => {
                let usual = &self.up_to(&Int::Const(4)) - &self.up_to(&Int::Const(2));
                self.favourite().map_or(usual, Int::Const).into()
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
                let mentioned = mentioned.filter(|_| self.chance(0.3));
                self.favourite().map(Int::Const).or(mentioned).unwrap_or(usual).into()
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

/// The `receive` that matches `send` in an `all_to_all_v` on `group`.
fn received(send: Option<&Attr>, group: &Group) -> Attr {
    let send = send.and_then(Attr::as_list).unwrap_or_default();
    let sent = |position: usize, to: usize| {
        send.get(group.position(to))?.as_int()?.at(*group.peers(to).get(position)?)
    };
    let from = |position| (0..group.world_size()).map(move |to| sent(position, to).unwrap_or(0));
    Attr::list((0..send.len()).map(|position| Int::per_rank(from(position))))
}
