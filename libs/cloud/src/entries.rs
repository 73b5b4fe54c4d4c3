//! The OpenStack clouds of a clouds.yaml, which follow the file as it changes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fairlead_proto::{Error, Result};

use crate::measured::Measured;
use crate::openstack::config::{self, Config, Configs};
use crate::{Cloud, HOST, OpenStack};

const RELOAD: Duration = Duration::from_secs(1);

struct Entry {
    config: Result<Config, String>,
    cloud: Result<Arc<dyn Cloud>>,
}

#[derive(Clone, Default)]
pub(crate) struct Entries(Arc<Mutex<BTreeMap<String, Entry>>>);

impl Entries {
    /// The file must be readable now. If it breaks later, its last good state stays in use.
    pub(crate) fn follow(file: PathBuf) -> anyhow::Result<Self> {
        let entries = Self::default();
        entries.take(config::load(&file)?);
        let followed = entries.clone();
        std::thread::spawn(move || {
            let mut broken = false;
            loop {
                std::thread::sleep(RELOAD);
                let loaded = config::load(&file).map(|configs| followed.take(configs));
                if let (Err(error), false) = (&loaded, broken) {
                    tracing::warn!("keeping the clouds as they were: {error:#}");
                }
                broken = loaded.is_err();
            }
        });
        Ok(entries)
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, Entry>> {
        self.0.lock().expect("nothing panics under the lock")
    }

    fn take(&self, mut configs: Configs) {
        configs.remove(HOST);
        let mut entries = self.lock();
        entries.retain(|name, entry| configs.get(name) == Some(&entry.config));
        for (name, config) in configs {
            entries.entry(name).or_insert_with_key(|name| Entry { cloud: connect(name, config.clone()), config });
        }
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.lock().keys().cloned().collect()
    }

    pub(crate) fn get(&self, name: &str) -> Option<Result<Arc<dyn Cloud>>> {
        self.lock().get(name).map(|entry| entry.cloud.clone())
    }
}

fn connect(name: &str, config: Result<Config, String>) -> Result<Arc<dyn Cloud>> {
    tracing::info!(cloud = name, "read its entry in clouds.yaml");
    match config.and_then(|config| OpenStack::new(config).map_err(|error| format!("{error:#}"))) {
        Ok(cloud) => Ok(Arc::new(Measured { name: name.to_owned(), cloud })),
        Err(problem) => Err(Error::blocked("BadCloudConfig", format!("cloud {name:?} in clouds.yaml: {problem}"))),
    }
}
