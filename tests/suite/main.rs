//! The tests that drive commsat as its users do, a module for each area.

mod graphs;
mod support;
