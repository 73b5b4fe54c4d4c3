//! `fairlead allocate`, and the drawing of a pool in `fairlead describe`.

use std::process::ExitCode;

use fairlead_proto::ApplyRequest;
use fairlead_proto::v1::{Allocation, AllocationSpec, GetRequest, PoolUsage, RangeOccupancy, address_pool_service};
use fairlead_rpc::Client;

use crate::connection::Connection;
use crate::output;

const CELLS_PER_ROW: usize = 64;
const LEGEND: &str = "█ full   ▁▂▃▄▅▆▇ partly used   · free   x excluded";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Take a block of addresses, and print one CIDR a line
    Allocate(Allocate),
}

#[derive(clap::Args)]
pub struct Allocate {
    /// The Allocation's name. Asking again with the same name gives the same blocks
    name: String,
    /// Take it from this pool [default: the labels choose]
    #[arg(long)]
    pool: Option<String>,
    /// A label for the Allocation, which pools' selectors see
    #[arg(long = "label", short, value_name = "K=V", value_parser = label)]
    labels: Vec<(String, String)>,
    /// Exactly this block, at most one a family. Without --pool it may lie outside every pool
    #[arg(long = "cidr", value_name = "CIDR", value_delimiter = ',')]
    cidrs: Vec<String>,
    /// The address space [default: the pool's, or `default`]
    #[arg(long)]
    space: Option<String>,
    /// Take only IPv4, or only IPv6
    #[arg(long)]
    family: Option<String>,
    /// An IPv4 block of 2^BITS addresses [default: the pool's size]
    #[arg(long, value_name = "BITS")]
    ipv4_host_bits: Option<u32>,
    /// An IPv6 block of 2^BITS addresses [default: the pool's size]
    #[arg(long, value_name = "BITS")]
    ipv6_host_bits: Option<u32>,
    /// Take nothing, and say on standard error which pool would win and why
    #[arg(long)]
    dry_run: bool,
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("write it as KEY=VALUE")
}

impl Command {
    pub async fn run(self, connection: &Connection) -> anyhow::Result<ExitCode> {
        let Self::Allocate(args) = self;
        let spec = AllocationSpec {
            pool: args.pool.unwrap_or_default(),
            space: args.space.unwrap_or_default(),
            cidrs: args.cidrs,
            ipv4_host_bits: args.ipv4_host_bits,
            ipv6_host_bits: args.ipv6_host_bits,
            family: args.family.unwrap_or_default(),
        };
        let mut resource = Allocation::new(args.name, spec);
        resource.metadata.labels.extend(args.labels);
        let reply = connection.client()?.apply_request(&ApplyRequest { resource, validate_only: args.dry_run }).await?;
        reply.notes.iter().for_each(output::warn);
        reply.resource.status.cidrs.iter().try_for_each(output::print)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// A map of each of the pool's ranges.
pub async fn occupancy(client: &Client, pool: &str) -> anyhow::Result<String> {
    let occupancy = client.call(address_pool_service::GET_OCCUPANCY, &GetRequest { name: pool.to_owned() }).await?;
    Ok(occupancy.ranges.iter().map(draw).chain([LEGEND.to_owned()]).collect::<Vec<_>>().join("\n\n"))
}

fn draw(range: &RangeOccupancy) -> String {
    let PoolUsage { used, total } = range.usage.clone().unwrap_or_default();
    let rows = range.cells.chunks(CELLS_PER_ROW).map(|cells| {
        let first = cells[0].cidr.split('/').next().unwrap_or_default();
        vec![first.to_owned(), cells.iter().filter_map(|cell| cell.usage.as_ref()).map(shade).collect()]
    });
    let map = output::table(&rows.collect::<Vec<_>>());
    format!("{}: {used} of {total} /{} blocks used\n{map}", range.cidr, range.block_length)
}

fn shade(usage: &PoolUsage) -> char {
    const PARTLY: [char; 7] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇'];
    match [&usage.used, &usage.total].map(|count| count.parse::<u128>().unwrap_or_default()) {
        [_, 0] => 'x',
        [0, _] => '·',
        [used, total] if used == total => '█',
        [used, total] => PARTLY[((used as f64 / total as f64 * 7.0) as usize).min(6)],
    }
}
