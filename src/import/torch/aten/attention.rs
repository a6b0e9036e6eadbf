//! PyTorch's attention kernels, forward and backward, where they use no dropout.

use itertools::Itertools;

use super::Translator;
use super::build::{ONE, ZERO, computed_in};
use super::formula::formula;
use super::value::{Call, Stop, Translated, Value, supported};
use crate::import::torch::program::{Argument, Statement};
use crate::ir::{Attr, DType, Int, NodeId, Op};

/// Each operator's name after `scaled_dot_product_`, its kernel, and its parameters in order.
const VARIANTS: [(&str, &str, &str); 9] = [
    ("attention", "any", "query key value attn_mask dropout_p is_causal scale enable_gqa"),
    ("flash_attention_for_cpu", "any", "query key value dropout_p is_causal attn_mask scale"),
    ("flash_attention", "flash", "query key value dropout_p is_causal return_debug_mask scale"),
    (
        "efficient_attention",
        "efficient",
        "query key value attn_bias compute_log_sumexp dropout_p is_causal scale",
    ),
    (
        "cudnn_attention",
        "cudnn",
        "query key value attn_bias compute_log_sumexp dropout_p is_causal return_debug_mask scale",
    ),
    (
        "flash_attention_for_cpu_backward",
        "any",
        "grad_out query key value out logsumexp dropout_p is_causal attn_mask scale",
    ),
    (
        "flash_attention_backward",
        "flash",
        "grad_out query key value out logsumexp cum_seq_q cum_seq_k max_q max_k dropout_p \
         is_causal philox_seed philox_offset scale",
    ),
    (
        "efficient_attention_backward",
        "efficient",
        "grad_out_ query key value attn_bias out logsumexp philox_seed philox_offset dropout_p \
         grad_input_mask is_causal scale",
    ),
    (
        "cudnn_attention_backward",
        "cudnn",
        "grad_out query key value out logsumexp philox_seed philox_offset attn_bias cum_seq_q \
         cum_seq_k max_q max_k dropout_p is_causal scale",
    ),
];

/// The most results that a kernel has. Those after the second only serve its own backward pass.
const MOST_RESULTS: usize = 9;

/// The efficient kernel pads its log-sum-exp to a multiple of this many queries.
const PADDING: i64 = 32;

/// A call, with its arguments by name.
struct Variant<'a> {
    call: &'a Call<'a>,
    kernel: &'static str,
    parameters: &'static str,
}

impl Variant<'_> {
    fn get(&self, name: &str) -> &Value {
        let position = self.parameters.split(' ').position(|parameter| parameter == name);
        let given = position.and_then(|position| self.call.arguments.get(position));
        given.or(self.call.keyword(name)).unwrap_or(&Value::None)
    }
}

pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
    let name = call.name.trim_start_matches('_').strip_prefix("scaled_dot_product_");
    let known = VARIANTS.iter().find(|(known, ..)| Some(*known) == name);
    let &(name, kernel, parameters) = known.ok_or(Stop::Unknown)?;
    let variant = Variant { call, kernel, parameters };
    let is_plain = variant.get("dropout_p").or(0).equals(0.0)
        && !variant.get("return_debug_mask").flag()?
        && call.keywords.iter().all(|(keyword, _)| parameters.split(' ').contains(keyword));
    let outcome = match name {
        _ if !is_plain => Err(Stop::Unknown),
        "attention" => composite(t, &variant),
        _ if name.ends_with("_backward") => backward(t, &variant),
        _ => forward(t, &variant),
    };
    // An opaque call gets its purity from its name and its dropout.
    outcome.map_err(|stop| if let Stop::Unsupported = stop { Stop::Unknown } else { stop })
}

/// The arguments of `statement` that a translation will not read, if it is a backward pass.
pub(super) fn unread(statement: &Statement) -> impl Iterator<Item = &Argument> {
    let name = statement.target.strip_prefix("aten._scaled_dot_product_");
    let name = name.and_then(|name| name.split('.').next());
    let parameters = VARIANTS.iter().filter(move |(known, ..)| Some(*known) == name);
    let named = parameters.flat_map(|(.., parameters)| parameters.split(' '));
    let is_unread = |name: &str| ["cum_seq", "max_", "philox"].iter().any(|x| name.starts_with(x));
    named.zip(&statement.arguments).filter(move |(name, _)| is_unread(name)).map(|(_, x)| x)
}

