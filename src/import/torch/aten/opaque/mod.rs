//! Carries a call that is not understood through the graph, with all that is needed to repeat it.

mod collectives;
mod declared;
mod kept;
mod recognize;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use itertools::Itertools;

pub(crate) use self::recognize::with_calls_recognized;
use super::memory::Tensor;
use super::value::{Call, Translated, Value, out_of_place};
use super::{Translator, purity, recorded_type, view};
use crate::import::torch::program::{Argument, Body, GETITEM, Recorded, Statement};
use crate::ir::{Attr, Int, NodeId, Op, Purity, Type};

/// More results than any operator has.
const MAX_RESULTS: i64 = 1 << 16;

/// How the statements of a body use each other's results.
pub(super) struct Uses<'a> {
    /// The variables that are used otherwise than to pick one result.
    used: HashSet<&'a str>,
    /// For a call with several results, the statements that pick one, with its index.
    picks: HashMap<&'a str, Vec<(usize, &'a Statement)>>,
}

impl<'a> Uses<'a> {
    pub fn of(body: &'a Body) -> Self {
        let (mut used, mut picks) = (HashSet::new(), HashMap::<_, Vec<_>>::new());
        let mut note = |argument: &'a Argument| {
            if let Argument::Variable(name) = argument {
                used.insert(&**name);
            }
        };
        body.outputs.iter().for_each(|output| output.walk(&mut note));
        for statement in &body.statements {
            if let (GETITEM, [Argument::Variable(whole), Argument::Int(index @ 0..MAX_RESULTS)]) =
                (&*statement.target, &*statement.arguments)
            {
                picks.entry(&**whole).or_default().push((*index as usize, statement));
            } else {
                statement.walk(&mut note);
            }
        }
        Self { used, picks }
    }

    pub fn is_used(&self, variable: &str) -> bool {
        self.used.contains(variable)
    }

    /// The picks of a statement's results, if it has several and they are used in no other way.
    pub fn only_picks(&self, statement: &Statement) -> Option<&[(usize, &'a Statement)]> {
        let picks = self.picks.get(&*statement.name)?;
        (!self.used.contains(&*statement.name)).then_some(picks)
    }

    /// The type of a statement's result, or `None` if it has none. Where the file records no type,
    /// `inferred` stands in.
    fn result(&self, statement: &Statement, inferred: Type) -> Option<Type> {
        let (Recorded::Nothing, name) = (&statement.recorded, &*statement.name) else {
            return Some(recorded_type(&statement.recorded));
        };
        let Some(picks) = self.picks.get(name) else {
            let ty = if inferred.tensor().is_some() { inferred } else { Type::Unknown };
            return self.used.contains(name).then_some(ty);
        };
        let mut items = vec![Type::Unknown; picks.iter().map(|(index, _)| index + 1).max()?];
        for (index, pick) in picks {
            items[*index] = match (&pick.recorded, &inferred) {
                (Recorded::Nothing, Type::Tuple(all)) if *index < all.len() => all[*index].clone(),
                (recorded, _) => recorded_type(recorded),
            };
        }
        Some(Type::Tuple(items.into()))
    }
}

