//! The `.graph` text format, which `grammar/graph.pest` defines.

mod parse;
mod print;
mod value;

pub(crate) use parse::{parse, parse_within};
pub(crate) use print::{GroupNames, print, print_body};
pub(crate) use value::{Scope, is_name, parse_attr};

use crate::ir::{Graph, MAX_WORLD_SIZE, Node, Op, Purity};

/// The latest version, in text and in JSON.
const VERSION: u64 = 2;

/// Returns the oldest format version that can hold `graph`, so that older releases can read it.
pub(crate) fn version_of(graph: &Graph) -> u64 {
    let is_new = |Node { operator, original, .. }: &Node| {
        let reduces = matches!(operator.op(), Op::AllReduce | Op::ReduceScatter);
        original.is_some()
            || matches!(operator.op(), Op::TopK | Op::Permute | Op::AsComplex | Op::AsReal)
            || operator.op().attends()
            || (reduces && operator.reduce_op().is_bitwise())
            || operator.inner_collectives().count() > 0
            || operator.purity() == Purity::Ordered
            || operator.kept().is_some()
            || (operator.op().multiplies_matrices() && operator.mirror())
    };
    if graph.nodes().any(|(_, node)| is_new(node)) || !graph.guesses.is_empty() { 2 } else { 1 }
}

#[derive(pest_derive::Parser)]
#[grammar = "../grammar/graph.pest"]
struct Grammar;

type Pair<'a> = pest::iterators::Pair<'a, Rule>;

/// Whether `text` has the line that a graph begins with.
pub(crate) fn is_graph(text: &str) -> bool {
    text.starts_with("commsat graph") || text.contains("\ncommsat graph")
}

/// Whether `text` is meant as a graph, however wrong it is.
pub(crate) fn resembles_graph(text: &str) -> bool {
    let first_words = text.lines().filter_map(|line| line.split_whitespace().next());
    first_words.take(1000).any(|word| matches!(word, "commsat" | "world" | "input" | "output"))
}

pub(crate) fn check_version(version: u64) -> Result<(), String> {
    let refusal = || format!("this commsat reads graphs of versions 1 to {VERSION}, not {version}");
    (1..=VERSION).contains(&version).then_some(()).ok_or_else(refusal)
}

pub(crate) fn check_world_size(size: usize) -> Result<(), String> {
    let refusal = || format!("the world size must be from 1 to {MAX_WORLD_SIZE}");
    (1..=MAX_WORLD_SIZE).contains(&size).then_some(()).ok_or_else(refusal)
}

/// Names a grammar rule for a syntax error.
fn describe(rule: Rule) -> String {
    match rule {
        Rule::version => "`commsat graph 1`",
        Rule::world => "`world` and the number of ranks",
        Rule::natural => "a whole number",
        Rule::string => "a string",
        Rule::name => "a name",
        Rule::equals => "`=`",
        Rule::comma => "`,`",
        Rule::close => "`)`",
        Rule::close_list => "`]`",
        Rule::parts | Rule::part => "lists of ranks",
        Rule::number | Rule::table | Rule::unknown | Rule::minus | Rule::product | Rule::sum => {
            "a number"
        }
        Rule::EOI | Rule::group | Rule::weights | Rule::assume | Rule::input | Rule::stored => {
            "a statement"
        }
        Rule::pin | Rule::original | Rule::guess => "a statement",
        Rule::definition | Rule::update | Rule::output | Rule::replicated | Rule::source => {
            "a statement"
        }
        _ => "a value",
    }
    .to_owned()
}

/// The children of `pair`, without its punctuation.
fn children(pair: Pair<'_>) -> impl Iterator<Item = Pair<'_>> {
    let punctuation = [Rule::comma, Rule::close, Rule::close_list, Rule::equals];
    pair.into_inner().filter(move |child| !punctuation.contains(&child.as_rule()))
}
