//! Keeps the kernel's rule set as planned.
//!
//! An agent that does not know what the kernel holds, because it has just started or a step failed, builds a second
//! table and swaps the two in one transaction. So does one whose sets are full, or that starts or stops tracking
//! connections. Flows live in conntrack, and notice nothing.

mod plan;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use plan::Plan;
pub use plan::{Circumstances, Tracking};
use tokio::io::AsyncWriteExt;
use tokio::sync::{Mutex, MutexGuard};

use crate::config::{FrontendPort, Protocol, from_octets};
use crate::decision::Decision;
use crate::kernel::netlink::{self, Batch, Netlink};
use crate::kernel::settings;

const TABLES: [&str; 2] = ["fairlead_a", "fairlead_b"];
/// In a user namespace a transaction must fit a socket's default buffer, and text grows threefold on the way there.
const MAX_SCRIPT_BYTES: usize = 60_000;
/// The netfilter log group that gets the packets to relay.
pub const RELAY_GROUP: u16 = 1;

pub type Hold<'a> = MutexGuard<'a, ()>;
pub type Counters = HashMap<FrontendPort, Counts>;

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub connections: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
}

pub struct Rules {
    /// None if unknown.
    installed: RefCell<Option<Plan>>,
    table: Cell<&'static str>,
    netlink: RefCell<Netlink>,
    /// A swap and a hold wait for each other, since a new table would lack the hold.
    swap: Mutex<()>,
}

impl Rules {
    pub fn open() -> Result<Self> {
        let netlink = Netlink::open()?.into();
        let rules = Self { installed: None.into(), table: TABLES[1].into(), netlink, swap: Mutex::default() };
        rules.find_table();
        Ok(rules)
    }

    /// Turns to the table that is in force.
    pub fn find_table(&self) {
        self.table.set(TABLES[usize::from(!self.has_hooks(TABLES[0]))]);
    }

    /// Whether the rules in force leave the connection table out.
    pub fn are_bare(&self) -> bool {
        self.has_hooks(self.table.get()) && !self.has_rules(self.table.get(), "steer")
    }

    /// `front` is the index of the default network's link. One call at a time.
    pub async fn apply(&self, decision: &Decision, circumstances: &Circumstances<'_>, front: u32) -> Result<()> {
        let bare = circumstances.tracking == Tracking::Off;
        let installed = self.installed.take().filter(|it| it.has_room_for(decision) && it.bare == bare);
        let (fresh, before) = (installed.is_none(), installed.unwrap_or_default());
        let plan = Plan::new(decision, circumstances, &before);
        if plan.idle != before.idle {
            settings::track_connections(plan.idle.tcp, plan.idle.udp)?;
        }
        if fresh || plan.proxies != before.proxies {
            settings::favour_sockets(plan.proxies)?;
        }
        let old = self.table.get();
        if fresh {
            let _swapping = self.swap.lock().await;
            let new = TABLES[usize::from(old == TABLES[0])];
            let (chains, hooks) = match bare {
                true => ("", include_str!("bare.nft")),
                false => (include_str!("translation.nft"), include_str!("hooks.nft")),
            };
            let table = include_str!("table.nft").replace("$room", &plan.room.to_string()) + chains;
            let mut steps = vec![clear("delete", new) + &expand(&table, new, front)];
            steps.extend(plan.steps_from(&before, new, &self.counters().unwrap_or_default()));
            steps.push(expand(&[hooks, include_str!("admit.nft")].concat(), new, front) + &clear("flush", old));
            run(steps).await?;
            self.table.set(new);
            // A deleted table's rules run on for a moment with its maps empty, and would refuse every new flow.
            nft(&clear("delete", old)).await?;
        } else {
            run(plan.steps_from(&before, old, &Counters::new())).await?;
        }
        self.installed.replace(Some(plan));
        Ok(())
    }

    /// Makes the next `apply` start afresh if someone has removed the rules. Returns whether it will.
    pub fn audit(&self) -> bool {
        let lost = !self.has_hooks(self.table.get());
        if lost {
            self.installed.take();
        }
        lost
    }

