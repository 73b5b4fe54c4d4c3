//! Networks and machines on the host cloud.

use std::net::SocketAddr;

use fairlead_proto::internal::{Object, ObjectType};
use fairlead_proto::v1::{AddressPool, Allocation, Firewall, Machine, Network, Project, ProjectSpec};
use fairlead_proto::{Kind, READY};
use fairlead_tests::host_cloud::{self, HostCloud};
use fairlead_tests::{Stack, eventually};

use super::{blocked, delete_all, manifests};

const WEB: &str = "
    Network lan {cidrs: [198.18.5.0/24, 'fd00:5::/64']}
    Firewall web {allow: [{protocol: TCP, port: 8080, sources: [any]}]}
    Machine web {image: echo, firewalls: [web], ports: [{network: lan}]}
    Machine client {image: idle, ports: [{network: lan}]}";

fn echo(machine: &Machine, index: usize) -> SocketAddr {
    SocketAddr::new(machine.status.ports[0].addresses[index].parse().unwrap(), 8080)
}

fn with_id(id: &str) -> Object {
    Object { id: id.into(), ..Object::default() }
}

#[tokio::test]
async fn machines_reach_each_other_in_both_families_and_leave_nothing_behind() {
    let stack = Stack::start().await;
    stack.apply_ready(&manifests(WEB)).await;
    let web = stack.ready::<Machine>("web").await;
    for index in [0, 1] {
        let reply = eventually("web answers", async || Ok(stack.machine("client").get(echo(&web, index)).await?)).await;
        assert!(reply.starts_with("web "), "{reply}");
    }
    stack.assert_clean().await;

    delete_all(&stack, &manifests(WEB)).await;
    assert_eq!(stack.client.list::<Allocation>("").await.unwrap(), []);
    assert_eq!(stack.client.list::<AddressPool>("").await.unwrap(), []);
    assert_eq!(stack.client.list::<Firewall>("").await.unwrap(), []);
}

