//! Enforces port security and security groups with nftables, in the fabric.
//!
//! Each secured port has a small bridge of its own between its machine and its network. Only those
//! bridges hand packets to the IP hooks, where each port has its own conntrack zone.

mod plan;
mod ruleset;

use std::sync::Arc;

use anyhow::Context;

use self::plan::Loaded;
use self::ruleset::TABLE_PREFIX;
use crate::model::World;
use crate::{Sandbox, system};

/// Conntrack as Open vSwitch runs it, but it forgets closed connections soon: one table serves all ports.
const SETTINGS: [(&str, &str); 4] = [
    ("netfilter/nf_conntrack_tcp_be_liberal", "1"),
    ("netfilter/nf_conntrack_tcp_timeout_time_wait", "2"),
    ("netfilter/nf_conntrack_tcp_timeout_close", "2"),
    ("netfilter/nf_conntrack_checksum", "0"),
];

pub(crate) struct Filter {
    fabric: Sandbox,
    /// None while it is unknown what the kernel has: at the start, and after a failure.
    in_force: Option<(Arc<World>, Loaded)>,
}

impl Filter {
    pub(crate) fn new(fabric: Sandbox) -> Self {
        Self { fabric, in_force: None }
    }

    /// Returns once the world's filters are in force.
    pub(crate) fn follow(&mut self, world: &Arc<World>) -> anyhow::Result<()> {
        let loaded = match self.in_force.take() {
            Some((known, loaded)) if Arc::ptr_eq(&known, world) => loaded,
            Some((_, mut loaded)) => self.commit(&loaded.advance(world)).map(|()| loaded)?,
            None => {
                self.replace(world).context("cannot load filters, which need nf_tables for bridges and conntrack")?
            }
        };
        self.in_force = Some((world.clone(), loaded));
        Ok(())
    }

    /// Fills new tables, which then take the old ones' place at one stroke.
    fn replace(&self, world: &World) -> anyhow::Result<Loaded> {
        let tables = self.fabric.in_network(|| system::run("nft", &["list", "tables"], ""))??;
        let old: Vec<_> = tables.lines().filter(|table| table.contains(TABLE_PREFIX)).collect();
        let (loaded, transactions) = Loaded::replacing(&old, world, rand::random());
        self.commit(&transactions)?;
        SETTINGS.iter().try_for_each(|(name, value)| self.fabric.set_network_option(name, value))?;
        Ok(loaded)
    }

    fn commit(&self, transactions: &[String]) -> anyhow::Result<()> {
        for transaction in transactions {
            self.fabric.in_network(|| system::run("nft", &["-f", "-"], transaction))??;
        }
        Ok(())
    }
}
