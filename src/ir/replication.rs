//! Which ranks are proved to hold the same value.

use std::hash::Hash;
use std::sync::Arc;

use itertools::Itertools;
use petgraph::unionfind::UnionFind;
use rustc_hash::FxHashMap;

use super::facts::Replicas;
use super::{Attr, Group, Int, Operator, Purity, Real};

/// A partition of the ranks into sets with equal values. Ranks in different sets may be equal too;
/// it is only not proved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Replication {
    Everywhere,
    Nowhere,
    /// For each rank, the least rank that it equals.
    Among(Arc<[usize]>),
}

use Replication::{Among, Everywhere, Nowhere};

impl Replication {
    /// Equal within each part of `group`.
    pub fn within(group: &Group) -> Self {
        match group.parts().len() {
            1 => Everywhere,
            _ => Self::by_key((0..group.world_size()).map(|rank| group.peers(rank)[0])),
        }
    }

    /// The least rank proved equal to `rank`.
    pub fn leader(&self, rank: usize) -> usize {
        match self {
            Everywhere => 0,
            Nowhere => rank,
            Among(leaders) => leaders[rank],
        }
    }

    /// Whether the value is equal within each part of `group`.
    pub fn covers(&self, group: &Group) -> bool {
        *self == Everywhere
            || group.parts().iter().all(|part| part.iter().map(|&r| self.leader(r)).all_equal())
    }

    /// The sets of equal ranks, or `None` if each rank stands alone.
    pub fn to_group(&self, world_size: usize) -> Option<Group> {
        (*self != Nowhere).then(|| {
            let sets = (0..world_size).into_group_map_by(|&rank| self.leader(rank));
            Group::from_partition(world_size, sets.into_values().collect())
        })
    }

    /// What holds for a function of two values.
    pub fn meet(&self, other: &Self) -> Self {
        match (self, other) {
            (Among(a), Among(b)) if a != b => Self::by_key(a.iter().zip(b.iter())),
            (Everywhere, weaker) | (_, weaker @ Nowhere) | (weaker, _) => weaker.clone(),
        }
    }

    /// What holds for one value of which both are proved.
    pub fn join(&self, other: &Self) -> Self {
        match (self, other) {
            (Among(a), Among(b)) if a != b => {
                let mut sets = UnionFind::new(a.len());
                for (rank, &leader) in a.iter().enumerate().chain(b.iter().enumerate()) {
                    sets.union(rank, leader);
                }
                Self::by_key(sets.into_labeling())
            }
            (Nowhere, stronger) | (_, stronger @ Everywhere) | (stronger, _) => stronger.clone(),
        }
    }

    /// What holds for the result of `operator`, given what holds for its operands.
    pub fn of<'a>(operator: &Operator, operands: impl IntoIterator<Item = &'a Self>) -> Self {
        let operands = operands.into_iter().collect_vec();
        let attrs =
            operator.attrs().iter().fold(Everywhere, |r, attr| r.meet(&Self::of_attr(attr)));
        let shared = operands.iter().fold(attrs.clone(), |shared, operand| shared.meet(operand));
        let positions = || Self::of_int(&operator.group().positions());
        match operator.op().info().replicas {
            Replicas::Declared => operator.replicated().map_or(Nowhere, Self::within),
            Replicas::IfPure if operator.purity() != Purity::Pure || operator.communicates() => {
                Nowhere
            }
            Replicas::Local | Replicas::IfPure => shared,
            Replicas::Copied => {
                let group = operator.group();
                let sent = |part: &Vec<usize>| part.iter().map(|&r| shared.leader(r)).collect_vec();
                let mut parts = group.parts().iter().map(sent);
                if parts.all_equal() { Everywhere } else { Self::within(group) }
            }
            Replicas::Reduced => Self::within(operator.group()),
            Replicas::Scattered => Nowhere,
            // Listing a thousand positions for every shard would cost more than all else.
            Replicas::ByPosition
                if operator.group().parts().len() == 1 && operator.group().world_size() > 1 =>
            {
                Nowhere
            }
            Replicas::ByPosition => {
                let (group, sizes) = (operator.group(), operator.sizes());
                let offsets = sizes.map_or(Everywhere, |sizes| Self::of_int(&group.offsets(sizes)));
                shared.meet(&positions()).meet(&Self::of_int(group.size())).meet(&offsets)
            }
        }
    }

    /// The ranks on which an attribute has the same value.
    pub fn of_attr(attr: &Attr) -> Self {
        match attr {
            Attr::Int(value) => Self::of_int(value),
            Attr::Real(Real::PerRank(bits)) => Self::by_key(bits.iter()),
            Attr::Keyword(_, value) => Self::of_attr(value),
            Attr::List(items) | Attr::Form(_, items) => {
                items.iter().fold(Everywhere, |shared, item| shared.meet(&Self::of_attr(item)))
            }
            _ => Everywhere,
        }
    }

    fn of_int(value: &Int) -> Self {
        match value {
            Int::Const(_) => Everywhere,
            Int::PerRank(values) => Self::by_key(values.iter()),
            Int::Symbolic(_) | Int::Unknown => Nowhere,
        }
    }

    /// Ranks are equal where their keys are.
    fn by_key<K: Hash + Eq>(keys: impl IntoIterator<Item = K>) -> Self {
        let mut first = FxHashMap::default();
        let ranks = keys.into_iter().enumerate();
        let leaders: Arc<[usize]> = ranks.map(|(r, key)| *first.entry(key).or_insert(r)).collect();
        match first.len() {
            1 => Everywhere,
            sets if sets == leaders.len() => Nowhere,
            _ => Among(leaders),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mesh_axes_meet_nowhere_and_join_everywhere() {
        let rows = Group::new(4, vec![vec![0, 1], vec![2, 3]]).unwrap();
        let columns = Group::new(4, vec![vec![0, 2], vec![1, 3]]).unwrap();
        let (a, b) = (Replication::within(&rows), Replication::within(&columns));
        assert!(a.covers(&rows) && !a.covers(&columns));
        assert_eq!((a.meet(&b), a.join(&b)), (Nowhere, Everywhere));
        assert_eq!((a.meet(&Everywhere), Nowhere.join(&a)), (a.clone(), a.clone()));
        assert_eq!((Nowhere.meet(&a), Everywhere.join(&a)), (Nowhere, Everywhere));
    }
}
