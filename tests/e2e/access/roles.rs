//! Who may make which call.

use std::time::UNIX_EPOCH;

use fairlead_proto::v1::{AddressPool, GetRequest, ProjectSpec, Role, TokenSpec, address_pool_service};
use fairlead_proto::{Code, DESCRIPTORS, Error};
use fairlead_rpc::Client;
use fairlead_tests::Stack;
use prost_reflect::MethodDescriptor;
use serde_json::Value;

use super::{methods, path, pool};

/// An empty request is valid protobuf for every method.
async fn attempt(client: &Client, method: &MethodDescriptor) -> Option<Error> {
    match method.is_server_streaming() {
        true => client.stream_encoded(path(method), Vec::new()).await.err(),
        false => client.call_encoded(path(method), Vec::new()).await.err(),
    }
}

fn needed(method: &MethodDescriptor) -> Role {
    let option = DESCRIPTORS.get_extension_by_name("fairlead.v1.role").unwrap();
    method.options().get_extension(&option).as_enum_number().unwrap().try_into().unwrap()
}

/// Such as `GET /v1/projects/dev/networks/x`, as the OpenAPI document has it.
fn rest_line(openapi: &Value, method: &MethodDescriptor) -> String {
    let id = format!("{}_{}", method.parent_service().name(), method.name());
    let mut operations = openapi["paths"].as_object().unwrap().iter().flat_map(|(path, verbs)| {
        verbs.as_object().unwrap().iter().map(move |(verb, operation)| (path, verb, operation))
    });
    let (path, verb, _) = operations.find(|it| it.2["operationId"] == id).unwrap_or_else(|| panic!("no {id} in REST"));
    format!("{} {}", verb.to_uppercase(), path.replace("{project}", "dev").replace("{name}", "x"))
}

#[tokio::test]
async fn every_rpc_admits_its_role_and_nobody_else_over_grpc_and_rest() {
    let stack = Stack::start().await;
    stack.project("other", ProjectSpec::default()).await;
    let past = TokenSpec { role: "operator".to_owned(), expire_time: Some(UNIX_EPOCH.into()) };
    // None has no valid token at all, and Unspecified has no role in the project.
    let callers = [
        ("nobody", String::new(), None),
        ("a stranger", "flt_madeUp".to_owned(), None),
        ("an expired token", stack.issue_as("dev", "old", past).await, None),
        ("another project's admin", stack.issue("other", "admin").await, Some(Role::Unspecified)),
        ("an agent", "fla_madeUp".to_owned(), Some(Role::Agent)),
        ("a viewer", stack.issue("dev", "viewer").await, Some(Role::Viewer)),
        ("an editor", stack.issue("dev", "editor").await, Some(Role::Editor)),
        ("an admin", stack.issue("dev", "admin").await, Some(Role::Admin)),
        ("an operator", stack.issue("other", "operator").await, Some(Role::Operator)),
    ];
    let openapi = stack.rest("", "GET /openapi.json", "").await.json();
    let public = methods("fairlead.v1");
    assert!(public.len() > 50);

    for (who, token, role) in &callers {
        let client = stack.dial("gateway", token).in_project("dev");
        for method in &public {
            let (needed, name) = (needed(method), method.full_name());
            if ["Apply", "Delete"].contains(&method.name()) {
                assert!(needed >= Role::Editor, "a viewer may call {name}");
            }
            let expected = match (*role, needed) {
                // lbm, not the gateway, finds out that the credential is made up.
                (None, _) | (Some(Role::Agent), Role::Agent) => Some((Code::Unauthenticated, 401)),
                (Some(role), needed) if role < needed || needed == Role::Agent => Some((Code::PermissionDenied, 403)),
                _ => None,
            };
            let code = attempt(&client, method).await.map(|error| error.code);
            let status = stack.rest_stream(token, &rest_line(&openapi, method), "{}").await.status().as_u16();
            match expected {
                Some(refusal) => assert_eq!((code.unwrap_or(Code::Ok), status), refusal, "{who} calls {name}"),
                None => {
                    let served = matches!(code, None | Some(Code::InvalidArgument | Code::NotFound));
                    assert!(served && [200, 400, 404].contains(&status), "{who} calls {name}: {code:?}, {status}");
                }
            }
        }
        for method in methods("fairlead.internal.v1") {
            assert_eq!(attempt(&client, &method).await.unwrap().code, Code::Unimplemented, "{who}");
        }
    }
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_client_cannot_claim_a_role_in_a_header_nor_reach_a_service_without_a_certificate() {
    let stack = Stack::start().await;
    stack.project("other", ProjectSpec::default()).await;
    stack.client.apply(pool("ours")).await.unwrap();
    let editor = stack.issue("other", "editor").await;

    let body = r#"{"metadata": {"owner": "fairlead:lbm"}, "spec": {"ipv4": {"cidr": "10.0.0.0/8"}}}"#;
    let request = http::Request::put("/v1/projects/-/addresspools/x")
        .header("authorization", format!("Bearer {editor}"))
        .header("fairlead-role", "ROLE_SERVICE");
    let request = request.body(tonic::body::Body::new(body.to_owned())).unwrap();
    assert_eq!(stack.client.channel().send(request).await.unwrap().status(), 403);

    let outsider = stack.dial("gateway", &editor);
    assert_eq!(outsider.list::<AddressPool>("").await.unwrap(), []);
    assert_eq!(outsider.in_project("*").list::<AddressPool>("").await.unwrap_err().code, Code::PermissionDenied);
    assert_eq!(stack.client.in_project("*").list::<AddressPool>("").await.unwrap().len(), 1);

    let request = GetRequest { name: "ours".to_owned() };
    stack.direct("ipam").in_project("dev").call(address_pool_service::GET, &request).await.unwrap();
    for service in ["ipam", "lbm", "firewall", "host"] {
        let around = stack.dial(service, &stack.token).in_project("dev");
        let refusal = around.call(address_pool_service::GET, &request).await.unwrap_err();
        assert_eq!(refusal.code, Code::Unavailable, "{service}: {refusal}");
    }
    stack.assert_clean().await;
}
