//! Logs, traces, metrics and probes. Without a collector no span is made, and a metric is a few additions.

pub mod metrics;
pub mod probes;
pub mod trace;

use std::io::IsTerminal;
use std::net::SocketAddr;

use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{MetricExporter, SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::{Instrument, InstrumentKind, SdkMeterProvider, Stream};
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer, Registry};

/// Of one metric. Any more are summed into one, labelled `otel_metric_overflow`.
const MAX_SERIES: usize = 14_000;

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

/// The flags of every service.
#[derive(clap::Args)]
pub struct TelemetryArgs {
    /// Serve /metrics, /livez and /readyz here, over plain HTTP
    #[arg(long, global = true, env = "FAIRLEAD_ADMIN_LISTEN", value_name = "ADDRESS")]
    admin_listen: Option<SocketAddr>,
    /// How to write the log. FAIRLEAD_LOG sets its levels
    #[arg(long, global = true, env = "FAIRLEAD_LOG_FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// Send traces and metrics to this OTLP/gRPC collector, such as http://localhost:4317
    #[arg(long, global = true, env = "OTEL_EXPORTER_OTLP_ENDPOINT", value_name = "URL")]
    otlp_endpoint: Option<String>,
}

/// Logs to standard error, at the levels in `FAIRLEAD_LOG`, for a program that is not a service.
pub fn init() {
    tracing_subscriber::registry().with(log(LogFormat::Text)).init();
}

fn log(format: LogFormat) -> impl Layer<Registry> {
    let filter = EnvFilter::try_from_env("FAIRLEAD_LOG").unwrap_or_else(|_| EnvFilter::new("info,sqlx=warn"));
    let filter = filter.add_directive(format!("{}=off", trace::TARGET).parse().expect("a target and a level"));
    let layer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    match format {
        LogFormat::Text => layer.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).with_span_list(false).boxed(),
    }
    .with_filter(filter)
}

impl TelemetryArgs {
    /// Runs a service with its telemetry, and sends off what is still buffered when it ends.
    pub async fn observe(self, service: &str, run: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
        let resource = Resource::builder().with_service_name(format!("fairlead-{service}")).build();
        let registry = prometheus::Registry::new();
        let scraped = opentelemetry_prometheus::exporter().with_registry(registry.clone()).scope_info_enabled(false);
        let mut meters = SdkMeterProvider::builder().with_resource(resource.clone()).with_reader(scraped.build()?);
        meters = meters.with_view(|instrument: &Instrument| {
            // A view would also replace a histogram's buckets, and none has that many series.
            let stream = Stream::builder().with_cardinality_limit(MAX_SERIES).build().ok();
            stream.filter(|_| instrument.kind() != InstrumentKind::Histogram)
        });
        let mut tracers = None;
        if let Some(endpoint) = self.otlp_endpoint.filter(|endpoint| !endpoint.is_empty()) {
            meters =
                meters.with_periodic_exporter(MetricExporter::builder().with_tonic().with_endpoint(&endpoint).build()?);
            let spans = SpanExporter::builder().with_tonic().with_endpoint(endpoint).build()?;
            tracers = Some(SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(spans).build());
            trace::enable();
        }
        let meters = meters.build();
        opentelemetry::global::set_meter_provider(meters.clone());

        let traces = tracers.as_ref().map(|tracers| {
            let layer = tracing_opentelemetry::layer().with_tracer(tracers.tracer("fairlead"));
            let layer = layer.with_location(false).with_threads(false).with_tracked_inactivity(false);
            layer.with_filter(Targets::new().with_target("fairlead", LevelFilter::INFO))
        });
        tracing_subscriber::registry().with(log(self.log_format)).with(traces).init();
        if let Some(address) = self.admin_listen {
            probes::listen(address, registry).await?;
        }

        let outcome = run.await;
        // Both block until the exporters, which run on this runtime, are done.
        let flush = move || tracers.map_or(Ok(()), |tracers| tracers.shutdown()).and(meters.shutdown());
        if let Err(error) = tokio::task::spawn_blocking(flush).await? {
            tracing::warn!(%error, "the collector did not take the last telemetry");
        }
        outcome
    }
}
