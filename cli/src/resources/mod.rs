//! The commands that work on every kind. They know kinds from the descriptors, and only `balancer` knows more.

mod apply;
mod balancer;
mod delete;
mod describe;
mod documents;
mod get;
mod wait;
mod yaml;

use std::process::ExitCode;

use anyhow::bail;
use fairlead_proto::v1::{DiagnoseRequest, system_service};
use fairlead_proto::{KINDS, KindInfo, manifest};
use fairlead_rpc::Client;

use crate::connection::Connection;
use crate::output;

/// Calls in flight at once, enough for the services to commit them in batches.
const CONCURRENCY: usize = 64;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create or change the resources in manifests
    Apply(apply::Args),
    /// List resources, or print one
    Get(get::Args),
    /// Explain a resource's state
    Describe(describe::Args),
    /// Delete resources
    Delete(delete::Args),
    /// List the kinds and their short names
    #[command(alias = "api-resources")]
    Kinds,
    /// Check invariants across services and clouds, and exit with 1 on a finding
    Doctor,
}

impl Command {
    pub async fn run(self, connection: &Connection) -> anyhow::Result<ExitCode> {
        match self {
            Self::Apply(args) => apply::run(args, connection).await?,
            Self::Get(args) => get::run(args, &connection.client()?).await?,
            Self::Describe(args) => describe::run(args, &connection.client()?).await?,
            Self::Delete(args) => delete::run(args, connection).await?,
            Self::Kinds => kinds()?,
            Self::Doctor => return doctor(&connection.client()?).await,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn kinds() -> std::io::Result<()> {
    let mut rows = vec![["KIND", "PLURAL", "SHORTNAMES"].map(String::from).to_vec()];
    for kind in KINDS.iter() {
        rows.push(vec![kind.name().to_owned(), kind.options.plural.clone(), kind.options.short_names.join(",")]);
    }
    output::print(output::table(&rows))
}

async fn doctor(client: &Client) -> anyhow::Result<ExitCode> {
    let reply = client.call(system_service::DIAGNOSE, &DiagnoseRequest {}).await?;
    for finding in &reply.findings {
        output::print(output::one_line(format_args!("{}: {}", finding.subject, finding.problem)))?;
        if !finding.remedy.is_empty() {
            output::print(output::one_line(format_args!("  remedy: {}", finding.remedy)))?;
        }
    }
    if !reply.findings.is_empty() {
        return Ok(ExitCode::FAILURE);
    }
    output::print(format_args!("No findings in {}.", reply.services.join(", ")))?;
    Ok(ExitCode::SUCCESS)
}

/// Reads `KIND [NAME]...` or `KIND/NAME`.
fn named(word: &str, names: &[String]) -> anyhow::Result<(&'static KindInfo, Vec<String>)> {
    let (word, name) = word.split_once('/').map_or((word, None), |(word, name)| (word, Some(name.to_owned())));
    let Some(kind) = KindInfo::find(word.trim_end_matches(".fairlead.dev")) else {
        let plurals: Vec<_> = KINDS.iter().map(|kind| kind.options.plural.as_str()).collect();
        bail!("unknown kind {word:?}: {}", manifest::suggest(word, &plurals));
    };
    Ok((kind, name.into_iter().chain(names.iter().cloned()).collect()))
}

/// `loadbalancer/web`
pub fn title(kind: &KindInfo, name: &str) -> String {
    format!("{}/{name}", kind.name().to_lowercase())
}

/// One error for many, which lists the first of them under `summary`.
fn fail_if_any(problems: &[String], summary: &str) -> anyhow::Result<()> {
    const LISTED: usize = 20;
    let mut lines: Vec<_> = problems.iter().take(LISTED).map(output::one_line).collect();
    if problems.len() > LISTED {
        lines.push(format!("and {} more", problems.len() - LISTED));
    }
    match lines.as_slice() {
        [] => Ok(()),
        lines => bail!("{summary}:\n  {}", lines.join("\n  ")),
    }
}
