//! Balancers in the OpenStack lab, as OpenStack's own API shows them.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::net::SocketAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use fairlead_cloud::{Cloud, ObjectExt, OpenStack};
use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{FixedIp, ObjectType, Port, SecurityRule, Server};
use fairlead_proto::v1::{LoadBalancer, Machine};
use fairlead_proto::{Kind, READY};
use fairlead_tests::host_cloud::{self, HostCloud};
use fairlead_tests::openstack::{Project, text};
use fairlead_tests::{PATIENCE, Stack, eventually, eventually_within, repository};
use serde_json::{Value, json};

use super::{delete_all, in_lab};

const PROVISIONED: &str = "Provisioned";

#[tokio::test]
#[ignore = "needs the OpenStack lab"]
async fn the_example_does_what_its_comment_says() {
    let project = Project::new().await;
    project.route().await;
    let (stack, api) = (project.stack().start().await, &project.api);
    let yaml = fs::read_to_string(repository("examples/openstack.yaml")).unwrap();
    stack.apply(&yaml).await;
    let worker = stack.ready::<Machine>("worker").await.status;
    let balancer = stack.wait_for::<LoadBalancer>("api", PROVISIONED).await.status;

    assert_eq!(api.list("trunks").await.len(), 2);
    for index in [0, 2] {
        assert_eq!(api.named("trunks", &format!("worker-{index}")).await["port_id"], worker.ports[index].id);
    }
    let plain = api.named("ports", "worker-1").await;
    assert!(text(&plain["description"]).starts_with("plain port [fairlead:"), "{plain}");
    assert_eq!(plain["device_id"], worker.id);

    let floating = api.list("floatingips").await;
    assert_eq!(floating.len(), 1);
    assert_eq!(json!([floating[0]["floating_ip_address"]]), json!(balancer.addresses));
    assert_eq!(floating[0]["port_id"], balancer.port_id);
    let group = &api.list("os-server-groups").await[0];
    assert_eq!(
        (text(&group["policy"]).as_str(), group["members"].as_array().unwrap().len()),
        ("soft-anti-affinity", 2)
    );
    for machine in &balancer.machines {
        assert_eq!(text(&api.named("servers", &machine.name).await["config_drive"]), "True");
        let port = api.named("ports", &format!("{}-0", machine.name)).await;
        assert!(port["allowed_address_pairs"].to_string().contains(&balancer.frontend_addresses[0]), "{port}");
        assert_eq!(port["security_groups"].as_array().unwrap().len(), 1);
    }
    stack.assert_clean().await;

    delete_all(&stack, &yaml).await;
    project.assert_empty().await;
}

