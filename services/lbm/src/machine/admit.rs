//! What a Machine's spec may say, and which of its fields may change.

use std::collections::{BTreeSet, HashSet};

use fairlead_cloud::HOST;
use fairlead_proto::balancing::ADDRESS_PAIRS;
use fairlead_proto::v1::{Machine, MachineSpec, Network, PortSpec};
use fairlead_proto::{Code, Error, Kind, Result, fields};
use fairlead_store::{Admission, Key, Link, Rules, Stored, Tx};

use super::plan;
use crate::firewalls;
use crate::network::MAX_NAME;

const MAX_PORTS: usize = 16;
const MAX_SUBPORTS: usize = 64;
const MAX_ADDRESSES: usize = 8;
const MAX_FIREWALLS: usize = 16;
/// Nova's limit on a server's, which is stricter than Neutron's.
const MAX_TAGS: usize = 50;
const MAX_TAG: usize = 60;
/// Nova takes 65,535 bytes of Base64.
const MAX_USER_DATA: usize = 49_149;
/// Nova's default quota, less the ownership mark.
const MAX_METADATA: usize = 127;
/// The rest of the cloud's 255 is for the ownership mark.
const MAX_DESCRIPTION: usize = 120;
const VNIC_TYPES: &[&str] = &[
    "normal",
    "direct",
    "direct-physical",
    "macvtap",
    "baremetal",
    "virtio-forwarder",
    "smart-nic",
    "vdpa",
    "remote-managed",
];

pub(crate) struct Machines;

impl Stored for Machines {
    type Kind = Machine;

    fn links(machine: &Machine) -> Vec<Link> {
        let (project, ports) = (machine.project(), &machine.spec.ports);
        let subports = ports.iter().flat_map(|port| &port.subports).map(|it| &it.network);
        let networks: BTreeSet<_> = ports.iter().map(|it| &it.network).chain(subports).collect();
        let firewalls: BTreeSet<_> = ports.iter().flat_map(|port| plan::firewalls(&machine.spec, port)).collect();
        let networks = networks.into_iter().map(|name| Link::uses(Key::new::<Network>(project, name)));
        networks.chain(firewalls.iter().map(|name| Link::follows(firewalls::topic(project, name)))).collect()
    }
}

impl Rules for Machines {
    fn admit(_: &mut Tx<'_>, admission: &mut Admission<'_, Machine>, new: &mut Machine) -> Result<()> {
        let old = admission.old.map(|it| &it.spec);
        check_server(&new.spec)?;
        fields::at_most("spec.ports", new.spec.ports.len(), MAX_PORTS)?;
        if new.spec.ports.is_empty() {
            return Err(Error::invalid("spec.ports", "a machine needs at least one"));
        }
        let mut names = HashSet::new();
        for (index, port) in new.spec.ports.iter_mut().enumerate() {
            let field = format!("spec.ports[{index}]");
            check_port(&field, port, new.spec.trunk)?;
            if !names.insert(plan::suffix(index, port)) {
                return Err(Error::invalid(format!("{field}.nameSuffix"), "another port has the same name"));
            }
        }
        admission.caller.settle_cloud(&mut new.spec.cloud, old.map(|it| it.cloud.as_str()))?;
        if new.spec.cloud == HOST {
            check_on_host(&new.spec)?;
        } else {
            required("spec.flavor", &new.spec.flavor)?;
        }
        old.map_or(Ok(()), |old| check_edit(old, &new.spec))
    }
}

fn required(field: &str, text: &str) -> Result<()> {
    if text.is_empty() {
        return Err(Error::invalid(field, "is required"));
    }
    Ok(())
}

/// Text that ends up in a cloud's database.
fn line(field: &str, text: &str, limit: usize) -> Result<()> {
    fields::at_most(field, text.len(), limit)?;
    if text.chars().any(|it| it.is_control() || it > '\u{ffff}') || text.trim() != text {
        return Err(Error::invalid(field, "clouds take no control character, emoji or space at either end"));
    }
    Ok(())
}

