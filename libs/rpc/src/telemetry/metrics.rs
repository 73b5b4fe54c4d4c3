//! Instruments that can be statics. A name is as Prometheus shows it, but for a counter's `_total`.
//!
//! Each label's values must be bounded: a kind, a method, a pool or a balancer, never an address or a message.

use std::sync::OnceLock;
use std::time::Duration;

pub use opentelemetry::KeyValue as Label;
use opentelemetry::metrics::{self, AsyncInstrument, Meter};

const SECONDS: [f64; 13] = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 20.0, 60.0];

fn meter() -> Meter {
    opentelemetry::global::meter("fairlead")
}

pub struct Counter {
    name: &'static str,
    help: &'static str,
    instrument: OnceLock<metrics::Counter<u64>>,
}

impl Counter {
    pub const fn new(name: &'static str, help: &'static str) -> Self {
        Self { name, help, instrument: OnceLock::new() }
    }

    /// Adding 0 makes a series exist, so that `rate` sees its first rise.
    pub fn add(&self, count: u64, labels: &[Label]) {
        self.instrument
            .get_or_init(|| meter().u64_counter(self.name).with_description(self.help).build())
            .add(count, labels);
    }
}

/// A histogram of durations, whose name ends in `_seconds`.
pub struct Timer {
    name: &'static str,
    help: &'static str,
    instrument: OnceLock<metrics::Histogram<f64>>,
}

impl Timer {
    pub const fn new(name: &'static str, help: &'static str) -> Self {
        Self { name, help, instrument: OnceLock::new() }
    }

    pub fn record(&self, time: Duration, labels: &[Label]) {
        let build =
            || meter().f64_histogram(self.name).with_description(self.help).with_boundaries(SECONDS.into()).build();
        self.instrument.get_or_init(build).record(time.as_secs_f64(), labels);
    }
}

/// Takes one value for each series, with `observe(value, &labels)`.
pub type Readings<'a> = &'a dyn AsyncInstrument<f64>;

/// A gauge that is read at each scrape. A series that `read` leaves out is gone.
pub fn gauge(name: &'static str, help: &'static str, read: impl Fn(Readings<'_>) + Send + Sync + 'static) {
    meter().f64_observable_gauge(name).with_description(help).with_callback(read).build();
}

/// As `gauge`, for a count that is kept elsewhere and only rises.
pub fn total(name: &'static str, help: &'static str, read: impl Fn(Readings<'_>) + Send + Sync + 'static) {
    meter().f64_observable_counter(name).with_description(help).with_callback(read).build();
}

/// The label `code`, in gRPC's own spelling.
pub fn code(code: fairlead_proto::Code) -> Label {
    Label::new("code", code_name(code))
}

pub fn code_name(code: fairlead_proto::Code) -> &'static str {
    const NAMES: [&str; 17] = [
        "OK",
        "CANCELLED",
        "UNKNOWN",
        "INVALID_ARGUMENT",
        "DEADLINE_EXCEEDED",
        "NOT_FOUND",
        "ALREADY_EXISTS",
        "PERMISSION_DENIED",
        "RESOURCE_EXHAUSTED",
        "FAILED_PRECONDITION",
        "ABORTED",
        "OUT_OF_RANGE",
        "UNIMPLEMENTED",
        "INTERNAL",
        "UNAVAILABLE",
        "DATA_LOSS",
        "UNAUTHENTICATED",
    ];
    NAMES[code as usize]
}
