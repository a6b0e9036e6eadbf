//! The checks that every plan passes before it is written or run.
//!
//! All ranks issue the same collectives in the same order on one stream. So if the graph is well
//! typed, every rank's call matches its peers' and the plan cannot deadlock.

use std::collections::HashMap;

use itertools::Itertools;

use crate::diagnostic::{Diagnostic, Result};
use crate::ir::{Attr, Graph, Int, Node, NodeId, Op};

/// Checks that `plan` can run as it is ordered.
pub(crate) fn verify(plan: &Graph) -> Result<()> {
    well_typed(plan)?;
    reads_follow_waits(plan)?;
    sizes_follow_host_reads(plan)
}

/// Checks that `plan` has the effects of `original` and keeps its [order](crate::ir::Order).
pub(crate) fn verify_effects(plan: &Graph, original: &Graph) -> Result<()> {
    let effects =
        |graph| Graph::nodes(graph).map(|(_, node)| node).filter(|node| node.operator.has_effect());
    for pair in effects(original).zip_longest(effects(plan)) {
        match pair.left_and_right() {
            (Some(old), Some(new)) if old.name == new.name && old.operator == new.operator => {}
            (Some(old), _) => return refuse(old, "has an effect, but was dropped or moved"),
            (_, Some(new)) => return refuse(new, "has an effect that the input does not have"),
            (None, None) => {}
        }
    }
    let sources = plan.symbol_sources();
    let mut lost = original.symbol_sources().into_iter();
    if let Some((symbol, source)) = lost.find(|(symbol, _)| !sources.contains_key(symbol)) {
        return refuse(&original[source], &format!("yields `{symbol}` after its first use"));
    }
    let before = collectives_by_barrier(original);
    let moved = |(node, count): &(&Node, usize)| {
        before
            .get(&node.name)
            .is_some_and(|(old, own)| old.operator == node.operator && own != count)
    };
    let after =
        collectives_by_barrier(plan).into_values().filter(moved).min_by_key(|(node, _)| &node.name);
    after.map_or(Ok(()), |(node, _)| refuse(node, "was moved past an operator with an effect"))
}

fn refuse(node: &Node, why: &str) -> Result<()> {
    Err(Diagnostic::error(format!("the plan is not safe to run: `{}` {why}", node.name)).into())
}

/// Each collective by name, with the number of barriers before it.
fn collectives_by_barrier(graph: &Graph) -> HashMap<&std::sync::Arc<str>, (&Node, usize)> {
    let counted = graph.nodes().scan(0, |barriers, (_, node)| {
        *barriers += usize::from(node.operator.is_barrier());
        Some((node, *barriers))
    });
    counted
        .filter(|(node, _)| node.op().collective_kind().is_some())
        .map(|entry| (&entry.0.name, entry))
        .collect()
}

fn well_typed(plan: &Graph) -> Result<()> {
    plan.nodes().try_for_each(|(id, node)| {
        if node.operands.iter().any(|&operand| operand >= id) {
            return refuse(node, "comes before one of its operands");
        }
        match node.operator.result_type(&node.operands.iter().map(|&id| &plan[id].ty).collect_vec())
        {
            Ok(ty) if ty == node.ty => Ok(()),
            Ok(ty) => refuse(node, &format!("is {ty}, not {}", node.ty)),
            Err(why) => refuse(node, &format!("is ill typed: {why}")),
        }
    })
}

fn reads_follow_waits(plan: &Graph) -> Result<()> {
    let uses = plan
        .nodes()
        .flat_map(|(_, node)| node.operands.iter().copied())
        .chain(plan.results())
        .counts();
    plan.nodes().filter(|(_, node)| node.op() == Op::Wait).try_for_each(|(_, wait)| {
        let awaited = &plan[wait.operands[0]];
        match (awaited.op().collective_kind(), uses[&wait.operands[0]]) {
            (None, _) => {
                refuse(wait, &format!("waits for `{}`, which is no collective", awaited.name))
            }
            (_, 1) => Ok(()),
            _ => refuse(
                awaited,
                &format!("may still be in flight where it is used; use `{}`", wait.name),
            ),
        }
    })
}

