//! Turns the kernels that follow an all_reduce into work on one row in registers.
//!
//! A thread keeps the same packs (runs of adjacent elements) of a row throughout. The epilogue ends
//! before the first step that needs an earlier result from another thread's registers.

use commsat_runtime::DType;
use commsat_runtime::plan::{Binary, BufferId, Expr, ExprId, Kernel, Op, Store, View, Work};

use crate::program::Builder;
use crate::program::source::{Function, computed, constant, emit, offset};

/// The bytes of eight 64-bit elements.
const WIDEST_PACK: usize = 64;

/// Describes how a row is divided among the threads of a block.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub rows: usize,
    pub width: usize,
    /// The neighbouring elements that form a pack.
    pub lanes: usize,
    pub threads: usize,
}

impl Tiling {
    pub fn packs(self) -> usize {
        self.width / self.lanes
    }

    /// How many packs a thread holds.
    fn turns(self) -> usize {
        self.packs().div_ceil(self.threads)
    }

    /// The view's offset and its strides from row to row and along one, if it has such strides.
    fn place(self, view: &View) -> Option<(isize, [isize; 2])> {
        let &width = view.shape.last()?;
        let matrix =
            view.reshape(&[view.len() / width, width])?.broadcast(&[self.rows, self.width]);
        Some((matrix.offset, [matrix.strides[0], matrix.strides[1]]))
    }
}

/// A result that is in registers, as the variable `held<its index>`.
#[derive(Clone)]
struct Held {
    view: View,
    /// Whether it is a number for the whole row, or else an array of the thread's elements.
    is_per_row: bool,
}

#[derive(Clone)]
pub(super) struct Epilogue<'a> {
    pub tiling: Tiling,
    kernels: Vec<&'a Kernel>,
    /// The sum, and then each kernel's stores.
    held: Vec<Held>,
    /// These buffers are read after the epilogue, so they must be written to memory.
    lasting: Vec<BufferId>,
    /// If the ranks share out the rows: their number, and where each held result starts in a share.
    shared: Option<(usize, Vec<usize>)>,
}

impl<'a> Epilogue<'a> {
    /// Takes up to `most` of the steps after the builder's current one, whose result is `sum`.
    pub fn new(builder: &Builder<'a>, tiling: Tiling, sum: &View, most: usize) -> Self {
        let (plan, first) = (builder.plan, builder.step + 1);
        let held = vec![Held { view: sum.clone(), is_per_row: false }];
        let mut epilogue = Self { tiling, kernels: vec![], held, lasting: vec![], shared: None };
        let collective = &plan.steps[builder.step].work;
        let mut used =
            Vec::from_iter(collective.reads().iter().chain([&sum]).map(|view| view.buffer));
        for step in plan.steps[first..].iter().take(most) {
            let Work::Kernel(kernel) = &step.work else { break };
            used.extend(kernel.loads().map(|view| view.buffer));
            // Rows run concurrently, so no step may reuse the memory of another.
            let is_fresh = |store: &Store| {
                let own = &plan.buffers[store.to.buffer.0];
                let mut others = used.iter().map(|buffer| &plan.buffers[buffer.0]);
                let apart = others.all(|other| own.end <= other.start || other.end <= own.start);
                used.push(store.to.buffer);
                apart
            };
            if !(kernel.stores.iter().all(is_fresh) && epilogue.fits(kernel)) {
                break;
            }
            epilogue.kernels.push(kernel);
            let is_narrow = epilogue.is_per_row(kernel);
            epilogue.held.extend(kernel.stores.iter().map(|Store { reduce, to, .. }| Held {
                view: to.clone(),
                is_per_row: is_narrow || reduce.is_some(),
            }));
        }
        let later =
            plan.steps[first + epilogue.steps()..].iter().flat_map(|step| step.work.reads());
        let read = later.chain(plan.outputs.iter().map(|(_, view)| view)).map(|view| view.buffer);
        epilogue.lasting = read.filter(|&buffer| epilogue.holder(buffer).is_some()).collect();
        epilogue
    }

