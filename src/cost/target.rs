//! What can run a plan.

use crate::ir::{Class, Op, Operator};

/// The kernels, operators and process groups that exist where a plan will run.
///
/// No rewrite introduces what the target lacks, but what the input already has may stay. The default
/// has everything, which suits a plan that is only saved or read.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Target {
    /// Whether it has commsat's own collective kernels, which read the peers' memory.
    pub peer_kernels: bool,
    /// Whether it has commsat's kernel for symmetric products, on the GPUs that run it.
    pub symmetric_kernel: bool,
    /// Whether those kernels run as operators of a framework. A peer kernel's operand is then copied
    /// first, which never pays for an all_to_all, and only products with `mirror` leave its library.
    pub as_operators: bool,
    /// Whether it can call operators that commsat has no kernel for, such as custom operators.
    pub opaque_operators: bool,
    /// The ranks of each process group that exists, or `None` if any group can be created.
    pub process_groups: Option<Vec<Vec<usize>>>,
}

impl Default for Target {
    fn default() -> Self {
        Self {
            peer_kernels: true,
            as_operators: false,
            symmetric_kernel: true,
            opaque_operators: true,
            process_groups: None,
        }
    }
}

impl Target {
    /// PyTorch's operators and collectives, and commsat's kernels as operators beside them.
    pub fn pytorch() -> Self {
        Self { as_operators: true, ..Self::default() }
    }

    /// commsat's own runtime, on CPUs or GPUs.
    pub fn runtime() -> Self {
        Self { opaque_operators: false, ..Self::default() }
    }

    pub(crate) fn runs(&self, operator: &Operator) -> bool {
        let own = operator.op().is(Class::Collective).then(|| operator.group());
        let mut groups = operator.inner_collectives().map(|(.., group)| group).chain(own);
        let exists = |all: &Vec<_>| groups.all(|g| g.parts().iter().all(|part| all.contains(part)));
        let has_kernel = self.peer_kernels && !(self.as_operators && operator.op() == Op::AllToAll);
        (has_kernel || operator.shots() == 0)
            && (self.opaque_operators || operator.op() != Op::Call)
            && self.process_groups.as_ref().is_none_or(exists)
    }
}
