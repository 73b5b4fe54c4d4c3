//! Hands a call to the services that the descriptors name. Messages pass through undecoded.

use std::sync::Arc;
use std::time::Duration;

use fairlead_proto::v1::{DiagnoseResponse, Finding, system_service};
use fairlead_proto::{Error, Result};
use fairlead_rpc::telemetry::trace::Cause;
use fairlead_rpc::{Caller, Channel, Replies, Router};
use http::HeaderValue;
use http::header::{AUTHORIZATION, CONTENT_TYPE, TE};
use http_body_util::Full;
use prost::Message;
use tonic::body::Body;

use crate::frames::{self, Framed, GRPC};
use crate::limits::{self, CALLS_PER_SERVICE, DEADLINE, Tally};
use crate::routes::Route;

/// Leaves time to say which of several services did not answer.
const EACH_SERVICE: Duration = DEADLINE.saturating_sub(Duration::from_secs(3));

pub(crate) enum Transport {
    Local(Arc<Router>),
    /// Streams have connections of their own, so that however many there are, calls get through.
    Remote {
        calls: Channel,
        streams: Channel,
    },
}

pub(crate) struct Backend {
    pub(crate) name: &'static str,
    pub(crate) transport: Transport,
    pub(crate) in_flight: Tally,
}

pub(crate) struct Backends(pub(crate) Vec<Backend>);

impl Backends {
    fn named(&self, name: &str) -> Result<&Backend> {
        self.0.iter().find(|it| it.name == name).ok_or_else(|| Error::internal(format!("there is no service {name:?}")))
    }

    pub(crate) async fn call(&self, route: &Route, caller: &Caller, request: Framed) -> Result<Framed> {
        match route.served_by.as_slice() {
            [service] => self.named(service)?.call(route, caller, request).await,
            _ => Box::pin(self.call_all(route, caller, request)).await,
        }
    }

    /// Concatenated protobuf messages read as one, with their lists joined.
    async fn call_all(&self, route: &Route, caller: &Caller, request: Framed) -> Result<Framed> {
        let ask = async |service: &String| {
            let reply =
                tokio::time::timeout(EACH_SERVICE, self.named(service)?.call(route, caller, request.clone())).await;
            match reply.unwrap_or_else(|_| Err(Error::unavailable(format!("no answer within {EACH_SERVICE:?}")))) {
                Ok(reply) => Ok(reply.message().to_vec()),
                Err(error) if route.path == system_service::DIAGNOSE.path => Ok(silence(service, &error)),
                Err(error) => Err(Error { message: format!("{service}: {}", error.message), ..error }),
            }
        };
        let asked: Vec<_> = route.served_by.iter().map(ask).collect();
        let replies = futures::future::join_all(asked).await.into_iter().collect::<Result<Vec<_>>>()?;
        Ok(Framed::new(&replies.concat()))
    }

    pub(crate) async fn stream(&self, route: &Route, caller: &Caller, request: Framed) -> Result<Replies<Vec<Framed>>> {
        let [service] = route.served_by.as_slice() else { return Err(Error::internal("a stream needs one service")) };
        frames::replies(self.named(service)?.send(route, caller, request).await?)
    }
}

impl Backend {
    async fn call(&self, route: &Route, caller: &Caller, request: Framed) -> Result<Framed> {
        let _held =
            self.in_flight.take(CALLS_PER_SERVICE).ok_or_else(|| limits::overloaded(self.name, CALLS_PER_SERVICE))?;
        frames::only_reply(self.send(route, caller, request).await?).await
    }

    /// None of the client's headers go along, so it can claim nothing in them.
    async fn send(&self, route: &Route, caller: &Caller, request: Framed) -> Result<http::Response<Body>> {
        let mut request = http::Request::new(Body::new(Full::new(request.into_bytes())));
        (*request.method_mut(), *request.uri_mut()) = (http::Method::POST, route.uri.clone());
        let headers = request.headers_mut();
        headers.reserve(6);
        headers.extend([(CONTENT_TYPE, GRPC), (TE, HeaderValue::from_static("trailers"))]);
        caller.write_headers(headers)?;
        Cause::current().write_header(headers);
        if let Some(secret) = &caller.token {
            let mut bearer = HeaderValue::from_str(&format!("Bearer {secret}")).map_err(Error::internal)?;
            bearer.set_sensitive(true);
            headers.insert(AUTHORIZATION, bearer);
        }
        let channel = match &self.transport {
            Transport::Local(router) => return Ok(Box::pin(router.clone().handle(request)).await),
            Transport::Remote { streams, .. } if route.streams => streams,
            Transport::Remote { calls, .. } => calls,
        };
        let lost = |error: Error| Error::unavailable(format!("{}: {error}", self.name));
        Ok(channel.send(request).await.map_err(lost)?.map(Body::new))
    }
}

fn silence(service: &str, error: &Error) -> Vec<u8> {
    let finding = Finding {
        subject: service.to_owned(),
        problem: format!("it could not be checked: {error}"),
        remedy: "see whether it runs, and read its log".to_owned(),
    };
    DiagnoseResponse { findings: vec![finding], services: Vec::new() }.encode_to_vec()
}
