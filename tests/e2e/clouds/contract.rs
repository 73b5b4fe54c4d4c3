//! What every cloud must do. The same steps run against each.

use fairlead_cloud::{Cloud, HostCloud, ObjectExt, OpenStack, object};
use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{
    AllowedAddress, FixedIp, Mark, Object, ObjectType, Port, SecurityGroup, SecurityRule, Server, ServerState,
};
use fairlead_proto::{Code, Result};
use fairlead_tests::host_cloud::{network, tcp};
use fairlead_tests::openstack::Project;
use fairlead_tests::{Stack, eventually};

const PROJECT: &str = "dev";
const NO_SUCH_ID: &str = "00000000-0000-4000-8000-000000000000";

#[tokio::test]
async fn the_host_cloud_keeps_the_contract() {
    let stack = Stack::start().await;
    Contract { cloud: &HostCloud(stack.direct("host")), image: "idle" }.check().await;
    stack.assert_clean().await;
}

#[tokio::test]
#[ignore = "needs the OpenStack lab"]
async fn openstack_keeps_the_contract() {
    let project = Project::new().await;
    Contract { cloud: &OpenStack::from_file(&project.clouds_file(), "lab").unwrap(), image: "tiny" }.check().await;
    assert_eq!(project.marked().await, [""; 0]);
}

struct Contract<'a> {
    cloud: &'a dyn Cloud,
    image: &'a str,
}

fn mark(slot: &str) -> Option<Mark> {
    let [installation, project, owner, slot] = ["contract", "digest", NO_SUCH_ID, slot].map(str::to_owned);
    Some(Mark { installation, project, owner, slot, attempt: 1 << 40 })
}

fn port_on(network: &Object, addresses: &[&str], groups: &[&Object]) -> Body {
    let fixed = |address: &&str| FixedIp { address: (*address).into(), ..FixedIp::default() };
    Body::Port(Port {
        network_id: network.id.clone(),
        fixed_ips: addresses.iter().map(fixed).collect(),
        port_security: true,
        security_group_ids: groups.iter().map(|it| it.id.clone()).collect(),
        ..Port::default()
    })
}

