//! Real Kubernetes from `tests/labs/kube-lab`, and shims that run against it under the chart's RBAC.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, ensure};
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::{Ports, Ran, Stack, binary, eventually, repository, run};

/// The one Node of `KubeLab::cluster`, on its bridge `node0`.
pub const NODE_ADDRESS: &str = "198.18.255.1";
const NAMESPACE: &str = "kube-system";

pub struct KubeLab {
    janitor: std::process::Child,
    scratch: TempDir,
    ports: Ports,
    server: String,
    /// Set once the lab runs.
    http: reqwest::Client,
    admin_token: String,
    tools: PathBuf,
}

impl KubeLab {
    /// etcd and the API server alone. Tests make up Nodes and EndpointSlices.
    pub async fn api_server() -> Self {
        Self::start("up", "127.0.0.1").await
    }

    /// A Node that runs pods. The calling thread moves into the cluster's sealed network, so a stack
    /// that it starts afterwards can join the bridge `node0`.
    pub async fn cluster() -> Self {
        Self::start("cluster", NODE_ADDRESS).await
    }

    async fn start(verb: &str, address: &str) -> Self {
        let scratch = tempfile::Builder::new().prefix("fairlead-kube-").tempdir().expect("a temporary folder");
        let ports = Ports::claim();
        let environment =
            [("KUBE_LAB_DIR", scratch.path().join("lab")), ("KUBE_LAB_PORT", ports.first.to_string().into())];
        // A process of its own takes the lab down, so that this happens even if the test is killed.
        let mut janitor = std::process::Command::new("sh");
        janitor
            .args(["-c", r#"read -r _; "$0" down"#])
            .arg(repository("tests/labs/kube-lab"))
            .envs(environment.clone());
        let janitor = janitor.process_group(0).stdin(Stdio::piped()).spawn().expect("sh runs");
        let server = format!("https://{address}:{}", ports.first);
        let (http, admin_token, tools) = Default::default();
        let mut lab = Self { janitor, scratch, ports, server, http, admin_token, tools };

        let script = || Command::new(repository("tests/labs/kube-lab"));
        run(script().arg(verb).envs(environment.clone()), "").await.ok();
        lab.tools = run(script().arg("tools"), "").await.ok().trim().into();
        if verb == "cluster" {
            let network =
                File::open(format!("/run/netns/kube-lab-{}", lab.ports.first)).expect("the lab has a network");
            rustix::thread::move_into_link_name_space(network.as_fd(), None).expect("root can enter it");
        }
        let tokens = fs::read_to_string(lab.file("tokens.csv")).expect("the lab has a token");
        lab.admin_token = tokens.split(',').next().unwrap_or_default().to_owned();
        let chain = fs::read(lab.file("certs/apiserver.crt")).expect("the lab has a certificate");
        let roots = reqwest::Certificate::from_pem_bundle(&chain).expect("it is PEM");
        let http = roots.into_iter().fold(reqwest::Client::builder(), |it, root| it.add_root_certificate(root));
        lab.http = http.no_proxy().build().expect("a client");
        lab.grant(&["kube.network=any", "kube.allocateNodeCidrs=true"]).await;
        lab
    }

    fn file(&self, name: &str) -> PathBuf {
        self.scratch.path().join("lab").join(name)
    }

    /// The administrator's.
    pub fn kubeconfig(&self) -> PathBuf {
        self.file("kubeconfig")
    }

    /// One of the lab's programs, as the administrator, and killed when dropped.
    pub fn tool(&self, name: &str) -> Command {
        let mut command = Command::new(self.tools.join(name));
        command.env("KUBECONFIG", self.kubeconfig()).env("KUBECACHEDIR", self.file("cache")).kill_on_drop(true);
        command
    }

    /// `arguments` are split at spaces.
    pub async fn kubectl(&self, arguments: &str) -> Ran {
        run(self.tool("kubectl").args(arguments.split_whitespace()), "").await
    }

    pub async fn try_apply(&self, manifests: impl ToString) -> Ran {
        run(self.tool("kubectl").args(["apply", "-f", "-"]), manifests.to_string()).await
    }

    pub async fn apply(&self, manifests: impl ToString) {
        self.try_apply(manifests).await.ok();
    }

    pub async fn install_crds(&self) {
        self.apply(run(Command::new(binary("fairlead")).arg("crds"), "").await.ok()).await;
        self.kubectl("wait crd --all --for condition=Established").await.ok();
    }

    /// Gives the shim's account the rights that the chart does with these values.
    pub async fn grant(&self, values: &[&str]) {
        let mut helm = self.tool("helm");
        helm.args(["template", "fairlead", "--namespace", NAMESPACE, "--show-only", "templates/kube-rbac.yaml"]);
        helm.arg(repository("deploy/helm/fairlead")).arg("--set=kube.enabled=true,services.enabled=false");
        helm.arg("--set=kube.address=unused:1,kube.credentialsSecret=unused,kube.clusterId=unused");
        let rbac = run(helm.args(values.iter().map(|value| format!("--set={value}"))), "").await.ok();
        run(self.tool("kubectl").args(["apply", "--namespace", NAMESPACE, "-f", "-"]), rbac).await.ok();
    }

    /// A call to the API server, as the administrator.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.server)).bearer_auth(&self.admin_token)
    }

    pub async fn get(&self, path: &str) -> anyhow::Result<Value> {
        Ok(self.request(Method::GET, path).send().await?.error_for_status()?.json().await?)
    }

    pub async fn create(&self, path: &str, object: &Value) -> Value {
        let reply = self.request(Method::POST, path).json(object).send().await.expect("the API server answers");
        assert!(reply.status().is_success(), "{:?}", reply.text().await);
        reply.json().await.expect("it answers in JSON")
    }

    /// A merge patch.
    pub async fn patch(&self, path: &str, patch: Value) {
        let request = self.request(Method::PATCH, path).header("content-type", "application/merge-patch+json");
        let reply = request.body(patch.to_string()).send().await.expect("the API server answers");
        assert!(reply.status().is_success(), "{:?}", reply.text().await);
    }

    /// Waits until the object at `path` has something at the JSON pointer.
    pub async fn field(&self, path: &str, pointer: &str) -> Value {
        eventually(&format!("{path} has {pointer}"), async || {
            let object = self.get(path).await?;
            object.pointer(pointer).cloned().with_context(|| format!("it is {object}"))
        })
        .await
    }

    pub async fn gone(&self, path: &str) {
        eventually(&format!("{path} is gone"), async || {
            let reply = self.request(Method::GET, path).send().await?;
            ensure!(reply.status() == 404, "it is {}", reply.text().await?);
            Ok(())
        })
        .await;
    }

    /// Waits for an event on the object with this name, and gives the messages of all with that reason.
    pub async fn event(&self, name: &str, reason: &str) -> String {
        eventually(&format!("{name} has the event {reason}"), async || {
            let events =
                self.get(&format!("/api/v1/events?fieldSelector=involvedObject.name={name},reason={reason}")).await?;
            let events = events["items"].as_array().filter(|items| !items.is_empty()).context("it has none")?;
            Ok(events.iter().filter_map(|event| event["message"].as_str()).collect::<Vec<_>>().join("\n"))
        })
        .await
    }

    /// Starts `fairlead serve kube` with the chart's account and an editor's token. `flags` are split at spaces.
    pub async fn shim(&self, stack: &Stack, flags: &str) -> Shim {
        let token = self.kubectl(&format!("create token fairlead-kube --namespace {NAMESPACE}")).await.ok();
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "shim",
            "clusters": [{"name": "lab", "cluster": {
                "server": self.server, "certificate-authority": self.file("certs/apiserver.crt"),
            }}],
            "users": [{"name": "shim", "user": {"token": token.trim()}}],
            "contexts": [{"name": "shim", "context": {"cluster": "lab", "user": "shim", "namespace": NAMESPACE}}],
        });
        let name = format!("shim-{}", rand::random::<u32>());
        let (kubeconfig, log) = (self.file(&name), self.file(&format!("{name}.out")));
        fs::write(&kubeconfig, config.to_string()).expect("the lab's folder is writable");
        let spec = fairlead_proto::v1::TokenSpec { role: "editor".into(), ..Default::default() };
        let request = fairlead_proto::v1::IssueTokenRequest { name, spec: Some(spec), replace: false };
        let issued = stack.client.call(fairlead_proto::v1::token_service::ISSUE, &request).await.expect("a token");

