//! Writes a plan as a program for another system.

pub(crate) mod torch;
