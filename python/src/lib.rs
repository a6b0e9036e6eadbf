//! `commsat._native`. Knows nothing of PyTorch; `commsat/_native.pyi` describes it for Python.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

pyo3::create_exception!(commsat, Error, PyException, "Bad input, or a check that failed.");

/// Does `work` while Python's other threads run.
fn detached<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, commsat::Error> + Send,
) -> PyResult<T> {
    py.detach(|| caught(work))
}

/// A panic becomes an error that callers can catch, so that a rank can still tell its peers.
fn caught<T>(work: impl FnOnce() -> Result<T, commsat::Error>) -> PyResult<T> {
    let outcome = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(outcome) => outcome.map_err(|why| why.to_string()),
        Err(_) => Err("commsat has a bug; its standard error says where".to_owned()),
    };
    outcome.map_err(|why| Error::new_err(why.trim_start_matches("error: ").to_owned()))
}

/// Reads a JSON object of options. Each is first read alone, since serde's errors name no field.
fn options<T: DeserializeOwned>(json: &str) -> PyResult<T> {
    let refusal = |why| Error::new_err(format!("invalid options {json}: {why}"));
    let given: Map<String, Value> = serde_json::from_str(json).map_err(refusal)?;
    for (name, value) in &given {
        T::deserialize(json!({ name: value })).map_err(|why| invalid(name, value, &why))?;
    }
    T::deserialize(Value::Object(given)).map_err(refusal)
}

fn invalid(name: &str, value: &Value, why: &serde_json::Error) -> PyErr {
    Error::new_err(format!("invalid value {value} for `{name}`: {why}"))
}

#[pymodule]
mod _native {
    use std::collections::BTreeMap;
    use std::ffi::OsString;
    use std::path::PathBuf;
    use std::sync::{Mutex, PoisonError};
    use std::time::Duration;

    use commsat::python::{self, declared, live};
    use commsat::{Form, Target};
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::Error;
    use super::{caught, detached, invalid, options};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const HELPERS: &str = python::HELPERS;

    #[pyfunction]
    fn run_command(py: Python<'_>, interpreter: PathBuf, arguments: Vec<OsString>) -> u8 {
        py.detach(|| python::run_command(interpreter, arguments))
    }

    #[pyfunction]
    fn options_in(py: Python<'_>, path: PathBuf) -> PyResult<String> {
        detached(py, || live::options_in(&path))
    }

    #[pyfunction]
    fn preset(py: Python<'_>, name: &str, ranks_per_node: usize) -> PyResult<String> {
        detached(py, || live::preset(name, ranks_per_node))
    }

    #[pyfunction]
    fn gather_us(py: Python<'_>, cluster: &str, ranks: usize, bytes: u64) -> PyResult<f64> {
        detached(py, || live::gather_us(cluster, ranks, bytes))
    }

    #[pyclass(frozen)]
    struct CacheEntry(python::CacheEntry);

    #[pymethods]
    impl CacheEntry {
        #[new]
        fn new(folder: &str, key: String) -> Self {
            Self(python::CacheEntry::new(folder, key))
        }

        fn read(&self, py: Python<'_>) -> Option<Vec<u8>> {
            py.detach(|| self.0.read())
        }

        fn write(&self, py: Python<'_>, content: &[u8]) {
            py.detach(|| self.0.write(content));
        }
    }

    #[pyclass(frozen)]
    struct Program(commsat::Program);

    #[pymethods]
    impl Program {
        #[staticmethod]
        fn read(py: Python<'_>, paths: Vec<PathBuf>, json: &str) -> PyResult<Self> {
            let options = options(json)?;
            detached(py, || commsat::Program::read(&paths, &options).map(Self))
        }

        #[staticmethod]
        fn parse(py: Python<'_>, text: &str) -> PyResult<Self> {
            detached(py, || commsat::Program::parse(text).map(Self))
        }

