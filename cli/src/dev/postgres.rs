//! A private Postgres, from the system's binaries.

use std::fs;
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Context;
use fairlead_rpc::secrets::random_word;

use super::folder::{Folder, POSTGRES};

pub struct Postgres {
    programs: PathBuf,
    home: PathBuf,
}

/// The URL of the server at `listen`, with the password of the `old` one.
pub fn url(listen: SocketAddr, old: Option<&str>) -> String {
    let password = old.and_then(password).map_or_else(|| random_word(32), str::to_owned);
    format!("postgres://fairlead:{password}@{listen}/postgres")
}

fn password(url: &str) -> Option<&str> {
    Some(url.split_once('@')?.0.rsplit_once(':')?.1)
}

impl Postgres {
    /// Data stays with the version that made it. New data gets the newest.
    pub fn find(folder: &Folder) -> anyhow::Result<Self> {
        let home = folder.path().join(POSTGRES);
        let made_by = fs::read_to_string(home.join("data/PG_VERSION")).ok().and_then(|it| it.trim().parse().ok());
        let debian = Path::new("/usr/lib/postgresql");
        let installed = fs::read_dir(debian).into_iter().flatten().flatten();
        let mut versions: Vec<u32> = installed.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
        versions.sort_unstable();
        let path = std::env::var_os("PATH").unwrap_or_default();
        let packaged = made_by.into_iter().chain(versions.into_iter().rev()).map(|it| debian.join(format!("{it}/bin")));
        let programs = packaged.chain(std::env::split_paths(&path)).find(|it| it.join("initdb").exists());
        let missing = "Postgres's `initdb` is missing: run `sudo apt-get install postgresql`, or add it to PATH";
        Ok(Self { programs: programs.context(missing)?, home })
    }

    /// Postgres refuses to run as root. In a user namespace root becomes a user without any
    /// capability, who can still reach a folder that is closed to others.
    fn command(&self, program: &str) -> Command {
        let program = self.programs.join(program);
        let mut command = Command::new(&program);
        if rustix::process::geteuid().is_root() {
            command = Command::new("unshare");
            command.args(["--map-user=1", "--map-group=1"]).arg(program);
        }
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).current_dir(&self.home);
        command
    }

    /// The data folder appears only once it is whole.
    fn create(&self, url: &str) -> anyhow::Result<()> {
        let draft = self.home.join("draft");
        if draft.exists() {
            fs::remove_dir_all(&draft)?;
        }
        fs::create_dir_all(&self.home)?;
        let mut initdb = self.command("initdb");
        initdb.args(["--pgdata=draft", "--username=fairlead", "--auth=password", "--pwfile=/dev/stdin"]);
        initdb.args(["--locale=C", "--encoding=UTF8", "--no-sync"]);
        let mut initdb = initdb.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        // If it has failed already, its own words say more than a broken pipe.
        initdb.stdin.take().map(|mut input| writeln!(input, "{}", password(url).unwrap_or_default()));
        let output = initdb.wait_with_output()?;
        anyhow::ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(fs::rename(draft, self.home.join("data"))?)
    }

    /// The command that serves, for a stack whose Postgres does not run.
    pub fn server(&self, listen: SocketAddr, url: &str) -> anyhow::Result<Command> {
        if !self.home.join("data").exists() {
            self.create(url).context("cannot create the database")?;
        }
        // After a crash it would name a pid that may be another process's by now.
        fs::remove_file(self.status_file()).ok();
        let mut server = self.command("postgres");
        server.args(["-D", "data", "-h", &listen.ip().to_string(), "-p", &listen.port().to_string(), "-k", ""]);
        server.args(["--max_connections=250", "--dynamic_shared_memory_type=mmap"]);
        Ok(server)
    }

    /// It listens before it has recovered, so its port says too little.
    pub fn is_ready(&self) -> bool {
        fs::read_to_string(self.status_file()).is_ok_and(|text| text.lines().any(|line| line.trim() == "ready"))
    }

    fn status_file(&self) -> PathBuf {
        self.home.join("data/postmaster.pid")
    }
}
