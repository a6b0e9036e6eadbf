//! The machines that plans are priced for. docs/optimizing.md says where the figures come from.

use crate::diagnostic::{Diagnostic, Result};

/// One way to move data: a message takes its latency plus its bytes over its bandwidth.
#[derive(Clone, Copy, Debug)]
pub(super) struct Channel {
    pub latency_us: f64,
    pub gb_per_s: f64,
}

impl Channel {
    pub fn time_us(self, bytes: f64) -> f64 {
        self.latency_us + bytes / (self.gb_per_s * 1e3)
    }
}

/// Like nodes, filled in rank order, with one network port for each GPU. Rates are sustained ones.
#[derive(Clone, Debug)]
pub(crate) struct Cluster {
    pub name: &'static str,
    pub(super) gpus_per_node: usize,
    pub(super) launch_us: f64,
    pub(super) memory_gb_per_s: f64,
    /// For 16-bit and narrower floats.
    pub(super) tensor_tflops: f64,
    /// For every other dtype. f32 products are true f32, not TF32.
    pub(super) scalar_tflops: f64,
    /// Within a node: NCCL has a protocol for small messages and one for large ones.
    pub(super) links: [Channel; 2],
    /// Within a node: an all_reduce that the switch does, counted in a ring's bytes.
    pub(super) switch_reduction: Option<Channel>,
    /// One port. Its latency is that of one hop.
    pub(super) network: Channel,
}

static PRESETS: [Cluster; 2] = [
    Cluster {
        name: "h100-sxm",
        gpus_per_node: 8,
        launch_us: 3.0,
        memory_gb_per_s: 3000.0,
        tensor_tflops: 700.0,
        scalar_tflops: 50.0,
        links: [
            Channel { latency_us: 16.0, gb_per_s: 150.0 },
            Channel { latency_us: 33.0, gb_per_s: 350.0 },
        ],
        switch_reduction: Some(Channel { latency_us: 75.0, gb_per_s: 475.0 }),
        network: Channel { latency_us: 8.0, gb_per_s: 45.0 },
    },
    Cluster {
        name: "a100-sxm",
        gpus_per_node: 8,
        launch_us: 3.0,
        memory_gb_per_s: 1750.0,
        tensor_tflops: 260.0,
        scalar_tflops: 18.0,
        links: [
            Channel { latency_us: 20.0, gb_per_s: 100.0 },
            Channel { latency_us: 45.0, gb_per_s: 230.0 },
        ],
        switch_reduction: None,
        network: Channel { latency_us: 8.0, gb_per_s: 22.5 },
    },
];

impl Cluster {
    pub fn preset(name: &str) -> Result<Self> {
        let names = PRESETS.iter().map(|preset| preset.name);
        PRESETS.iter().find(|preset| preset.name == name).cloned().ok_or_else(|| {
            let known = format!("the presets are {}", itertools::join(names.clone(), ", "));
            Diagnostic::error(format!("unknown cluster `{name}`"))
                .note(known)
                .suggest(name, names)
                .into()
        })
    }
}

impl Default for Cluster {
    fn default() -> Self {
        PRESETS[0].clone()
    }
}
