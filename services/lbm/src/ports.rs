//! A port with its addresses, for a machine or standing alone.

use std::net::IpAddr;
use std::sync::Arc;

use fairlead_cloud::{Held, ObjectExt, ProjectCloud, object};
use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{AllowedAddress, FixedIp, Object, ObjectType, Port};
use fairlead_proto::v1::{AllocationSpec, NetworkStatus, PortSpec, PortStatus, SubnetStatus};
use fairlead_proto::{Code, Error, Kind, Result};
use fairlead_store::Task;
use ipnet::IpNet;

use crate::addresses::{self, Holder, family};
use crate::context::Context;
use crate::network;

/// How many addresses in a row one pass tries, when ipam hands out ones that others have taken without asking it.
const DRAWS: usize = 8;

pub(crate) struct PortRequest<'a> {
    /// Lower-case letters, digits and `-`, at most 44.
    pub(crate) slot: &'a str,
    pub(crate) name: &'a str,
    /// Its name suffix, firewalls, trunk and subports are the caller's to read.
    pub(crate) spec: &'a PortSpec,
    /// `IPv4` and `IPv6`: the port gets an address of each, beside those of the spec. If empty, it gets the spec's
    /// addresses, else one of its subnet, else one of each family that the pool or the network has.
    pub(crate) families: &'a [String],
    pub(crate) security_group_ids: &'a [String],
}

/// Makes the port unless the slot has it, and keeps its mutable fields right. Network and addresses count only at first.
pub(crate) async fn ensure<K: Kind>(
    context: &Context,
    task: &Task<K>,
    cloud: &ProjectCloud,
    request: PortRequest<'_>,
) -> Result<Arc<Object>> {
    if let Held::Is(held) = cloud.held(task, request.slot).await? {
        let Port { network_id, fixed_ips, .. } = held.port().clone();
        return cloud.ensure(task, request.slot, &wanted(&request, network_id, fixed_ips)).await;
    }
    let network = network::resolve(&task.view(), cloud, task.project(), &request.spec.network).await?;
    let holder = holder(context, task, request.slot);
    let drawn = request.spec.addresses.is_empty() && (cloud.is_host() || !request.spec.pool.is_empty());
    let mut draws = 0;
    loop {
        let made = async {
            let fixed_ips = fixed_ips(task, cloud, &holder, &network, &request).await?;
            cloud.ensure(task, request.slot, &wanted(&request, network.id.clone(), fixed_ips)).await
        };
        draws += 1;
        match made.await {
            Err(error) if error.code != Code::AlreadyExists || error.reason == "MacInUse" => return Err(error),
            // While an earlier create may yet land, the address may be taken by that very port.
            Err(_) if drawn && draws < DRAWS && !cloud.is_pending(task, request.slot) => holder.release().await?,
            Err(error) => return Err(name_the_holder(cloud, &network, request.spec).await.unwrap_or(error)),
            port => return port,
        }
    }
}

/// Deletes the port, then gives its addresses back. Call it for each slot that `ensure` was ever called for.
pub(crate) async fn release<K: Kind>(
    context: &Context,
    task: &Task<K>,
    cloud: &ProjectCloud,
    slot: &str,
) -> Result<()> {
    cloud.release(task, slot).await?;
    holder(context, task, slot).release().await
}

pub(crate) fn status(object: &Object) -> PortStatus {
    let port = object.port();
    let mut addresses: Vec<_> = port.fixed_ips.iter().map(|it| it.address.clone()).collect();
    addresses.sort_by_key(|it| it.parse::<IpAddr>().ok());
    let mut allowed_addresses: Vec<_> = port.allowed_addresses.iter().map(|it| it.address.clone()).collect();
    allowed_addresses.sort();
    let (id, mac, network_id) = (object.id.clone(), port.mac.clone(), port.network_id.clone());
    PortStatus { id, addresses, mac, network_id, allowed_addresses, ..PortStatus::default() }
}

fn holder<K: Kind>(context: &Context, task: &Task<K>, slot: &str) -> Holder {
    Holder::new(context, task.project(), &task.resource.metadata().uid, slot)
}

