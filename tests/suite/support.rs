//! Runs the binary and checks snapshots.

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    /// The standard output of a command that must have succeeded.
    #[track_caller]
    pub fn succeeded(self) -> String {
        assert_eq!(self.status, 0, "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    /// The standard error of a command that must have ended with `status`.
    #[track_caller]
    pub fn failed(self, status: i32) -> String {
        assert_eq!(self.status, status, "{}{}", self.stdout, self.stderr);
        self.stderr
    }
}

pub fn root() -> PathBuf {
    env!("CARGO_MANIFEST_DIR").into()
}

/// Runs commsat in `folder`, with an empty cache.
pub fn commsat_in<S: AsRef<OsStr>>(folder: &Path, arguments: impl IntoIterator<Item = S>) -> Ran {
    commsat_cached(folder, tempfile::tempdir().unwrap().path(), arguments)
}

pub fn commsat_cached<S: AsRef<OsStr>>(
    folder: &Path,
    cache: &Path,
    arguments: impl IntoIterator<Item = S>,
) -> Ran {
    let mut command = Command::new(env!("CARGO_BIN_EXE_commsat"));
    command.env("COMMSAT_CACHE", cache);
    let output = command.args(arguments).current_dir(folder).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran {
        status: output.status.code().unwrap(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

/// Runs commsat in the repository's root.
pub fn commsat<S: AsRef<OsStr>>(arguments: impl IntoIterator<Item = S>) -> Ran {
    commsat_in(&root(), arguments)
}

/// The files in `folder` of the repository, in order, as paths from its root.
pub fn cases(folder: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(root().join(folder)).unwrap();
    let mut paths: Vec<_> =
        entries.map(|entry| Path::new(folder).join(entry.unwrap().file_name())).collect();
    paths.sort();
    assert!(!paths.is_empty(), "{folder} is empty");
    paths
}

/// Says that the running test is skipped, and why. Unlike `eprintln!`, this is not captured.
#[expect(clippy::explicit_write)]
pub fn skipped(why: &str) {
    let test = std::thread::current();
    writeln!(std::io::stderr(), "skipped {}: {why}", test.name().unwrap()).unwrap();
}

pub fn stem(path: &Path) -> &str {
    path.file_stem().unwrap().to_str().unwrap()
}

/// Compares `text` with `snapshots/<folder>/<name>.snap`.
pub fn snapshot(folder: &str, name: &str, text: &str) {
    insta::with_settings!({
        snapshot_path => root().join("snapshots").join(folder),
        prepend_module_to_snapshot => false,
        omit_expression => true,
    }, { insta::assert_snapshot!(name, text) });
}

/// Compares a generated file of the repository with `text`, or rewrites it when insta would.
#[track_caller]
pub fn keep_current(path: &str, text: &str) {
    if std::env::var("INSTA_UPDATE").is_ok_and(|update| update == "always") {
        std::fs::write(root().join(path), text).unwrap();
    }
    let stored = std::fs::read_to_string(root().join(path)).unwrap();
    let diff = similar::TextDiff::from_lines(stored.as_str(), text).unified_diff().to_string();
    assert!(diff.is_empty(), "{path} is out of date; INSTA_UPDATE=always rewrites it\n{diff}");
}
