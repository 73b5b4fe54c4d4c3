//! What holds when processes die, and when ipam itself is wrong.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use fairlead_proto::v1::Allocation;
use fairlead_tests::addresses::{from_pool, import, pool};
use fairlead_tests::{PATIENCE, Stack, eventually};
use futures::future::join_all;
use ipnet::IpNet;

use super::cidrs;

#[tokio::test]
async fn no_acknowledged_allocation_is_lost_or_overlaps_while_replicas_and_postgres_are_killed() {
    const CLIENTS: usize = 12;
    const KEPT: usize = 20;
    let stack = Stack::builder().replicas(2).start().await;
    // Small and overlapping, so that blocks are fought over and come round again.
    stack.client.apply(pool("pool-0", &[("10.0.0.0/22", 1), ("fd00::/118", 1)])).await.unwrap();
    stack.client.apply(pool("pool-1", &[("10.0.0.0/22", 0), ("fd00::/117", 0)])).await.unwrap();

    let client = stack.client.patient(PATIENCE);
    let (held, made, stop) = (RefCell::new(BTreeMap::<String, Vec<IpNet>>::new()), Cell::new(0), Cell::new(false));
    let churn = async |worker: usize| {
        for round in (0..).take_while(|_| !stop.get()) {
            let name = format!("w{worker}-{round}");
            let reply = client.apply(from_pool(&name, &format!("pool-{}", worker % 2))).await.unwrap();
            let blocks: Vec<IpNet> = reply.status.cidrs.iter().map(|cidr| cidr.parse().unwrap()).collect();
            for (holder, others) in held.borrow().iter() {
                let overlap = blocks.iter().zip(others).any(|(one, other)| one.contains(other) || other.contains(one));
                assert!(!overlap, "{name} got {blocks:?} while {holder} holds {others:?}");
            }
            held.borrow_mut().insert(name, blocks);
            made.set(made.get() + 1);
            if round >= KEPT {
                let oldest = format!("w{worker}-{}", round - KEPT);
                let blocks = held.borrow_mut().remove(&oldest).unwrap();
                let stored = client.get::<Allocation>(&oldest).await.unwrap().expect("it was acknowledged");
                assert_eq!(stored.status.cidrs, blocks.iter().map(IpNet::to_string).collect::<Vec<_>>());
                client.delete::<Allocation>(&oldest, "").await.unwrap();
            }
        }
    };
    let havoc = async {
        for victims in [&["ipam"][..], &["postgres"], &["ipam-2"], &["postgres", "ipam"], &["ipam", "ipam-2"], &[]] {
            let goal = made.get() + 150;
            eventually("allocations go on", async || {
                anyhow::ensure!(made.get() >= goal, "{} of {goal}", made.get());
                Ok(())
            })
            .await;
            victims.iter().for_each(|victim| stack.kill(victim));
            stack.up().await;
        }
        stop.set(true);
    };
    tokio::join!(join_all((0..CLIENTS).map(churn)), havoc);

    let stored = client.list::<Allocation>("").await.unwrap().into_iter();
    let stored = stored.map(|it| (it.metadata.name, it.status.cidrs.iter().map(|it| it.parse().unwrap()).collect()));
    assert_eq!(stored.collect::<BTreeMap<_, _>>(), held.into_inner());
    stack.assert_clean().await;
}

#[tokio::test]
async fn postgres_refuses_an_overlap_that_ipam_does_not_know_of() {
    let stack = Stack::start().await;
    for (round, (hidden, asked)) in
        [("10.0.0.0/16", "10.0.7.0/24"), ("fd00::/48", "fd00::7/128"), ("fd01::7/128", "fd01::/48")].iter().enumerate()
    {
        // Rows put back behind ipam's back stand for any bug that makes its memory wrong.
        cidrs(&stack, import("hidden", &[hidden])).await;
        stack.sql("CREATE TABLE copy AS TABLE ipam.blocks").await.ok();
        stack.client.delete::<Allocation>("hidden", "").await.unwrap();
        stack.sql("DELETE FROM ipam.blocks; INSERT INTO ipam.blocks TABLE copy; DROP TABLE copy").await.ok();

        let innocent = |index| import(format!("innocent-{round}-{index}"), &[&format!("11.0.{round}.{index}")]);
        let writes = (0..4).map(innocent).chain([import("guilty", &[asked])]).chain((4..8).map(innocent));
        let mut outcomes = join_all(writes.map(|allocation| stack.client.apply(allocation))).await;
        assert!(matches!(outcomes.remove(4).unwrap_err().reason.as_str(), "Refused" | "Overlap"));
        assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");
        assert_eq!(stack.log("postgres").matches("violates exclusion constraint").count(), round + 1);

        let findings = stack.findings().await;
        assert_eq!(findings.iter().map(|it| it.subject.as_str()).collect::<Vec<_>>(), ["Allocation/dev/hidden"]);
        stack.sql("DELETE FROM ipam.blocks WHERE allocation = 'hidden'").await.ok();
        stack.restart("ipam").await;
    }
    stack.assert_clean().await;
}
