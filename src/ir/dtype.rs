//! Element types.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum DType {
    Bool,
    U8,
    U16,
    U32,
    U64,
    I8,
    I16,
    I32,
    I64,
    F8E4M3,
    F8E5M2,
    BF16,
    F16,
    F32,
    F64,
}

use DType::*;

impl DType {
    pub const ALL: [Self; 15] =
        [Bool, U8, U16, U32, U64, I8, I16, I32, I64, F8E4M3, F8E5M2, BF16, F16, F32, F64];

    pub fn name(self) -> &'static str {
        match self {
            Bool => "bool",
            U8 => "u8",
            U16 => "u16",
            U32 => "u32",
            U64 => "u64",
            I8 => "i8",
            I16 => "i16",
            I32 => "i32",
            I64 => "i64",
            F8E4M3 => "f8e4m3fn",
            F8E5M2 => "f8e5m2",
            BF16 => "bf16",
            F16 => "f16",
            F32 => "f32",
            F64 => "f64",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|dtype| dtype.name() == name)
    }

    pub fn bytes(self) -> usize {
        match self {
            Bool | U8 | I8 | F8E4M3 | F8E5M2 => 1,
            U16 | I16 | BF16 | F16 => 2,
            U32 | I32 | F32 => 4,
            U64 | I64 | F64 => 8,
        }
    }

    pub fn is_float(self) -> bool {
        self.float_bits().is_some()
    }

    /// Whether it is a float of fewer bits than f32, and so is computed in f32.
    pub fn is_narrow(self) -> bool {
        self.is_float() && self.bytes() < 4
    }

    /// Whether it is a float that overflows long before f32 does.
    pub fn has_short_range(self) -> bool {
        self.is_float() && !self.holds(BF16)
    }

    pub fn is_integer(self) -> bool {
        self != Bool && !self.is_float()
    }

    /// The widths of a float's exponent and fraction.
    pub fn float_bits(self) -> Option<(u32, u32)> {
        match self {
            F8E4M3 => Some((4, 3)),
            F8E5M2 => Some((5, 2)),
            BF16 => Some((8, 7)),
            F16 => Some((5, 10)),
            F32 => Some((8, 23)),
            F64 => Some((11, 52)),
            _ => None,
        }
    }

    /// The least and greatest value of an integer or a bool.
    pub fn integer_range(self) -> Option<(i128, i128)> {
        let bits = 8 * self.bytes();
        match self {
            Bool => Some((0, 1)),
            U8 | U16 | U32 | U64 => Some((0, (1 << bits) - 1)),
            I8 | I16 | I32 | I64 => Some((-(1 << (bits - 1)), (1 << (bits - 1)) - 1)),
            _ => None,
        }
    }

    /// Whether every value of `other` is also a value of `self`.
    pub fn holds(self, other: Self) -> bool {
        match (self.float_bits(), other.float_bits(), other.integer_range()) {
            (Some(mine), Some(theirs), _) => mine.0 >= theirs.0 && mine.1 >= theirs.1,
            (Some((_, fraction)), _, Some((low, high))) => high.max(-low) <= 2 << fraction,
            (None, _, Some((low, high))) => {
                self.integer_range().is_some_and(|mine| mine.0 <= low && high <= mine.1)
            }
            _ => false,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holding_needs_both_range_and_precision() {
        assert!(F32.holds(BF16) && F32.holds(I16) && F16.holds(F8E4M3) && I16.holds(U8));
        assert!(!BF16.holds(F16) && !F16.holds(BF16) && !F32.holds(I32));
        assert!(!U64.holds(I8) && !I64.holds(F8E4M3));
    }
}