fn check_server(spec: &MachineSpec) -> Result<()> {
    required("spec.image", &spec.image)?;
    for (field, text) in [
        ("spec.image", &spec.image),
        ("spec.flavor", &spec.flavor),
        ("spec.zone", &spec.zone),
        ("spec.keyPair", &spec.key_pair),
        ("spec.serverGroup", &spec.server_group),
    ] {
        line(field, text, MAX_NAME)?;
    }
    fields::at_most("spec.userData", spec.user_data.len(), MAX_USER_DATA)?;
    fields::at_most("spec.metadata", spec.metadata.len(), MAX_METADATA)?;
    for (key, value) in &spec.metadata {
        fields::at_most("spec.metadata", key.len(), MAX_NAME)?;
        line("spec.metadata", value, MAX_NAME)?;
        if key.is_empty()
            || key == "fairlead"
            || !key.chars().all(|it| it.is_ascii_alphanumeric() || "-_:. ".contains(it))
        {
            let message = format!("{key:?} is no key: use letters, digits and `-_:. `, and not \"fairlead\"");
            return Err(Error::invalid("spec.metadata", message));
        }
    }
    if let Some(volume) = &spec.boot_volume {
        fields::within("spec.bootVolume.sizeGib", volume.size_gib, 1..=65_536)?;
        line("spec.bootVolume.type", &volume.r#type, MAX_NAME)?;
    }
    check_lists("spec", &spec.tags, &spec.firewalls)
}

fn check_lists(field: &str, tags: &[String], firewalls: &[String]) -> Result<()> {
    fields::at_most(format_args!("{field}.tags"), tags.len(), MAX_TAGS)?;
    for (index, tag) in tags.iter().enumerate() {
        let field = format!("{field}.tags[{index}]");
        line(&field, tag, MAX_TAG)?;
        if tag.is_empty() || tag.contains([',', '/']) || tags[..index].contains(tag) {
            return Err(Error::invalid(field, "a tag cannot be empty, repeat, or hold ',' or '/'"));
        }
    }
    fields::at_most(format_args!("{field}.firewalls"), firewalls.len(), MAX_FIREWALLS)?;
    firewalls
        .iter()
        .enumerate()
        .try_for_each(|(index, it)| fields::name(format_args!("{field}.firewalls[{index}]"), it))
}

fn check_attachment(field: &str, network: &str, addresses: &mut [String]) -> Result<()> {
    required(&format!("{field}.network"), network)?;
    line(&format!("{field}.network"), network, MAX_NAME)?;
    fields::at_most(format_args!("{field}.addresses"), addresses.len(), MAX_ADDRESSES)?;
    for index in 0..addresses.len() {
        let field = format!("{field}.addresses[{index}]");
        addresses[index] = fields::address(&field, &addresses[index])?.to_string();
        if addresses[..index].contains(&addresses[index]) {
            return Err(Error::invalid(field, "is given twice"));
        }
    }
    Ok(())
}

/// Rewrites it in lower case with colons. Empty stays empty.
fn check_mac(field: &str, mac: &mut String) -> Result<()> {
    let octet = |text: &str| u8::from_str_radix(text, 16).ok().filter(|_| text.len() == 2 && !text.starts_with('+'));
    match mac.split([':', '-']).map(octet).collect::<Option<Vec<_>>>() {
        _ if mac.is_empty() => {}
        Some(octets) if octets.len() == 6 && octets[0] & 1 == 0 && octets != [0; 6] => {
            *mac = mac.to_lowercase().replace('-', ":");
        }
        _ => {
            return Err(Error::invalid(
                field,
                format!("{mac:.40} is no unicast MAC address, such as fa:16:3e:00:00:01"),
            ));
        }
    }
    Ok(())
}

fn check_port(field: &str, port: &mut PortSpec, machine_trunk: bool) -> Result<()> {
    let at = |name: &str| format!("{field}.{name}");
    check_attachment(field, &port.network, &mut port.addresses)?;
    check_lists(field, &port.tags, &port.firewalls)?;
    line(&at("subnet"), &port.subnet, MAX_NAME)?;
    line(&at("nameSuffix"), &port.name_suffix, 63)?;
    line(&at("description"), &port.description, MAX_DESCRIPTION)?;
    check_mac(&at("mac"), &mut port.mac)?;
    fields::choice(at("vnicType"), &mut port.vnic_type, VNIC_TYPES)?;
    if !port.pool.is_empty() {
        fields::name(at("pool"), &port.pool)?;
    }

    let pairs = &mut port.allowed_address_pairs;
    fields::at_most(at("allowedAddressPairs"), pairs.len(), ADDRESS_PAIRS as usize)?;
    for index in 0..pairs.len() {
        let field = at(&format!("allowedAddressPairs[{index}]"));
        let cidr = fields::cidr(format_args!("{field}.address"), &pairs[index].address)?;
        let single = cidr.prefix_len() == cidr.max_prefix_len();
        pairs[index].address = if single { cidr.addr().to_string() } else { cidr.to_string() };
        check_mac(&format!("{field}.mac"), &mut pairs[index].mac)?;
        if pairs[..index].contains(&pairs[index]) {
            return Err(Error::invalid(field, "is given twice"));
        }
    }
    if port.port_security == Some(false) && !(pairs.is_empty() && port.firewalls.is_empty()) {
        return Err(Error::invalid(at("portSecurity"), "a port without it can have no firewalls and no address pairs"));
    }

    fields::at_most(at("subports"), port.subports.len(), MAX_SUBPORTS)?;
    if !port.subports.is_empty() && !port.trunk.unwrap_or(machine_trunk) {
        return Err(Error::invalid(at("subports"), "only a port with a trunk has subports"));
    }
    let mut vlans = HashSet::new();
    for (index, subport) in port.subports.iter_mut().enumerate() {
        let field = at(&format!("subports[{index}]"));
        check_attachment(&field, &subport.network, &mut subport.addresses)?;
        if !vlans.insert(fields::within(format_args!("{field}.vlan"), subport.vlan, 1..=4094)?) {
            return Err(Error::invalid(format!("{field}.vlan"), "another subport has the same"));
        }
    }
    Ok(())
}

fn check_on_host(spec: &MachineSpec) -> Result<()> {
    let trunked = spec.ports.iter().position(|port| plan::is_trunked(spec, port));
    let (field, what) = match trunked {
        Some(index) if spec.ports[index].trunk.is_some() => (format!("spec.ports[{index}].trunk"), "trunks"),
        Some(_) => ("spec.trunk".to_owned(), "trunks"),
        None if !spec.server_group.is_empty() => ("spec.serverGroup".to_owned(), "server groups"),
        None if spec.boot_volume.is_some() => ("spec.bootVolume".to_owned(), "volumes"),
        None => return Ok(()),
    };
    Err(Error::new(Code::InvalidArgument, "Unsupported", format!("the host cloud has no {what}")).at(field))
}

fn check_edit(old: &MachineSpec, new: &MachineSpec) -> Result<()> {
    fields::immutable("spec.image", &old.image, &new.image)?;
    fields::immutable("spec.flavor", &old.flavor, &new.flavor)?;
    fields::immutable("spec.zone", &old.zone, &new.zone)?;
    fields::immutable("spec.keyPair", &old.key_pair, &new.key_pair)?;
    fields::immutable("spec.metadata", &old.metadata, &new.metadata)?;
    fields::immutable("spec.serverGroup", &old.server_group, &new.server_group)?;
    fields::immutable("spec.bootVolume", &old.boot_volume, &new.boot_volume)?;
    if old.user_data != new.user_data {
        // It may hold secrets, which an error must not repeat.
        return fields::immutable("spec.userData", "what it was", "something else");
    }
    let networks = |spec: &MachineSpec| spec.ports.iter().map(|it| it.network.clone()).collect::<Vec<_>>();
    fields::immutable("spec.ports", &networks(old), &networks(new))?;
    for (index, (was, port)) in old.ports.iter().zip(&new.ports).enumerate() {
        let at = |name: &str| format!("spec.ports[{index}].{name}");
        fields::immutable(at("subnet"), &was.subnet, &port.subnet)?;
        fields::immutable(at("addresses"), &was.addresses, &port.addresses)?;
        fields::immutable(at("pool"), &was.pool, &port.pool)?;
        fields::immutable(at("nameSuffix"), &was.name_suffix, &port.name_suffix)?;
        fields::immutable(at("mac"), &was.mac, &port.mac)?;
        fields::immutable(at("vnicType"), &was.vnic_type, &port.vnic_type)?;
        fields::immutable(at("trunk"), &plan::is_trunked(old, was), &plan::is_trunked(new, port))?;
        for (index, subport) in port.subports.iter().enumerate() {
            if let Some(was) = was.subports.iter().find(|it| it.vlan == subport.vlan) {
                fields::immutable(at(&format!("subports[{index}].network")), &was.network, &subport.network)?;
                fields::immutable(at(&format!("subports[{index}].addresses")), &was.addresses, &subport.addresses)?;
            }
        }
    }
    Ok(())
}
