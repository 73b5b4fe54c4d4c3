//! gRPC's own health and reflection services. They tell nothing about any project, and need no token.

use std::sync::{Arc, LazyLock};

use fairlead_proto::{DESCRIPTORS, Error, Result, Streaming, Unary};
use fairlead_rpc::Router;
use fairlead_rpc::telemetry::probes;
use futures::{StreamExt, stream};
use http_body_util::Limited;
use prost::encoding::bytes::encode;
use tonic::body::Body;
use tonic::service::Routes;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};
use tonic_reflection::server::Builder;
use tower::ServiceExt;

use crate::routes::PUBLIC_PACKAGE;

const MAX_REQUEST_BYTES: usize = 64 << 10;

static HEALTH: LazyLock<Arc<Router>> = LazyLock::new(|| {
    let mut router = Router::default();
    router.unary(Unary::new("/grpc.health.v1.Health/Check"), &(), |(), _, request| async move { health(&request) });
    router.streaming(Streaming::new("/grpc.health.v1.Health/Watch"), &(), |(), _, request| async move {
        let changes = stream::unfold((request, None), async |(request, last)| {
            let unknown = HealthCheckResponse { status: ServingStatus::ServiceUnknown.into() };
            loop {
                match health(&request).unwrap_or(unknown) {
                    now if Some(now) != last => return Some((Ok(now), (request, Some(now)))),
                    _ => tokio::time::sleep(std::time::Duration::from_secs(1)).await,
                }
            }
        });
        Ok(changes.boxed())
    });
    Arc::new(router)
});

static REFLECTION: LazyLock<Routes> = LazyLock::new(|| {
    let mut public = Vec::new();
    for file in DESCRIPTORS.files().filter(|file| [PUBLIC_PACKAGE, "google.protobuf"].contains(&file.package_name())) {
        encode(1, &file.encode_to_vec(), &mut public);
    }
    let builder = || {
        let builder = Builder::configure().register_encoded_file_descriptor_set(&public);
        builder.register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let valid = "the descriptors were compiled";
    Routes::new(builder().build_v1().expect(valid)).add_service(builder().build_v1alpha().expect(valid))
});

fn health(request: &HealthCheckRequest) -> Result<HealthCheckResponse> {
    let public =
        DESCRIPTORS.get_service_by_name(&request.service).is_some_and(|it| it.package_name() == PUBLIC_PACKAGE);
    if !public && !request.service.is_empty() {
        return Err(Error::not_found("the service", &request.service));
    }
    let status = if probes::is_ready() { ServingStatus::Serving } else { ServingStatus::NotServing };
    Ok(HealthCheckResponse { status: status.into() })
}

pub(crate) async fn answer(request: http::Request<Body>) -> http::Response<Body> {
    let request = request.map(|body| Body::new(Limited::new(body, MAX_REQUEST_BYTES)));
    if request.uri().path().starts_with("/grpc.health.") {
        return HEALTH.clone().handle(request).await;
    }
    let Ok(response) = REFLECTION.clone().oneshot(request).await;
    response
}
