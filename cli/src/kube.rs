//! Commands around the Kubernetes shim.

use std::process::ExitCode;

use fairlead_kube::ServiceArgs;
use fairlead_proto::Kind;
use fairlead_proto::v1::{DeleteRequest, LoadBalancer};
use fairlead_rpc::Client;

use crate::connection::Connection;
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the CustomResourceDefinitions, for `kubectl apply -f -`
    Crds,
    /// Move a Kubernetes cluster in, or clean up after one
    #[command(subcommand)]
    Kube(KubeCommand),
}

#[derive(clap::Subcommand)]
pub enum KubeCommand {
    /// Say what adopting every Service in KUBECONFIG's cluster would do, given the shim's flags. Changes nothing
    Plan(Box<ServiceArgs>),
    /// Delete all that a destroyed cluster left behind. Its floating IPs stay in the cloud
    Forget(Forget),
}

#[derive(clap::Args)]
pub struct Forget {
    cluster_id: String,
    /// Only list it
    #[arg(long)]
    dry_run: bool,
    /// Also delete the floating IPs that Fairlead made
    #[arg(long)]
    release_floating_ips: bool,
}

impl Command {
    pub async fn run(self, connection: &Connection) -> anyhow::Result<ExitCode> {
        match self {
            Self::Crds => {
                for crd in fairlead_kube::crds() {
                    output::print(format_args!("---\n{}", output::yaml(&crd)?))?;
                }
            }
            Self::Kube(KubeCommand::Plan(args)) => plan(&args).await?,
            Self::Kube(KubeCommand::Forget(args)) => forget(&args, &connection.client()?).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn plan(args: &ServiceArgs) -> anyhow::Result<()> {
    let survey = fairlead_kube::survey(args).await?;
    let mut rows = vec![["SERVICE", "ADDRESSES", "IF ADOPTED", "CANNOT BE HONOURED"].map(String::from).to_vec()];
    for service in survey.services {
        let mut problems = service.problems.into_iter();
        let first = problems.next().unwrap_or_default();
        rows.push(vec![service.name, service.addresses.join(","), service.outcome.to_owned(), first]);
        rows.extend(problems.map(|problem| vec![String::new(), String::new(), String::new(), problem]));
    }
    let quota: Vec<_> = survey.quota.iter().map(|(what, count)| format!("{count} {what}")).collect();
    Ok(output::print(format_args!("{}\n\nQuota needed: {}", output::table(&rows), quota.join(", ")))?)
}

async fn forget(args: &Forget, client: &Client) -> anyhow::Result<()> {
    let leftovers = fairlead_kube::leftovers(client, &args.cluster_id).await?;
    if leftovers.is_empty() {
        output::warn(format_args!("Cluster {} has left nothing.", args.cluster_id));
    }
    for (kind, resource) in leftovers {
        let title = crate::resources::title(kind, &resource.metadata.name);
        if args.dry_run {
            output::print(format_args!("{title} deleted (dry run)"))?;
            continue;
        }
        if kind.name() == LoadBalancer::KIND
            && !args.release_floating_ips
            && let Some(address) = fairlead_kube::keep_floating_ip(client, &resource.typed()?).await?
        {
            output::print(format_args!("{title} leaves its floating IP {address} in the cloud"))?;
        }
        let request =
            DeleteRequest { name: resource.metadata.name, uid: resource.metadata.uid, ..DeleteRequest::default() };
        let gone = match client.call(kind.delete(), &request).await {
            Err(error) if error.code == fairlead_proto::Code::NotFound => true,
            reply => reply?.gone,
        };
        output::print(format_args!("{title} {}", if gone { "deleted" } else { "is being deleted" }))?;
    }
    Ok(())
}
