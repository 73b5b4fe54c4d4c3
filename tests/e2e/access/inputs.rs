//! Whatever an editor sends is refused or kept as it is, and reaches no other project.

use std::collections::HashMap;

use fairlead_proto::v1::{ProjectSpec, Role};
use fairlead_proto::{AnyResource, ApplyRequest, Code, DESCRIPTORS, KINDS, KindInfo, manifest};
use fairlead_rpc::Client;
use fairlead_tests::{Stack, eventually};
use prost::Message;
use prost_reflect::{DynamicMessage, Kind, MapKey, MessageDescriptor, ReflectMessage, Value as Field};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::{methods, path};

/// Would end a string or a statement in nftables, YAML, SQL, a shell, a URL or a terminal.
const AWKWARD: &str = "a\"; }\n- b: '); -- $(c) `d` ../%2e?e#f \u{1b}[31m\u{202e}";
const TEXTS: [&str; 32] = [
    "",
    " ",
    "\0",
    "é",
    AWKWARD,
    "x",
    "net",
    "pool",
    "wall",
    "host",
    "echo",
    "idle",
    "any",
    "tcp",
    "UDP",
    "ICMP",
    "HTTP",
    "IPv6",
    "In",
    "Gt",
    "v2",
    "/",
    "-1",
    "255",
    "198.18.1.7",
    "198.18.1.0/24",
    "198.18.1.255/32",
    "0.0.0.0/0",
    "::/0",
    "fd00::/64",
    "::ffff:198.18.1.7",
    "02:00:00:00:00:01",
];
const NUMBERS: [u32; 14] = [0, 1, 2, 8, 31, 32, 33, 64, 128, 129, 65_535, 65_536, i32::MAX as u32, u32::MAX];

/// A valid spec of each kind, in the order in which they can be made. The name is what other specs call it.
fn valid() -> Vec<(&'static str, &'static str, Value)> {
    let allow = json!({"protocol": "TCP", "port": 80, "sources": ["198.18.1.0/24"]});
    vec![
        ("AddressPool", "pool", json!({"ipv4": {"cidr": "198.18.1.0/24", "hostBits": 2}})),
        ("Allocation", "block", json!({"pool": "pool"})),
        ("Network", "net", json!({"cidrs": ["198.18.1.0/24"]})),
        ("Firewall", "wall", json!({"allow": [allow]})),
        ("FirewallRule", "rule", json!({"firewall": "wall", "allow": [allow]})),
        ("Machine", "box", json!({"image": "echo", "ports": [{"network": "net"}]})),
        (
            "LoadBalancer",
            "front",
            json!({"share": "key", "defaultNetwork": {"network": "net"}, "listeners": [{"port": 80}]}),
        ),
        ("Token", "pass", json!({})),
        ("Project", "team", json!({})),
    ]
}

fn resource(kind: &str, name: &str, spec: &Value) -> (&'static KindInfo, AnyResource) {
    let manifest = json!({"apiVersion": manifest::API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec});
    manifest::read(&manifest).unwrap()
}

