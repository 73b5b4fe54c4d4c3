//! Pausing, replacing a machine, and rolling a new default.

use fairlead_proto::v1::MachineGroup;
use fairlead_proto::{Kind, READY};

use super::*;

#[tokio::test]
async fn a_paused_balancer_keeps_its_spec_its_machines_and_its_life() {
    let stack = Stack::start().await;
    let client = scene(&stack).await;
    let before = serve(&stack, "web", &web(&[WEB_1])).await;
    stack.cli(&["pause", "web"]).await.ok();

    stack.apply(&balancer("web", &format!("replicas: 3, {}", web(&[WEB_2])))).await;
    stack.machine(active(&before)).power_off();
    let waiting = |it: &LoadBalancer| {
        let failed_over = it.status.machines.iter().any(|it| it.active() && it.name != active(&before));
        failed_over && it.condition(READY).is_some_and(|it| it.reason == "Paused")
    };
    let paused = stack.wait_until("web", "the standby serves and the edit waits", waiting).await;
    assert_eq!(answerers(&client, at(&before, 80)).await, ["web-1"]);
    assert_eq!(machines_of(&paused), machines_of(&before));

    stack.cli(&["resume", "web"]).await.ok();
    let resumed: LoadBalancer = stack.ready("web").await;
    assert_eq!(answerers(&client, at(&before, 80)).await, ["web-2"]);
    assert_eq!(resumed.status.machines.len(), 3);
    let story = stack.cli(&["describe", "lb", "web"]).await.ok();
    assert!(story.contains(&format!("{} is dead: the cloud reports it as stopped", active(&before))), "{story}");

    stack.cli(&["pause", "web"]).await.ok();
    assert!(stack.cli(&["delete", "lb", "web"]).await.ok().contains("Pause/web"));
    assert_eq!(answerers(&client, at(&before, 80)).await, ["web-2"]);
    stack.cli(&["resume", "web"]).await.ok();
    stack.gone::<LoadBalancer>("web").await;
    stack.assert_clean().await;
}

#[tokio::test]
async fn pausing_everything_holds_back_new_work_and_doctor_says_so() {
    let stack = Stack::start().await;
    scene(&stack).await;
    stack.cli(&["pause"]).await.ok();
    stack.apply(&balancer("web", &web(&[WEB_1]))).await;
    assert!(stack.findings().await.iter().any(|it| it.subject == "lbm" && it.problem.contains("paused")));
    assert_eq!(stack.client.list::<MachineGroup>("").await.unwrap(), []);

    stack.cli(&["resume"]).await.ok();
    stack.ready::<LoadBalancer>("web").await;
    stack.assert_clean().await;
}

#[tokio::test]
async fn replace_takes_one_machine_and_keeps_connections() {
    let stack = Stack::start().await;
    let client = scene(&stack).await;
    let before = serve(&stack, "web", &web(&[WEB_1])).await;
    let mut connection = Connection::open(&client, at(&before, 80)).await;
    connection.answerer().await;

    stack.cli(&["replace", active(&before), "--wait"]).await.ok();
    let after = stack.wait_until("web", "two are left", |it: &LoadBalancer| it.status.machines.len() == 2).await;
    let kept: Vec<_> = machines_of(&before).into_iter().filter(|name| machines_of(&after).contains(name)).collect();
    assert!(kept.len() == 1 && kept[0] != active(&before), "{kept:?}");
    assert_eq!(connection.answerer().await, "web-1");
    assert!(stack.cli(&["replace", "web-1"]).await.failed().contains("does not exist"));
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_new_default_rolls_nothing_until_asked_and_a_failure_stops_the_roll() {
    let stack = Stack::start().await;
    scene(&stack).await;
    let single = format!("replicas: 1, {}", web(&[WEB_1]));
    let before = [serve(&stack, "a", &single).await, serve(&stack, "b", &single).await];
    let unchanged = async |old: &LoadBalancer| machines_of(&stack.ready(old.name()).await).contains(&active(old));
    let restart_with = async |variable: &str, value: &str| {
        stack.terminate("lbm").await;
        fairlead_tests::run(stack.command().args(["dev", "up"]).env(variable, value), "").await.ok();
    };

    restart_with("FAIRLEAD_DEFAULT_FLAVOR", "large").await;
    let newcomer = serve(&stack, "c", &single).await;
    assert_eq!(stack.ready::<Machine>(active(&newcomer)).await.spec.flavor, "large");
    assert!(unchanged(&before[0]).await && unchanged(&before[1]).await);

    stack.cli(&["pause", "a"]).await.ok();
    assert!(stack.cli(&["roll"]).await.failed().contains("paused"));
    assert!(unchanged(&before[1]).await);

    stack.cli(&["resume", "a"]).await.ok();
    stack.ready::<MachineGroup>(&before[0].status.group).await;
    stack.cli(&["roll"]).await.ok();
    for old in &before {
        stack.gone::<Machine>(active(old)).await;
    }
    assert!(unchanged(&newcomer).await);
    stack.assert_clean().await;
}
