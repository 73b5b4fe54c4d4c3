//! `fairlead dev`.

use std::fs;
use std::net::TcpListener;

use fairlead_host::Process;
use fairlead_proto::internal::CloudNetwork;
use fairlead_proto::internal::object::Body;
use fairlead_tests::host_cloud::{HostCloud, network, port};
use fairlead_tests::{Stack, binary, eventually, run};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tokio::process::Command;

async fn shell(script: &str) -> String {
    run(Command::new("sh").args(["-ec", script]), "").await.ok()
}

#[tokio::test]
async fn up_starts_only_what_is_missing() {
    let stack = Stack::builder().replicas(2).start().await;
    let pids = || stack.processes().into_iter().map(|name| (name, stack.pid(name))).collect::<Vec<_>>();
    let (before, exports) = (pids(), stack.cli(&["dev", "env"]).await.ok());
    assert!(exports.contains(&format!("export FAIRLEAD_ADDRESS={}\n", stack.address("gateway"))), "{exports}");
    stack.kill("postgres");
    stack.kill("ipam-2");
    stack.up().await;
    let restarted: Vec<_> = pids().into_iter().filter(|process| !before.contains(process)).map(|it| it.0).collect();
    assert_eq!(restarted, ["postgres", "ipam-2"]);
    assert_eq!(stack.cli(&["dev", "env"]).await.ok(), exports);
    stack.assert_clean().await;
}

#[tokio::test]
async fn what_stands_in_the_way_is_named_with_its_remedy() {
    let stack = Stack::start().await;
    stack.assert_clean().await;
    assert!(stack.exec("nobody", &["true"]).await.failed().contains("no machine \"nobody\""));
    stack.cli(&["dev", "down"]).await.ok();
    assert!(stack.cli(&["get", "networks"]).await.failed().contains("fairlead dev up"));

    let squatter = TcpListener::bind(stack.address("lbm")).unwrap();
    assert!(stack.cli(&["dev", "up"]).await.failed().contains("FAIRLEAD_DEV_PORT"));
    drop(squatter);

    // In mounts of its own, where an empty folder hides nft's.
    let hidden = r#"mount -t tmpfs none "$(dirname "$(realpath "$(command -v nft)")")" && exec "$0" dev up"#;
    let mut up = Command::new("unshare");
    up.args(["--mount", "sh", "-c", hidden]).arg(binary("fairlead")).env("FAIRLEAD_DEV_DIR", stack.folder());
    let complaint = run(&mut up, "").await.failed();
    assert!(complaint.contains("apt-get install") && complaint.contains("nftables"), "{complaint}");
}

#[tokio::test]
async fn a_folder_that_is_not_a_stacks_is_neither_used_nor_wiped() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("token"), "mine").unwrap();
    let dev = async |words: &[&str]| {
        run(Command::new(binary("fairlead")).arg("dev").args(words).env("FAIRLEAD_DEV_DIR", folder.path()), "").await
    };
    assert!(dev(&["up"]).await.failed().contains("empty folder"));
    dev(&["down", "--wipe"]).await.ok();
    assert_eq!(fs::read_to_string(folder.path().join("token")).unwrap(), "mine");
}

#[tokio::test]
async fn a_network_joins_a_host_bridge_and_down_leaves_nothing_behind() {
    // SAFETY: the file table stays shared. This thread and all that it starts get a host of their own.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
    shell("ip link set lo up; ip link add lan mtu 1400 up type bridge; ip address add 198.18.9.1/24 dev lan").await;
    let host = async || shell("ip -brief link | cut -d' ' -f1; ip -4 route | cut -d' ' -f1-3; nft list ruleset").await;
    let before = host().await;

    let stack = Stack::start().await;
    let cloud = HostCloud::of(&stack);
    let Body::Network(plain) = network(&["198.18.9.0/24"], "") else { unreachable!() };
    let on = |bridge: &str| Body::Network(CloudNetwork { host_bridge: bridge.into(), ..plain.clone() });
    assert_eq!(cloud.try_create("lan", on("lo")).await.unwrap_err().reason, "Missing");
    assert_eq!(cloud.try_create("lan", on("lan\nlink del lan")).await.unwrap_err().reason, "Invalid");
    let lan = cloud.create("lan", on("lan")).await;
    cloud.machine("web", "echo", [port(&lan, &["198.18.9.20"], None)]).await;
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--noproxy", "*", "--max-time", "2", "http://198.18.9.20:8080"]);
    assert_eq!(
        eventually("the host is answered", async || run(&mut curl, "").await.result()).await,
        "web 198.18.9.1\n"
    );
    assert_eq!(stack.exec("web", &["cat", "/sys/class/net/eth0/mtu"]).await.ok(), "1400\n");
    assert_eq!(stack.exec("web", &["sh", "-c", "exit 7"]).await.code, Some(7));
    stack.exec("web", &["sh", "-c", "sleep 600 >/dev/null 2>&1 &"]).await.ok();
    stack.assert_clean().await;

    let in_folder =
        |it: &std::path::Path| fs::read_link(it.join("cwd")).is_ok_and(|cwd| cwd.starts_with(stack.folder()));
    let mut processes = Process::all(in_folder);
    assert!(processes.len() > stack.processes().len());
    processes.extend(stack.machine("web").processes("sleep").pop().map(Some).expect("sleep runs"));
    stack.cli(&["dev", "down"]).await.ok();
    assert!(processes.iter().all(|process| process.ends_within(std::time::Duration::ZERO)), "{processes:?}");
    assert_eq!(host().await, before);
    stack.cli(&["dev", "down", "--wipe"]).await.ok();
    assert!(!stack.folder().exists());
}
