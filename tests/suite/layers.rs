//! The parts of the crate use only what docs/architecture.md allows them.

use std::fs;
use std::path::{Path, PathBuf};

use itertools::Itertools;

use crate::support::{root, stem};

/// A part may use one of these crates only if its row lists it.
const CRATES: [&str; 4] = ["clap", "commsat_cuda", "commsat_runtime", "egg"];
const MAY_DO_IO: [&str; 5] = ["api", "cli", "execute", "lsp", "testing"];

/// Each source file under `folder`, without its unit tests.
fn sources(folder: &Path) -> Vec<(PathBuf, String)> {
    let index = fs::read_to_string(folder.join("mod.rs")).unwrap_or_default();
    let is_test = |path: &PathBuf| index.contains(&format!("#[cfg(test)]\nmod {};", stem(path)));
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let read = |path: PathBuf| {
        if path.is_dir() {
            return sources(&path);
        }
        let text = fs::read_to_string(&path).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned();
        vec![(path, code)]
    };
    paths.filter(|path| !is_test(path)).flat_map(read).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

#[test]
fn imports_follow_the_table() {
    let page = fs::read_to_string(root().join("docs/architecture.md")).unwrap();
    let rows = page
        .lines()
        .filter(|line| line.starts_with("| `"))
        .map(|line| line.split('|').collect_vec());
    let table = rows
        .map(|cells| (words(cells[1]).next().unwrap(), words(cells[3]).collect_vec()))
        .collect_vec();
    let folders = fs::read_dir(root().join("src"))
        .unwrap()
        .filter(|entry| entry.as_ref().unwrap().path().is_dir());
    assert_eq!(folders.count(), table.len());

    let mut breaches = vec![];
    for (part, allowed) in &table {
        for (path, code) in sources(&root().join("src").join(part)) {
            let paths =
                code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
                    Some(list) => words(list.split('}').next().unwrap()).collect_vec(),
                    None => words(rest).take(1).collect(),
                });
            let parts = paths.filter(|used| table.iter().any(|(other, _)| other == used));
            let crates = CRATES.into_iter().filter(|name| {
                code.contains(&format!("{name}::")) || code.contains(&format!("use {name}"))
            });
            let mut used = parts.chain(crates).collect_vec();
            used.retain(|used| {
                ![part, "ir", "diagnostic"].contains(used) && !allowed.contains(used)
            });
            let does_io = |name: &&str| !MAY_DO_IO.contains(part) && code.contains(name);
            used.extend(["std::fs", "println!"].into_iter().filter(does_io));
            breaches.extend(used.iter().map(|used| format!("{} uses {used}", path.display())));
        }
    }
    assert_eq!(breaches, Vec::<String>::new());
}
