//! Joins the parts: loops on one thread, each of which keeps one thing as it should be.
//!
//! An agent that starts or stops changes nothing that traffic would notice. It leaves the kernel
//! as it finds it until the endpoints have been checked, and undoes nothing when it ends.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fairlead_proto::v1::{AgentProblem, AgentReport};
use tokio::sync::{Mutex, Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::config::{Config, Group, Listener, Tag};
use crate::control::Control;
use crate::decision::Decision;
use crate::failover::{Failover, Standing};
use crate::flows::{Flows, nudge};
use crate::health::{Health, Verdict};
use crate::kernel::links::{Indices, LEASE_SECONDS, Links};
use crate::kernel::settings;
use crate::proxy::Proxy;
use crate::rules::{Circumstances, Counters, Rules, Tracking};
use crate::{publish, report, status};

/// How often counters are reported, and the kernel is looked at for drift.
const AUDIT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
/// Most first checks are done by then, and share the change's transaction.
const FIRST_CHECKS: Duration = Duration::from_millis(10);
/// Long enough for the handshakes under way when a handover begins.
const HANDSHAKES: Duration = Duration::from_millis(10);
/// Long enough for the neighbours to learn where the addresses went.
const STRAGGLERS: Duration = Duration::from_millis(500);
/// A cloud's firewall forgets a connection after 5 minutes if it sees only one direction, as of one that drains.
const REMINDER: Duration = Duration::from_secs(120);

struct Agent<'a> {
    control: &'a Control,
    links: Mutex<Links>,
    rules: Rules,
    proxy: RefCell<Proxy>,
    health: Health,
    failover: Arc<Failover>,
    flows: Flows,
    /// None until the rules have been loaded.
    in_force: watch::Sender<Option<Arc<Decision>>>,
    /// Why the last attempt to load them failed.
    failure: watch::Sender<Option<String>>,
    drift: Notify,
}

pub async fn run(control: Control) -> Result<()> {
    let askers = status::claim()?;
    settings::prepare_machine()?;
    let (links, mut configs) = (Links::open()?, control.configs());
    if configs.borrow().is_none() {
        links.bring_up(&control.first_interfaces()?).await?;
    }
    let heading = || format!("Control plane:  {}\n", control.connection.borrow());
    let balance = async {
        let config = tokio::select! {
            config = configs.wait_for(Option::is_some) => config?.clone().expect("it was waited for"),
            failed = status::serve(&askers, || heading() + "No configuration yet\n") => return failed,
        };
        let agent = Agent::start(&control, links, &config).await?;
        drop(config);
        let status = status::serve(&askers, || agent.describe(heading()));
        tokio::try_join!(agent.check(), agent.enforce(), agent.lease(), agent.hand_over(), agent.report(), status)
            .map(drop)
    };
    tokio::select! {
        failed = control.run() => failed,
        failed = balance => failed,
    }
}

impl<'a> Agent<'a> {
    async fn start(control: &'a Control, links: Links, config: &Config) -> Result<Self> {
        let indices = connect(&links, &config.group).await?;
        let holding = links.is_holding(&config.group, &indices).await?;
        let failover = Failover::start(config.group.clone(), indices, holding)?;
        Ok(Self {
            control,
            links: links.into(),
            rules: Rules::open()?,
            proxy: RefCell::default(),
            health: Health::default(),
            flows: Flows::start(&failover)?,
            failover,
            in_force: watch::Sender::default(),
            failure: watch::Sender::default(),
            drift: Notify::new(),
        })
    }

    async fn check(&self) -> Result<()> {
        let vouched = |findings| {
            self.failover.update(|situation| situation.findings = findings);
            self.failover.standing().concurs
        };
        self.health.run(vouched).await
    }

