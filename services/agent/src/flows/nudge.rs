//! Makes idle TCP connections known to the cloud's firewall at the successor's ports.
//!
//! That firewall picks a connection up from data or an ACK, but drops a FIN or a reset that comes first. So the machine
//! that has handed over sends each end an ACK from outside the window. TCP answers it with a true one, which goes to
//! the successor. The successor cannot ask for itself: its firewall would learn the false sequence numbers.

use std::io;
use std::time::Duration;

use super::packet::{RawSockets, empty_ack};
use crate::config::Tag;
use crate::kernel::conntrack::{Conntrack, Flow};

/// A pause follows so many connections, or their answers would crowd out the traffic.
const BURST: usize = 50;
const PAUSE: Duration = Duration::from_millis(1);
/// Linux answers one such ACK in 500 ms.
const BETWEEN_ROUNDS: Duration = Duration::from_millis(600);

/// Call it once the neighbours know where the addresses went.
pub async fn nudge(wanted: fn(&Flow) -> bool) {
    // After only one packet each way, the firewall would forget a connection in 5 minutes.
    let twice = move || -> io::Result<()> {
        if round(wanted)? > 0 {
            std::thread::sleep(BETWEEN_ROUNDS);
            round(wanted)?;
        }
        Ok(())
    };
    if let Ok(Err(error)) = tokio::task::spawn_blocking(twice).await {
        tracing::warn!("cannot nudge idle connections: {error}");
    }
}

/// Returns how many connections it nudged.
fn round(wanted: fn(&Flow) -> bool) -> io::Result<usize> {
    let (raw, mut count) = (RawSockets::open()?, 0_usize);
    Conntrack::open()?.each(|flow, _| {
        if !flow.is_open() || !wanted(&flow) {
            return;
        }
        let front = (flow.key.destination(), flow.key.client, Tag::DEFAULT);
        let back = flow.translation.map(|it| (it.source, it.endpoint, flow.network));
        for (from, to, network) in back.into_iter().chain([front]) {
            raw.send(&empty_ack(from, to), to.ip(), Some(network));
        }
        count += 1;
        if count.is_multiple_of(BURST) {
            std::thread::sleep(PAUSE);
        }
    })?;
    Ok(count)
}
