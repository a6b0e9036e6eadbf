//! The rules that lead to a plan, and why its collectives stay, in words.

use itertools::Itertools;

use super::table::{bytes, microseconds, table};
use crate::dsl::{Refusal, Rule};
use crate::ir::{Graph, NodeId};
use crate::optimize::{Cause, Obstacle, Optimized, Reason};
use crate::schedule::Estimate;

/// This labels the proof step that is built into the optimizer and is not a rule.
const INJECTIVITY: &str = "(equal gathers have equal operands)";

const DISCOVER: &str = "\n`commsat rules discover INPUT -o FILE` searches for the missing rules.\n";

pub(crate) fn explanation(optimized: &Optimized, reasons: &[(NodeId, Reason)]) -> String {
    let plan = &optimized.plan;
    let entry = |(id, why): (NodeId, String)| format!("{}\n{}", mention(plan, id), indented(&why));
    let stays = match stays(plan, reasons).into_iter().map(entry).collect::<String>() {
        none if none.is_empty() => "No collective stays.\n".to_owned(),
        stays => format!("Collectives that stay:\n{}", indented(&stays)),
    };
    let is_stopped = |(_, reason): &(NodeId, Reason)| match reason {
        Reason::Stopped(obstacles) => {
            obstacles.iter().any(|x| matches!(x.cause, Cause::Operator(_)))
        }
        Reason::Cheaper { .. } => false,
    };
    let advice = if reasons.iter().any(is_stopped) { DISCOVER } else { "" };
    format!("{}\n{stays}{advice}", chain(optimized))
}

/// Each node of `plan` that communicates, with the reason in one line or more.
pub(crate) fn stays(plan: &Graph, reasons: &[(NodeId, Reason)]) -> Vec<(NodeId, String)> {
    let collectives = reasons.iter().map(|(id, reason)| {
        let why = match reason {
            Reason::Cheaper { with, without } => format!(
                "the rules can do without it, but at {}, against {} with it",
                price(without),
                price(with)
            ),
            Reason::Stopped(obstacles) if obstacles.is_empty() => {
                "no rule does without it".to_owned()
            }
            Reason::Stopped(obstacles) => {
                obstacles.iter().flat_map(|o| obstacle(plan, *id, o)).join("\n")
            }
        };
        (*id, why)
    });
    let opaque = plan.nodes().filter_map(|(id, node)| {
        let kinds = node.operator.inner_collectives().map(|(kind, ..)| kind).join(", ");
        if kinds.is_empty() {
            return None;
        }
        let why = match node.operator.has_effect() {
            true => format!("no rule looks at the {kinds} inside an opaque call"),
            false => format!("the declared kernel `{}` runs the {kinds}", node.operator.target()),
        };
        Some((id, why))
    });
    collectives.chain(opaque).collect()
}

fn chain(Optimized { input, steps, .. }: &Optimized) -> String {
    if steps.is_empty() {
        return "The plan needs no rule.\n".to_owned();
    }
    let by_node = steps.iter().sorted_by_key(|step| step.at).chunk_by(|step| step.at);
    let rows = by_node.into_iter().map(|(id, steps)| {
        let mut names =
            steps.map(|step| step.rule.as_ref().map_or(INJECTIVITY, |rule| &rule.name)).unique();
        let source = input[id].source.iter().map(|line| line.to_string());
        source.chain([input[id].name.to_string(), names.join(", ")]).collect_vec()
    });
    // If only some nodes have a source location, the others get an empty cell.
    let rows = rows.collect_vec();
    let width = rows.iter().map(Vec::len).max().unwrap_or(0);
    let rows = rows.into_iter().map(|row| [vec![String::new(); width - row.len()], row].concat());
    let rules = steps.iter().filter_map(|step| step.rule.as_deref()).unique_by(|rule| &rule.name);
    let legend =
        rules.map(|rule| vec![rule.name.clone(), rule.numerics.name().to_owned(), place(rule)]);
    let (chain, legend) = (table(rows, usize::MAX), table(legend, usize::MAX));
    format!("From the input to the plan:\n{}\nRules:\n{}", indented(&chain), indented(&legend))
}

fn obstacle(plan: &Graph, collective: NodeId, Obstacle { node, cause }: &Obstacle) -> Vec<String> {
    let Cause::Operator(near_misses) = cause else {
        let value = if *node == collective {
            "its result".to_owned()
        } else {
            format!("it can move to {}, but that", mention(plan, *node))
        };
        let user = plan
            .nodes()
            .find(|(id, user)| user.operands.contains(node) && crosses_effect(plan, *node, *id));
        return vec![match user.filter(|_| !plan.results().contains(node)) {
            Some((id, _)) => format!(
                "{value} is needed by {}, and no rule reaches through an effect",
                mention(plan, id)
            ),
            None if plan.results().contains(node) => format!("{value} is an output"),
            None => format!("{value} is needed by other parts of the graph"),
        }];
    };
    let (op, stopper) = (plan[collective].op().name(), mention(plan, *node));
    if near_misses.is_empty() {
        return vec![format!(
            "stopped by {stopper}: no rule matches `{}` of `{op}`",
            plan[*node].op().name()
        )];
    }
    let reasons = near_misses.iter().map(|(rule, refusal)| {
        let why = match refusal {
            Some(Refusal::Guard(index)) => format!("needs `{}`", rule.guards[*index].text),
            Some(Refusal::Unfit(why)) => format!("does not fit: {why}"),
            None => format!("needs `--numerics {}`", rule.numerics.name()),
        };
        format!("  rule `{}` ({}) {why}", rule.name, place(rule))
    });
    [format!("stopped by {stopper}")].into_iter().chain(reasons).collect()
}

fn crosses_effect(plan: &Graph, value: NodeId, user: NodeId) -> bool {
    (value.0..=user.0).any(|index| plan[NodeId(index)].operator.has_effect())
}

fn mention(graph: &Graph, id: NodeId) -> String {
    let node = &graph[id];
    let source = node.source.as_ref().map(|line| format!(", {line}")).unwrap_or_default();
    format!("`{}` ({}{source})", node.name, node.op().name())
}

fn place(rule: &Rule) -> String {
    format!("{}:{}", rule.source.name, rule.source.line_of(rule.span.start))
}

fn price(estimate: &Estimate) -> String {
    let collectives =
        estimate.collectives.iter().map(|(kind, count)| format!("{count} {kind}")).join(" and ");
    let collectives = if collectives.is_empty() { "no collective" } else { &collectives };
    format!(
        "{} and {} sent ({collectives})",
        microseconds(estimate.time_us),
        bytes(estimate.wire_bytes)
    )
}

fn indented(text: &str) -> String {
    text.lines().map(|line| format!("  {line}\n")).collect()
}
