//! `fairlead project`. Limits and labels are set with a manifest.

use fairlead_proto::v1::{Project, ProjectSpec};

use crate::connection::Connection;
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a project
    Create {
        name: String,
        /// A cloud that it may use. The first is its default
        #[arg(long = "cloud", value_name = "CLOUD")]
        clouds: Vec<String>,
    },
    /// Delete an empty project, and its tokens
    Delete { name: String },
    /// List the projects
    List,
}

impl Command {
    pub async fn run(self, connection: &Connection) -> anyhow::Result<()> {
        match self {
            Self::Create { name, clouds } => {
                let client = connection.client()?;
                let exists = client.get::<Project>(&name).await?.is_some();
                anyhow::ensure!(!exists, "project {name:?} exists: change it with `fairlead apply`");
                client.apply(Project::new(&name, ProjectSpec { clouds, ..ProjectSpec::default() })).await?;
                Ok(output::print(format_args!("project/{name} created"))?)
            }
            Self::Delete { name } => super::general(&["delete", "--wait", "--", "project", &name], connection).await,
            Self::List => super::general(&["get", "projects"], connection).await,
        }
    }
}