        #[staticmethod]
        fn from_dumps(
            py: Python<'_>,
            dumps: Vec<String>,
            groups: BTreeMap<String, Vec<usize>>,
            replicated: BTreeMap<String, Vec<Vec<usize>>>,
        ) -> PyResult<Self> {
            detached(py, || commsat::Program::from_dumps(&dumps, groups, replicated).map(Self))
        }

        fn with_guesses_accepted(&self) -> Self {
            Self(self.0.clone().with_guesses_accepted())
        }

        fn with_sources(&self, sources: BTreeMap<String, String>) -> Self {
            Self(live::with_sources(&self.0, &sources))
        }

        fn groups(&self) -> Vec<Vec<usize>> {
            live::groups(&self.0)
        }

        fn world_size(&self) -> usize {
            live::world_size(&self.0)
        }

        fn text(&self) -> String {
            self.0.text()
        }

        fn python(&self, py: Python<'_>, only_rank: Option<usize>) -> PyResult<String> {
            detached(py, || self.0.python(only_rank))
        }

        fn save(&self, py: Python<'_>, path: PathBuf, form: Option<&str>) -> PyResult<()> {
            let parse = |name: &str| {
                serde_json::from_value(name.into())
                    .map_err(|why| invalid("form", &name.into(), &why))
            };
            let form = form.map_or(Ok(Form::of(&path)), parse)?;
            detached(py, || self.0.save(&path, form))
        }

        fn replicas(&self) -> Vec<Vec<Vec<usize>>> {
            self.0.replicas()
        }
    }

    #[pyclass(frozen)]
    struct RankPlan(python::RankPlan);

    #[pymethods]
    impl RankPlan {
        #[new]
        fn new(py: Python<'_>, program: &Program, rank: usize, ranks: usize) -> PyResult<Self> {
            detached(py, || python::RankPlan::new(&program.0, rank, ranks).map(Self))
        }

        fn tensors(&self) -> [Vec<python::TensorType>; 2] {
            self.0.tensors()
        }

        fn updated(&self) -> Vec<String> {
            self.0.updated().to_vec()
        }

        fn stored(&self, name: &str) -> Option<&[u8]> {
            self.0.stored(name)
        }

        fn load(
            &self,
            py: Python<'_>,
            device: usize,
            seconds: f64,
            share: Py<PyAny>,
        ) -> PyResult<OnCuda> {
            let timeout = Duration::try_from_secs_f64(seconds)
                .map_err(|_| Error::new_err("`timeout` must not be negative"))?;
            let share = Box::new(move |message: Vec<u8>| {
                Python::attach(|py| {
                    let all = share.call1(py, (message,)).and_then(|all| all.extract(py));
                    all.map_err(|why| why.value(py).to_string())
                })
            });
            detached(py, || self.0.load(device, timeout, share).map(Mutex::new).map(OnCuda))
        }
    }

    #[pyclass(frozen)]
    struct OnCuda(Mutex<python::OnCuda>);

    #[pymethods]
    impl OnCuda {
        fn ready(&self, py: Python<'_>) -> PyResult<Vec<String>> {
            detached(py, || self.0.lock().unwrap_or_else(PoisonError::into_inner).ready())
        }

        fn run(&self, py: Python<'_>, addresses: Vec<u64>) -> PyResult<()> {
            detached(py, || self.0.lock().unwrap_or_else(PoisonError::into_inner).run(addresses))
        }

        fn unload(&self, py: Python<'_>) {
            py.detach(|| self.0.lock().unwrap_or_else(PoisonError::into_inner).unload());
        }
    }

    /// Its calls keep the GIL, since letting go of it costs more than a launch.
    #[pyclass(frozen)]
    struct Operators(Mutex<python::Operators>);

