//! Stands between Fairlead and the lab, notes every call, and breaks those that a test picks.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard};

use axum::body::Bytes;
use axum::extract::{ConnectInfo, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use futures::future::BoxFuture;
use serde_json::Value;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::Api;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: Method,
    /// Under the service's version and with the query, such as `ports?limit=1000`.
    pub path: String,
    pub body: Value,
    pub peer: SocketAddr,
}

impl Request {
    pub fn is_write(&self) -> bool {
        self.method != Method::GET
    }

    pub fn is(&self, method: &str, path_prefix: &str) -> bool {
        self.method == method && self.path.starts_with(path_prefix)
    }
}

pub enum Fault {
    /// Answers in the lab's stead.
    Answer(u16, Value),
    /// The call takes effect and the future runs. Then the answer is a 504.
    LoseReply(BoxFuture<'static, ()>),
    /// Answers 504 at once. The call takes effect when the future ends.
    LandAfter(BoxFuture<'static, ()>),
    /// Passes the call on with another path or body.
    Rewrite(Request),
}

type Picker = Box<dyn FnMut(&Request) -> Option<Fault> + Send>;

struct Shared {
    api: Api,
    http: reqwest::Client,
    picker: Mutex<Picker>,
    log: Mutex<Vec<Request>>,
    calls: TaskTracker,
}

pub struct Proxy {
    pub url: String,
    shared: Arc<Shared>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no picker panics")
}

impl Proxy {
    pub(super) async fn start(api: &Api) -> Self {
        let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.expect("a free port");
        let url = format!("http://{}", listener.local_addr().expect("it is bound"));
        let shared = Arc::new(Shared {
            api: api.clone(),
            http: reqwest::Client::builder().no_proxy().build().expect("a client"),
            picker: Mutex::new(Box::new(|_| None)),
            log: Mutex::default(),
            calls: TaskTracker::new(),
        });
        // So that `landed` returns whenever there is no call.
        shared.calls.close();
        let service = axum::Router::new().fallback(handle).with_state(shared.clone());
        let server = axum::serve(listener, service.into_make_service_with_connect_info::<SocketAddr>());
        Self { url, shared, _server: AbortOnDropHandle::new(tokio::spawn(server.into_future())) }
    }

    /// `pick` sees each call from now on.
    pub fn break_calls(&self, pick: impl FnMut(&Request) -> Option<Fault> + Send + 'static) {
        *lock(&self.shared.picker) = Box::new(pick);
    }

    /// The calls since the last time, broken ones too.
    pub fn take_calls(&self) -> Vec<Request> {
        std::mem::take(&mut lock(&self.shared.log))
    }

    /// Waits until no write is under way or held back.
    pub async fn landed(&self) {
        self.shared.calls.wait().await;
    }
}

async fn handle(
    State(shared): State<Arc<Shared>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    method: Method,
    uri: Uri,
    mut headers: HeaderMap,
    body: Bytes,
) -> Response {
    let uri = uri.to_string();
    let [_, service, _version, path] = uri.splitn(4, '/').collect::<Vec<_>>()[..] else { panic!("{uri} is no call") };
    let base = if service == "compute" { &shared.api.compute } else { &shared.api.network }.clone();
    let request = Request { method, path: path.into(), body: serde_json::from_slice(&body).unwrap_or_default(), peer };
    lock(&shared.log).push(request.clone());
    let fault = lock(&shared.picker)(&request);

    headers.remove("host");
    headers.remove("content-length");
    let (http, is_write) = (shared.http.clone(), request.is_write());
    let pass_on = async move |Request { method, path, body, .. }| {
        let request = http.request(method, format!("{base}/{path}")).headers(headers);
        let reply = if body.is_null() { request } else { request.json(&body) }.send().await;
        let Ok(reply) = reply else { return StatusCode::BAD_GATEWAY.into_response() };
        (reply.status(), reply.bytes().await.unwrap_or_default()).into_response()
    };
    let timed_out = StatusCode::GATEWAY_TIMEOUT.into_response();
    // A write goes on when its caller dies, as it would in the cloud.
    let write = match fault {
        None if !is_write => return pass_on(request).await,
        None => shared.calls.spawn(pass_on(request)),
        Some(Fault::Rewrite(request)) => shared.calls.spawn(pass_on(request)),
        Some(Fault::Answer(status, body)) => {
            return (StatusCode::from_u16(status).expect("a status"), body.to_string()).into_response();
        }
        Some(Fault::LoseReply(then)) => shared.calls.spawn(async {
            pass_on(request).await;
            then.await;
            timed_out
        }),
        Some(Fault::LandAfter(delay)) => {
            shared.calls.spawn(async {
                delay.await;
                pass_on(request).await
            });
            return timed_out;
        }
    };
    write.await.expect("the fault runs")
}
