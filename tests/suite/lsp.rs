//! The language server, through its protocol. In a text, `$` marks the cursor.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use itertools::Itertools;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::root;

struct Editor {
    server: Child,
    replies: BufReader<ChildStdout>,
    folder: TempDir,
    /// The notifications that came before the latest reply.
    notices: Vec<Value>,
}

impl Editor {
    fn uninitialized() -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_commsat"));
        command.arg("lsp").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut server = command.spawn().unwrap();
        let replies = BufReader::new(server.stdout.take().unwrap());
        let folder = tempfile::Builder::new().prefix("my rules").tempdir().unwrap();
        Self { server, replies, folder, notices: vec![] }
    }

    fn new() -> Self {
        let mut editor = Self::uninitialized();
        let reply = editor.request("initialize", json!({"capabilities": {}}));
        assert_eq!(reply["result"]["capabilities"]["hoverProvider"], true);
        editor.notify("initialized", json!({}));
        editor
    }

    fn uri(&self, name: &str) -> String {
        let path = self.folder.path().canonicalize().unwrap().join(name);
        format!("file://{}", path.display()).replace(' ', "%20")
    }

    fn send(&mut self, body: &str) {
        let input = self.server.stdin.as_mut().unwrap();
        input
            .write_all(format!("Content-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
            .unwrap();
    }

    fn message(&mut self) -> Value {
        let mut header = String::new();
        self.replies.read_line(&mut header).unwrap();
        let length = header.strip_prefix("Content-Length: ").expect("the server has ended");
        let mut body = vec![0; "\r\n".len() + length.trim().parse::<usize>().unwrap()];
        self.replies.read_exact(&mut body).unwrap();
        serde_json::from_slice(&body).unwrap()
    }

    fn reply(&mut self) -> Value {
        self.notices.clear();
        loop {
            let message = self.message();
            if message.get("id").is_some() {
                return message;
            }
            self.notices.push(message["params"].clone());
        }
    }

    /// Waits for the next diagnostics that are not empty.
    fn verdicts(&mut self) -> Vec<Value> {
        let published = std::iter::repeat_with(|| self.message()["params"]["diagnostics"].take());
        published.map(|all| all.as_array().unwrap().clone()).find(|all| !all.is_empty()).unwrap()
    }

    fn notify(&mut self, method: &str, params: Value) {
        self.send(&json!({"jsonrpc": "2.0", "method": method, "params": params}).to_string());
    }

    fn request(&mut self, method: &str, params: Value) -> Value {
        self.send(
            &json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).to_string(),
        );
        self.reply()
    }

    fn open(&mut self, name: &str, text: &str) {
        let document = json!({"uri": self.uri(name), "languageId": "commsat-rules", "version": 1, "text": text});
        self.notify("textDocument/didOpen", json!({"textDocument": document}));
    }

    /// What was last published for a file, a line for each diagnostic.
    fn diagnostics(&mut self, name: &str) -> Vec<String> {
        // The server works in order, so this is answered after all that came before.
        self.request("$/nothing", Value::Null);
        let latest = self.notices.iter().rfind(|notice| notice["uri"] == self.uri(name)).unwrap();
        let line = |diagnostic: &Value| {
            let related = diagnostic["relatedInformation"].as_array().unwrap().iter();
            let related = related.map(|other| format!(" (see {})", place(&other["location"])));
            let level = if diagnostic["severity"] == 1 { "error" } else { "warning" };
            let message = diagnostic["message"].as_str().unwrap();
            format!("{} {level}: {message}{}", range(diagnostic), related.format(""))
        };
        // Verdicts have a code, and come whenever they are ready.
        let all = latest["diagnostics"].as_array().unwrap().iter();
        all.filter(|diagnostic| diagnostic["code"].is_null()).map(line).collect()
    }

    fn ask(&mut self, feature: &str, text: &str) -> Value {
        let (before, after) = text.split_once('$').unwrap();
        self.open("pack.rules", &format!("{before}{after}"));
        let column = before.rsplit('\n').next().unwrap().encode_utf16().count();
        let position = json!({"line": before.matches('\n').count(), "character": column});
        let params = json!({"textDocument": {"uri": self.uri("pack.rules")}, "position": position});
        let reply = self.request(&format!("textDocument/{feature}"), params);
        reply.get("result").unwrap_or_else(|| panic!("{reply}")).clone()
    }

    fn completions(&mut self, text: &str) -> Vec<String> {
        let items = self.ask("completion", text);
        items
            .as_array()
            .unwrap()
            .iter()
            .map(|item| item["label"].as_str().unwrap().into())
            .collect()
    }
}

