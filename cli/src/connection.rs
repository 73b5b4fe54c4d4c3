//! Which gateway the CLI talks to, and as whom.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use fairlead_proto::fields;
use fairlead_rpc::tls::Dialer;
use fairlead_rpc::{Channel, Client};

/// Long enough to ride out a restart of any service.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Connection {
    /// The project to work in, if not the token's own
    #[arg(long, short, global = true, env = "FAIRLEAD_PROJECT")]
    pub project: Option<String>,
}

pub struct Endpoint {
    /// host:port
    pub address: String,
    pub ca: PathBuf,
    pub token: String,
}

impl Connection {
    pub fn client(&self) -> anyhow::Result<Client> {
        let variable =
            |name| std::env::var(name).with_context(|| format!("FAIRLEAD_ADDRESS is set, but {name} is not"));
        let Endpoint { address, ca, token } = match std::env::var("FAIRLEAD_ADDRESS") {
            Ok(address) => {
                Endpoint { address, ca: variable("FAIRLEAD_CA")?.into(), token: variable("FAIRLEAD_TOKEN")? }
            }
            Err(_) => crate::dev::endpoint()?,
        };
        let ca = std::fs::read(&ca).with_context(|| format!("cannot read {}", ca.display()))?;
        let client = Client::new(Channel::new(&address, Dialer::trusting(ca, None)?)).with_token(&token)?;
        let Some(project) = &self.project else { return Ok(client.patient(PATIENCE)) };
        fields::name("--project", project)?;
        Ok(client.in_project(project).patient(PATIENCE))
    }
}
