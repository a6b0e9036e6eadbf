//! Translates a rank's sends and receives to the permutes that they were matched into.

use itertools::Itertools;

use super::Translator;
use super::value::{Call, Stop, Translated, Value};
use crate::import::torch::messages::{Place, Round};
use crate::import::torch::program::Statement;
use crate::ir::{DType, Int, NodeId, Op};

/// A permute, with what the rank has posted for it so far.
pub(super) struct Underway<'a> {
    round: &'a Round,
    sent: Option<NodeId>,
    buffer: Option<Value>,
}

impl<'a> Underway<'a> {
    pub fn new(round: &'a Round) -> Self {
        Self { round, sent: None, buffer: None }
    }
}

impl Translator<'_> {
    /// The value of `statement`, if it posts sends or receives that belong to permutes.
    pub(super) fn message(
        &mut self,
        statement: &Statement,
        call: &Call,
    ) -> Translated<Option<Value>> {
        let posts = |underway: &Underway| {
            let mut places = underway.round.send.iter().chain(&underway.round.receive);
            places.any(|(name, _)| *name == statement.name)
        };
        if call.namespace != "_c10d_functional" || !self.rounds.iter().any(posts) {
            return Ok(None);
        }
        let place = |index| (statement.name.clone(), index);
        Ok(Some(match &*call.arguments {
            [_, _, _, Value::List(tensors), _] => {
                let each = tensors.iter().enumerate().map(|(i, x)| self.post(&place(i), x));
                Value::List(each.try_collect()?)
            }
            [tensor, ..] => self.post(&place(0), tensor)?,
            [] => return Err(Stop::Unsupported),
        }))
    }

    /// Launches the permute once the rank has posted all its part. Returns what there is to wait for.
    fn post(&mut self, place: &Place, given: &Value) -> Translated<Value> {
        let is_here = |own: &Option<Place>| own.as_ref() == Some(place);
        let is_its = |x: &Underway| is_here(&x.round.send) || is_here(&x.round.receive);
        let index = self.rounds.iter().position(is_its).ok_or(Stop::Unsupported)?;
        let tensor = Value::Tensor(*given.tensors().first().ok_or(Stop::Unsupported)?);
        let (round, ty) = (self.rounds[index].round, self.type_of(&tensor)?);
        let handle = if is_here(&round.send) {
            self.rounds[index].sent = Some(self.read(&tensor)?);
            self.b.full(0i64, &[Int::Const(0)], DType::F32).map(|nothing| self.fresh(nothing))?
        } else {
            self.rounds[index].buffer = Some(tensor);
            given.clone()
        };
        let Underway { sent, buffer, .. } = &self.rounds[index];
        if (sent.is_some(), buffer.is_some()) != (round.send.is_some(), round.receive.is_some()) {
            return Ok(handle);
        }
        let buffer = buffer.clone();
        let sent = sent.map_or_else(|| self.b.full(0i64, &ty.shape, ty.dtype), Ok)?;
        let attrs = vec![round.source.into(), round.group.as_str().into()];
        let arrived = self.b.push(Op::Permute, attrs, &[sent], self.b.ty(sent)?.into());
        self.b.launch(arrived);
        if let Some(buffer) = buffer {
            if self.type_of(&buffer)? != self.b.ty(sent)? {
                return Err("it receives another type than it sends".to_owned().into());
            }
            self.memory.write(&mut self.b, buffer.tensor()?, arrived)?;
        }
        Ok(handle)
    }
}
