//! A write that waits for the writer, and how many of them make a batch.

use fairlead_proto::{Error, Result};
use fairlead_rpc::telemetry::trace::Cause;
use tokio::sync::{mpsc, oneshot};

use crate::lease::Shards;
use crate::{Key, Tx};

/// A batch takes no more jobs once they name this many resources, which bounds its memory and its hold on the lock.
const MAX_BATCH: usize = 1024;

pub(crate) type Jobs = mpsc::Receiver<Box<dyn Job>>;

/// Adds the jobs that are waiting, and drops those that nobody waits for.
pub(crate) fn fill(batch: &mut Vec<Box<dyn Job>>, waiting: &mut Jobs) {
    let weight = |job: &dyn Job| job.keys().len().max(1);
    let mut total: usize = batch.iter().map(|job| weight(&**job)).sum();
    while total < MAX_BATCH
        && let Ok(job) = waiting.try_recv()
    {
        total += weight(&*job);
        batch.push(job);
    }
    batch.retain(|job| !job.abandoned());
}

/// A queued write, with its result type erased.
pub(crate) trait Job: Send {
    fn keys(&self) -> &[Key];
    /// The resource whose lease the write needs.
    fn fence(&self) -> Option<&Key>;
    /// May be called again, if its batch failed for another job's sake.
    fn run(&mut self, tx: &mut Tx<'_>, leased: Shards);
    fn abandoned(&self) -> bool;
    fn reply(self: Box<Self>, committed: Result<()>);
}

pub(crate) struct Write<T, F> {
    pub(crate) keys: Vec<Key>,
    pub(crate) fence: Option<Key>,
    pub(crate) cause: Cause,
    pub(crate) write: F,
    pub(crate) result: Option<Result<T>>,
    pub(crate) caller: oneshot::Sender<Result<T>>,
}

impl<T: Send, F: FnMut(&mut Tx<'_>) -> Result<T> + Send> Job for Write<T, F> {
    fn keys(&self) -> &[Key] {
        &self.keys
    }

    fn fence(&self) -> Option<&Key> {
        self.fence.as_ref()
    }

    fn run(&mut self, tx: &mut Tx<'_>, leased: Shards) {
        tx.cause = self.cause.clone();
        self.result = Some(match &self.fence {
            Some(key) if !leased.holds(key) => Err(Error::unavailable(format!("another replica took over {key}"))),
            // The pass was planned before the pause, and perhaps on data that a restore has since replaced.
            Some(_) if tx.view().is_paused() => Err(Error::unavailable("the service is paused")),
            _ => tx.attempt(&mut self.write, Result::is_ok),
        });
    }

    fn abandoned(&self) -> bool {
        self.caller.is_closed()
    }

    fn reply(self: Box<Self>, committed: Result<()>) {
        let Self { caller, result, .. } = *self;
        _ = caller.send(committed.and_then(|()| result.expect("a committed job has run")));
    }
}
