//! Breaks each write that a stack makes to OpenStack, and then counts what the cloud holds.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use fairlead_proto::v1::{Firewall, LoadBalancer, Machine, MachineGroup, Network};
use fairlead_proto::{Kind, READY};
use fairlead_tests::openstack::{Fault, Project, Request};
use fairlead_tests::{Stack, eventually, eventually_within, run};
use futures::FutureExt;
use serde_json::json;
use tokio::sync::{Notify, mpsc, oneshot};

use super::in_lab;

/// A run has about 40 failures, most of them in a row.
const CONVERGENCE: Duration = Duration::from_secs(600);

/// Between them, these make every kind of write.
const EVERYTHING: &str = "
    Network lan {cidrs: [10.9.0.0/24], router: router}
    Firewall web {allow: [{protocol: TCP, port: 80, sources: [192.0.2.0/24]}]}
    Machine web {firewalls: [web], trunk: true, ports: [{network: lan, subports: [{network: private, vlan: 7, addresses: [10.0.1.7]}], tags: [t]}]}
    LoadBalancer api {replicas: 1, defaultNetwork: {network: private, floatingNetwork: public}, listeners: [{port: 443}]}";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Break {
    ServerError,
    LostReply,
    /// The write takes effect after its repeat has, or after a while if there is none.
    LateWrite,
    ExpiredToken,
    /// The service dies between the write and its reply.
    Kill,
}

