//! Puts what the checker found into words.

use itertools::{Itertools, izip};

use super::instance::Obstacle;
use super::search::Counterexample;
use super::trial::{Fault, Trial};
use crate::diagnostic::Diagnostic;
use crate::dsl::{Basis, Bound, Rule};
use crate::ir::{Attr, DType, Group, NodeId, Op};
use crate::verify::{Tensor, Value};

/// The most characters of a tensor that are shown.
const WIDTH: usize = 100;

/// The most ranks that are shown.
const MOST_RANKS: usize = 33;

const USE_LIMIT: &str = "a guard that only limits the search belongs under `limit`, not `where`";

pub(super) fn refuted(rule: &Rule, found: &Counterexample, remedy: Option<String>) -> Diagnostic {
    let graph = &found.instance.whole;
    let (label, results) = match &found.fault {
        Fault::Differ { left, right } => {
            let what = if matches!(found.trial, Trial::Bits(_)) { "bits" } else { "values" };
            (format!("its sides have different {what}"), vec![("left", left), ("right", right)])
        }
        Fault::Inaccurate { left, right, truth } => {
            let is_finite = |x: &Value| x.iter().flat_map(|x| x.numbers()).all(f64::is_finite);
            let label = match is_finite(left) && !is_finite(right) {
                true => "its right side overflows where its left side does not",
                false => "its right side loses digits that its left side keeps",
            };
            (label.to_owned(), vec![("left", left), ("right", right), ("true value", truth)])
        }
        Fault::Lossy { left, right, error } => {
            let allowed = found.instance.tolerance;
            let label = format!("its relative error is {error:.2e}, and its tolerance {allowed}");
            (label, vec![("left", left), ("right", right)])
        }
        Fault::Fails(why) => (format!("only its right side fails: {why}"), vec![]),
        Fault::FalseFact(id, value) => {
            let (node, result) = (&graph[*id], vec![("result", value)]);
            let name =
                if node.op() == Op::Call { node.operator.target() } else { node.op().name() };
            (format!("`{name}` is taken to give equal results on ranks where it does not"), result)
        }
    };
    let ranks = (0..graph.world_size().min(MOST_RANKS)).map(|rank| {
        let input = |name| format!("{name} = {}", shown(&found.inputs[name][rank]));
        let inputs = graph.inputs().map(|(_, x)| input(&x.name));
        let items = inputs.chain(results_on(&results, rank)).collect_vec();
        let fits_a_line = items.iter().map(String::len).sum::<usize>() < 80;
        format!("rank {rank}: {}", items.join(if fits_a_line { ", " } else { "\n        " }))
    });
    let lines = [format!("on {} ranks, with {}", graph.world_size(), bindings(rule, found))];
    let message = match rule.basis {
        Basis::Property { .. } => "this property contradicts the operator's definition".to_owned(),
        Basis::Checked | Basis::Trusted | Basis::Definition => {
            format!("{} is unsound", rule.title())
        }
    };
    let label = match matches!(rule.basis, Basis::Property { .. }) {
        true => format!("it gives {}, and {label}", rule.title()),
        false => label,
    };
    let diagnostic = Diagnostic::error(message)
        .label(&rule.source, rule.span.clone(), label)
        .note(lines.into_iter().chain(ranks).chain(hidden_difference(&results)).join("\n"));
    Diagnostic { help: remedy.map(|clause| format!("it holds with `{clause}`")), ..diagnostic }
}

pub(super) fn irreversible(rule: &Rule) -> Diagnostic {
    let label = "its left side can lose digits or overflow where its right side does not";
    Diagnostic::error(format!("{} holds only from left to right", rule.title()))
        .label(&rule.source, rule.span.clone(), label)
        .help("add the clause `irreversible`")
}

