//! Generates the source of a fused kernel.
//!
//! A thread owns one pack (a run of adjacent output elements), and loops over its share of the
//! reduced dimensions. The division of work depends only on the shape, never on the GPU or on
//! timing, so equal inputs give equal bits on every rank.

use commsat_runtime::plan::{Expr, Kernel, Op, Store, View};

use super::source::{Function, computed, constant, emit, offset};
use super::{Builder, THREADS};

/// The widest access that a thread can make.
const PACK_BYTES: usize = 16;
/// Enough blocks to fill any GPU so far, about twice over.
const ENOUGH_BLOCKS: usize = 2048;
/// A reduction is not split across blocks if each thread would loop fewer times than this.
const MIN_ITERATIONS: usize = 4;

/// Describes how the elements of a kernel are divided among threads.
struct Tiling {
    /// Neighbouring points along the last dimension that form a pack.
    lanes: usize,
    last_is_reduced: bool,
    /// The number of packs along the kept dimensions, and along the reduced ones.
    kept: usize,
    reduced: usize,
    /// This many threads of a block share each reduction.
    turns: usize,
    /// This many blocks share each reduction. If several do, a second kernel combines them.
    splits: usize,
}

impl Tiling {
    fn new(kernel: &Kernel) -> Self {
        let last = kernel.shape.len() - 1;
        let widest =
            views(kernel).filter(|view| view.strides[last] == 1).map(|v| v.dtype.size()).max();
        let fit = widest.map_or(1, |size| PACK_BYTES / size);
        let lanes = 1 << (fit | kernel.shape[last]).trailing_zeros();
        let last_is_reduced = kernel.reduced[last];
        let packs =
            |reduced| kernel.extent(reduced) / if reduced == last_is_reduced { lanes } else { 1 };
        let (kept, reduced) = (packs(false), packs(true));

        // Neighbouring threads go along the last dimension, so that their accesses coalesce.
        let room =
            if last_is_reduced { THREADS } else { THREADS / kept.next_power_of_two().min(32) };
        let turns = reduced.next_power_of_two().min(room);
        let mut tiling = Self { lanes, last_is_reduced, kept, reduced, turns, splits: 1 };
        let wanted = ENOUGH_BLOCKS / tiling.blocks_per_split().max(1);
        tiling.splits = wanted.min(reduced / (turns * MIN_ITERATIONS)).max(1);
        tiling
    }

    fn blocks_per_split(&self) -> usize {
        self.kept.div_ceil(THREADS / self.turns)
    }

    /// Returns the distance between the indices of two threads that share a reduction.
    fn apart(&self) -> usize {
        if self.last_is_reduced { 1 } else { THREADS / self.turns }
    }
}

fn views(kernel: &Kernel) -> impl Iterator<Item = &View> {
    kernel.loads().chain(kernel.stores.iter().map(|store| &store.to))
}

impl Builder<'_> {
    pub(super) fn kernel(&mut self, kernel: &Kernel) {
        let mut kernel = kernel.coalesced();
        let tiling = Tiling::new(&kernel);
        let second_stage = (tiling.splits > 1).then(|| self.split(&mut kernel, tiling.splits));
        let generator =
            Generator { builder: self, kernel: &kernel, tiling: &tiling, out: Function::default() };
        let function = generator.generate();
        self.launch(function, tiling.blocks_per_split() * tiling.splits);
        if let Some(second_stage) = second_stage.filter(|stage| !stage.stores.is_empty()) {
            self.kernel(&second_stage);
        }
    }

    /// Sends each reduction to scratch, one row for each split, and returns the kernel that
    /// reduces those rows.
    fn split(&mut self, kernel: &mut Kernel, splits: usize) -> Kernel {
        let dims = kernel.shape.iter().zip(&kernel.reduced);
        let kept = dims.map(|(&size, &reduced)| if reduced { 1 } else { size });
        let mut second = Kernel::new(&Vec::from_iter([splits].into_iter().chain(kept)));
        second.reduced[0] = true;
        for Store { reduce, to, .. } in &mut kernel.stores {
            let Some(reduce) = *reduce else { continue };
            let rows = self.scratch(to.dtype.compute(), &second.shape);
            let value = second.load(&rows);
            second.reduce(reduce, value, &View { shape: second.shape[1..].to_vec(), ..to.clone() });
            *to =
                View::row_major(rows.buffer, rows.dtype, &rows.shape[1..]).broadcast(&kernel.shape);
        }
        second
    }
}

