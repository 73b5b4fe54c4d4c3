//! The OpenStack lab, which all tests of a run share. Each test works in a project of its own, behind its own proxy.

mod api;
mod proxy;

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

pub use api::Api;
pub use proxy::{Fault, Proxy, Request};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Stack, StackBuilder, eventually, repository};

/// User postgres must be able to reach it. The installed packages stay there for the next run.
const FOLDER: &str = "/var/tmp/fairlead-openstack-lab";
/// Below the ports that stacks claim.
const FIRST_PORT: &str = "19000";

struct Lab {
    /// The `auth` of the admin's entry in clouds.yaml.
    admin: Value,
    /// Stops a lab that this process started, when this process ends.
    _janitor: Option<Child>,
}

/// A lab that is up already is used, and left running.
static LAB: LazyLock<Lab> = LazyLock::new(|| {
    let folder = std::env::var_os("OPENSTACK_LAB_DIR").map_or(FOLDER.into(), PathBuf::from);
    let script = repository("tests/labs/openstack/openstack-lab");
    let shell = |line: &str| {
        let mut command = Command::new("sh");
        command.args(["-c", line]).arg(&script).env("OPENSTACK_LAB_DIR", &folder).stdout(Stdio::null());
        command.env("OPENSTACK_LAB_PORT", std::env::var("OPENSTACK_LAB_PORT").as_deref().unwrap_or(FIRST_PORT));
        command
    };
    let is_up = shell(r#""$0" env 2>&1"#).status().is_ok_and(|it| it.success());
    let janitor = (!is_up).then(|| {
        let janitor = shell(r#"read -r _; "$0" down 2>&1"#).process_group(0).stdin(Stdio::piped()).spawn();
        assert!(shell(r#""$0" install && "$0" up"#).status().is_ok_and(|it| it.success()), "the lab does not start");
        janitor.expect("sh runs")
    });
    let clouds = fs::read_to_string(folder.join("state/clouds.yaml")).expect("the lab has a clouds.yaml");
    let clouds: Value = serde_saphyr::from_str(&clouds).expect("clouds.yaml is YAML");
    Lab { admin: clouds["clouds"]["lab-admin"]["auth"].clone(), _janitor: janitor }
});

/// A new OpenStack project with default quotas, and a network `private` (10.0.0.0/22) that is on no router yet.
/// The image and the flavor `tiny` and the external network `public` are everyone's.
pub struct Project {
    pub id: String,
    pub user_id: String,
    /// The user's, and the project's.
    pub name: String,
    pub password: String,
    pub auth_url: String,
    /// As the project's member, past the proxy.
    pub api: Api,
    pub admin: Api,
    /// All of Fairlead's calls to Neutron and Nova pass through it.
    pub proxy: Proxy,
    folder: TempDir,
}

impl Project {
    pub async fn new() -> Self {
        let auth = tokio::task::spawn_blocking(|| LAB.admin.clone()).await.expect("the lab starts");
        let (auth_url, admin_password) = (text(&auth["auth_url"]), text(&auth["password"]));
        let admin = Api::log_in(&auth_url, "admin", &admin_password).await;
        let (name, password) = (format!("test-{:08x}", rand::random::<u32>()), format!("{:x}", rand::random::<u128>()));
        let id = admin.create("project", json!({"name": name, "domain_id": "default"})).await;
        let user_id = admin.create("user", json!({"name": name, "domain_id": "default", "password": password})).await;
        admin.put(&admin.grant(&id, &user_id, "member").await, Value::Null).await;

        let api = Api::log_in(&auth_url, &name, &password).await;
        let network = api.create("network", json!({"name": "private"})).await;
        let subnet = json!({"name": "private", "network_id": network, "ip_version": 4, "cidr": "10.0.0.0/22"});
        api.create("subnet", subnet).await;
        let (proxy, folder) = (Proxy::start(&api).await, tempfile::tempdir().expect("a temporary folder"));
        let project = Self { id, user_id, name, password, auth_url, api, admin, proxy, folder };
        project.write_clouds(project.entry());
        project
    }

    /// Joins `private` to a new router named `router`, whose gateway is on `public`.
    pub async fn route(&self) {
        let gateway = json!({"network_id": self.api.named("networks", "public").await["id"]});
        let router = self.api.create("router", json!({"name": "router", "external_gateway_info": gateway})).await;
        let subnet = json!({"subnet_id": self.api.named("subnets", "private").await["id"]});
        self.api.put(&format!("routers/{router}/add_router_interface"), subnet).await;
    }

    /// What a request for a server with the image and the flavor `tiny` starts from.
    pub async fn tiny_server(&self) -> Value {
        let (image, flavor) = tokio::join!(self.api.named("images", "tiny"), self.api.named("flavors", "tiny"));
        json!({"name": "bare", "imageRef": image["id"], "flavorRef": flavor["id"], "config_drive": true})
    }

    /// Boots a server on the port, behind Fairlead's back. Gives its id once it is active.
    pub async fn boot(&self, server: &Value, port: &str) -> String {
        let mut server = server.clone();
        server["networks"] = json!([{"port": port}]);
        let id = self.api.create("server", server).await;
        eventually("the server is active", async || {
            let status = self.api.get(&format!("servers/{id}")).await["server"]["status"].take();
            anyhow::ensure!(status == "ACTIVE", "it is {status}");
            Ok(())
        })
        .await;
        id
    }

    /// Such as `json!({"security_group_rule": 12})`.
    pub async fn set_network_quota(&self, quota: Value) {
        self.admin.put(&format!("quotas/{}", self.id), json!({"quota": quota})).await;
    }

    /// Such as `json!({"instances": 1})`.
    pub async fn set_compute_quota(&self, quota: Value) {
        self.admin.put(&format!("os-quota-sets/{}", self.id), json!({"quota_set": quota})).await;
    }

    /// Gives the user a role in the project, or takes it away.
    pub async fn set_role(&self, role: &str, held: bool) {
        let grant = self.admin.grant(&self.id, &self.user_id, role).await;
        if held { drop(self.admin.put(&grant, Value::Null).await) } else { self.admin.delete(&grant).await }
    }

    /// The project's entry for a clouds.yaml.
    pub fn entry(&self) -> Value {
        let Self { auth_url, name, password, .. } = self;
        json!({
            "auth": {"auth_url": auth_url, "username": name, "password": password, "project_name": name},
            "region_name": "RegionOne",
            "network_endpoint_override": format!("{}/network", self.proxy.url),
            "compute_endpoint_override": format!("{}/compute", self.proxy.url),
        })
    }

    /// Has the one cloud `lab`.
    pub fn clouds_file(&self) -> PathBuf {
        self.folder().join("clouds.yaml")
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn write_clouds(&self, entry: Value) {
        let clouds = json!({"clouds": {"lab": entry}}).to_string();
        fairlead_rpc::secrets::write_private(&self.clouds_file(), clouds).expect("the folder is writable");
    }

    /// A stack that has the cloud `lab`, and notices others' changes in it within seconds.
    pub fn stack(&self) -> StackBuilder {
        Stack::builder().clouds(self.clouds_file()).env("FAIRLEAD_CLOUD_REFRESH", "3s")
    }

    /// Waits until nothing in the project carries Fairlead's mark.
    pub async fn assert_empty(&self) {
        eventually("nothing of Fairlead's is left", async || {
            let marked = self.marked().await;
            anyhow::ensure!(marked.is_empty(), "{marked:?}");
            Ok(())
        })
        .await;
    }

    /// Every object in the project that carries Fairlead's mark, as `type name`, in order.
    pub async fn marked(&self) -> Vec<String> {
        let kinds = ["networks", "ports", "security-groups", "trunks", "floatingips", "servers", "os-server-groups"];
        let mut marked = Vec::new();
        for (kind, items) in kinds.iter().zip(futures::future::join_all(kinds.map(|it| self.api.list(it))).await) {
            for item in items {
                let label = text(&item["description"]) + &text(&item["name"]);
                if label.contains("[fairlead:") || item["metadata"]["fairlead"].is_string() {
                    marked.push(format!("{kind} {}", text(&item["name"])));
                }
            }
        }
        marked.sort();
        marked
    }
}

/// Empty for null.
pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}
