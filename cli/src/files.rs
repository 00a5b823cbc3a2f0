//! The files that a command is given, and what is wrong in them.

use std::{fmt, path::PathBuf};

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use spread_core::{
    api::WorkloadSpreadSpec,
    config_sync::{self, Config, ConfigSyncSpec},
    fleet::{SpreadPolicy, short_runs_warning},
    kinds,
    objects::Id,
    spread::{Layout, Violation, Violations},
    validation::{self, Findings},
};
use spread_shared::{
    cluster::{Client, Query},
    manifests::{self, Bundle, Manifest, Surprise},
};

use crate::{
    connect::Scope,
    output::{BAD, ODD},
    preview::Preview,
};

#[derive(clap::Args)]
pub struct Files {
    /// A file, a folder, or - for standard input. May be repeated
    #[arg(short, long = "filename", value_name = "PATH", required = true, num_args = 1..)]
    filenames: Vec<PathBuf>,

    /// Read the folders within folders too
    #[arg(short = 'R', long)]
    recursive: bool,

    /// The files are applied with --server-side, or by another tool that keeps a null in a patch
    #[arg(long)]
    server_side: bool,
}

/// What the files hold, as the webhook would get it.
pub struct Contents {
    pub bundle: Bundle,
    /// What kubectl or the API server would object to, before the webhook is called.
    schema_findings: Vec<Finding>,
    /// Warnings about YAML that kubectl reads in an unexpected way, in documents of any kind.
    pub surprises: Vec<Finding>,
    keeps_nulls: bool,
}

impl Files {
    pub fn is_empty(&self) -> bool {
        self.filenames.is_empty()
    }

    /// Reads files whose effect on a cluster is to be shown. It fails if they have no spread or policy,
    /// or if the cluster would refuse them.
    pub async fn read_to_apply(&self, client: &Client, namespace: &str) -> anyhow::Result<Bundle> {
        let contents = self.read_into(namespace)?;
        let files = &contents.bundle;
        let why = "the files hold no WorkloadSpread or SpreadPolicy; check the paths, or add -R";
        ensure!(!files.spreads.is_empty() || files.policies().next().is_some(), why);
        let mut errors = Vec::new();
        for (id, one) in files.spreads.iter().chain(&files.extensions) {
            let find = |stored: Option<&Value>| {
                let mut found = contents.findings(id, one, stored);
                found.retain(|finding| finding.severity == Severity::Error);
                found
            };
            // The webhook accepts a faulty patch that is already stored, so check again against the
            // stored object.
            if !find(None).is_empty() {
                errors.extend(find(stored(client, id, one).await.as_ref()));
            }
        }
        errors.iter().for_each(|error| anstream::eprint!("{error}"));
        ensure!(errors.is_empty(), "the cluster would refuse this");
        Ok(contents.bundle)
    }

    pub fn read(&self, scope: &Scope) -> Result<Contents, manifests::Error> {
        self.read_into(scope.namespace.as_deref().unwrap_or("default"))
    }

    /// Reads the files. An object without a namespace is put into `namespace`.
    fn read_into(&self, namespace: &str) -> Result<Contents, manifests::Error> {
        let (mut all, mut surprises, mut schema_findings) = (Vec::new(), Vec::new(), Vec::new());
        for path in &self.filenames {
            all.extend(manifests::read_with_surprises(path, self.recursive, &mut surprises)?);
        }
        for crd in kinds::crds() {
            let is_of_it = |manifest: &&mut Manifest| {
                manifest.text("/kind") == crd.spec.names.kind
                    && manifest.text("/apiVersion").split('/').next() == Some(&crd.spec.group)
            };
            for manifest in all.iter_mut().filter(is_of_it) {
                let found = validation::conform(&mut manifest.object, &crd);
                schema_findings.extend(Finding::all(manifest, found));
            }
        }
        let warning = |Surprise { source, name, field, message, .. }| Finding {
            severity: Severity::Warning,
            source,
            name,
            field,
            message: message.into(),
        };
        let bundle = Bundle::new(all, namespace)?;
        let surprises = surprises.into_iter().map(warning).collect();
        Ok(Contents { bundle, schema_findings, surprises, keeps_nulls: self.server_side })
    }
}

/// A spread or a policy as the cluster has it, if that can be read.
async fn stored(client: &Client, id: &Id, manifest: &Manifest) -> Option<Value> {
    let (resource, id) = match manifest.text("/kind") {
        "WorkloadSpread" => (Query::spreads("").resource, id.clone()),
        "SpreadPolicy" => (Query::all::<SpreadPolicy>("").resource, Id::new("", &id.name)),
        _ => return None,
    };
    client.get(&Query::at(resource, &id)).await.ok()?
}

