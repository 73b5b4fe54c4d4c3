//! `fairlead secrets`: the folder that makes services one installation.

use std::path::PathBuf;
use std::process::ExitCode;

use fairlead_rpc::secrets::Secrets;

use crate::output;

#[derive(clap::Args)]
pub struct Command {
    /// Where to write. Files that exist are kept
    folder: PathBuf,
    /// A name or an address at which clients and agents dial the gateway, besides loopback
    #[arg(long = "host", value_name = "NAME")]
    hosts: Vec<String>,
    /// Replace the CA and the certificate. All that dial the gateway then need the new ca.crt
    #[arg(long)]
    new_certificate: bool,
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let secrets = Secrets::at(&self.folder);
        let had_certificate = secrets.ca().exists();
        if let Some(host) = self.hosts.iter().find(|host| !is_host(host)) {
            anyhow::bail!("--host {host:?} is neither a DNS name nor an IP address: leave out any port or scheme");
        }
        if had_certificate && self.new_certificate {
            std::fs::remove_file(secrets.ca())?;
        } else if had_certificate && !self.hosts.is_empty() {
            output::warn("The certificate exists and is kept. To give it other hosts, add --new-certificate.");
        }
        secrets.generate(&self.hosts)?;
        output::print(format_args!("The secrets are in {}. Back them up with the database.", self.folder.display()))?;
        Ok(ExitCode::SUCCESS)
    }
}

fn is_host(text: &str) -> bool {
    let name = text.strip_prefix("*.").unwrap_or(text).to_lowercase();
    text.parse::<std::net::IpAddr>().is_ok() || fairlead_proto::fields::name("--host", &name).is_ok()
}
