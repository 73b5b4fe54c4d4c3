//! Keeps the cluster's node firewall: one Firewall on its Nodes, a FirewallRule for each Service's balancer, and one
//! for the Ingresses of each namespace. Stopping the shim removes none of them.

mod plan;

use fairlead_proto::v1::{Allow, Firewall, FirewallRule, FirewallRuleSpec, LoadBalancer};
use fairlead_proto::{Kind, Result};
use fairlead_rpc::Mirror;
use futures::FutureExt;
use ipnet::IpNet;

use crate::Shim;
use crate::cache::Cache;
use crate::fairlead::named;
use crate::objects::{INGRESSES, Ingress};
use crate::queue::Queue;
use crate::services::{self, ServiceArgs};

const ROLE: &str = "node-firewall";

#[derive(clap::Args)]
#[command(next_help_heading = "Node firewall")]
pub struct FirewallArgs {
    /// Open the Nodes' ports to the Services' balancers
    #[arg(long, env = "FAIRLEAD_NODE_FIREWALL", default_value = "true", action = clap::ArgAction::Set)]
    node_firewall: bool,
    /// Open the node ports behind Ingresses of these classes
    #[arg(long, env = "FAIRLEAD_INGRESS_CLASS", value_name = "NAME", value_delimiter = ',')]
    #[arg(requires = "ingress_source_range")]
    ingress_class: Vec<String>,
    /// Where those Ingresses' traffic and checks come from
    #[arg(long, env = "FAIRLEAD_INGRESS_SOURCE_RANGE", value_name = "CIDR", value_delimiter = ',')]
    #[arg(requires = "ingress_class", value_parser = |text: &str| fairlead_proto::fields::cidr("", text))]
    ingress_source_range: Vec<IpNet>,
}

/// The queue's keys are the names of the Firewall and the FirewallRules.
struct Controller<'a> {
    shim: &'a Shim,
    args: &'a FirewallArgs,
    cloud: String,
    firewall: String,
    /// With a namespace, it names the rule of that namespace's Ingresses. A balancer's name has one more dot.
    ingress_prefix: String,
    firewalls: Mirror<Firewall>,
    rules: Mirror<FirewallRule>,
    /// Each is None if its flags leave it off, and its rules then stay as they are.
    balancers: Option<Mirror<LoadBalancer>>,
    ingresses: Option<Cache<Ingress>>,
}

pub async fn run(shim: &Shim, args: &FirewallArgs, services: &ServiceArgs) {
    let (for_services, for_ingresses) =
        (args.node_firewall && services.network.is_some(), !args.ingress_class.is_empty());
    if !for_services && !for_ingresses {
        return;
    }
    let queue = Queue::default();
    let controller = &Controller {
        shim,
        args,
        cloud: services.cloud(),
        firewall: shim.fairlead.id.name(&["nodes"]),
        ingress_prefix: shim.fairlead.id.name(&["ingresses-"]),
        firewalls: follow(shim, ROLE, &queue),
        rules: follow(shim, ROLE, &queue),
        balancers: for_services.then(|| follow(shim, services::ROLE, &queue)),
        ingresses: for_ingresses.then(|| Cache::watch(&shim.cluster, &INGRESSES)),
    };
    controller.connect(&queue).await;
    queue.run("FirewallRule", &|name| async move { controller.pass(&name).await }.boxed_local()).await;
}

fn follow<K: Kind>(shim: &Shim, role: &str, queue: &Queue) -> Mirror<K> {
    let queue = queue.clone();
    Mirror::start(shim.fairlead.gateway.clone(), &shim.fairlead.selector(role), move |it: &K| queue.wake(it.name()))
}

impl Controller<'_> {
    /// Returns once absence from a cache means something.
    async fn connect(&self, queue: &Queue) {
        tokio::join!(self.shim.nodes().synced(), self.firewalls.synced(), self.rules.synced());
        queue.wake(&self.firewall);
        let (waker, firewall) = (queue.clone(), self.firewall.clone());
        self.shim.nodes().on_change(move |_| waker.wake(&firewall));
        if let Some(balancers) = &self.balancers {
            balancers.synced().await;
        }
        if let Some(ingresses) = &self.ingresses {
            tokio::join!(ingresses.synced(), self.shim.services().synced());
            let (waker, prefix) = (queue.clone(), self.ingress_prefix.clone());
            let wake = move |namespace: &str| waker.wake(&format!("{prefix}{namespace}"));
            let wake_too = wake.clone();
            ingresses.on_change(move |ingress| wake(&ingress.meta.namespace));
            self.shim.services().on_change(move |service| wake_too(&service.meta.namespace));
        }
    }

    async fn pass(&self, name: &str) -> Result<()> {
        if name == self.firewall {
            return self.keep_firewall().await;
        }
        let namespace = name.strip_prefix(&self.ingress_prefix).filter(|rest| !rest.contains('.'));
        let allow = match (namespace, &self.ingresses, &self.balancers) {
            (Some(namespace), Some(ingresses), _) => self.behind(ingresses, namespace),
            (None, _, Some(balancers)) => named(balancers, name)?.map_or(Vec::new(), |it| plan::for_balancer(&it)),
            _ => return Ok(()),
        };
        self.keep_rule(name, allow).await
    }

    async fn keep_firewall(&self) -> Result<()> {
        let stored = named(&self.firewalls, &self.firewall)?;
        // The cloud is immutable, whatever the flags say now.
        let cloud = if stored.is_some() { "" } else { &self.cloud };
        let mut firewall = Firewall::new(&self.firewall, plan::firewall(cloud, &self.shim.nodes().all()));
        self.shim.fairlead.mark(&mut firewall.metadata, ROLE);
        self.shim.fairlead.ensure(&firewall, stored.as_deref()).await?;
        // Nodes come in bursts, and each apply lists them all.
        tokio::time::sleep(services::NODE_BURST).await;
        Ok(())
    }

    async fn keep_rule(&self, name: &str, allow: Vec<Allow>) -> Result<()> {
        let (fairlead, stored) = (&self.shim.fairlead, named(&self.rules, name)?);
        if stored.as_deref().is_some_and(Kind::is_deleting) {
            return Ok(());
        }
        if allow.is_empty() {
            let Some(stored) = stored else { return Ok(()) };
            return fairlead.delete(FirewallRule::KIND, name, &stored.metadata.uid).await.map(drop);
        }
        let mut rule = FirewallRule::new(name, FirewallRuleSpec { firewall: self.firewall.clone(), allow });
        fairlead.mark(&mut rule.metadata, ROLE);
        fairlead.ensure(&rule, stored.as_deref()).await.map(drop)
    }

    /// The node ports behind one namespace's Ingresses.
    fn behind(&self, ingresses: &Cache<Ingress>, namespace: &str) -> Vec<Allow> {
        let (ingresses, services) = (ingresses.in_namespace(namespace), self.shim.services().all());
        let ours = ingresses.iter().filter(|it| self.args.ingress_class.iter().any(|class| plan::class(it) == class));
        let mut allow = Vec::new();
        for ingress in ours {
            let (more, closed) = plan::for_ingress(ingress, &services, &self.args.ingress_source_range);
            allow.extend(more);
            if !closed.is_empty() {
                self.shim.events.warning(&INGRESSES, &ingress.meta, "NoNodePort", closed.join("; "));
            }
        }
        allow
    }
}
