//! A property test of the whole optimizer: random graphs keep their results.
//!
//! `COMMSAT_RANDOM_GRAPHS` gives the number of graphs, or a range of seeds such as `7..8`.

mod engine;
mod generate;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use itertools::{Itertools, izip};

use self::generate::generate;
use crate::cost::Objective;
use crate::dsl::{Numerics, RuleSet};
use crate::execute::Executable;
use crate::extract::extract;
use crate::format::text;
use crate::ir::{Graph, NodeId, Op};
use crate::optimize::{Options, Verdict, optimize, verify};
use crate::saturate::{Budget, Chosen, Rewrites, Step, saturate};
use crate::threads::with_deep_stacks;
use crate::verify::{Data, Inputs, Precision, Reference, Value, evaluate, random_inputs};

fn seeds() -> Range<u64> {
    let given = std::env::var("COMMSAT_RANDOM_GRAPHS").unwrap_or_else(|_| "500".to_owned());
    let (start, end) = given.split_once("..").unwrap_or(("0", &given));
    start.parse().unwrap()..end.parse().unwrap()
}

/// Each seed's graph with its inputs, unless it indexes an empty dimension.
fn cases(set: &RuleSet) -> impl Iterator<Item = (u64, Graph, Inputs)> {
    let rules = set.rules().collect_vec();
    seeds().filter_map(move |seed| {
        let graph = generate(seed, &rules);
        let inputs =
            random_inputs(&graph, Data::Signed, &mut fastrand::Rng::with_seed(seed)).unwrap();
        evaluate(&graph, &inputs, Precision::Wide).is_ok().then_some((seed, graph, inputs))
    })
}

#[test]
fn plans_keep_the_results() {
    let set = RuleSet::built_in();
    let allowed = |loosest| set.rules().filter(move |rule| rule.numerics <= loosest);
    let rewrites = Numerics::ALL.map(|loosest| Rewrites::new(allowed(loosest), 2));
    let mut uses: BTreeMap<&str, usize> = set.rules().map(|rule| (&*rule.name, 0)).collect();
    let (mut graphs, mut rewritten, mut failures) = (0, 0, vec![]);
    let (mut unfinished, mut bounded) = (BTreeSet::new(), 0);
    for (seed, graph, inputs) in cases(&set) {
        let numerics = if seed % 4 == 0 { Numerics::Aggressive } else { Numerics::Reassociate };
        let chosen = [Objective::Time, Objective::Bytes].map(|objective| {
            let options = Options { objective, numerics, ..Options::default() };
            let optimized = optimize(&graph, &set, &options);
            let optimized =
                optimized.unwrap_or_else(|why| panic!("seed {seed}: {why}\n{}", show(&graph)));
            unfinished.extend((optimized.unfinished_regions > 0).then_some(seed));
            let numerics = optimized.numerics();
            (optimized.plan, optimized.steps, numerics)
        });
        let arbitrary = arbitrary_plan(&graph, &rewrites[numerics as usize], seed)
            .map(|(plan, steps)| (plan, steps, Numerics::Exact));
        let plans = chosen.into_iter().chain(arbitrary);
        let plans = plans.collect_vec();
        let is_rewritten = plans.iter().any(|(_, steps, _)| !steps.is_empty());
        (graphs, rewritten) = (graphs + 1, rewritten + usize::from(is_rewritten));
        for (plan, steps, numerics) in plans {
            let rules = steps.iter().filter_map(|step| step.rule.as_ref()).collect_vec();
            rules.iter().for_each(|rule| *uses.get_mut(&*rule.name).unwrap() += 1);
            // A bucket may change the rounding where no rule does.
            let class = steps.iter().map(Step::numerics).fold(numerics, Ord::max);
            bounded += usize::from(class == Numerics::Reassociate);
            let fault = match agree(&graph, &plan, &inputs, class == Numerics::Exact) {
                true if class == Numerics::Reassociate => beyond_bound(&graph, &plan, seed),
                agrees => (!agrees).then(|| "the results differ".to_owned()),
            };
            if let Some(fault) = fault {
                let (names, graphs) =
                    (rules.iter().map(|rule| &rule.name), [&graph, &plan].map(show));
                failures.push(format!(
                    "seed {seed}, by {}: {fault}\n{}",
                    names.format(", "),
                    graphs.join("\n")
                ));
            }
        }
    }
    println!("{graphs} graphs, {rewritten} rewritten, {} mismatches\n{uses:#?}", failures.len());
    println!("{bounded} plans were held to the bound of `reassociate`");
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    println!("the search ran out of budget on these seeds: {unfinished:?}");
    assert!(100 * unfinished.len() <= graphs.max(100), "some rules feed each other without end");
    assert!(4 * rewritten >= graphs, "the graphs give the rules too little to do");
}

