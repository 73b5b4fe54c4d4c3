//! The configuration, parsed once. No text of it reaches a rule or a request unchecked.

use std::collections::{BTreeSet, HashMap};
use std::fmt::{self, Display};
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fairlead_proto::balancing::MAX_WEIGHT;
use fairlead_proto::v1::{AgentBalancer, AgentConfig, AgentInterface, AgentListener, HealthCheck};
use ipnet::IpNet;

use crate::selection::stable_hash;

pub type Mac = [u8; 6];

/// Stands for a network as a packet mark, a connection mark and a routing table.
/// It is the same on every machine, and always odd, so that one mask finds all that is marked.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Tag(pub u32);

impl Tag {
    pub const DEFAULT: Self = Self(1);

    fn additional(network_id: &str) -> Self {
        // Bit 16 keeps it clear of the kernel's own tables.
        Self(stable_hash(network_id.bytes()) as u32 | 0x1_0001)
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
}

impl Protocol {
    pub fn from_number(number: u8) -> Option<Self> {
        [Self::Tcp, Self::Udp].into_iter().find(|protocol| *protocol as u8 == number)
    }
}

impl Display for Protocol {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(if *self == Self::Tcp { "tcp" } else { "udp" })
    }
}

/// A listener on one of its balancer's addresses.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct FrontendPort {
    pub address: IpAddr,
    pub protocol: Protocol,
    pub port: u16,
}

/// Where to connect, and through which network.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Target {
    pub address: SocketAddr,
    pub network: Tag,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Endpoint {
    pub target: Target,
    pub weight: u32,
}

#[derive(Debug)]
pub struct Config {
    pub generation: i64,
    pub traceparent: String,
    pub group: Arc<Group>,
    pub balancers: Vec<Balancer>,
    pub ssh_ranges: Vec<IpNet>,
}

/// This machine among its peers.
#[derive(Debug, PartialEq)]
pub struct Group {
    pub machine: String,
    /// The default network's comes first.
    pub interfaces: Vec<Interface>,
    pub peers: Vec<Peer>,
    pub advert: Duration,
    pub retiring: bool,
    pub handovers: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Interface {
    pub mac: Mac,
    pub network_id: String,
    pub tag: Tag,
    pub addresses: Vec<IpNet>,
    pub gateways: Vec<IpAddr>,
    pub mtu: u32,
    pub control: bool,
    pub snat: Vec<IpAddr>,
    pub frontends: BTreeSet<IpAddr>,
    /// A few endpoints on the link, whose answers show that it works.
    pub neighbours: Vec<IpAddr>,
}

#[derive(Debug, PartialEq)]
pub struct Peer {
    pub machine: String,
    pub addresses: Vec<IpAddr>,
}

#[derive(Debug)]
pub struct Balancer {
    pub name: String,
    pub digest: u64,
    pub addresses: Vec<IpAddr>,
    /// Merged. Everyone may connect if there are none.
    pub ranges: Vec<IpNet>,
    pub affinity: bool,
    pub max_connections: Option<u32>,
    pub listeners: Vec<Listener>,
}

#[derive(Debug)]
pub struct Listener {
    pub protocol: Protocol,
    pub port: u16,
    pub proxy: Option<ProxyVersion>,
    pub idle_seconds: u32,
    pub check: Option<Arc<Check>>,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum ProxyVersion {
    V1,
    V2,
}

#[derive(Debug, Eq, Hash, PartialEq)]
pub struct Check {
    /// None is the endpoint's own.
    pub port: Option<u16>,
    /// None only connects.
    pub http_path: Option<String>,
    pub weight_header: Option<String>,
    /// A port that expects the header expects it from checks too.
    pub proxy: Option<ProxyVersion>,
    pub interval: Duration,
    pub timeout: Duration,
    pub rise: u32,
    pub fall: u32,
}

impl Config {
    /// Never less than a listener's default.
    pub fn longest_idle_seconds(&self, protocol: Protocol) -> u32 {
        let least = if protocol == Protocol::Tcp { 3600 } else { 60 };
        self.listeners().filter(|it| it.protocol == protocol).map(|it| it.idle_seconds).fold(least, u32::max)
    }

    /// Whether the proxy does all that is asked. Translation, limits, neighbours' fair parts and the ending of flows
    /// from outside a source range all take the kernel's connection table.
    pub fn needs_only_the_proxy(&self) -> bool {
        let [balancer] = &self.balancers[..] else { return false };
        let unguarded = balancer.ranges.is_empty() && balancer.max_connections.is_none();
        unguarded && balancer.listeners.iter().all(|listener| listener.proxy.is_some())
    }

