//! Past each limit the refusal names it, and other projects go on.

use anyhow::ensure;
use fairlead_proto::v1::{AddressPool, Allocation, Firewall, ProjectSpec, WatchRequest};
use fairlead_proto::{Code, Kind};
use fairlead_tests::{PATIENCE, Stack, eventually};
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use tonic::body::Body;

use super::{allocation, end_of, pool, synced_watch};

#[tokio::test]
async fn a_project_is_held_to_its_rate_its_watches_and_its_number_of_resources() {
    let stack = Stack::start().await;
    let small = stack.client.in_project("small");
    stack.project("small", ProjectSpec { max_watches: 1, max_resources: 2, ..ProjectSpec::default() }).await;

    let watch = synced_watch::<AddressPool>(&small).await;
    let refusal = small.watch::<Allocation>(&WatchRequest::default()).await.err().unwrap();
    assert!(refusal.reason == "TooManyWatches" && refusal.message.contains("limit of 1 "), "{refusal}");
    drop(watch);
    eventually("the seat is free", async || Ok(small.watch::<Allocation>(&WatchRequest::default()).await.map(drop)?))
        .await;

    small.apply(pool("p")).await.unwrap();
    let made = join_all((0..8).map(|index| small.apply(allocation(&format!("a{index}"), "p")))).await;
    let made: Vec<_> = made.into_iter().flatten().collect();
    assert_eq!(made.len(), 2);
    stack.restart("ipam").await;
    let patient = small.patient(PATIENCE);
    let refusal = patient.apply(allocation("more", "p")).await.unwrap_err();
    assert!(refusal.reason == "TooManyResources" && refusal.message.contains("limit of 2 "), "{refusal}");
    small.apply(allocation(made[0].name(), "p")).await.unwrap();
    small.delete::<Allocation>(made[0].name(), "").await.unwrap();
    small.apply(allocation("more", "p")).await.unwrap();

    stack.project("small", ProjectSpec { requests_per_second: 2, ..ProjectSpec::default() }).await;
    let replies = join_all((0..200).map(|_| small.get::<AddressPool>("p"))).await;
    let refusal = replies.iter().find_map(|reply| reply.as_ref().err()).unwrap();
    assert!(refusal.reason == "RateLimited" && refusal.message.contains("limit of 2 "), "{refusal}");
    assert!(join_all((0..200).map(|_| stack.client.get::<AddressPool>("p"))).await.iter().all(Result::is_ok));
    patient.get::<AddressPool>("p").await.unwrap();
    stack.assert_clean().await;
}

#[tokio::test]
async fn an_oversized_request_is_refused_and_the_connection_lives_on() {
    let stack = Stack::start().await;
    let huge = "x".repeat(5 << 20);
    let refusal = stack.client.apply(pool("p").labelled("a", &huge)).await.unwrap_err();
    assert_eq!(
        (refusal.code, refusal.message.as_str()),
        (Code::ResourceExhausted, "the request is over the limit of 4 MiB")
    );
    assert_eq!(stack.rest_stream(&stack.token, "PUT /v1/projects/-/addresspools/p", &huge).await.status(), 413);
    stack.client.apply(pool("p")).await.unwrap();
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_service_that_hangs_costs_one_project_its_share_and_holds_up_no_other() {
    let stack = Stack::start().await;
    stack.project("busy", ProjectSpec::default()).await;
    let busy = stack.dial("gateway", &stack.token).in_project("busy");
    busy.get::<AddressPool>("p").await.unwrap();
    stack.freeze("ipam");

    let mut calls: FuturesUnordered<_> = (0..2048 + 1500).map(|_| busy.get::<AddressPool>("p")).collect();
    for _ in 0..1500 {
        let refusal = calls.next().await.unwrap().unwrap_err();
        assert!(refusal.reason == "Overloaded" && refusal.message.contains("limit of 2048 "), "{refusal}");
    }
    stack.client.list::<Firewall>("").await.unwrap();

    let hurried = http::Request::post("/fairlead.v1.AddressPoolService/List")
        .header("content-type", "application/grpc")
        .header("authorization", format!("Bearer {}", stack.token))
        .header("grpc-timeout", "50m");
    let reply = stack.client.channel().send(hurried.body(Body::new("\0".repeat(5))).unwrap()).await.unwrap();
    assert_eq!(tonic::Status::from_header_map(reply.headers()).unwrap().code(), Code::DeadlineExceeded);

    // Clients that give up free their share.
    drop(calls);
    eventually("no call is in flight", async || {
        ensure!(stack.metric("gateway", "fairlead_calls_in_flight", "ipam").await == 0.0);
        Ok(())
    })
    .await;
    stack.thaw("ipam");
    busy.patient(PATIENCE).get::<AddressPool>("p").await.unwrap();
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_watcher_that_reads_nothing_is_dropped_and_holds_up_no_writer() {
    let stack = Stack::start().await;
    let watch = synced_watch::<AddressPool>(&stack.dial("gateway", &stack.token)).await;
    // About 4 MB of changes, which is more than the buffers on the way hold.
    for round in 0..250 {
        let key = |index| format!("{}/k{index}", "p".repeat(200));
        let labelled = (0..60).fold(pool("p"), |pool, index| pool.labelled(key(index), format!("{round:060}")));
        stack.client.apply(labelled).await.unwrap();
    }
    eventually("the gateway gives up on it", async || {
        ensure!(stack.metric("gateway", "fairlead_refusals_total", "SlowWatcher").await == 1.0);
        Ok(())
    })
    .await;
    assert_eq!(end_of(watch).await.reason, "SlowWatcher");
    stack.assert_clean().await;
}
