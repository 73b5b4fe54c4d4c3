//! The Helm chart, on a cluster that runs real pods. Postgres and the host cloud run on its node.

use std::fs;
use std::path::Path;
use std::time::Duration;

use fairlead_tests::{Finally, Ran, binary, eventually_within, repository, run};
use tokio::process::Command;

use super::{Explain, IMAGE, binaries, build_images};

const PATIENCE: Duration = Duration::from_secs(150);

const OUTSIDE: &str = r#"
    programs=$(ls -d /usr/lib/postgresql/*/bin | tail -n 1)
    as_user='unshare --map-user=1 --map-group=1'
    $as_user $programs/initdb --no-sync --username=fairlead --pgdata=postgres
    echo 'host all all samenet trust' >postgres/pg_hba.conf
    $as_user $programs/pg_ctl --pgdata=postgres --log=postgres.log -o '-h 198.18.255.1 -k ""' start
    fairlead secrets secrets --host 198.18.255.1
    fairlead serve host --listen 198.18.255.1:7500 --secrets secrets --state host \
        --gateway 198.18.255.1:30443 >host.log 2>&1 </dev/null &
    kubectl create secret generic fairlead-secrets --from-file=secrets
    kubectl create secret generic fairlead-database --from-literal=url=postgres://fairlead@198.18.255.1/postgres"#;

const VALUES: &str = "
image: {repository: fairlead-lab/fairlead, tag: lab}
services: {hostCloud: '198.18.255.1:7500'}
gateway: {type: NodePort, nodePort: 30443}
kube:
  network: nodes
  project: {spec: {clouds: [host]}}
";

const NETWORK: &str = "
apiVersion: fairlead.dev/v1
kind: Network
metadata: {name: nodes}
spec: {cidrs: [198.18.255.0/24], hostBridge: node0, exclude: [198.18.255.1]}
";

const WORKLOAD: &str = "
apiVersion: v1
kind: Pod
metadata: {name: web, labels: {app: web}}
spec:
  containers:
    - name: web
      image: lab/busybox:1
      command: [sh, -c, 'echo hello >index.html; exec httpd -f -p 8080']
      ports: [{name: http, containerPort: 8080}]
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: LoadBalancer
  loadBalancerClass: fairlead.dev/lb
  selector: {app: web}
  ports: [{port: 80, targetPort: http}]
";

/// Reads and writes without pause until told to stop, and notes each outcome.
const CALLS: &str = r#"
    until test -e stop; do
        pool="{apiVersion: fairlead.dev/v1, kind: AddressPool, spec: {ipv4: {cidr: 10.1.0.0/24}, space: calls},
               metadata: {name: calls, labels: {call: n$((++count))}}}"
        fairlead apply -f - <<<"$pool" && fairlead get loadbalancers && fairlead get firewalls || echo FAILED
        sleep 0.1
    done >calls 2>&1 </dev/null &"#;

struct Lab<'a>(&'a Path);

impl Lab<'_> {
    fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new(repository("tests/labs/kube-lab"));
        command.args(words).current_dir(self.0).env("KUBE_LAB_DIR", self.0.join("lab"));
        command.env("PATH", format!("{}:{}", binaries().display(), std::env::var("PATH").unwrap()));
        command.env("CHART", repository("deploy/helm/fairlead")).envs([
            ("FAIRLEAD_ADDRESS", "198.18.255.1:30443"),
            ("FAIRLEAD_CA", "secrets/ca.crt"),
            ("FAIRLEAD_TOKEN_FILE", "secrets/operator.token"),
            ("FAIRLEAD_PROJECT", "default"),
        ]);
        command
    }

    async fn run(&self, script: &str, input: &str) -> Ran {
        run(&mut self.command(&["exec", "bash", "-eo", "pipefail", "-c", script]), input).await
    }

    async fn sh(&self, script: &str) -> String {
        self.run(script, "").await.ok()
    }

    async fn until(&self, script: &str) -> String {
        eventually_within(PATIENCE, script, async || self.run(script, "").await.result()).await
    }

    async fn helm(&self, release: &str, flags: &str) {
        self.sh(&format!("helm upgrade --install {release} $CHART --values values.yaml {flags}")).await;
    }

    /// Every pod is new and ready, and the old ones have gone.
    async fn settle(&self) {
        self.sh("kubectl rollout status deployment --timeout=150s").await;
        self.until("! kubectl get pods | grep Terminating").await;
    }

    /// Gives the Service's address, once its pod has answered there.
    async fn serves(&self, service: &str) -> String {
        let address =
            format!("kubectl get service {service} -o jsonpath={{.status.loadBalancer.ingress[0].ip}} | grep .");
        let address = self.until(&address).await.trim().to_owned();
        self.until(&format!("curl -sS --noproxy '*' --max-time 2 {address} | grep hello")).await;
        address
    }
}

#[tokio::test]
#[ignore = "needs Docker and the Kubernetes lab"]
async fn the_chart_serves_nodes_and_services_through_upgrades_and_leaves_their_balancers() {
    build_images().await;
    let folder = tempfile::tempdir().unwrap();
    let lab = Lab(folder.path());
    let _down = Finally::run(lab.command(&["down"]).as_std());
    let state = "kubectl get pods,services; kubectl events --types=Warning | tail; fairlead get loadbalancers -o yaml
        kubectl logs --prefix --tail=5 --max-log-requests=20 -l app.kubernetes.io/name=fairlead; tail host.log";
    let _state = Explain(lab.command(&["exec", "bash", "-c", state]));
    run(&mut lab.command(&["cluster"]), "").await.ok();
    run(Command::new("docker").args(["save", "--output=image.tar", IMAGE]).current_dir(&folder), "").await.ok();
    run(&mut lab.command(&["load", "image.tar"]), "").await.ok();
    fs::write(folder.path().join("values.yaml"), VALUES).unwrap();
    lab.sh(OUTSIDE).await;

    // Without a pod network, as when the network plugin waits for the Node's CIDR.
    lab.sh("mv lab/cni/10-lab.conflist .").await;
    lab.until("kubectl get node node | grep NotReady").await;
    let cidrs = "kube.allocateNodeCidrs=true,kube.extraArgs={--cluster-cidr=198.19.255.0/24}";
    lab.helm("fairlead", &format!("--set '{cidrs},services.replicas=1,kube.replicas=1'")).await;
    assert_eq!(lab.until("kubectl get node node -o jsonpath={.spec.podCIDR} | grep .").await, "198.19.255.0/24\n");
    // containerd notices a write, but not a move.
    lab.sh("cp 10-lab.conflist lab/cni").await;

    // Two replicas do not fit on one node's own network.
    lab.helm("fairlead", "").await;
    lab.run("kubectl apply -f -", WORKLOAD).await.ok();
    lab.settle().await;
    lab.run("fairlead apply -f - --wait", NETWORK).await.ok();
    let address = lab.serves("web").await;

    lab.sh(CALLS).await;
    let one_of_each = "for it in gateway ipam lbm firewall kube; do
        kubectl get pods -l app.kubernetes.io/component=$it -o name | sed -n 1p; done | xargs kubectl delete";
    lab.sh(one_of_each).await;
    lab.settle().await;
    let ingress = r#"--set ingressBalancer.enabled=true,ingressBalancer.selector.app=web \
        --set-json 'ingressBalancer.ports=[{"port": 80, "targetPort": "http"}]'"#;
    lab.helm("fairlead", &format!("--set podAnnotations.release=next {ingress}")).await;
    lab.settle().await;
    let calls = lab.sh("touch stop; cat calls").await;
    assert!(calls.matches("configured").count() > 5 && !calls.contains("FAILED"), "{calls}");

    assert_ne!(lab.serves("fairlead-ingress").await, address);
    assert_eq!(lab.sh("fairlead get machinegroups | wc -l").await, "2\n", "one group, under a heading");

    // The shim moves to a release of its own, and finds its balancers.
    let balancers = "fairlead get loadbalancers -o json | grep -e '\"uid\"' -e deleteTime";
    let before = lab.sh(balancers).await;
    lab.helm("fairlead", "--set podAnnotations.release=next,kube.enabled=false").await;
    lab.sh("kubectl create secret generic edge --from-file=secrets/ca.crt \
        --from-literal=token=$(fairlead token create edge --role editor)")
        .await;
    let alone =
        "services.enabled=false,kube.address=198.18.255.1:30443,kube.credentialsSecret=edge,kube.clusterId=local";
    lab.helm("edge", &format!("--set {alone}")).await;
    lab.sh("kubectl patch service web --type=json -p '[{op: replace, path: /spec/ports/0/port, value: 81}]'").await;
    let served = format!("curl -sS --noproxy '*' --max-time 2 {address}:81 | grep hello");
    lab.until(&served).await;

    lab.sh("helm uninstall edge").await;
    lab.settle().await;
    assert_eq!(lab.sh(balancers).await, before);
    lab.until("fairlead doctor").await;
    lab.sh("helm uninstall fairlead").await;
    lab.until("! kubectl get pods | grep fairlead").await;
    lab.sh(&format!("{served}; kubectl get crd loadbalancers.fairlead.dev")).await;
}

#[tokio::test]
async fn the_charts_file_of_crds_is_generated() {
    let file = repository("deploy/helm/fairlead/crds/fairlead.yaml");
    let crds = run(Command::new(binary("fairlead")).arg("crds"), "").await.ok();
    let crds = format!("# Generated by `make docs`, from the protos.\n{crds}");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(&file, &crds).unwrap();
    }
    assert!(fs::read_to_string(&file).unwrap() == crds, "{} is out of date: run `make docs`", file.display());
}
