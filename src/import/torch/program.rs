//! One rank's program as PyTorch recorded it. Knows neither the form of the file that it came from
//! nor what its operators mean.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::diagnostic::Diagnostic;
use crate::format::limits::check_nodes;
use crate::import::sizes::Values;
use crate::ir::{DType, Int, TensorType};

/// The target of a statement that picks one of several results.
pub(crate) const GETITEM: &str = "_operator.getitem";

/// Which of a file's graphs to read, and at which sizes.
#[derive(Clone, Default)]
pub(crate) struct Selection {
    /// Counts a rank's graphs from 1.
    pub graph: Option<usize>,
    pub sizes: Values,
    /// Whether the other symbolic sizes take the values that they were traced with.
    pub uses_hints: bool,
}

/// What was read from one file.
pub(crate) struct Recording {
    /// Never empty. Each has its rank, if the file names it.
    pub programs: Vec<(Option<usize>, TorchGraph)>,
    /// The graphs that there were to choose from, if there were several.
    pub listing: Option<String>,
}

pub(crate) struct TorchGraph {
    pub file: Arc<str>,
    pub body: Body,
    /// The values that came with the program, by the name of their input.
    pub stored: BTreeMap<Arc<str>, Stored>,
    /// What the reader had to take on trust, in words for the user.
    pub assumptions: Vec<String>,
    /// As [`crate::ir::Graph::guesses`].
    pub guesses: Vec<String>,
}

#[derive(Clone)]
pub(crate) struct Stored {
    /// Row-major and little-endian.
    pub bytes: Arc<[u8]>,
    /// Part of the program's text, unlike a parameter or a buffer, which training changes.
    pub is_constant: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Body {
    pub inputs: Vec<(Arc<str>, Recorded)>,
    pub statements: Vec<Statement>,
    pub outputs: Vec<Argument>,
    /// How many statements it has with those of a subgraph at each use, once [`Body::measured`].
    size: usize,
}

/// `name = target(arguments, keywords)`.
#[derive(Debug)]
pub(crate) struct Statement {
    pub name: Arc<str>,
    /// Without a leading `torch.ops.`, as in `aten.add.Tensor`.
    pub target: Arc<str>,
    pub arguments: Vec<Argument>,
    pub keywords: Vec<(Arc<str>, Argument)>,
    pub recorded: Recorded,
    /// The line of the user's program, as `file.py:12`.
    pub source: Option<Arc<str>>,
    /// The line of the file that was read, if it is text.
    pub line: Option<usize>,
}

#[derive(Clone, Debug)]
pub(crate) enum Argument {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Arc<str>),
    DType(DType),
    /// The kind of device. Its index says only which rank this is.
    Device(Arc<str>),
    /// Any other object that has a global name, such as `torch.strided`.
    Global(Arc<str>),
    /// An input or the result of an earlier statement.
    Variable(Arc<str>),
    List(Vec<Argument>),
    Dict(Vec<(Argument, Argument)>),
    /// `slice(start, stop, step)`.
    Slice(Vec<Argument>),
    Subgraph(Arc<Body>),
}

/// What the file says of a value.
#[derive(Clone, Debug)]
pub(crate) enum Recorded {
    Nothing,
    Tensor(Arc<Layout>),
    /// A host integer or truth value.
    Integer(Int),
    /// A complex tensor, as the real one that has its two parts in a last dimension.
    Complex(TensorType),
    /// A tensor of another dtype that graphs lack, as unsigned integers of the same width.
    Bits(TensorType),
    /// Any other value that graphs have no type for.
    Foreign,
}

#[derive(Debug)]
pub(crate) struct Layout {
    pub ty: TensorType,
    pub strides: Option<Vec<Int>>,
    pub device: Option<Arc<str>>,
}

impl Recorded {
    /// A tensor whose dtype graphs lack, by the dtype's name in a dump's types or under `torch`.
    pub fn unusual(dtype: &str, shape: Vec<Int>) -> Self {
        let of = |dtype| TensorType::new(dtype, shape.clone());
        let pairs = |dtype| TensorType::new(dtype, shape.iter().cloned().chain([Int::Const(2)]));
        let is = |starts: &[&str]| starts.iter().any(|start| dtype.starts_with(start));
        match dtype {
            "c32" | "complex32" => Self::Bits(of(DType::U32)),
            "c64" | "complex64" => Self::Complex(pairs(DType::F32)),
            "c128" | "complex128" => Self::Complex(pairs(DType::F64)),
            "b16" | "bits16" => Self::Bits(of(DType::U16)),
            _ if is(&["f8", "f4", "float8", "float4", "b8x", "bits"]) => Self::Bits(of(DType::U8)),
            _ => Self::Foreign,
        }
    }

    pub fn layout(&self) -> Option<&Arc<Layout>> {
        if let Self::Tensor(layout) = self { Some(layout) } else { None }
    }
}

impl Body {
    /// Refuses a body that is too large to walk. Subgraphs that each call the next one twice make one
    /// from a few lines.
    pub fn measured(mut self) -> Result<Self, String> {
        let mut size = self.statements.len();
        for statement in &self.statements {
            statement.walk(&mut |argument| {
                if let Argument::Subgraph(inner) = argument {
                    size += inner.size;
                }
            });
        }
        self.size = size;
        check_nodes(size).map(|()| self)
    }
}

impl Statement {
    pub fn new(name: Arc<str>, target: &str, arguments: Vec<Argument>) -> Self {
        let target = target.strip_prefix("torch.ops.").unwrap_or(target).into();
        let recorded = Recorded::Nothing;
        Self { name, target, arguments, keywords: vec![], recorded, source: None, line: None }
    }

    /// Every argument, and every item of those that are lists or dictionaries.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Argument)) {
        let keywords = self.keywords.iter().map(|(_, value)| value);
        self.arguments.iter().chain(keywords).for_each(|argument| argument.walk(visit));
    }

    pub fn error(&self, file: &str, why: &str) -> Diagnostic {
        let line = self.line.map_or(String::new(), |line| format!(":{line}"));
        let error = Diagnostic::error(format!(
            "{file}{line}: node `{}` ({}): {why}",
            self.name, self.target
        ));
        match &self.source {
            Some(source) => error.note(format!("it was traced from {source}")),
            None => error,
        }
    }
}

impl Argument {
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Self)) {
        visit(self);
        match self {
            Self::List(items) | Self::Slice(items) => {
                items.iter().for_each(|item| item.walk(visit))
            }
            Self::Dict(entries) => entries.iter().for_each(|(_, value)| value.walk(visit)),
            _ => {}
        }
    }
}

/// `file.py:12` for a line of the file at `path`.
pub(crate) fn source_line(path: &str, line: &str) -> Option<Arc<str>> {
    let is_generated = path.starts_with('<');
    let file = path.rsplit(['/', '\\']).next().filter(|_| !is_generated)?;
    Some(format!("{file}:{}", line.parse::<u32>().ok()?).into())
}
