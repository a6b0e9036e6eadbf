//! Notes on a call's results which call they came from, and translates such a note again.

use std::sync::Arc;

use itertools::Itertools;

use super::memory::Tensor;
use super::value::{
    Call, PLACEMENT, Stop, Translated, Value, is_listed, out_of_place, split_target,
};
use super::{Translator, supported};
use crate::import::job::Job;
use crate::import::torch::program::{Argument, Recorded, Statement};
use crate::import::trace::Step;
use crate::ir::{Attr, Class, Int, NodeId, Op, Original, Real, Type};

/// Each of these is one of our operators under another name.
const RENAMED: &str = "baddbmm bitwise_and bitwise_not bitwise_or bitwise_xor bmm cat mm";

/// Some supported versions of PyTorch lack these.
const TOO_NEW: &str = "linalg__powsum _foreach_powsum";

impl Translator<'_> {
    /// Notes the `call` of `statement` on those `results` that it made, in the steps from `first` on.
    pub(super) fn note_original(
        &mut self,
        (statement, call): (&Statement, &Call),
        first: usize,
        results: &Value,
    ) {
        let Some(name) = pure_name(call).filter(|_| !results.has_complex()) else { return };
        let is_own =
            call.namespace != "torch" && name == call.name && call.keyword("out").is_none();
        // Where the target names no overload, PyTorch picks one by the arguments.
        let target = if is_own { statement.target.clone() } else { format!("aten.{name}").into() };
        let is_foreach = call.name.starts_with("_foreach_");
        let work = (first..).zip(&self.b.steps[first..]).filter(|(_, step)| is_work(step.op));
        let work = work.map(|(index, step)| (index, step.op)).take(2).collect_vec();
        for (index, result) in results.tensors().into_iter().enumerate() {
            let end = without_reshapes(&self.b.steps, self.memory.model(result));
            let is_worth_noting = match *work {
                [_, (second, _)] if second <= end.0 => true,
                [(only, op), ..] if only <= end.0 => !is_spelled_alike(name, op),
                _ => false,
            };
            if !is_worth_noting {
                continue;
            }
            if let Ok(args) = self.spell_arguments(call, is_foreach.then_some(index)) {
                let original = Original { target: target.clone(), args };
                self.b.steps[end.0].original = Some(original.into());
            }
        }
    }

    /// With `item`, each list is cut down to that one item.
    fn spell_arguments(&self, call: &Call, item: Option<usize>) -> Translated<Arc<[Attr]>> {
        let spell = |value: &Value| match (value, item) {
            (Value::List(items), Some(index)) => {
                Ok(Attr::list([self.spell(items.get(index).ok_or(Stop::Unsupported)?)?]))
            }
            _ => self.spell(value),
        };
        let keywords = call.keywords.iter().filter(|(name, _)| !matches!(*name, "out" | "inplace"));
        let keywords = keywords.map(|(name, value)| {
            supported(!PLACEMENT.contains(name))?;
            Ok(Attr::Keyword((*name).into(), spell(value)?.into()))
        });
        call.arguments.iter().map(spell).chain(keywords).collect()
    }

    fn spell(&self, value: &Value) -> Translated<Attr> {
        Ok(match value {
            Value::None => Attr::None,
            Value::Bool(flag) => Attr::Bool(*flag),
            Value::Int(value) => value.clone().into(),
            Value::Float(value) => (*value).into(),
            Value::Tensor(_) => Type::from(self.type_of(value)?).into(),
            Value::List(items) => Attr::List(items.iter().map(|x| self.spell(x)).try_collect()?),
            Value::Constant(Argument::Text(text)) => Attr::Text(text.clone()),
            Value::Constant(Argument::DType(dtype)) => Attr::DType(*dtype),
            Value::Complex(_) | Value::Constant(_) | Value::Dict(_) | Value::Slice(_) => {
                return Err(Stop::Unsupported);
            }
        })
    }

    /// The reverse of [`Self::spell`]. Each tensor becomes an input, and is added to `inputs`.
    fn value_of(&mut self, attr: &Attr, inputs: &mut Vec<(NodeId, Tensor)>) -> Translated<Value> {
        Ok(match attr {
            Attr::None => Value::None,
            Attr::Bool(flag) => Value::Bool(*flag),
            Attr::Int(value @ (Int::Const(_) | Int::Symbolic(_))) => Value::Int(value.clone()),
            Attr::Real(value @ Real::Const(_)) => Value::Float(value.at(0)),
            Attr::Type(Type::Tensor(_)) => {
                let id =
                    self.b.add(Op::Input, &[], &[("name", "".into()), ("result", attr.clone())])?;
                let tensor = self.memory.allocate(id);
                inputs.push((id, tensor));
                Value::Tensor(tensor)
            }
            Attr::List(items) => {
                Value::List(items.iter().map(|item| self.value_of(item, inputs)).try_collect()?)
            }
            Attr::Text(text) => Value::Constant(Argument::Text(text.clone())),
            Attr::DType(dtype) => Value::Constant(Argument::DType(*dtype)),
            _ => return Err(Stop::Unsupported),
        })
    }
}

