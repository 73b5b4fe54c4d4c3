//! Networks and machines, on the host cloud and in the OpenStack lab.

pub mod balancers;
mod contract;
mod credentials;
mod faults;
mod host;
mod machines;

use fairlead_proto::{Kind, READY};
use fairlead_tests::Stack;

/// Manifests from one line each: `Kind name {spec}`.
fn manifests(lines: &str) -> String {
    let document = |line: &str| {
        let [kind, name, spec] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{line} has no spec") };
        fairlead_tests::manifest(kind, name, spec)
    };
    lines.lines().map(str::trim).filter(|line| !line.is_empty()).map(document).collect()
}

/// Waits until `Ready` is false for this reason, and gives its message.
async fn blocked<K: Kind>(stack: &Stack, name: &str, reason: &str) -> String {
    let ready = |it: &K| it.condition(READY).cloned().unwrap_or_default();
    ready(&stack.wait_until(name, &format!("is blocked by {reason}"), |it| ready(it).reason == reason).await).message
}

async fn delete_all(stack: &Stack, yaml: &str) {
    stack.cli_with_input(&["delete", "-f", "-", "--wait"], yaml).await.ok();
    stack.assert_clean().await;
}

/// As `manifests`, in the cloud `lab`, and with its image and flavor where the kind has them.
fn in_lab(lines: &str) -> String {
    let add = |line: &str| match line.split_whitespace().next() {
        Some("Machine" | "LoadBalancer") if !line.contains("flavor:") => {
            line.replacen('{', "{cloud: lab, image: tiny, flavor: tiny, ", 1)
        }
        Some("AddressPool" | "FirewallRule") => line.to_owned(),
        _ => line.replacen('{', "{cloud: lab, ", 1),
    };
    manifests(&lines.lines().map(add).collect::<Vec<_>>().join("\n"))
}
