//! Cleaning up after a test, even after one that is killed.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

/// Runs a command when dropped, or when the test's process dies: a shell waits for its input to close.
pub struct Finally(Child);

impl Finally {
    /// The command has its own variables, and those of the test that do not steer Fairlead.
    pub fn run(command: &Command) -> Self {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"read -r _; exec "$0" "$@""#]).arg(command.get_program()).args(command.get_args());
        let inherited = std::env::vars_os().filter(|(name, _)| !name.as_encoded_bytes().starts_with(b"FAIRLEAD_"));
        shell.env_clear().envs(inherited).envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        if let Some(folder) = command.get_current_dir() {
            shell.current_dir(folder);
        }
        shell.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Self(shell.spawn().expect("sh runs"))
    }
}

impl Drop for Finally {
    fn drop(&mut self) {
        // Waiting closes its input.
        let cleaned = self.0.wait().is_ok_and(|status| status.success());
        assert!(cleaned || std::thread::panicking(), "the test's clean-up failed");
    }
}