    pub fn parse(config: &AgentConfig) -> Result<Self> {
        let mut interfaces = parse_interfaces(&config.interfaces)?;
        ensure!(!interfaces.is_empty(), "no interface is listed");
        let parse = |it| Balancer::parse(it, &interfaces).with_context(|| format!("balancer {:?}", it.name));
        let balancers: Vec<_> = config.balancers.iter().map(parse).collect::<Result<_>>()?;

        let mut owners = HashMap::new();
        for balancer in &balancers {
            for (frontend, _) in balancer.frontends() {
                if let Some(other) = owners.insert(frontend, &balancer.name) {
                    anyhow::bail!("{other:?} and {:?} both listen on {frontend:?}", balancer.name);
                }
            }
        }
        interfaces[0].frontends = balancers.iter().flat_map(|it| it.addresses.iter().copied()).collect();
        for interface in &mut interfaces {
            let endpoints = balancers.iter().flat_map(|it| &it.listeners).flat_map(|it| &it.endpoints);
            let on_link = endpoints.map(|it| it.target.address.ip()).filter(|it| interface.own_beside(*it).is_some());
            interface.neighbours = on_link.take(3).collect();
        }
        let peers =
            config.peers.iter().map(|it| Ok(Peer { machine: it.machine.clone(), addresses: all(&it.addresses)? }));
        let group = Group {
            machine: config.machine.clone(),
            interfaces,
            peers: peers.collect::<Result<_>>()?,
            advert: Duration::from_millis(config.advert_milliseconds.max(10).into()),
            retiring: config.retiring,
            handovers: config.handovers,
        };
        Ok(Self {
            generation: config.generation,
            traceparent: config.traceparent.clone(),
            group: group.into(),
            balancers,
            ssh_ranges: IpNet::aggregate(&all(&config.ssh_source_ranges)?),
        })
    }

    pub fn listeners(&self) -> impl Iterator<Item = &Listener> {
        self.balancers.iter().flat_map(|balancer| &balancer.listeners)
    }
}

/// Fills in the balancers that say `keep_endpoints` from the configuration before.
pub fn keep_endpoints(config: &mut AgentConfig, before: &AgentConfig) {
    for balancer in config.balancers.iter_mut().filter(|it| it.keep_endpoints) {
        let Some(before) = before.balancers.iter().find(|it| it.name == balancer.name) else { continue };
        for listener in &mut balancer.listeners {
            if let Some(before) = before.listeners.iter().find(|it| (it.udp, it.port) == (listener.udp, listener.port))
            {
                listener.endpoints.clone_from(&before.endpoints);
            }
        }
    }
}

pub fn parse_interfaces(interfaces: &[AgentInterface]) -> Result<Vec<Interface>> {
    let parse = |(index, interface): (usize, &AgentInterface)| {
        Ok(Interface {
            mac: parse_mac(&interface.mac).with_context(|| format!("{:?} is no MAC address", interface.mac))?,
            network_id: interface.network_id.clone(),
            tag: if index == 0 { Tag::DEFAULT } else { Tag::additional(&interface.network_id) },
            addresses: all(&interface.addresses)?,
            gateways: all(&interface.gateways)?,
            mtu: interface.mtu,
            control: interface.control,
            snat: all(&interface.snat_addresses)?,
            frontends: BTreeSet::new(),
            neighbours: Vec::new(),
        })
    };
    interfaces.iter().enumerate().map(parse).collect()
}

impl Group {
    pub fn interface(&self, tag: Tag) -> Option<&Interface> {
        self.interfaces.iter().find(|interface| interface.tag == tag)
    }

    pub fn peer_at(&self, address: IpAddr) -> Option<&Peer> {
        self.peers.iter().find(|peer| peer.addresses.contains(&address.to_canonical()))
    }
}

impl Interface {
    /// The addresses that the active machine answers for.
    pub fn moving(&self) -> impl Iterator<Item = IpAddr> {
        self.snat.iter().chain(&self.frontends).copied()
    }

    /// Whether the two need the same links, routes and routing rules.
    pub fn is_wired_like(&self, other: &Self) -> bool {
        let wiring = |it: &Self| {
            let apart: Vec<_> = it.moving_apart().collect();
            (it.mac, it.tag, it.addresses.clone(), it.gateways.clone(), it.mtu, it.control, apart)
        };
        wiring(self) == wiring(other)
    }

    /// The moving addresses in a subnet of the network where the machine has none of its own.
    pub fn moving_apart(&self) -> impl Iterator<Item = IpAddr> {
        self.moving().filter(|address| self.own_beside(*address).is_none())
    }

