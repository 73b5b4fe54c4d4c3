//! The suite with real packets, and what needs no particular cloud.

use std::net::{IpAddr, SocketAddr};

use fairlead_cloud::{Cloud, HostCloud, ObjectExt};
use fairlead_proto::internal::ObjectType;
use fairlead_proto::v1::{Allow, Firewall, FirewallRule, FirewallSpec};
use fairlead_proto::{Code, Kind, READY};
use fairlead_tests::{PATIENCE, Stack, eventually, manifest};
use futures::future::try_join_all;

use super::site::{CLIENTS, Site, admits, cloud_rule, rule, tcp};
use super::suite::{cases, targeting};

cases!(Site::host());

async fn without_machines(stack: Stack) -> Site {
    let cloud = std::sync::Arc::new(HostCloud(stack.direct("host")));
    Site::new(stack, cloud, "host").await
}

#[tokio::test]
async fn rules_tell_members_families_protocols_and_directions_apart() {
    let site = Site::host().await;
    let stack = &site.stack;
    let manifests = [
        manifest(
            "Firewall",
            "app",
            "{limitEgress: true, allow: [{protocol: 17, port: 8080, destinationFirewalls: [web]}]}",
        ),
        manifest("Machine", "app", "{image: idle, firewalls: [app], ports: [{network: net}]}"),
        manifest("FirewallRule", "from-app", "{firewall: web, allow: [{protocol: any, sourceFirewalls: [app]}]}"),
        manifest(
            "FirewallRule",
            "v6",
            "{firewall: web, allow: [{protocol: TCP, port: 8080, sources: [any], family: IPv6}]}",
        ),
    ];
    stack.apply_ready(&manifests.concat()).await;
    let [v4, v6]: [IpAddr; 2] = site.addresses("server").await.try_into().unwrap();
    let (v4, v6) = (SocketAddr::new(v4, 8080), SocketAddr::new(v6, 8080));
    let (app, client) = (stack.machine("app"), stack.machine("client"));
    for (what, address) in [("IPv4", v4), ("IPv6", v6)] {
        eventually(&format!("a member is answered over {what}"), async || Ok(app.ask(address).await?)).await;
    }
    eventually("anyone is answered over IPv6", async || Ok(client.get(v6).await?)).await;
    let (egress, family, stranger) = tokio::join!(app.get(v4), client.get(v4), client.ask(v6));
    assert!(egress.is_err() && family.is_err() && stranger.is_err(), "{egress:?} {family:?} {stranger:?}");

    let check =
        async |words: String| stack.cli(&format!("firewall check {words}").split(' ').collect::<Vec<_>>()).await;
    let (member, stranger) = (site.addresses("app").await[0], site.addresses("client").await[0]);
    assert!(check(format!("web --from {member} --protocol 47")).await.ok().contains("FirewallRule/from-app"));
    assert_eq!(check(format!("web --from {stranger} --protocol 47")).await.code, Some(1));
    assert!(check(format!("app --to {} --protocol udp --port 8080", v6.ip())).await.ok().contains("members of web"));
    assert_eq!(check(format!("app --to {} --port 8080", v6.ip())).await.code, Some(1));

    site.apply_firewall("extra", targeting(&["server"], &[])).await;
    site.held_up::<Firewall>("extra", READY, "name the Firewall in its Machine").await;
    stack.assert_clean().await;
}

#[tokio::test]
async fn check_and_dry_run_name_rules_and_owners() {
    let site = without_machines(Stack::start().await).await;
    site.put_rule("shop", vec![tcp(80, 0)]).await;
    let check =
        async |port| site.stack.cli(&["firewall", "check", "web", "--from", "198.18.7.9", "--port", port]).await;
    assert_eq!(
        check("80").await.ok(),
        "TCP 80 from 198.18.7.9 is allowed\n\
         RULE                        RESOURCE            FIELD           OWNER   DESCRIPTION\n\
         TCP 80 from 198.18.7.0/24   FirewallRule/shop   spec.allow[0]   shop\n"
    );

    let blog = manifest(
        "FirewallRule",
        "blog",
        &format!("{{firewall: web, allow: [{{protocol: tcp, port: 81, sources: [{CLIENTS}]}}]}}"),
    );
    let told = site.stack.cli_with_input(&["apply", "-f", "-", "--dry-run"], blog).await.ok();
    assert!(told.contains("would add TCP 80-81 from 198.18.7.0/24"), "{told}");
    assert!(told.contains("would remove TCP 80 from 198.18.7.0/24"), "{told}");
    let blocked = check("81").await;
    assert_eq!((blocked.code, &*blocked.stdout), (Some(1), "TCP 81 from 198.18.7.9 is blocked: no rule allows it\n"));

    // While paused, nothing repairs drift, so both `check` and `doctor` get to see it.
    site.pause(true).await;
    site.cloud.add_rules("dev", &site.group, &[cloud_rule(81)]).await.unwrap();
    let findings = site.stack.findings().await;
    let drift = findings.iter().find(|it| it.subject == "Firewall/dev/web").unwrap();
    assert!(drift.problem.contains("(TCP 81 from 198.18.7.0/24) admits what nobody asks for"), "{drift:?}");
    assert!(check("81").await.stdout.contains("but the cloud still admits it"));
    site.pause(false).await;
    site.await_ports(&[80], &[81]).await;
    site.stack.assert_clean().await;
}

