//! Files as people save them, files that are too large, and writes that fail.

use std::fs;
use std::io::{Cursor, Write};
use std::process::{Command, Stdio};

use flate2::{Compression, write::GzEncoder};
use itertools::Itertools;
use tempfile::TempDir;

use crate::import::{dump, own_chunk, show_files, snapshot_errors};
use crate::logs::unzipped;
use crate::support::{commsat, commsat_in, root};

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(vec![], Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn saved(text: &str) -> Vec<Vec<u8>> {
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let texts = [
        marked.clone(),
        text.replace('\n', "\r"),
        text.trim_end().to_owned(),
        text.replace("    ", "\t"),
        text.lines()
            .map(|line| format!("\x1b[2m{}\x1b[0m \n", line.replace('(', "\x1b[33m(")))
            .join(""),
        format!("Hi, here's the file = ours:\n\n```python\n{text}\n```\n\nThanks, José\n"),
    ];
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
    let encoded = [
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        gzip(marked.as_bytes()),
    ];
    texts.into_iter().map(String::into_bytes).chain(encoded).collect()
}

#[test]
fn every_kind_of_file_reads_the_same_however_it_is_saved() {
    let folder = TempDir::new().unwrap();
    let read = |path| fs::read_to_string(root().join(path)).unwrap();
    fs::write(folder.path().join("rank 0"), own_chunk("0", 2, 0)).unwrap();
    let kinds = [
        (own_chunk("0", 2, 0), "show --world-size 2"),
        (unzipped("logged_opaque/log/rank1.log.gz"), "show --world-size 2"),
        (unzipped("logged_opaque/script/rank0.py.gz"), "show --world-size 2"),
        ("{\n    \"world_size\": 2,\n    \"graphs\": {\"0\": \"rank 0\"}\n}\n".to_owned(), "show"),
        (read("tests/cases/graphs/by_hand.graph"), "show"),
        (
            read("tests/cases/frozen/v1.graph.json")
                .replace("\"stored\": true", "\"stored\": false"),
            "show",
        ),
        (read("tests/cases/language/core.rules"), "rules list"),
        (read("clusters/a100-pcie.toml"), "cost all_reduce --bytes 4096 --ranks 16 --cluster"),
    ];
    for (text, command) in kinds {
        let run = |bytes: &[u8]| {
            fs::write(folder.path().join("mon modèle.txt"), bytes).unwrap();
            commsat_in(folder.path(), command.split(' ').chain(["./mon modèle.txt"])).succeeded()
        };
        let clean = run(text.as_bytes());
        for (index, bytes) in saved(&text).iter().enumerate() {
            assert_eq!(run(bytes), clean, "variation {index} of:\n{text}");
        }
    }
}

#[test]
fn reading_leaves_a_string_as_it_is() {
    let string = "\"a\u{a0}b\u{200b}c\u{feff}d\u{fffd}é\"";
    let call =
        format!("call(x, target=\"my.op\", args=[{string}], result=f32[4], purity=\"pure\")");
    let graph = format!("commsat graph 1\nworld\u{a0}1\ninput x: f32[4]\noutput {call}\n");
    let dumps = [string, r"'a\xa0b\u200bc\ufeffd\U0000fffdé'"].map(|string| {
        dump("f32[4]", &[&format!("y = torch.ops.my.op({string})"), "return (y,)"])
            .replace("  ", "\u{a0} ")
    });
    for text in dumps.into_iter().chain([graph]) {
        for bytes in saved(&text) {
            let shown = show_files(&[("a", &bytes)], &["a", "--world-size", "1"]).succeeded();
            assert!(shown.contains(&format!("args=[{string}]")), "{shown}");
        }
    }
}

#[test]
fn a_text_that_is_not_read_is_told_why() {
    let file = |bytes: &[u8]| show_files(&[("a", bytes)], &["a"]);
    let job = "{\"world_size\": 2, \"graphs\": {}}";
    let unmarked = Vec::from_iter(job.encode_utf16().flat_map(u16::to_le_bytes));
    let refusals = [
        file(b"commsat graph 1\n// Jos\xe9\n"),
        file(&unmarked),
        file(&[b"\xff\xfe", &unmarked[..5]].concat()),
        file(format!("// Two ranks.\n{job}").as_bytes()),
        file(format!("\n/* Two\n ranks. */ {job}").as_bytes()),
        file(job.replace(", ", ",\n  # None yet.\n").as_bytes()),
    ];
    snapshot_errors("unread_texts", refusals);
}

#[test]
fn an_empty_table_of_costs_is_refused() {
    let costs = ["cost", "broadcast", "--bytes", "1", "--ranks", "2", "--costs", "/dev/null"];
    assert_eq!(commsat(costs).failed(2), "error: /dev/null is empty\n");
}

#[test]
fn other_lines_may_stand_between_and_before_those_of_a_dump() {
    let text = own_chunk("0", 2, 0);
    let show =
        |text: &str| show_files(&[("a", text.as_bytes())], &["a", "--world-size", "2"]).succeeded();
    let noise =
        "\nstep 3: loss = 2.5\n  warnings.warn(\n[rank1]:W0131 12:00:00.000000 7 a.py:1] slow\n";
    assert_eq!(show(&text.lines().join(noise)), show(&text));
    for margin in ["> ", "INFO 01-31 12:00:0? [backends.py:12] "] {
        let quoted =
            text.lines().zip(0..).map(|(line, n)| margin.replace('?', &n.to_string()) + line);
        let quoted = quoted.collect_vec().join("\n");
        assert_eq!(show(&quoted), show(&text), "{quoted}");
    }
}

#[test]
fn a_dash_is_standard_input() {
    let path = "tests/cases/graphs/by_hand.graph";
    let mut command = Command::new(env!("CARGO_BIN_EXE_commsat"));
    let piped = command.args(["show", "-"]).stdin(fs::File::open(root().join(path)).unwrap());
    let shown = String::from_utf8(piped.output().unwrap().stdout).unwrap();
    assert_eq!(shown, commsat(["show", path]).succeeded());
}

#[test]
fn a_plan_takes_the_form_of_its_suffix_or_goes_to_standard_output() {
    let (folder, job) = (tempfile::tempdir().unwrap(), root().join("examples/muon"));
    let optimize = |to| commsat_in(folder.path(), ["optimize", job.to_str().unwrap(), "-o", to]);
    let written = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    let (summary, piped) = (optimize("plan").succeeded(), optimize("-"));
    assert_eq!((piped.stdout, piped.stderr), (written("plan"), summary));
    optimize("plan.py").succeeded();
    assert!(written("plan.py").contains("def build("));
}

#[test]
fn input_past_a_limit_is_refused() {
    let file = |bytes: &[u8]| show_files(&[("a", bytes)], &["a", "--world-size", "2"]);
    let folder = TempDir::new().unwrap();
    let sparse = |head: &[u8], length: u64| {
        let mut file = fs::File::create(folder.path().join("a")).unwrap();
        file.write_all(head).and_then(|()| file.set_len(length + 1)).unwrap();
        commsat_in(folder.path(), ["show", "a"])
    };
    let mut archive = zip::ZipWriter::new(Cursor::new(vec![]));
    let options = zip::write::SimpleFileOptions::default().compression_level(Some(1));
    archive.start_file("a/models/model.json", options).unwrap();
    (0..257).for_each(|_| archive.write_all(&[b' '; 1 << 20]).unwrap());
    let nested = format!("y = aten.view.default(x, {}2{})", "[".repeat(70), "]".repeat(70));
    let call = "y = torch.ops.higher_order.invoke_subgraph(self.Step, 'step', x)";
    let doubling = (0..30).fold(dump("f32[2]", &["return (x,)"]), |inner, _| {
        let inner = inner.lines().map(|line| format!("    {line}\n")).join("");
        dump("f32[2]", &[call, call, "return (x,)"]) + &inner
    });
    let refusals = [
        sparse(b"class", 256 << 20),
        sparse(b"PK\x03\x04", 64 << 30),
        file(&gzip(&[b' '; 1 << 20]).repeat(257)),
        file(archive.finish().unwrap().get_ref()),
        file(dump("f32[2]", &[&"y = x\n     ".repeat(500_001)]).as_bytes()),
        file(format!("commsat graph 1\nworld 2\n{}", "y = x\n".repeat(500_001)).as_bytes()),
        file(
            format!("commsat graph 1\nworld 2\noutput {}x", "neg(x), ".repeat(500_001)).as_bytes(),
        ),
        file(dump("f32[262144]", &["y = aten.unbind.int(x)", "return (x,)"]).as_bytes()),
        file(doubling.as_bytes()),
        file(dump("f32[2]", &[&"#\n     ".repeat(2_000_001)]).as_bytes()),
        file(dump("f32[2]", &[&format!("return [{}]", "x,".repeat(5 << 20))]).as_bytes()),
        file(dump("f32[2]", &[&nested, "return (y,)"]).as_bytes()),
        file(dump("f32[4294967296, 4294967296]", &["return (x,)"]).as_bytes()),
        show_files(&[("a", own_chunk("0", 2, 0).as_bytes())], &["a", "--world-size", "1048577"]),
    ];
    snapshot_errors("limits", refusals);
}

#[test]
#[cfg(unix)]
fn a_full_disk_leaves_no_file_and_harms_none() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("plan"), "earlier").unwrap();
    let mut command = Command::new("sh");
    command.args([
        "-c",
        "ulimit -f 1 && exec \"$@\"",
        "sh",
        env!("CARGO_BIN_EXE_commsat"),
        "optimize",
    ]);
    command.arg(root().join("examples/muon")).args(["--no-default-rules", "-o", "plan"]);
    let ran = command.current_dir(&folder).output().unwrap();
    assert_eq!(ran.status.code(), Some(2));
    assert!(ran.stderr.starts_with(b"error: cannot write plan: File too large"));
    assert_eq!(fs::read_to_string(folder.path().join("plan")).unwrap(), "earlier");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
