//! Python expressions, and the sizes and types that they spell. Knows nothing of statements.

use std::sync::{Arc, LazyLock};

use itertools::Itertools;
use pest::Parser;
use pest::pratt_parser::{Assoc, Op, PrattParser};

use crate::import::sizes::Sizes;
use crate::import::torch::program::{GETITEM, Layout, Recorded};
use crate::ir::{DType, Int, TensorType};

#[derive(pest_derive::Parser)]
#[grammar = "../grammar/fx.pest"]
pub(super) struct Grammar;

pub(super) type Pair<'a> = pest::iterators::Pair<'a, Rule>;

/// Operators nest without brackets, so their number is capped to keep recursion shallow.
const MAX_OPERATORS: usize = 4096;
const MAX_NESTING: usize = 64;

#[derive(Debug)]
pub(super) enum Expression<'a> {
    Int(i64),
    Float(f64),
    Text(String),
    /// A name, which may have dots.
    Path(&'a str),
    List(Vec<Self>),
    Dict(Vec<(Self, Self)>),
    /// Operators are calls too, of the functions in Python's `_operator`.
    Call(&'a str, Vec<(Option<&'a str>, Self)>),
}

static PRECEDENCE: LazyLock<PrattParser<Rule>> = LazyLock::new(|| {
    let left = [Rule::comparison, Rule::logic, Rule::sum, Rule::product];
    left.into_iter()
        .fold(PrattParser::new(), |parser, rule| parser.op(Op::infix(rule, Assoc::Left)))
        .op(Op::prefix(Rule::unary))
        .op(Op::infix(Rule::power, Assoc::Right))
        .op(Op::postfix(Rule::call) | Op::postfix(Rule::index))
});

impl<'a> Expression<'a> {
    /// The expression that `text` holds, with nothing after it but a comment.
    pub fn parse(text: &'a str) -> Option<Self> {
        Self::read(parse(Rule::lone_expression, text)?, text).ok()
    }

    /// `tokens` are the operands and operators of one expression in `line`.
    pub fn read(tokens: impl Iterator<Item = Pair<'a>>, line: &'a str) -> Result<Self, String> {
        let tokens = tokens.collect_vec();
        if tokens.len() > 2 * MAX_OPERATORS {
            return Err(format!("an expression has more than {MAX_OPERATORS} operators"));
        }
        PRECEDENCE
            .map_primary(|operand| Self::operand(operand, line))
            .map_prefix(|prefix, operand| match prefix.as_str() {
                "-" => Ok(Self::apply("_operator.neg", [operand?])),
                _ => Ok(Self::apply("_operator.invert", [operand?])),
            })
            .map_infix(|a, infix, b| Ok(Self::apply(function(infix.as_str()), [a?, b?])))
            .map_postfix(|operand, postfix| match (operand?, postfix.as_rule()) {
                (Self::Path(target), Rule::call) => {
                    Ok(Self::Call(target, Self::arguments(postfix, line)?))
                }
                (operand, _) => Ok(Self::apply(GETITEM, [operand, Self::index(postfix, line)?])),
            })
            .parse(tokens.into_iter())
    }

    /// Reads the index of `x[...]`. A list is wrapped in a tuple, because later code treats lists
    /// and tuples alike, and `x[[0, 1]]` must stay different from `x[0, 1]`.
    pub fn index(pair: Pair<'a>, line: &'a str) -> Result<Self, String> {
        let is_list = contents(pair.clone()).map(|token| token.as_rule()).eq([Rule::list]);
        let index = Self::read(contents(pair), line)?;
        Ok(if is_list { Self::List(vec![index]) } else { index })
    }

    pub fn apply<const N: usize>(function: &'a str, operands: [Self; N]) -> Self {
        Self::Call(function, operands.into_iter().map(|operand| (None, operand)).collect())
    }

    fn operand(pair: Pair<'a>, line: &'a str) -> Result<Self, String> {
        let text = text_of(&pair, line);
        Ok(match pair.as_rule() {
            Rule::number => match text.parse() {
                Ok(whole) => Self::Int(whole),
                Err(_) => Self::Float(text.parse().map_err(|_| format!("`{text}` is no number"))?),
            },
            Rule::string => Self::Text(unquote(text)),
            Rule::path => Self::Path(text),
            Rule::dict => {
                let entries = pair.into_inner().filter(|entry| entry.as_rule() == Rule::entry);
                let entries = entries.map(|entry| {
                    let mut tokens = entry.into_inner();
                    let key = tokens.by_ref().take_while(|token| token.as_rule() != Rule::colon);
                    Ok::<_, String>((Self::read(key, line)?, Self::read(tokens, line)?))
                });
                Self::Dict(entries.try_collect()?)
            }
            rule => {
                let has_comma = contents(pair.clone()).any(|token| token.as_rule() == Rule::comma);
                let items = Self::arguments(pair, line)?.into_iter().map(|(_, item)| item);
                match items.exactly_one() {
                    Ok(only) if rule == Rule::tuple && !has_comma => only,
                    Ok(only) => Self::List(vec![only]),
                    Err(items) => Self::List(items.collect()),
                }
            }
        })
    }

