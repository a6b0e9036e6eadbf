//! Parses a rule file, reporting every item that has a syntax error.

use std::sync::{Arc, LazyLock};

use itertools::Itertools;
use pest::Parser;
use pest::pratt_parser::{Assoc, Op as Fixity, PrattParser};

use super::grammar::{Grammar, ITEM_KEYWORDS, Pair, Rule, TokenKind, tokens};
use super::syntax::{
    self, Argument, Binding, Expr, ExprKind, File, Item, ItemKind, Name, Property, PropertyKind,
    Use,
};
use super::syntax_error::explain;
use crate::diagnostic::{Diagnostic, Source, Span, check_nesting};
use crate::ir::Attr;

/// The version of the language that this release reads. A file that states none has this one.
const VERSION: &str = "1";

/// A longer expression is refused, since later passes recurse on it and could overflow the stack.
const MAX_EXPRESSION_PARTS: usize = 1024;

static PRECEDENCE: LazyLock<PrattParser<Rule>> = LazyLock::new(|| {
    PrattParser::new()
        .op(Fixity::infix(Rule::disjunction, Assoc::Left))
        .op(Fixity::infix(Rule::conjunction, Assoc::Left))
        .op(Fixity::prefix(Rule::not))
        .op(Fixity::infix(Rule::comparison, Assoc::Left))
        .op(Fixity::infix(Rule::additive, Assoc::Left))
        .op(Fixity::infix(Rule::multiplicative, Assoc::Left))
        .op(Fixity::prefix(Rule::negate))
        .op(Fixity::postfix(Rule::subscript))
});

pub(crate) fn parse(source: &Arc<Source>) -> (File, Vec<Diagnostic>) {
    let mut file = File { source: source.clone(), items: vec![], broken: vec![] };
    let (text, mut problems, mut offset) = (&source.text, vec![], 0);
    if let Err((at, why)) = check_nesting(text) {
        return (file, vec![Diagnostic::error(why).at(source, at..at + 1)]);
    }
    loop {
        let (item, end) = match Grammar::parse(Rule::next_item, &text[offset..]) {
            Ok(mut pairs) => match pairs.find(|pair| pair.as_rule() != Rule::EOI) {
                Some(pair) => {
                    let end = offset + pair.as_span().end();
                    (Reader { source, offset }.item(pair), end)
                }
                None => return (file, problems),
            },
            Err(error) => {
                let problem = explain(source, offset, &error);
                let end = next_item(text, offset, problem.labels[0].span.start.max(offset));
                (Err(problem), end)
            }
        };
        match item {
            Ok(item) => file.items.push(item),
            Err(problem) => {
                let mut words = tokens(text, offset..end).filter(|t| t.kind == TokenKind::Name);
                file.broken.extend(words.nth(1).map(|name| name.text.to_owned()));
                problems.push(problem);
            }
        }
        offset = end;
    }
}

/// Where to go on after the item that starts at `start` went wrong at `error`.
fn next_item(text: &str, start: usize, error: usize) -> usize {
    let opens = |at: usize| {
        let line = text[at..].trim_start_matches([' ', '\t']);
        let mut rests = ITEM_KEYWORDS.iter().filter_map(|word| line.strip_prefix(word));
        // An indented `let` is a clause.
        rests.any(|x| x.starts_with(' '))
            && line.starts_with("let") == text[at..].starts_with("let")
    };
    let error_line = text[..error].rfind('\n').map_or(0, |newline| newline + 1);
    let lines = || text[start..].match_indices('\n').map(|(newline, _)| start + newline + 1);
    // An unclosed item is found wrong at the very keyword that opens the next.
    let own_keyword = std::iter::once(start).chain(lines()).find(|&at| opens(at) && at <= error);
    let is_next = |at: usize| at > error || (at == error_line && Some(at) > own_keyword);
    lines().find(|&at| opens(at) && is_next(at)).unwrap_or(text.len())
}

/// The children of `pair` that are of one grammar rule.
fn all<'a>(pair: &Pair<'a>, kind: Rule) -> impl Iterator<Item = Pair<'a>> + use<'a> {
    pair.clone().into_inner().filter(move |child| child.as_rule() == kind)
}

/// The grandchildren of `pair` of rule `inner` under children of rule `outer`.
fn within<'a>(pair: &Pair<'a>, outer: Rule, inner: Rule) -> impl Iterator<Item = Pair<'a>> {
    all(pair, outer).flat_map(move |child| all(&child, inner))
}

fn one<'a>(pair: &Pair<'a>, kind: Rule) -> Pair<'a> {
    all(pair, kind).next().expect("the grammar requires this child")
}

type Read<T> = Result<T, Diagnostic>;

struct Reader<'a> {
    source: &'a Arc<Source>,
    /// Where in the source the parsed text starts.
    offset: usize,
}

