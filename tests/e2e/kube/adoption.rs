//! Floating IPs, in the OpenStack lab.

use anyhow::ensure;
use fairlead_proto::Kind;
use fairlead_proto::v1::{FirewallRule, LoadBalancer, Machine};
use fairlead_tests::kube::{KubeLab, service};
use fairlead_tests::openstack::{Project, text};
use fairlead_tests::{eventually, host_cloud, repository};
use serde_json::{Value, json};

use super::{SERVICES, address, slice};
use crate::clouds::balancers::boot_on_host;

const FLAGS: &str = "--cluster-id one --network private --floating-network public \
    --default cloud=lab --default image=tiny --default flavor=tiny --default replicas=1";

#[tokio::test]
#[ignore = "needs the Kubernetes and OpenStack labs"]
async fn adoption_moves_the_floating_ip_once_the_balancer_is_ready_and_never_deletes_it() {
    let (lab, project) = tokio::join!(KubeLab::api_server(), Project::new());
    project.route().await;
    // Where the host cloud gives its machines a link to the gateway.
    let (stack, api) = (project.stack().env("FAIRLEAD_AGENT_GATEWAY", "127.0.0.1:7443").start().await, &project.api);
    let network = async |name| api.named("networks", name).await["id"].take();
    let old_port = api.create("port", json!({"network_id": network("private").await})).await;
    let id =
        api.create("floatingip", json!({"floating_network_id": network("public").await, "port_id": old_port})).await;
    let floating = async || api.get(&format!("floatingips/{id}")).await["floatingip"].take();
    let ip = text(&floating().await["floating_ip_address"]);

    let spec = json!({"loadBalancerClass": "stackit.cloud/yawol", "allocateLoadBalancerNodePorts": false});
    lab.create(SERVICES, &service("web", json!({"yawol.stackit.cloud/existingFloatingIP": ip}), spec)).await;
    let web = format!("{SERVICES}/web");
    lab.patch(&format!("{web}/status"), json!({"status": {"loadBalancer": {"ingress": [{"ip": ip}]}}})).await;
    lab.apply(slice("web", json!([{"addresses": ["10.0.2.8"]}]))).await;
    let _shim = lab.shim(&stack, FLAGS).await;
    lab.kubectl("annotate service web fairlead.dev/adopt=true").await.ok();

    eventually("the cloud has all of the new balancer", async || {
        let (machines, rules) = (stack.client.list::<Machine>("").await?, stack.client.list::<FirewallRule>("").await?);
        ensure!(machines.len() == 1 && machines[0].is_ready() && !rules.is_empty() && rules.iter().all(Kind::is_ready));
        let allowed = &machines[0].status.ports[0].allowed_addresses;
        ensure!(allowed.len() == 2, "its port may use {allowed:?}");
        Ok(())
    })
    .await;
    let (host, private) = boot_on_host(&stack, &project).await;
    stack.wait_for::<LoadBalancer>("one.default.web", "Serving").await;
    assert_eq!(floating().await["port_id"], old_port);

    project.proxy.take_calls();
    host.machine("pod", "echo", [host_cloud::port(&private, &["10.0.2.8"], None)]).await;
    assert_eq!(lab.field(&web, "/metadata/annotations/fairlead.dev~1adopted-from-port").await, old_port);
    lab.event("web", "EnsuredLoadBalancer").await;
    assert_eq!(lab.field(&web, "/status/loadBalancer/ingress/0/ipMode").await, "Proxy");
    assert_eq!(address(&lab, "web").await.to_string(), ip);
    assert_eq!(floating().await["port_id"], stack.ready::<LoadBalancer>("one.default.web").await.status.port_id);
    assert_eq!(project.proxy.take_calls().iter().filter(|call| call.is("PUT", "floatingips")).count(), 1);

    lab.kubectl("delete service web --timeout 90s").await.ok();
    assert_eq!((floating().await["port_id"].take(), api.list("floatingips").await.len()), (Value::Null, 1));
    stack.assert_clean().await;
}

#[tokio::test]
#[ignore = "needs the Kubernetes and OpenStack labs"]
async fn what_vanishes_while_the_shim_is_down_leaves_its_floating_ip() {
    let (lab, project) = tokio::join!(KubeLab::api_server(), Project::new());
    project.route().await;
    let stack = project.stack().start().await;
    lab.install_crds().await;
    let shim = lab.shim(&stack, FLAGS).await;
    lab.kubectl(&format!("apply -f {}", repository("examples/openstack.yaml").display())).await.ok();
    lab.apply(service("web", json!({}), json!({}))).await;
    lab.kubectl("wait machine/worker --for condition=Ready --timeout 90s").await.ok();
    lab.kubectl("wait lb/api --for condition=Provisioned --timeout 90s").await.ok();
    let web = stack.wait_for::<LoadBalancer>("one.default.web", "Provisioned").await;

    shim.stop().await;
    lab.patch(&format!("{SERVICES}/web"), json!({"metadata": {"finalizers": null}})).await;
    lab.kubectl("delete service/web lb/api machine/worker --wait=false").await.ok();
    let _shim = lab.shim(&stack, FLAGS).await;
    assert!(lab.event("web", "FloatingIPKept").await.contains(&web.status.addresses[0]));
    stack.gone::<LoadBalancer>("one.default.web").await;
    lab.gone("/apis/fairlead.dev/v1/loadbalancers/api").await;
    let left: Vec<_> =
        project.api.list("floatingips").await.iter().map(|it| text(&it["floating_ip_address"])).collect();
    assert_eq!(left, web.status.addresses);
    stack.assert_clean().await;
}