impl Translator<'_> {
    /// A tensor that the call overwrites is passed as `written($i)`: the call gets a copy, and its
    /// result becomes a tuple that ends with the final values of those copies.
    pub(super) fn opaque(
        &mut self,
        statement: &Statement,
        call: &Call,
        uses: &Uses,
        understood: bool,
    ) -> Translated<Value> {
        let mut purity = purity::of_call(call, understood);
        let schema = self.job.schemas.iter().find(|schema| *schema.target == *statement.target);
        let returned =
            schema.map_or_else(|| returned_argument(call), |s| declared::returned(s, call));
        let inferred = self.inferred_type(call).unwrap_or(Type::Unknown);
        let is_wait = call.name.starts_with("wait_tensor") && returned.is_none();
        let awaited = call.arguments.first().filter(|_| is_wait);
        let result = match awaited {
            Some(awaited) => Some(self.type_as_is(awaited)),
            None => uses.result(statement, inferred).filter(|_| returned.is_none()),
        };
        let written = match schema {
            Some(schema) => declared::written(schema, call),
            None => written(call, returned, result.is_none() && purity.has_effect())?,
        };
        let written = written.into_iter().unique().collect_vec();
        let mut arguments = Arguments { written: &written, operands: vec![] };
        let args = arguments.of_call(self, call)?;
        let operands = arguments.operands;

        let type_of = |id: &NodeId| self.b.steps[id.0].ty.clone();
        let overwritten = written.iter().map(|&tensor| type_of(&self.memory.model(tensor)));
        let ty = match result.clone() {
            Some(ty) if written.is_empty() => ty,
            own => Type::Tuple(own.into_iter().chain(overwritten).collect()),
        };
        // Only an effect can yield a size for later nodes to use.
        if has_new_size(&ty, &operands.iter().map(type_of).collect_vec(), &args) {
            purity = purity::weaker(purity, Purity::Ordered);
        }
        let collectives = self.inner_collectives(&statement.target, call, &args, &operands, &ty);
        if !collectives.is_empty() {
            purity = Purity::Effectful;
        }
        let args = self.with_named_group(call, schema, !collectives.is_empty(), args);
        let attrs = [
            ("target", Attr::Text(statement.target.clone())),
            ("args", args),
            ("result", ty.into()),
            ("purity", purity.into()),
            ("collectives", Attr::list(collectives)),
        ];
        let hidden = self.hidden_result(call).ok().filter(|_| result == Some(Type::Unknown));
        let whole = self.add_call(statement, &operands, &attrs)?;
        self.hidden.extend(hidden.map(|hidden| (whole, hidden)));

        for (index, &tensor) in written.iter().enumerate() {
            let value = self.pick(whole, index + usize::from(result.is_some()))?;
            let hidden = self.hidden.get(&self.memory.model(tensor)).cloned();
            self.hidden.extend(hidden.map(|hidden| (value, hidden)));
            self.memory.write(&mut self.b, tensor, value)?;
        }
        let value = match (returned, result) {
            (Some(argument), _) => return Ok(argument.clone()),
            (_, None) => return Ok(Value::None),
            _ if written.is_empty() => self.unpack(whole)?,
            _ => self.pick(whole, 0).and_then(|own| self.unpack(own))?,
        };
        self.note_hidden(&value, call.recorded);
        if let Some(awaited) = awaited {
            return self.complete(awaited, &value);
        }
        match schema {
            Some(schema) => self.suspect(&value, declared::viewed(schema, call), &statement.target),
            None => self.note_doubts(statement, call, &value),
        }
        Ok(value)
    }

    fn add_call(
        &mut self,
        statement: &Statement,
        operands: &[NodeId],
        attrs: &[(&str, Attr)],
    ) -> Translated<NodeId> {
        // The collectives' groups are only names so far, which the type rule would refuse.
        let (unchecked, checked): (Vec<_>, Vec<_>) =
            attrs.iter().cloned().partition(|(name, _)| *name == "collectives");
        let call = self.b.add(Op::Call, operands, &checked)?;
        let step = &mut self.b.steps[call.0];
        unchecked.into_iter().for_each(|(name, value)| step.set_attr(name, value));
        (step.name, step.source) = (statement.name.clone(), statement.source.clone());
        step.line = statement.line;
        Ok(call)
    }

    /// Whoever holds a tensor that was awaited sees it complete, so all must use the wait's result.
    fn complete(&mut self, awaited: &Value, result: &Value) -> Translated<Value> {
        for (tensor, complete) in awaited.tensors().into_iter().zip(result.tensors()) {
            let complete = self.memory.model(complete);
            self.memory.write(&mut self.b, tensor, complete)?;
        }
        Ok(awaited.clone())
    }

    fn type_as_is(&self, value: &Value) -> Type {
        match value {
            Value::List(items) => Type::Tuple(items.iter().map(|x| self.type_as_is(x)).collect()),
            _ => self.type_of(value).map_or(Type::Unknown, Type::from),
        }
    }

    fn note_doubts(&mut self, statement: &Statement, call: &Call, result: &Value) {
        let target = &statement.target;
        let may_be_view = call.name.starts_with("wrap") || call.namespace == "torch";
        if may_be_view || view::is_view(call.name) || call.name == "getitem" {
            self.suspect(result, call.values().flat_map(Value::tensors).collect(), target);
        } else if !["aten", "prims", "higher_order", "_operator"].contains(&call.namespace) {
            self.assumptions.push(format!("`{target}` does not overwrite or alias its arguments"));
        }
    }

    fn suspect(&mut self, result: &Value, operands: Vec<Tensor>, target: &Arc<str>) {
        for (view, operand) in result.tensors().into_iter().cartesian_product(operands) {
            self.memory.suspect(view, operand, target);
        }
    }

    fn pick(&mut self, tuple: NodeId, index: usize) -> Translated<NodeId> {
        self.b.add(Op::Get, &[tuple], &[("index", index.into())])
    }

    fn unpack(&mut self, result: NodeId) -> Translated<Value> {
        let Type::Tuple(items) = self.b.steps[result.0].ty.clone() else {
            return Ok(self.fresh(result));
        };
        let items = (0..items.len()).map(|index| self.pick(result, index).map(|x| self.fresh(x)));
        Ok(Value::List(items.try_collect()?))
    }
}

