//! Validates a plan, so that a bad one cannot access memory out of bounds or hang.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use super::{
    ALIGNMENT, Collective, CollectiveKind, Combine, Expr, Kernel, Matmul, Op, Plan, Scatter, View,
    Work,
};
use crate::{DType, Error, Peers, Result, Tensor, Tensors};

type Check<T = ()> = std::result::Result<T, &'static str>;

type Reaches = Vec<Range<usize>>;

fn require(condition: bool, otherwise: &'static str) -> Check {
    condition.then_some(()).ok_or(otherwise)
}

impl Plan {
    /// Checks that every step is well typed, stays inside its buffers, and finds them ready.
    pub fn validate(&self) -> Result<()> {
        let at =
            |name: &str, check: Check| check.map_err(|e| Error::Plan(format!("`{name}`: {e}")));
        let placed = |b: &Range<usize>| b.start.is_multiple_of(ALIGNMENT) && b.start <= b.end;
        at("arena", require(self.buffers.iter().all(placed), "a buffer is not aligned"))?;
        for (name, view) in self.tensors() {
            at(name, self.reach(view).and_then(|_| contiguous(view)))?;
        }
        self.steps.iter().try_for_each(|step| at(&step.name, self.check(&step.work)))?;
        self.check_order()
    }

    /// Does all that must precede a run: [meets](Self::meet) the other ranks, and returns the tensor
    /// for each input that is not kept, with its place.
    pub fn admit<'a>(
        &self,
        inputs: &'a Tensors,
        peers: &mut dyn Peers,
    ) -> Result<Vec<(Range<usize>, &'a Tensor)>> {
        self.meet(peers)?;
        let given = self.inputs.iter().filter(|(name, _)| !self.kept.contains(name));
        given
            .map(|(name, view)| Ok((self.bytes_of(view), find_input(inputs, name, view)?)))
            .collect()
    }

    /// Validates the plan, and checks with the other ranks that their collectives match.
    pub fn meet(&self, peers: &mut dyn Peers) -> Result<()> {
        self.validate()?;
        if self.rank != peers.rank() {
            return Err(Error::Plan(format!("it is the plan of rank {}", self.rank)));
        }
        let own: Vec<_> = self.collectives().map(signature).collect();
        let all = peers.share(own.concat())?;
        let unmet =
            |n, rank| Error::Plan(format!("collective {n} does not meet that of rank {rank}"));
        if let Some(rank) = all.iter().position(|theirs| theirs.len() != 8 * own.len()) {
            return Err(unmet(own.len().min(all[rank].len() / 8), rank));
        }
        for (n, collective) in self.collectives().enumerate() {
            let meets = |rank: usize| all.get(rank).is_some_and(|b| b.as_chunks().0[n] == own[n]);
            if let Some(&rank) = collective.members.iter().find(|&&rank| !meets(rank)) {
                return Err(unmet(n, rank));
            }
        }
        Ok(())
    }

    /// The bytes of the arena between the first and the last that `view` touches.
    fn reach(&self, view: &View) -> Check<Range<usize>> {
        let buffer = self.buffers.get(view.buffer.0).ok_or("no such buffer")?;
        require(view.shape.len() == view.strides.len(), "a view lacks a stride")?;
        if view.is_empty() {
            return Ok(0..0);
        }
        let (reach, size) = (view.reach(), view.dtype.size());
        let inside = reach.start >= 0 && reach.end <= (buffer.len() / size) as i128;
        require(inside && view.len() <= isize::MAX as usize, "a view leaves its buffer")?;
        Ok(buffer.start + reach.start as usize * size..buffer.start + reach.end as usize * size)
    }

    fn check(&self, work: &Work) -> Check {
        let reach = |views: Vec<&View>| -> Check<Reaches> {
            views.into_iter().map(|view| self.reach(view)).collect()
        };
        let (mut read, written) = match work {
            Work::Kernel(kernel) => self.check_kernel(kernel)?,
            _ => (reach(work.reads())?, reach(work.writes())?),
        };
        match work {
            Work::Kernel(_) | Work::Wait(_) => {}
            Work::Matmul(matmul) => check_matmul(matmul)?,
            Work::Cumsum { input, out } => {
                check_lines(input, out, input.dtype.compute() == out.dtype.compute())?;
            }
            Work::Argsort { input, out, .. } => check_lines(input, out, out.dtype == DType::I64)?,
            Work::Scatter(scatter) => check_scatter(scatter)?,
            Work::Collective(collective) => {
                check_collective(collective, self.rank)?;
                let reduces = matches!(collective.kind, CollectiveKind::AllReduce(_));
                if reduces && collective.peer_kernel.is_none() && read == written {
                    read.clear();
                }
            }
        }
        read.extend(self.inputs.iter().map(|(_, view)| self.buffers[view.buffer.0].clone()));
        let apart = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start) >= a.end.min(b.end);
        let safe = written.iter().all(|written| read.iter().all(|read| apart(read, written)));
        require(safe, "it overwrites what it reads, or an input")
    }

    /// Returns what the kernel reads and what it writes.
    fn check_kernel(&self, kernel: &Kernel) -> Check<(Reaches, Reaches)> {
        let ndim = kernel.shape.len();
        let fits = |view: &View| view.shape == kernel.shape && view.strides.len() == ndim;
        let mut views = kernel.loads().chain(kernel.stores.iter().map(|store| &store.to));
        require(kernel.reduced.len() == ndim && views.all(fits), "shapes differ")?;

        let (mut read, mut written) = (Vec::new(), Vec::new());
        for (id, expr) in kernel.exprs.iter().enumerate() {
            check_expr(expr, &kernel.exprs[..id], ndim)?;
            match &expr.op {
                Op::Load(view) => read.push(self.reach(view)?),
                Op::Gather { base, size, stride, .. } => {
                    let mut all = base.repeat(0, *size);
                    all.strides[0] = *stride;
                    read.push(self.reach(&all)?);
                }
                _ => {}
            }
        }
        for store in &kernel.stores {
            let value = kernel.exprs.get(store.value).ok_or("no such expression")?;
            require(value.dtype.compute() == store.to.dtype.compute(), "a store needs a cast")?;
            let mut to = store.to.clone();
            for dim in (0..ndim).filter(|&dim| store.reduce.is_some() && kernel.reduced[dim]) {
                require(to.strides[dim] == 0, "a reduction's result moves")?;
                to.shape[dim] = 1;
            }
            written.push(self.reach(&to)?);
        }
        Ok((read, written))
    }
}

