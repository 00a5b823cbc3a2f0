//! `explain`: why a pod is where it is, or why a workload has the spread that it has.

mod pod;
mod workload;

use crate::{
    connect::Scope,
    output::Printer,
    reference::{self, Reference},
};

#[derive(clap::Args)]
pub struct Args {
    /// A pod as NAME or pod/NAME, or a workload as deploy/NAME, sts/NAME, cronjob/NAME and so on
    #[arg(value_parser = reference::parse)]
    object: Reference,
}

impl Args {
    pub async fn run(&self, scope: &Scope, printer: Printer) -> anyhow::Result<()> {
        let (client, namespace) = scope.connect(false).await?;
        match &self.object {
            Reference::Bare(name) | Reference::Pod(name) => {
                printer.print(&pod::explain(&client, &namespace, name).await?)
            }
            Reference::Workload(target) => {
                printer.print(&workload::explain(&client, &namespace, target).await?)
            }
            Reference::Spread(name) | Reference::Policy(name) => {
                anyhow::bail!("explain takes a pod or a workload; try kubectl spread status {name}")
            }
        }
    }
}
