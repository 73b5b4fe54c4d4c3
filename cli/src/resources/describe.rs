//! `fairlead describe`: a resource for people, with what is wrong first.

use fairlead_proto::{AnyResource, KindInfo, READY, manifest};
use fairlead_rpc::Client;
use serde_json::Value;

use super::{balancer, get, named};
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// A kind, its plural or its short name, or KIND/NAME
    kind: String,
    names: Vec<String>,
    /// Only those with these labels
    #[arg(short = 'l', long, default_value = "", hide_default_value = true, conflicts_with = "names")]
    selector: String,
}

/// What a kind shows beyond its manifest.
#[derive(Default)]
pub struct Details {
    /// A deeper reason than the Ready condition gives.
    pub cause: Option<String>,
    /// Headings with their text.
    pub sections: Vec<(&'static str, String)>,
    /// The status fields that the sections replace.
    pub covers: &'static [&'static str],
}

async fn details(client: &Client, kind: &KindInfo, resource: &AnyResource) -> anyhow::Result<Details> {
    Ok(match kind.name() {
        "LoadBalancer" => balancer::details(client, &resource.typed()?).await,
        "AddressPool" => {
            let map = crate::addresses::occupancy(client, &resource.metadata.name).await?;
            Details { sections: vec![("Occupancy", map)], covers: &["used", "total", "ipv4", "ipv6"], cause: None }
        }
        _ => Details::default(),
    })
}

pub async fn run(args: Args, client: &Client) -> anyhow::Result<()> {
    let (kind, names) = named(&args.kind, &args.names)?;
    for (index, resource) in get::fetch(client, kind, &names, &args.selector).await?.iter().enumerate() {
        let text = describe(kind, resource, details(client, kind, resource).await?)?;
        output::print(format_args!("{}{text}", if index == 0 { "" } else { "\n\n" }))?;
    }
    Ok(())
}

fn describe(kind: &KindInfo, resource: &AnyResource, details: Details) -> anyhow::Result<String> {
    let metadata = &resource.metadata;
    let obstacle = resource.condition(READY).filter(|ready| !ready.is_true()).map(|ready| ready.message);
    let labels: Vec<_> = metadata.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let facts = [
        (kind.name(), metadata.name.clone()),
        ("State", get::state(resource)),
        ("Cause", details.cause.or(obstacle).unwrap_or_default()),
        ("Project", metadata.project.clone()),
        ("Owner", metadata.owner.clone()),
        ("Labels", labels.join(", ")),
        ("Age", get::age(metadata.create_time)),
    ];
    let facts = facts.into_iter().filter(|(_, value)| !value.is_empty());
    let mut text = output::table(&facts.map(|(name, value)| vec![format!("{name}:"), value]).collect::<Vec<_>>());

    let mut conditions = vec![["TYPE", "STATUS", "AGE", "REASON", "MESSAGE"].map(String::from).to_vec()];
    for it in resource.conditions() {
        conditions.push(vec![it.r#type, it.status, get::age(it.last_transition_time), it.reason, it.message]);
    }
    let mut manifest = manifest::write(kind, resource)?;
    let events = events(&manifest["status"]["events"]);
    if let Some(status) = manifest["status"].as_object_mut() {
        status.retain(|key, _| !["conditions", "events"].iter().chain(details.covers).any(|it| it == key));
    }
    let mut sections = details.sections;
    sections.push(("Conditions", output::table(&conditions)));
    sections.extend([("Spec", output::yaml(&manifest["spec"])?), ("Status", output::yaml(&manifest["status"])?)]);
    sections.push(("Events", events));
    for (heading, body) in sections.iter().filter(|(_, body)| !["", "{}"].contains(&body.as_str())) {
        text += &format!("\n\n{heading}:\n  {}", body.trim_end().replace('\n', "\n  "));
    }
    Ok(text)
}

fn events(events: &Value) -> String {
    let row = |event: &Value| {
        let text = |key| event[key].as_str().unwrap_or_default().to_owned();
        vec![format!("{} ago", get::age(text("time").parse().ok())), text("reason"), text("message")]
    };
    output::table(&events.as_array().into_iter().flatten().map(row).collect::<Vec<_>>())
}
