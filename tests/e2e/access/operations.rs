//! Probes, restarts, drains and new certificates.

use anyhow::ensure;
use fairlead_proto::Code;
use fairlead_proto::v1::AddressPool;
use fairlead_rpc::secrets::Secrets;
use fairlead_tests::{PATIENCE, Stack, eventually};

use super::{audit_log, end_of, pool, synced_watch};

const STORES: [&str; 4] = ["gateway", "ipam", "lbm", "firewall"];

async fn until_probe(stack: &Stack, process: &str, status: u16) {
    eventually(&format!("{process}'s /readyz gives {status}"), async || {
        let answer = stack.admin(process, "/readyz").await?;
        ensure!(answer.status == status, "{answer:?}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn services_stay_alive_but_unready_while_postgres_restarts_and_log_json() {
    let stack = Stack::builder().env("FAIRLEAD_LOG_FORMAT", "json").start().await;
    let pids = STORES.map(|process| stack.pid(process));
    stack.terminate("postgres").await;
    for process in STORES {
        until_probe(&stack, process, 503).await;
        assert_eq!(stack.admin(process, "/livez").await.unwrap().status, 200);
    }
    assert_eq!(stack.client.apply(pool("p")).await.unwrap_err().code, Code::Unavailable);

    stack.start_process("postgres").await;
    for process in STORES.into_iter().chain(["host"]) {
        until_probe(&stack, process, 200).await;
        let log = stack.log(process);
        assert!(log.contains(r#""message":"serving""#), "{log}");
        log.lines().for_each(|line| assert!(serde_json::from_str::<serde_json::Value>(line).is_ok(), "{line}"));
    }
    stack.client.patient(PATIENCE).apply(pool("p")).await.unwrap();
    assert_eq!(STORES.map(|process| stack.pid(process)), pids);
    stack.assert_clean().await;
}

#[tokio::test]
async fn on_sigterm_the_gateway_ends_watches_finishes_its_calls_and_writes_their_audit_lines() {
    let stack = Stack::start().await;
    let watch = synced_watch::<AddressPool>(&stack.client).await;
    stack.client.list::<AddressPool>("").await.unwrap();
    stack.freeze("ipam");
    let client = stack.client.clone();
    let call = tokio::spawn(async move { client.apply(pool("last")).await });
    eventually("the call is in flight", async || {
        ensure!(stack.metric("gateway", "fairlead_calls_in_flight", "ipam").await == 1.0);
        Ok(())
    })
    .await;

    tokio::join!(stack.terminate("gateway"), async {
        assert_eq!(end_of(watch).await.code, Code::Unavailable);
        until_probe(&stack, "gateway", 503).await;
        stack.thaw("ipam");
    });
    call.await.unwrap().unwrap();
    assert_eq!(audit_log(&stack).last().unwrap()["names"][0], "last");
    stack.start_process("gateway").await;
    stack.assert_clean().await;
}

#[tokio::test]
async fn new_certificates_are_used_without_a_restart() {
    let stack = Stack::start().await;
    let (secrets, renewed) = (stack.secrets(), Secrets::at(stack.scratch().join("renewed")));
    let trusting_the_old = stack.dial("gateway", &stack.token);
    renewed.generate(&[]).unwrap();
    for file in [Secrets::ca, Secrets::certificate, Secrets::key] {
        std::fs::rename(file(&renewed), file(&secrets)).unwrap();
    }
    let refusal = trusting_the_old.apply(pool("p")).await.unwrap_err();
    assert!(refusal.message.contains("certificate"), "{refusal}");
    // A watch takes a connection to ipam that the gateway has not opened yet.
    drop(synced_watch::<AddressPool>(&stack.dial("gateway", &stack.token)).await);
    stack.direct("ipam").list::<AddressPool>("").await.unwrap();
    stack.cli(&["doctor"]).await.ok();
}
