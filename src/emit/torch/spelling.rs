//! Names, strings and dtypes as Python spells them. All text from a graph passes through here.

use std::collections::HashSet;

use crate::ir::DType;

const KEYWORDS: &str = "False None True and as assert async await break class continue def del \
    elif else except finally for from global if import in is lambda nonlocal not or pass raise \
    return try while with yield";

/// What the body of a plan refers to. Its helpers start with `_`, which no variable does.
const RESERVED: &str = "bool device float getattr groups int kernels math operator range rank ranks step \
    stored torch";

/// The variables of a plan.
#[derive(Default)]
pub(super) struct Names(HashSet<String>);

impl Names {
    /// A new variable, called as nearly `wanted` as is safe.
    pub fn claim(&mut self, wanted: &str) -> String {
        let plain = wanted.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let stem = match plain.trim_start_matches(|c: char| !c.is_ascii_alphabetic()) {
            "" => "value",
            stem => stem,
        };
        let mut name = stem.to_owned();
        for suffix in 1.. {
            if is_identifier(&name) && !is_listed(RESERVED, &name) && self.0.insert(name.clone()) {
                break;
            }
            name = format!("{stem}_{suffix}");
        }
        name
    }
}

pub(super) fn is_word(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

pub(super) fn is_identifier(text: &str) -> bool {
    is_word(text) && !is_listed(KEYWORDS, text)
}

/// `text` in printable ASCII, so that it can end neither a string nor a comment.
pub(super) fn escaped(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        ' '..='~' => c.to_string(),
        _ => format!("\\U{:08x}", u32::from(c)),
    };
    text.chars().map(escape).collect()
}

pub(super) fn string(text: &str) -> String {
    format!("\"{}\"", escaped(text))
}

pub(super) fn float(value: f64) -> String {
    if value.is_finite() { format!("{value:?}") } else { format!("float(\"{value}\")") }
}

pub(super) fn tuple(items: &[String]) -> String {
    format!("({}{})", items.join(", "), if items.len() == 1 { "," } else { "" })
}

pub(super) fn dtype(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "torch.bool",
        DType::U8 => "torch.uint8",
        DType::U16 => "torch.uint16",
        DType::U32 => "torch.uint32",
        DType::U64 => "torch.uint64",
        DType::I8 => "torch.int8",
        DType::I16 => "torch.int16",
        DType::I32 => "torch.int32",
        DType::I64 => "torch.int64",
        DType::F8E4M3 => "torch.float8_e4m3fn",
        DType::F8E5M2 => "torch.float8_e5m2",
        DType::BF16 => "torch.bfloat16",
        DType::F16 => "torch.float16",
        DType::F32 => "torch.float32",
        DType::F64 => "torch.float64",
    }
}

pub(super) fn is_listed(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}
