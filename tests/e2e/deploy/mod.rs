//! What users install: the archive, the crate, the image with compose, and the chart.

mod chart;
mod compose;
mod programs;

use std::path::PathBuf;

use fairlead_tests::{binary, repository, run};
use tokio::process::Command;
use tokio::sync::OnceCell;

const IMAGE: &str = "fairlead-lab/fairlead:lab";

fn binaries() -> PathBuf {
    binary("fairlead").parent().unwrap().to_owned()
}

/// Builds `IMAGE` from deploy/Dockerfile, and a stand-in for Postgres's.
async fn build_images() {
    static BUILT: OnceCell<String> = OnceCell::const_new();
    BUILT.get_or_init(async || run(Command::new(repository("tests/labs/images")).arg(binaries()), "").await.ok()).await;
}

/// A command whose output explains a failure.
struct Explain(Command);

impl Drop for Explain {
    fn drop(&mut self) {
        if let Some(Ok(output)) = std::thread::panicking().then(|| self.0.as_std_mut().output()) {
            eprintln!("{}{}", String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        }
    }
}
