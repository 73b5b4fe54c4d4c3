//! `dev up` and `dev down`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Context;
use fairlead_proto::Code;
use fairlead_proto::v1::{IssueTokenRequest, Project, ProjectSpec, TokenSpec, token_service};
use fairlead_rpc::secrets::write_private;
use rustix::process::Signal;
use serde::de::IgnoredAny;

use super::PROJECT;
use super::folder::{Folder, HOST, MAX_REPLICAS, Member, PORTS_PER_REPLICA, POSTGRES, Settings};
use super::postgres::{self, Postgres};
use crate::output;

const DEFAULT_PORT: u16 = 7443;
const LAST_PORT: u16 = u16::MAX - MAX_REPLICAS * PORTS_PER_REPLICA;
const START: Duration = Duration::from_secs(90);
const STOP: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Up {
    /// The first of the stack's loopback ports, 11 for each replica [default: as last time, or 7443]
    #[arg(long, env = "FAIRLEAD_DEV_PORT", value_parser = clap::value_parser!(u16).range(1..=i64::from(LAST_PORT)))]
    port: Option<u16>,
    /// How many gateway, ipam, lbm and firewall processes to run [default: as last time, or 1]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=i64::from(MAX_REPLICAS)))]
    replicas: Option<u16>,
    /// Grant the dev project the clouds of this clouds.yaml too [default: as last time]
    #[arg(long, value_name = "FILE")]
    clouds: Option<PathBuf>,
    /// Start only these processes, such as `postgres` or `lbm-2`
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<String>,
}

impl Up {
    pub fn run(self, folder: &Folder) -> anyhow::Result<()> {
        let _lock = folder.lock()?;
        let old = folder.settings()?;
        let settings = self.settings(old.as_ref())?;
        let clouds = settings.clouds.as_deref().map(cloud_names).transpose()?.unwrap_or_default();
        if let Some(name) = self.only.iter().find(|&name| settings.processes.iter().all(|it| it.name != *name)) {
            anyhow::bail!("the stack has no process {name:?}");
        }
        let postgres = Postgres::find(folder)?;
        if let Some(old) = old.filter(|old| *old != settings) {
            // Each process was told of the others. Machines live on meanwhile, unless the gateway moves.
            stop(folder, &old, Signal::TERM)?;
            if old.port != settings.port {
                folder.host().power_off()?;
            }
        }
        folder.save(&settings)?;
        folder.secrets().generate(&[])?;

        let wanted = settings.processes.iter().filter(|it| self.only.is_empty() || self.only.contains(&it.name));
        let stack = Stack { folder, settings: &settings, postgres };
        stack.start(&wanted.collect::<Vec<_>>())?;
        if self.only.is_empty() {
            crate::block_on(stack.admit_developer(clouds))?;
            output::print(format_args!(
                "Fairlead is up at {}. State and logs: {}",
                settings.addresses("gateway"),
                folder.path().display()
            ))?;
        }
        Ok(())
    }

    fn settings(&self, old: Option<&Settings>) -> anyhow::Result<Settings> {
        let port = self.port.or(old.map(|old| old.port)).unwrap_or(DEFAULT_PORT);
        let replicas = self.replicas.or(old.map(|old| old.replicas)).unwrap_or(1);
        let clouds = self.clouds.as_ref().map(std::path::absolute).transpose()?.or_else(|| old?.clouds.clone());
        let processes = Member::all(port, replicas);
        let database = postgres::url(processes[0].listen, old.map(|old| old.database.as_str()));
        Ok(Settings { port, replicas, clouds, processes, database })
    }
}

struct Stack<'a> {
    folder: &'a Folder,
    settings: &'a Settings,
    postgres: Postgres,
}

