//! A Firewall `web` in some cloud, and a way to look at that cloud and meddle with it behind Fairlead's back.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use fairlead_cloud::{Cloud, HostCloud, ObjectExt};
use fairlead_proto::internal::{Object, ObjectType, SecurityRule};
use fairlead_proto::v1::{
    Allow, Firewall, FirewallRule, FirewallRuleSpec, FirewallSpec, Machine, SetPausedRequest, system_service,
};
use fairlead_proto::{Kind, READY};
use fairlead_tests::{HostMachine, Stack, eventually, manifest};

pub const CLIENTS: &str = "198.18.7.0/24";
/// How many rules the project may have.
pub const QUOTA: usize = 20;
/// A SYN that got no answer for this long was dropped.
const SILENCE: Duration = Duration::from_millis(300);

pub struct Site {
    pub stack: Stack,
    pub cloud: Arc<dyn Cloud>,
    pub cloud_name: String,
    /// The id of `web`'s group.
    pub group: String,
    /// A client, and a member of `web`. Only the host cloud has packets.
    pub wire: Option<Wire>,
}

pub struct Wire {
    pub client: HostMachine,
    pub server: HostMachine,
    pub server_address: IpAddr,
}

/// From the clients' network.
pub fn tcp(port: u16, end_port: u16) -> Allow {
    let sources = vec![CLIENTS.to_owned()];
    Allow { protocol: "TCP".into(), port: port.into(), end_port: end_port.into(), sources, ..Allow::default() }
}

pub fn rule(name: &str, allow: Vec<Allow>) -> FirewallRule {
    FirewallRule::new(name, FirewallRuleSpec { firewall: "web".into(), allow }).owned_by(name)
}

pub fn cloud_rule(port: u32) -> SecurityRule {
    let (port_min, port_max) = (Some(port), Some(port));
    SecurityRule { protocol: Some(6), port_min, port_max, remote_cidr: CLIENTS.into(), ..SecurityRule::default() }
}

pub fn admits(rules: &[SecurityRule], port: u16) -> bool {
    let spans =
        |rule: &SecurityRule| (rule.port_min.unwrap_or(1)..=rule.port_max.unwrap_or(65535)).contains(&port.into());
    rules.iter().any(|rule| !rule.egress && rule.protocol.is_none_or(|it| it == 6) && spans(rule))
}

/// The reason and the message of a condition that is false at the present generation.
pub fn obstacle<K: Kind>(resource: &K, condition: &str) -> Option<String> {
    let found = resource.condition(condition).filter(|it| it.observed_generation == resource.metadata().generation)?;
    (!found.is_true()).then(|| format!("{}: {}", found.reason, found.message))
}

impl Wire {
    pub async fn connects(&self, port: u16, patience: Duration) -> bool {
        let address = SocketAddr::new(self.server_address, port);
        let _listener = self.server.listen(address);
        tokio::time::timeout(patience, self.client.connect(address)).await.is_ok_and(|it| it.is_ok())
    }
}

impl Site {
    pub async fn host() -> Self {
        let stack = Stack::builder().env("FAIRLEAD_RULE_QUOTA", QUOTA.to_string()).start().await;
        let cloud = Arc::new(HostCloud(stack.direct("host")));
        let mut site = Self::new(stack, cloud, "host").await;
        let manifests = [
            manifest("Network", "net", &format!("{{cidrs: [{CLIENTS}, 'fd00:7::/64']}}")),
            manifest("Machine", "client", "{image: idle, ports: [{network: net}]}"),
            manifest("Machine", "server", "{image: echo, firewalls: [web], ports: [{network: net}]}"),
        ];
        site.stack.apply_ready(&manifests.concat()).await;
        let (client, server) = (site.stack.machine("client"), site.stack.machine("server"));
        site.wire = Some(Wire { client, server, server_address: site.addresses("server").await[0] });
        site
    }

