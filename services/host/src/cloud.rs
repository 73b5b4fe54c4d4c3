//! Serves the calls. A write is decided, kept on disk, put in force, and only then answered.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use arc_swap::ArcSwap;
use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{
    AddRulesRequest, Done, ListObjectsRequest, Object, ObjectList, ObjectRef, RemoveRulesRequest, ServerState,
    host_service,
};
use fairlead_proto::v1::{DiagnoseRequest, DiagnoseResponse, Finding, system_service};
use fairlead_proto::{Error, Result};
use fairlead_rpc::{Caller, Router};

use crate::State;
use crate::disk::Disk;
use crate::filter::Filter;
use crate::model::{Draft, Record, World};
use crate::wiring::{self, Power, Report, Wiring};

/// How soon a machine that died is noticed.
const TICK: Duration = Duration::from_millis(100);

pub(crate) struct Cloud {
    state: State,
    rule_quota: Option<usize>,
    world: ArcSwap<World>,
    report: ArcSwap<Report>,
    /// Raised after each change of `world` or `report`.
    version: AtomicU64,
    // A lock each, so that a machine that boots holds up no change of rules. Whoever gets one does
    // the work of all who waited for it.
    disk: Mutex<Disk>,
    filter: Mutex<Filter>,
    wiring: Mutex<Wiring>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}

/// The write may have taken effect, and the cloud keeps trying.
fn unfinished(error: anyhow::Error) -> Error {
    Error::unavailable(format!("the host cloud could not finish: {error:#}"))
}

impl Cloud {
    /// Takes over whatever still runs, and builds the rest.
    pub(crate) fn open(state: State, gateway: String, rule_quota: Option<usize>) -> anyhow::Result<Arc<Self>> {
        let (disk, world) = Disk::open(&state)?;
        let wiring = Wiring::open(state.clone(), gateway)?;
        let cloud = Self {
            rule_quota,
            world: Arc::new(world).into(),
            report: ArcSwap::default(),
            version: (rand::random::<u64>() / 2 + 1).into(),
            disk: disk.into(),
            filter: Filter::new(state.fabric()).into(),
            wiring: wiring.into(),
            state,
        };
        cloud.filter()?;
        cloud.wire()?;
        Ok(Arc::new(cloud))
    }

    pub(crate) fn router(self: &Arc<Self>) -> Router {
        let mut router = Router::default();
        router.unary(host_service::LIST, self, Self::list);
        router.unary(host_service::GET, self, Self::get);
        router.unary(host_service::CREATE, self, Self::create);
        router.unary(host_service::UPDATE, self, Self::update);
        router.unary(host_service::DELETE, self, Self::delete);
        router.unary(host_service::ADD_RULES, self, Self::add_rules);
        router.unary(host_service::REMOVE_RULES, self, Self::remove_rules);
        router.unary(system_service::DIAGNOSE, self, Self::diagnose);
        router
    }

    /// Notices dead machines and retries what failed. Returns only if the fabric is lost, which a restart rebuilds.
    pub(crate) async fn tend(self: &Arc<Self>) -> anyhow::Error {
        let fabric = self.state.fabric().init();
        while fabric.as_ref().is_some_and(|init| !init.ends_within(Duration::ZERO)) {
            let mut pause = TICK;
            if let Err(error) = self.blocking(|cloud| cloud.wire().map_err(unfinished)).await {
                tracing::warn!("{error}");
                pause *= 20;
            }
            tokio::time::sleep(pause).await;
        }
        anyhow::anyhow!("the fabric's namespaces are gone")
    }