impl Contract<'_> {
    async fn check(&self) {
        let network = self.networks().await;
        let group = self.groups().await;
        let port = self.ports(&network, &group).await;
        self.servers(&port).await;

        for held in [&network, &group] {
            assert_eq!(self.delete(held).await.unwrap_err().reason, "InUse", "{}", held.name);
        }
        for object in [&port, &group, &network] {
            self.delete(object).await.unwrap();
            assert_eq!(self.get(object).await, None);
            self.delete(object).await.expect("what is gone can be deleted");
            for id in [NO_SUCH_ID, "", "..", "detail"] {
                assert_eq!(self.cloud.get(PROJECT, object.kind(), id).await, Ok(None));
            }
        }
    }

    async fn try_create(&self, name: &str, body: Body) -> Result<Object> {
        self.cloud.create(PROJECT, &Object { mark: mark(name), ..object(name, body) }).await
    }

    /// A listing must show the mark at once, or a lost reply would mean a leak.
    async fn create(&self, name: &str, body: Body) -> Object {
        let made = self.try_create(name, body).await.unwrap();
        let listing = self.cloud.list(made.kind(), 0).await.unwrap().unwrap();
        let listed: Vec<_> = listing.objects.iter().filter(|it| it.mark == mark(name)).collect();
        assert!(matches!(listed[..], [it] if it.id == made.id && it.name == name), "{listed:?}");
        made
    }

    async fn get(&self, object: &Object) -> Option<Object> {
        self.cloud.get(PROJECT, object.kind(), &object.id).await.unwrap()
    }

    async fn update(&self, old: &Object, edit: impl FnOnce(&mut Object)) -> Result<Object> {
        let mut new = old.clone();
        edit(&mut new);
        self.cloud.update(PROJECT, old, &new).await
    }

    async fn delete(&self, object: &Object) -> Result<()> {
        self.cloud.delete(PROJECT, object.kind(), &object.id).await
    }

    async fn networks(&self) -> Object {
        let wanted = network(&["198.18.7.0/24", "fd00:7::/64"], "");
        let made = self.create("network", wanted.clone()).await;
        let complete = |new: &mut Object| {
            let (Some(Body::Network(new)), Body::Network(wanted)) = (&mut new.body, wanted) else { unreachable!() };
            new.subnets.extend(wanted.subnets.into_iter().skip(new.subnets.len()));
            new.mtu = 1400;
        };
        let made = self.update(&made, complete).await.unwrap();
        let subnets: Vec<_> = made.network().subnets.iter().map(|it| (&*it.cidr, &*it.gateway)).collect();
        assert_eq!((subnets, made.network().mtu), (vec![("198.18.7.0/24", ""), ("fd00:7::/64", "")], 1400));
        assert_eq!(self.get(&made).await.as_ref(), Some(&made));
        made
    }

    async fn groups(&self) -> Object {
        let rules = |group: &Object| {
            let anonymous = |rule: &SecurityRule| SecurityRule { id: String::new(), ..rule.clone() };
            let mut rules: Vec<_> = group.security_group().rules.iter().map(anonymous).collect();
            rules.sort_by_key(|it| (!it.egress, it.protocol, it.ipv6));
            rules
        };
        let egress = [false, true].map(|ipv6| SecurityRule { egress: true, ipv6, ..SecurityRule::default() });
        let group = self.create("group", Body::SecurityGroup(SecurityGroup::default())).await;
        assert_eq!(rules(&group), egress);

        let peer = self.create("peer", Body::SecurityGroup(SecurityGroup::default())).await;
        let added = [
            SecurityRule { remote_cidr: "192.0.2.0/24".into(), ..tcp(80) },
            SecurityRule { ipv6: true, protocol: Some(58), port_min: Some(128), ..SecurityRule::default() },
            SecurityRule { protocol: Some(112), remote_group_id: peer.id.clone(), ..SecurityRule::default() },
        ];
        let grown = self.cloud.add_rules(PROJECT, &group.id, &added).await.unwrap();
        assert_eq!(rules(&grown), [&egress[..], &added].concat());
        let duplicate = self.cloud.add_rules(PROJECT, &group.id, &[tcp(81), added[0].clone()]).await;
        assert_eq!(duplicate.unwrap_err().code, Code::AlreadyExists);

        self.delete(&peer).await.unwrap();
        assert_eq!(rules(&self.get(&group).await.unwrap()), [&egress[..], &added[..2]].concat());
        let ingress = grown.security_group().rules.iter().filter(|it| !it.egress);
        let ids: Vec<_> = ingress.map(|it| it.id.clone()).collect();
        assert_eq!(rules(&self.cloud.remove_rules(PROJECT, &group.id, &ids).await.unwrap()), egress);
        group
    }

    async fn ports(&self, network: &Object, group: &Object) -> Object {
        let made = self.create("port", port_on(network, &["198.18.7.5", "fd00:7::5"], &[])).await;
        let port = made.port();
        assert!(port.security_group_ids.is_empty() && port.device_id.is_empty() && port.mac.len() == 17, "{port:?}");
        let twin = self.try_create("twin", port_on(network, &["198.18.7.5"], &[])).await;
        assert_eq!(twin.unwrap_err().reason, "AddressInUse");

        let edit = |new: &mut Object| {
            let Some(Body::Port(port)) = &mut new.body else { unreachable!() };
            port.allowed_addresses = vec![AllowedAddress { address: "198.18.7.9".into(), mac: String::new() }];
            port.security_group_ids = vec![group.id.clone()];
            (new.description, new.tags) = ("it's [mine]".into(), vec!["a".into(), "b".into()]);
        };
        self.update(&made, edit).await.unwrap();
        let read = self.get(&made).await.unwrap();
        assert_eq!((&*read.description, &read.tags.join(","), &read.mark), ("it's [mine]", &"a,b".into(), &made.mark));
        assert_eq!(read.port().allowed_addresses[0].address, "198.18.7.9");
        assert_eq!(read.port().security_group_ids, [&*group.id]);

        let stale = self.update(&made, |new| new.description = "undone".into()).await;
        assert_eq!(stale.unwrap_err().code, Code::Aborted);
        read
    }

    async fn servers(&self, port: &Object) {
        let server = |image: &str| {
            let (image, flavor, user_data) = (image.into(), "tiny".into(), "secret".into());
            Body::Server(Server { image, flavor, user_data, port_ids: vec![port.id.clone()], ..Server::default() })
        };
        assert!(!self.try_create("unmade", server("no-such-image")).await.unwrap_err().is_transient());
        let made = self.create("server", server(self.image)).await;
        let running = eventually("the server runs", async || {
            let server = self.get(&made).await.unwrap();
            anyhow::ensure!(server.server().state() == ServerState::Running, "{server:?}");
            Ok(server)
        });
        assert_eq!(running.await.server().user_data, "");
        assert_eq!(self.get(port).await.unwrap().port().device_id, made.id);
        assert!(!self.try_create("rival", server(self.image)).await.unwrap_err().is_transient());

        self.delete(&made).await.unwrap();
        eventually("the server is gone", async || {
            anyhow::ensure!(self.get(&made).await.is_none());
            Ok(())
        })
        .await;
        assert_eq!(self.get(port).await.unwrap().port().device_id, "");
        assert_eq!(self.cloud.get(PROJECT, ObjectType::Server, "detail").await, Ok(None));
    }
}
