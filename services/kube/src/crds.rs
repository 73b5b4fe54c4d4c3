//! The CustomResourceDefinitions: Fairlead's kinds from the descriptors, and ClusterCIDR.

use fairlead_proto::descriptors::{comment, role};
use fairlead_proto::v1::Role;
use fairlead_proto::{DESCRIPTORS, KINDS, KindInfo, manifest};
use prost_reflect::{FieldDescriptor, Kind, MessageDescriptor};
use serde_json::{Map, Value, json};

/// The kinds that an editor may apply. Tokens and projects are left out: whoever can write to a
/// cluster must not thereby administer Fairlead.
pub fn kinds() -> impl Iterator<Item = &'static KindInfo> {
    let role_of_apply = |kind: &KindInfo| {
        let service = DESCRIPTORS.get_service_by_name(&format!("{}Service", kind.message.full_name()))?;
        service.methods().find(|method| method.name() == "Apply").as_ref().map(role)
    };
    KINDS.iter().filter(move |kind| role_of_apply(kind) == Some(Role::Editor))
}

pub fn crds() -> Vec<Value> {
    kinds().map(of_kind).chain([cluster_cidr()]).collect()
}

fn of_kind(kind: &KindInfo) -> Value {
    let ready = |field| format!(r#".status.conditions[?(@.type=="Ready")].{field}"#);
    let mut columns = vec![column("Ready", &ready("status")), column("Reason", &ready("reason"))];
    columns.extend(kind.options.columns.iter().map(|it| column(&it.title, &json_path(&kind.message, &it.path))));
    let mut schema =
        json!({"type": "object", "description": comment(&kind.message.parent_file(), kind.message.path())});
    schema["properties"] = json!({"spec": of_message(&kind.part("spec")), "status": of_message(&kind.part("status"))});
    let names = json!({
        "kind": kind.name(), "plural": kind.options.plural,
        "shortNames": kind.options.short_names, "categories": ["fairlead"],
    });
    let mut crd = definition("fairlead.dev", names, schema, columns);
    crd["spec"]["versions"][0]["subresources"] = json!({"status": {}});
    crd
}

fn definition(group: &str, names: Value, schema: Value, mut columns: Vec<Value>) -> Value {
    columns.push(json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}));
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{}.{group}", names["plural"].as_str().unwrap_or_default())},
        "spec": {
            "group": group,
            "scope": "Cluster",
            "names": names,
            "versions": [{
                "name": "v1", "served": true, "storage": true,
                "additionalPrinterColumns": columns,
                "schema": {"openAPIV3Schema": schema},
            }],
        },
    })
}

fn column(title: &str, path: &str) -> Value {
    json!({"name": title, "type": "string", "jsonPath": path})
}

/// A column's dotted path passes through lists, which JSONPath has to be told.
fn json_path(message: &MessageDescriptor, path: &str) -> String {
    let Some((head, rest)) = path.split_once('.') else { return format!(".{path}") };
    let field = message.get_field_by_json_name(head).expect("a column's path names fields");
    let inner = field.kind().as_message().cloned().expect("a column's path passes through messages");
    format!(".{head}{}{}", if field.is_list() { "[*]" } else { "" }, json_path(&inner, rest))
}

fn of_message(message: &MessageDescriptor) -> Value {
    let property = |field: FieldDescriptor| {
        let mut schema = match field.kind().as_message().filter(|_| field.is_map()) {
            Some(entry) => json!({"type": "object", "additionalProperties": of_value(&entry.map_entry_value_field())}),
            None if field.is_list() => json!({"type": "array", "items": of_value(&field)}),
            None => of_value(&field),
        };
        if let Some(comment) = Some(comment(&message.parent_file(), field.path())).filter(|it| !it.is_empty()) {
            schema["description"] = comment.into();
        }
        (field.json_name().to_owned(), schema)
    };
    json!({"type": "object", "properties": message.fields().map(property).collect::<Map<_, _>>()})
}

fn of_value(field: &FieldDescriptor) -> Value {
    let int_or_string = DESCRIPTORS.get_extension_by_name("fairlead.v1.int_or_string").expect("it is in options.proto");
    match field.kind() {
        _ if field.options().has_extension(&int_or_string) => json!({"x-kubernetes-int-or-string": true}),
        Kind::Message(message) if manifest::is_timestamp(&message) => json!({"type": "string", "format": "date-time"}),
        // A schema cannot refer to itself.
        Kind::Message(message) if message == *field.parent_message() => {
            json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
        }
        Kind::Message(message) => of_message(&message),
        Kind::String | Kind::Bytes | Kind::Enum(_) => json!({"type": "string"}),
        Kind::Bool => json!({"type": "boolean"}),
        Kind::Float | Kind::Double => json!({"type": "number"}),
        Kind::Uint32 => json!({"type": "integer", "minimum": 0, "maximum": u32::MAX}),
        _ => json!({"type": "integer"}),
    }
}

/// Stands in for node-ipam-controller's, so the API server itself refuses what that one would.
fn cluster_cidr() -> Value {
    let requirements = json!({"type": "array", "maxItems": 64, "items": {
        "type": "object",
        "required": ["key", "operator"],
        "properties": {
            "key": {"type": "string", "maxLength": 317},
            "operator": {"type": "string", "enum": ["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]},
            "values": {"type": "array", "maxItems": 1024, "items": {"type": "string", "maxLength": 253}},
        },
    }});
    let term = json!({"type": "object", "properties": {"matchExpressions": requirements, "matchFields": requirements}});
    let mut rules = vec![
        json!({"rule": "self == oldSelf", "message": "spec is immutable"}),
        json!({"rule": "has(self.ipv4) && self.ipv4 != '' || has(self.ipv6) && self.ipv6 != ''", "message": "needs ipv4, ipv6 or both"}),
    ];
    rules.extend([(4, 32), (6, 128)].map(|(family, width)| {
        let field = format!("self.ipv{family}");
        let fits = format!(
            "cidr({field}).ip().family() == {family} && self.perNodeHostBits <= {width} - cidr({field}).prefixLength()"
        );
        json!({
            "rule": format!("!has({field}) || {field} == '' || isCIDR({field}) && {fits}"),
            "message": format!("ipv{family} must be an IPv{family} CIDR with room for perNodeHostBits"),
        })
    }));
    let range = json!({"type": "string", "maxLength": 64});
    let spec = json!({
        "type": "object",
        "required": ["perNodeHostBits"],
        "x-kubernetes-validations": rules,
        "properties": {
            "ipv4": range,
            "ipv6": range,
            "perNodeHostBits": {"type": "integer", "minimum": 4, "description": "A Node gets 2^perNodeHostBits addresses."},
            "nodeSelector": {
                "type": "object",
                "description": "The Nodes that it serves. Without one, all that no other ClusterCIDR serves.",
                "required": ["nodeSelectorTerms"],
                "properties": {"nodeSelectorTerms": {"type": "array", "minItems": 1, "maxItems": 64, "items": term}},
            },
        },
    });
    let schema = json!({"type": "object", "required": ["spec"], "properties": {"spec": spec}});
    let columns = [("PerNodeHostBits", ".spec.perNodeHostBits"), ("IPv4", ".spec.ipv4"), ("IPv6", ".spec.ipv6")];
    let names = json!({"kind": "ClusterCIDR", "plural": "clustercidrs", "shortNames": ["cc"]});
    definition("networking.x-k8s.io", names, schema, columns.map(|(title, path)| column(title, path)).to_vec())
}
