//! The public endpoint: identity, permissions, limits and REST.

mod access;
mod backends;
mod projects;
mod routes;
mod tokens;

use std::sync::Arc;

use fairlead_proto::v1::{DiagnoseRequest, system_service, token_service};
use fairlead_proto::{DESCRIPTORS, Error, Result};
use fairlead_rpc::tls::Clients;
use fairlead_rpc::{MAX_REQUEST_BYTES, ServeArgs};
use fairlead_store::{Store, StoreArgs};
use http_body_util::{BodyExt, Limited};
use tonic::body::Body;

use crate::access::Claim;
use crate::backends::{Backend, Backends};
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
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let operator = tokens::digest(&args.serve.secrets.operator_token()?);
    let (store, mut router) =
        Store::builder("gateway").serves::<Projects>().serves::<Tokens>().open(&args.store).await?;
    router.unary(token_service::ISSUE, &store, tokens::issue);
    router.unary(system_service::DIAGNOSE, &store, |store, _, _: DiagnoseRequest| async move {
        Ok(store.diagnosis(Vec::new()))
    });

    let mut backends = Backends([("gateway", Backend::Local(Arc::new(router)))].into());
    for (service, addresses) in [("ipam", &args.ipam), ("lbm", &args.lbm), ("firewall", &args.firewall)] {
        backends.0.insert(service, Backend::Remote(args.serve.peer(addresses)?.channel().clone()));
    }
    // It lives as long as the process, and no call should pay for counting references to it.
    let gateway = &*Box::leak(Box::new(Gateway { store, routes: Routes::read(&DESCRIPTORS), backends, operator }));
    gateway.store.reconcile(gateway);
    gateway.store.reconcile(Tokens);
    fairlead_rpc::serve(&args.serve, Clients::Anyone, move |request| async move {
        gateway.forward(request).await.unwrap_or_else(|error| tonic::Status::from(error).into_http())
    })
    .await
}

impl Gateway {
    async fn forward(&self, request: http::Request<Body>) -> Result<http::Response<Body>> {
        let route = self.routes.find(request.uri().path())?;
        let grant = access::decide(&self.store.view(), &self.operator, &Claim::read(request.headers())?, route)?;
        let body = Limited::new(request.into_body(), MAX_REQUEST_BYTES).collect().await;
        self.backends.send(route, &grant.caller, body.map_err(|error| Error::invalid("", error))?.to_bytes()).await
    }
}
