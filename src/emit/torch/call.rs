//! Opaque calls. Only PyTorch's operators and Python's arithmetic can be named.

use std::collections::HashMap;

use itertools::Itertools;

use super::spelling::{self, is_identifier, is_listed, is_word, string};
use super::{Writer, Written};
use crate::ir::{Attr, Node, Type};

const PYTHON_OPERATORS: &str = "abs add and_ eq floordiv ge getitem gt le lshift lt mod mul ne \
    neg not_ or_ pos pow rshift sub truediv xor";
const SYMBOLIC_FUNCTIONS: &str =
    "sym_float sym_int sym_ite sym_max sym_min sym_not sym_sqrt sym_sum";
const ATEN_DUNDERS: &str = "and or xor lshift rshift iand ior ixor ilshift irshift";
/// `torch.ops` has these beside its namespaces.
const NOT_NAMESPACES: &str = "import_module load_library loaded_libraries";
/// How the names of layouts, memory formats and foreign dtypes begin.
const CONSTANTS: &str = "bits channels_last complex contiguous_format float4_ float8_ jagged \
    preserve_format qint quint sparse_bs sparse_coo sparse_cs strided";

/// What the arguments of one call, or of the statements of one subgraph, can refer to.
#[derive(Default)]
struct Scope<'a> {
    operands: Vec<String>,
    /// The copies that the call overwrites, by operand.
    written: HashMap<usize, String>,
    variables: HashMap<&'a str, String>,
}

impl Writer<'_> {
    pub(super) fn call(&mut self, node: &Node) -> Written {
        let operands: Vec<_> = node.operands.iter().map(|&id| self.value(id)).try_collect()?;
        if let Some(function) = self.functions.get(&*node.name) {
            return Ok(format!("{function}({})", operands.join(", ")));
        }
        if let Some(number) = node.operator.kept() {
            let (number, name) = (self.int(number)?, string(&node.name));
            return Ok(format!("_kept({number}, {name}, [{}])", operands.join(", ")));
        }
        let (target, arguments) = (node.operator.target(), node.operator.args());
        if target.contains("as_strided") || target.contains("_reshape_alias") {
            return Err(format!("`{target}` depends on strides, which a graph does not record"));
        }
        let mut scope = Scope::default();
        for (&id, value) in node.operands.iter().zip(operands) {
            let is_tensor = self.graph[id].ty.tensor().is_some();
            scope.operands.push(if is_tensor { laid_out(value, target) } else { value });
        }
        self.check_group_orders(node);
        let copies = self.copy_written(node, &mut scope)?;
        let call = self.invocation(target, arguments, &scope)?;
        let results = match &node.ty {
            _ if copies.is_empty() => return Ok(call),
            Type::Tuple(items) if items.len() == copies.len() + 1 => [vec![call], copies].concat(),
            Type::Tuple(items) if items.len() > copies.len() => {
                [vec![format!("*{call}")], copies].concat()
            }
            Type::Tuple(items) if items.len() == copies.len() => {
                self.lines.push(call);
                copies
            }
            _ => return Err("its type must end with the tensors that it overwrites".to_owned()),
        };
        Ok(spelling::tuple(&results))
    }

    /// A declared operator gets only a group's name, so it cannot follow any order but the process
    /// group's own.
    fn check_group_orders(&mut self, node: &Node) {
        let call = &node.operator;
        if call.has_effect() {
            return;
        }
        for group in call.args().iter().filter_map(Attr::as_group).unique() {
            let group = self.group(group);
            let why = format!("`{}` needs a process group in the plan's order", call.target());
            self.lines.push(format!("if {group}.order != sorted({group}.order):"));
            self.lines.push(format!("    raise ValueError({})", string(&why)));
        }
    }

    /// Copies the operands that the call overwrites, and returns the variables of the copies.
    fn copy_written(&mut self, node: &Node, scope: &mut Scope) -> Result<Vec<String>, String> {
        let mut written = vec![];
        node.operator.attr("args").walk(&mut |attr| {
            if let Attr::Form(name, items) = attr
                && let ("written", [Attr::Operand(index)]) = (&**name, &**items)
            {
                written.push(*index);
            }
        });
        // A tensor that is passed twice has one result.
        let repeats = matches!(&node.ty, Type::Tuple(items) if items.len() < written.len());
        let mut copies = vec![];
        for index in written {
            let id = node.operands[index];
            if !(repeats && copies.iter().any(|(known, _)| *known == id)) {
                let (copy, value) = (self.names.claim("written"), self.value(id)?);
                self.lines
                    .push(format!("{copy} = {value}.clone(memory_format=torch.contiguous_format)"));
                self.temporaries.push(copy.clone());
                copies.push((id, copy));
            }
            let copy = copies.iter().rfind(|(known, _)| *known == id);
            scope.written.extend(copy.map(|(_, copy)| (index, copy.clone())));
        }
        Ok(copies.into_iter().map(|(_, copy)| copy).collect())
    }

    fn invocation(&mut self, target: &str, arguments: &[Attr], scope: &Scope) -> Written {
        let function = function(target)?;
        Ok(format!("{function}({})", self.arguments(arguments, scope)?.join(", ")))
    }

    fn arguments(&mut self, items: &[Attr], scope: &Scope) -> Result<Vec<String>, String> {
        items.iter().map(|item| self.argument(item, scope)).collect()
    }

    fn argument(&mut self, argument: &Attr, scope: &Scope) -> Written {
        let unknown = || format!("Python has no form for the argument `{argument}`");
        Ok(match argument {
            Attr::None => "None".to_owned(),
            Attr::Bool(value) => if *value { "True" } else { "False" }.to_owned(),
            Attr::Int(_) | Attr::Real(_) => self.number(argument)?,
            Attr::Text(text) => string(text),
            Attr::DType(dtype) => spelling::dtype(*dtype).to_owned(),
            Attr::List(items) => format!("[{}]", self.arguments(items, scope)?.join(", ")),
            Attr::Operand(index) => scope.operands.get(*index).ok_or_else(unknown)?.clone(),
            Attr::Keyword(name, value) => match self.argument(value, scope)? {
                value if is_identifier(name) => format!("{name}={value}"),
                value => format!("**{{{}: {value}}}", string(name)),
            },
            Attr::Form(name, items) => match (&**name, &**items) {
                // Import drops the moves between devices, so all of a plan is on one.
                ("device", _) => "device".to_owned(),
                ("global", [Attr::Text(name)]) => global(name)?,
                ("written", [Attr::Operand(index)]) => {
                    scope.written.get(index).ok_or_else(unknown)?.clone()
                }
                ("variable", [Attr::Text(name)]) => {
                    scope.variables.get(&**name).ok_or_else(unknown)?.clone()
                }
                ("dict", _) => {
                    let entries = self.arguments(items, scope)?.into_iter().tuples();
                    format!("{{{}}}", entries.map(|(key, x)| format!("{key}: {x}")).join(", "))
                }
                ("subgraph", [Attr::List(inputs), Attr::List(body), Attr::List(outputs)]) => {
                    self.subgraph(inputs, body, outputs)?
                }
                _ => return Err(unknown()),
            },
            Attr::Group(group) => format!("{}.name", self.group(group)),
            Attr::Type(_) => return Err(unknown()),
        })
    }

    /// Defines a function, and returns its name.
    fn subgraph(&mut self, inputs: &[Attr], body: &[Attr], outputs: &[Attr]) -> Written {
        let malformed = || "a subgraph is malformed".to_owned();
        let (function, mut scope, mut parameters) =
            (self.names.claim("subgraph"), Scope::default(), vec![]);
        for input in inputs {
            let name = input.as_text().ok_or_else(malformed)?;
            parameters.push(self.names.claim(name));
            scope.variables.extend(parameters.last().map(|variable| (name, variable.clone())));
        }
        self.lines.push(format!("def {function}({}):", parameters.join(", ")));
        let first = self.lines.len();
        for statement in body {
            let Attr::Form(_, items) = statement else { return Err(malformed()) };
            let [Attr::Text(name), Attr::Text(target), arguments @ ..] = &**items else {
                return Err(malformed());
            };
            let (call, variable) =
                (self.invocation(target, arguments, &scope)?, self.names.claim(name));
            self.lines.push(format!("{variable} = {call}"));
            scope.variables.insert(name, variable);
        }
        let outputs = self.arguments(outputs, &scope)?;
        self.lines.push(format!("return {}", spelling::tuple(&outputs)));
        self.lines[first..].iter_mut().for_each(|line| line.insert_str(0, "    "));
        Ok(function)
    }
}

