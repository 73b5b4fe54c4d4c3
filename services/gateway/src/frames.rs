//! gRPC's framing, which is all of a message that the gateway needs to understand.

use bytes::{BufMut, Bytes, BytesMut};
use fairlead_proto::{Code, Error, Result};
use fairlead_rpc::Replies;
use http::{HeaderMap, HeaderValue};
use http_body_util::BodyExt;
use tonic::Status;
use tonic::body::Body;

pub(crate) const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");
/// A flag for compression, and a length.
pub(crate) const HEADER: usize = 5;

/// One whole, uncompressed message behind its header.
#[derive(Clone)]
pub(crate) struct Framed(Bytes);

impl Framed {
    pub(crate) fn new(message: &[u8]) -> Self {
        let mut framed = Vec::with_capacity(HEADER + message.len());
        framed.put_u8(0);
        framed.put_u32(message.len() as u32);
        framed.put_slice(message);
        Self(framed.into())
    }

    pub(crate) fn parse(body: Bytes) -> Result<Self> {
        match (body.first(), length(&body)) {
            (Some(0), Some(length)) if length == body.len() => Ok(Self(body)),
            (Some(1), _) => Err(Error::new(Code::Unimplemented, "Compressed", "send messages without compression")),
            _ => Err(Error::invalid("", "the body is not one gRPC message")),
        }
    }

    pub(crate) fn message(&self) -> &[u8] {
        &self.0[HEADER..]
    }

    pub(crate) fn into_bytes(self) -> Bytes {
        self.0
    }
}

/// Of the first frame, with its header.
fn length(bytes: &[u8]) -> Option<usize> {
    bytes.first_chunk::<HEADER>().map(|[_, length @ ..]| HEADER + u32::from_be_bytes(*length) as usize)
}

/// How a call ended, by its last headers.
fn status(headers: &HeaderMap) -> Result<()> {
    if headers.get(Status::GRPC_STATUS).is_some_and(|code| code == "0") {
        return Ok(());
    }
    Err(Status::from_header_map(headers).map_or_else(|| Error::unavailable("the reply broke off"), Error::from))
}

/// A call that is refused has its status in the first headers.
fn accepted(response: http::Response<Body>) -> Result<Body> {
    if response.headers().contains_key(Status::GRPC_STATUS) {
        status(response.headers())?;
    }
    Ok(response.into_body())
}

pub(crate) async fn only_reply(response: http::Response<Body>) -> Result<Framed> {
    let body = accepted(response)?.collect().await?;
    status(body.trailers().unwrap_or(&HeaderMap::new()))?;
    Framed::parse(body.to_bytes()).map_err(Error::internal)
}

/// The replies of a stream, as many at a time as have arrived whole. So it can be ended between any two items.
pub(crate) fn replies(response: http::Response<Body>) -> Result<Replies<Vec<Framed>>> {
    let mut body = accepted(response)?;
    Ok(Box::pin(async_stream::try_stream! {
        let (mut pending, mut trailers) = (BytesMut::new(), HeaderMap::new());
        while let Some(frame) = body.frame().await {
            match frame.map_err(Error::from)?.into_data() {
                Ok(data) => pending.put(data),
                Err(frame) => trailers = frame.into_trailers().unwrap_or_default(),
            }
            let mut whole = Vec::new();
            while let Some(length) = length(&pending).filter(|length| *length <= pending.len()) {
                whole.push(Framed(pending.split_to(length).freeze()));
            }
            if !whole.is_empty() {
                yield whole;
            }
        }
        status(&trailers)?;
    }))
}