    /// What stands between the commas of a call or a list.
    fn arguments(pair: Pair<'a>, line: &'a str) -> Result<Vec<(Option<&'a str>, Self)>, String> {
        let (mut tokens, mut arguments) = (contents(pair).peekable(), vec![]);
        while tokens.peek().is_some() {
            let keyword = tokens.next_if(|token| token.as_rule() == Rule::keyword);
            let keyword =
                keyword.map(|keyword| text_of(&keyword, line).trim_end_matches([' ', '=']));
            let value = tokens.by_ref().take_while(|token| token.as_rule() != Rule::comma);
            arguments.push((keyword, Self::read(value, line)?));
        }
        Ok(arguments)
    }

    /// The size that this spells, in Python's operators or in SymPy's constructors.
    pub fn size(&self, sizes: &Sizes) -> Int {
        let (function, arguments) = match self {
            Self::Int(value) => return Int::Const(*value),
            Self::Path(name) if is_symbol(name) => return sizes.symbol(name),
            Self::Text(name) if is_symbol(name) => return sizes.symbol(name),
            Self::Call(function, arguments) => {
                (function.trim_start_matches("_operator."), arguments)
            }
            _ => return Int::Unknown,
        };
        let positional = arguments.iter().filter(|(keyword, _)| keyword.is_none());
        let operands = positional.map(|(_, argument)| argument.size(sizes)).collect_vec();
        match (function, operands.as_slice()) {
            ("Symbol" | "Integer", [only]) => only.clone(),
            ("add" | "Add", terms) => Int::total(terms),
            ("mul" | "Mul", factors) => Int::product(factors),
            ("neg", [a]) => &Int::Const(0) - a,
            ("sub", [a, b]) => a - b,
            ("pow" | "Pow", [a, Int::Const(n @ 0..=8)]) => Int::product((0..*n).map(|_| a)),
            ("floordiv" | "FloorDiv" | "CleanDiv", [a, b]) => a.floor_div(b),
            ("CeilDiv", [a, b]) => (&(a + b) - &Int::Const(1)).floor_div(b),
            ("mod" | "Mod" | "PythonMod", [a, b]) => a.modulo(b),
            ("Max" | "max", [first, rest @ ..]) => {
                rest.iter().fold(first.clone(), |a, b| a.larger(b))
            }
            ("Min" | "min", [first, rest @ ..]) => {
                rest.iter().fold(first.clone(), |a, b| a.smaller(b))
            }
            _ => Int::Unknown,
        }
    }
}

/// The size that `text` spells, which is unknown if it is no expression in integers and symbols.
pub(crate) fn parse_size(text: &str, sizes: &Sizes) -> Int {
    Expression::parse(text).map_or(Int::Unknown, |expression| expression.size(sizes))
}

/// What an annotation such as `f32[8, 16][16, 1]cpu` or `Sym(u0)` records.
pub(super) fn parse_annotation(text: &str, sizes: &Sizes) -> Option<Recorded> {
    let Some(annotation) = parse(Rule::annotation, text).and_then(|mut pairs| pairs.next()) else {
        let dtype = text.split_once('[').and_then(|(dtype, _)| annotated_dtype(dtype));
        return dtype.is_none().then_some(Recorded::Foreign);
    };
    if annotation.as_rule() == Rule::symbolic {
        return Some(Recorded::Integer(
            Expression::read(contents(annotation), text).ok()?.size(sizes),
        ));
    }
    let mut parts = annotation.into_inner().peekable();
    let name = parts.next()?.as_str();
    let mut list = || {
        let items =
            Expression::arguments(parts.next_if(|part| part.as_rule() == Rule::list)?, text);
        Some(items.ok()?.iter().map(|(_, item)| item.size(sizes)).collect_vec())
    };
    let Some(dtype) = annotated_dtype(name) else {
        return Some(list().map_or(Recorded::Foreign, |shape| Recorded::unusual(name, shape)));
    };
    let ty = TensorType::new(dtype, list()?);
    let strides = list().filter(|strides| strides.len() == ty.ndim());
    let device = parts.next().and_then(|device| device.as_str().split(':').next()).map(Arc::from);
    Some(Recorded::Tensor(Arc::new(Layout { ty, strides, device })))
}

