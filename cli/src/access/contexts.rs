//! `fairlead context`: saved installations, in one file that only its owner can read.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{env, fs, io};

use anyhow::{Context, bail, ensure};
use fairlead_proto::fields;
use fairlead_rpc::secrets::write_private;
use serde::{Deserialize, Serialize};

use crate::connection::{Connection, Endpoint};
use crate::output;

/// Always there, and always the running dev stack.
pub const DEV: &str = "dev";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Save a context, or change what is given of one. --project sets its project
    Set {
        name: String,
        /// The gateway, as host:port
        #[arg(long)]
        address: Option<String>,
        /// The certificate of the installation's CA
        #[arg(long, value_name = "FILE")]
        ca: Option<PathBuf>,
        /// The file that holds the token, or - for standard input
        #[arg(long, value_name = "FILE")]
        token_file: Option<PathBuf>,
    },
    /// Make a context the current one. `dev` is the running dev stack
    Use { name: String },
    /// Forget a context. Its token stays valid
    Delete { name: String },
    /// List the contexts
    List,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Contexts {
    pub current: Option<String>,
    contexts: BTreeMap<String, Saved>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Saved {
    address: String,
    ca: PathBuf,
    token: String,
    project: Option<String>,
}

fn file() -> Option<PathBuf> {
    let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let folder = || set("XDG_CONFIG_HOME").or_else(|| Some(set("HOME")?.join(".config")));
    set("FAIRLEAD_CONFIG").or_else(|| Some(folder()?.join("fairlead/contexts.json")))
}

impl Contexts {
    pub fn load() -> anyhow::Result<Self> {
        let Some(file) = file() else { return Ok(Self::default()) };
        let read = match fs::read(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            text => text.and_then(|text| Ok(serde_json::from_slice(&text)?)),
        };
        read.with_context(|| format!("cannot read {}", file.display()))
    }

    fn save(&self) -> anyhow::Result<()> {
        let file = file().context("set HOME or FAIRLEAD_CONFIG")?;
        file.parent().map(fs::create_dir_all).transpose().with_context(|| format!("cannot make {}", file.display()))?;
        write_private(&file, serde_json::to_string_pretty(self)?)
    }

    /// With the context's project.
    pub fn endpoint(&self, name: &str) -> anyhow::Result<(Endpoint, Option<String>)> {
        let Saved { address, ca, token, project } = self.saved(name)?.clone();
        Ok((Endpoint { address, ca, token }, project))
    }

    fn saved(&self, name: &str) -> anyhow::Result<&Saved> {
        self.contexts.get(name).with_context(|| format!("there is no context {name:?}: see `fairlead context list`"))
    }

    fn table(&self) -> String {
        let row = |name: &str, address: &str, project: &str| {
            let mark = if self.current.as_deref().unwrap_or(DEV) == name { "*" } else { "" };
            [mark, name, address, project].map(str::to_owned).to_vec()
        };
        let mut rows = vec![["CURRENT", "NAME", "ADDRESS", "PROJECT"].map(str::to_owned).to_vec()];
        rows.push(row(DEV, "(the dev stack)", ""));
        rows.extend(self.contexts.iter().map(|(name, it)| row(name, &it.address, it.project.as_deref().unwrap_or(""))));
        output::table(&rows)
    }
}

fn read_token(file: PathBuf) -> anyhow::Result<String> {
    let text = if file.as_os_str() == "-" { io::read_to_string(io::stdin()) } else { fs::read_to_string(&file) };
    let token = text.with_context(|| format!("cannot read {}", file.display()))?.trim().to_owned();
    ensure!(!token.is_empty() && token.bytes().all(|it| it.is_ascii_graphic()), "{} holds no token", file.display());
    Ok(token)
}

impl Command {
    pub fn run(self, connection: &Connection) -> anyhow::Result<()> {
        let mut all = Contexts::load()?;
        match self {
            Self::Set { name, address, ca, token_file } => {
                fields::name("NAME", &name)?;
                ensure!(name != DEV, "the context {DEV:?} is the dev stack: choose another name");
                let ca = ca.map(|ca| ca.canonicalize().with_context(|| format!("cannot read {}", ca.display())));
                let old = all.contexts.remove(&name);
                let (Some(address), Some(ca), Some(token)) = (
                    address.or(old.as_ref().map(|old| old.address.clone())),
                    ca.transpose()?.or(old.as_ref().map(|old| old.ca.clone())),
                    token_file.map(read_token).transpose()?.or(old.as_ref().map(|old| old.token.clone())),
                ) else {
                    bail!("a new context needs --address, --ca and --token-file");
                };
                let project = connection.project.clone().or(old.and_then(|old| old.project));
                all.contexts.insert(name, Saved { address, ca, token, project: project.filter(|it| !it.is_empty()) });
            }
            Self::Use { name } if name == DEV => all.current = None,
            Self::Use { name } => {
                all.saved(&name)?;
                if let Some(variable) = Connection::overriding_variable() {
                    output::warn(format_args!(
                        "{variable} is set, and wins over the current context until you unset it."
                    ));
                }
                all.current = Some(name);
            }
            Self::Delete { name } => {
                all.saved(&name)?;
                all.contexts.remove(&name);
                all.current.take_if(|current| *current == name);
            }
            Self::List => return Ok(output::print(all.table())?),
        }
        all.save()
    }
}
