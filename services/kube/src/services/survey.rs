//! The dry run of moving a whole cluster in: what adopting each Service would do, and what the cloud must allow.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_proto::balancing::{ADDRESS_PAIRS, DEFAULT_REPLICAS};
use fairlead_proto::v1::{DefaultNetwork, LoadBalancerSpec};
use prost::Message;

use super::endpoints::Endpoints;
use super::options::{Options, ServiceArgs, Severity};
use super::plan;
use crate::cache::Object;
use crate::cluster::Cluster;
use crate::custom::FINALIZER;
use crate::objects::{SERVICES, Service};

#[derive(Default)]
pub struct Survey {
    pub services: Vec<Prospect>,
    /// What the new balancers take, beside what the old ones hold until they are deleted.
    pub quota: Vec<(&'static str, usize)>,
}

pub struct Prospect {
    /// `NAMESPACE/NAME`
    pub name: String,
    pub addresses: Vec<String>,
    pub outcome: &'static str,
    pub problems: Vec<String>,
}

/// Reads the cluster, and changes nothing.
pub async fn survey(args: &ServiceArgs) -> anyhow::Result<Survey> {
    args.check()?;
    anyhow::ensure!(args.network.is_some(), "give the --network that the shim will have");
    let (mut survey, mut specs) = (Survey::default(), Vec::new());
    for object in Cluster::connect().await?.all(&SERVICES).list(&Default::default()).await? {
        let service = Object::<Service>::read(object)?;
        if service.body.spec.r#type == "LoadBalancer" {
            let (prospect, spec) = assess(args, &service);
            survey.services.push(prospect);
            specs.extend(spec);
        }
    }
    survey.quota = quota(&specs);
    Ok(survey)
}

fn assess(args: &ServiceArgs, service: &Object<Service>) -> (Prospect, Option<LoadBalancerSpec>) {
    let options = Options { adopt: true, ..Options::read(args, &service.meta.annotations, &service.body) };
    let mut problems: Vec<_> = options.problems.iter().map(|(_, problem)| problem.clone()).collect();
    if !service.body.spec.ports.iter().all(plan::is_supported) {
        problems.push("SCTP ports are not balanced".to_owned());
    }
    let addresses: Vec<_> = service.body.published().map(str::to_owned).collect();
    let adopt = plan::to_adopt(&service.body, &options, None).inspect_err(|error| problems.push(error.to_string()));
    let (outcome, adopt) = match adopt {
        _ if service.meta.has_finalizer(FINALIZER) => ("is served already", None),
        Ok(adopt) if options.severity() <= Some(Severity::Ignored) => {
            (if adopt.is_some() { "keeps its floating IP" } else { "gets a new address" }, Some(adopt))
        }
        _ => ("cannot move", None),
    };
    let backends = Endpoints { nodes: &BTreeMap::new(), slices: Vec::new(), near: Vec::new() };
    let id = "cluster".parse().expect("it is a DNS label");
    let spec = adopt.map(|adopt| plan::spec(&id, args, service, &options, adopt, &backends));
    (Prospect { name: service.meta.key(), addresses, outcome, problems }, spec)
}

fn replicas(spec: &LoadBalancerSpec) -> u32 {
    if spec.replicas == 0 { DEFAULT_REPLICAS } else { spec.replicas }
}

/// An estimate: lbm alone knows what the names in a spec stand for.
fn quota(specs: &[LoadBalancerSpec]) -> Vec<(&'static str, usize)> {
    let mut addresses = BTreeSet::new();
    let frontends = specs.iter().filter(|it| it.shared_address.is_empty() || addresses.insert(&it.shared_address));
    let (mut kin, mut floating) = (BTreeMap::<_, Vec<_>>::new(), 0);
    for (index, spec) in frontends.enumerate() {
        let DefaultNetwork { network, subnet, families, floating_network, .. } =
            spec.default_network.clone().unwrap_or_default();
        floating += usize::from(!floating_network.is_empty());
        let infrastructure = LoadBalancerSpec {
            default_network: Some(DefaultNetwork { network, subnet, families, ..DefaultNetwork::default() }),
            share: spec.share.clone(),
            additional_networks: spec.additional_networks.clone(),
            replicas: replicas(spec),
            image: spec.image.clone(),
            flavor: spec.flavor.clone(),
            zones: spec.zones.clone(),
            server_group_policy: spec.server_group_policy.clone(),
            advert_milliseconds: spec.advert_milliseconds,
            ssh: spec.ssh.clone(),
            ..LoadBalancerSpec::default()
        };
        kin.entry((spec.share.is_empty().then_some(index), infrastructure.encode_to_vec())).or_default().push(spec);
    }
    let (mut groups, mut servers, mut ports) = (0, 0, 0);
    for members in kin.values() {
        let spec = members[0];
        let families = spec.default_network.as_ref().map_or(1, |it| if it.families.len() == 1 { 1 } else { 2 });
        let count = members.len().div_ceil(ADDRESS_PAIRS as usize / families - 1);
        let replicas = replicas(spec) as usize;
        (groups, servers) = (groups + count, servers + count * replicas);
        // On each network, a port for each machine and one for SNAT.
        ports += members.len() + count * (replicas + 1) * (1 + spec.additional_networks.len());
    }
    vec![
        ("servers", servers),
        ("ports", ports),
        ("security groups", groups),
        ("server groups", groups),
        ("floating IPs", floating),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_shapes_the_machines_tells_groups_apart() {
        let plain = LoadBalancerSpec { share: "all".into(), ..LoadBalancerSpec::default() };
        let alike = LoadBalancerSpec { replicas: DEFAULT_REPLICAS, max_connections: 9, ..plain.clone() };
        assert_eq!(quota(&[plain.clone(), alike])[0], ("servers", 2));
        assert_eq!(quota(&[plain.clone(), LoadBalancerSpec { replicas: 3, ..plain }])[0], ("servers", 5));
    }
}
