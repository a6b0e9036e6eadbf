//! The values that a program's variables hold, and the calls that take them.

use std::rc::Rc;
use std::sync::Arc;

use itertools::Itertools;

use super::memory::Tensor;
use crate::import::torch::program::{Argument, Body, Recorded, Statement};
use crate::ir::{DType, Int};

/// Why a call was not translated.
pub(super) enum Stop {
    /// No canonical operators are known for this operator.
    Unknown,
    /// The operator is known to be pure, but this use of it has no canonical form.
    Unsupported,
    /// The program is wrong, or cannot be modelled.
    Invalid(String),
}

impl Stop {
    /// A call on many tensors cannot become opaque once it has had its effect on the first.
    pub fn midway(self, index: usize) -> Self {
        match self {
            Self::Unknown | Self::Unsupported if index > 0 => {
                Self::Invalid(format!("cannot model what it does to tensor {index} of its list"))
            }
            _ => self,
        }
    }
}

impl From<String> for Stop {
    fn from(why: String) -> Self {
        Self::Invalid(why)
    }
}

pub(super) type Translated<T> = Result<T, Stop>;

pub(super) fn supported(holds: bool) -> Translated<()> {
    if holds { Ok(()) } else { Err(Stop::Unsupported) }
}

#[derive(Clone, Debug)]
pub(super) enum Value {
    /// Also an argument that was left out.
    None,
    Bool(bool),
    Int(Int),
    Float(f64),
    /// Anything that a node computes, which is a tensor unless an opaque call made it.
    Tensor(Tensor),
    /// A complex tensor, as the real one that has its two parts in a last dimension.
    Complex(Tensor),
    List(Rc<[Value]>),
    Dict(Rc<[(Value, Value)]>),
    /// The start, stop and step of a Python slice.
    Slice(Rc<[Value]>),
    /// An argument that is neither a number nor holds variables.
    Constant(Argument),
}

impl Value {
    pub fn list(items: impl IntoIterator<Item = Self>) -> Self {
        Self::List(items.into_iter().collect())
    }

    pub fn is_none(&self) -> bool {
        matches!(self, Self::None)
    }

    pub fn or(&self, default: impl Into<Self>) -> Self {
        if self.is_none() { default.into() } else { self.clone() }
    }

    pub fn tensor(&self) -> Translated<Tensor> {
        if let Self::Tensor(tensor) = self { Ok(*tensor) } else { Err(Stop::Unsupported) }
    }

    pub fn items(&self) -> Translated<&[Self]> {
        if let Self::List(items) = self { Ok(items) } else { Err(Stop::Unsupported) }
    }

    pub fn int(&self) -> Translated<Int> {
        if let Self::Int(value) = self { Ok(value.clone()) } else { Err(Stop::Unsupported) }
    }

    /// A list of integers, for which one integer may stand.
    pub fn ints(&self) -> Translated<Vec<Int>> {
        self.items().unwrap_or(std::slice::from_ref(self)).iter().map(Self::int).collect()
    }

    pub fn constant(&self) -> Translated<i64> {
        self.int()?.as_const().ok_or(Stop::Unsupported)
    }

    pub fn float(&self) -> Translated<f64> {
        match self {
            Self::Float(value) => Ok(*value),
            Self::Bool(value) => Ok(f64::from(*value)),
            _ => Ok(self.constant()? as f64),
        }
    }

    pub fn equals(&self, number: f64) -> bool {
        self.float().is_ok_and(|value| value == number)
    }

    /// A truth value, which is false if it was left out.
    pub fn flag(&self) -> Translated<bool> {
        match self {
            Self::None => Ok(false),
            Self::Bool(value) => Ok(*value),
            _ => Err(Stop::Unsupported),
        }
    }

    pub fn text(&self) -> Translated<&str> {
        if let Self::Constant(Argument::Text(text)) = self {
            Ok(text)
        } else {
            Err(Stop::Unsupported)
        }
    }

    pub fn dtype(&self) -> Translated<Option<DType>> {
        match self {
            Self::None => Ok(None),
            Self::Constant(Argument::DType(dtype)) => Ok(Some(*dtype)),
            _ => Err(Stop::Unsupported),
        }
    }

    pub fn subgraph(&self) -> Option<&Arc<Body>> {
        if let Self::Constant(Argument::Subgraph(body)) = self { Some(body) } else { None }
    }

    /// A dimension of a tensor that has `ndim`. PyTorch lets a scalar have dimension 0.
    pub fn dim(&self, ndim: usize) -> Translated<usize> {
        let (given, count) = (self.constant()?, ndim.max(1) as i64);
        if !(-count..count).contains(&given) {
            return Err(format!("a tensor of {ndim} dimensions has no dimension {given}").into());
        }
        Ok(given.rem_euclid(count) as usize)
    }

    /// The dimensions to reduce: all of them, if none is given.
    pub fn dims(&self, ndim: usize) -> Translated<Vec<usize>> {
        let given = if self.is_none() { vec![] } else { self.ints()? };
        let dims = given.into_iter().map(|dim| Self::Int(dim).dim(ndim));
        let dims = dims.collect::<Translated<Vec<_>>>()?;
        Ok((0..ndim).filter(|dim| dims.is_empty() || dims.contains(dim)).collect())
    }

