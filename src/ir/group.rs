//! The groups that collectives run on.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use itertools::Itertools;

use super::Int;

/// A partition of all ranks into ordered parts. A collective runs in every part at once; a rank
/// that takes no part in it is a part of its own.
#[derive(Clone)]
pub(crate) struct Group(Arc<Partition>);

struct Partition {
    /// Sorted by their least rank, so that equal groups are stored alike.
    parts: Vec<Vec<usize>>,
    /// For each rank, its part and its position there.
    places: Vec<(usize, usize)>,
    size: Int,
}

impl Group {
    /// Ranks of the world that `parts` leaves out stand alone.
    pub fn new(world_size: usize, mut parts: Vec<Vec<usize>>) -> Result<Self, String> {
        let mut listed = vec![false; world_size];
        for &rank in parts.iter().flatten() {
            match listed.get_mut(rank) {
                None => return Err(format!("rank {rank} is outside a world of {world_size}")),
                Some(true) => return Err(format!("rank {rank} is listed twice")),
                Some(seen) => *seen = true,
            }
        }
        parts.extend(listed.iter().positions(|seen| !seen).map(|rank| vec![rank]));
        Ok(Self::from_partition(world_size, parts))
    }

    pub fn world(world_size: usize) -> Self {
        Self::from_partition(world_size, vec![(0..world_size).collect()])
    }

    pub(super) fn from_partition(world_size: usize, mut parts: Vec<Vec<usize>>) -> Self {
        parts.retain(|part| !part.is_empty());
        parts.sort_by_cached_key(|part| part.iter().min().copied());
        let mut places = vec![(0, 0); world_size];
        for (index, part) in parts.iter().enumerate() {
            for (position, &rank) in part.iter().enumerate() {
                places[rank] = (index, position);
            }
        }
        let size = Int::per_rank(places.iter().map(|&(part, _)| parts[part].len() as i64));
        Self(Arc::new(Partition { parts, places, size }))
    }

    pub fn world_size(&self) -> usize {
        self.0.places.len()
    }

    pub fn is_world(&self) -> bool {
        self.0.parts.len() == 1 && self.0.parts[0].is_sorted()
    }

    pub fn parts(&self) -> &[Vec<usize>] {
        &self.0.parts
    }

    /// The ranks of the part that holds `rank`, in group order.
    pub fn peers(&self, rank: usize) -> &[usize] {
        &self.0.parts[self.0.places[rank].0]
    }

    /// Where `rank` stands among its peers.
    pub fn position(&self, rank: usize) -> usize {
        self.0.places[rank].1
    }

    /// How many ranks each rank's part has.
    pub fn size(&self) -> &Int {
        &self.0.size
    }

    /// Each rank's position in its part.
    pub fn positions(&self) -> Int {
        Int::per_rank(self.0.places.iter().map(|&(_, position)| position as i64))
    }

    /// Whether `value` is not known to differ between the ranks of one part.
    pub fn agrees_on(&self, value: &Int) -> bool {
        let Int::PerRank(values) = value else { return true };
        self.parts().iter().all(|part| part.iter().map(|&rank| values[rank]).all_equal())
    }

    /// For each rank, the sum of `value` over its part. A symbolic value is taken to agree.
    pub fn total(&self, value: &Int) -> Int {
        let Int::PerRank(values) = value else { return value * self.size() };
        let total =
            |part: &Vec<usize>| part.iter().try_fold(0i64, |n, &r| n.checked_add(values[r]));
        let totals: Option<Vec<i64>> = self.parts().iter().map(total).collect();
        totals.map_or(Int::Unknown, |t| Int::per_rank(self.0.places.iter().map(|p| t[p.0])))
    }

    /// For each rank, the sum of `value` over the ranks before it in its part.
    pub fn offsets(&self, value: &Int) -> Int {
        let Int::PerRank(values) = value else { return value * &self.positions() };
        let mut offsets = vec![0i64; self.world_size()];
        for (&before, &rank) in self.parts().iter().flat_map(|part| part.iter().tuple_windows()) {
            let Some(offset) = offsets[before].checked_add(values[before]) else {
                return Int::Unknown;
            };
            offsets[rank] = offset;
        }
        Int::per_rank(offsets)
    }
}

impl Ord for Group {
    fn cmp(&self, other: &Self) -> Ordering {
        if Arc::ptr_eq(&self.0, &other.0) {
            Ordering::Equal
        } else {
            self.parts().cmp(other.parts())
        }
    }
}

impl PartialOrd for Group {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Group {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Group {}

impl Hash for Group {
    /// A job has few groups and may have many ranks, so a sample of the ranks is enough.
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.parts().len().hash(state);
        self.0.places.iter().take(4).for_each(|place| place.hash(state));
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_world() { f.write_str("world") } else { write!(f, "{:?}", self.parts()) }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
