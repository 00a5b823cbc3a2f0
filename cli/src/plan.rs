//! `plan`: what admission would do with a workload that grows from nothing.

use std::{collections::HashMap, fmt, ops::RangeInclusive};

use anyhow::{Context, anyhow, bail, ensure};
use serde::Serialize;
use serde_json::{Value, json};
use spread_core::{
    api::WorkloadSpreadStatus,
    ledger::admit::{Batch, Create, PodList},
    objects::{AllowList, Kind, UNVERSIONED, Uninterruptible, Workload},
    placement::{Barriers, Placement, UnplacedPod, balance, inject, ownership},
    spread::{Layout, Spread, replicas_path},
    validation,
};
use spread_shared::manifests::{Bundle, Manifest};

use crate::{
    connect::Scope,
    files::{Files, Severity},
    output::{self, Items, Printer, STRONG},
    preview::Preview,
};

/// The most pods that Kubernetes supports in a whole cluster.
const MAX_REPLICAS: u64 = 150_000;
const DEFAULT_SIZES: RangeInclusive<u64> = 1..=10;

#[derive(clap::Args)]
pub struct Args {
    /// The WorkloadSpread or SpreadPolicy, or a workload of such a policy; by default all that the files hold
    name: Option<String>,

    #[command(flatten)]
    files: Files,

    /// Sizes and ranges, such as 1..12 or 3,10,100. By default the target's size, or else 1..10
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = sizes)]
    replicas: Vec<RangeInclusive<u64>>,

    /// Print the Nth pod as admission would leave it. The files must hold the target
    #[arg(long, value_name = "N", conflicts_with = "replicas", value_parser = clap::value_parser!(u64).range(1..=MAX_REPLICAS))]
    pod: Option<u64>,
}

#[derive(Serialize)]
struct Plan {
    namespace: String,
    name: String,
    target: String,
    subsets: Vec<String>,
    shapes: Vec<Shape>,
}

#[derive(Serialize)]
struct Shape {
    replicas: u64,
    /// In the order of the subsets.
    pods: Vec<u64>,
    unplaced: u64,
}

#[derive(Serialize)]
#[serde(transparent)]
struct PatchedPod(Value);

impl Args {
    pub fn run(&self, scope: &Scope, printer: Printer) -> anyhow::Result<()> {
        let contents = self.files.read(scope)?;
        let bundle = &contents.bundle;
        let is_chosen = |name: &str| self.name.as_ref().is_none_or(|chosen| chosen == name);
        let (mut chosen, mut spreads) = (Vec::new(), Vec::new());
        for (id, manifest) in bundle.spreads.iter().filter(|(id, _)| is_chosen(&id.name)) {
            chosen.push((id, manifest));
            spreads.push((manifest.typed::<Spread>(), manifest));
        }
        for (id, manifest) in
            bundle.extensions.iter().filter(|(_, one)| one.text("/kind") == "SpreadPolicy")
        {
            let mut its = Preview::of(bundle, manifest).spreads;
            its.retain(|one| {
                is_chosen(&id.name)
                    || one.in_force().is_some_and(|layout| is_chosen(&layout.target.name))
            });
            chosen.extend((is_chosen(&id.name) || !its.is_empty()).then_some((id, manifest)));
            spreads.extend(its.into_iter().map(|spread| (Ok(spread), manifest)));
        }
        let named = self.name.as_ref().map(|name| format!(" named {name:?}")).unwrap_or_default();
        let why = format!("the files hold no WorkloadSpread{named}; check the paths, or add -R");
        ensure!(!chosen.is_empty(), why);
        let (count, is_clear) = (spreads.len(), self.pod.is_none() || spreads.len() <= 1);
        ensure!(is_clear, "the files hold {count} WorkloadSpreads; name one before -f");
        let findings = chosen.iter().flat_map(|(id, one)| contents.findings(id, one, None));
        let findings: Vec<_> = contents.surprises.iter().cloned().chain(findings).collect();
        findings.iter().for_each(|finding| anstream::eprint!("{finding}"));
        let is_valid = findings.iter().all(|finding| finding.severity != Severity::Error);
        ensure!(is_valid, "the cluster would refuse this");

        let mut items = Vec::new();
        for (spread, manifest) in spreads {
            let spread = spread?;
            let (id, layout) =
                (&spread.id, spread.layout.as_ref().map_err(|wrong| manifest.error(wrong))?);
            let target = bundle.workload(&id.namespace, &layout.target);
            let template = target.and_then(|target| validation::template_of(&target.object));
            let layout = &*layout.for_pods(template.and_then(Uninterruptible::of_manifest));
            let barriers = &barriers(bundle, &id.namespace, layout, target);
            if let Some(nth) = self.pod {
                return printer.print(&patched_pod(&spread, layout, target, barriers, nth)?);
            }
            let sizes = match &self.replicas[..] {
                [] => {
                    let size = size_of(layout, target, bundle.allow_list.as_ref())?;
                    vec![size.map_or(DEFAULT_SIZES, |size| size..=size)]
                }
                given => given.to_vec(),
            };
            items.push(plan(&spread, layout, barriers, sizes)?);
        }
        printer.print(&Items { items })
    }
}

