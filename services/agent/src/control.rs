//! The agent's side of the control plane, and the files that let it do without one.
//! No failure here changes anything on the machine.

use std::cell::RefCell;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use fairlead_proto::v1::agent_service::{CONFIGURE, RENEW, REPORT};
use fairlead_proto::v1::{AgentConfig, AgentReport, AgentSetup, ConfigureRequest, RenewRequest};
use fairlead_proto::{Code, DESCRIPTOR_SET};
use fairlead_rpc::secrets::{random_word, write_private};
use fairlead_rpc::tls::Dialer;
use fairlead_rpc::{Channel, Client};
use futures::TryStreamExt;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::config::{self, Config, Interface};

const CREDENTIAL: &str = "credential";
/// Holds a secret that the control plane may or may not have taken.
const NEXT_SECRET: &str = "next-secret";
const CONFIG: &str = "config";
const ROTATION: Duration = Duration::from_secs(24 * 3600);
const RETRY: [Duration; 2] = [Duration::from_millis(25), Duration::from_secs(2)];

pub struct Control {
    setup: AgentSetup,
    state: PathBuf,
    client: Client,
    /// The configuration in use.
    configs: watch::Sender<Option<Arc<Config>>>,
    /// The same, encoded, as it is or will soon be on disk.
    encoded: watch::Sender<Vec<u8>>,
    /// Why the latest configuration is not in use.
    pub rejection: watch::Sender<Option<String>>,
    /// With the trace of its configuration.
    reports: watch::Sender<Option<(AgentReport, String)>>,
    /// How things stand with the gateway, for people.
    pub connection: RefCell<String>,
}

impl Control {
    pub fn open(setup: &Path, state: PathBuf) -> Result<Self> {
        let setup = read_setup(setup).with_context(|| format!("cannot read {}", setup.display()))?;
        fs::create_dir_all(&state).with_context(|| format!("cannot create {}", state.display()))?;
        let name = Some(setup.server_name.as_str()).filter(|name| !name.is_empty());
        let control = Self {
            client: Client::new(Channel::new(&setup.gateway, Dialer::trusting(setup.ca.clone().into(), name)?)),
            setup,
            state,
            configs: watch::Sender::default(),
            encoded: watch::Sender::default(),
            rejection: watch::Sender::default(),
            reports: watch::Sender::default(),
            connection: "connecting".to_owned().into(),
        };
        if let Some(saved) = control.read(CONFIG)?
            && let Err(error) = AgentConfig::decode(&*saved).map_err(Into::into).and_then(|saved| control.accept(saved))
        {
            tracing::error!("waiting for a configuration, since the one on disk is damaged: {error:#}");
        }
        Ok(control)
    }

    pub fn first_interfaces(&self) -> Result<Vec<Interface>> {
        config::parse_interfaces(&self.setup.interfaces)
    }

    pub fn configs(&self) -> watch::Receiver<Option<Arc<Config>>> {
        self.configs.subscribe()
    }

    /// Sends it as soon as possible, unless it says nothing new.
    pub fn report(&self, report: AgentReport, traceparent: &str) {
        self.reports.send_if_modified(|held| {
            let news = held.as_ref().is_none_or(|(held, _)| *held != report);
            *held = Some((report, traceparent.to_owned()));
            news
        });
    }

    pub async fn run(&self) -> Result<()> {
        tokio::try_join!(self.stay_connected(), self.save_configs()).map(drop)
    }

    async fn stay_connected(&self) -> Result<()> {
        let mut pause = RETRY[0];
        loop {
            let started = Instant::now();
            // A session ends once a day, for the next to renew the credential.
            if let Ok(Err(error)) = timeout(ROTATION, self.session()).await {
                let state = format!("{error:#}");
                if self.connection.replace(state.clone()) != state {
                    tracing::warn!("no control plane: {state}");
                }
            }
            pause = if started.elapsed() > 5 * RETRY[1] { RETRY[0] } else { RETRY[1].min(pause * 2) };
            sleep(pause.mul_f32(0.5 + rand::random::<f32>() / 2.0)).await;
        }
    }

