//! The firewall's part of `fairlead doctor`.

use std::collections::HashMap;
use std::time::Duration;

use fairlead_cloud::ObjectExt;
use fairlead_proto::internal::{Object, ObjectType};
use fairlead_proto::v1::{DiagnoseRequest, DiagnoseResponse, Finding, Firewall, FirewallRule};
use fairlead_proto::{Kind, Result, SERVICE_OWNER};
use fairlead_rpc::Caller;
use fairlead_store::{Key, View};
use tokio::time::Instant;

use crate::Service;
use crate::report::IN_SYNC;
use crate::rules::plan::Difference;
use crate::rules::{Coverage, wire};
use crate::wanted::Wanted;

/// A difference that outlasts this is not a change under way.
const SETTLING: Duration = Duration::from_secs(2);

pub async fn diagnose(service: Service, _: Caller, _: DiagnoseRequest) -> Result<DiagnoseResponse> {
    let mut findings = service.clouds.findings().await?;
    let first = drift(&service).await?;
    if !first.is_empty() {
        tokio::time::sleep(SETTLING).await;
        findings.extend(drift(&service).await?.into_iter().filter(|finding| first.contains(finding)));
    }
    let view = service.store.view();
    let dangles = |rule: &&FirewallRule| {
        (rule.is_deleting() || rule.metadata.owner.starts_with(SERVICE_OWNER))
            && view.get::<Firewall>(rule.project(), &rule.spec.firewall).is_none()
    };
    findings.extend(view.list("").filter(dangles).map(|rule| Finding {
        subject: Key::of(rule).to_string(),
        problem: format!("it has outlived Firewall {:?}", rule.spec.firewall),
        remedy: "report this as a bug".to_owned(),
    }));
    Ok(service.store.diagnosis(findings))
}

async fn drift(service: &Service) -> Result<Vec<Finding>> {
    let (view, began) = (service.store.latest_view().await?, Instant::now());
    let mut findings = Vec::new();
    let mut firewalls: Vec<&Firewall> = view.list("").collect();
    firewalls.retain(|it| !it.status.id.is_empty() && !it.is("Deleting"));
    firewalls.sort_by_key(|it| (&it.spec.cloud, it.project()));
    for neighbours in firewalls.chunk_by(|a, b| (&a.spec.cloud, a.project()) == (&b.spec.cloud, b.project())) {
        // A cloud that cannot be read is a finding already.
        let Ok(cloud) = service.cloud(neighbours[0]) else { continue };
        let Ok(groups) = cloud.list_within(ObjectType::SecurityGroup, began.elapsed()).await else { continue };
        let groups: HashMap<_, _> = groups.iter().map(|group| (&group.id, &**group)).collect();
        findings.extend(neighbours.iter().filter_map(|firewall| {
            Some(Finding {
                problem: problem(&view, firewall, groups.get(&firewall.status.id).copied())?,
                subject: Key::of(*firewall).to_string(),
                remedy: format!("see the conditions in `fairlead describe firewall {}`", firewall.name()),
            })
        }));
    }
    Ok(findings)
}

fn problem(view: &View, firewall: &Firewall, group: Option<&Object>) -> Option<String> {
    let Some(group) = group else { return Some(format!("its security group {} is gone", firewall.status.id)) };
    let wanted = Wanted::new(view, firewall, &group.id);
    let held = wire::read(&group.security_group().rules, &wanted.groups);
    let difference = Difference::new(&wanted.rules, &held);
    if let Some(excess) = difference.excess(&wanted.rules).first() {
        let what = excess.rule.as_ref().map(|rule| format!(" ({rule})")).unwrap_or_default();
        return Some(format!("the cloud's rule {}{what} admits what nobody asks for", excess.id));
    }
    // A gap that the Firewall reports is its users' to settle.
    let admitted = Coverage::new(held.iter().filter_map(|held| held.rule.clone()));
    let lacking = difference.missing.iter().find(|rule| !admitted.covers(rule)).filter(|_| firewall.is(IN_SYNC))?;
    Some(format!("the cloud lacks {lacking}, though the Firewall says that it is in sync"))
}
