//! Pools and allocations.

mod faults;

use std::collections::BTreeSet;

use fairlead_proto::v1::{AddressPool, Allocation, Network, NetworkSpec, WatchRequest};
use fairlead_proto::{Code, Error, Kind};
use fairlead_rpc::Watched;
use fairlead_tests::addresses::{batch, from_pool, import, pool};
use fairlead_tests::{Stack, eventually, repository};
use futures::StreamExt;
use futures::future::try_join_all;

async fn cidrs(stack: &Stack, allocation: Allocation) -> String {
    stack.client.apply(allocation).await.unwrap().status.cidrs.join(" ")
}

async fn refusal(stack: &Stack, resource: impl Kind) -> Error {
    stack.client.apply(resource).await.unwrap_err()
}

async fn release(stack: &Stack, name: &str) {
    assert!(stack.client.delete::<Allocation>(name, "").await.unwrap().gone);
}

async fn usage(stack: &Stack, name: &str) -> String {
    let status = stack.client.get::<AddressPool>(name).await.unwrap().unwrap().status;
    format!("{} of {}", status.used, status.total)
}

#[tokio::test]
async fn the_example_pools_give_what_their_comment_says() {
    let stack = Stack::start().await;
    let example = std::fs::read_to_string(repository("examples/pools.yaml")).unwrap();
    stack.apply_ready(&example).await;
    let alpha = stack.apply(&example.replace("networking.x-k8s.io/v1", "networking.k8s.io/v1alpha1")).await;
    assert_eq!(alpha.matches("unchanged").count(), 4, "{alpha}");

    let labelled = async |name| stack.cli(&["allocate", name, "--label", "wantIPv4=true"]).await.ok();
    let dry_run = stack.cli(&["allocate", "first", "--label", "wantIPv4=true", "--dry-run"]).await;
    assert_eq!(
        dry_run.stderr,
        "pool \"dual-stack\" would give 172.20.0.0/25 and fd00:1000::/121: the labels match `wantIPv4 in (true)`\n\
         pool \"fallback\" comes later: it has no selector\n"
    );
    assert_eq!(labelled("first").await, "172.20.0.0/25\nfd00:1000::/121\n");
    assert_eq!(stack.cli(&["allocate", "other"]).await.ok(), "fc00:2000::/112\n");
    assert_eq!(labelled("second").await, "172.20.0.128/25\nfd00:1000::80/121\n");
    assert_eq!(labelled("third").await, "fc00:2000::1:0/112\n");
    assert_eq!(labelled("first").await, dry_run.stdout);
    assert_eq!(stack.ready::<Allocation>("team-a").await.status.cidrs, ["10.64.1.0/24", "fd00:64::/64"]);

    let specific = ["allocate", "lab", "--pool", "tenants", "--cidr", "10.64.32.0/20"];
    assert_eq!(stack.cli(&specific).await.ok(), "10.64.32.0/20\n");
    let drawing = stack.cli(&["describe", "pool", "tenants"]).await.ok();
    assert!(drawing.contains("10.64.0.0/12: 17 of 4095 /24 blocks used\n  10.64.0.0   ▁·█··"), "{drawing}");
    stack.assert_clean().await;
}