    /// Keeps the kernel and the proxy in step with the configuration, the checks and the census.
    async fn enforce(&self) -> Result<()> {
        let (mut configs, mut verdicts) = (self.control.configs(), self.health.changes());
        let (mut census, mut standing) = (self.flows.census(), self.failover.changes());
        let mut followed = None;
        loop {
            let config = configs.borrow_and_update().clone().expect("the agent starts with one");
            if followed.replace(config.clone()).is_none_or(|before| !Arc::ptr_eq(&before, &config)) {
                self.health.follow(&config);
                if self.in_force.borrow().is_none() && self.failover.standing().active {
                    // The kernel goes on with the last agent's verdicts. The proxy has none, and tries every endpoint.
                    let hopeful = Decision::new(config.clone(), |_, _| Verdict::Healthy(None), None);
                    _ = self.proxy.borrow_mut().open(&hopeful);
                    self.health.known().await;
                }
                _ = timeout(FIRST_CHECKS, self.health.known()).await;
            }
            verdicts.mark_unchanged();
            let (full, now) = (census.borrow_and_update().full.clone(), standing.borrow_and_update().clone());
            let tracking = if is_steady(&now) && config.needs_only_the_proxy() { Tracking::Off } else { Tracking::On };
            let outcome = self.apply(config, Circumstances { full: &full, settled: now.settled, tracking }).await;
            let failure = outcome.err().map(|error| format!("{error:#}"));
            if let Some(failure) = &failure {
                tracing::error!("cannot apply the configuration: {failure}");
            }
            publish(&self.failure, failure.clone());
            tokio::select! {
                changed = configs.changed() => changed?,
                changed = verdicts.changed() => changed?,
                changed = census.wait_for(|census| census.full != full) => drop(changed?),
                changed = standing.wait_for(|it| it.settled != now.settled || is_steady(it) != is_steady(&now)) => {
                    drop(changed?);
                }
                () = self.drift.notified() => {}
                () = sleep(RETRY), if failure.is_some() => {}
                () = sleep(AUDIT), if tracking == Tracking::Off && !self.flows.is_blind() => {}
            }
        }
    }

    async fn apply(&self, config: Arc<Config>, circumstances: Circumstances<'_>) -> Result<()> {
        let (group, before) = (config.group.clone(), self.in_force.borrow().clone());
        let verdict = |listener: &Listener, target| self.health.verdict(target, listener.check.as_ref());
        let decision = Arc::new(Decision::new(config, verdict, before.as_deref()));
        let known = self.failover.situation();
        let rewired = group.interfaces.len() != known.group.interfaces.len()
            || group.interfaces.iter().zip(&known.group.interfaces).any(|(now, before)| !now.is_wired_like(before));
        let indices = if rewired { connect(&*self.links.lock().await, &group).await? } else { known.indices };

        self.flows.judge_by(decision.clone());
        self.proxy.borrow_mut().open(&decision)?;
        self.load_rules(&decision, circumstances, indices[&Tag::DEFAULT]).await?;
        self.proxy.borrow_mut().close_unused(&decision)?;
        let regrouped = group != known.group;
        self.failover.update(|situation| {
            (situation.group, situation.indices) = (group, indices);
            situation.loaded |= decision.choices.values().all(|choice| !choice.waiting);
            situation.mute = self.health.mute_networks();
        });
        if regrouped {
            self.hold_addresses().await?;
        }
        if before.is_none_or(|before| decision.withdraws_from(&before)) {
            self.flows.walk_now();
        }
        self.in_force.send_replace(Some(decision));
        Ok(())
    }

    /// Tracking stops only after the last translated flow, and starts again without harm to the proxy's connections.
    async fn load_rules(&self, decision: &Decision, wanted: Circumstances<'_>, front: u32) -> Result<()> {
        let load = async |tracking| self.rules.apply(decision, &Circumstances { tracking, ..wanted }, front).await;
        if wanted.tracking == Tracking::On && self.flows.is_blind() {
            load(Tracking::Starting).await?;
            self.flows.adopt(decision.config.clone()).await;
        }
        if !self.flows.is_blind() {
            load(Tracking::On).await?;
            if wanted.tracking == Tracking::Off {
                self.flows.look_away().await;
            }
        }
        if self.flows.is_blind() { load(Tracking::Off).await } else { Ok(()) }
    }

    /// Keeps the addresses where the election says, and their lease from running out.
    async fn lease(&self) -> Result<()> {
        let mut standing = self.failover.changes();
        loop {
            let now = standing.borrow_and_update().clone();
            if let Err(error) = self.hold_addresses().await {
                tracing::error!("{error:#}");
            }
            let pause = if now.held.is_empty() { AUDIT } else { Duration::from_secs(LEASE_SECONDS.into()) / 5 };
            let moved = standing.wait_for(|it| (&it.held, &it.peers) != (&now.held, &now.peers));
            if timeout(pause, moved).await.is_ok() {
                self.flows.walk_now();
            }
        }
    }

    async fn hold_addresses(&self) -> Result<()> {
        let links = self.links.lock().await;
        let situation = self.failover.situation();
        links.hold(&situation.group, &situation.indices, &self.failover.standing().held).await
    }

