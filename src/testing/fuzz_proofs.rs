//! Gives the prover near misses of true rules, and tries to refute each that it proves.
//!
//! `COMMSAT_MUTANTS=0..100000 cargo test --lib near_miss -- --nocapture` tries those seeds.

use std::collections::HashSet;
use std::path::Path;

use fastrand::Rng;
use itertools::Itertools;

use crate::diagnostic::Source;
use crate::dsl::syntax::ItemKind;
use crate::dsl::{Basis, Numerics, Rule, RuleSet, TokenKind, parse, tokens};
use crate::ir::NodeId;
use crate::prove::prove;
use crate::verify::{Data, Precision, Reference, check_rule, evaluate, left_sides, random_inputs};

/// Each proved candidate is compared on this many instances, and one in so many also goes to the
/// tester, which takes far longer.
const INSTANCES: usize = 6;
const TESTED_EVERY: usize = 50;

/// A mutation puts one word of a row in the place of another.
const ALIKE: &[&[&str]] = &[
    &["add", "sub", "mul", "div", "maximum", "minimum", "remainder", "pow", "matmul"],
    &["neg", "abs", "relu", "sqrt", "fence", "reciprocal"],
    &["sum", "prod", "amax", "amin"],
    &["cumsum", "flip", "argmax", "argsort"],
    &["all_gather", "shard"],
    &["reshape", "expand"],
    &["index_select", "take_along"],
    &["index_add", "index_copy"],
    &["\"sum\"", "\"avg\"", "\"max\"", "\"min\"", "\"prod\"", "\"bxor\"", "\"bor\"", "o"],
    &["0", "1", "2", "3", "-1", "-2", "d", "e"],
    &["g", "h", "world", "ascending(g)", "nested(g, h)", "nested(h, g)"],
    &["x", "y", "a", "b", "c", "w"],
    &["s", "none", "size(x, d)"],
    &["k", "n", "ranks(g)", "position(g)"],
    &["ranks", "position"],
    &["within", "across"],
    &["before", "after"],
    &["f32", "bf16", "i64", "i32", "i8", "u8", "bool", "t", "dtype(x)"],
    &["==", "!=", "<", "<=", ">", ">="],
    &["+", "-", "*", "/", "%"],
    &["and", "or"],
    &["true", "false"],
];

/// Steps that are applied to `$`. Many pairs commute, and many more nearly do.
const STEPS: &[&str] = &[
    "all_gather($, dim=d, group=g)",
    "all_gather($, dim=d, group=g, sizes=s)",
    "all_gather($, dim=e, group=h)",
    "shard($, dim=d, group=g)",
    "shard($, dim=d, group=g, sizes=s)",
    "shard($, dim=e, group=h)",
    "all_reduce($, op=o, group=g)",
    "all_reduce($, op=\"sum\", group=g)",
    "all_reduce($, op=\"max\", group=h)",
    "reduce_scatter($, op=\"sum\", dim=d, group=g)",
    "all_to_all($, split_dim=d, concat_dim=e, group=g)",
    "all_to_all_v($, send=sent, receive=received, group=g)",
    "broadcast($, root=r, group=g)",
    "permute($, source=r, group=g)",
    "neg($)",
    "relu($)",
    "cast($, dtype=t)",
    "cast($, dtype=i32)",
    "add($, y)",
    "mul($, y)",
    "div($, y)",
    "mul($, 2)",
    "maximum($, y)",
    "where(c, $, 0)",
    "matmul($, w)",
    "matmul(w, $)",
    "sum($, dims=ds)",
    "sum($, dims=[e])",
    "amax($, dims=[-1])",
    "prod($, dims=[0])",
    "cumsum($, dim=e)",
    "argmax($, dim=e)",
    "flip($, dim=e)",
    "transpose($, perm=p)",
    "reshape($, shape=new)",
    "expand($, shape=new)",
    "slice($, dim=e, start=k, end=n)",
    "slice($, dim=0, start=k, end=n, step=2)",
    "pad($, dim=e, before=k, after=n)",
    "pad($, dim=e, after=1, value=v)",
    "concat($, y, dim=e)",
    "concat(rest..., $, dim=e)",
    "by_rank($, y, pick=r)",
    "index_select($, i, dim=e)",
    "take_along($, i, dim=e)",
    "index_add($, i, y, dim=e)",
    "index_copy(y, i, $, dim=e)",
];

