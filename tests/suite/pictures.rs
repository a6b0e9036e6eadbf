//! `optimize --html` and `--trace`.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{commsat_in, skipped};

const MARKUP: &str = "</script><img src=x onerror=\\\"document.title='run'\\\"> /* script */";

/// Optimizes `layers` all_reduces, each beside a product, with markup wherever text is allowed.
fn pictured(layers: usize) -> TempDir {
    let mut graph = format!("commsat graph 1\nworld 8\nassume \"{MARKUP}\"\n");
    graph += "input w: bf16[4096, 4096]\ninput x0: bf16[4096, 4096]\n";
    for n in 0..layers {
        graph += &format!("c{n} = all_reduce(x{n}, op=\"sum\", group=world) @ \"{MARKUP}\"\n");
        graph += &format!("x{} = mul(exp(c{n}), sin(matmul(x{n}, w)))\n", n + 1);
    }
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("job.graph"), graph + &format!("output x{layers}\n")).unwrap();
    let outputs = ["--html", "page.html", "--trace", "trace.json", "--report", "report.json"];
    commsat_in(
        folder.path(),
        ["optimize", "job.graph", "--no-default-rules"].iter().chain(&outputs),
    )
    .succeeded();
    folder
}

/// The page as a browser leaves it, unless there is no browser.
fn rendered(folder: &Path) -> Option<String> {
    let mut browser = Command::new("chromium");
    browser.args([
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
    ]);
    browser.args(["--disable-component-update", "--disable-sync", "--disable-quic", "--dump-dom"]);
    // Chromium will not start its sandbox as root.
    if Command::new("id").arg("-u").output().is_ok_and(|id| id.stdout == b"0\n") {
        browser.arg("--no-sandbox");
    }
    browser.arg(format!("--user-data-dir={}", folder.join("profile").display()));
    let output =
        browser.arg(format!("file://{}", folder.join("page.html").display())).output().ok()?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Some(String::from_utf8(output.stdout).unwrap())
}

#[test]
fn a_browser_draws_ten_thousand_nodes_and_shows_markup_as_text() {
    let folder = pictured(2000);
    assert!(!fs::read_to_string(folder.path().join("page.html")).unwrap().contains("<img"));
    let Some(page) = rendered(folder.path()) else {
        return skipped("it needs `chromium`");
    };
    assert!(
        page.contains("<title>commsat plan</title>")
            && page.contains("assumed: &lt;/script&gt;&lt;img")
    );
    assert!(page.contains("Before: 10002 nodes"));
    let drawn = page
        .split("data-drawn=\"")
        .skip(1)
        .map(|rest| rest.split('"').next().unwrap().parse().unwrap());
    let drawn: Vec<usize> = drawn.collect();
    // Whole timelines, and of the graphs only what is in view.
    assert!(matches!(drawn[..], [(6000..), (6000..), 1..100, 1..100]), "{drawn:?}");
}

#[test]
fn the_trace_agrees_with_the_report() {
    let folder = pictured(3);
    let read = |name| -> Value {
        serde_json::from_slice(&fs::read(folder.path().join(name)).unwrap()).unwrap()
    };
    let (trace, report) = (read("trace.json"), read("report.json"));
    for (process, side) in [(1, "before"), (2, "after")] {
        let track = |track: u64| {
            let events = trace["traceEvents"].as_array().unwrap().iter();
            let own = events.filter(|event| {
                event["ph"] == "X" && event["pid"] == process && event["tid"] == track
            });
            Vec::from_iter(
                own.map(|event| (event["ts"].as_f64().unwrap(), event["dur"].as_f64().unwrap())),
            )
        };
        let near =
            |time: f64, figure: &str| (time - report[side][figure].as_f64().unwrap()).abs() < 0.01;
        assert!(near(
            track(1).iter().map(|(start, length)| start + length).fold(0.0, f64::max),
            "time_us"
        ));
        assert!(near(track(3).iter().map(|(_, length)| length).sum(), "exposed_us"));
        assert_eq!(report[side]["collectives"]["all_reduce"], track(2).len());
    }
    assert!(report["after"]["exposed_us"].as_f64() < report["before"]["exposed_us"].as_f64());
}
