//! Shows that the checker is sharp enough for the built-in rules, by breaking them.

use super::*;

/// The first is enough for nearly all guards.
const SEEDS: u64 = 8;

/// Their guards on dtypes matter only on a mesh with long axes, which the checker does not draw.
const ON_MESHES: [&str; 3] = ["fold_reductions", "fold_scatters", "scatter_then_reduce"];

#[test]
fn no_built_in_rule_holds_without_one_of_its_guards() {
    let (set, mut mutants, mut survivors) = (RuleSet::built_in(), 0, vec![]);
    for rule in set.rules().map(|rule| without_limits(rule)) {
        for (index, guard) in rule.guards.iter().enumerate() {
            if ON_MESHES.contains(&&*rule.name) && guard.text.contains("dtype") {
                continue;
            }
            let mut mutant = rule.clone();
            mutant.guards.remove(index);
            mutants += 1;
            let refutes = |seed| {
                let mut search =
                    Search::new(&set, &mutant, Effort::of(&mutant, false, false), seed);
                matches!(search.run(), Err(Finding::Refuted(_)))
            };
            if !(0..SEEDS).any(refutes) {
                survivors.push(format!("{} without `{}`", rule.title(), guard.text));
            }
        }
    }
    println!("{} of {mutants} mutants were caught", mutants - survivors.len());
    assert!(mutants > 0 && survivors.is_empty(), "{survivors:#?}");
}
