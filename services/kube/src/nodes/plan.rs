//! What one Node needs from ipam, given what it has.

use std::collections::BTreeSet;
use std::sync::Arc;

use fairlead_proto::cluster_cidr::NODE_NAME;
use fairlead_proto::v1::{Allocation, AllocationSpec};
use ipnet::IpNet;

use crate::cache::Object;
use crate::fairlead::{ClusterId, UID};
use crate::objects::Node;

/// Numbered labels that hold a Node name which is too long for that of its allocation.
const NAME_PIECE: &str = "kube.fairlead.dev/name";

/// A network in which every Node has a block.
#[derive(Clone, Debug, PartialEq)]
pub enum Range {
    /// `podCIDRs`
    Pods,
    /// That of the ClusterCIDRs with this range controller.
    Secondary(String),
}

impl Range {
    pub fn role(&self) -> String {
        match self {
            Self::Pods => "pods".to_owned(),
            Self::Secondary(name) => format!("range-{name}"),
        }
    }

    pub fn space(&self, id: &ClusterId) -> String {
        id.name(&[&self.role()])
    }

    /// The name of a Node's allocation, or of a ClusterCIDR's pool.
    pub fn name(&self, id: &ClusterId, object: &str) -> String {
        id.name(&[&self.role(), object])
    }
}

#[derive(Debug)]
pub enum Step {
    Nothing,
    /// Its Node seems gone, or holds other blocks.
    Release(Arc<Allocation>),
    Import(Arc<Object<Node>>),
    Allocate(Arc<Object<Node>>),
}

impl Step {
    pub fn release(self) -> Option<Arc<Allocation>> {
        if let Self::Release(allocation) = self { Some(allocation) } else { None }
    }
}

pub fn step(range: &Range, node: Option<Arc<Object<Node>>>, allocation: Option<Arc<Allocation>>) -> Step {
    match (node, allocation) {
        (node, Some(allocation)) if is_stale(range, node.as_deref(), &allocation) => Step::Release(allocation),
        (Some(node), None) if !held(range, &node).is_empty() => Step::Import(node),
        (Some(node), None) if !node.meta.deleting => Step::Allocate(node),
        _ => Step::Nothing,
    }
}

/// A namesake that holds the very same blocks keeps the allocation, so that they are never free in between.
pub fn is_stale(range: &Range, node: Option<&Object<Node>>, allocation: &Allocation) -> bool {
    node.is_none_or(|node| match held(range, node) {
        cidrs if cidrs.is_empty() => allocation.metadata.labels.get(UID) != Some(&node.meta.uid),
        cidrs => cidrs != allocation.status.cidrs,
    })
}

fn held(range: &Range, node: &Object<Node>) -> Vec<String> {
    node.body.pod_cidrs().iter().filter(|_| *range == Range::Pods).map(IpNet::to_string).collect()
}

/// It carries only the Node's labels that some pool selects on.
pub fn allocation(id: &ClusterId, range: &Range, node: &Object<Node>, keys: &BTreeSet<String>) -> Allocation {
    let spec = AllocationSpec { space: range.space(id), cidrs: held(range, node), ..AllocationSpec::default() };
    let mut allocation = Allocation::new(range.name(id, &node.meta.name), spec).labelled(UID, &node.meta.uid);
    let labels = &mut allocation.metadata.labels;
    labels.extend(keys.iter().filter_map(|key| Some((key.clone(), node.meta.labels.get(key)?.clone()))));
    if keys.contains(NODE_NAME) && node.meta.name.len() <= 63 {
        labels.insert(NODE_NAME.to_owned(), node.meta.name.clone());
    }
    if !allocation.metadata.name.ends_with(&node.meta.name) {
        // Label values are short, and must start and end with a letter or digit.
        let pieces = node.meta.name.as_bytes().chunks(60).map(String::from_utf8_lossy).enumerate();
        labels.extend(pieces.map(|(index, piece)| (format!("{NAME_PIECE}-{index}"), format!("x{piece}x"))));
    }
    allocation
}

pub fn node_of(allocation: &Allocation) -> String {
    let pieces = allocation.metadata.labels.iter().filter(|(key, _)| key.starts_with(NAME_PIECE));
    let name: String = pieces.filter_map(|(_, piece)| piece.strip_prefix('x')?.strip_suffix('x')).collect();
    if name.is_empty() { allocation.metadata.name.splitn(3, '.').last().unwrap_or_default().to_owned() } else { name }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(name: &str, uid: &str, cidrs: &[&str], deleting: bool) -> Arc<Object<Node>> {
        let mut node = Object::<Node>::default();
        (node.meta.name, node.meta.uid, node.meta.deleting) = (name.into(), uid.into(), deleting);
        node.body.spec.pod_cidrs = cidrs.iter().map(|it| it.to_string()).collect();
        Arc::new(node)
    }

    #[test]
    fn a_block_is_released_only_when_no_node_of_that_name_holds_or_awaits_it() {
        let mut reserved = Allocation::new("c.pods.n", AllocationSpec::default()).labelled(UID, "1");
        reserved.status.cidrs = vec!["10.0.0.0/24".into(), "fd00::/64".into()];
        for (node, released) in [
            (Some(node("n", "1", &[], false)), false),
            (Some(node("n", "1", &["fd00::/64", "10.0.0.0/24"], true)), false),
            (Some(node("n", "2", &["10.0.0.0/24", "fd00::/64"], false)), false),
            (Some(node("n", "2", &[], false)), true),
            (Some(node("n", "1", &["10.0.1.0/24"], false)), true),
            (None, true),
        ] {
            let step = step(&Range::Pods, node.clone(), Some(Arc::new(reserved.clone())));
            assert_eq!(step.release().is_some(), released, "{node:?}");
        }
    }

    #[test]
    fn an_allocation_tells_its_node_however_long_the_name() {
        for name in ["worker.example.com".to_owned(), "n.".repeat(126) + "n"] {
            let wanted =
                allocation(&"c".parse().unwrap(), &Range::Pods, &node(&name, "1", &[], false), &BTreeSet::new());
            fairlead_proto::labels::validate("labels", &wanted.metadata.labels).unwrap();
            assert_eq!(node_of(&wanted), name);
        }
    }
}
