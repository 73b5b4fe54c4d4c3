//! A network with its subnets and router, which Neutron keeps as separate things.

use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{CloudNetwork, Object, ObjectType, Subnet};
use fairlead_proto::{Error, Result};
use serde_json::{Value, json};

use super::session::Service::Network as Neutron;
use super::session::{Call, Session, part};
use super::wire::{each, text};
use super::{neutron, only_one};
use crate::ObjectExt;

/// The `router` of a network whose subnets are not all on the same one. It equals no router that could be wanted.
const MIXED: &str = " (mixed)";

/// What belongs to one network, or to all.
#[derive(Default)]
struct Parts {
    subnets: Vec<Value>,
    /// The routers' ports.
    interfaces: Vec<Value>,
    routers: Vec<Value>,
}

pub(super) struct Networks<'a> {
    pub(super) session: &'a Session,
    pub(super) has_routers: bool,
}

impl Networks<'_> {
    async fn all(&self, path: &str, query: &[(&str, &str)]) -> Result<Vec<Value>> {
        self.session.pages(Call { query, ..Neutron.get(&[path]) }, path).await
    }

    async fn routers(&self) -> Result<Vec<Value>> {
        if self.has_routers {
            self.all("routers", &[("fields", "id"), ("fields", "name")]).await
        } else {
            Ok(Vec::new())
        }
    }

    async fn interfaces(&self, network: Option<&str>) -> Result<Vec<Value>> {
        let owners = [
            "network:router_interface",
            "network:router_interface_distributed",
            "network:ha_router_replicated_interface",
        ];
        let mut query = owners.map(|owner| ("device_owner", owner)).to_vec();
        query.extend(network.map(|id| ("network_id", id)));
        self.all("ports", &query).await
    }

    async fn parts(&self, network: Option<&str>) -> Result<Parts> {
        let query: Vec<_> = network.map(|id| ("network_id", id)).into_iter().collect();
        let (subnets, interfaces, routers) =
            tokio::try_join!(self.all("subnets", &query), self.interfaces(network), self.routers())?;
        Ok(Parts { subnets, interfaces, routers })
    }

    pub(super) async fn list(&self) -> Result<Vec<Object>> {
        let (networks, parts) = tokio::try_join!(neutron::list(self.session, ObjectType::Network), self.parts(None))?;
        Ok(networks.into_iter().map(|it| parts.complete(it)).collect())
    }

    pub(super) async fn get(&self, id: &str) -> Result<Option<Object>> {
        let (network, parts) =
            tokio::try_join!(neutron::get(self.session, ObjectType::Network, id), self.parts(Some(id)))?;
        Ok(network.map(|it| parts.complete(it)))
    }

    pub(super) async fn update(&self, old: &Object, new: &Object) -> Result<Object> {
        let (was, wanted, id) = (old.network(), new.network(), old.id.as_str());
        neutron::update(self.session, old, new).await?;
        for twin in was.subnets.iter().filter(|it| wanted.subnets.iter().all(|kept| kept.id != it.id)) {
            self.session.unless_gone(Neutron.delete(&["subnets", &twin.id])).await?;
        }
        let mut subnet_ids = Vec::new();
        for subnet in &wanted.subnets {
            subnet_ids.push(if subnet.id.is_empty() { self.add_subnet(id, subnet).await? } else { subnet.id.clone() });
        }
        if was.router != wanted.router || was.subnets != wanted.subnets && !wanted.router.is_empty() {
            self.join(id, &subnet_ids, &wanted.router).await?;
        }
        self.get(id).await?.ok_or_else(|| Error::not_found("network", id))
    }

    async fn add_subnet(&self, network_id: &str, subnet: &Subnet) -> Result<String> {
        let mut fields = json!({"network_id": network_id, "name": subnet.name, "cidr": subnet.cidr, "ip_version": 4});
        if subnet.cidr.contains(':') {
            // The only mode with both DHCP and addresses that a port can ask for.
            fields["ip_version"] = 6.into();
            (fields["ipv6_address_mode"], fields["ipv6_ra_mode"]) =
                ("dhcpv6-stateful".into(), "dhcpv6-stateful".into());
        }
        let mut reply = self.session.call(Neutron.post(&["subnets"], json!({"subnet": fields}))).await?;
        part(&mut part(&mut reply, "subnet")?, "id")
    }

    /// Puts the subnets on this router alone, or on none.
    async fn join(&self, network_id: &str, subnet_ids: &[String], router: &str) -> Result<()> {
        let router =
            if router.is_empty() { String::new() } else { only_one("router", router, &self.routers().await?)? };
        let mut joined = Vec::new();
        for port in self.interfaces(Some(network_id)).await? {
            let holder = text(&port["device_id"]);
            if holder == router {
                joined.extend(each(&port["fixed_ips"], |it| text(&it["subnet_id"])));
            } else {
                let path = ["routers", &holder, "remove_router_interface"];
                self.session.unless_gone(Neutron.put(&path, json!({"port_id": port["id"]}))).await?;
            }
        }
        for subnet in subnet_ids.iter().filter(|it| !router.is_empty() && !joined.contains(it)) {
            let path = ["routers", &router, "add_router_interface"];
            self.session.call(Neutron.put(&path, json!({"subnet_id": subnet}))).await?;
        }
        Ok(())
    }

    pub(super) async fn delete(&self, id: &str) -> Result<()> {
        // Ports that keep the network alive must keep its router too.
        let ports = self.all("ports", &[("network_id", id), ("fields", "id"), ("fields", "device_owner")]).await?;
        let users = ports.iter().filter(|it| !text(&it["device_owner"]).starts_with("network:"));
        if let Some(user) = users.map(|it| text(&it["id"])).min() {
            return Err(Error::blocked("InUse", format!("network {id} is still in use by port {user}")));
        }
        if !ports.is_empty() {
            self.join(id, &[], "").await?;
        }
        neutron::delete(self.session, ObjectType::Network, id).await
    }
}

impl Parts {
    fn complete(&self, mut object: Object) -> Object {
        let mut network = CloudNetwork { mtu: object.network().mtu, ..CloudNetwork::default() };
        let mut routers = Vec::new();
        for subnet in self.subnets.iter().filter(|it| it["network_id"] == *object.id) {
            let on_subnet =
                |port: &&Value| each(&port["fixed_ips"], |it| it["subnet_id"] == subnet["id"]).contains(&true);
            let router = self.interfaces.iter().find(on_subnet).map(|port| text(&port["device_id"]));
            // Every subnet sets an address aside. In others' networks a router that Neutron does not know may have it.
            let routed = router.is_some() || object.mark.is_none();
            let gateway = if routed { text(&subnet["gateway_ip"]) } else { String::new() };
            let [id, name, cidr] = ["id", "name", "cidr"].map(|key| text(&subnet[key]));
            network.subnets.push(Subnet { id, name, cidr, gateway });
            routers.push(router.unwrap_or_default());
        }
        network.subnets.sort_by(|a, b| a.cidr.cmp(&b.cidr));
        routers.dedup();
        network.router = if routers.len() > 1 { MIXED.to_owned() } else { routers.pop().unwrap_or_default() };
        let router = self.routers.iter().find(|it| it["id"] == *network.router);
        network.router_name = router.map(|it| text(&it["name"])).unwrap_or_default();
        object.body = Some(Body::Network(network));
        object
    }
}
