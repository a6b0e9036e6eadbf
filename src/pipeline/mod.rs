//! The entry points: chains the stages and returns plain results. Opens no file and prints nothing.

mod execute;

pub(crate) use execute::Executable;
