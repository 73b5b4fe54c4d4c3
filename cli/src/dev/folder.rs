//! Where a dev stack keeps its state, and which processes it is made of.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use fairlead_host::{Daemon, State};
use fairlead_rpc::secrets::{Secrets, write_private};
use fairlead_rpc::tls::Dialer;
use fairlead_rpc::{Channel, Client};
use serde::{Deserialize, Serialize};

use crate::connection::Endpoint;

pub const MAX_REPLICAS: u16 = 4;
pub const POSTGRES: &str = "postgres";
pub const HOST: &str = "host";
pub const SERVICES: [&str; 5] = ["gateway", "ipam", "lbm", "firewall", HOST];
/// One for each service, one for each service's metrics, and Postgres's.
pub const PORTS_PER_REPLICA: u16 = 11;
const SETTINGS: &str = "stack.json";
/// All that a stack puts in its folder, and so all that a wipe removes. The settings go last.
const ENTRIES: [&str; 7] = [HOST, POSTGRES, "logs", "run", "secrets", "token", SETTINGS];

pub struct Folder(PathBuf);

/// What `dev up` was told, kept so that a later one starts the same stack.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct Settings {
    pub port: u16,
    pub replicas: u16,
    pub clouds: Option<PathBuf>,
    /// For the test harness and the curious. Follows from the above.
    pub processes: Vec<Member>,
    pub database: String,
}

/// One process of the stack.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct Member {
    /// The service's, with `-2` and so on for further replicas.
    pub name: String,
    pub service: String,
    pub listen: SocketAddr,
    pub admin: Option<SocketAddr>,
}

impl Member {
    /// Postgres comes first.
    pub fn all(port: u16, replicas: u16) -> Vec<Self> {
        let at = |offset| SocketAddr::from((Ipv4Addr::LOCALHOST, port + offset));
        let mut members = vec![Self { name: POSTGRES.into(), service: POSTGRES.into(), listen: at(10), admin: None }];
        for replica in 0..replicas {
            let services = (replica * PORTS_PER_REPLICA..).zip(SERVICES);
            members.extend(services.filter(|&(_, service)| replica == 0 || service != HOST).map(
                |(offset, service)| {
                    let name = if replica == 0 { service.to_owned() } else { format!("{service}-{}", replica + 1) };
                    Self { name, service: service.to_owned(), listen: at(offset), admin: Some(at(offset + 5)) }
                },
            ));
        }
        members
    }
}

impl Settings {
    /// One for each replica, with commas between.
    pub fn addresses(&self, service: &str) -> String {
        let replicas = self.processes.iter().filter(|member| member.service == service);
        replicas.map(|member| member.listen.to_string()).collect::<Vec<_>>().join(",")
    }
}

impl Folder {
    pub fn locate() -> anyhow::Result<Self> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let states = || variable("XDG_STATE_HOME").or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        let folder = variable("FAIRLEAD_DEV_DIR").or_else(|| Some(states()?.join("fairlead/dev")));
        Ok(Self(std::path::absolute(folder.context("there is no home folder: set FAIRLEAD_DEV_DIR")?)?))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Creates the folder, and keeps other `dev up` and `dev down` commands waiting while the file is open.
    pub fn lock(&self) -> anyhow::Result<File> {
        let open = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
            let folder = File::open(&self.0)?;
            folder.lock().map(|()| folder)
        };
        open().with_context(|| format!("cannot use the folder {}", self.0.display()))
    }

    /// None if the folder holds no stack.
    pub fn settings(&self) -> anyhow::Result<Option<Settings>> {
        let file = self.0.join(SETTINGS);
        let read = || match fs::read(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => anyhow::Ok(None),
            text => Ok(Some(serde_json::from_slice(&text?)?)),
        };
        read().with_context(|| format!("cannot read {}", file.display()))
    }

    pub fn save(&self, settings: &Settings) -> anyhow::Result<()> {
        let taken = ENTRIES.iter().map(|entry| self.0.join(entry)).find(|entry| entry.exists());
        if let (None, Some(taken)) = (self.settings()?, taken) {
            anyhow::bail!("{} is not a dev stack's: set FAIRLEAD_DEV_DIR to an empty folder", taken.display());
        }
        write_private(&self.0.join(SETTINGS), serde_json::to_vec_pretty(settings)?)?;
        for entry in ["logs", "run"] {
            DirBuilder::new().recursive(true).mode(0o700).create(self.0.join(entry))?;
        }
        Ok(())
    }

    /// Leaves whatever else the folder holds.
    pub fn wipe(&self) -> anyhow::Result<()> {
        for entry in ENTRIES.iter().map(|entry| self.0.join(entry)).filter(|entry| entry.exists()) {
            let removed = if entry.is_dir() { fs::remove_dir_all(&entry) } else { fs::remove_file(&entry) };
            removed.with_context(|| format!("cannot remove {}", entry.display()))?;
        }
        fs::remove_dir(&self.0).ok();
        Ok(())
    }

    pub fn secrets(&self) -> Secrets {
        Secrets::at(self.0.join("secrets"))
    }

    pub fn token(&self) -> PathBuf {
        self.0.join("token")
    }

    pub fn host(&self) -> State {
        State::at(self.0.join(HOST))
    }

    pub fn daemon(&self, name: &str) -> Daemon {
        Daemon::at(self.0.join(format!("run/{name}.pid")))
    }

    pub fn log(&self, name: &str) -> PathBuf {
        self.0.join(format!("logs/{name}.log"))
    }

    pub fn client(&self, token: &str) -> anyhow::Result<Client> {
        let gateways = self.settings()?.context("there is no dev stack")?.addresses("gateway");
        let dialer = Dialer::trusting(self.secrets().ca_pem()?.into_bytes(), None)?;
        Ok(Client::new(Channel::new(&gateways, dialer)).with_token(token)?.patient(Duration::from_secs(30)))
    }

    pub fn endpoint(&self) -> anyhow::Result<Endpoint> {
        let none = || format!("no dev stack runs in {}: start it with `fairlead dev up`", self.0.display());
        let runs = |settings: &Settings| settings.processes.iter().any(|it| self.daemon(&it.name).process().is_some());
        let settings = self.settings()?.filter(runs).with_context(none)?;
        let token = fs::read_to_string(self.token()).ok().with_context(none)?;
        Ok(Endpoint { address: settings.addresses("gateway"), ca: self.secrets().ca(), token })
    }
}
