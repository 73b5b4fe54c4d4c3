//! lbm's calls to other services that land after their owner has gone, as a frozen replica's do.

use fairlead_proto::Kind;
use fairlead_proto::v1::{AddressPool, Allocation, Firewall, FirewallRule, MachineGroup};
use fairlead_rpc::Client;
use fairlead_tests::eventually;

use super::*;

async fn children<K: Kind>(service: &Client) -> Vec<K> {
    let mut all = service.list::<K>("").await.unwrap();
    all.retain(|it| it.metadata().owner.starts_with("fairlead:"));
    all
}

async fn repeat<K: Kind>(service: &Client, children: Vec<K>) {
    assert!(!children.is_empty(), "there is a {}", K::KIND);
    for mut child in children {
        child.parts_mut().metadata.etag.clear();
        service.apply(child).await.unwrap();
    }
}

#[tokio::test]
async fn what_lands_after_its_owner_has_gone_is_removed() {
    let stack = Stack::start().await;
    let networks = [("front", 1), ("back", 2)]
        .map(|(name, third)| manifest("Network", name, &format!("{{cidrs: [198.18.{third}.0/24]}}")));
    let manifests = networks.concat() + &balancer("web", &web(&[WEB_1]));
    stack.cli_with_input(&["apply", "-f", "-", "--wait=Serving"], &manifests).await.ok();
    let [ipam, firewall] = ["ipam", "firewall"].map(|service| stack.direct(service).in_project("dev"));
    let (pools, allocations) = (children::<AddressPool>(&ipam).await, children::<Allocation>(&ipam).await);
    let (firewalls, rules) = (children::<Firewall>(&firewall).await, children::<FirewallRule>(&firewall).await);
    stack.cli_with_input(&["delete", "-f", "-", "--wait"], &manifests).await.ok();
    assert_eq!(stack.client.list::<MachineGroup>("").await.unwrap().len(), 0);

    stack.cli(&["pause"]).await.ok();
    repeat(&ipam, pools).await;
    repeat(&ipam, allocations).await;
    repeat(&firewall, firewalls).await;
    repeat(&firewall, rules).await;
    stack.restart("lbm").await;
    eventually("lbm resumes", async || stack.cli(&["resume"]).await.result()).await;
    eventually("all of it is gone again", async || {
        let left = children::<AddressPool>(&ipam).await.len()
            + children::<Allocation>(&ipam).await.len()
            + children::<Firewall>(&firewall).await.len()
            + children::<FirewallRule>(&firewall).await.len();
        anyhow::ensure!(left == 0, "{left} are left");
        Ok(())
    })
    .await;
    stack.assert_clean().await;
}
