//! Why a rule has no proof.

use std::fmt;

use itertools::Itertools;

use super::term::Fault;

/// What stopped a proof. It is shown as the end of a sentence, such as "not proved: ...".
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Obstacle {
    /// The rule has this, to which the prover gives no meaning.
    Unsupported(String),
    /// No proof was found in the `case` with these marks, where the `lawless` operators occur.
    Unequal {
        case: Vec<String>,
        lawless: Vec<String>,
    },
    /// An index of this operator, on the right side, may be out of range.
    Index(&'static str),
    /// The rule drops a value that may be undefined, or multiplies it by 0.
    Undefined,
    /// The guards and the types leave no case, or only one of empty tensors.
    NeverApplies,
    TooLarge,
}

impl From<Fault> for Obstacle {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::TooLarge => Self::TooLarge,
            Fault::DroppedPartial => Self::Undefined,
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unsupported(what) => write!(f, "the prover does not cover {what}"),
            Self::Unequal { case, lawless } => {
                f.write_str("the prover could not show the sides equal")?;
                if !case.is_empty() {
                    write!(f, " where {}", case.iter().format(" and "))?;
                }
                if !lawless.is_empty() {
                    write!(f, ", and knows no laws of {}", lawless.iter().format(" or "))?;
                }
                Ok(())
            }
            Self::Index(op) => {
                write!(f, "the prover could not show that the new `{op}` has its indices in range")
            }
            Self::Undefined => f.write_str("a term that may be undefined cancels"),
            Self::NeverApplies => f.write_str("the rule applies to no tensor that has elements"),
            Self::TooLarge => f.write_str("the proof needs more steps than the prover takes"),
        }
    }
}
