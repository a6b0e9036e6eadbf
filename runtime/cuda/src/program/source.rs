//! Pieces of CUDA C++, in the vocabulary of `prelude.cu`.
//!
//! Addresses are arguments and all else is text, so that repeats of a step share one kernel.

use commsat_runtime::plan::View;
use commsat_runtime::{DType, Number};

use super::{Argument, Builder};

/// A kernel's parameters and body, with the arguments of one launch.
#[derive(Default)]
pub(super) struct Function {
    parameters: Vec<String>,
    arguments: Vec<Argument>,
    body: String,
}

/// Appends a formatted line to a [`Function`]'s body.
macro_rules! emit {
    ($function:expr, $($format:tt)*) => {{
        let line = format!($($format)*);
        $function.line(&line)
    }};
}
pub(super) use emit;

impl Function {
    pub(super) fn line(&mut self, line: &str) {
        self.body.extend(["    ", line, "\n"]);
    }

    /// Adds a parameter, and returns its name.
    pub(super) fn parameter(&mut self, c_type: &str, argument: Argument) -> String {
        let name = format!("p{}", self.parameters.len());
        self.parameters.push(format!("{c_type} {name}"));
        self.arguments.push(argument);
        name
    }

    /// Adds a parameter that points at the view's first element.
    pub(super) fn pointer(&mut self, builder: &Builder, view: &View) -> String {
        let c_type = format!("{:?}::Stored* __restrict__", view.dtype);
        self.parameter(&c_type, Argument::Address(builder.address(view)))
    }

    pub(super) fn finish(self) -> (String, Vec<Argument>) {
        (format!("({}) {{\n{}}}\n", self.parameters.join(", "), self.body), self.arguments)
    }
}

/// `number` cast to `dtype`, bit for bit.
pub(super) fn constant(dtype: DType, number: Number) -> String {
    format!("{dtype:?}::decode({:#x}ull)", dtype.bits(number))
}

/// The offset of the `flat`-th point, in row-major order, of dimensions given as size and stride.
/// `flat` names an unsigned variable, and the kernel defines the signed type `Index`.
pub(super) fn offset(flat: &str, dims: impl DoubleEndedIterator<Item = (usize, isize)>) -> String {
    let mut dims = dims.filter(|&(size, _)| size > 1).rev().peekable();
    let (mut terms, mut inner) = (Vec::new(), 1);
    while let Some((size, stride)) = dims.next() {
        let wrap = if dims.peek().is_some() { format!(" % {size}") } else { String::new() };
        if stride != 0 {
            terms.push(format!("Index({flat} / {inner}{wrap}) * {stride}"));
        }
        inner *= size;
    }
    if terms.is_empty() { "0".into() } else { terms.join(" + ") }
}
