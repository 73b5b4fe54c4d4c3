//! What a client can tell of Neutron's and Nova's behaviour, with no kernel involved.

use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{self, AllowedAddress, CloudNetwork, FixedIp, Object, ObjectType, SecurityRule, Subnet};
use fairlead_proto::{Code, Result};

use super::{Draft, World};

impl Draft {
    pub(crate) fn empty() -> Self {
        Self::new(World::default(), "ours", None)
    }

    fn make(&mut self, body: Body) -> Result<String> {
        self.create(Object { body: Some(body), ..Object::default() })
    }

    pub(crate) fn network(&mut self, cidr: &str, router: &str) -> Result<String> {
        let subnets = vec![Subnet { cidr: cidr.into(), ..Subnet::default() }];
        self.make(Body::Network(CloudNetwork { subnets, router: router.into(), ..CloudNetwork::default() }))
    }

    pub(crate) fn group(&mut self) -> String {
        self.make(Body::SecurityGroup(internal::SecurityGroup::default())).unwrap()
    }

    pub(crate) fn port(&mut self, network: &str, address: &str, groups: &[&String]) -> Result<String> {
        self.make(Body::Port(internal::Port {
            network_id: network.into(),
            fixed_ips: vec![FixedIp { address: address.into(), ..FixedIp::default() }],
            port_security: true,
            security_group_ids: groups.iter().copied().cloned().collect(),
            ..internal::Port::default()
        }))
    }

    pub(crate) fn server(&mut self, ports: &[&String]) -> Result<String> {
        let port_ids = ports.iter().copied().cloned().collect();
        let user_data = "secret".into();
        self.make(Body::Server(internal::Server { image: "idle".into(), port_ids, user_data, ..Default::default() }))
    }

    fn read(&self, kind: ObjectType, id: &str) -> Object {
        self.world.show(self.world.find("ours", kind, id).unwrap())
    }
}

pub(crate) fn tcp(first: u32, last: u32) -> SecurityRule {
    SecurityRule { protocol: Some(6), port_min: Some(first), port_max: Some(last), ..SecurityRule::default() }
}

#[test]
fn two_spellings_of_one_rule_are_duplicates() {
    let mut cloud = Draft::empty();
    let group = cloud.group();
    cloud.add_rules(&group, vec![tcp(1, 65535)]).unwrap();
    let any_port = SecurityRule { protocol: Some(6), remote_cidr: "0.0.0.0/0".into(), ..SecurityRule::default() };
    for duplicate in [any_port, SecurityRule { egress: true, ..SecurityRule::default() }] {
        assert_eq!(cloud.add_rules(&group, vec![tcp(80, 80), duplicate]).unwrap_err().reason, "DuplicateRule");
    }
    assert_eq!(cloud.world.groups[&group].rules.len(), 3);
}

#[test]
fn a_rule_that_cannot_be_enforced_as_written_is_refused() {
    let mut cloud = Draft::empty();
    let group = cloud.group();
    for rule in [
        tcp(81, 80),
        tcp(0, 80),
        SecurityRule { protocol: None, ..tcp(80, 80) },
        SecurityRule { protocol: Some(112), ..tcp(80, 80) },
        SecurityRule { protocol: Some(256), ..SecurityRule::default() },
        SecurityRule { remote_cidr: "fd00::/8".into(), ..tcp(80, 80) },
        SecurityRule { remote_cidr: "10.0.0.0/8 accept".into(), ..tcp(80, 80) },
        SecurityRule { remote_cidr: "10.0.0.0/8".into(), remote_group_id: group.clone(), ..tcp(80, 80) },
    ] {
        assert_eq!(cloud.add_rules(&group, vec![rule.clone()]).unwrap_err().code, Code::InvalidArgument, "{rule:?}");
    }
}

