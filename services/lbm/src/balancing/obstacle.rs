//! How a part's trouble becomes the condition of the whole, with the root cause intact.

use fairlead_proto::{Conditions, Error, Kind, READY, Result};
use fairlead_store::{DELETING, Next};

/// Work that is under way, with nothing known to be wrong.
const PENDING: &str = "Pending";

pub fn pending(what: impl std::fmt::Display) -> Error {
    Error::blocked(PENDING, format!("waiting for {what}"))
}

pub fn is_pending(error: &Error) -> bool {
    [PENDING, "Waiting"].contains(&error.reason.as_str()) || error.is_transient()
}

/// Why a part does not have a condition at its present generation.
pub fn of<K: Kind>(part: &K, condition: &str) -> Result<()> {
    let subject = format!("{} {}", K::KIND, part.name());
    match part.condition(condition).filter(|it| it.observed_generation >= part.metadata().generation) {
        Some(condition) if condition.is_true() => Ok(()),
        Some(condition) if condition.reason == PENDING => Err(Error::blocked(PENDING, &condition.message)),
        Some(condition) if condition.reason == "Unavailable" => Err(Error::unavailable(&condition.message)),
        Some(condition) => Err(Error::blocked(&condition.reason, format!("{subject}: {}", condition.message))),
        None => Err(pending(subject)),
    }
}

/// For a clean-up that waits until a part is gone: passes on what holds up the part's own, if anything does.
pub fn await_removal<K: Kind>(part: &K) -> Result<Next> {
    match part.condition(READY).filter(|ready| part.is(DELETING) && ready.reason != DELETING) {
        Some(ready) => Err(Error::blocked(&ready.reason, &ready.message)),
        None => Ok(Next::After(super::LOOK_AGAIN)),
    }
}

/// The first real trouble, else the first thing that is pending.
pub fn worst(results: impl IntoIterator<Item = Result<()>>) -> Result<()> {
    results.into_iter().filter_map(Result::err).min_by_key(is_pending).map_or(Ok(()), Err)
}

/// Sets a condition, but one that holds already does not flicker for what is merely pending.
/// Returns what the condition now says.
pub fn settle(status: &mut impl Conditions, name: &str, generation: i64, result: Result<()>) -> Result<()> {
    let held = status.condition(name).is_some_and(|it| it.is_true() && it.observed_generation >= generation);
    let result = result.or_else(|error| if held && is_pending(&error) { Ok(()) } else { Err(error) });
    status.report(name, generation, result.as_ref().err());
    result
}

/// `Degraded` is there only while it is true.
pub fn degrade(status: &mut impl Conditions, generation: i64, trouble: Option<Error>) {
    match trouble {
        Some(error) => status.set_condition(super::DEGRADED, generation, true, &error.reason, &error.to_string()),
        None => status.remove_condition(super::DEGRADED),
    }
}
