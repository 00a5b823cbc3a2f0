//! [`Layout`]: a WorkloadSpread's spec, parsed and checked, with the values that placement derives
//! from it.

use std::{borrow::Cow, collections::HashMap, fmt, sync::Arc};

use k8s_openapi::{
    api::core::v1::NodeSelectorTerm,
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube_core::Selector;
use serde_json::{json, value::RawValue};

use super::{Cap, Limits, Origin, Sequence, Strategy, uninterruptible};
use crate::{
    api::{BalanceAcross, StrategyType, Subset, TargetRef, WorkloadSpreadSpec, marks},
    messages,
    objects::{Kind, Labels, Pod, PodLabels, Target, Uninterruptible, Workload},
};

/// This limit is far above any cluster's number of zones or pools, and low enough to keep a status
/// write small.
const MAX_SUBSETS: usize = 500;

/// A spec that is valid enough to place pods by. [`validation`](crate::validation) applies stricter
/// rules when a spec is created or edited.
#[derive(Clone, Debug)]
pub struct Layout {
    pub target: Target,
    pub subsets: Vec<Subset>,
    pub sequence: Sequence,
    pub strategy: Strategy,
    pub balance: Option<BalanceAcross>,
    pub is_paused: bool,
    /// Whether the spec says `type: Fixed` explicitly. Its author then values placement above
    /// availability.
    pub is_fixed: bool,
    /// Set if a SpreadPolicy manages the spread.
    pub origin: Option<Origin>,
    /// Paths into the target whose counts add up to its size.
    pub replicas_paths: Vec<String>,
    selector: Selector,
    hashes: Vec<Option<u64>>,
    /// By subset, whether its patch sets a label that the filter reads.
    relabels: Vec<bool>,
    /// For each subset, the indices of its fallbacks. The whole list is empty if no subset can ever
    /// close.
    fallbacks: Vec<Vec<usize>>,
    /// The sequence for pods that must not be interrupted, if some subset is interruptible.
    uninterrupted: Option<Arc<Sequence>>,
    /// Set in the layout that [`Self::for_pods`] gives for such pods.
    pub uninterruptible: Option<Uninterruptible>,
}

/// A field that is wrong, with the cause and the fix.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{field}: {message}")]
pub struct Violation {
    pub field: String,
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, thiserror::Error)]
pub struct Violations(pub Vec<Violation>);

impl Violations {
    pub fn add(&mut self, field: impl Into<String>, message: impl Into<String>) {
        self.0.push(Violation { field: field.into(), message: message.into() });
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn of(field: impl Into<String>, message: impl Into<String>) -> Self {
        Self(vec![Violation { field: field.into(), message: message.into() }])
    }
}

impl fmt::Display for Violations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (i, violation) in self.0.iter().enumerate() {
            write!(f, "{}{violation}", if i == 0 { "" } else { "; " })?;
        }
        Ok(())
    }
}

impl WorkloadSpreadSpec {
    /// Reads a spec, naming the field that has the wrong type.
    pub fn parse(raw: Option<&RawValue>) -> Result<Self, Violations> {
        let raw = raw.ok_or_else(|| Violations::of("spec", "is required"))?;
        let mut json = serde_json::Deserializer::from_str(raw.get());
        serde_path_to_error::deserialize(&mut json).map_err(|error| {
            let field = format!("spec.{}", error.path());
            let message = error.inner().to_string();
            // The position is within JSON that the user never saw.
            let message = messages::without_json_position(&message);
            Violations::of(field.trim_end_matches('.'), message)
        })
    }
}

impl TargetRef {
    pub fn target(&self) -> Option<Target> {
        Some(Target { kind: Kind::find(&self.api_version, &self.kind)?, name: self.name.clone() })
    }
}

impl Layout {
    pub fn parse(raw: Option<&RawValue>) -> Result<Self, Violations> {
        Self::new(WorkloadSpreadSpec::parse(raw)?)
    }

