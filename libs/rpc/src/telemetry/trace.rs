//! Carries a trace across processes and queues. Traces begin at the gateway: work that no call caused is in none.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fairlead_proto::Code;
use http::{HeaderMap, HeaderName, HeaderValue};
use opentelemetry::Context;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Status, TraceContextExt};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// Spans with this target are for traces alone, and stay out of the log.
pub const TARGET: &str = "fairlead::trace";
const HEADER: HeaderName = HeaderName::from_static("traceparent");
/// A parent that was not sampled, and so nothing under it is.
const UNSAMPLED: &str = "00-00000000000000000000000000000001-0000000000000001-00";

static ENABLED: AtomicBool = AtomicBool::new(false);

pub(super) fn enable() {
    ENABLED.store(true, Ordering::Relaxed);
}

fn enabled() -> bool {
    ENABLED.load(Ordering::Relaxed)
}

/// The span that some work goes back to, as a W3C `traceparent`. The default is none, and costs nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cause(Option<Arc<str>>);

impl Cause {
    /// The present span, if it is being recorded.
    pub fn current() -> Self {
        let context = enabled().then(|| Span::current().context());
        let Some(context) = context.filter(|it| it.span().span_context().is_sampled()) else { return Self(None) };
        let mut fields = HashMap::new();
        TraceContextPropagator::new().inject_context(&context, &mut fields);
        Self(fields.remove(HEADER.as_str()).map(Arc::from))
    }

    pub fn from_text(traceparent: &str) -> Self {
        Self((traceparent.len() == UNSAMPLED.len()).then(|| traceparent.into()))
    }

    pub fn from_headers(headers: &HeaderMap) -> Self {
        Self::from_text(headers.get(HEADER).and_then(|value| value.to_str().ok()).unwrap_or_default())
    }

    /// Empty for none.
    pub fn as_str(&self) -> &str {
        self.0.as_deref().unwrap_or_default()
    }

    pub fn is_none(&self) -> bool {
        self.0.is_none()
    }

    pub fn write_header(&self, headers: &mut HeaderMap) {
        if let Some(value) = self.0.as_deref().and_then(|text| HeaderValue::from_str(text).ok()) {
            headers.insert(HEADER, value);
        }
    }

    /// Makes a span that has not been entered yet a child of this one. With no cause, it is in no trace.
    pub fn adopt(&self, span: Span) -> Span {
        if enabled() {
            let fields = HashMap::from([(HEADER.to_string(), self.0.as_deref().unwrap_or(UNSAMPLED).to_owned())]);
            // Fails only for a span that is filtered out.
            _ = span.set_parent(TraceContextPropagator::new().extract_with_context(&Context::new(), &fields));
        }
        span
    }
}

/// The span of one call to this process. It begins a trace, unless a `Cause` adopts it.
pub fn call(path: &str) -> Span {
    if !enabled() {
        return Span::none();
    }
    let method = path.trim_start_matches('/');
    tracing::info_span!(target: TARGET, parent: None, "call", otel.name = method, otel.kind = "server", rpc.system = "grpc")
}

/// Notes on a call's span how it ended.
pub fn ended(span: &Span, code: Code) {
    if !span.is_none() {
        span.set_attribute("rpc.grpc.status_code", code as i64);
        if matches!(code, Code::Unknown | Code::DeadlineExceeded | Code::Internal | Code::Unavailable) {
            span.set_status(Status::error(code.description()));
        }
    }
}
