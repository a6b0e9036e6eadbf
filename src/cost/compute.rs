//! A roofline: a kernel takes its launch, and the longer of its arithmetic and its memory traffic.
//! Knows nothing of which kernels are fused.

use super::cluster::Gpu;
use super::{attention, bytes, elements, largest};
use crate::ir::{Cost, DType, Int, Operator, Type};

/// How the kernels for one kind of arithmetic unit cut up a product.
struct Tiling {
    /// The two sides of each tile, and the share of the peak rate that it sustains. A small tile
    /// loads more for each multiplication.
    tiles: &'static [(f64, f64, f64)],
    /// Starting and storing a tile takes as long as this much more of the contraction.
    overhead: f64,
    /// When tiles are too few to fill the GPU, the contraction is split into runs of at least this.
    shortest_split: f64,
}

const TENSOR_CORES: Tiling = Tiling {
    tiles: &[
        (256., 128., 1.0),
        (192., 128., 0.95),
        (128., 128., 0.85),
        (128., 64., 0.65),
        (64., 64., 0.45),
    ],
    overhead: 64.0,
    shortest_split: 512.0,
};

const SCALAR_CORES: Tiling = Tiling {
    tiles: &[(128., 128., 1.0), (128., 64., 0.9), (64., 64., 0.75), (32., 32., 0.45)],
    overhead: 16.0,
    shortest_split: 128.0,
};

/// The share of the peak rate that fused attention sustains, with a softmax between its products.
const ATTENTION_EFFICIENCY: f64 = 0.5;

/// The side of the tile that two processors compute in the kernel for symmetric products.
const SYMMETRIC_TILE: f64 = 256.0;
/// What a tile on the diagonal costs, beside one below it.
const DIAGONAL_SHARE: f64 = 2.0 / 3.0;
/// What it costs to even out the last wave by splitting its tiles, and to add up their parts.
const SPLIT_US: f64 = 9.0;

/// `batch` products of an `m` × `k` by a `k` × `n` matrix.
#[derive(Clone, Copy)]
struct Product {
    dtype: DType,
    batch: f64,
    m: f64,
    n: f64,
    k: f64,
}

impl Product {
    fn of(left: &Type, right: &Type, result: &Type) -> Option<Self> {
        let ([.., m, k], [stack @ .., _, n]) = (left.shape(), right.shape()) else { return None };
        let (m, n, k) = (largest(m), largest(n), largest(k));
        let rows = elements(result.shape()) / n.max(1.0);
        // Matrices that share their right factor are multiplied as one tall matrix.
        let m = if elements(stack) == 1.0 { rows } else { m };
        Some(Self { dtype: left.tensor()?.dtype, batch: rows / m.max(1.0), m, n, k })
    }
}

impl Gpu {
    pub fn operator_us(&self, operator: &Operator, operands: &[&Type], result: &Type) -> f64 {
        let cost = operator.op().info().cost;
        let read = match cost {
            Cost::Gather => bytes(result) + bytes(operands[1]),
            _ => operands.iter().map(|ty| bytes(ty)).sum(),
        };
        let traffic = read + bytes(result);
        let computing = match (cost, operands) {
            (Cost::Gemm, [.., left, right]) => {
                Product::of(left, right, result).map(|product| self.product_us(product, traffic))
            }
            (Cost::Attention | Cost::Opaque, _) => {
                attention::flops(operator, operands).map(|(flops, dtype)| {
                    let rate = self.flops_per_us(dtype) * ATTENTION_EFFICIENCY;
                    self.launch_us + self.memory_us(traffic).max(flops / rate)
                })
            }
            _ => None,
        };
        computing.unwrap_or_else(|| self.streaming_us(traffic))
    }

    /// A kernel that reads and writes `traffic` bytes and computes little.
    pub fn streaming_us(&self, traffic: f64) -> f64 {
        self.launch_us + self.memory_us(traffic)
    }

    /// The time of the kernel that computes one triangle, if this GPU has it for such factors.
    pub fn symmetric_us(&self, operands: &[&Type], result: &Type) -> Option<f64> {
        let [.., left, right] = operands else { return None };
        let Product { dtype, batch, m, k, .. } = Product::of(left, right, result)?;
        let is_static = left.shape().iter().all(Int::is_static);
        if !(self.symmetric_kernel && is_static && matches!(dtype, DType::BF16 | DType::F16)) {
            return None;
        }
        let (rows, pairs) = ((m / SYMMETRIC_TILE).ceil(), self.processors as f64 / 2.0);
        let waves = batch * rows * ((rows - 1.0) / 2.0 + DIAGONAL_SHARE) / pairs;
        let flops = 2.0 * SYMMETRIC_TILE * SYMMETRIC_TILE * (k + TENSOR_CORES.overhead);
        let wave_us = flops * pairs / self.flops_per_us(dtype);
        let arithmetic = (waves.ceil() * wave_us).min(waves * wave_us + SPLIT_US);
        let traffic = bytes(left) + bytes(result);
        Some(self.launch_us + self.matmul_start_us + arithmetic.max(self.memory_us(traffic)))
    }

