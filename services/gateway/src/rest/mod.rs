//! Calls over REST. The JSON is that of manifests, and the descriptors do all the translating.

mod endpoints;
mod openapi;

use std::convert::Infallible;

use bytes::Bytes;
use fairlead_proto::{Code, Error, Result, manifest};
use fairlead_rpc::telemetry::metrics::code_name;
use futures::StreamExt;
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Method, StatusCode};
use http_body::Frame;
use http_body_util::{Full, StreamBody};
use percent_encoding::percent_decode_str;
use prost::Message;
use prost_reflect::DynamicMessage;
use serde_json::{Map, Value, json};
use tonic::body::Body;

use self::endpoints::Content;
pub(crate) use self::endpoints::Endpoint;
use crate::Gateway;
use crate::call::{self, Origin, Reply};
use crate::frames::Framed;
use crate::routes::Route;

const JSON: &str = "application/json";
const JSON_LINES: &str = "application/x-ndjson";
/// In a path, stands for the token's own project.
const OWN_PROJECT: &str = "-";

pub(crate) async fn answer(gateway: &'static Gateway, request: http::Request<Body>) -> http::Response<Body> {
    perform(gateway, request).await.unwrap_or_else(|error| {
        let mut response = respond(JSON, Full::from(error_line(&error)));
        *response.status_mut() = http_status(&error);
        let advice = match error.code {
            Code::Unauthenticated => Some((WWW_AUTHENTICATE, "Bearer")),
            _ if error.is_transient() || error.reason == "RateLimited" => Some((RETRY_AFTER, "1")),
            _ => None,
        };
        response.headers_mut().extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    })
}

async fn perform(gateway: &'static Gateway, request: http::Request<Body>) -> Result<http::Response<Body>> {
    let (head, body) = request.into_parts();
    if head.method == Method::GET && head.uri.path() == "/openapi.json" {
        let document = gateway.openapi.get_or_init(|| line(&openapi::document(&gateway.routes)).into());
        return Ok(respond(JSON, Full::new(document.clone())));
    }
    let segments: Vec<_> = head.uri.path().split('/').map(|it| percent_decode_str(it).decode_utf8_lossy()).collect();
    let found: Vec<_> = gateway.routes.all().filter_map(|it| Some((it, it.endpoint.matches(&segments)?))).collect();
    let Some((route, variables)) = found.iter().find(|(route, _)| route.endpoint.method == head.method) else {
        let methods: Vec<_> = found.iter().map(|(route, _)| route.endpoint.method.as_str()).collect();
        return Err(match methods.join(", ") {
            none if none.is_empty() => Error::new(Code::NotFound, "UnknownPath", "no such path: see /openapi.json"),
            methods => Error::new(Code::Unimplemented, "UnknownMethod", format!("this path takes {methods}")),
        });
    };
    let route: &'static Route = route;
    let mut origin = Origin::of(&head);
    if let Some(project) = variables.project.filter(|project| *project != OWN_PROJECT) {
        project.clone_into(&mut origin.claim.project);
    }
    let decode = |body: Bytes| read_request(route, variables.name, head.uri.query().unwrap_or_default(), &body);
    Ok(match gateway.perform(route, origin, body, decode).await? {
        Reply::One(reply, slot) => respond(JSON, Full::new(call::charged(reply_line(route, &reply)?.into(), slot))),
        Reply::Many(replies) => {
            let lines = replies.map(move |replies| {
                let lines =
                    replies.and_then(|all| all.iter().map(|it| reply_line(route, it)).collect::<Result<Vec<_>>>());
                let lines = lines.map_or_else(|error| error_line(&error), |lines| lines.concat());
                Ok::<_, Infallible>(Frame::data(Bytes::from(lines)))
            });
            respond(JSON_LINES, StreamBody::new(lines))
        }
    })
}

fn read_request(route: &Route, name: Option<&str>, query: &str, body: &[u8]) -> Result<Framed> {
    let body = match body.trim_ascii() {
        [] if route.endpoint.content != Content::Resource => Map::new(),
        text => serde_json::from_slice(text)
            .map_err(|error| Error::invalid("", format!("the body is no JSON object: {error}")))?,
    };
    let (mut request, resource) = match route.endpoint.content {
        Content::Request => (body, None),
        Content::Resource => (Map::new(), Some(read_resource(route, name.unwrap_or_default(), body)?)),
        Content::Nothing if body.is_empty() => (Map::from_iter(name.map(|it| ("name".to_owned(), it.into()))), None),
        Content::Nothing => return Err(Error::invalid("", "this call takes no body: put its fields in the query")),
    };
    for (key, value) in form_urlencoded::parse(query.as_bytes()) {
        if request.insert(key.to_string(), value.into()).is_some() {
            return Err(Error::invalid(key, "is given twice"));
        }
    }
    let mut request = manifest::read_message("", &route.method.input(), &request.into())?;
    if let Some(resource) = resource {
        request.set_field_by_name("resource", prost_reflect::Value::Message(resource));
    }
    Ok(Framed::new(&request.encode_to_vec()))
}

/// Takes a manifest, or what a GET gave. The name is the path's.
fn read_resource(route: &Route, name: &str, mut body: Map<String, Value>) -> Result<DynamicMessage> {
    let kind = route.kind.ok_or_else(|| Error::internal("only a kind has resources"))?;
    for (key, expected) in [("apiVersion", manifest::API_VERSION), ("kind", kind.name())] {
        if body.remove(key).is_some_and(|given| given != expected) {
            return Err(Error::invalid(key, format!("must be {expected:?} at this path")));
        }
    }
    body.remove("status");
    if let Value::Object(metadata) = body.entry("metadata").or_insert_with(|| json!({}))
        && metadata.insert("name".to_owned(), name.into()).is_some_and(|given| given != name)
    {
        return Err(Error::invalid("metadata.name", format!("differs from the path's, which is {name:?}")));
    }
    manifest::read_message("", &kind.message, &body.into())
}

fn reply_line(route: &Route, reply: &Framed) -> Result<Vec<u8>> {
    let reply = DynamicMessage::decode(route.method.output(), reply.message()).map_err(Error::internal)?;
    Ok(line(&manifest::write_message(&reply)))
}

fn error_line(error: &Error) -> Vec<u8> {
    let Error { code, reason, field, message } = error;
    line(&json!({"error": {"code": code_name(*code), "reason": reason, "field": field, "message": message}}))
}

fn line(value: &Value) -> Vec<u8> {
    format!("{value}\n").into_bytes()
}

fn respond(
    content_type: &'static str,
    body: impl http_body::Body<Data = Bytes, Error = Infallible> + Send + 'static,
) -> http::Response<Body> {
    let mut response = http::Response::new(Body::new(body));
    let headers = [(CONTENT_TYPE, content_type), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

fn http_status(error: &Error) -> StatusCode {
    match error.code {
        Code::InvalidArgument | Code::OutOfRange | Code::FailedPrecondition => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::AlreadyExists | Code::Aborted => StatusCode::CONFLICT,
        Code::ResourceExhausted if error.reason == "TooLarge" => StatusCode::PAYLOAD_TOO_LARGE,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unimplemented if error.reason == "UnknownMethod" => StatusCode::METHOD_NOT_ALLOWED,
        Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
        Code::Ok | Code::Cancelled | Code::Unknown | Code::Internal | Code::DataLoss => {
            StatusCode::INTERNAL_SERVER_ERROR
        }
    }
}
