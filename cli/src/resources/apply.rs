//! `fairlead apply`: parse everything, have the services validate everything, and only then write.

use std::collections::HashSet;
use std::path::PathBuf;

use fairlead_proto::v1::Outcome;
use fairlead_proto::{AnyResource, ApplyRequest, ApplyResponse, Code, Error, manifest};
use fairlead_rpc::Client;
use futures::{Stream, StreamExt, stream};

use super::documents::{self, Document};
use super::wait::{self, Goal};
use super::{CONCURRENCY, fail_if_any};
use crate::connection::Connection;
use crate::output;

/// A stage up to this size is written in the files' order, so that the same file gets the same addresses.
const IN_ORDER: usize = 100;
const REFUSAL: &str = "nothing was applied";

#[derive(clap::Args)]
pub struct Args {
    /// A manifest, a folder of manifests, or - for standard input
    #[arg(short, long = "filename", value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Wait until every resource has this condition
    #[arg(long, value_name = "CONDITION", num_args = 0..=1, require_equals = true, default_missing_value = "Ready")]
    wait: Option<String>,
    /// How long to wait
    #[arg(long, default_value = "5m")]
    timeout: humantime::Duration,
    /// Say what would happen, and change nothing
    #[arg(long, conflicts_with = "wait")]
    dry_run: bool,
}

type Reply = fairlead_proto::Result<ApplyResponse<AnyResource>>;

pub async fn run(args: Args, connection: &Connection) -> anyhow::Result<()> {
    let stages = documents::read(&args.files, REFUSAL)?;
    let client = connection.client()?;
    let verdicts = validate(&client, &stages).await?;
    if args.dry_run {
        for (document, verdict) in verdicts {
            match verdict {
                Ok(reply) => report(document, &reply, " (dry run)")?,
                Err(_) => output::print(format_args!("{} follows what it needs (dry run)", document.title()))?,
            }
        }
        return Ok(());
    }

    let (mut applied, mut problems) = (Vec::new(), Vec::new());
    for stage in &stages {
        let mut replies = send(&client, stage, false);
        while let Some((document, reply)) = replies.next().await {
            match reply {
                Ok(reply) => {
                    report(document, &reply, "")?;
                    applied.push((document.kind, reply.resource));
                }
                Err(error) if concerns_all(&error) => anyhow::bail!("stopped at {}", document.blame(error)),
                Err(error) => problems.push(document.blame(error)),
            }
        }
        fail_if_any(&problems, &format!("stopped after applying {} resources", applied.len()))?;
    }
    let Some(condition) = args.wait else { return Ok(()) };
    let condition = condition.trim_start_matches("condition=").to_owned();
    wait::until(&client, Goal::Condition(condition), applied, args.timeout.into()).await
}

fn send<'a>(client: &Client, stage: &'a [Document], validate_only: bool) -> impl Stream<Item = (&'a Document, Reply)> {
    let call = move |document: &'a Document| async move {
        let request = ApplyRequest { resource: document.resource.clone(), validate_only };
        (document, client.call(document.kind.apply(), &request).await)
    };
    stream::iter(stage).map(call).buffered(if validate_only || stage.len() > IN_ORDER { CONCURRENCY } else { 1 })
}

/// An error among the verdicts is one that applying an earlier stage may cure.
async fn validate<'a>(client: &Client, stages: &'a [Vec<Document>]) -> anyhow::Result<Vec<(&'a Document, Reply)>> {
    let (mut verdicts, mut problems, mut changes) = (Vec::new(), Vec::new(), Changes::default());
    for stage in stages {
        let mut replies = send(client, stage, true);
        while let Some((document, reply)) = replies.next().await {
            match &reply {
                Ok(reply) if reply.outcome() == Outcome::Unchanged => {}
                Err(error) if concerns_all(error) => anyhow::bail!("{REFUSAL}: {error}"),
                Err(error) if !changes.may_cure(document, error) => problems.push(document.blame(error)),
                _ => changes.add(document),
            }
            verdicts.push((document, reply));
        }
    }
    fail_if_any(&problems, REFUSAL)?;
    Ok(verdicts)
}

fn concerns_all(error: &Error) -> bool {
    error.is_transient() || error.code == Code::Unauthenticated
}

/// What the manifests would create or change.
#[derive(Default)]
struct Changes<'a> {
    kinds: HashSet<&'a str>,
    resources: HashSet<(&'a str, &'a str)>,
}

impl<'a> Changes<'a> {
    fn add(&mut self, document: &'a Document) {
        self.kinds.insert(document.kind.name());
        self.resources.insert((document.kind.name(), document.name()));
    }

    /// Whether the document lacks something, and needs a resource that changes: one that it names, or,
    /// where it names none of a kind (an Allocation by labels), any of that kind.
    fn may_cure(&self, document: &Document, error: &Error) -> bool {
        if !matches!(error.code, Code::NotFound | Code::FailedPrecondition | Code::ResourceExhausted) {
            return false;
        }
        let references = manifest::references(document.kind, &document.resource).unwrap_or_default();
        document.kind.needs().into_iter().filter(|kind| self.kinds.contains(kind)).any(|kind| {
            let mut names = references.iter().filter(|(it, _)| it.name() == kind).peekable();
            names.peek().is_none() || names.any(|(_, name)| self.resources.contains(&(kind, name.as_str())))
        })
    }
}

fn report(document: &Document, reply: &ApplyResponse<AnyResource>, suffix: &str) -> std::io::Result<()> {
    let outcome = reply.outcome().as_str_name().trim_start_matches("OUTCOME_").to_lowercase();
    output::print(format_args!("{} {outcome}{suffix}", document.title()))?;
    reply.notes.iter().try_for_each(|note| output::print(format_args!("  {}", output::one_line(note))))
}
