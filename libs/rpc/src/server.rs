//! Accepts TLS connections, and drains them on SIGTERM.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Context;
use futures::FutureExt;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::server::graceful::GracefulShutdown;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;

use crate::channel::{CONNECTION_WINDOW, KEEP_ALIVE, STREAM_WINDOW};
use crate::gather::Gathering;
use crate::secrets::Secrets;
use crate::telemetry::probes;
use crate::tls::{self, Clients};
use crate::{Channel, Client, Router};

const HANDSHAKE: Duration = Duration::from_secs(10);
const DRAIN: Duration = Duration::from_secs(20);
const STREAMS_PER_CONNECTION: u32 = 16_384;

/// The flags of every service that listens.
#[derive(Clone, Debug, clap::Args)]
pub struct ServeArgs {
    /// The address to serve on
    #[arg(long, env = "FAIRLEAD_LISTEN")]
    pub listen: SocketAddr,
    /// The folder with the installation's certificates and keys
    #[arg(long, env = "FAIRLEAD_SECRETS", value_name = "DIR")]
    pub secrets: Secrets,
}

impl ServeArgs {
    /// A client of another service. `addresses` is one host:port for each replica, with commas between.
    pub fn peer(&self, addresses: &str) -> anyhow::Result<Client> {
        Ok(Client::new(Channel::new(addresses, tls::Dialer::service(&self.secrets)?)))
    }

    /// Serves Fairlead's other services, until SIGTERM.
    pub async fn serve(&self, router: Router) -> anyhow::Result<()> {
        let router = Arc::new(router);
        serve(self, Clients::Services, move |request| router.clone().handle(request)).await
    }
}

/// Resolves once the process has been asked to stop.
pub async fn shutdown_signal() {
    static STOP: LazyLock<CancellationToken> = LazyLock::new(|| {
        let listen = |kind| signal(kind).expect("a tokio runtime can handle signals");
        let (mut terminate, mut interrupt) = (listen(SignalKind::terminate()), listen(SignalKind::interrupt()));
        let stop = CancellationToken::new();
        let guard = stop.clone().drop_guard();
        tokio::spawn(async move {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            drop(guard);
        });
        stop
    });
    STOP.cancelled().await;
}

/// Answers HTTP/1.1 and HTTP/2 requests with `handle`, until SIGTERM and the calls in flight have ended.
/// A request from anyone has its sender's `SocketAddr` among its extensions.
pub async fn serve<Handle, Answer>(args: &ServeArgs, clients: Clients, handle: Handle) -> anyhow::Result<()>
where
    Handle: Fn(http::Request<Body>) -> Answer + Clone + Send + Sync + 'static,
    Answer: Future<Output = http::Response<Body>> + Send + 'static,
{
    let tls = tls::server(&args.secrets, clients)?;
    let listener = TcpListener::bind(args.listen).await.with_context(|| format!("cannot listen on {}", args.listen))?;
    tracing::info!(address = %args.listen, "serving");
    probes::report(probes::SERVING, true);

    let mut http = Builder::new(TokioExecutor::new());
    http.http1().timer(TokioTimer::new());
    http.http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(KEEP_ALIVE * 3)
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        // The default of 20 would end a busy connection, and all its calls, when a client gives up on a few.
        .max_pending_accept_reset_streams(STREAMS_PER_CONNECTION as usize)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW);
    let http = Arc::new(http);
    let connections = GracefulShutdown::new();

    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = shutdown_signal() => break,
        };
        let (socket, peer) = match accepted.and_then(|accepted| accepted.0.set_nodelay(true).map(|()| accepted)) {
            Ok(accepted) => accepted,
            Err(error) => {
                // Out of descriptors, most likely. Closing connections will free some.
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            }
        };
        let handshake = timeout(HANDSHAKE, TlsAcceptor::from(tls.current()).accept(socket));
        let (http, handle, watcher) = (http.clone(), handle.clone(), connections.watcher());
        tokio::spawn(async move {
            let Ok(Ok(stream)) = handshake.await else { return };
            let service = hyper::service::service_fn(move |mut request: http::Request<hyper::body::Incoming>| {
                if matches!(clients, Clients::Anyone) {
                    request.extensions_mut().insert(peer);
                }
                handle(request.map(Body::new)).map(Ok::<_, Infallible>)
            });
            if let Err(error) =
                watcher.watch(http.serve_connection(TokioIo::new(Gathering::new(stream)), service)).await
            {
                tracing::debug!(%error, "a connection broke");
            }
        });
    }

    probes::report(probes::SERVING, false);
    drop(listener);
    if timeout(DRAIN, connections.shutdown()).await.is_err() {
        tracing::warn!("stopping with calls still in flight");
    }
    Ok(())
}
