//! Evaluates both sides of an instance, and holds them to a numerics class.

use fastrand::Rng;
use itertools::{Itertools, izip};

use super::instance::Instance;
use super::lossy::within_tolerance;
use super::reals::equal_in_f64;
use super::work::Work;
use crate::dsl::{Floats, Numerics, Rule};
use crate::ir::{Node, NodeId, Replication};
use crate::verify::hostile::{with_a_node_near_overflow, with_a_node_near_zero};
use crate::verify::{Data, Inputs, Precision, Reference, Value, evaluate, random_inputs};

/// A heavier instance gets one set of inputs for each trial.
const HEAVIEST_REPEATED: Work = 50_000;

/// One way to put a rule to the test.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Trial {
    /// The sides have the same bits.
    Bits(Data),
    /// The sides are equal in f64, NaN for NaN, while a narrowing cast still rounds.
    Values(Data),
    /// The sides are equal in f64 wherever the left is defined.
    Reals(Data),
    /// In their dtypes, the right side's error is of the order of the bound on the left's.
    Accuracy(Data),
    /// The sides are within the rule's tolerance in f64, while a narrowing cast still rounds.
    Near(Data),
    /// What is proved replicated has the same bits on those ranks.
    Facts,
}

/// Whether the rule passed a trial, or `None` if the data says nothing of the rule.
pub(super) type Comparison = Option<Result<(), Fault>>;

#[derive(Clone)]
pub(super) enum Fault {
    /// The values of a root on which the sides differ.
    Differ {
        left: Value,
        right: Value,
    },
    Inaccurate {
        left: Value,
        right: Value,
        truth: Value,
    },
    /// The values of a root whose relative `error` is beyond the tolerance.
    Lossy {
        left: Value,
        right: Value,
        error: f64,
    },
    /// Only the right side cannot be evaluated, for this reason.
    Fails(String),
    /// This node of the whole instance is not as replicated as it is proved to be.
    FalseFact(NodeId, Value),
}

impl Trial {
    /// The trials of a rule's class, those with the plainest counterexamples first.
    pub fn all(rule: &Rule) -> impl Iterator<Item = Self> {
        use Data::*;
        let (compare, data): (fn(Data) -> Self, &[Data]) = match rule.numerics {
            _ if rule.tolerance.is_some() => (Self::Near, &[Whole, Signed, Positive]),
            Numerics::Exact => {
                (Self::Bits, &[Whole, Signed, Edges, Scattered, Special, Greatest, Monotonic])
            }
            Numerics::Reassociate => (
                Self::Values,
                &[Whole, Signed, Positive, Edges, Scattered, Special, Greatest, Monotonic],
            ),
            Numerics::Aggressive => {
                (Self::Reals, &[Whole, Signed, Positive, Edges, Scattered, Greatest, Monotonic])
            }
        };
        let values = data.iter().copied().map(compare).chain([Self::Facts]);
        values.chain(Self::of_rounding(rule).iter().copied())
    }

    /// The trials that compare values, from those that tell most about `instance`.
    pub fn of_values(rule: &Rule, instance: &Instance, random: &mut Rng) -> Vec<Self> {
        let is_whole = |x: &Node| x.ty.tensor().is_some_and(|x| !x.dtype.is_float());
        let counts = instance.whole.inputs().any(|(_, input)| is_whole(input));
        let mut trials = Self::all(rule).filter(|x| x.suits(instance, Floats::None)).collect_vec();
        random.shuffle(&mut trials);
        trials.sort_by_key(|trial| match trial.data() {
            _ if *trial == Self::Facts => 2,
            Data::Signed | Data::Monotonic => 0,
            Data::Greatest if counts => 0,
            Data::Edges if instance.is_probed() => 1,
            _ => 2,
        });
        trials
    }

