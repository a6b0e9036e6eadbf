//! What can go wrong while a plan runs.

/// Why a rank could not do its work.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The plan contradicts itself, or the plans of the other ranks.
    #[error("invalid plan: {0}")]
    Plan(String),
    /// The caller's tensors, settings or installation cannot be used.
    #[error("{0}")]
    Input(String),
    /// The work began and did not finish.
    #[error("{0}")]
    Failed(String),
    /// An error, with the rank on which it arose.
    #[error("rank {0}: {1}")]
    Rank(usize, Box<Error>),
}

impl Error {
    /// Attributes the error to `rank`, unless it came from another.
    pub fn on_rank(self, rank: usize) -> Self {
        match self {
            Self::Rank(..) => self,
            _ => Self::Rank(rank, Box::new(self)),
        }
    }

    /// Whether the caller's input or installation is at fault.
    pub fn is_bad_input(&self) -> bool {
        match self {
            Self::Input(_) => true,
            Self::Rank(_, cause) => cause.is_bad_input(),
            Self::Plan(_) | Self::Failed(_) => false,
        }
    }

    /// The error of a step that met an index outside a dimension of `size`.
    pub fn index_out_of_range(step: &str, index: i64, size: usize) -> Self {
        Self::Failed(format!("`{step}`: index {index} is out of range for a size of {size}"))
    }
}

/// The result of anything in the runtime.
pub type Result<T> = std::result::Result<T, Error>;
