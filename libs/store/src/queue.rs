//! When each resource is next due for a pass. At most one pass runs for a resource at a time.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use fairlead_rpc::telemetry::trace::Cause;
use tokio::time::Instant;

use crate::Key;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(30);
/// How long the passes over a resource that does not become ready stay in the trace of their cause.
const TRACED: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Queue {
    entries: HashMap<Key, Entry>,
    schedule: BTreeSet<(Instant, Key)>,
}

#[derive(Default)]
struct Entry {
    /// Set while it is in the schedule.
    due: Option<Instant>,
    running: bool,
    /// The newest cause to wake it that came while it was running: its own revision, or `i64::MAX` for any other.
    woken: Option<i64>,
    /// The last revision that a pass wrote itself.
    written: i64,
    failures: u32,
    /// The trace that its passes belong to, and since when.
    cause: Option<(Cause, Instant)>,
}

pub(crate) enum Finish {
    Again(Duration),
    Failed { advanced: bool },
    Gone,
}

impl Queue {
    pub(crate) fn wake(&mut self, key: &Key) {
        self.changed(key, i64::MAX);
    }

    /// The resource itself changed. That wakes it, unless its own pass wrote the change.
    pub(crate) fn changed(&mut self, key: &Key, revision: i64) {
        let entry = self.entries.entry(key.clone()).or_default();
        if entry.running {
            entry.woken = entry.woken.max(Some(revision));
        } else if revision > entry.written {
            self.schedule(key, Instant::now());
        }
    }

    /// Puts the coming passes in the trace of an edit of the resource.
    pub(crate) fn edited_by(&mut self, key: &Key, cause: &Cause) {
        if let Some(entry) = self.entries.get_mut(key) {
            entry.cause = (!cause.is_none()).then(|| (cause.clone(), Instant::now()));
        }
    }

    /// Puts them in the trace of another resource's change, unless they are in one.
    pub(crate) fn attribute(&mut self, key: &Key, cause: &Cause) {
        if !cause.is_none() && self.entries.get(key).is_some_and(|entry| entry.cause.is_none()) {
            self.edited_by(key, cause);
        }
    }

    /// Keeps the trace of work that is another replica's for now, since its lease may come here before it is done.
    pub(crate) fn remember(&mut self, key: &Key, cause: Cause) {
        if !cause.is_none() {
            self.entries.entry(key.clone()).or_default().cause = Some((cause, Instant::now()));
        }
    }

    pub(crate) fn cause(&self, key: &Key) -> Cause {
        let cause = self.entries.get(key).and_then(|entry| entry.cause.as_ref());
        cause.filter(|(_, since)| since.elapsed() < TRACED).map(|(cause, _)| cause.clone()).unwrap_or_default()
    }

    /// A pass has left the resource ready. That ends its trace, unless another is due already.
    pub(crate) fn settled(&mut self, key: &Key) {
        if let Some(entry) = self.entries.get_mut(key).filter(|entry| entry.due.is_none_or(|due| due > Instant::now()))
        {
            entry.cause = None;
        }
    }

    fn schedule(&mut self, key: &Key, due: Instant) {
        let entry = self.entries.entry(key.clone()).or_default();
        if entry.due.is_none_or(|old| due < old) {
            if let Some(old) = entry.due.replace(due) {
                self.schedule.remove(&(old, key.clone()));
            }
            self.schedule.insert((due, key.clone()));
        }
    }

    pub(crate) fn next_due(&self) -> Option<Instant> {
        self.schedule.first().map(|(due, _)| *due)
    }

    /// Takes a resource that is due, and counts it as running. Also says how long it has waited.
    pub(crate) fn start(&mut self) -> Option<(Key, Duration)> {
        self.next_due().filter(|due| *due <= Instant::now())?;
        let (due, key) = self.schedule.pop_first()?;
        let entry = self.entries.get_mut(&key)?;
        (entry.due, entry.running) = (None, true);
        Some((key, due.elapsed()))
    }

    pub(crate) fn finish(&mut self, key: &Key, finish: Finish, written: i64) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        (entry.running, entry.written) = (false, written);
        let woken = entry.woken.take().is_some_and(|revision| revision > written);
        let pause = match finish {
            Finish::Again(pause) => {
                entry.failures = 0;
                pause
            }
            Finish::Failed { advanced } => {
                entry.failures = if advanced { 1 } else { entry.failures + 1 };
                let pause = FIRST_RETRY.saturating_mul(2_u32.saturating_pow(entry.failures - 1));
                pause.min(LAST_RETRY).mul_f64(rand::random_range(0.75..1.25))
            }
            Finish::Gone if woken => Duration::ZERO,
            Finish::Gone => {
                self.entries.remove(key);
                return;
            }
        };
        self.schedule(key, Instant::now() + if woken { Duration::ZERO } else { pause });
    }
}
