//! When each resource is next due for a pass. At most one pass runs for a resource at a time.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use tokio::time::Instant;

use crate::Key;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(30);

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
}

pub(crate) enum Finish {
    Again(Duration),
    Failed,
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

    /// Takes a resource that is due, and counts it as running.
    pub(crate) fn start(&mut self) -> Option<Key> {
        self.next_due().filter(|due| *due <= Instant::now())?;
        let (_, key) = self.schedule.pop_first()?;
        let entry = self.entries.get_mut(&key)?;
        (entry.due, entry.running) = (None, true);
        Some(key)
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
            Finish::Failed => {
                entry.failures += 1;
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