/// The argument that an in-place or `out=` call overwrites and returns.
fn returned_argument<'a>(call: &'a Call) -> Option<&'a Value> {
    let in_place = out_of_place(call.name).is_some() && call.namespace != "_operator"
        || (call.namespace, call.name) == ("_c10d_functional", "irecv")
        || matches!(call.keyword("inplace"), Some(Value::Bool(true)));
    // A higher-order operator passes its keywords on to a copy.
    call.keyword("out")
        .filter(|_| call.namespace != "higher_order")
        .or(call.values().next().filter(|first| in_place && !first.tensors().is_empty()))
}

/// `for_effect` says that nothing but a write can be the purpose of the call.
fn written(call: &Call, returned: Option<&Value>, for_effect: bool) -> Translated<Vec<Tensor>> {
    let name = call.name;
    if returned.is_some() && matches!(name, "resize_" | "resize_as_" | "set_" | "as_strided_") {
        return Err("cannot model a change of a tensor's storage".to_owned().into());
    }
    let writes_all = name.starts_with("_fused_") || name.starts_with("_amp_");
    Ok(match returned {
        Some(argument) if !writes_all => argument.tensors(),
        _ if for_effect || name == "batch_p2p_ops" => {
            call.values().flat_map(Value::tensors).collect()
        }
        _ => running_statistics(call).iter().flat_map(Value::tensors).collect(),
    })
}

/// Batch and instance norms update these while training, though their names do not say so.
fn running_statistics<'a>(call: &'a Call) -> &'a [Value] {
    let updates = matches!(
        call.name,
        "batch_norm"
            | "native_batch_norm"
            | "_native_batch_norm_legit"
            | "cudnn_batch_norm"
            | "instance_norm"
    );
    match call.arguments.get(3..6) {
        Some([statistics @ .., Value::Bool(true)]) if updates => statistics,
        _ => &[],
    }
}

/// Whether `result` has a size that follows from neither the operands nor the arguments.
fn has_new_size(result: &Type, operands: &[Type], arguments: &Attr) -> bool {
    let mut given = operands.iter().flat_map(Type::sizes).collect_vec();
    arguments.walk(&mut |attr| given.extend(attr.as_int()));
    let symbols: HashSet<_> = given.iter().flat_map(|size| size.symbols()).collect();
    result.sizes().into_iter().any(|size| match size {
        Int::Unknown => given.iter().all(|size| size.is_static()),
        _ => size.symbols().iter().any(|symbol| !symbols.contains(symbol)),
    })
}

