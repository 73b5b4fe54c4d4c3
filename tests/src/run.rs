//! Finding and running programs.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

/// `fairlead` or `fairlead-agent`, of the same build as the running test or benchmark.
pub fn binary(name: &str) -> PathBuf {
    let running = std::env::current_exe().expect("the running program has a path");
    let found = running.ancestors().skip(1).take(2).map(|folder| folder.join(name)).find(|file| file.is_file());
    found.unwrap_or_else(|| panic!("{name} is not built: run `make test`, or `cargo build --workspace`"))
}

/// A path from the checkout's root, such as `examples/quickstart.yaml`.
pub fn repository(path: &str) -> PathBuf {
    let here = std::env::current_dir().expect("there is a working folder");
    let root = here.ancestors().find(|folder| folder.join("Cargo.lock").exists());
    root.unwrap_or_else(|| Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))).join(path)
}

/// A command that has ended.
#[derive(Debug)]
pub struct Ran {
    pub command: String,
    /// None if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    /// Its standard output, or an error with all that it printed.
    pub fn result(self) -> anyhow::Result<String> {
        anyhow::ensure!(self.code == Some(0), "{} gave {:?}\n{}{}", self.command, self.code, self.stdout, self.stderr);
        Ok(self.stdout)
    }

    /// Its standard output. It must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        match self.result() {
            Ok(stdout) => stdout,
            Err(error) => panic!("{error}"),
        }
    }

    /// Its standard error. It must have failed.
    #[track_caller]
    pub fn failed(self) -> String {
        assert_ne!(self.code, Some(0), "{} succeeded\n{}{}", self.command, self.stdout, self.stderr);
        self.stderr
    }
}

/// Runs a command to its end, with `input` as its standard input.
pub async fn run(command: &mut Command, input: impl AsRef<[u8]>) -> Ran {
    let words = [command.as_std().get_program()].into_iter().chain(command.as_std().get_args());
    let shown = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().unwrap_or_else(|error| panic!("cannot run {shown}: {error}"));
    let mut stdin = child.stdin.take().expect("it is piped");
    // A command need not read its input.
    let (_, output) = tokio::join!(async move { stdin.write_all(input.as_ref()).await }, child.wait_with_output());
    let output = output.expect("the command's output can be read");
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ran { command: shown, code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}
