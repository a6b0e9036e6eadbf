//! What is known in one case of a rule: its symbols, how its groups relate, and its facts.

use super::term::{GroupId, Kind, Term};

pub(super) const WORLD: GroupId = 0;
pub(super) const NODES: GroupId = 1;

#[derive(Default)]
pub(super) struct Theory {
    pub symbols: Vec<Symbol>,
    pub groups: Groups,
    pub facts: Vec<Fact>,
    /// The axes that the operators name, where the facts are likeliest to help.
    pub axes: Vec<Term>,
}

/// An unknown function of a rank, an axis and a member, or the elements of an unknown tensor.
#[derive(Clone, Default)]
pub(super) struct Symbol {
    pub is_whole: bool,
    pub is_natural: bool,
    /// The length of a list or a permutation. A list is 1 at every axis beyond it.
    pub length: Option<Term>,
    /// Whether it has an item for each index, and so takes that in the place of the axis.
    pub is_list: bool,
    /// How many tensors the variadic operand has that it belongs to.
    pub members: Option<Term>,
    /// The groups within whose parts it is the same, each but for an axis.
    pub uniform: Vec<(GroupId, Option<Term>)>,
}

/// Holds for every rank, axis and member.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fact {
    Holds(Term),
    /// The term is the same on the ranks of each part of the group.
    Uniform(Term, GroupId),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Group {
    /// Any partition of the ranks into ordered parts.
    Free,
    Same(GroupId),
    /// As the function `nested`.
    Nested {
        inner: GroupId,
        outer: GroupId,
    },
    /// The parts of another group, in some order.
    Reordered(GroupId),
}

pub(super) struct Groups {
    definitions: Vec<Group>,
    /// The pairs of an inner and an outer group that nest.
    nestings: Vec<(GroupId, GroupId)>,
}

impl Default for Groups {
    fn default() -> Self {
        Self { definitions: vec![Group::Free; 2], nestings: vec![] }
    }
}

impl Groups {
    pub fn add(&mut self, group: Group) -> GroupId {
        if let Group::Nested { inner, outer } = group {
            self.nestings.push((inner, outer));
        }
        let known = self.definitions.iter().position(|&x| x == group && x != Group::Free);
        known.unwrap_or_else(|| {
            self.definitions.push(group);
            self.definitions.len() - 1
        })
    }

    /// Records that two groups are equal, if one of them can be defined as the other.
    pub fn equate(&mut self, a: GroupId, b: GroupId) {
        let (a, b) = (self.resolve(a), self.resolve(b));
        for (own, other) in [(a.max(b), a.min(b)), (a.min(b), a.max(b))] {
            if self.definitions[own] == Group::Free && !self.is_built_from(other, own) {
                return self.definitions[own] = Group::Same(other);
            }
        }
    }

    /// Two new groups that nest to `whole`, and the other way round too.
    pub fn levels(&mut self, whole: GroupId) -> [GroupId; 2] {
        let [inner, outer] = [(); 2].map(|()| self.add(Group::Free));
        let nested = self.add(Group::Nested { inner, outer });
        self.nestings.push((outer, inner));
        self.equate(whole, nested);
        [inner, outer]
    }

    pub fn resolve(&self, group: GroupId) -> GroupId {
        if let Group::Same(other) = self.definitions[group] { self.resolve(other) } else { group }
    }

    pub fn definition(&self, group: GroupId) -> Group {
        self.definitions[self.resolve(group)]
    }

    pub fn has_nesting(&self) -> bool {
        !self.nestings.is_empty()
    }

    pub fn is_world(&self, group: GroupId) -> bool {
        self.resolve(group) == self.resolve(WORLD)
    }

    /// The groups whose parts hold `inner`'s at one position, and as many of them on each rank.
    pub fn outside(&self, inner: GroupId) -> impl Iterator<Item = GroupId> {
        let own = self.nestings.iter().filter(move |pair| self.resolve(pair.0) == inner);
        own.map(|pair| self.resolve(pair.1))
    }

    pub fn inside(&self, outer: GroupId) -> impl Iterator<Item = GroupId> {
        let own = self.nestings.iter().filter(move |pair| self.resolve(pair.1) == outer);
        own.map(|pair| self.resolve(pair.0))
    }

    /// Whether they are axes of one mesh, so that steps along them can be taken in either order.
    pub fn commute(&self, a: GroupId, b: GroupId) -> bool {
        a != b && self.outside(a).any(|x| x == b) && self.inside(a).any(|x| x == b)
    }

    /// `rank`, a chain of steps from a rank to a peer, without those that stay within `group`.
    pub fn before_steps_in(&self, group: GroupId, rank: Term) -> Term {
        let Kind::Peer(own) = rank.kind() else { return rank };
        let earlier = self.before_steps_in(group, rank.arg(0));
        if self.covers(group, own) {
            return earlier;
        }
        // A step that commutes with the dropped ones could have been taken before them.
        let dropped =
            std::iter::successors(Some(rank.arg(0)), |step| step.node().args.first().copied());
        let mut dropped = dropped.take_while(|&step| step != earlier).map(Term::kind);
        match dropped.all(|step| matches!(step, Kind::Peer(other) if self.commute(own, other))) {
            true if earlier != rank.arg(0) => Term::peer(own, earlier, rank.arg(1)),
            _ => rank,
        }
    }

    /// Whether each part of `group` lies within one of `whole`.
    fn covers(&self, whole: GroupId, group: GroupId) -> bool {
        let is_within = || match self.definition(whole) {
            Group::Nested { inner, outer } => {
                self.covers(inner, group) || self.covers(outer, group)
            }
            Group::Reordered(other) => self.covers(other, group),
            Group::Free | Group::Same(_) => false,
        };
        self.is_world(whole) || self.resolve(whole) == self.resolve(group) || is_within()
    }

    fn is_built_from(&self, group: GroupId, part: GroupId) -> bool {
        group == part
            || match self.definitions[group] {
                Group::Free => false,
                Group::Same(other) | Group::Reordered(other) => self.is_built_from(other, part),
                Group::Nested { inner, outer } => {
                    self.is_built_from(inner, part) || self.is_built_from(outer, part)
                }
            }
    }
}