/// Spells a call's arguments as attributes, and collects its operands.
struct Arguments<'a> {
    written: &'a [Tensor],
    operands: Vec<NodeId>,
}

impl Arguments<'_> {
    fn of_call(&mut self, t: &mut Translator, call: &Call) -> Translated<Attr> {
        let mut all: Vec<Attr> = call.arguments.iter().map(|v| self.spell(t, v)).try_collect()?;
        for (name, value) in &call.keywords {
            all.push(Attr::Keyword((*name).into(), self.spell(t, value)?.into()));
        }
        Ok(Attr::list(all))
    }

    fn spell(&mut self, t: &mut Translator, value: &Value) -> Translated<Attr> {
        Ok(match value {
            Value::None => Attr::None,
            Value::Bool(value) => Attr::Bool(*value),
            Value::Int(value) => value.clone().into(),
            Value::Float(value) => (*value).into(),
            Value::Constant(argument) => constant(argument),
            Value::List(items) => Attr::List(items.iter().map(|x| self.spell(t, x)).try_collect()?),
            Value::Complex(_) => t.for_pytorch(value).and_then(|own| self.spell(t, &own))?,
            Value::Slice(_) => {
                return Err("only a typed tensor can be sliced, and only by numbers"
                    .to_owned()
                    .into());
            }
            Value::Dict(entries) => {
                let items = entries.iter().flat_map(|(key, value)| [key, value]);
                Attr::Form("dict".into(), items.map(|x| self.spell(t, x)).try_collect()?)
            }
            Value::Tensor(tensor) => {
                self.operands.push(t.memory.read(&mut t.b, *tensor)?);
                let operand = Attr::Operand(self.operands.len() - 1);
                if self.written.contains(tensor) { form("written", [operand]) } else { operand }
            }
        })
    }
}

fn form(name: &str, items: impl IntoIterator<Item = Attr>) -> Attr {
    Attr::Form(name.into(), items.into_iter().collect())
}

fn text(text: &Arc<str>) -> Attr {
    Attr::Text(text.clone())
}

/// An argument that refers to nothing outside the subgraph, if any, that it is in.
fn constant(argument: &Argument) -> Attr {
    match argument {
        Argument::None => Attr::None,
        Argument::Bool(value) => Attr::Bool(*value),
        Argument::Int(value) => (*value).into(),
        Argument::Float(value) => (*value).into(),
        Argument::Text(value) => text(value),
        Argument::DType(dtype) => Attr::DType(*dtype),
        Argument::Device(kind) => form("device", [text(kind)]),
        Argument::Global(name) => form("global", [text(name)]),
        Argument::Variable(name) => form("variable", [text(name)]),
        Argument::List(items) => Attr::list(items.iter().map(constant)),
        Argument::Slice(bounds) => form("slice", bounds.iter().map(constant)),
        Argument::Dict(entries) => {
            form("dict", entries.iter().flat_map(|(k, v)| [k, v]).map(constant))
        }
        Argument::Subgraph(body) => subgraph(body),
    }
}

/// `subgraph([inputs], [let(name, target, arguments...), ...], [outputs])`.
fn subgraph(body: &Body) -> Attr {
    let statements = body.statements.iter().map(|statement| {
        let keywords = statement.keywords.iter();
        let keywords =
            keywords.map(|(name, value)| Attr::Keyword(name.clone(), constant(value).into()));
        let arguments = statement.arguments.iter().map(constant).chain(keywords);
        form("let", [text(&statement.name), text(&statement.target)].into_iter().chain(arguments))
    });
    let inputs = Attr::list(body.inputs.iter().map(|(name, _)| text(name)));
    form(
        "subgraph",
        [inputs, Attr::list(statements), Attr::list(body.outputs.iter().map(constant))],
    )
}