#[tokio::test]
async fn no_port_exists_before_its_network_and_its_firewalls() {
    let stack = Stack::start().await;
    let lines: Vec<_> = WEB.lines().collect();
    stack.apply(&manifests(lines[3])).await;
    stack.apply_ready(&manifests(lines[1])).await;
    assert_eq!(blocked::<Machine>(&stack, "web", "Missing").await, r#"spec.ports[0]: Firewall "web" does not exist"#);
    assert_eq!(stack.client.list::<Allocation>("").await.unwrap(), []);

    stack.apply(&manifests(lines[2])).await;
    stack.ready::<Machine>("web").await;
    stack.cli(&["delete", "network", "lan"]).await.ok();
    let names_it = |it: &Network| it.condition("Deleting").is_some_and(|it| it.message.contains("Machine/web"));
    stack.wait_until("lan", "waits for its machine", names_it).await;
    stack.cli(&["delete", "machine", "web"]).await.ok();
    stack.gone::<Network>("lan").await;
    stack.assert_clean().await;
}

#[tokio::test]
async fn firewalls_and_address_pairs_change_in_place_and_the_rest_is_refused() {
    let stack = Stack::start().await;
    stack.apply_ready(&manifests(WEB)).await;
    let before = stack.ready::<Machine>("web").await;
    let _open = eventually("web answers", async || Ok(stack.machine("client").get(echo(&before, 0)).await?)).await;

    // One that is missing holds up neither the removal of another nor the pairs.
    let pairs = "allowedAddressPairs: [{address: 198.18.5.200/32}]";
    stack
        .apply(&manifests(&format!("Machine web {{image: echo, firewalls: [x], ports: [{{network: lan, {pairs}}}]}}")))
        .await;
    blocked::<Machine>(&stack, "web", "Missing").await;
    let after = stack.client.get::<Machine>("web").await.unwrap().unwrap();
    assert_eq!(after.status.ports[0].allowed_addresses, ["198.18.5.200"]);
    assert_eq!((&after.status.id, &after.status.ports[0].id), (&before.status.id, &before.status.ports[0].id));
    stack.cli(&["delete", "firewall", "web", "--wait"]).await.ok();

    for (spec, complaint) in [
        ("{image: idle, ports: [{network: lan}]}", "spec.image: cannot change"),
        ("{image: echo, ports: [{network: lan}, {network: lan}]}", "spec.ports: cannot change"),
        ("{image: echo, ports: [{network: lan, addresses: [198.18.5.77]}]}", "spec.ports[0].addresses: cannot change"),
        ("{image: echo, trunk: true, ports: [{network: lan}]}", "spec.trunk: the host cloud has no trunks"),
        ("{image: echo, ports: [{network: lan, mac: '01:00:5e:00:00:01'}]}", "no unicast MAC address"),
        ("{image: echo, ports: [{network: lan, portSecurity: false, firewalls: [web]}]}", "can have no firewalls"),
        ("{image: echo, ports: []}", "needs at least one"),
    ] {
        let said =
            stack.cli_with_input(&["apply", "-f", "-"], manifests(&format!("Machine web {spec}"))).await.failed();
        assert!(said.contains(complaint), "{spec}: {said}");
    }
    stack.assert_clean().await;
}

#[tokio::test]
async fn addresses_are_fixed_drawn_from_pools_and_never_given_twice() {
    let stack = Stack::start().await;
    let yaml = manifests(
        "AddressPool tenants {ipv4: {cidr: 198.18.8.0/24, hostBits: 8}}
         AddressPool high {space: high, ipv4: {cidr: 198.18.8.128/25}}
         Network lan {pool: tenants, exclude: [198.18.8.0/29]}
         Machine fixed {image: idle, ports: [{network: lan, addresses: [198.18.8.5, 198.18.8.6]}]}
         Machine pooled {image: idle, ports: [{network: lan, pool: high}]}",
    );
    stack.apply_ready(&yaml).await;
    let addresses = async |name| stack.ready::<Machine>(name).await.status.ports[0].addresses.clone();
    assert_eq!(addresses("fixed").await, ["198.18.8.5", "198.18.8.6"]);
    assert_eq!(addresses("pooled").await, ["198.18.8.128"]);

    // Someone else's port has the name and the address that the next machine's would.
    let (cloud, lan) = (HostCloud::of(&stack), with_id(&stack.ready::<Network>("lan").await.status.id));
    let others = cloud.create("next-0", host_cloud::port(&lan, &["198.18.8.8"], None)).await;
    let more = manifests(
        "Machine next {image: idle, ports: [{network: lan}]}
         Machine twin {image: idle, ports: [{network: lan, addresses: [198.18.8.6]}]}
         Machine router {image: idle, ports: [{network: lan, addresses: [198.18.8.1]}]}
         Machine outside {image: idle, ports: [{network: lan, addresses: [198.18.9.9]}]}",
    );
    stack.apply(&more).await;
    assert_eq!(addresses("next").await, ["198.18.8.9"]);
    assert!(blocked::<Machine>(&stack, "twin", "AddressInUse").await.ends_with(r#"in use by port "fixed-0""#));
    blocked::<Machine>(&stack, "router", "AddressReserved").await;
    blocked::<Machine>(&stack, "outside", "OutsideNetwork").await;

    delete_all(&stack, &more).await;
    cloud.update(&others, others.body.clone().unwrap()).await.expect("it is still there");
    cloud.delete(ObjectType::Port, &others).await.unwrap();
    delete_all(&stack, &yaml).await;
}

#[tokio::test]
async fn a_stopped_server_is_reported_and_a_vanished_one_is_made_again() {
    let stack = Stack::start().await;
    stack.apply_ready(&manifests(WEB)).await;
    let first = stack.ready::<Machine>("web").await.status;
    stack.machine("web").power_off();
    blocked::<Machine>(&stack, "web", "Stopped").await;

    HostCloud::of(&stack).delete(ObjectType::Server, &with_id(&first.id)).await.unwrap();
    let second = stack.wait_until("web", "has a new server", |it: &Machine| it.is_ready() && it.status.id != first.id);
    assert_eq!(second.await.status.ports, first.ports);
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_project_cannot_name_anothers_network() {
    let stack = Stack::start().await;
    stack.apply_ready(&manifests(WEB)).await;
    let spec = ProjectSpec { clouds: vec!["host".into()], ..ProjectSpec::default() };
    stack.client.apply(Project::new("other", spec)).await.unwrap();
    let (other, mut thief) = (stack.client.in_project("other"), stack.ready::<Machine>("client").await);
    for (name, network) in [("by-name", "lan".to_owned()), ("by-id", thief.status.ports[0].network_id.clone())] {
        thief.spec.ports[0].network = network;
        other.apply(Machine::new(name, thief.spec.clone())).await.unwrap();
        eventually("the network is missing", async || {
            let machine = other.get::<Machine>(name).await?.unwrap();
            anyhow::ensure!(machine.condition(READY).is_some_and(|it| it.reason == "Missing"), "{machine:?}");
            Ok(())
        })
        .await;
    }
    stack.assert_clean().await;
}

#[tokio::test]
async fn replicas_that_are_killed_while_they_work_leave_no_duplicate() {
    let stack = Stack::builder().replicas(2).start().await;
    let machines = (0..12).map(|index| format!("Machine m{index} {{image: idle, ports: [{{network: lan}}]}}\n"));
    let yaml = manifests(&format!("Network lan {{cidrs: [198.18.5.0/28]}}\n{}", machines.collect::<String>()));
    stack.apply(&yaml).await;
    for process in ["lbm", "lbm-2"] {
        stack.kill(process);
        stack.start_process(process).await;
    }
    // The network has 13 addresses, so two leaked ones would show.
    stack.apply_ready(&yaml).await;
    assert_eq!(stack.client.list::<Allocation>("").await.unwrap().len(), 12);
    stack.assert_clean().await;

    stack.cli_with_input(&["delete", "-f", "-"], &yaml).await.ok();
    stack.kill("lbm");
    stack.gone::<Network>("lan").await;
    stack.up().await;
    stack.assert_clean().await;
}