#[tokio::test]
#[ignore = "needs the OpenStack lab"]
async fn floating_ips_are_made_brought_kept_and_never_pile_up() {
    let project = Project::new().await;
    let (stack, api) = (project.stack().start().await, &project.api);
    let yaml = |floating: &str| {
        let rest = "replicas: 1, serverGroupPolicy: none, listeners: [{port: 80}]";
        in_lab(&format!("LoadBalancer api {{{rest}, defaultNetwork: {{network: private, {floating}}}}}"))
    };
    let floating_ips = async || {
        let read = |it: &Value| (text(&it["floating_ip_address"]), text(&it["port_id"]));
        api.list("floatingips").await.iter().map(read).collect::<BTreeSet<_>>()
    };
    let provision = async |floating: &str| {
        stack.apply(&yaml(floating)).await;
        stack.wait_for::<LoadBalancer>("api", PROVISIONED).await.status
    };

    // With no router, binding fails. Each edit brings another try.
    stack.apply(&yaml("floatingNetwork: public")).await;
    let (mut tries, mut edits) = (0, 0);
    eventually_within(PATIENCE * 2, "binding has failed 20 times", async || {
        let balancer = stack.client.get::<LoadBalancer>("api").await?.unwrap();
        edits += 1;
        stack.client.apply(balancer.labelled("edit", edits.to_string())).await?;
        tries += project.proxy.take_calls().iter().filter(|it| it.is("POST", "floatingips")).count();
        anyhow::ensure!(tries >= 20, "{tries} tries");
        Ok(())
    })
    .await;
    let says_why = |it: &LoadBalancer| it.condition(PROVISIONED).is_some_and(|it| it.reason == "NoRoute");
    stack.wait_until("api", "says that there is no route", says_why).await;
    assert!(floating_ips().await.len() <= 1);

    project.route().await;
    let made = provision("floatingNetwork: public").await;
    let port = made.port_id.clone();
    assert_eq!(floating_ips().await, [(made.addresses[0].clone(), port.clone())].into());
    assert_eq!(provision("").await.addresses, made.frontend_addresses);
    assert_eq!(floating_ips().await, [].into());

    let public = json!({"floating_network_id": api.named("networks", "public").await["id"]});
    let brought =
        text(&api.post("floatingips", json!({"floatingip": public})).await["floatingip"]["floating_ip_address"]);
    assert_eq!(provision(&format!("floatingIp: {brought}")).await.addresses, [&*brought]);
    assert_eq!(floating_ips().await, [(brought.clone(), port)].into());

    let kept = provision("floatingNetwork: public, keepFloatingIp: true").await.addresses.remove(0);
    delete_all(&stack, &yaml("")).await;
    assert_eq!(floating_ips().await, [(brought, String::new()), (kept, String::new())].into());
    assert_eq!(project.marked().await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs the OpenStack lab"]
async fn fifty_shared_balancers_fit_the_default_quotas() {
    let project = Project::new().await;
    // Nova's default is 10 instances, and Neutron's ten address pairs a port call for six pairs of machines.
    project.set_compute_quota(json!({"instances": 12})).await;
    let stack = project.stack().env("FAIRLEAD_CLOUD_REFRESH", "30s").start().await;
    let balancer = |index| {
        let rest = "share: all, defaultNetwork: {network: private}, endpoints: [{address: 10.0.3.1}]";
        format!("LoadBalancer lb-{index} {{{rest}, listeners: [{{port: {}, targetPort: 80}}]}}\n", 1000 + 2 * index)
    };
    stack.apply(&in_lab(&(0..50).map(balancer).collect::<String>())).await;
    eventually_within(PATIENCE * 5, "all are provisioned", async || {
        let balancers = stack.client.list::<LoadBalancer>("").await?;
        balancers.iter().try_for_each(|it| it.is(PROVISIONED).then_some(()).ok_or(anyhow::anyhow!("{it:?}")))
    })
    .await;
    let quota = project.admin.get(&format!("quotas/{}/details", project.id)).await["quota"].take();
    for (resource, limit) in [("security_group", 10), ("security_group_rule", 100)] {
        println!("{resource}: {}", quota[resource]);
        assert_eq!(quota[resource]["limit"], limit);
    }
    stack.assert_clean().await;
}

/// Builds in the host cloud what Neutron and Nova hold: the same groups, rules, ports, pairs and user data.
pub async fn boot_on_host(stack: &Stack, project: &Project) -> (HostCloud, fairlead_proto::internal::Object) {
    let (host, openstack) = (HostCloud::of(stack), OpenStack::from_file(&project.clouds_file(), "lab").unwrap());
    let ours = async |kind| {
        let mut objects = openstack.list(kind, 0).await.unwrap().unwrap().objects;
        objects.retain(|it| it.mark.is_some());
        objects
    };
    let network = host.create("private", host_cloud::network(&["10.0.0.0/22"], "")).await;
    let mut ids = HashMap::from([(String::new(), String::new())]);
    for group in ours(ObjectType::SecurityGroup).await {
        let twin = host.group(&group.name).await;
        let defaults: Vec<_> = twin.security_group().rules.iter().map(|it| it.id.clone()).collect();
        host.remove_rules(&twin, &defaults).await;
        ids.insert(group.id.clone(), twin.id.clone());
        let copy = |it: &SecurityRule| SecurityRule { remote_group_id: ids[&it.remote_group_id].clone(), ..it.clone() };
        host.add_rules(&twin, group.security_group().rules.iter().map(copy).collect()).await.unwrap();
    }
    let ports = ours(ObjectType::Port).await;
    for server in ours(ObjectType::Server).await {
        let port = ports.iter().map(ObjectExt::port).find(|it| it.device_id == server.id).unwrap().clone();
        let twin = Port {
            network_id: network.id.clone(),
            fixed_ips: port.fixed_ips.into_iter().map(|it| FixedIp { subnet_id: String::new(), ..it }).collect(),
            security_group_ids: port.security_group_ids.iter().map(|id| ids[id].clone()).collect(),
            device_id: String::new(),
            ..port
        };
        let port_ids = vec![host.create(&server.name, Body::Port(twin)).await.id];
        let held = project.admin.get(&format!("servers/{}", server.id)).await;
        let user_data = BASE64_STANDARD.decode(text(&held["server"]["OS-EXT-SRV-ATTR:user_data"])).unwrap();
        let twin =
            Server { image: "agent".into(), user_data: user_data.try_into().unwrap(), port_ids, ..Server::default() };
        host.create(&server.name, Body::Server(twin)).await;
    }
    (host, network)
}

#[tokio::test]
#[ignore = "needs the OpenStack lab"]
async fn agents_started_from_novas_user_data_balance_behind_neutrons_rules() {
    let project = Project::new().await;
    // Where the host cloud gives its machines a link to the gateway.
    let stack = project.stack().env("FAIRLEAD_AGENT_GATEWAY", "127.0.0.1:7443").start().await;
    let yaml = in_lab(
        "LoadBalancer web {defaultNetwork: {network: private, addresses: [10.0.2.80]}, sourceRanges: [10.0.2.1/32], \
           listeners: [{port: 80, targetPort: 8080}], endpoints: [{address: 10.0.2.8}]}",
    );
    stack.apply(&yaml).await;
    stack.wait_for::<LoadBalancer>("web", PROVISIONED).await;
    let (host, network) = boot_on_host(&stack, &project).await;
    for (name, image, address) in
        [("echo", "echo", "10.0.2.8"), ("client", "idle", "10.0.2.1"), ("stranger", "idle", "10.0.2.2")]
    {
        host.machine(name, image, [host_cloud::port(&network, &[address], None)]).await;
    }

    let frontend: SocketAddr = "10.0.2.80:80".parse().unwrap();
    let status = stack.wait_for::<LoadBalancer>("web", READY).await.status;
    let served =
        async || eventually("the balancer answers", async || Ok(stack.machine("client").get(frontend).await?)).await;
    let reply = served().await;
    assert!(status.source_addresses.iter().any(|it| reply.trim() == format!("echo {it}")), "{reply}");
    assert!(stack.machine("stranger").get(frontend).await.is_err());

    let active = status.machines.iter().find(|it| it.active == Some(true)).unwrap();
    stack.machine(&active.name).power_off();
    assert_eq!(served().await, reply);
    stack.assert_clean().await;
}
