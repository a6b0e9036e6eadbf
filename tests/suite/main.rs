//! The tests that drive commsat as its users do, a module for each area.

mod costs;
mod direct;
mod explain;
mod field;
mod files;
mod gpu;
mod graphs;
mod guesses;
mod import;
mod jobs;
mod language;
mod launch;
mod layers;
mod libraries;
mod logs;
mod lsp;
mod models;
mod optimize;
mod pictures;
mod rule_tests;
mod run;
mod schedule;
mod soundness;
mod support;
mod symm_mem;
mod tutorial;
