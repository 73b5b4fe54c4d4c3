//! The OpenAPI 3.1 document, with the protos' comments as its descriptions.

use fairlead_proto::descriptors::comment;
use fairlead_proto::manifest;
use prost_reflect::{FieldDescriptor, Kind, MessageDescriptor};
use serde_json::{Map, Value, json};

use super::endpoints::Content;
use super::{JSON, JSON_LINES};
use crate::routes::{Route, Routes};
use crate::tokens;

pub(super) fn document(routes: &Routes) -> Value {
    let (mut paths, mut schemas) = (json!({}), Schemas::default());
    for route in routes.all() {
        paths[&route.endpoint.template][route.endpoint.method.as_str().to_lowercase()] = operation(route, &mut schemas);
    }
    let text = json!({"type": "string"});
    let error = json!({"type": "object", "properties": {"code": text, "reason": text, "field": text, "message": text}});
    schemas.0.insert("Error".to_owned(), json!({"type": "object", "properties": {"error": error}}));
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Fairlead", "version": env!("CARGO_PKG_VERSION")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}, "schemas": schemas.0},
    })
}

fn operation(route: &Route, schemas: &mut Schemas) -> Value {
    let Route { method, endpoint, .. } = route;
    let in_path = |name: &str| endpoint.template.contains(&format!("{{{name}}}"));
    let variables = [("project", "A project's name, or `-` for the token's own."), ("name", "The resource's name.")];
    let variables = variables.into_iter().filter(|(name, _)| in_path(name)).map(|(name, description)| {
        json!({"name": name, "in": "path", "required": true, "description": description, "schema": {"type": "string"}})
    });
    let mut parameters: Vec<_> = variables.collect();
    for field in method.input().fields().filter(|_| endpoint.content != Content::Request) {
        if !in_path(field.name()) && field.kind().as_message().is_none() {
            parameters.push(json!({"name": field.json_name(), "in": "query", "schema": schemas.field(&field)}));
        }
    }
    let (media, reply) = if route.streams { (JSON_LINES, "One reply a line") } else { (JSON, "The reply") };
    let description =
        format!("{} Role: {}.", comment(&method.parent_file(), method.path()), tokens::role_name(route.role));
    let mut operation = json!({
        "operationId": format!("{}_{}", method.parent_service().name(), method.name()),
        "tags": [method.parent_service().name()],
        "description": description.trim(),
        "parameters": parameters,
        "responses": {
            "200": {"description": reply, "content": {media: {"schema": schemas.message(&method.output())}}},
            "default": {"description": "A refusal", "content": {JSON: {"schema": reference("Error")}}},
        },
    });
    let body = match endpoint.content {
        Content::Nothing => None,
        Content::Resource => route.kind.map(|kind| kind.message.clone()),
        Content::Request => Some(method.input()),
    };
    if let Some(body) = body {
        operation["requestBody"] = json!({"required": true, "content": {JSON: {"schema": schemas.message(&body)}}});
    }
    operation
}

fn reference(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

fn described(mut schema: Value, description: String) -> Value {
    if !description.is_empty() {
        schema["description"] = description.into();
    }
    schema
}

/// The messages that the operations reach.
#[derive(Default)]
struct Schemas(Map<String, Value>);

impl Schemas {
    fn message(&mut self, message: &MessageDescriptor) -> Value {
        if manifest::is_timestamp(message) {
            return json!({"type": "string", "format": "date-time"});
        }
        let name = message.full_name().trim_start_matches(message.package_name()).replace('.', "");
        if !self.0.contains_key(&name) {
            // Taken first, in case the message holds itself.
            self.0.insert(name.clone(), Value::Null);
            let properties: Map<_, _> =
                message.fields().map(|it| (it.json_name().to_owned(), self.field(&it))).collect();
            let schema = json!({"type": "object", "properties": properties});
            self.0[&name] = described(schema, comment(&message.parent_file(), message.path()));
        }
        reference(&name)
    }

    fn field(&mut self, field: &FieldDescriptor) -> Value {
        let schema = match field.kind() {
            Kind::Message(entry) if field.is_map() => {
                json!({"type": "object", "additionalProperties": self.value(&entry.map_entry_value_field().kind())})
            }
            kind if field.is_list() => json!({"type": "array", "items": self.value(&kind)}),
            kind => self.value(&kind),
        };
        described(schema, comment(&field.parent_file(), field.path()))
    }

    fn value(&mut self, kind: &Kind) -> Value {
        match kind {
            Kind::Message(message) => self.message(message),
            Kind::Enum(choices) => {
                json!({"type": "string", "enum": Vec::from_iter(choices.values().map(|it| it.name().to_owned()))})
            }
            Kind::String | Kind::Bytes => json!({"type": "string"}),
            Kind::Bool => json!({"type": "boolean"}),
            Kind::Double | Kind::Float => json!({"type": "number"}),
            Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => json!({"type": "integer", "format": "int32"}),
            Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => json!({"type": "integer", "format": "int64"}),
            Kind::Uint32 | Kind::Fixed32 => json!({"type": "integer", "format": "int64", "minimum": 0}),
            Kind::Uint64 | Kind::Fixed64 => json!({"type": "integer", "minimum": 0}),
        }
    }
}
