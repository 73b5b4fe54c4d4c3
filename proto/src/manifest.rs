//! Turns manifests, as JSON values, into resources and back, by the descriptors alone.
//!
//! A scalar is read by the type of its field: `port: "80"` is a number, and `protocol: 47` is text.
//! What could be read in two ways is refused.

use std::collections::HashMap;

use prost::Message;
use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MapKey, MessageDescriptor, ReflectMessage, Value as Field};
use serde_json::{Map, Value, json};

use crate::v1::Metadata;
use crate::{AnyResource, DESCRIPTORS, Error, KINDS, KindInfo, Result, Timestamp, cluster_cidr, fields};

pub const API_VERSION: &str = "fairlead.dev/v1";

/// What Kubernetes and its tools add to `metadata`. It means nothing here.
const KUBERNETES_METADATA: [&str; 10] = [
    "annotations",
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "managedFields",
    "namespace",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
];

/// Reads what a client owns: name, labels, owner and spec. What a server sets is ignored.
pub fn read(manifest: &Value) -> Result<(&'static KindInfo, AnyResource)> {
    let parts = mapping("", manifest)?;
    known_keys("", parts, &["apiVersion", "kind", "metadata", "spec", "status"])?;
    let text = |key| match &manifest[key] {
        Value::String(text) => Ok(text.as_str()),
        Value::Null => Err(Error::invalid(key, "is required")),
        other => Err(expected(key, "text", other)),
    };
    let name = text("kind")?;
    if name.eq_ignore_ascii_case(cluster_cidr::KIND) {
        return read_cluster_cidr(text("apiVersion")?, manifest);
    }
    let kind = KINDS.iter().find(|kind| kind.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
        let kinds: Vec<_> =
            KINDS.iter().filter(|kind| kind.writable).map(KindInfo::name).chain([cluster_cidr::KIND]).collect();
        Error::invalid("kind", format!("unknown kind {name:?}: {}", suggest(name, &kinds)))
    })?;
    if text("apiVersion")? != API_VERSION {
        return Err(expected("apiVersion", API_VERSION, &manifest["apiVersion"]));
    }
    let metadata = read_metadata(&manifest["metadata"])?;
    let spec = read_message("spec", &kind.part("spec"), &manifest["spec"])?.encode_to_vec();
    Ok((kind, AnyResource { metadata, spec, status: Vec::new() }))
}

/// Gives each scalar the type that Kubernetes has for it, and converts the result.
fn read_cluster_cidr(api_version: &str, manifest: &Value) -> Result<(&'static KindInfo, AnyResource)> {
    fn retype(path: &str, key: &str, value: &Value) -> Result<Value> {
        const LISTS: [&str; 4] = ["nodeSelectorTerms", "matchExpressions", "matchFields", "values"];
        let known: &[&str] = match key.trim_end_matches("[]") {
            "spec" => &["nodeSelector", "perNodeHostBits", "ipv4", "ipv6"],
            "nodeSelector" => &["nodeSelectorTerms"],
            "nodeSelectorTerms" => &["matchExpressions", "matchFields"],
            "matchExpressions" | "matchFields" => &["key", "operator", "values"],
            _ => &[],
        };
        if LISTS.contains(&key) {
            let items = value.as_array().ok_or_else(|| expected(path, "a list", value))?.iter().enumerate();
            return items.map(|(index, it)| retype(&format!("{path}[{index}]"), &format!("{key}[]"), it)).collect();
        }
        if known.is_empty() {
            let kind = if key == "perNodeHostBits" { Kind::Uint32 } else { Kind::String };
            return Ok(write_value(&kind, &read_one(path, &kind, value)?));
        }
        known_keys(path, mapping(path, value)?, known)?;
        let given = mapping(path, value)?.iter().filter(|(_, value)| !value.is_null());
        given.map(|(key, value)| Ok((key.clone(), retype(&child(path, key), key, value)?))).collect()
    }

    if !cluster_cidr::API_VERSIONS.contains(&api_version) {
        return Err(expected("apiVersion", &cluster_cidr::API_VERSIONS.join(" or "), &api_version.into()));
    }
    let Metadata { name, labels, owner, .. } = read_metadata(&manifest["metadata"])?;
    let spec = retype("spec", "spec", &manifest["spec"])?;
    let pool = cluster_cidr::to_pool(json!({"metadata": {"name": name, "labels": labels}, "spec": spec}))?;
    Ok((KindInfo::find("AddressPool").expect("it is in address.proto"), AnyResource::of(&pool.owned_by(owner))))
}

