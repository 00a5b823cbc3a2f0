//! The files of the commands that need no cluster, and what is wrong in them.

use std::{fmt, path::PathBuf};

use serde::Serialize;
use spread_core::{
    api::WorkloadSpreadSpec,
    kinds,
    objects::Id,
    spread::{Violation, Violations},
    validation::{self, Findings},
};
use spread_shared::manifests::{self, Bundle, Manifest};

use crate::{
    cluster::Scope,
    output::{BAD, ODD},
};

#[derive(clap::Args)]
pub struct Files {
    /// A file, a folder, or - for standard input. May be repeated
    #[arg(short, long = "filename", value_name = "PATH", required = true, num_args = 1..)]
    filenames: Vec<PathBuf>,

    /// Read the folders within folders too
    #[arg(short = 'R', long)]
    recursive: bool,
}

impl Files {
    pub fn read(&self, scope: &Scope) -> Result<Bundle, manifests::Error> {
        let mut all = Vec::new();
        for path in &self.filenames {
            all.extend(manifests::read(path, self.recursive)?);
        }
        Bundle::new(all, scope.namespace.as_deref().unwrap_or("default"))
    }
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Serialize)]
pub struct Finding {
    pub severity: Severity,
    #[serde(flatten)]
    source: manifests::Source,
    name: String,
    field: String,
    message: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (style, severity) =
            if self.severity == Severity::Error { (BAD, "error") } else { (ODD, "warning") };
        writeln!(f, "{style}{severity}{style:#}: {}: {}: {}", self.source, self.field, self.message)
    }
}

pub fn spec(manifest: &Manifest) -> Result<WorkloadSpreadSpec, Violations> {
    let raw =
        manifest.object.get("spec").and_then(|spec| serde_json::value::to_raw_value(spec).ok());
    WorkloadSpreadSpec::parse(raw.as_deref())
}

/// What the webhook would say of a manifest, if the files were all that the cluster held.
pub fn findings(bundle: &Bundle, id: &Id, manifest: &Manifest) -> Vec<Finding> {
    let Findings { errors, warnings } = match manifest.text("/kind") {
        "WorkloadSpread" => spec(manifest).map_or_else(
            |errors| Findings { errors, ..Findings::default() },
            |spec| judge(bundle, id, manifest, &spec),
        ),
        _ => kinds::check(&manifest.object, None),
    };
    let finding = |(Violation { field, message }, severity)| {
        let (source, name) = (manifest.source.clone(), id.name.clone());
        Finding { severity, source, name, field, message }
    };
    let errors = errors.0.into_iter().map(|error| (error, Severity::Error));
    let warnings = warnings.0.into_iter().map(|warning| (warning, Severity::Warning));
    errors.chain(warnings).map(finding).collect()
}

fn judge(bundle: &Bundle, id: &Id, manifest: &Manifest, ours: &WorkloadSpreadSpec) -> Findings {
    let target = ours.target_ref.target();
    let workload = target.as_ref().and_then(|target| bundle.workload(&id.namespace, target));
    let mut earlier = bundle.spreads.iter().take_while(|(other, _)| other != id);
    let rival = earlier.find(|(other, manifest)| {
        other.namespace == id.namespace
            && target.is_some()
            && spec(manifest).is_ok_and(|spec| spec.target_ref.target() == target)
    });
    // Files without any workload of that kind are evidently not all there is.
    let mut workloads = bundle.workloads.keys();
    let has_kind =
        workloads.any(|(kind, _)| target.as_ref().is_some_and(|target| target.kind == *kind));
    let limit_ranges = &bundle.limit_ranges(&id.namespace);
    let claims = &bundle.claims(&id.namespace);
    let context = validation::Context {
        rival: rival.map(|(rival, _)| rival.name.as_str()),
        workload: workload.map(|workload| &workload.object),
        is_target_missing: workload.is_none() && has_kind,
        allow_list: bundle.allow_list.as_ref(),
        nodes: Some(&bundle.nodes[..]).filter(|nodes| !nodes.is_empty()),
        limit_ranges,
        runtime_classes: &bundle.runtime_classes,
        claims,
        ..validation::Context::default()
    };
    let mut errors = validation::check(ours, context);
    // In a cluster, kubectl's field validation refuses these.
    for field in validation::unknown_fields::<WorkloadSpreadSpec>(&manifest.object["spec"]) {
        let message = format!("spec.{field}");
        errors.add(message, "is no field of a WorkloadSpread; check its spelling and indentation");
    }
    let mut warnings = validation::warnings(ours, context);
    warnings.0.extend(validation::fragile_nulls(&manifest.object).0);
    Findings { errors, warnings }
}
