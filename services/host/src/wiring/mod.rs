//! Starts and stops sandboxes, and gives them their links.

mod host_bridge;
mod launch;
mod plan;

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use self::host_bridge::{fit_host_bridge, leave_host_bridges};
use self::launch::{Launcher, Running};
pub(crate) use self::plan::entrance;
use self::plan::{Guest, Layout, Links};
use crate::model::World;
use crate::{Image, Sandbox, State, system};

/// How often links to the host's bridges, which others may recreate, and failed steps are seen to.
const REPAIR: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Power {
    On,
    /// Its init was killed. It stays off until the whole cloud starts anew.
    Off,
    Failed(String),
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Report {
    /// By sandbox id. One that is missing has not booted yet.
    pub power: BTreeMap<String, Power>,
    pub problems: Vec<String>,
}

pub(crate) struct Wiring {
    state: State,
    gateway: String,
    launcher: Launcher,
    running: BTreeMap<String, Running>,
    /// The networks of sandboxes that have ended, until their links are gone.
    dead: Vec<fs::File>,
    /// What the fabric is known to have.
    links: Option<Links>,
    /// The world that was last followed to the end, and when to look again even so.
    followed: Option<(Arc<World>, Option<Instant>)>,
    report: Report,
    reported: Report,
}

impl Wiring {
    /// Takes over the fabric and its machines if it still runs, and else starts one.
    pub(crate) fn open(state: State, gateway: String) -> anyhow::Result<Self> {
        let (launcher, fabric) = (Launcher::new()?, state.fabric());
        if fabric.init().is_none() {
            // Every machine boots anew, even if the service stops again before it gets that far.
            state.sandboxes().iter().for_each(|sandbox| _ = fs::remove_file(sandbox.folder().join(Sandbox::WIRED)));
            launcher.start(&fabric, &Guest::new("", "fabric", Image::Fabric))?.booted(&fabric)?;
        }
        let (mut running, mut report) = (BTreeMap::new(), Report::default());
        for sandbox in state.sandboxes().iter().filter(|sandbox| sandbox.id() != fabric.id()) {
            let script = fs::read_to_string(sandbox.folder().join(Sandbox::WIRED)).ok();
            let Some(script) = script else {
                // It was starting when the service stopped, and starts again.
                sandbox.init().map(|init| init.kill()).transpose()?;
                continue;
            };
            let adopted = Running::adopted(sandbox, script);
            report.power.insert(sandbox.id(), if adopted.is_some() { Power::On } else { Power::Off });
            running.extend(adopted.map(|adopted| (sandbox.id(), adopted)));
        }
        Ok(Self {
            state,
            gateway,
            launcher,
            running,
            dead: Vec::new(),
            links: None,
            followed: None,
            report,
            reported: Report::default(),
        })
    }

    /// The report, if it has changed since the last call.
    pub(crate) fn news(&mut self) -> Option<Report> {
        (self.report != self.reported).then(|| {
            self.reported.clone_from(&self.report);
            self.report.clone()
        })
    }

    /// Returns once the world's sandboxes and links are in place. One guest's failure is only reported.
    pub(crate) fn follow(&mut self, world: &Arc<World>) -> anyhow::Result<()> {
        for (id, running) in self.running.extract_if(.., |_, running| running.has_ended()) {
            self.dead.extend(running.stop());
            tracing::warn!(sandbox = id, "its init has ended");
            self.report.power.insert(id, Power::Off);
            self.followed = None;
        }
        let is_due = |time: &Option<Instant>| time.is_some_and(|time| time < Instant::now());
        if self.followed.as_ref().is_some_and(|(known, again)| Arc::ptr_eq(known, world) && !is_due(again)) {
            return Ok(());
        }
        self.followed = None;
        self.report.problems.clear();
        let layout = Layout::of(world, &self.gateway);
        let outcome = self.build(&layout);
        outcome.inspect_err(|error| self.report.problems.push(format!("{error:#}")))?;
        let repairs = !layout.uplinks.is_empty() || !self.report.problems.is_empty();
        self.followed = Some((world.clone(), repairs.then(|| Instant::now() + REPAIR)));
        Ok(())
    }

    fn build(&mut self, layout: &Layout) -> anyhow::Result<()> {
        self.remove_unwanted(layout)?;
        // A sandbox's old links must be gone before it starts again.
        let is_router = |id: &String| layout.guests.get(id).is_some_and(|guest| guest.boot.image == Image::Router);
        let restarts = self.report.power.extract_if(.., |id, power| *power != Power::On && is_router(id)).count();
        if restarts > 0 || self.links.is_none() || !self.dead.is_empty() {
            self.link(layout)?;
        }
        self.boot(layout);
        self.link(layout)?;
        if !self.configure(layout) {
            self.link(layout)?;
        }
        for (network, script) in &layout.uplinks {
            if let Err(error) = system::run("ip", &["-batch", "-"], script) {
                self.complain(format!("network {network:?} cannot join its host bridge: {error:#}"));
            }
        }
        Ok(())
    }

    fn complain(&mut self, problem: String) {
        tracing::warn!("{problem}");
        self.report.problems.push(problem);
    }

    fn remove_unwanted(&mut self, layout: &Layout) -> anyhow::Result<()> {
        let is_unwanted = |id: &String| !layout.guests.contains_key(id) && *id != self.state.fabric().id();
        for sandbox in self.state.sandboxes().iter().filter(|sandbox| is_unwanted(&sandbox.id())) {
            self.dead.extend(self.running.remove(&sandbox.id()).map(Running::stop).transpose()?);
            self.report.power.remove(&sandbox.id());
            fs::remove_dir_all(sandbox.folder())?;
            // Its successor may have links of the same names.
            self.links = None;
        }
        Ok(())
    }

    /// Starts all that are new side by side.
    fn boot(&mut self, layout: &Layout) {
        let is_new = |id| !self.running.contains_key(id) && !self.report.power.contains_key(id);
        let new = layout.guests.iter().filter(|(id, _)| is_new(*id));
        let started: Vec<_> =
            new.map(|(id, guest)| (id, self.launcher.start(&self.state.sandbox(id), guest))).collect();
        for (id, started) in started {
            match started.and_then(|starting| starting.booted(&self.state.sandbox(id))) {
                Ok(running) => drop(self.running.insert(id.clone(), running)),
                Err(error) => self.fail(id, &layout.guests[id], &error),
            }
        }
    }

    fn fail(&mut self, id: &str, guest: &Guest, error: &anyhow::Error) {
        let problem = format!("{:?} did not start: {error:#}", guest.boot.name);
        // A router has no status to show it, and is tried again.
        if guest.boot.image == Image::Router {
            self.complain(problem)
        } else {
            tracing::warn!("{problem}")
        }
        self.report.power.insert(id.to_owned(), Power::Failed(format!("{error:#}")));
    }

    fn link(&mut self, layout: &Layout) -> anyhow::Result<()> {
        let mut wanted = layout.links.clone();
        wanted.extend(self.running.keys().flat_map(|id| layout.guests[id].links.clone()));
        if self.links.take().is_none_or(|known| known != wanted) {
            let pid = |sandbox: Option<&str>| sandbox.map_or_else(std::process::id, |id| self.running[id].pid());
            let attempt = || {
                let observed: Vec<_> = serde_json::from_str(&system::run("ip", &["-json", "link", "show"], "")?)?;
                system::run("ip", &["-force", "-batch", "-"], &plan::commands(&wanted, &observed, pid))
            };
            // The kernel may be removing a dead machine's links at the same time.
            self.state.fabric().in_network(|| attempt().or_else(|_| attempt()).or_else(|_| attempt()))??;
        }
        self.links = Some(wanted);
        self.dead.clear();
        Ok(())
    }

    /// False if a sandbox had to be stopped.
    fn configure(&mut self, layout: &Layout) -> bool {
        let mut all_run = true;
        for (id, guest) in &layout.guests {
            let Some(running) = self.running.get_mut(id) else { continue };
            let was_on = self.report.power.contains_key(id);
            match running.configure(&self.state.sandbox(id), &guest.script) {
                Ok(()) => drop(self.report.power.insert(id.clone(), Power::On)),
                Err(error) if was_on => self.complain(format!("cannot configure {:?}: {error:#}", guest.boot.name)),
                Err(error) => {
                    self.running.remove(id).map(Running::stop);
                    self.fail(id, guest, &error);
                    all_run = false;
                }
            }
        }
        all_run
    }
}
