//! Puts what the checker found into words.

use itertools::{Itertools, izip};

use super::instance::Obstacle;
use super::search::Counterexample;
use super::trial::{Fault, Trial};
use crate::diagnostic::Diagnostic;
use crate::dsl::{Basis, Bound, Branch, Rule, Term};
use crate::ir::{Attr, DType, Group, NodeId, Op};
use crate::verify::{Tensor, Value};

/// The most characters of a tensor that are shown.
const WIDTH: usize = 100;

/// The most ranks that are shown.
const MOST_RANKS: usize = 8;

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
    let hidden = graph.world_size().checked_sub(MOST_RANKS + 1);
    let ranks = ranks.chain(hidden.map(|more| format!("and {} more", more + 1)));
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

pub(super) fn unreached(rule: &Rule, branch: &Branch) -> Diagnostic {
    Diagnostic::error(format!("{} has a case that was never exercised", rule.title()))
        .label(&rule.source, branch.span.clone(), "no instance reached this")
        .help(
            "remove it if it cannot occur; if it needs a very large size, make it a rule of its \
             own, with the bound under `limit`",
        )
}

/// An estimate changes as the search goes on, so no instance can show what a rule does with it.
pub(super) fn misplaced_estimate(rule: &Rule) -> Option<Diagnostic> {
    let sides = rule.left.iter().chain(&rule.right).map(|term| (term, None));
    let guards = rule.guards.iter().map(|guard| (&guard.condition, Some(guard)));
    let (name, guard) = sides.chain(guards).find_map(|(term, guard)| {
        term.subterms().find_map(|part| match part {
            Term::Function(function, _) if function.is_estimate() => Some((function.name, guard)),
            _ => None,
        })
    })?;
    let (span, help) = match guard {
        Some(guard) => (&guard.span, "move this guard from `where` to `limit`"),
        None => (&rule.span, "write a rule for each case, with its condition under `limit`"),
    };
    let diagnostic = Diagnostic::error(format!("{} depends on an estimate", rule.title()))
        .label(&rule.source, span.clone(), format!("`{name}` may stand only under `limit`"))
        .note("an estimate changes during the search, so a rule must be true whatever it says");
    Some(diagnostic.help(help))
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
    let spelled = variables.flat_map(|(variable, bound)| match (&variable.name, bound) {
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
    let machines = found.instance.machines.iter().map(|machines| format!("nodes = {machines}"));
    spelled.chain(machines).map(clipped).join(", ")
}

/// Results computed in f64 are shown with all their digits if fewer would hide the difference.
fn results_on(results: &[(&str, &Value)], rank: usize) -> Vec<String> {
    let tensors = results.iter().map(|(_, value)| &*value[rank]).collect_vec();
    let mut pairs = tensors.iter().tuple_windows();
    let hidden =
        pairs.any(|(a, b)| !a.is_identical(b) && is_whole(a) && a.to_string() == b.to_string());
    let spell = |x: &Tensor| {
        shown(&Tensor { dtype: if hidden { DType::F64 } else { x.dtype }, ..x.clone() })
    };
    results.iter().zip(tensors).map(|((name, _), x)| format!("{name} = {}", spell(x))).collect()
}

/// Where the sides first differ, if that is not among what is shown.
fn hidden_difference(results: &[(&str, &Value)]) -> Option<String> {
    let [(_, left), (_, right), ..] = results else { return None };
    let mut ranks = izip!(*left, *right).enumerate();
    let (rank, (a, b)) = ranks.find(|(_, (a, b))| !a.is_identical(b))?;
    if rank < MOST_RANKS && is_whole(a) {
        return None;
    }
    let index = izip!(&a.cells, &b.cells).position(|(x, &y)| !x.is_identical(y, a.dtype))?;
    let mut elements = [a, b].map(|side| Tensor::filled(side.dtype, vec![], side.cells[index]));
    if elements[0].to_string() == elements[1].to_string() {
        elements.iter_mut().for_each(|element| element.dtype = DType::F64);
    }
    let [a, b] = elements;
    Some(format!("on rank {rank}, element {index} is {a} on the left and {b} on the right"))
}

/// Whether all of `tensor` is shown.
fn is_whole(tensor: &Tensor) -> bool {
    tensor.cells.len() <= WIDTH && tensor.to_string().len() <= WIDTH
}

fn shown(tensor: &Tensor) -> String {
    if tensor.cells.len() <= WIDTH {
        return clipped(tensor.to_string());
    }
    // Spelling out a million elements would take seconds.
    let last = tensor.shape.len() - 1;
    let first_row = tensor.cells[..tensor.shape[last].min(WIDTH)].to_vec();
    let row = Tensor { dtype: tensor.dtype, shape: vec![first_row.len()], cells: first_row };
    let text = clipped("[".repeat(last) + &row.to_string());
    if text.ends_with("...") { text } else { text + ", ..." }
}

fn clipped(text: String) -> String {
    if text.len() <= WIDTH {
        text
    } else {
        format!("{}...", &text[..text.floor_char_boundary(WIDTH)])
    }
}
