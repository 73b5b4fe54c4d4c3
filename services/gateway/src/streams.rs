//! Relays a stream for as long as its token is good and its client reads.

use std::time::{Duration, SystemTime};

use fairlead_proto::{Code, Error, Result};
use fairlead_rpc::Replies;
use futures::StreamExt;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::access::{self, Claim};
use crate::frames::Framed;
use crate::limits::Seat;
use crate::routes::Route;
use crate::{Gateway, call};

/// A client that reads nothing for this long, with every buffer on the way full, is dropped.
const STALL: Duration = Duration::from_secs(10);
/// Timers do not follow a change of the wall clock, so a far expiry is looked at again.
const RECHECK: Duration = Duration::from_secs(600);

/// A task does the relaying, because a stream whose client has stalled is not polled.
pub(crate) fn relay(
    gateway: &'static Gateway,
    route: &'static Route,
    claim: Claim,
    replies: Replies<Vec<Framed>>,
    seat: Seat,
) -> Replies<Vec<Framed>> {
    let (sender, mut receiver) = mpsc::channel(1);
    let task = AbortOnDropHandle::new(tokio::spawn(async move {
        tokio::select! {
            biased;
            error = lapse(gateway, route, &claim) => Err(error),
            () = fairlead_rpc::shutdown_signal() => Err(Error::unavailable("the gateway is shutting down")),
            ended = pump(replies, sender) => ended.inspect_err(call::count_refusal),
        }
    }));
    Box::pin(async_stream::try_stream! {
        let _seat = seat;
        while let Some(replies) = receiver.recv().await {
            yield replies;
        }
        task.await.map_err(Error::internal)??;
    })
}

async fn pump(mut replies: Replies<Vec<Framed>>, client: mpsc::Sender<Vec<Framed>>) -> Result<()> {
    while let Some(replies) = replies.next().await {
        let slow = |_| {
            Error::new(Code::ResourceExhausted, "SlowWatcher", format!("nothing was read for {STALL:?}: watch again"))
        };
        client.send_timeout(replies?, STALL).await.map_err(slow)?;
    }
    Ok(())
}

/// Resolves when the same call would be refused.
async fn lapse(gateway: &Gateway, route: &Route, claim: &Claim) -> Error {
    let mut commits = gateway.store.subscribe();
    loop {
        let expiry = match access::decide(&gateway.store.view(), &gateway.operator, claim, route) {
            Ok(grant) => grant.identity.expiry(),
            Err(error) => return error,
        };
        let left = expiry.map_or(RECHECK, |expiry| expiry.duration_since(SystemTime::now()).unwrap_or_default());
        _ = tokio::time::timeout(left.min(RECHECK), commits.recv()).await;
    }
}
