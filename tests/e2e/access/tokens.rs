//! The life of tokens and projects, and the record that it leaves.

use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use fairlead_proto::v1::{AddressPool, IssueTokenRequest, Project, ProjectSpec, Token, TokenSpec, token_service};
use fairlead_proto::{Code, Kind};
use fairlead_tests::{Stack, eventually};
use serde_json::json;

use super::{audit_log, end_of, pool, synced_watch};

#[tokio::test]
async fn revoking_rotating_and_expiring_each_end_a_tokens_watches_on_every_replica() {
    let stack = Stack::builder().replicas(2).start().await;
    let create = async |name| stack.cli(&["token", "create", name, "--expires-in", "1h"]).await.ok();
    let mut watches = Vec::new();
    for name in ["revoked", "rotated", "expiring"] {
        let secret = create(name).await;
        for gateway in ["gateway", "gateway-2"] {
            watches.push(synced_watch::<AddressPool>(&stack.dial(gateway, &secret)).await);
        }
    }
    assert!(stack.cli(&["token", "create", "revoked"]).await.failed().contains("exists"));

    stack.cli(&["token", "revoke", "revoked"]).await.ok();
    let renewed = stack.cli(&["token", "rotate", "rotated"]).await.ok();
    let soon = Some((SystemTime::now() + Duration::from_millis(500)).into());
    stack.client.apply(Token::new("expiring", TokenSpec { expire_time: soon, ..TokenSpec::default() })).await.unwrap();
    let reasons = ["BadToken", "BadToken", "TokenExpired"].into_iter().flat_map(|reason| [reason; 2]);
    for (watch, reason) in watches.into_iter().zip(reasons) {
        assert_eq!(end_of(watch).await.reason, reason);
    }

    stack.dial("gateway-2", &renewed).list::<AddressPool>("").await.unwrap();
    assert!(stack.ready::<Token>("rotated").await.spec.expire_time.is_some());
    stack.wait_until("expiring", "says that it has expired", |token: &Token| !token.is_ready()).await;
    let listed = stack.cli(&["token", "list"]).await.ok();
    assert!(listed.contains("rotated") && !listed.contains("revoked"), "{listed}");
    stack.assert_clean().await;
}

#[tokio::test]
async fn an_admin_cannot_get_hold_of_an_operators_token() {
    let stack = Stack::start().await;
    stack.issue("dev", "operator").await;
    let admin = stack.dial("gateway", &stack.issue("dev", "admin").await);
    let spec = |role: &str| TokenSpec { role: role.to_owned(), expire_time: None };
    for (name, spec) in [("new", Some(spec("OPERATOR"))), ("operator", None), ("admin", Some(spec("operator")))] {
        let request = IssueTokenRequest { name: name.to_owned(), spec, replace: true };
        assert_eq!(admin.call(token_service::ISSUE, &request).await.unwrap_err().code, Code::PermissionDenied);
    }
    assert_eq!(admin.apply(Token::new("admin", spec("operator"))).await.unwrap_err().code, Code::PermissionDenied);

    // A digest is the server's to set, so nobody can plant a secret of their own.
    let mut planted = Token::new("planted", spec("viewer"));
    planted.status.digest = "0".repeat(64);
    assert_eq!(admin.apply(planted).await.unwrap().status.digest, "");
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_project_goes_only_when_it_is_known_to_be_empty_and_takes_its_tokens_along() {
    let stack = Stack::start().await;
    stack.cli(&["project", "create", "team", "--cloud", "host"]).await.ok();
    let editor = stack.dial("gateway", &stack.issue("team", "editor").await);
    editor.apply(pool("kept")).await.unwrap();
    assert!(stack.cli(&["project", "delete", "team"]).await.failed().contains("still holds AddressPool/kept"));

    editor.delete::<AddressPool>("kept", "").await.unwrap();
    stack.kill("firewall");
    assert_eq!(stack.client.delete::<Project>("team", "").await.unwrap_err().code, Code::Unavailable);
    assert!(stack.findings().await.iter().any(|finding| finding.subject == "firewall"));
    stack.start_process("firewall").await;

    // As a write would that another replica had let in a moment earlier.
    let direct = stack.direct("ipam").in_project("team");
    let mut late = pool("late").owned_by("fairlead:test");
    late.spec.space = "fairlead:test".to_owned();
    direct.apply(late).await.unwrap();
    stack.client.patient(fairlead_tests::PATIENCE).delete::<Project>("team", "").await.unwrap();
    assert_eq!(editor.apply(pool("more")).await.unwrap_err().reason, "BeingDeleted");
    let names_it = |it: &Project| it.condition("Ready").is_some_and(|it| it.message.contains("AddressPool/late"));
    stack.wait_until("team", "waits for its pool", names_it).await;

    direct.delete::<AddressPool>("late", "fairlead:test").await.unwrap();
    stack.gone::<Project>("team").await;
    stack.project("team", ProjectSpec::default()).await;
    assert_eq!(editor.list::<AddressPool>("").await.unwrap_err().code, Code::Unauthenticated);
    stack.assert_clean().await;
}

#[tokio::test]
async fn writes_and_denials_are_audited_and_no_secret_is_logged_or_stored() {
    let stack = Stack::builder().env("FAIRLEAD_LOG", "debug,h2=info,rustls=info").start().await;
    let (editor, viewer) = (stack.issue("dev", "editor").await, stack.issue("dev", "viewer").await);
    stack.dial("gateway", &editor).apply(pool("web").labelled("password", "hunter2")).await.unwrap();
    stack.dial("gateway", &editor).list::<AddressPool>("").await.unwrap();
    stack.rest(&viewer, "DELETE /v1/projects/dev/addresspools/web", "").await;
    stack.rest(&editor, "DELETE /v1/projects/-/addresspools/a%0A%7Bb", "").await;

    let seen = eventually("the lines are written", async || {
        let lines =
            audit_log(&stack).into_iter().filter(|it| it["token"] == "dev/editor" || it["token"] == "dev/viewer");
        let lines: Vec<_> =
            lines.map(|it| json!([it["audit"], it["project"], it["names"], it["role"], it["code"]])).collect();
        ensure!(lines.len() >= 3, "{lines:?}");
        Ok(lines)
    })
    .await;
    let (apply, delete) = ("fairlead.v1.AddressPoolService/Apply", "fairlead.v1.AddressPoolService/Delete");
    let expected = [
        json!([apply, "dev", ["web"], "editor", "OK"]),
        json!([delete, "dev", null, "viewer", "PERMISSION_DENIED"]),
        json!([delete, "dev", ["a\n{b"], "editor", "INVALID_ARGUMENT"]),
    ];
    assert_eq!(seen, expected);

    let stored = format!("{:?}", stack.client.get::<Token>("editor").await.unwrap().context("it exists"));
    let logs: String = stack.processes().into_iter().map(|process| stack.log(process)).collect();
    for secret in [&editor, &viewer, &stack.token, &stack.secrets().operator_token().unwrap(), "hunter2"] {
        assert!(!logs.contains(secret) && !stored.contains(secret), "{secret}");
    }
    stack.assert_clean().await;
}