    /// The epilogue that writes its results to `shares(position)`, if they fit in so many `bytes`.
    pub fn shared_among(self, ranks: usize, bytes: usize) -> Option<Self> {
        let (Tiling { rows, width, .. }, mut end) = (self.tiling, 0);
        let starts = self.held.iter().map(|Held { view, is_per_row }| {
            let (start, columns) = (end, if *is_per_row { 1 } else { width });
            if self.lasting.contains(&view.buffer) {
                (view.len() == rows * columns).then_some(())?;
                let len = rows.div_ceil(ranks) * columns * view.dtype.size();
                end += len.next_multiple_of(WIDEST_PACK);
            }
            Some(start)
        });
        let starts = starts.collect::<Option<_>>()?;
        (end <= bytes).then_some(Self { shared: Some((ranks, starts)), ..self })
    }

    /// Copies the results for the variable `row` from the share of the rank that has made them.
    pub fn fetch(&self, builder: &Builder, out: &mut Function) {
        for (index, held) in self.held.iter().enumerate() {
            let is_lasting = self.lasting.contains(&held.view.buffer);
            let Some(from) = self.place_in_share(index).filter(|_| is_lasting) else { continue };
            if held.is_per_row {
                let (pointer, at) = (out.pointer(builder, &held.view), row_offset(&held.view));
                emit!(out, "if (threadIdx.x == 0) {pointer}[{at}] = {from};");
            } else {
                let access = access(builder, out, &held.view, self.tiling.lanes);
                self.for_each_pack(out);
                emit!(out, "    store{access}, {from}); }}");
            }
        }
    }

    /// Where the current pack of a held result, or its number, lies if the ranks share out the rows.
    fn place_in_share(&self, index: usize) -> Option<String> {
        let ((ranks, starts), Held { view, is_per_row }) =
            (self.shared.as_ref()?, &self.held[index]);
        let (stored, start) = (format!("{:?}::Stored", view.dtype), starts[index]);
        let (unit, at) = match is_per_row {
            true => (stored, String::new()),
            false => (
                format!("Pack<{stored}, {}>", self.tiling.lanes),
                format!(" * {} + pack", self.tiling.packs()),
            ),
        };
        Some(format!("(({unit}*)(shares(row % {ranks}) + {start}))[row / {ranks}{at}]"))
    }

    pub fn steps(&self) -> usize {
        self.kernels.len()
    }

    /// A kernel is over all elements, over the rows, or over the elements of a single row.
    fn fits(&self, kernel: &Kernel) -> bool {
        let (Tiling { rows, width, .. }, points) =
            (self.tiling, kernel.shape.iter().product::<usize>());
        let (Some(&last), Some((_, leading))) = (kernel.shape.last(), kernel.reduced.split_last())
        else {
            return false;
        };
        let reduces = kernel.stores.iter().any(|store| store.reduce.is_some());
        let is_shaped = match reduces {
            true => {
                (points, last) == (rows * width, width)
                    && kernel.reduced[leading.len()]
                    && !leading.contains(&true)
            }
            false => [(rows * width, width), (rows, 1), (width, width)].contains(&(points, last)),
        };
        let is_at_hand = |op: &Op| match op {
            Op::Load(view) => self.holder(view.buffer).is_none_or(|index| {
                let (own, theirs) = (self.tiling.place(view), &self.held[index].view);
                own.is_some() && own == self.tiling.place(theirs) && view.dtype == theirs.dtype
            }),
            Op::Gather { .. } | Op::Coordinate(_) => false,
            _ => true,
        };
        is_shaped && kernel.exprs.iter().all(|expr| is_at_hand(&expr.op))
    }

    fn is_per_row(&self, kernel: &Kernel) -> bool {
        kernel.shape.last() != Some(&self.tiling.width)
    }

    fn holder(&self, buffer: BufferId) -> Option<usize> {
        self.held.iter().position(|held| held.view.buffer == buffer)
    }

