//! Typed calls to the gateway or to a service.

use std::sync::Arc;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use fairlead_proto::v1::{DeleteRequest, DeleteResponse, GetRequest, ListRequest, WatchEvent, WatchRequest};
use fairlead_proto::{
    ApplyRequest, ApplyResponse, Code, Error, Kind, ListResponse, Result, Spec, Streaming, Unary, WatchResponse,
};
use futures::{StreamExt, TryStreamExt};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue};
use prost::Message;
use tonic::client::Grpc;
use tonic::metadata::MetadataMap;

use crate::codec::Encoded;
use crate::telemetry::trace::Cause;
use crate::{Channel, Replies, caller};

const DEADLINE: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: usize = 256 << 20;

#[derive(Clone)]
pub struct Client {
    channel: Channel,
    headers: Arc<HeaderMap>,
    patience: Duration,
}

#[derive(Clone, Debug)]
pub enum Watched<K> {
    Put(K),
    Delete(K),
    Synced,
}

impl Client {
    pub fn new(channel: Channel) -> Self {
        Self { channel, headers: Arc::default(), patience: Duration::ZERO }
    }

    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    pub fn with_token(&self, token: &str) -> Result<Self> {
        let unreadable =
            |_| Error::new(Code::Unauthenticated, "BadToken", "the token has characters that no token has");
        let mut value = HeaderValue::from_str(&format!("Bearer {}", token.trim())).map_err(unreadable)?;
        value.set_sensitive(true);
        Ok(self.with_header(http::header::AUTHORIZATION, value))
    }

    /// # Panics
    /// If `project` is no valid name. Check a user's input with `fields::name` first.
    pub fn in_project(&self, project: &str) -> Self {
        self.with_header(caller::PROJECT, HeaderValue::from_str(project).expect("a project's name is ASCII"))
    }

    /// Puts its calls in that trace, for a process that records none of its own.
    pub fn in_trace(&self, traceparent: &str) -> Self {
        let mut client = self.clone();
        Cause::from_text(traceparent).write_header(Arc::make_mut(&mut client.headers));
        client
    }

    fn with_header(&self, name: http::HeaderName, value: HeaderValue) -> Self {
        let mut client = self.clone();
        Arc::make_mut(&mut client.headers).insert(name, value);
        client
    }

    /// Repeats calls that got no answer, for this long. Only for calls that are safe to repeat.
    pub fn patient(&self, patience: Duration) -> Self {
        Self { patience, ..self.clone() }
    }

    pub async fn call<Request: Message, Reply: Message + Default>(
        &self,
        method: Unary<Request, Reply>,
        request: &Request,
    ) -> Result<Reply> {
        decode(self.call_encoded(PathAndQuery::from_static(method.path), request.encode_to_vec()).await?)
    }

    pub async fn stream<Request: Message, Reply: Message + Default + 'static>(
        &self,
        method: Streaming<Request, Reply>,
        request: &Request,
    ) -> Result<Replies<Reply>> {
        let replies = self.stream_encoded(PathAndQuery::from_static(method.path), request.encode_to_vec()).await?;
        Ok(replies.map(|reply| decode(reply?)).boxed())
    }

    /// For callers that know their messages only from the descriptors.
    pub async fn call_encoded(&self, path: PathAndQuery, request: Vec<u8>) -> Result<Bytes> {
        self.persist(|| async {
            Ok(self.grpc().unary(self.request(request.clone()), path.clone(), Encoded).await?.into_inner())
        })
        .await
    }

    pub async fn stream_encoded(&self, path: PathAndQuery, request: Vec<u8>) -> Result<Replies<Bytes>> {
        self.persist(|| async {
            let replies = self.grpc().server_streaming(self.request(request.clone()), path.clone(), Encoded).await?;
            Ok(replies.into_inner().map_err(Error::from).boxed())
        })
        .await
    }

    fn grpc(&self) -> Grpc<Channel> {
        Grpc::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    fn request(&self, message: Vec<u8>) -> tonic::Request<Vec<u8>> {
        let mut headers = (*self.headers).clone();
        Cause::current().write_header(&mut headers);
        tonic::Request::from_parts(MetadataMap::from_headers(headers), http::Extensions::new(), message)
    }

    async fn persist<T, Call: Future<Output = Result<T>>>(&self, call: impl Fn() -> Call) -> Result<T> {
        let late = |_| Error::new(Code::DeadlineExceeded, "Timeout", format!("no answer within {DEADLINE:?}"));
        let attempt = || async { tokio::time::timeout(DEADLINE, call()).await.map_err(late)? };
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(25))
            .with_max_delay(Duration::from_millis(500))
            .with_total_delay(Some(self.patience))
            .without_max_times();
        attempt.retry(pauses).when(|error| error.is_transient() || error.reason == "RateLimited").await
    }

    pub async fn apply<K: Kind>(&self, resource: K) -> Result<K> {
        Ok(self.apply_request(&ApplyRequest { resource, validate_only: false }).await?.resource)
    }

    pub async fn apply_request<K: Kind>(&self, request: &ApplyRequest<K>) -> Result<ApplyResponse<K>> {
        self.call(Unary::new(K::Spec::PATHS.apply), request).await
    }

    pub async fn get<K: Kind>(&self, name: &str) -> Result<Option<K>> {
        match self.call(Unary::new(K::Spec::PATHS.get), &GetRequest { name: name.to_owned() }).await {
            Err(error) if error.code == Code::NotFound => Ok(None),
            found => found.map(Some),
        }
    }

    /// All pages.
    pub async fn list<K: Kind>(&self, selector: &str) -> Result<Vec<K>> {
        self.pages(K::Spec::PATHS.list, selector).await
    }

    pub(crate) async fn pages<K: Message + Default + std::fmt::Debug>(
        &self,
        path: &'static str,
        selector: &str,
    ) -> Result<Vec<K>> {
        let mut request = ListRequest { selector: selector.to_owned(), page_size: u32::MAX, ..ListRequest::default() };
        let mut items = Vec::new();
        loop {
            let page: ListResponse<K> = self.call(Unary::new(path), &request).await?;
            items.extend(page.items);
            if page.next_page_token.is_empty() {
                return Ok(items);
            }
            request.page_token = page.next_page_token;
        }
    }

    /// Deletes what `owner` owns under that name. What does not exist is gone.
    pub async fn delete<K: Kind>(&self, name: &str, owner: &str) -> Result<DeleteResponse> {
        let request =
            DeleteRequest { name: name.to_owned(), owner: Some(owner.to_owned()), ..DeleteRequest::default() };
        match self.call(Unary::new(K::Spec::PATHS.delete), &request).await {
            Err(error) if error.code == Code::NotFound => {
                Ok(DeleteResponse { gone: true, ..DeleteResponse::default() })
            }
            reply => reply,
        }
    }

    /// One watch, which ends with an error when its connection does. `Mirror` keeps one going.
    pub async fn watch<K: Kind>(&self, request: &WatchRequest) -> Result<Replies<Watched<K>>> {
        let replies = self.stream(Streaming::new(K::Spec::PATHS.watch), request).await?;
        let read = |reply: WatchResponse<K>| match (reply.event(), reply.resource) {
            (WatchEvent::Delete, Some(resource)) => Watched::Delete(resource),
            (_, Some(resource)) => Watched::Put(resource),
            (_, None) => Watched::Synced,
        };
        Ok(replies.map_ok(read).boxed())
    }
}

fn decode<Reply: Message + Default>(reply: Bytes) -> Result<Reply> {
    Reply::decode(reply).map_err(Error::internal)
}
