//! A dev stack of a test's own.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};

use anyhow::Context;
use fairlead_proto::v1::{DiagnoseRequest, Finding, system_service};
use fairlead_proto::{Kind, READY};
use fairlead_rpc::secrets::Secrets;
use fairlead_rpc::tls::Dialer;
use fairlead_rpc::{Channel, Client};
use serde_json::Value;
use tempfile::TempDir;
use tokio::process::Command;

use crate::{Finally, PATIENCE, Ran, binary, eventually, run};

/// A block of free loopback ports that no other test takes while this value lives.
pub struct Ports {
    pub first: u16,
    _claim: TcpListener,
}

impl Ports {
    pub const COUNT: u16 = 63;

    /// The block lies below the ephemeral range, and listening on the port after it is the claim.
    pub fn claim() -> Self {
        let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok();
        let mut blocks = (0..1000).map(|_| 20_000 + (Self::COUNT + 1) * rand::random_range(0..150));
        let claim = |first| {
            let ports = Self { first, _claim: bind(first + Self::COUNT)? };
            (first..first + Self::COUNT).all(|port| bind(port).is_some()).then_some(ports)
        };
        blocks.find_map(claim).expect("some block of ports is free")
    }
}

#[derive(Default)]
pub struct StackBuilder {
    flags: Vec<OsString>,
    environment: Vec<(OsString, OsString)>,
}

impl StackBuilder {
    /// Of gateway, ipam, lbm and firewall each. Their processes are `lbm`, `lbm-2` and so on.
    pub fn replicas(mut self, count: u16) -> Self {
        self.flags.push(format!("--replicas={count}").into());
        self
    }

    pub fn clouds(mut self, file: impl AsRef<Path>) -> Self {
        self.flags.extend(["--clouds".into(), file.as_ref().into()]);
        self
    }

    /// A variable for every service, such as `FAIRLEAD_RULE_QUOTA`.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environment.push((name.into(), value.as_ref().into()));
        self
    }

    pub async fn start(self) -> Stack {
        let scratch = tempfile::Builder::new().prefix("fairlead-test-").tempdir().expect("a temporary folder");
        let folder = scratch.path().join("stack");
        let mut down = std::process::Command::new("sh");
        down.args(["-c", r#""$0" dev down --wipe && rm -rf "$1""#]).arg(binary("fairlead")).arg(scratch.path());
        let _down = Finally::run(down.env("FAIRLEAD_DEV_DIR", &folder));
        let site = Site { _down, scratch, folder, ports: Ports::claim(), environment: self.environment };
        run(site.up().args(self.flags), "").await.ok();

        let settings = fs::read(site.folder.join("stack.json")).expect("the stack has settings");
        let settings: Value = serde_json::from_slice(&settings).expect("the settings are JSON");
        let token = fs::read_to_string(site.folder.join("token")).expect("the stack has a token");
        let ca = fs::read(site.folder.join("secrets/ca.crt")).expect("the stack has a CA");
        let channel = Channel::new(&addresses(&settings, "gateway"), Dialer::trusting(ca, None).expect("a CA"));
        let client = Client::new(channel).with_token(&token).expect("a token");
        Stack { client, token, settings, site }
    }
}

/// Where a stack runs. Dropping it removes the stack, after showing its logs if the test failed.
struct Site {
    _down: Finally,
    scratch: TempDir,
    folder: PathBuf,
    ports: Ports,
    environment: Vec<(OsString, OsString)>,
}

impl Site {
    fn command(&self) -> Command {
        let mut command = Command::new(binary("fairlead"));
        for name in ["FAIRLEAD_ADDRESS", "FAIRLEAD_CA", "FAIRLEAD_TOKEN", "FAIRLEAD_PROJECT"] {
            command.env_remove(name);
        }
        command.env("FAIRLEAD_DEV_DIR", &self.folder).env("FAIRLEAD_DEV_PORT", self.ports.first.to_string());
        command.kill_on_drop(true);
        command
    }

    fn up(&self) -> Command {
        let mut command = self.command();
        command.args(["dev", "up"]).envs(self.environment.iter().cloned());
        command
    }

    fn show_logs(&self) {
        let services = fs::read_dir(self.folder.join("logs")).into_iter().flatten().flatten();
        let services = services.map(|entry| (entry.file_name().display().to_string(), entry.path()));
        let machines = fairlead_host::State::at(self.folder.join("host")).sandboxes().into_iter();
        let machines = machines.filter_map(|sandbox| Some((sandbox.boot().ok()?.name, sandbox.console())));
        for (name, file) in services.chain(machines) {
            let log = String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned();
            let lines: Vec<_> = log.lines().filter(|line| !line.contains(" LOG:  ")).collect();
            for line in &lines[lines.len().saturating_sub(10)..] {
                eprintln!("[{name}] {line}");
            }
        }
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.show_logs();
        }
    }
}

pub struct Stack {
    /// Through the gateways, as an operator whose home is the project `dev`. It repeats no call:
    /// `client.patient(PATIENCE)` does.
    pub client: Client,
    /// The client's.
    pub token: String,
    settings: Value,
    site: Site,
}

