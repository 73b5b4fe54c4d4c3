//! The quickstart, through all the services.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use fairlead_proto::Kind;
use fairlead_proto::v1::{AddressPool, Allocation, Firewall, LoadBalancer, Machine, Network};
use fairlead_tests::host_cloud::HostCloud;
use fairlead_tests::{Finally, PATIENCE, Ports, Stack, binary, quickstart, repository, run};
use rustix::process::Signal;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

async fn names<K: Kind>(stack: &Stack) -> Vec<String> {
    stack.client.list::<K>("").await.unwrap().iter().map(|resource| resource.name().to_owned()).collect()
}

/// Runs `dev forward` until a request has passed through it, and then interrupts it.
async fn forward_once(mut fairlead: Command) -> String {
    let mut child: Child = fairlead.args(["dev", "forward", "web", ":80"]).stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(child.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();
    let local = line.strip_prefix("Forwarding from ").and_then(|rest| rest.strip_suffix(" -> 80")).unwrap();
    let reply = run(Command::new("curl").args(["-sS", "--noproxy", "*", "--max-time", "20", local]), "").await.ok();
    fairlead_host::Process::open(child.id().unwrap()).unwrap().signal(Signal::INT).unwrap();
    assert!(child.wait().await.unwrap().success());
    reply
}

#[tokio::test]
async fn the_quickstart_balances_traffic_and_is_deleted_without_a_trace() {
    let stack = Stack::start().await;
    let file = repository("examples/quickstart.yaml").display().to_string();
    let address = quickstart::pass(&file, async |words| stack.cli(words).await).await;
    let allocations = stack.client.list::<Allocation>("").await.unwrap();
    assert!(allocations.iter().any(|it| it.status.cidrs.contains(&format!("{address}/32"))), "{allocations:?}");
    assert!(forward_once(stack.command()).await.starts_with("web-"));
    assert!(stack.cli(&["dev", "forward", "web", "81"]).await.failed().contains("[80]"));

    // The firewall admits TCP to 8080 and nothing else, even from the neighbour.
    let web = stack.ready::<Machine>("web-1").await.status.ports[0].addresses[0].clone();
    let (web_echo, neighbour) = (format!("{web}:8080").parse().unwrap(), stack.machine("web-2"));
    assert!(neighbour.get(web_echo).await.unwrap().starts_with("web-1 "));
    let (client, mut routers) = (stack.machine("client"), vec![address]);
    for machine in stack.ready::<LoadBalancer>("web").await.status.machines {
        routers.push(stack.ready::<Machine>(&machine.name).await.status.ports[0].addresses[0].clone());
    }
    assert!(neighbour.ask(web_echo).await.is_err());
    for router in routers {
        stack.exec("client", &["ip", "route", "replace", "198.18.2.0/24", "via", &router]).await.ok();
        assert!(client.get(web_echo).await.is_err(), "{router} routes");
    }
    stack.assert_clean().await;

    stack.cli(&["delete", "-f", &file, "--wait"]).await.ok();
    fairlead_tests::eventually("nothing is left", async || {
        let left = [
            names::<LoadBalancer>(&stack).await,
            names::<Machine>(&stack).await,
            names::<Network>(&stack).await,
            names::<Firewall>(&stack).await,
            names::<Allocation>(&stack).await,
            names::<AddressPool>(&stack).await,
            HostCloud::of(&stack).objects().await.into_iter().map(|object| object.name).collect(),
        ];
        anyhow::ensure!(left.concat().is_empty(), "{left:?}");
        Ok(())
    })
    .await;
    assert!(!client.is_running());
    stack.cli(&["doctor"]).await.ok();
}

#[tokio::test]
async fn traffic_goes_on_without_the_control_plane_which_then_changes_nothing() {
    let stack = Stack::start().await;
    let fairlead = async |words: &[&str]| stack.cli(words).await;
    let file = repository("examples/quickstart.yaml").display().to_string();
    let address = quickstart::pass(&file, &fairlead).await;
    let every_machine_is_current = |it: &LoadBalancer| it.status.machines.iter().filter(|it| it.current).count() == 2;
    stack.wait_until("web", "has both machines", every_machine_is_current).await;
    stack.assert_clean().await;
    let before = HostCloud::of(&stack).objects().await;

    stack.processes().into_iter().for_each(|process| stack.kill(process));
    quickstart::both_answer(&address, &fairlead).await;
    stack.up().await;
    assert_eq!(quickstart::pass(&file, &fairlead).await, address);
    stack.assert_clean().await;
    assert_eq!(HostCloud::of(&stack).objects().await, before);

    stack.cli(&["dev", "down"]).await.ok();
    stack.up().await;
    let (client, frontend) = (stack.machine("client"), format!("{address}:80").parse().unwrap());
    fairlead_tests::eventually("the balancer is back", async || Ok(client.get(frontend).await?)).await;
    let balancer = stack.client.patient(PATIENCE).get::<LoadBalancer>("web").await.unwrap().unwrap();
    assert_eq!(balancer.status.addresses, [address]);
    stack.assert_clean().await;
}

struct OrdinaryUser {
    home: tempfile::TempDir,
    ports: Ports,
}

impl OrdinaryUser {
    /// Where the tests run in a user namespace there is no other user to become. A further one drops root's powers.
    fn fairlead(&self) -> Command {
        let has_one_user = fs::read_to_string("/proc/self/uid_map").unwrap().trim().ends_with(" 1");
        let words = match has_one_user {
            true => ["unshare", "--user", "--map-user=65534", "--map-group=65534"],
            false => ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"],
        };
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).arg(self.home.path().join("fairlead")).current_dir(self.home.path());
        command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", self.home.path());
        command
            .env("XDG_STATE_HOME", self.home.path().join("state"))
            .env("FAIRLEAD_DEV_PORT", self.ports.first.to_string())
            .kill_on_drop(true);
        command
    }
}

#[tokio::test]
async fn an_ordinary_user_runs_the_quickstart() {
    let user = OrdinaryUser { home: tempfile::tempdir().unwrap(), ports: Ports::claim() };
    fs::set_permissions(user.home.path(), fs::Permissions::from_mode(0o777)).unwrap();
    // A file that this process had written could still be open in a child that another test is starting.
    let files = [binary("fairlead"), binary("fairlead-agent"), repository("examples/quickstart.yaml")];
    run(Command::new("install").args(files).arg(user.home.path()), "").await.ok();
    let _down = Finally::run(user.fairlead().args(["dev", "down", "--wipe"]).as_std());
    let fairlead = async |words: &[&str]| run(user.fairlead().args(words), "").await;

    fairlead(&["dev", "up"]).await.ok();
    let address = quickstart::pass("quickstart.yaml", &fairlead).await;
    assert!(forward_once(user.fairlead()).await.starts_with("web-"));

    // Changing the number of replicas restarts every service, and the host service finds its machines again.
    fairlead(&["dev", "up", "--replicas", "2"]).await.ok();
    quickstart::both_answer(&address, &fairlead).await;
    fairlead(&["delete", "-f", "quickstart.yaml", "--wait"]).await.ok();
    fairlead_tests::eventually("doctor finds nothing", async || fairlead(&["doctor"]).await.result()).await;
}