impl Drop for Editor {
    fn drop(&mut self) {
        // Waiting closes the server's input, which ends it.
        let _ = self.server.wait();
    }
}

fn range(holder: &Value) -> String {
    let at = |end: &str| {
        format!("{}:{}", holder["range"][end]["line"], holder["range"][end]["character"])
    };
    format!("{}-{}", at("start"), at("end"))
}

fn place(location: &Value) -> String {
    format!("{} {}", location["uri"].as_str().unwrap().rsplit('/').next().unwrap(), range(location))
}

#[test]
fn diagnostics_follow_the_typing_in_utf16_columns() {
    let mut editor = Editor::new();
    editor.open("a.rules", "/// 𝕏\r\nrule 𝕏é { neg(neg(x)) => rellu(x) }\r\n");
    assert_eq!(
        editor.diagnostics("a.rules"),
        ["1:26-1:31 error: unknown operator or function `rellu`\nhelp: did you mean `relu`?"]
    );
    let at = |column| json!({"line": 1, "character": column});
    let edits = [(26, 34, "x"), (19, 20, "mul(x, k)")].map(
        |(start, end, text)| json!({"range": {"start": at(start), "end": at(end)}, "text": text}),
    );
    let document = json!({"uri": editor.uri("a.rules"), "version": 2});
    editor.notify(
        "textDocument/didChange",
        json!({"textDocument": document, "contentChanges": edits}),
    );
    assert_eq!(
        editor.diagnostics("a.rules"),
        ["1:26-1:27 warning: `k` is never used\nhelp: write `_` for a value that does not matter"]
    );
    editor.notify("textDocument/didClose", json!({"textDocument": document}));
    assert_eq!(editor.diagnostics("a.rules"), [""; 0]);
}

#[test]
fn mistakes_in_the_graph_of_a_test_are_shown() {
    let mut editor = Editor::new();
    editor.open("a.rules", "test t {\ngraph { world 2 input x: f32[2]\noutput neg(y) } }");
    assert_eq!(editor.diagnostics("a.rules"), ["2:11-2:12 error: unknown value `y`"]);
}

#[test]
fn an_open_buffer_takes_the_place_of_a_used_file() {
    let mut editor = Editor::new();
    fs::write(editor.folder.path().join("b.rules"), "class odd = sinn").unwrap();
    editor.open("a.rules", "use \"./b.rules\"\nrule r(f: odd) { f(neg(x)) => neg(f(x)) }");
    assert_eq!(
        editor.diagnostics("a.rules"),
        ["0:4-0:15 error: b.rules has mistakes (see b.rules 0:12-0:16)"]
    );
    editor.open("b.rules", "class odd = sin");
    assert_eq!(editor.diagnostics("a.rules"), [""; 0]);
}

#[test]
fn verdicts_come_after_opening_and_saving() {
    let mut editor = Editor::new();
    let masked = "rule masked { remainder(x, 8) => and(x, 7) where dtype(x) == i64 }";
    editor.open("a.rules", &format!("rule fine {{ neg(neg(x)) => x }}\n{masked}"));
    let [tested] = &editor.verdicts()[..] else { panic!("only one rule has no proof") };
    assert_eq!((range(tested), &tested["code"]), ("1:5-1:11".to_owned(), &json!("tested")));
    assert!(tested["message"].as_str().unwrap().contains("but not proved: "), "{tested}");

    let document = json!({"uri": editor.uri("a.rules"), "version": 2});
    let changes = json!([{"text": "rule wrong { abs(x) => x }"}]);
    editor.notify(
        "textDocument/didChange",
        json!({"textDocument": document, "contentChanges": changes}),
    );
    editor.notify("textDocument/didSave", json!({"textDocument": document}));
    let [refuted] = &editor.verdicts()[..] else { panic!("the old verdict is gone") };
    assert_eq!((&refuted["code"], &refuted["severity"]), (&json!("refuted"), &json!(1)));
    assert!(refuted["message"].as_str().unwrap().contains("x = -1, left = 1"), "{refuted}");
}