impl Stack<'_> {
    /// Starts those that do not run, and returns when all are ready.
    fn start(&self, members: &[&Member]) -> anyhow::Result<()> {
        let is_missing = |member: &Member| self.folder.daemon(&member.name).process().is_none();
        for member in members.iter().filter(|member| is_missing(member)) {
            for address in member.admin.into_iter().chain([member.listen]) {
                TcpListener::bind(address).with_context(|| {
                    format!("{} cannot listen on {address}; FAIRLEAD_DEV_PORT moves the stack", member.name)
                })?;
            }
        }
        let (first, then): (Vec<&Member>, _) = members.iter().partition(|it| [POSTGRES, HOST].contains(&&*it.name));
        for wave in [first, then] {
            wave.iter().rev().filter(|member| is_missing(member)).try_for_each(|member| self.spawn(member))?;
            wave.iter().try_for_each(|member| self.await_ready(member))?;
        }
        Ok(())
    }

    fn spawn(&self, member: &Member) -> anyhow::Result<()> {
        let mut command = match member.service.as_str() {
            POSTGRES => self.postgres.server(member.listen, &self.settings.database)?,
            _ => self.service(member)?,
        };
        let log = File::options().create(true).append(true).open(self.folder.log(&member.name))?;
        command.stdout(log.try_clone()?).stderr(log);
        let started = self.folder.daemon(&member.name).spawn(command);
        started.map(drop).with_context(|| format!("cannot start {}", member.name))
    }

    /// Settings go in the environment, on top of the caller's, where other users cannot read them.
    fn service(&self, member: &Member) -> anyhow::Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["serve", &member.service, "--listen", &member.listen.to_string()]);
        command.current_dir(self.folder.path());
        for service in super::folder::SERVICES {
            command.env(format!("FAIRLEAD_{}", service.to_uppercase()), self.settings.addresses(service));
        }
        command.env("FAIRLEAD_SECRETS", self.folder.secrets().folder());
        command.env("FAIRLEAD_DATABASE", &self.settings.database);
        command.env("FAIRLEAD_STATE", self.folder.path().join(HOST));
        command.envs(member.admin.map(|admin| ("FAIRLEAD_ADMIN_LISTEN", admin.to_string())));
        // No real guest can reach loopback, but the OpenStack lab boots none, and its balancers need some address.
        if std::env::var_os("FAIRLEAD_AGENT_GATEWAY").is_none() {
            command.env("FAIRLEAD_AGENT_GATEWAY", self.settings.addresses("gateway"));
        }
        command.env_remove("FAIRLEAD_CLOUDS").envs(self.settings.clouds.iter().map(|file| ("FAIRLEAD_CLOUDS", file)));
        Ok(command)
    }

    fn await_ready(&self, member: &Member) -> anyhow::Result<()> {
        let is_ready = || match member.service.as_str() {
            POSTGRES => self.postgres.is_ready(),
            _ => TcpStream::connect(member.listen).is_ok(),
        };
        let deadline = Instant::now() + START;
        while !is_ready() {
            let process = self.folder.daemon(&member.name).process();
            let problem = match process {
                None => "stopped",
                Some(_) if Instant::now() > deadline => "is still not ready",
                Some(process) => {
                    process.ends_within(Duration::from_millis(10));
                    continue;
                }
            };
            let file = self.folder.log(&member.name);
            let log = String::from_utf8_lossy(&fs::read(&file)?).into_owned();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(8)..].join("\n");
            anyhow::bail!("{} {problem}. The end of {}:\n{tail}", member.name, file.display());
        }
        Ok(())
    }

    /// Sees to the dev project, its clouds, and a token that works.
    async fn admit_developer(&self, clouds: Vec<String>) -> anyhow::Result<()> {
        let operator = self.folder.client(&self.folder.secrets().operator_token()?)?;
        let old = operator.get::<Project>(PROJECT).await?;
        let mut project = old.clone().unwrap_or_else(|| Project::new(PROJECT, ProjectSpec::default()));
        for cloud in [HOST.to_owned()].into_iter().chain(clouds) {
            if !project.spec.clouds.contains(&cloud) {
                project.spec.clouds.push(cloud);
            }
        }
        if old.as_ref() != Some(&project) {
            operator.apply(project).await?;
        }

        if let Ok(token) = fs::read_to_string(self.folder.token()) {
            match self.folder.client(&token)?.get::<Project>(PROJECT).await {
                Err(error) if matches!(error.code, Code::Unauthenticated | Code::PermissionDenied) => {}
                outcome => return Ok(outcome.map(drop)?),
            }
        }
        let spec = TokenSpec { role: "operator".into(), expire_time: None };
        let request = IssueTokenRequest { name: PROJECT.into(), spec: Some(spec), replace: true };
        let issued = operator.in_project(PROJECT).call(token_service::ISSUE, &request).await?;
        write_private(&self.folder.token(), issued.secret)
    }
}

fn cloud_names(file: &Path) -> anyhow::Result<Vec<String>> {
    #[derive(serde::Deserialize)]
    struct Clouds {
        clouds: BTreeMap<String, IgnoredAny>,
    }
    let text = fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    // The parser's message would quote the file, passwords and all.
    let parsed = serde_saphyr::from_str::<Clouds>(&text).ok();
    let Clouds { clouds } = parsed.with_context(|| format!("{} is not YAML with a `clouds` map", file.display()))?;
    Ok(clouds.into_keys().collect())
}

pub fn down(folder: &Folder, wipe: bool) -> anyhow::Result<()> {
    let Some(settings) = folder.settings()? else {
        output::print(format_args!("There is no stack in {}.", folder.path().display()))?;
        return Ok(());
    };
    let _lock = folder.lock()?;
    stop(folder, &settings, if wipe { Signal::KILL } else { Signal::TERM })?;
    folder.host().power_off()?;
    if wipe {
        folder.wipe()?;
        output::print("Fairlead is down, and its data is deleted.")?;
    } else {
        output::print("Fairlead is down. `fairlead dev up` brings everything back.")?;
    }
    Ok(())
}

/// Stops the services with `signal`, and then Postgres.
fn stop(folder: &Folder, settings: &Settings, signal: Signal) -> anyhow::Result<()> {
    // Postgres is always asked, so that it removes its shared memory. SIGQUIT skips the checkpoint.
    let for_postgres = if signal == Signal::KILL { Signal::QUIT } else { Signal::INT };
    let (database, services) = settings.processes.split_at(1);
    for (wave, signal) in [(services, signal), (database, for_postgres)] {
        let processes: Vec<_> = wave.iter().filter_map(|member| folder.daemon(&member.name).process()).collect();
        for process in &processes {
            process.signal(signal)?;
            process.signal(Signal::CONT)?;
        }
        let deadline = Instant::now() + STOP;
        for process in processes {
            process.ends_within(deadline.saturating_duration_since(Instant::now()));
            process.kill()?;
        }
    }
    Ok(())
}