impl Contents {
    /// The errors and warnings that applying a manifest would cause, if the cluster contained only
    /// the files and the `stored` version of this object.
    pub fn findings(&self, id: &Id, manifest: &Manifest, stored: Option<&Value>) -> Vec<Finding> {
        let kind = manifest.text("/kind");
        let mut found = match kind {
            "WorkloadSpread" => spec(manifest).map_or_else(
                |errors| Findings { errors, ..Findings::default() },
                |spec| check_spread(&self.bundle, id, &spec, stored),
            ),
            _ => kinds::check(&manifest.object, stored),
        };
        if kind == "SpreadPolicy" && found.errors.is_empty() {
            found.warnings.0.extend(Preview::of(&self.bundle, manifest).warnings.0);
        }
        if kind == "ConfigSync" && found.errors.is_empty() {
            found.errors = unreadable_file(&self.bundle, id, manifest).unwrap_or_default();
        }
        if ["WorkloadSpread", "SpreadPolicy"].contains(&kind) && !self.keeps_nulls {
            let nulls = validation::fragile_nulls(&manifest.object, stored);
            found.errors.0.extend(nulls.errors.0);
            found.warnings.0.extend(nulls.warnings.0);
        }
        let webhooks = Vec::from_iter(Finding::all(manifest, found));
        // The schema check and the webhook's check both report a missing field. Show it only once.
        let is_new = |early: &&Finding| {
            let (parent, name) = early.field.rsplit_once('.').unwrap_or(("", &early.field));
            let missing = format!("missing field `{name}`");
            !webhooks.iter().any(|late| {
                late.field == early.field || (late.field == parent && late.message == missing)
            })
        };
        let early = self.schema_findings.iter().filter(|early| early.source == manifest.source);
        [Vec::from_iter(early.filter(is_new).cloned()), webhooks].concat()
    }
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Clone, Serialize)]
pub struct Finding {
    pub severity: Severity,
    #[serde(flatten)]
    source: manifests::Source,
    name: String,
    field: String,
    message: String,
}

impl Finding {
    fn all(manifest: &Manifest, found: Findings) -> impl Iterator<Item = Self> {
        let errors = found.errors.0.into_iter().map(|error| (error, Severity::Error));
        let warnings = found.warnings.0.into_iter().map(|warning| (warning, Severity::Warning));
        errors.chain(warnings).map(|(Violation { field, message }, severity)| {
            let (source, name) = (manifest.source.clone(), manifest.text("/metadata/name").into());
            Self { severity, source, name, field, message }
        })
    }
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

/// What the controller would find wrong with a ConfigSync's ConfigMap, if the files hold that.
fn unreadable_file(bundle: &Bundle, id: &Id, sync: &Manifest) -> Option<Violations> {
    let spec = ConfigSyncSpec::deserialize(&sync.object["spec"]).ok()?;
    let config_map = bundle.config_map(&Id::new(&id.namespace, &spec.config_map))?;
    let why = match config_sync::Contents::deserialize(config_map) {
        Ok(contents) => Config::read(&id.name, &spec, &contents).err()?,
        Err(_) => "it has a value that is no text; put that in quotes".into(),
    };
    Some(Violations::of("spec.configMap", format!("ConfigMap {}: {why}", spec.config_map)))
}

fn check_spread(
    bundle: &Bundle,
    id: &Id,
    ours: &WorkloadSpreadSpec,
    stored: Option<&Value>,
) -> Findings {
    let stored = stored.and_then(|stored| WorkloadSpreadSpec::deserialize(&stored["spec"]).ok());
    let target = ours.target_ref.target();
    let workload = target.as_ref().and_then(|target| bundle.workload(&id.namespace, target));
    let mut earlier = bundle.spreads.iter().take_while(|(other, _)| other != id);
    let rival = earlier.find(|(other, manifest)| {
        other.namespace == id.namespace
            && manifest.object["spec"]["targetRef"]["name"] == ours.target_ref.name
            && target.is_some()
            && spec(manifest).is_ok_and(|spec| spec.target_ref.target() == target)
    });
    // If the files have no workload of the target's kind at all, the workloads are evidently kept
    // elsewhere. The target is then not reported as missing.
    let mut workloads = bundle.workloads.keys();
    let has_kind =
        workloads.any(|(kind, _)| target.as_ref().is_some_and(|target| target.kind == *kind));
    let limit_ranges = &bundle.limit_ranges(&id.namespace);
    let claims = &bundle.claims(&id.namespace);
    let context = validation::Context {
        stored: stored.as_ref().map_or(&[], |spec| &spec.subsets),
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
    let errors = validation::check(ours, context);
    let mut warnings = validation::warnings(ours, context);
    if let Some((layout, workload)) = Layout::new(ours.clone()).ok().zip(context.workload) {
        warnings.0.extend(short_runs_warning(&layout, workload));
    }
    Findings { errors, warnings }
}