/// Each is written with some chance, if the rule has its variables.
const GUARDS: &[&str] = &[
    "d != e",
    "d == e",
    "replicated(x, g)",
    "replicated(y, g)",
    "replicated(w, g)",
    "replicated(c, g)",
    "replicated(i, g)",
    "replicated(y, h)",
    "replicated(rest, g)...",
    "uniform([k, n], g)",
    "uniform(v, g)",
    "uniform(r, g)",
    "uniform(position(h), g)",
    "ascending(nested(g, h)) == ascending(nested(h, g))",
    "ndim(y) == 0",
    "ndim(y) == ndim(x)",
    "ndim(x) == 2",
    "size(x, e) == 1",
    "size(x, d) > 1",
    "numel(y) == 1",
    "not d in ds",
    "is_float(dtype(x))",
    "holds(t, dtype(x))",
    "ranks(g) == 2",
    "o in [\"sum\", \"avg\"]",
];

fn words(text: &str) -> Vec<&str> {
    tokens(text, 0..text.len()).map(|token| token.text).collect()
}

/// The classes of the built-in packs, and the words of each of their rules that is not too long.
fn seeds() -> (String, Vec<String>) {
    let (mut classes, mut rules) = (String::new(), vec![]);
    for (_, source) in RuleSet::built_in_sources() {
        let file = parse(&source).0;
        for item in &file.items {
            let code = file.code_at(item.span.start);
            let all = tokens(code, 0..code.len()).filter(|token| token.kind != TokenKind::Comment);
            let code = all.map(|token| token.text).join(" ");
            match item.kind {
                ItemKind::Rule(_) if code.len() < 500 => rules.push(code),
                _ if code.starts_with("class") => classes += &format!("{code}\n"),
                _ => {}
            }
        }
    }
    (classes, rules)
}

/// Two or three steps, and the same in another order or with fewer.
fn reordering(random: &mut Rng) -> String {
    let mut steps = (0..random.usize(2..4)).map(|_| random.choice(STEPS).unwrap()).collect_vec();
    let side = |steps: &[&&str]| steps.iter().fold("x".to_owned(), |x, step| step.replace('$', &x));
    let (left, at) = (side(&steps), random.usize(1..steps.len()));
    match random.u8(..8) {
        0 => drop(steps.drain(at - 1..=at)),
        1 => drop(steps.remove(at)),
        _ => steps.swap(at - 1, at),
    }
    let names = words(&left);
    let is_bound = |name: &&str| {
        name.len() > 1 && !["rest", "ds"].contains(name)
            || names.contains(name)
            || !name.starts_with(char::is_alphabetic)
    };
    let guards = GUARDS.iter().filter(|guard| words(guard).iter().all(is_bound) && random.bool());
    let guards = guards.map(|guard| format!("where {guard}")).join(" ");
    format!("rule candidate {{ {left} => {} {guards} limit ranks(world) > 0 }}", side(&steps))
}

/// `rule` with a word changed in one place or in all, or with two words swapped.
fn mutated(rule: &str, random: &mut Rng) -> String {
    let mut all = words(rule);
    let row_of = |word: &str| ALIKE.iter().find(|row| row.contains(&word));
    let places = all.iter().positions(|word| row_of(word).is_some()).collect_vec();
    let Some(&place) = random.choice(&places) else { return rule.to_owned() };
    let (old, row) = (all[place], row_of(all[place]).unwrap());
    let new = random.choice(*row).unwrap();
    match random.u8(..5) {
        0 | 1 => all[place] = new,
        2 | 3 => all.iter_mut().filter(|word| **word == old).for_each(|word| *word = new),
        _ => {
            let alike = places.iter().filter(|&&other| row.contains(&all[other])).collect_vec();
            all.swap(place, *random.choice(alike).unwrap());
        }
    }
    all.join(" ")
}

