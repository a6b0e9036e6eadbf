//! Splits a group for a hierarchical collective, and joins two nested groups into one.

use itertools::Itertools;

use super::Group;

impl Group {
    /// Runs of `length` neighbouring ranks, as the nodes of a cluster hold them.
    pub fn runs(world_size: usize, length: usize) -> Self {
        let ranks = (0..world_size).collect_vec();
        Self::from_partition(world_size, ranks.chunks(length).map(<[usize]>::to_vec).collect())
    }

    /// The group that a gather on this one and then on `outer` spans, in the order of its result.
    /// `None` unless every rank hears once from each of the same ranks, in the same order.
    pub fn nested_in(&self, outer: &Self) -> Option<Self> {
        let heard = |part: &Vec<usize>| {
            part.iter().flat_map(|&rank| self.peers(rank).iter().copied()).collect_vec()
        };
        let parts = outer.parts().iter().map(heard).unique().collect();
        Self::new(self.world_size(), parts).ok()
    }

    /// The same parts, each in the order of its ranks.
    pub fn ascending(&self) -> Self {
        let parts = self.parts().iter().map(|part| part.iter().copied().sorted().collect());
        Self::from_partition(self.world_size(), parts.collect())
    }

    /// Each part cut into the runs of its ranks that share a part of `nodes`, and the ranks at
    /// equal positions of those runs. `None` unless these nest to this group, and neither is it.
    pub fn split_by(&self, nodes: &Self) -> Option<(Self, Self)> {
        let (mut inner, mut outer) = (vec![], vec![]);
        for part in self.parts() {
            let runs = part.chunk_by(|&a, &b| nodes.peers(a)[0] == nodes.peers(b)[0]);
            let length = runs.clone().map(<[usize]>::len).all_equal_value().ok()?;
            let across = |at: usize| part[at..].iter().copied().step_by(length).collect_vec();
            inner.extend(runs.map(<[usize]>::to_vec));
            outer.extend((0..length).map(across));
        }
        let [inner, outer] =
            [inner, outer].map(|parts| Self::from_partition(self.world_size(), parts));
        (inner != *self && outer != *self).then_some((inner, outer))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_nest_to_the_group_that_they_came_from() {
        let (world, nodes) = (Group::world(6), Group::runs(6, 3));
        let (inner, outer) = world.split_by(&nodes).unwrap();
        assert_eq!(outer.to_string(), "[[0, 3], [1, 4], [2, 5]]");
        assert_eq!(inner.nested_in(&outer), Some(world.clone()));
        assert_eq!(outer.nested_in(&inner).unwrap().to_string(), "[[0, 3, 1, 4, 2, 5]]");
        assert_eq!((inner.nested_in(&world), inner.split_by(&nodes)), (None, None));
    }
}