fn wanted(request: &PortRequest<'_>, network_id: String, fixed_ips: Vec<FixedIp>) -> Object {
    let spec = request.spec;
    let pairs = spec.allowed_address_pairs.iter();
    let port = Port {
        network_id,
        fixed_ips,
        mac: spec.mac.clone(),
        allowed_addresses: pairs
            .map(|it| AllowedAddress { address: it.address.clone(), mac: it.mac.clone() })
            .collect(),
        port_security: spec.port_security.unwrap_or(true),
        security_group_ids: request.security_group_ids.to_vec(),
        vnic_type: spec.vnic_type.clone(),
        device_id: String::new(),
    };
    Object { description: spec.description.clone(), tags: spec.tags.clone(), ..object(request.name, Body::Port(port)) }
}

async fn fixed_ips<K: Kind>(
    task: &Task<K>,
    cloud: &ProjectCloud,
    holder: &Holder,
    network: &NetworkStatus,
    request: &PortRequest<'_>,
) -> Result<Vec<FixedIp>> {
    let PortRequest { spec, families, .. } = *request;
    let subnets = Subnets::new(spec, network)?;
    let mut given: Vec<IpAddr> = spec.addresses.iter().filter_map(|it| it.parse().ok()).collect();
    let open = subnets.to_draw_on(&given, families)?;
    let mut any_of = open.clone();
    if !spec.pool.is_empty() {
        let mut draw = AllocationSpec { pool: spec.pool.clone(), cidrs: spec.addresses.clone(), ..Default::default() };
        if given.is_empty() {
            draw.family = if let [only] = open[..] { family(only.addr()).to_owned() } else { String::new() };
            (draw.ipv4_host_bits, draw.ipv6_host_bits) = (Some(0), Some(0));
        }
        given = holder.draw(draw).await?.iter().map(IpNet::addr).collect();
        any_of = subnets.to_draw_on(&given, families)?;
    }
    given.iter().try_for_each(|address| subnets.holding(*address).map(drop))?;

    if cloud.is_host() {
        let view = task.view();
        let missing = || Error::blocked("Missing", format!("{:?} is no Network of this project", spec.network));
        let declared = network::with_id(&view, cloud.name(), &network.id).ok_or_else(missing)?;
        if let Some(address) = given.iter().find(|it| subnets.reserves(**it)) {
            let error =
                format!("{address} is reserved in network {:?}, for the network itself or its router", spec.network);
            return Err(Error::conflict("AddressReserved", error));
        }
        (given, any_of) = (holder.take(declared, &given, &any_of).await?, Vec::new());
    } else if given.is_empty() && spec.subnet.is_empty() && any_of == subnets.to_draw_on(&[], &[])? {
        // Neutron then also picks the subnets, and passes over those that are full.
        return Ok(Vec::new());
    }
    let fixed = |address: IpAddr, text| Ok(FixedIp { subnet_id: subnets.holding(address)?.id.clone(), address: text });
    let given = given.iter().map(|address| fixed(*address, address.to_string()));
    given.chain(any_of.iter().map(|subnet| fixed(subnet.addr(), String::new()))).collect()
}

async fn name_the_holder(cloud: &ProjectCloud, network: &NetworkStatus, spec: &PortSpec) -> Option<Error> {
    let ports = cloud.list(ObjectType::Port).await.ok()?;
    ports.iter().filter(|it| it.port().network_id == network.id).find_map(|holder| {
        let taken = holder.port().fixed_ips.iter().find(|it| spec.addresses.contains(&it.address))?;
        let name = if holder.name.is_empty() { &holder.id } else { &holder.name };
        Some(Error::conflict("AddressInUse", format!("{} is in use by port {name:?}", taken.address)))
    })
}

/// The subnets that a port may have addresses in.
struct Subnets<'a> {
    spec: &'a PortSpec,
    /// The subnet that the spec names is first, and the only one of its family.
    usable: Vec<(IpNet, &'a SubnetStatus)>,
}

