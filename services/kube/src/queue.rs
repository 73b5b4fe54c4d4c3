//! The keys that need a pass. A key has one pass at a time, and one that failed is tried again.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fairlead_proto::{Code, Result};
use futures::StreamExt;
use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use tokio::sync::Notify;

/// As many as Kubernetes' own node allocator has, give or take.
const WORKERS: usize = 32;
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LAST_RETRY: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub struct Queue(Arc<(Mutex<Waiting>, Notify)>);

#[derive(Default)]
struct Waiting {
    order: VecDeque<String>,
    keys: HashSet<String>,
}

impl Queue {
    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.0.0.lock().expect("editing a queue does not panic")
    }

    pub fn wake(&self, key: &str) {
        let mut waiting = self.waiting();
        if waiting.keys.insert(key.to_owned()) {
            waiting.order.push_back(key.to_owned());
            self.0.1.notify_one();
        }
    }

    /// Waits for keys, and takes all of them, for a controller that works in rounds.
    pub async fn take(&self) -> VecDeque<String> {
        loop {
            match std::mem::take(&mut *self.waiting()).order {
                keys if keys.is_empty() => {}
                keys => return keys,
            }
            self.0.1.notified().await;
        }
    }

    fn next(&self, running: &HashSet<String>) -> Option<String> {
        let mut waiting = self.waiting();
        let index = waiting.order.iter().position(|key| !running.contains(key))?;
        waiting.order.remove(index).inspect(|key| _ = waiting.keys.remove(key))
    }

    /// Never ends. `kind` is for the log.
    pub async fn run<'a>(&self, kind: &str, pass: &dyn Fn(String) -> LocalBoxFuture<'a, Result<()>>) {
        let (mut passes, mut retries) = (FuturesUnordered::new(), FuturesUnordered::new());
        let (mut running, mut retrying, mut pauses) = (HashSet::new(), HashSet::new(), HashMap::new());
        loop {
            while let Some(key) = (running.len() < WORKERS).then(|| self.next(&running)).flatten() {
                running.insert(key.clone());
                passes.push(async move { (pass(key.clone()).await, key) });
            }
            tokio::select! {
                () = self.0.1.notified() => {}
                Some(key) = retries.next() => {
                    let key: String = key;
                    retrying.remove(&key);
                    self.wake(&key);
                }
                Some((outcome, key)) = passes.next() => {
                    running.remove(&key);
                    let Err(error) = outcome else {
                        pauses.remove(&key);
                        continue;
                    };
                    // A conflict only means that a cache was behind.
                    if error.code != Code::Aborted && !pauses.contains_key(&key) {
                        tracing::warn!(kind, key, "{error}");
                    }
                    if retrying.insert(key.clone()) {
                        let longer = |pause: &mut Duration| *pause = LAST_RETRY.min(*pause * 2);
                        let pause = *pauses.entry(key.clone()).and_modify(longer).or_insert(FIRST_RETRY);
                        retries.push(async move {
                            tokio::time::sleep(pause).await;
                            key
                        });
                    }
                }
            }
        }
    }
}
