//! The plan format and the CPU back end.
