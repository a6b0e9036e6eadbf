//! Rejoins a factorization with its check. Tracing splits the pure `linalg_cholesky`, for one, into
//! `linalg_cholesky_ex` and a call that raises its errors, which as an effect would pin its operand.

use std::collections::HashSet;

use super::opaque::Uses;
use crate::import::torch::program::{Argument, Body, GETITEM, Statement};

pub(super) const CHECK: &str = "aten._linalg_check_errors.default";

/// The operators that take `check_errors`, each with the result that holds its error codes.
const CHECKABLE: &[(&str, i64)] = &[
    ("aten.linalg_cholesky_ex.default", 1),
    ("aten.linalg_inv_ex.default", 1),
    ("aten._linalg_solve_ex.default", 3),
];

/// The positions of the calls that are checked at once and whose result is used, and of their checks.
pub(super) fn pairs(body: &Body, uses: &Uses) -> HashSet<usize> {
    let statements = &body.statements;
    let pair = |end: usize| {
        let start = statements[..end].iter().rposition(|other| &*other.target != GETITEM)?;
        let (call, picks) = (&statements[start], &statements[start + 1..end]);
        let (_, codes) = CHECKABLE.iter().find(|(target, _)| *target == &*call.target)?;
        let result =
            |index| picks.iter().find(|pick| is_pick(pick, call, index)).map(|pick| &pick.name);
        let Argument::Variable(checked) = statements[end].arguments.first()? else { return None };
        (checked == result(*codes)? && uses.is_used(result(0)?)).then_some([start, end])
    };
    let checks = (0..statements.len()).filter(|&position| &*statements[position].target == CHECK);
    checks.filter_map(pair).flatten().collect()
}

fn is_pick(pick: &Statement, call: &Statement, index: i64) -> bool {
    matches!(&*pick.arguments, [Argument::Variable(whole), Argument::Int(own)]
        if *whole == call.name && *own == index)
}