#[test]
fn hover_describes_each_kind_of_name() {
    let cases = [
        ("/// Twice is never.\nrule r$r { neg(neg(x)) => x }", "=> x }\n```\n\nTwice is never."),
        ("use gather\ntest t { fires shard_of_$gather", "rule shard_of_gather {"),
        ("rule r$r { neg(neg(x)) => x }", "Verdict: proved"),
        ("rule r$r { relu(x) => x trusted }", "Verdict: trusted."),
        ("rule r$r { relu(x) => x }", "Verdict: refuted; rule `rr` is unsound"),
        ("use gat$her", "Carries an all_gather"),
        ("rule r { p$ad(", "pad(x, dim=, before=0, after=0, value=0)"),
        ("rule r { all_reduce(x, o$p=op, ", "An attribute of `all_reduce`: one of \"sum\""),
        ("rule r { flip(flip(x, dim=dim), dim=d$im) => x }", "Stands for a number."),
        ("rule r { concat(xs..., dim=0) => concat(x$s..., dim=1) }", "Stands for several tensors."),
        ("rule r { neg(neg(size)) => size where si$ze(size, 0) > 1 }", "size(x, d)"),
        ("rule r { neg(neg(size)) => size where size(si$ze, 0) > 1 }", "Stands for a tensor."),
        ("rule r(f: reduct$ion) {", "class reduction = sum | prod | amax | amin"),
        ("rule r(f: sin | tanh) { f(neg(x)) => neg($f(x)) }", "Stands for one of `sin`, `tanh`."),
        ("rule r { abs(abs(x)) => $y\nlet y = abs(x)\n}", "let y = abs(x)"),
        ("rule r { neg(neg(x)) => x numerics ex$act }", "The same bits"),
        ("/// Mine.\noperator o(x) { torch \"a.b\" type x }\nrule r { $o(", "Mine."),
        ("operator o(x, k: number) { torch \"a.b\" equals mul(x, $k) }", "Stands for a number."),
        ("test t { graph { world 2 output sh$ard(", "This rank's chunk"),
    ];
    let mut editor = Editor::new();
    for (text, wanted) in cases {
        let hover = editor.ask("hover", text);
        let shown = hover["contents"]["value"].as_str().unwrap_or_default();
        assert!(shown.contains(wanted), "{text}\n{hover}");
    }
    assert_eq!(range(&editor.ask("hover", "rule 𝕏 { ne$g(")), "0:10-0:13");
    assert_eq!(editor.ask("hover", "// ne$g"), Value::Null);
}

