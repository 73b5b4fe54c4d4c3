//! `fairlead get`: tables and manifests, once or as they change.

use fairlead_proto::v1::{GetRequest, WatchEvent, WatchRequest};
use fairlead_proto::{AnyResource, KindInfo, READY, Result, Timestamp, manifest};
use fairlead_rpc::{Client, Replies};
use futures::StreamExt;
use serde_json::{Value, json};

use super::{named, title};
use crate::output::{self, Columns};

#[derive(clap::Args)]
pub struct Args {
    /// A kind, its plural or its short name, or KIND/NAME
    kind: String,
    names: Vec<String>,
    /// Only those with these labels, such as app=web,tier!=db
    #[arg(short = 'l', long, default_value = "", hide_default_value = true, conflicts_with = "names")]
    selector: String,
    #[arg(short, long, value_enum, default_value = "table")]
    output: Format,
    /// Go on to print each change
    #[arg(short, long)]
    watch: bool,
    /// Leave out the table's heading
    #[arg(long)]
    no_headers: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Table,
    /// The table, with owners and labels
    Wide,
    Json,
    Yaml,
    Name,
}

pub async fn run(args: Args, client: &Client) -> anyhow::Result<()> {
    let (kind, names) = named(&args.kind, &args.names)?;
    let mut printer = Printer { kind, format: args.output, heading: !args.no_headers, columns: Columns::default() };
    if args.watch {
        anyhow::ensure!(names.len() < 2, "--watch takes one name at most");
        let request = WatchRequest { selector: args.selector, name: names.concat() };
        return watch(printer, client.follow(kind, request)).await;
    }
    let resources = fetch(client, kind, &names, &args.selector).await?;
    if resources.is_empty() && matches!(args.output, Format::Table | Format::Wide) {
        output::warn(format_args!("No {} found.", kind.options.plural));
        return Ok(());
    }
    printer.print(&resources, names.len() != 1, None)
}

/// Those with these names or, without names, all that the selector takes.
pub async fn fetch(
    client: &Client,
    kind: &'static KindInfo,
    names: &[String],
    selector: &str,
) -> Result<Vec<AnyResource>> {
    if names.is_empty() {
        return client.list_any(kind, selector).await;
    }
    let mut resources = Vec::new();
    for name in names {
        resources.push(client.call(kind.get(), &GetRequest { name: name.clone() }).await?);
    }
    Ok(resources)
}

async fn watch(mut printer: Printer, mut events: Replies<(WatchEvent, AnyResource)>) -> anyhow::Result<()> {
    output::exit_with_reader();
    let mut snapshot = Some(Vec::new());
    while let Some(event) = events.next().await {
        match (event?, &mut snapshot) {
            ((WatchEvent::Synced, _), None) => {}
            ((WatchEvent::Synced, _), _) => {
                printer.print(&snapshot.take().unwrap_or_default(), false, Some(WatchEvent::Put))?
            }
            ((WatchEvent::Put, resource), Some(snapshot)) => snapshot.push(resource),
            ((event, resource), _) => printer.print(&[resource], false, Some(event))?,
        }
    }
    Ok(())
}

struct Printer {
    kind: &'static KindInfo,
    format: Format,
    /// The heading is still to print.
    heading: bool,
    columns: Columns,
}

impl Printer {
    fn print(&mut self, resources: &[AnyResource], as_list: bool, event: Option<WatchEvent>) -> anyhow::Result<()> {
        let mut manifests = resources.iter().map(|it| manifest::write(self.kind, it)).collect::<Result<Vec<_>>>()?;
        if as_list && matches!(self.format, Format::Json | Format::Yaml) {
            manifests = vec![json!({"apiVersion": "v1", "kind": "List", "items": manifests})];
        }
        let lines = match self.format {
            Format::Json => manifests.iter().map(serde_json::to_string_pretty).collect::<Result<_, _>>()?,
            Format::Yaml => {
                let separator = if event.is_some() { "---\n" } else { "" };
                manifests
                    .iter()
                    .map(|it| Ok(separator.to_owned() + &output::yaml(it)?))
                    .collect::<anyhow::Result<_>>()?
            }
            Format::Name => resources.iter().map(|it| title(self.kind, &it.metadata.name)).collect(),
            Format::Table | Format::Wide => {
                let mut rows = Vec::from_iter(std::mem::take(&mut self.heading).then(|| self.heading()));
                let gone = event == Some(WatchEvent::Delete);
                rows.extend(resources.iter().zip(&manifests).map(|(it, manifest)| self.row(it, manifest, gone)));
                Vec::from_iter((!rows.is_empty()).then(|| self.columns.lay_out(&rows)))
            }
        };
        Ok(lines.iter().try_for_each(|line: &String| output::print(line))?)
    }

    fn heading(&self) -> Vec<String> {
        let own = self.kind.options.columns.iter().map(|column| column.title.as_str());
        let wide = ["Owner", "Labels"].into_iter().filter(|_| self.format == Format::Wide);
        ["Name", "Status"].into_iter().chain(own).chain(["Age"]).chain(wide).map(str::to_uppercase).collect()
    }

    fn row(&self, resource: &AnyResource, manifest: &Value, gone: bool) -> Vec<String> {
        let mut row = vec![resource.metadata.name.clone(), if gone { "Deleted".to_owned() } else { state(resource) }];
        row.extend(self.kind.options.columns.iter().map(|column| cell(manifest, &column.path)));
        row.push(age(resource.metadata.create_time));
        if self.format == Format::Wide {
            row.extend(["metadata.owner", "metadata.labels"].map(|path| cell(manifest, path)));
        }
        row
    }
}

/// One word: Ready, or why not.
pub fn state(resource: &AnyResource) -> String {
    match resource.condition(READY).filter(|it| it.observed_generation >= resource.metadata.generation) {
        _ if resource.metadata.delete_time.is_some() => "Deleting".to_owned(),
        Some(ready) if ready.is_true() => READY.to_owned(),
        Some(ready) => ready.reason,
        None => "Pending".to_owned(),
    }
}

/// The values at a dotted path, which passes through lists.
fn cell(manifest: &Value, path: &str) -> String {
    const SHOWN: usize = 6;
    fn spread(value: &Value) -> &[Value] {
        value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
    }
    let values = path
        .split('.')
        .fold(vec![manifest], |at, key| at.iter().filter_map(|it| it.get(key)).flat_map(spread).collect());
    let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let text = |value: &&Value| match value.as_object() {
        Some(entries) => entries.iter().map(|(key, it)| format!("{key}={}", plain(it))).collect::<Vec<_>>().join(","),
        None => plain(value),
    };
    let shown = values.iter().take(SHOWN).map(text).collect::<Vec<_>>().join(",");
    match values.len() {
        0 => "<none>".to_owned(),
        1..=SHOWN => shown,
        all => format!("{shown}+{}", all - SHOWN),
    }
}

pub fn age(time: Option<Timestamp>) -> String {
    match fairlead_proto::age(time).unwrap_or_default().as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