    pub fn of_rounding(rule: &Rule) -> &'static [Self] {
        use Data::*;
        use Trial::Accuracy;
        match rule.numerics {
            Numerics::Reassociate => &[
                Accuracy(Cancelling),
                Accuracy(Signed),
                Accuracy(Offset),
                Accuracy(Scales),
                Accuracy(Positive),
                Accuracy(Logits),
            ],
            Numerics::Exact | Numerics::Aggressive => &[],
        }
    }

    pub fn data(self) -> Data {
        use Trial::*;
        match self {
            Bits(data) | Values(data) | Reals(data) | Accuracy(data) | Near(data) => data,
            Facts => Data::Signed,
        }
    }

    pub fn inputs(self, instance: &Instance, random: &mut Rng) -> Option<Inputs> {
        let inputs = random_inputs(&instance.expanded, self.data(), random).ok()?;
        match self {
            Self::Accuracy(Data::Signed) => with_a_node_near_zero(&instance.left, inputs, random),
            Self::Accuracy(Data::Positive) => {
                with_a_node_near_overflow(&instance.left, &inputs, random)
            }
            _ => Some(inputs),
        }
    }

    /// Whether the left side is less accurate than the bound on the right side allows.
    pub fn fails_backwards(self, instance: &Instance, inputs: &Inputs) -> bool {
        let excess = || {
            let truth = Reference::new(&instance.right, inputs, Precision::Wide).ok()?;
            truth.first_beyond_bound(&instance.left).ok()?
        };
        matches!(self, Self::Accuracy(_)) && excess().is_some()
    }

    /// Whether running it on `instance` can show anything. Accuracy is asked for only in `floats`.
    pub fn suits(self, instance: &Instance, floats: Floats) -> bool {
        let mut computed = instance.whole.nodes().filter(|(_, node)| !node.operands.is_empty());
        match self {
            Self::Facts => computed.any(|(_, node)| node.replication != Replication::Nowhere),
            Self::Accuracy(Data::Logits) if !instance.exponentiates() => false,
            Self::Accuracy(_) => (Floats::Wide..=floats).contains(&instance.floats()),
            // An empty product drops a NaN that a product of zeros would keep.
            Self::Values(Data::Special) => !instance.has_empty_product(),
            _ => instance.is_probed() || !matches!(self.data(), Data::Greatest | Data::Monotonic),
        }
    }

    /// How many sets of inputs to try. Some faults show only on a small share of random inputs.
    pub fn repeats(self, instance: &Instance) -> usize {
        let is_narrow = || instance.floats() > Floats::Wide;
        match self {
            _ if instance.weight > HEAVIEST_REPEATED => 1,
            _ if self.data() == Data::Edges => 2,
            Self::Accuracy(Data::Cancelling | Data::Scales) if is_narrow() => 5,
            Self::Accuracy(Data::Cancelling | Data::Scales | Data::Signed | Data::Logits) => 2,
            Self::Values(Data::Whole) if instance.has_empty_product() => 8,
            _ => 1,
        }
    }

    /// About how often one run evaluates both sides.
    pub fn evaluations(self) -> Work {
        if matches!(self, Self::Accuracy(_)) { 4 } else { 1 }
    }

    pub fn run(self, instance: &Instance, inputs: &Inputs) -> Comparison {
        match self {
            Self::Bits(_) => bits(instance, inputs),
            Self::Values(_) => equal_in_f64(self, instance, inputs, Precision::CastsOnly),
            Self::Reals(_) => equal_in_f64(self, instance, inputs, Precision::Wide),
            Self::Accuracy(_) => accuracy(instance, inputs),
            Self::Near(data) => within_tolerance(instance, inputs, data),
            Self::Facts => facts(instance, inputs),
        }
    }
}

fn bits(instance: &Instance, inputs: &Inputs) -> Comparison {
    let left = evaluate(&instance.left, inputs, Precision::Faithful).ok()?;
    let right = match evaluate(&instance.right, inputs, Precision::Faithful) {
        Ok(right) => right,
        Err(why) => return fails(&why),
    };
    let root = izip!(&left, &right).position(|(a, b)| izip!(a, b).any(|(a, b)| !a.is_identical(b)));
    root.map_or_else(|| passed(&left), |root| differ(&left, &right, root))
}

fn accuracy(instance: &Instance, inputs: &Inputs) -> Comparison {
    let truth = Reference::new(&instance.left, inputs, Precision::Wide).ok()?;
    let Some((root, left, right)) = truth.first_beyond_bound(&instance.right).ok()? else {
        return passed(&truth.results);
    };
    Some(Err(Fault::Inaccurate { left, right, truth: truth.results[root].clone() }))
}

fn facts(instance: &Instance, inputs: &Inputs) -> Comparison {
    let values = evaluate(&instance.expanded, inputs, Precision::Faithful).ok()?;
    let (id, _) = instance.whole.nodes().find(|(id, node)| {
        let value = &values[id.0];
        (0..value.len())
            .any(|rank| !value[rank].is_identical(&value[node.replication.leader(rank)]))
    })?;
    Some(Err(Fault::FalseFact(id, values[id.0].clone())))
}

pub(super) fn any(values: &[Value], holds: impl Fn(f64) -> bool) -> bool {
    values.iter().flatten().flat_map(|tensor| tensor.numbers()).any(holds)
}

/// Results that hold only NaN agree whatever the rule does.
pub(super) fn passed(results: &[Value]) -> Comparison {
    any(results, |x| !x.is_nan()).then_some(Ok(()))
}

pub(super) fn differ(left: &[Value], right: &[Value], root: usize) -> Comparison {
    Some(Err(Fault::Differ { left: left[root].clone(), right: right[root].clone() }))
}

pub(super) fn fails(why: &crate::Error) -> Comparison {
    Some(Err(Fault::Fails(why.0[0].message.clone())))
}
