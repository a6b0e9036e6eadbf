//! The machines that plans are priced for, field for field as their TOML files give them.
//! docs/costs.md says where the presets' figures come from.

use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};

use super::Target;
use super::curve::Curve;
use super::file::{self, count, duration, optional_duration, rate, share};
use super::overrides::Overrides;
use crate::diagnostic::{Diagnostic, Result, Source};

const VERSION: u32 = 1;

/// The first is the default.
static PRESETS: LazyLock<[Cluster; 5]> = LazyLock::new(|| {
    [
        include_str!("../../clusters/h100-sxm.toml"),
        include_str!("../../clusters/a100-sxm.toml"),
        include_str!("../../clusters/h200-sxm.toml"),
        include_str!("../../clusters/b200-sxm.toml"),
        include_str!("../../clusters/a100-pcie.toml"),
    ]
    .map(|text| Cluster::parse(&Source::new("a preset", text)).expect("the tests load each preset"))
});

/// Like nodes, filled in rank order. Rates are sustained ones, in one direction, for one GPU.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Cluster {
    pub(super) version: u32,
    pub name: String,
    #[serde(deserialize_with = "count")]
    pub gpus_per_node: usize,
    /// The share of a collective's time that is lost to the compute that runs beside it.
    #[serde(default, deserialize_with = "share")]
    pub interference: f64,
    #[serde(default, skip_serializing_if = "Library::is_nccl")]
    pub(super) library: Library,
    /// What a collective takes before its first hop.
    pub(super) start_us: ByProtocol,
    pub(super) gpu: Gpu,
    /// Within a node: NVLink or PCIe.
    pub(super) link: Link,
    pub(super) switch: Option<Switch>,
    /// Between nodes.
    pub(super) network: Link,
    #[serde(default, skip_serializing_if = "Overrides::is_empty")]
    pub(super) costs: Overrides,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) measured: Vec<Curve>,
    /// What will run plans on these machines. A cluster file does not say.
    #[serde(skip)]
    pub target: Target,
}

/// What runs the collectives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Library {
    #[default]
    Nccl,
    Gloo,
}

impl Library {
    fn is_nccl(&self) -> bool {
        *self == Self::Nccl
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Gpu {
    /// Streaming multiprocessors.
    #[serde(deserialize_with = "count")]
    pub processors: usize,
    #[serde(deserialize_with = "duration")]
    pub launch_us: f64,
    /// What a product takes beyond its launch, however small it is.
    #[serde(deserialize_with = "duration")]
    pub matmul_start_us: f64,
    #[serde(deserialize_with = "rate")]
    pub memory_gb_per_s: f64,
    /// For 16-bit and narrower floats.
    #[serde(deserialize_with = "rate")]
    pub tensor_tflops: f64,
    /// For every other dtype.
    #[serde(deserialize_with = "rate")]
    pub scalar_tflops: f64,
    /// Whether f32 products run on the tensor cores, at half their rate.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tf32: bool,
    /// Whether it runs commsat's kernel for symmetric products, as Hopper does.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub symmetric_kernel: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Link {
    #[serde(deserialize_with = "rate")]
    pub gb_per_s: f64,
    /// The most that LL carries, however many ports it has.
    #[serde(deserialize_with = "rate")]
    pub ll_gb_per_s: f64,
    /// What it takes to post one message.
    #[serde(deserialize_with = "duration")]
    pub message_us: f64,
    pub ring_hop_us: ByProtocol,
    pub tree_hop_us: ByProtocol,
}

/// An NVSwitch that can reduce (NVLS).
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Switch {
    #[serde(deserialize_with = "rate")]
    pub gb_per_s: f64,
    #[serde(deserialize_with = "duration")]
    pub latency_us: f64,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ByProtocol {
    #[serde(deserialize_with = "duration")]
    pub ll: f64,
    /// Absent where the hardware does not keep 128-byte stores whole.
    #[serde(default, deserialize_with = "optional_duration")]
    pub ll128: Option<f64>,
    #[serde(deserialize_with = "duration")]
    pub simple: f64,
}

impl Cluster {
    /// Whether the library's own algorithms are hard to beat on this many ranks, as NCCL's are
    /// within one node.
    pub fn routes_well(&self, world_size: usize) -> bool {
        world_size <= self.gpus_per_node && self.library.is_nccl()
    }

    pub fn presets() -> &'static [Self] {
        &*PRESETS
    }

    pub fn preset(name: &str) -> Result<Self> {
        let names = PRESETS.iter().map(|preset| preset.name.as_str());
        PRESETS.iter().find(|preset| preset.name == name).cloned().ok_or_else(|| {
            let known = itertools::join(names.clone(), ", ");
            Diagnostic::error(format!("unknown cluster `{name}`"))
                .note(format!("give a TOML file, or one of the presets {known}"))
                .suggest(name, names)
                .into()
        })
    }

    pub fn parse(source: &Arc<Source>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: toml::Spanned<u32>,
        }
        // The version comes first, since it explains any field that is unknown here.
        let Versioned { version } = file::parse(source)?;
        if *version.get_ref() != VERSION {
            let message = format!("this commsat reads cluster files of version {VERSION} only");
            return Err(Diagnostic::error(message).at(source, version.span()).into());
        }
        file::parse(source)
    }

    /// The machines of `other`, with this cluster's overrides and target.
    pub fn with_machines_of(&self, other: Self) -> Self {
        Self { costs: self.costs.clone(), target: self.target.clone(), ..other }
    }

    /// Whether a plan must say which products use the kernel for symmetric ones.
    pub fn needs_mirror_marks(&self) -> bool {
        self.gpu.symmetric_kernel && self.target.symmetric_kernel && self.target.as_operators
    }

    pub fn allow_tf32(&mut self) {
        self.gpu.tf32 = true;
    }

    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("a cluster holds only what TOML can say")
    }
}

impl Default for Cluster {
    fn default() -> Self {
        PRESETS[0].clone()
    }
}
