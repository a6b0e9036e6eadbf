//! The two 8-bit float formats, converted as PyTorch converts them.

/// An 8-bit float: a sign, then an exponent, then a fraction.
pub(crate) struct Format {
    fraction_bits: i32,
    /// The exponent of the smallest normal number.
    min_exponent: i32,
    /// The code of the largest finite number. All later codes but `overflow` are NaN.
    largest: u8,
    /// What a number beyond the largest becomes.
    overflow: u8,
}

/// Has no infinity, and saturates at 448.
pub(crate) const E4M3: Format =
    Format { fraction_bits: 3, min_exponent: -6, largest: 0x7e, overflow: 0x7e };
/// Overflows to infinity after 57344.
pub(crate) const E5M2: Format =
    Format { fraction_bits: 2, min_exponent: -14, largest: 0x7b, overflow: 0x7c };

const SIGN: u8 = 0x80;
const NAN: u8 = 0x7f;

impl Format {
    pub(crate) fn decode(&self, code: u8) -> f32 {
        let magnitude = match code & !SIGN {
            finite if finite <= self.largest => {
                let binade = (i32::from(finite) >> self.fraction_bits).max(1) - 1;
                let steps = i32::from(finite) - (binade << self.fraction_bits);
                libm::ldexpf(steps as f32, binade + self.min_exponent - self.fraction_bits)
            }
            infinite if infinite == self.overflow => f32::INFINITY,
            _ => f32::NAN,
        };
        if code & SIGN == 0 { magnitude } else { -magnitude }
    }

    /// Rounds to the nearest code, and to the even one on a tie.
    pub(crate) fn encode(&self, value: f32) -> u8 {
        let sign = if value.is_sign_negative() { SIGN } else { 0 };
        if value.is_nan() {
            return sign | NAN;
        }
        let magnitude = value.abs().min(f32::MAX);
        let exponent = ((magnitude.to_bits() >> 23) as i32 - 127).max(self.min_exponent);
        let steps = libm::ldexpf(magnitude, self.fraction_bits - exponent).round_ties_even();
        let code = ((exponent - self.min_exponent) << self.fraction_bits) + steps as i32;
        sign | code.min(self.overflow.into()) as u8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e5m2_is_the_high_byte_of_f16() {
        for code in 0..=u8::MAX {
            let (got, want) = (E5M2.decode(code), half::f16::from_le_bytes([0, code]).to_f32());
            assert!(got.to_bits() == want.to_bits() || (got.is_nan() && want.is_nan()), "{code}");
        }
    }

    #[test]
    fn e4m3_follows_its_definition() {
        for code in 0..0x7f_u8 {
            let (exponent, fraction) = (i32::from(code >> 3), f32::from(code & 7) / 8.0);
            let want = match exponent {
                0 => fraction / 64.0,
                _ => (1.0 + fraction) * 2f32.powi(exponent - 7),
            };
            assert_eq!((E4M3.decode(code), E4M3.decode(code | SIGN)), (want, -want));
        }
        assert!(E4M3.decode(0x7f).is_nan() && E4M3.decode(0xff).is_nan());
    }

    #[test]
    fn every_code_survives_a_round_trip() {
        for format in [E4M3, E5M2] {
            for code in 0..=u8::MAX {
                let value = format.decode(code);
                let want = if value.is_nan() { code | NAN } else { code };
                assert_eq!(format.encode(value), want);
            }
        }
    }

    #[test]
    fn every_gap_rounds_to_nearest_and_ties_to_even() {
        for format in [E4M3, E5M2] {
            for low in 0..format.largest {
                let middle = (format.decode(low) + format.decode(low + 1)) / 2.0;
                assert_eq!(format.encode(middle.next_down()), low);
                assert_eq!(format.encode(middle), low + low % 2);
                assert_eq!(format.encode(middle.next_up()), low + 1);
            }
        }
    }

    #[test]
    fn overflow_saturates_e4m3_and_is_infinite_in_e5m2() {
        let through = |format: Format, value| format.decode(format.encode(value));
        assert_eq!(through(E4M3, 465.0), 448.0);
        assert_eq!(through(E4M3, f32::NEG_INFINITY), -448.0);
        assert_eq!(through(E5M2, 61439.0), 57344.0);
        assert_eq!(through(E5M2, 61440.0), f32::INFINITY);
    }
}
