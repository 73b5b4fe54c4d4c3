//! Real pods behind real balancers.

use std::cell::Cell;
use std::net::SocketAddr;
use std::time::Duration;

use fairlead_proto::v1::{LoadBalancer, MachineGroup};
use fairlead_tests::kube::{KubeLab, NODE_ADDRESS};
use fairlead_tests::{Stack, eventually};
use serde_json::json;

use super::{SERVICES, address};

/// Its pods answer with their name, and go on serving for a moment when they are told to stop.
/// busybox has no UDP server, so they borrow the host's Perl.
const DEPLOYMENT: &str = r#"
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  strategy: {rollingUpdate: {maxSurge: 2, maxUnavailable: 0}}
  template:
    metadata: {labels: {app: web}}
    spec:
      terminationGracePeriodSeconds: 6
      volumes: [{name: usr, hostPath: {path: /usr}}]
      containers:
        - name: web
          image: lab/busybox:1
          command:
            - sh
            - -c
            - |
              hostname >index.html
              /usr/bin/perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(Proto => "udp", LocalPort => 8080);
                $s->send($ENV{HOSTNAME}) while $s->recv($_, 99)' &
              exec httpd -f -p 8080
          volumeMounts:
            - {name: usr, mountPath: /usr, readOnly: true}
            - {name: usr, mountPath: /lib, subPath: lib, readOnly: true}
            - {name: usr, mountPath: /lib64, subPath: lib64, readOnly: true}
          ports: [{containerPort: 8080}, {containerPort: 8080, protocol: UDP}]
          readinessProbe: {httpGet: {port: 8080}, periodSeconds: 1, timeoutSeconds: 5}
          lifecycle: {preStop: {sleep: {seconds: 5}}}
"#;

#[tokio::test]
#[ignore = "needs the Kubernetes lab"]
async fn an_exposed_deployment_loses_no_request_through_rollouts() {
    let lab = KubeLab::cluster().await;
    lab.apply(DEPLOYMENT).await;
    let stack = Stack::start().await;
    let network = json!({"cidrs": ["198.18.255.0/24"], "hostBridge": "node0", "exclude": [NODE_ADDRESS]});
    let client = json!({"image": "idle", "ports": [{"network": "nodes"}]});
    let manifest = |kind, name, spec| json!({"apiVersion": "fairlead.dev/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    stack
        .apply_ready(&json!([manifest("Network", "nodes", network), manifest("Machine", "client", client)]).to_string())
        .await;
    let _shim = lab.shim(&stack, "--cluster-id one --network nodes --default-class").await;
    lab.kubectl("rollout status deployment/web --timeout 90s").await.ok();

    let (client, mut frontends) = (stack.machine("client"), Vec::<SocketAddr>::new());
    for (name, policy) in [("cluster", "Cluster"), ("local", "Local")] {
        let policy = json!({"spec": {"externalTrafficPolicy": policy}});
        lab.kubectl(&format!("expose deployment web --type LoadBalancer --name {name} --overrides {policy}"))
            .await
            .ok();
        let frontend = (address(&lab, name).await, 8080).into();
        stack.ready::<LoadBalancer>(&format!("one.default.{name}")).await;
        assert!(eventually("TCP answers", async || Ok(client.get(frontend).await?)).await.starts_with("web-"));
        assert!(eventually("UDP answers", async || Ok(client.ask(frontend).await?)).await.starts_with("web-"));
        frontends.push(frontend);
    }

    let rolling = Cell::new(true);
    let rollouts = async {
        for step in ["rollout restart"; 5].into_iter().chain(["scale --replicas 4", "scale --replicas 3"]) {
            lab.kubectl(&format!("{step} deployment/web")).await.ok();
            lab.kubectl("rollout status deployment/web --timeout 90s").await.ok();
        }
        eventually("the old pods are gone", async || {
            anyhow::ensure!(lab.kubectl("get pods -o name").await.result()?.lines().count() == 3);
            Ok(())
        })
        .await;
        rolling.set(false);
    };
    let load = async |frontend: &SocketAddr| {
        let (mut pace, mut pods) = (tokio::time::interval(Duration::from_millis(10)), std::collections::HashSet::new());
        while rolling.get() {
            pace.tick().await;
            pods.insert(
                client.get(*frontend).await.unwrap_or_else(|error| panic!("a request to {frontend} failed: {error}")),
            );
        }
        assert!(pods.len() >= 10 && pods.iter().all(|pod| pod.starts_with("web-")), "{pods:?}");
    };
    tokio::join!(rollouts, futures::future::join_all(frontends.iter().map(load)));

    let moved = json!({"spec": {"ports": [{"port": 80, "targetPort": 8080}]}});
    lab.patch(&format!("{SERVICES}/cluster"), moved).await;
    eventually("the new port answers", async || Ok(client.get((frontends[0].ip(), 80).into()).await?)).await;
    assert_eq!(address(&lab, "cluster").await, frontends[0].ip());

    lab.patch(&format!("{SERVICES}/cluster"), json!({"spec": {"type": "ClusterIP"}})).await;
    lab.event("cluster", "DeletedLoadBalancer").await;
    let former = lab.get(&format!("{SERVICES}/cluster")).await.unwrap();
    assert_eq!((&former["metadata"]["finalizers"], &former["status"]["loadBalancer"]), (&json!(null), &json!({})));
    client.get(frontends[1]).await.unwrap();
    lab.kubectl("delete service local --timeout 45s").await.ok();
    eventually("the machines are gone", async || {
        anyhow::ensure!(stack.client.list::<MachineGroup>("").await?.is_empty());
        Ok(())
    })
    .await;
    stack.assert_clean().await;
}