pub(super) fn untested(rule: &Rule, obstacle: &Obstacle) -> Diagnostic {
    let diagnostic = Diagnostic::error(format!("{} was never exercised", rule.title()));
    let note = match obstacle {
        Obstacle::Guard(index) => {
            let (span, label) = (rule.guards[*index].span.clone(), "no instance passed this guard");
            return diagnostic.label(&rule.source, span, label).help(USE_LIMIT);
        }
        Obstacle::IllTyped(why) => {
            &format!("its left side was never well typed; for example, {why}")
        }
        Obstacle::NoMatch => "no graph was found that its left side matches",
        Obstacle::Unfit(why) => &format!("its right side never fitted; for example, {why}"),
        Obstacle::TooLarge => "it applies only to tensors that are too large to try",
        Obstacle::Trivial => "it applied only to empty tensors, NaNs or groups of one",
    };
    let help = (*obstacle == Obstacle::TooLarge).then(|| USE_LIMIT.to_owned());
    Diagnostic { help, ..diagnostic.at(&rule.source, rule.span.clone()).note(note) }
}

/// What each variable stands for: a type for a tensor, else a value.
fn bindings(rule: &Rule, found: &Counterexample) -> String {
    let graph = &found.instance.whole;
    let operand = |name: &str, id: &NodeId| {
        let node = &graph[*id];
        if let Some(value) = node.operator.literal() {
            return format!("{name} = {value}");
        }
        let sets = node.replication.to_group(graph.world_size());
        let replicated = |sets: Group| {
            if sets.is_world() { " replicated".to_owned() } else { format!(" replicated({sets})") }
        };
        format!("{}: {}{}", node.name, node.ty, sets.map(replicated).unwrap_or_default())
    };
    let variables = rule.variables.iter().zip(&found.instance.found.bound);
    let mut spelled = variables.flat_map(|(variable, bound)| match (&variable.name, bound) {
        (name, Some(Bound::Tensor(id))) => vec![operand(name, id)],
        (name, Some(Bound::Tensors(ids))) => ids.iter().map(|id| operand(name, id)).collect(),
        (name, Some(Bound::Operator(operator))) => {
            let attrs =
                operator.named_attrs().map(|(name, value)| format!("{name}={value}")).join(", ");
            let attrs = if attrs.is_empty() { attrs } else { format!("({attrs})") };
            vec![format!("{name} = {}{attrs}", operator.op().name())]
        }
        (_, None | Some(Bound::Attr(Attr::None))) => vec![],
        (name, Some(Bound::Attr(value))) => vec![format!("{name} = {value}")],
    });
    spelled.join(", ")
}

/// Results computed in f64 are shown with all their digits if fewer would hide the difference.
fn results_on(results: &[(&str, &Value)], rank: usize) -> Vec<String> {
    let tensors = results.iter().map(|(_, value)| &*value[rank]).collect_vec();
    let mut pairs = tensors.iter().tuple_windows();
    let hidden = pairs.any(|(a, b)| !a.is_identical(b) && a.to_string() == b.to_string());
    let spell = |x: &Tensor| {
        shown(&Tensor { dtype: if hidden { DType::F64 } else { x.dtype }, ..x.clone() })
    };
    results.iter().zip(tensors).map(|((name, _), x)| format!("{name} = {}", spell(x))).collect()
}

/// Where the sides first differ, if they are too long to be shown whole.
fn hidden_difference(results: &[(&str, &Value)]) -> Option<String> {
    let [(_, left), (_, right), ..] = results else { return None };
    let mut ranks = izip!(*left, *right).enumerate();
    let (rank, (a, b)) =
        ranks.find(|(_, (a, b))| !a.is_identical(b) && a.to_string().len() > WIDTH)?;
    let index = izip!(&a.cells, &b.cells).position(|(x, &y)| !x.is_identical(y, a.dtype))?;
    let [a, b] = [a, b].map(|side| Tensor::filled(side.dtype, vec![], side.cells[index]));
    Some(format!("on rank {rank}, element {index} is {a} on the left and {b} on the right"))
}

fn shown(tensor: &Tensor) -> String {
    let text = tensor.to_string();
    if text.len() <= WIDTH { text } else { format!("{}...", &text[..WIDTH]) }
}
