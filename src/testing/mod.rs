//! Fuzzers and property tests, which span several parts of the crate.

mod attention;
mod chunked_graphs;
mod fuzz_prices;
mod fuzz_proofs;
mod fuzz_readers;
mod fuzz_rules;
pub(crate) mod mutants;
mod random_graphs;
