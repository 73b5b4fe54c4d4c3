//! Maps RPC paths to typed handlers.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use fairlead_proto::{Code, Error, Result, Streaming, Unary};
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt};
use prost::Message;
use tonic::Status;
use tonic::body::Body;
use tonic::server::Grpc;
use tracing::Instrument;

use crate::codec::Encoded;
use crate::telemetry::metrics::{self, Label, Timer};
use crate::telemetry::trace::{self, Cause};
use crate::{Caller, MAX_REQUEST_BYTES};

static CALLS: Timer =
    Timer::new("fairlead_rpc_duration_seconds", "Calls that a service answered, or streams that it began");

/// The replies of a streaming call.
pub type Replies<Reply> = BoxStream<'static, Result<Reply>>;

type Handler<Output> = Box<dyn Fn(Caller, Bytes) -> BoxFuture<'static, Result<Output>> + Send + Sync>;

enum Route {
    Unary(Handler<Vec<u8>>),
    Streaming(Handler<Replies<Vec<u8>>>),
}

#[derive(Default)]
pub struct Router {
    routes: HashMap<&'static str, Route>,
}

impl Router {
    /// Each call gets a clone of `state`.
    pub fn unary<State, Request, Reply, Answer>(
        &mut self,
        method: Unary<Request, Reply>,
        state: &State,
        handle: fn(State, Caller, Request) -> Answer,
    ) where
        State: Clone + Send + Sync + 'static,
        Request: Message + Default + 'static,
        Reply: Message + 'static,
        Answer: Future<Output = Result<Reply>> + Send + 'static,
    {
        let handler = handler(state.clone(), handle, |reply: Reply| reply.encode_to_vec());
        self.routes.insert(method.path, Route::Unary(handler));
    }

    pub fn streaming<State, Request, Reply, Answer>(
        &mut self,
        method: Streaming<Request, Reply>,
        state: &State,
        handle: fn(State, Caller, Request) -> Answer,
    ) where
        State: Clone + Send + Sync + 'static,
        Request: Message + Default + 'static,
        Reply: Message + 'static,
        Answer: Future<Output = Result<Replies<Reply>>> + Send + 'static,
    {
        let encode = |replies: Replies<Reply>| replies.map_ok(|reply| reply.encode_to_vec()).boxed();
        self.routes.insert(method.path, Route::Streaming(handler(state.clone(), handle, encode)));
    }

    pub fn serves(&self, path: &str) -> bool {
        self.routes.contains_key(path)
    }

    pub async fn handle(self: Arc<Self>, request: http::Request<Body>) -> http::Response<Body> {
        let Some((path, route)) = self.routes.get_key_value(request.uri().path()) else {
            let message = format!("there is no method {}", request.uri().path());
            return Status::from(Error::new(Code::Unimplemented, "UnknownMethod", message)).into_http();
        };
        let (started, span) = (Instant::now(), Cause::from_headers(request.headers()).adopt(trace::call(path)));
        let response = route.call(request).instrument(span.clone()).await;
        // A refusal has its status in the headers.
        let code =
            response.headers().get(Status::GRPC_STATUS).map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
        CALLS.record(started.elapsed(), &[Label::new("method", &path[1..]), metrics::code(code)]);
        trace::ended(&span, code);
        response
    }
}

impl Route {
    async fn call(&self, request: http::Request<Body>) -> http::Response<Body> {
        let caller = Caller::from_headers(request.headers());
        let mut grpc = Grpc::new(Encoded).max_decoding_message_size(MAX_REQUEST_BYTES);
        match self {
            Self::Unary(handler) => grpc.unary(answer(handler, caller, |reply| reply), request).await,
            Self::Streaming(handler) => {
                // A stream never ends by itself, so it must end for a drain to finish.
                let until_shutdown = |replies: Replies<Vec<u8>>| {
                    let stopping = futures::stream::once(async {
                        crate::shutdown_signal().await;
                        Some(Err(Error::unavailable("the server is shutting down")))
                    });
                    let replies = replies.map(Some).chain(futures::stream::iter([None]));
                    let both = futures::stream::select(replies, stopping);
                    both.scan((), |(), reply| std::future::ready(reply)).map_err(Status::from).boxed()
                };
                grpc.server_streaming(answer(handler, caller, until_shutdown), request).await
            }
        }
    }
}

fn handler<State, Request, Answer, Reply, Output>(
    state: State,
    handle: fn(State, Caller, Request) -> Answer,
    encode: fn(Reply) -> Output,
) -> Handler<Output>
where
    State: Clone + Send + Sync + 'static,
    Request: Message + Default + 'static,
    Answer: Future<Output = Result<Reply>> + Send + 'static,
    Reply: 'static,
    Output: 'static,
{
    Box::new(move |caller, request| {
        let answer = Request::decode(request).map(|request| handle(state.clone(), caller, request));
        async move { answer.map_err(|error| Error::invalid("", error))?.await.map(encode) }.boxed()
    })
}

/// One call of a handler, in the form that tonic takes.
fn answer<Output: 'static, Reply: 'static>(
    handler: &Handler<Output>,
    caller: Caller,
    finish: fn(Output) -> Reply,
) -> impl tower::Service<
    tonic::Request<Bytes>,
    Response = tonic::Response<Reply>,
    Error = Status,
    Future = BoxFuture<'static, Result<tonic::Response<Reply>, Status>>,
> {
    tower::service_fn(move |request: tonic::Request<Bytes>| {
        let answer = handler(caller.clone(), request.into_inner());
        async move { Ok(tonic::Response::new(finish(answer.await?))) }.boxed()
    })
}
