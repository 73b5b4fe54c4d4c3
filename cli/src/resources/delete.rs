//! `fairlead delete`: users go before what they use, and what another manages only by force.

use std::path::PathBuf;

use anyhow::ensure;
use fairlead_proto::v1::{DeleteRequest, Metadata};
use fairlead_proto::{AnyResource, Code, KindInfo};
use futures::{StreamExt, stream};

use super::wait::{self, Goal};
use super::{CONCURRENCY, documents, fail_if_any, named, title};
use crate::connection::Connection;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// A kind, its plural or its short name, or KIND/NAME
    #[arg(required_unless_present = "files", conflicts_with = "files")]
    kind: Option<String>,
    names: Vec<String>,
    /// A manifest, a folder of manifests, or - for standard input
    #[arg(short, long = "filename", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// All of the kind that have these labels
    #[arg(short = 'l', long, conflicts_with_all = ["names", "files"])]
    selector: Option<String>,
    /// Wait until everything is gone
    #[arg(long)]
    wait: bool,
    /// How long to wait
    #[arg(long, default_value = "5m")]
    timeout: humantime::Duration,
    /// Also delete what has an owner, who may create it again
    #[arg(long)]
    force: bool,
    /// Succeed if a named resource does not exist, as -f always does
    #[arg(long)]
    ignore_not_found: bool,
}

/// A kind, a name, and the owner that the caller speaks for.
type Target = (&'static KindInfo, String, String);

pub async fn run(args: Args, connection: &Connection) -> anyhow::Result<()> {
    let client = &connection.client()?;
    let stages: Vec<Vec<Target>> = match &args.kind {
        None => {
            let target = |it: documents::Document| (it.kind, it.resource.metadata.name, it.resource.metadata.owner);
            let stages = documents::read(&args.files, "nothing was deleted")?;
            stages.into_iter().rev().map(|stage| stage.into_iter().map(target).collect()).collect()
        }
        Some(word) => {
            let (kind, mut names) = named(word, &args.names)?;
            ensure!(kind.writable, "only Fairlead itself deletes a {}", kind.name());
            if names.is_empty() {
                let selector = args.selector.as_deref().unwrap_or_default();
                ensure!(!selector.trim_matches([' ', ',']).is_empty(), "name what to delete, or select it with -l");
                names = client.list_any(kind, selector).await?.into_iter().map(|it| it.metadata.name).collect();
            }
            vec![names.into_iter().map(|name| (kind, name, String::new())).collect()]
        }
    };

    let may_be_absent = args.ignore_not_found || args.kind.is_none() || args.selector.is_some();
    let (mut going, mut problems) = (Vec::new(), Vec::new());
    for stage in stages {
        let delete = |(kind, name, owner): Target| async move {
            let request = DeleteRequest { name, owner: (!args.force).then_some(owner), ..DeleteRequest::default() };
            (kind, client.call(kind.delete(), &request).await, request.name)
        };
        let mut replies = stream::iter(stage).map(delete).buffered(CONCURRENCY);
        while let Some((kind, reply, name)) = replies.next().await {
            let title = title(kind, &name);
            match reply {
                Ok(reply) if reply.gone => output::print(format_args!("{title} deleted"))?,
                Ok(reply) => {
                    let users = if reply.users.is_empty() {
                        String::new()
                    } else {
                        format!(", after {}", reply.users.join(", "))
                    };
                    output::print(format_args!("{title} is being deleted{users}"))?;
                    let metadata = Metadata { name, uid: reply.uid, ..Metadata::default() };
                    going.push((kind, AnyResource { metadata, ..AnyResource::default() }));
                }
                Err(error) if error.code == Code::NotFound && may_be_absent => {
                    output::print(format_args!("{title} does not exist"))?;
                }
                Err(error) if error.is_transient() => anyhow::bail!("stopped at {title}: {error}"),
                Err(error) if error.reason == "OtherOwner" && !args.force => {
                    problems.push(format!("{error}: delete it through its owner, or with --force"));
                }
                Err(error) => problems.push(format!("{title}: {error}")),
            }
        }
    }
    fail_if_any(&problems, "cannot delete")?;
    if args.wait {
        wait::until(client, Goal::Gone, going, args.timeout.into()).await?;
    }
    Ok(())
}