#[cfg(unix)]
fn an_interrupt_leaves_no_file_and_harms_none() {
    use std::os::unix::process::ExitStatusExt;

    let folder = TempDir::new().unwrap();
    let path = |name| folder.path().join(name);
    fs::write(path("plan"), "earlier").unwrap();
    // With no reader, the pipe holds the command between writing its plan and putting it in place.
    assert!(Command::new("mkfifo").arg(path("pipe")).status().unwrap().success());
    let mut command = Command::new(env!("CARGO_BIN_EXE_commsat"));
    command.arg("optimize").arg(root().join("tests/cases/field/cycle.graph"));
    command.args(["-o", "plan", "--report", "pipe"]).current_dir(&folder).stdout(Stdio::null());
    let mut child = command.spawn().unwrap();
    while fs::read_dir(&folder).unwrap().count() < 3 {
        assert_eq!(child.try_wait().unwrap(), None);
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    let interrupt = format!("kill -INT {}", child.id());
    assert!(Command::new("sh").args(["-c", &interrupt]).status().unwrap().success());
    assert_eq!(child.wait().unwrap().signal(), Some(2));
    assert_eq!(fs::read_to_string(path("plan")).unwrap(), "earlier");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
}

#[test]
fn completions_know_the_options_and_no_color_is_obeyed() {
    for shell in ["bash", "fish", "zsh"] {
        assert!(commsat(["completions", shell]).succeeded().contains("world-size"));
    }
    let has_colour = |no_color: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_commsat"));
        command.arg("--help").env("CLICOLOR_FORCE", "1").env("NO_COLOR", no_color);
        command.output().unwrap().stdout.contains(&0x1b)
    };
    assert!(has_colour("") && !has_colour("1"));
}