/// The same for a write and its repeats.
fn identity(request: &Request) -> String {
    let body = request.body.to_string();
    let mark = body.split_once("[fairlead:").or(body.split_once(r#""fairlead":""#));
    let what =
        mark.map_or(body.as_str(), |(_, mark)| mark.split([']', '"']).next().unwrap().rsplit_once('/').unwrap().0);
    format!("{} {} {what}", request.method, request.path)
}

/// Breaks the first try of every write. Gives the connections of the services to kill, with a way to say that it is done.
fn break_each_write(project: &Project, how: Break) -> mpsc::UnboundedReceiver<(Request, oneshot::Sender<()>)> {
    let (doom, doomed) = mpsc::unbounded_channel();
    let mut seen = HashMap::<String, Arc<Notify>>::new();
    project.proxy.break_calls(move |request| {
        if !request.is_write() {
            return None;
        }
        // A late server can cost a balancer its machine, and the replacement must get through at some point.
        let servers = seen.keys().filter(|it| it.starts_with("POST servers")).count();
        if !seen.contains_key(&identity(request)) && request.is("POST", "servers") && servers == 2 {
            return None;
        }
        if let Some(repeated) = seen.get(&identity(request)) {
            repeated.notify_one();
            return None;
        }
        let (repeated, doom, request) =
            (seen.entry(identity(request)).or_default().clone(), doom.clone(), request.clone());
        let overtaken = async move { _ = tokio::time::timeout(Duration::from_secs(8), repeated.notified()).await };
        let killed = async move {
            let (done, killed) = oneshot::channel();
            _ = doom.send((request, done));
            _ = killed.await;
        };
        Some(match how {
            Break::ServerError => Fault::Answer(500, json!({})),
            Break::LostReply => Fault::LoseReply(async {}.boxed()),
            Break::LateWrite => Fault::LandAfter(overtaken.boxed()),
            Break::ExpiredToken => Fault::Answer(401, json!({})),
            Break::Kill => Fault::LoseReply(killed.boxed()),
        })
    });
    doomed
}

async fn kill_callers(stack: &Stack, mut doomed: mpsc::UnboundedReceiver<(Request, oneshot::Sender<()>)>) {
    while let Some((request, done)) = doomed.recv().await {
        let filter = format!("src {}", request.peer);
        let socket = run(tokio::process::Command::new("ss").args(["-Htnp", &filter]), "").await.ok();
        // None has the socket if it was killed for another write meanwhile.
        if let Some(process) =
            stack.processes().into_iter().find(|it| socket.contains(&format!("pid={},", stack.pid(it))))
        {
            stack.kill(process);
            drop(done);
            stack.start_process(process).await;
        }
    }
}

async fn holds<K: Kind>(stack: &Stack, name: &str, condition: &str) -> anyhow::Result<()> {
    let resource = stack.client.get::<K>(name).await?;
    anyhow::ensure!(
        resource.as_ref().is_some_and(|it| it.is(condition)),
        "{name}: {:?}",
        resource.as_ref().map(|it| it.condition(condition))
    );
    Ok(())
}

async fn provisioned(stack: &Stack) -> anyhow::Result<()> {
    holds::<Network>(stack, "lan", READY).await?;
    holds::<Firewall>(stack, "web", READY).await?;
    holds::<Machine>(stack, "web", READY).await?;
    holds::<LoadBalancer>(stack, "api", "Provisioned").await
}

/// Waits until the stack has settled, nothing is on its way, and the cloud has exactly this many of each type.
async fn settles(stack: &Stack, project: &Project, expected: &str, settled: impl AsyncFn() -> anyhow::Result<()>) {
    eventually_within(CONVERGENCE, &format!("the cloud holds {expected:?}"), async || {
        settled().await?;
        project.proxy.landed().await;
        let marked = project.marked().await;
        let kinds: Vec<_> = marked.iter().filter_map(|it| it.split(' ').next()).collect();
        let counts: Vec<_> = kinds.chunk_by(|a, b| a == b).map(|same| format!("{} {}", same.len(), same[0])).collect();
        anyhow::ensure!(counts.join(", ") == expected, "{marked:?}");
        let findings = stack.findings().await;
        anyhow::ensure!(findings.is_empty(), "{findings:?}");
        settled().await
    })
    .await;
}

async fn survives(how: Break, replicas: u16) {
    let project = Project::new().await;
    project.route().await;
    // At the usual pace, the routine listings of all the runs would take much of the lab's Neutron.
    let stack = project.stack().env("FAIRLEAD_CLOUD_REFRESH", "3m").replicas(replicas).start().await;
    let yaml = in_lab(EVERYTHING);
    let doomed = break_each_write(&project, how);
    let life = async {
        stack.apply(&yaml).await;
        let all = "1 floatingips, 1 networks, 1 os-server-groups, 5 ports, 2 security-groups, 2 servers, 1 trunks";
        settles(&stack, &project, all, async || provisioned(&stack).await).await;
        assert_eq!(project.api.list("subnets?name=lan-ipv4").await.len(), 1);
        assert_eq!(project.api.list("ports?device_owner=compute:nova").await.len(), 2, "both servers have their ports");

        // A service may be dead just now.
        eventually("all is deleted", async || stack.cli_with_input(&["delete", "-f", "-"], &yaml).await.result()).await;
        let gone = async || {
            anyhow::ensure!(stack.client.list::<MachineGroup>("").await?.is_empty(), "the group is there");
            anyhow::ensure!(stack.client.list::<Network>("").await?.is_empty(), "the network is there");
            anyhow::ensure!(stack.client.list::<Firewall>("").await?.is_empty(), "a firewall is there");
            Ok(())
        };
        settles(&stack, &project, "", gone).await;
    };
    tokio::select! { () = life => {}, () = kill_callers(&stack, doomed) => unreachable!("the proxy has the sender") }
    let writes = project.proxy.take_calls().into_iter().filter(Request::is_write);
    assert!(writes.map(|it| identity(&it)).collect::<std::collections::HashSet<_>>().len() >= 30);
}

/// A run spends most of its time backing off, so several go side by side.
async fn all_survive(replicas: u16) {
    let breaks = [Break::ServerError, Break::LostReply, Break::LateWrite, Break::ExpiredToken, Break::Kill];
    let run = async |how| {
        let began = std::time::Instant::now();
        survives(how, replicas).await;
        println!("survived {how:?} in {:.0?}", began.elapsed());
    };
    futures::future::join_all(breaks.map(run)).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the OpenStack lab"]
async fn no_broken_write_leaves_a_duplicate_or_a_leak() {
    all_survive(1).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the OpenStack lab"]
async fn no_broken_write_leaves_a_duplicate_or_a_leak_with_two_replicas() {
    all_survive(2).await;
}

#[tokio::test]
#[ignore = "needs the OpenStack lab"]
async fn a_create_that_lands_after_its_owner_is_gone_is_swept_up_but_not_while_paused() {
    let project = Project::new().await;
    let stack = project.stack().start().await;
    let (land, landing) = oneshot::channel::<()>();
    let mut landing = Some(landing);
    project.proxy.break_calls(move |it| Some(Fault::LandAfter(landing.take_if(|_| it.is_write())?.map(drop).boxed())));
    let yaml = in_lab("Network lan {cidrs: [10.9.0.0/24]}");
    stack.apply_ready(&yaml).await;
    super::delete_all(&stack, &yaml).await;

    stack.cli(&["pause"]).await.ok();
    stack.restart("lbm").await;
    drop(land);
    project.proxy.landed().await;
    two_sweeps(&project).await;
    assert_eq!(project.marked().await, ["networks lan"]);
    assert!(stack.findings().await.iter().any(|it| it.problem.ends_with("is a surplus attempt")));

    stack.cli(&["resume"]).await.ok();
    stack.assert_clean().await;
    assert_eq!(project.marked().await, [""; 0]);
}

/// Nova gives both servers the same port, and takes it from both when either goes.
#[tokio::test]
#[ignore = "needs the OpenStack lab"]
async fn a_machine_whose_server_was_made_twice_is_ready_only_with_one_that_has_its_port() {
    let project = Project::new().await;
    let stack = project.stack().env("FAIRLEAD_CLOUD_REFRESH", "1h").start().await;
    let (repeated, repeat) = oneshot::channel::<()>();
    let (mut repeated, mut repeat, mut refusals) = (Some(repeated), Some(repeat), 0..3);
    project.proxy.break_calls(move |request| {
        // So that the surplus server outlasts the other's boot.
        if request.is("DELETE", "servers") {
            return refusals.next().map(|_| Fault::Answer(500, json!({})));
        }
        request.is("POST", "servers").then_some(())?;
        let first = repeat.take().map(|repeat| Fault::LandAfter(repeat.map(drop).boxed()));
        repeated.take_if(|_| first.is_none());
        first
    });
    stack.apply(&in_lab("Machine web {ports: [{network: private}]}")).await;

    let machine = stack.ready::<Machine>("web").await;
    let servers: Vec<_> = project.api.list("servers").await.into_iter().map(|it| it["id"].clone()).collect();
    assert_eq!(servers, [machine.status.id.as_str()]);
    assert_eq!(project.api.named("ports", "web-0").await["device_id"], machine.status.id);
}

/// Waits until lbm has listed the networks twice more, and asserts that it wrote nothing meanwhile.
async fn two_sweeps(project: &Project) {
    project.proxy.take_calls();
    let mut calls = Vec::new();
    eventually("lbm has looked twice", async || {
        calls.extend(project.proxy.take_calls());
        anyhow::ensure!(calls.iter().filter(|it| it.is("GET", "networks?")).count() >= 2);
        Ok(())
    })
    .await;
    assert!(!calls.iter().any(Request::is_write), "{calls:?}");
}

#[tokio::test]
#[ignore = "needs the OpenStack lab"]
async fn with_the_database_wiped_nothing_is_deleted_and_doctor_lists_it_all() {
    let project = Project::new().await;
    project.route().await;
    let stack = project.stack().start().await;
    stack.apply(&in_lab(EVERYTHING)).await;
    eventually("all is provisioned", async || provisioned(&stack).await).await;
    let before = project.marked().await;

    stack.kill("lbm");
    stack.kill("firewall");
    stack.sql("DROP SCHEMA lbm, firewall CASCADE").await;
    stack.up().await;
    // The same name again, which must not be mistaken for the old owner.
    let again = in_lab("Network lan {cidrs: [10.10.0.0/24]}");
    stack.apply_ready(&again).await;
    stack.cli_with_input(&["delete", "-f", "-", "--wait"], again).await.ok();
    two_sweeps(&project).await;
    assert_eq!(project.marked().await, before);
    let findings = stack.findings().await;
    assert_eq!(findings.iter().filter(|it| it.problem.contains("the database does not know")).count(), before.len());
}
