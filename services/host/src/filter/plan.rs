//! Turns a change of the world into nftables transactions.
//!
//! In a user namespace a transaction must be short. So what is new is loaded first, where no packet
//! reaches it, then each object switches over in one step, and last the unused is removed.

use std::collections::BTreeMap;

use super::ruleset::{self, Item, Items, Source, Subject, TABLE_PREFIX};
use crate::model::World;

/// Steps share a transaction up to this length, which comes to about 150 KB of netlink messages.
const TRANSACTION_BYTES: usize = 24_000;

/// What the kernel holds.
pub(super) struct Loaded {
    table: String,
    epoch: u32,
    subjects: BTreeMap<Subject, (Source, Items)>,
}

#[derive(Default)]
struct Steps {
    load: Vec<String>,
    switch: Vec<String>,
    /// In reverse order.
    remove: Vec<String>,
}

impl Loaded {
    /// With the transactions that lead there from the `old` tables, each given as `table FAMILY NAME`.
    pub(super) fn replacing(old: &[&str], world: &World, seed: u32) -> (Self, Vec<String>) {
        let mut loaded = Self { table: format!("{TABLE_PREFIX}{seed}"), epoch: seed, subjects: BTreeMap::new() };
        let mut steps = loaded.steps(world);
        let retire = |verb| old.iter().map(|table| format!("{verb} {table}\n")).collect::<String>();
        steps.switch.push(ruleset::hook(&loaded.table) + &loaded.next_epoch() + &retire("flush"));
        steps.load.insert(0, ruleset::declare(&loaded.table));
        // A deleted table's rules run on for a moment with its maps empty, and would refuse everything.
        let mut transactions = steps.transactions();
        transactions.extend((!old.is_empty()).then(|| retire("delete")));
        (loaded, transactions)
    }

    /// Gives the transactions that lead to `world`.
    pub(super) fn advance(&mut self, world: &World) -> Vec<String> {
        let mut steps = self.steps(world);
        if !steps.switch.is_empty() || !steps.remove.is_empty() {
            steps.switch.push(self.next_epoch());
        }
        steps.transactions()
    }

    fn next_epoch(&mut self) -> String {
        self.epoch = self.epoch.checked_add(1).unwrap_or(1);
        ruleset::start_epoch(&self.table, self.epoch)
    }

    fn steps(&mut self, world: &World) -> Steps {
        let (mut steps, mut before) = (Steps::default(), std::mem::take(&mut self.subjects));
        let mut unused = BTreeMap::new();
        for (subject, source) in ruleset::sources(world) {
            let items = match before.remove(&subject) {
                Some((known, items)) if known == source => items,
                old => {
                    let (mut old, items) = (old.map(|(_, items)| items).unwrap_or_default(), source.items(world));
                    let mut switch = String::new();
                    for (item, lines) in &items {
                        match old.remove(item) {
                            None => steps.load.push(self.add(item, lines)),
                            Some(old) if old != *lines => switch += &self.refill(item, lines),
                            Some(_) => {}
                        }
                    }
                    steps.switch.extend(Some(switch).filter(|switch| !switch.is_empty()));
                    unused.insert(subject, old);
                    items
                }
            };
            self.subjects.insert(subject, (source, items));
        }
        unused.extend(before.into_iter().map(|(subject, (_, items))| (subject, items)));
        steps.remove = unused.values().flat_map(Items::keys).map(|item| self.delete(item)).collect();
        steps
    }

    /// The item as nft's commands name it.
    fn name(&self, item: &Item) -> String {
        let table = &self.table;
        match item {
            Item::Set(name, _) => format!("set inet {table} {name}"),
            Item::Chunk(name) => format!("chain inet {table} {name}"),
            Item::Chain(family, name) => format!("chain {family} {table} {name}"),
            Item::Element(family, map, _) => format!("element {family} {table} {map}"),
        }
    }

    fn add(&self, item: &Item, lines: &[String]) -> String {
        let name = self.name(item);
        match item {
            Item::Set(_, kind) => format!("add {name} {{ type {kind}; flags interval; }}\n") + &self.fill(item, lines),
            Item::Chunk(_) | Item::Chain(..) => format!("add {name}\n") + &self.fill(item, lines),
            Item::Element(.., key) => format!("add {name} {{ {key} : {} }}\n", lines.concat()),
        }
    }

    fn refill(&self, item: &Item, lines: &[String]) -> String {
        format!("flush {}\n", self.name(item)) + &self.fill(item, lines)
    }

    fn fill(&self, item: &Item, lines: &[String]) -> String {
        let name = self.name(item);
        match name.split_once(' ').expect("a name has several words") {
            (_, _) if lines.is_empty() => String::new(),
            ("set", set) => format!("add element {set} {{ {} }}\n", lines.join(", ")),
            (_, chain) => lines.iter().map(|rule| format!("add rule {chain} {rule}\n")).collect(),
        }
    }

    fn delete(&self, item: &Item) -> String {
        let name = self.name(item);
        match item {
            Item::Element(.., key) => format!("delete {name} {{ {key} }}\n"),
            _ => format!("delete {name}\n"),
        }
    }
}

impl Steps {
    fn transactions(self) -> Vec<String> {
        let mut transactions: Vec<String> = Vec::new();
        for step in self.load.into_iter().chain(self.switch).chain(self.remove.into_iter().rev()) {
            match transactions.last_mut() {
                Some(last) if last.len() + step.len() <= TRANSACTION_BYTES => last.push_str(&step),
                _ => transactions.push(step),
            }
        }
        transactions
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Draft;
    use crate::model::tests::tcp;

    #[test]
    fn one_more_rule_is_one_short_transaction_however_large_the_cloud() {
        let mut cloud = Draft::empty();
        let (network, group) = (cloud.network("10.0.0.0/24", "").unwrap(), cloud.group());
        cloud.add_rules(&group, (1..5000).map(|port| tcp(port, port)).collect()).unwrap();
        for last in 1..100 {
            let port = cloud.port(&network, &format!("10.0.0.{last}"), &[&group]).unwrap();
            cloud.server(&[&port]).unwrap();
        }
        let (mut loaded, first) = Loaded::replacing(&[], &cloud.world, 1);
        assert!(first.iter().all(|transaction| transaction.len() <= TRANSACTION_BYTES));
        assert!(loaded.advance(&cloud.world).is_empty());

        cloud.add_rules(&group, vec![tcp(6000, 6000)]).unwrap();
        let transactions = loaded.advance(&cloud.world);
        assert!(matches!(&transactions[..], [only] if only.contains("dport 6000 ")), "{transactions:?}");
    }

    #[test]
    fn a_port_that_is_on_no_server_costs_nothing() {
        let mut cloud = Draft::empty();
        let (mut loaded, _) = Loaded::replacing(&[], &cloud.world, 1);
        let (network, group) = (cloud.network("10.0.0.0/24", "").unwrap(), cloud.group());
        cloud.port(&network, "10.0.0.5", &[&group]).unwrap();
        assert!(loaded.advance(&cloud.world).is_empty());
    }
}
