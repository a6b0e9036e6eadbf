//! The statements that only the PyTorch backend writes into its dumps.
//!
//! It keeps the nodes that commsat does not model, and knows more of them than their names say.

use super::{Arguments, Uses};
use crate::import::torch::aten::value::{Call, Stop, Translated, Value};
use crate::import::torch::aten::{Translator, recorded_type};
use crate::import::torch::program::{Recorded, Statement};
use crate::ir::{Attr, Purity, Type};

impl Translator<'_> {
    /// `size()` is the integer that its annotation spells. `kept(target, purity, number, ...)` is
    /// an opaque call that writes none of its arguments.
    pub(in crate::import::torch::aten) fn of_backend(
        &mut self,
        statement: &Statement,
        call: &Call,
        uses: &Uses,
    ) -> Translated<Value> {
        let (target, purity, number, rest) = match (call.name, &*call.arguments, call.recorded) {
            ("size", [], Recorded::Integer(size)) => return Ok(Value::Int(size.clone())),
            ("kept", [target, purity, number, rest @ ..], _) => (target, purity, number, rest),
            _ => return Err(Stop::Unsupported),
        };
        let inner = Call { arguments: rest.to_vec(), ..call.clone() };
        let mut arguments = Arguments { written: &[], operands: vec![] };
        let args = arguments.of_call(self, &inner)?;
        let ty = uses.result(statement, Type::Unknown).unwrap_or(recorded_type(call.recorded));
        let target = target.text()?;
        let collectives = self.inner_collectives(target, &inner, &args, &arguments.operands, &ty);
        let purity = if collectives.is_empty() { purity.text()? } else { Purity::Effectful.name() };
        let attrs = [
            ("target", target.into()),
            ("args", args),
            ("result", ty.into()),
            ("purity", purity.into()),
            ("collectives", Attr::list(collectives)),
            ("kept", number.int()?.into()),
        ];
        let whole = self.add_call(statement, &arguments.operands, &attrs)?;
        self.unpack(whole)
    }
}
