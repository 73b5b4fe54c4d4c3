//! `make bench`: each benchmark prints its figures beside their targets.

mod addresses;
mod balancers;
mod dataplane;
mod firewalls;
mod gateway;
mod host;
mod kube;
mod openstack;
mod report;
mod width;

use clap::{Parser, ValueEnum};

#[derive(Parser)]
struct Args {
    /// All of them by default
    benchmark: Option<Benchmark>,
    /// Only this part of the benchmark
    part: Option<String>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Benchmark {
    Addresses,
    Firewalls,
    Balancers,
    Dataplane,
    Gateway,
    Host,
    Openstack,
    Kube,
    Width,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Args { benchmark, part } = Args::parse();
    let part = part.as_deref();
    for benchmark in benchmark.as_ref().map_or(Benchmark::value_variants(), std::slice::from_ref) {
        println!("\n== {benchmark:?}");
        match benchmark {
            Benchmark::Addresses => addresses::run(part).await,
            Benchmark::Firewalls => firewalls::run(part).await,
            Benchmark::Balancers => balancers::run(part).await,
            Benchmark::Dataplane => dataplane::run(part).await,
            Benchmark::Gateway => gateway::run(part).await,
            Benchmark::Host => host::run(part).await,
            Benchmark::Openstack => openstack::run(part).await,
            Benchmark::Kube => kube::run(part).await,
            Benchmark::Width => width::run(part).await,
        }?;
    }
    Ok(())
}