impl Reader<'_> {
    fn span(&self, pair: &Pair) -> Span {
        self.offset + pair.as_span().start()..self.offset + pair.as_span().end()
    }

    fn error(&self, pair: &Pair, message: impl Into<String>) -> Diagnostic {
        Diagnostic::error(message).at(self.source, self.span(pair))
    }

    fn name(&self, pair: Pair) -> Name {
        Name { text: pair.as_str().to_owned(), span: self.span(&pair) }
    }

    fn names<'p>(&self, pairs: impl Iterator<Item = Pair<'p>>) -> Vec<Name> {
        pairs.map(|pair| self.name(pair)).collect()
    }

    /// The names after each of the clauses of `pair` that are of one `kind`.
    fn words(&self, pair: &Pair, kind: Rule) -> Vec<Name> {
        self.names(within(pair, kind, Rule::name))
    }

    fn string(&self, pair: Pair) -> Read<Name> {
        let text = serde_json::from_str(pair.as_str());
        let text = text.map_err(|_| self.error(&pair, "strings are escaped as in JSON"))?;
        Ok(Name { text, span: self.span(&pair) })
    }

    fn item(&self, pair: Pair) -> Read<Item> {
        let name = || self.name(one(&pair, Rule::name));
        let words = |kind| self.words(&pair, kind);
        let kind = match pair.as_rule() {
            Rule::version => {
                let number = one(&pair, Rule::number);
                let given = number.as_str();
                if given != VERSION {
                    let why = format!("this commsat reads rules of version {VERSION}, not {given}");
                    return Err(self.error(&number, why));
                }
                ItemKind::Version
            }
            Rule::pack_doc => ItemKind::PackDoc,
            Rule::import => ItemKind::Use(match all(&pair, Rule::string).next() {
                Some(path) => Use::Path(self.string(path)?),
                None => Use::BuiltIn(name()),
            }),
            Rule::class => ItemKind::Class { name: name(), members: words(Rule::members) },
            Rule::shared => ItemKind::Let(self.binding(one(&pair, Rule::binding))?),
            Rule::operator => ItemKind::Operator(self.operator(&pair)?),
            Rule::rule => ItemKind::Rule(self.rule(&pair)?),
            _ => ItemKind::Test(syntax::Test {
                name: name(),
                fires: words(Rule::fires),
                silent: words(Rule::silent),
                numerics: words(Rule::numerics),
                objective: words(Rule::objective),
                graph: self
                    .span(&one(&one(&one(&pair, Rule::graph), Rule::graph_body), Rule::graph_text)),
            }),
        };
        let lines = all(&pair, Rule::doc)
            .chain(Some(pair.clone()).filter(|p| p.as_rule() == Rule::pack_doc));
        let lines = lines.map(|line| &line.as_str()[3..]);
        let doc = lines.map(|line| line.strip_prefix(' ').unwrap_or(line)).join("\n");
        Ok(Item { span: self.span(&pair), doc, kind })
    }

    fn rule(&self, pair: &Pair) -> Read<syntax::Rule> {
        let rewrite = one(pair, Rule::rewrite);
        let mut sides = all(&rewrite, Rule::side).map(|side| self.exprs(all(&side, Rule::expr)));
        let generic = |pair| (self.name(one(&pair, Rule::name)), self.words(&pair, Rule::members));
        let trust = |pair: Pair| {
            let reason = all(&pair, Rule::string).next().map(|text| self.string(text));
            Read::Ok((self.span(&one(&pair, Rule::kw_trusted)), reason.transpose()?))
        };
        Ok(syntax::Rule {
            name: self.name(one(pair, Rule::name)),
            generics: all(pair, Rule::generic).map(generic).collect(),
            left: sides.next().transpose()?.unwrap_or_default(),
            right: sides.next().transpose()?.unwrap_or_default(),
            two_way: one(&rewrite, Rule::arrow).as_str() == "<=>",
            bindings: all(pair, Rule::binding).map(|pair| self.binding(pair)).try_collect()?,
            guards: self.arguments(within(pair, Rule::guards, Rule::argument))?,
            limits: self.arguments(within(pair, Rule::limits, Rule::argument))?,
            numerics: self.words(pair, Rule::numerics),
            stage: self.words(pair, Rule::stage),
            is_irreversible: all(pair, Rule::kw_irreversible).next().is_some(),
            trust: all(pair, Rule::trust).map(trust).try_collect()?,
            tolerance: self.exprs(within(pair, Rule::lossy, Rule::expr))?,
        })
    }

    fn binding(&self, pair: Pair) -> Read<Arc<Binding>> {
        let mut parameters = self.names(all(&pair, Rule::name));
        let (name, value) = (parameters.remove(0), self.expr(one(&pair, Rule::expr))?);
        Ok(Arc::new(Binding { name, parameters, value }))
    }

    fn property(&self, pair: Pair) -> Option<Read<Property>> {
        let (mut span, operands) = (self.span(&pair), self.names(all(&pair, Rule::name)));
        let kind = match pair.as_rule() {
            Rule::kw_pointwise => Ok(PropertyKind::Pointwise),
            Rule::independent => self.expr(one(&pair, Rule::expr)).map(|dims| {
                span.end = dims.span.end;
                PropertyKind::Independent(operands, dims)
            }),
            Rule::linear => {
                span.end = operands.last()?.span.end;
                Ok(PropertyKind::Linear(operands))
            }
            _ => return None,
        };
        Some(kind.map(|kind| Property { span, kind }))
    }

    fn operator(&self, pair: &Pair) -> Read<syntax::Operator> {
        let parameter = |pair: Pair| {
            let mut names = self.names(all(&pair, Rule::name));
            let default = self.exprs(all(&pair, Rule::expr))?.pop();
            Read::Ok(syntax::Parameter { name: names.remove(0), kind: names.pop(), default })
        };
        let lists = |kind| all(pair, kind).map(|list| self.exprs(all(&list, Rule::expr)));
        let write = |pair: Pair| {
            Read::Ok((self.name(one(&pair, Rule::name)), self.expr(one(&pair, Rule::expr))?))
        };
        let properties = pair.clone().into_inner().filter_map(|fact| self.property(fact));
        Ok(syntax::Operator {
            name: self.name(one(pair, Rule::name)),
            parameters: all(pair, Rule::parameter).map(parameter).try_collect()?,
            torch: within(pair, Rule::torch, Rule::string).map(|p| self.string(p)).try_collect()?,
            types: lists(Rule::result).try_collect()?,
            definition: lists(Rule::definition).try_collect()?,
            writes: all(pair, Rule::writes).map(write).try_collect()?,
            guards: self.arguments(within(pair, Rule::guards, Rule::argument))?,
            bindings: all(pair, Rule::binding).map(|pair| self.binding(pair)).try_collect()?,
            purity: self.words(pair, Rule::purity),
            numerics: self.words(pair, Rule::numerics),
            price: self.exprs(within(pair, Rule::price, Rule::expr))?,
            properties: properties.try_collect()?,
        })
    }

    fn arguments<'p>(&self, pairs: impl Iterator<Item = Pair<'p>>) -> Read<Vec<Argument>> {
        let argument = |pair: Pair| {
            Ok(Argument {
                label: self.names(all(&pair, Rule::label)).pop(),
                value: self.expr(one(&pair, Rule::expr))?,
                spread: all(&pair, Rule::spread).next().is_some(),
            })
        };
        pairs.map(argument).collect()
    }

    fn exprs<'p>(&self, pairs: impl Iterator<Item = Pair<'p>>) -> Read<Vec<Expr>> {
        pairs.map(|pair| self.expr(pair)).collect()
    }

    fn expr(&self, pair: Pair) -> Read<Expr> {
        if pair.clone().into_inner().flatten().count() > MAX_EXPRESSION_PARTS {
            let start = self.span(&pair).start;
            let problem = Diagnostic::error("the expression that starts here is too long");
            return Err(problem.at(self.source, start..start));
        }
        let operation = |name: Name, span: Span, operands| {
            Ok(Expr { span, kind: ExprKind::Operation(name, operands) })
        };
        PRECEDENCE
            .map_primary(|primary| self.primary(primary))
            .map_prefix(|symbol, operand: Read<Expr>| {
                let (name, operand) = (self.name(symbol), operand?);
                operation(name.clone(), name.span.start..operand.span.end, vec![operand])
            })
            .map_postfix(|list, subscript| {
                let (list, span) = (list?, self.span(&subscript));
                let (whole, index) =
                    (list.span.start..span.end, self.expr(one(&subscript, Rule::expr))?);
                operation(Name { text: "[]".to_owned(), span }, whole, vec![list, index])
            })
            .map_infix(|left, symbol, right| {
                let (left, right) = (left?, right?);
                operation(self.name(symbol), left.span.start..right.span.end, vec![left, right])
            })
            .parse(pair.into_inner())
    }

    fn primary(&self, pair: Pair) -> Read<Expr> {
        let (mut span, text) = (self.span(&pair), pair.as_str());
        let arguments = || self.arguments(all(&pair, Rule::argument));
        let kind = match pair.as_rule() {
            Rule::bracketed => self.expr(one(&pair, Rule::expr))?.kind,
            Rule::name => ExprKind::Name(text.to_owned()),
            Rule::string => ExprKind::Constant(self.string(pair)?.text.as_str().into()),
            Rule::number => {
                let real = || text.parse::<f64>().ok().map(Attr::from);
                let number = text.parse::<i64>().ok().map(Attr::from).or_else(real);
                ExprKind::Constant(number.ok_or_else(|| self.error(&pair, "not a number"))?)
            }
            Rule::list => ExprKind::List(arguments()?),
            Rule::call => ExprKind::Call(self.name(one(&pair, Rule::name)), arguments()?),
            _ => {
                let parts = self.exprs(all(&pair, Rule::expr))?;
                let parts: [Expr; 3] = parts.try_into().expect("the grammar requires three parts");
                span.end = parts[2].span.end;
                ExprKind::If(Box::new(parts))
            }
        };
        Ok(Expr { span, kind })
    }
}
