//! Networks and machines in the OpenStack lab, as OpenStack's own API shows them.

use fairlead_proto::v1::{self, Machine, Network, ProjectSpec};
use fairlead_proto::{Kind, READY};
use fairlead_tests::eventually;
use fairlead_tests::openstack::{Fault, Project, text};
use serde_json::{Value, json};

use super::{blocked, delete_all, in_lab};

fn pick(item: &Value, keys: &str) -> Value {
    keys.split(' ').map(|key| (key.to_owned(), item[key].clone())).collect()
}

#[tokio::test]
#[ignore = "needs the OpenStack lab"]
async fn every_field_of_a_network_and_a_machine_reaches_openstack() {
    let project = Project::new().await;
    let (stack, api) = (project.stack().start().await, &project.api);
    let router = api.create("router", json!({"name": "router"})).await;
    let group =
        api.post("os-server-groups", json!({"server_group": {"name": "apart", "policy": "anti-affinity"}})).await;
    let key = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAABAgMEBQYHCAkKCwwNDg8QERITFBUWFxgZGhscHR4f";
    api.post("os-keypairs", json!({"keypair": {"name": "key", "public_key": key}})).await;
    let yaml = |port: &str, tags: &str| {
        in_lab(&format!(
            "Network lan {{cidrs: [10.9.0.0/24, 'fd00:9::/64'], mtu: 1400, router: router}}
             Firewall web {{allow: [{{protocol: TCP, port: 80, sources: [any]}}]}}
             AddressPool high {{ipv4: {{cidr: 10.0.3.0/24}}}}
             Machine web {{zone: nova, keyPair: key, userData: hello, metadata: {{role: web}}, tags: [{tags}], \
               serverGroup: apart, firewalls: [web], ports: [\
               {{network: lan, addresses: [10.9.0.7], nameSuffix: main, mac: FA-16-3E-00-00-07, {port}}}, \
               {{network: lan, subnet: lan-ipv6, portSecurity: false, vnicType: normal}}, \
               {{network: private, pool: high}}]}}"
        ))
    };
    let first = yaml("description: the main one, tags: [a, b], allowedAddressPairs: [{address: 10.9.0.128/25}]", "x");
    stack.apply_ready(&first).await;
    let status = stack.ready::<Machine>("web").await.status;

    assert_eq!(api.named("networks", "lan").await["mtu"], 1400);
    assert_eq!(api.list(&format!("ports?device_id={router}")).await.len(), 2);
    assert_eq!(stack.ready::<Network>("lan").await.status.subnets[0].gateway, "10.9.0.1");
    let server = project.admin.get(&format!("servers/{}", status.id)).await["server"].take();
    assert_eq!(
        pick(&server, "name key_name tags config_drive OS-EXT-SRV-ATTR:user_data server_groups"),
        json!({"name": "web", "key_name": "key", "tags": ["x"], "config_drive": "True",
            "OS-EXT-SRV-ATTR:user_data": "aGVsbG8=", "server_groups": [group["server_group"]["id"]]})
    );
    assert_eq!(server["metadata"]["role"], "web");
    let (main, mac) = (api.named("ports", "web-main").await, "fa:16:3e:00:00:07");
    let firewall = stack.ready::<v1::Firewall>("web").await.status.id;
    assert_eq!(
        pick(&main, "mac_address device_id security_groups allowed_address_pairs"),
        json!({"mac_address": mac, "device_id": status.id, "security_groups": [firewall],
            "allowed_address_pairs": [{"ip_address": "10.9.0.128/25", "mac_address": mac}]})
    );
    assert_eq!(main["tags"].as_array().unwrap().len(), 2);
    let open = pick(&api.named("ports", "web-1").await, "port_security_enabled security_groups");
    assert_eq!(open, json!({"port_security_enabled": false, "security_groups": []}));
    let addresses: Vec<_> = status.ports.iter().map(|it| it.addresses.join(" ")).collect();
    assert!(matches!(&addresses[..], [a, b, c] if a == "10.9.0.7" && b.starts_with("fd00:9::") && c == "10.0.3.0"));

    // An edit is made in place, and so is the repair of someone else's.
    stack.apply_ready(&yaml("tags: []", "y")).await;
    assert_eq!(api.named("servers", "web").await["tags"], json!(["y"]));
    api.put(&format!("ports/{}", status.ports[0].id), json!({"port": {"security_groups": [], "description": ""}}))
        .await;
    eventually("the port is as the spec says", async || {
        let port = api.named("ports", "web-main").await;
        let expected =
            json!({"id": main["id"], "tags": [], "allowed_address_pairs": [], "security_groups": [firewall]});
        anyhow::ensure!(pick(&port, "id tags allowed_address_pairs security_groups") == expected, "{port}");
        anyhow::ensure!(text(&port["description"]).starts_with("[fairlead:"), "{port}");
        Ok(())
    })
    .await;

    delete_all(&stack, &first).await;
    project.assert_empty().await;
}

