//! Scans, sorts and scatters, as calls of the templates in `prelude.cu`. None uses an atomic, so
//! each gives the same bits on every run.

use commsat_runtime::DType;
use commsat_runtime::plan::{Kernel, Op, Scatter, View};

use super::source::{Function, emit, offset};
use super::{Argument, Builder, THREADS};

impl Builder<'_> {
    pub(super) fn cumsum(&mut self, input: &View, out: &View) {
        let last = out.shape.len() - 1;
        let size = out.shape[last];
        let Some(lines) = out.len().checked_div(size) else { return };
        let turns = if size > lines.max(THREADS) { THREADS } else { 1 };
        let mut function = for_each(lines * turns);
        emit!(function, "const u64 line = i / {turns};");
        let [from, to] = [input, out].map(|view| self.line(&mut function, view, last));
        emit!(function, "cumsum<{turns}, {}>({from}, {to}, {size});", wide(out.dtype));
        self.launch(function, (lines * turns).div_ceil(THREADS));
    }

    pub(super) fn argsort(&mut self, input: &View, descending: bool, out: &View) {
        let order = self.order(input, descending);
        self.kernel(&Kernel::copy(&order, out));
    }

    /// A merge sort in scratch, with one launch for each doubling of the sorted runs.
    fn order(&mut self, keys: &View, descending: bool) -> View {
        let last = keys.shape.len() - 1;
        let size = keys.shape[last];
        let mut from = self.positions(&keys.shape);
        let mut to = self.scratch(DType::I64, &keys.shape);
        for width in (0..size.next_power_of_two().ilog2()).map(|pass| 1 << pass) {
            let mut function = for_each(keys.len());
            emit!(function, "const u64 line = i / {size}, start = line * {size};");
            let line = self.line(&mut function, keys, last);
            let [runs, merged] = [&from, &to].map(|view| function.pointer(self, view));
            let width = function.parameter("i64", Argument::Value(width));
            let arguments = format!("{runs} + start, {merged} + start, {size}, {width}, i - start");
            emit!(function, "merge<{descending}>({line}, {arguments});");
            self.launch(function, keys.len().div_ceil(THREADS));
            std::mem::swap(&mut from, &mut to);
        }
        from
    }

    pub(super) fn scatter(&mut self, Scatter { base, index, source, accumulate, out }: &Scatter) {
        let (size, count) = (out.shape[0], index.len());
        // Gathering from 0, 1, 2, ... wraps the indices and checks them.
        let (all, rows) = (self.positions(&[size]), self.scratch(DType::I64, &[count]));
        let mut wrap = Kernel::new(&[count]);
        let (base_row, index) = (all.slice(0, 0, 1, 1).broadcast(&[count]), wrap.load(index));
        let row = wrap.push(DType::I64, Op::Gather { base: base_row, index, size, stride: 1 });
        wrap.store(row, &rows);
        self.kernel(&wrap);
        let order = self.order(&rows, false);

        let Some(width) = out.len().checked_div(size) else { return };
        let mut function = for_each(out.len());
        emit!(function, "const u64 row = i / {width}, line = i % {width};");
        let [base, source, to] = [base, source, out].map(|view| self.line(&mut function, view, 0));
        let [rows, order] = [&rows, &order].map(|view| function.pointer(self, view));
        let arguments = format!("{base}[row], {source}, {rows}, {order}, {count}, row");
        emit!(
            function,
            "{to}.set(row, scattered<{accumulate}, {}>({arguments}));",
            wide(out.dtype)
        );
        self.launch(function, out.len().div_ceil(THREADS));
    }

    /// Scratch that holds each element's position along the last dimension.
    fn positions(&mut self, shape: &[usize]) -> View {
        let (positions, mut kernel) = (self.scratch(DType::I64, shape), Kernel::new(shape));
        let position = kernel.coordinate(shape.len() - 1);
        kernel.store(position, &positions);
        self.kernel(&kernel);
        positions
    }

    /// The `Line` along `dim` whose number is in the variable `line`.
    fn line(&self, function: &mut Function, view: &View, dim: usize) -> String {
        let others = (0..view.shape.len()).filter(|&other| other != dim);
        let start = offset("line", others.map(|other| (view.shape[other], view.strides[other])));
        let pointer = function.pointer(self, view);
        format!("Line<{:?}>{{{pointer} + ({start}), {}}}", view.dtype, view.strides[dim])
    }
}

/// The start of a kernel in which `count` threads each have a number `i`.
fn for_each(count: usize) -> Function {
    let mut function = Function::default();
    emit!(function, "typedef i64 Index;");
    emit!(function, "const u64 i = u64(blockIdx.x) * THREADS + threadIdx.x;");
    emit!(function, "if (i >= {count}) return;");
    function
}

/// The type in which one thread can add up any number of elements.
fn wide(dtype: DType) -> String {
    if dtype.is_float() { "double".into() } else { format!("{dtype:?}::Value") }
}
