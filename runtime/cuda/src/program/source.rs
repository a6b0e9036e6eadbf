//! Pieces of CUDA C++, in the vocabulary of `prelude.cu`.
//!
//! Only addresses are passed as arguments, so steps that differ only in them share one kernel.

use commsat_runtime::plan::{Expr, Op, Unary, View};
use commsat_runtime::{DType, Number};

use super::{Argument, Builder, THREADS};

/// A kernel's parameters and body, with the arguments of one launch.
#[derive(Default)]
pub(super) struct Function {
    /// What a profiler calls it, if it is a collective.
    name: Option<&'static str>,
    /// Overrides the launch bounds: threads per block, and the blocks that one SM must hold.
    bounds: Option<(usize, usize)>,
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
    pub(super) fn with_bounds(name: &'static str, threads: usize, resident_blocks: usize) -> Self {
        Self { name: Some(name), bounds: Some((threads, resident_blocks)), ..Self::default() }
    }

    pub(super) fn threads(&self) -> usize {
        self.bounds.map_or(THREADS, |(threads, _)| threads)
    }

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

    /// Adds the parameters of the `Fault` in which the builder's step reports, and returns that.
    pub(super) fn fault(&mut self, builder: &Builder) -> String {
        let record = self.parameter("u64*", Argument::Address(builder.program.fault.start));
        format!("Fault{{{record}, {}}}", self.parameter("u64", Argument::Value(builder.step)))
    }

    /// The kernel, and the arguments.
    pub(super) fn finish(self) -> (Source, Vec<Argument>) {
        let Self { name, bounds, parameters, arguments, body } = self;
        (Source { name: name.unwrap_or("kernel"), bounds, parameters, body, rows: None }, arguments)
    }
}

/// A kernel, apart from the arguments of any launch.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Source {
    pub name: &'static str,
    pub bounds: Option<(usize, usize)>,
    pub parameters: Vec<String>,
    pub body: String,
    /// If it takes a table, with a row of arguments for each row of the grid: the table's length.
    pub rows: Option<usize>,
}

impl Source {
    pub(super) fn text(&self, name: &str) -> String {
        let Self { bounds, parameters, body, rows, .. } = self;
        let bounds =
            bounds.map_or("THREADS".into(), |(threads, blocks)| format!("{threads}, {blocks}"));
        let head = format!("extern \"C\" __global__ __launch_bounds__({bounds}) void {name}");
        let Some(rows) = rows else {
            return format!("{head}({}) {{\n{body}}}\n", parameters.join(", "));
        };
        let taken = parameters.iter().enumerate().map(|(nth, parameter)| {
            format!("    {parameter} = decltype(+p{nth})(table.at[blockIdx.y][{nth}]);\n")
        });
        let table = format!("const __grid_constant__ Table<{rows}, {}> table", parameters.len());
        format!("{head}({table}) {{\n{}{body}}}\n", taken.collect::<String>())
    }
}

/// The value of an expression that depends only on others, whose values are `v0`, `v1`, ...
pub(super) fn computed(Expr { dtype, op }: &Expr) -> String {
    let exact = match *op {
        Op::Constant(number) => return constant(*dtype, number),
        Op::Cast(x) if *dtype == DType::Bool => return format!("v{x} != 0"),
        Op::Unary(Unary::Not, x) if *dtype == DType::Bool => return format!("!v{x}"),
        Op::Cast(x) => format!("Cast<{dtype:?}>(v{x})"),
        Op::Unary(op, x) => format!("{op:?}(v{x})"),
        Op::Binary(op, x, y) => format!("{op:?}(v{x}, v{y})"),
        Op::Select(condition, x, y) => format!("v{condition} ? v{x} : v{y}"),
        Op::Load(_) | Op::Gather { .. } | Op::Coordinate(_) => {
            unreachable!("it depends on the point")
        }
    };
    format!("rounded<{dtype:?}>({exact})")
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