fn sizes(text: &str) -> Result<RangeInclusive<u64>, String> {
    let (first, last) = text.split_once("..").unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last && last <= MAX_REPLICAS => Ok(first..=last),
        _ => Err(format!("write a size up to {MAX_REPLICAS}, or a rising range such as 1..12")),
    }
}

/// The size that the target's manifest declares, if it does.
fn size_of(
    layout: &Layout,
    target: Option<&Manifest>,
    allow_list: Option<&AllowList>,
) -> anyhow::Result<Option<u64>> {
    let Some(target) = target else { return Ok(None) };
    let (spec, field) = match &layout.target.kind {
        kind if kind.is_cron_job() => {
            (&target.object["spec"]["jobTemplate"]["spec"], "parallelism")
        }
        Kind::Job => (&target.object["spec"], "parallelism"),
        _ => (&target.object["spec"], "replicas"),
    };
    let path = allow_list.and_then(|list| list.replicas_path(&layout.target.kind));
    let size = match (&layout.replicas_paths[..], &spec[field]) {
        ([], _) if let Some(path) = path => replicas_path::read(&target.object, path),
        ([], Value::Null) => return Ok(None),
        ([], size) => {
            size.as_u64().ok_or_else(|| format!("spec.{field}: must be a whole number, not {size}"))
        }
        (paths, _) => replicas_path::sum(&target.object, paths),
    };
    let size = size.map_err(|why| target.error(why))?;
    let why = format!("has more than {MAX_REPLICAS} replicas; choose a size with --replicas");
    ensure!(size <= MAX_REPLICAS, target.error(why));
    Ok(Some(size))
}

fn plan(
    spread: &Spread,
    layout: &Layout,
    barriers: &Barriers,
    sizes: Vec<RangeInclusive<u64>>,
) -> anyhow::Result<Plan> {
    let mut sizes: Vec<_> = sizes.into_iter().flatten().collect();
    sizes.sort_unstable();
    sizes.dedup();
    let placements = admit(spread, layout, barriers, sizes.last().copied().unwrap_or(0))?;
    let (mut pods, mut admitted) = (vec![0; layout.subsets.len()], 0);
    let shape = |replicas: u64| {
        let new = &placements[admitted..replicas as usize];
        admitted = replicas as usize;
        new.iter().filter_map(|placement| placement.subset).for_each(|subset| pods[subset] += 1);
        Shape { replicas, unplaced: replicas - pods.iter().sum::<u64>(), pods: pods.clone() }
    };
    Ok(Plan {
        namespace: spread.id.namespace.clone(),
        name: spread.id.name.clone(),
        target: layout.target.to_string(),
        subsets: layout.subsets.iter().map(|subset| subset.name.clone()).collect(),
        shapes: sizes.into_iter().map(shape).collect(),
    })
}

