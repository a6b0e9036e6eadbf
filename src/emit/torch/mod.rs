//! Writes a graph as a Python module over PyTorch's functional collectives: a statement for each
//! node, in the graph's order. No text from the graph can become code.

mod call;
mod memory;
mod module;
mod number;
mod operator;
mod originals;
mod peer_kernels;
mod products;
mod side_by_side;
mod spelling;

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

pub use self::module::HELPERS;
use self::peer_kernels::Outlined;
use self::products::Products;
use self::spelling::{Names, escaped, string};
use crate::diagnostic::{Error, Result};
use crate::format::text::{self, GroupNames};
use crate::ir::{Class, DType, Graph, Group, Int, NodeId, Op, Type};

const BUILD: &str = r#"def build(device=None, *, ranks=None, groups=None, kernels=True):
    """Returns the step. Call this on every rank, after `init_process_group`.

    `device` is this rank's GPU under NCCL, else the CPU. `ranks` are those of the job that run the
    plan, by default all. `groups` are process groups to use; by default new ones are made.
    With `kernels`, the step uses commsat's CUDA kernels if commsat is installed.
    """"#;

/// Python, or why there is none.
type Written = std::result::Result<String, String>;

/// The module for `graph`, whose stored inputs are in `weights_file`. With `only_rank`, it holds
/// that rank's numbers in place of tables.
pub(crate) fn print(
    graph: &Graph,
    weights_file: Option<&str>,
    only_rank: Option<usize>,
) -> Result<String> {
    let (outlined, peer_kernels) = peer_kernels::outline(graph);
    let restored = originals::restore(&outlined);
    let (grouped, groups) = side_by_side::group(&restored, &side_by_side::pointwise_floats(graph));
    let mut writer = Writer::new(&grouped, only_rank, GroupNames::of(graph), Names::default());
    writer.products = Products::of(graph);
    writer.functions.extend(groups.into_iter().map(|call| (call, "_side_by_side".to_owned())));
    let written =
        peer_kernels.into_iter().try_for_each(|kernel| writer.define(kernel)).and_then(|()| {
            writer.check_memory();
            writer.statements()?;
            writer.finish().map_err(|why| format!("the results: {why}"))
        });
    written.map_err(|why| Error::new(format!("cannot write Python for {why}")))?;
    Ok(module::assemble(graph.world_size(), &writer.build(weights_file)))
}

struct Writer<'a> {
    graph: &'a Graph,
    only_rank: Option<usize>,
    group_names: GroupNames,
    names: Names,
    /// The variable of each node; none for a literal.
    variables: Vec<String>,
    /// The variable of each symbol that has its value by now.
    symbols: HashMap<String, String>,
    /// The groups used so far, with their variables.
    groups: Vec<(Group, String)>,
    /// The variables that end with the present statement.
    temporaries: Vec<String>,
    /// The body of the step.
    lines: Vec<String>,
    products: Products,
    /// The nodes that PyTorch holds as complex tensors.
    complex: HashSet<NodeId>,
    /// For the name of a call that stands for a peer kernel or a group, its function.
    functions: HashMap<String, String>,
    /// The lines of the peer kernels' functions.
    definitions: Vec<String>,
}

impl<'a> Writer<'a> {
    fn new(
        graph: &'a Graph,
        only_rank: Option<usize>,
        group_names: GroupNames,
        mut names: Names,
    ) -> Self {
        let variables = graph.nodes().map(|(_, node)| match node.op() {
            Op::Literal => String::new(),
            Op::Item => names.claim(node.operator.symbol()),
            _ => names.claim(&node.name),
        });
        let variables = variables.collect();
        let (symbols, groups, temporaries, lines, products, functions, definitions) =
            Default::default();
        Self {
            graph,
            only_rank,
            group_names,
            names,
            variables,
            symbols,
            groups,
            temporaries,
            lines,
            products,
            complex: graph.complex_values(),
            functions,
            definitions,
        }
    }

