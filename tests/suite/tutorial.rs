//! Runs the examples of the README and the manual.

use std::fs;
use std::io::Read;
use std::path::Path;
use std::process::Command;

use itertools::Itertools;

use crate::support::{commsat_in, keep_current, root};

const FENCE: &str = "```";

/// A page cut at its fences: prose at the even indices, code at the odd ones.
fn pieces(page: &str) -> Vec<String> {
    fs::read_to_string(root().join(page)).unwrap().split(FENCE).map(str::to_owned).collect()
}

/// Whether a command line succeeds in `folder`, and what a terminal shows.
fn terminal(folder: &Path, line: &str) -> (bool, String) {
    let words = line.split(' ').collect_vec();
    let program = if words[0] == "commsat" { env!("CARGO_BIN_EXE_commsat") } else { words[0] };
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut child = Command::new(program)
        .args(&words[1..])
        .current_dir(folder)
        .env("COMMSAT_CACHE", folder.join("cache"))
        .stdout(writer.try_clone().unwrap())
        .stderr(writer)
        .spawn()
        .unwrap();
    let mut shown = String::new();
    reader.read_to_string(&mut shown).unwrap();
    (child.wait().unwrap().success(), shown)
}

#[test]
fn the_tutorial_shows_what_its_reader_will_see() {
    let (folder, mut page) = (tempfile::tempdir().unwrap(), pieces("docs/tutorial.md"));
    let (folder, mut failed) = (folder.path(), vec![]);
    for block in page.iter_mut().skip(1).step_by(2) {
        let (info, code) = block.split_once('\n').unwrap();
        if let Some((_, name)) = info.split_once(" file=") {
            fs::write(folder.join(name), code).unwrap();
        } else if let Some((_, name)) = info.split_once(" append=") {
            let start = fs::read_to_string(folder.join(name)).unwrap();
            fs::write(folder.join(name), format!("{start}\n{code}")).unwrap();
        } else {
            assert_eq!(info, "console");
            let session = code.lines().filter_map(|line| line.strip_prefix("$ ")).map(|line| {
                let (succeeded, shown) = terminal(folder, line);
                failed.extend((!succeeded).then(|| line.to_owned()));
                format!("$ {line}\n{shown}")
            });
            *block = format!("{info}\n{}", session.format(""));
        }
    }

    // The story must hold, whatever the figures come to.
    let page = page.join(FENCE);
    assert_eq!(failed, ["commsat rules check flags.rules"; 2], "{page}");
    let proved = "halo::slice_of_permute ... proved";
    for told in ["The plan needs no rule", "nan", "rules used: compare_first (1)", proved] {
        assert!(page.contains(told), "the tutorial relies on `{told}`\n{page}");
    }
    keep_current("docs/tutorial.md", &page);
    let snapshots =
        ["one_cutoff", "a_cutoff_on_each_rank"].map(|test| format!("snapshots/flags/{test}.snap"));
    let written = ["evict.graph", "flags.rules", "halo.graph"];
    for name in snapshots.iter().map(String::as_str).chain(written) {
        let text = fs::read_to_string(folder.join(name)).unwrap();
        keep_current(&format!("examples/tutorial/{name}"), &text);
    }
}

#[test]
fn the_examples_of_the_language_reference_are_sound_and_tidy() {
    let page = pieces("docs/language.md");
    let mut blocks = page.iter().skip(1).step_by(2).map(|block| block.split_once('\n').unwrap());
    assert!(blocks.len() > 10);
    while let Some((info, code)) = blocks.next() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("example.rules"), code).unwrap();
        let rules =
            |words: &[&str]| commsat_in(folder.path(), [&["rules"], words, &["."]].concat());
        rules(&["fmt", "--check"]).succeeded();
        if info == "rules,refused" {
            let (messages, (_, shown)) = (rules(&["check"]).failed(2), blocks.next().unwrap());
            assert!(messages.starts_with(shown), "{messages}");
            continue;
        }
        assert_eq!(info, "rules");
        let checked = rules(&["check"]);
        assert_eq!((checked.status, &*checked.stderr), (0, ""), "{code}");
        if code.contains("\ntest ") {
            rules(&["test", "--bless"]).succeeded();
        }
    }
}

#[test]
fn the_readme_shows_what_its_example_prints() {
    let mut page = pieces("README.md");
    let shown = page.iter_mut().find(|block| block.starts_with("text\n")).unwrap();
    *shown = format!("text\n{}", commsat_in(&root(), ["optimize", "examples/muon"]).succeeded());
    assert!(shown.contains("gram_gathered"), "{shown}");
    keep_current("README.md", &page.join(FENCE));
}

#[test]
fn the_example_of_the_graph_format_is_a_graph() {
    let (folder, page) = (tempfile::tempdir().unwrap(), pieces("docs/graphs.md"));
    fs::write(folder.path().join("example"), page[1].strip_prefix("graph\n").unwrap()).unwrap();
    assert!(
        commsat_in(folder.path(), ["show", "example"]).succeeded().contains("whole: bf16[61, 8]")
    );
}
