//! Makes atoms and conditions, and simplifies what needs no facts.

use itertools::Itertools;

use super::{GroupId, Kind, Monoid, ONE, Term, ZERO};

/// A product or a position over this few axes is written out.
const MAX_UNROLLED: i128 = 8;

impl From<bool> for Term {
    fn from(holds: bool) -> Self {
        if holds { ONE } else { ZERO }
    }
}

impl std::ops::Not for Term {
    type Output = Self;

    fn not(self) -> Self {
        ONE - self
    }
}

impl Term {
    /// A term of any kind but `Sum`.
    pub fn of(kind: Kind, args: &[Self]) -> Self {
        Self::simplified(kind, args).unwrap_or_else(|| Self::new(kind, args))
    }

    fn simplified(kind: Kind, args: &[Self]) -> Option<Self> {
        Some(match (kind, args) {
            (Kind::Product, _) => args.iter().copied().product(),
            (Kind::IsZero, &[x]) => (x.as_number()? == 0).into(),
            (Kind::NotNegative, &[x]) => (x.as_number()? >= 0).into(),
            (Kind::All, _) if args.contains(&ZERO) => ZERO,
            (Kind::All, _) => match args.iter().filter(|&&x| x != ONE).copied().collect_vec()[..] {
                [] => ONE,
                [only] => only,
                ref open => Self::new(kind, open),
            },
            (Kind::If, &[ONE, x, _] | &[ZERO, _, x]) | (Kind::Assuming, &[ONE, x]) => x,
            (Kind::If, &[_, a, b]) | (Kind::Greater, &[a, b]) if a == b => a,
            (Kind::Greater, &[a, b]) => Self::number(a.as_number()?.max(b.as_number()?)),
            (Kind::Quotient, &[a, ONE]) => a,
            (Kind::Quotient, &[a, b]) => {
                Self::number(a.as_number()?.div_euclid(b.as_number().filter(|&b| b > 0)?))
            }
            (Kind::Inverse { .. }, &[ONE]) => ONE,
            (Kind::Peer(_), &[rank, position, ..]) if rank.kind() == kind => {
                Self::of(kind, &[rank.arg(0), position])
            }
            (Kind::Ranks(group), &[rank]) if rank.kind() == Kind::Peer(group) => {
                Self::ranks(group, rank.arg(0))
            }
            (Kind::Position(group), &[rank]) if rank.kind() == Kind::Peer(group) => rank.arg(1),
            (Kind::Offset, &[_, ZERO]) => ZERO,
            (Kind::Offset, &[series, count]) => series.as_constant_series()? * count,
            (Kind::Volume, &[_, series]) if series.as_constant_series() == Some(ONE) => ONE,
            // A binder around the series could be captured by one inside it.
            (Kind::Volume, &[count, series]) if !series.is_loose() => {
                count.unrolled()?.map(|i| series.at(i)).product()
            }
            _ => return None,
        })
    }

    /// The numbers below this one, if it is a small constant.
    pub fn unrolled(self) -> Option<impl DoubleEndedIterator<Item = Self>> {
        let count = self.as_number().filter(|count| (0..=MAX_UNROLLED).contains(count))?;
        Some((0..count).map(Self::number))
    }

    pub fn is_zero(self) -> Self {
        Self::of(Kind::IsZero, &[self])
    }

    pub fn equals(self, other: Self) -> Self {
        if self == other { ONE } else { (self - other).is_zero() }
    }

    pub fn at_least(self, other: Self) -> Self {
        if self == other { ONE } else { Self::of(Kind::NotNegative, &[self - other]) }
    }

    pub fn below(self, other: Self) -> Self {
        !self.at_least(other)
    }

    /// Whether it is in `0..count`.
    pub fn indexes(self, count: Self) -> Self {
        Self::all([self.at_least(ZERO), self.below(count)])
    }

    pub fn all(conditions: impl IntoIterator<Item = Self>) -> Self {
        Self::of(Kind::All, &Vec::from_iter(conditions))
    }

    pub fn any(conditions: impl IntoIterator<Item = Self>) -> Self {
        !Self::all(conditions.into_iter().map(|condition| !condition))
    }

    /// `consequence` need be defined only where this condition holds.
    pub fn implies(self, consequence: Self) -> Self {
        self.select(consequence, ONE)
    }

    /// `then` where this condition holds, and else `otherwise`.
    pub fn select(self, then: Self, otherwise: Self) -> Self {
        Self::of(Kind::If, &[self, then, otherwise])
    }

    /// This term, which is used only where `fact` holds.
    pub fn assuming(self, fact: Self) -> Self {
        Self::of(Kind::Assuming, &[fact, self])
    }

    /// This index, which is used only where it is in `0..count`.
    pub fn within(self, count: Self) -> Self {
        Self::new(Kind::Within, [self, count])
    }

    pub fn greater(self, other: Self) -> Self {
        Self::of(Kind::Greater, &[self.min(other), self.max(other)])
    }

    /// The quotient, rounded down, and the remainder.
    pub fn divided_by(self, divisor: Self) -> (Self, Self) {
        let quotient = Self::of(Kind::Quotient, &[self, divisor]);
        (quotient, self - quotient * divisor)
    }

    /// As [`Self::divided_by`], for a divisor that is positive wherever the result is used.
    pub fn in_blocks_of(self, size: Self) -> (Self, Self) {
        let quotient = Self::of(Kind::Quotient, &[self, size.assuming(size.at_least(ONE))]);
        (quotient, self - quotient * size)
    }

    /// The quotient, where it is known to be exact.
    pub fn shared_among(self, divisor: Self) -> Self {
        let (quotient, remainder) = self.divided_by(divisor);
        quotient.assuming(remainder.is_zero()).assuming(!divisor.is_zero())
    }

    pub fn inverse(self) -> Self {
        let is_count = matches!(self.kind(), Kind::Ranks(_) | Kind::Real(1..0x7ff0_0000_0000_0000));
        let may_be_zero = !is_count && self.as_number().is_none_or(|n| n == 0);
        Self::of(Kind::Inverse { may_be_zero }, &[self])
    }

    pub fn ranks(group: GroupId, rank: Self) -> Self {
        Self::of(Kind::Ranks(group), &[rank])
    }

    pub fn position(group: GroupId, rank: Self) -> Self {
        Self::of(Kind::Position(group), &[rank])
    }

    pub fn peer(group: GroupId, rank: Self, position: Self) -> Self {
        Self::of(Kind::Peer(group), &[rank, position])
    }

    /// The sum of the items of this series before the one at `index`.
    pub fn offset(self, index: Self) -> Self {
        Self::of(Kind::Offset, &[self, index])
    }

    /// The sum of all the items of this series.
    pub fn total(self) -> Self {
        self.offset(self.count())
    }

    /// The length of this series.
    pub fn count(self) -> Self {
        self.node().args.first().copied().unwrap_or(ZERO)
    }

    /// Which of the pieces with these sizes holds element `index`, and where in it.
    pub fn locate(self, index: Self) -> (Self, Self) {
        let owner = Self::of(Kind::Owner, &[self, index]);
        (owner, index - self.offset(owner))
    }

    /// The product of the items of this series.
    pub fn volume(self) -> Self {
        Self::of(Kind::Volume, &[self.count(), self])
    }

    /// The items of this series or array, combined.
    pub fn fold(self, monoid: Monoid) -> Self {
        Self::of(Kind::Fold(monoid), &[self])
    }
}