/// A size that an `item` reads on the host is not there before it.
fn sizes_follow_host_reads(plan: &Graph) -> Result<()> {
    let items = plan.nodes().filter(|(_, node)| node.op() == Op::Item);
    let read_at: HashMap<&str, NodeId> =
        items.rev().map(|(id, node)| (node.operator.symbol(), id)).collect();
    plan.nodes().filter(|(_, node)| !read_at.is_empty() && node.op() != Op::Input).try_for_each(
        |(id, node)| {
            let mut sizes = vec![];
            for attr in node.operator.attrs() {
                attr.walk(&mut |attr| {
                    sizes.extend(if let Attr::Int(Int::Symbolic(size)) = attr {
                        Some(size)
                    } else {
                        None
                    })
                });
            }
            let early = sizes
                .iter()
                .flat_map(|size| size.names())
                .find(|name| read_at.get(name).is_some_and(|&read| read > id));
            early.map_or(Ok(()), |name| {
                refuse(node, &format!("uses `{name}` before the host has read it"))
            })
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnostic::Source;
    use crate::format::text;

    fn graph(lines: &[&str]) -> Graph {
        let text = format!(
            "commsat graph 1\nworld 2\ninput x: f32[4]\ninput n: i64[]\n{}\noutput x",
            lines.join("\n")
        );
        text::parse(&Source::new("test", text)).unwrap().graph
    }

    fn refusal(result: Result<()>) -> String {
        result.unwrap_err().to_string().replace("error: the plan is not safe to run: ", "")
    }

    const SUM: &str = r#"c = all_reduce(x, op="sum", group=world)"#;
    const SEND: &str =
        r#"send = call(x, target="lib.send", args=[$0], result=unknown, purity="effectful")"#;
    const RECEIVE: &str =
        r#"receive = call(target="lib.receive", args=[], result=f32[4], purity="effectful")"#;

    #[test]
    fn a_read_must_follow_its_wait() {
        verify(&graph(&[SUM, "w = wait(c)", "y = exp(w)"])).unwrap();
        let early = graph(&[SUM, "y = exp(c)", "w = wait(c)"]);
        assert_eq!(refusal(verify(&early)), "`c` may still be in flight where it is used; use `w`");
        assert_eq!(
            refusal(verify(&graph(&["w = wait(x)"]))),
            "`w` waits for `x`, which is no collective"
        );
    }

    #[test]
    fn a_size_must_follow_its_host_read() {
        let (read, used) = (r#"i = item(n, symbol="u0")"#, "y = iota(size=<max(1, u0)>)");
        verify(&graph(&[read, used])).unwrap();
        assert_eq!(
            refusal(verify(&graph(&[used, read]))),
            "`y` uses `u0` before the host has read it"
        );
    }

    #[test]
    fn collectives_must_meet() {
        let mut plan = graph(&[SUM, "short = slice(x, dim=0, start=0, end={4, 3})"]);
        let sum = plan[NodeId(2)].clone();
        plan.add_copy(&sum, vec![NodeId(3)]);
        assert!(
            refusal(verify(&plan)).ends_with("rank 0 and rank 1 differ in the size of dimension 0")
        );
    }

    #[test]
    fn effects_keep_their_order() {
        let original = graph(&[SEND, RECEIVE, SUM]);
        verify_effects(&original, &original).unwrap();
        let against = |lines| refusal(verify_effects(&graph(lines), &original));
        assert_eq!(
            against(&[RECEIVE, SEND, SUM]),
            "`send` has an effect, but was dropped or moved"
        );
        assert_eq!(against(&[SEND, SUM]), "`receive` has an effect, but was dropped or moved");
        assert_eq!(against(&[SEND, SUM, RECEIVE]), "`c` was moved past an operator with an effect");
    }
}
