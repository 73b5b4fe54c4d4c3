//! Servers and server groups.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use fairlead_proto::Result;
use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{Object, ObjectType, Server, ServerGroup, ServerState};
use serde_json::{Value, json};

use super::mark;
use super::session::Service::Compute as Nova;
use super::session::{Call, Session, part};
use super::wire::{each, given, sorted, text};
use crate::ObjectExt;

const MARK_KEY: &str = "fairlead";
const GROUPS: &str = "os-server-groups";

fn names(kind: ObjectType) -> (&'static str, &'static str) {
    if kind == ObjectType::Server { ("servers", "server") } else { (GROUPS, "server_group") }
}

fn read(kind: ObjectType, it: &Value) -> Object {
    if kind == ObjectType::ServerGroup {
        // A group has nothing but its name to carry the mark.
        let (name, mark) = mark::split(&text(&it["name"]));
        let body = Body::ServerGroup(ServerGroup { policy: text(&it["policy"]) });
        return Object { id: text(&it["id"]), mark, ..crate::object(name, body) };
    }
    let state = match it["status"].as_str().unwrap_or_default() {
        _ if it["OS-EXT-STS:task_state"] == "deleting" => ServerState::Deleting,
        "BUILD" => ServerState::Building,
        "ERROR" => ServerState::Failed,
        "DELETED" => ServerState::Deleting,
        "SHUTOFF" | "PAUSED" | "SUSPENDED" | "SHELVED" | "SHELVED_OFFLOADED" | "RESCUE" | "SOFT_DELETED" => {
            ServerState::Stopped
        }
        // Reboots, migrations and a silent hypervisor are no evidence against it.
        _ => ServerState::Running,
    };
    let metadata = it["metadata"].as_object().into_iter().flatten().filter(|(key, _)| *key != MARK_KEY);
    let server = Server {
        image: text(&it["image"]["id"]),
        flavor: text(&it["flavor"]["original_name"]),
        zone: text(&it["OS-EXT-AZ:availability_zone"]),
        key_pair: text(&it["key_name"]),
        metadata: metadata.map(|(key, value)| (key.clone(), text(value))).collect(),
        state: state.into(),
        fault: text(&it["fault"]["message"]),
        ..Server::default()
    };
    Object {
        id: text(&it["id"]),
        mark: it["metadata"][MARK_KEY].as_str().and_then(mark::read),
        description: text(&it["description"]),
        tags: sorted(each(&it["tags"], text)),
        ..crate::object(text(&it["name"]), Body::Server(server))
    }
}

fn unwrap(kind: ObjectType, mut reply: Value) -> Result<Object> {
    let fields: serde_json::Map<_, _> = part(&mut reply, names(kind).1)?;
    Ok(read(kind, &fields.into()))
}

pub(super) async fn list(session: &Session, kind: ObjectType) -> Result<Vec<Object>> {
    let items = match kind {
        ObjectType::Server => session.pages(Nova.get(&["servers", "detail"]), "servers").await?,
        _ => groups(session).await?,
    };
    Ok(items.iter().map(|it| read(kind, it)).collect())
}

/// These page by offset, and no reply says whether it is the last.
async fn groups(session: &Session) -> Result<Vec<Value>> {
    /// Nova's largest page is 1,000 by default.
    const SURELY_LAST: usize = 100;
    let mut groups = Vec::new();
    loop {
        let offset = groups.len().to_string();
        let mut reply = session.call(Call { query: &[("offset", &offset)], ..Nova.get(&[GROUPS]) }).await?;
        let page: Vec<Value> = part(&mut reply, "server_groups")?;
        let last = page.len() < SURELY_LAST;
        groups.extend(page);
        if last {
            return Ok(groups);
        }
    }
}

pub(super) async fn get(session: &Session, kind: ObjectType, id: &str) -> Result<Option<Object>> {
    session.unless_gone(Nova.get(&[names(kind).0, id])).await?.map(|reply| unwrap(kind, reply)).transpose()
}

pub(super) async fn create_group(session: &Session, object: &Object, group: &ServerGroup) -> Result<Object> {
    let fields = json!({"name": mark::join(&object.name, object.mark.as_ref()), "policy": group.policy});
    unwrap(ObjectType::ServerGroup, session.call(Nova.post(&[GROUPS], json!({"server_group": fields}))).await?)
}

pub(super) async fn create_server(session: &Session, object: &Object, image: &str, flavor: &str) -> Result<Object> {
    let server = object.server();
    let mut metadata = server.metadata.clone();
    metadata.extend(object.mark.iter().map(|it| (MARK_KEY.to_owned(), mark::spell(it))));
    let mut fields = given(json!({
        "name": object.name,
        "description": object.description,
        "imageRef": if server.volume_gib == 0 { image } else { "" },
        "flavorRef": flavor,
        "availability_zone": server.zone,
        "key_name": server.key_pair,
        "user_data": BASE64_STANDARD.encode(&server.user_data),
        "metadata": metadata,
        "tags": object.tags,
        "networks": server.port_ids.iter().map(|id| json!({"port": id})).collect::<Value>(),
        "config_drive": true,
    }));
    if server.volume_gib != 0 {
        fields["block_device_mapping_v2"] = json!([given(json!({
            "boot_index": 0,
            "source_type": "image",
            "uuid": image,
            "destination_type": "volume",
            "volume_size": server.volume_gib,
            "volume_type": server.volume_type,
            "delete_on_termination": true,
        }))]);
    }
    let mut body = json!({"server": fields});
    if !server.server_group_id.is_empty() {
        body["os:scheduler_hints"] = json!({"group": server.server_group_id});
    }
    // The reply has little but the id.
    let id = part(&mut part(&mut session.call(Nova.post(&["servers"], body)).await?, "server")?, "id")?;
    let building = Server { state: ServerState::Building.into(), user_data: String::new(), ..server.clone() };
    Ok(Object { id, body: Some(Body::Server(building)), ..object.clone() })
}

pub(super) async fn update(session: &Session, old: &Object, new: &Object) -> Result<Object> {
    let id = old.id.as_str();
    if old.description != new.description {
        session.call(Nova.put(&["servers", id], json!({"server": {"description": new.description}}))).await?;
    }
    if old.tags != new.tags {
        session.call(Nova.put(&["servers", id, "tags"], json!({"tags": new.tags}))).await?;
    }
    Ok(Object { description: new.description.clone(), tags: sorted(new.tags.clone()), ..old.clone() })
}

pub(super) async fn delete(session: &Session, kind: ObjectType, id: &str) -> Result<()> {
    session.unless_gone(Nova.delete(&[names(kind).0, id])).await.map(drop)
}
