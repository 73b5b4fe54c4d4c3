//! Restoring a backup that the world has moved on from.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::Path;

use fairlead_proto::internal::{NoticeRestoreRequest, store_service};
use fairlead_proto::internal::{ObjectRef, ObjectType, host_service};
use fairlead_proto::now;
use fairlead_proto::v1::{AddressPool, Allocation, LoadBalancer, Machine, Network};
use fairlead_tests::addresses::{from_pool, import, pool};
use fairlead_tests::{PATIENCE, Stack, eventually, manifest, repository, run};
use tokio::process::Command;

const SERVICES: [&str; 4] = ["gateway", "ipam", "lbm", "firewall"];

/// Gives the machine's address.
async fn machine(stack: &Stack, name: &str) -> String {
    stack.apply_ready(&manifest("Machine", name, "{image: idle, ports: [{network: backend}]}")).await;
    stack.ready::<Machine>(name).await.status.ports[0].addresses[0].clone()
}

async fn network(stack: &Stack, name: &str) -> String {
    stack.apply_ready(&manifest("Network", name, "{pool: tenants}")).await;
    stack.ready::<Network>(name).await.status.cidrs[0].clone()
}

async fn allocate(stack: &Stack, name: &str) -> String {
    stack.cli(&["allocate", name, "--pool", "tenants"]).await.ok().trim().to_owned()
}

/// Applies the quickstart and the pool `tenants`. Gives where the balancer listens.
async fn quickstart(stack: &Stack) -> SocketAddr {
    stack.client.apply(pool("tenants", &[("10.64.0.0/16", 8)])).await.unwrap();
    stack.apply_ready(&std::fs::read_to_string(repository("examples/quickstart.yaml")).unwrap()).await;
    format!("{}:80", stack.ready::<LoadBalancer>("web").await.status.addresses[0]).parse().unwrap()
}

async fn dump(stack: &Stack) -> String {
    let dump = run(Command::new("pg_dump").args(["--clean", "--if-exists", stack.database_url()]), "").await.ok();
    format!("BEGIN;\n{dump}COMMIT;\n")
}

/// Waits until `doctor` says all of these, and has nothing left to import.
async fn doctor_says(stack: &Stack, phrases: &[&str]) -> String {
    eventually("doctor lists the differences", async || {
        let report = stack.cli(&["doctor"]).await;
        let text = report.stdout + &report.stderr;
        let complete = phrases.iter().all(|phrase| text.contains(phrase)) && !text.contains("still importing");
        anyhow::ensure!(report.code == Some(1) && complete, "{text}");
        Ok(text)
    })
    .await
}

async fn all_are_paused(stack: &Stack) {
    eventually("every service has noticed", async || {
        let findings = stack.findings().await;
        let restored = |service| findings.iter().any(|it| it.subject == service && it.problem.contains("restored"));
        anyhow::ensure!(["ipam", "lbm", "firewall"].into_iter().all(restored), "{findings:#?}");
        Ok(())
    })
    .await;
    assert_eq!(stack.client.apply(from_pool("early", "tenants")).await.unwrap_err().reason, "Restored");
}

