//! `apply`, `get`, `describe` and `delete`, with manifests as people write and save them.

use std::fs;
use std::process::Stdio;

use fairlead_proto::v1::{Allocation, Firewall};
use fairlead_tests::{Stack, manifest, repository, run};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

const CLEAN: &str = r#"apiVersion: fairlead.dev/v1
kind: Firewall
metadata:
  name: web
  labels: {a: "no", b: "on", c: "1.10", d: "010", e: "true", f: "0x1F", g: "1e3", h: "True", "1.20": "7"}
spec:
  allow:
    - {protocol: TCP, port: 80, sources: [192.0.2.0/24], description: "café"}
    - {protocol: TCP, port: 443, sources: [192.0.2.0/24], description: "café"}
    - {protocol: "47", sources: [any]}
"#;

fn pool(name: &str) -> String {
    manifest("AddressPool", name, "{ipv4: {cidr: 10.0.0.0/8, hostBits: 8}}")
}

async fn json_of(stack: &Stack, arguments: &[&str]) -> Value {
    serde_json::from_str(&stack.cli(&[arguments, &["-o", "json"]].concat()).await.ok()).unwrap()
}

#[tokio::test]
async fn manifests_as_people_save_them_mean_what_a_clean_one_does() {
    let stack = Stack::start().await;
    assert!(stack.apply_ready(CLEAN).await.starts_with("firewall/web created\n"));
    let merged = CLEAN.replace("- {protocol: TCP, port: 80,", "- &web {protocol: TCP, port: 80,").replace(
        r#"{protocol: TCP, port: 443, sources: [192.0.2.0/24], description: "café"}"#,
        "{<<: *web, port: 443}",
    );
    let kubectl = "  name: web\n  resourceVersion: \"7\"\n  creationTimestamp: null\n  annotations: {a: b}\n";
    let mut variants = vec![
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
        format!("# first\n---\n---\n{}...\n---\n# last\n", CLEAN.replace("spec:\n", "spec: # what it is\n")),
        CLEAN.replace('"', ""),
        CLEAN.replace("TCP", "tcp").replace("port: 80", "port: '80'"),
        CLEAN.replace("  name: web\n", kubectl),
        merged,
    ];
    for arguments in [
        ["get", "fw", "web", "-oyaml"],
        ["get", "fw", "web", "-ojson"],
        ["get", "fw", "-o", "yaml"],
        ["get", "fw", "-o", "json"],
    ] {
        variants.push(stack.cli(&arguments).await.ok());
    }
    let utf16: Vec<u8> = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for variant in variants.into_iter().map(String::into_bytes).chain([utf16]) {
        let said = stack.cli_with_input(&["apply", "-f", "-"], &variant).await.ok();
        assert_eq!(said, "firewall/web unchanged\n", "{}", String::from_utf8_lossy(&variant));
    }
    let web = json_of(&stack, &["get", "firewall/web"]).await;
    assert_eq!((&web["metadata"]["generation"], &web["metadata"]["labels"]["c"]), (&json!(1), &json!("1.10")));
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_bad_manifest_is_refused_with_its_place_and_nothing_is_applied() {
    let stack = Stack::start().await;
    let file = stack.scratch().join("bad.yaml");
    let ranges = "{nodeSelector: {nodeSelectorTerms: [{matchExpresions: []}]}, perNodeHostBits: 8, ipv4: 10.0.0.0/8}";
    for (bad, complaint) in [
        (manifest("Network", "a", "{cidr: [10.0.0.0/8]}"), r#"spec.cidr: unknown field: did you mean "cidrs"?"#),
        (manifest("Netwrok", "a", "{}"), r#"kind: unknown kind "Netwrok": did you mean "Network"?"#),
        (manifest("Network", "a", "{mtu: large}"), "spec.mtu: expected a whole number"),
        (manifest("Network", "a", "{mtu: 01500}"), "spec.mtu: 01500 is octal"),
        (manifest("Network", "a", "{cidrs: [10.0.0.0/33]}"), "spec.cidrs[0]"),
        (manifest("Network", "a", "{mtu: 1500, mtu: 1400}"), "duplicate mapping key `mtu`"),
        (manifest("Network", "a, labels: {a: null}", "{}"), "metadata.labels.a: expected text"),
        (manifest("Network", "a", "{cidrs: [}"), "line 4"),
        (manifest("Allocation", "a", "{pool: good, cidrs: [10.0.0.300]}"), "spec.cidrs[0]"),
        (manifest("Network", "a", "{mtu:\u{a0}1500}"), "a no-break space"),
        (manifest("Allocation", "a", "{pool: missing}"), "missing"),
        (manifest("MachineGroup", "a", "{}"), "kind: only Fairlead"),
        (
            manifest("ClusterCIDR", "a", ranges).replace("fairlead.dev", "networking.x-k8s.io"),
            "nodeSelectorTerms[0].matchExpresions",
        ),
        (pool("good"), "the same resource is also at"),
    ] {
        fs::write(&file, pool("good") + &bad).unwrap();
        let said = stack.cli(&["apply", "-f", file.to_str().unwrap()]).await.failed();
        assert!(["bad.yaml", "document 2", complaint].iter().all(|part| said.contains(part)), "{bad}{said}");
        assert_eq!(json_of(&stack, &["get", "pools"]).await["items"], json!([]), "{bad}");
    }

    let levels = (1..30).map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}, *a{0}]\n", level - 1));
    let expanding = "a0: &a0 [x]\n".to_owned() + &levels.collect::<String>();
    assert!(stack.cli_with_input(&["apply", "-f", "-"], expanding).await.failed().contains("document 1"));
    stack.assert_clean().await;
}

#[tokio::test]
async fn documents_apply_and_delete_in_any_order_and_number() {
    let stack = Stack::start().await;
    let allocations = (0..1200).map(|index| manifest("Allocation", &format!("a{index}"), "{pool: late}"));
    let file = allocations.collect::<String>() + &manifest("Allocation", "by-labels", "{}") + &pool("late");
    let preview = stack.cli_with_input(&["apply", "-f", "-", "--dry-run"], &file).await.ok();
    assert!(preview.starts_with("addresspool/late created (dry run)\n"), "{preview:.200}");
    assert_eq!(stack.cli(&["get", "pools"]).await.ok(), "");

    assert_eq!(stack.apply_ready(&file).await.matches(" created\n").count(), 1202);
    assert_eq!(stack.cli(&["get", "alloc", "--no-headers"]).await.ok().lines().count(), 1201);
    stack.cli_with_input(&["delete", "-f", "-", "--wait"], &file).await.ok();
    assert_eq!(stack.cli(&["get", "pools", "-o", "name"]).await.ok(), "");
    stack.cli_with_input(&["delete", "-f", "-", "--wait"], &file).await.ok();
    assert!(stack.cli(&["doctor"]).await.ok().starts_with("No findings"));
}

#[tokio::test]
async fn a_wait_that_times_out_says_what_holds_it_up() {
    let stack = Stack::start().await;
    let machine = manifest("Machine", "lost", "{image: idle, ports: [{network: nowhere}]}");
    stack.apply(&machine).await;
    stack.wait_until("lost", "is judged", |it: &fairlead_proto::v1::Machine| !it.status.conditions.is_empty()).await;
    let said = stack.cli_with_input(&["apply", "-f", "-", "--wait", "--timeout", "1s"], &machine).await.failed();
    assert!(said.contains("machine/lost is not Ready") && said.contains("nowhere"), "{said}");
    let said = stack.cli_with_input(&["apply", "-f", "-", "--wait=Redy"], pool("held")).await.failed();
    assert!(said.contains(r#"nothing has the condition "Redy""#), "{said}");

    let held =
        Allocation::new("held", fairlead_proto::v1::AllocationSpec { pool: "held".into(), ..Default::default() });
    stack.client.apply(held.owned_by("terraform")).await.unwrap();
    assert!(stack.cli(&["delete", "alloc", "held"]).await.failed().contains("terraform"));
    let said = stack.cli(&["delete", "pool", "held", "--wait", "--timeout", "3s"]).await.failed();
    assert!(said.contains("addresspool/held is not gone") && said.contains("llocation"), "{said}");
    let (pool, allocation) =
        (["delete", "pool", "held", "--wait", "--ignore-not-found"], ["delete", "alloc", "held", "--force"]);
    let (pool, allocation) = tokio::join!(stack.cli(&pool), stack.cli(&allocation));
    assert_eq!((pool.code, allocation.code), (Some(0), Some(0)));
    assert!(stack.cli(&["delete", "pool", "held"]).await.failed().contains("does not exist"));
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_watch_outlives_a_restart_and_every_command_ends_quietly_with_its_reader() {
    let stack = Stack::start().await;
    stack.apply_ready(&pool("first")).await;
    let mut watch = stack.command().args(["get", "pools", "--watch"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    assert!(lines.next_line().await.unwrap().unwrap().starts_with("NAME    STATUS"));
    assert!(lines.next_line().await.unwrap().unwrap().starts_with("first   Ready"));
    stack.restart("ipam").await;
    stack.apply(&pool("second")).await;
    assert!(lines.next_line().await.unwrap().unwrap().starts_with("second"));
    drop(lines);
    assert!(watch.wait().await.unwrap().success());

    let file = stack.scratch().join("pools.yaml");
    fs::write(&file, pool("third") + &pool("fourth")).unwrap();
    for arguments in
        [&["apply", "-f", file.to_str().unwrap()][..], &["get", "pools"], &["describe", "pools"], &["crds"]]
    {
        let closed = std::io::pipe().unwrap().1;
        let mut command: Command = stack.command();
        let ended = command
            .args(arguments)
            .stdout(closed)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
            .wait_with_output()
            .await
            .unwrap();
        assert_eq!((ended.status.code(), &*ended.stderr), (Some(0), &b""[..]), "{arguments:?}");
    }
    assert_eq!(stack.cli(&["get", "pools", "-o", "name"]).await.ok().lines().count(), 4);
    stack.assert_clean().await;
}

#[tokio::test]
async fn users_text_never_steers_the_terminal() {
    let stack = Stack::start().await;
    let hostile = "\u{1b}[2J\u{9b}1m\r\u{202e}\u{7f}";
    let machine = json!({
        "apiVersion": "fairlead.dev/v1", "kind": "Allocation", "metadata": {"name": "a", "owner": hostile},
        "spec": {"cidrs": ["10.0.0.0/24"]},
    });
    let escaped = machine.to_string().replace('\u{9b}', "\\u009b").replace('\u{7f}', "\\u007f");
    stack.apply(&escaped).await;
    let mut printed =
        stack.cli_with_input(&["apply", "-f", "-"], escaped.replace("cidrs", "\\u001b[2J")).await.failed();
    for arguments in [&["get", "alloc", "-o", "wide"][..], &["describe", "alloc", "a"], &["delete", "alloc", "a"]] {
        let ran = stack.cli(arguments).await;
        printed += &(ran.stdout + &ran.stderr);
    }
    for format in ["json", "yaml"] {
        let saved = stack.cli(&["get", "alloc", "-o", format]).await.ok();
        assert_eq!(stack.apply(&saved).await.lines().next(), Some("allocation/a unchanged"));
        printed += &saved;
    }
    assert!(!printed.contains(['\u{1b}', '\u{9b}', '\r', '\u{202e}', '\u{7f}']), "{printed:?}");
    stack.assert_clean().await;
}

#[tokio::test]
async fn describe_shows_a_balancers_path_and_puts_the_cause_first() {
    let stack = Stack::start().await;
    run(stack.command().args(["apply", "--wait", "-f"]).arg(repository("examples/quickstart.yaml")), "").await.ok();
    let described = stack.cli(&["describe", "lb", "web"]).await.ok();
    let steps = ["clients", "→ frontend", "(active", "→ TCP port 80", ":8080   healthy", "Conditions:", "Spec:"];
    assert!(
        steps.map(|step| described.find(step).unwrap_or_else(|| panic!("{step}\n{described}"))).is_sorted(),
        "{described}"
    );

    stack.client.apply(Firewall::new("web", Default::default())).await.unwrap();
    stack
        .wait_until("web", "has no healthy endpoint", |it: &fairlead_proto::v1::LoadBalancer| {
            it.status.healthy == "0/2"
        })
        .await;
    let described = stack.cli(&["describe", "lb", "web"]).await.ok();
    let cause = described.lines().nth(2).unwrap();
    assert!(
        cause.starts_with("Cause:") && cause.contains("no healthy endpoint") && cause.contains("198.18.2."),
        "{described}"
    );
    stack.assert_clean().await;
}
