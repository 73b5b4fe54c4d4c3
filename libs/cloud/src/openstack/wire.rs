//! Neutron's JSON, to and from our objects.

use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{
    AllowedAddress, CloudNetwork, FixedIp, FloatingIp, Object, ObjectType, Port, SecurityGroup, SecurityRule, Subport,
    Trunk,
};
use ipnet::IpNet;
use serde_json::{Value, json};

use super::mark;

/// The names that Neutron takes for IP protocols. Where two share a number, the first is the one to send.
const PROTOCOLS: &str = "hopopt=0 ip=0 icmp=1 igmp=2 ipip=4 tcp=6 egp=8 udp=17 dccp=33 ipv6-encap=41 ipv6-route=43 \
    ipv6-frag=44 rsvp=46 gre=47 esp=50 ah=51 ipv6-icmp=58 icmpv6=58 ipv6-nonxt=59 ipv6-opts=60 ospf=89 vrrp=112 \
    pgm=113 sctp=132 udplite=136";

fn protocols() -> impl Iterator<Item = (&'static str, u32)> {
    PROTOCOLS
        .split_whitespace()
        .filter_map(|it| it.split_once('='))
        .filter_map(|(name, it)| Some((name, it.parse().ok()?)))
}

/// Empty for null.
pub(super) fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

pub(super) fn each<T>(list: &Value, read: impl Fn(&Value) -> T) -> Vec<T> {
    list.as_array().into_iter().flatten().map(read).collect()
}

