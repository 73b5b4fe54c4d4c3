//! The control plane's side of AgentService.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use async_stream::try_stream;
use fairlead_cloud::HOST;
use fairlead_proto::balancing::PRIVATE_LINK;
use fairlead_proto::internal::Member;
use fairlead_proto::v1::{
    AgentConfig, AgentReport, AgentSetup, ConfigureRequest, Machine, MachineGroup, PortStatus, RenewRequest,
    RenewResponse, ReportResponse, agent_service,
};
use fairlead_proto::{DESCRIPTORS, Error, Kind, Result, fields, manifest};
use fairlead_rpc::secrets::SERVICE_NAME;
use fairlead_rpc::telemetry::trace::Cause;
use fairlead_rpc::{Caller, Replies, Router};
use fairlead_store::{Key, Store, View};
use prost::Message;
use prost_reflect::DynamicMessage;
use tokio::sync::watch;

use super::credential::{self, Credential, Signer};
use super::topology::{self, Crew};
use super::{config, obstacle, spec};
use crate::context::Context;

const MAX_PROBLEMS: usize = 100;
const MAX_PEERS: usize = 32;

#[derive(Clone)]
struct Agents {
    store: Store,
    signer: Signer,
    /// Rung when a group's configuration may have changed, so that a change costs only its own group's streams.
    bells: Arc<Mutex<HashMap<Key, watch::Sender<Cause>>>>,
}

pub fn start(store: &Store, signer: Signer, router: &mut Router) {
    let agents = Agents { store: store.clone(), signer, bells: Arc::default() };
    router.unary(agent_service::RENEW, &agents, renew);
    router.streaming(agent_service::CONFIGURE, &agents, configure);
    router.unary(agent_service::REPORT, &agents, report);
    tokio::spawn(agents.ring());
}

pub fn gateway<'a>(context: &'a Context, cloud: &str) -> Result<&'a str> {
    let unset =
        || Error::blocked("Unconfigured", "start lbm with --agent-gateway, so that machines can reach the gateway");
    if cloud == HOST { Ok(PRIVATE_LINK) } else { context.args.agent_gateway.as_deref().ok_or_else(unset) }
}

/// What a group's machine boots with, and None for any other. It holds a token, so it is in no spec.
pub async fn user_data(context: &Context, machine: &Machine, ports: &[PortStatus]) -> Result<Option<String>> {
    let Some(group) = topology::group_of_owner(&machine.metadata.owner) else { return Ok(None) };
    let (view, secrets) = (context.store.view(), &context.args.serve.secrets);
    let unknown = || obstacle::pending("its group");
    let crew = Crew::find(&view, machine.project(), group).ok_or_else(unknown)?;
    let member = view.find::<Member>(machine.project(), machine.name()).ok_or_else(unknown)?;
    let setup = AgentSetup {
        gateway: gateway(context, &machine.spec.cloud)?.to_owned(),
        server_name: SERVICE_NAME.to_owned(),
        ca: secrets.ca_pem().map_err(Error::internal)?,
        enrolment_token: Signer::of(secrets).map_err(Error::internal)?.enrolment_token(member),
        interfaces: config::interfaces(&crew, &machine.spec, ports).ok_or_else(unknown)?,
    };
    let descriptor = DESCRIPTORS.get_message_by_name("fairlead.v1.AgentSetup").expect("agent.proto has it");
    let setup = DynamicMessage::decode(descriptor, &setup.encode_to_vec()[..]).map_err(Error::internal)?;
    Ok(Some(manifest::write_message(&setup).to_string()))
}

