//! Predicts what an operator costs from its types. Knows nothing of rules or schedules.
//!
//! Only IEEE arithmetic and `libm` are used, so that every machine arrives at the same prices.

mod algorithm;
mod attention;
mod calibrate;
mod cluster;
mod collective;
mod compute;
mod curve;
mod file;
mod fit;
mod launch;
pub(crate) mod nccl_tests;
mod opaque;
mod overrides;
mod peer_kernel;
mod target;

pub(crate) use calibrate::{Calibration, Residual, Timing, calibrate};
pub(crate) use cluster::Cluster;
pub(crate) use collective::{Collective, Kind};
pub(crate) use file::parse as parse_toml;
pub(crate) use launch::homes;
pub use overrides::{CostModel, Operation};
pub use target::Target;

use crate::ir::{Class, Cost, Int, Operator, Type};

/// What a size that is not known ahead of the run is priced as.
pub(crate) const GUESSED_SIZE: f64 = 1024.0;

/// The part of its own cost that a pointwise operator is taken to keep once it is fused.
const FUSED_SHARE: f64 = 0.5;

keywords! {
    /// What a plan is chosen for.
    #[derive(Default)]
    pub enum Objective {
        /// Predicted step time
        #[default]
        Time = "time",
        /// Bytes on the wire, then the number of collectives
        Bytes = "bytes",
    }
}

/// On the busiest rank.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Price {
    pub time_us: f64,
    pub wire_bytes: f64,
    pub collectives: usize,
}

impl Objective {
    /// One integer that orders prices, and that adds as they do. Its lowest bits are free for ties.
    pub(crate) fn score(self, price: Price) -> i128 {
        let time = i128::from((price.time_us * 1e3).min(1e13) as i64) << 16;
        let bytes = i128::from(price.wire_bytes.min(1e12) as i64);
        match self {
            Self::Time => time,
            Self::Bytes => (bytes << 76) + ((price.collectives as i128) << 62) + (time >> 4),
        }
    }
}

impl Cluster {
    /// The price of an operator that is launched alone.
    pub fn price(&self, operator: &Operator, operands: &[&Type], result: &Type) -> Price {
        let kernel_us = || self.gpu.operator_us(operator, operands, result);
        let price = match operator.op().info().cost {
            Cost::Free => return Price::default(),
            Cost::Network(kind) => collective::price(self, kind, operator, operands, result),
            Cost::Opaque if operator.communicates() => opaque::price(self, operator, kernel_us()),
            Cost::Opaque if operator.target().contains("functional.wait_tensor") => {
                Price::default()
            }
            Cost::Streaming
            | Cost::Gather
            | Cost::Scatter
            | Cost::Gemm
            | Cost::Attention
            | Cost::Opaque => Price { time_us: kernel_us(), ..Price::default() },
        };
        Price { time_us: self.costs.time_us(operator, operands, price.time_us), ..price }
    }

    /// The price of a product of which one triangle may stand for both.
    pub fn symmetric_price(&self, operator: &Operator, operands: &[&Type], result: &Type) -> Price {
        let whole_us = self.gpu.operator_us(operator, operands, result);
        let half_us =
            self.gpu.symmetric_us(operands, result).filter(|_| self.target.symmetric_kernel);
        let time_us = half_us.map_or(whole_us, |half_us| half_us.min(whole_us));
        Price { time_us: self.costs.time_us(operator, operands, time_us), ..Price::default() }
    }

    /// The price of an operator whose neighbours are not yet chosen.
    pub fn price_in_context(
        &self,
        operator: &Operator,
        operands: &[&Type],
        result: &Type,
    ) -> Price {
        let price = self.price(operator, operands, result);
        let share = if operator.op().is(Class::Pointwise) { FUSED_SHARE } else { 1.0 };
        let saved_us = self.epilogue_saving_us(operator, result);
        Price { time_us: (price.time_us * share - saved_us).max(0.0), ..price }
    }
}

/// A kernel of no particular operator, such as a packing copy, that moves `traffic` bytes.
pub(crate) fn kernel_us(cluster: &Cluster, traffic: f64) -> f64 {
    cluster.costs.default_us().unwrap_or_else(|| cluster.gpu.streaming_us(traffic))
}

/// The largest value that `size` has on any rank.
fn largest(size: &Int) -> f64 {
    match size {
        Int::Symbolic(polynomial) => polynomial.estimate(GUESSED_SIZE).max(0.0),
        _ => {
            size.values().and_then(|values| values.iter().max()).map_or(GUESSED_SIZE, |&n| n as f64)
        }
    }
}

fn elements(shape: &[Int]) -> f64 {
    shape.iter().map(largest).product()
}

/// The memory that a value takes on the rank where it is largest.
pub(crate) fn bytes(ty: &Type) -> f64 {
    match ty {
        Type::Tensor(tensor) => elements(&tensor.shape) * tensor.dtype.bytes() as f64,
        Type::Tuple(items) => items.iter().map(bytes).sum(),
        _ => 0.0,
    }
}
