//! An agent's token and credential.

use fairlead_proto::v1::{AgentReport, ConfigureRequest, MachineGroup, RenewRequest, agent_service};
use fairlead_proto::{Code, Kind};
use futures::StreamExt;

use super::*;

#[tokio::test]
async fn an_enrolment_token_works_once_and_a_credential_only_for_its_own_machine() {
    let stack = Stack::start().await;
    scene(&stack).await;
    let web = serve(&stack, "web", &web(&[WEB_1])).await;
    let [own, other] = machines_of(&web)[..] else { panic!("two machines by default") };
    let machine = stack.machine(own);
    let setup = std::fs::read(format!("/proc/{}/root/run/machine/user-data", machine.pid())).unwrap();
    let setup: serde_json::Value = serde_json::from_slice(&setup).unwrap();
    let token = setup["enrolmentToken"].as_str().unwrap();
    assert!(!stack.cli(&["get", "machines", "-o", "json"]).await.ok().contains(token));

    let renew = async |credential: &str, secret: &str| {
        let request = RenewRequest { secret: secret.repeat(32) };
        stack.client.with_token(credential).unwrap().call(agent_service::RENEW, &request).await.map_err(|it| it.code)
    };
    let configure = async |credential: &str, generation| {
        let client = stack.client.with_token(credential).unwrap();
        let request = ConfigureRequest { generation, seal: "made up".into() };
        let mut configs = client.stream(agent_service::CONFIGURE, &request).await.map_err(|it| it.code)?;
        Ok(configs.next().await.unwrap().unwrap().machine)
    };
    assert_eq!(renew(token, "a").await, Err(Code::Unauthenticated));
    assert_eq!(configure(token, 0).await, Err(Code::Unauthenticated));

    let first = stored_credential(&machine);
    assert_eq!(configure(&first, 0).await.as_deref(), Ok(own));
    assert_eq!(configure(&first.replace(own, other), 0).await, Err(Code::Unauthenticated));
    let forger = stack.client.with_token(&first.replace(own, other)).unwrap();
    let report = AgentReport { generation: 1, ..AgentReport::default() };
    assert_eq!(forger.call(agent_service::REPORT, &report).await.unwrap_err().code, Code::Unauthenticated);
    assert!(stack.client.with_token(&first).unwrap().list::<LoadBalancer>("").await.is_err());
    // A generation that it was never sent is no proof of a restored database.
    assert_eq!(configure(&first, i64::MAX).await.as_deref(), Ok(own));

    // The second call is the repeat after a lost reply.
    assert!(renew(&first, "b").await.is_ok() && renew(&first, "b").await.is_ok());
    assert_eq!(renew(&first, "c").await, Err(Code::Unauthenticated));
    assert_eq!(configure(&first, 0).await, Err(Code::Unauthenticated));
    assert_eq!(configure(&format!("fla_dev_{own}_{}", "b".repeat(32)), 0).await.as_deref(), Ok(own));

    // Nor can a user take a group's machine or firewall.
    for kind in ["machine", "firewall"] {
        let name = if kind == "machine" { own } else { &web.status.group };
        assert!(stack.cli(&["delete", kind, name, "--force"]).await.failed().contains("belongs to"));
    }
    assert!(stack.ready::<MachineGroup>(&web.status.group).await.is_ready());
    stack.assert_clean().await;
}

fn stored_credential(machine: &HostMachine) -> String {
    std::fs::read_to_string(machine.disk().join("credential")).unwrap().trim().to_owned()
}
