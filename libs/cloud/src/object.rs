//! Reading cloud objects, and telling whether one is as wanted.

use std::collections::BTreeSet;

use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{
    AllowedAddress, CloudNetwork, FloatingIp, Object, ObjectType, Port, SecurityGroup, Server, ServerState, Trunk,
};
use ipnet::IpNet;

pub fn object(name: impl Into<String>, body: Body) -> Object {
    Object { name: name.into(), body: Some(body), ..Object::default() }
}

/// What messages call the type.
pub fn noun(kind: ObjectType) -> &'static str {
    match kind {
        ObjectType::Unspecified => "object",
        ObjectType::Network => "network",
        ObjectType::Port => "port",
        ObjectType::Server => "server",
        ObjectType::SecurityGroup => "security group",
        ObjectType::Trunk => "trunk",
        ObjectType::FloatingIp => "floating IP",
        ObjectType::ServerGroup => "server group",
    }
}

macro_rules! bodies {
    ($($accessor:ident: $variant:ident($body:ty)),*) => {
        /// The accessors panic on an object of another type. Every call returns the type that it was asked for.
        pub trait ObjectExt {
            fn kind(&self) -> ObjectType;
            $(fn $accessor(&self) -> &$body;)*
        }

        impl ObjectExt for Object {
            fn kind(&self) -> ObjectType {
                match self.body {
                    $(Some(Body::$variant(_)) => ObjectType::$variant,)*
                    Some(Body::ServerGroup(_)) => ObjectType::ServerGroup,
                    None => ObjectType::Unspecified,
                }
            }

            $(fn $accessor(&self) -> &$body {
                let Some(Body::$variant(body)) = &self.body else { panic!("{} is a {}", self.id, noun(self.kind())) };
                body
            })*
        }
    };
}

bodies!(
    network: Network(CloudNetwork),
    port: Port(Port),
    server: Server(Server),
    security_group: SecurityGroup(SecurityGroup),
    trunk: Trunk(Trunk),
    floating_ip: FloatingIp(FloatingIp)
);

/// Whether the cloud is about to change the object unasked.
pub(crate) fn is_busy(object: &Object) -> bool {
    matches!(&object.body, Some(Body::Server(it)) if matches!(it.state(), ServerState::Building | ServerState::Deleting))
}

/// `current` with the mutable fields of `wanted`, or None if they differ in order and spelling at most.
pub(crate) fn amended(current: &Object, wanted: &Object) -> Option<Object> {
    let mut new = current.clone();
    if current.kind() != ObjectType::ServerGroup {
        new.description.clone_from(&wanted.description);
        take_set(&mut new.tags, &wanted.tags, Clone::clone);
    }
    match (&mut new.body, &wanted.body) {
        (Some(Body::Network(new)), Some(Body::Network(wanted))) => {
            if wanted.mtu != 0 {
                new.mtu = wanted.mtu;
            }
            if wanted.router.is_empty() || wanted.router != new.router_name {
                new.router.clone_from(&wanted.router);
            }
            // Two creates of one subnet that cross both succeed. The one on a router stays.
            if new.subnets.iter().map(|it| &it.cidr).collect::<BTreeSet<_>>().len() < new.subnets.len() {
                new.subnets.sort_by_key(|it| (it.cidr.clone(), it.gateway.is_empty(), it.id.clone()));
                new.subnets.dedup_by(|twin, kept| twin.cidr == kept.cidr);
            }
            // Neutron makes each subnet in a call of its own.
            for subnet in &wanted.subnets {
                if !new.subnets.iter().any(|it| range(&it.cidr) == range(&subnet.cidr)) {
                    new.subnets.push(subnet.clone());
                }
            }
        }
        (Some(Body::Port(new)), Some(Body::Port(wanted))) => {
            let own = new.mac.clone();
            let pair =
                |it: &AllowedAddress| (range(&it.address), if it.mac.is_empty() { &own } else { &it.mac }.clone());
            take_set(&mut new.allowed_addresses, &wanted.allowed_addresses, pair);
            take_set(&mut new.security_group_ids, &wanted.security_group_ids, Clone::clone);
            new.port_security = wanted.port_security;
        }
        (Some(Body::Trunk(new)), Some(Body::Trunk(wanted))) => {
            take_set(&mut new.subports, &wanted.subports, |it| (it.vlan, it.port_id.clone()));
        }
        (Some(Body::FloatingIp(new)), Some(Body::FloatingIp(wanted))) => new.port_id.clone_from(&wanted.port_id),
        _ => {}
    }
    (new != *current).then_some(new)
}

fn take_set<T: Clone, K: Ord>(list: &mut Vec<T>, wanted: &[T], key: impl Fn(&T) -> K) {
    if list.iter().map(&key).collect::<BTreeSet<_>>() != wanted.iter().map(&key).collect() {
        *list = wanted.to_vec();
    }
}

fn range(text: &str) -> Option<IpNet> {
    fairlead_proto::fields::cidr("", text).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(pairs: &[(&str, &str)], groups: &[&str]) -> Object {
        let pair = |(address, mac): &(&str, &str)| AllowedAddress { address: (*address).into(), mac: (*mac).into() };
        let port = Port {
            mac: "fa:16:3e:00:00:01".into(),
            allowed_addresses: pairs.iter().map(pair).collect(),
            security_group_ids: groups.iter().map(|it| (*it).into()).collect(),
            ..Port::default()
        };
        object("port", Body::Port(port))
    }

    #[test]
    fn order_and_spelling_are_no_difference() {
        let current = port(&[("10.0.0.1/32", "fa:16:3e:00:00:01"), ("fd00::1", "")], &["a", "b"]);
        assert_eq!(amended(&current, &port(&[("fd00:0::1", ""), ("10.0.0.1", "")], &["b", "a"])), None);
    }

    #[test]
    fn an_amendment_keeps_what_the_cloud_set() {
        let current = Object { id: "id".into(), revision: 7, ..port(&[("10.0.0.1", "")], &["a"]) };
        let new = amended(&current, &port(&[], &["a"])).unwrap();
        assert_eq!(new, Object { id: "id".into(), revision: 7, ..port(&[], &["a"]) });
    }
}
