//! The examples that end each command's `--help`.

pub(super) const GENERAL: &str = "\
Examples:
  export TORCH_LOGS=post_grad_graphs TORCHINDUCTOR_FORCE_DISABLE_CACHES=1
  torchrun --nproc-per-node 8 train.py 2> train.log
  commsat optimize train.log --world-size 8 -o plan.graph

Exit status: 0 for success, 1 if a check failed, 2 for bad usage or input.";

pub(super) const OPTIMIZE: &str = "\
Examples:
  commsat optimize job/ --verify
  commsat optimize rank0.pt2 rank1.pt2 --world-size 64 --cluster a100-sxm -o plan.graph
  commsat optimize train.log --world-size 8 --size s0=4096 --emit python -o plan.py";

pub(super) const EXPLAIN: &str = "\
Examples:
  commsat explain job/
  commsat explain job/ --objective bytes --rules mine.rules";

pub(super) const SHOW: &str = "\
Examples:
  commsat show job/
  commsat show train.log --world-size 8 --graph 2";

pub(super) const RUN: &str = "\
Examples:
  commsat run plan.graph --inputs in/ --outputs out/
  srun -n 16 commsat run plan.graph --inputs in/ --outputs out/ --backend cuda";

pub(super) const BENCH: &str = "\
Examples:
  commsat bench job/ --backend cuda";

pub(super) const RULES: &str = "\
Examples:
  commsat rules check mine.rules
  commsat rules fmt --check rules/
  commsat rules discover job/ -o found.rules";

pub(super) const COST: &str = "\
Examples:
  commsat cost all_reduce --bytes 1048576 --ranks 16 --cluster h100-sxm --json";

pub(super) const CALIBRATE: &str = "\
Examples:
  commsat calibrate all_reduce.txt all_gather.txt -o cluster.toml";

pub(super) const COMPLETIONS: &str = "\
Examples:
  commsat completions bash > ~/.local/share/bash-completion/completions/commsat
  commsat completions fish > ~/.config/fish/completions/commsat.fish";

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use crate::cli::Arguments;

    #[test]
    fn every_example_is_a_valid_command() {
        let main = Arguments::command();
        let helps = main.get_subcommands().chain([&main]).filter_map(|c| c.get_after_help());
        let text = String::from_iter(helps.map(|help| format!("{help}\n")));
        let examples = text.lines().filter_map(|line| Some(&line[line.find("commsat ")?..]));
        let checked = examples.map(|example| {
            let words = example.split(' ').take_while(|word| *word != ">");
            Arguments::try_parse_from(words).map(drop).unwrap_or_else(|why| panic!("{why}"))
        });
        assert!(checked.count() > 10);
    }
}
