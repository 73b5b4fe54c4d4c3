//! What a collector and Prometheus get from the quickstart.

use std::collections::BTreeSet;
use std::fs::read_to_string;
use std::sync::{Arc, Mutex};

use anyhow::{Context, ensure};
use fairlead_proto::v1::LoadBalancer;
use fairlead_tests::{Stack, eventually, repository, samples};
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{TraceService, TraceServiceServer};
use opentelemetry_proto::tonic::collector::trace::v1::{ExportTraceServiceRequest, ExportTraceServiceResponse};
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::trace::v1::Span;
use tokio::net::TcpListener;
use tokio_stream::wrappers::TcpListenerStream;
use tonic::{Request, Response, Status};

use super::{allocation, pool};

/// Each span has a title, such as `lbm reconcile Machine/dev/web-1`.
#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<(String, Span)>>>);

fn text<'a>(attributes: &'a [KeyValue], key: &str) -> &'a str {
    match attributes.iter().find(|it| it.key == key).and_then(|it| it.value.as_ref()?.value.as_ref()) {
        Some(Value::StringValue(text)) => text,
        _ => "",
    }
}

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        for process in request.into_inner().resource_spans {
            let resource = process.resource.unwrap_or_default();
            let service = text(&resource.attributes, "service.name").trim_start_matches("fairlead-");
            for span in process.scope_spans.into_iter().flat_map(|scope| scope.spans) {
                let title = format!("{service} {} {}", span.name, text(&span.attributes, "resource"));
                self.0.lock().unwrap().push((title, span));
            }
        }
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

impl Collector {
    /// For each span whose ancestors have all arrived, the titles from its root down to it.
    fn lineages(&self) -> Vec<Vec<String>> {
        let spans = self.0.lock().unwrap();
        let parent = |(_, child): &&(String, Span)| {
            spans.iter().find(|(_, span)| span.span_id == child.parent_span_id && span.trace_id == child.trace_id)
        };
        let lineages = spans.iter().map(|leaf| Vec::from_iter(std::iter::successors(Some(leaf), parent)));
        let whole = lineages.filter(|lineage| lineage.last().is_some_and(|(_, root)| root.parent_span_id.is_empty()));
        whole.map(|lineage| lineage.iter().rev().map(|(title, _)| title.clone()).collect()).collect()
    }
}

#[tokio::test]
async fn one_trace_follows_an_apply_through_the_queue_to_the_cloud_and_the_agent() {
    let (collector, listener) = (Collector::default(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let server = tonic::transport::Server::builder().add_service(TraceServiceServer::new(collector.clone()));
    tokio::spawn(server.serve_with_incoming(TcpListenerStream::new(listener)));
    // With two replicas, the one that takes a write is not always the one that works on it.
    let builder = Stack::builder().replicas(2).env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint);
    let stack = builder.env("OTEL_BSP_SCHEDULE_DELAY", "100").start().await;
    let quickstart = read_to_string(repository("examples/quickstart.yaml")).unwrap();
    let (rest, balancer) = quickstart.rsplit_once("---").unwrap();
    stack.apply_ready(rest).await;
    stack.apply_ready(balancer).await;

    let apply = ["gateway fairlead.v1.LoadBalancerService/Apply", "lbm fairlead.v1.LoadBalancerService/Apply"];
    for below in [
        &["lbm reconcile LoadBalancer/dev/web"][..],
        &["lbm reconcile", "ipam fairlead.v1.AllocationService/Apply"],
        &["lbm reconcile Machine/", "lbm cloud_call", "host fairlead.internal.v1."],
        &["lbm reconcile", "firewall fairlead.v1.FirewallService/Apply", "firewall reconcile", "firewall cloud_call"],
        &["lbm reconcile", "gateway fairlead.v1.AgentService/Report", "lbm fairlead.v1.AgentService/Report"],
    ] {
        eventually(&format!("the trace has {below:?}"), async || {
            let mut lineages = collector.lineages();
            lineages.retain(|lineage| lineage[0].starts_with(apply[0]));
            let passes_through = |lineage: &Vec<String>| {
                let mut titles = lineage.iter();
                apply.iter().chain(below).all(|wanted| titles.any(|title| title.starts_with(wanted)))
            };
            ensure!(
                lineages.iter().any(passes_through),
                "{:#?}",
                BTreeSet::from_iter(lineages.iter().map(|it| it.join("> ")))
            );
            Ok(())
        })
        .await;
    }
    let roots = BTreeSet::from_iter(collector.lineages().into_iter().map(|lineage| lineage[0].clone()));
    assert!(roots.iter().all(|root| root.starts_with("gateway fairlead.v1.")), "{roots:#?}");
    stack.assert_clean().await;
}

#[tokio::test]
async fn every_metric_that_the_dashboard_the_alerts_and_the_manual_name_exists() {
    let stack = Stack::start().await;
    stack.apply_ready(&read_to_string(repository("examples/quickstart.yaml")).unwrap()).await;
    stack.client.apply(pool("p")).await.unwrap();
    stack.client.apply(allocation("a", "p")).await.unwrap();
    stack.client.delete::<fairlead_proto::v1::Allocation>("a", "").await.unwrap();

    let mut pages = String::new();
    for process in stack.processes().into_iter().filter(|process| *process != "postgres") {
        pages += &stack.admin(process, "/metrics").await.unwrap().body;
    }
    let known: BTreeSet<_> = samples(&pages).flat_map(|(name, ..)| [name, name.trim_end_matches("_bucket")]).collect();
    for file in ["deploy/observability/dashboard.json", "deploy/observability/alerts.yaml", "docs/observability.md"] {
        let text = read_to_string(repository(file)).unwrap();
        let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
        let named: BTreeSet<_> = words.filter(|word| word.starts_with("fairlead_")).collect();
        assert!(named.len() > 10 && named.is_subset(&known), "{file}: {:?}", named.difference(&known));
    }

    assert_eq!(stack.metric("lbm", "fairlead_balancer_ready", "web").await, 1.0);
    assert_eq!(stack.metric("ipam", "fairlead_pool_releases_total", r#"pool="p""#).await, 1.0);
    assert_eq!(stack.metric("lbm", "fairlead_resources", r#"kind="Network""#).await, 2.0);
    stack.client.delete::<LoadBalancer>("web", "").await.unwrap();
    eventually("the balancer's series are gone", async || {
        let page = stack.admin("lbm", "/metrics").await?.body;
        page.lines().find(|line| line.contains(r#"balancer="web""#)).is_none().then_some(()).context("some are left")
    })
    .await;
    stack.assert_clean().await;
}
