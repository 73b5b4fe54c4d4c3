//! Ports: a network's addresses, and what may be sent from them.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv6Addr};

use fairlead_proto::balancing::ADDRESS_PAIRS;
use fairlead_proto::{Error, Result, fields, internal};
use ipnet::IpNet;

use super::Draft;

const MAX_FIXED: usize = 16;
const MAX_GROUPS: usize = 100;

#[derive(Debug)]
pub(crate) struct Port {
    pub network: String,
    pub mac: Mac,
    pub fixed: Vec<IpAddr>,
    pub allowed: Vec<(Mac, IpNet)>,
    pub secured: bool,
    pub groups: Vec<String>,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Mac(pub [u8; 6]);

impl Mac {
    fn parse(field: &str, text: &str) -> Result<Self> {
        let byte = |digits: &str| u8::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 2);
        let bytes = text.split(':').map(byte).collect::<Option<Vec<_>>>().and_then(|bytes| bytes.try_into().ok());
        let unicast = bytes.filter(|bytes: &[u8; 6]| bytes[0] & 1 == 0 && *bytes != [0; 6]);
        unicast.map(Self).ok_or_else(|| Error::invalid(field, format!("{text:?} is not a unicast MAC address")))
    }

    /// Locally administered.
    fn random() -> Self {
        let [b, c, d, e, f] = rand::random();
        Self([0xfa, b, c, d, e, f])
    }

    /// The address that an interface gives itself (modified EUI-64).
    pub(crate) fn link_local(self) -> IpAddr {
        let [a, b, c, d, e, f] = self.0;
        Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f]).into()
    }
}

impl Display for Mac {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

impl Port {
    pub(super) fn parse(port: &internal::Port) -> Result<Self> {
        fields::at_most("fixedIps", port.fixed_ips.len(), MAX_FIXED)?;
        fields::at_most("allowedAddresses", port.allowed_addresses.len(), ADDRESS_PAIRS as usize)?;
        fields::at_most("securityGroupIds", port.security_group_ids.len(), MAX_GROUPS)?;
        if !port.port_security && port.allowed_addresses.len() + port.security_group_ids.len() > 0 {
            return Err(Error::invalid("portSecurity", "allowed addresses and security groups need it on"));
        }
        let mac = Mac::parse("mac", &port.mac)?;
        let fixed = port.fixed_ips.iter().map(|fixed| fields::address("fixedIps.address", &fixed.address));
        let mut allowed = Vec::new();
        for pair in &port.allowed_addresses {
            let mac = if pair.mac.is_empty() { mac } else { Mac::parse("allowedAddresses.mac", &pair.mac)? };
            let cidr = fields::cidr("allowedAddresses.address", &pair.address)?;
            if allowed.contains(&(mac, cidr)) {
                return Err(Error::invalid("allowedAddresses", format!("{cidr} is listed twice")));
            }
            allowed.push((mac, cidr));
        }
        let (network, groups) = (port.network_id.clone(), port.security_group_ids.clone());
        Ok(Self { network, mac, fixed: fixed.collect::<Result<_>>()?, allowed, secured: port.port_security, groups })
    }

    /// Its fixed and allowed addresses, each with the MAC address that goes with it.
    pub(crate) fn sources(&self) -> impl Iterator<Item = (Mac, IpNet)> {
        self.fixed.iter().map(|&address| (self.mac, address.into())).chain(self.allowed.iter().copied())
    }
}

impl Draft {
    pub(super) fn admit_port(&self, port: &mut internal::Port) -> Result<()> {
        if !["", "normal"].contains(&port.vnic_type.as_str()) {
            let message = format!("the host cloud has no vNIC type {:?}", port.vnic_type);
            return Err(Error::blocked("Unsupported", message));
        }
        let mac = if port.mac.is_empty() { Mac::random() } else { Mac::parse("mac", &port.mac)? };
        (port.mac, port.device_id) = (mac.to_string(), String::new());
        let parsed = self.check_port(port)?;

        let network = self.referred(&self.world.networks, "network", &port.network_id)?;
        for (index, (fixed, &address)) in port.fixed_ips.iter_mut().zip(&parsed.fixed).enumerate() {
            let invalid = |why: &str| Error::invalid("fixedIps.address", format!("{address} {why}"));
            let subnet = network.subnet_of(address).filter(|it| fixed.subnet_id.is_empty() || fixed.subnet_id == it.id);
            let subnet = subnet.ok_or_else(|| invalid("is outside the subnet"))?;
            let has_ends = subnet.cidr.max_prefix_len() - subnet.cidr.prefix_len() > 1;
            let is_broadcast = address.is_ipv4() && address == subnet.cidr.broadcast();
            if has_ends && (address == subnet.cidr.network() || is_broadcast) {
                return Err(invalid("is the subnet's own address, or its broadcast address"));
            }
            if parsed.fixed[..index].contains(&address) {
                return Err(invalid("is listed twice"));
            }
            if subnet.gateway == Some(address) {
                return Err(Error::conflict("AddressInUse", format!("the router has {address}")));
            }
            (fixed.subnet_id, fixed.address) = (subnet.id.clone(), address.to_string());
        }
        for other in self.world.ports.values().filter(|other| other.network == parsed.network) {
            let name = &other.record.object.name;
            if let Some(address) = parsed.fixed.iter().find(|address| other.fixed.contains(address)) {
                return Err(Error::conflict("AddressInUse", format!("port {name:?} has {address}")));
            }
            if other.mac == mac {
                return Err(Error::conflict("MacInUse", format!("port {name:?} has {mac}")));
            }
        }
        Ok(())
    }

    pub(super) fn change_port(&mut self, port: &mut internal::Port, wanted: internal::Port) -> Result<()> {
        self.rewires = port.port_security != wanted.port_security;
        port.port_security = wanted.port_security;
        port.allowed_addresses = wanted.allowed_addresses;
        port.security_group_ids = wanted.security_group_ids;
        self.check_port(port).map(drop)
    }

    fn check_port(&self, port: &internal::Port) -> Result<Port> {
        let parsed = Port::parse(port)?;
        for group in &parsed.groups {
            self.referred(&self.world.groups, "security group", group)?;
        }
        Ok(parsed)
    }
}