    pub fn new(mut spec: WorkloadSpreadSpec) -> Result<Self, Violations> {
        // From here on, each subset says itself whether it is closed by hand.
        for i in 0..spec.subsets.len() {
            if spec.closes(&spec.subsets[i]) {
                spec.subsets[i].closed = Some(true);
            }
        }
        let mut wrong = Violations::default();
        let strategy = Strategy::of(&spec);
        let target = target(&spec.target_ref, &mut wrong);
        check_names(&spec.subsets, &mut wrong);
        let limits = limits(&spec.subsets, &mut wrong);
        if let Some(balance) = &spec.balance_across {
            check_balance(balance, &mut wrong);
        }
        let filter = spec.target_filter.unwrap_or_default();
        let replicas_paths = filter.replicas_path_list.unwrap_or_default();
        let relabels =
            spec.subsets.iter().map(|one| relabels(one, filter.selector.as_ref())).collect();
        let selector =
            Selector::try_from(filter.selector.unwrap_or_default()).unwrap_or_else(|error| {
                wrong.add("spec.targetFilter.selector", error.0);
                Selector::default()
            });
        let written = spec.schedule_strategy.as_ref().and_then(|strategy| strategy.type_);
        match target {
            Some(target) if wrong.is_empty() => {
                let balance = spec.balance_across;
                let sequence = |limits| Sequence::new(limits).ranked_if(balance.is_some());
                let uninterrupted = uninterruptible::limits(&spec.subsets, &limits).map(sequence);
                let sequence = sequence(limits);
                let hashes = spec.subsets.iter().map(|one| hash(one, balance.as_ref())).collect();
                let may_close =
                    !strategy.always_waits() || spec.subsets.iter().any(Subset::is_closed);
                Ok(Self {
                    fallbacks: if may_close { fallbacks(&spec.subsets) } else { Vec::new() },
                    balance,
                    is_paused: spec.paused == Some(true),
                    is_fixed: written == Some(StrategyType::Fixed),
                    origin: None,
                    target,
                    subsets: spec.subsets,
                    sequence,
                    strategy,
                    replicas_paths,
                    selector,
                    hashes,
                    relabels,
                    uninterrupted: uninterrupted.map(Arc::new),
                    uninterruptible: None,
                })
            }
            _ => Err(wrong),
        }
    }

    /// The layout by which some pods are placed and judged.
    ///
    /// For pods that must not be interrupted, the interruptible subsets have no slots and are nobody's
    /// fallback. Every other rule then treats those pods like any others.
    pub fn for_pods(&self, uninterruptible: Option<Uninterruptible>) -> Cow<'_, Self> {
        let Some(sequence) = self.uninterrupted.as_deref().filter(|_| uninterruptible.is_some())
        else {
            return Cow::Borrowed(self);
        };
        let mut layout = Self { sequence: sequence.clone(), uninterruptible, ..self.clone() };
        for named in &mut layout.fallbacks {
            named.retain(|&other| !self.subsets[other].is_interruptible());
        }
        Cow::Owned(layout)
    }

    /// The revision that the ledger counts a pod under. For a CronJob, each Job is a revision.
    pub fn revision_of<'a>(&self, pod: &'a Pod) -> &'a str {
        match &pod.owner {
            Some(job) if self.target.kind.is_cron_job() => &job.target.name,
            _ => pod.revision(),
        }
    }

    /// The revision that the ledger counts this owner's pods under.
    pub(crate) fn revision_made_by<'a>(&self, owner: &'a Workload) -> &'a str {
        if self.target.kind.is_cron_job() { &owner.id.name } else { &owner.revision }
    }

    /// Whether the target filter lets a pod with these labels through.
    pub fn selects(&self, labels: &PodLabels) -> bool {
        labels.satisfy(&self.selector)
    }

    /// Whether the target filter selects the pod, or selected it before its subset's patch changed
    /// its labels.
    pub fn covers(&self, pod: &Pod) -> bool {
        let subset = || self.subset_of(&pod.matched.as_ref()?.name, pod);
        self.selects(&pod.labels) || subset().is_some_and(|subset| self.relabels[subset])
    }

    /// Whether the target may have pods that the filter leaves out.
    pub(crate) fn is_filtered(&self) -> bool {
        !self.selector.selects_all()
    }

    pub fn position(&self, subset: &str) -> Option<usize> {
        self.subsets.iter().position(|candidate| candidate.name == subset)
    }

    /// The subset that a pod of this spread is in.
    ///
    /// If the subset was renamed, it is found by the hash of its rules. The webhook and the
    /// controller therefore count its pods at once, even before the pods are marked with the new
    /// name.
    pub fn subset_of(&self, spread: &str, pod: &Pod) -> Option<usize> {
        let by_rules =
            || self.hashes.iter().position(|hash| hash.is_some() && *hash == pod.subset_hash);
        // Another webhook may have erased the pod's annotations. The subset label is then the only
        // mark left.
        let by_label = if pod.matched.is_none() { pod.labels.get(marks::SUBSET) } else { None };
        self.position(pod.subset_in(spread).or(by_label)?).or_else(by_rules)
    }

    /// The subsets that take a subset's pods while it is closed, in order.
    pub fn fallbacks(&self, subset: usize) -> &[usize] {
        self.fallbacks.get(subset).map_or(&[], Vec::as_slice)
    }

    pub fn has_fallbacks(&self) -> bool {
        self.fallbacks.iter().any(|named| !named.is_empty())
    }

    /// The required terms of the subsets that are closed by hand.
    pub(crate) fn closed_terms(&self) -> impl Iterator<Item = &NodeSelectorTerm> {
        self.subsets.iter().filter(|subset| subset.is_closed()).filter_map(Subset::required)
    }

    /// Whether the pods of this layout must stay out of the subset, since they must not be interrupted.
    pub fn bars(&self, subset: usize) -> bool {
        self.uninterruptible.is_some() && self.subsets[subset].is_interruptible()
    }

    /// The subsets whose nodes the pods of this layout must keep off. A pause lifts that too.
    pub(crate) fn barred(&self) -> impl Iterator<Item = &Subset> {
        let barred = (0..self.subsets.len()).filter(|&i| self.bars(i) && !self.is_paused);
        barred.map(|i| &self.subsets[i])
    }

    /// A hash of the rules that keep an unplaced pod off the nodes of [`Self::barred`], and with
    /// `keeps_off_closed` off those of [`Self::closed_terms`]. `None` if there are no such rules.
    pub(crate) fn keep_off_hash(&self, keeps_off_closed: bool) -> Option<u64> {
        let closed = self.closed_terms().filter(|_| keeps_off_closed);
        let terms: Vec<_> = closed.chain(self.barred().filter_map(Subset::required)).collect();
        (!terms.is_empty()).then(|| stable_hash(&json!(terms).to_string()))
    }

    /// Whether a subset that has `held` pods like this one is under its cap, at a size of `size` pods.
    pub fn has_room(&self, pod: &Pod, subset: usize, held: u64, size: u64) -> bool {
        let uninterrupted = self.uninterrupted.as_deref().filter(|_| pod.uninterruptible.is_some());
        uninterrupted.unwrap_or(&self.sequence).cap(subset, size).is_none_or(|cap| held < cap)
    }

    /// A hash of everything that the subset does to a pod. `None` if the subset changes nothing.
    pub fn hash(&self, subset: usize) -> Option<u64> {
        self.hashes[subset]
    }
}

