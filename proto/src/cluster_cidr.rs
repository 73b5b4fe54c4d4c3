//! Reads Kubernetes ClusterCIDR manifests as AddressPools, for the CLI and the shim alike.

use ipnet::IpNet;
use serde::Deserialize;

use crate::labels::Labels;
use crate::v1::{AddressPool, AddressPoolSpec, LabelRequirement, PoolRange, PoolSelector, PoolSelectorTerm};
use crate::{Error, Result};

pub const KIND: &str = "ClusterCIDR";
pub const API_VERSIONS: [&str; 2] = ["networking.x-k8s.io/v1", "networking.k8s.io/v1alpha1"];
/// Marks a ClusterCIDR of a secondary network. Its value becomes the pool's space.
pub const RANGE_CONTROLLER: &str = "ipam.kubernetes.io/range-controller";
/// The one field that `matchFields` can name. An allocation carries it as a label with this key.
pub const NODE_NAME: &str = "metadata.name";
/// The least that Kubernetes accepts.
const MIN_HOST_BITS: u32 = 4;

#[derive(Deserialize)]
struct Manifest {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Deserialize)]
struct Metadata {
    name: String,
    labels: Option<Labels>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Spec {
    node_selector: Option<NodeSelector>,
    per_node_host_bits: u32,
    ipv4: Option<String>,
    ipv6: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NodeSelector {
    node_selector_terms: Vec<Term>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Term {
    match_expressions: Option<Vec<Requirement>>,
    match_fields: Option<Vec<Requirement>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Requirement {
    key: String,
    operator: String,
    values: Option<Vec<String>>,
}

/// Takes the whole manifest, such as a `&serde_json::Value`. The pool gets its name and labels.
pub fn to_pool<'a>(manifest: impl serde::Deserializer<'a>) -> Result<AddressPool> {
    let Manifest { metadata, spec } =
        Manifest::deserialize(manifest).map_err(|error| Error::invalid("", format!("not a {KIND}: {error}")))?;
    let labels = metadata.labels.unwrap_or_default();
    let spec = AddressPoolSpec {
        space: labels.get(RANGE_CONTROLLER).cloned().unwrap_or_default(),
        ipv4: range("IPv4", 32, spec.ipv4, spec.per_node_host_bits)?,
        ipv6: range("IPv6", 128, spec.ipv6, spec.per_node_host_bits)?,
        selector: spec.node_selector.map(selector).transpose()?,
        exclude: Vec::new(),
    };
    if spec.ipv4.is_none() && spec.ipv6.is_none() {
        return Err(Error::invalid("spec", "needs ipv4, ipv6 or both"));
    }
    let mut pool = AddressPool::new(metadata.name, spec);
    pool.metadata.labels = labels;
    Ok(pool)
}

fn range(family: &str, width: u8, text: Option<String>, host_bits: u32) -> Result<Option<PoolRange>> {
    let Some(text) = text.filter(|text| !text.is_empty()) else { return Ok(None) };
    let Some(cidr) = text.parse::<IpNet>().ok().filter(|cidr| cidr.max_prefix_len() == width) else {
        let field = format!("spec.{}", family.to_lowercase());
        return Err(Error::invalid(field, format!("{text:?} is not an {family} CIDR")));
    };
    crate::fields::within("spec.perNodeHostBits", host_bits, MIN_HOST_BITS..=u32::from(width - cidr.prefix_len()))?;
    // Kubernetes ignores host bits.
    Ok(Some(PoolRange { cidr: cidr.trunc().to_string(), host_bits }))
}

fn selector(given: NodeSelector) -> Result<PoolSelector> {
    let field = "spec.nodeSelector.nodeSelectorTerms";
    if given.node_selector_terms.is_empty() {
        return Err(Error::invalid(field, "needs at least one term"));
    }
    let term = |(index, term): (usize, Term)| {
        if let Some(other) = term.match_fields.iter().flatten().find(|it| it.key != NODE_NAME) {
            let message = format!("{:?} is not {NODE_NAME}, the only field that can be matched", other.key);
            return Err(Error::invalid(format!("{field}[{index}].matchFields"), message));
        }
        let requirements = term.match_expressions.into_iter().chain(term.match_fields).flatten();
        let convert = |Requirement { key, operator, values }| LabelRequirement {
            key,
            operator,
            values: values.unwrap_or_default(),
        };
        Ok(PoolSelectorTerm { match_expressions: requirements.map(convert).collect() })
    };
    Ok(PoolSelector { terms: given.node_selector_terms.into_iter().enumerate().map(term).collect::<Result<_>>()? })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn convert(spec: Value) -> Result<AddressPool> {
        to_pool(json!({"metadata": {"name": "a", "uid": "b", "labels": {RANGE_CONTROLLER: "storage"}}, "spec": spec}))
    }

    #[test]
    fn a_cluster_cidr_keeps_its_meaning() {
        let term = json!({
            "matchExpressions": [{"key": "gpu", "operator": "Exists"}],
            "matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node-1"]}],
        });
        let spec = json!({"perNodeHostBits": 8, "ipv4": "10.1.2.3/16", "nodeSelector": {"nodeSelectorTerms": [term]}});
        let spec = convert(spec).unwrap().spec;
        assert_eq!(spec.space, "storage");
        assert_eq!((spec.ipv4, spec.ipv6), (Some(PoolRange { cidr: "10.1.0.0/16".into(), host_bits: 8 }), None));
        let keys: Vec<_> = spec.selector.unwrap().terms[0].match_expressions.iter().map(|it| it.key.clone()).collect();
        assert_eq!(keys, ["gpu", NODE_NAME]);
    }

    #[test]
    fn what_kubernetes_refuses_is_refused() {
        for (spec, field) in [
            (json!({"perNodeHostBits": 8}), "spec"),
            (json!({"perNodeHostBits": 3, "ipv4": "10.0.0.0/8"}), "spec.perNodeHostBits"),
            (json!({"perNodeHostBits": 9, "ipv4": "10.0.0.0/8", "ipv6": "fd00::/120"}), "spec.perNodeHostBits"),
            (json!({"perNodeHostBits": 8, "ipv4": "fd00::/64"}), "spec.ipv4"),
            (json!({"perNodeHostBits": 8, "ipv4": "10.0.0.0/8", "nodeselector": {}}), ""),
        ] {
            assert_eq!(convert(spec).unwrap_err().field, field);
        }
    }
}