    impl Operators {
        fn with<T>(
            &self,
            work: impl FnOnce(&mut python::Operators) -> Result<T, commsat::Error>,
        ) -> PyResult<T> {
            caught(|| work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner)))
        }
    }

    #[pymethods]
    impl Operators {
        #[new]
        fn new(py: Python<'_>, device: usize) -> PyResult<Self> {
            detached(py, || python::Operators::open(device).map(Mutex::new).map(Self))
        }

        fn can_signal(&self, uuid: [u8; 16]) -> PyResult<bool> {
            self.with(|all| all.can_signal(&uuid))
        }

        fn product(
            &self,
            is_bf16: bool,
            matrices: Vec<python::Matrices>,
            factors: [f64; 2],
            symmetric: bool,
        ) -> PyResult<(usize, usize)> {
            self.with(|all| all.product(is_bf16, &matrices, factors, symmetric))
        }

        fn collective(
            &self,
            plan: &RankPlan,
            ranks: Vec<usize>,
            processors: usize,
            timeout: Duration,
        ) -> PyResult<(usize, usize)> {
            self.with(|all| all.collective(&plan.0, ranks, processors, timeout))
        }

        fn launch(
            &self,
            number: usize,
            stream: u64,
            arenas: Vec<u64>,
            tensors: Vec<u64>,
        ) -> PyResult<()> {
            self.with(|all| all.launch(number, stream, &arenas, &tensors))
        }
    }

    #[pyclass(frozen)]
    struct Options(commsat::Options);

    #[pymethods]
    impl Options {
        #[new]
        fn new(json: &str) -> PyResult<Self> {
            options(json).map(Self)
        }

        fn json(&self) -> String {
            serde_json::json!(self.0).to_string()
        }
    }

    #[pyclass(frozen)]
    struct Optimizer(commsat::Optimizer);

    #[pymethods]
    impl Optimizer {
        #[new]
        fn new(py: Python<'_>, options: &Options) -> PyResult<Self> {
            detached(py, || {
                Ok(Self(
                    commsat::Optimizer::new(&options.0, Target::pytorch())?.with_progress_bar(),
                ))
            })
        }

        fn for_job(
            &self,
            py: Python<'_>,
            cluster: Option<&str>,
            tf32: bool,
            has_own_lengths: bool,
            kernels: bool,
        ) -> PyResult<Self> {
            detached(py, || {
                live::for_job(&self.0, cluster, tf32, has_own_lengths, kernels).map(Self)
            })
        }

        fn rewrite(&self, py: Python<'_>, input: &Program) -> PyResult<Optimization> {
            detached(py, || live::rewrite(&self.0, &input.0).map(Optimization))
        }

        fn reasons(&self, py: Python<'_>, program: &Program) -> PyResult<Vec<[String; 3]>> {
            detached(py, || live::reasons(&self.0, &program.0))
        }

        fn declarations(&self) -> String {
            declared::declarations(&self.0)
        }

        fn claims(
            &self,
            py: Python<'_>,
            call: &Program,
            rank: usize,
        ) -> PyResult<(String, Option<Program>)> {
            let (claims, definition) = detached(py, || declared::claims(&self.0, &call.0, rank))?;
            Ok((claims, definition.map(Program)))
        }

        fn description(&self) -> String {
            self.0.description()
        }

        fn optimize(
            &self,
            py: Python<'_>,
            input: &Program,
            verify: bool,
        ) -> PyResult<Optimization> {
            detached(py, || Ok(Optimization(self.0.optimize(&input.0, verify)?)))
        }
    }

    #[pyclass]
    struct Optimization(commsat::Optimization);

    #[pymethods]
    impl Optimization {
        fn set_baseline(
            &mut self,
            py: Python<'_>,
            optimizer: &Optimizer,
            json: &str,
        ) -> PyResult<()> {
            let baseline = options(json)?;
            detached(py, || live::set_baseline(&optimizer.0, &mut self.0, &baseline))
        }

        fn plan(&self) -> Program {
            Program(self.0.plan())
        }

        fn report(&self) -> String {
            self.0.report().to_string()
        }

        fn summary(&self) -> String {
            self.0.summary()
        }

        fn html(&self) -> String {
            self.0.html()
        }
    }
}
