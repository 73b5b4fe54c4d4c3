//! Ports, security groups, trunks and floating IPs, and the part of a network that is like them.

use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{Object, ObjectType, SecurityRule, Subport};
use fairlead_proto::{Code, Error, Result};
use futures::future::join_all;
use serde_json::{Value, json};

use super::session::Service::Network as Neutron;
use super::session::{Call, Session, part};
use super::wire;
use crate::ObjectExt;

/// A type's path, and the key of one item in JSON. A list's key is that with an `s`.
fn names(kind: ObjectType) -> (&'static str, &'static str) {
    match kind {
        ObjectType::Port => ("ports", "port"),
        ObjectType::SecurityGroup => ("security-groups", "security_group"),
        ObjectType::Trunk => ("trunks", "trunk"),
        ObjectType::FloatingIp => ("floatingips", "floatingip"),
        _ => ("networks", "network"),
    }
}

fn read(kind: ObjectType, mut reply: Value) -> Result<Object> {
    let fields: serde_json::Map<_, _> = part(&mut reply, names(kind).1)?;
    Ok(wire::read(kind, &fields.into()))
}

/// An admin's credentials would list every project's. Only networks are of use when they are another's.
pub(super) async fn list(session: &Session, kind: ObjectType) -> Result<Vec<Object>> {
    let ((path, key), project) = (names(kind), session.project_id().await?);
    let own = [("project_id", project.as_str())];
    let query = if kind == ObjectType::Network { &[][..] } else { &own };
    let items = session.pages::<Value>(Call { query, ..Neutron.get(&[path]) }, &format!("{key}s")).await?;
    Ok(items.iter().map(|it| wire::read(kind, it)).collect())
}

pub(super) async fn get(session: &Session, kind: ObjectType, id: &str) -> Result<Option<Object>> {
    session.unless_gone(Neutron.get(&[names(kind).0, id])).await?.map(|reply| read(kind, reply)).transpose()
}

pub(super) async fn create(session: &Session, object: &Object) -> Result<Object> {
    let (path, key) = names(object.kind());
    read(object.kind(), session.call(Neutron.post(&[path], json!({key: wire::creation(object)}))).await?)
}

pub(super) async fn update(session: &Session, old: &Object, new: &Object) -> Result<Object> {
    let (kind, id) = (old.kind(), old.id.as_str());
    let (path, key) = names(kind);
    let mut object = old.clone();

    // Policy is checked field by field, so sending one that stays the same could be forbidden.
    let (before, mut fields) = (wire::mutable(old), wire::mutable(new));
    fields.as_object_mut().into_iter().for_each(|it| it.retain(|name, value| before[name] != *value));
    if fields != json!({}) {
        let path = [path, id];
        let put = Call { revision: old.revision, ..Neutron.put(&path, json!({key: fields})) };
        object = read(kind, session.call(put).await?)?;
    }
    if let (Some(Body::Trunk(old)), Some(Body::Trunk(new))) = (&old.body, &new.body) {
        // Removals first, since a VLAN may pass from one port to another.
        for (action, from, lacking) in [("remove_subports", old, new), ("add_subports", new, old)] {
            let differs = |it: &&Subport| !lacking.subports.contains(it);
            let subports: Vec<_> = from.subports.iter().filter(differs).map(wire::subport).collect();
            if !subports.is_empty() {
                // These replies are not wrapped.
                let reply = session.call(Neutron.put(&[path, id, action], json!({"sub_ports": subports}))).await?;
                object = read(kind, json!({key: reply}))?;
            }
        }
    }
    if old.tags != new.tags {
        // This call fails on an If-Match, and does not tell the new revision. A wrong guess costs one more read.
        session.call(Neutron.put(&[path, id, "tags"], json!({"tags": new.tags}))).await?;
        (object.tags, object.revision) = (wire::sorted(new.tags.clone()), object.revision + 1);
    }
    Ok(object)
}

pub(super) async fn delete(session: &Session, kind: ObjectType, id: &str) -> Result<()> {
    session.unless_gone(Neutron.delete(&[names(kind).0, id])).await.map(drop)
}

pub(super) async fn add_rules(session: &Session, group_id: &str, rules: &[SecurityRule]) -> Result<Object> {
    if !rules.is_empty() {
        let rules: Value = rules.iter().map(|rule| wire::rule(group_id, rule)).collect();
        session.call(Neutron.post(&["security-group-rules"], json!({"security_group_rules": rules}))).await?;
    }
    group(session, group_id).await
}

pub(super) async fn remove_rules(session: &Session, group_id: &str, ids: &[String]) -> Result<Object> {
    let remove = async |id: &str| session.unless_gone(Neutron.delete(&["security-group-rules", id])).await;
    let removals: Vec<_> = ids.iter().filter(|id| super::is_id(id)).map(|id| remove(id)).collect();
    join_all(removals).await.into_iter().collect::<Result<Vec<_>>>()?;
    group(session, group_id).await
}

async fn group(session: &Session, id: &str) -> Result<Object> {
    let gone = || Error::new(Code::NotFound, "Missing", format!("security group {id} does not exist"));
    get(session, ObjectType::SecurityGroup, id).await?.ok_or_else(gone)
}
