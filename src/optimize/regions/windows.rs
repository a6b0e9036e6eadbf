//! Cuts a long region where little crosses. A model's layers repeat, so its cuts repeat too, and
//! most of its windows are alike.

use super::connect::Part;
use crate::cost::bytes;
use crate::ir::{Graph, NodeId};

/// The nodes of a window. The difference should exceed the length of a layer.
const SHORTEST: usize = 100;
const LONGEST: usize = 300;
/// How far a cut keeps from an earlier one, where it can.
const CLEARANCE: usize = 30;

/// For each node, the number of the window that it is in, or 0 if its region was not cut.
/// The default cuts no graph.
#[derive(Default)]
pub(crate) struct Windows(Vec<usize>);

impl Windows {
    /// Cuts the long `parts` of `graph`.
    pub(super) fn cut(graph: &Graph, parts: &[Part], earlier: &Self) -> Self {
        let mut numbers = vec![0; graph.len()];
        let long = parts.iter().filter(|part| part.len() > LONGEST);
        for (window, number) in long.flat_map(|part| cut(graph, part, earlier)).zip(1..) {
            window.iter().for_each(|id| numbers[id.0] = number);
        }
        Self(numbers)
    }

    pub fn of(&self, id: NodeId) -> usize {
        self.0.get(id.0).copied().unwrap_or(0)
    }

    pub fn is_cut(&self) -> bool {
        self.0.iter().any(|&number| number != 0)
    }
}

impl FromIterator<usize> for Windows {
    fn from_iter<I: IntoIterator<Item = usize>>(numbers: I) -> Self {
        Self(Vec::from_iter(numbers))
    }
}

fn cut<'a>(graph: &Graph, members: &'a [NodeId], earlier: &Windows) -> Vec<&'a [NodeId]> {
    let crossing = crossing(graph, members);
    let window = |index: usize| earlier.of(members[index.min(members.len() - 1)]);
    let is_near_a_seam = |gap: usize| window(gap - CLEARANCE) != window(gap + CLEARANCE);
    let (mut windows, mut start) = (vec![], 0);
    while members.len() - start > LONGEST {
        let gaps = start + SHORTEST..start + LONGEST;
        let end = gaps.min_by_key(|&gap| (is_near_a_seam(gap), crossing[gap]));
        let end = end.expect("a window has room to vary");
        windows.push(&members[start..end]);
        start = end;
    }
    windows.push(&members[start..]);
    windows
}

/// For the gap before each member, the bytes that are made before it and soon used after it. What
/// is kept for much later, as for a backward pass, crosses wherever the cut is.
fn crossing(graph: &Graph, members: &[NodeId]) -> Vec<i128> {
    let mut last_use: Vec<usize> = (0..members.len()).collect();
    for (user, &id) in members.iter().enumerate() {
        let made = graph[id].operands.iter().filter_map(|id| members.binary_search(id).ok());
        made.filter(|made| user - made <= SHORTEST).for_each(|made| last_use[made] = user);
    }
    let mut changes = vec![0; members.len() + 1];
    for (made, (&id, last)) in members.iter().zip(last_use).enumerate() {
        let size = bytes(&graph[id].ty) as i64;
        changes[made + 1] += i128::from(size);
        changes[last + 1] -= i128::from(size);
    }
    let running = |total: &mut i128, change: i128| {
        *total += change;
        Some(*total)
    };
    changes.into_iter().scan(0, running).collect()
}
