//! Goes through all the cases of a rule. Each is translated from the start, with the choices of the
//! one before it up to the last that has another option.

#[derive(Default)]
pub(in crate::prove) struct Choices {
    /// Each option that was taken, and how many there were.
    made: Vec<(usize, usize)>,
    /// How many the translation has come to.
    used: usize,
}

impl Choices {
    /// One of `0..options`.
    pub(super) fn choose(&mut self, options: usize) -> usize {
        if self.used == self.made.len() {
            self.made.push((0, options));
        }
        self.used += 1;
        self.made[self.used - 1].0
    }

    pub(super) fn either(&mut self) -> bool {
        self.choose(2) == 0
    }

    pub(super) fn next(mut self) -> Option<Self> {
        loop {
            let (taken, options) = self.made.pop()?;
            if taken + 1 < options {
                self.made.push((taken + 1, options));
                return Some(Self { made: self.made, used: 0 });
            }
        }
    }
}
