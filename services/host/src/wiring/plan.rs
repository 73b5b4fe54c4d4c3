//! Which sandboxes and links a world needs, and the `ip` commands that lead there.

use std::collections::BTreeMap;
use std::fmt::Write;

use ipnet::IpNet;
use serde::Deserialize;

use crate::model::{Entry, Mac, Network, Program, Server, World};
use crate::{Boot, Image};

/// The link group of the links to the host's bridges.
pub(super) const UPLINKS: u32 = 1;
/// Deleting a group of links waits for the kernel once, and not once for each.
const DOOMED: u32 = 2;
const FIRST_ENTRANCE: u32 = 4;
/// The kernel takes up to a second to notice the carrier of a veth whose two ends have one index.
const FIRST_INDEX: u32 = 1_000_000;

/// A machine's `tap` is on its network's bridge. With port security it is on the bridge `filter`
/// instead, which the veth pair `inner` and `outer` joins to the network's.
struct PortLinks {
    tap: String,
    filter: String,
    inner: String,
    outer: String,
}

impl PortLinks {
    fn of(number: u32) -> Self {
        let [tap, filter, inner, outer] = ["tap", "filter", "inner", "outer"].map(|role| format!("{role}{number}"));
        Self { tap, filter, inner, outer }
    }
}

/// The link group of a port's `tap` for `egress`, and else of its `inner`. The filter knows them by it.
pub(crate) fn entrance(port: u32, egress: bool) -> u32 {
    FIRST_ENTRANCE + 2 * port + u32::from(!egress)
}

/// A sandbox that is wanted.
pub(super) struct Guest {
    pub boot: Boot,
    pub user_data: String,
    /// Its links in the fabric, which exist only while it runs.
    pub links: Links,
    /// Configures its own ends. Safe to repeat.
    pub script: String,
}

#[derive(Default)]
pub(super) struct Layout {
    /// Those that belong to no guest.
    pub links: Links,
    /// By sandbox id.
    pub guests: BTreeMap<String, Guest>,
    /// For each network on a bridge of the host: its name, and the command that joins them.
    pub uplinks: Vec<(String, String)>,
}

pub(super) type Links = BTreeMap<String, Link>;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Link {
    kind: Kind,
    master: Option<String>,
    mtu: u32,
}

#[derive(Clone, Debug, PartialEq)]
enum Kind {
    Bridge {
        filters: bool,
    },
    /// A veth pair within the fabric.
    Pair {
        group: u32,
        peer: String,
    },
    /// Comes with its pair.
    Peer,
    /// A veth pair whose other end is in a sandbox, or on the host.
    Cable {
        number: u32,
        group: u32,
        sandbox: Option<String>,
        peer: String,
        mac: Mac,
    },
}

/// A link as `ip -json link show` prints it.
#[derive(Deserialize)]
pub(super) struct Observed {
    ifname: String,
    master: Option<String>,
    mtu: u32,
    flags: Vec<String>,
}

fn bridge(network: &Entry<Network>) -> String {
    format!("net{}", network.number())
}

impl Layout {
    pub(super) fn of(world: &World, gateway: &str) -> Self {
        let mut layout = Self::default();
        for network in world.networks.values() {
            let link = Link { kind: Kind::Bridge { filters: false }, master: None, mtu: network.mtu };
            layout.links.insert(bridge(network), link);
            if network.record.router_number != 0 {
                layout.add_router_interface(network);
            }
            if let Some(host_bridge) = &network.host_bridge {
                layout.add_uplink(network, host_bridge);
            }
        }
        for server in world.servers.values() {
            layout.guests.insert(server.id().to_owned(), machine(world, server, gateway));
        }
        layout
    }

    fn add_router_interface(&mut self, network: &Entry<Network>) {
        let (number, router, mtu, peer) =
            (network.number(), network.record.router_number, network.mtu, bridge(network));
        let id = format!("router-{router}");
        let guest = self.guests.entry(id.clone()).or_insert_with(|| Guest::new("", &id, Image::Router));
        guest.bring_up(&peer, mtu);
        for (gateway, subnet) in network.subnets.iter().filter_map(|subnet| Some((subnet.gateway?, subnet))) {
            guest.address(&peer, IpNet::new_assert(gateway, subnet.cidr.prefix_len()));
        }
        let kind = Kind::Cable { number, group: 0, sandbox: Some(id), peer, mac: own_mac(network) };
        guest.links.insert(format!("gw{number}r{router}"), Link { kind, master: Some(bridge(network)), mtu });
    }

    fn add_uplink(&mut self, network: &Entry<Network>, host_bridge: &str) {
        let (number, mtu) = (network.number(), network.mtu);
        let peer = format!("fairlead{}", &network.id()[..7]);
        let join = format!("link set dev {peer} master {host_bridge} addrgenmode none\nlink set dev {peer} up\n");
        self.uplinks.push((network.record.object.name.clone(), join));
        let kind = Kind::Cable { number, group: UPLINKS, sandbox: None, peer, mac: own_mac(network) };
        self.links.insert(format!("uplink{number}"), Link { kind, master: Some(bridge(network)), mtu });
    }
}