    fn product_us(&self, product: Product, traffic: f64) -> f64 {
        let Product { dtype, batch, m, n, k } = product;
        let tiling = if self.tensor_share(dtype).is_some() { TENSOR_CORES } else { SCALAR_CORES };
        let processors = self.processors as f64;
        // Each processor takes one tile at a time, so a last wave that is not full costs a full one.
        let tiled_us = |rows: f64, columns: f64, efficiency: f64| {
            let tiles = batch * (m / rows).ceil() * (n / columns).ceil();
            let splits = (processors / tiles).min(k / tiling.shortest_split).floor().max(1.0);
            let waves = (tiles * splits / processors).ceil();
            let flops = 2.0 * rows * columns * (k / splits + tiling.overhead);
            waves * flops * processors / (self.flops_per_us(dtype) * efficiency)
        };
        let choices = tiling.tiles.iter().map(|&(long, short, efficiency)| {
            tiled_us(long, short, efficiency).min(tiled_us(short, long, efficiency))
        });
        let arithmetic = choices.fold(f64::INFINITY, f64::min);
        self.launch_us + self.matmul_start_us + arithmetic.max(self.memory_us(traffic))
    }

    fn memory_us(&self, traffic: f64) -> f64 {
        traffic / (self.memory_gb_per_s * 1e3)
    }

    fn flops_per_us(&self, dtype: DType) -> f64 {
        let on_tensor_cores = self.tensor_share(dtype).map(|share| share * self.tensor_tflops);
        1e6 * on_tensor_cores.unwrap_or(self.scalar_tflops)
    }

    /// The share of the tensor cores' rate that products of `dtype` get, if they run there.
    fn tensor_share(&self, dtype: DType) -> Option<f64> {
        let is_narrow = dtype.is_float() && dtype.bytes() <= 2;
        is_narrow.then_some(1.0).or((self.tf32 && dtype == DType::F32).then_some(0.5))
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::cost::{Cluster, fit};
    use crate::ir::{Attr, Op, TensorType};

    struct Timed {
        operator: Operator,
        operands: Vec<Type>,
        result: Type,
        time_us: f64,
    }

    impl Timed {
        fn parse(line: &str) -> Self {
            let (kernel, dtype, batch, m, n, k, time) = line.split(',').collect_tuple().unwrap();
            let ty = |sizes: &[&str]| {
                let shape = sizes.iter().map(|size| Int::Const(size.parse().unwrap()));
                Type::from(TensorType::new(DType::named(dtype).unwrap(), shape))
            };
            let (operands, attrs) = match kernel {
                "matmul" => (vec![ty(&[batch, m, k]), ty(&[batch, k, n])], vec![]),
                "add" => (vec![ty(&[m, n]); 2], vec![]),
                "sum" => (vec![ty(&[m, n])], vec![("dims", Attr::list([1i64]))]),
                _ => (vec![ty(&[m, n])], vec![]),
            };
            let op = Op::named(kernel).unwrap();
            let (operator, result) =
                Operator::new(op, &attrs, &operands.iter().collect_vec()).unwrap();
            Self { operator, operands, result, time_us: time.parse().unwrap() }
        }

        fn ratio(&self, gpu: Gpu) -> f64 {
            let operands = self.operands.iter().collect_vec();
            gpu.operator_us(&self.operator, &operands, &self.result) / self.time_us
        }
    }

    #[test]
    fn the_h100_is_fitted_to_half_of_its_measurements_and_predicts_the_others() {
        let lines = include_str!("../../benches/kernel_times_h100.csv").lines().skip(2);
        let (fitted, held_out): (Vec<_>, Vec<_>) = lines.map(Timed::parse).tuples().unzip();
        let gpu = |[launch, start, memory, tensor, scalar]: [f64; 5]| Gpu {
            processors: 132,
            launch_us: launch,
            matmul_start_us: start,
            memory_gb_per_s: 3350.0 * memory,
            tensor_tflops: 989.0 * tensor,
            scalar_tflops: 67.0 * scalar,
            tf32: false,
            symmetric_kernel: true,
        };
        let ratios = |factors| fitted.iter().map(|row| row.ratio(gpu(factors))).collect();
        let (fit, preset) = (gpu(fit::factors(ratios)), Cluster::default().gpu);
        let is_the_fit = |row: &Timed| (row.ratio(preset) / row.ratio(fit) - 1.0).abs() < 0.01;
        assert!(fitted.iter().all(is_the_fit), "the preset should be {fit:?}");

        let error = |wanted: &dyn Fn(&Timed) -> bool| {
            let rows = held_out.iter().filter(|row| wanted(row));
            let median = fit::median(rows.map(|row| (row.ratio(preset) - 1.0).abs()));
            format!("{:.1}%", 100.0 * median.unwrap())
        };
        let product_of = |row: &Timed| {
            (row.operator.op() == Op::Matmul).then(|| row.result.tensor().unwrap().dtype)
        };
        let kinds = [Some(DType::BF16), Some(DType::F32), None];
        // The figures of docs/costs.md.
        let errors = (error(&|_| true), kinds.map(|kind| error(&|row| product_of(row) == kind)));
        assert_eq!(format!("{}; {}", errors.0, errors.1.join(", ")), "6.9%; 5.8%, 7.6%, 8.0%");
    }
}
