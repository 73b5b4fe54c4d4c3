//! The suite on real Neutron, and what only Neutron does.

use std::ops::Deref;
use std::sync::Arc;

use fairlead_cloud::{OpenStack, object};
use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{Object, Server};
use fairlead_proto::v1::{Allow, Firewall, FirewallRule, FirewallSpec};
use fairlead_proto::{Kind, READY};
use fairlead_tests::eventually;
use fairlead_tests::openstack::{Fault, Project};
use serde_json::{Value, json};

use super::site::{QUOTA, Site, rule, tcp};
use super::suite::{cases, strangers, targeting, their_group};

struct Lab {
    site: Site,
    project: Project,
}

impl Deref for Lab {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl Lab {
    async fn start() -> Self {
        let project = Project::new().await;
        project.set_network_quota(json!({"security_group_rule": QUOTA})).await;
        let cloud = Arc::new(OpenStack::from_file(&project.clouds_file(), "lab").unwrap());
        Self { site: Site::new(project.stack().start().await, cloud, "lab").await, project }
    }

    /// As an admin of another project.
    async fn add_by_hand(&self, mut fields: Value) -> String {
        (fields["security_group_id"], fields["direction"]) = (json!(self.group), json!("ingress"));
        self.project.admin.create("security_group_rule", fields).await
    }
}

cases!(Lab::start(), #[ignore = "needs the OpenStack lab"]);

#[tokio::test]
#[ignore = "needs the OpenStack lab"]
async fn a_forbidden_write_gives_the_admins_command_and_clears_once_it_is_done() {
    let lab = Lab::start().await;
    let (group, admin) = (&lab.group, &lab.project.admin);
    let [port] = strangers(&lab, ["db"], &their_group(&lab).await).await;
    lab.put_rule("old", vec![tcp(22, 0)]).await;
    lab.project.set_role("reader", true).await;
    lab.project.set_role("member", false).await;
    // Neutron remembers a token's roles, so the old token has to go too.
    let mut expiry = Some(Fault::Answer(401, json!({})));
    lab.project.proxy.break_calls(move |call| expiry.take_if(|_| call.is_write()));

    lab.stack.client.apply(rule("app", vec![tcp(80, 0)])).await.unwrap();
    let flags = "--ingress --ethertype IPv4 --protocol tcp --dst-port 80:80 --remote-ip 198.18.7.0/24";
    lab.rule_held_up("app", &format!("An admin can run: openstack security group rule create {flags} {group}")).await;
    assert!(lab.stack.client.get::<FirewallRule>("old").await.unwrap().unwrap().is_ready());
    for half in ["198.18.7.0/25", "198.18.7.129/25"] {
        let rule = json!({"protocol": "6", "port_range_min": 80, "port_range_max": 80, "remote_ip_prefix": half});
        lab.add_by_hand(rule).await;
    }
    lab.stack.ready::<FirewallRule>("app").await;
    lab.stack.wait_for::<Firewall>("web", "InSync").await;

    let old = lab.ingress().await.into_iter().find(|rule| rule.port_min == Some(22)).unwrap().id;
    lab.stack.client.delete::<FirewallRule>("old", "old").await.unwrap();
    lab.rule_held_up("old", &format!("An admin can run: openstack security group rule delete {old}")).await;
    admin.delete(&format!("security-group-rules/{old}")).await;
    lab.stack.gone::<FirewallRule>("old").await;

    lab.apply_firewall("web", FirewallSpec { limit_egress: false, ..targeting(&[], &["db"]) }).await;
    lab.held_up::<Firewall>("web", READY, &format!("openstack port set --security-group {group} {}", port.id)).await;
    admin.put(&format!("ports/{}", port.id), json!({"port": {"security_groups": [group]}})).await;
    lab.stack.ready::<Firewall>("web").await;
    lab.stack.assert_clean().await;
}

#[tokio::test]
#[ignore = "needs the OpenStack lab"]
async fn a_rule_that_neutron_refuses_blocks_no_other_and_hand_made_ones_are_read_right() {
    let lab = Lab::start().await;
    lab.pause(true).await;
    let every_port =
        json!({"protocol": "17", "port_range_min": 1, "port_range_max": 65535, "remote_ip_prefix": "198.18.7.9/24"});
    let equal = lab.add_by_hand(every_port).await;
    // Read carelessly, this one is "TCP 443 from anyone".
    let addresses = lab.project.api.create("address_group", json!({"addresses": ["192.0.2.0/24"]})).await;
    let https = json!({
        "protocol": "tcp", "port_range_min": 443, "port_range_max": 443, "remote_address_group_id": addresses,
        // Only an admin can delete another project's rule.
        "project_id": lab.project.id,
    });
    let narrower = lab.add_by_hand(https).await;
    let udp = Allow { protocol: "UDP".into(), any_port: true, ..tcp(0, 0) };
    lab.stack
        .client
        .apply(rule("good", vec![udp, Allow { sources: vec!["0.0.0.0/0".into()], ..tcp(443, 0) }]))
        .await
        .unwrap();
    // An IPv6 extension header, from an IPv4 network.
    lab.stack.client.apply(rule("bad", vec![Allow { protocol: "44".into(), ..tcp(0, 0) }])).await.unwrap();
    lab.pause(false).await;

    lab.rule_held_up("bad", "not in force: protocol 44 from 198.18.7.0/24: Neutron says").await;
    lab.stack.ready::<FirewallRule>("good").await;
    eventually("only the equal rule is kept", async || {
        let ids: Vec<_> = lab.ingress().await.into_iter().map(|rule| rule.id).collect();
        anyhow::ensure!(ids.len() == 2 && ids.contains(&equal) && !ids.contains(&narrower), "{ids:?}");
        Ok(())
    })
    .await;
    lab.stack.assert_clean().await;
}

#[tokio::test]
#[ignore = "needs the OpenStack lab"]
async fn a_target_servers_ports_get_the_group_and_a_full_group_quota_is_reported() {
    let lab = Lab::start().await;
    let api = &lab.project.api;
    let network = api.named("networks", "private").await["id"].clone();
    let guarded = api.create("port", json!({"network_id": network})).await;
    let bare = api.create("port", json!({"network_id": network, "port_security_enabled": false})).await;
    let groups = async |port: &str| api.get(&format!("ports/{port}")).await["port"]["security_groups"].clone();
    let default = groups(&guarded).await;
    let node = lab.cloud.create("dev", &server("node", [&guarded, &bare])).await.unwrap();

    let extra = lab.put_firewall("extra", targeting(&[&node.id], &[])).await.status;
    let both = groups(&guarded).await;
    assert!(
        both.as_array().is_some_and(|it| it.len() == 2 && it.contains(&default[0]) && it.contains(&json!(extra.id)))
    );
    assert_eq!((extra.ports, groups(&bare).await), (vec![guarded.clone()], json!([])));

    lab.project.set_network_quota(json!({"security_group": 3})).await;
    lab.apply_firewall("fourth", FirewallSpec::default()).await;
    lab.held_up::<Firewall>("fourth", READY, "OverQuota").await;
    lab.stack.client.delete::<Firewall>("extra", "").await.unwrap();
    lab.stack.ready::<Firewall>("fourth").await;
    assert_eq!(groups(&guarded).await, default);
    lab.stack.assert_clean().await;
}

fn server(name: &str, ports: [&String; 2]) -> Object {
    let port_ids = ports.map(String::clone).to_vec();
    object(name, Body::Server(Server { image: "tiny".into(), flavor: "tiny".into(), port_ids, ..Server::default() }))
}
