//! `fairlead firewall`

use std::net::IpAddr;
use std::process::ExitCode;

use fairlead_proto::v1::{CheckFirewallRequest, FirewallMatch, firewall_service};

use crate::connection::Connection;
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Ask a Firewall about its rules
    #[command(subcommand)]
    Firewall(Verb),
}

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Say whether a packet may pass, and whose rules let it. Exits 1 if it may not
    Check(Check),
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("peer").required(true))]
pub struct Check {
    /// The Firewall
    name: String,
    /// The address that sends to a member
    #[arg(long, group = "peer", value_name = "IP")]
    from: Option<IpAddr>,
    /// The address that a member sends to
    #[arg(long, group = "peer", value_name = "IP")]
    to: Option<IpAddr>,
    /// The destination port
    #[arg(long, required_unless_present = "protocol")]
    port: Option<u16>,
    /// TCP (the default), UDP, SCTP, ICMP or a number
    #[arg(long)]
    protocol: Option<String>,
    /// An echo request by default
    #[arg(long, conflicts_with = "port")]
    icmp_type: Option<u8>,
    #[arg(long, requires = "icmp_type")]
    icmp_code: Option<u8>,
}

impl Command {
    pub async fn run(self, connection: &Connection) -> anyhow::Result<ExitCode> {
        let Self::Firewall(Verb::Check(check)) = self;
        let text = |address: Option<IpAddr>| address.map(|it| it.to_string()).unwrap_or_default();
        let request = CheckFirewallRequest {
            name: check.name,
            source: text(check.from),
            destination: text(check.to),
            protocol: check.protocol.unwrap_or_default(),
            port: check.port.unwrap_or_default().into(),
            icmp_type: check.icmp_type.map(u32::from),
            icmp_code: check.icmp_code.unwrap_or_default().into(),
        };
        let verdict = connection.client()?.call(firewall_service::CHECK, &request).await?;
        output::print(&verdict.message)?;
        if !verdict.allowed {
            return Ok(ExitCode::FAILURE);
        }
        let mut rows = vec![["RULE", "RESOURCE", "FIELD", "OWNER", "DESCRIPTION"].map(String::from).to_vec()];
        for FirewallMatch { resource, owner, field, rule, description } in verdict.matches {
            rows.push(vec![rule, resource, field, if owner.is_empty() { "<none>".into() } else { owner }, description]);
        }
        output::print(output::table(&rows))?;
        Ok(ExitCode::SUCCESS)
    }
}