/// The public function, which takes any number of batch dimensions, and broadcasts them.
fn composite(t: &mut Translator, variant: &Variant) -> Translated<Value> {
    let tensors = ["query", "key", "value"].map(|name| t.read(variant.get(name)));
    let tensors: Vec<_> = tensors.into_iter().try_collect()?;
    let (ndim, shape) = (t.b.ndim(tensors[0]), t.b.shape(tensors[0]));
    supported(ndim >= 2 && tensors.iter().all(|&x| t.b.ndim(x) == ndim))?;
    let batch = &shape[..ndim.saturating_sub(3)];
    let in_four_dimensions = |t: &mut Translator, x: NodeId| {
        let own = t.b.shape(x);
        let inner = &own[own.len().saturating_sub(3)..];
        let inner = [&vec![ONE; 3 - inner.len()], inner].concat();
        if own.len() <= 3 && batch.is_empty() {
            return t.b.reshape(x, &[vec![ONE], inner].concat());
        }
        let mut pairs = own.iter().rev().skip(3).zip(batch.iter().rev());
        supported(own.len() <= ndim && pairs.all(|(a, b)| *a == ONE || a.same_as(b)))?;
        let x = t.b.expand(x, &[batch, &inner].concat())?;
        t.b.reshape(x, &[vec![Int::product(batch)], inner].concat())
    };
    let mut operands: Vec<_> = tensors.iter().map(|&x| in_four_dimensions(t, x)).try_collect()?;
    if let Some(bias) = bias(t, variant, tensors[0])? {
        operands.push(if ndim == 4 { bias } else { in_four_dimensions(t, bias)? });
    }
    let output = results(t, Op::Attention, variant, &operands)?[0];
    let output = t.b.reshape(output, &[&shape[..ndim - 1], &t.b.shape(output)[3..]].concat())?;
    Ok(t.fresh(output))
}

fn forward(t: &mut Translator, variant: &Variant) -> Translated<Value> {
    let picked = variant.call.picked.filter(|_| variant.kernel != "any");
    let picked = picked.unwrap_or_default();
    let is_known = variant.kernel == "any" || variant.call.picked.is_some();
    supported(is_known && picked.iter().all(|(i, pick)| *i < 2 || !t.read_later(&pick.name)))?;
    let is_read = |index| picked.iter().any(|(i, pick)| *i == index && t.read_later(&pick.name));
    // A backward pass may want the gradient of a GPU kernel's bias, and so stays opaque with it.
    let has_log_sum = !matches!(variant.get("compute_log_sumexp"), Value::Bool(false));
    supported((has_log_sum && variant.get("attn_bias").is_none()) || !is_read(1))?;
    let operands = operands(t, variant, &["query", "key", "value"])?;
    let &[output, mut log_sum] = &*results(t, Op::Attention, variant, &operands)? else {
        unreachable!("attention has two results");
    };
    // The CPU's kernel gives 0 for a query that sees no key.
    if operands.len() > 3 {
        log_sum = formula!(t.b, Where(Eq(log_sum, f64::NEG_INFINITY), 0i64, log_sum))?;
    }
    let recorded = picked.iter().find(|(index, _)| *index == 1);
    let recorded = recorded.and_then(|(_, pick)| pick.recorded.layout());
    if recorded.is_none_or(|layout| layout.ty.ndim() == 3) {
        log_sum = t.b.squeeze(log_sum, &[3])?;
    }
    if !has_log_sum {
        return Ok(Value::list(
            [t.fresh(output)].into_iter().pad_using(MOST_RESULTS, |_| Value::None),
        ));
    }
    if variant.kernel == "efficient" {
        let spare = (&ZERO - &t.b.size(log_sum, 2)?).modulo(&PADDING.into());
        let attrs = [
            ("dim", 2i64.into()),
            ("after", spare.clone().into()),
            ("value", f64::INFINITY.into()),
        ];
        log_sum = if spare == ZERO { log_sum } else { t.b.add(Op::Pad, &[log_sum], &attrs)? };
    }
    let count = if variant.kernel == "any" { 2 } else { MOST_RESULTS };
    let results = [output, log_sum].map(|result| t.fresh(result));
    Ok(Value::list(results.into_iter().pad_using(count, |_| Value::None)))
}

