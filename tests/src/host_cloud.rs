//! Building networks and machines straight in the host cloud, with no other service involved.

use fairlead_proto::Result;
use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{
    AddRulesRequest, CloudNetwork, FixedIp, ListObjectsRequest, Object, ObjectRef, ObjectType, Port,
    RemoveRulesRequest, SecurityGroup, SecurityRule, Server, ServerState, Subnet, host_service,
};
use fairlead_rpc::Client;

use crate::{PATIENCE, Stack};

/// Acts in the project `dev`.
pub struct HostCloud(pub Client);

pub fn network(cidrs: &[&str], router: &str) -> Body {
    let subnets = cidrs.iter().map(|&cidr| Subnet { cidr: cidr.into(), ..Subnet::default() }).collect();
    Body::Network(CloudNetwork { subnets, router: router.into(), ..CloudNetwork::default() })
}

/// With `groups` it has port security.
pub fn port(network: &Object, addresses: &[&str], groups: Option<&[&Object]>) -> Body {
    Body::Port(Port {
        network_id: network.id.clone(),
        fixed_ips: addresses.iter().map(|&address| FixedIp { address: address.into(), ..FixedIp::default() }).collect(),
        port_security: groups.is_some(),
        security_group_ids: groups.unwrap_or_default().iter().map(|group| group.id.clone()).collect(),
        ..Port::default()
    })
}

/// Admits anyone over IPv4.
pub fn tcp(port: u32) -> SecurityRule {
    SecurityRule { protocol: Some(6), port_min: Some(port), port_max: Some(port), ..SecurityRule::default() }
}

impl HostCloud {
    pub fn of(stack: &Stack) -> Self {
        Self(stack.direct("host").in_project("dev"))
    }

    /// Of every type.
    pub async fn objects(&self) -> Vec<Object> {
        let mut objects = Vec::new();
        for kind in [ObjectType::Network, ObjectType::Port, ObjectType::Server, ObjectType::SecurityGroup] {
            let request = ListObjectsRequest { r#type: kind.into(), known_version: 0 };
            objects.extend(self.0.call(host_service::LIST, &request).await.expect("the host cloud answers").objects);
        }
        objects
    }

    pub async fn try_create(&self, name: &str, body: Body) -> Result<Object> {
        self.0.call(host_service::CREATE, &Object { name: name.into(), body: Some(body), ..Object::default() }).await
    }

    pub async fn create(&self, name: &str, body: Body) -> Object {
        self.try_create(name, body).await.unwrap_or_else(|error| panic!("cannot create {name}: {error}"))
    }

    pub async fn group(&self, name: &str) -> Object {
        self.create(name, Body::SecurityGroup(SecurityGroup::default())).await
    }

    /// Gives the server, which runs, and its ports.
    pub async fn machine(
        &self,
        name: &str,
        image: &str,
        bodies: impl IntoIterator<Item = Body>,
    ) -> (Object, Vec<Object>) {
        let mut ports = Vec::new();
        for body in bodies {
            ports.push(self.create(name, body).await);
        }
        let port_ids = ports.iter().map(|port| port.id.clone()).collect();
        let server =
            self.create(name, Body::Server(Server { image: image.into(), port_ids, ..Server::default() })).await;
        assert!(matches!(&server.body, Some(Body::Server(it)) if it.state() == ServerState::Running), "{server:?}");
        (server, ports)
    }

    pub async fn state(&self, server: &Object) -> ServerState {
        let request = ObjectRef { r#type: ObjectType::Server.into(), id: server.id.clone() };
        match self.0.patient(PATIENCE).call(host_service::GET, &request).await.expect("the server exists").body {
            Some(Body::Server(server)) => server.state(),
            other => panic!("{other:?} is no server"),
        }
    }

    pub async fn update(&self, object: &Object, body: Body) -> Result<Object> {
        self.0.call(host_service::UPDATE, &Object { body: Some(body), revision: 0, ..object.clone() }).await
    }

    /// `edit` starts from the port as `object` has it.
    pub async fn edit_port(&self, object: &Object, edit: impl FnOnce(&mut Port)) -> Result<Object> {
        let Some(Body::Port(mut port)) = object.body.clone() else { panic!("{object:?} is no port") };
        edit(&mut port);
        self.update(object, Body::Port(port)).await
    }

    pub async fn delete(&self, kind: ObjectType, object: &Object) -> Result<()> {
        self.0.call(host_service::DELETE, &ObjectRef { r#type: kind.into(), id: object.id.clone() }).await.map(drop)
    }

    /// Gives the new rules' ids, in order.
    pub async fn add_rules(&self, group: &Object, rules: Vec<SecurityRule>) -> Result<Vec<String>> {
        let count = rules.len();
        let group =
            self.0.call(host_service::ADD_RULES, &AddRulesRequest { group_id: group.id.clone(), rules }).await?;
        let Some(Body::SecurityGroup(SecurityGroup { rules })) = group.body else { panic!("{group:?} is no group") };
        Ok(rules[rules.len() - count..].iter().map(|rule| rule.id.clone()).collect())
    }

    pub async fn remove_rules(&self, group: &Object, ids: &[String]) {
        let request = RemoveRulesRequest { group_id: group.id.clone(), rule_ids: ids.to_vec() };
        self.0.call(host_service::REMOVE_RULES, &request).await.expect("the rules can be removed");
    }
}
