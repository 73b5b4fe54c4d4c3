//! What holds on every cloud. Each case starts with a `web` that has no rules.

use fairlead_cloud::{ObjectExt, object};
use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{CloudNetwork, FixedIp, Object, ObjectType, Port, SecurityGroup, SecurityRule, Subnet};
use fairlead_proto::v1::{Allow, Firewall, FirewallRule, FirewallSpec, FirewallTargets};
use fairlead_proto::{Kind, READY};
use fairlead_tests::eventually;

use super::site::{QUOTA, Site, admits, cloud_rule, rule, tcp};

/// Declares each case as a test, on the site that `$start` makes.
macro_rules! cases {
    ($start:expr $(, #[$attribute:meta])*) => {
        cases!(@each ($(#[$attribute])*) $start;
            spellings_of_the_same_rules_cause_no_write,
            a_new_port_opens_before_the_old_one_closes,
            a_shared_rule_stays_until_its_last_owner_leaves,
            drift_is_repaired_in_both_directions,
            a_full_quota_blocks_only_what_does_not_fit_and_never_a_closing,
            a_missing_peer_blocks_no_other_rule,
            targets_gain_and_lose_the_group_and_keep_their_others,
            a_firewall_in_use_waits_with_its_rules_in_force
        );
    };
    (@each $attributes:tt $start:expr; $($case:ident),*) => { $(cases!(@one $attributes $start; $case);)* };
    (@one ($(#[$attribute:meta])*) $start:expr; $case:ident) => {
        #[tokio::test]
        $(#[$attribute])*
        async fn $case() {
            let site = $start.await;
            super::suite::$case(&site).await;
            site.stack.assert_clean().await;
        }
    };
}
pub(super) use cases;

pub async fn spellings_of_the_same_rules_cause_no_write(site: &Site) {
    let anyone = |allow: Allow| Allow { sources: vec!["any".into()], ..allow };
    let icmp = |protocol: &str, kind, code| Allow {
        protocol: protocol.into(),
        icmp_type: kind,
        icmp_code: code,
        ..anyone(Allow::default())
    };
    let others = [
        icmp("ICMP", Some(0), None),
        icmp("ICMP", Some(3), Some(0)),
        icmp("ICMPv6", None, None),
        Allow { protocol: "SCTP".into(), ..tcp(9, 0) },
        Allow { protocol: "112".into(), source_firewalls: vec!["web".into()], ..Allow::default() },
        Allow { protocol: "any".into(), sources: vec!["fd00:9::/64".into()], ..Allow::default() },
    ];
    site.put_rule("others", others.to_vec()).await;
    site.put_rule("all", vec![anyone(tcp(1, 65535))]).await;
    let before = site.look_at_group().await;
    assert_eq!(site.ingress().await.len(), 9);

    let sources = vec!["0.0.0.0/0".into(), "::0/0".into()];
    let respelt =
        Allow { protocol: "6".into(), any_port: true, sources, description: "new".into(), ..Allow::default() };
    site.put_rule("all", vec![respelt]).await;
    // A new process knows only what the cloud says, and a new rule's Ready proves a whole pass.
    site.stack.restart("firewall").await;
    site.stack.client.patient(fairlead_tests::PATIENCE).get::<Firewall>("web").await.unwrap();
    site.put_rule("covered", vec![Allow { protocol: "tcp".into(), ..tcp(80, 0) }]).await;
    assert_eq!(site.look_at_group().await, before);
    site.assert_ports(&[1, 80, 65535], &[]).await;
}

pub async fn a_new_port_opens_before_the_old_one_closes(site: &Site) {
    site.put_rule("app", vec![tcp(80, 0)]).await;
    site.assert_ports(&[80], &[81]).await;
    let edits = async {
        for port in [81, 80, 81] {
            site.put_rule("app", vec![tcp(port, 0)]).await;
        }
    };
    let onlooker = async {
        loop {
            let rules = site.ingress().await;
            assert!(admits(&rules, 80) || admits(&rules, 81), "neither port is open");
        }
    };
    tokio::select! { () = edits => {}, () = onlooker => {} }
    site.assert_ports(&[81], &[80]).await;
}

pub async fn a_shared_rule_stays_until_its_last_owner_leaves(site: &Site) {
    site.put_rule("shop", vec![tcp(80, 0), tcp(443, 0)]).await;
    site.put_rule("blog", vec![tcp(80, 82)]).await;
    assert_eq!(site.ingress().await.len(), 2);
    site.delete_rule("blog").await;
    site.assert_ports(&[80, 443], &[81]).await;
    site.put_rule("blog", vec![tcp(80, 0)]).await;
    site.delete_rule("shop").await;
    site.assert_ports(&[80], &[443]).await;
    site.delete_rule("blog").await;
    site.assert_ports(&[], &[80]).await;
}

pub async fn drift_is_repaired_in_both_directions(site: &Site) {
    site.put_rule("app", vec![tcp(80, 0)]).await;
    let all: Vec<_> = site.look_at_group().await.security_group().rules.iter().map(|rule| rule.id.clone()).collect();
    site.cloud.remove_rules("dev", &site.group, &all).await.unwrap();
    site.cloud.add_rules("dev", &site.group, &[cloud_rule(22)]).await.unwrap();
    site.await_ports(&[80], &[22]).await;
    assert_eq!(site.look_at_group().await.security_group().rules.len(), all.len());

    let lone = site.put_firewall("lone", FirewallSpec { allow: vec![tcp(25, 0)], ..FirewallSpec::default() }).await;
    site.put_rule("app", vec![Allow { sources: Vec::new(), source_firewalls: vec!["lone".into()], ..tcp(80, 0) }])
        .await;
    site.cloud.delete("dev", ObjectType::SecurityGroup, &lone.status.id).await.unwrap();
    let id = site
        .stack
        .wait_until("lone", "has a new group", |it: &Firewall| it.status.id != lone.status.id)
        .await
        .status
        .id;
    assert!(admits(&site.look(ObjectType::SecurityGroup, &id).await.unwrap().security_group().rules, 25));
    eventually("its peers follow", async || {
        let peers: Vec<_> = site.ingress().await.into_iter().map(|rule| rule.remote_group_id).collect();
        anyhow::ensure!(peers == [&*id, &*id], "{peers:?}");
        Ok(())
    })
    .await;
}

pub async fn a_full_quota_blocks_only_what_does_not_fit_and_never_a_closing(site: &Site) {
    site.put_rule("range", vec![tcp(80, 90)]).await;
    site.stack.client.apply(rule("greedy", (0..QUOTA as u16).map(|n| tcp(1000 + 2 * n, 0)).collect())).await.unwrap();
    let message = site.rule_held_up("greedy", "not in force: TCP 10").await;
    assert!(message.to_lowercase().contains("quota"), "{message}");
    site.held_up::<Firewall>("web", "InSync", "not in force").await;
    assert!(site.stack.client.get::<Firewall>("web").await.unwrap().unwrap().is_ready());
    site.put_rule("covered", vec![tcp(82, 0)]).await;
    site.assert_ports(&[80, 85, 90, 1000], &[]).await;

    // One rule becomes two, and there is room for one.
    site.stack.client.apply(rule("range", vec![tcp(80, 84), tcp(86, 90)])).await.unwrap();
    site.rule_held_up("range", "not in force: TCP 86-90").await;
    site.assert_ports(&[80, 84], &[85, 86]).await;

    site.delete_rule("greedy").await;
    site.stack.ready::<FirewallRule>("range").await;
    site.stack.wait_for::<Firewall>("web", "InSync").await;
    site.assert_ports(&[80, 86], &[85, 1000]).await;
}

pub async fn a_missing_peer_blocks_no_other_rule(site: &Site) {
    let from_db = Allow { sources: Vec::new(), source_firewalls: vec!["db".into()], ..tcp(5432, 0) };
    site.stack.client.apply(rule("early", vec![from_db, tcp(80, 0)])).await.unwrap();
    site.rule_held_up("early", r#"Firewall "db" does not exist"#).await;
    site.put_rule("other", vec![tcp(443, 0)]).await;
    site.assert_ports(&[80, 443], &[5432]).await;

    let db = site.put_firewall("db", FirewallSpec::default()).await;
    site.stack.ready::<FirewallRule>("early").await;
    assert_eq!(site.ingress().await.iter().filter(|rule| rule.remote_group_id == db.status.id).count(), 2);

    site.stack.client.delete::<Firewall>("db", "").await.unwrap();
    site.stack.gone::<Firewall>("db").await;
    site.rule_held_up("early", r#"Firewall "db" does not exist"#).await;
    site.assert_ports(&[80, 443], &[5432]).await;
}

/// Ports that somebody else made, on a network of theirs.
pub async fn strangers<const N: usize>(site: &Site, names: [&str; N], group: &str) -> [Object; N] {
    let subnets = vec![Subnet { cidr: "198.18.9.0/24".into(), ..Subnet::default() }];
    let wanted = object("theirs", Body::Network(CloudNetwork { subnets, ..CloudNetwork::default() }));
    let mut network = site.cloud.create("dev", &wanted).await.unwrap();
    if network.network().subnets.is_empty() {
        let complete = Object { body: wanted.body, ..network.clone() };
        network = site.cloud.update("dev", &network, &complete).await.unwrap();
    }
    let mut ports = Vec::new();
    for (host, name) in (10..).zip(names) {
        let address =
            FixedIp { subnet_id: network.network().subnets[0].id.clone(), address: format!("198.18.9.{host}") };
        let port = Port {
            network_id: network.id.clone(),
            fixed_ips: vec![address],
            port_security: true,
            security_group_ids: vec![group.to_owned()],
            ..Port::default()
        };
        ports.push(site.cloud.create("dev", &object(name, Body::Port(port))).await.unwrap());
    }
    ports.try_into().unwrap()
}

pub async fn their_group(site: &Site) -> String {
    site.cloud.create("dev", &object("theirs", Body::SecurityGroup(SecurityGroup::default()))).await.unwrap().id
}

pub fn targeting(servers: &[&str], ports: &[&str]) -> FirewallSpec {
    let [servers, ports] = [servers, ports].map(|names| names.iter().map(|name| (*name).to_owned()).collect());
    FirewallSpec { targets: Some(FirewallTargets { servers, ports }), limit_egress: true, ..FirewallSpec::default() }
}

pub async fn groups_of(site: &Site, port: &Object) -> Vec<String> {
    let mut groups = site.look(ObjectType::Port, &port.id).await.unwrap().port().security_group_ids.clone();
    groups.sort();
    groups
}

pub async fn targets_gain_and_lose_the_group_and_keep_their_others(site: &Site) {
    let theirs = their_group(site).await;
    let [by_name, by_id, twin, _] = strangers(site, ["db", "other", "twin", "twin"], &theirs).await;
    site.apply_firewall("extra", targeting(&[], &["twin", "db", &by_id.id])).await;
    site.held_up::<Firewall>("extra", READY, r#"spec.targets.ports[0]: port "twin" is the name of several"#).await;
    let extra = site.stack.client.get::<Firewall>("extra").await.unwrap().unwrap().status.id;
    let (mut both, alone) = (vec![theirs.clone(), extra.clone()], vec![theirs]);
    both.sort();
    for (port, groups) in [(&by_name, &both), (&by_id, &both), (&twin, &alone)] {
        assert_eq!(groups_of(site, port).await, *groups, "{}", port.name);
    }

    assert_eq!(site.put_firewall("extra", targeting(&[], &["db"])).await.status.ports, [&*by_name.id]);
    assert_eq!(groups_of(site, &by_id).await, alone);
    let rules: Vec<SecurityRule> =
        site.look(ObjectType::SecurityGroup, &extra).await.unwrap().security_group().rules.clone();
    assert_eq!(rules, [], "it opens no egress");

    let current = site.look(ObjectType::Port, &by_name.id).await.unwrap();
    site.cloud.update("dev", &current, &Object { revision: current.revision, ..by_name.clone() }).await.unwrap();
    eventually("the group comes back", async || {
        anyhow::ensure!(groups_of(site, &by_name).await == both);
        Ok(())
    })
    .await;

    site.stack.client.delete::<Firewall>("extra", "").await.unwrap();
    site.stack.gone::<Firewall>("extra").await;
    assert_eq!(groups_of(site, &by_name).await, alone);
    assert_eq!(site.look(ObjectType::SecurityGroup, &extra).await, None);
}

pub async fn a_firewall_in_use_waits_with_its_rules_in_force(site: &Site) {
    site.put_rule("app", vec![tcp(80, 0)]).await;
    let [user] = strangers(site, ["legacy"], &site.group).await;
    assert!(!site.stack.client.delete::<Firewall>("web", "").await.unwrap().gone);
    site.held_up::<Firewall>("web", "Deleting", "in use by port legacy").await;
    site.put_rule("app", vec![tcp(81, 0)]).await;
    site.stack.terminate("firewall").await;
    site.assert_ports(&[81], &[80]).await;
    site.stack.up().await;

    site.cloud.delete("dev", ObjectType::Port, &user.id).await.unwrap();
    if site.wire.is_some() {
        site.stack.cli(&["delete", "machine", "server"]).await.ok();
    }
    site.stack.gone::<Firewall>("web").await;
    assert_eq!(site.look(ObjectType::SecurityGroup, &site.group).await, None);
    site.rule_held_up("app", r#"Firewall "web" does not exist"#).await;

    let again = site.put_firewall("web", FirewallSpec::default()).await;
    site.stack.ready::<FirewallRule>("app").await;
    assert!(admits(&site.look(ObjectType::SecurityGroup, &again.status.id).await.unwrap().security_group().rules, 81));
}
