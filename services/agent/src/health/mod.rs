//! Checks endpoints. Listeners that ask for the same check of the same port share it.

mod agenda;
mod probe;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use agenda::Agenda;
use probe::{Failure, Probe};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use crate::config::{Check, Config, Tag, Target};

/// Checks that fall due within this of each other start together.
const BATCH: Duration = Duration::from_millis(25);

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Verdict {
    /// The first check is under way.
    #[default]
    Unknown,
    /// With the weight that the endpoint asked for, if it did.
    Healthy(Option<u32>),
    Failed(Failure),
}

#[derive(Default)]
pub struct Health {
    agenda: RefCell<Agenda>,
    added: Notify,
    changes: watch::Sender<()>,
}

impl Health {
    pub fn follow(&self, config: &Config) {
        let checked = config.listeners().filter_map(|it| Some((it.check.as_ref()?, &it.endpoints)));
        let wanted = checked.flat_map(|(check, endpoints)| endpoints.iter().map(|it| Probe::new(it.target, check)));
        self.agenda.borrow_mut().follow(wanted.collect(), Instant::now());
        self.added.notify_one();
    }

    pub fn verdict(&self, target: Target, check: Option<&Arc<Check>>) -> Verdict {
        check.map_or(Verdict::Healthy(None), |check| self.agenda.borrow().verdict(&Probe::new(target, check)))
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Waits until every endpoint has a verdict.
    pub async fn known(&self) {
        let known = |_: &()| self.agenda.borrow().verdicts().all(|(_, verdict)| *verdict != Verdict::Unknown);
        self.changes().wait_for(known).await.expect("the sender is in self");
    }

    /// The networks with endpoints of which none answers at all.
    pub fn mute_networks(&self) -> Vec<Tag> {
        let mut mute = BTreeMap::new();
        for (probe, verdict) in self.agenda.borrow().verdicts() {
            *mute.entry(probe.target.network).or_insert(true) &=
                matches!(verdict, Verdict::Failed(failure) if !failure.answered);
        }
        mute.into_iter().filter_map(|(network, mute)| mute.then_some(network)).collect()
    }

    /// `vouched` is given a digest of the latest results, and says whether a machine that checks all has the same.
    pub async fn run(&self, vouched: impl Fn(u64) -> bool) -> anyhow::Result<()> {
        let (mut running, mut waiting, mut looked) = (JoinSet::new(), Vec::<Probe>::new(), Instant::now());
        loop {
            let next = self.agenda.borrow().next_due().map(|due| due.max(looked + BATCH));
            tokio::select! {
                biased;
                Some(finished) = running.join_next() => {
                    let (probe, result) = finished?;
                    if self.agenda.borrow_mut().note(probe, result) {
                        self.changes.send_replace(());
                    }
                    continue;
                }
                () = self.added.notified() => {}
                // A few at a time, so that thousands of quick checks never hold thousands of sockets.
                () = tokio::task::yield_now(), if !waiting.is_empty() => {
                    for probe in waiting.drain(waiting.len().saturating_sub(32)..) {
                        running.spawn(async move {
                            let result = probe.run().await;
                            (probe, result)
                        });
                    }
                    continue;
                }
                () = sleep_until(next.unwrap_or(looked)), if next.is_some() => {}
            }
            let mut agenda = self.agenda.borrow_mut();
            let vouched = vouched(agenda.digest());
            looked = Instant::now();
            waiting.extend(agenda.take_due(looked, vouched));
        }
    }
}
