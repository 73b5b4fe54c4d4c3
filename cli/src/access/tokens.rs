//! `fairlead token`. A secret goes alone to standard output, so that scripts can take it.

use std::time::{Duration, SystemTime};

use anyhow::Context;
use fairlead_proto::v1::{IssueTokenRequest, Token, TokenSpec, token_service};
use fairlead_proto::{Error, Kind, Timestamp};
use fairlead_rpc::Client;

use crate::connection::Connection;
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a token, and print its secret once
    Create {
        name: String,
        #[arg(long, default_value = "viewer", value_parser = ["viewer", "editor", "admin", "operator"])]
        role: String,
        /// Such as 12h or 90d. It never expires by default
        #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
        expires_in: Option<Duration>,
    },
    /// Give a token a new secret. The old one stops working at once
    Rotate {
        name: String,
        /// It keeps its expiry by default
        #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
        expires_in: Option<Duration>,
    },
    /// Delete a token, and end its open watches
    Revoke { name: String },
    /// List the project's tokens
    List,
}

impl Command {
    pub async fn run(self, connection: &Connection) -> anyhow::Result<()> {
        match self {
            Self::Create { name, role, expires_in } => {
                let spec = Some(TokenSpec { role, expire_time: expires_in.map(expiry).transpose()? });
                issue(&connection.client()?, &IssueTokenRequest { name, spec, replace: false }).await
            }
            Self::Rotate { name, expires_in } => {
                let client = connection.client()?;
                let old = client.get::<Token>(&name).await?.ok_or_else(|| Error::not_found(Token::KIND, &name))?;
                let spec =
                    expires_in.map(expiry).transpose()?.map(|it| TokenSpec { expire_time: Some(it), ..old.spec });
                issue(&client, &IssueTokenRequest { name, spec, replace: true }).await
            }
            Self::Revoke { name } => super::general(&["delete", "--", "token", &name], connection).await,
            Self::List => super::general(&["get", "tokens"], connection).await,
        }
    }
}

fn expiry(lifetime: Duration) -> anyhow::Result<Timestamp> {
    Ok(SystemTime::now().checked_add(lifetime).context("--expires-in is too long")?.into())
}

async fn issue(client: &Client, request: &IssueTokenRequest) -> anyhow::Result<()> {
    let reply = client.call(token_service::ISSUE, request).await?;
    let Token { metadata, spec, .. } = reply.resource.unwrap_or_default();
    let until = spec.expire_time.map(|time| format!(" until {}", Timestamp { nanos: 0, ..time })).unwrap_or_default();
    output::warn(format_args!(
        "token/{} has the role {} in project {}{until}. Its secret is shown only now.",
        metadata.name, spec.role, metadata.project
    ));
    Ok(output::print(reply.secret)?)
}
