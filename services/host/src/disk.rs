//! Keeps the objects across restarts, one file each.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::Context;
use fairlead_rpc::secrets::write_private;
use prost::Message;

use crate::State;
use crate::model::{Change, Record, World};

pub(crate) struct Disk {
    path: PathBuf,
    /// Locked, since two services would undo each other's work.
    folder: File,
}

impl Disk {
    pub(crate) fn open(state: &State) -> anyhow::Result<(Self, World)> {
        let path = state.objects();
        let folder = DirBuilder::new().recursive(true).mode(0o700).create(&path).and_then(|()| File::open(&path));
        let folder = folder.with_context(|| format!("cannot use the folder {}", path.display()))?;
        folder.try_lock().with_context(|| format!("another host service uses {}", path.display()))?;

        let mut world = World::default();
        for entry in fs::read_dir(&path)? {
            let file = entry?.path();
            // One with an extension is a draft that a crash left.
            if file.extension().is_none() {
                let mut load = || anyhow::Ok(world.load(Record::decode(&*fs::read(&file)?)?)?);
                load().with_context(|| format!("cannot read {}", file.display()))?;
            }
        }
        Ok((Self { path, folder }, world))
    }

    /// Writes in order. Whoever makes changes orders them so that each leaves a valid world.
    pub(crate) fn write(&self, changes: &[Change]) -> anyhow::Result<()> {
        for change in changes {
            match change {
                Change::Put(record) => write_private(&self.path.join(&record.object.id), record.encode_to_vec())?,
                Change::Remove(id) => match fs::remove_file(self.path.join(id)) {
                    Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                    outcome => outcome?,
                },
            }
            self.folder.sync_all()?;
        }
        Ok(())
    }
}