fn find_input<'a>(inputs: &'a Tensors, name: &str, view: &View) -> Result<&'a Tensor> {
    let wanted = || format!("{}{:?}", view.dtype, view.shape);
    let tensor = inputs.get(name);
    match tensor.ok_or_else(|| Error::Input(format!("input `{name}` ({}) is missing", wanted())))? {
        tensor if tensor.dtype() == view.dtype && tensor.shape() == view.shape => Ok(tensor),
        tensor => Err(Error::Input(format!(
            "input `{name}` must be {}, but is {}{:?}",
            wanted(),
            tensor.dtype(),
            tensor.shape()
        ))),
    }
}

/// A hash of all that the members of a collective must agree on.
fn signature(Collective { members, kind, input, out, peer_kernel }: &Collective) -> [u8; 8] {
    let len = (!matches!(kind, CollectiveKind::AllToAll { .. })).then(|| input.len());
    let how = peer_kernel.as_ref().map(|kernel| (kernel.share, kernel.overlaps, &input.shape));
    let mut hasher = DefaultHasher::new();
    (members, input.dtype, len, how).hash(&mut hasher);
    match kind {
        CollectiveKind::AllToAllOnDevice(splits) => (splits.padded, &out.shape).hash(&mut hasher),
        _ => kind.hash(&mut hasher),
    }
    hasher.finish().to_le_bytes()
}

fn contiguous(view: &View) -> Check {
    require(view.is_contiguous(), "a view is not contiguous")
}