    pub fn has_complex(&self) -> bool {
        match self {
            Self::List(items) => items.iter().any(Self::has_complex),
            Self::Dict(entries) => entries.iter().any(|(_, value)| value.has_complex()),
            _ => matches!(self, Self::Complex(_)),
        }
    }

    /// This value with `change` applied to all that is no list and no dictionary.
    pub fn map(&self, change: &mut impl FnMut(&Self) -> Translated<Self>) -> Translated<Self> {
        Ok(match self {
            Self::List(items) => Self::List(items.iter().map(|x| x.map(change)).try_collect()?),
            Self::Dict(entries) => {
                let entries =
                    entries.iter().map(|(key, x)| x.map(change).map(|x| (key.clone(), x)));
                Self::Dict(entries.try_collect()?)
            }
            _ => change(self)?,
        })
    }

    /// The tensors in this value, at any depth.
    pub fn tensors(&self) -> Vec<Tensor> {
        match self {
            Self::Tensor(tensor) | Self::Complex(tensor) => vec![*tensor],
            Self::List(items) => items.iter().flat_map(Self::tensors).collect(),
            Self::Dict(entries) => entries.iter().flat_map(|(_, value)| value.tensors()).collect(),
            _ => vec![],
        }
    }
}

impl From<i64> for Value {
    fn from(value: i64) -> Self {
        Self::Int(value.into())
    }
}

impl From<f64> for Value {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Constant(Argument::Text(text.into()))
    }
}

/// Keywords that say where and how a result is stored, not what it is.
pub(super) const PLACEMENT: &[&str] =
    &["device", "layout", "memory_format", "non_blocking", "pin_memory", "requires_grad"];

/// A call of `namespace.name.overload`.
#[derive(Clone)]
pub(super) struct Call<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    pub overload: &'a str,
    pub arguments: Vec<Value>,
    pub keywords: Vec<(&'a str, Value)>,
    pub recorded: &'a Recorded,
    /// Which of its several results are used, if it is known that no others are.
    pub picked: Option<&'a [(usize, &'a Statement)]>,
}

impl Call<'_> {
    /// The arguments for these parameters. Any other argument could change the meaning.
    pub fn bind<const N: usize>(&self, parameters: [&str; N]) -> Translated<[Value; N]> {
        supported(self.arguments.len() <= N)?;
        let mut bound =
            std::array::from_fn(|i| self.arguments.get(i).cloned().unwrap_or(Value::None));
        for (keyword, value) in &self.keywords {
            match parameters.iter().position(|parameter| parameter == keyword) {
                Some(index) => bound[index] = value.clone(),
                None => supported(PLACEMENT.contains(keyword) || value.is_none())?,
            }
        }
        Ok(bound)
    }

    pub fn values(&self) -> impl Iterator<Item = &Value> {
        self.arguments.iter().chain(self.keywords.iter().map(|(_, value)| value))
    }

    /// The call with `change` applied to each argument, and to all that those hold.
    pub fn map(&self, mut change: impl FnMut(&Value) -> Translated<Value>) -> Translated<Self> {
        let mut call = self.clone();
        for value in call.arguments.iter_mut().chain(call.keywords.iter_mut().map(|(_, x)| x)) {
            *value = value.map(&mut change)?;
        }
        Ok(call)
    }

    pub fn keyword(&self, name: &str) -> Option<&Value> {
        self.keywords.iter().find(|(keyword, _)| *keyword == name).map(|(_, value)| value)
    }

    pub fn recorded_dtype(&self) -> Option<DType> {
        self.recorded.layout().map(|layout| layout.ty.dtype)
    }
}

/// The namespace, name and overload of a target such as `aten.add.Tensor`. The overload of
/// what is in `torch` itself says whether it is a method or a function.
pub(super) fn split_target(target: &str) -> (&str, &str, &str) {
    if let Some((module, name)) = target.rsplit_once('.').filter(|_| target.starts_with("torch.")) {
        return ("torch", name, if module == "torch.Tensor" { "method" } else { "function" });
    }
    let (namespace, rest) = target.split_once('.').unwrap_or(("", target));
    let (name, overload) = rest.split_once('.').unwrap_or((rest, "default"));
    (namespace, name, overload)
}

/// Whether `name` is one of `names`, which spaces separate.
pub(super) fn is_listed(names: &str, name: &str) -> bool {
    let is_edge = |byte: Option<&u8>| byte.is_none_or(|&byte| byte == b' ');
    // Most names are in no list, which `contains` finds fastest.
    names.contains(name)
        && names.match_indices(name).any(|(start, _)| {
            let (before, after) = names.as_bytes().split_at(start);
            is_edge(before.last()) && is_edge(after.get(name.len()))
        })
}

/// The operator that computes what the in-place operator `name` stores.
pub(super) fn out_of_place(name: &str) -> Option<&str> {
    match name {
        "__iand__" => Some("__and__"),
        "__ior__" => Some("__or__"),
        "__ixor__" => Some("__xor__"),
        "__ilshift__" => Some("__lshift__"),
        "__irshift__" => Some("__rshift__"),
        _ => name.strip_suffix('_').filter(|rest| !rest.ends_with('_')),
    }
}