    async fn session(&self) -> Result<()> {
        let renewal = self.renew().await;
        let client = match (self.read_text(CREDENTIAL)?, renewal) {
            (None, Err(error)) => return Err(error.context("cannot enrol")),
            (credential, renewal) => {
                _ = renewal.inspect_err(|error| tracing::debug!("cannot renew the credential yet: {error:#}"));
                self.client.with_token(&credential.context("the credential has vanished")?)?
            }
        };
        let AgentConfig { generation, seal, .. } = self.current()?;
        let mut configs = client.stream(CONFIGURE, &ConfigureRequest { generation, seal }).await?;
        self.connection.replace("connected".to_owned());
        let follow = async {
            let mut highest = i64::MIN;
            while let Some(config) = configs.try_next().await? {
                if config.generation >= highest {
                    highest = config.generation;
                    let rejection = self.accept(config).err().map(|error| format!("generation {highest}: {error:#}"));
                    crate::publish(&self.rejection, rejection);
                }
            }
            anyhow::bail!("the gateway ended the stream")
        };
        tokio::select! {
            ended = follow => ended,
            ended = self.send_reports(&client) => ended,
        }
    }

    /// Starts with the latest, which a control plane that has just started lacks.
    async fn send_reports(&self, client: &Client) -> Result<()> {
        let (mut reports, mut traced) = (self.reports.subscribe(), None);
        loop {
            let latest = reports.borrow_and_update().clone();
            if let Some((report, trace)) = latest {
                // Only the first report on a generation is an answer to what caused it.
                let is_first = traced.replace(report.generation) != Some(report.generation);
                client.in_trace(if is_first { &trace } else { "" }).call(REPORT, &report).await?;
            }
            reports.changed().await?;
        }
    }

    /// Does nothing unless it is time.
    async fn renew(&self) -> Result<()> {
        let age = self.state.join(CREDENTIAL).metadata().and_then(|file| file.modified()).ok().map(|at| at.elapsed());
        let secret = match self.read_text(NEXT_SECRET)? {
            Some(secret) => secret,
            None if age.is_some_and(|age| age.is_ok_and(|age| age < ROTATION / 2)) => return Ok(()),
            None => random_word(43),
        };
        self.write(NEXT_SECRET, secret.clone().into()).await?;
        let present = self.read_text(CREDENTIAL)?.unwrap_or_else(|| self.setup.enrolment_token.clone());
        let next = format!("{}_{secret}", present.rsplit_once('_').context("the credential has no secret")?.0);
        let request = RenewRequest { secret };
        match self.client.with_token(&present)?.call(RENEW, &request).await {
            // The last attempt took effect, and its reply was lost.
            Err(error) if error.code == Code::Unauthenticated => {
                self.client.with_token(&next)?.call(RENEW, &request).await
            }
            outcome => outcome,
        }?;
        self.write(CREDENTIAL, next.into()).await?;
        Ok(fs::remove_file(self.state.join(NEXT_SECRET))?)
    }

    fn accept(&self, mut config: AgentConfig) -> Result<()> {
        if config.balancers.iter().any(|balancer| balancer.keep_endpoints) {
            config::keep_endpoints(&mut config, &self.current()?);
        }
        self.configs.send_replace(Some(Config::parse(&config)?.into()));
        crate::publish(&self.encoded, config.encode_to_vec());
        Ok(())
    }

    fn current(&self) -> Result<AgentConfig> {
        Ok(AgentConfig::decode(&**self.encoded.borrow())?)
    }

    async fn save_configs(&self) -> Result<()> {
        let mut encoded = self.encoded.subscribe();
        loop {
            encoded.changed().await?;
            let config = encoded.borrow_and_update().clone();
            if let Err(error) = self.write(CONFIG, config).await {
                tracing::error!("{error:#}");
                sleep(RETRY[1]).await;
                encoded.mark_changed();
            }
        }
    }

    fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let file = self.state.join(name);
        match fs::read(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(Some).with_context(|| format!("cannot read {}", file.display())),
        }
    }

    fn read_text(&self, name: &str) -> Result<Option<String>> {
        Ok(self.read(name)?.map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned()))
    }

    async fn write(&self, name: &str, content: Vec<u8>) -> Result<()> {
        let file = self.state.join(name);
        tokio::task::spawn_blocking(move || write_private(&file, content)).await?
    }
}

fn read_setup(file: &Path) -> Result<AgentSetup> {
    // Not the shared pool, which would stay in memory for good.
    let pool = DescriptorPool::decode(DESCRIPTOR_SET)?;
    let message = pool.get_message_by_name("fairlead.v1.AgentSetup").expect("agent.proto declares it");
    // An image may be older than the control plane that boots it.
    let options = prost_reflect::DeserializeOptions::new().deny_unknown_fields(false);
    let json = fs::read(file)?;
    Ok(DynamicMessage::deserialize_with_options(message, &mut serde_json::Deserializer::from_slice(&json), &options)?
        .transcode_to()?)
}
