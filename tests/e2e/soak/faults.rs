//! One fault after another, each of which is mended before the next.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fairlead_proto::Kind;
use fairlead_proto::v1::LoadBalancer;
use fairlead_tests::{HostMachine, PATIENCE, Stack};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use tokio::time::sleep;

use super::{STEADY, SURVIVORS};

const MORTALS: [&str; 5] = ["gateway", "ipam", "lbm", "firewall", "host"];
/// In one group. Each makes the next replacement wait twice as long.
const MAX_DEATHS: u32 = 5;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Fault {
    KillService,
    FreezeService,
    KillPostgres,
    StopPostgres,
    KillAgent,
    FreezeAgent,
    PowerOff,
}

/// Gives how often each fault happened. Every kind comes once before any comes again.
pub async fn run(stack: &Stack, mut random: StdRng, end: Instant, after_each: impl AsyncFn()) -> BTreeMap<Fault, u32> {
    use Fault::*;
    let mut deck =
        [KillService, KillService, FreezeService, KillPostgres, StopPostgres, KillAgent, FreezeAgent, PowerOff];
    let (started, mut counts, mut deaths) = (Instant::now(), BTreeMap::new(), BTreeMap::new());
    while Instant::now() < end {
        deck.shuffle(&mut random);
        for fault in deck {
            // Long enough, at times, for a lease to run out.
            let outage = Duration::from_secs_f64(12.0 * random.random::<f64>().powi(3));
            let (mortal, balancer) = (*MORTALS.choose(&mut random).unwrap(), *STEADY.choose(&mut random).unwrap());
            let (any, seat) =
                (*[&MORTALS[..], &SURVIVORS].concat().choose(&mut random).unwrap(), random.random_range(0..2));
            let deaths: &mut u32 = deaths.entry(balancer).or_default();
            let due = f64::from(MAX_DEATHS) * started.elapsed().div_duration_f64(end - started).min(1.0);
            match (fault, sound_machine(stack, balancer, seat).await) {
                (KillService | KillPostgres, _) => {
                    stack.kill(if fault == KillService { mortal } else { "postgres" });
                    sleep(outage / 4).await;
                }
                (FreezeService, _) => {
                    stack.freeze(any);
                    sleep(outage).await;
                    stack.thaw(any);
                }
                (StopPostgres, _) => stack.terminate("postgres").await,
                (KillAgent, Some(machine)) => machine.kill_agent(),
                (FreezeAgent, Some(machine)) => {
                    machine.freeze_agent(true);
                    sleep(outage.min(Duration::from_secs(7))).await;
                    machine.freeze_agent(false);
                }
                (PowerOff, Some(machine)) if f64::from(*deaths) < due => {
                    *deaths += 1;
                    machine.power_off();
                }
                _ => continue,
            }
            println!("{:?}: {fault:?} ({mortal}, {any}, {balancer}, {outage:?})", started.elapsed());
            *counts.entry(fault).or_default() += 1;
            stack.up().await;
            after_each().await;
        }
    }
    counts
}

/// None while the group is short of a machine, since losing the last one would rightly lose its flows.
async fn sound_machine(stack: &Stack, balancer: &str, seat: usize) -> Option<HostMachine> {
    let balancer = stack.client.patient(PATIENCE).get::<LoadBalancer>(balancer).await.unwrap().unwrap();
    let machines = &balancer.status.machines;
    let whole = balancer.is_ready() && !balancer.is("Degraded") && machines.len() == 2;
    (whole && machines.iter().all(|it| it.current)).then(|| stack.machine(&machines[seat].name))
}
