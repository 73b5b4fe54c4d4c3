//! Networks and machines, on the host cloud and in the OpenStack lab.

mod contract;
mod host;
mod openstack;

/// Manifests from one line each: `Kind name {spec}`.
fn manifests(lines: &str) -> String {
    let document = |line: &str| {
        let [kind, name, spec] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{line} has no spec") };
        format!("---\napiVersion: fairlead.dev/v1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec: {spec}\n")
    };
    lines.lines().map(str::trim).filter(|line| !line.is_empty()).map(document).collect()
}

/// Waits until `Ready` is false for this reason, and gives its message.
async fn blocked<K: fairlead_proto::Kind>(stack: &fairlead_tests::Stack, name: &str, reason: &str) -> String {
    let ready = |it: &K| it.condition(fairlead_proto::READY).cloned().unwrap_or_default();
    ready(&stack.wait_until(name, &format!("is blocked by {reason}"), |it| ready(it).reason == reason).await).message
}

async fn delete_all(stack: &fairlead_tests::Stack, yaml: &str) {
    stack.cli_with_input(&["delete", "-f", "-", "--wait"], yaml).await.ok();
    stack.assert_clean().await;
}
