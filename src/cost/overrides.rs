//! Costs that the user gives in place of the model's, in a table or through a trait.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::file::{self, DURATIONS, Microseconds};
use super::opaque::priced_as;
use super::{Cluster, largest};
use crate::diagnostic::{Result, Source};
use crate::ir::{Class, Cost, Op, Operator, Type};

const CLASSES: [(&str, Class); 4] = [
    ("collective", Class::Collective),
    ("pointwise", Class::Pointwise),
    ("reduction", Class::Reduction),
    ("lanewise", Class::Lanewise),
];

/// Prices operators in place of the built-in model.
///
/// It must give the same answer on every rank, or ranks that optimize apart may disagree and hang.
pub trait CostModel: Send + Sync {
    /// The microseconds that `operation` takes, or `None` to keep the prediction. A time that is
    /// negative or not finite counts as `None`.
    fn time_us(&self, operation: &Operation<'_>) -> Option<f64>;
}

/// One kernel or collective, as a [`CostModel`] sees it.
pub struct Operation<'a> {
    pub(super) operator: &'a Operator,
    pub(super) operands: &'a [&'a Type],
    pub(super) predicted_us: f64,
}

impl Operation<'_> {
    /// The operator's name in the `.graph` format, or the target of an opaque `call`.
    pub fn name(&self) -> &str {
        target(self.operator).unwrap_or(self.operator.op().name())
    }

    /// The shape of each operand, on the rank where it is largest.
    pub fn operand_shapes(&self) -> Vec<Vec<u64>> {
        let shape = |ty: &&Type| ty.shape().iter().map(|size| largest(size) as u64).collect();
        self.operands.iter().map(shape).collect()
    }

    /// The number of ranks that work together: 1 unless this is a collective.
    pub fn ranks(&self) -> usize {
        let own = self.operator.op().is(Class::Collective).then(|| self.operator.group());
        let groups = self.operator.inner_collectives().map(|(.., group)| group).chain(own);
        groups.map(|group| largest(group.size()) as usize).max().unwrap_or(1)
    }

    /// What the operation costs if it is not overridden.
    pub fn predicted_us(&self) -> f64 {
        self.predicted_us
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(transparent)]
pub(super) struct Overrides {
    table: BTreeMap<Key, Microseconds>,
    #[serde(skip)]
    model: Option<Arc<dyn CostModel>>,
}

/// An operator, a class, `default`, or `call:` and the target of an opaque operator.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(try_from = "String")]
struct Key(String);

impl TryFrom<String> for Key {
    type Error = String;

    fn try_from(key: String) -> Result<Self, String> {
        match Op::named(&key) {
            Some(op) if op.info().cost == Cost::Free => {
                Err(format!("`{key}` launches nothing to price"))
            }
            Some(_) => Ok(Self(key)),
            None if key == "default" || key.starts_with("call:") => Ok(Self(key)),
            None if CLASSES.iter().any(|(name, _)| *name == key) => Ok(Self(key)),
            None => Err(format!(
                "unknown operator `{key}`: expected an operator's name, `\"call:TARGET\"`, `{}` or \
                 `default`",
                CLASSES.map(|(name, _)| name).join("`, `")
            )),
        }
    }
}

impl std::borrow::Borrow<str> for Key {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl Overrides {
    pub fn is_empty(&self) -> bool {
        self.table.is_empty() && self.model.is_none()
    }

    pub fn time_us(&self, operator: &Operator, operands: &[&Type], predicted_us: f64) -> f64 {
        let declared = declared_us(operator);
        if self.is_empty() {
            return declared.unwrap_or(predicted_us);
        }
        let listed = target(operator).and_then(|target| self.get(&format!("call:{target}")));
        let inner = operator.inner_collectives().map(|(kind, ..)| self.of(priced_as(kind).op()));
        let general = inner.reduce(|a, b| Some(a? + b?)).unwrap_or_else(|| self.of(operator.op()));
        let predicted_us = listed.or(declared).or(general).unwrap_or(predicted_us);
        let operation = Operation { operator, operands, predicted_us };
        let given = self.model.as_ref().and_then(|model| model.time_us(&operation));
        given.filter(|time| DURATIONS.contains(time)).unwrap_or(predicted_us)
    }

    /// The most specific entry that covers `op`.
    pub fn of(&self, op: Op) -> Option<f64> {
        let plain = if op == Op::Addmm { Some(Op::Matmul.name()) } else { op.collective_kind() };
        let class = CLASSES.iter().find(|(_, class)| op.is(*class)).map(|(name, _)| *name);
        let keys = [Some(op.name()), plain, class].into_iter().flatten();
        keys.filter_map(|key| self.get(key)).next().or_else(|| self.default_us())
    }

    pub fn default_us(&self) -> Option<f64> {
        self.get("default")
    }

    fn get(&self, key: &str) -> Option<f64> {
        self.table.get(key).map(|time| time.0)
    }
}

impl fmt::Debug for Overrides {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.table.fmt(f)
    }
}

impl Cluster {
    /// Adds a TOML table of microseconds, such as `collective = 100`, `matmul = 5`, `default = 1`.
    pub fn with_overrides(mut self, source: &Arc<Source>) -> Result<Self> {
        self.costs.table.extend(file::parse::<Overrides>(source)?.table);
        Ok(self)
    }

    pub fn with_cost_model(mut self, model: Arc<dyn CostModel>) -> Self {
        self.costs.model = Some(model);
        self
    }
}

/// The time that a call's declaration gives it.
fn declared_us(operator: &Operator) -> Option<f64> {
    let price = (operator.op() == Op::Call).then(|| operator.price().to_real())??;
    price.values().reduce(f64::max).filter(|&time| time > 0.0 && time.is_finite())
}

fn target(operator: &Operator) -> Option<&str> {
    (operator.op() == Op::Call).then(|| operator.target())
}