    /// Defines the function that runs a peer kernel, or else its statements.
    fn define(&mut self, (call, outlined): (String, Outlined)) -> std::result::Result<(), String> {
        let Outlined { statements, kernel, group } = outlined;
        let (statements, variable) = (originals::restore(&statements), self.group(&group));
        let function = self.names.claim(&call.replace("_results", "_kernel"));
        let mut names = Names::default();
        names.claim(&variable);
        let mut inner =
            Writer::new(&statements, self.only_rank, GroupNames::of(&statements), names);
        inner.groups = vec![(group, variable.clone())];
        inner.statements()?;
        let named =
            |ids: &[NodeId]| ids.iter().map(|id| inner.variables[id.0].clone()).collect_vec();
        let parameters = named(&statements.inputs().map(|(id, _)| id).collect_vec()).join(", ");
        let results = format!("return {}", spelling::tuple(&named(&statements.outputs)));

        let lines = &mut self.definitions;
        lines.push(String::new());
        if let Some(kernel) = kernel {
            lines.push(format!("@_peer_kernel({variable}, kernels, ("));
            let text = text::print(&kernel, None);
            // Inductor copies an operator's arguments into comments, which a line break would end.
            let statements = text.lines().filter(|line| !line.is_empty());
            lines.extend(statements.map(|line| format!("    \"{};\"", escaped(line))));
            lines.push("))".to_owned());
        }
        lines.push(format!("def {function}({parameters}):"));
        lines.extend(inner.lines.iter().chain([&results]).map(|line| format!("    {line}")));
        self.functions.insert(call, function);
        Ok(())
    }

    fn statements(&mut self) -> std::result::Result<(), String> {
        let graph = self.graph;
        graph.inputs().for_each(|(id, _)| self.read_symbols(id));
        for (id, input) in graph.inputs().filter(|(_, input)| input.ty == Type::Integer) {
            self.symbols.entry(input.name.to_string()).or_insert(self.variables[id.0].clone());
        }

        let waits = graph.nodes().filter(|(_, node)| node.op() == Op::Wait);
        let awaited_later: HashSet<_> = waits.map(|(_, wait)| wait.operands[0]).collect();
        let mut dying = dying_after(graph);
        for (id, node) in graph.nodes().filter(|(_, n)| !matches!(n.op(), Op::Input | Op::Literal))
        {
            let value = self.expression(node).map_err(|why| format!("`{}`: {why}", node.name))?;
            let is_in_flight = awaited_later.contains(&id);
            let wait =
                if node.op().is(Class::Collective) && !is_in_flight { ".wait()" } else { "" };
            let source = node.source.as_ref().map(|line| format!("  # {}", escaped(line)));
            let variable = self.variables[id.0].clone();
            self.lines.push(format!("{variable} = {value}{wait}{}", source.unwrap_or_default()));
            if node.op() == Op::Item {
                self.symbols.insert(node.operator.symbol().to_owned(), variable);
            } else if !is_in_flight {
                self.read_symbols(id);
            }
            let dead = dying.remove(&id).into_iter().flatten();
            self.temporaries.extend(dead.map(|id| self.variables[id.0].clone()));
            if !self.temporaries.is_empty() {
                self.lines.push(format!("del {}", self.temporaries.drain(..).format(", ")));
            }
        }
        Ok(())
    }

    fn group(&mut self, group: &Group) -> String {
        if let Some((_, variable)) = self.groups.iter().find(|(known, _)| known == group) {
            return variable.clone();
        }
        let variable = self.names.claim(&self.group_names.name(group));
        self.groups.push((group.clone(), variable.clone()));
        variable
    }