        let output = File::create(&log).expect("the lab's folder is writable");
        let mut command = stack.command();
        command.args(["serve", "kube"]).args(flags.split_whitespace()).env("KUBECONFIG", kubeconfig);
        command.env("FAIRLEAD_ADDRESS", stack.address("gateway")).env("FAIRLEAD_CA", stack.secrets().ca());
        command.env("FAIRLEAD_TOKEN", issued.secret).stdout(output.try_clone().expect("a file")).stderr(output);
        Shim { process: command.spawn().expect("fairlead runs"), log }
    }
}

impl Drop for KubeLab {
    fn drop(&mut self) {
        // Waiting closes its input.
        _ = self.janitor.wait();
    }
}

/// Killed when dropped.
pub struct Shim {
    pub process: Child,
    log: PathBuf,
}

impl Shim {
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub async fn says(&self, text: &str) {
        eventually(&format!("the shim logs {text:?}"), async || {
            ensure!(self.log().contains(text), "it logged {}", self.log());
            Ok(())
        })
        .await;
    }

    /// SIGTERM, on which it hands over its lease. Returns once it is gone.
    pub async fn stop(mut self) {
        let pid = self.process.id().and_then(|pid| rustix::process::Pid::from_raw(pid as i32)).expect("it runs");
        rustix::process::kill_process(pid, rustix::process::Signal::TERM).expect("it takes signals");
        assert!(self.process.wait().await.expect("it ends").success());
    }
}

impl Drop for Shim {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.log().lines().rev().take(15).for_each(|line| eprintln!("[shim, latest first] {line}"));
        }
    }
}

/// A Node object, for the API server alone.
pub fn node(name: &str, labels: Value, pod_cidrs: &[&str], addresses: &[&str]) -> Value {
    let addresses: Vec<_> = addresses.iter().map(|it| json!({"type": "InternalIP", "address": it})).collect();
    json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels},
        "spec": {"podCIDR": pod_cidrs.first(), "podCIDRs": pod_cidrs}, "status": {"addresses": addresses},
    })
}

/// A Service of Fairlead's class on TCP port 80, with `spec` laid over that.
pub fn service(name: &str, annotations: Value, spec: Value) -> Value {
    let mut service = json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": name, "annotations": annotations},
        "spec": {"type": "LoadBalancer", "loadBalancerClass": "fairlead.dev/lb", "ports": [{"port": 80}]},
    });
    spec.as_object().into_iter().flatten().for_each(|(key, value)| service["spec"][key] = value.clone());
    service
}
