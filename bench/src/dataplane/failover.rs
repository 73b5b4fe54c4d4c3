//! How long traffic stops when the active machine fails, and whether load alone moves it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fairlead_proto::v1::LoadBalancer;
use fairlead_tests::{HostMachine, PATIENCE};
use tokio::time::{interval, timeout};

use super::load::Load;
use super::scene::Scene;
use crate::report::{Target, figure, median, milliseconds, percentile};

const STRESS: Duration = Duration::from_secs(300);
/// Between tries, each on a new connection, so that TCP's own backoff is not measured.
const PACE: Duration = Duration::from_millis(2);
const COURSE: Duration = Duration::from_secs(1);

pub async fn gap(scene: &Scene) -> Result<()> {
    for (what, links) in
        [("its default network", &[0_usize][..]), ("its other network", &[1]), ("all networks", &[0, 1])]
    {
        let mut gaps = Vec::new();
        for _ in 0..5 {
            let active = settled(scene).await?;
            let victim = active.clone();
            gaps.push(longest_gap(scene, move || links.iter().for_each(|link| victim.cut_link(*link))).await?);
            links.iter().for_each(|link| active.mend_link(*link));
        }
        figure(&format!("gap when the active machine loses {what}, median"), median(&gaps), "ms", Target::None);
        figure("  the longest of five", percentile(&gaps, 1.0), "ms", Target::AtMost(250.0));
    }
    let mut gaps = Vec::new();
    for _ in 0..3 {
        let active = settled(scene).await?;
        let victim = active.name().to_owned();
        gaps.push(longest_gap(scene, move || active.power_off()).await?);
        let replaced = |it: &LoadBalancer| it.status.machines.iter().all(|machine| machine.name != victim);
        scene.stack.wait_until("web", "has dropped its dead machine", replaced).await;
    }
    figure(
        "gap when the active machine dies, the longest of three",
        percentile(&gaps, 1.0),
        "ms",
        Target::AtMost(250.0),
    );
    Ok(())
}

/// The active machine, once traffic has been steady for a while.
async fn settled(scene: &Scene) -> Result<HostMachine> {
    scene.settled().await;
    scene.turn(super::Way::Fairlead).await?;
    Ok(scene.settled().await.remove(0))
}

/// Milliseconds between two answers, at most, while the fault takes its course.
async fn longest_gap(scene: &Scene, fault: impl FnOnce() + Send + 'static) -> Result<f64> {
    let (started, mut answered, mut longest) = (Instant::now(), Instant::now(), 0.0_f64);
    let (fault, mut pace) = (tokio::task::spawn_blocking(fault), interval(PACE));
    while answered - started < COURSE {
        pace.tick().await;
        if timeout(PACE * 2, scene.client.get(scene.frontend())).await.is_ok_and(|reply| reply.is_ok()) {
            longest = longest.max(milliseconds(std::mem::replace(&mut answered, Instant::now())));
        }
        ensure!(started.elapsed() < PATIENCE, "no machine took over");
    }
    Ok(fault.await.map(|()| longest)?)
}

/// Four spinning threads a core, and all the requests that the rest of the time allows.
pub async fn under_cpu_load(scene: &Scene) -> Result<()> {
    static SPINNING: AtomicBool = AtomicBool::new(true);
    let machines = scene.settled().await;
    let changes = || machines.iter().map(|it| it.console().matches("changed role").count()).sum::<usize>();
    let before = changes();
    for _ in 0..4 * std::thread::available_parallelism()?.get() {
        std::thread::spawn(|| {
            while SPINNING.load(Ordering::Relaxed) {
                std::hint::spin_loop()
            }
        });
    }
    let sample = Load::Requests.run(&scene.client, scene.frontend(), STRESS).await;
    SPINNING.store(false, Ordering::Relaxed);
    figure("5 minutes of full CPU load: failed requests", sample?.failed, "", Target::AtMost(0.0));
    figure("5 minutes of full CPU load: changes of role", (changes() - before) as f64, "", Target::AtMost(0.0));
    Ok(())
}
