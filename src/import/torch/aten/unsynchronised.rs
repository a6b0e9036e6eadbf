//! Finds host reads of a non-blocking copy, which PyTorch does not wait for and a plan always does.

use std::collections::HashMap;

use itertools::Itertools;

use super::value::split_target;
use crate::import::torch::program::{Argument, Body, Statement};

/// A warning if `body` has such copies. Only the order of the statements can make a read safe
/// there, and a compiler may change that.
pub(super) fn warning(body: &Body) -> Option<String> {
    let (mut copy_behind, mut read) = (HashMap::<&str, &str>::new(), vec![]);
    for statement in &body.statements {
        let (name, mut variables) = (split_target(&statement.target).1, vec![]);
        statement.walk(&mut |argument| {
            if let Argument::Variable(name) = argument {
                variables.push(&**name);
            }
        });
        let device = statement.recorded.layout().and_then(|layout| layout.device.as_deref());
        let copy = variables.iter().find_map(|variable| copy_behind.get(variable)).copied();
        if matches!(name, "item" | "_local_scalar_dense") {
            read.extend(copy);
        } else if device.is_none_or(|device| device == "cpu") {
            let own = is_non_blocking(statement).then_some(&*statement.name);
            let overwritten = variables.first().filter(|_| name == "copy_").copied();
            for variable in overwritten.into_iter().chain([&*statement.name]) {
                copy_behind.extend(own.or(copy).map(|copy| (variable, copy)));
            }
        }
    }
    let mut copies = read.into_iter().unique();
    let (first, others) = (copies.next()?, copies.count());
    let others = if others == 0 { String::new() } else { format!(" (and {others} more like it)") };
    Some(format!(
        "`{first}`{others} has arrived when the host reads it: a plan waits for that non-blocking \
         copy, but your program does not"
    ))
}

fn is_non_blocking(statement: &Statement) -> bool {
    let position = match split_target(&statement.target) {
        (_, "to", "device") => Some(3),
        (_, "copy" | "copy_" | "device_put", _) | (_, "to", "dtype" | "other") => Some(2),
        _ => None,
    };
    let named = statement.keywords.iter().find(|(name, _)| &**name == "non_blocking");
    let flag = named.map(|(_, flag)| flag).or_else(|| statement.arguments.get(position?));
    matches!(flag, Some(Argument::Bool(true)))
}