    /// The work on the variable `row`, where `sum` is an expression for the sum of its `pack`.
    pub fn generate(&self, builder: &Builder, out: &mut Function, sum: &str) {
        let (dtype, lanes) = (self.held[0].view.dtype, self.tiling.lanes);
        for (index, Held { view, is_per_row }) in self.held.iter().enumerate() {
            let sizes = if *is_per_row {
                String::new()
            } else {
                format!("[{}][{lanes}]", self.tiling.turns())
            };
            emit!(out, "{:?}::Value held{index}{sizes};", view.dtype);
        }
        self.for_each_pack(out);
        emit!(out, "    const auto sum = {sum};");
        self.for_each_lane(out);
        emit!(out, "        held0[turn][lane] = {dtype:?}::decode(sum.at[lane]);");
        emit!(out, "    }}");
        self.store(builder, out, 0);
        emit!(out, "}}");
        let mut first = 1;
        for kernel in &self.kernels {
            self.kernel(builder, out, kernel, first);
            first += kernel.stores.len();
        }
    }

    /// `first` is the index among those held of the kernel's first store.
    fn kernel(&self, builder: &Builder, out: &mut Function, kernel: &Kernel, first: usize) {
        let stores = || (first..).zip(&kernel.stores);
        let reductions = || stores().filter_map(|(index, s)| Some((index, s.reduce?, s.to.dtype)));
        for (index, reduce, dtype) in reductions() {
            emit!(out, "held{index} = {};", constant(dtype.compute(), reduce.identity(dtype)));
        }
        let is_per_row = self.is_per_row(kernel);
        match is_per_row {
            true => emit!(out, "{{ const int pack = 0;"),
            false => self.for_each_pack(out),
        }
        let lanes = if is_per_row { 1 } else { self.tiling.lanes };
        for (id, expr) in kernel.exprs.iter().enumerate() {
            if let Op::Load(view) = &expr.op
                && self.holder(view.buffer).is_none()
            {
                let access = access(builder, out, view, lanes);
                emit!(out, "    const auto in{id} = load{access});");
            }
        }
        // A pack can be computed again unless it has gone into a reduction.
        let divides = kernel.exprs.iter().any(|expr| self.row_division(kernel, expr).is_some());
        if divides && !is_per_row && reductions().next().is_none() {
            emit!(out, "    bool is_exact = true;");
            self.elements(out, kernel, first, true);
            emit!(out, "    if (__builtin_expect(!is_exact, 0)) {{");
            self.elements(out, kernel, first, false);
            emit!(out, "    }}");
        } else {
            self.elements(out, kernel, first, false);
        }
        stores()
            .filter(|(_, s)| s.reduce.is_none())
            .for_each(|(index, _)| self.store(builder, out, index));
        emit!(out, "}}");
        for (index, reduce, dtype) in reductions() {
            let (warps, op) = (self.tiling.threads / 32, reduce.combiner());
            let total = format!("across_block<{warps}, {dtype:?}::Value, {op:?}>(held{index})");
            emit!(out, "held{index} = rounded<{dtype:?}>({total});");
            self.store(builder, out, index);
        }
    }

    /// Computes the kernel's stores for the current pack, or for the row.
    fn elements(&self, out: &mut Function, kernel: &Kernel, first: usize, is_quick: bool) {
        match self.is_per_row(kernel) {
            true => emit!(out, "    {{ const int lane = 0;"),
            false => self.for_each_lane(out),
        }
        for (id, expr) in kernel.exprs.iter().enumerate() {
            let dtype = expr.dtype;
            let value = match (&expr.op, self.row_division(kernel, expr)) {
                (Op::Load(view), _) => match self.holder(view.buffer) {
                    Some(index) => self.element(index),
                    None => format!("{dtype:?}::decode(in{id}.at[lane])"),
                },
                (_, Some([x, y])) if is_quick => {
                    format!("rounded<{dtype:?}>(quick_div(v{x}, v{y}, is_exact))")
                }
                _ => computed(expr),
            };
            emit!(out, "        const {dtype:?}::Value v{id} = {value};");
        }
        for (index, Store { value, reduce, to }) in (first..).zip(&kernel.stores) {
            let element = self.element(index);
            let value = match reduce.map(|reduce| reduce.combiner()) {
                Some(op) => format!("{op:?}({element}, v{value})"),
                None if kernel.exprs[*value].dtype == to.dtype => format!("v{value}"),
                None => format!("rounded<{:?}>(v{value})", to.dtype),
            };
            emit!(out, "        {element} = {value};");
        }
        emit!(out, "    }}");
    }