fn relabels(subset: &Subset, filter: Option<&LabelSelector>) -> bool {
    let Some((patch, filter)) = subset.patch.as_ref().zip(filter) else { return false };
    let expressions = filter.match_expressions.iter().flatten().map(|expression| &expression.key);
    let mut keys = filter.match_labels.iter().flat_map(Labels::keys).chain(expressions);
    keys.any(|key| patch["metadata"]["labels"].get(key).is_some())
}

/// Resolves each subset's fallback names to indices. Validation refuses a name that is not another
/// subset's; if such a name was stored anyway, it is skipped.
fn fallbacks(subsets: &[Subset]) -> Vec<Vec<usize>> {
    let positions: HashMap<_, _> = subsets.iter().map(|subset| &subset.name).zip(0..).collect();
    let of_subset = |subset: &Subset| {
        let others = subset.fallback.iter().flatten().filter(|name| **name != subset.name);
        others.filter_map(|name| positions.get(name).copied()).collect()
    };
    subsets.iter().map(of_subset).collect()
}

/// Hashes everything that a subset does to a pod, or returns `None` if it does nothing.
/// `balanceAcross` is included only with `DoNotSchedule`, because only then can it keep a pod
/// pending.
fn hash(subset: &Subset, balance: Option<&BalanceAcross>) -> Option<u64> {
    let mut rules =
        json!([subset.required(), subset.preferred(), subset.tolerations(), subset.patch]);
    if let Some(balance) = balance.filter(|balance| balance.is_hard()) {
        rules = json!([rules, balance]);
    }
    (rules != json!([null, [], [], null])).then(|| stable_hash(&rules.to_string()))
}

/// FNV-1a. Pod marks and object names contain this hash, so it must stay the same in every release.
pub fn stable_hash(text: &str) -> u64 {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    text.bytes().fold(0xcbf2_9ce4_8422_2325, step)
}