    /// The machine's address in the subnet of `other`.
    pub fn own_beside(&self, other: IpAddr) -> Option<IpAddr> {
        self.addresses.iter().find(|own| own.contains(&other)).map(IpNet::addr)
    }

    /// The machine's address in the family of `other`.
    pub fn own_like(&self, other: IpAddr) -> Option<IpAddr> {
        self.own_beside(other).or_else(|| self.addresses.iter().map(IpNet::addr).find(|own| same_family(*own, other)))
    }
}

impl Peer {
    pub fn address_on(&self, interface: &Interface) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|address| interface.own_beside(*address).is_some())
    }
}

impl Balancer {
    fn parse(balancer: &AgentBalancer, interfaces: &[Interface]) -> Result<Self> {
        Ok(Self {
            name: balancer.name.clone(),
            digest: balancer.digest,
            addresses: all(&balancer.addresses)?,
            ranges: IpNet::aggregate(&all(&balancer.source_ranges)?),
            affinity: balancer.client_affinity,
            max_connections: Some(balancer.max_connections).filter(|limit| *limit > 0),
            listeners: balancer.listeners.iter().map(|it| Listener::parse(it, interfaces)).collect::<Result<_>>()?,
        })
    }

    pub fn frontends(&self) -> impl Iterator<Item = (FrontendPort, &Listener)> {
        self.listeners.iter().flat_map(|listener| self.addresses.iter().map(move |it| (listener.on(*it), listener)))
    }

    pub fn admits(&self, client: IpAddr) -> bool {
        self.ranges.is_empty() || self.ranges.iter().any(|range| range.contains(&client))
    }
}

impl Listener {
    fn parse(listener: &AgentListener, interfaces: &[Interface]) -> Result<Self> {
        let proxy = match (listener.proxy_protocol, listener.udp) {
            (0, _) => None,
            (1, false) => Some(ProxyVersion::V1),
            (2, false) => Some(ProxyVersion::V2),
            (version, _) => anyhow::bail!("port {} cannot speak PROXY protocol {version}", listener.port),
        };
        let endpoints = listener.endpoints.iter().map(|endpoint| {
            let interface = interfaces.get(endpoint.interface as usize).context("an endpoint names no interface")?;
            let address = SocketAddr::new(one(&endpoint.address)?, endpoint.port.try_into()?);
            Ok(Endpoint { target: Target { address, network: interface.tag }, weight: endpoint.weight.min(MAX_WEIGHT) })
        });
        let check = listener.health_check.as_ref().filter(|check| !check.protocol.eq_ignore_ascii_case("none"));
        Ok(Self {
            protocol: if listener.udp { Protocol::Udp } else { Protocol::Tcp },
            port: listener.port.try_into()?,
            proxy,
            idle_seconds: listener.idle_timeout_seconds.max(1),
            check: check.map(|check| Check::parse(check, proxy).map(Arc::new)).transpose()?,
            endpoints: endpoints.collect::<Result<_>>()?,
        })
    }

    pub fn on(&self, address: IpAddr) -> FrontendPort {
        FrontendPort { address, protocol: self.protocol, port: self.port }
    }
}

impl Check {
    fn parse(check: &HealthCheck, proxy: Option<ProxyVersion>) -> Result<Self> {
        ensure!(check.path.bytes().all(|byte| byte.is_ascii_graphic()), "{:?} is no path", check.path);
        let path = if check.path.is_empty() { "/" } else { &check.path };
        Ok(Self {
            port: Some(check.port.try_into()?).filter(|port| *port > 0),
            http_path: check.protocol.eq_ignore_ascii_case("http").then(|| path.to_owned()),
            weight_header: Some(check.weight_header.clone()).filter(|name| !name.is_empty()),
            proxy: proxy.filter(|_| check.port == 0),
            interval: Duration::from_millis(check.interval_milliseconds.max(10).into()),
            timeout: Duration::from_millis(check.timeout_milliseconds.max(10).into()),
            rise: check.rise.max(1),
            fall: check.fall.max(1),
        })
    }
}

pub fn same_family(one: IpAddr, other: IpAddr) -> bool {
    one.is_ipv4() == other.is_ipv4()
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

pub fn from_octets(octets: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(octets).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from)).ok()
}

fn parse_mac(text: &str) -> Option<Mac> {
    text.split(':').map(|byte| u8::from_str_radix(byte, 16).ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
}

fn one<T: FromStr<Err: std::error::Error + Send + Sync + 'static>>(text: &str) -> Result<T> {
    text.parse().with_context(|| format!("cannot read {text:?}"))
}

fn all<T: FromStr<Err: std::error::Error + Send + Sync + 'static>>(texts: &[String]) -> Result<Vec<T>> {
    texts.iter().map(|text| one(text)).collect()
}
