//! Makes up a rule's name and its doc comment from its two sides.

use itertools::Itertools;

use super::numerics::Checked;
use super::spell::class;
use super::terms::{applications, communicates, named_op};
use crate::dsl::{Application, Floats, Head, Rule, Term};

/// A name such as `slice_of_reduce_scatter`, which is not yet `is_taken`.
pub(super) fn name(rule: &Rule, is_taken: impl Fn(&str) -> bool) -> String {
    let calls = applications(&rule.left[0]);
    let mut words = calls.iter().map(|call| head(rule, call).replace(" | ", "_or_")).dedup();
    let root = words.next().unwrap_or_default();
    let inner = words.unique().join("_of_");
    let operands = calls[0].operands.iter().map(|operand| operand.application().is_some());
    let mut name = match operands.collect_vec()[..] {
        _ if calls.len() == 2 && inner.is_empty() => format!("{root}_twice"),
        _ if inner.is_empty() => format!("lone_{root}"),
        [.., true, true] | [true, .., true] => format!("{root}_of_each_{inner}"),
        [false, ..] => format!("{root}_with_{inner}"),
        _ => format!("{root}_of_{inner}"),
    };
    if let Some(Term::Constant(op)) = calls.iter().find_map(|call| call.attr("op")) {
        name = format!("{name}_{}", op.as_text().unwrap_or_default());
    }
    let numbered = (2..).map(|number| format!("{name}_{number}"));
    [name.clone()].into_iter().chain(numbered).find(|name| !is_taken(name)).unwrap_or_default()
}

/// The operator of `call`, its class, or the first two members of its class.
fn head(rule: &Rule, call: &Application) -> String {
    match &call.head {
        Head::Op(op) => op.name().to_owned(),
        Head::Variable(slot) => {
            class(&rule.variables[*slot].members).split(" | ").take(2).join(" | ")
        }
        Head::Declared(declaration) => declaration.name.clone(),
    }
}

/// What the rule does, in a sentence or two.
pub(super) fn doc(Checked { rule, floats }: &Checked) -> String {
    let mention = |call: &Application| match &call.head {
        Head::Variable(slot) => format!("`{}`", rule.variables[*slot].name),
        Head::Op(_) | Head::Declared(_) => format!("`{}`", head(rule, call)),
    };
    let (left, right) = (applications(&rule.left[0]), applications(&rule.right[0]));
    let [before, after] =
        [&left, &right].map(|calls| calls.iter().filter(|x| communicates(x)).collect_vec());
    let (root, whole) = (mention(left[0]), left.iter().map(|x| mention(x)).unique().join(" of "));
    let is_kept = |call: &&Application| right.iter().any(|other| other.head == call.head);
    let summary = match (&before[..], &after[..]) {
        ([], _) => format!("A shard can be cut before {}, which then does less.", mention(left[1])),
        (_, []) => format!("This {whole} needs no communication."),
        ([_, _], [one]) => format!("One {} does the work of two collectives.", mention(one)),
        ([_, _], _) if left.len() > 2 => format!("The {root} of two collectives can come first."),
        ([old], [new]) if named_op(old) != named_op(new) && is_kept(&left[0]) => {
            format!(
                "{root} can run first, and then needs a {} for the {}.",
                mention(new),
                mention(old)
            )
        }
        ([old], [_]) if !communicates(left[0]) && is_kept(&left[0]) => {
            format!("{root} can run before the {}.", mention(old))
        }
        ([_], [_]) if left.len() == 2 && left.iter().all(is_kept) => {
            format!("{} can wait until after the {root}, which then sends less.", mention(left[1]))
        }
        _ => format!("This {whole} is a {}.", right.iter().map(|x| mention(x)).join(" of ")),
    };
    match floats {
        Floats::All => summary,
        _ => format!("{summary} It is aggressive in {}.", floats.lacking()),
    }
}
