//! What a runnable script, `fx_graph_runnable`, says besides its graph. It is parsed, never run.

use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;

use super::argument::dtype;
use super::expression::Expression;
use crate::import::sizes::Sizes;
use crate::import::torch::program::{Layout, Recorded};
use crate::ir::{DType, Int, TensorType};

type Arguments<'a> = [(Option<&'a str>, Expression<'a>)];

/// Follows the calls of `load_args`, which describe the inputs in order.
#[derive(Default)]
pub(super) struct Loader {
    pub inputs: Vec<Recorded>,
    /// The integer inputs that come with an example and no symbol, by their position.
    pub examples: Vec<(usize, i64)>,
    /// The device of each storage, and how many inputs lie in it.
    storages: HashMap<String, (Arc<str>, usize)>,
}

impl Loader {
    pub fn take(&mut self, line: &str, sizes: &Sizes) -> Result<(), String> {
        let (variable, call) = line
            .split_once(" = reader.")
            .map_or(("", line), |(variable, _)| (variable, &line[variable.len() + " = ".len()..]));
        let unreadable = || "cannot read this description of an input".to_owned();
        let Some(Expression::Call(method, arguments)) = Expression::parse(call) else {
            return Err(unreadable());
        };
        let recorded = match method {
            "reader.storage" => {
                let device = match keyword(&arguments, "device") {
                    Some(Expression::Call(_, given)) => given.first().and_then(|(_, e)| text(e)),
                    _ => None,
                };
                self.storages.insert(variable.to_owned(), (device.unwrap_or("cpu").into(), 0));
                return Ok(());
            }
            "reader.tensor" => self.tensor(&arguments, sizes).ok_or_else(unreadable)?,
            "reader.symint" => match (keyword(&arguments, "expr").and_then(text), &*arguments) {
                (Some(size), _) => Recorded::Integer(super::parse_size(size, sizes)),
                (_, [(_, value), ..]) => {
                    if let Expression::Int(example) = value {
                        self.examples.push((self.inputs.len(), *example));
                    }
                    Recorded::Integer(value.size(sizes))
                }
                _ => return Err(unreadable()),
            },
            _ => Recorded::Foreign,
        };
        self.inputs.push(recorded);
        Ok(())
    }

    pub fn shares_memory(&self) -> bool {
        self.storages.values().any(|&(_, tensors)| tensors > 1)
    }

    /// `reader.tensor(storage, shape, strides, dtype=...)`, where the last two have defaults.
    fn tensor(&mut self, arguments: &Arguments, sizes: &Sizes) -> Option<Recorded> {
        let [(_, Expression::Path(storage)), (_, shape), rest @ ..] = arguments else {
            return None;
        };
        let (device, tensors) = self.storages.get_mut(*storage)?;
        *tensors += 1;
        let shape = list(shape, sizes)?;
        let strides = match rest.first() {
            Some((None, strides)) => list(strides, sizes).filter(|all| all.len() == shape.len())?,
            _ => (1..=shape.len()).map(|dim| Int::product(&shape[dim..])).collect(),
        };
        let device = Some(device.clone());
        Some(typed(arguments, shape, |ty| Layout { ty, strides: Some(strides), device }))
    }
}

/// The name and type of the tensor in `self.register_buffer('name', torch.randn([2], dtype=...))`.
pub(super) fn buffer(line: &str) -> Option<(String, Recorded)> {
    let (name, value) = line.strip_prefix("self.register_buffer('")?.split_once("', ")?;
    let made = Expression::parse(value.split_inclusive(')').next()?);
    let recorded = match made {
        Some(Expression::Call("torch.randn" | "torch.randint", arguments)) => {
            let shape = keyword(&arguments, "size").unwrap_or(&arguments.first()?.1);
            let shape = list(shape, &Sizes::default())?;
            typed(&arguments, shape, |ty| Layout { ty, strides: None, device: None })
        }
        _ => inline_tensor(value).unwrap_or(Recorded::Foreign),
    };
    Some((name.to_owned(), recorded))
}

/// The type of a small tensor that is written out, as in `tensor([1., 2.], device='cuda:0')`.
fn inline_tensor(value: &str) -> Option<Recorded> {
    let Expression::Call("tensor", arguments) =
        Expression::parse(value.split_inclusive(')').next()?)?
    else {
        return None;
    };
    let (mut shape, mut element) = (vec![], &arguments.first()?.1);
    while let Expression::List(items) = element {
        shape.push(items.len().into());
        element = items.first()?;
    }
    let implied = match (keyword(&arguments, "dtype"), element) {
        (Some(Expression::Path(name)), _) => dtype(name)?,
        (_, Expression::Int(_)) => DType::I64,
        (_, Expression::Path("True" | "False")) => DType::Bool,
        _ => DType::F32,
    };
    let ty = TensorType::new(implied, shape);
    Some(Recorded::Tensor(Arc::new(Layout { ty, strides: None, device: None })))
}

fn typed(
    arguments: &Arguments,
    shape: Vec<Int>,
    layout: impl FnOnce(TensorType) -> Layout,
) -> Recorded {
    let name = match keyword(arguments, "dtype") {
        Some(Expression::Path(name)) => name,
        _ => "torch.float32",
    };
    match dtype(name) {
        Some(dtype) => Recorded::Tensor(Arc::new(layout(TensorType::new(dtype, shape)))),
        None => Recorded::unusual(name.trim_start_matches("torch."), shape),
    }
}

fn keyword<'a>(arguments: &'a Arguments, name: &str) -> Option<&'a Expression<'a>> {
    arguments.iter().find(|(keyword, _)| *keyword == Some(name)).map(|(_, value)| value)
}

fn text<'a>(expression: &'a Expression) -> Option<&'a str> {
    if let Expression::Text(text) = expression { Some(text) } else { None }
}

fn list(expression: &Expression, sizes: &Sizes) -> Option<Vec<Int>> {
    let Expression::List(items) = expression else { return None };
    Some(items.iter().map(|item| item.size(sizes)).collect_vec())
}
