//! Draws the ranks of a job: how many there are, their groups and their machines.

use fastrand::Rng;
use itertools::Itertools;

use super::{Probe, Recipe};
use crate::ir::Group;

/// A group of up to this many ranks is also tried as a part of a larger world.
const MOST_RANKS_IN_A_PART: usize = 64;
const LONGEST_AXIS: usize = 16;

/// Two or three groups, and how many ranks a machine has. An axis may be as long as one of the
/// `mentioned` numbers.
pub(super) fn layout(recipe: &Recipe, mentioned: &[i64]) -> (Vec<Group>, usize) {
    let random = &mut Rng::with_seed(recipe.seeds.groups);
    let asked = recipe.probes.iter().find_map(|probe| match probe {
        Probe::Ranks(count) => Some(*count),
        _ => None,
    });
    let groups = match asked {
        Some(count) if random.u8(..3) > 0 => {
            let parts = if count <= MOST_RANKS_IN_A_PART { random.usize(1..=2) } else { 1 };
            with_a_second(in_parts(count * parts, count, random), random)
        }
        Some(count) => with_a_second(any_group(count, random), random),
        None if recipe.probes.contains(&Probe::Mesh) => mesh(mentioned, random),
        None => with_a_second(any_group(random.usize(2..=recipe.scale.ranks), random), random),
    };
    let machine = match asked {
        Some(count) if random.u8(..3) == 0 => count,
        _ => part_size(groups[0].world_size(), random),
    };
    (groups, machine)
}

fn with_a_second(first: Group, random: &mut Rng) -> Vec<Group> {
    let ranks = first.world_size();
    let second = match random.u8(..8) {
        0 => Some(in_parts(ranks, first.peers(0).len(), random)),
        1 => None,
        _ => other_axis(&first, random),
    };
    vec![first, second.unwrap_or_else(|| any_group(ranks, random))]
}

/// The world, a mesh axis, or parts of any sizes.
fn any_group(ranks: usize, random: &mut Rng) -> Group {
    in_parts(ranks, part_size(ranks, random), random)
}

fn part_size(ranks: usize, random: &mut Rng) -> usize {
    let divisors = (2..=ranks).filter(|&size| ranks.is_multiple_of(size)).collect_vec();
    match random.u8(..8) {
        0..3 => ranks,
        3..7 => divisors[random.usize(..divisors.len())],
        _ => random.usize(1..=ranks),
    }
}

fn in_parts(ranks: usize, size: usize, random: &mut Rng) -> Group {
    let parts = order(ranks, random).chunks(size).map(<[usize]>::to_vec).collect();
    Group::new(ranks, parts).expect("each rank is listed once")
}

/// The ranks, in order or shuffled.
fn order(ranks: usize, random: &mut Rng) -> Vec<usize> {
    let mut order = (0..ranks).collect_vec();
    if random.bool() {
        random.shuffle(&mut order);
    }
    order
}

/// The ranks at equal positions of `axis`, if it is an axis of a mesh. Now and then it is a near
/// miss: it crosses `axis` at unequal positions, or leaves the ranks at one position apart.
fn other_axis(axis: &Group, random: &mut Rng) -> Option<Group> {
    let size = axis.size().as_const().filter(|&size| size > 1 && axis.parts().len() > 1)?;
    let column = |at: usize| axis.parts().iter().map(|part| part[at]).collect_vec();
    let mut columns = (0..size as usize).map(column).collect_vec();
    match random.u8(..6) {
        0 => (columns[0][0], columns[1][0]) = (columns[1][0], columns[0][0]),
        1 => {
            let apart = columns.remove(0);
            columns.extend(apart.into_iter().map(|rank| vec![rank]));
        }
        _ => {}
    }
    Group::new(axis.world_size(), columns).ok()
}

/// The axes of a mesh, in any order.
fn mesh(mentioned: &[i64], random: &mut Rng) -> Vec<Group> {
    let named = mentioned.iter().filter_map(|&n| usize::try_from(n).ok());
    let named = named.filter(|n| (3..=LONGEST_AXIS).contains(n));
    let lengths = [2, 2, 3, 4].into_iter().chain(named).collect_vec();
    let mut sides = (0..2).map(|_| lengths[random.usize(..lengths.len())]).collect_vec();
    sides.extend(random.bool().then_some(2));
    random.shuffle(&mut sides);
    let order = order(sides.iter().product(), random);
    let axis = |index: usize| {
        let (side, stride) = (sides[index], sides[..index].iter().product::<usize>());
        let firsts = (0..order.len()).filter(|place| (place / stride).is_multiple_of(side));
        let part = |first: usize| (0..side).map(|step| order[first + step * stride]).collect();
        Group::new(order.len(), firsts.map(part).collect()).expect("each rank is listed once")
    };
    let mut axes = (0..sides.len()).map(axis).collect_vec();
    random.shuffle(&mut axes);
    axes
}
