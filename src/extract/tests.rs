use fastrand::Rng;
use itertools::Itertools;

use super::bound::Bound;
use super::*;

const CLASSES: usize = 10;

fn choice(cost: Cost, children: &[usize]) -> Choice {
    Choice { children: children.iter().copied().unique().collect(), cost, pivotal: cost > 10 }
}

/// The first choice of each class uses only earlier classes, and the others make cycles.
fn tangle(random: &mut Rng) -> Problem {
    let costliest = random.choice([2, 30, 1000]).unwrap();
    let mut class = |index: usize| {
        let options = (0..random.usize(1..5)).map(|option| {
            let among = if option == 0 { index } else { CLASSES };
            let arity = among.min(random.choice([0, 1, 1, 1, 2, 2, 2, 3]).unwrap());
            let children = (0..arity).map(|_| random.usize(..among)).collect_vec();
            choice(random.i128(0..=costliest), &children)
        });
        options.collect_vec()
    };
    let classes = (0..CLASSES).map(&mut class).collect();
    Problem { classes, roots: (0..random.usize(1..5)).map(|_| random.usize(4..CLASSES)).collect() }
}

/// Roots that each need one of two expensive classes, or another root. The bound is weak on these.
fn cover(random: &mut Rng) -> Problem {
    let mut classes = (0..4).map(|_| vec![choice(random.i128(20..30), &[])]).collect_vec();
    for _ in 4..CLASSES {
        let children = [random.usize(..4), random.usize(..4), random.usize(4..CLASSES)];
        let costs = [random.i128(0..3), random.i128(0..3), random.i128(0..20)];
        classes.push((0..3).map(|option| choice(costs[option], &[children[option]])).collect());
    }
    Problem { classes, roots: (4..CLASSES).collect() }
}

fn random_problems() -> impl Iterator<Item = Problem> {
    let mut random = Rng::with_seed(1);
    (0..600).map(move |index| if index % 2 == 0 { tangle(&mut random) } else { cover(&mut random) })
}

/// The least cost with `allowed` choices, from that of every set of classes in every order.
fn optimum(problem: &Problem, allowed: impl Fn(usize, usize) -> bool) -> Option<Cost> {
    let holds = |set: usize, classes: &[usize]| classes.iter().all(|class| set >> class & 1 == 1);
    let mut costs: Vec<Option<Cost>> = vec![None; 1 << CLASSES];
    costs[0] = Some(0);
    for set in 0..costs.len() {
        let Some(cost) = costs[set] else { continue };
        for class in (0..CLASSES).filter(|&class| !holds(set, &[class])) {
            for (pick, choice) in problem.classes[class].iter().enumerate() {
                if allowed(class, pick) && holds(set, &choice.children) {
                    let (larger, cost) = (&mut costs[set | 1 << class], cost + choice.cost);
                    *larger = Some(larger.map_or(cost, |known| known.min(cost)));
                }
            }
        }
    }
    (0..costs.len()).filter(|&set| holds(set, &problem.roots)).filter_map(|set| costs[set]).min()
}

/// The cost of `selection`, if it covers the roots without a cycle.
fn checked_cost(problem: &Problem, selection: &Selection) -> Option<Cost> {
    optimum(problem, |class, pick| selection[class] == Some(pick))
}

#[test]
fn random_problems_with_cycles_come_out_optimal() {
    for problem in random_problems() {
        let found = extract(&problem, &vec![Some(0); CLASSES], |_, _| true);
        let least = optimum(&problem, |_, _| true);
        assert_eq!(checked_cost(&problem, &found.selection), least, "{problem:?}");
        assert_eq!(Some(problem.cost(&found.selection)), least, "{problem:?}");
        assert!(found.optimal && found.complete, "{problem:?}");
    }
}

#[test]
fn branch_and_bound_is_exact_without_a_plan_to_start_from() {
    let mut with_gap = 0;
    for problem in random_problems() {
        let least = optimum(&problem, |_, _| true).unwrap();
        let (table, mut work) = (problem.table().keeping(|_| true).unwrap(), Work(usize::MAX));
        let bound = Bound::new(&table, &mut work).cost;
        assert!(bound <= least, "{problem:?}");
        with_gap += usize::from(bound < least);
        let mut below = |limit| exact::solve(&table, limit, &mut work).map(|plan| plan.cost);
        let found = [below(least), below(least + 1), below(1_000_000)];
        assert_eq!(found, [None, Some(least), Some(least)], "{problem:?}");
    }
    assert!(with_gap >= 30, "only {with_gap} problems needed more than the bound");
}

#[test]
fn forbidden_choices_are_left_out() {
    for problem in random_problems().take(100) {
        let found = extract(&problem, &vec![Some(0); CLASSES], |_, pick| pick != 1).selection;
        assert!(!found.contains(&Some(1)));
        assert_eq!(checked_cost(&problem, &found), optimum(&problem, |_, pick| pick != 1));
    }
}

#[test]
fn one_shared_collective_beats_several_that_are_each_cheaper() {
    let mut classes = vec![vec![choice(0, &[])], vec![choice(50, &[0])]];
    classes.extend((0..8).map(|_| vec![choice(20, &[0]), choice(2, &[1])]));
    let problem = Problem { classes, roots: (2..10).collect() };
    let found = extract(&problem, &vec![Some(0); 10], |_, _| true);
    assert_eq!(problem.cost(&found.selection), 50 + 8 * 2);
}

#[test]
fn a_tie_keeps_the_start() {
    let problem = Problem { classes: vec![vec![choice(5, &[]); 3]], roots: vec![0] };
    assert_eq!(extract(&problem, &vec![Some(1)], |_, _| true).selection, [Some(1)]);
}

#[test]
fn costs_near_the_largest_do_not_overflow() {
    let huge = Cost::MAX / 2;
    let classes = vec![
        vec![choice(1, &[]), choice(0, &[1])],
        vec![choice(huge, &[0]), choice(huge, &[2])],
        vec![choice(huge, &[]), choice(2, &[0])],
    ];
    let problem = Problem { classes, roots: vec![0, 2] };
    assert_eq!(
        extract(&problem, &vec![Some(0); 3], |_, _| true).selection,
        [Some(0), None, Some(1)]
    );
}

#[test]
fn a_problem_too_hard_to_prove_ends_with_a_valid_plan_and_says_so() {
    let mut random = Rng::with_seed(2);
    let mut classes = (0..150).map(|_| vec![choice(random.i128(90..110), &[])]).collect_vec();
    classes.extend((0..600).map(|_| (0..5).map(|_| choice(0, &[random.usize(..150)])).collect()));
    let (problem, start) = (Problem { classes, roots: (150..750).collect() }, vec![Some(0); 750]);
    let found = extract(&problem, &start, |_, _| true);
    let computable = problem.any_selection(|class, pick| found.selection[class] == Some(pick));
    assert!(!found.optimal && problem.roots.iter().all(|&root| computable[root].is_some()));
    assert!(2 * problem.cost(&found.selection) < problem.cost(&problem.needed(&start)));
}