/// Does what `doctor` advises, with the objects that the database has forgotten.
async fn discard_the_forgotten(stack: &Stack) {
    let (host, findings) = (stack.direct("host").in_project("dev"), stack.findings().await);
    for (noun, kind) in
        [("server ", ObjectType::Server), ("port ", ObjectType::Port), ("network ", ObjectType::Network)]
    {
        for id in findings.iter().filter_map(|it| it.subject.strip_prefix(noun)) {
            host.call(host_service::DELETE, &ObjectRef { r#type: kind.into(), id: id.to_owned() }).await.unwrap();
        }
    }
    for keeper in findings.iter().filter_map(|it| it.subject.strip_prefix("Allocation/dev/")) {
        stack.cli(&["delete", "allocation", keeper]).await.ok();
    }
}

#[tokio::test]
async fn a_dump_restored_into_a_new_postgres_loses_no_traffic_and_hands_out_no_address_twice() {
    let stack = Stack::start().await;
    let frontend = quickstart(&stack).await;
    machine(&stack, "doomed").await;
    let mut in_use = BTreeSet::from([allocate(&stack, "before").await]);
    let backup = dump(&stack).await;

    stack.cli(&["delete", "machine", "doomed", "--wait"]).await.ok();
    let (forgotten_port, forgotten_network) = (machine(&stack, "late").await, network(&stack, "late").await);
    let (known, unknown) = (allocate(&stack, "known").await, allocate(&stack, "unknown").await);
    in_use.extend([forgotten_port.clone(), forgotten_network.clone(), known.clone(), unknown]);
    let machines = stack.ready::<LoadBalancer>("web").await.status.machines;

    let (client, done) = (stack.machine("client"), Cell::new(false));
    let traffic = async {
        while !done.get() {
            assert!(client.get(frontend).await.expect("no request fails").starts_with("web-"));
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    };
    let operator = async {
        stack.terminate("postgres").await;
        std::fs::remove_dir_all(stack.folder().join("postgres/data")).unwrap();
        stack.start_process("postgres").await;
        stack.sql(&backup).await.ok();
        all_are_paused(&stack).await;
        doctor_says(
            &stack,
            &["the backup has it for Machine/dev/doomed", "\"late\" in cloud", "Allocation/dev/restored."],
        )
        .await;
        let allocations = stack.client.list::<Allocation>("").await.unwrap();
        let held: Vec<_> = allocations.into_iter().flat_map(|it| it.status.cidrs).collect();
        assert!(held.contains(&format!("{forgotten_port}/32")) && held.contains(&forgotten_network), "{held:?}");

        stack.cli(&["allocate", "known", "--pool", "tenants", "--cidr", &known]).await.ok();
        stack.cli(&["delete", "machine", "doomed"]).await.ok();
        stack.cli(&["resume"]).await.ok();
        stack.gone::<Machine>("doomed").await;
        assert_eq!(allocate(&stack, "known").await, known);
        for new in [allocate(&stack, "a").await, network(&stack, "b").await, machine(&stack, "c").await] {
            assert!(in_use.insert(new.clone()), "{new} was handed out twice");
        }
        assert!(stack.machine("late").is_running(), "nothing that was forgotten is deleted");
        assert_eq!(stack.ready::<LoadBalancer>("web").await.status.machines, machines);
        done.set(true);
    };
    tokio::join!(traffic, operator);

    discard_the_forgotten(&stack).await;
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_dump_restored_under_running_services_is_noticed_but_a_pause_stops_no_allocation() {
    let stack = Stack::start().await;
    stack.client.apply(pool("tenants", &[("10.64.0.0/16", 8)])).await.unwrap();
    let backup = dump(&stack).await;
    stack.cli(&["pause"]).await.ok();
    assert_eq!(allocate(&stack, "lost").await, "10.64.0.0/24");

    stack.sql(&backup).await.ok();
    all_are_paused(&stack).await;
    stack.client.apply(import("found", &["10.64.1.0/24"])).await.unwrap();
    stack.cli(&["resume"]).await.ok();
    stack.client.apply(pool("tenants", &[("10.64.0.0/16", 8)]).labelled("edited", "since")).await.unwrap();
    for (name, block) in [("next", "10.64.129.0/24"), ("last", "10.64.130.0/24")] {
        stack.restart("ipam").await;
        assert_eq!(allocate(&stack, name).await, block, "the search goes on halfway to the pool's end");
    }
    stack.assert_clean().await;
}

#[tokio::test]
async fn word_of_a_restore_that_arrives_after_the_resume_pauses_nothing() {
    let stack = Stack::start().await;
    stack.client.apply(pool("tenants", &[("10.64.0.0/16", 8)])).await.unwrap();
    let notice = || NoticeRestoreRequest { evidence: "lbm said so".to_owned(), restore_time: Some(now()) };
    let (ipam, late) = (stack.direct("ipam"), notice());
    stack.cli(&["resume"]).await.ok();
    ipam.call(store_service::NOTICE_RESTORE, &late).await.unwrap();
    assert_eq!(allocate(&stack, "first").await, "10.64.0.0/24");

    ipam.call(store_service::NOTICE_RESTORE, &notice()).await.unwrap();
    assert_eq!(stack.client.apply(from_pool("second", "tenants")).await.unwrap_err().reason, "Restored");
}

/// Stops the services and Postgres, copies the database's files, and starts Postgres again.
async fn copy_files(stack: &Stack, from: &Path, to: &Path) {
    SERVICES.iter().for_each(|service| stack.kill(service));
    stack.terminate("postgres").await;
    _ = std::fs::remove_dir_all(to);
    run(Command::new("cp").arg("-a").args([from, to]), "").await.ok();
    stack.start_process("postgres").await;
}

#[tokio::test]
async fn a_restored_copy_of_the_files_is_noticed_by_an_agent_or_by_a_comment() {
    let stack = Stack::start().await;
    let (data, copy) = (stack.folder().join("postgres/data"), stack.scratch().join("copy"));
    quickstart(&stack).await;
    copy_files(&stack, &data, &copy).await;
    stack.up().await;

    // Enough writes that those of a restart cannot catch up with the agents' generation.
    let client = stack.client.patient(PATIENCE);
    let mut balancer = stack.ready::<LoadBalancer>("web").await;
    balancer.metadata.etag.clear();
    for round in 0..40 {
        client.apply(balancer.clone().labelled("round", round.to_string())).await.unwrap();
    }
    balancer.spec.listeners[0].port = 81;
    client.apply(balancer).await.unwrap();
    let address = stack.ready::<LoadBalancer>("web").await.status.addresses.remove(0);

    copy_files(&stack, &copy, &data).await;
    stack.up().await;
    all_are_paused(&stack).await;
    doctor_says(&stack, &["lbm found that an agent runs a later configuration"]).await;
    stack.machine("client").get(format!("{address}:81").parse().unwrap()).await.expect("agents keep what they run");

    copy_files(&stack, &copy, &data).await;
    stack.sql("COMMENT ON SCHEMA ipam IS 'restored today'").await.ok();
    stack.start_process("ipam").await;
    let ipam = stack.direct("ipam").in_project("dev");
    assert_eq!(ipam.apply(from_pool("early", "tenants")).await.unwrap_err().reason, "Restored");
    stack.up().await;
    all_are_paused(&stack).await;
    stack.cli(&["resume"]).await.ok();
    let (machine, old) = (stack.machine("client"), format!("{address}:80").parse().unwrap());
    eventually("the backup's listener serves again", async || Ok(machine.get(old).await?)).await;
    stack.ready::<AddressPool>("tenants").await;
    stack.assert_clean().await;
}
