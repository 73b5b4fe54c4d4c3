//! The kernel settings that a balancer machine needs.

use std::fmt::Display;
use std::fs;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::OWN_PORTS;

/// A flow with its translation and its place in the hash table.
const FLOW_BYTES: u64 = 400;

pub fn prepare_machine() -> Result<()> {
    let files = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files })?;
    set_all(&[
        // Moving addresses are always on the loopback, and a machine answers for one only while it is on the link too.
        ("ipv4/conf/all/arp_ignore", 1),
        ("ipv4/conf/all/arp_announce", 2),
        // Together these spare each forwarded packet a second route look-up.
        ("ipv4/conf/all/rp_filter", 0),
        ("ipv4/conf/all/accept_local", 1),
        ("ipv4/conf/all/send_redirects", 0),
        // Every UDP client of an empty listener is refused, and every sender learns of a narrow path.
        ("ipv4/icmp_ratelimit", 0),
        ("ipv6/icmp/ratelimit", 0),
        ("ipv4/tcp_tw_reuse", 1),
        ("ipv6/conf/all/accept_dad", 0),
    ])?;
    set("ipv4/ip_local_port_range", format_args!("{} {}", OWN_PORTS.start(), OWN_PORTS.end()))?;

    // A quarter of the memory. Inside a namespace the size is the host's to choose, and the kernel refuses.
    let memory = rustix::system::sysinfo();
    let flows = (memory.totalram * u64::from(memory.mem_unit) / 4 / FLOW_BYTES).min(1 << 21);
    if set("netfilter/nf_conntrack_buckets", flows / 2).and_then(|()| set("netfilter/nf_conntrack_max", flows)).is_ok()
    {
        tracing::info!(flows, "sized the connection table");
    }
    Ok(())
}

pub fn prepare_link(name: &str) -> Result<()> {
    set(&format!("ipv4/conf/{name}/rp_filter"), 0)?;
    set(&format!("ipv4/conf/{name}/send_redirects"), 0)?;
    set(&format!("ipv6/conf/{name}/accept_ra"), 0)?;
    set(&format!("ipv6/conf/{name}/accept_dad"), 0)
}

pub fn forward() -> Result<()> {
    set_all(&[("ipv4/ip_forward", 1), ("ipv6/conf/all/forwarding", 1)])
}

/// Looking for a packet's socket first spares a proxied packet its route look-up, and is wasted on a forwarded one.
pub fn favour_sockets(favour: bool) -> Result<()> {
    set("ipv4/ip_early_demux", u32::from(favour))
}

/// The arguments are the default idle timeouts, in seconds.
pub fn track_connections(tcp: u32, udp: u32) -> Result<()> {
    let settings = [
        ("events", 0),
        // A packet from the middle of an unknown connection must not be dealt to some endpoint.
        ("tcp_loose", 0),
        ("tcp_be_liberal", 1),
        // An adopted connection's entry may have taken its sequence numbers from a nudge.
        ("tcp_ignore_invalid_rst", 1),
        ("tcp_timeout_established", tcp),
        // One side may go on sending for long after the other has finished.
        ("tcp_timeout_close_wait", tcp),
        ("tcp_timeout_syn_sent", 20),
        ("tcp_timeout_syn_recv", 20),
        // A closed connection holds a SNAT port: at the usual 120 s, 500 connections a second would use them all.
        ("tcp_timeout_time_wait", 1),
        ("tcp_timeout_close", 1),
        ("udp_timeout", udp),
        ("udp_timeout_stream", udp),
    ];
    settings.into_iter().try_for_each(|(name, value)| set(&format!("netfilter/nf_conntrack_{name}"), value))
}

/// The connection table's entries, and its capacity.
pub fn table_use() -> Result<(usize, usize)> {
    let get =
        |name| anyhow::Ok(fs::read_to_string(format!("/proc/sys/net/netfilter/nf_conntrack_{name}"))?.trim().parse()?);
    Ok((get("count")?, get("max")?))
}

fn set_all(settings: &[(&str, u32)]) -> Result<()> {
    settings.iter().try_for_each(|(name, value)| set(name, value))
}

fn set(name: &str, value: impl Display) -> Result<()> {
    let file = format!("/proc/sys/net/{name}");
    fs::write(&file, value.to_string()).with_context(|| format!("cannot write {file}"))
}
