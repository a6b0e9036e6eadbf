//! Shows that the checker is sharp enough for the built-in rules, by breaking them.

use super::*;

#[test]
fn no_built_in_rule_holds_without_one_of_its_guards() {
    let (set, mut mutants, mut survivors) = (RuleSet::built_in(), 0, vec![]);
    for rule in set.rules().map(|rule| without_limits(rule)) {
        for (index, guard) in rule.guards.iter().enumerate() {
            let mut mutant = rule.clone();
            mutant.guards.remove(index);
            mutants += 1;
            if !matches!(Search::new(&set, &mutant, 0).run(), Finding::Refuted(_)) {
                survivors.push(format!("{} without `{}`", rule.title(), rule.spell(guard)));
            }
        }
    }
    println!("{} of {mutants} mutants were caught", mutants - survivors.len());
    assert!(mutants > 0 && survivors.is_empty(), "{survivors:#?}");
}
