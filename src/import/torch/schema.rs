//! An operator's schema as PyTorch prints it, such as `mylib::scale(Tensor(a!) x, float by) -> ()`.
//! Only what it says of memory is read.

/// What a schema says of one argument or result.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Parameter {
    pub name: String,
    /// The letter that it shares with the others that may lie in the same memory.
    pub alias_set: Option<String>,
    pub is_written: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Schema {
    /// As a graph names it: `mylib.scale.default`.
    pub target: String,
    pub parameters: Vec<Parameter>,
    pub results: Vec<Parameter>,
}

impl Schema {
    pub fn parse(text: &str) -> Option<Self> {
        let (name, rest) = text.split_once('(')?;
        let (namespace, name) = name.trim().split_once("::")?;
        let overload = if name.contains('.') { "" } else { ".default" };
        let (parameters, rest) = list(rest)?;
        let results = rest.trim().strip_prefix("->")?.trim();
        let results = match results.strip_prefix('(') {
            Some(several) => list(several)?.0,
            None => vec![Parameter::parse(results)],
        };
        Some(Self { target: format!("{namespace}.{name}{overload}"), parameters, results })
    }
}

impl Parameter {
    fn parse(text: &str) -> Self {
        let declaration = text.split('=').next().unwrap_or_default().trim();
        let annotation = declaration.split(['(', ')']).nth(1);
        let alias_set = annotation.and_then(|text| text.split(['!', ' ']).next());
        Self {
            name: declaration.rsplit(' ').next().unwrap_or_default().to_owned(),
            alias_set: alias_set.map(str::to_owned),
            is_written: declaration.contains('!'),
        }
    }
}

/// The parameters up to the closing bracket, and the text after it.
fn list(text: &str) -> Option<(Vec<Parameter>, &str)> {
    let (mut parameters, mut start, mut depth) = (vec![], 0, 0);
    let (mut quote, mut is_escaped) = (None, false);
    for (at, c) in text.char_indices() {
        match c {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = true,
            _ if quote.is_some() => quote = quote.filter(|&open| open != c),
            '"' | '\'' => quote = Some(c),
            '(' | '[' => depth += 1,
            ',' | ')' if depth == 0 => {
                let item = text[start..at].trim();
                parameters.extend((!["", "*"].contains(&item)).then(|| Parameter::parse(item)));
                start = at + 1;
                if c == ')' {
                    return Some((parameters, &text[start..]));
                }
            }
            ')' | ']' => depth -= 1,
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_hide_no_parameter_and_add_none() {
        let text = r#"my::op.out(Tensor(a) x, int[] k=[1, 2], str s="\"!, )", *, Tensor(b!)[] out)
            -> (Tensor(a), Tensor)"#;
        let schema = Schema::parse(text).unwrap();
        let names = Vec::from_iter(schema.parameters.iter().map(|p| (&*p.name, p.is_written)));
        assert_eq!(names, [("x", false), ("k", false), ("s", false), ("out", true)]);
        let sets = Vec::from_iter(schema.results.iter().map(|p| p.alias_set.as_deref()));
        assert_eq!((&*schema.target, sets), ("my.op.out", vec![Some("a"), None]));
        assert_eq!(Schema::parse("my::op(Tensor x"), None);
    }
}
