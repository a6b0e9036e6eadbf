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

    use commsat::embedded;
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::Error;
    use super::detached;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn run_command(py: Python<'_>, interpreter: PathBuf, arguments: Vec<OsString>) -> u8 {
        py.detach(|| embedded::run_command(interpreter, arguments))
    }

    #[pyclass(frozen)]
    struct Program(embedded::Program);

    #[pymethods]
    impl Program {
        #[staticmethod]
        fn read(py: Python<'_>, paths: Vec<PathBuf>, world_size: Option<usize>) -> PyResult<Self> {
            detached(py, || embedded::Program::read(&paths, world_size).map(Self))
        }

        #[staticmethod]
        fn parse(
            py: Python<'_>,
            entry: PathBuf,
            files: BTreeMap<PathBuf, String>,
        ) -> PyResult<Self> {
            detached(py, || embedded::Program::parse(entry, files).map(Self))
        }

        fn text(&self) -> String {
            self.0.text()
        }

        fn python(&self, py: Python<'_>, only_rank: Option<usize>) -> PyResult<String> {
            detached(py, || self.0.python(only_rank))
        }

        fn save(&self, py: Python<'_>, path: PathBuf, form: &str) -> PyResult<()> {
            detached(py, || self.0.save(&path, form))
        }

        fn replicas(&self) -> Vec<Vec<Vec<usize>>> {
            self.0.replicas()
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