    /// The operands of `expr`, if it divides in f32 by a number that the whole row shares.
    fn row_division(&self, kernel: &Kernel, expr: &Expr) -> Option<[ExprId; 2]> {
        let Op::Binary(Binary::Div, x, y) = expr.op else { return None };
        let Op::Load(view) = &kernel.exprs[y].op else { return None };
        let is_shared = self.held[self.holder(view.buffer)?].is_per_row;
        (is_shared && expr.dtype.compute() == DType::F32).then_some([x, y])
    }

    /// Writes the current pack, or the row's number, if anything reads it later.
    fn store(&self, builder: &Builder, out: &mut Function, index: usize) {
        let Held { view, is_per_row } = &self.held[index];
        if !self.lasting.contains(&view.buffer) {
            return;
        }
        let (dtype, element) = (view.dtype, self.element(index));
        if *is_per_row {
            let own = || format!("{}[{}]", out.pointer(builder, view), row_offset(view));
            let to = self.place_in_share(index).unwrap_or_else(own);
            return emit!(out, "if (threadIdx.x == 0) {to} = {dtype:?}::encode({element});");
        }
        let lanes = self.tiling.lanes;
        emit!(out, "    Pack<{dtype:?}::Stored, {lanes}> out{index};");
        self.for_each_lane(out);
        emit!(out, "        out{index}.at[lane] = {dtype:?}::encode({element});");
        emit!(out, "    }}");
        if let Some(to) = self.place_in_share(index) {
            return emit!(out, "    {to} = out{index};");
        }
        let (rows, access) = (view.len() / self.tiling.width, access(builder, out, view, lanes));
        emit!(out, "    if (row < {rows}) store{access}, out{index});");
    }

    fn element(&self, index: usize) -> String {
        format!("held{index}{}", if self.held[index].is_per_row { "" } else { "[turn][lane]" })
    }

    /// Opens a block that runs for each `pack` of this thread, which is its `turn`-th.
    fn for_each_pack(&self, out: &mut Function) {
        let (turns, threads, packs) =
            (self.tiling.turns(), self.tiling.threads, self.tiling.packs());
        let inside =
            if turns * threads == packs { "true".into() } else { format!("pack < {packs}") };
        emit!(out, "#pragma unroll");
        emit!(out, "for (int turn = 0; turn < {turns}; ++turn)");
        emit!(out, "if (const int pack = turn * {threads} + threadIdx.x; {inside}) {{");
    }

    fn for_each_lane(&self, out: &mut Function) {
        emit!(out, "    #pragma unroll");
        emit!(out, "    for (int lane = 0; lane < {}; ++lane) {{", self.tiling.lanes);
    }
}

/// The template arguments, address and stride of a `load` or `store` of the current pack.
fn access(builder: &Builder, out: &mut Function, view: &View, lanes: usize) -> String {
    let (&stride, outer) = view.strides.split_last().expect("a row has a dimension");
    let on_boundary = |offset: &isize| offset % lanes as isize == 0;
    let aligned = stride == 1 && outer.iter().chain([&view.offset]).all(on_boundary);
    let (pointer, at, step) =
        (out.pointer(builder, view), row_offset(view), lanes as isize * stride);
    format!("<{lanes}, {aligned}>({pointer} + ({at}) + Index(pack) * {step}, {stride}")
}

fn row_offset(view: &View) -> String {
    let dims = view.shape.iter().copied().zip(view.strides.iter().copied());
    offset("row", dims.take(view.shape.len() - 1))
}