fn read_metadata(value: &Value) -> Result<Metadata> {
    let descriptor = DESCRIPTORS.get_message_by_name("fairlead.v1.Metadata").expect("it is in resource.proto");
    let mut given = if value.is_null() { Map::new() } else { mapping("metadata", value)?.clone() };
    let set_by_server =
        |key: &str| !["name", "labels", "owner"].contains(&key) && descriptor.get_field_by_json_name(key).is_some();
    given.retain(|key, _| !KUBERNETES_METADATA.contains(&key.as_str()) && !set_by_server(key));
    let metadata = read_message("metadata", &descriptor, &given.into())?;
    let metadata: Metadata = metadata.transcode_to().map_err(Error::internal)?;
    fields::name("metadata.name", &metadata.name)?;
    Ok(metadata)
}

/// Reads the message at `path`. Null is an empty message, and a null field is an absent one.
pub fn read_message(path: &str, descriptor: &MessageDescriptor, value: &Value) -> Result<DynamicMessage> {
    let mut message = DynamicMessage::new(descriptor.clone());
    if value.is_null() {
        return Ok(message);
    }
    for (key, value) in mapping(path, value)? {
        let Some(field) = descriptor.get_field_by_json_name(key) else {
            let known: Vec<_> = descriptor.fields().collect();
            return Err(unknown_field(path, key, &known.iter().map(FieldDescriptor::json_name).collect::<Vec<_>>()));
        };
        if value.is_null() {
            continue;
        }
        let path = child(path, key);
        let rivals = field.containing_oneof().map(|oneof| oneof.fields().collect::<Vec<_>>()).unwrap_or_default();
        if let Some(rival) = rivals.iter().find(|rival| message.has_field(rival)) {
            return Err(Error::invalid(path, format!("cannot be set together with {}", rival.json_name())));
        }
        message.set_field(&field, read_field(&path, &field, value)?);
    }
    Ok(message)
}

fn read_field(path: &str, field: &FieldDescriptor, value: &Value) -> Result<Field> {
    let kind = field.kind();
    if let Some(entry) = kind.as_message().filter(|_| field.is_map()) {
        let kind = entry.map_entry_value_field().kind();
        let read =
            |(key, value): (&String, _)| Ok((MapKey::String(key.clone()), read_one(&child(path, key), &kind, value)?));
        return mapping(path, value)?.iter().map(read).collect::<Result<HashMap<_, _>>>().map(Field::Map);
    }
    if !field.is_list() {
        return read_one(path, &kind, value);
    }
    let items = value.as_array().ok_or_else(|| expected(path, "a list", value))?.iter().enumerate();
    let items = items.map(|(index, item)| read_one(&format!("{path}[{index}]"), &kind, item));
    items.collect::<Result<_>>().map(Field::List)
}

