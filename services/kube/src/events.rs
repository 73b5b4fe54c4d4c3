//! Kubernetes events. They are written in the background, and an object is not told the same thing twice in a row.

use std::collections::HashMap;
use std::fmt::Display;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::cluster::{Api, Cluster, Meta};

const EVENTS: Api = Api { version: "v1", kind: "Event", plural: "events" };
/// Kubernetes forgets an event after an hour, so a lasting trouble is told again before that.
const REPEAT: Duration = Duration::from_secs(30 * 60);
const BACKLOG: usize = 4096;
const MAX_MESSAGE: usize = 1024;

pub struct Events {
    sender: mpsc::Sender<Value>,
    /// By the hash of uid and reason: the hash of the last message, and its time.
    told: Mutex<HashMap<u64, (u64, Instant)>>,
}

impl Events {
    pub fn start(cluster: &Cluster) -> Self {
        let ((sender, mut events), cluster) = (mpsc::channel::<Value>(BACKLOG), cluster.clone());
        tokio::spawn(async move {
            while let Some(event) = events.recv().await {
                let namespace = event["involvedObject"]["namespace"].as_str().filter(|it| !it.is_empty());
                if let Err(error) = cluster.create(&EVENTS, namespace.unwrap_or("default"), &event).await {
                    tracing::debug!(%error, "cannot write an event");
                }
            }
        });
        Self { sender, told: Mutex::default() }
    }

    pub fn normal(&self, api: &Api, object: &Meta, reason: &str, message: impl Display) {
        self.tell(api, object, "Normal", reason, message.to_string());
    }

    pub fn warning(&self, api: &Api, object: &Meta, reason: &str, message: impl Display) {
        self.tell(api, object, "Warning", reason, message.to_string());
    }

    fn tell(&self, api: &Api, object: &Meta, severity: &str, reason: &str, mut message: String) {
        let hash = |texts: [&str; 2]| BuildHasherDefault::<DefaultHasher>::default().hash_one(texts);
        let (topic, news) = (hash([&object.uid, reason]), hash([&message, &object.generation.to_string()]));
        let mut told = self.told.lock().expect("editing a map does not panic");
        if told.get(&topic).is_some_and(|(last, time)| *last == news && time.elapsed() < REPEAT) {
            return;
        }
        if told.len() == told.capacity() {
            told.retain(|_, (_, time)| time.elapsed() < REPEAT);
        }
        message.truncate(message.floor_char_boundary(MAX_MESSAGE));
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let event = json!({
            "metadata": {"generateName": format!("{}-", api.kind.to_lowercase())},
            "involvedObject": {
                "apiVersion": api.version, "kind": api.kind,
                "namespace": object.namespace, "name": object.name, "uid": object.uid,
            },
            "type": severity, "reason": reason, "message": message,
            "source": {"component": "fairlead"}, "firstTimestamp": now, "lastTimestamp": now, "count": 1,
        });
        if self.sender.try_send(event).is_ok() {
            told.insert(topic, (news, Instant::now()));
        }
    }
}