#[tokio::test]
#[ignore = "needs the OpenStack lab"]
async fn all_six_trunk_combinations_are_right_and_go_in_order_whatever_broke() {
    let project = Project::new().await;
    let (stack, api) = (project.stack().start().await, &project.api);
    let private = api.named("networks", "private").await["id"].take();
    let others = api.create("port", json!({"name": "yes-0", "network_id": private})).await;
    let yaml = |vlans: &[u32]| {
        let subports: Vec<_> = vlans.iter().map(|vlan| format!("{{network: private, vlan: {vlan}}}")).collect();
        let ports = "{network: private}, {network: private, trunk: false}, {network: private, trunk: true";
        in_lab(&format!(
            "Machine yes {{trunk: true, ports: [{ports}, tags: [t], subports: [{}]}}]}}
             Machine not {{trunk: false, ports: [{ports}}}]}}",
            subports.join(", ")
        ))
        .replace("name: yes", "name: 'yes'")
    };
    stack.apply_ready(&yaml(&[100, 200])).await;
    let mut trunks: Vec<_> = api.list("trunks").await.iter().map(|it| text(&it["name"])).collect();
    trunks.sort();
    assert_eq!(trunks, ["not-2", "yes-0", "yes-2"]);

    stack.apply_ready(&yaml(&[200, 300])).await;
    let (status, trunk) = (stack.ready::<Machine>("yes").await.status, api.named("trunks", "yes-2").await);
    let parent = &status.ports[2];
    assert_eq!(pick(&trunk, "id port_id tags"), json!({"id": parent.trunk_id, "port_id": parent.id, "tags": ["t"]}));
    let subports = trunk["sub_ports"].as_array().unwrap().iter();
    let mut subports: Vec<_> =
        subports.map(|it| (it["segmentation_id"].as_u64().unwrap(), text(&it["port_id"]))).collect();
    subports.sort();
    assert_eq!(subports, [(200, parent.subports[0].id.clone()), (300, parent.subports[1].id.clone())]);
    assert_eq!(api.list("ports?name=yes-2-100").await, [Value::Null; 0]);
    assert_ne!(status.ports[0].id, others);

    project.admin.post(&format!("servers/{}/action", status.id), json!({"os-resetState": {"state": "error"}})).await;
    blocked::<Machine>(&stack, "yes", "Failed").await;
    api.delete(&format!("ports/{}", status.ports[1].id)).await;
    blocked::<Machine>(&stack, "yes", "PortGone").await;
    let not = stack.ready::<Machine>("not").await.status;
    api.delete(&format!("servers/{}/os-interface/{}", not.id, not.ports[1].id)).await;
    assert!(blocked::<Machine>(&stack, "not", "PortGone").await.contains("detached"));

    delete_all(&stack, &yaml(&[])).await;
    project.assert_empty().await;
    assert_eq!(api.named("ports", "yes-0").await["id"], others);
}