/// A graph does not record strides. ATen copes with any, but other kernels may not.
fn laid_out(tensor: String, target: &str) -> String {
    match target.split('.').next() {
        Some("aten") if target.contains("attention") => format!("_dense_rows({tensor})"),
        Some("aten") if target.contains("native_group_norm") => format!("{tensor}.contiguous()"),
        Some("aten" | "prims" | "higher_order") => tensor,
        _ => format!("{tensor}.contiguous()"),
    }
}

pub(super) fn function(target: &str) -> Written {
    let path = target.strip_prefix("torch.ops.").unwrap_or(target).split('.').collect_vec();
    let is_public = |word: &&str| {
        let dunder = word.strip_prefix("__").map(|rest| rest.trim_end_matches("__"));
        is_word(word) && dunder.is_none_or(|name| is_listed(ATEN_DUNDERS, name))
    };
    let refusal = || format!("`{}` is no operator of PyTorch", spelling::escaped(target));
    match *path {
        ["_operator" | "operator", name] if is_listed(PYTHON_OPERATORS, name) => {
            Ok(format!("operator.{name}"))
        }
        ["math", name @ ("ceil" | "floor" | "sqrt" | "trunc")] => Ok(format!("math.{name}")),
        ["torch", name] if is_listed(SYMBOLIC_FUNCTIONS, name) => Ok(format!("torch.{name}")),
        ["higher_order", "cond"] => Ok("_cond".to_owned()),
        ["prims", "fma", ..] => Ok("_fma".to_owned()),
        ["aten", "_scaled_dot_product_flash_attention_for_cpu", ..] => {
            Ok("_attention_for_cpu".to_owned())
        }
        ["_operator" | "operator" | "math" | "torch", ..] => Err(refusal()),
        [namespace, _] | [namespace, _, _]
            if path.iter().all(is_public) && !is_listed(NOT_NAMESPACES, namespace) =>
        {
            Ok(path.iter().fold("torch.ops".to_owned(), |owner, word| match is_identifier(word) {
                true => format!("{owner}.{word}"),
                false => format!("getattr({owner}, {})", string(word)),
            }))
        }
        _ => Err(refusal()),
    }
}

fn global(name: &str) -> Written {
    let is_constant = |word: &str| {
        is_word(word) && CONSTANTS.split_whitespace().any(|stem| word.starts_with(stem))
    };
    match name.strip_prefix("torch.") {
        Some(word) if is_constant(word) => Ok(name.to_owned()),
        _ => function(name),
    }
}