    /// Prepares each planned handover, so that the successor knows every connection when it gets the addresses.
    async fn hand_over(&self) -> Result<()> {
        let mut standing = self.failover.changes();
        loop {
            let Ok(wanted) = timeout(REMINDER, standing.wait_for(|it| it.successor.is_some())).await else {
                if self.failover.situation().carrying && !self.failover.standing().active {
                    nudge(|flow| flow.translation.is_none()).await;
                }
                continue;
            };
            let successor = wanted.map(|it| it.successor.clone())?.unwrap_or_default();
            // Draining takes the connection table. The first copy does the bulk of the work, to keep the hold short.
            if timeout(RETRY, self.flows.regain_sight()).await.is_ok()
                && self.flows.flush(&successor).await
                && let Ok(hold) = self.rules.hold().await
            {
                sleep(HANDSHAKES).await;
                if self.flows.flush(&successor).await {
                    self.failover
                        .update(|situation| (situation.copied_to, situation.parting) = (Some(successor), true));
                    let resigned = timeout(RETRY, standing.wait_for(|it| !it.active)).await.is_ok();
                    self.failover.update(|situation| situation.copied_to = None);
                    if resigned {
                        _ = timeout(STRAGGLERS, standing.wait_for(|it| it.active)).await;
                    }
                }
                _ = self.rules.release(hold).await.inspect_err(|error| tracing::warn!("{error:#}"));
                if !self.failover.standing().active {
                    nudge(|_| true).await;
                }
                self.failover.update(|situation| situation.parting = false);
            }
            _ = timeout(RETRY, standing.wait_for(|it| !it.active)).await;
        }
    }

    async fn report(&self) -> Result<()> {
        let (mut in_force, mut failure) = (self.in_force.subscribe(), self.failure.subscribe());
        let (mut census, mut standing) = (self.flows.census(), self.failover.changes());
        let mut rejection = self.control.rejection.subscribe();
        let (mut counters, mut audit) = (Counters::new(), Instant::now());
        loop {
            if audit <= Instant::now() {
                audit = Instant::now() + AUDIT;
                counters = self.counters().unwrap_or(counters);
                if self.in_force.borrow().is_some() && self.rules.audit() {
                    self.drift.notify_one();
                }
            }
            let decision = self.in_force.borrow().clone();
            if decision.is_some() || self.failure.borrow().is_some() {
                let trace = decision.as_ref().map_or("", |decision| &decision.config.traceparent);
                self.control.report(self.compose(decision.as_deref(), &counters), trace);
            }
            drop(decision);
            tokio::select! {
                changed = in_force.changed() => changed?,
                changed = failure.changed() => changed?,
                changed = rejection.changed() => changed?,
                changed = census.changed() => changed?,
                changed = standing.changed() => changed?,
                () = sleep_until(audit) => {}
            }
        }
    }

    fn counters(&self) -> std::io::Result<Counters> {
        let mut counters = self.rules.counters()?;
        self.proxy.borrow().count(&mut counters);
        Ok(counters)
    }

    fn compose(&self, decision: Option<&Decision>, counters: &Counters) -> AgentReport {
        let (standing, group) = (self.failover.standing(), self.failover.situation().group);
        let problem =
            |reason: &str, message| AgentProblem { reason: reason.to_owned(), message, balancer: String::new() };
        let mut problems = self.flows.census().borrow().problems.clone();
        problems.extend(self.control.rejection.borrow().clone().map(|why| problem("ConfigurationRejected", why)));
        problems.extend(self.failure.borrow().clone().map(|why| problem("ConfigurationNotApplied", why)));
        problems.extend(standing.split.iter().filter_map(|tag| group.interface(*tag)).map(|interface| {
            problem("NetworkDropsPackets", format!("a living peer is not heard on network {}", interface.network_id))
        }));
        AgentReport {
            generation: decision.map_or(0, |decision| decision.config.generation),
            active: standing.active,
            ready: standing.ready,
            drained: standing.drained,
            balancers: decision.map(|it| report::balancers(it, &self.health, counters)).unwrap_or_default(),
            silent_peers: standing.silent_peers,
            problems,
            takeovers: standing.takeovers,
        }
    }

    fn describe(&self, mut text: String) -> String {
        let decision = self.in_force.borrow().clone();
        let report = self.compose(decision.as_deref(), &self.counters().unwrap_or_default());
        let config = decision.map(|decision| decision.config.clone()).or(self.control.configs().borrow().clone());
        text += if self.flows.is_blind() { "Tracking:       off\n" } else { "Tracking:       on\n" };
        _ = config.map(|config| status::describe(&mut text, &config, &self.failover.standing(), &report));
        text
    }
}

/// No other machine has connections, and this one is not about to hand over.
fn is_steady(standing: &Standing) -> bool {
    standing.settled && standing.successor.is_none()
}

async fn connect(links: &Links, group: &Group) -> Result<Indices> {
    let indices = links.bring_up(&group.interfaces).await?;
    links.route(&group.interfaces, &indices).await?;
    Ok(indices)
}