#[tokio::test]
async fn users_cannot_add_to_a_firewall_that_a_service_owns() {
    let stack = Stack::start().await;
    stack.client.apply(rule("planted", vec![tcp(22, 0)])).await.unwrap();
    let lbm = stack.direct("firewall").in_project("dev");
    let spec = FirewallSpec { cloud: "host".into(), ..FirewallSpec::default() };
    lbm.apply(Firewall::new("web", spec).owned_by("fairlead:lbm")).await.unwrap();
    lbm.apply(rule("own", vec![tcp(80, 0)]).owned_by("fairlead:lbm")).await.unwrap();
    stack.ready::<FirewallRule>("own").await;

    let refusal = stack.client.apply(rule("late", vec![tcp(22, 0)])).await.unwrap_err();
    assert_eq!((refusal.code, &*refusal.field), (Code::PermissionDenied, "spec.firewall"));
    let forbidden = |it: &FirewallRule| it.condition(READY).is_some_and(|ready| ready.reason == "Forbidden");
    stack.wait_until("planted", "is refused", forbidden).await;
    let id = stack.ready::<Firewall>("web").await.status.id;
    let group = HostCloud(stack.direct("host")).get("dev", ObjectType::SecurityGroup, &id).await.unwrap().unwrap();
    assert!(admits(&group.security_group().rules, 80) && !admits(&group.security_group().rules, 22));
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_rule_is_ready_and_gone_only_once_the_cloud_agrees() {
    let site = without_machines(Stack::start().await).await;
    site.put_rule("edited", vec![tcp(80, 0)]).await;
    site.put_rule("deleted", vec![tcp(22, 0)]).await;
    site.put_rule("bystander", vec![tcp(443, 0)]).await;
    let bystander = site.stack.client.get::<FirewallRule>("bystander").await.unwrap();

    site.stack.kill("host");
    site.stack.client.apply(rule("edited", vec![tcp(81, 0)])).await.unwrap();
    site.stack.client.delete::<FirewallRule>("deleted", "deleted").await.unwrap();
    site.rule_held_up("edited", "Unavailable").await;
    assert!(site.stack.client.get::<FirewallRule>("deleted").await.unwrap().is_some());

    site.stack.up().await;
    site.stack.ready::<FirewallRule>("edited").await;
    site.stack.gone::<FirewallRule>("deleted").await;
    site.assert_ports(&[81, 443], &[22, 80]).await;
    assert_eq!(site.stack.client.get("bystander").await.unwrap(), bystander, "its status was never written");
    site.stack.assert_clean().await;
}

#[tokio::test]
async fn many_owners_write_through_two_replicas_while_one_dies() {
    let site = without_machines(Stack::builder().replicas(2).start().await).await;
    let client = site.stack.client.patient(PATIENCE);
    let ports: Vec<u16> = (1000..1400).step_by(2).collect();
    for (half, victim) in ports.chunks(100).zip(["firewall", "firewall-2"]) {
        try_join_all(half.iter().map(|port| client.apply(rule(&format!("r{port}"), vec![tcp(*port, 0)]))))
            .await
            .unwrap();
        site.stack.restart(victim).await;
    }
    eventually("all are Ready", async || {
        anyhow::ensure!(
            client.list::<FirewallRule>("").await?.iter().filter(|it| it.is_ready()).count() == ports.len()
        );
        Ok(())
    })
    .await;
    site.await_ports(&ports, &[1001]).await;
    assert_eq!(site.ingress().await.len(), ports.len());
    site.stack.assert_clean().await;
}

#[tokio::test]
async fn no_packet_is_lost_while_its_rule_is_merged_and_split() {
    let site = Site::host().await;
    let udp = |port, end_port| vec![Allow { protocol: "UDP".into(), ..tcp(port, end_port) }];
    site.put_rule("echo", udp(8080, 0)).await;
    let wire = site.wire.as_ref().unwrap();
    let echo = SocketAddr::new(wire.server_address, 8080);
    eventually("the server answers", async || Ok(wire.client.ask(echo).await?)).await;
    let edits = async {
        for last in 8081..8100 {
            site.put_rule("neighbour", udp(8081, last)).await;
        }
        site.delete_rule("neighbour").await;
    };
    // Each datagram is a new flow, and none is sent again.
    let traffic = async {
        loop {
            wire.client.ask(echo).await.expect("a datagram was dropped");
        }
    };
    tokio::select! { () = edits => {}, () = traffic => {} }
    site.stack.assert_clean().await;
}
