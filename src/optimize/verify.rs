//! Checks a plan against its original by running both on random inputs.

use std::sync::Arc;
use std::thread;

use commsat_runtime::{self as runtime, Number, Tensors};
use itertools::{Itertools, izip};

use super::Optimized;
use crate::diagnostic::{Diagnostic, Error, Result};
use crate::dsl::{Numerics, RuleSet};
use crate::execute::Executable;
use crate::import::without_size_inputs;
use crate::ir::{Graph, Op};
use crate::lower::named_results;
use crate::verify::{Data, Distance, Inputs, Precision, Reference, Tensor, Value, random_inputs};

/// Aggressive rules may add error, but beyond this relative one no digit of a result is left.
const AGGRESSIVE_ERROR: f64 = 0.3;

/// A graph whose values take fewer bytes than this is tried on more data.
const SMALL_GRAPH: f64 = 1e6;

/// What was seen of a plan that agrees with its original.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub(crate) struct Verification {
    /// Whether every result has the original's bits, but for the sign of a zero.
    pub identical: bool,
    /// The worst relative error of a result against the original's in f64.
    pub original_error: f64,
    pub plan_error: f64,
    /// How many elements of the original's results are NaN or infinite, and so prove little.
    pub not_finite: usize,
}

pub(crate) enum Verdict {
    Agrees(Verification),
    Differs(Error),
}

impl Optimized {
    /// Fails if the input cannot run. An operator that `rules` define runs as its definition.
    pub fn verify(&self, rules: &RuleSet) -> Result<Verdict> {
        let given = self.given.without_waits().pruned();
        let (input, plan) = (rules.expand_operators(&given)?, rules.expand_operators(&self.plan)?);
        let (input, plan) = (without_size_inputs(input), without_size_inputs(plan));
        let used = self.steps.iter().filter_map(|step| step.rule.as_deref());
        let is_lossy = used.clone().any(|rule| rule.tolerance.is_some());
        let mut verdict = verify(&input, &plan, self.numerics(), is_lossy)?;
        if let Verdict::Differs(Error(problems)) = &mut verdict {
            problems[0].notes.extend(used.filter_map(|rule| rule.assumption.clone()).unique());
        }
        Ok(verdict)
    }
}

/// `numerics` is the loosest class among the rules that led to the plan. If one of them `is_lossy`,
/// the two need not be equal in f64.
fn verify(original: &Graph, plan: &Graph, numerics: Numerics, is_lossy: bool) -> Result<Verdict> {
    let (executable, planned) = (Executable::new(original)?, Executable::new(plan)?);
    let (inputs, before) = telling_run(&executable, original)?;
    let (wide_before, wide_after) = thread::scope(|scope| {
        let before = scope.spawn(|| Reference::new(original, &inputs, Precision::Wide));
        let after = Reference::new(plan, &inputs, Precision::Wide);
        (before.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), after)
    });
    let reference = wide_before?;
    let (wide_after, after) = match (wide_after, run(&planned, plan, &inputs)) {
        (Ok(wide), Ok(results)) => (wide, results),
        (Err(why), _) | (_, Err(why)) => return Ok(Verdict::Differs(why)),
    };

    let (errors_before, errors_after) = (reference.distances(&before), reference.distances(&after));
    let changed = izip!(&before, &after).position(|(before, after)| {
        let distance = Distance::between(after, before);
        distance.relative() != 0.0 || distance.mismatches != 0
    });
    let fault = if !is_lossy && let Some(index) = reference.first_unequal(&wide_after) {
        let distance = Distance::between(&wide_after.results[index], &reference.results[index]);
        Some((index, format!("in f64 the two differ by {}", spell(distance))))
    } else if numerics == Numerics::Exact && has_one_order(original) {
        changed.map(|index| (index, "only exact rules were used, but its bits changed".to_owned()))
    } else {
        let forgiven = if numerics == Numerics::Aggressive { AGGRESSIVE_ERROR } else { 0.0 };
        reference.first_inaccurate(&before, plan, &after, forgiven).map(|index| {
            let (before, after) = (spell(errors_before[index]), spell(errors_after[index]));
            (index, format!("its error against an f64 run grew from {before} to {after}"))
        })
    };
    let is_bounded = numerics == Numerics::Reassociate;
    let fault = fault.or_else(|| is_bounded.then(|| beyond_bound(original, plan))?);
    if let Some((index, why)) = fault {
        let (name, id) = named_results(original).nth(index).expect("the index is of a result");
        let message = format!("the plan changes `{name}` (node `{}`)", original[id].name);
        return Ok(Verdict::Differs(Diagnostic::error(message).note(why).into()));
    }
    let worst = |errors: Vec<Distance>| errors.iter().fold(0.0, |worst, e| e.relative().max(worst));
    Ok(Verdict::Agrees(Verification {
        identical: changed.is_none(),
        original_error: worst(errors_before),
        plan_error: worst(errors_after),
        not_finite: count(&before, |x| !x.is_finite()),
    }))
}

