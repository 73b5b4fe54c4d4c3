//! docker-compose.yml, with the lines that docs/install.md gives.

use fairlead_tests::{Finally, Ports, eventually, quickstart, repository, run};
use serde_json::Value;
use tokio::process::Command;

use super::{Explain, IMAGE, build_images};

#[tokio::test]
#[ignore = "needs Docker"]
async fn compose_runs_the_quickstart_and_has_everything_again_after_down_and_up() {
    build_images().await;
    let ports = Ports::claim();
    let command = |words: &[&str]| {
        let mut command = Command::new(repository("tests/labs/compose"));
        command.arg(format!("--project-name=fairlead-lab-{}", ports.first)).args(words).current_dir(repository(""));
        command.env("FAIRLEAD_IMAGE", IMAGE).env("POSTGRES_IMAGE", "fairlead-lab/postgres:lab");
        command.env("FAIRLEAD_PORT", ports.first.to_string());
        command
    };
    let _down = Finally::run(command(&["down", "--volumes", "--timeout=1"]).as_std());
    let _logs = Explain(command(&["logs", "--tail=10"]));
    let compose = async |words: &[&str]| run(&mut command(words), "").await;
    let fairlead = async |words: &[&str]| compose(&[&["exec", "-T", "host", "fairlead"], words].concat()).await;
    let machines = async || {
        let list: Value = serde_json::from_str(&fairlead(&["get", "machines", "-o", "json"]).await.ok()).unwrap();
        let machines = list["items"].as_array().unwrap().iter();
        machines
            .map(|it| [&it["metadata"]["uid"], &it["status"]["id"], &it["status"]["ports"]].map(Value::clone))
            .collect()
    };

    compose(&["up", "--detach", "--wait"]).await.ok();
    let address = quickstart::pass("examples/quickstart.yaml", &fairlead).await;
    fairlead(&["apply", "-f", "examples/quickstart.yaml", "--wait"]).await.ok();
    eventually("doctor finds nothing", async || fairlead(&["doctor"]).await.result()).await;
    let before: Vec<_> = machines().await;

    let ids = compose(&["ps", "--all", "--quiet"]).await.ok();
    let containers = run(Command::new("docker").arg("inspect").args(ids.split_whitespace()), "").await.ok();
    for container in serde_json::from_str::<Vec<Value>>(&containers).unwrap() {
        let (service, host) = (&container["Config"]["Labels"]["com.docker.compose.service"], &container["HostConfig"]);
        assert_eq!((&host["Privileged"], host["CapAdd"].is_null()), (&Value::Bool(false), service != "host"));
        let published = host["PortBindings"].as_object().into_iter().flatten().map(|(_, it)| it[0]["HostIp"].clone());
        assert_eq!(published.collect::<Vec<_>>(), Vec::from_iter((service == "gateway").then_some("127.0.0.1")));
    }

    compose(&["down"]).await.ok();
    compose(&["up", "--detach", "--wait"]).await.ok();
    let curl = ["dev", "exec", "client", "--", "curl", "-sS", "--max-time", "2", &address];
    eventually("the balancer is back", async || fairlead(&curl).await.result()).await;
    quickstart::both_answer(&address, &fairlead).await;
    assert_eq!(machines().await, before);
    eventually("doctor finds nothing", async || fairlead(&["doctor"]).await.result()).await;
}
