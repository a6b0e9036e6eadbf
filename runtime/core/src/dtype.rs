//! Element types, and how one element lies in memory.

use std::fmt;

use half::{bf16, f16};

use crate::fp8::{E4M3, E5M2};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum DType {
    F64,
    F32,
    F16,
    BF16,
    F8E4M3,
    F8E5M2,
    I64,
    I32,
    I16,
    I8,
    U64,
    U32,
    U16,
    U8,
    Bool,
}

/// A number that has no dtype yet.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Number {
    Float(f64),
    Int(i64),
}

impl Number {
    /// The nearest `f64`.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Float(value) => value,
            Self::Int(value) => value as f64,
        }
    }

    /// The integer toward zero, saturated.
    pub fn to_i64(self) -> i64 {
        match self {
            Self::Float(value) => value as i64,
            Self::Int(value) => value,
        }
    }
}

/// One element on the host: the bits of an `f64` for every float, else of a 64-bit integer.
pub(crate) type Word = u64;

impl DType {
    /// Every dtype.
    pub const ALL: [Self; 15] = {
        use DType::*;
        [F64, F32, F16, BF16, F8E4M3, F8E5M2, I64, I32, I16, I8, U64, U32, U16, U8, Bool]
    };

    /// Bytes per element.
    pub fn size(self) -> usize {
        use DType::*;
        match self {
            F64 | I64 | U64 => 8,
            F32 | I32 | U32 => 4,
            F16 | BF16 | I16 | U16 => 2,
            F8E4M3 | F8E5M2 | I8 | U8 | Bool => 1,
        }
    }

    /// The type in which arithmetic on this one is done, before its result is rounded or wrapped.
    pub fn compute(self) -> Self {
        use DType::*;
        match self {
            F64 | U64 => self,
            F32 | F16 | BF16 | F8E4M3 | F8E5M2 => F32,
            I64 | I32 | I16 | I8 | U32 | U16 | U8 | Bool => I64,
        }
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self.compute(), Self::F64 | Self::F32)
    }

    /// The element of this type that `number` casts to.
    pub(crate) fn word(self, number: Number) -> Word {
        match number {
            Number::Float(value) => self.cast(Self::F64, value.to_bits()),
            Number::Int(value) => self.cast(Self::I64, value as Word),
        }
    }

    /// Converts an element of type `from` to this type.
    #[inline]
    pub(crate) fn cast(self, from: Self, word: Word) -> Word {
        use DType::*;
        let float = f64::from_bits(word);
        self.round(match (from.compute(), self.compute()) {
            (F64 | F32, _) if self == Bool => Word::from(float != 0.0),
            (F64 | F32, U64) if float > 0.0 => float as u64,
            (F64 | F32, I64 | U64) => float as i64 as Word,
            (I64, F64) => (word as i64 as f64).to_bits(),
            (U64, F64) => (word as f64).to_bits(),
            (I64, F32) => widen(word as i64 as f32),
            (U64, F32) => widen(word as f32),
            _ => word,
        })
    }

    /// Rounds a float, or wraps an integer, to a value that this type can hold.
    #[inline(always)]
    pub(crate) fn round(self, word: Word) -> Word {
        self.decode(self.encode(word))
    }

    /// The bits that stand for `word` in memory. Narrow floats round through f32, as in PyTorch.
    #[inline(always)]
    fn encode(self, word: Word) -> u64 {
        use DType::*;
        let float = f64::from_bits(word) as f32;
        match self {
            F32 => float.to_bits().into(),
            F16 => f16::from_f32(float).to_bits().into(),
            BF16 => bf16::from_f32(float).to_bits().into(),
            F8E4M3 => E4M3.encode(float).into(),
            F8E5M2 => E5M2.encode(float).into(),
            Bool => (word != 0).into(),
            F64 | I64 | I32 | I16 | I8 | U64 | U32 | U16 | U8 => word,
        }
    }

    #[inline(always)]
    fn decode(self, bits: u64) -> Word {
        use DType::*;
        match self {
            F64 | I64 | U64 => bits,
            F32 => widen(f32::from_bits(bits as u32)),
            F16 => widen(f16::from_bits(bits as u16).to_f32()),
            BF16 => widen(bf16::from_bits(bits as u16).to_f32()),
            F8E4M3 => widen(E4M3.decode(bits as u8)),
            F8E5M2 => widen(E5M2.decode(bits as u8)),
            I32 => bits as i32 as Word,
            I16 => bits as i16 as Word,
            I8 => bits as i8 as Word,
            U32 => Word::from(bits as u32),
            U16 => Word::from(bits as u16),
            U8 => Word::from(bits as u8),
            Bool => Word::from(bits as u8 != 0),
        }
    }

    /// Reads element `index` of `bytes`.
    #[inline(always)]
    pub(crate) fn load(self, bytes: &[u8], index: usize) -> Word {
        let size = self.size();
        let mut bits = [0; 8];
        bits[..size].copy_from_slice(&bytes[index * size..][..size]);
        self.decode(u64::from_le_bytes(bits))
    }

    /// Rounds `word` and writes it as element `index` of `bytes`.
    #[inline(always)]
    pub(crate) fn store(self, bytes: &mut [u8], index: usize, word: Word) {
        let size = self.size();
        bytes[index * size..][..size].copy_from_slice(&self.encode(word).to_le_bytes()[..size]);
    }

    /// The bits in memory of the element that `number` casts to.
    pub fn bits(self, number: Number) -> u64 {
        self.encode(self.word(number)) & (u64::MAX >> (64 - 8 * self.size()))
    }
}

fn widen(value: f32) -> Word {
    f64::from(value).to_bits()
}

/// Repeats `$body` for each common dtype with `$dtype` a constant, so that loops in it vectorize.
macro_rules! specialized {
    ($dtype:ident, $body:expr) => {
        specialized!($dtype, $body, F64 F32 BF16 F16 I64 Bool)
    };
    ($dtype:ident, $body:expr, $($common:ident)*) => {
        match $dtype {
            $($crate::DType::$common => {
                let $dtype = $crate::DType::$common;
                $body
            })*
            _ => $body,
        }
    };
}
pub(crate) use specialized;

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::F8E4M3 => f.write_str("f8e4m3fn"),
            _ => f.write_str(&format!("{self:?}").to_lowercase()),
        }
    }
}