fn number(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

/// Leaves out the fields that are empty texts, for the cloud to choose.
pub(super) fn given(mut fields: Value) -> Value {
    fields.as_object_mut().into_iter().for_each(|it| it.retain(|_, value| value != ""));
    fields
}

/// A network comes without its subnets and router.
pub(super) fn read(kind: ObjectType, it: &Value) -> Object {
    let body = match kind {
        ObjectType::Port => Body::Port(Port {
            network_id: text(&it["network_id"]),
            fixed_ips: each(&it["fixed_ips"], |ip| FixedIp {
                subnet_id: text(&ip["subnet_id"]),
                address: text(&ip["ip_address"]),
            }),
            mac: text(&it["mac_address"]),
            allowed_addresses: each(&it["allowed_address_pairs"], |pair| AllowedAddress {
                address: text(&pair["ip_address"]),
                mac: text(&pair["mac_address"]),
            }),
            port_security: it["port_security_enabled"] != false,
            security_group_ids: sorted(each(&it["security_groups"], text)),
            vnic_type: text(&it["binding:vnic_type"]),
            device_id: text(&it["device_id"]),
        }),
        ObjectType::SecurityGroup => {
            let mut rules = each(&it["security_group_rules"], read_rule);
            rules.sort_by(|a, b| a.id.cmp(&b.id));
            Body::SecurityGroup(SecurityGroup { rules })
        }
        ObjectType::Trunk => Body::Trunk(Trunk {
            port_id: text(&it["port_id"]),
            subports: each(&it["sub_ports"], |subport| Subport {
                port_id: text(&subport["port_id"]),
                vlan: number(&subport["segmentation_id"]).unwrap_or_default(),
            }),
        }),
        ObjectType::FloatingIp => Body::FloatingIp(FloatingIp {
            network_id: text(&it["floating_network_id"]),
            address: text(&it["floating_ip_address"]),
            port_id: text(&it["port_id"]),
        }),
        _ => Body::Network(CloudNetwork { mtu: number(&it["mtu"]).unwrap_or_default(), ..CloudNetwork::default() }),
    };
    let (description, mark) = mark::split(it["description"].as_str().unwrap_or_default());
    Object {
        id: text(&it["id"]),
        name: text(&it["name"]),
        tags: sorted(each(&it["tags"], text)),
        revision: it["revision_number"].as_u64().unwrap_or_default(),
        body: Some(body),
        project: String::new(),
        description,
        mark,
    }
}

/// Neutron's order differs from call to call, which must not look like a change.
pub(super) fn sorted(mut list: Vec<String>) -> Vec<String> {
    list.sort();
    list
}

fn read_rule(it: &Value) -> SecurityRule {
    let ipv6 = it["ethertype"] == "IPv6";
    let protocol = it["protocol"].as_str().map(|name| match protocols().find(|it| it.0.eq_ignore_ascii_case(name)) {
        Some(("icmp", _)) if ipv6 => 58,
        Some((_, number)) => number,
        // A name from a later release is no protocol that anyone asked for.
        None => name.parse().unwrap_or(255),
    });
    let cidr = it["remote_ip_prefix"].as_str().map(|text| match text.parse::<IpNet>() {
        Ok(cidr) if cidr.prefix_len() == 0 => String::new(),
        Ok(cidr) => cidr.trunc().to_string(),
        Err(_) => text.to_owned(),
    });
    // An address group, which Fairlead never uses, must not read as anyone.
    let group = [&it["remote_group_id"], &it["remote_address_group_id"]].into_iter().find(|it| it.is_string());
    SecurityRule {
        id: text(&it["id"]),
        egress: it["direction"] == "egress",
        ipv6,
        protocol,
        port_min: number(&it["port_range_min"]),
        port_max: number(&it["port_range_max"]),
        remote_cidr: cidr.unwrap_or_default(),
        remote_group_id: group.map(text).unwrap_or_default(),
    }
}

pub(super) fn rule(group_id: &str, rule: &SecurityRule) -> Value {
    let name = |number| match protocols().find(|it| it.1 == number && matches!(number, 1 | 6 | 17 | 58 | 132)) {
        Some((name, _)) => name.to_owned(),
        None => number.to_string(),
    };
    given(json!({
        "security_group_id": group_id,
        "direction": if rule.egress { "egress" } else { "ingress" },
        "ethertype": if rule.ipv6 { "IPv6" } else { "IPv4" },
        "protocol": rule.protocol.map(name),
        "port_range_min": rule.port_min,
        "port_range_max": rule.port_max,
        "remote_ip_prefix": rule.remote_cidr,
        "remote_group_id": rule.remote_group_id,
    }))
}

pub(super) fn subport(subport: &Subport) -> Value {
    json!({"port_id": subport.port_id, "segmentation_type": "vlan", "segmentation_id": subport.vlan})
}

/// The fields that one PUT can set.
pub(super) fn mutable(object: &Object) -> Value {
    let mut fields = match &object.body {
        Some(Body::Port(port)) => {
            let pair = |it: &AllowedAddress| given(json!({"ip_address": it.address, "mac_address": it.mac}));
            json!({
                "allowed_address_pairs": port.allowed_addresses.iter().map(pair).collect::<Value>(),
                "port_security_enabled": port.port_security,
                // Left out, it would be the project's default group.
                "security_groups": port.security_group_ids,
            })
        }
        Some(Body::FloatingIp(ip)) => json!({"port_id": Some(&ip.port_id).filter(|id| !id.is_empty())}),
        Some(Body::Network(network)) if network.mtu != 0 => json!({"mtu": network.mtu}),
        _ => json!({}),
    };
    fields["description"] = mark::join(&object.description, object.mark.as_ref()).into();
    fields
}

/// The fields of a create call.
pub(super) fn creation(object: &Object) -> Value {
    let mut fields = mutable(object);
    if !matches!(object.body, Some(Body::FloatingIp(_))) {
        fields["name"] = object.name[..object.name.floor_char_boundary(255)].into();
    }
    match &object.body {
        Some(Body::Port(port)) => {
            fields["network_id"] = port.network_id.clone().into();
            fields["mac_address"] = port.mac.clone().into();
            fields["binding:vnic_type"] = port.vnic_type.clone().into();
            if !port.fixed_ips.is_empty() {
                let ip = |it: &FixedIp| given(json!({"subnet_id": it.subnet_id, "ip_address": it.address}));
                fields["fixed_ips"] = port.fixed_ips.iter().map(ip).collect();
            }
        }
        Some(Body::Trunk(trunk)) => {
            fields["port_id"] = trunk.port_id.clone().into();
            fields["sub_ports"] = trunk.subports.iter().map(subport).collect();
        }
        Some(Body::FloatingIp(ip)) => fields["floating_network_id"] = ip.network_id.clone().into(),
        _ => {}
    }
    given(fields)
}
