//! Calls over gRPC.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use fairlead_proto::{Error, Result};
use futures::{StreamExt, stream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue};
use http_body::Frame;
use http_body_util::StreamBody;
use tonic::Status;
use tonic::body::Body;

use crate::Gateway;
use crate::call::{self, Origin, Reply};
use crate::frames::{Framed, GRPC};

pub(crate) async fn answer(gateway: &'static Gateway, request: http::Request<Body>) -> http::Response<Body> {
    let body = match perform(gateway, request).await {
        Err(error) => return Status::from(error).into_http(),
        Ok(Reply::One(reply, slot)) => {
            let frames = [Frame::data(call::charged(reply.into_bytes(), slot)), trailers(None)];
            Body::new(StreamBody::new(stream::iter(frames.map(Ok::<_, Infallible>))))
        }
        Ok(Reply::Many(replies)) => {
            let frames = replies.map(|replies| match replies {
                Ok(replies) => {
                    Frame::data(Bytes::from(replies.into_iter().map(Framed::into_bytes).collect::<Vec<_>>().concat()))
                }
                Err(error) => trailers(Some(error)),
            });
            // Nothing is sent after the first trailers.
            Body::new(StreamBody::new(frames.chain(stream::iter([trailers(None)])).map(Ok::<_, Infallible>)))
        }
    };
    let mut response = http::Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, GRPC);
    response
}

async fn perform(gateway: &'static Gateway, request: http::Request<Body>) -> Result<Reply> {
    let (head, body) = request.into_parts();
    let route = gateway.routes.find(head.uri.path())?;
    let mut origin = Origin::of(&head);
    if let Some(asked) = head.headers.get("grpc-timeout").and_then(|value| parse_timeout(value.to_str().ok()?)) {
        origin.deadline = origin.deadline.min(asked);
    }
    gateway.perform(route, origin, body, Framed::parse).await
}

fn trailers(error: Option<Error>) -> Frame<Bytes> {
    let mut trailers = HeaderMap::new();
    match error {
        Some(error) => Status::from(error).add_header(&mut trailers).expect("a status is encoded to fit a header"),
        None => _ = trailers.insert(Status::GRPC_STATUS, HeaderValue::from_static("0")),
    }
    Frame::trailers(trailers)
}

fn parse_timeout(text: &str) -> Option<Duration> {
    let (number, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(number.parse().ok()?)
}