fn check_expr(Expr { dtype, op }: &Expr, earlier: &[Expr], ndim: usize) -> Check {
    let of = |&id: &usize| {
        earlier.get(id).map(|expr| expr.dtype.compute()).ok_or("an operand is not yet computed")
    };
    let own = dtype.compute();
    let typed = match op {
        Op::Load(view) => view.dtype == *dtype,
        Op::Gather { base, index, .. } => base.dtype == *dtype && !of(index)?.is_float(),
        Op::Constant(_) => true,
        Op::Coordinate(weights) => weights.len() == ndim && *dtype == DType::I64,
        Op::Cast(x) => of(x).map(|_| true)?,
        Op::Unary(op, x) => of(x)? == own && op.accepts(own),
        Op::Binary(op, x, y) if op.compares() => of(x)? == of(y)? && *dtype == DType::Bool,
        Op::Binary(op, x, y) => of(x)? == own && of(y)? == own && op.accepts(own),
        Op::Select(condition, x, y) => !of(condition)?.is_float() && of(x)? == own && of(y)? == own,
    };
    require(typed, "an expression is ill-typed")
}

fn check_matmul(Matmul { a, b, addend, out, .. }: &Matmul) -> Check {
    let ([batch @ .., m, n], [.., k]) = (&out.shape[..], &a.shape[..]) else {
        return Err("a matrix needs two dimensions");
    };
    let is = |view: &View, dtype, rows, columns| {
        view.dtype == dtype && view.shape == [batch, &[rows, columns]].concat()
    };
    let fits = is(a, b.dtype, *m, *k)
        && is(b, a.dtype, *k, *n)
        && [a.dtype, a.dtype.compute()].contains(&out.dtype)
        && addend.iter().all(|(_, c)| is(c, out.dtype, *m, *n));
    require(fits, "the matrices do not fit")
}

fn check_lines(input: &View, out: &View, typed: bool) -> Check {
    require(typed && !input.shape.is_empty() && input.shape == out.shape, "the result does not fit")
}

fn check_scatter(Scatter { base, index, source, out, .. }: &Scatter) -> Check {
    let fits = match (&out.shape[..], &index.shape[..]) {
        ([_, row @ ..], [rows]) => {
            base.shape == out.shape && source.shape == [&[*rows], row].concat()
        }
        _ => false,
    };
    let typed = base.dtype == out.dtype && source.dtype == out.dtype && !index.dtype.is_float();
    require(fits && typed, "the rows do not fit")
}

fn check_collective(collective: &Collective, rank: usize) -> Check {
    let Collective { members, kind, input, out, peer_kernel } = collective;
    require(
        peer_kernel.is_none() || collective.suits_a_kernel(),
        "no kernel can read its operands",
    )?;
    contiguous(input).and(contiguous(out))?;
    let position = collective.position(rank).ok_or("the rank is not in its group")?;
    let distinct = members.iter().enumerate().all(|(i, member)| !members[..i].contains(member));
    require(distinct, "a rank is twice in a group")?;
    if let CollectiveKind::AllReduce(how) | CollectiveKind::ReduceScatter(how) = kind {
        require(*how != Combine::Average || out.dtype.is_float(), "an average needs floats")?;
        let is_unfit =
            matches!(how, Combine::Reduce(reduce) if !reduce.combiner().accepts(out.dtype));
        require(!is_unfit, "a bitwise reduction needs bools or integers")?;
    }
    let count = members.len();
    let fits = match kind {
        CollectiveKind::AllGather => input.len().checked_mul(count) == Some(out.len()),
        CollectiveKind::ReduceScatter(_) => out.len().checked_mul(count) == Some(input.len()),
        CollectiveKind::AllReduce(_) => input.len() == out.len(),
        CollectiveKind::Broadcast { root } => input.len() == out.len() && *root < count,
        CollectiveKind::AllToAllOnDevice(_) => {
            let row = |view: &View| view.shape.get(1..).map(<[usize]>::to_vec);
            peer_kernel.is_some() && row(input).is_some() && row(input) == row(out)
        }
        CollectiveKind::AllToAll { counts } => {
            let add = |sum: usize, count: usize| sum.saturating_add(count);
            counts.len() == count
                && counts.iter().all(|sent| sent.len() == count)
                && counts[position].iter().copied().fold(0, add) == input.len()
                && counts.iter().map(|sent| sent[position]).fold(0, add) == out.len()
        }
    };
    require(fits && input.dtype == out.dtype, "the result does not fit")
}