/// A result that the plan spoils on data that cancels or is of an extreme scale, and how. The CPU
/// back end does not round a sum at each hop, so the reference evaluator runs both.
fn beyond_bound(original: &Graph, plan: &Graph) -> Option<(usize, String)> {
    const KINDS: [(Data, &str); 4] = [
        (Data::Cancelling, "that cancel"),
        (Data::Huge, "that are very large"),
        (Data::Tiny, "that are very small"),
        (Data::Scales, "of extreme scales"),
    ];
    let sizes = original.nodes().map(|(_, node)| crate::cost::bytes(&node.ty));
    let is_small = sizes.sum::<f64>() * (original.world_size() as f64) < SMALL_GRAPH;
    let mut random = fastrand::Rng::with_seed(0);
    // Two inputs cancel each other only in the few draws that give them the same signs.
    let more = std::iter::repeat_n(&KINDS[0], if is_small { 16 } else { 0 });
    let draws = KINDS.iter().cycle().take(if is_small { 24 } else { 3 }).chain(more);
    draws.copied().find_map(|(data, kind)| {
        let inputs = random_inputs(original, data, &mut random).ok()?;
        let reference = Reference::in_range(original, &inputs).ok()?;
        let (index, before, after) = reference.first_beyond_bound(plan).ok()??;
        let [before, after] =
            [before, after].map(|x| spell(Distance::between(&x, &reference.results[index])));
        Some((index, format!("on inputs {kind}, its error grew from {before} to {after}")))
    })
}

/// Whether the CPU back end's bits follow from the graph's meaning alone. The order of a reduction
/// also depends on how its operand is laid out, which an exact rule may change.
fn has_one_order(graph: &Graph) -> bool {
    !graph.nodes().any(|(_, node)| {
        matches!(node.op(), Op::Sum | Op::Prod)
            && node.ty.tensor().is_some_and(|x| x.dtype.is_float())
    })
}

/// Inputs and their results, of the kind that leaves the fewest NaNs and infinities: those are
/// equal in a right plan and in a wrong one.
fn telling_run(executable: &Executable, graph: &Graph) -> Result<(Inputs, Vec<Value>)> {
    let mut best: Option<(usize, Inputs, Vec<Value>)> = None;
    for data in [Data::Signed, Data::Small, Data::Positive] {
        let inputs = random_inputs(graph, data, &mut fastrand::Rng::with_seed(0))?;
        let results = run(executable, graph, &inputs)?;
        let lost = count(&results, |x| !x.is_finite());
        if lost == 0 {
            return Ok((inputs, results));
        }
        best = best.filter(|best| best.0 <= lost).or(Some((lost, inputs, results)));
    }
    let best = best.filter(|(_, _, results)| count(results, f64::is_finite) > 0);
    best.map(|(_, inputs, results)| (inputs, results)).ok_or_else(|| {
        Error::new("cannot verify: on random inputs, every result is NaN or infinite")
    })
}

fn count(results: &[Value], holds: impl Fn(f64) -> bool) -> usize {
    results.iter().flatten().flat_map(|tensor| tensor.numbers()).filter(|&x| holds(x)).count()
}

fn spell(distance: Distance) -> String {
    match (distance.mismatches, distance.relative()) {
        (0, relative) => format!("{relative:.1e}"),
        (count, 0.0) => format!("{count} wrong elements"),
        (count, relative) => format!("{relative:.1e} and {count} wrong elements"),
    }
}

/// The results of `graph` on the CPU back end.
pub(crate) fn run(executable: &Executable, graph: &Graph, inputs: &Inputs) -> Result<Vec<Value>> {
    let on_rank = |rank: usize| -> Tensors {
        inputs.iter().map(|(name, value)| (name.to_string(), to_runtime(&value[rank]))).collect()
    };
    let outcomes = executable.run_on_cpu(&(0..graph.world_size()).map(on_rank).collect_vec())?;
    let result = |name: String| {
        outcomes.iter().map(|outcome| Arc::new(from_runtime(&outcome.outputs[&name]))).collect()
    };
    Ok(named_results(graph).map(|(name, _)| result(name)).collect())
}

fn to_runtime(Tensor { dtype, shape, cells }: &Tensor) -> runtime::Tensor {
    let same = runtime::DType::ALL.into_iter().find(|other| other.to_string() == dtype.name());
    let number = |index: usize| match dtype.is_float() {
        true => Number::Float(cells[index].real()),
        false => Number::Int(cells[index].whole(*dtype) as i64),
    };
    runtime::Tensor::from_fn(same.expect("the runtime has every dtype"), shape, number)
}

