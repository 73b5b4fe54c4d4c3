//! Runs a reconciler over every resource of its kind that this replica leases, and carries out
//! the deletion protocol around it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use fairlead_proto::{Conditions, Error, Kind, READY, Result};
use fairlead_rpc::telemetry::trace::Cause;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use crate::api::NAMED_USERS;
use crate::metrics::Passes;
use crate::queue::{Finish, Queue};
use crate::view::DELETING;
use crate::{Change, Key, Store, Task, Tx, View};

/// The safety net under every resource.
const RESYNC: Duration = Duration::from_secs(60);

pub trait Reconciler: Send + Sync + 'static {
    type Kind: Kind;

    /// Makes the world match the resource, and writes its status. Over a correct world it writes nothing.
    ///
    /// It may be cancelled at any await. An error makes `Ready` false, and brings another pass soon.
    fn reconcile(&self, task: &Task<Self::Kind>) -> impl Future<Output = Result<Next>> + Send;

    /// Runs instead, once the resource is deleted and nothing uses it. After `Next::Done` it is removed.
    fn clean_up(&self, task: &Task<Self::Kind>) -> impl Future<Output = Result<Next>> + Send;

    /// Names what uses a deleted resource from outside the store, such as a cloud's ports. They hold up its clean-up.
    fn outside_users(&self, _task: &Task<Self::Kind>) -> impl Future<Output = Result<Vec<String>>> + Send {
        async { Ok(Vec::new()) }
    }

    /// Runs in the write that removes a resource after its clean-up.
    fn removed(_tx: &mut Tx<'_>, _resource: &Self::Kind) {}

    /// The resources that a change should wake, besides the changed one and those linked to or from it.
    fn wakes(&self, _change: &Change, _view: &View) -> Vec<Key> {
        Vec::new()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Next {
    Done,
    /// Something is under way that sends no word. Look again after this long, or when woken.
    After(Duration),
}

/// Brings a pass for reasons outside the store, such as a change in another service or a cloud.
#[derive(Clone, Default)]
pub struct Waker(Arc<std::sync::Mutex<Vec<mpsc::UnboundedSender<Key>>>>);

impl Waker {
    /// Wakes the resource with this key, and those that link to it.
    pub fn wake(&self, key: &Key) {
        self.0.lock().expect("sending does not panic").retain(|controller| controller.send(key.clone()).is_ok());
    }
}

impl Store {
    /// Starts reconciling, in the background.
    pub fn reconcile<R: Reconciler>(&self, reconciler: R) {
        let (sender, wakes) = mpsc::unbounded_channel();
        self.waker().0.lock().expect("sending does not panic").push(sender);
        let controller = Controller {
            store: self.clone(),
            reconciler: Arc::new(reconciler),
            prefix: Key::prefix::<R::Kind>(""),
            queue: Queue::default(),
            passes: JoinSet::new(),
            running: HashMap::new(),
            metrics: Passes::new(R::Kind::KIND),
        };
        tokio::spawn(controller.run(wakes));
    }
}

struct Controller<R> {
    store: Store,
    reconciler: Arc<R>,
    prefix: Key,
    queue: Queue,
    passes: JoinSet<(Finish, i64)>,
    running: HashMap<tokio::task::Id, (Key, AbortHandle)>,
    metrics: Passes,
}

impl<R: Reconciler> Controller<R> {
    async fn run(mut self, mut wakes: mpsc::UnboundedReceiver<Key>) {
        tokio::time::sleep(self.store.view().doubt()).await;
        let mut commits = self.store.subscribe();
        let mut shards = self.store.shards.clone();
        self.start_over();
        loop {
            let due = self.queue.next_due();
            tokio::select! {
                // Causes first, so that a burst of them makes one pass.
                biased;
                Ok(()) = shards.changed() => self.start_over(),
                commit = commits.recv() => match commit {
                    Ok(commit) if !commit.concerns_everything() => {
                        commit.changes.iter().for_each(|change| self.notice(change, &commit.view));
                    }
                    _ => self.start_over(),
                },
                Some(key) = wakes.recv() => {
                    self.wake(&key, &Cause::default());
                    self.wake_linked(&key, &self.store.view(), &Cause::default());
                }
                Some(ended) = self.passes.join_next_with_id() => {
                    let (id, (finish, written)) = ended.unwrap_or_else(|error| (error.id(), (Finish::Failed { advanced: false }, 0)));
                    if let Some((key, _)) = self.running.remove(&id) {
                        self.metrics.ended(&key, &finish);
                        self.queue.finish(&key, finish, written);
                        if self.store.view().get::<R::Kind>(key.project(), key.name()).is_some_and(|it| it.is_ready()) {
                            self.queue.settled(&key);
                        }
                    }
                }
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            }
            // A timer that is due at once still takes up to a millisecond to fire.
            if commits.is_empty() || due.is_some_and(|due| due.elapsed() > Duration::from_millis(10)) {
                self.start_due();
            }
        }
    }

    fn may_work_on(&self, key: &Key, view: &View) -> bool {
        self.store.leases(key) && !view.is_paused()
    }

    /// Stops the passes that may no longer run, and wakes everything.
    fn start_over(&mut self) {
        let view = self.store.view();
        self.running.values().filter(|(key, _)| !self.may_work_on(key, &view)).for_each(|(_, pass)| pass.abort());
        view.under(self.prefix.clone()).for_each(|(key, _)| self.queue.wake(key));
    }

    fn notice(&mut self, change: &Change, view: &View) {
        if change.key.starts_with(&self.prefix) {
            let edited = match (&change.old, &change.new) {
                (Some(old), Some(new)) => {
                    let (old, new) = (old.metadata(), new.metadata());
                    old.etag != new.etag || old.delete_time != new.delete_time
                }
                _ => true,
            };
            self.queue.changed(&change.key, if edited { i64::MAX } else { change.revision });
            if edited {
                self.queue.edited_by(&change.key, &change.cause);
            }
        }
        self.wake_linked(&change.key, view, &change.cause);
        for link in change.old.iter().chain(&change.new).flat_map(|record| &record.links) {
            self.wake(&link.target, &change.cause);
        }
        for key in self.reconciler.wakes(change, view) {
            self.wake(&key, &change.cause);
        }
    }

    fn wake(&mut self, key: &Key, cause: &Cause) {
        if key.starts_with(&self.prefix) {
            self.queue.wake(key);
            self.queue.attribute(key, cause);
        }
    }

    fn wake_linked(&mut self, target: &Key, view: &View, cause: &Cause) {
        view.sources(target, self.prefix.clone()).for_each(|(source, _)| self.wake(source, cause));
    }

    fn start_due(&mut self) {
        while let Some((key, waited)) = self.queue.start() {
            let view = self.store.view();
            let stored = view.record(&key).and_then(|it| it.shared::<R::Kind>());
            let Some(resource) = stored.clone().filter(|_| self.may_work_on(&key, &view)) else {
                let cause = self.queue.cause(&key);
                self.metrics.ended(&key, &Finish::Gone);
                self.queue.finish(&key, Finish::Gone, 0);
                if stored.is_some_and(|it| !it.is_ready()) {
                    self.queue.remember(&key, cause);
                }
                continue;
            };
            self.metrics.started(&key, waited);
            let span = self.queue.cause(&key).adopt(tracing::info_span!("reconcile", resource = %key));
            let task = Task::new(self.store.clone(), resource);
            let pass = self.passes.spawn(pass(self.reconciler.clone(), task).instrument(span));
            self.running.insert(pass.id(), (key, pass));
        }
    }
}

async fn pass<R: Reconciler>(reconciler: Arc<R>, task: Task<R::Kind>) -> (Finish, i64) {
    let finish = match step(&*reconciler, &task).await {
        Ok(Next::Done) => Finish::Again(RESYNC.mul_f64(rand::random_range(0.9..1.1))),
        Ok(Next::After(pause)) => Finish::Again(pause),
        Err(error) => {
            // Silence from a peer or a cloud is no evidence against what is working.
            let quiet = error.is_transient() && task.resource.is_ready();
            if !quiet && task.resource.condition(READY).is_none_or(|ready| ready.message != error.to_string()) {
                tracing::info!(reason = error.reason, "not ready: {error}");
            }
            if !quiet && let Err(error) = task.report_ready(Some(error)).await {
                tracing::debug!(%error, "cannot write the status");
            }
            Finish::Failed { advanced: task.has_advanced() }
        }
    };
    (finish, task.written())
}

async fn step<R: Reconciler>(reconciler: &R, task: &Task<R::Kind>) -> Result<Next> {
    if !task.resource.is_deleting() || !begin_clean_up(task, reconciler.outside_users(task).await?).await? {
        return reconciler.reconcile(task).await;
    }
    let next = reconciler.clean_up(task).await?;
    if next == Next::Done {
        let (key, resource) = (task.key.clone(), task.resource.clone());
        task.write(move |tx| {
            tx.remove(&key);
            R::removed(tx, &resource);
            Ok(())
        })
        .await?;
    }
    Ok(next)
}

/// Commits to the clean-up if nothing uses the resource. From then on nothing can begin to.
async fn begin_clean_up<K: Kind>(task: &Task<K>, outside_users: Vec<String>) -> Result<bool> {
    let key = task.key.clone();
    let marked = move |view: &View| {
        let mut resource = K::clone(view.record(&key)?.get()?);
        let users = view.users(&key).map(|it| format!("{}/{}", it.kind(), it.name()));
        let users: Vec<_> = users.chain(outside_users.iter().cloned()).take(NAMED_USERS).collect();
        let (generation, begun) = (resource.metadata().generation, resource.is(DELETING));
        let status = &mut resource.parts_mut().status;
        if users.is_empty() && !begun {
            status.set_condition(DELETING, generation, true, "CleaningUp", "");
            status.report(READY, generation, Some(&Error::blocked(DELETING, "it is being deleted")));
        } else if !begun {
            status.set_condition(DELETING, generation, false, "InUse", &format!("in use by {}", users.join(", ")));
        }
        Some(resource)
    };
    let resource = match marked(&task.view()) {
        Some(resource) if resource != *task.resource => {
            task.write(move |tx| Ok(marked(tx.view()).map(|it| tx.put(it)))).await?
        }
        unchanged => unchanged.map(Arc::new),
    };
    Ok(resource.ok_or_else(|| Error::unavailable("it is gone"))?.is(DELETING))
}