fn target(reference: &TargetRef, wrong: &mut Violations) -> Option<Target> {
    if reference.name.is_empty() {
        wrong.add("spec.targetRef.name", "must name the workload");
    }
    let target = reference.target();
    if target.is_none() {
        let known = Kind::known().map(|kind| format!("{} in {}", kind.name(), kind.group()));
        let known = known.collect::<Vec<_>>().join(", ");
        let TargetRef { api_version, kind, .. } = reference;
        let fix = format!("use a custom resource or one of: {known}");
        let message = format!("apiVersion {api_version:?} with kind {kind:?} is not served; {fix}");
        wrong.add("spec.targetRef", message);
    }
    target
}

/// Checks the values that go into a topology spread constraint. If they were invalid, the API
/// server would refuse every pod.
fn check_balance(balance: &BalanceAcross, wrong: &mut Violations) {
    if !marks::is_label_key(&balance.topology_key) {
        let key = &balance.topology_key;
        let message =
            format!("{key:?} is no key of a node label, such as topology.kubernetes.io/zone");
        wrong.add("spec.balanceAcross.topologyKey", message);
    }
    if balance.max_skew.is_some_and(|skew| skew < 1) {
        wrong.add("spec.balanceAcross.maxSkew", "must be 1 or more");
    }
}

fn check_names(subsets: &[Subset], wrong: &mut Violations) {
    if !(1..=MAX_SUBSETS).contains(&subsets.len()) {
        let message = format!("must list 1 to {MAX_SUBSETS} subsets, not {}", subsets.len());
        return wrong.add("spec.subsets", message);
    }
    for (i, Subset { name, .. }) in subsets.iter().enumerate() {
        let field = || format!("spec.subsets[{i}].name");
        if name.is_empty() {
            wrong.add(field(), "must not be empty");
        } else if subsets[..i].iter().any(|earlier| earlier.name == *name) {
            wrong.add(field(), format!("{name:?} is used twice; give each subset its own name"));
        }
    }
}

fn limits(subsets: &[Subset], wrong: &mut Violations) -> Vec<Limits> {
    let known_wrong = wrong.0.len();
    let mut all = Vec::new();
    for (i, subset) in subsets.iter().enumerate().take(MAX_SUBSETS) {
        let field = |name| format!("spec.subsets[{i}].{name}");
        let cap = cap(subset.max_replicas.as_ref()).unwrap_or_else(|message| {
            wrong.add(field("maxReplicas"), message);
            Cap::Unlimited
        });
        let floor = u64::try_from(subset.min_replicas.unwrap_or(0)).unwrap_or_else(|_| {
            wrong.add(field("minReplicas"), "must not be negative");
            0
        });
        if let Cap::Count(count) = cap
            && floor > count
        {
            let message = format!("must not exceed maxReplicas, which is {count}");
            wrong.add(field("minReplicas"), message);
        }
        all.push(Limits { floor, cap });
    }
    if wrong.0.len() == known_wrong {
        check_percentages(&all, wrong);
    }
    all
}

fn cap(max_replicas: Option<&IntOrString>) -> Result<Cap, String> {
    match max_replicas {
        None => Ok(Cap::Unlimited),
        Some(IntOrString::Int(count)) => {
            u64::try_from(*count).map(Cap::Count).map_err(|_| "must not be negative".into())
        }
        Some(IntOrString::String(text)) => match text.strip_suffix('%').map(str::parse) {
            Some(Ok(percent @ 0..=100)) => Ok(Cap::Percent(percent)),
            None if text.parse::<u32>().is_ok() => {
                Err(format!("{text:?} is ambiguous; did you mean {text} or \"{text}%\"?"))
            }
            _ => Err(format!(
                "{text:?} must be a count, or a whole percentage from \"0%\" to \"100%\""
            )),
        },
    }
}

fn check_percentages(all: &[Limits], wrong: &mut Violations) {
    let percent = |limits: &Limits| if let Cap::Percent(p) = limits.cap { Some(p) } else { None };
    let Some(total) = all.iter().filter_map(percent).reduce(|a, b| a + b) else { return };
    let message = if all.iter().any(|limits| matches!(limits.cap, Cap::Count(_))) {
        "maxReplicas mixes counts and percentages; use one or the other".into()
    } else if total > 100 {
        format!("the percentages total {total}%; they may total 100% at most")
    } else if total < 100 && all.last().and_then(percent).is_some() {
        format!("the percentages total {total}%; make that 100%, or leave the last subset uncapped")
    } else {
        return;
    };
    wrong.add("spec.subsets", message);
}