    /// The work goes on if the caller hangs up.
    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let cloud = self.clone();
        tokio::task::spawn_blocking(move || work(&cloud)).await.map_err(Error::internal)?
    }

    /// Gives the world whose filters are now in force.
    fn filter(&self) -> anyhow::Result<Arc<World>> {
        let mut filter = lock(&self.filter);
        let world = self.world.load_full();
        filter.follow(&world).map(|()| world)
    }

    /// A port's filter is in force before its link exists.
    fn wire(&self) -> anyhow::Result<()> {
        let mut wiring = lock(&self.wiring);
        let outcome = wiring.follow(&self.filter()?);
        if let Some(report) = wiring.news() {
            self.report.store(Arc::new(report));
            self.version.fetch_add(1, Ordering::SeqCst);
        }
        outcome
    }

    /// `decide` gives the id of the object to answer with.
    async fn write(
        self: Arc<Self>,
        caller: Caller,
        decide: impl FnOnce(&mut Draft) -> Result<String> + Send + 'static,
    ) -> Result<Option<Object>> {
        self.blocking(move |cloud| {
            let disk = lock(&cloud.disk);
            let mut draft = Draft::new(World::clone(&cloud.world.load()), caller.one_project()?, cloud.rule_quota);
            let id = decide(&mut draft)?;
            let world = Arc::new(draft.world);
            if !draft.changes.is_empty() {
                disk.write(&draft.changes).map_err(unfinished)?;
                cloud.world.store(world.clone());
                cloud.version.fetch_add(1, Ordering::SeqCst);
            }
            drop(disk);
            if draft.rewires { cloud.wire() } else { cloud.filter().map(drop) }.map_err(unfinished)?;
            Ok(world.records().find(|record| record.object.id == id).map(|record| cloud.show(&world, record)))
        })
        .await
    }

    fn show(&self, world: &World, record: &Record) -> Object {
        let mut object = world.show(record);
        if let Some(Body::Server(server)) = &mut object.body {
            match self.report.load().power.get(&object.id) {
                None => server.set_state(ServerState::Building),
                Some(Power::On) => server.set_state(ServerState::Running),
                Some(Power::Off) => server.set_state(ServerState::Stopped),
                Some(Power::Failed(fault)) => {
                    server.set_state(ServerState::Failed);
                    server.fault.clone_from(fault);
                }
            }
        }
        object
    }

    async fn list(self: Arc<Self>, caller: Caller, request: ListObjectsRequest) -> Result<ObjectList> {
        let version = self.version.load(Ordering::SeqCst);
        let world = self.world.load();
        let records = world.of_type(request.r#type())?;
        if version == request.known_version {
            return Ok(ObjectList { objects: Vec::new(), version });
        }
        let visible = records.filter(|record| caller.project.is_empty() || record.object.project == caller.project);
        Ok(ObjectList { objects: visible.map(|record| self.show(&world, record)).collect(), version })
    }

    async fn get(self: Arc<Self>, caller: Caller, request: ObjectRef) -> Result<Object> {
        let world = self.world.load();
        Ok(self.show(&world, world.find(caller.one_project()?, request.r#type(), &request.id)?))
    }

    async fn create(self: Arc<Self>, caller: Caller, mut object: Object) -> Result<Object> {
        if let Some(Body::Network(network)) = &mut object.body {
            wiring::fit_host_bridge(network)?;
        }
        written(self.write(caller, |draft| draft.create(object)).await?)
    }

    async fn update(self: Arc<Self>, caller: Caller, object: Object) -> Result<Object> {
        written(self.write(caller, |draft| draft.update(object)).await?)
    }

    async fn delete(self: Arc<Self>, caller: Caller, request: ObjectRef) -> Result<Done> {
        self.write(caller, move |draft| draft.delete(request.r#type(), &request.id).map(|()| request.id)).await?;
        Ok(Done {})
    }

    async fn add_rules(self: Arc<Self>, caller: Caller, request: AddRulesRequest) -> Result<Object> {
        let AddRulesRequest { group_id, rules } = request;
        written(self.write(caller, |draft| draft.add_rules(&group_id, rules).map(|()| group_id)).await?)
    }

    async fn remove_rules(self: Arc<Self>, caller: Caller, request: RemoveRulesRequest) -> Result<Object> {
        let RemoveRulesRequest { group_id, rule_ids } = request;
        written(self.write(caller, move |draft| draft.remove_rules(&group_id, &rule_ids).map(|()| group_id)).await?)
    }

    async fn diagnose(self: Arc<Self>, _: Caller, _: DiagnoseRequest) -> Result<DiagnoseResponse> {
        let problems = self.report.load().problems.clone();
        let remedy = "the host service keeps trying: see its log";
        let finding = |problem| Finding { subject: "host".into(), problem, remedy: remedy.into() };
        Ok(DiagnoseResponse { findings: problems.into_iter().map(finding).collect(), services: vec!["host".into()] })
    }
}

fn written(object: Option<Object>) -> Result<Object> {
    object.ok_or_else(|| Error::internal("the object that was written is missing"))
}