    fn build(&self, weights_file: Option<&str>) -> String {
        let (graph, world_size) = (self.graph, self.graph.world_size());
        let mut lines = vec![format!("rank, device = _rank({world_size}, ranks), _device(device)")];
        for (group, variable) in &self.groups {
            let parts = match group.is_world() {
                true => format!("[range({world_size})]"),
                false => {
                    format!("{:?}", group.parts().iter().filter(|p| p.len() > 1).collect_vec())
                }
            };
            lines.push(format!("{variable} = _group({parts}, ranks, groups)"));
        }
        if let Some(file) = weights_file {
            let stored = graph.inputs().filter(|(_, node)| graph.stored.contains_key(&*node.name));
            let dtypes = stored.filter_map(|(_, node)| {
                Some(format!(
                    "{}: {}",
                    string(&node.name),
                    spelling::dtype(node.ty.tensor()?.dtype)
                ))
            });
            let (file, dtypes) = (string(file), dtypes.format(", "));
            lines.push(format!("stored = _stored({file}, rank, {{{dtypes}}}, device)"));
        }
        if self
            .definitions
            .iter()
            .chain(&self.lines)
            .flat_map(|x| module::words(x))
            .contains("kernels")
        {
            lines.push("kernels = kernels and _has_kernels(device)".to_owned());
        }
        lines.extend(self.definitions.iter().cloned());
        lines.extend([String::new(), "@_takes({".to_owned()]);
        lines.extend(graph.inputs().map(|(id, _)| format!("    {},", self.declaration(id))));
        let stored = if weights_file.is_some() { ", stored" } else { "" };
        lines.push(format!("}}{stored}{})", self.unused_sizes()));
        let parameters = graph.inputs().map(|(id, _)| &self.variables[id.0]);
        lines.push(format!("def step({}):", parameters.format(", ")));
        lines.extend(self.lines.iter().map(|line| format!("    {line}")));
        lines.extend([String::new(), "return step".to_owned()]);
        let indented = lines.iter().map(|line| format!("    {line}").trim_end().to_owned());
        format!("{BUILD}\n{}", indented.format("\n"))
    }

    /// PyTorch passes each symbolic size as an input of its own, which callers need not give.
    fn unused_sizes(&self) -> String {
        let used: HashSet<_> = self.lines.iter().flat_map(|line| module::words(line)).collect();
        let sizes = self.graph.inputs().filter(|(_, input)| input.ty == Type::Integer);
        let unused = sizes.filter(|(id, _)| !used.contains(&*self.variables[id.0]));
        match unused.map(|(_, input)| string(&input.name)).join(", ") {
            none if none.is_empty() => none,
            names => format!(", unused=[{names}]"),
        }
    }

    /// The dtype in which PyTorch holds an input whose elements, or their parts, are of `dtype`.
    fn dtype_of(&self, input: NodeId, dtype: DType) -> String {
        let suffix = if self.complex.contains(&input) { ".to_complex()" } else { "" };
        format!("{}{suffix}", spelling::dtype(dtype))
    }

    /// An input's name, with as much of its type as is known ahead of the run.
    fn declaration(&self, id: NodeId) -> String {
        let input = &self.graph[id];
        let size = |size: &Int| self.int(size).ok().filter(|_| size.is_static());
        let ty = input.ty.tensor().map(|ty| {
            let shape = &ty.shape[..ty.ndim() - usize::from(self.complex.contains(&id))];
            let sizes = shape.iter().map(|n| size(n).unwrap_or_else(|| "None".to_owned()));
            format!("({}, [{}])", self.dtype_of(id, ty.dtype), sizes.format(", "))
        });
        format!("{}: {}", string(&input.name), ty.as_deref().unwrap_or("None"))
    }
}

/// For each node, the tensors that are not needed after it. Python would hold them to the end.
fn dying_after(graph: &Graph) -> HashMap<NodeId, Vec<NodeId>> {
    let mut last_user = graph.nodes().map(|(id, _)| Some(id)).collect_vec();
    for (id, node) in graph.nodes() {
        node.operands.iter().for_each(|operand| last_user[operand.0] = Some(id));
    }
    graph.results().for_each(|id| last_user[id.0] = None);
    let temporaries =
        graph.nodes().filter(|(_, node)| node.op() != Op::Input && !node.ty.is_number());
    temporaries.filter_map(|(id, _)| Some((last_user[id.0]?, id))).into_group_map()
}
