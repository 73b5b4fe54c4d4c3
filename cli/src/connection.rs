//! Which gateway the CLI talks to, and as whom.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use fairlead_proto::fields;
use fairlead_rpc::tls::Dialer;
use fairlead_rpc::{Channel, Client};

use crate::access::contexts::{self, Contexts};

/// Long enough to ride out a restart of any service.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Connection {
    /// The project to work in, if not the token's own
    #[arg(long, short, global = true, env = "FAIRLEAD_PROJECT")]
    pub project: Option<String>,
    /// The saved context to use, whatever the environment says
    #[arg(long, global = true)]
    context: Option<String>,
}

pub struct Endpoint {
    /// host:port
    pub address: String,
    pub ca: PathBuf,
    pub token: String,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn token_from_environment() -> anyhow::Result<Option<String>> {
    let read = |file| std::fs::read_to_string(&file).with_context(|| format!("cannot read {file}"));
    variable("FAIRLEAD_TOKEN").map(Ok).or_else(|| variable("FAIRLEAD_TOKEN_FILE").map(read)).transpose()
}

impl Connection {
    /// The variable that says where to connect, if one does.
    pub fn overriding_variable() -> Option<&'static str> {
        ["FAIRLEAD_ADDRESS", "FAIRLEAD_DEV_DIR"].into_iter().find(|name| variable(name).is_some())
    }

    /// With the project that goes with it, if any.
    fn endpoint(&self) -> anyhow::Result<(Endpoint, Option<String>)> {
        // A context that is asked for by name takes nothing from the environment, whose token is for another place.
        match self.context.as_deref() {
            Some(contexts::DEV) => return Ok((crate::dev::endpoint()?, None)),
            Some(name) => return Contexts::load()?.endpoint(name),
            None => {}
        }
        if let Some(address) = variable("FAIRLEAD_ADDRESS") {
            let ca = variable("FAIRLEAD_CA").context("FAIRLEAD_ADDRESS is set, but FAIRLEAD_CA is not")?.into();
            let token = token_from_environment()?.context("FAIRLEAD_ADDRESS is set, but FAIRLEAD_TOKEN is not")?;
            return Ok((Endpoint { address, ca, token }, None));
        }
        let contexts = if Self::overriding_variable().is_some() { Contexts::default() } else { Contexts::load()? };
        let (endpoint, project) = match &contexts.current {
            Some(name) => contexts.endpoint(name)?,
            None => (crate::dev::endpoint()?, None),
        };
        Ok((Endpoint { token: token_from_environment()?.unwrap_or(endpoint.token), ..endpoint }, project))
    }

    pub fn client(&self) -> anyhow::Result<Client> {
        let (Endpoint { address, ca, token }, project) = self.endpoint()?;
        let ca = std::fs::read(&ca).with_context(|| format!("cannot read {}", ca.display()))?;
        let server_name = variable("FAIRLEAD_SERVER_NAME").filter(|_| self.context.is_none());
        let client =
            Client::new(Channel::new(&address, Dialer::trusting(ca, server_name.as_deref())?)).with_token(&token)?;
        let Some(project) = self.project.clone().or(project) else { return Ok(client.patient(PATIENCE)) };
        if project != "*" {
            fields::name("--project", &project)?;
        }
        Ok(client.in_project(&project).patient(PATIENCE))
    }
}
