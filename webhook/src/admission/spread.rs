//! WorkloadSpread CREATE and UPDATE: refuse what could not work, and warn of what may not.

use std::sync::Arc;

use k8s_openapi::api::core::v1::LimitRange;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use spread_core::{
    api::{Subset, WorkloadSpread, WorkloadSpreadSpec, marks::is_domain},
    fleet::{Edit, short_runs_warning},
    objects::{Node, Pod, Target},
    placement::UnplacedPod,
    spread::{Layout, Spread, Violation, Violations},
    validation,
};
use spread_shared::cluster::{Error, Query};
use tokio::time::Instant;

use super::{Admission, briefly, until};
use crate::{
    review::{Admitted, Operation, Outcome, Refusal, Request},
    scope::Wanted,
};

/// To find a target's spread, the API server may have to decode all spreads of the namespace.
const CHEAP_LIST: usize = 50;

#[derive(Deserialize)]
#[serde(expecting = "a WorkloadSpread")]
struct Object<'a> {
    #[serde(borrow)]
    spec: Option<&'a RawValue>,
}

impl Admission {
    pub(super) async fn admit_spread(&self, request: &Request<'_>, deadline: Instant) -> Outcome {
        let namespace = &request.namespace;
        let is_new =
            request.operation == Operation::Create && !request.dry_run && is_domain(namespace);
        let narrowing = match &self.narrowing {
            Some(narrowing) if is_new => narrowing,
            _ => return self.validate(request, deadline).await,
        };
        let (outcome, covered) = tokio::join!(
            self.validate(request, deadline),
            until(deadline, narrowing.cover(Wanted::Namespace(namespace.clone())))
        );
        outcome.and_then(|admitted| {
            covered.map(|()| admitted).map_err(|error| {
                Refusal::unavailable(format!(
                    "cannot add namespace {namespace} to the webhook's configuration, so its pods \
                     would not be placed: {error}; try again, or set the chart's webhook.scope to All"
                ))
            })
        })
    }

    async fn validate(&self, request: &Request<'_>, deadline: Instant) -> Outcome {
        request.expect_kind(&["WorkloadSpread"])?;
        let previous = match (request.operation, request.sub_resource.as_str()) {
            (Operation::Create, "") => None,
            (Operation::Update, "") => request.old_object::<Object<'_>>()?.spec,
            _ => return Ok(Admitted::Accepted(Vec::new())),
        };
        let current = request.object::<Object<'_>>()?.spec;
        let refuse = |wrong: Violations| Refusal::malformed(wrong.to_string());
        let stored = previous.map(|_| request.old_object::<Value>()).transpose()?;
        let manifest = request.object()?;
        let nulls = validation::dropped_nulls(&manifest, stored.as_ref());
        if !nulls.errors.is_empty() {
            return Err(refuse(nulls.errors));
        }
        let mut warnings = nulls.warnings.0;
        // A label or finalizer can be changed even on a spread that would be refused today.
        if previous.is_some_and(|previous| Some(previous.get()) == current.map(RawValue::get)) {
            return accept(&warnings);
        }
        // If the policy cannot be read, the edit is accepted and the controller undoes it.
        if let Some(policies) = &self.policies
            && let Some(edit) = stored.and_then(|stored| Edit::new(&stored, &manifest))
            && let Ok(Some(why)) =
                briefly(deadline, policies.refusal(&request.namespace, &edit)).await
        {
            return Err(Refusal::forbidden(why));
        }

        let spec = WorkloadSpreadSpec::parse(current).map_err(refuse)?;
        let previous = WorkloadSpreadSpec::parse(previous).ok();
        let previous_target = previous.as_ref().and_then(|spec| spec.target_ref.target());
        let (cluster, namespace) = (&self.cached.cluster, &request.namespace);
        let allow_list = cluster.allow_list();
        let is_allowed =
            |target: &Target| !target.name.is_empty() && allow_list.check(&target.kind).is_ok();
        let target = spec.target_ref.target().filter(is_allowed);
        let surroundings = async {
            let Some(target) = &target else { return Ok::<_, Error>((None, None, None)) };
            tokio::try_join!(
                self.spread_for(namespace, target),
                cluster.manifest(namespace, target),
                async { Ok(cluster.served(&target.kind).await?.map(|served| served.versions)) }
            )
        };
        // A spread is admitted also if the nodes or the LimitRanges cannot be read.
        let nodes = async {
            let is_confined =
                |subset: &Subset| subset.required().is_some() || subset.patch.is_some();
            let is_needed = spec.subsets.iter().any(is_confined)
                || spec.balance_across.is_some()
                || previous.is_none();
            if is_needed {
                briefly(deadline, self.node_list.get(cluster)).await.ok().flatten()
            } else {
                None
            }
        };
        let limit_ranges = async {
            let is_needed = spec.subsets.iter().any(|subset| subset.patch.is_some());
            let query = Query::all::<LimitRange>(namespace);
            let ranges = briefly(deadline, cluster.list::<Value>(&query));
            if is_needed { ranges.await.ok() } else { None }
        };
        let (surroundings, nodes, limit_ranges) =
            tokio::join!(until(deadline, surroundings), nodes, limit_ranges);
        let (rival, workload, versions) = surroundings.as_ref().unwrap_or(&(None, None, None));
        let object = request.object::<Spread>();
        let named = async {
            let Some(layout) = object.as_ref().ok().and_then(Spread::in_force) else {
                return Ok(Default::default());
            };
            let pod = UnplacedPod::new(
                workload.as_ref().and_then(validation::template_of).unwrap_or(&Value::Null),
            );
            let (classes, claims) = (pod.runtime_classes(layout), pod.claims(layout));
            tokio::try_join!(cluster.runtime_classes(&classes), cluster.claims(namespace, &claims))
        };
        let (runtime_classes, claims) = &briefly(deadline, named).await.unwrap_or_default();
        // A generated spread is no rival, because a team's own spread replaces it.
        let mut rival = rival
            .as_ref()
            .filter(|rival| rival.origin().is_none() && rival.id.name != request.name);
        if let Some(old) = rival
            && let query = Query::one::<WorkloadSpread>(&old.id)
            && let Ok(stored) = briefly(deadline, cluster.get::<Value>(&query)).await
            && stored.is_none_or(|stored| validation::is_rename(&stored, &manifest))
        {
            let why = validation::rename_warning("WorkloadSpread", &old.id.name);
            warnings.extend(Violations::of("spec.targetRef", why).0);
            rival = None;
        }
        let context = validation::Context {
            runtime_classes,
            claims,
            previous_target: previous_target.as_ref(),
            stored: previous.as_ref().map_or(&[], |spec| &spec.subsets),
            rival: rival.map(|rival| rival.id.name.as_str()),
            workload: workload.as_ref(),
            is_target_missing: workload.is_none(),
            versions: versions.as_deref(),
            allow_list: Some(&allow_list),
            nodes: nodes.as_deref(),
            limit_ranges: limit_ranges.as_deref().unwrap_or_default(),
        };
        let wrong = validation::check(&spec, context);
        if !wrong.is_empty() {
            return Err(refuse(wrong));
        }
        if let Err(error) = &surroundings {
            return Ok(Admitted::Unchecked(format!("not checked against its target: {error}")));
        }
        warnings.extend(validation::warnings(&spec, context).0);
        let (nodes, object) = (context.nodes.unwrap_or_default(), object?);
        if let Some((layout, workload)) = object.in_force().zip(workload.as_ref())
            && object.origin().is_none()
        {
            warnings.extend(short_runs_warning(layout, workload));
        }
        let effects = async {
            match (previous.clone().map(Layout::new), &object.layout, workload) {
                (Some(Ok(before)), Ok(after), _) => {
                    self.edit_warnings(request, &before, after, nodes).await
                }
                (None, Ok(layout), Some(workload)) => {
                    self.arrival_warnings(namespace, &object, layout, workload, nodes).await
                }
                _ => Ok(Violations::default()),
            }
        };
        warnings.extend(briefly(deadline, effects).await.unwrap_or_default().0);
        accept(&warnings)
    }

