//! How Fairlead logs in to OpenStack and reads from it.

use std::fs;

use fairlead_cloud::{Cloud, OpenStack};
use fairlead_proto::internal::ObjectType;
use fairlead_proto::v1::Network;
use fairlead_tests::Stack;
use fairlead_tests::openstack::{Fault, Project, Request};
use serde_json::json;

use super::{blocked, delete_all, in_lab};

#[tokio::test]
#[ignore = "needs the OpenStack lab"]
async fn changed_credentials_are_taken_up_at_once_and_never_shown() {
    let project = Project::new().await;
    let mut entry = project.entry();
    entry["auth"]["password"] = "wrong-password".into();
    project.write_clouds(entry.clone());
    let stack = project.stack().start().await;
    let yaml = in_lab("Network lan {cidrs: [10.9.0.0/24]}");
    stack.apply(&yaml).await;
    let mut shown = blocked::<Network>(&stack, "lan", "BadCredentials").await;

    let secure = json!({"clouds": {"lab": {"auth": {"password": project.password}}}});
    fs::write(project.folder().join("secure.yaml"), secure.to_string()).unwrap();
    stack.ready::<Network>("lan").await;

    let path = format!("users/{}/application_credentials", project.user_id);
    let made =
        project.api.post(&path, json!({"application_credential": {"name": "new", "secret": "new-secret"}})).await;
    entry["auth_type"] = "v3applicationcredential".into();
    entry["auth"]["application_credential_id"] = made["application_credential"]["id"].clone();
    entry["auth"]["application_credential_secret"] = "new-secret".into();
    project.write_clouds(entry);
    fs::remove_file(project.folder().join("secure.yaml")).unwrap();
    stack.restart("lbm").await;
    delete_all(&stack, &yaml).await;
    project.assert_empty().await;

    shown += &(stack.log("lbm") + &stack.log("firewall"));
    assert!(!["wrong-password", "new-secret", &project.password].iter().any(|secret| shown.contains(secret)));
}

#[tokio::test]
#[ignore = "needs the OpenStack lab"]
async fn lists_follow_the_catalog_and_outlast_short_pages_throttling_and_a_lost_marker() {
    let project = Project::new().await;
    let list = async || OpenStack::from_file(&project.clouds_file(), "lab").unwrap().list(ObjectType::Port, 0).await;
    let port = json!({"network_id": project.api.named("networks", "private").await["id"]});
    project.api.post("ports", json!({"ports": vec![port; 6]})).await;
    let mut calls = 0;
    project.proxy.break_calls(move |request| {
        calls += 1;
        Some(match calls {
            1 => Fault::Answer(429, json!({})),
            2 => Fault::Answer(503, json!({})),
            4 => Fault::Answer(404, json!({"NeutronError": {"type": "PortNotFound", "message": "the marker"}})),
            _ => Fault::Rewrite(Request { path: request.path.replace("limit=1000", "limit=2"), ..request.clone() }),
        })
    });
    assert_eq!(list().await.unwrap().unwrap().objects.len(), 6);

    let auth = project.entry()["auth"].take();
    project.write_clouds(json!({"auth": auth, "region_name": "RegionOne", "interface": "public"}));
    assert_eq!(list().await.unwrap().unwrap().objects.len(), 6);
    for wrong in [json!({"auth": auth, "region_name": "Elsewhere"}), json!({"auth": auth, "interface": "internal"})] {
        project.write_clouds(wrong);
        assert_eq!(list().await.err().unwrap().reason, "BadCloudConfig");
    }
}

/// The stack's gateway stands in for a Keystone whose certificate is from a private CA.
#[tokio::test]
async fn a_private_ca_is_trusted_only_when_clouds_yaml_names_it() {
    let stack = Stack::start().await;
    let file = stack.scratch().join("clouds.yaml");
    let url = format!("https://{}", stack.address("gateway"));
    let auth = json!({"auth_url": url, "application_credential_id": "id", "application_credential_secret": "secret"});
    let clouds = json!({"clouds": {"with": {"auth": auth, "cacert": stack.secrets().ca()}, "without": {"auth": auth}}});
    fs::write(&file, clouds.to_string()).unwrap();
    let log_in = async |name| OpenStack::from_file(&file, name).unwrap().supports(ObjectType::Trunk).await.unwrap_err();

    assert!(log_in("without").await.message.contains("invalid peer certificate"));
    assert_eq!(log_in("with").await.reason, "BadCredentials");
    stack.assert_clean().await;
}