    pub async fn new(stack: Stack, cloud: Arc<dyn Cloud>, cloud_name: &str) -> Self {
        let mut site = Self { stack, cloud, cloud_name: cloud_name.to_owned(), group: String::new(), wire: None };
        site.group = site.put_firewall("web", FirewallSpec::default()).await.status.id;
        site
    }

    /// IPv4 first.
    pub async fn addresses(&self, machine: &str) -> Vec<IpAddr> {
        let machine = self.stack.ready::<Machine>(machine).await;
        let mut addresses: Vec<_> = machine.status.ports[0].addresses.iter().map(|it| it.parse().unwrap()).collect();
        addresses.sort();
        addresses
    }

    pub async fn apply_firewall(&self, name: &str, spec: FirewallSpec) {
        let spec = FirewallSpec { cloud: self.cloud_name.clone(), ..spec };
        self.stack.client.apply(Firewall::new(name, spec)).await.unwrap();
    }

    /// Returns once it is Ready.
    pub async fn put_firewall(&self, name: &str, spec: FirewallSpec) -> Firewall {
        self.apply_firewall(name, spec).await;
        self.stack.ready(name).await
    }

    /// Returns once it is Ready.
    pub async fn put_rule(&self, name: &str, allow: Vec<Allow>) {
        self.stack.client.apply(rule(name, allow)).await.unwrap();
        self.stack.ready::<FirewallRule>(name).await;
    }

    /// Returns once it is gone.
    pub async fn delete_rule(&self, name: &str) {
        self.stack.client.delete::<FirewallRule>(name, name).await.unwrap();
        self.stack.gone::<FirewallRule>(name).await;
    }

    /// Waits until the condition is false and mentions `text`, and returns all that it says.
    pub async fn held_up<K: Kind>(&self, name: &str, condition: &str, text: &str) -> String {
        let mentions = |resource: &K| obstacle(resource, condition).is_some_and(|it| it.contains(text));
        let resource = self.stack.wait_until(name, &format!("is not {condition} for {text:?}"), mentions).await;
        obstacle(&resource, condition).unwrap()
    }

    pub async fn rule_held_up(&self, name: &str, text: &str) -> String {
        self.held_up::<FirewallRule>(name, READY, text).await
    }

    pub async fn pause(&self, paused: bool) {
        self.stack.client.call(system_service::SET_PAUSED, &SetPausedRequest { paused }).await.unwrap();
    }

    pub async fn look(&self, kind: ObjectType, id: &str) -> Option<Object> {
        self.cloud.get("dev", kind, id).await.unwrap()
    }

    pub async fn look_at_group(&self) -> Object {
        self.look(ObjectType::SecurityGroup, &self.group).await.expect("the group exists")
    }

    pub async fn ingress(&self) -> Vec<SecurityRule> {
        self.look_at_group().await.security_group().rules.iter().filter(|rule| !rule.egress).cloned().collect()
    }

    /// Right now: by the cloud's rules, and by packets where there are any.
    pub async fn assert_ports(&self, open: &[u16], closed: &[u16]) {
        let rules = self.ingress().await;
        let ports = open.iter().map(|port| (*port, true)).chain(closed.iter().map(|port| (*port, false)));
        futures::future::join_all(ports.map(async |(port, open)| {
            assert_eq!(admits(&rules, port), open, "port {port} in {rules:?}");
            if let Some(wire) = &self.wire {
                let patience = if open { fairlead_tests::PATIENCE } else { SILENCE };
                assert_eq!(wire.connects(port, patience).await, open, "a connection to port {port}");
            }
        }))
        .await;
    }

    pub async fn await_ports(&self, open: &[u16], closed: &[u16]) {
        eventually("the cloud has the rules", async || {
            let rules = self.ingress().await;
            ensure!(
                open.iter().all(|it| admits(&rules, *it)) && !closed.iter().any(|it| admits(&rules, *it)),
                "{rules:?}"
            );
            Ok(())
        })
        .await;
        self.assert_ports(open, closed).await;
    }
}