    /// Drops new TCP connections, whose clients will try again. It wears off, in case the agent dies meanwhile.
    pub async fn hold(&self) -> Result<Hold<'_>> {
        let hold = self.swap.lock().await;
        nft(&format!("add element inet {} holding {{ 6 timeout 5s }}", self.table.get())).await.map(|()| hold)
    }

    pub async fn release(&self, _: Hold<'_>) -> Result<()> {
        nft(&format!("flush set inet {} holding", self.table.get())).await
    }

    /// Read over netlink, since `nft` takes fifty times as long to list a set.
    pub fn counters(&self) -> std::io::Result<Counters> {
        const GET_ELEMENTS: u16 = 10 << 8 | 13;
        type Note = fn(&mut Counts, [u64; 2]);
        let mut counters = Counters::new();
        let fields: [(&str, Note); 3] = [
            ("connections", |counts, [_, packets]| counts.connections = packets),
            ("in", |counts, [bytes, _]| counts.bytes_in = bytes),
            ("out", |counts, [bytes, _]| counts.bytes_out = bytes),
        ];
        for (name, note) in fields {
            for (protocol, ip) in [Protocol::Tcp, Protocol::Udp].into_iter().flat_map(|it| [(it, "ip"), (it, "ip6")]) {
                let request = Batch::one(GET_ELEMENTS, netlink::DUMP, libc::NFPROTO_INET as u8, |out| {
                    out.text(1, self.table.get()).text(2, &format!("{name}_{protocol}_{ip}"));
                });
                self.netlink.borrow_mut().dump(&request, |message| {
                    let elements = netlink::attributes(netlink::find(message, &[3]));
                    for (frontend, counted) in elements.filter_map(|(_, element)| read_counter(element, protocol)) {
                        note(counters.entry(frontend).or_default(), counted);
                    }
                })?;
            }
        }
        Ok(counters)
    }

    fn has_hooks(&self, table: &str) -> bool {
        self.has_rules(table, "admit")
    }

    fn has_rules(&self, table: &str, chain: &str) -> bool {
        const GET_RULES: u16 = 10 << 8 | 7;
        let request = Batch::one(GET_RULES, netlink::DUMP, libc::NFPROTO_INET as u8, |out| {
            out.text(1, table).text(2, chain);
        });
        let mut found = false;
        self.netlink.borrow_mut().dump(&request, |_| found = true).is_ok() && found
    }
}

/// Gives bytes and packets. The port in an element's key is padded to four bytes.
fn read_counter(element: &[u8], protocol: Protocol) -> Option<(FrontendPort, [u64; 2])> {
    let [address @ .., high, low, _, _] = netlink::find(element, &[1, 1]) else { return None };
    let [_, counted @ ..] = netlink::index::<3>(netlink::find(element, &[7, 2])).map(netlink::number);
    Some((FrontendPort { address: from_octets(address)?, protocol, port: u16::from_be_bytes([*high, *low]) }, counted))
}

/// Works whether or not the table exists.
fn clear(verb: &str, table: &str) -> String {
    format!("add table inet {table}\n{verb} table inet {table}\n")
}

fn expand(template: &str, table: &str, front: u32) -> String {
    let template = template.replace("$table", table).replace("$front", &front.to_string());
    let mut script = String::new();
    for line in template.replace("$relay", &RELAY_GROUP.to_string()).lines() {
        let mut variants: Vec<String> = Vec::new();
        for l4 in ["tcp", "udp"] {
            for (ip, address) in [("ip", "ipv4_addr"), ("ip6", "ipv6_addr")] {
                let variant = line.replace("$l4", l4).replace("$ip", ip).replace("$addr", address) + "\n";
                if !variants.contains(&variant) {
                    variants.push(variant);
                }
            }
        }
        script.extend(variants);
    }
    script
}

async fn run(steps: Vec<String>) -> Result<()> {
    let mut script = String::new();
    for step in steps {
        if !script.is_empty() && script.len() + step.len() > MAX_SCRIPT_BYTES {
            nft(&std::mem::take(&mut script)).await?;
        }
        script += &step;
    }
    if script.is_empty() { Ok(()) } else { nft(&script).await }
}

/// One transaction.
async fn nft(script: &str) -> Result<()> {
    let mut command = tokio::process::Command::new("nft");
    command.args(["-f", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut nft = command.spawn().context("cannot run nft, which is in the package nftables")?;
    nft.stdin.take().expect("it is piped").write_all(script.as_bytes()).await?;
    let output = nft.wait_with_output().await?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "nft failed: {}", complaint.lines().take(2).collect::<Vec<_>>().join(": "));
    Ok(())
}
