//! The graph as JSON, for other programs. Types and unusual attributes are spelled as in the text.

use std::collections::HashMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::text::{self, GroupNames, Scope};
use super::weights::Document;
use crate::diagnostic::{Error, Result, Source};
use crate::ir::{Attr, Graph, Group, Int, Node, NodeId, Op, Original, Real, Update};

const FORMAT: &str = "commsat graph";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    format: String,
    version: u64,
    world_size: usize,
    #[serde(default)]
    groups: Map<String, Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    weights: Option<String>,
    #[serde(default)]
    assumptions: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    guesses: Vec<String>,
    inputs: Vec<Input>,
    nodes: Vec<Definition>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pins: Vec<Vec<Value>>,
    #[serde(default)]
    updates: Map<String, Value>,
    outputs: Vec<Value>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Input {
    name: String,
    r#type: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    replicated: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    stored: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Definition {
    name: String,
    r#type: Option<String>,
    op: String,
    /// A string names a value; anything else is a literal.
    #[serde(default)]
    operands: Vec<Value>,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    attrs: Map<String, Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    source: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    from: Option<Call>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Call {
    target: String,
    args: Vec<Value>,
}

/// Whether `text` is JSON that calls itself a graph, whole or not.
pub(crate) fn is_graph(text: &str) -> bool {
    text.trim_start().starts_with('{') && text.contains(&format!("\"{FORMAT}\""))
}

/// Refuses a JSON object that has a comment on a line of its own, which the standard forbids.
pub(crate) fn refuse_comments(source: &Source) -> Result<()> {
    let is_comment = |line: &str| ["//", "/*", "#"].iter().any(|mark| line.starts_with(mark));
    let lines = source.text.lines().map(str::trim_start).zip(1..);
    let mut code = lines.clone().filter(|(line, _)| !line.is_empty() && !is_comment(line));
    let is_json = match source.text.trim_start().starts_with("/*") {
        true => source.text.split_once("*/").is_some_and(|(_, rest)| rest.trim().starts_with('{')),
        false => code.next().is_some_and(|(line, _)| line.starts_with('{')),
    };
    match lines.take_while(|_| is_json).find(|(line, _)| is_comment(line)) {
        Some((_, number)) => Err(Error::new(format!(
            "{}:{number}: JSON has no comments; remove this one",
            source.name
        ))),
        None => Ok(()),
    }
}

pub(crate) fn print(graph: &Graph, weights_file: Option<&str>) -> String {
    let groups = GroupNames::of(graph);
    let reference = |id: NodeId| match graph[id].op() {
        Op::Literal => encode(graph[id].operator.value(), &groups),
        _ => json!(*graph[id].name),
    };
    let input = |node: &Node| Input {
        name: node.name.to_string(),
        r#type: node.ty.to_string(),
        replicated: node.operator.replicated().map(|sets| groups.name(sets)),
        stored: weights_file.is_some() && graph.stored.contains_key(&*node.name),
    };
    let definition = |node: &Node| Definition {
        name: node.name.to_string(),
        r#type: Some(node.ty.to_string()),
        op: node.op().name().to_owned(),
        operands: node.operands.iter().map(|&id| reference(id)).collect(),
        attrs: node
            .operator
            .named_attrs()
            .map(|(k, v)| (k.to_owned(), encode(v, &groups)))
            .collect(),
        source: node.source.as_deref().map(str::to_owned),
        from: node.original.as_ref().map(|call| Call {
            target: call.target.to_string(),
            args: call.args.iter().map(|argument| encode(argument, &groups)).collect(),
        }),
    };
    let computed = graph.nodes().filter(|(_, node)| !matches!(node.op(), Op::Input | Op::Literal));
    let file = File {
        format: FORMAT.to_owned(),
        version: text::version_of(graph),
        world_size: graph.world_size(),
        groups: groups.0.iter().map(|(name, group)| (name.clone(), json!(group.parts()))).collect(),
        weights: weights_file.map(str::to_owned),
        assumptions: graph.assumptions.clone(),
        guesses: graph.guesses.clone(),
        inputs: graph.inputs().map(|(_, node)| input(node)).collect(),
        nodes: computed.map(|(_, node)| definition(node)).collect(),
        pins: graph
            .pins()
            .into_iter()
            .map(|pin| pin.into_iter().map(reference).collect())
            .collect(),
        updates: graph
            .updates
            .iter()
            .map(|u| (graph[u.input].name.to_string(), reference(u.value)))
            .collect(),
        outputs: graph.outputs.iter().map(|&id| reference(id)).collect(),
    };
    format!("{:#}\n", json!(file))
}

fn encode(attr: &Attr, groups: &GroupNames) -> Value {
    match attr {
        Attr::None => Value::Null,
        Attr::Bool(flag) => json!(flag),
        Attr::Int(Int::Const(n)) => json!(n),
        Attr::Real(real @ Real::Const(_)) if real.at(0).is_finite() => json!(real.at(0)),
        Attr::Text(text) => json!(**text),
        Attr::List(items) => items.iter().map(|item| encode(item, groups)).collect(),
        Attr::Keyword(name, value) => json!({"keyword": **name, "value": encode(value, groups)}),
        _ => json!({"spelled": groups.spell(attr)}),
    }
}

pub(crate) fn parse(source: &Source) -> Result<Document> {
    let read = || {
        super::limits::check_nodes(source.text.matches("\"name\"").count())?;
        // A later version may have other fields, so its number is judged first.
        let value: Value = serde_json::from_str(&source.text).map_err(|why| why.to_string())?;
        value["version"].as_u64().map_or(Ok(()), text::check_version)?;
        Reader::read(serde_json::from_str(&source.text).map_err(|why| why.to_string())?)
    };
    read().map_err(|why: String| Error::new(format!("{}: {why}", source.name)))
}

struct Reader {
    graph: Graph,
    scope: Scope,
    values: HashMap<String, NodeId>,
}

impl Reader {
    fn read(file: File) -> Result<Document, String> {
        let size = file.world_size;
        text::check_world_size(size)?;
        let mut reader =
            Self { graph: Graph::new(size), scope: Scope::new(size), values: HashMap::new() };
        (reader.graph.assumptions, reader.graph.guesses) = (file.assumptions, file.guesses);
        if file.version == 1 {
            super::guess::find_in_version_1(&mut reader.graph);
        }
        for (name, parts) in file.groups {
            let parts = serde_json::from_value(parts).map_err(|why| why.to_string());
            let group = parts.and_then(|parts| Group::new(size, parts));
            let group = group.map_err(|why| format!("group `{name}`: {why}"))?;
            reader.scope.declare(&name, group.clone())?;
            reader.graph.group_names.push((name, group));
        }
        let mut stored = vec![];
        for input in &file.inputs {
            let id = reader.define(&input.name, |reader| reader.input(input))?;
            stored.extend(input.stored.then_some(id));
        }
        for node in &file.nodes {
            reader.define(&node.name, |reader| reader.definition(node))?;
        }
        for pin in &file.pins {
            let members: Vec<_> = pin.iter().map(|name| reader.operand(name)).try_collect()?;
            reader.graph.add_pin(&members)?;
        }
        for (name, value) in &file.updates {
            let update =
                Update { input: reader.operand(&json!(name))?, value: reader.operand(value)? };
            reader.graph.add_update(update)?;
        }
        reader.graph.outputs =
            file.outputs.iter().map(|value| reader.operand(value)).try_collect()?;
        Ok(Document { graph: reader.graph, weights_file: file.weights, stored })
    }

    fn define(
        &mut self,
        name: &str,
        make: impl FnOnce(&mut Self) -> Result<NodeId, String>,
    ) -> Result<NodeId, String> {
        if !text::is_name(name) || self.values.contains_key(name) {
            return Err(format!("`{name}` is taken or is not a name"));
        }
        let id = make(self).map_err(|why| format!("node `{name}`: {why}"))?;
        self.values.insert(name.to_owned(), id);
        Ok(id)
    }

    fn input(&mut self, input: &Input) -> Result<NodeId, String> {
        let Attr::Type(ty) = text::parse_attr(&self.scope, &input.r#type)? else {
            return Err(format!("`{}` is not a type", input.r#type));
        };
        let replicated = input.replicated.as_ref().map(|name| match self.scope.word(name) {
            Some(Attr::Group(group)) => Ok(group),
            _ => Err(format!("unknown group `{name}`")),
        });
        self.graph.add_input(&input.name, ty, replicated.transpose()?)
    }

    fn definition(&mut self, node: &Definition) -> Result<NodeId, String> {
        let op = Op::named(&node.op).filter(|&op| op != Op::Input);
        let op = op.ok_or_else(|| format!("unknown operator `{}`", node.op))?;
        let operands: Vec<NodeId> =
            node.operands.iter().map(|value| self.operand(value)).try_collect()?;
        let attrs =
            node.attrs.iter().map(|(name, value)| self.decode(value).map(|attr| (&**name, attr)));
        let attrs: Vec<_> = attrs.try_collect()?;
        let id = self.graph.add(&node.name, op, &operands, &attrs)?;
        self.graph.set_source(id, node.source.as_deref().map(Into::into));
        if let Some(Call { target, args }) = &node.from {
            let args = args.iter().map(|argument| self.decode(argument)).try_collect()?;
            self.graph.set_original(id, Some(Original { target: (**target).into(), args }.into()));
        }
        let ty = &self.graph[id].ty;
        match &node.r#type {
            Some(stated) if text::parse_attr(&self.scope, stated)? != ty.clone().into() => {
                Err(format!("it is {ty}, not {stated}"))
            }
            _ => Ok(id),
        }
    }

    fn operand(&mut self, value: &Value) -> Result<NodeId, String> {
        match value {
            Value::String(name) => {
                self.values.get(name).copied().ok_or_else(|| format!("unknown value `{name}`"))
            }
            _ => self.graph.add_literal(self.decode(value)?),
        }
    }

    fn decode(&self, value: &Value) -> Result<Attr, String> {
        match value {
            Value::Null => Ok(Attr::None),
            Value::Bool(flag) => Ok(Attr::Bool(*flag)),
            Value::Number(number) => text::parse_attr(&self.scope, &number.to_string()),
            Value::String(text) => Ok(text.as_str().into()),
            Value::Array(items) => {
                Ok(Attr::List(items.iter().map(|x| self.decode(x)).try_collect()?))
            }
            Value::Object(_) => match (value["spelled"].as_str(), value["keyword"].as_str()) {
                (Some(spelled), _) => text::parse_attr(&self.scope, spelled),
                (_, Some(name)) if text::is_name(name) => {
                    Ok(Attr::Keyword(name.into(), self.decode(&value["value"])?.into()))
                }
                _ => Err(format!("{value} is not an attribute")),
            },
        }
    }
}
