//! Results as tables, JSON and pictures. Returns strings, and knows nothing of how they were reached.

mod discovery;
mod dot;
mod explanation;
mod page;
mod reference;
mod residuals;
mod summary;
mod table;
mod trace;
mod verdicts;

pub(crate) use discovery::{discovery, gain};
pub(crate) use dot::dot;
pub(crate) use explanation::{explanation, stays};
pub(crate) use page::html;
pub(crate) use reference::{catalogue, reference};
pub(crate) use residuals::residuals;
pub(crate) use summary::{forgone, json, summary};
pub(crate) use table::table;
pub(crate) use trace::trace;
pub(crate) use verdicts::{check_json, check_text, verdict_in_full};