/// The subsets that the target's template cannot run in, if the cluster contained only these files.
fn barriers(
    bundle: &Bundle,
    namespace: &str,
    layout: &Layout,
    target: Option<&Manifest>,
) -> Barriers {
    let template = target.and_then(|target| validation::template_of(&target.object));
    let pod = UnplacedPod::new(template.unwrap_or(&Value::Null))
        .with_runtime_classes(bundle.runtime_classes.clone());
    pod.barriers(layout, &bundle.claims(namespace), bundle.nodes.iter())
}

/// Admits this many pods by the webhook's own rules, with every subset open.
fn admit(
    spread: &Spread,
    layout: &Layout,
    barriers: &Barriers,
    count: u64,
) -> anyhow::Result<Vec<Placement>> {
    let spread = &Spread { status: WorkloadSpreadStatus::default(), ..spread.clone() };
    let (owner, kind) = (&Workload::default().sized(Some(count)), &layout.target.kind);
    let keys: Vec<_> = (0..count).map(|ordinal| (ordinal.to_string(), Some(ordinal))).collect();
    let creates = keys.iter().map(|(key, ordinal)| Create {
        key,
        dry_run: false,
        ordinal: *ordinal,
        replaces: None,
        barriers,
    });
    let batch = Batch {
        spread,
        layout,
        revision: UNVERSIONED,
        kind: &kind.delegate().unwrap_or_else(|| kind.clone()),
        owner,
        indirect: false,
        creates: &Vec::from_iter(creates),
        template: None,
        has_just_listed: false,
        is_only_pod: false,
        now: jiff::Timestamp::now(),
    };
    let no_pods = PodList { pods: &[], unseen_for: &HashMap::new() };
    let placed = batch.place(&mut spread.status.clone(), Some(no_pods));
    placed.map_err(|need| anyhow!("an empty ledger cannot be waiting for {need:?}"))
}

fn patched_pod(
    spread: &Spread,
    layout: &Layout,
    target: Option<&Manifest>,
    barriers: &Barriers,
    nth: u64,
) -> anyhow::Result<PatchedPod> {
    let target =
        target.with_context(|| format!("the files lack {}; add it with -f", layout.target))?;
    let template =
        validation::template_of(&target.object).unwrap_or(&target.object["spec"]["template"]);
    if !template["spec"].is_object() {
        bail!(target.error("spec.template: holds no pod"));
    }
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"], "spec": template["spec"]});
    if let Some(placement) = admit(spread, layout, barriers, nth)?.pop() {
        let placement = Placement { record: None, ..placement };
        inject::apply(&mut pod, Some(template), &spread.id.name, layout, &placement)?;
        let Workload { selector, .. } = target.typed()?;
        ownership::keep(&ownership::labels_of(template), &mut pod, &selector);
        if let Some(across) = layout.balance.as_ref().filter(|_| placement.subset.is_some()) {
            balance::constrain(&mut pod, across, &selector, 0, false);
        }
    }
    Ok(PatchedPod(pod))
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{STRONG}{}{STRONG:#}  {}", self.name, self.target)?;
        let has_unplaced = self.shapes.iter().any(|shape| shape.unplaced > 0);
        let header = ["replicas"].into_iter().chain(self.subsets.iter().map(String::as_str));
        let mut rows =
            vec![header.chain(has_unplaced.then_some("(unplaced)")).map(String::from).collect()];
        rows.extend(self.shapes.iter().map(|shape| {
            let counts = [&shape.replicas].into_iter().chain(&shape.pods);
            counts.chain(has_unplaced.then_some(&shape.unplaced)).map(u64::to_string).collect()
        }));
        output::table(f, "  ", &rows)
    }
}

impl fmt::Display for PatchedPod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        output::yaml(f, "", self)
    }
}