impl<'a> Subnets<'a> {
    fn new(spec: &'a PortSpec, network: &'a NetworkStatus) -> Result<Self> {
        let mut usable: Vec<_> =
            network.subnets.iter().filter_map(|it| Some((it.cidr.parse::<IpNet>().ok()?, it))).collect();
        if !spec.subnet.is_empty() {
            let (name, subnet) = (&spec.network, &spec.subnet);
            let named: Vec<_> =
                usable.iter().filter(|(_, it)| [&it.id, &it.name, &it.cidr].contains(&subnet)).collect();
            let named = match named[..] {
                [named] => *named,
                [] => return Err(Error::blocked("Missing", format!("network {name:?} has no subnet {subnet:?}"))),
                _ => return Err(Error::blocked("Ambiguous", format!("several subnets are {subnet:?}: give an id"))),
            };
            usable.retain(|(cidr, _)| family(cidr.addr()) != family(named.0.addr()));
            usable.insert(0, named);
        }
        Ok(Self { spec, usable })
    }

    fn holding(&self, address: IpAddr) -> Result<&'a SubnetStatus> {
        self.usable.iter().find(|(cidr, _)| cidr.contains(&address)).map(|it| it.1).ok_or_else(|| {
            let cidrs: Vec<_> = self.usable.iter().map(|(_, it)| it.cidr.as_str()).collect();
            let message =
                format!("{address} is not in network {:?}, which has {}", self.spec.network, cidrs.join(", "));
            Error::blocked("OutsideNetwork", message)
        })
    }

    fn reserves(&self, address: IpAddr) -> bool {
        self.usable.iter().any(|(cidr, _)| addresses::reserved(*cidr).contains(&address))
    }

    /// The subnets in which the port needs an address beside those `given`.
    fn to_draw_on(&self, given: &[IpAddr], families: &[String]) -> Result<Vec<IpNet>> {
        let first = |name: &str| self.usable.iter().map(|it| it.0).find(|it| family(it.addr()) == name);
        if !families.is_empty() {
            let lacking = families.iter().filter(|name| !given.iter().any(|it| family(*it) == *name));
            let missing =
                |name| Error::blocked("Missing", format!("network {:?} has no {name} subnet", self.spec.network));
            return lacking.map(|name| first(name).ok_or_else(|| missing(name))).collect();
        }
        Ok(match (given, self.spec.subnet.as_str()) {
            ([], "") => ["IPv4", "IPv6"].into_iter().filter_map(first).collect(),
            ([], _) => vec![self.usable[0].0],
            _ => Vec::new(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_draws_on_the_subnets_that_its_spec_leaves_open() {
        let subnet =
            |name: &str, cidr: &str| SubnetStatus { name: name.into(), cidr: cidr.into(), ..Default::default() };
        let subnets = vec![subnet("a", "10.0.0.0/24"), subnet("b", "10.0.1.0/24"), subnet("six", "fd00::/64")];
        let network = NetworkStatus { subnets, ..NetworkStatus::default() };
        for (subnet, given, families, expected) in [
            ("", "", "", "10.0.0.0/24 fd00::/64"),
            ("b", "", "", "10.0.1.0/24"),
            ("b", "", "IPv4 IPv6", "10.0.1.0/24 fd00::/64"),
            ("", "10.0.0.9", "", ""),
            ("", "10.0.0.9", "IPv4 IPv6", "fd00::/64"),
            ("", "", "IPv6", "fd00::/64"),
        ] {
            let spec = PortSpec { subnet: subnet.into(), ..PortSpec::default() };
            let given: Vec<_> = given.split_whitespace().map(|it| it.parse().unwrap()).collect();
            let families: Vec<_> = families.split_whitespace().map(str::to_owned).collect();
            let drawn = Subnets::new(&spec, &network).unwrap().to_draw_on(&given, &families).unwrap();
            assert_eq!(drawn.iter().map(IpNet::to_string).collect::<Vec<_>>().join(" "), expected);
        }
    }
}
