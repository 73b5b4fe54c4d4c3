//! How much each project and each service may have going at once. Past a limit a call is refused, never queued.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fairlead_proto::v1::{Project, Role};
use fairlead_proto::{Code, Error, Result};
use fairlead_store::View;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};

use crate::access::Grant;

/// For a call that is no stream, and for a stream to begin. A client may ask for less.
pub(crate) const DEADLINE: Duration = Duration::from_secs(30);
/// A message counts as one more call for each of these, which is what bounds memory.
pub(crate) const BYTES_PER_CALL: usize = 64 << 10;
const CALLS_PER_PROJECT: usize = 2048;
/// More than one project can take. A service that hangs holds up no calls to the others.
pub(crate) const CALLS_PER_SERVICE: usize = 2 * CALLS_PER_PROJECT;
const REQUESTS_PER_SECOND: NonZeroU32 = NonZeroU32::new(50_000).unwrap();
const WATCHES_PER_PROJECT: usize = 2000;
/// With the agents', fewer than the streams that one connection to a service carries.
const WATCHES: usize = 10_000;
const AGENT_STREAMS: usize = 6000;
/// Anyone can claim to be an agent, so they share one budget that no project draws on. It is no project's name.
const AGENTS: &str = "(agents)";

/// A count of things in use.
#[derive(Clone, Default)]
pub(crate) struct Tally(Arc<AtomicUsize>);

/// A part of a tally, until it is dropped.
pub(crate) struct Held {
    tally: Tally,
    amount: usize,
}

impl Tally {
    pub(crate) fn count(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    pub(crate) fn take(&self, limit: usize) -> Option<Held> {
        let mut held = Held { tally: self.clone(), amount: 0 };
        held.grow(1, limit).then_some(held)
    }
}

impl Held {
    /// Grows in any case, and says whether that kept within the limit.
    pub(crate) fn grow(&mut self, amount: usize, limit: usize) -> bool {
        self.amount += amount;
        amount == 0 || self.tally.0.fetch_add(amount, Ordering::Relaxed) + amount <= limit
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.tally.0.fetch_sub(self.amount, Ordering::Relaxed);
    }
}

pub(crate) fn overloaded(who: &str, limit: usize) -> Error {
    Error::new(Code::Unavailable, "Overloaded", format!("{who} is at its limit of {limit} calls in flight: try again"))
}

/// One call's part of its project's budget.
pub(crate) struct Slot(Held);

impl Slot {
    /// Accounts for a message that has grown from `before` to `after` bytes.
    pub(crate) fn carry(&mut self, before: usize, after: usize) -> Result<()> {
        let fits = self.0.grow(after / BYTES_PER_CALL - before / BYTES_PER_CALL, CALLS_PER_PROJECT);
        if fits { Ok(()) } else { Err(overloaded("the project", CALLS_PER_PROJECT)) }
    }
}

/// One open stream's part of its project's budget, and of the gateway's.
pub(crate) struct Seat {
    _held: [Option<Held>; 2],
}

struct Budget {
    rate: NonZeroU32,
    limiter: DefaultDirectRateLimiter,
    calls: Tally,
    watches: Tally,
}

#[derive(Default)]
pub(crate) struct Limits {
    /// By project. Calls that concern none share the empty name.
    budgets: Mutex<HashMap<String, Arc<Budget>>>,
    pub(crate) watches: Tally,
}

impl Limits {
    fn budget(&self, grant: &Grant, view: &View) -> Arc<Budget> {
        let name = if grant.caller.role == Role::Agent { AGENTS } else { &grant.caller.project };
        let rate = grant.project.as_ref().and_then(|project| NonZeroU32::new(project.spec.requests_per_second));
        let rate = rate.unwrap_or(REQUESTS_PER_SECOND);
        let mut budgets = self.budgets.lock().expect("looking up does not panic");
        let (calls, watches) = match budgets.get(name) {
            Some(budget) if budget.rate == rate => return budget.clone(),
            Some(budget) => (budget.calls.clone(), budget.watches.clone()),
            None => Default::default(),
        };
        budgets.retain(|name, _| ["", AGENTS].contains(&name.as_str()) || view.get::<Project>("", name).is_some());
        // The limiter counts whole nanoseconds between calls.
        let quota = Quota::per_second(rate.min(const { NonZeroU32::new(1_000_000_000).unwrap() }));
        let budget = Arc::new(Budget { rate, limiter: RateLimiter::direct(quota), calls, watches });
        budgets.insert(name.to_owned(), budget.clone());
        budget
    }

    pub(crate) fn admit(&self, grant: &Grant, view: &View) -> Result<Slot> {
        let budget = self.budget(grant, view);
        if budget.limiter.check().is_err() {
            let message =
                format!("the project is at its limit of {} requests a second (requestsPerSecond)", budget.rate);
            return Err(Error::new(Code::ResourceExhausted, "RateLimited", message));
        }
        budget.calls.take(CALLS_PER_PROJECT).map(Slot).ok_or_else(|| overloaded("the project", CALLS_PER_PROJECT))
    }

    pub(crate) fn seat(&self, grant: &Grant, view: &View) -> Result<Seat> {
        let take = |tally: &Tally, limit, who: &str, setting: &str| {
            let message = format!("{who} at its limit of {limit} open watches{setting}");
            tally.take(limit).ok_or_else(|| Error::new(Code::ResourceExhausted, "TooManyWatches", message))
        };
        let watches = &self.budget(grant, view).watches;
        if grant.caller.role == Role::Agent {
            return Ok(Seat { _held: [Some(take(watches, AGENT_STREAMS, "the gateway is", " by agents")?), None] });
        }
        let own = grant.project.as_ref().map(|project| project.spec.max_watches as usize).filter(|limit| *limit > 0);
        let own = take(watches, own.unwrap_or(WATCHES_PER_PROJECT), "the project is", " (maxWatches)")?;
        Ok(Seat { _held: [Some(own), Some(take(&self.watches, WATCHES, "the gateway is", "")?)] })
    }

    pub(crate) fn calls_in_flight(&self, project: &str) -> usize {
        self.budgets.lock().expect("looking up does not panic").get(project).map_or(0, |budget| budget.calls.count())
    }
}

/// Lets something that strangers can set off happen a hundred times a second, and no more.
pub(crate) struct Throttle(DefaultDirectRateLimiter);

impl Default for Throttle {
    fn default() -> Self {
        Self(RateLimiter::direct(Quota::per_second(const { NonZeroU32::new(100).unwrap() })))
    }
}

impl Throttle {
    pub(crate) fn allows(&self) -> bool {
        self.0.check().is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_message_counts_as_many_calls_until_it_is_dropped() {
        let tally = Tally::default();
        let mut slot = Slot(tally.take(CALLS_PER_PROJECT).unwrap());
        slot.carry(0, BYTES_PER_CALL - 1).unwrap();
        slot.carry(BYTES_PER_CALL - 1, 3 * BYTES_PER_CALL).unwrap();
        assert_eq!(tally.count(), 4);
        assert!(tally.take(4).is_none());
        assert_eq!(slot.carry(0, CALLS_PER_PROJECT * BYTES_PER_CALL).unwrap_err().reason, "Overloaded");
        drop(slot);
        assert_eq!(tally.count(), 0);
    }
}
