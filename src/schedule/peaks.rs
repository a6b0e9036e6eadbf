//! A row of numbers in which a whole range can be raised, or searched, in logarithmic time.
//!
//! Thousands of collectives may be in flight at once, and each holds memory over a range of tasks.

use std::ops::Range;

/// A segment tree. The children of the node at index `i` are at `2i` and `2i + 1`.
pub(super) struct Peaks {
    /// For each node, the greatest number below it, without what its ancestors add.
    greatest: Vec<f64>,
    /// For each node, what has been added to all the numbers below it.
    added: Vec<f64>,
}

impl Peaks {
    pub fn new(numbers: &[f64]) -> Self {
        let leaves = numbers.len().next_power_of_two();
        let mut greatest = vec![f64::NEG_INFINITY; 2 * leaves];
        greatest[leaves..][..numbers.len()].copy_from_slice(numbers);
        for node in (1..leaves).rev() {
            greatest[node] = greatest[2 * node].max(greatest[2 * node + 1]);
        }
        Self { greatest, added: vec![0.0; 2 * leaves] }
    }

    pub fn add(&mut self, range: Range<usize>, amount: f64) {
        if range.start < range.end && amount != 0.0 {
            self.add_below(1, 0..self.added.len() / 2, &range, amount);
        }
    }

    /// The first index in `range` whose number exceeds `ceiling`.
    pub fn first_above(&self, range: Range<usize>, ceiling: f64) -> Option<usize> {
        self.search_below(1, 0..self.added.len() / 2, &range, ceiling)
    }

    fn add_below(&mut self, node: usize, span: Range<usize>, range: &Range<usize>, amount: f64) {
        if range.start <= span.start && span.end <= range.end {
            self.added[node] += amount;
            self.greatest[node] += amount;
        } else if overlap(&span, range) {
            let middle = span.start.midpoint(span.end);
            self.add_below(2 * node, span.start..middle, range, amount);
            self.add_below(2 * node + 1, middle..span.end, range, amount);
            let below = self.greatest[2 * node].max(self.greatest[2 * node + 1]);
            self.greatest[node] = below + self.added[node];
        }
    }

    fn search_below(
        &self,
        node: usize,
        span: Range<usize>,
        range: &Range<usize>,
        ceiling: f64,
    ) -> Option<usize> {
        if self.greatest[node] <= ceiling || !overlap(&span, range) {
            return None;
        }
        if span.start + 1 == span.end {
            return Some(span.start);
        }
        let (middle, ceiling) = (span.start.midpoint(span.end), ceiling - self.added[node]);
        self.search_below(2 * node, span.start..middle, range, ceiling)
            .or_else(|| self.search_below(2 * node + 1, middle..span.end, range, ceiling))
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::Peaks;

    #[test]
    fn it_agrees_with_a_plain_row() {
        let mut row = (0..11).map(|index| f64::from(index * 7 % 5)).collect_vec();
        let mut peaks = Peaks::new(&row);
        let ranges = || (0..=11).cartesian_product(0..=11).map(|(start, end)| start..end);
        for (range, amount) in ranges().zip([3.0, -2.0, 1.0, -4.0, 2.0].into_iter().cycle()) {
            range.clone().for_each(|index| row[index] += amount);
            peaks.add(range, amount);
            for (range, &ceiling) in ranges().cartesian_product(&row) {
                let wanted = range.clone().find(|&index| row[index] > ceiling);
                assert_eq!(peaks.first_above(range, ceiling), wanted);
            }
        }
    }
}
