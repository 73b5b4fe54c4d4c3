//! The API as curl, grpcurl, Python and the CLI's contexts meet it.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use fairlead_proto::v1::{AddressPool, ProjectSpec};
use fairlead_proto::{DESCRIPTORS, Unary};
use fairlead_tests::{Stack, repository, run};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::process::Command;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;
use tonic_reflection::pb::v1::{ServerReflectionRequest, ServerReflectionResponse};

use super::pool;

#[tokio::test]
async fn rest_applies_lists_watches_and_deletes_in_the_json_of_manifests() {
    let stack = Stack::start().await;
    let rest = async |line: &str, body: &str| {
        let answer = stack.rest(&stack.token, &line.replacen(' ', " /v1/projects/-/", 1), body).await;
        (answer.status, answer.json())
    };
    let mut watch = stack.rest_stream(&stack.token, "GET /v1/projects/dev/addresspools:watch?name=a", "").await;
    let mut next_line = async || {
        let data = watch.frame().await.unwrap().unwrap().into_data().unwrap();
        serde_json::Deserializer::from_slice(&data).into_iter::<Value>().next().unwrap().unwrap()
    };
    assert_eq!(next_line().await, json!({"event": "WATCH_EVENT_SYNCED"}));

    let manifest = r#"{"apiVersion": "fairlead.dev/v1", "kind": "AddressPool",
        "metadata": {"labels": {"app": "web"}}, "spec": {"ipv4": {"cidr": "10.0.0.0/16", "hostBits": 8}}}"#;
    assert_eq!(rest("PUT addresspools/a?validateOnly=true", manifest).await.1["outcome"], "OUTCOME_CREATED");
    assert_eq!(rest("GET addresspools/a", "").await.0, 404);
    for name in ["a", "b"] {
        assert_eq!(rest(&format!("PUT addresspools/{name}"), manifest).await.1["outcome"], "OUTCOME_CREATED");
    }
    assert_eq!(next_line().await["resource"]["spec"]["ipv4"]["hostBits"], 8);

    let (_, mut got) = rest("GET addresspools/a", "").await;
    assert_eq!(rest("PUT addresspools/a", &got.to_string()).await.1["outcome"], "OUTCOME_UNCHANGED");
    got["metadata"]["etag"] = "0".into();
    assert_eq!(rest("PUT addresspools/a", &got.to_string()).await.0, 409);

    let (_, first) = rest("GET addresspools?pageSize=1&selector=app+in+(web)", "").await;
    let (_, second) =
        rest(&format!("GET addresspools?pageToken={}", first["nextPageToken"].as_str().unwrap()), "").await;
    assert_eq!([first, second].map(|page| page["items"][0]["metadata"]["name"].clone()), ["a", "b"]);
    assert_eq!(rest("POST addresspools:getOccupancy", r#"{"name": "a"}"#).await.0, 200);

    for (line, body, status, field) in [
        ("PUT addresspools/c", r#"{"spec": {"ipv4": {"cidr": "10.0.0.1/8"}}}"#, 400, "spec.ipv4.cidr"),
        ("PUT addresspools/c", r#"{"spec": {"ipv5": {}}}"#, 400, "spec.ipv5"),
        ("PUT addresspools/c", r#"{"metadata": {"name": "a"}}"#, 400, "metadata.name"),
        ("PUT addresspools/c", r#"{"kind": "Network"}"#, 400, "kind"),
        ("PUT addresspools/c", "", 400, ""),
        ("PUT addresspools/c", &"[".repeat(100_000), 400, ""),
        ("PUT addresspools/c?dryRun=true", manifest, 400, "dryRun"),
        ("DELETE addresspools/c?name=a", "", 400, "name"),
        ("DELETE addresspools/a", r#"{"etag": "0"}"#, 400, ""),
        ("GET addresspools/..%2F..%2Ftokens%2Fdev", "", 400, "name"),
        ("POST addresspools/a", "", 405, ""),
        ("GET nothing", "", 404, ""),
    ] {
        let (actual, reply) = rest(line, body).await;
        assert_eq!((actual, reply["error"]["field"].as_str()), (status, Some(field)), "{line}: {reply}");
    }
    assert_eq!(rest("DELETE addresspools/b", "").await.0, 200);

    let mut curl = Command::new("curl");
    curl.args(["-sSf", "--http1.1", "--noproxy", "*", "--cacert"]).arg(stack.secrets().ca());
    curl.args(["--oauth2-bearer", &stack.token, &format!("https://{}/v1/projects/dev", stack.address("gateway"))]);
    assert!(run(&mut curl, "").await.ok().contains(r#""clouds":["host"]"#));
    stack.assert_clean().await;
}

#[tokio::test]
async fn health_reflection_and_openapi_describe_the_public_api_alone() {
    let stack = Stack::start().await;
    let anyone = stack.dial("gateway", "");
    let check = Unary::new("/grpc.health.v1.Health/Check");
    let health: HealthCheckResponse = anyone.call(check, &HealthCheckRequest::default()).await.unwrap();
    assert_eq!(health.status().as_str_name(), "SERVING");

    for path in [
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ] {
        let ask = async |request| {
            let request = ServerReflectionRequest { host: String::new(), message_request: Some(request) };
            anyone.call(Unary::<_, ServerReflectionResponse>::new(path), &request).await.ok()?.message_response
        };
        let Some(MessageResponse::ListServicesResponse(list)) = ask(MessageRequest::ListServices(String::new())).await
        else {
            panic!("{path} lists no services");
        };
        for service in DESCRIPTORS.services() {
            let (name, public) = (service.full_name().to_owned(), service.package_name() == "fairlead.v1");
            assert_eq!(list.service.iter().any(|listed| listed.name == name), public, "{name}");
            let file = ask(MessageRequest::FileContainingSymbol(name)).await;
            assert_eq!(matches!(file, Some(MessageResponse::FileDescriptorResponse(_))), public);
        }
    }

    let openapi = stack.rest("", "GET /openapi.json", "").await;
    let schemas = &openapi.json()["components"]["schemas"];
    assert_eq!(schemas["TokenSpec"]["properties"]["expireTime"]["description"], "Never, if unset.");
    for reference in openapi.body.split("#/components/schemas/").skip(1) {
        assert!(schemas[reference.split('"').next().unwrap()].is_object(), "{reference:.40}");
    }
    stack.assert_clean().await;
}

#[tokio::test]
async fn contexts_choose_the_installation_and_keep_their_tokens_private() {
    let stack = Stack::start().await;
    stack.project("team", ProjectSpec::default()).await;
    stack.client.in_project("team").apply(pool("theirs")).await.unwrap();
    stack.client.apply(pool("ours")).await.unwrap();
    let (token, file) = (stack.issue("team", "viewer").await, stack.scratch().join("config/contexts.json"));
    let cli = |line: &str| {
        let mut command = stack.command();
        command.env("FAIRLEAD_CONFIG", &file).args(line.split(' '));
        command
    };
    let set = format!("context set team --address {} --token-file - --ca", stack.address("gateway"));
    run(cli(&set).arg(stack.secrets().ca()), &token).await.ok();
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(run(&mut cli("context use nowhere"), "").await.failed().contains("no context"));
    run(&mut cli("context use team"), "").await.ok();
    let listed = run(&mut cli("context list"), "").await.ok();
    assert!(listed.lines().any(|line| line.starts_with('*') && line.contains("team")) && !listed.contains(&token));

    let sees = async |command: &mut Command, pool: &str| assert!(run(command, "").await.ok().contains(pool), "{pool}");
    sees(cli("get pools").env_remove("FAIRLEAD_DEV_DIR"), "theirs").await;
    sees(cli("get pools --context team").env("FAIRLEAD_TOKEN", &stack.token), "theirs").await;
    sees(cli("get pools").env("FAIRLEAD_TOKEN", &token), "theirs").await;
    sees(&mut cli("get pools"), "ours").await;
    assert!(!run(&mut cli("get pools"), "").await.ok().contains("theirs"));

    let script = stack.cli(&["completion", "bash"]).await.ok();
    let complete =
        "\nCOMP_WORDS=(fairlead token ro); COMP_CWORD=2; _fairlead fairlead ro token; echo \"${COMPREPLY[@]}\"";
    assert_eq!(run(&mut Command::new("bash"), script + complete).await.ok(), "rotate\n");
    stack.assert_clean().await;
}

#[tokio::test]
#[ignore = "needs Python and PyPI"]
async fn the_python_example_allocates_through_generated_stubs() {
    let stack = Stack::start().await;
    let mut example = Command::new(repository("examples/python/run"));
    example.env("BUILD", Path::new(env!("CARGO_TARGET_TMPDIR")).join("python")).env("no_proxy", "127.0.0.1");
    example.env("FAIRLEAD_ADDRESS", stack.address("gateway")).env("FAIRLEAD_CA", stack.secrets().ca());
    let printed = run(example.env("FAIRLEAD_TOKEN", stack.issue("dev", "editor").await), "").await.ok();
    let expected = "team-a 10.64.0.0/24\nteam-b 10.64.1.0/24\nrefused: Invalid at spec.cidrs[0]\n";
    assert_eq!(printed, expected);
    stack.gone::<AddressPool>("python").await;
    stack.assert_clean().await;
}