fn read_one(path: &str, kind: &Kind, value: &Value) -> Result<Field> {
    let text = |what: &str| match value {
        Value::String(text) => Ok(text.clone()),
        Value::Bool(_) => Ok(value.to_string()),
        // A fraction has lost its spelling: 1.10 has become 1.1.
        Value::Number(number) if !number.is_f64() => Ok(number.to_string()),
        _ => Err(expected(path, what, value)),
    };
    let number = |min: i128, max: i128| {
        let what = format!("a whole number from {min} to {max}");
        let text = text(&what)?;
        let text = text.trim();
        let text = text.strip_suffix(".0").unwrap_or(text);
        if text.len() > 1 && text.starts_with('0') && text.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(Error::invalid(path, format!("{text} is octal to some YAML readers: drop the leading zero")));
        }
        text.parse().ok().filter(|number| (min..=max).contains(number)).ok_or_else(|| expected(path, &what, value))
    };
    Ok(match kind {
        Kind::String => Field::String(text("text")?),
        Kind::Bool => match text("true or false")?.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => Field::Bool(true),
            "false" | "no" | "off" => Field::Bool(false),
            _ => return Err(expected(path, "true or false", value)),
        },
        Kind::Uint32 => Field::U32(number(0, u32::MAX.into())? as u32),
        Kind::Uint64 | Kind::Fixed64 => Field::U64(number(0, u64::MAX.into())? as u64),
        Kind::Int32 => Field::I32(number(i32::MIN.into(), i32::MAX.into())? as i32),
        Kind::Int64 => Field::I64(number(i64::MIN.into(), i64::MAX.into())? as i64),
        Kind::Enum(choices) => {
            let (text, all) = (text("a name")?, choices.values().collect::<Vec<_>>());
            let choice = all.iter().find(|choice| choice.name().eq_ignore_ascii_case(&text));
            let names: Vec<_> = all.iter().map(|choice| choice.name()).collect();
            Field::EnumNumber(choice.ok_or_else(|| Error::invalid(path, suggest(&text, &names)))?.number())
        }
        Kind::Message(descriptor) if is_timestamp(descriptor) => {
            let time = text("a time")?.parse::<Timestamp>();
            let time = time.map_err(|_| expected(path, "a time such as 2030-01-31T12:00:00Z", value))?;
            Field::Message(decode(descriptor, &time.encode_to_vec())?)
        }
        Kind::Message(_) if value.is_null() => return Err(expected(path, "a mapping", value)),
        Kind::Message(descriptor) => Field::Message(read_message(path, descriptor, value)?),
        other => return Err(Error::internal(format!("manifests have no spelling for {other:?}")).at(path)),
    })
}

/// The manifest with its status. Fields at their defaults are left out, and maps are sorted.
pub fn write(kind: &KindInfo, resource: &AnyResource) -> Result<Value> {
    let mut manifest = json!({"apiVersion": API_VERSION, "kind": kind.name()});
    let parts = [resource.metadata.encode_to_vec(), resource.spec.clone(), resource.status.clone()];
    for (name, encoded) in ["metadata", "spec", "status"].into_iter().zip(parts) {
        manifest[name] = write_message(&decode(&kind.part(name), &encoded)?);
    }
    Ok(manifest)
}

pub fn write_message(message: &DynamicMessage) -> Value {
    if is_timestamp(&message.descriptor()) {
        return message.transcode_to::<Timestamp>().map_or(Value::Null, |time| time.to_string().into());
    }
    message.fields().map(|(field, value)| (field.json_name().to_owned(), write_value(&field.kind(), value))).collect()
}

fn write_value(kind: &Kind, value: &Field) -> Value {
    match value {
        Field::Bool(value) => json!(value),
        Field::I32(value) => json!(value),
        Field::I64(value) => json!(value),
        Field::U32(value) => json!(value),
        Field::U64(value) => json!(value),
        Field::F32(value) => json!(value),
        Field::F64(value) => json!(value),
        Field::String(value) => json!(value),
        Field::Bytes(bytes) => bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>().into(),
        Field::EnumNumber(number) => {
            kind.as_enum().and_then(|it| it.get_value(*number)).map_or(json!(number), |it| json!(it.name()))
        }
        Field::Message(message) => write_message(message),
        Field::List(items) => items.iter().map(|item| write_value(kind, item)).collect(),
        Field::Map(entries) => {
            let mut entries: Vec<_> = entries.iter().filter_map(|(key, value)| Some((key.as_str()?, value))).collect();
            entries.sort_by_key(|(key, _)| *key);
            entries.into_iter().map(|(key, value)| (key.to_owned(), write_value(kind, value))).collect()
        }
    }
}

/// The resources that a spec names, in the fields that are named after a kind.
pub fn references(kind: &KindInfo, resource: &AnyResource) -> Result<Vec<(&'static KindInfo, String)>> {
    let (mut references, mut open) = (Vec::new(), vec![decode(&kind.part("spec"), &resource.spec)?]);
    while let Some(message) = open.pop() {
        for (field, value) in message.fields() {
            for item in value.as_list().unwrap_or(std::slice::from_ref(value)) {
                references.extend(KindInfo::named_by(&field).zip(item.as_str().map(str::to_owned)));
                open.extend(item.as_message().cloned());
            }
        }
    }
    Ok(references)
}

