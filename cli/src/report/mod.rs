//! `report`.

use crate::{connect::Scope, output::Printer};

#[derive(clap::Args)]
pub struct Args {}

impl Args {
    pub async fn run(&self, _: &Scope, _: Printer) -> anyhow::Result<()> {
        anyhow::bail!("not built yet")
    }
}
