//! Packets through a balancer with its defaults, beside plain routing and tuned proxies on the same topology.

mod backend;
mod failover;
mod load;
mod proxies;
mod scene;

use std::time::Duration;

use anyhow::Result;

use self::load::{Load, Sample};
use self::scene::{Scene, Shape, Way};
use crate::report::{Target, figure, median, ratio, wanted};

const ROUNDS: usize = 13;
/// Two proxies are within a few percent of each other, and one round's ratio is off by a tenth.
const PROXY_ROUNDS: usize = 41;
const SLICE: Duration = Duration::from_secs(1);
/// Each way gets 60 s of churn, in turns.
const CHURN: (usize, Duration) = (12, Duration::from_secs(5));

pub async fn run(only: Option<&str>) -> Result<()> {
    let plain = Shape { listeners: 1, endpoints: 2, proxied: false, guarded: false };
    for (part, shape) in [
        ("plain", plain),
        ("listeners", Shape { listeners: 1000, ..plain }),
        ("endpoints", Shape { endpoints: 5000, ..plain }),
    ] {
        if wanted(only, part) {
            println!("-- {part}: {shape:?}");
            compare(&Scene::start(shape).await?).await?;
        }
    }
    for (part, guarded) in [("proxy", false), ("guarded-proxy", true)] {
        if wanted(only, part) {
            let shape = Shape { proxied: true, guarded, ..plain };
            println!("-- {part}: {shape:?}");
            proxy(&Scene::start(shape).await?).await?;
        }
    }
    if wanted(only, "churn") {
        churn(&Scene::start(Shape { endpoints: 4, ..plain }).await?).await?;
    }
    if wanted(only, "failover") {
        failover::gap(&Scene::start(plain).await?).await?;
    }
    if wanted(only, "stress") {
        failover::under_cpu_load(&Scene::start(plain).await?).await?;
    }
    Ok(())
}

/// Each way's samples of one load, a round each.
struct Results(Vec<(Way, Vec<Sample>)>);

impl Results {
    fn of(&self, way: Way, pick: impl Fn(&Sample) -> f64) -> Vec<f64> {
        self.0.iter().filter(|(it, _)| *it == way).flat_map(|(_, samples)| samples).map(pick).collect()
    }

    fn rates(&self, way: Way) -> Vec<f64> {
        self.of(way, |it| it.rate)
    }

    /// Microseconds beyond plain routing's.
    fn added(&self, way: Way, pick: fn(&Sample) -> f64) -> f64 {
        let rounds = self.of(way, pick).into_iter().zip(self.of(Way::Routing, pick));
        median(&rounds.map(|(ours, routing)| 1e6 * (ours - routing)).collect::<Vec<_>>())
    }

    fn report_added(&self, load: Load, what: &str, pick: fn(&Sample) -> f64, target: Target) {
        let (name, _) = load.title();
        for (way, _) in self.0.iter().filter(|(way, _)| *way != Way::Routing) {
            figure(&format!("{name}: {what} added by {way:?}"), self.added(*way, pick), "µs", Target::None);
        }
        let share = self.added(Way::Fairlead, pick) / self.added(Way::HAProxy, pick);
        figure(&format!("{name}: {what} added, against HAProxy's"), share, "x", target);
    }

    fn report_rates(&self, load: Load, peer: Way, target: Target) {
        let (name, unit) = load.title();
        for (way, _) in &self.0 {
            figure(&format!("{name}: {way:?}"), median(&self.rates(*way)), unit, Target::None);
        }
        figure(&format!("{name}: against {peer:?}"), ratio(&self.rates(Way::Fairlead), &self.rates(peer)), "x", target);
        if load != Load::Bulk {
            let failed = self.of(Way::Fairlead, |it| it.failed).iter().sum();
            figure(&format!("{name}: failed through Fairlead"), failed, "", Target::AtMost(0.0));
        }
    }
}

/// Every load, by each way in turn.
async fn measure(scene: &Scene, ways: &[Way], rounds: usize) -> Result<impl Iterator<Item = (Load, Results)>> {
    let mut results = Load::ALL.map(|load| (load, Results(ways.iter().map(|way| (*way, Vec::new())).collect())));
    for _ in 0..rounds {
        for (index, way) in ways.iter().enumerate() {
            let turn = scene.turn(*way).await?;
            for (load, results) in &mut results {
                let address = if *load == Load::Bulk { turn.for_bulk } else { turn.address };
                results.0[index].1.push(load.run(&scene.client, address, SLICE).await?);
            }
        }
    }
    Ok(results.into_iter())
}

async fn compare(scene: &Scene) -> Result<()> {
    for (load, results) in measure(scene, &Way::available(), ROUNDS).await? {
        match load {
            Load::RoundTrips => results.report_added(load, "time", |it| 1.0 / it.rate, Target::AtMost(0.2)),
            Load::Bulk => results.report_rates(load, Way::Routing, Target::AtLeast(0.95)),
            Load::Requests | Load::Connections => {
                results.report_rates(load, Way::HAProxy, Target::AtLeast(1.3));
                let bound = ratio(&results.rates(Way::Routing), &results.rates(Way::HAProxy));
                figure(&format!("{}: routing itself, against HAProxy", load.title().0), bound, "x", Target::None);
                results.report_added(load, "CPU", |it| it.cpu, Target::AtMost(0.4));
            }
        }
    }
    let small = scene.shape.endpoints * scene.shape.listeners < 100;
    report_memory(scene, if small { Target::AtMost(20.0) } else { Target::None }).await
}

/// With PROXY protocol, beside the faster peer alone.
async fn proxy(scene: &Scene) -> Result<()> {
    for (load, results) in measure(scene, &[Way::HAProxy, Way::Fairlead], PROXY_ROUNDS).await? {
        let target = if load == Load::RoundTrips { Target::None } else { Target::AtLeast(1.0) };
        results.report_rates(load, Way::HAProxy, target);
    }
    report_memory(scene, Target::AtMost(20.0)).await
}

async fn report_memory(scene: &Scene, target: Target) -> Result<()> {
    figure("the active agent, resident", scene.agent_mib().await?, "MiB", target);
    Ok(())
}

/// New connections without a pause, while an endpoint leaves or comes back twice a second.
async fn churn(scene: &Scene) -> Result<()> {
    let mut results = Results([Way::HAProxy, Way::Fairlead].map(|way| (way, Vec::new())).into());
    for _ in 0..CHURN.0 {
        for (way, samples) in &mut results.0 {
            let turn = scene.turn(*way).await?;
            let edits = async {
                let mut pace = tokio::time::interval(Duration::from_millis(500));
                for present in [false, true].into_iter().cycle() {
                    pace.tick().await;
                    scene.set_last_endpoint(*way, present).await?;
                }
                anyhow::Ok(())
            };
            tokio::select! {
                sample = Load::Connections.run(&scene.client, turn.address, CHURN.1) => samples.push(sample?),
                ended = edits => ended?,
            }
        }
    }
    for (way, _) in &results.0 {
        figure(&format!("60 s of churn: {way:?}"), median(&results.rates(*way)), "conn/s", Target::None);
        let target = if *way == Way::Fairlead { Target::AtMost(0.0) } else { Target::None };
        figure(
            &format!("60 s of churn: failed through {way:?}"),
            results.of(*way, |it| it.failed).iter().sum(),
            "",
            target,
        );
    }
    let share = ratio(&results.rates(Way::Fairlead), &results.rates(Way::HAProxy));
    figure("60 s of churn: against HAProxy", share, "x", Target::AtLeast(1.3));
    Ok(())
}
