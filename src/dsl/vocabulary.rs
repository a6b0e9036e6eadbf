//! The built-in names of the language, as the reference and the editor show them.

use itertools::Itertools;

use crate::ir::{Arity, AttrKind, Op};

/// The names that are no variables, besides the dtypes.
pub(crate) const CONSTANTS: [&str; 6] = ["world", "nodes", "true", "false", "none", "inf"];

/// What a test's plan can be chosen for, and whether that is time.
pub(crate) const OBJECTIVES: [(&str, bool); 2] = [("bytes", false), ("time", true)];

/// The kinds that a declared operator's parameters can have. All but one make an attribute.
pub(crate) const PARAMETER_KINDS: [(&str, Option<AttrKind>); 8] = [
    ("written", None),
    ("integer", Some(AttrKind::Int)),
    ("integers", Some(AttrKind::Ints)),
    ("number", Some(AttrKind::Number)),
    ("bool", Some(AttrKind::Bool)),
    ("string", Some(AttrKind::Text)),
    ("dtype", Some(AttrKind::DType)),
    ("group", Some(AttrKind::Group)),
];

/// A call of `op` with every attribute and its default, such as `pad(x, dim=, before=0, ...)`.
pub(crate) fn signature(op: Op) -> String {
    let operands: &[&str] = match op.info().arity {
        _ if op == Op::Attention => &["q", "k", "v", "bias..."],
        _ if op == Op::AttentionBackward => {
            &["q", "k", "v", "out", "log_sum", "gradient", "bias..."]
        }
        Arity::AtLeast(_) => &["xs..."],
        Arity::Exactly(3) if op == Op::Addmm => &["c", "a", "b"],
        Arity::Exactly(1) => &["x"],
        Arity::Exactly(count) => &["a", "b", "c"][..count],
    };
    let attrs = op.info().attrs.iter().map(|spec| {
        format!("{}={}", spec.name, spec.default.map_or(String::new(), |value| value().to_string()))
    });
    format!("{}({})", op.name(), operands.iter().map(|&x| x.to_owned()).chain(attrs).format(", "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dsl::{BUILT_IN_CLASSES, Function, nameable};

    /// `page` with `rows` in place of those under the table header `header`.
    fn with_rows(page: &str, header: &str, rows: impl Iterator<Item = [String; 3]>) -> String {
        let (before, rest) = page.split_once(header).expect(header);
        let (_, after) = rest.split_once("\n\n").expect("a blank line after the table");
        let rows =
            rows.map(|cells| format!("| {} |", cells.map(|c| c.replace('|', "\\|")).join(" | ")));
        format!("{before}{header}\n| --- | --- | --- |\n{}\n\n{after}", rows.format("\n"))
    }

    #[test]
    fn the_tables_of_the_language_reference_are_current() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/language.md");
        let stored = std::fs::read_to_string(path).unwrap();
        let operators = nameable().map(|op| {
            let class = BUILT_IN_CLASSES.iter().find(|class| class.members().contains(&op));
            let class = class.map_or("", |class| class.name);
            [format!("`{}`", signature(op)), class.to_owned(), op.info().about.to_owned()]
        });
        let classes = BUILT_IN_CLASSES.iter().map(|class| {
            let members =
                class.members().into_iter().map(|op| format!("`{}`", op.name())).join(", ");
            [format!("`{}`", class.name), class.about.to_owned(), members]
        });
        let functions = Function::all().iter().map(|f| {
            [format!("`{}`", f.usage), f.result.describe().to_owned(), f.about.to_owned()]
        });

        let page = with_rows(&stored, "| operator | class | meaning |", operators);
        let page = with_rows(&page, "| class | meaning | members |", classes);
        let page = with_rows(&page, "| function | result | meaning |", functions);
        if std::env::var("INSTA_UPDATE").is_ok_and(|update| update == "always") {
            return std::fs::write(path, page).unwrap();
        }
        assert!(page == stored, "{path} is out of date; INSTA_UPDATE=always rewrites it");
        let words = PARAMETER_KINDS.iter().map(|(kind, _)| *kind).chain(CONSTANTS);
        words.for_each(|word| assert!(page.contains(&format!("`{word}`")), "{word}"));
    }
}