async fn apply(
    client: &Client,
    (kind, resource): (&'static KindInfo, AnyResource),
) -> fairlead_proto::Result<AnyResource> {
    Ok(client.call(kind.apply(), &ApplyRequest { resource, validate_only: false }).await?.resource)
}

fn arbitrary(kind: &Kind, random: &mut StdRng) -> Field {
    let number = *NUMBERS.choose(random).unwrap();
    match kind {
        Kind::String if random.random_ratio(1, 20) => Field::String("é".repeat(random.random_range(1..3000))),
        Kind::String => Field::String((*TEXTS.choose(random).unwrap()).to_owned()),
        Kind::Bool => Field::Bool(random.random()),
        Kind::Uint32 => Field::U32(number),
        Kind::Int32 => Field::I32(number as i32),
        Kind::Enum(_) => Field::EnumNumber(number as i32),
        Kind::Int64 => Field::I64([i64::MIN, -1, 1, i64::MAX][number as usize % 4]),
        Kind::Message(message) => Field::Message(arbitrary_message(message, random)),
        other => panic!("no request had a field of type {other:?} when this was written"),
    }
}

fn arbitrary_message(descriptor: &MessageDescriptor, random: &mut StdRng) -> DynamicMessage {
    let mut message = DynamicMessage::new(descriptor.clone());
    (0..random.random_range(0..5)).for_each(|_| mutate(&mut message, random));
    message
}

/// Changes one field, at any depth.
fn mutate(message: &mut DynamicMessage, random: &mut StdRng) {
    let fields: Vec<_> = message.descriptor().fields().collect();
    let Some(field) = fields.choose(random) else { return };
    match message.get_field_mut(field) {
        Field::Message(inner) => mutate(inner, random),
        Field::Map(entries) => {
            let key = MapKey::String((*TEXTS.choose(random).unwrap()).to_owned());
            entries.insert(key, arbitrary(&Kind::String, random));
        }
        Field::List(items) => match items.first_mut().and_then(Field::as_message_mut) {
            Some(inner) if random.random() => mutate(inner, random),
            _ => items.extend(vec![arbitrary(&field.kind(), random); *[1, 1, 1, 2, 70].choose(random).unwrap()]),
        },
        scalar => *scalar = arbitrary(&field.kind(), random),
    }
}

#[track_caller]
fn assert_answered<T>(outcome: &fairlead_proto::Result<T>, request: &dyn std::fmt::Display) {
    if let Err(error) = outcome {
        assert!(
            !matches!(error.code, Code::Internal | Code::Unavailable | Code::Aborted if error.reason != "Stale"),
            "{error} for {request}"
        );
    }
}

async fn list_all(client: &Client) -> Vec<(&'static KindInfo, AnyResource)> {
    let mut all = Vec::new();
    for kind in KINDS.iter().filter(|kind| !kind.options.global && kind.name() != "Token") {
        all.extend(client.call(kind.list(), &Default::default()).await.unwrap().items.into_iter().map(|it| (kind, it)));
    }
    all
}

/// Waits until a reconciler has had its say on everything.
async fn judged(client: &Client) -> Vec<(&'static KindInfo, AnyResource)> {
    eventually("every resource has a Ready condition", async || {
        let all = list_all(client).await;
        let waiting = all.iter().find(|(_, it)| it.condition("Ready").is_none());
        anyhow::ensure!(waiting.is_none(), "{:?}", waiting.map(|(kind, it)| manifest::write(kind, it)));
        Ok(all)
    })
    .await
}

#[tokio::test]
async fn arbitrary_requests_cause_no_panic_and_no_internal_error() {
    let stack = Stack::start().await;
    let admin = stack.dial("gateway", &stack.issue("dev", "admin").await);
    let editor = stack.dial("gateway", &stack.issue("dev", "editor").await);
    let mut random = StdRng::seed_from_u64(9);
    let kinds: Vec<_> = valid().into_iter().map(|(kind, name, spec)| resource(kind, name, &spec)).collect();
    assert_eq!(kinds.len(), KINDS.iter().filter(|kind| kind.writable).count(), "a kind has no valid spec here");

    for (kind, valid) in kinds {
        let client =
            HashMap::from([("Project", &stack.client), ("Token", &admin)]).remove(kind.name()).unwrap_or(&editor);
        apply(client, (kind, valid.clone())).await.unwrap();
        let (mut accepted, mut refused) = (0, 0);
        for round in 0..300 {
            let mut resource = valid.clone();
            let mut spec = DynamicMessage::decode(kind.part("spec"), resource.spec.as_slice()).unwrap();
            (0..random.random_range(1..4)).for_each(|_| mutate(&mut spec, &mut random));
            resource.spec = spec.encode_to_vec();
            match round % 10 {
                0 => resource.metadata = arbitrary_message(&kind.part("metadata"), &mut random).transcode_to().unwrap(),
                1 | 2 => {}
                _ => resource.metadata.name = format!("r{round}"),
            }
            // Some go on to the reconcilers. Not all, since they may boot machines.
            let validate_only = accepted >= if kind.name() == "LoadBalancer" { 3 } else { 12 };
            let outcome = client.call(kind.apply(), &ApplyRequest { resource, validate_only }).await;
            assert_answered(&outcome, &format_args!("{} {spec}", kind.name()));
            *(if outcome.is_ok() { &mut accepted } else { &mut refused }) += 1;
        }
        assert!(accepted > 5 && refused > 5, "{}: {accepted} accepted, {refused} refused", kind.name());
    }
    for (kind, resource) in judged(&editor).await {
        assert!(
            resource.conditions().iter().all(|it| it.reason != "Internal"),
            "{:?}",
            manifest::write(kind, &resource)
        );
    }

    let role = DESCRIPTORS.get_extension_by_name("fairlead.v1.role").unwrap();
    for method in methods("fairlead.v1").iter().filter(|method| !method.is_server_streaming()) {
        if method.options().get_extension(&role).as_enum_number() == Some(Role::Agent.into()) {
            continue;
        }
        for _ in 0..25 {
            let request = arbitrary_message(&method.input(), &mut random);
            let shown = format!("{} {request}", method.full_name());
            assert_answered(&editor.call_encoded(path(method), request.encode_to_vec()).await, &shown);
        }
        let noise: Vec<u8> = (0..40).map(|_| random.random()).collect();
        assert_answered(&editor.call_encoded(path(method), noise).await, &method.full_name());
    }
    for process in stack.processes() {
        assert!(!stack.log(process).contains("panicked"), "{}", stack.log(process));
    }
    stack.assert_clean().await;
}

/// Each spec that differs from `spec` by `AWKWARD` at the end of one text field, with that field's path.
fn with_awkward_text(descriptor: &MessageDescriptor, spec: &Value) -> Vec<(String, Value)> {
    let mut variants = Vec::new();
    for field in descriptor.fields() {
        let (key, old) = (field.json_name(), &spec[field.json_name()]);
        let old = if field.is_list() { &old[0] } else { old };
        let inner = match field.kind() {
            _ if field.is_map() => vec![(String::new(), json!({"key": AWKWARD}))],
            Kind::String => vec![(String::new(), json!(format!("{}{AWKWARD}", if key == "path" { "/" } else { "" })))],
            Kind::Message(message) if !manifest::is_timestamp(&message) => with_awkward_text(&message, old),
            _ => Vec::new(),
        };
        for (path, value) in inner {
            let mut variant = spec.clone();
            variant[key] = if field.is_list() { json!([value]) } else { value };
            variants.push((format!(".{key}{path}"), variant));
        }
    }
    variants
}

#[tokio::test]
async fn awkward_text_in_any_field_is_refused_or_stays_text() {
    let stack = Stack::start().await;
    let mut kept = Vec::new();
    for (kind, name, spec) in valid() {
        let mut owned = resource(kind, name, &spec);
        owned.1.metadata.owner = AWKWARD.to_owned();
        assert_eq!(apply(&stack.client, owned).await.unwrap().metadata.owner, AWKWARD);
        for (index, (path, spec)) in
            with_awkward_text(&KindInfo::find(kind).unwrap().part("spec"), &spec).iter().enumerate()
        {
            let (info, variant) = resource(kind, &format!("{name}-{index}"), spec);
            let outcome = apply(&stack.client, (info, variant)).await;
            assert_answered(&outcome, &format_args!("{kind}{path}"));
            let Ok(stored) = outcome else { continue };
            let quoted = json!(AWKWARD).to_string();
            assert!(
                manifest::write(info, &stored).unwrap()["spec"].to_string().contains(quoted.trim_matches('"')),
                "{kind}{path}"
            );
            kept.push(format!("{kind}{path}"));
        }
    }
    assert!(kept.iter().any(|path| path == "Machine.userData"), "{kept:?}");

    // The machines that the awkward balancers share still take their rules.
    stack.wait_for::<fairlead_proto::v1::LoadBalancer>("front", "Serving").await;
    for (kind, resource) in judged(&stack.client).await {
        assert!(
            resource.conditions().iter().all(|it| it.reason != "Internal"),
            "{:?}",
            manifest::write(kind, &resource)
        );
        if resource.spec.windows(AWKWARD.len()).any(|text| text == AWKWARD.as_bytes()) {
            let printed = stack.cli(&["describe", kind.name(), &resource.metadata.name]).await.ok();
            assert!(!printed.contains(['\u{1b}', '\u{202e}']), "{printed:?}");
        }
    }
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_project_cannot_use_anothers_network_pool_firewall_or_share_key_by_naming_it() {
    use fairlead_proto::v1::{Firewall, LoadBalancer, Network};

    let stack = Stack::start().await;
    for (kind, name, spec) in valid() {
        apply(&stack.client, resource(kind, name, &spec)).await.unwrap();
    }
    let ours = stack.wait_for::<LoadBalancer>("front", "Serving").await;
    let (network, firewall) = (stack.ready::<Network>("net").await, stack.ready::<Firewall>("wall").await);
    stack.project("other", ProjectSpec::default()).await;
    let other = stack.dial("gateway", &stack.issue("other", "editor").await);

    apply(&other, resource("Network", "own", &json!({"cidrs": ["198.18.1.0/24"]}))).await.unwrap();
    let machine = |network: &str, firewalls: &[&str]| json!({"image": "idle", "firewalls": firewalls, "ports": [{"network": network}]});
    let balancer =
        |network: &str| json!({"share": "key", "defaultNetwork": {"network": network}, "listeners": [{"port": 80}]});
    let attempts = [
        ("Allocation", json!({"pool": "pool"})),
        ("Allocation", json!({"pool": "../dev/pool"})),
        ("Network", json!({"pool": "pool"})),
        ("Machine", machine("net", &[])),
        ("Machine", machine(&network.status.id, &[])),
        ("Machine", machine("own", &["wall"])),
        ("Machine", machine("own", &[&firewall.status.id])),
        ("FirewallRule", json!({"firewall": "wall", "allow": [{"protocol": "TCP", "port": 22, "sources": ["any"]}]})),
        ("Firewall", json!({"allow": [{"protocol": "TCP", "port": 22, "sourceFirewalls": ["wall"]}]})),
        ("LoadBalancer", balancer("net")),
        ("LoadBalancer", balancer(&network.status.id)),
    ];
    for (index, (kind, spec)) in attempts.iter().enumerate() {
        assert_answered(&apply(&other, resource(kind, &format!("try-{index}"), spec)).await, spec);
    }
    apply(&other, resource("LoadBalancer", "front", &balancer("own"))).await.unwrap();
    let theirs = eventually("their own balancer serves", async || {
        let balancer = other.get::<LoadBalancer>("front").await?.unwrap();
        anyhow::ensure!(fairlead_proto::Kind::is(&balancer, "Serving"), "{:?}", balancer.status);
        Ok(balancer)
    })
    .await;

    for (kind, resource) in judged(&other).await.iter().filter(|(_, it)| it.metadata.name.starts_with("try-")) {
        let ready = resource.condition("Ready").unwrap();
        assert!(!ready.is_true() && ready.reason == "Missing", "{}", manifest::write(kind, resource).unwrap());
    }
    let pids = |project, balancer: &LoadBalancer| {
        Vec::from_iter(balancer.status.machines.iter().map(|it| stack.machine_in(project, &it.name).pid()))
    };
    assert!(pids("other", &theirs).iter().all(|pid| !pids("dev", &ours).contains(pid)));
    assert_eq!(stack.ready::<Firewall>("wall").await.status, firewall.status);
    stack.assert_clean().await;
}