#[tokio::test]
async fn pools_of_every_size_fill_to_their_last_block() {
    let stack = Stack::start().await;
    let top = "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff/128";
    for (index, (cidr, size)) in
        [("10.0.0.0/31", 2), ("10.0.1.0/32", 1), ("fd00::/127", 2), (top, 1)].iter().enumerate()
    {
        let name = format!("tiny-{index}");
        stack.client.apply(pool(&name, &[(cidr, 0)])).await.unwrap();
        batch(&stack.client, (0..*size).map(|it| from_pool(format!("{name}-{it}"), &name))).await.unwrap();
        let error = refusal(&stack, from_pool("one-more", &name)).await;
        assert_eq!((error.code, error.message.contains("exhausted")), (Code::ResourceExhausted, true), "{error}");
        assert_eq!(usage(&stack, &name).await, format!("{size} of {size}"));
    }
    for (name, range, first, total) in [
        ("odd", ("fd01::/48", 36), "fd01::/92", 1_u128 << 44),
        ("wide", ("11.0.0.0/8", 0), "11.0.0.0/32", 1 << 24),
        ("vast", ("fd02::/16", 0), "fd02::/128", 1 << 112),
    ] {
        stack.client.apply(pool(name, &[range])).await.unwrap();
        assert_eq!(cidrs(&stack, from_pool(name, name)).await, first);
        assert_eq!(usage(&stack, name).await, format!("1 of {total}"));
    }

    stack.client.apply(pool("uneven", &[("12.0.0.0/23", 8), ("fd03::/64", 64)])).await.unwrap();
    assert_eq!(cidrs(&stack, from_pool("both", "uneven")).await, "12.0.0.0/24 fd03::/64");
    assert_eq!(refusal(&stack, from_pool("neither", "uneven")).await.reason, "Exhausted");
    let mut half = from_pool("half", "uneven");
    half.spec.family = "ipv4".into();
    assert_eq!(cidrs(&stack, half).await, "12.0.1.0/24");
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_conflict_names_the_holder_and_a_batch_is_all_or_nothing() {
    let stack = Stack::start().await;
    assert_eq!(cidrs(&stack, import("old", &["fd00::1:0/112", "10.0.1.0/24"])).await, "10.0.1.0/24 fd00::1:0/112");
    cidrs(&stack, import("wide", &["fd01::/48"])).await;
    for (cidr, message) in [
        ("10.0.1.0/24", r#"10.0.1.0/24 is held by Allocation "old""#),
        ("10.0.0.0/8", r#"10.0.0.0/8 overlaps 10.0.1.0/24, which is held by Allocation "old""#),
        ("fd00::/32", r#"fd00::/32 overlaps fd00::1:0/112, which is held by Allocation "old""#),
        ("fd00::1:7", r#"fd00::1:7/128 overlaps fd00::1:0/112, which is held by Allocation "old""#),
        ("fd01::7", r#"fd01::7/128 overlaps fd01::/48, which is held by Allocation "wide""#),
    ] {
        let error = refusal(&stack, import("new", &[cidr])).await;
        assert_eq!((error.code, error.message.as_str()), (Code::AlreadyExists, message));
    }
    let mut elsewhere = import("elsewhere", &["10.0.1.0/24", "fd00::1:0/112"]);
    elsewhere.spec.space = "other".into();
    cidrs(&stack, elsewhere).await;
    release(&stack, "old").await;
    assert_eq!(cidrs(&stack, import("new", &["fd00::/32"])).await, "fd00::/32");

    stack.client.apply(pool("pool", &[("10.1.0.0/22", 8)])).await.unwrap();
    let error = batch(&stack.client, [from_pool("a", "pool"), import("b", &["10.1.0.9"])]).await.unwrap_err();
    let expected = r#"resources[1].spec.cidrs: 10.1.0.9/32 overlaps 10.1.0.0/24, which is held by Allocation "a""#;
    assert_eq!(error.to_string(), expected);
    let five = || (0..5).map(|index| from_pool(format!("n{index}"), "pool"));
    assert_eq!(batch(&stack.client, five()).await.unwrap_err().field, "resources[4]");
    assert_eq!(batch(&stack.client, five().cycle().take(6)).await.unwrap_err().field, "resources[5].metadata.name");
    assert_eq!(batch(&stack.client, five().cycle().take(1001)).await.unwrap_err().reason, "LimitExceeded");
    assert_eq!(usage(&stack, "pool").await, "0 of 4");
    let four = batch(&stack.client, five().take(4)).await.unwrap();
    assert_eq!(batch(&stack.client, five().take(4)).await.unwrap(), four);
    stack.assert_clean().await;
}

#[tokio::test]
async fn shrinking_or_deleting_a_pool_in_use_loses_nothing() {
    let stack = Stack::start().await;
    stack.client.apply(pool("pool", &[("10.0.0.0/22", 8)])).await.unwrap();
    assert_eq!(cidrs(&stack, from_pool("a", "pool")).await, "10.0.0.0/24");
    assert_eq!(cidrs(&stack, from_pool("b", "pool")).await, "10.0.1.0/24");
    release(&stack, "a").await;
    assert_eq!(cidrs(&stack, from_pool("a", "pool")).await, "10.0.2.0/24", "a freed block rests");

    stack.client.apply(pool("pool", &[("10.0.0.0/23", 8)])).await.unwrap();
    assert_eq!(cidrs(&stack, from_pool("a", "pool")).await, "10.0.2.0/24");
    assert_eq!(cidrs(&stack, import("a", &["10.0.2.0/24"])).await, "10.0.2.0/24");
    assert_eq!(refusal(&stack, import("a", &["10.0.3.0/24"])).await.reason, "Immutable");
    assert_eq!(stack.client.delete::<AddressPool>("pool", "").await.unwrap().users, ["Allocation/a", "Allocation/b"]);

    stack.restart("ipam").await;
    assert_eq!(refusal(&stack, from_pool("c", "pool")).await.reason, "BeingDeleted");
    stack.client.apply(pool("overlapping", &[("10.0.0.0/22", 8)])).await.unwrap();
    assert_eq!(cidrs(&stack, from_pool("c", "")).await, "10.0.0.0/24");
    assert_eq!(cidrs(&stack, from_pool("d", "")).await, "10.0.3.0/24");
    release(&stack, "a").await;
    assert!(stack.client.get::<AddressPool>("pool").await.unwrap().unwrap().is_deleting());
    release(&stack, "b").await;
    assert_eq!(stack.client.get::<AddressPool>("pool").await.unwrap(), None);
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_network_takes_its_cidrs_from_a_pool_and_gives_them_back() {
    let stack = Stack::start().await;
    stack.client.apply(pool("tenants", &[("10.64.0.0/16", 8), ("fd00:64::/48", 64)])).await.unwrap();
    stack.client.apply(Network::new("a", NetworkSpec { pool: "tenants".into(), ..Default::default() })).await.unwrap();
    assert_eq!(stack.ready::<Network>("a").await.status.cidrs, ["10.64.0.0/24", "fd00:64::/64"]);
    assert_eq!(usage(&stack, "tenants").await, "1 of 256");
    stack.client.delete::<Network>("a", "").await.unwrap();
    stack.gone::<Network>("a").await;
    assert_eq!(usage(&stack, "tenants").await, "0 of 256");
    stack.assert_clean().await;
}

#[tokio::test]
async fn bad_input_and_fairleads_own_spaces_are_refused() {
    let stack = Stack::start().await;
    let mut own = pool("own", &[("10.0.0.0/24", 0)]).owned_by("fairlead:test");
    own.spec.space = "fairlead:net".into();
    let service = stack.direct("ipam").in_project("dev");
    service.apply(own).await.unwrap();
    assert_eq!(service.apply(from_pool("port", "own")).await.unwrap().status.cidrs, ["10.0.0.0/32"]);
    let mut by_labels = from_pool("a", "");
    by_labels.spec.space = "fairlead:net".into();
    assert_eq!(service.apply(by_labels.clone()).await.unwrap_err().reason, "NoPool");
    assert_eq!(refusal(&stack, by_labels).await.code, Code::PermissionDenied);
    assert_eq!(refusal(&stack, from_pool("a", "own")).await.code, Code::PermissionDenied);

    let manifest =
        |kind, spec| format!("{{apiVersion: fairlead.dev/v1, kind: {kind}, metadata: {{name: a}}, spec: {spec}}}");
    let term = |text| format!("{{ipv4: {{cidr: 10.0.0.0/8}}, selector: {{terms: [{{matchExpressions: [{text}]}}]}}}}");
    stack.apply(&manifest("AddressPool", "{ipv4: {cidr: 10.0.0.0/16, hostBits: 8}, exclude: [10.0.0.1]}")).await;
    for (kind, spec, expected) in [
        ("AddressPool", "{}", "needs ipv4, ipv6 or both"),
        ("AddressPool", "{ipv4: {cidr: 'fd00::/64'}}", "spec.ipv4.cidr"),
        ("AddressPool", "{ipv6: {cidr: '::/0'}}", "spec.ipv6.cidr"),
        ("AddressPool", "{ipv4: {cidr: 10.0.0.0/24, hostBits: 9}}", "spec.ipv4.hostBits"),
        ("AddressPool", "{ipv4: {cidr: 10.0.0.0/24}, space: other}", "cannot change"),
        ("AddressPool", "{ipv4: {cidr: 10.0.0.0/24}, space: 'fairlead:net'}", "Fairlead's own"),
        ("AddressPool", &term("{key: a, operator: Gt, values: [b]}"), "not an integer"),
        ("AddressPool", &term("{key: a, operator: In}"), "at least one value"),
        ("Allocation", "{cidrs: [10.0.1.1/24]}", "host bits set"),
        ("Allocation", "{cidrs: [10.0.1.0/24, 10.0.2.0/24]}", "one CIDR of each family"),
        ("Allocation", "{pool: a, cidrs: [10.1.0.0/24]}", "is not inside"),
        ("Allocation", "{pool: a, cidrs: [10.0.0.0/24]}", "is excluded"),
        ("Allocation", "{pool: a, ipv4HostBits: 17}", "too small"),
        ("Allocation", "{pool: a, family: IPv6}", "no IPv6 range"),
        ("Allocation", "{pool: b}", "does not exist"),
        ("Allocation", "{space: nowhere}", "has no pool"),
    ] {
        let error = stack.cli_with_input(&["apply", "-f", "-"], manifest(kind, spec)).await.failed();
        assert!(error.contains(expected), "{spec}: {error}");
    }
    stack.assert_clean().await;
}

#[tokio::test]
async fn allocations_at_once_through_two_replicas_differ_and_cost_no_pool_write_each() {
    let stack = Stack::builder().replicas(2).start().await;
    let created = stack.client.apply(pool("pool", &[("10.0.0.0/16", 0)])).await.unwrap();
    let names = (0..16).flat_map(|index| [format!("a{index}"), format!("a{index}")]);
    let replies = try_join_all(names.map(|name| stack.client.apply(from_pool(name, "pool")))).await.unwrap();
    assert!(replies.chunks(2).all(|twice| twice[0] == twice[1]), "a name is an idempotency key");
    assert_eq!(replies.iter().map(|it| &it.status.cidrs).collect::<BTreeSet<_>>().len(), 16);

    batch(&stack.client, (0..500).map(|index| from_pool(format!("b{index}"), "pool"))).await.unwrap();
    let request = WatchRequest::default();
    let stored = eventually("the status follows unasked", async || {
        match stack.client.watch::<AddressPool>(&request).await?.next().await {
            Some(Ok(Watched::Put(pool))) if pool.status.used == "516" => Ok(pool),
            other => anyhow::bail!("{other:?}"),
        }
    });
    let revisions = stored.await.metadata.revision - created.metadata.revision;
    assert!(revisions <= 516 + 17, "{revisions} revisions");
    stack.assert_clean().await;
}
