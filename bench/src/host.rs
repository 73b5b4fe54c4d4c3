//! What the host cloud adds to every other figure: the time to change a rule, and to boot a machine.

use std::time::Instant;

use fairlead_tests::Stack;
use fairlead_tests::host_cloud::{HostCloud, network, port, tcp};

use crate::report::{Target, figure, median, milliseconds};

const MACHINES: u32 = 200;
const CHANGES: u32 = 50;

pub async fn run(_: Option<&str>) -> anyhow::Result<()> {
    let stack = Stack::start().await;
    let cloud = HostCloud::of(&stack);
    let net = cloud.create("net", network(&["198.18.0.0/24"], "")).await;
    let mut boots = Vec::new();
    for count in 1..=MACHINES {
        let group = cloud.group("own").await;
        cloud.add_rules(&group, (1..10).map(tcp).collect()).await?;
        let started = Instant::now();
        cloud.machine("idle", "idle", [port(&net, &[&format!("198.18.0.{count}")], Some(&[&group]))]).await;
        boots.push(milliseconds(started));
        if [1, MACHINES].contains(&count) {
            let mut changes = Vec::new();
            for number in 0..CHANGES {
                let started = Instant::now();
                cloud.add_rules(&group, vec![tcp(1000 + number)]).await?;
                changes.push(milliseconds(started));
            }
            figure(&format!("rule change, machines: {count} (median)"), median(&changes), "ms", Target::None);
        }
    }
    figure(&format!("port and machine, {MACHINES} in turn (median)"), median(&boots), "ms", Target::None);
    Ok(())
}
