//! The cloud's firewall around a group: one Firewall for its machines, and a FirewallRule for each balancer.
//!
//! The cloud cannot tell frontends apart, so this is only the outer fence. The agent enforces each
//! balancer's own source ranges.

use std::collections::BTreeMap;
use std::sync::Arc;

use fairlead_proto::balancing::SNAT_PORTS;
use fairlead_proto::internal::Frontend;
use fairlead_proto::v1::{Allow, Firewall, FirewallRule, FirewallRuleSpec, FirewallSpec, LoadBalancer, MachineGroup};
use fairlead_proto::{Kind, READY, Resource, Result, Spec};
use fairlead_rpc::{Client, Mirror};
use fairlead_store::{Key, Waker};
use futures::future::join_all;
use ipnet::IpNet;

use super::routes::{self, Routes};
use super::topology::{self, Crew};
use super::{config, obstacle};

/// Holds a fingerprint of the spec as lbm wrote it, since the firewall service may spell it otherwise.
pub const WRITTEN: &str = "fairlead.dev/written";

/// Balancers follow this, to hear of their group's firewall.
pub fn topic(project: &str, group: &str) -> Key {
    Key::topic("Fence", project, group)
}

#[derive(Clone)]
pub struct Fences {
    client: Client,
    firewalls: Mirror<Firewall>,
    rules: Mirror<FirewallRule>,
}

impl Fences {
    pub fn start(client: &Client, waker: &Waker) -> Self {
        fn mirror<K: Kind>(client: &Client, waker: Waker) -> Mirror<K> {
            Mirror::start(client.clone(), WRITTEN, move |child: &K| {
                if let Some(group) = topology::group_of_owner(&child.metadata().owner) {
                    waker.wake(&Key::new::<MachineGroup>(child.project(), group));
                    waker.wake(&topic(child.project(), group));
                }
            })
        }
        Self { client: client.clone(), firewalls: mirror(client, waker.clone()), rules: mirror(client, waker.clone()) }
    }

    /// Adds before it removes.
    pub async fn raise(&self, group: &MachineGroup, Wanted { firewall, rules }: Wanted) -> Result<()> {
        let client = self.client.in_project(group.project());
        if self.firewalls.get(group.project(), group.name())?.is_none_or(|it| !is_written(&*it, &firewall)) {
            client.apply(firewall).await?;
        }
        let mut present = self.rules_of(group)?;
        let stale =
            rules.into_iter().filter(|rule| present.remove(rule.name()).is_none_or(|it| !is_written(&*it, rule)));
        let applied = join_all(stale.map(|rule| client.apply(rule)).collect::<Vec<_>>()).await;
        let withdrawn = self.withdraw(group, present).await;
        applied.into_iter().try_for_each(|result| result.map(drop)).and(withdrawn)
    }

    /// True once all of it is gone.
    pub async fn remove(&self, group: &MachineGroup) -> Result<bool> {
        let client = self.client.in_project(group.project());
        let rules = self.rules_of(group)?;
        let ruleless = rules.is_empty();
        self.withdraw(group, rules).await?;
        Ok(ruleless && client.delete::<Firewall>(group.name(), &topology::owner(group.name())).await?.gone)
    }

    async fn withdraw(&self, group: &MachineGroup, rules: BTreeMap<String, Arc<FirewallRule>>) -> Result<()> {
        let client = self.client.in_project(group.project());
        let rules = rules.values().filter(|rule| !rule.is_deleting());
        let deletions: Vec<_> =
            rules.map(|rule| client.delete::<FirewallRule>(rule.name(), &rule.metadata.owner)).collect();
        join_all(deletions).await.into_iter().try_for_each(|result| result.map(drop))
    }

    fn rules_of(&self, group: &MachineGroup) -> Result<BTreeMap<String, Arc<FirewallRule>>> {
        let (project, prefix) = (group.project().to_owned(), format!("{}.", group.name()));
        let rules = self.rules.all()?;
        let rules = rules.range((project.clone(), prefix.clone())..);
        let rules = rules.take_while(|((of, name), _)| *of == project && name.starts_with(&prefix));
        Ok(rules.map(|((_, name), rule)| (name.clone(), rule.clone())).collect())
    }

    /// Ok once the balancer's rule is in force on this group.
    pub fn admits(&self, crew: &Crew<'_>, frontend: &Frontend, balancer: &LoadBalancer) -> Result<()> {
        let wanted = rule(crew, frontend, balancer);
        match self.rules.get(crew.group.project(), wanted.name())?.filter(|rule| is_written(&**rule, &wanted)) {
            Some(rule) => obstacle::of(&*rule, READY),
            None => Err(obstacle::pending("its firewall rule")),
        }
    }

    pub fn stands(&self, group: &MachineGroup) -> Result<()> {
        let firewall = self.firewalls.get(group.project(), group.name())?;
        obstacle::of(&*firewall.ok_or_else(|| obstacle::pending("its firewall"))?, READY)
    }

    /// Every Firewall and FirewallRule that was made for a group, with the group's name.
    pub async fn children(&self) -> Result<Vec<(Key, String)>> {
        match tokio::try_join!(self.client.list::<Firewall>(WRITTEN), self.client.list::<FirewallRule>(WRITTEN)) {
            Ok((firewalls, rules)) => Ok(firewalls
                .iter()
                .filter_map(topology::parent)
                .chain(rules.iter().filter_map(topology::parent))
                .collect()),
            // The gateway reports a service that does not answer.
            Err(error) if error.is_transient() => Ok(Vec::new()),
            Err(error) => Err(error),
        }
    }
}

