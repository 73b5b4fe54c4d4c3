//! Pausing a service: when an operator asks, and when its database turns out to be a restored one.

use std::time::Duration;

use fairlead_proto::Result;
use fairlead_proto::internal::{Mode, ModeSpec, NoticeRestoreRequest, NoticeRestoreResponse};
use fairlead_proto::v1::{DiagnoseResponse, Finding, SetPausedRequest, SetPausedResponse};
use fairlead_rpc::Caller;

use crate::job::{Job, Write};
use crate::{Store, Stored, Tx, View};

const NAME: &str = "mode";
/// Long enough for every agent to dial again.
const DOUBT: Duration = Duration::from_secs(4);

pub(crate) struct Modes;

impl Stored for Modes {
    type Kind = Mode;
}

impl View {
    pub fn mode(&self) -> ModeSpec {
        self.get::<Mode>("", NAME).map(|mode| mode.spec.clone()).unwrap_or_default()
    }

    /// While paused, no reconciler runs.
    pub fn is_paused(&self) -> bool {
        self.get::<Mode>("", NAME).is_some_and(|mode| mode.spec.paused)
    }

    /// A restored copy of Postgres's files looks like a restart, until an agent shows a later configuration.
    /// So after both Postgres and the service were down, reconcilers give the agents this long to speak.
    pub(crate) fn doubt(&self) -> Duration {
        fairlead_proto::age(self.mode().doubt_time).map_or(Duration::ZERO, |age| DOUBT.saturating_sub(age))
    }

    /// Whether the data is known to be out of date. Nothing may then be handed out, or sent to an agent.
    pub fn is_restored(&self) -> bool {
        self.get::<Mode>("", NAME).is_some_and(|mode| !mode.spec.restored.is_empty())
    }
}

impl Tx<'_> {
    /// Starts a new epoch, paused. It is later than the stored one, and than the one that a `witness` has seen.
    pub fn notice_restore(&mut self, evidence: &str, witness: u64) {
        tracing::warn!("pausing, because the database was restored: {evidence}");
        let mode = self.view().mode();
        let (epoch, restore_time) = (mode.epoch.max(witness) + 1, Some(fairlead_proto::now()));
        let restored = evidence.to_owned();
        self.put(Mode::new(NAME, ModeSpec { paused: true, restored, epoch, restore_time, ..mode }));
    }
}

/// The first write after each load: compares the database with the one that the data was last seen in.
pub(crate) fn settle(database: String, started: String, rewound: bool, seen: &View) -> Box<dyn Job> {
    let (epoch_seen, remembers) = (seen.mode().epoch, seen.revision() > 0);
    let write = move |tx: &mut Tx<'_>| {
        let known = tx.view().mode().database;
        if rewound {
            tx.notice_restore("it lacks writes that a running replica has seen", epoch_seen);
        } else if !known.is_empty() && known != database {
            tx.notice_restore("it is not the one that the data was written to", epoch_seen);
        }
        let mut mode = tx.view().mode();
        if !remembers && !known.is_empty() && mode.postgres_start != started {
            mode.doubt_time = Some(fairlead_proto::now());
        }
        tx.put(Mode::new(NAME, ModeSpec { database: database.clone(), postgres_start: started.clone(), ..mode }));
        Ok(())
    };
    Box::new(Write {
        keys: Vec::new(),
        fence: None,
        cause: Default::default(),
        write,
        result: None,
        caller: tokio::sync::oneshot::channel().0,
    })
}

pub(crate) async fn set_paused(store: Store, _: Caller, request: SetPausedRequest) -> Result<SetPausedResponse> {
    let write = move |tx: &mut Tx<'_>| {
        let mut mode = ModeSpec { paused: request.paused, ..tx.view().mode() };
        if !mode.paused {
            (mode.restored, mode.resume_time) = (String::new(), Some(fairlead_proto::now()));
        }
        tx.put(Mode::new(NAME, mode));
        Ok(SetPausedResponse {})
    };
    store.write(write).await
}

pub(crate) async fn notice_restore(
    store: Store,
    _: Caller,
    request: NoticeRestoreRequest,
) -> Result<NoticeRestoreResponse> {
    let write = move |tx: &mut Tx<'_>| {
        let times = [tx.view().mode().resume_time, request.restore_time];
        let [resumed, noticed] = times.map(|time| time.map(|it| (it.seconds, it.nanos)));
        if !tx.view().is_restored() && resumed <= noticed {
            tx.notice_restore(&request.evidence, 0);
        }
        Ok(NoticeRestoreResponse {})
    };
    store.write(write).await
}

impl Store {
    /// This service's answer to Diagnose: its own findings, and whether it is paused.
    pub fn diagnosis(&self, mut findings: Vec<Finding>) -> DiagnoseResponse {
        let (service, mode) = (self.service(), self.view().mode());
        if mode.paused {
            let problem = match mode.restored.as_str() {
                "" => "an operator paused it".to_owned(),
                evidence => format!("paused, because the database was restored: {evidence}"),
            };
            let remedy = "settle the other findings, then run `fairlead resume`".to_owned();
            findings.insert(0, Finding { subject: service.to_owned(), problem, remedy });
        }
        DiagnoseResponse { findings, services: vec![service.to_owned()] }
    }
}