/// Also shows that `--verify` raises no false alarm.
#[test]
fn the_cpu_back_end_agrees_with_the_reference_evaluator() {
    let (set, mut compared, mut failures) = (RuleSet::built_in(), 0, vec![]);
    for (seed, graph, inputs) in cases(&set).filter(|case| !has_call(&case.1)) {
        let results = verify::run(&Executable::new(&graph).unwrap(), &graph, &inputs);
        let results = results.unwrap_or_else(|why| panic!("seed {seed}: {why}\n{}", show(&graph)));
        let faithful = evaluate(&graph, &inputs, Precision::Faithful).unwrap();
        let reference = Reference::new(&graph, &inputs, Precision::Wide).unwrap();
        if let Some(index) = reference.first_inaccurate(&faithful, &graph, &results, 0.0) {
            failures.push(format!("seed {seed}, result {index}:\n{}", show(&graph)));
        }
        let options = Options { objective: Objective::Bytes, ..Options::default() };
        if let Ok(Verdict::Differs(why)) = optimize(&graph, &set, &options).unwrap().verify(&set) {
            failures.push(format!("seed {seed}: {why}\n{}", show(&graph)));
        }
        compared += 1;
    }
    println!("{compared} graphs, {} mismatches", failures.len());
    assert!(compared > 0 && failures.is_empty(), "{}", failures.join("\n"));
}

fn arbitrary_plan(graph: &Graph, rewrites: &Rewrites, seed: u64) -> Option<(Graph, Vec<Step>)> {
    let plan = || with_deep_stacks(|| arbitrary_choice(graph, rewrites, seed)).unwrap();
    (!has_call(graph) && graph.updates.is_empty())
        .then(plan)
        .map(|(plan, steps)| (plan.graph, steps))
}

/// The cheapest plan under random prices. Real ones would leave most of the e-graph untried.
fn arbitrary_choice(graph: &Graph, rewrites: &Rewrites, seed: u64) -> (Chosen, Vec<Step>) {
    // Here the rules of all stages run together, and some then feed each other without end.
    let budget = Budget { nodes: 2000, ..Budget::for_graph(graph) };
    let mut saturated = saturate(graph, rewrites, budget);
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    let choices = saturated.choices(graph, |operator, _, result| {
        1 << (hasher.hash_one((seed, operator, result.ty)) % 24)
    });
    let chosen = choices.build(&extract(&choices.problem, &choices.start, |_, _| true).selection);
    let steps = saturated.proof(&chosen);
    (chosen, steps)
}

fn agree(graph: &Graph, plan: &Graph, inputs: &Inputs, exact: bool) -> bool {
    if exact {
        let bits = |graph| evaluate(graph, inputs, Precision::Faithful).unwrap().concat();
        let (before, after) = (bits(graph), bits(plan));
        return before.len() == after.len()
            && izip!(before, after).all(|(a, b)| a.is_identical(&b));
    }
    let wide = |graph| Reference::new(graph, inputs, Precision::Wide).unwrap();
    wide(graph).first_unequal(&wide(plan)).is_none() || meets_infinity(graph, inputs)
}

/// How `plan` breaks the promise of `reassociate` on data that cancels or is of extreme scales.
fn beyond_bound(graph: &Graph, plan: &Graph, seed: u64) -> Option<String> {
    let mut random = fastrand::Rng::with_seed(seed);
    [Data::Cancelling, Data::Scales].into_iter().cycle().take(6).find_map(|data| {
        let inputs = random_inputs(graph, data, &mut random).unwrap();
        // An index that is computed from such data may be out of range.
        let reference = Reference::in_range(graph, &inputs).ok()?;
        let (index, before, after) = reference.first_beyond_bound(plan).ok()??;
        let [truth, before, after] = [&reference.results[index], &before, &after].map(|x| x.iter().join(" "));
        Some(format!("on {data:?} data, result {index} is\n{after}\nand was\n{before}\nand should be\n{truth}"))
    })
}

/// Rules that reassociate promise nothing where a value is infinite.
fn meets_infinity(graph: &Graph, inputs: &Inputs) -> bool {
    let mut all = graph.clone();
    all.outputs = (0..graph.len()).map(NodeId).collect();
    let values: Vec<Value> = evaluate(&all, inputs, Precision::Wide).unwrap();
    values.iter().flatten().flat_map(|tensor| tensor.numbers()).any(f64::is_infinite)
}

fn has_call(graph: &Graph) -> bool {
    graph.nodes().any(|(_, node)| node.op() == Op::Call)
}

fn show(graph: &Graph) -> String {
    text::print(graph, None)
}
