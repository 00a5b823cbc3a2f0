//! `report`: the pods and requests in each subset, what they save, and what holds the rest back. It only
//! reads.

mod read;
mod summary;
mod text;

use anyhow::bail;
use spread_core::report::{Price, Prices};

use self::summary::Report;
use crate::{connect::Scope, files::Files, output::Printer};

#[derive(clap::Args)]
#[command(mut_arg("filenames", |files| {
    files.required(false).help("Report as if these policies or spreads were applied. Needs nothing installed")
}))]
pub struct Args {
    /// Add up every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,

    /// Also show the figures of each namespace
    #[arg(long, value_name = "GROUP")]
    by: Option<Group>,

    /// A subset's price, where 1 is the full price, as in spot=0.35. May be repeated
    #[arg(long = "price", value_name = "SUBSET=PRICE", value_delimiter = ',')]
    prices: Vec<Price>,

    #[command(flatten)]
    files: Files,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Group {
    Namespace,
}

impl Args {
    pub async fn run(&self, scope: &Scope, printer: Printer) -> anyhow::Result<()> {
        let (client, current) = scope.connect(false).await?;
        let mut files = None;
        if !self.files.is_empty() {
            files = Some(self.files.read_to_apply(&client, &current).await?);
        }
        let namespace = if self.all_namespaces { "" } else { &current };
        let prices = Prices::from_iter(self.prices.iter().cloned());
        let workloads = read::workloads(&client, namespace, files.as_ref(), &prices).await?;
        let report = Report::new(&workloads, prices, self.by.is_some());

        let subsets = &report.all.figures.subsets;
        if !subsets.is_empty()
            && let Some(unknown) = report.prices.0.keys().find(|name| !subsets.contains_key(*name))
        {
            let known = Vec::from_iter(subsets.keys().map(String::as_str)).join(", ");
            bail!(
                "--price names subset {unknown:?}, which no spread here has; use one of: {known}"
            );
        }
        printer.print(&report)
    }
}