struct Generator<'a> {
    builder: &'a Builder<'a>,
    kernel: &'a Kernel,
    tiling: &'a Tiling,
    out: Function,
}

impl Generator<'_> {
    fn generate(mut self) -> Function {
        let Tiling { lanes, kept, reduced, turns, splits, .. } = *self.tiling;
        let kernel = self.kernel;
        self.locate_thread();
        for (id, Store { reduce, to, .. }) in kernel.stores.iter().enumerate() {
            if let Some(reduce) = reduce {
                let identity = constant(to.dtype.compute(), reduce.identity(to.dtype));
                emit!(self.out, "{:?}::Value total{id}[{lanes}];", to.dtype);
                emit!(self.out, "for (auto& total : total{id}) total = {identity};");
            }
        }
        emit!(self.out, "if (kept < {kept})");
        emit!(
            self.out,
            "#pragma unroll {}",
            if reduced > turns * splits { MIN_ITERATIONS } else { 1 }
        );
        emit!(
            self.out,
            "for (Count r = split * {turns} + turn; r < {reduced}; r += {}) {{",
            turns * splits
        );
        self.loop_body();
        emit!(self.out, "}}");
        for (id, store) in kernel.stores.iter().enumerate() {
            self.finish_reduction(id, store);
        }
        self.out
    }

    fn locate_thread(&mut self) {
        let (tiling, kernel) = (self.tiling, self.kernel);
        let span = |strides: &[isize]| -> usize {
            kernel
                .shape
                .iter()
                .zip(strides)
                .map(|(size, s)| size.saturating_mul(s.unsigned_abs()))
                .sum()
        };
        let weights = kernel.exprs.iter().filter_map(|expr| match &expr.op {
            Op::Coordinate(weights) => Some(weights),
            _ => None,
        });
        let spans =
            views(kernel).map(|view| &view.strides).chain(weights).map(|strides| span(strides));
        let small = spans.chain([tiling.kept, tiling.reduced]).all(|span| span < 1 << 30);
        let (count, index) = if small { ("u32", "int") } else { ("u64", "i64") };
        emit!(self.out, "typedef {count} Count; typedef {index} Index;");

        let (turns, owners, blocks) =
            (tiling.turns, THREADS / tiling.turns, tiling.blocks_per_split());
        let (turn, owner) = match tiling.last_is_reduced {
            true => (format!("% {turns}"), format!("/ {turns}")),
            false => (format!("/ {owners}"), format!("% {owners}")),
        };
        let (split, block) = match tiling.splits {
            1 => ("0".into(), "blockIdx.x".into()),
            _ => (format!("blockIdx.x / {blocks}"), format!("blockIdx.x % {blocks}")),
        };
        let turn = if turns == 1 { "0".into() } else { format!("threadIdx.x {turn}") };
        emit!(self.out, "const Count split = {split}, turn = {turn};");
        emit!(self.out, "const Count kept = Count({block}) * {owners} + threadIdx.x {owner};");
    }

    fn loop_body(&mut self) {
        let (kernel, lanes) = (self.kernel, self.tiling.lanes);
        for (id, expr) in kernel.exprs.iter().enumerate() {
            if let Op::Load(view) = &expr.op {
                let access = self.access(view, lanes, "");
                emit!(self.out, "const auto in{id} = load{access});");
            }
        }
        let stores = || kernel.stores.iter().enumerate();
        for (id, Store { to, .. }) in stores().filter(|(_, store)| store.reduce.is_none()) {
            emit!(self.out, "Pack<{:?}::Stored, {lanes}> out{id};", to.dtype);
        }
        emit!(self.out, "#pragma unroll");
        emit!(self.out, "for (int lane = 0; lane < {lanes}; ++lane) {{");
        for (id, expr) in kernel.exprs.iter().enumerate() {
            let value = self.value(id, expr);
            emit!(self.out, "    const {:?}::Value v{id} = {value};", expr.dtype);
        }
        for (id, Store { value, reduce, to }) in stores() {
            match reduce.map(|reduce| reduce.combiner()) {
                Some(op) => {
                    emit!(self.out, "    total{id}[lane] = {op:?}(total{id}[lane], v{value});")
                }
                None => emit!(self.out, "    out{id}.at[lane] = {:?}::encode(v{value});", to.dtype),
            }
        }
        emit!(self.out, "}}");
        for (id, Store { to, .. }) in stores().filter(|(_, store)| store.reduce.is_none()) {
            let access = self.access(to, lanes, "");
            emit!(self.out, "store{access}, out{id});");
        }
    }

    fn value(&mut self, id: usize, expr @ Expr { dtype, op }: &Expr) -> String {
        match *op {
            Op::Load(_) => format!("{dtype:?}::decode(in{id}.at[lane])"),
            Op::Gather { ref base, index, size, stride } => {
                let (pointer, at) =
                    (self.out.pointer(self.builder, base), self.lane_offset(&base.strides));
                let fault = self.out.fault(self.builder);
                let bits =
                    format!("gather({pointer} + ({at}), v{index}, {size}, {stride}, {fault})");
                format!("{dtype:?}::decode({bits})")
            }
            Op::Coordinate(ref weights) => self.lane_offset(weights),
            _ => computed(expr),
        }
    }

    fn finish_reduction(&mut self, id: usize, Store { reduce, to, .. }: &Store) {
        let Some(op) = reduce.map(|reduce| reduce.combiner()) else { return };
        let Tiling { mut lanes, kept, turns, .. } = *self.tiling;
        let (dtype, apart) = (to.dtype, self.tiling.apart());
        if self.tiling.last_is_reduced {
            for lane in 1..std::mem::replace(&mut lanes, 1) {
                emit!(self.out, "total{id}[0] = {op:?}(total{id}[0], total{id}[{lane}]);");
            }
        }
        emit!(self.out, "Pack<{dtype:?}::Stored, {lanes}> result{id};");
        for lane in 0..lanes {
            let total = format!(
                "across_turns<{turns}, {apart}, {dtype:?}::Value, {op:?}>(total{id}[{lane}], turn)"
            );
            emit!(self.out, "result{id}.at[{lane}] = {dtype:?}::encode({total});");
        }
        let access =
            self.access(to, lanes, &format!(" + i64(split) * {}", self.kernel.extent(false)));
        emit!(self.out, "if (turn == 0 && kept < {kept}) store{access}, result{id});");
    }

    /// The template arguments, address and stride of a `load` or `store` of this thread's pack.
    fn access(&mut self, view: &View, lanes: usize, skip: &str) -> String {
        let (&stride, outer) =
            view.strides.split_last().expect("a coalesced kernel has a dimension");
        let on_boundary = |offset: &isize| offset % lanes as isize == 0;
        let aligned = stride == 1 && outer.iter().chain([&view.offset]).all(on_boundary);
        let (pointer, at) = (self.out.pointer(self.builder, view), self.pack_offset(&view.strides));
        format!("<{lanes}, {aligned}>({pointer} + ({at}){skip}, {stride}")
    }

    fn pack_offset(&self, strides: &[isize]) -> String {
        let (kernel, last) = (self.kernel, strides.len() - 1);
        let in_packs = |dim: usize| {
            let lanes = if dim == last { self.tiling.lanes } else { 1 };
            (kernel.shape[dim] / lanes, strides[dim] * lanes as isize)
        };
        let dims =
            |reduced| (0..=last).filter(move |&dim| kernel.reduced[dim] == reduced).map(in_packs);
        format!("{} + {}", offset("kept", dims(false)), offset("r", dims(true)))
    }

    fn lane_offset(&self, strides: &[isize]) -> String {
        format!("{} + Index(lane) * {}", self.pack_offset(strides), strides[strides.len() - 1])
    }
}
