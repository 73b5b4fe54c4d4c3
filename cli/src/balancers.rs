//! Controls for a bad night: `failover`, `replace`, `roll`, `pause` and `resume`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use fairlead_proto::v1::{
    FailoverRequest, LoadBalancer, MachineGroup, ReplaceRequest, RollRequest, SetBalancerPausedRequest,
    SetPausedRequest, WatchRequest, load_balancer_service, machine_group_service, system_service,
};
use fairlead_proto::{Kind, READY};
use fairlead_rpc::{Client, Watched};
use futures::StreamExt;

use crate::connection::Connection;
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Hand a balancer's addresses to a standby machine, keeping its connections
    Failover {
        name: String,
        #[arg(long, default_value = "30s")]
        timeout: humantime::Duration,
    },
    /// Replace one of a balancer's machines, new before old
    Replace {
        machine: String,
        /// Return once the old machine is gone
        #[arg(long)]
        wait: bool,
        #[arg(long, default_value = "15m")]
        timeout: humantime::Duration,
    },
    /// Move machine groups to the default image and flavor, one at a time, stopping at the first failure
    Roll {
        /// All of the project's groups if none is named
        groups: Vec<String>,
        /// For each group
        #[arg(long, default_value = "15m")]
        timeout: humantime::Duration,
    },
    /// Hold back edits, deletions and replacements. Traffic and failover go on
    Pause(Scope),
    /// Undo `pause`, or accept a restored database
    Resume(Scope),
}

#[derive(clap::Args)]
pub struct Scope {
    /// One balancer. Without it, the whole installation
    name: Option<String>,
}

impl Command {
    pub async fn run(self, connection: &Connection) -> anyhow::Result<ExitCode> {
        let client = connection.client()?;
        match self {
            Self::Failover { name, timeout } => failover(&client, name, *timeout).await,
            Self::Replace { machine, wait, timeout } => replace(&client, machine, wait.then_some(*timeout)).await,
            Self::Roll { groups, timeout } => roll(&client, groups, *timeout).await,
            Self::Pause(Scope { name }) => set_paused(&client, name, true).await,
            Self::Resume(Scope { name }) => set_paused(&client, name, false).await,
        }?;
        Ok(ExitCode::SUCCESS)
    }
}

async fn failover(client: &Client, name: String, timeout: Duration) -> anyhow::Result<()> {
    // Repeating this call would hand the addresses back.
    let request = FailoverRequest { name };
    let old = client.patient(Duration::ZERO).call(load_balancer_service::FAILOVER, &request).await?.machine;
    let successor = |balancer: &LoadBalancer| {
        let active = balancer.status.machines.iter().find(|machine| machine.active() && machine.name != old);
        Ok(active.map(|machine| machine.name.clone()))
    };
    let new = follow(client, &request.name, timeout, successor)
        .await
        .with_context(|| format!("{old} has not handed over"))?;
    Ok(output::print(format_args!("{new} took over from {old}"))?)
}

async fn replace(client: &Client, machine: String, wait: Option<Duration>) -> anyhow::Result<()> {
    let request = ReplaceRequest { machine };
    let group = client.call(machine_group_service::REPLACE, &request).await?;
    output::print(format_args!("replacing {}", request.machine))?;
    match wait {
        Some(timeout) => rolled(client, &group, timeout).await,
        None => Ok(()),
    }
}

async fn roll(client: &Client, mut groups: Vec<String>, timeout: Duration) -> anyhow::Result<()> {
    if groups.is_empty() {
        groups = client.list::<MachineGroup>("").await?.into_iter().map(|group| group.metadata.name).collect();
    }
    for name in groups {
        let group = client.call(machine_group_service::ROLL, &RollRequest { name }).await?;
        rolled(client, &group, timeout).await.context("stopping, with the later groups untouched")?;
    }
    Ok(())
}

async fn rolled(client: &Client, asked: &MachineGroup, timeout: Duration) -> anyhow::Result<()> {
    let outcome = |group: &MachineGroup| {
        let ready = group.condition(READY).filter(|it| it.observed_generation >= asked.metadata.generation);
        let death = group.status.events.iter().rfind(|event| event.reason == "MachineDied");
        match (ready, death.filter(|_| group.status.last_death_time != asked.status.last_death_time)) {
            (Some(ready), _) if ready.is_true() => Ok(Some(())),
            // A replaced machine may be found dead, but no new one may.
            (_, Some(death)) if asked.spec.replacements == 0 || group.status.deaths > asked.status.deaths + 1 => {
                bail!("{}", death.message)
            }
            (Some(ready), _) if !["Pending", "Unavailable"].contains(&ready.reason.as_str()) => {
                bail!("{}", ready.message)
            }
            _ => Ok(None),
        }
    };
    follow(client, asked.name(), timeout, outcome).await.with_context(|| format!("machinegroup/{}", asked.name()))?;
    Ok(output::print(format_args!("machinegroup/{} is up to date", asked.name()))?)
}

/// Watches one resource until `outcome` has an answer.
async fn follow<K: Kind, T>(
    client: &Client,
    name: &str,
    timeout: Duration,
    outcome: impl Fn(&K) -> anyhow::Result<Option<T>>,
) -> anyhow::Result<T> {
    let mut last = String::new();
    let request = WatchRequest { name: name.to_owned(), ..WatchRequest::default() };
    let watch = async {
        loop {
            let mut events = client.watch::<K>(&request).await?;
            while let Some(Ok(event)) = events.next().await {
                let resource = match event {
                    Watched::Put(resource) => resource,
                    Watched::Delete(_) => bail!("it was deleted"),
                    Watched::Synced => continue,
                };
                if let Some(answer) = outcome(&resource)? {
                    return Ok(answer);
                }
                last = resource.condition(READY).map(|ready| ready.message.clone()).unwrap_or_default();
            }
        }
    };
    let answer = tokio::time::timeout(timeout, watch).await;
    answer.unwrap_or_else(|_| bail!("gave up after {} {last}", humantime::format_duration(timeout)))
}

async fn set_paused(client: &Client, name: Option<String>, paused: bool) -> anyhow::Result<()> {
    let subject = name.as_ref().map_or("everything".to_owned(), |name| format!("loadbalancer/{name}"));
    match name {
        Some(name) => {
            _ = client.call(load_balancer_service::SET_PAUSED, &SetBalancerPausedRequest { name, paused }).await?
        }
        None => _ = client.call(system_service::SET_PAUSED, &SetPausedRequest { paused }).await?,
    }
    Ok(output::print(format_args!("{subject} {}", if paused { "paused" } else { "resumed" }))?)
}
