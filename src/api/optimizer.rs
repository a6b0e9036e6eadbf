//! Finds the plan for a program.

use std::sync::{Arc, OnceLock};

use itertools::{Either, Itertools};

use super::{Failure, Options, Program, progress, rules};
use crate::cost::{CostModel, Target};
use crate::diagnostic::Result;
use crate::dsl::{Rule, RuleSet};
use crate::optimize::{self, Optimized, Passes, Progress, RuleVerdicts, Verdict, Verification};
use crate::report;

/// Rules and prices, loaded once for any number of programs.
pub struct Optimizer {
    pub(super) rules: Arc<RuleSet>,
    /// Whether the user's rules have passed the check.
    pub(super) is_checked: bool,
    pub(super) options: optimize::Options,
}

impl Optimizer {
    /// Reads the files that `options` name, and checks the user's rules.
    pub fn new(options: &Options, target: Target) -> Result<Self, Failure> {
        let mut cluster = options.prices.load()?;
        cluster.target = target;
        let mut rules = rules::load(&options.rules, options.default_rules)?;
        if options.check_rules {
            rules::vet(&mut rules)?;
        }
        let is_checked = options.check_rules;
        rules.leave_out(&options.without)?;
        let options = optimize::Options {
            cluster,
            objective: options.objective,
            numerics: options.numerics,
            passes: options.passes.clone().map(Passes::from_iter).unwrap_or_default(),
            pins: options.pins.clone(),
            memory_limit: options.memory_limit,
            capacity: options.capacity,
            has_own_lengths: false,
            progress: Progress::default(),
        };
        Ok(Self { rules: Arc::new(rules), is_checked, options })
    }

    /// Lets `costs` override the cluster's prices.
    pub fn with_cost_model(mut self, costs: impl CostModel + 'static) -> Self {
        self.options.cluster = self.options.cluster.with_cost_model(Arc::new(costs));
        self
    }

    /// Draws a progress bar during a long search, if standard error is a terminal.
    pub fn with_progress_bar(mut self) -> Self {
        self.options.progress = progress::on_terminal();
        self
    }

    /// Describes all that a plan depends on besides its input and the [`CostModel`], so that ranks
    /// can tell whether they would find the same plan.
    pub fn description(&self) -> String {
        let texts = Vec::from_iter(self.rules.packs.iter().map(|pack| &pack.source.text));
        let names = Vec::from_iter(self.rules.rules().map(|rule| &rule.name));
        format!("{} {:?} {texts:?} {names:?}", env!("CARGO_PKG_VERSION"), self.options)
    }

    /// With `verify`, the input and the plan also run on CPU ranks, and their results must agree.
    pub fn optimize(&self, input: &Program, verify: bool) -> Result<Optimization, Failure> {
        let search = |graph| optimize::optimize(graph, &self.rules, &self.options);
        let mut optimized = search(&input.graph)?;
        if let Some(Ok(with_own_chunks)) = input.with_own_chunks.as_ref().map(search) {
            optimized.assumptions.push(report::forgone(&optimized, &with_own_chunks));
        }
        let verification = match verify.then(|| optimized.verify(&self.rules)).transpose()? {
            Some(Verdict::Differs(why)) => return Err(Failure::Check(why)),
            Some(Verdict::Agrees(verification)) => Some(verification),
            None => None,
        };
        Ok(self.found(optimized, verification))
    }

    pub(super) fn found(
        &self,
        optimized: Optimized,
        verification: Option<Verification>,
    ) -> Optimization {
        let (options, rules, is_checked) =
            (self.options.clone(), self.rules.clone(), self.is_checked);
        Optimization {
            optimized,
            options,
            verification,
            rules,
            is_checked,
            verdicts: OnceLock::new(),
        }
    }

    /// Says which rules lead to the plan, and why each remaining collective stays.
    pub fn explain(&self, input: &Program) -> Result<String> {
        let optimized = optimize::rewrite(&input.graph, &self.rules, &self.options)?;
        let reasons = optimize::explain(&optimized.plan, &self.rules, &self.options)?;
        Ok(report::explanation(&optimized, &reasons))
    }
}

/// A plan, and the reports on it.
pub struct Optimization {
    pub(super) optimized: Optimized,
    pub(super) options: optimize::Options,
    pub(super) verification: Option<Verification>,
    rules: Arc<RuleSet>,
    is_checked: bool,
    verdicts: OnceLock<RuleVerdicts>,
}

impl Optimization {
    /// The optimized program.
    pub fn plan(&self) -> Program {
        Program::new(self.optimized.plan.clone())
    }

    /// The figures that `--report` writes.
    pub fn report(&self) -> serde_json::Value {
        report::json(&self.optimized, &self.options, self.verdicts(), self.verification)
    }

    /// The text that `commsat optimize` prints.
    pub fn summary(&self) -> String {
        report::summary(&self.optimized, &self.options, self.verdicts(), self.verification)
    }

    /// The page that `--html` writes.
    pub fn html(&self) -> String {
        report::html(&self.optimized, &self.options, self.verdicts())
    }

    /// The timelines that `--trace` writes.
    pub fn trace(&self) -> String {
        report::trace(&self.optimized, &self.options).to_string()
    }

    /// Only the user's rules that the plan uses are proved, and only when a report asks.
    fn verdicts(&self) -> &RuleVerdicts {
        self.verdicts.get_or_init(|| {
            let built_in = self.rules.packs.iter().filter(|pack| pack.built_in);
            let is_built_in =
                |rule: &Rule| built_in.clone().any(|pack| Arc::ptr_eq(&pack.source, &rule.source));
            // A rule of a declaration passes even if no instance fits it.
            let has_passed =
                |rule: &Rule| !rule.is_derived() && (self.is_checked || is_built_in(rule));
            let used = self.optimized.steps.iter().filter_map(|step| step.rule.as_ref());
            let (recorded, others): (Vec<_>, Vec<_>) = used.partition_map(|rule| {
                match optimize::on_record(&rule.name).filter(|_| is_built_in(rule)) {
                    Some(verdict) => Either::Left((rule.name.clone(), verdict)),
                    None => Either::Right(rule),
                }
            });
            let proved = optimize::by_proof(&self.rules, others.into_iter(), has_passed);
            recorded.into_iter().chain(proved).collect()
        })
    }
}
