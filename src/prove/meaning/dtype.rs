//! The dtypes of a case: variables, each with the dtypes that it can still be.

use itertools::Itertools;

use super::{Choices, Halt, Meant};
use crate::ir::DType;
use crate::prove::term::DTypeTag;

pub(super) type DTypeId = usize;

#[derive(Default)]
pub(super) struct DTypes {
    variables: Vec<Variable>,
    /// Each pair of dtypes that was asked about, and whether the first holds the second.
    holding: Vec<([DTypeId; 2], bool)>,
}

enum Variable {
    OneOf(Vec<DType>),
    Same(DTypeId),
}

impl DTypes {
    pub fn one_of(&mut self, dtypes: &[DType]) -> DTypeId {
        self.variables.push(Variable::OneOf(dtypes.to_vec()));
        self.variables.len() - 1
    }

    fn resolve(&self, id: DTypeId) -> (DTypeId, &[DType]) {
        match &self.variables[id] {
            Variable::OneOf(dtypes) => (id, dtypes),
            Variable::Same(other) => self.resolve(*other),
        }
    }

    pub fn options(&self, id: DTypeId) -> &[DType] {
        self.resolve(id).1
    }

    pub fn all_are(&self, id: DTypeId, test: impl Fn(DType) -> bool) -> bool {
        self.options(id).iter().copied().all(test)
    }

    /// Equal tags are equal dtypes.
    pub fn tag(&self, id: DTypeId) -> DTypeTag {
        match self.resolve(id) {
            (_, &[only]) => DTypeTag::Known(only),
            (id, _) => DTypeTag::Open(id),
        }
    }

    /// Equal tags are dtypes in which each operator is the same function.
    pub fn arithmetic(&self, id: DTypeId) -> DTypeTag {
        if self.all_are(id, DType::is_float) { DTypeTag::Float } else { self.tag(id) }
    }

    pub fn restrict(&mut self, id: DTypeId, test: impl Fn(DType) -> bool) -> Meant<()> {
        let (id, dtypes) = self.resolve(id);
        let kept = dtypes.iter().copied().filter(|&dtype| test(dtype)).collect_vec();
        if kept.is_empty() {
            return Err(Halt::Impossible);
        }
        self.variables[id] = Variable::OneOf(kept);
        Ok(())
    }

    pub fn unify(&mut self, a: DTypeId, b: DTypeId) -> Meant<()> {
        let (b, dtypes) = (self.resolve(b).0, self.options(b).to_vec());
        let a = self.resolve(a).0;
        self.restrict(a, |dtype| dtypes.contains(&dtype))?;
        if a != b {
            self.variables[b] = Variable::Same(a);
        }
        Ok(())
    }

    /// Chooses the value that `of` has for the dtype.
    pub fn choose<T: PartialEq + Copy>(
        &mut self,
        choices: &mut Choices,
        id: DTypeId,
        of: impl Fn(DType) -> T,
    ) -> Meant<T> {
        let mut values = vec![];
        for value in self.options(id).iter().map(|&dtype| of(dtype)) {
            values.extend(Some(value).filter(|value| !values.contains(value)));
        }
        let value = values[choices.choose(values.len())];
        self.restrict(id, |dtype| of(dtype) == value).map(|()| value)
    }

    pub fn choose_equal(&mut self, choices: &mut Choices, a: DTypeId, b: DTypeId) -> Meant<bool> {
        match (self.tag(a), self.tag(b)) {
            (own, other) if own == other => Ok(true),
            (DTypeTag::Known(known), _) => self.choose(choices, b, |dtype| dtype == known),
            (_, DTypeTag::Known(known)) => self.choose(choices, a, |dtype| dtype == known),
            _ if choices.either() => self.unify(a, b).map(|()| true),
            _ => Ok(false),
        }
    }

    /// Whether `wide` is known to hold every value of `narrow`.
    pub fn holds(&self, wide: DTypeId, narrow: DTypeId) -> bool {
        self.known_holding([wide, narrow]) == Some(true)
    }

    fn known_holding(&self, pair: [DTypeId; 2]) -> Option<bool> {
        let tags = |pair: [DTypeId; 2]| pair.map(|id| self.tag(id));
        let chosen = self.holding.iter().find(|known| tags(known.0) == tags(pair));
        let pairs = self.options(pair[0]).iter().cartesian_product(self.options(pair[1]));
        let in_any_case = pairs.map(|(wide, narrow)| wide.holds(*narrow)).all_equal_value().ok();
        let is_itself = tags(pair).iter().all_equal().then_some(true);
        is_itself.or(in_any_case).or(chosen.map(|known| known.1))
    }

    pub fn choose_holding(&mut self, choices: &mut Choices, pair: [DTypeId; 2]) -> Meant<bool> {
        let holds = self.known_holding(pair).unwrap_or_else(|| choices.either());
        self.holding.push((pair, holds));
        let [wide, narrow] = pair.map(|id| self.options(id).to_vec());
        self.restrict(pair[0], |wide| narrow.iter().any(|&narrow| wide.holds(narrow) == holds))?;
        self.restrict(pair[1], |narrow| wide.iter().any(|wide| wide.holds(narrow) == holds))?;
        Ok(holds)
    }
}
