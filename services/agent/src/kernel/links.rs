//! Links, addresses and routes.
//!
//! Each network has a routing table, which a packet's mark selects. A packet that arrives unmarked has no route.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{AddressAttribute, AddressFlags, AddressMessage, CacheInfo};
use rtnetlink::packet_route::link::LinkAttribute;
use rtnetlink::packet_route::route::RouteScope;
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleFlags};
use rtnetlink::{Handle, LinkUnspec, RouteMessageBuilder};

use super::settings;
use crate::config::{Group, Interface, Mac, Tag};

const LOOPBACK: u32 = 1;
const MAIN_TABLE: u32 = 254;
const FOREVER: u32 = u32::MAX;
/// How long a machine with peers goes on answering for the addresses after its agent has died.
pub const LEASE_SECONDS: u32 = 5;

/// Each network's link.
pub type Indices = BTreeMap<Tag, u32>;

pub struct Links(Handle);

impl Links {
    pub fn open() -> Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection()?;
        tokio::spawn(connection);
        Ok(Self(handle))
    }

    /// Gives the links their own addresses, and the machine a route to the gateway.
    pub async fn bring_up(&self, interfaces: &[Interface]) -> Result<Indices> {
        let (links, mut indices) = (self.by_mac().await?, Indices::new());
        self.0.link().change(LinkUnspec::new_with_index(LOOPBACK).up().build()).execute().await?;
        for interface in interfaces {
            let (index, name) =
                links.get(&interface.mac).with_context(|| format!("no link has the MAC {:02x?}", interface.mac))?;
            settings::prepare_link(name)?;
            let link = LinkUnspec::new_with_index(*index).up();
            let link = if interface.mtu > 0 { link.mtu(interface.mtu) } else { link };
            self.0.link().change(link.build()).execute().await.with_context(|| format!("cannot set up {name}"))?;
            for address in &interface.addresses {
                self.put_address(*index, *address, FOREVER).await?;
            }
            indices.insert(interface.tag, *index);
        }
        if let Some(control) = interfaces.iter().find(|interface| interface.control).or(interfaces.first()) {
            self.put_routes(control, indices[&control.tag], MAIN_TABLE).await?;
        }
        Ok(indices)
    }

    /// Lets the machine forward marked packets, and answer by the network that it was asked on.
    pub async fn route(&self, interfaces: &[Interface], indices: &Indices) -> Result<()> {
        use RuleAttribute::{FwMark, FwMask, Iifname, Table};
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let rule = async |priority, action, flags, attributes: Vec<RuleAttribute>, source: Option<IpNet>| {
                let mut request = self.0.rule().add().priority(priority).action(action);
                let message = request.message_mut();
                (message.header.family, message.header.flags, message.header.table) = (family, flags, 0);
                message.header.src_len = source.map_or(0, |source| source.prefix_len());
                message
                    .attributes
                    .extend(attributes.into_iter().chain(source.map(|it| RuleAttribute::Source(it.network()))));
                tolerate(request.execute().await, libc::EEXIST).context("cannot add a routing rule")
            };
            let plain = RuleFlags::empty();
            rule(200, RuleAction::Unreachable, plain, vec![FwMark(1), FwMask(1)], None).await?;
            rule(210, RuleAction::Blackhole, RuleFlags::Invert, vec![Iifname("lo".into())], None).await?;
            for interface in interfaces {
                let Tag(tag) = interface.tag;
                rule(100, RuleAction::ToTable, plain, vec![FwMark(tag), Table(tag)], None).await?;
                let sources = interface.addresses.iter().copied().chain(interface.moving_apart().map(IpNet::from));
                for source in sources.filter(|it| it.addr().is_ipv4() == (family == AddressFamily::Inet)) {
                    rule(300, RuleAction::ToTable, plain, vec![Table(tag)], Some(source)).await?;
                }
                // After the main table. An ICMP error needs some route before the rule set can give it the right one.
                rule(40_000, RuleAction::ToTable, plain, vec![Table(tag)], None).await?;
            }
        }
        for interface in interfaces {
            self.put_routes(interface, indices[&interface.tag], interface.tag.0).await?;
        }
        settings::forward()
    }

    /// Makes the machine answer for the moving addresses of the networks in `held`, and for no others.
    /// Call it again well within `LEASE_SECONDS`.
    pub async fn hold(&self, group: &Group, indices: &Indices, held: &BTreeSet<Tag>) -> Result<()> {
        let lease = if group.peers.is_empty() { FOREVER } else { LEASE_SECONDS };
        let mut wanted = BTreeMap::new();
        for interface in &group.interfaces {
            for address in interface.moving() {
                wanted.insert((LOOPBACK, address), FOREVER);
                wanted.extend(held.contains(&interface.tag).then_some(((indices[&interface.tag], address), lease)));
            }
        }
        for (place, message) in self.moving_addresses(group).await? {
            if !wanted.contains_key(&place) {
                tolerate(self.0.address().del(message).execute().await, libc::EADDRNOTAVAIL)?;
            } else if place.0 == LOOPBACK {
                wanted.remove(&place);
            }
        }
        for ((index, address), lifetime) in wanted {
            self.put_address(index, address.into(), lifetime).await?;
        }
        Ok(())
    }

    /// Whether an agent before this one left the machine active.
    pub async fn is_holding(&self, group: &Group, indices: &Indices) -> Result<bool> {
        Ok(self.moving_addresses(group).await?.iter().any(|((index, _), _)| *index == indices[&Tag::DEFAULT]))
    }

    /// Every single address that is not one of the machine's own, with its link.
    async fn moving_addresses(&self, group: &Group) -> Result<Vec<((u32, IpAddr), AddressMessage)>> {
        let own = || group.interfaces.iter().flat_map(|interface| &interface.addresses).map(IpNet::addr);
        let messages: Vec<_> = self.0.address().get().execute().try_collect().await?;
        let moving = |message: AddressMessage| {
            let address = message.attributes.iter().find_map(|attribute| match attribute {
                AddressAttribute::Address(address) => Some(*address),
                _ => None,
            })?;
            let single = message.header.prefix_len == IpNet::from(address).prefix_len();
            (single && !address.is_loopback() && own().all(|own| own != address))
                .then_some(((message.header.index, address), message))
        };
        Ok(messages.into_iter().filter_map(moving).collect())
    }

    async fn put_address(&self, index: u32, address: IpNet, seconds: u32) -> Result<()> {
        let mut request = self.0.address().add(index, address.addr(), address.prefix_len()).replace();
        let mut lifetime = CacheInfo::default();
        (lifetime.ifa_valid, lifetime.ifa_preferred) = (seconds, seconds);
        let flags = AddressAttribute::Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute);
        request.message_mut().attributes.extend([flags, AddressAttribute::CacheInfo(lifetime)]);
        request.execute().await.with_context(|| format!("cannot add the address {address}"))
    }

    async fn put_routes(&self, interface: &Interface, index: u32, table: u32) -> Result<()> {
        let route = |to: IpNet, from: IpAddr| {
            let route = RouteMessageBuilder::<IpAddr>::new().table_id(table).output_interface(index);
            route.destination_prefix(to.network(), to.prefix_len())?.pref_source(from)
        };
        let mut routes = Vec::new();
        for own in &interface.addresses {
            routes.push(route(*own, own.addr())?.scope(RouteScope::Link));
        }
        for (gateway, own) in interface.gateways.iter().filter_map(|it| Some((*it, interface.own_like(*it)?))) {
            routes.push(route(IpNet::new(gateway, 0)?, own)?.gateway(gateway)?.onlink());
        }
        for route in routes {
            let added = self.0.route().add(route.build()).replace().execute().await;
            added.with_context(|| format!("cannot add a route on network {}", interface.network_id))?;
        }
        Ok(())
    }

    async fn by_mac(&self) -> Result<HashMap<Mac, (u32, String)>> {
        let (mut links, mut found) = (self.0.link().get().execute(), HashMap::new());
        while let Some(link) = links.try_next().await? {
            let (mut mac, mut name) = (None, String::new());
            for attribute in link.attributes {
                match attribute {
                    LinkAttribute::Address(bytes) => mac = Mac::try_from(bytes).ok(),
                    LinkAttribute::IfName(text) => name = text,
                    _ => {}
                }
            }
            found.extend(mac.map(|mac| (mac, (link.header.index, name))));
        }
        Ok(found)
    }
}

fn tolerate(outcome: Result<(), rtnetlink::Error>, errno: i32) -> Result<(), rtnetlink::Error> {
    match outcome {
        Err(rtnetlink::Error::NetlinkError(error)) if error.raw_code().abs() == errno => Ok(()),
        outcome => outcome,
    }
}