pub fn is_timestamp(descriptor: &MessageDescriptor) -> bool {
    descriptor.full_name() == "google.protobuf.Timestamp"
}

fn decode(descriptor: &MessageDescriptor, encoded: &[u8]) -> Result<DynamicMessage> {
    DynamicMessage::decode(descriptor.clone(), encoded).map_err(Error::internal)
}

/// Refuses a mapping that has any other key.
fn known_keys(path: &str, mapping: &Map<String, Value>, known: &[&str]) -> Result<()> {
    let unknown = mapping.keys().find(|key| !known.contains(&key.as_str()));
    unknown.map_or(Ok(()), |key| Err(unknown_field(path, key, known)))
}

fn mapping<'a>(path: &str, value: &'a Value) -> Result<&'a Map<String, Value>> {
    value.as_object().ok_or_else(|| expected(path, "a mapping", value))
}

fn child(path: &str, key: &str) -> String {
    if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") }
}

fn unknown_field(path: &str, key: &str, known: &[&str]) -> Error {
    Error::invalid(child(path, &key[..key.floor_char_boundary(80)]), format!("unknown field: {}", suggest(key, known)))
}

fn expected(path: &str, what: &str, found: &Value) -> Error {
    let found = match found {
        Value::Null => "nothing".to_owned(),
        Value::Array(_) => "a list".to_owned(),
        Value::Object(_) => "a mapping".to_owned(),
        Value::String(text) => format!("{:?}", &text[..text.floor_char_boundary(80)]),
        scalar => scalar.to_string(),
    };
    Error::invalid(path, format!("expected {what}, but found {found}"))
}

/// Names the near miss, or else all that there is.
pub fn suggest(word: &str, known: &[&str]) -> String {
    let word = word[..word.floor_char_boundary(80)].to_lowercase();
    let likeness = known.iter().map(|it| (strsim::jaro_winkler(&word, &it.to_lowercase()), it));
    match likeness.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((likeness, near)) if likeness > 0.85 => format!("did you mean {near:?}?"),
        _ => format!("expected one of {}", known.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn balancer(spec: Value) -> Value {
        json!({"apiVersion": API_VERSION, "kind": "LoadBalancer", "metadata": {"name": "web"}, "spec": spec})
    }

    #[test]
    fn what_is_written_reads_back_the_same() {
        let spec = json!({"listeners": [{"port": 80}], "endpoints": [{"weight": 0}], "machineSelector": {"a": "no"}});
        let (kind, mut resource) = read(&balancer(spec.clone())).unwrap();
        resource.metadata.generation = 3;
        let written = write(kind, &resource).unwrap();
        assert_eq!((&written["spec"], &written["metadata"]["generation"]), (&spec, &json!(3)));
        assert_eq!(read(&written).unwrap().1.metadata.generation, 0);
    }

    #[test]
    fn an_error_names_the_field_and_the_near_miss() {
        for (spec, error) in [
            (json!({"listners": []}), r#"spec.listners: unknown field: did you mean "listeners"?"#),
            (json!({"source_ranges": []}), r#"spec.source_ranges: unknown field: did you mean "sourceRanges"?"#),
            (json!({"sourceRanges": "10.0.0.0/8"}), r#"spec.sourceRanges: expected a list, but found "10.0.0.0/8""#),
            (json!({"sourceRanges": [null]}), "spec.sourceRanges[0]: expected text, but found nothing"),
            (json!({"machineSelector": {"v": 1.10}}), "spec.machineSelector.v: expected text, but found 1.1"),
            (json!({"replicas": "010"}), "spec.replicas: 010 is octal to some YAML readers: drop the leading zero"),
            (json!({"replicas": -1}), "spec.replicas: expected a whole number from 0 to 4294967295, but found -1"),
        ] {
            assert_eq!(read(&balancer(spec)).unwrap_err().to_string(), error);
        }
    }
}
