//! The part of `torch._export.serde.schema` that import reads.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::ir::DType;

/// Minor versions only add to the schema.
pub(super) const MAJOR_VERSION: u32 = 8;

/// The layout of a dense tensor.
pub(super) const STRIDED: u8 = 7;

#[derive(Deserialize)]
pub(super) struct Versioned {
    pub schema_version: Version,
}

#[derive(Deserialize)]
pub(super) struct Version {
    pub major: u32,
}

#[derive(Deserialize)]
pub(super) struct Model {
    pub graph_module: Module,
}

#[derive(Deserialize)]
pub(super) struct Module {
    pub graph: Graph,
    pub signature: Signature,
}

/// Each spec is a union: a map with one entry, from its kind to its fields.
#[derive(Deserialize)]
pub(super) struct Signature {
    pub input_specs: Vec<BTreeMap<String, Spec>>,
    pub output_specs: Vec<BTreeMap<String, Spec>>,
}

#[derive(Deserialize)]
pub(super) struct Spec {
    /// The name in the module's state, or of the input, that the value belongs to.
    #[serde(alias = "parameter_name", alias = "buffer_name")]
    #[serde(alias = "tensor_constant_name", alias = "user_input_name")]
    pub owner: Option<Arc<str>>,
}

#[derive(Deserialize)]
pub(super) struct Graph {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub nodes: Vec<Node>,
    pub tensor_values: HashMap<Arc<str>, TensorMeta>,
    pub sym_int_values: HashMap<Arc<str>, SymInt>,
}

#[derive(Deserialize)]
pub(super) struct Node {
    pub target: String,
    pub inputs: Vec<NamedArgument>,
    pub outputs: Vec<Argument>,
    pub metadata: Metadata,
    pub is_hop_single_tensor_return: Option<bool>,
    pub name: Option<Arc<str>>,
}

#[derive(Deserialize)]
pub(super) struct Metadata {
    pub stack_trace: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct NamedArgument {
    pub name: Arc<str>,
    pub arg: Argument,
    pub kind: Option<u8>,
}

impl NamedArgument {
    pub fn is_positional(&self) -> bool {
        self.kind == Some(1) || self.name.is_empty()
    }
}

/// The schema's unions of optional tensors and of symbolic numbers are subsets of this one.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::enum_variant_names, reason = "these are the schema's own names")]
pub(super) enum Argument {
    AsNone(IgnoredAny),
    AsBool(bool),
    AsInt(i64),
    AsFloat(Float),
    AsString(Arc<str>),
    AsName(Arc<str>),
    #[serde(alias = "as_custom_obj")]
    AsTensor(Named),
    #[serde(alias = "as_sym_bool", alias = "as_sym_float", alias = "as_optional_tensor")]
    AsSymInt(Box<Argument>),
    #[serde(alias = "as_sym_bools", alias = "as_sym_floats", alias = "as_optional_tensors")]
    AsSymInts(Vec<Argument>),
    #[serde(alias = "as_nested_tensors", alias = "as_bools", alias = "as_strings")]
    #[serde(alias = "as_ints", alias = "as_int_lists")]
    AsTensors(Vec<Item>),
    AsFloats(Vec<Float>),
    AsFloatLists(Vec<Vec<Float>>),
    AsComplex(IgnoredAny),
    AsStringToArgument(BTreeMap<Arc<str>, Argument>),
    AsScalarType(u8),
    AsMemoryFormat(u8),
    AsLayout(u8),
    AsDevice(Device),
    AsOperator(Arc<str>),
    AsGraph {
        graph: Box<Graph>,
    },
}

#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Item {
    Bool(bool),
    Int(i64),
    Text(Arc<str>),
    List(Vec<Item>),
    Named(Named),
}

#[derive(Deserialize)]
pub(super) struct Named {
    pub name: Arc<str>,
}

/// JSON has no numbers for `Infinity`, `-Infinity` and `NaN`, so they are strings.
#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Float {
    Finite(f64),
    Word(String),
}

#[derive(Deserialize)]
pub(super) struct Device {
    #[serde(rename = "type")]
    pub kind: Arc<str>,
}

#[derive(Deserialize)]
pub(super) struct TensorMeta {
    pub dtype: u8,
    pub sizes: Vec<SymInt>,
    pub strides: Vec<SymInt>,
    pub storage_offset: SymInt,
    pub layout: u8,
    pub device: Device,
}

#[derive(Deserialize)]
pub(super) enum SymInt {
    #[serde(rename = "as_int")]
    Int(i64),
    #[serde(rename = "as_expr")]
    Expression { expr_str: String, hint: Option<Hint> },
}

#[derive(Deserialize)]
pub(super) struct Hint {
    pub as_int: Option<i64>,
}

/// The index of a folder of stored tensors.
#[derive(Deserialize)]
pub(super) struct Payloads {
    pub config: HashMap<Arc<str>, Payload>,
}

#[derive(Deserialize)]
pub(super) struct Payload {
    pub path_name: String,
    pub use_pickle: bool,
    pub tensor_meta: Option<TensorMeta>,
}

pub(super) fn dtype(scalar_type: u8) -> Option<DType> {
    Some(match scalar_type {
        1 => DType::U8,
        2 => DType::I8,
        3 => DType::I16,
        4 => DType::I32,
        5 => DType::I64,
        6 => DType::F16,
        7 => DType::F32,
        8 => DType::F64,
        12 => DType::Bool,
        13 => DType::BF16,
        28 => DType::U16,
        29 => DType::F8E4M3,
        30 => DType::F8E5M2,
        34 => DType::U32,
        35 => DType::U64,
        _ => return None,
    })
}

/// The name of a scalar type that [`dtype`] does not know.
pub(super) fn foreign_dtype(scalar_type: u8) -> Option<&'static str> {
    Some(match scalar_type {
        9 => "torch.complex32",
        10 => "torch.complex64",
        11 => "torch.complex128",
        31 => "torch.float8_e4m3fnuz",
        32 => "torch.float8_e5m2fnuz",
        33 => "torch.float8_e8m0fnu",
        _ => return None,
    })
}

pub(super) fn memory_format(number: u8) -> Option<&'static str> {
    Some(match number {
        1 => "torch.contiguous_format",
        2 => "torch.channels_last",
        3 => "torch.channels_last_3d",
        4 => "torch.preserve_format",
        _ => return None,
    })
}

pub(super) fn layout(number: u8) -> Option<&'static str> {
    Some(match number {
        1 => "torch.sparse_coo",
        2 => "torch.sparse_csr",
        3 => "torch.sparse_csc",
        4 => "torch.sparse_bsr",
        5 => "torch.sparse_bsc",
        6 => "torch._mkldnn",
        STRIDED => "torch.strided",
        _ => return None,
    })
}
