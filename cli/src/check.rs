//! `check`: the webhook's validation, for CI.

use std::{fmt, process::ExitCode};

use serde::Serialize;

use crate::{
    connect::Scope,
    files::{Files, Finding, Severity},
    output::Printer,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: Files,

    /// Exit with 1 on a warning too
    #[arg(long)]
    warnings_as_errors: bool,
}

#[derive(Serialize)]
struct Report {
    checked: usize,
    errors: usize,
    warnings: usize,
    findings: Vec<Finding>,
}

impl Args {
    pub fn run(&self, scope: &Scope, printer: Printer) -> anyhow::Result<ExitCode> {
        let contents = self.files.read(scope)?;
        let bundle = &contents.bundle;
        let checked: Vec<_> = bundle.spreads.iter().chain(&bundle.extensions).collect();
        let why = "the files hold no WorkloadSpread; check the paths, or add -R";
        anyhow::ensure!(!checked.is_empty(), why);
        let findings = checked.iter().flat_map(|(id, one)| contents.findings(id, one, None));
        let findings: Vec<_> = contents.surprises.iter().cloned().chain(findings).collect();
        let errors = findings.iter().filter(|finding| finding.severity == Severity::Error).count();
        let warnings = findings.len() - errors;
        printer.print(&Report { checked: checked.len(), errors, warnings, findings })?;
        let has_failed = errors > 0 || (self.warnings_as_errors && warnings > 0);
        Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { checked, errors, warnings, findings } = self;
        findings.iter().try_for_each(|finding| finding.fmt(f))?;
        writeln!(f, "{checked} checked, {errors} error(s), {warnings} warning(s)")
    }
}