fn candidate(rules: &[String], random: &mut Rng) -> String {
    let (rule, mutations) = match random.bool() {
        true => (reordering(random), random.usize(0..2)),
        // The prover ignores a `limit`, so this drops guards.
        false if random.u8(..4) == 0 => {
            let rule = random.choice(rules).unwrap().replacen(" where ", " limit ", 1);
            (rule.replace("limit (", "where ("), random.usize(0..2))
        }
        false => (random.choice(rules).unwrap().clone(), random.usize(1..4)),
    };
    (0..mutations).fold(rule, |rule, _| mutated(&rule, random))
}

/// Compares the sides in f64 on a few instances, wherever the left is finite. Returns how many.
fn compare(set: &RuleSet, rule: &Rule, random: &mut Rng) -> Result<usize, String> {
    let mut compared = 0;
    for mut graph in left_sides(set, rule, INSTANCES, random.u64(..)) {
        let mut matches = rule.matches(&graph, graph.outputs[0], 8).into_iter();
        let found = matches.find_map(|found| Some((rule.instantiate(&graph, &found).ok()?, found)));
        let Some((replacement, found)) = found else { continue };
        graph.outputs = (0..graph.len()).map(NodeId).collect();
        let data = random.choice([Data::Whole, Data::Signed, Data::Positive]).unwrap();
        let Ok(inputs) = random_inputs(&graph, data, random) else { continue };
        let Ok(values) = evaluate(&graph, &inputs, Precision::Wide) else { continue };
        if !values.iter().flatten().flat_map(|x| x.numbers()).all(|x| x.abs() < 1e30) {
            continue;
        }
        let mut right = graph.clone();
        (graph.outputs, right.outputs) = (found.roots, replacement.append_to(&mut right));
        let [old, new] =
            [&graph, &right].map(|side| Reference::new(side, &inputs, Precision::Wide));
        if new.ok().is_none_or(|new| old.unwrap().first_unequal(&new).is_some()) {
            return Err(crate::format::text::print(&graph, None));
        }
        compared += 1;
    }
    Ok(compared)
}

/// What the tester finds, with the effort that it gives to an operator's property.
fn test(set: &RuleSet, rule: &Rule, seed: u64) -> Result<(), String> {
    let (numerics, basis) = (Numerics::Aggressive, Basis::Property { is_checked: true });
    let found = check_rule(set, &set.packs[0], &Rule { numerics, basis, ..rule.clone() }, seed);
    let is_counterexample = |error: &String| error.contains("ranks, with");
    found.err().map(|error| error.to_string()).filter(is_counterexample).map_or(Ok(()), Err)
}

#[test]
fn no_near_miss_is_both_proved_and_refuted() {
    let ((classes, rules), mut tried) = (seeds(), HashSet::new());
    let (mut proved, mut exercised, mut wrong) = (0, 0, vec![]);
    for seed in super::mutants::seeds(0..200) {
        let mut random = Rng::with_seed(seed);
        let (text, set) = loop {
            let text = candidate(&rules, &mut random);
            let read = |_: &Path| Ok(Source::new("candidate", format!("{classes}{text}")));
            if tried.insert(text.clone())
                && let Ok(set) = RuleSet::load(&read, &["candidate".into()], false)
            {
                break (text, set);
            }
        };
        let mut rule = Rule::clone(set.rules().next().unwrap());
        rule.guards.retain(|guard| !guard.only_limits);
        if prove(&set, &rule).is_err() {
            continue;
        }
        proved += 1;
        let tested = if proved % TESTED_EVERY == 0 { test(&set, &rule, seed) } else { Ok(()) };
        match tested.and_then(|()| compare(&set, &rule, &mut random)) {
            Ok(instances) => exercised += usize::from(instances > 0),
            Err(counterexample) => {
                println!("seed {seed}: {text}\n{counterexample}");
                wrong.push(seed);
            }
        }
    }
    let count = super::mutants::seeds(0..200).count();
    println!(
        "of {count} candidates, {proved} were proved, and {exercised} of those were exercised"
    );
    assert!(wrong.is_empty(), "the candidates of these seeds were proved and refuted: {wrong:?}");
    assert!(exercised * 10 > count, "too few candidates were proved");
}
