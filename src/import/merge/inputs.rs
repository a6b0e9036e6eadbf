//! The inputs of the merged graph: their types, where they are equal, and their stored values.

use std::sync::Arc;

use itertools::Itertools;

use super::emit::Emitter;
use super::likeness::{Outline, Tuple, members};
use super::world::Guess;
use crate::diagnostic::{Diagnostic, Error, Result};
use crate::import::job::Job;
use crate::import::torch::program::Stored;
use crate::import::trace::Trace;
use crate::ir::{Attr, Group, NodeId};

/// Matches the ranks' inputs by name, with the values that they hold when the program ends.
pub(super) fn pair_inputs(job: &Job, traces: &[Trace]) -> Result<(Vec<Tuple>, Vec<Tuple>)> {
    let by_name = traces
        .iter()
        .map(|trace| trace.inputs.iter().into_group_map_by(|(id, _)| &*trace[*id].name));
    let by_name = by_name.collect_vec();
    let names = traces
        .iter()
        .flat_map(|trace| trace.inputs.iter().map(move |(id, _)| (&*trace[*id].name, trace, *id)));
    let (mut inputs, mut finals) = (vec![], vec![]);
    for (name, first, model) in names.unique_by(|(name, ..)| *name) {
        let steps = traces.iter().zip(&by_name).map(|(trace, by_name)| {
            let own = match by_name.get(name).map(Vec::as_slice) {
                Some(&[&(id, last)]) if Outline::of(trace, id) == Outline::of(first, model) => {
                    return Ok((Some(id), Some(last)));
                }
                Some([(id, _)]) => trace[*id].ty.to_string(),
                Some(_) => "listed twice".to_owned(),
                None => "missing".to_owned(),
            };
            let (ty, rank, file) = (&first[model].ty, trace.rank, &trace.file);
            let why = format!(
                "input `{name}` is {ty} on rank {}, but {own} on rank {rank} ({file})",
                first.rank
            );
            Err(Diagnostic::error(why).note("the ranks' inputs may differ only in their sizes"))
        });
        let (steps, lasts) = steps.process_results(|steps| steps.unzip())?;
        inputs.push(steps);
        finals.push(lasts);
    }
    if let Some(stray) = job.replicated.keys().find(|name| !by_name[0].contains_key(name.as_str()))
    {
        let file = job.file.as_deref().unwrap_or_default();
        let error =
            Diagnostic::error(format!("{file}: `replicated` names `{stray}`, which is no input"));
        return Err(error.suggest(stray, by_name[0].keys().copied()).into());
    }
    Ok((inputs, finals))
}

impl Emitter<'_> {
    pub fn input(&mut self, steps: &Tuple) -> Result<NodeId> {
        let steps = members(steps).map(|(trace, id)| &self.traces[trace][id]).collect_vec();
        let (name, job) = (&steps[0].name, self.world.job);
        let refuse = |why: String| {
            Error::new(format!("{}: {why}", job.file.as_deref().unwrap_or(&self.traces[0].file)))
        };
        let types = steps.iter().map(|step| Attr::Type(step.ty.clone())).collect_vec();
        let mut guess = Guess::None;
        let Attr::Type(ty) = self.world.spread(&types.iter().collect_vec(), None, &mut guess)
        else {
            unreachable!("types spread to a type");
        };
        let stored: Option<Vec<&Stored>> =
            self.traces.iter().map(|trace| trace.stored.get(name)).collect();
        let is_shared_constant = stored.as_ref().is_some_and(|each| {
            each[0].is_constant
                && each.iter().map(|stored| &stored.bytes).all_equal()
                && types.iter().all_equal()
        });
        let replicated = job.replicated.get(&**name).cloned();
        let replicated =
            replicated.or_else(|| is_shared_constant.then(|| Group::world(job.world_size)));
        let id = self.graph.add_input(name, ty, replicated.clone()).map_err(refuse)?;
        let data = stored
            .map(|each| self.data(name, &each, replicated.as_ref()))
            .transpose()
            .map_err(refuse)?;
        match data {
            Some(Some(data)) => drop(self.graph.stored.insert(name.to_string(), data)),
            Some(None) => self
                .assumptions
                .add(name, "the value is an input, since not every rank's is stored".to_owned()),
            None => {}
        }
        self.note(name, guess, None);
        Ok(id)
    }

    /// Returns each rank's stored value, if every rank has a graph or replicates one that does.
    fn data(
        &self,
        name: &str,
        each: &[&Stored],
        sets: Option<&Group>,
    ) -> Result<Option<Vec<Arc<[u8]>>>, String> {
        let mut data = vec![None; self.world.size()];
        for (&rank, stored) in self.world.traced.iter().zip(each) {
            if data[rank].as_ref().is_some_and(|bytes| *bytes != stored.bytes) {
                return Err(format!(
                    "`{name}` is said to be replicated, but rank {rank} stores other values than its peers"
                ));
            }
            if data[rank].is_none() {
                for &peer in sets.map_or(&[rank][..], |sets| sets.peers(rank)) {
                    data[peer] = Some(stored.bytes.clone());
                }
            }
        }
        Ok(data.into_iter().collect())
    }
}
