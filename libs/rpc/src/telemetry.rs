//! Logs, traces and metrics.

use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;

/// Logs to standard error, at the levels in `FAIRLEAD_LOG`.
pub fn init() {
    let filter = EnvFilter::try_from_env("FAIRLEAD_LOG").unwrap_or_else(|_| EnvFilter::new("info,sqlx=warn"));
    let colour = std::io::stderr().is_terminal();
    tracing_subscriber::fmt().with_env_filter(filter).with_ansi(colour).with_writer(std::io::stderr).init();
}