fn from_runtime(tensor: &runtime::Tensor) -> Tensor {
    let dtype = crate::ir::DType::named(&tensor.dtype().to_string());
    let cells = tensor.numbers().map(|number| match number {
        Number::Float(x) => x.into(),
        Number::Int(n) => i128::from(n).into(),
    });
    Tensor {
        dtype: dtype.expect("the graph has every dtype"),
        shape: tensor.shape().to_vec(),
        cells: cells.collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnostic::Source;
    use crate::dsl::Numerics::{Exact, Reassociate};
    use crate::format::text;

    fn verdict(
        inputs: &str,
        original: &str,
        plan: &str,
        numerics: Numerics,
    ) -> Result<Verification, String> {
        let graph = |body: &str| {
            let text = format!("commsat graph 1\nworld 4\n{inputs}\n{body}\n");
            text::parse(&Source::new("test", text)).unwrap().graph
        };
        match verify(&graph(original), &graph(plan), numerics, false) {
            Ok(Verdict::Agrees(verification)) => Ok(verification),
            Ok(Verdict::Differs(why)) | Err(why) => Err(why.to_string()),
        }
    }

    const ROWS: &str = "input x: bf16[64, 8]";
    const TOTAL: &str = "output sum(all_gather(x, dim=0, group=world), dims=[0, 1])";
    const PARTIAL: &str = r#"cast(all_reduce(sum(cast(x, dtype=f32), dims=[0, 1]), op="sum", group=world), dtype=bf16)"#;

    #[test]
    fn honest_rounding_passes() {
        let seen = verdict(ROWS, TOTAL, &format!("output {PARTIAL}"), Reassociate).unwrap();
        assert!(seen.original_error > 0.0 && seen.plan_error < 0.1, "{seen:?}");
    }

    #[test]
    fn a_mistake_smaller_than_bf16_rounding_is_caught() {
        let why = verdict(ROWS, TOTAL, &format!("output mul({PARTIAL}, 1.0001)"), Reassociate);
        assert!(why.unwrap_err().contains("in f64 the two differ by 1.0e-4"));
    }

    #[test]
    fn a_plan_that_loses_its_digits_is_caught() {
        let why = verdict(ROWS, "output x", "output sub(add(x, 512), 512)", Reassociate);
        assert!(why.unwrap_err().contains("its error against an f64 run grew from 0.0e0"));
    }

    #[test]
    fn parts_that_cancel_are_caught() {
        let inputs = "input a: f32[64]\ninput b: f32[64]";
        let total = |x| format!("all_reduce({x}, op=\"sum\", group=world)");
        let joined = format!("output {}", total("sub(a, b)"));
        let apart = format!("output sub({}, {})", total("a"), total("b"));
        assert!(verdict(inputs, &apart, &joined, Reassociate).is_ok());
        assert!(verdict(inputs, &joined, &apart, Reassociate).unwrap_err().contains("on inputs"));
    }

    #[test]
    fn a_scale_that_comes_too_late_is_caught() {
        let early = "y = mul(x, 1e-20)\noutput mul(y, y)";
        let why = verdict(
            "input x: f32[8]",
            early,
            "output mul(mul(mul(x, x), 1e-20), 1e-20)",
            Reassociate,
        );
        assert!(why.unwrap_err().contains("that are very large"));
    }

    #[test]
    fn exact_rules_must_keep_the_bits() {
        let (original, plan) = ("output div(x, 3)", "output mul(x, 0.3333333333333333)");
        assert!(!verdict("input x: f32[64]", original, plan, Reassociate).unwrap().identical);
        let why = verdict("input x: f32[64]", original, plan, Exact);
        assert!(why.unwrap_err().contains("its bits changed"));
    }

    #[test]
    fn nan_hides_no_mistake() {
        let root = "sum(sqrt(x), dims=[0, 1])";
        let why =
            verdict(ROWS, &format!("output {root}"), &format!("output neg({root})"), Reassociate);
        assert!(why.unwrap_err().contains("in f64 the two differ by 2.0e0"));
        let hopeless = "output log(sub(neg(abs(x)), 1))";
        assert!(
            verdict(ROWS, hopeless, hopeless, Reassociate).unwrap_err().contains("cannot verify")
        );
    }

    #[test]
    fn an_equal_share_is_of_the_ranks_own_length() {
        let share = "output shard(x, dim=0, group=world)";
        let seen = verdict("input x: f32[{4, 8, 4, 12}]", share, share, Exact).unwrap();
        assert_eq!(seen.original_error, 0.0);
    }
}