#[test]
fn completion_offers_only_what_fits_in_a_half_typed_file() {
    let all_of = [
        ("$", "rule test operator class let use"),
        ("rule r { neg(neg(x)) => x }\nte$", "rule test operator class let use"),
        ("let a = 1\nte$", "rule test operator class let use"),
        (
            "rule r { neg(neg(x)) => x\n    wh$\n}",
            "where limit let numerics irreversible stage trusted tolerance",
        ),
        ("rule r { neg(neg(x)) => x stage $", "recovery algebra routing kernels"),
        ("rule r { neg(neg(x)) => x numerics $", "exact reassociate aggressive"),
        (
            "operator o(x) { $ }",
            "torch type equals writes where let purity numerics price pointwise independent linear",
        ),
        ("operator o(x, n: $", "written integer integers number bool string dtype group"),
        ("rule unclosed { neg(\ntest t { objective $", "bytes time"),
        ("rule a { neg(neg(x)) => x }\nrule b { abs(x) => y }\ntest t { fires a, $", "a b"),
        ("rule r { neg(x) // $", ""),
    ];
    let first_of = [
        ("rule r { all_gather(neg(rows), dim=d, $", "group= sizes= rows d"),
        ("rule r { shard(flip(x, dim=0), gr$) => }", "dim= group= sizes= x"),
        ("rule r { all_reduce(x, op=$", "\"sum\" \"avg\" \"max\" \"min\" \"prod\""),
        ("rule r { all_reduce(x, op=\"$\")", "sum avg"),
        ("rule r { all_reduce(x, op=\"m$", "sum avg"),
        ("rule r(f: lanewise | flip) { f(x, $", "dim= f x"),
        (
            "rule r { add(left, right) => $\nlet both = 1\nrule next { neg(other)",
            "both left right full",
        ),
        ("class odd = sin\nrule r(f: $", "odd pointwise reduction lanewise"),
        ("operator o(x, k: number) { torch \"a.b\" equals x }\nrule r { o(y, $", "k= y o"),
        ("operator o(x, b = none) { torch \"a.b\" equals x }\nrule r { o(y, $", "b= y o"),
        ("let twice(x) = add(x, x)\nlet eps = 1\nrule r { neg(y) => $", "y twice eps"),
        ("test t { graph { world 2 output flip(x, $", "dim="),
    ];
    let mut editor = Editor::new();
    for (text, wanted) in all_of {
        assert_eq!(editor.completions(text).join(" "), wanted, "{text}");
    }
    for (text, wanted) in first_of {
        let offered = editor.completions(text);
        assert_eq!(offered.iter().take(wanted.split(' ').count()).join(" "), wanted, "{text}");
    }
    assert!(editor.completions("use $").contains(&"gather".to_owned()));
    assert!(editor.completions("rule r { neg(x) => x where $").contains(&"replicated".to_owned()));
}

#[test]
fn definitions_are_found_in_the_rule_and_across_use() {
    let mut editor = Editor::new();
    let used = "class odd = sin\noperator twice(x) { torch \"a.b\" equals add(x, x) }";
    fs::write(editor.folder.path().join("b.rules"), used).unwrap();
    let cases = [
        ("rule r { neg(neg(x)) => $x }", "pack.rules 0:17-0:18"),
        ("rule r { abs(abs(x)) => $y let y = abs(x) }", "pack.rules 0:30-0:31"),
        ("let twice(x) = add(x, x)\nrule r { neg(twi$ce(x)) => x }", "pack.rules 0:4-0:9"),
        ("use \"b.rules\"\nrule r(f: o$dd)", "b.rules 0:6-0:9"),
        ("use \"b.rules\"\nrule r { twi$ce(", "b.rules 1:9-1:14"),
        ("use \"b.rules\"\ntest t { fires twice_def$inition", "b.rules 1:9-1:14"),
        ("use \"b.ru$les\"", "b.rules 0:0-0:0"),
    ];
    for (text, wanted) in cases {
        assert_eq!(place(&editor.ask("definition", text)), wanted, "{text}");
    }
    assert_eq!(editor.ask("definition", "use \"$b.rules\"")["uri"], editor.uri("b.rules"));

    let built_in = editor.ask("definition", "use gather\ntest t { fires $shard_of_gather");
    let copy = fs::read_to_string(&built_in["uri"].as_str().unwrap()["file://".len()..]).unwrap();
    let line = built_in["range"]["start"]["line"].as_u64().unwrap() as usize;
    assert_eq!(copy.lines().nth(line), Some("rule shard_of_gather {"));
}

#[test]
fn formatting_replaces_the_whole_of_a_well_formed_file() {
    let mut editor = Editor::new();
    let document = json!({"uri": editor.uri("a.rules")});
    let params =
        json!({"textDocument": document, "options": {"tabSize": 8, "insertSpaces": false}});
    editor.open("a.rules", "\nclass  𝕏=sin");
    let edits = &editor.request("textDocument/formatting", params.clone())["result"];
    assert_eq!(
        (range(&edits[0]), &edits[0]["newText"]),
        ("0:0-1:13".into(), &json!("class 𝕏 = sin\n"))
    );
    editor.open("a.rules", "class  odd=");
    assert_eq!(editor.request("textDocument/formatting", params)["result"], json!([]));
}