/// For a network's router or uplink. It is high, since a host's bridge takes the lowest of its ports'.
fn own_mac(network: &Entry<Network>) -> Mac {
    let [.., c, d, e, f] = network.id().parse::<uuid::Uuid>().unwrap_or_default().into_bytes();
    Mac([0xfe, 0xff, c, d, e, f])
}

fn machine(world: &World, server: &Entry<Server>, gateway: &str) -> Guest {
    let image = match server.program {
        Program::Agent => Image::Agent { gateway: gateway.to_owned() },
        Program::Echo => Image::Echo,
        Program::Idle => Image::Idle,
    };
    let mut guest = Guest::new(&server.record.object.project, &server.record.object.name, image);
    guest.user_data.clone_from(&server.user_data);
    for (index, port) in world.interfaces(server) {
        let (network, name) = (&world.networks[&port.network], format!("eth{index}"));
        guest.bring_up(&name, network.mtu);
        if server.program != Program::Agent {
            guest.lease(index, network, &port.fixed);
        }

        let number = port.number();
        let PortLinks { tap, filter, inner, outer } = PortLinks::of(number);
        let link = |kind, master| Link { kind, master, mtu: network.mtu };
        let sandbox = Some(server.id().to_owned());
        let cable = Kind::Cable { number, group: entrance(number, true), sandbox, peer: name, mac: port.mac };
        guest.boot.taps.push(tap.clone());
        guest.links.insert(tap, link(cable, Some(if port.secured { filter.clone() } else { bridge(network) })));
        if port.secured {
            guest.links.extend([
                (inner, link(Kind::Pair { group: entrance(number, false), peer: outer.clone() }, Some(filter.clone()))),
                (outer, link(Kind::Peer, Some(bridge(network)))),
                (filter, link(Kind::Bridge { filters: true }, None)),
            ]);
        }
    }
    guest
}

impl Guest {
    pub(super) fn new(project: &str, name: &str, image: Image) -> Self {
        let boot = Boot { project: project.to_owned(), name: name.to_owned(), image, taps: Vec::new() };
        Self { boot, user_data: String::new(), links: Links::new(), script: "link set dev lo up\n".to_owned() }
    }

    fn bring_up(&mut self, interface: &str, mtu: u32) {
        self.script += &format!("link set dev {interface} mtu {mtu} up\n");
    }

    fn address(&mut self, interface: &str, address: IpNet) {
        self.script += &format!("address replace {address} dev {interface}\n");
    }

    /// What DHCP would do. The first interface with a router has the default route.
    fn lease(&mut self, index: usize, network: &Network, addresses: &[std::net::IpAddr]) {
        let interface = format!("eth{index}");
        for (address, subnet) in addresses.iter().filter_map(|&it| Some((it, network.subnet_of(it)?))) {
            self.address(&interface, IpNet::new_assert(address, subnet.cidr.prefix_len()));
            self.script += &match subnet.gateway {
                Some(via) => {
                    format!("route replace default via {via} dev {interface} proto dhcp metric {}\n", 100 + index)
                }
                None => format!("route flush table all dev {interface} proto dhcp\n"),
            };
        }
    }
}

/// Empty if the fabric has the wanted links. `pid` gives a process in a sandbox, or on the host.
pub(super) fn commands(wanted: &Links, observed: &[Observed], pid: impl Fn(Option<&str>) -> u32) -> String {
    let observed: BTreeMap<_, _> = observed.iter().map(|link| (link.ifname.as_str(), link)).collect();
    let mut script = String::new();
    let mut line = |text: String| writeln!(script, "link {text}").expect("a string takes any text");

    let surplus: Vec<_> = observed.keys().filter(|&&name| name != "lo" && !wanted.contains_key(name)).collect();
    surplus.iter().for_each(|name| line(format!("set dev {name} group {DOOMED}")));
    if !surplus.is_empty() {
        line(format!("delete group {DOOMED}"));
    }
    for (name, Link { kind, mtu, .. }) in wanted.iter().filter(|(name, _)| !observed.contains_key(name.as_str())) {
        match kind {
            Kind::Bridge { filters } => {
                let on = u8::from(*filters);
                line(format!(
                    "add name {name} type bridge mcast_snooping 0 nf_call_iptables {on} nf_call_ip6tables {on}"
                ));
            }
            Kind::Pair { group, peer } => line(format!("add name {name} group {group} type veth peer name {peer}")),
            Kind::Peer => {}
            Kind::Cable { number, group, sandbox, peer, mac } => {
                let (index, pid) = (FIRST_INDEX + number, pid(sandbox.as_deref()));
                line(format!(
                    "add name {name} index {index} group {group} type veth peer name {peer} address {mac} mtu {mtu} netns {pid}"
                ));
            }
        }
    }
    for (name, Link { master, mtu, .. }) in wanted {
        let is_right = |it: &&Observed| it.master == *master && it.mtu == *mtu && it.flags.iter().any(|it| it == "UP");
        if !observed.get(name.as_str()).is_some_and(is_right) {
            let master = master.as_ref().map_or_else(|| "nomaster".to_owned(), |master| format!("master {master}"));
            line(format!("set dev {name} mtu {mtu} {master} up"));
        }
    }
    script
}
