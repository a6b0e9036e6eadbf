//! Jobs on disk, for the tests that run them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use commsat_runtime::{DType, Number, Tensor, Tensors, from_safetensors, to_safetensors};
use tempfile::TempDir;

use crate::support::{Ran, commsat_in, root};

pub const RUN: [&str; 6] = ["run", "job.graph", "--inputs", "in", "--outputs", "out"];

/// A folder with `job.graph` and its inputs.
pub struct Job {
    folder: TempDir,
    pub text: String,
    pub world_size: usize,
}

impl Job {
    /// Takes each input's elements from the comment on its line.
    pub fn new(text: &str) -> Self {
        Self::with_inputs(text, |rank, dtype, shape, comment| {
            tensor(dtype, shape, on_rank(comment, rank))
        })
    }

    pub fn from_case(path: &Path) -> Self {
        Self::new(&fs::read_to_string(root().join(path)).unwrap())
    }

    /// Makes each input from its rank, dtype, shape and comment.
    pub fn with_inputs(
        text: &str,
        mut make: impl FnMut(usize, DType, &[usize], &str) -> Tensor,
    ) -> Self {
        let statements =
            |keyword| text.lines().filter_map(move |line| line.trim().strip_prefix(keyword));
        let world_size = statements("world ").next().unwrap().parse().unwrap();
        let job = Self { folder: TempDir::new().unwrap(), text: text.to_owned(), world_size };
        fs::write(job.path("job.graph"), text).unwrap();
        fs::create_dir(job.path("in")).unwrap();
        for rank in 0..world_size {
            let inputs = statements("input ").map(|line| {
                let (name, rest) = line.split_once(": ").unwrap();
                let (dtype, rest) = rest.split_once('[').unwrap();
                let (sizes, rest) = rest.split_once(']').unwrap();
                let dtype =
                    DType::ALL.into_iter().find(|known| known.to_string() == dtype).unwrap();
                let comment = rest.split_once("//").map_or("", |(_, comment)| comment);
                (name.to_owned(), make(rank, dtype, &shape_on(sizes, rank), comment))
            });
            job.write_inputs(rank, &inputs.collect());
        }
        job
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write_inputs(&self, rank: usize, tensors: &Tensors) {
        fs::write(
            self.path(&format!("in/rank{rank}.safetensors")),
            to_safetensors(tensors).unwrap(),
        )
        .unwrap();
    }

    pub fn commsat(&self, arguments: &[&str]) -> Ran {
        commsat_in(self.folder.path(), arguments)
    }

    pub fn run(&self, options: &[&str]) -> Ran {
        self.commsat(&[&RUN, options].concat())
    }

    pub fn start_rank(&self, rank: usize, options: &[&str]) -> Child {
        self.start_command(rank, &[&RUN, options].concat())
    }

    /// Starts one rank with the environment that torchrun would give it.
    pub fn start_command(&self, rank: usize, arguments: &[&str]) -> Child {
        let (rank, world_size) = (rank.to_string(), self.world_size.to_string());
        let ranks = [("RANK", &rank), ("LOCAL_RANK", &rank)];
        let sizes = [("WORLD_SIZE", &world_size), ("LOCAL_WORLD_SIZE", &world_size)];
        let mut command = Command::new(env!("CARGO_BIN_EXE_commsat"));
        command.args(arguments).current_dir(&self.folder).envs(ranks).envs(sizes);
        command
            .env("TORCHELASTIC_RUN_ID", self.folder.path())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    }

    pub fn outputs(&self, rank: usize) -> Tensors {
        from_safetensors(&fs::read(self.path(&format!("out/rank{rank}.safetensors"))).unwrap())
            .unwrap()
    }

    /// Each output's line, with the comment that belongs to it.
    pub fn output_comments(&self) -> impl Iterator<Item = (&str, &str)> {
        let lines = self.text.lines().filter(|line| line.trim().starts_with("output "));
        lines.flat_map(|line| line.split("//").skip(1).map(move |comment| (line, comment)))
    }

    /// Checks every output of the last run against the elements in its comment.
    pub fn assert_outputs(&self) {
        for rank in 0..self.world_size {
            let outputs = self.outputs(rank);
            assert_eq!(
                self.output_comments().count(),
                outputs.keys().filter(|n| n.starts_with("out")).count()
            );
            for (index, (line, comment)) in self.output_comments().enumerate() {
                let got = &outputs[&format!("out{index}")];
                let elements = on_rank(comment.trim_start_matches([' ', '~']), rank);
                let wide = if got.dtype().is_float() { got.dtype().compute() } else { DType::I64 };
                let want = tensor(wide, &[elements.split_whitespace().count()], elements);
                let tolerance = if comment.contains('~') { 1e-6 } else { 0.0 };
                let close = mismatch(got, &want, |want| tolerance * want.abs()).is_none();
                assert!(close, "rank {rank}: {line}\ngot {:?}", Vec::from_iter(got.numbers()));
            }
        }
    }
}

/// The exit status and the standard error of a rank.
pub fn finish(rank: Child) -> (Option<i32>, String) {
    let output = rank.wait_with_output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

pub fn tensor(dtype: DType, shape: &[usize], elements: &str) -> Tensor {
    let number = |word: &str| {
        word.parse().map_or_else(|_| Number::Float(word.parse().unwrap()), Number::Int)
    };
    let numbers = Vec::from_iter(elements.split_whitespace().map(number));
    assert_eq!(numbers.len(), shape.iter().product::<usize>(), "{elements}");
    Tensor::from_fn(dtype, shape, |index| numbers[index])
}

/// The first difference between the elements, beyond what `allowed` grants a float.
pub fn mismatch(got: &Tensor, want: &Tensor, allowed: impl Fn(f64) -> f64) -> Option<String> {
    if got.numbers().len() != want.numbers().len() {
        return Some(format!("shape {:?}, not {:?}", got.shape(), want.shape()));
    }
    let differs = |(_, pair): &(usize, (Number, Number))| match *pair {
        (Number::Float(x), Number::Float(y)) if y.is_finite() => {
            x.is_nan() || (x - y).abs() > allowed(y)
        }
        (Number::Float(x), Number::Float(y)) if y.is_nan() => !x.is_nan(),
        (x, y) => x != y,
    };
    let (index, (got, want)) = got.numbers().zip(want.numbers()).enumerate().find(differs)?;
    Some(format!("element {index} is {got:?}, not {want:?}"))
}

fn on_rank(lists: &str, rank: usize) -> &str {
    lists.split('|').nth(rank).unwrap_or(lists)
}

/// Reads sizes such as `{2, 0}, 3`.
fn shape_on(sizes: &str, rank: usize) -> Vec<usize> {
    let numbers =
        |text: &str| Vec::from_iter(text.split(',').filter_map(|size| size.trim().parse().ok()));
    let pieces = sizes.split(['{', '}']).enumerate();
    pieces
        .flat_map(|(i, piece)| if i % 2 == 1 { vec![numbers(piece)[rank]] } else { numbers(piece) })
        .collect()
}