fn backward(t: &mut Translator, variant: &Variant) -> Translated<Value> {
    supported(variant.get("attn_bias").is_none())?;
    let gradient = if variant.kernel == "efficient" { "grad_out_" } else { "grad_out" };
    let mut operands =
        operands(t, variant, &["query", "key", "value", "out", "logsumexp", gradient])?;
    let rows = t.b.shape(operands[0]).into_iter().take(3).collect_vec();
    supported(rows.len() == 3)?;
    let log_sum = t.b.slice(operands[4], 2, &ZERO, &rows[2])?;
    operands[4] = t.b.reshape(log_sum, &[rows, vec![ONE]].concat())?;
    let results = results(t, Op::AttentionBackward, variant, &operands)?;
    let results = results.into_iter().map(|result| t.fresh(result));
    // The efficient kernel also has a place for the gradient of a bias.
    let count = 3 + usize::from(variant.kernel == "efficient");
    Ok(Value::list(results.pad_using(count, |_| Value::None)))
}

/// The tensors with these names, and then the bias if there is one.
fn operands(t: &mut Translator, variant: &Variant, names: &[&str]) -> Translated<Vec<NodeId>> {
    let mut operands: Vec<_> = names.iter().map(|name| t.read(variant.get(name))).try_collect()?;
    operands.extend(bias(t, variant, operands[0])?);
    Ok(operands)
}

/// The mask as a term of the scores, with as many dimensions as the queries `q`.
fn bias(t: &mut Translator, variant: &Variant, q: NodeId) -> Translated<Option<NodeId>> {
    let mask = &variant.get("attn_mask").or(variant.get("attn_bias").clone());
    if mask.is_none() {
        return Ok(None);
    }
    let (mask, dtype) = (t.read(mask)?, t.b.dtype(q)?);
    let bias = match t.b.dtype(mask)? {
        DType::Bool => {
            let zero = t.b.full(0i64, &[], dtype)?;
            t.b.keep(mask, zero, f64::NEG_INFINITY)?
        }
        own if own == dtype => mask,
        _ => t.b.cast(mask, computed_in(dtype))?,
    };
    let shape = [vec![ONE; t.b.ndim(q).saturating_sub(t.b.ndim(bias))], t.b.shape(bias)].concat();
    t.b.reshape(bias, &shape).map(Some)
}

fn results(
    t: &mut Translator,
    op: Op,
    variant: &Variant,
    operands: &[NodeId],
) -> Translated<Vec<NodeId>> {
    let (q, k, causal) = (operands[0], operands[1], variant.get("is_causal").flag()?);
    let scale = match variant.get("scale") {
        Value::None => Value::Int(t.b.size(q, 3)?).float()?.sqrt().recip(),
        scale => scale.float()?,
    };
    // The flash kernel lines the last query up with the last key, and the others the first two.
    let is_late = causal && variant.kernel == "flash";
    let offset = if is_late { &t.b.size(k, 2)? - &t.b.size(q, 2)? } else { ZERO };
    supported(offset.as_const().is_some_and(|offset| offset >= 0))?;
    let attrs: [(_, Attr); 4] = [
        ("scale", scale.into()),
        ("causal", causal.into()),
        ("offset", offset.into()),
        ("kernel", variant.kernel.into()),
    ];
    // PyTorch also broadcasts in ways that the operator does not.
    let whole = t.b.add(op, operands, &attrs).map_err(|_| Stop::Unsupported)?;
    let count = if op == Op::Attention { 2usize } else { 3 };
    (0..count).map(|index| t.b.add(Op::Get, &[whole], &[("index", index.into())])).collect()
}