/// The operator that computes the call's results and writes nothing, if any plan can call it.
fn pure_name<'a>(call: &Call<'a>) -> Option<&'a str> {
    let name = out_of_place(call.name).unwrap_or(call.name);
    let is_known = matches!((call.namespace, name), ("aten" | "torch", _) | ("prims", "fma"));
    let starts_with_tensor = call.arguments.first().is_some_and(|x| !x.tensors().is_empty());
    // Only a GPU has the first, or can give the f32 results from f16 that the second asks for.
    let needs_gpu = name == "_fused_rms_norm_backward"
        || name.ends_with("_softmax") && matches!(call.arguments.get(2), Some(Value::Bool(true)));
    // Emitted Python picks attention's kernel for the device that it runs on.
    let is_known = is_known && !name.contains("scaled_dot_product");
    (is_known && starts_with_tensor && !needs_gpu && !is_listed(TOO_NEW, name)).then_some(name)
}

fn is_work(op: Op) -> bool {
    !op.is(Class::View) && !op.is(Class::Generator) && op != Op::Cast
}

/// Whether emitted Python spells `op`, which is all the work of a call of `name`, as that call.
fn is_spelled_alike(name: &str, op: Op) -> bool {
    let is_plain = op.is(Class::Pointwise) || matches!(op, Op::Matmul | Op::Addmm);
    (is_plain && op.name() == name) || is_listed(RENAMED, name)
}

/// Import joins reshapes in a row, so one at either end of a translation may not last.
pub(crate) fn without_reshapes(steps: &[Step], mut id: NodeId) -> NodeId {
    while steps[id.0].op == Op::Reshape {
        id = steps[id.0].operands[0];
    }
    id
}

/// What one rank's call is translated to when it stands alone.
pub(crate) struct Translation {
    pub steps: Vec<Step>,
    /// The step of each of the call's tensors.
    pub inputs: Vec<NodeId>,
    /// The step of each result that has one, with its index if the call returns several.
    pub results: Vec<(Option<usize>, NodeId)>,
}

impl Translation {
    /// `None` if the call has no translation, or overwrites one of its tensors.
    pub fn of(original: &Original) -> Option<Self> {
        let (namespace, name, overload) = split_target(&original.target);
        let job = Job::bare(vec![(0, "".into())], Some(1)).ok()?;
        let (mut t, mut inputs) = (Translator::new(&job, 0, ""), vec![]);
        let (mut arguments, mut keywords) = (vec![], vec![]);
        for argument in original.args.iter() {
            match argument {
                Attr::Keyword(name, x) => {
                    keywords.push((&**name, t.value_of(x, &mut inputs).ok()?))
                }
                _ => arguments.push(t.value_of(argument, &mut inputs).ok()?),
            }
        }
        let (recorded, picked) = (&Recorded::Nothing, Some(&[][..]));
        let call = Call { namespace, name, overload, arguments, keywords, recorded, picked };
        if pure_name(&call) != Some(name) || namespace == "torch" || call.keyword("out").is_some() {
            return None;
        }
        let results = match t.call(&call).ok()? {
            Value::List(items) => (0..).map(Some).zip(items.iter().cloned()).collect(),
            only => vec![(None, only)],
        };
        let results = results.iter().filter_map(|(index, x)| Some((*index, t.read(x).ok()?)));
        let results = results.collect_vec();
        let writes = inputs.iter().any(|&(id, tensor)| t.memory.model(tensor) != id);
        let inputs = inputs.into_iter().map(|(id, _)| id).collect();
        (!writes).then_some(Self { steps: t.b.steps, inputs, results })
    }
}

/// How far a sort fixes the order of its results.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Order {
    Any,
    Sorted,
    Stable,
}

impl Order {
    fn of(original: &Original) -> Option<Self> {
        let says = |keyword: &str, position: usize, flag: bool| {
            let flag = Attr::Bool(flag);
            original.args.get(position) == Some(&flag)
                || original.args.contains(&Attr::Keyword(keyword.into(), flag.into()))
        };
        match split_target(&original.target).1 {
            "topk" if says("sorted", 4, false) => Some(Self::Any),
            "sort" | "argsort" if says("stable", usize::MAX, true) => Some(Self::Stable),
            "topk" | "sort" | "argsort" => Some(Self::Sorted),
            _ => None,
        }
    }
}

/// All sorts are translated to a stable one, so a plan may merge two that promise different orders.
/// This drops the note of each that promises less than another on a tensor of the same type.
pub(super) fn forget_weaker_sorts(steps: &mut [Step]) {
    let sorts = steps.iter().enumerate().filter_map(|(index, step)| {
        let original = step.original.as_ref()?;
        Some((original.args.first()?.clone(), (index, Order::of(original)?)))
    });
    for alike in sorts.into_group_map().into_values() {
        let strongest = alike.iter().map(|(_, order)| *order).max();
        for (index, _) in alike.into_iter().filter(|(_, order)| Some(*order) < strongest) {
            steps[index].original = None;
        }
    }
}
