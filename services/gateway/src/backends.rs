//! Hands a call to the services that the descriptors name. Messages pass through undecoded.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use fairlead_proto::v1::{DiagnoseResponse, Finding, system_service};
use fairlead_proto::{Code, Error, Result};
use fairlead_rpc::{Caller, Channel, Router};
use http::header::{AUTHORIZATION, CONTENT_TYPE, TE};
use http::{HeaderMap, HeaderValue};
use http_body_util::{BodyExt, Full};
use prost::Message;
use tonic::Status;
use tonic::body::Body;

use crate::routes::Route;

pub(crate) const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");
/// A flag for compression, and a length.
pub(crate) const FRAME_HEADER: usize = 5;

pub(crate) enum Backend {
    Local(Arc<Router>),
    Remote(Channel),
}

pub(crate) struct Backends(pub(crate) HashMap<&'static str, Backend>);

impl Backends {
    /// `body` is framed for gRPC. So is the reply's, which ends with its status.
    pub(crate) async fn send(&self, route: &Route, caller: &Caller, body: Bytes) -> Result<http::Response<Body>> {
        if let [service] = route.served_by.as_slice() {
            return self.send_to(service, route, caller, body).await;
        }
        // Concatenated protobuf messages read as one, with their lists joined.
        let ask = async |service| match self.ask(service, route, caller, body.clone()).await {
            Err(error) if route.path == system_service::DIAGNOSE.path => Ok(silence(service, &error)),
            Err(error) => Err(Error { message: format!("{service}: {}", error.message), ..error }),
            reply => reply,
        };
        let replies = futures::future::join_all(route.served_by.iter().map(String::as_str).map(ask)).await;
        let merged = replies.into_iter().collect::<Result<Vec<_>>>()?.concat();
        let ok = HeaderMap::from_iter([(Status::GRPC_STATUS, HeaderValue::from_static("0"))]);
        let body = Full::new(frame(&merged)).with_trailers(std::future::ready(Some(Ok(ok))));
        let mut response = http::Response::new(Body::new(body));
        response.headers_mut().insert(CONTENT_TYPE, GRPC);
        Ok(response)
    }

    /// One encoded message for another.
    pub(crate) async fn call(&self, route: &Route, caller: &Caller, message: &[u8]) -> Result<Bytes> {
        only_message(self.send(route, caller, frame(message)).await?).await
    }

    async fn ask(&self, service: &str, route: &Route, caller: &Caller, body: Bytes) -> Result<Bytes> {
        only_message(self.send_to(service, route, caller, body).await?).await
    }

    /// None of the client's headers go along, so it can claim nothing in them.
    async fn send_to(
        &self,
        service: &str,
        route: &Route,
        caller: &Caller,
        body: Bytes,
    ) -> Result<http::Response<Body>> {
        let mut request = http::Request::post(&route.path).body(Body::new(Full::new(body))).map_err(Error::internal)?;
        let headers = request.headers_mut();
        headers.extend([(CONTENT_TYPE, GRPC), (TE, HeaderValue::from_static("trailers"))]);
        caller.write_headers(headers)?;
        if let Some(secret) = &caller.token {
            let mut bearer = HeaderValue::from_str(&format!("Bearer {secret}")).map_err(Error::internal)?;
            bearer.set_sensitive(true);
            headers.insert(AUTHORIZATION, bearer);
        }
        match self.0.get(service).ok_or_else(|| Error::internal(format!("there is no service {service:?}")))? {
            Backend::Local(router) => Ok(router.clone().handle(request).await),
            Backend::Remote(channel) => Ok(channel.send(request).await?.map(Body::new)),
        }
    }
}

fn silence(service: &str, error: &Error) -> Bytes {
    let finding = Finding {
        subject: service.to_owned(),
        problem: format!("it could not be checked: {error}"),
        remedy: "see whether it runs, and read its log".to_owned(),
    };
    DiagnoseResponse { findings: vec![finding], services: Vec::new() }.encode_to_vec().into()
}

pub(crate) fn frame(message: &[u8]) -> Bytes {
    let mut framed = Vec::with_capacity(FRAME_HEADER + message.len());
    framed.put_u8(0);
    framed.put_u32(message.len() as u32);
    framed.put_slice(message);
    framed.into()
}

/// The error that these headers or trailers tell of.
pub(crate) fn failure(headers: &HeaderMap) -> Option<Error> {
    Status::from_header_map(headers).filter(|status| status.code() != Code::Ok).map(Error::from)
}

async fn only_message(response: http::Response<Body>) -> Result<Bytes> {
    let (head, body) = response.into_parts();
    let body = body.collect().await?;
    if let Some(error) = failure(body.trailers().unwrap_or(&head.headers)) {
        return Err(error);
    }
    let mut message = body.to_bytes();
    if message.len() < FRAME_HEADER {
        return Err(Error::unavailable("the reply broke off"));
    }
    message.advance(FRAME_HEADER);
    Ok(message)
}
