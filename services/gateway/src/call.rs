//! The way of every call, over gRPC or REST: identity, permission, limits, the service, the audit log.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use fairlead_proto::v1::{Role, agent_service, project_service};
use fairlead_proto::{Code, Error, Result};
use fairlead_rpc::telemetry::metrics::{self, Counter, Label, Timer};
use fairlead_rpc::telemetry::trace::{self, Cause};
use fairlead_rpc::{MAX_REQUEST_BYTES, Replies};
use http_body_util::BodyExt;
use tokio::time::timeout;
use tonic::body::Body;
use tracing::Instrument;

use crate::access::{self, Claim, Grant};
use crate::frames::{self, Framed};
use crate::limits::{BYTES_PER_CALL, DEADLINE, Slot};
use crate::routes::Route;
use crate::{Gateway, streams};

static REQUESTS: Timer =
    Timer::new("fairlead_request_duration_seconds", "Calls to the gateway, and streams that it began");
pub(crate) static REFUSALS: Counter = Counter::new("fairlead_refusals", "Calls and watches that met a limit");
pub(crate) const LIMIT_REASONS: [&str; 6] =
    ["RateLimited", "Overloaded", "TooManyWatches", "TooManyResources", "TooLarge", "SlowWatcher"];

/// How long a stranger's call waits for this replica to catch up with the others.
const CATCH_UP: Duration = Duration::from_secs(2);

/// Where a call comes from.
pub(crate) struct Origin {
    pub(crate) claim: Claim,
    pub(crate) deadline: Duration,
    peer: Option<SocketAddr>,
    cause: Cause,
}

impl Origin {
    pub(crate) fn of(request: &http::request::Parts) -> Self {
        let (claim, cause) = (Claim::read(&request.headers), Cause::from_headers(&request.headers));
        Self { claim, deadline: DEADLINE, peer: request.extensions.get().copied(), cause }
    }
}

pub(crate) enum Reply {
    /// The slot is to be dropped when the reply has been sent.
    One(Framed, Slot),
    Many(Replies<Vec<Framed>>),
}

/// Keeps a large reply on its project's account for as long as its client leaves it unread.
pub(crate) fn charged(reply: Bytes, slot: Slot) -> Bytes {
    struct Charged {
        reply: Bytes,
        _slot: Slot,
    }
    impl AsRef<[u8]> for Charged {
        fn as_ref(&self) -> &[u8] {
            &self.reply
        }
    }
    if reply.len() < BYTES_PER_CALL / 16 { reply } else { Bytes::from_owner(Charged { reply, _slot: slot }) }
}

pub(crate) fn count_refusal(error: &Error) {
    if let Some(reason) = LIMIT_REASONS.into_iter().find(|reason| *reason == error.reason) {
        REFUSALS.add(1, &[Label::new("reason", reason)]);
    }
}

impl Gateway {
    /// `decode` makes the request of the body, which is not read until the call is allowed.
    pub(crate) async fn perform(
        &'static self,
        route: &'static Route,
        origin: Origin,
        body: Body,
        decode: impl FnOnce(Bytes) -> Result<Framed>,
    ) -> Result<Reply> {
        let (started, span) = (Instant::now(), trace::call(&route.path));
        let span = if origin.cause.is_none() { span } else { origin.cause.adopt(span) };
        let work = timeout(origin.deadline, self.serve(route, &origin, body, decode)).instrument(span.clone());
        let reply = work.await.unwrap_or_else(|_| {
            Err(Error::new(Code::DeadlineExceeded, "Timeout", format!("no answer within {:?}", origin.deadline)))
        });
        let code = reply.as_ref().map_err(|error| error.code).err().unwrap_or(Code::Ok);
        REQUESTS.record(started.elapsed(), &[Label::new("method", route.name()), metrics::code(code)]);
        trace::ended(&span, code);
        reply.inspect_err(count_refusal)
    }

    async fn serve(
        &'static self,
        route: &'static Route,
        origin: &Origin,
        body: Body,
        decode: impl FnOnce(Bytes) -> Result<Framed>,
    ) -> Result<Reply> {
        let mut view = self.store.view();
        let grant = match access::decide(&view, &self.operator, &origin.claim, route) {
            Ok(grant) => grant,
            Err(error) => {
                let grant = Box::pin(self.reconsider(route, origin, error)).await?;
                view = self.store.view();
                grant
            }
        };
        let mut slot = self.limits.admit(&grant, &view)?;
        let seat = route.streams.then(|| self.limits.seat(&grant, &view)).transpose()?;
        drop(view);
        let request = decode(read(body, &mut slot).await?)?;
        if let Some(seat) = seat {
            let replies = Box::pin(self.backends.stream(route, &grant.caller, request)).await?;
            return Ok(Reply::Many(streams::relay(self, route, origin.claim.clone(), replies, seat)));
        }

        // An agent's reports are status, which changes all the time and is nobody's decision.
        let audited = route.writes && (grant.caller.role != Role::Agent || route.path == agent_service::RENEW.path);
        let entry = audited.then(|| self.audit.begin(route, &grant, origin.peer, request.clone())).transpose()?;
        let reply = self.forward(route, &grant, request).await;
        entry.into_iter().for_each(|entry| entry.end(reply.as_ref().err()));
        let reply = reply?;
        // A write has happened, and its client must hear so.
        slot.carry(0, reply.message().len()).or_else(|error| if route.writes { Ok(()) } else { Err(error) })?;
        Ok(Reply::One(reply, slot))
    }

    async fn forward(&self, route: &Route, grant: &Grant, request: Framed) -> Result<Framed> {
        if route.path == project_service::DELETE.path {
            Box::pin(self.check_deletion(request.message())).await?;
        }
        self.backends.call(route, &grant.caller, request).await
    }

    /// A token or a project may have been made a moment ago, through another replica.
    async fn reconsider(&self, route: &Route, origin: &Origin, mut error: Error) -> Result<Grant> {
        if !self.denials.allows() {
            return Err(error);
        }
        if origin.claim.has_token()
            && let Ok(Ok(view)) = timeout(CATCH_UP, self.store.latest_view()).await
        {
            match access::decide(&view, &self.operator, &origin.claim, route) {
                Ok(grant) => return Ok(grant),
                Err(latest) => error = latest,
            }
        }
        let identity = access::identify(&self.store.view(), &self.operator, &origin.claim).ok();
        self.audit.denied(route, identity.as_ref(), origin.peer, &origin.claim.project, &error);
        Err(error)
    }
}

async fn read(mut body: Body, slot: &mut Slot) -> Result<Bytes> {
    let mut whole = BytesMut::new();
    while let Some(frame) = body.frame().await {
        let Ok(data) = frame?.into_data() else { continue };
        let length = whole.len() + data.len();
        if length > MAX_REQUEST_BYTES + frames::HEADER {
            let message = format!("the request is over the limit of {} MiB", MAX_REQUEST_BYTES >> 20);
            return Err(Error::new(Code::ResourceExhausted, "TooLarge", message));
        }
        slot.carry(whole.len(), length)?;
        whole.extend_from_slice(&data);
    }
    Ok(whole.freeze())
}
