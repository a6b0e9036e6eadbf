//! Rewrites the collectives of multi-GPU tensor programs by checked rules.
