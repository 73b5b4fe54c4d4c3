//! Gives a Firewall's group to servers and ports that others made, and leaves their other groups alone.
//!
//! A port goes into `status.ports` before it gets the group, and leaves it after it has lost the
//! group. So the group is only ever taken from a port that got it here.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use fairlead_cloud::{Clouds, ObjectExt, ProjectCloud, noun};
use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{Object, ObjectType};
use fairlead_proto::v1::{Firewall, FirewallTargets};
use fairlead_proto::{Code, Error, Kind, Result};
use fairlead_store::Task;
use futures::{StreamExt, stream};

const CONCURRENT_WRITES: usize = 8;
/// An edited or unfinished list of targets is looked up in an inventory no older than this.
const RECENT: Duration = Duration::from_secs(1);

pub fn has_group(port: &Object, group: &str) -> bool {
    port.port().security_group_ids.iter().any(|id| id == group)
}

pub fn describe(port: &Object) -> String {
    format!("port {}", if port.name.is_empty() { &port.id } else { &port.name })
}

/// Serves every target that it can. The error is the first of those that it cannot.
pub async fn sync(task: &Task<Firewall>, cloud: &ProjectCloud, clouds: &Clouds, group: &str) -> Result<()> {
    let Firewall { spec, status, .. } = &*task.resource;
    let targets = spec.targets.clone().unwrap_or_default();
    if targets == FirewallTargets::default() && status.ports.is_empty() {
        return Ok(());
    }
    let age = if task.resource.is_ready() { Duration::MAX } else { RECENT };
    let ports = cloud.list_within(ObjectType::Port, age).await?;
    let servers =
        if targets.servers.is_empty() { Vec::new() } else { cloud.list_within(ObjectType::Server, age).await? };
    let (wanted, problem) = resolve(&targets, &servers, &ports, group, &status.ports, |it| clouds.mark(it).is_some());
    move_group(task, cloud, group, wanted).await?;
    problem.map_or(Ok(()), Err)
}

pub async fn detach_all(task: &Task<Firewall>, cloud: &ProjectCloud) -> Result<()> {
    move_group(task, cloud, &task.resource.status.id, BTreeSet::new()).await
}

/// The ids of the ports that should have the group, and the first target that cannot be served.
fn resolve(
    targets: &FirewallTargets,
    servers: &[Arc<Object>],
    ports: &[Arc<Object>],
    group: &str,
    attached: &[String],
    is_ours: impl Fn(&Object) -> bool,
) -> (BTreeSet<String>, Option<Error>) {
    let of_server = index(ports, |port| &port.port().device_id);
    let (mut wanted, mut problem) = (BTreeSet::new(), None);
    let lists = [(ObjectType::Server, &targets.servers, servers), (ObjectType::Port, &targets.ports, ports)];
    for (kind, names, objects) in lists {
        let (by_id, by_name) = (index(objects, |it| &it.id), index(objects, |it| &it.name));
        for (position, name) in names.iter().enumerate() {
            let found = by_id.get(name).or(by_name.get(name)).map_or(&[][..], Vec::as_slice);
            let mut ports = match kind {
                ObjectType::Server => found.iter().filter_map(|it| of_server.get(&it.id)).flatten().copied().collect(),
                _ => found.to_vec(),
            };
            ports.retain(|port| port.port().port_security);
            let trouble = match found {
                [] => Some(("Missing", "does not exist")),
                [_, _, ..] => Some(("Ambiguous", "is the name of several: give an id")),
                _ if ports.iter().any(|port| is_ours(port) && !has_group(port, group)) => {
                    Some(("Managed", "is Fairlead's own: name the Firewall in its Machine instead"))
                }
                _ if ports.is_empty() => Some(("NoPortSecurity", "has no port security, so no group applies to it")),
                _ => None,
            };
            if let Some((reason, trouble)) = trouble {
                // A namesake that turns up must not cost the first its group.
                ports.retain(|port| attached.contains(&port.id));
                let error = || Error::blocked(reason, format!("{} {name:?} {trouble}", noun(kind)));
                problem.get_or_insert_with(|| error().at(format_args!("spec.targets.{}s[{position}]", noun(kind))));
            }
            wanted.extend(ports.iter().filter(|port| !is_ours(port)).map(|port| port.id.clone()));
        }
    }
    (wanted, problem)
}

fn index(objects: &[Arc<Object>], key: fn(&Object) -> &String) -> HashMap<&String, Vec<&Object>> {
    let mut index: HashMap<_, Vec<_>> = HashMap::new();
    objects.iter().for_each(|object| index.entry(key(object)).or_default().push(&**object));
    index
}

async fn move_group(task: &Task<Firewall>, cloud: &ProjectCloud, group: &str, wanted: BTreeSet<String>) -> Result<()> {
    let record = |ports: Vec<String>| task.update_status(move |status, _| status.ports.clone_from(&ports));
    let mut ports: BTreeMap<_, _> = task.resource.status.ports.iter().map(|id| (id.clone(), false)).collect();
    ports.extend(wanted.into_iter().map(|id| (id, true)));
    record(ports.keys().cloned().collect()).await?;

    let write = |(id, member): (String, bool)| async move {
        let outcome = set_member(cloud, &id, group, member).await;
        ((member || outcome.is_err()).then_some(id), outcome)
    };
    let (kept, outcomes): (Vec<_>, Vec<_>) = stream::iter(ports).map(write).buffered(CONCURRENT_WRITES).unzip().await;
    record(kept.into_iter().flatten().collect()).await?;
    outcomes.into_iter().collect()
}

async fn set_member(cloud: &ProjectCloud, id: &str, group: &str, member: bool) -> Result<()> {
    let Some(port) = cloud.get(ObjectType::Port, id).await?.filter(|port| has_group(port, group) != member) else {
        return Ok(());
    };
    let mut wanted = Object::clone(&port);
    if let Some(Body::Port(port)) = &mut wanted.body {
        port.security_group_ids.retain(|id| id != group);
        port.security_group_ids.extend(member.then(|| group.to_owned()));
    }
    cloud.update(&port, &wanted).await.map(drop).map_err(|mut error| {
        if error.code == Code::PermissionDenied {
            let (port, verb) = (describe(&port), if member { "set" } else { "unset" });
            let command = format!("openstack port {verb} --security-group {group} {id}");
            error.message = format!("the cloud forbids changing {port}. An admin can run: {command}");
        }
        error
    })
}