#[test]
fn every_prefix_of_a_file_can_be_served() {
    let text = "use views\nclass c = sin|cos\noperator o(x, k: number = 1) { torch \"é.b\" equals x }\n\
        rule r(f: c) { f(o(x, k=[1][0]), y...) => z let z = if a then (x) else \"s\" }) }\n\
        test t { fires r graph { world {1, 2} } }";
    let mut editor = Editor::new();
    for (cut, _) in text.char_indices() {
        let (before, after) = text.split_at(cut);
        assert!(editor.ask("completion", &format!("{before}$")).is_array());
        assert!(!editor.ask("hover", &format!("{before}${after}")).is_array());
    }
}

#[test]
fn malformed_messages_get_errors_and_the_server_goes_on() {
    let mut editor = Editor::uninitialized();
    let code = |reply: Value| reply["error"]["code"].as_i64();
    assert_eq!(code(editor.request("textDocument/hover", json!({}))), Some(-32002));
    editor.request("initialize", json!({"capabilities": {}}));
    editor.send("{\"id\": 1, \"method\": ");
    assert_eq!(code(editor.reply()), Some(-32700));
    assert_eq!(code(editor.request("no/such", json!({}))), Some(-32601));
    assert_eq!(code(editor.request("textDocument/hover", json!({"position": 3}))), Some(-32602));

    let far = json!({"line": 4_000_000_000u32, "character": 99});
    let params = json!({"textDocument": {"uri": editor.uri("a.rules")}, "position": far});
    assert_eq!(code(editor.request("textDocument/completion", params.clone())), Some(-32602));
    editor.notify("textDocument/didOpen", json!([]));
    editor.open("a.rules", "");
    assert_eq!(editor.request("textDocument/completion", params)["result"][0]["label"], "rule");

    assert_eq!(editor.request("shutdown", Value::Null).get("result"), Some(&Value::Null));
    assert_eq!(code(editor.request("textDocument/hover", json!({}))), Some(-32600));
    editor.notify("exit", Value::Null);
    assert_eq!(editor.server.wait().unwrap().code(), Some(0));
}

#[test]
fn an_exit_without_a_shutdown_is_a_failure() {
    let mut editor = Editor::new();
    editor.notify("exit", Value::Null);
    assert_eq!(editor.server.wait().unwrap().code(), Some(1));
}

#[test]
fn highlighting_knows_the_words_of_the_language() {
    let read = |path: &str| fs::read_to_string(root().join(path)).unwrap();
    let parse = |path: &str| read(&format!("editors/vscode/{path}")).parse::<Value>().unwrap();
    let listed = &parse("package.json")["contributes"]["grammars"][0];
    let textmate = parse(listed["path"].as_str().unwrap());
    assert_eq!(textmate["scopeName"], listed["scopeName"]);
    let highlighted = |patterns: [&str; 2]| {
        let regexes = patterns.map(|name| textmate["repository"][name]["match"].as_str().unwrap());
        let choices = regexes.map(|regex| regex.split(['(', ')']).nth(1).unwrap().split('|'));
        choices.into_iter().flatten().map(str::to_owned).sorted().collect_vec()
    };

    let grammar = read("grammar/rules.pest");
    let pieces = grammar.split('"').tuple_windows();
    let keywords = pieces.filter(|(word, after)| {
        word.chars().all(char::is_alphabetic)
            && (after.starts_with(" ~ !XID_CONTINUE") || after.starts_with(" ~ &WHITESPACE"))
    });
    assert_eq!(
        highlighted(["item", "keyword"]),
        keywords.map(|(word, _)| word).sorted().collect_vec()
    );

    let offered = Editor::new().ask("completion", "rule r { $");
    let constants = offered.as_array().unwrap().iter().filter(|item| item["kind"] == 21);
    let constants = constants.map(|item| item["label"].as_str().unwrap()).sorted().collect_vec();
    assert_eq!(highlighted(["constant", "dtype"]), constants);
}
