//! Watch: its order, its tombstones and its synced mark, and what ends one.

use std::cell::Cell;
use std::collections::BTreeMap;

use anyhow::Context;
use fairlead_proto::Kind;
use fairlead_proto::v1::{AddressPool, Allocation, WatchRequest};
use fairlead_rpc::{Client, Replies, Watched};
use fairlead_tests::addresses::batch;
use fairlead_tests::{PATIENCE, Stack, eventually};
use futures::StreamExt;
use futures::future::{join_all, try_join_all};

use super::{Sample, name};

async fn next<K>(events: &mut Replies<Watched<K>>) -> fairlead_proto::Result<Watched<K>> {
    tokio::time::timeout(PATIENCE, events.next()).await.expect("an event comes").expect("a watch ends with an error")
}

async fn watch<K: Kind>(client: &Client, selector: &str) -> Replies<Watched<K>> {
    client.watch(&WatchRequest { selector: selector.to_owned(), ..WatchRequest::default() }).await.unwrap()
}

/// More than a page of the snapshot. These are edited, but always match.
const STEADY: usize = 1100;
const WRITERS: usize = 6;

/// Follows a watch until the resource labelled `last`, and gives the revisions that it then holds.
async fn follow<K: Kind>(client: &Client) -> BTreeMap<String, i64> {
    let mut events = watch::<K>(client, "shown=true").await;
    let (mut copy, mut seen, mut synced, mut last) = (BTreeMap::new(), BTreeMap::new(), None, false);
    while !last || synced.is_none() {
        let (resource, present) = match next(&mut events).await.unwrap() {
            Watched::Put(resource) => (resource, true),
            Watched::Delete(resource) => (resource, false),
            Watched::Synced => {
                assert!((0..STEADY).all(|number| copy.contains_key(&name(number))), "the snapshot is whole");
                assert_eq!(synced.replace(0), None, "there is one synced mark");
                continue;
            }
        };
        let (name, revision) = (resource.name().to_owned(), resource.metadata().revision);
        assert!(seen.insert(name.clone(), revision) < Some(revision), "{name} went backwards");
        let before = if present { copy.insert(name, revision) } else { copy.remove(&name) };
        if let Some(latest) = &mut synced {
            assert!(std::mem::replace(latest, revision) < revision, "changes come in the order of their commits");
            assert!(present || before.is_some(), "a tombstone follows its resource");
        }
        last |= resource.metadata().labels.contains_key("last");
    }
    copy
}

async fn watchers_agree_with_a_list<K: Sample>(stack: &Stack) {
    let replicas = ["ipam", "ipam-2"].map(|replica| stack.direct(replica).in_project("dev"));
    try_join_all((0..STEADY).map(|it| replicas[0].apply(K::sample(it).with("shown", true)))).await.unwrap();
    let writes = Cell::new(0);
    let write = async |writer: usize| {
        let (client, own) = (&replicas[writer % 2], STEADY + writer);
        for round in 0..40 {
            let steady = (writer * 191 + round * 37) % STEADY;
            client.apply(K::sample(steady).with("shown", true).with("round", round)).await.unwrap();
            match round % 5 {
                4 => _ = client.delete::<K>(&name(own), "").await.unwrap(),
                step => _ = client.apply(K::sample(own).with("shown", step != 2).with("round", round)).await.unwrap(),
            }
            writes.set(writes.get() + 1);
        }
    };
    let writers = async {
        join_all((0..WRITERS).map(write)).await;
        replicas[1].apply(K::sample(9999).with("shown", true).with("last", true)).await.unwrap();
    };
    let watcher = async |index: usize| {
        eventually("writes are under way", async || (writes.get() >= index * 30).then_some(()).context("too few"))
            .await;
        follow::<K>(&replicas[index % 2]).await
    };
    let (copies, ()) = tokio::join!(join_all((0..4).map(watcher)), writers);

    let stored = replicas[0].list::<K>("shown=true").await.unwrap();
    let stored: BTreeMap<_, _> = stored.iter().map(|it| (it.name().to_owned(), it.metadata().revision)).collect();
    assert!(copies.iter().all(|copy| *copy == stored));
}

#[tokio::test]
async fn watches_miss_nothing_and_keep_order_under_writes_on_two_replicas() {
    let stack = Stack::builder().replicas(2).start().await;
    watchers_agree_with_a_list::<AddressPool>(&stack).await;
    watchers_agree_with_a_list::<Allocation>(&stack).await;
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_watcher_that_stops_reading_is_dropped_and_holds_up_no_other() {
    const BATCHES: usize = 45;
    const SIZE: usize = 20;
    let stack = Stack::start().await;
    let client = stack.direct("ipam").in_project("dev");
    let mut watches = join_all(["", "", "other"].map(|selector| watch::<Allocation>(&client, selector))).await;
    for events in &mut watches {
        assert!(matches!(next(events).await, Ok(Watched::Synced)));
    }
    let [stalled, reader, unconcerned] = &mut watches[..] else { unreachable!() };

    // About 50 KB each.
    let key = |index: usize| format!("{index:0250}/key");
    let large = |number, round| (0..190).fold(Allocation::sample(number), |it, index| it.with(&key(index), round));
    for round in 0..BATCHES {
        batch(&client, (0..SIZE).map(|number| large(number, round))).await.unwrap();
        for _ in 0..SIZE {
            assert!(matches!(next(reader).await, Ok(Watched::Put(_))));
        }
    }
    let mut delivered = 0;
    let error = loop {
        match next(stalled).await {
            Ok(_) => delivered += 1,
            Err(error) => break error,
        }
    };
    assert_eq!(error.reason, "SlowWatcher", "after {delivered} events");
    client.apply(Allocation::sample(0).with("other", "")).await.unwrap();
    assert!(matches!(next(unconcerned).await, Ok(Watched::Put(_))));
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_postgres_restart_ends_no_watch_and_pauses_nothing() {
    let stack = Stack::builder().replicas(2).start().await;
    let [one, other] = ["ipam", "ipam-2"].map(|replica| stack.direct(replica).in_project("dev"));
    let mut events = watch::<Allocation>(&one, "").await;
    assert!(matches!(next(&mut events).await, Ok(Watched::Synced)));
    for (number, crash) in [false, true].into_iter().enumerate() {
        if crash {
            stack.kill("postgres")
        } else {
            stack.terminate("postgres").await
        }
        assert!(other.apply(Allocation::sample(number)).await.unwrap_err().is_transient());
        stack.start_process("postgres").await;
        let written = other.apply(Allocation::sample(number)).await.unwrap();
        assert!(matches!(next(&mut events).await, Ok(Watched::Put(seen)) if seen == written));
        assert_eq!(one.get(written.name()).await.unwrap(), Some(written));
    }
    stack.assert_clean().await;
}
