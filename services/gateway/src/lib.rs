//! The public endpoint: identity, permissions, limits and REST.

mod access;
mod audit;
mod backends;
mod call;
mod discovery;
mod frames;
mod grpc;
mod limits;
mod projects;
mod rest;
mod routes;
mod streams;
mod tokens;

use std::sync::{Arc, OnceLock};

use anyhow::Context;
use bytes::Bytes;
use fairlead_proto::DESCRIPTORS;
use fairlead_proto::v1::{DiagnoseRequest, system_service, token_service};
use fairlead_rpc::ServeArgs;
use fairlead_rpc::telemetry::metrics::{Label, gauge};
use fairlead_rpc::tls::Clients;
use fairlead_store::{Store, StoreArgs};
use tonic::body::Body;

use crate::audit::Audit;
use crate::backends::{Backend, Backends, Transport};
use crate::limits::{Limits, Tally, Throttle};
use crate::projects::Projects;
use crate::routes::Routes;
use crate::tokens::Tokens;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    serve: ServeArgs,
    #[command(flatten)]
    store: StoreArgs,
    /// Where ipam listens: host:port for each replica, with commas between
    #[arg(long, env = "FAIRLEAD_IPAM", value_name = "ADDRESSES")]
    ipam: String,
    /// Where lbm listens
    #[arg(long, env = "FAIRLEAD_LBM", value_name = "ADDRESSES")]
    lbm: String,
    /// Where firewall listens
    #[arg(long, env = "FAIRLEAD_FIREWALL", value_name = "ADDRESSES")]
    firewall: String,
}

struct Gateway {
    store: Store,
    routes: Routes,
    backends: Backends,
    /// The digest of the operator token.
    operator: String,
    limits: Limits,
    /// A denial costs a look at the database and a line of the audit log.
    denials: Throttle,
    audit: Audit,
    openapi: OnceLock<Bytes>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let operator = tokens::digest(&args.serve.secrets.operator_token()?);
    let (store, mut router) =
        Store::builder("gateway").serves::<Projects>().serves::<Tokens>().open(&args.store).await?;
    router.unary(token_service::ISSUE, &store, tokens::issue);
    router.unary(system_service::DIAGNOSE, &store, |store, _, _: DiagnoseRequest| async move {
        Ok(store.diagnosis(Vec::new()))
    });

    let backend = |name, transport| Backend { name, transport, in_flight: Tally::default() };
    let mut backends = vec![backend("gateway", Transport::Local(Arc::new(router)))];
    for (name, addresses) in [("ipam", &args.ipam), ("lbm", &args.lbm), ("firewall", &args.firewall)] {
        let channel = || args.serve.peer(addresses).map(|client| client.channel().clone());
        backends.push(backend(name, Transport::Remote { calls: channel()?, streams: channel()? }));
    }
    // It lives as long as the process, and no call should pay for counting references to it.
    let gateway = &*Box::leak(Box::new(Gateway {
        store,
        routes: Routes::read(&DESCRIPTORS),
        backends: Backends(backends),
        operator,
        limits: Limits::default(),
        denials: Throttle::default(),
        audit: Audit::default(),
        openapi: OnceLock::new(),
    }));
    gateway.store.reconcile(gateway);
    gateway.store.reconcile(Tokens);
    gateway.describe_metrics();
    std::thread::spawn(|| gateway.audit.keep_writing());
    fairlead_rpc::serve(&args.serve, Clients::Anyone, |request| gateway.answer(request)).await?;
    gateway.audit.flush().context("cannot write the audit log")
}

impl Gateway {
    async fn answer(&'static self, request: http::Request<Body>) -> http::Response<Body> {
        let content_type = request.headers().get(http::header::CONTENT_TYPE);
        // Boxed, so that the future of a gRPC call stays small.
        match content_type.is_some_and(|it| it.as_bytes().starts_with(frames::GRPC.as_bytes())) {
            true if request.uri().path().starts_with("/grpc.") => Box::pin(discovery::answer(request)).await,
            true => grpc::answer(self, request).await,
            false => Box::pin(rest::answer(self, request)).await,
        }
    }

    fn describe_metrics(&'static self) {
        gauge("fairlead_calls_in_flight", "Calls that the gateway has passed to a service", |out| {
            for backend in &self.backends.0 {
                out.observe(backend.in_flight.count() as f64, &[Label::new("backend", backend.name)]);
            }
        });
        gauge("fairlead_watches", "Clients' open watches", |out| out.observe(self.limits.watches.count() as f64, &[]));
        call::LIMIT_REASONS.into_iter().for_each(|reason| call::REFUSALS.add(0, &[Label::new("reason", reason)]));
    }
}
