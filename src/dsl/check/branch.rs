//! Notes where the branches and alternatives of a rule are written, for the checker to reach.

use super::term::Scope;
use crate::diagnostic::Span;
use crate::dsl::{Branch, Term};
use crate::ir::Attr;

impl Scope<'_, '_, '_> {
    /// `choice` is an `if`, or an `in` with a constant list. `spans` has a place for each branch.
    pub fn add_branches<'s>(&mut self, choice: &Term, spans: impl Iterator<Item = &'s Span>) {
        // A pack's `let` serves many rules and a list of names many dtypes, so a case of theirs may
        // be impossible here. The checker tries all dtypes and names, but it can miss a threshold.
        let is_required = match choice {
            Term::If(_) if self.site.is_none() => true,
            Term::If(parts) if matches!(parts[1], Term::Constant(Attr::Bool(_))) => {
                has_threshold(choice)
            }
            Term::If(parts) => has_threshold(&parts[0]),
            _ => has_threshold(choice),
        };
        for (arm, written) in spans.cloned().enumerate() {
            let span = self.site.clone().unwrap_or(written.clone());
            self.branches.push(Branch { choice: choice.clone(), arm, span, written, is_required });
        }
    }
}

/// Whether `condition` names a number that is larger than the usual dimensions and sizes.
fn has_threshold(condition: &Term) -> bool {
    let mut found = false;
    for part in condition.subterms() {
        if let Term::Constant(value) = part {
            value.walk(&mut |x| found |= x.to_real().is_some_and(|x| x.at(0).abs() > 4.0));
        }
    }
    found
}
