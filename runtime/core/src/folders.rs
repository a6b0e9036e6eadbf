//! Finds folders from environment variables. An empty variable counts as unset.

use std::env;
use std::path::PathBuf;

/// Where commsat keeps what is safe to delete.
pub fn cache() -> Option<PathBuf> {
    // The XDG specification says to ignore a relative path.
    let shared = named("XDG_CACHE_HOME").filter(|folder| folder.is_absolute());
    let shared = shared.or_else(|| Some(named("HOME")?.join(".cache")));
    named("COMMSAT_CACHE").or_else(|| Some(shared?.join("commsat")))
}

/// Where this machine keeps temporary files.
pub fn temporary() -> PathBuf {
    named("TMPDIR").unwrap_or_else(|| "/tmp".into())
}

/// The path in `variable`.
pub fn named(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}