impl Agents {
    fn bells(&self) -> std::sync::MutexGuard<'_, HashMap<Key, watch::Sender<Cause>>> {
        self.bells.lock().expect("ringing does not panic")
    }

    async fn ring(self) {
        let mut commits = self.store.subscribe();
        loop {
            let commit = commits.recv().await.ok().filter(|commit| !commit.concerns_everything());
            let mut bells = self.bells();
            let Some(commit) = commit else {
                bells.retain(|_, bell| bell.send(Cause::default()).is_ok());
                continue;
            };
            for change in &commit.changes {
                for group in topology::groups_changed(change, &commit.view) {
                    // It keeps the cause for an agent that has yet to boot.
                    let bell = bells.entry(group.clone()).or_default();
                    // An agent's own calls change its Member, each in a trace of its own.
                    let own = change.key.kind() == Member::KIND;
                    let new = if own { Cause::default() } else { change.cause.clone() };
                    bell.send_modify(|cause| *cause = spec::or(new, cause.clone()));
                    if commit.view.record(&group).is_none() {
                        bells.remove(&group);
                    }
                }
            }
        }
    }

    /// The caller's group.
    async fn authenticate(&self, credential: &Credential) -> Result<String> {
        let group = |view: &View| credential.member(view).map(|member| member.spec.group.clone());
        let view = self.store.view();
        match group(&view) {
            Some(group) => Ok(group),
            None if view.find::<Member>(&credential.project, &credential.machine).is_none() => {
                Err(credential::refusal())
            }
            // It may have renewed through another replica a moment ago.
            None => group(&self.store.latest_view().await?).ok_or_else(credential::refusal),
        }
    }

    /// An agent that runs a generation from the future proves that the database has lost writes.
    async fn check_for_restore(&self, request: &ConfigureRequest) -> Result<()> {
        let running = request.generation;
        let is_ahead = move |view: &View| running > config::generation(view, view.revision());
        if !is_ahead(&self.store.view()) || !self.signer.has_sealed(running, &request.seal) {
            return Ok(());
        }
        let write = self.store.write(move |tx| {
            if is_ahead(tx.view()) {
                tx.notice_restore("an agent runs a later configuration than it holds", config::epoch_of(running));
            }
            Ok(())
        });
        write.await
    }
}

async fn renew(agents: Agents, caller: Caller, request: RenewRequest) -> Result<RenewResponse> {
    let credential = Credential::of(&caller)?;
    if !(32..=256).contains(&request.secret.len()) || !request.secret.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(Error::invalid("secret", "must be 32 to 256 letters and digits"));
    }
    let (hash, signer) = (credential::hash(&request.secret), agents.signer.clone());
    let write = agents.store.write(move |tx| {
        let Credential { project, machine, .. } = &credential;
        let member = tx.view().find::<Member>(project, machine).ok_or_else(credential::refusal)?;
        // Knowing the new secret is proof too: that is the repeat of a call whose reply was lost.
        let repeated = member.status.secret_hash == hash;
        if !(repeated || credential.member(tx.view()).is_some() || signer.enrols(member, &credential)) {
            return Err(credential::refusal());
        }
        tx.update(project, machine, |member: &mut Member| member.status.secret_hash.clone_from(&hash));
        Ok(RenewResponse {})
    });
    write.await
}

async fn configure(agents: Agents, caller: Caller, request: ConfigureRequest) -> Result<Replies<AgentConfig>> {
    let credential = Credential::of(&caller)?;
    agents.check_for_restore(&request).await?;
    let group = agents.authenticate(&credential).await?;
    let key = Key::new::<MachineGroup>(&credential.project, &group);
    let mut bell = agents.bells().entry(key).or_default().subscribe();

    Ok(Box::pin(try_stream! {
        let mut sent = None;
        loop {
            let view = agents.store.view();
            let member = credential.member(&view).ok_or_else(credential::refusal)?;
            let crew = Crew::find(&view, &credential.project, &group).ok_or_else(credential::refusal)?;
            let seat = crew.seats.iter().find(|seat| std::ptr::eq(seat.member, member));
            let wanted = seat.and_then(|seat| config::for_machine(&crew, *seat));
            let (generation, summons) = (config::generation(&view, view.revision()), config::summons(&crew));
            drop(view);
            if let Some(config) = wanted {
                let fingerprint = config::fingerprint(&config);
                if sent.is_none_or(|(last, at)| last != fingerprint || at < summons) {
                    sent = Some((fingerprint, generation));
                    let (seal, traceparent) = (agents.signer.seal(generation), bell.borrow().as_str().to_owned());
                    yield AgentConfig { generation, seal, traceparent, ..config };
                }
            }
            bell.changed().await.map_err(Error::unavailable)?;
        }
    }))
}

async fn report(agents: Agents, caller: Caller, report: AgentReport) -> Result<ReportResponse> {
    let credential = Credential::of(&caller)?;
    agents.authenticate(&credential).await?;
    fields::at_most("problems", report.problems.len(), MAX_PROBLEMS)?;
    fields::at_most("silentPeers", report.silent_peers.len(), MAX_PEERS)?;
    // An agent that has no configuration yet is still a newcomer.
    if report.generation == 0 {
        return Ok(ReportResponse {});
    }
    let write = agents.store.write(move |tx| {
        tx.update(&credential.project, &credential.machine, |member: &mut Member| {
            member.status.report = Some(report.clone())
        });
        Ok(ReportResponse {})
    });
    write.await
}