    /// The spread that a target has already. Beside many spreads our cache must do. If it lacks one that
    /// was applied a moment ago, the controller reports the two.
    async fn spread_for(
        &self,
        namespace: &str,
        target: &Target,
    ) -> Result<Option<Arc<Spread>>, Error> {
        let cache = &self.cached.cache;
        if cache.targeting(namespace, target).is_none()
            && cache.has_more_than(CHEAP_LIST, namespace)
        {
            return Ok(None);
        }
        self.targets.reread(namespace, target).await
    }

    /// What a new spread does to running pods.
    async fn arrival_warnings(
        &self,
        namespace: &str,
        spread: &Spread,
        layout: &Layout,
        workload: &Value,
        nodes: &[Node],
    ) -> Result<Violations, Error> {
        let pods = self.pods_of(namespace, &layout.target).await?;
        Ok(validation::arrival_warnings(spread, layout, workload, &pods, nodes))
    }

    async fn pods_of(&self, namespace: &str, target: &Target) -> Result<Vec<Pod>, Error> {
        match self.cached.cluster.workload(namespace, target).await? {
            Some(target) => self.cached.cluster.whole_pods(&target).await,
            None => Ok(Vec::new()),
        }
    }

    /// What an edit does to running pods. An edit that keeps every subset's nodes needs no list of pods.
    async fn edit_warnings(
        &self,
        request: &Request<'_>,
        before: &Layout,
        after: &Layout,
        nodes: &[Node],
    ) -> Result<Violations, Error> {
        let keeps_nodes = before.subsets.iter().all(|old| {
            after.subsets.iter().any(|new| new.name == old.name && new.required() == old.required())
        });
        if keeps_nodes {
            return Ok(Violations::default());
        }
        let pods = self.pods_of(&request.namespace, &after.target).await?;
        Ok(validation::edit_warnings(&request.name, [before, after], &pods, nodes))
    }
}

fn accept(warnings: &[Violation]) -> Outcome {
    Ok(Admitted::Accepted(warnings.iter().map(ToString::to_string).collect()))
}
