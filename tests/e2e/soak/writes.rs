//! Random applies, edits and deletes. Each writer has its own names, and so knows what must be there.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::ensure;
use fairlead_proto::v1::DeleteRequest;
use fairlead_proto::{AnyResource, ApplyRequest, Code, KindInfo, manifest};
use fairlead_rpc::Client;
use fairlead_tests::traffic::PORT;
use fairlead_tests::{PATIENCE, Stack};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

const KINDS: [&str; 5] = ["Allocation", "FirewallRule", "Machine", "Network", "LoadBalancer"];
const PACE: Duration = Duration::from_millis(300);

pub struct Ledger {
    pub writes: u64,
    prefix: String,
    /// By kind and name: the number of the last write that was acknowledged.
    stored: BTreeMap<(&'static str, String), u64>,
}

impl Ledger {
    pub fn check(&self, kind: &str, stored: &[AnyResource]) -> anyhow::Result<()> {
        let own = stored.iter().map(|it| &it.metadata).filter(|it| it.owner.is_empty());
        let own = own.filter(|it| it.name.starts_with(&self.prefix));
        let found: Vec<_> = own.filter_map(|it| Some((&it.name, it.labels.get("write")?.parse().ok()?))).collect();
        let wanted = self.stored.iter().filter(|((it, _), _)| *it == kind).map(|((_, name), write)| (name, *write));
        let wanted: Vec<(_, u64)> = wanted.collect();
        ensure!(found == wanted, "of the kind {kind} there are {found:?}, and not {wanted:?}");
        Ok(())
    }
}

pub fn balancer(share: &str, rest: &str) -> String {
    let networks = "defaultNetwork: {network: front}, additionalNetworks: [{network: back}]";
    format!("{{share: '{share}', {networks}, machineSelector: {{app: web}}, {rest}}}")
}

fn spec(kind: &str, random: &mut StdRng) -> String {
    let port = random.random_range(1000..1040);
    match kind {
        "Allocation" | "Network" => "{pool: blocks}".to_owned(),
        "FirewallRule" => format!("{{firewall: busy, allow: [{{protocol: TCP, port: {port}, sources: [any]}}]}}"),
        "Machine" => {
            let firewall = ["open", "busy"].choose(random).unwrap();
            format!("{{image: idle, firewalls: [{firewall}], ports: [{{network: back}}, {{network: front}}]}}")
        }
        _ => {
            let share = ["edge", "edge", "other", "other", ""].choose(random).unwrap();
            let option = ["", "", "affinity: ClientIP", "sourceRanges: [198.18.0.0/16]", "replicas: 1"];
            let listener = format!("{{port: {port}, targetPort: {PORT}}}");
            balancer(share, &format!("listeners: [{listener}], {}", option.choose(random).unwrap()))
        }
    }
}

pub async fn delete(client: &Client, kind: &'static KindInfo, name: &str) {
    let request = DeleteRequest { name: name.to_owned(), ..DeleteRequest::default() };
    if let Err(error) = client.call(kind.delete(), &request).await {
        assert_eq!(error.code, Code::NotFound, "deleting {name}: {error}");
    }
}

pub async fn run(stack: &Stack, number: u64, mut random: StdRng, end: Instant) -> Ledger {
    let (client, mut pace) = (stack.client.patient(PATIENCE), tokio::time::interval(PACE));
    pace.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut ledger = Ledger { writes: 0, prefix: format!("w{number}-"), stored: BTreeMap::new() };
    while Instant::now() < end {
        pace.tick().await;
        let kind = *KINDS.choose(&mut random).unwrap();
        let name = format!("{}{}", ledger.prefix, random.random_range(0..2));
        ledger.writes += 1;
        if random.random_ratio(1, 3) {
            delete(&client, KindInfo::find(kind).unwrap(), &name).await;
            ledger.stored.remove(&(kind, name));
            continue;
        }
        let metadata = format!("{name}, labels: {{write: '{}'}}", ledger.writes);
        let document = serde_saphyr::from_str(&fairlead_tests::manifest(kind, &metadata, &spec(kind, &mut random)));
        let (info, resource) = manifest::read(&document.unwrap()).unwrap();
        match client.call(info.apply(), &ApplyRequest { resource, validate_only: false }).await {
            Ok(_) => _ = ledger.stored.insert((kind, name), ledger.writes),
            Err(error) => assert_eq!(error.reason, "BeingDeleted", "applying {kind}/{name}: {error}"),
        }
    }
    ledger
}