fn is_written<K: Kind>(stored: &K, wanted: &K) -> bool {
    !stored.is_deleting() && stored.metadata().labels.get(WRITTEN) == wanted.metadata().labels.get(WRITTEN)
}

fn child<S: Spec>(group: &MachineGroup, name: &str, spec: S) -> Resource<S> {
    let written = format!("{:016x}", config::fingerprint(&spec));
    Resource::new(name, spec).owned_by(topology::owner(group.name())).labelled(WRITTEN, written)
}

pub struct Wanted {
    firewall: Firewall,
    rules: Vec<FirewallRule>,
}

impl Wanted {
    pub fn of(crew: &Crew<'_>) -> Self {
        let placed = crew.balancers().filter(|(frontend, _)| !frontend.status.addresses.is_empty());
        Self { firewall: firewall(crew), rules: placed.map(|(frontend, it)| rule(crew, frontend, it)).collect() }
    }
}

/// Empty if both are in use. One family costs half the rules, and Neutron's quota is 100.
fn family(ipv4: impl Iterator<Item = bool>) -> String {
    let ipv4: Vec<bool> = ipv4.collect();
    match (ipv4.contains(&true), ipv4.contains(&false)) {
        (true, false) => "IPv4",
        (false, true) => "IPv6",
        _ => "",
    }
    .to_owned()
}

fn firewall(crew: &Crew<'_>) -> Firewall {
    let group = crew.group;
    let family = family(group.status.networks.iter().flat_map(routes::cidrs).map(|cidr| cidr.addr().is_ipv4()));
    let allow = |protocol: &str, description: &str| Allow {
        protocol: protocol.to_owned(),
        description: description.to_owned(),
        family: family.clone(),
        ..Allow::default()
    };
    let peers = Allow { source_firewalls: vec![group.name().to_owned()], ..allow("any", "failover and sync") };
    // A standby's port has seen no connection, so to it an ICMP error is related to none.
    let icmp = Allow { sources: vec!["any".to_owned()], ..allow("ICMP", "path MTU discovery") };
    let ssh = crew.infrastructure.ssh.iter();
    let ssh = ssh.map(|ssh| Allow {
        port: 22,
        sources: ssh.source_ranges.clone(),
        family: String::new(),
        ..allow("TCP", "SSH")
    });
    let allow = [peers, icmp].into_iter().chain(ssh).collect();
    child(
        group,
        group.name(),
        FirewallSpec { cloud: crew.infrastructure.cloud.clone(), allow, ..FirewallSpec::default() },
    )
}

fn rule(crew: &Crew<'_>, frontend: &Frontend, balancer: &LoadBalancer) -> FirewallRule {
    let routes = Routes::new(crew, frontend, balancer);
    let (sources, family) = match &routes.spec.source_ranges[..] {
        [] => (vec!["any".to_owned()], family(frontend.status.addresses.iter().map(|address| !address.contains(':')))),
        ranges => (ranges.to_vec(), String::new()),
    };
    let mut ports: Vec<(&str, u32)> = routes.spec.listeners.iter().map(|it| (it.protocol.as_str(), it.port)).collect();
    ports.sort_unstable();

    let runs = ports.chunk_by(|a, b| (a.0, a.1 + 1) == *b).map(|run| (run[0].0, run[0].1, run[run.len() - 1].1));
    let listeners = runs.map(|(protocol, port, end_port)| Allow {
        protocol: protocol.to_owned(),
        port,
        end_port,
        sources: sources.clone(),
        family: family.clone(),
        ..Allow::default()
    });
    // After a failover, replies come to a port whose filter never saw the requests.
    let backends = endpoint_ranges(&routes);
    let replies = ports.chunk_by(|a, b| a.0 == b.0).filter(|_| !backends.is_empty()).map(|same| Allow {
        protocol: same[0].0.to_owned(),
        port: (*SNAT_PORTS.start()).into(),
        end_port: (*SNAT_PORTS.end()).into(),
        sources: backends.clone(),
        description: "endpoints' replies".to_owned(),
        ..Allow::default()
    });
    let spec = FirewallRuleSpec { firewall: crew.group.name().to_owned(), allow: listeners.chain(replies).collect() };
    child(crew.group, &format!("{}.{:.180}.{:.8}", crew.group.name(), balancer.name(), balancer.metadata.uid), spec)
}

/// The attached subnets that hold endpoints, and for each network one range around those behind its router.
/// So the rules are few, and seldom change with the endpoints.
fn endpoint_ranges(routes: &Routes<'_>) -> Vec<String> {
    let subnets: Vec<IpNet> = routes.networks().flatten().flat_map(routes::cidrs).collect();
    let mut ranges = BTreeMap::new();
    for target in routes.all() {
        let Some(network) = target.network else { continue };
        let subnet = subnets.iter().find(|subnet| subnet.contains(&target.address)).copied();
        let range = ranges.entry((&network.id, target.address.is_ipv4(), subnet));
        let range = range.or_insert(subnet.unwrap_or(target.address.into()));
        while !range.contains(&target.address) {
            *range = range.supernet().expect("the widest range holds every address of its family");
        }
    }
    ranges.values().map(IpNet::to_string).collect()
}