/// Reads `pair` from `line`, since a cached parse may come from a line with other digits.
pub(super) fn text_of<'a>(pair: &Pair, line: &'a str) -> &'a str {
    let span = pair.as_span();
    &line[span.start()..span.end()]
}

/// Refuses deep nesting before the recursive parser can overflow the stack.
pub(super) fn check_nesting(text: &str) -> Result<(), String> {
    let deeper = |depth: usize, byte| match byte {
        b'(' | b'[' | b'{' => (depth < MAX_NESTING).then_some(depth + 1),
        b')' | b']' | b'}' => Some(depth.saturating_sub(1)),
        _ => Some(depth),
    };
    let depth = text.bytes().try_fold(0, deeper);
    depth.map(drop).ok_or_else(|| format!("brackets nest more than {MAX_NESTING} deep"))
}

fn parse(rule: Rule, text: &str) -> Option<impl Iterator<Item = Pair<'_>>> {
    check_nesting(text).ok()?;
    Some(Grammar::parse(rule, text).ok()?.filter(|pair| pair.as_rule() != Rule::EOI))
}

fn annotated_dtype(name: &str) -> Option<DType> {
    if name == "b8" { Some(DType::Bool) } else { DType::named(name) }
}

fn is_symbol(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.ends_with(|c: char| c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// What stands between a pair of brackets.
fn contents(pair: Pair<'_>) -> impl Iterator<Item = Pair<'_>> {
    pair.into_inner().filter(|token| !matches!(token.as_rule(), Rule::close | Rule::close_list))
}

fn function(infix: &str) -> &'static str {
    match infix {
        "**" => "_operator.pow",
        "*" => "_operator.mul",
        "//" => "_operator.floordiv",
        "@" => "_operator.matmul",
        "/" => "_operator.truediv",
        "%" => "_operator.mod",
        "+" => "_operator.add",
        "-" => "_operator.sub",
        "==" => "_operator.eq",
        "!=" => "_operator.ne",
        "<=" => "_operator.le",
        ">=" => "_operator.ge",
        "<" => "_operator.lt",
        ">" => "_operator.gt",
        "&" => "_operator.and_",
        "^" => "_operator.xor",
        _ => "_operator.or_",
    }
}

/// The string that Python's `repr` wrote as `literal`.
fn unquote(literal: &str) -> String {
    let (mut text, mut rest) = (String::new(), &literal[1..literal.len() - 1]);
    while let Some((plain, escaped)) = rest.split_once('\\') {
        let (character, length) = unescape(escaped).unwrap_or(('\\', 0));
        text.extend(plain.chars().chain([character]));
        rest = &escaped[length..];
    }
    text + rest
}

/// Decodes the escape after a backslash, and returns the character and the bytes consumed.
fn unescape(text: &str) -> Option<(char, usize)> {
    let digits = match text.chars().next()? {
        'n' => return Some(('\n', 1)),
        'r' => return Some(('\r', 1)),
        't' => return Some(('\t', 1)),
        quoted @ ('\\' | '\'' | '"') => return Some((quoted, 1)),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        _ => return None,
    };
    let code = u32::from_str_radix(text.get(1..=digits)?, 16).ok()?;
    Some((char::from_u32(code)?, 1 + digits))
}

/// Names a grammar rule for a syntax error.
pub(super) fn describe(rule: Rule) -> String {
    let words = match rule {
        Rule::equals => "`=`",
        Rule::comma => "`,`",
        Rule::colon => "`:`",
        Rule::close => "`)`",
        Rule::close_list => "`]`",
        Rule::EOI => "the end of the line",
        Rule::class
        | Rule::in_place
        | Rule::forward
        | Rule::flattening
        | Rule::declarations
        | Rule::returns
        | Rule::name
        | Rule::variable => "a name",
        Rule::power | Rule::product | Rule::sum | Rule::comparison | Rule::logic => "an operator",
        Rule::call | Rule::index => "an operator",
        _ => "a value",
    };
    words.to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_spellings_of_a_size_agree() {
        let parse_size = |text| parse_size(text, &Sizes::default());
        let python = parse_size("Max(1, s2*(u0 + u1)) - 2*u0**2 + (u1//2)");
        let sympy = parse_size(
            "Add(Max(Integer(1), Mul(Symbol('s2', integer=True), Add(Symbol('u0'), Symbol('u1')))), \
             Mul(Integer(-2), Pow(Symbol('u0'), Integer(2))), FloorDiv(Symbol('u1'), Integer(2)))",
        );
        assert_eq!(python.to_string(), "<div(u1, 2) + max(1, s2*u0 + s2*u1) - 2*u0*u0>");
        assert_eq!(python, sympy);
        assert_eq!(parse_size("u0 >= 0"), Int::Unknown);
    }
}