#[test]
fn rules_that_name_a_deleted_group_vanish() {
    let mut cloud = Draft::empty();
    let (kept, deleted) = (cloud.group(), cloud.group());
    cloud.add_rules(&kept, vec![SecurityRule { remote_group_id: deleted.clone(), ..tcp(80, 80) }]).unwrap();
    cloud.delete(ObjectType::SecurityGroup, &deleted).unwrap();
    assert_eq!(cloud.world.groups[&kept].rules.len(), 2);
    assert_eq!(cloud.read(ObjectType::SecurityGroup, &kept).revision, 3);
}

#[test]
fn a_port_gets_only_an_address_that_is_free_and_in_its_subnet() {
    let mut cloud = Draft::empty();
    let network = cloud.network("10.0.0.0/24", "core").unwrap();
    cloud.port(&network, "10.0.0.5", &[]).unwrap();
    for (address, reason) in [
        ("10.0.0.5", "AddressInUse"),
        ("10.0.0.1", "AddressInUse"),
        ("10.0.0.0", "Invalid"),
        ("10.0.0.255", "Invalid"),
        ("10.0.1.5", "Invalid"),
    ] {
        assert_eq!(cloud.port(&network, address, &[]).unwrap_err().reason, reason, "{address}");
    }
}

#[test]
fn an_update_needs_the_present_revision_and_at_most_ten_pairs() {
    let mut cloud = Draft::empty();
    let network = cloud.network("10.0.0.0/24", "").unwrap();
    let id = cloud.port(&network, "10.0.0.5", &[]).unwrap();
    let first = cloud.read(ObjectType::Port, &id);
    let with_pairs = |count| {
        let mut object = first.clone();
        let Some(Body::Port(port)) = &mut object.body else { unreachable!() };
        let pair = |last| AllowedAddress { address: format!("10.0.1.{last}"), mac: String::new() };
        port.allowed_addresses = (0..count).map(pair).collect();
        object
    };
    cloud.update(with_pairs(0)).unwrap();
    assert_eq!(cloud.read(ObjectType::Port, &id), first);
    assert_eq!(cloud.update(with_pairs(11)).unwrap_err().reason, "LimitExceeded");
    cloud.update(with_pairs(10)).unwrap();
    assert_eq!(cloud.update(with_pairs(1)).unwrap_err().code, Code::Aborted);
}

#[test]
fn a_server_loses_a_deleted_port_and_leaves_its_others() {
    let mut cloud = Draft::empty();
    let network = cloud.network("10.0.0.0/24", "").unwrap();
    let [first, second] = ["10.0.0.5", "10.0.0.6"].map(|address| cloud.port(&network, address, &[]).unwrap());
    let server = cloud.server(&[&first, &second]).unwrap();
    assert_eq!(cloud.server(&[&second]).unwrap_err().reason, "InUse");

    cloud.delete(ObjectType::Port, &first).unwrap();
    let Some(Body::Server(shown)) = cloud.read(ObjectType::Server, &server).body else { unreachable!() };
    assert_eq!((shown.port_ids, shown.user_data), (vec![second.clone()], String::new()));
    assert!(cloud.world.interfaces(&cloud.world.servers[&server]).map(|(index, _)| index).eq([1]));
    cloud.delete(ObjectType::Server, &server).unwrap();
    cloud.server(&[&second]).unwrap();
}

#[test]
fn another_projects_objects_do_not_exist() {
    let mut ours = Draft::empty();
    let (network, group) = (ours.network("10.0.0.0/24", "core").unwrap(), ours.group());
    let mut theirs = Draft::new(ours.world.clone(), "theirs", None);
    assert_eq!(theirs.delete(ObjectType::Network, &network).unwrap_err().code, Code::NotFound);
    assert_eq!(theirs.add_rules(&group, vec![tcp(80, 80)]).unwrap_err().code, Code::NotFound);
    assert_eq!(theirs.port(&network, "10.0.0.5", &[]).unwrap_err().reason, "Missing");

    let twin = theirs.network("10.0.0.0/24", "core").unwrap();
    assert_eq!(theirs.port(&twin, "10.0.0.5", &[&group]).unwrap_err().reason, "Missing");
    let router = |id: &String| theirs.world.networks[id].record.router_number;
    assert_ne!(router(&network), router(&twin));
}
