//! The tests that drive commsat as its users do, a module for each area.

mod gpu;
mod graphs;
mod import;
mod jobs;
mod run;
mod support;
