//! The machine image, booted under QEMU in place of a machine of the host cloud.
//!
//! The machine has real ports and user data, and its own agent is stopped before it can enrol.
//! QEMU runs in that machine's network, which has no way out, and the guest takes over its links.

use std::fs;
use std::net::{Ipv6Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use fairlead_proto::Kind;
use fairlead_proto::v1::{LoadBalancer, Machine};
use fairlead_tests::traffic::{Shape, Traffic};
use fairlead_tests::{HostMachine, binary, eventually, eventually_within, repository, run};
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::process::Command;

use super::Scene;

const BOOT: Duration = Duration::from_secs(240);

#[tokio::test]
#[ignore = "needs root, QEMU and Debian's packages"]
async fn the_image_boots_from_its_config_drive_enrols_and_balances() {
    let scene = Scene::start().await;
    let folder = scene.stack.scratch();
    let image = folder.join("image.qcow2");
    run(Command::new(repository("scripts/require")).arg("qemu"), "").await.ok();
    run(Command::new(repository("deploy/machine-image/build")).args([&binary("fairlead-agent"), &image]), "")
        .await
        .ok();

    let (name, machine) = unenrolled_machine(&scene).await;
    let setup = fs::read(format!("/proc/{}/root/run/machine/user-data", machine.pid())).unwrap();
    let mut setup: Value = serde_json::from_slice(&setup).unwrap();
    setup["gateway"] = gateway_on_front(&scene).await.to_string().into();

    let mut qemu = Command::new("qemu-system-x86_64");
    qemu.current_dir(folder).kill_on_drop(true);
    qemu.args("-nodefaults -display none -accel tcg -m 512 -serial file:console -cdrom drive.iso".split(' '));
    qemu.args(["-drive", "file=image.qcow2,if=virtio,cache=unsafe"]);
    // In the wrong order, which the agent must not mind.
    for (index, interface) in setup["interfaces"].as_array().unwrap().iter().enumerate().rev() {
        lend_link(&machine, index).await;
        let mac = interface["mac"].as_str().unwrap();
        qemu.args(["-netdev", &format!("tap,id=n{index},ifname=tap{index},script=no,downscript=no")]);
        qemu.args(["-device", &format!("virtio-net-pci,netdev=n{index},mac={mac},romfile=")]);
    }
    write_config_drive(folder, &name, &setup).await;
    let _guest = machine.enter(|| qemu.spawn()).unwrap();

    let balancer = eventually_within(BOOT, "the guest balances", async || {
        let balancer = scene.stack.client.get::<LoadBalancer>("web").await?.context("it exists")?;
        let mut endpoints = balancer.status.listeners.iter().flat_map(|listener| &listener.endpoints);
        let console = String::from_utf8_lossy(&fs::read(folder.join("console"))?).into_owned();
        ensure!(balancer.is_ready() && endpoints.all(|it| it.healthy()), "{:?}\n{console}", balancer.status);
        Ok(balancer)
    })
    .await;
    let at = |port| {
        balancer.status.addresses.iter().map(|it| SocketAddr::new(it.parse().unwrap(), port)).collect::<Vec<_>>()
    };
    Traffic::start(&scene.client, &at(80), &Shape::LASTING).await;
    Traffic::start(&scene.client, &at(81), &[Shape::Connections]).await;
    eventually("the guest has sized its table", async || {
        ensure!(String::from_utf8_lossy(&fs::read(folder.join("console"))?).contains("sized the connection table"));
        Ok(())
    })
    .await;
    scene.stack.assert_clean().await;
}

/// It boots while there is no gateway.
async fn unenrolled_machine(scene: &Scene) -> (String, HostMachine) {
    let Scene { stack, .. } = scene;
    stack.freeze("ipam");
    scene.apply("back", "replicas: 1").await;
    stack.kill("gateway");
    stack.thaw("ipam");
    let (name, machine) = eventually("its agent has set up the links", async || {
        let machines = stack.direct("lbm").in_project("dev").list::<Machine>("").await?;
        let ours = machines.iter().find(|it| it.spec.image == "agent" && it.is_ready()).context("there is none")?;
        let machine = stack.machine(ours.name());
        ensure!(machine.console().contains("cannot enrol"));
        Ok((ours.name().to_owned(), machine))
    })
    .await;
    machine.freeze_agent(true);
    stack.up().await;
    (name, machine)
}

/// As on OpenStack, the guest reaches the gateway through the default network. The client stands in for it there.
async fn gateway_on_front(scene: &Scene) -> SocketAddr {
    let (listener, gateway) =
        (scene.client.listen((Ipv6Addr::UNSPECIFIED, 7443).into()), scene.stack.address("gateway"));
    tokio::spawn(async move {
        while let Ok((mut agent, _)) = listener.accept().await {
            let mut gateway = TcpStream::connect(&gateway).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut agent, &mut gateway).await });
        }
    });
    let client = scene.stack.ready::<Machine>("client").await;
    SocketAddr::new(client.status.ports[0].addresses[0].parse().unwrap(), 7443)
}

/// Joins the machine's link to a tap, and leaves its MAC and addresses to the guest.
async fn lend_link(machine: &HostMachine, index: usize) {
    for command in [
        "address flush eth#",
        "link set eth# address 02:ff:00:00:00:0#",
        "link add br# up type bridge mcast_snooping 0",
        "tuntap add tap# mode tap",
        "link set eth# master br#",
        "link set tap# master br# up",
    ] {
        let command = command.replace('#', &index.to_string());
        machine.output("ip", &command.split(' ').collect::<Vec<_>>()).await.unwrap();
    }
}

/// Laid out as Nova does it.
async fn write_config_drive(folder: &Path, name: &str, setup: &Value) {
    let latest = folder.join("drive/openstack/latest");
    fs::create_dir_all(&latest).unwrap();
    fs::write(latest.join("user_data"), setup.to_string()).unwrap();
    fs::write(latest.join("meta_data.json"), serde_json::json!({"name": name}).to_string()).unwrap();
    let arguments = "-quiet -J -r -V config-2 -o drive.iso drive".split(' ');
    run(Command::new("genisoimage").current_dir(folder).args(arguments), "").await.ok();
}
