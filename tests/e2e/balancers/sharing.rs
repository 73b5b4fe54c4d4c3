//! Balancers that share machines or an address.

use fairlead_proto::v1::{FirewallRule, MachineGroup};
use fairlead_proto::{Kind, READY};
use fairlead_tests::{eventually, repository};

use super::*;

#[tokio::test]
async fn the_shared_machines_example_works_and_its_restriction_never_lapses() {
    let stack = Stack::start().await;
    for example in ["examples/quickstart.yaml", "examples/shared-machines.yaml"] {
        stack.cli(&["apply", "--wait", "-f", repository(example).to_str().unwrap()]).await.ok();
    }
    let outsider = "{image: idle, ports: [{network: frontend, addresses: [198.18.1.200]}]}";
    stack.apply_ready(&manifest("Machine", "outsider", outsider)).await;
    let (client, outsider) = (stack.machine("client"), stack.machine("outsider"));
    let (shop, dns) = (all_healthy(&stack, "shop").await, all_healthy(&stack, "dns").await);

    assert_eq!(machines_of(&shop), machines_of(&dns));
    assert_ne!(shop.status.addresses, dns.status.addresses);
    assert_eq!(answerers(&outsider, at(&shop, 80)).await, ["web-1", "web-2"]);
    assert_eq!(name_in(&client.ask(at(&dns, 53)).await.unwrap()), "dns");
    assert_eq!(name_in(&client.get(at(&dns, 53)).await.unwrap()), "dns");

    // The neighbour opens the same port to everyone in the cloud's firewall, and then goes.
    let probe = outsider.udp(([0; 4], 0).into());
    let knock = async {
        for _ in 0..20_000 {
            probe.send_to(b"?", at(&dns, 53)).await.unwrap();
            let answer =
                tokio::time::timeout(std::time::Duration::from_millis(5), probe.recv_from(&mut [0; 64])).await.is_ok();
            assert!(!answer, "the restriction lapsed");
        }
    };
    let edit = async {
        let mut open = shop.clone();
        (open.spec.listeners[0].protocol, open.spec.listeners[0].port) = ("UDP".into(), 53);
        stack.client.apply(open).await.unwrap();
        stack.ready::<LoadBalancer>("shop").await;
        assert!(outsider.ask(at(&shop, 53)).await.unwrap().starts_with("web-"));
        stack.cli(&["delete", "lb", "shop", "--wait"]).await.ok();
        assert!(outsider.get(at(&dns, 53)).await.is_err());
    };
    tokio::select! { () = knock => panic!("the edits took too long"), () = edit => {} }
    assert_eq!(name_in(&client.ask(at(&dns, 53)).await.unwrap()), "dns");
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_full_group_spills_and_an_empty_one_goes() {
    // What OpenStack allows says nothing of the host cloud.
    let stack = Stack::builder().env("FAIRLEAD_ADDRESS_PAIRS", "20").start().await;
    let client = scene(&stack).await;
    let shared = format!("share: edge, {}", web(&[WEB_1]));
    let first = serve(&stack, "lb-0", &shared).await;
    let mut connection = Connection::open(&client, at(&first, 80)).await;

    // Dual stack: two pairs for SNAT and two for each balancer, so four fit in ten.
    stack.apply_ready(&["lb-1", "lb-2", "lb-3"].map(|name| balancer(name, &shared)).concat()).await;
    assert_eq!(machine_count(&stack).await, 3 + 2);
    let fifth = serve(&stack, "lb-4", &shared).await;
    assert_ne!(fifth.status.group, first.status.group);
    assert_eq!(machine_count(&stack).await, 3 + 4);
    for balancer in stack.client.list::<LoadBalancer>("").await.unwrap() {
        assert_eq!(name_in(&client.get(at(&balancer, 80)).await.unwrap()), "web-1");
    }

    stack.cli(&["delete", "lb", "lb-4", "--wait"]).await.ok();
    assert_eq!(stack.client.list::<MachineGroup>("").await.unwrap().len(), 1);
    assert_eq!(machine_count(&stack).await, 3 + 2);
    assert_eq!(stack.client.list::<FirewallRule>("").await.unwrap().len(), 4);
    assert_eq!(connection.answerer().await, "web-1");
    stack.assert_clean().await;
}

#[tokio::test]
async fn three_ask_at_once_for_ports_80_443_and_80_of_one_address() {
    let stack = Stack::builder().replicas(2).start().await;
    let client = scene(&stack).await;
    let asks = [("a", 80, WEB_1), ("b", 443, WEB_2), ("c", 80, WEB_1)].map(|(name, port, endpoint)| {
        let spec = format!(
            "sharedAddress: www, listeners: [{{port: {port}, targetPort: 8080}}], endpoints: [{{address: {endpoint}}}]"
        );
        stack.cli_with_input(&["apply", "--wait", "-f", "-"], balancer(name, &spec))
    });
    let [a, b, c] = <[_; 3]>::try_from(futures::future::join_all(asks).await).ok().unwrap();
    b.ok();
    let (winner, loser) = if a.code == Some(0) { ("a", c) } else { ("c", a) };
    assert!(loser.failed().contains(&format!(r#"TCP port 80 of the shared address "www" belongs to "{winner}""#)));

    let (plain, secure): (LoadBalancer, LoadBalancer) = (stack.ready(winner).await, stack.ready("b").await);
    assert_eq!(plain.status.addresses, secure.status.addresses);
    assert_eq!(name_in(&client.get(at(&plain, 80)).await.unwrap()), "web-1");

    stack.cli(&["delete", "lb", winner, "--wait"]).await.ok();
    assert_eq!(name_in(&client.get(at(&plain, 443)).await.unwrap()), "web-2");
    stack.cli(&["delete", "lb", "b", "--wait"]).await.ok();
    assert_eq!(machine_count(&stack).await, 3);
    stack.assert_clean().await;
}

#[tokio::test]
async fn an_edit_of_its_infrastructure_moves_a_shared_balancer_alone_with_its_address() {
    let stack = Stack::start().await;
    let client = scene(&stack).await;
    let shared = format!("share: edge, {}", web(&[WEB_1]));
    let (stays, before) = (serve(&stack, "stays", &shared).await, serve(&stack, "moves", &shared).await);
    let mut connection = Connection::open(&client, at(&stays, 80)).await;

    let after = serve(&stack, "moves", &format!("replicas: 1, {shared}")).await;
    assert_eq!(after.status.addresses, before.status.addresses);
    assert_eq!(after.status.machines.len(), 1);
    assert_eq!(name_in(&client.get(at(&after, 80)).await.unwrap()), "web-1");
    assert_eq!(machines_of(&stack.ready("stays").await), machines_of(&stays));

    let back = serve(&stack, "moves", &shared).await;
    assert_eq!((&back.status.group, &back.status.addresses), (&stays.status.group, &before.status.addresses));
    assert_eq!(name_in(&client.get(at(&back, 80)).await.unwrap()), "web-1");
    stack.gone::<MachineGroup>(&after.status.group).await;
    assert_eq!(connection.answerer().await, "web-1");
    stack.assert_clean().await;
}

#[tokio::test]
async fn one_frontend_cannot_use_up_its_neighbours_connections() {
    let stack = Stack::start().await;
    let client = scene(&stack).await;
    let shared = format!("share: edge, {}", web(&[WEB_1]));
    let (quiet, busy) =
        (serve(&stack, "quiet", &shared).await, serve(&stack, "busy", &format!("maxConnections: 20, {shared}")).await);

    let mut held = Vec::new();
    eventually("the busy frontend is full", async || {
        let connection = tokio::time::timeout(std::time::Duration::from_secs(1), client.connect(at(&busy, 80))).await;
        let Ok(Ok(connection)) = connection else { return Ok(()) };
        held.push(connection);
        anyhow::bail!("it has taken {}", held.len())
    })
    .await;
    assert_eq!(held.len(), 20);
    assert_eq!(answerers(&client, at(&quiet, 80)).await, ["web-1"]);
    let told = stack.wait_until("busy", "its status tells", |it: &LoadBalancer| it.is("Degraded")).await;
    assert!(told.condition(READY).unwrap().is_true());
    assert!(!stack.ready::<LoadBalancer>("quiet").await.is("Degraded"));
    stack.assert_clean().await;
}
