//! `commsat._native`. Knows nothing of PyTorch; `commsat/_native.pyi` describes it for Python.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::exceptions::PyException;
use pyo3::prelude::*;

pyo3::create_exception!(commsat, Error, PyException, "Bad input, or a check that failed.");

/// Does `work` while Python's other threads run. A panic becomes an error that callers can catch,
/// so that a rank can still tell its peers.
fn detached<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, commsat::Error> + Send,
) -> PyResult<T> {
    let outcome = py.detach(|| match catch_unwind(AssertUnwindSafe(work)) {
        Ok(outcome) => outcome.map_err(|why| why.to_string()),
        Err(_) => Err("commsat has a bug; its standard error says where".to_owned()),
    });
    outcome.map_err(|why| Error::new_err(why.trim_start_matches("error: ").to_owned()))
}

#[pymodule]
mod _native {
    use std::collections::BTreeMap;
    use std::ffi::OsString;
    use std::path::PathBuf;
    use std::sync::{Mutex, PoisonError};
    use std::time::Duration;

    use commsat::embedded;
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::Error;
    use super::detached;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const HELPERS: &str = embedded::HELPERS;

    #[pyfunction]
    fn run_command(py: Python<'_>, interpreter: PathBuf, arguments: Vec<OsString>) -> u8 {
        py.detach(|| embedded::run_command(interpreter, arguments))
    }

    #[pyclass(frozen)]
    struct Program(embedded::Program);

    #[pymethods]
    impl Program {
        #[staticmethod]
        fn read(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<Self> {
            detached(py, || embedded::Program::read(&arguments).map(Self))
        }

        #[staticmethod]
        fn parse(
            py: Python<'_>,
            entry: PathBuf,
            files: BTreeMap<PathBuf, String>,
        ) -> PyResult<Self> {
            detached(py, || embedded::Program::parse(entry, files).map(Self))
        }

        fn with_guesses_accepted(&self) -> Self {
            Self(self.0.with_guesses_accepted())
        }

        fn text(&self) -> String {
            self.0.text()
        }

        fn python(&self, py: Python<'_>, only_rank: Option<usize>) -> PyResult<String> {
            detached(py, || self.0.python(only_rank))
        }

        fn save(&self, py: Python<'_>, path: PathBuf, form: Option<&str>) -> PyResult<()> {
            detached(py, || self.0.save(&path, form))
        }

        fn replicas(&self) -> Vec<Vec<Vec<usize>>> {
            self.0.replicas()
        }
    }

    #[pyclass(frozen)]
    struct RankPlan(embedded::RankPlan);

    #[pymethods]
    impl RankPlan {
        #[new]
        fn new(py: Python<'_>, program: &Program, rank: usize, ranks: usize) -> PyResult<Self> {
            detached(py, || embedded::RankPlan::new(&program.0, rank, ranks).map(Self))
        }

        fn tensors(&self) -> [Vec<embedded::TensorType>; 2] {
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
    struct OnCuda(Mutex<embedded::OnCuda>);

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

    #[pyclass(frozen)]
    struct Request(embedded::Request);

    #[pymethods]
    impl Request {
        #[new]
        fn new(py: Python<'_>, arguments: Vec<String>) -> PyResult<Self> {
            detached(py, || embedded::Request::new(&arguments).map(Self))
        }

        fn load(&self, py: Python<'_>) -> PyResult<Optimizer> {
            detached(py, || self.0.load().map(Optimizer))
        }
    }

    #[pyclass(frozen)]
    struct Optimizer(embedded::Optimizer);

    #[pymethods]
    impl Optimizer {
        fn description(&self) -> String {
            self.0.description()
        }

        fn optimize(&self, py: Python<'_>, input: &Program, verify: bool) -> PyResult<Outcome> {
            detached(py, || self.0.optimize(&input.0, verify).map(Outcome))
        }
    }

    #[pyclass(frozen)]
    struct Outcome(embedded::Outcome);

    #[pymethods]
    impl Outcome {
        fn plan(&self) -> Program {
            Program(self.0.plan())
        }

        fn report(&self) -> String {
            self.0.report()
        }

        fn summary(&self) -> String {
            self.0.summary()
        }

        fn html(&self) -> String {
            self.0.html()
        }
    }
}
