//! `commsat rules test`.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use similar::TextDiff;

use crate::api::files::{self, Staged};
use crate::cli::{Failure, Outcome};
use crate::diagnostic::{Diagnostic, Error, Result};
use crate::optimize::run_test;

const SNAPSHOTS: &str = "snapshots";

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// Rule files, or folders of them
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Accept the plans as they are now: write their snapshots, and remove those of no test
    #[arg(long)]
    bless: bool,
    /// Keep snapshots in this folder, and not in `snapshots` beside each rule file
    #[arg(long, value_name = "DIR")]
    snapshots: Option<PathBuf>,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    let set = super::load(&arguments.paths, false)?;
    let (mut results, mut malformed) = (vec![], vec![]);
    for &index in &set.given {
        let (pack, rules) = (&set.packs[index], set.closure(index));
        let (tested, errors): (Vec<_>, Vec<_>) =
            pack.tests.iter().map(|test| run_test(&rules, test)).partition_result();
        malformed.extend(errors.into_iter().flat_map(|error| error.0));
        results.push((pack, tested));
    }
    if !malformed.is_empty() {
        return Err(Error(malformed).into());
    }

    let (mut problems, mut verdicts) = (vec![], vec![]);
    for (pack, tested) in results {
        let beside = || Path::new(&pack.source.name).with_file_name(SNAPSHOTS);
        let folder = arguments.snapshots.clone().unwrap_or_else(beside).join(&pack.name);
        for (test, mut result) in pack.tests.iter().zip(tested) {
            let path = folder.join(format!("{}.snap", test.name));
            let change = difference(&path, &result.snapshot)?;
            let verdict = match change {
                _ if !result.failures.is_empty() => "FAILED",
                None => "ok",
                Some(_) if arguments.bless => {
                    bless(&path, &pack.name, &result.snapshot).map(|()| "blessed")?
                }
                Some(change) => {
                    result.failures.push(change.at(&pack.source, test.span.clone()));
                    "FAILED"
                }
            };
            files::print(&format!("test {}::{} ... {verdict}\n", pack.name, test.name))?;
            problems.extend(result.failures);
            verdicts.push(verdict);
        }
        let tests = pack.tests.iter().map(|test| &test.name).collect_vec();
        problems.extend(clear_stale(&folder, &tests, arguments.bless)?);
    }
    let failed = verdicts.iter().filter(|&&verdict| verdict == "FAILED").count();
    files::print(&format!("{} passed, {failed} failed\n", verdicts.len() - failed))?;
    if verdicts.is_empty() {
        problems.push(Diagnostic::error("these files have no `test`"));
    }
    if problems.is_empty() { Ok(()) } else { Err(Failure::Check(Error(problems))) }
}

/// Gives the pack at `path` these snapshots, each after the name of its test. If it `replaces` an
/// older pack, the snapshots of that one go.
pub(super) fn write_snapshots(
    path: &Path,
    snapshots: &[(String, String)],
    replaces: bool,
) -> Result<()> {
    let pack = path.file_stem().unwrap_or_default().to_string_lossy();
    let folder = path.with_file_name(SNAPSHOTS).join(&*pack);
    for (test, snapshot) in snapshots {
        bless(&folder.join(format!("{test}.snap")), &pack, snapshot)?;
    }
    clear_stale(&folder, &snapshots.iter().map(|(test, _)| test).collect_vec(), replaces).map(drop)
}

/// How `snapshot` differs from the one at `path`, if it does.
fn difference(path: &Path, snapshot: &str) -> Result<Option<Diagnostic>> {
    let (message, stored) = match fs::read_to_string(path) {
        Ok(text) => {
            (format!("the plan differs from {}", path.display()), text.replace("\r\n", "\n"))
        }
        Err(why) if why.kind() == ErrorKind::NotFound => {
            (format!("there is no snapshot {} yet", path.display()), String::new())
        }
        Err(why) => return Err(files::failed("read", path, &why)),
    };
    let stored = stored.split_once("\n---\n").map_or(stored.as_str(), |(_, body)| body);
    Ok((stored.trim_end() != snapshot.trim_end()).then(|| {
        let diff = TextDiff::from_lines(stored, snapshot);
        let diff = diff.unified_diff().header("snapshot", "now").to_string();
        let help = "if the plan is right, run again with `--bless`";
        Diagnostic::error(message).note(diff.trim_end()).help(help)
    }))
}

/// Writes a snapshot in insta's format, so that a Rust project can review it with insta too.
fn bless(path: &Path, pack: &str, snapshot: &str) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).map_err(|why| files::failed("create", folder, &why))?;
    let mut staged = Staged::default();
    staged.add(path, format!("---\nsource: {pack}.rules\n---\n{snapshot}").as_bytes())?;
    staged.commit()
}

/// Removes the snapshots that belong to no test, or else objects to them.
fn clear_stale(folder: &Path, tests: &[&String], may_remove: bool) -> Result<Vec<Diagnostic>> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_stale = |path: &PathBuf| {
        path.extension() == Some("snap".as_ref())
            && tests.iter().all(|test| path.file_stem() != Some(test.as_ref()))
    };
    let mut problems = vec![];
    for path in paths.filter(is_stale).sorted() {
        if may_remove {
            fs::remove_file(&path).map_err(|why| files::failed("remove", &path, &why))?;
        } else {
            let error = Diagnostic::error(format!("{} belongs to no test", path.display()));
            problems.push(error.help("`--bless` removes it"));
        }
    }
    Ok(problems)
}
