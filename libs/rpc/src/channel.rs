//! HTTP/2 connections to a service's replicas: opened on first use, taken in turn, and opened again when lost.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use fairlead_proto::{Error, Result};
use futures::future::BoxFuture;
use http::uri::{Authority, Scheme};
use hyper::body::Incoming;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio_rustls::TlsConnector;
use tonic::body::Body;

use crate::gather::Gathering;
use crate::tls::Dialer;

pub(crate) const KEEP_ALIVE: Duration = Duration::from_secs(10);
pub(crate) const STREAM_WINDOW: u32 = 1 << 20;
/// Many times a stream's, so that stalled watches cannot starve the calls beside them.
pub(crate) const CONNECTION_WINDOW: u32 = 1 << 30;
const CONNECT: Duration = Duration::from_secs(3);
/// How long a replica that could not be reached is passed over.
const COOL_DOWN: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Channel(Arc<Replicas>);

struct Replicas {
    links: Vec<Link>,
    dialer: Dialer,
    turn: AtomicUsize,
}

struct Link {
    address: String,
    open: ArcSwapOption<(SendRequest<Body>, Authority)>,
    /// Held while connecting. Keeps the last failure, and when to try again.
    failure: Mutex<Option<(Error, Instant)>>,
}

impl Channel {
    /// `addresses` is one host:port for each replica, with commas between.
    pub fn new(addresses: &str, dialer: Dialer) -> Self {
        let link = |address: &str| Link { address: address.trim().to_owned(), open: None.into(), failure: None.into() };
        Self(Arc::new(Replicas { links: addresses.split(',').map(link).collect(), dialer, turn: 0.into() }))
    }

    /// Sends the request to its path on the next replica that can be reached. It is never sent twice.
    pub async fn send(&self, mut request: http::Request<Body>) -> Result<http::Response<Incoming>> {
        let Replicas { links, dialer, turn } = &*self.0;
        let first = turn.fetch_add(1, Ordering::Relaxed) % links.len();
        let mut failure = None;
        // Twice round, because a connection may turn out to be closed only when it is used.
        for link in links.iter().cycle().skip(first).take(2 * links.len()) {
            let open = match link.connection(dialer).await {
                Ok(open) => open,
                Err(error) => {
                    failure = Some(error);
                    continue;
                }
            };
            let (mut sender, authority) = (*open).clone();
            let mut uri = std::mem::take(request.uri_mut()).into_parts();
            (uri.scheme, uri.authority) = (Some(Scheme::HTTPS), Some(authority));
            *request.uri_mut() = http::Uri::from_parts(uri).map_err(Error::internal)?;
            match sender.try_send_request(request).await {
                Ok(response) => return Ok(response),
                Err(mut error) => {
                    let lost =
                        Error::unavailable(format!("lost the connection to {}: {}", link.address, error.error()));
                    request = error.take_message().ok_or_else(|| lost.clone())?;
                    failure = Some(lost);
                }
            }
        }
        Err(failure.expect("splitting gives at least one address"))
    }
}

impl Link {
    async fn connection(&self, dialer: &Dialer) -> Result<Arc<(SendRequest<Body>, Authority)>> {
        let usable = || self.open.load_full().filter(|open| !open.0.is_closed());
        if let Some(open) = usable() {
            return Ok(open);
        }
        let mut failure = self.failure.lock().await;
        match (usable(), &*failure) {
            (Some(open), _) => return Ok(open),
            (None, Some((error, until))) if Instant::now() < *until => return Err(error.clone()),
            _ => {}
        }
        let started = Instant::now();
        match tokio::time::timeout(CONNECT, self.connect(dialer)).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(open) => {
                let open = Arc::new(open);
                self.open.store(Some(open.clone()));
                Ok(open)
            }
            Err(error) => {
                let error = Error::unavailable(format!("cannot reach {}: {error:#}", self.address));
                // A replica that hangs costs each caller who tries it, so it rests for longer.
                *failure = Some((error.clone(), Instant::now() + COOL_DOWN.max(started.elapsed())));
                Err(error)
            }
        }
    }

    async fn connect(&self, dialer: &Dialer) -> anyhow::Result<(SendRequest<Body>, Authority)> {
        let authority: Authority = self.address.parse()?;
        let name = match &dialer.server_name {
            Some(name) => name.clone(),
            None => ServerName::try_from(authority.host().trim_matches(['[', ']']).to_owned())?,
        };
        let socket = TcpStream::connect(&self.address).await?;
        socket.set_nodelay(true)?;
        let stream = TlsConnector::from(dialer.config.current()).connect(name, socket).await?;
        let (sender, connection) = Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(KEEP_ALIVE)
            .keep_alive_timeout(KEEP_ALIVE)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .handshake(TokioIo::new(Gathering::new(stream)))
            .await?;
        tokio::spawn(connection);
        Ok((sender, authority))
    }
}

impl tower::Service<http::Request<Body>> for Channel {
    type Response = http::Response<Incoming>;
    type Error = tonic::Status;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let channel = self.clone();
        Box::pin(async move { Ok(channel.send(request).await?) })
    }
}