#[tokio::test]
#[ignore = "needs the OpenStack lab"]
async fn refusals_become_conditions_that_say_what_to_do_and_nothing_piles_up() {
    let project = Project::new().await;
    let (api, admin, shared) = (&project.api, &project.admin, &project.name);
    let no_trunks = json!({"extensions": [{"alias": "router"}]});
    project.proxy.break_calls(move |it| it.is("GET", "extensions").then(|| Fault::Answer(200, no_trunks.clone())));
    let stack = project.stack().start().await;

    stack.apply(&in_lab("Machine trunked {trunk: true, ports: [{network: private}]}")).await;
    assert_eq!(blocked::<Machine>(&stack, "trunked", "Unsupported").await, r#"cloud "lab" has no trunks"#);
    assert_eq!(project.marked().await, [""; 0]);

    let flavor = admin.create("flavor", json!({"name": shared, "vcpus": 1, "ram": 128, "disk": 1_000_000_000})).await;
    let network = admin.create("network", json!({"name": shared})).await;
    admin.create("subnet", json!({"network_id": network, "ip_version": 4, "cidr": "10.8.0.0/24"})).await;
    let share = json!({"object_type": "network", "object_id": network, "action": "access_as_shared", "target_tenant": project.id});
    admin.post("rbac-policies", json!({"rbac_policy": share})).await;
    let yaml = in_lab(&format!(
        "Machine huge {{image: tiny, flavor: '{flavor}', ports: [{{network: private}}]}}
         Machine unseen {{image: unseen, flavor: tiny, ports: [{{network: private}}]}}
         Machine guest {{ports: [{{network: {shared}, allowedAddressPairs: [{{address: 10.8.0.9}}]}}]}}"
    ));
    stack.apply(&yaml).await;
    assert!(blocked::<Machine>(&stack, "guest", "Forbidden").await.contains("only a network's owner may"));
    assert_eq!(blocked::<Machine>(&stack, "unseen", "Missing").await, r#"the cloud has no image "unseen""#);
    let huge = stack.wait_until("huge", "has failed twice", |it: &Machine| it.status.failed_boots >= 2).await;
    assert!(huge.condition(READY).is_some_and(|it| !it.is_true()));
    assert_eq!(api.list("ports?name=huge-0").await.len(), 1);
    assert!(api.list("servers").await.len() <= 1);
    delete_all(&stack, &yaml).await;

    project.set_compute_quota(json!({"instances": 0})).await;
    project.set_network_quota(json!({"network": 1})).await;
    let yaml = in_lab("Machine more {ports: [{network: private}]}\nNetwork more {cidrs: [10.7.0.0/24]}");
    stack.apply(&yaml).await;
    assert!(blocked::<Machine>(&stack, "more", "OverQuota").await.ends_with("raise the project's quota"));
    assert!(blocked::<Network>(&stack, "more", "OverQuota").await.ends_with("raise the project's quota"));
    project.set_compute_quota(json!({"instances": 1})).await;
    stack.ready::<Machine>("more").await;

    stack.cli(&["delete", "machine", "trunked", "--wait"]).await.ok();
    delete_all(&stack, &yaml).await;
    eventually("nothing is left", async || {
        let marked = project.marked().await;
        anyhow::ensure!(marked.is_empty(), "{marked:?}");
        Ok(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the OpenStack lab"]
async fn projects_that_share_a_cloud_cannot_name_each_others_objects() {
    let project = Project::new().await;
    let stack = project.stack().start().await;
    stack.apply_ready(&in_lab("Network lan {cidrs: [10.9.0.0/24]}")).await;
    let spec = ProjectSpec { clouds: vec!["lab".into()], ..ProjectSpec::default() };
    stack.client.apply(v1::Project::new("other", spec)).await.unwrap();
    let other = stack.client.in_project("other");
    for (name, network) in [("by-name", "lan".to_owned()), ("by-id", stack.ready::<Network>("lan").await.status.id)] {
        let ports = vec![v1::PortSpec { network, port_security: Some(false), ..v1::PortSpec::default() }];
        let spec = v1::MachineSpec { image: "tiny".into(), flavor: "tiny".into(), ports, ..v1::MachineSpec::default() };
        other.apply(Machine::new(name, spec)).await.unwrap();
        eventually("the network is missing", async || {
            let machine = other.get::<Machine>(name).await?.unwrap();
            anyhow::ensure!(machine.condition(READY).is_some_and(|it| it.reason == "Missing"), "{machine:?}");
            Ok(())
        })
        .await;
    }
    assert_eq!(project.marked().await, ["networks lan"]);
    stack.assert_clean().await;
}
