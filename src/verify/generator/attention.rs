//! Draws the operands of attention, which would hardly ever fit together by chance.

use super::Generator;
use crate::ir::{DType, Int, Op, TensorType};

impl Generator {
    /// A type for the operand of `op` that follows those of the types `earlier`.
    pub fn attended(&mut self, op: Op, earlier: &[TensorType]) -> TensorType {
        let Some(q) = earlier
            .first()
            .filter(|q| earlier.iter().all(|x| x.ndim() == q.ndim()))
            .filter(|q| q.ndim() == 4)
        else {
            let dtype = self.pick(&[DType::BF16, DType::F16, DType::F32, DType::F32, DType::F64]);
            let heads = if self.chance(0.5) { self.groups[0].size().clone() } else { self.few() };
            return TensorType::new(dtype, [self.few(), heads, self.few(), self.few()]);
        };
        let wide = if q.dtype.is_narrow() { DType::F32 } else { q.dtype };
        match (op, earlier) {
            (_, [_]) => {
                let heads = q.shape[1].floor_div(&self.few()).larger(&Int::Const(1));
                q.with_size(1, heads).with_size(2, self.few())
            }
            (_, [_, k]) => k.with_size(3, self.few()),
            (Op::AttentionBackward, [_, _, v] | [_, _, v, _, _]) => {
                q.with_size(3, v.shape[3].clone())
            }
            (Op::AttentionBackward, [_, _, _, _]) => q.with_size(3, Int::Const(1)).with_dtype(wide),
            _ => {
                let scores = q.with_size(3, earlier[1].shape[2].clone());
                let size = |size: &Int| if self.chance(0.3) { Int::Const(1) } else { size.clone() };
                TensorType::new(q.dtype, scores.shape.iter().map(size))
            }
        }
    }

    fn few(&mut self) -> Int {
        self.long_size(0.3).unwrap_or_else(|| self.random.i64(1..=2).into())
    }
}
