//! `--wait`: follows watches until resources have a condition or are gone, and says what holds them up.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use anyhow::{bail, ensure};
use fairlead_proto::v1::{WatchEvent, WatchRequest};
use fairlead_proto::{AnyResource, KindInfo, READY};
use fairlead_rpc::Client;
use futures::{StreamExt, stream};
use indicatif::ProgressBar;

use super::{fail_if_any, title};
use crate::output;

/// Up to this many of a kind get a watch each, which spares a snapshot of the whole kind.
const WATCHED_BY_NAME: usize = 8;
/// Where there is no terminal, progress is a line this often, if it has changed.
const PROGRESS: Duration = Duration::from_secs(5);

pub enum Goal {
    /// A resource whose kind has no such condition counts once it is Ready.
    Condition(String),
    Gone,
}

struct Waiting {
    goal: Goal,
    /// The last known state of each resource that is not there yet, by kind and name.
    pending: BTreeMap<(&'static str, String), (&'static KindInfo, AnyResource)>,
    condition_exists: bool,
    spinner: ProgressBar,
}

/// Each resource is as the write left it. For `Goal::Gone`, its name and uid are enough.
pub async fn until(
    client: &Client,
    goal: Goal,
    resources: Vec<(&'static KindInfo, AnyResource)>,
    timeout: Duration,
) -> anyhow::Result<()> {
    let spinner = ProgressBar::new_spinner();
    let mut waiting = Waiting { goal, pending: BTreeMap::new(), condition_exists: false, spinner };
    for (kind, resource) in resources {
        waiting.pending.insert((kind.name(), resource.metadata.name.clone()), (kind, resource.clone()));
        waiting.see(kind, resource)?;
    }
    let outcome = tokio::time::timeout(timeout, waiting.follow(client)).await;
    waiting.spinner.finish_and_clear();
    let Ok(outcome) = outcome else {
        let obstacles: Vec<_> = waiting.pending.values().map(|(kind, it)| waiting.obstacle(kind, it)).collect();
        return fail_if_any(&obstacles, &format!("timed out after {}", humantime::format_duration(timeout)));
    };
    outcome?;
    if let Goal::Condition(name) = &waiting.goal {
        ensure!(waiting.condition_exists, "everything is Ready, but nothing has the condition {name:?}");
    }
    Ok(())
}

impl Waiting {
    async fn follow(&mut self, client: &Client) -> anyhow::Result<()> {
        let mut watches = stream::SelectAll::new();
        for kind in fairlead_proto::KINDS.iter() {
            let names = self.pending.keys().filter(|(it, _)| *it == kind.name()).map(|(_, name)| name.clone());
            let names: Vec<_> = names.collect();
            for name in if names.len() > WATCHED_BY_NAME { vec![String::new()] } else { names } {
                let request = WatchRequest { name: name.clone(), ..WatchRequest::default() };
                watches.push(client.follow(kind, request).map(move |it| (kind, name.clone(), it)));
            }
        }
        let mut progress = tokio::time::interval_at(tokio::time::Instant::now() + PROGRESS, PROGRESS);
        progress.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        self.spinner.enable_steady_tick(Duration::from_millis(120));
        let (mut seen, mut told) = (HashSet::new(), String::new());
        while let Some((kind, first)) = self.pending.values().next() {
            let summary =
                output::one_line(format_args!("{} to go; {}", self.pending.len(), self.obstacle(kind, first)));
            self.spinner.set_message(summary.clone());
            let (kind, watched, event) = tokio::select! {
                Some(event) = watches.next() => event,
                _ = progress.tick(), if self.spinner.is_hidden() && summary != told => {
                    output::warn(format_args!("waiting: {summary}"));
                    told = summary;
                    continue;
                }
            };
            match event? {
                (WatchEvent::Put, resource) => {
                    seen.insert((kind.name(), resource.metadata.name.clone()));
                    self.see(kind, resource)?;
                }
                (WatchEvent::Delete, resource) => self.gone(kind, &resource.metadata.name)?,
                _ => {
                    let covered =
                        |(it, name): &&(&str, String)| *it == kind.name() && (watched.is_empty() || *name == watched);
                    let absent: Vec<_> =
                        self.pending.keys().filter(covered).filter(|key| !seen.contains(*key)).cloned().collect();
                    absent.iter().try_for_each(|(_, name)| self.gone(kind, name))?;
                }
            }
        }
        Ok(())
    }

    fn see(&mut self, kind: &'static KindInfo, resource: AnyResource) -> anyhow::Result<()> {
        let key = (kind.name(), resource.metadata.name.clone());
        let Some((_, last)) = self.pending.get_mut(&key) else { return Ok(()) };
        if last.metadata.uid != resource.metadata.uid {
            return self.gone(kind, &key.1);
        }
        *last = resource;
        let Goal::Condition(name) = &self.goal else { return Ok(()) };
        self.condition_exists |= last.condition(name).is_some();
        let condition = last.condition(name).or_else(|| last.condition(READY));
        match condition.filter(|it| it.is_true() && it.observed_generation >= last.metadata.generation) {
            Some(condition) => self.done(kind, &key.1, &condition.r#type),
            None => Ok(()),
        }
    }

    fn gone(&mut self, kind: &'static KindInfo, name: &str) -> anyhow::Result<()> {
        match self.goal {
            _ if !self.pending.contains_key(&(kind.name(), name.to_owned())) => Ok(()),
            Goal::Gone => self.done(kind, name, "gone"),
            Goal::Condition(_) => bail!("{} was deleted while we waited for it", title(kind, name)),
        }
    }

    fn done(&mut self, kind: &'static KindInfo, name: &str, state: &str) -> anyhow::Result<()> {
        self.pending.remove(&(kind.name(), name.to_owned()));
        Ok(self.spinner.suspend(|| output::print(format_args!("{} is {state}", title(kind, name))))?)
    }

    fn obstacle(&self, kind: &KindInfo, resource: &AnyResource) -> String {
        let (wanted, condition) = match &self.goal {
            Goal::Condition(name) => (name.as_str(), resource.condition(name)),
            Goal::Gone => ("gone", resource.condition("Deleting").filter(|it| !it.is_true())),
        };
        let why = match condition.or_else(|| resource.condition(READY)) {
            Some(it) if it.observed_generation >= resource.metadata.generation && !it.is_true() => {
                format!("{}: {}", it.reason, it.message)
            }
            _ => "its service has not acted on the change yet".to_owned(),
        };
        format!("{} is not {wanted}: {why}", title(kind, &resource.metadata.name))
    }
}