fn members(settings: &Value) -> impl Iterator<Item = &Value> {
    settings["processes"].as_array().into_iter().flatten()
}

fn addresses(settings: &Value, service: &str) -> String {
    let replicas = members(settings).filter(|member| member["service"] == service);
    replicas.filter_map(|member| member["listen"].as_str()).collect::<Vec<_>>().join(",")
}

impl Stack {
    pub async fn start() -> Self {
        Self::builder().start().await
    }

    pub fn builder() -> StackBuilder {
        StackBuilder::default()
    }

    /// The stack's `FAIRLEAD_DEV_DIR`.
    pub fn folder(&self) -> &Path {
        &self.site.folder
    }

    /// A folder for the test's own files.
    pub fn scratch(&self) -> &Path {
        self.site.scratch.path()
    }

    pub fn secrets(&self) -> Secrets {
        Secrets::at(self.folder().join("secrets"))
    }

    /// Each service keeps to a schema of its own name.
    pub fn database_url(&self) -> &str {
        self.settings["database"].as_str().expect("the settings name the database")
    }

    /// `postgres`, `host`, and each replica of the others: `gateway`, `gateway-2`, `ipam` and so on.
    pub fn processes(&self) -> Vec<&str> {
        members(&self.settings).filter_map(|member| member["name"].as_str()).collect()
    }

    fn address_of(&self, process: &str, which: &str) -> String {
        let member = members(&self.settings).find(|member| member["name"] == process);
        member.and_then(|member| member[which].as_str()).unwrap_or_else(|| panic!("no process {process}")).to_owned()
    }

    /// A process's host:port.
    pub fn address(&self, process: &str) -> String {
        self.address_of(process, "listen")
    }

    /// Where a process serves its metrics and probes.
    pub fn admin_address(&self, process: &str) -> String {
        self.address_of(process, "admin")
    }

    /// Dials one process as another service would, in no project and with no token.
    pub fn direct(&self, process: &str) -> Client {
        Client::new(Channel::new(&self.address(process), Dialer::service(&self.secrets()).expect("the secrets load")))
    }

    /// `fairlead`, pointed at this stack and killed when dropped.
    pub fn command(&self) -> Command {
        self.site.command()
    }

    pub async fn cli(&self, arguments: &[&str]) -> Ran {
        self.cli_with_input(arguments, "").await
    }

    pub async fn cli_with_input(&self, arguments: &[&str], input: impl AsRef<[u8]>) -> Ran {
        run(self.command().args(arguments), input).await
    }

    /// Applies manifests, which must be accepted.
    pub async fn apply(&self, yaml: &str) -> String {
        self.cli_with_input(&["apply", "-f", "-"], yaml).await.ok()
    }

    /// Applies manifests, and waits until all are Ready.
    pub async fn apply_ready(&self, yaml: &str) -> String {
        self.cli_with_input(&["apply", "-f", "-", "--wait"], yaml).await.ok()
    }

    /// Starts whichever processes do not run.
    pub async fn up(&self) {
        run(&mut self.site.up(), "").await.ok();
    }

    /// Starts one process if it does not run, and waits until it is ready.
    pub async fn start_process(&self, process: &str) {
        run(self.site.up().args(["--only", process]), "").await.ok();
    }

    /// Waits until the resource exists and `holds`.
    pub async fn wait_until<K: Kind>(&self, name: &str, what: &str, holds: impl Fn(&K) -> bool) -> K {
        eventually(&format!("{}/{name} {what}", K::KIND), async || {
            let resource = self.client.get::<K>(name).await?.context("it does not exist")?;
            anyhow::ensure!(holds(&resource), "its status is {:?}", resource.parts().status);
            Ok(resource)
        })
        .await
    }

    /// Waits until the condition is true of the resource's present spec.
    pub async fn wait_for<K: Kind>(&self, name: &str, condition: &str) -> K {
        self.wait_until(name, &format!("is {condition}"), |resource: &K| resource.is(condition)).await
    }

    pub async fn ready<K: Kind>(&self, name: &str) -> K {
        self.wait_for(name, READY).await
    }

    pub async fn gone<K: Kind>(&self, name: &str) {
        eventually(&format!("{}/{name} is gone", K::KIND), async || match self.client.get::<K>(name).await? {
            Some(resource) => anyhow::bail!("its status is {:?}", resource.parts().status),
            None => Ok(()),
        })
        .await;
    }

    /// What `fairlead doctor` finds now.
    pub async fn findings(&self) -> Vec<Finding> {
        let diagnosis = self.client.patient(PATIENCE).call(system_service::DIAGNOSE, &DiagnoseRequest {}).await;
        diagnosis.expect("the gateway answers").findings
    }

    /// Waits for work in flight to settle, and fails if `fairlead doctor` still finds something.
    pub async fn assert_clean(&self) {
        eventually("doctor finds nothing", async || {
            let findings = self.findings().await;
            anyhow::ensure!(findings.is_empty(), "{findings:#?}");
            Ok(())
        })
        .await;
    }
}
