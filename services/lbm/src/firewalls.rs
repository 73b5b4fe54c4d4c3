//! The security groups that a machine's ports get.
//!
//! A port in no group cannot even send. So a port that names no Firewall joins one that lbm keeps for the project and
//! cloud, which admits nothing and leaves egress open. It exists only while some machine needs it.

use std::collections::BTreeSet;

use fairlead_proto::v1::{Firewall, FirewallSpec, Machine};
use fairlead_proto::{Error, Kind, READY, Result, SERVICE_OWNER};
use fairlead_store::{Key, View};

use crate::context::{Context, OWNER};

pub(crate) fn topic(project: &str, name: &str) -> Key {
    Key::new::<Firewall>(project, name)
}

/// The name of the Firewall of ports that name none.
pub(crate) fn fallback(cloud: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    let spell = |byte: u8| if plain(byte) { char::from(byte).to_string() } else { format!(".{byte:02x}") };
    format!("fairlead-{}-egress", cloud.bytes().map(spell).collect::<String>())
}

/// The groups that a port should be in, as far as they are known.
pub(crate) struct Groups {
    pub(crate) ids: Vec<String>,
    /// Why some are lacking. No port is made meanwhile, and one that exists still leaves the groups that it should.
    pub(crate) obstacle: Option<Error>,
}

/// `present` are the groups that the port is in now.
pub(crate) async fn groups(
    context: &Context,
    machine: &Machine,
    names: &BTreeSet<String>,
    present: &[String],
) -> Groups {
    if let (Err(error), false) = (context.firewalls.all(), names.is_empty()) {
        return Groups { ids: present.to_vec(), obstacle: Some(error) };
    }
    let mut groups = Groups { ids: Vec::new(), obstacle: None };
    for name in names {
        match group(context, machine, name, present).await {
            Ok(id) => groups.ids.push(id),
            Err(error) => _ = groups.obstacle.get_or_insert(error),
        }
    }
    groups
}

async fn group(context: &Context, machine: &Machine, name: &str, present: &[String]) -> Result<String> {
    let (cloud, project) = (machine.spec.cloud.as_str(), machine.project());
    let is_fallback = name == fallback(cloud);
    let firewall = match context.firewalls.get(project, name)? {
        Some(firewall) if !is_fallback || firewall.metadata.owner == OWNER => firewall,
        _ if is_fallback => {
            let spec = FirewallSpec { cloud: cloud.to_owned(), ..FirewallSpec::default() };
            context.firewall.in_project(project).apply(Firewall::new(name, spec).owned_by(OWNER)).await?.into()
        }
        _ => return Err(Error::blocked("Missing", Error::not_found(Firewall::KIND, name))),
    };
    let id = &firewall.status.id;
    // A balancer's machines trust the members of their Firewall.
    let internal = |owner: &str| owner.starts_with(SERVICE_OWNER);
    if internal(&firewall.metadata.owner) && !is_fallback && !internal(&machine.metadata.owner) {
        return Err(Error::forbidden(format!("Firewall {name:?} is Fairlead's own, and no other machine may join it")));
    }
    if firewall.spec.cloud != cloud {
        let message = format!("Firewall {name:?} is in cloud {:?}, not in {cloud:?}", firewall.spec.cloud);
        return Err(Error::blocked("WrongCloud", message));
    }
    // The fallback's deletion may have crossed with its next use, and then lasts as long as that use.
    if firewall.is_deleting() && !is_fallback && !present.contains(id) {
        return Err(Error::blocked("Missing", format!("Firewall {name:?} is being deleted")));
    }
    if id.is_empty() {
        return Err(waiting_for(&*firewall));
    }
    Ok(id.clone())
}

/// Passes on why a resource is not there to build on yet.
pub(crate) fn waiting_for<K: Kind>(resource: &K) -> Error {
    let waiting = format!("waiting for {} {:?}", K::KIND, resource.name());
    match resource.condition(READY).filter(|it| !it.is_true()) {
        Some(why) => Error::blocked(&why.reason, format!("{waiting}: {}", why.message)),
        None => Error::blocked("Waiting", waiting),
    }
}

/// Deletes the fallback Firewall unless a machine needs it. Returns whether it is still on its way out.
///
/// `recent` says that the caller may have made it so lately that the mirror does not show it.
pub(crate) async fn tidy(context: &Context, view: &View, project: &str, cloud: &str, recent: bool) -> Result<bool> {
    let name = fallback(cloud);
    let needed = view.linked::<Machine>(&topic(project, &name)).any(|machine| !machine.is_deleting());
    let seen = context.firewalls.get(project, &name).ok().flatten();
    if needed || !seen.map_or(recent, |it| it.metadata.owner == OWNER && (recent || !it.is_deleting())) {
        return Ok(false);
    }
    Ok(!context.firewall.in_project(project).delete::<Firewall>(&name, OWNER).await?.gone)
}
