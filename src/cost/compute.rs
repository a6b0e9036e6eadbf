//! A roofline: a kernel takes its launch, and the longer of its arithmetic and its memory traffic.

use super::{Cluster, bytes, elements, largest};
use crate::ir::{Op, Type};

/// A kernel that reads and writes `traffic` bytes and computes little.
pub(crate) fn kernel_us(cluster: &Cluster, traffic: f64) -> f64 {
    cluster.launch_us + traffic / (cluster.memory_gb_per_s * 1e3)
}

pub(super) fn operator_us(cluster: &Cluster, op: Op, operands: &[&Type], result: &Type) -> f64 {
    let read = match op {
        Op::IndexSelect | Op::TakeAlong => bytes(result) + bytes(operands[1]),
        Op::Get => return 0.0,
        _ => operands.iter().map(|ty| bytes(ty)).sum(),
    };
    let moving = kernel_us(cluster, read + bytes(result));
    let (Op::Matmul | Op::Addmm, Some(product), [.., left, _]) = (op, result.tensor(), operands)
    else {
        return moving;
    };
    let narrow = product.dtype.is_float() && product.dtype.bytes() <= 2;
    let tflops = if narrow { cluster.tensor_tflops } else { cluster.scalar_tflops };
    let flops = 2.0 * elements(&product.shape) * left.shape().last().map_or(1.0, largest);
    moving.max(cluster.launch_us + flops / (tflops * 1e6))
}
