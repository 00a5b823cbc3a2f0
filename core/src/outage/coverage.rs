//! Whether a namespace's new pods reach the webhook.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use kube_core::{Selector, SelectorExt};

use super::{Probes, Switch};
use crate::{
    condition::{Unreached, Verdict},
    objects::{Labels, Namespace, Registration},
    scope::Scope,
};

/// What keeps pods from reaching the webhook. The default knows of no obstacle.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Coverage {
    /// Why no pod at all reaches the webhook.
    outage: Option<String>,
    /// For each namespace that our configurations do not select, why they do not.
    skipped: BTreeMap<String, String>,
    narrowing: Option<Narrowing>,
    terminating: BTreeSet<String>,
    selections: Vec<Selection>,
}

/// The namespaces that one of our MutatingWebhookConfigurations selects by their labels.
#[derive(Clone, Debug, PartialEq)]
struct Selection {
    configuration: String,
    selector: Selector,
}

/// The namespaces to which the webhook has narrowed its MutatingWebhookConfiguration.
#[derive(Clone, Debug, PartialEq)]
struct Narrowing {
    configuration: String,
    scope: Scope,
}

impl Coverage {
    /// `registrations` is `None` until they have been listed. `failure` is what the API server
    /// says of its calls to the webhook, while they fail.
    pub fn new<'a>(
        registrations: Option<&[&Registration]>,
        namespaces: impl Iterator<Item = &'a Namespace>,
        failure: Option<&str>,
    ) -> Self {
        let mut coverage = Self::default();
        let mut ours = Vec::new();
        for &registration in registrations.unwrap_or_default() {
            let Some(selector) = registration.namespaces.clone() else { continue };
            let selector = Selector::try_from(selector).unwrap_or_default();
            let configuration = registration.id.name.clone();
            coverage.selections.push(Selection { configuration, selector });
            ours.push(registration);
        }
        if let Some(failure) = failure {
            coverage.outage = Some(format!("The API server cannot call the webhook: {failure}"));
        } else if registrations.is_some() {
            coverage.outage = why_misconfigured(&ours);
        }
        if let [Registration { id, scope: Some(scope), .. }] = ours[..] {
            let configuration = id.name.clone();
            coverage.narrowing = Some(Narrowing { configuration, scope: scope.clone() });
        }
        for Namespace { id, labels, terminating, .. } in namespaces {
            if *terminating {
                coverage.terminating.insert(id.name.clone());
            }
            if let Some(why) = coverage.why_skipped(&id.name, labels) {
                coverage.skipped.insert(id.name.clone(), why);
            }
        }
        coverage
    }

    /// Why no pod at all is placed, during an outage.
    pub fn outage(&self) -> Option<Verdict<Unreached>> {
        self.outage.as_ref().map(|why| Verdict::no(Unreached::WebhookUnreachable, why))
    }

    /// Whether both make the same [exclusions](Self::exclusion).
    pub fn selects_like(&self, other: &Self) -> bool {
        self.selections == other.selections
    }

    /// Why a SpreadPolicy should leave a namespace with these labels alone.
    ///
    /// Without a configuration of ours, nothing says which namespaces admission skips. A policy then
    /// goes on only in the namespaces where one is in use already.
    pub fn exclusion(
        &self,
        namespace: &str,
        labels: &Labels,
        is_in_use: bool,
    ) -> Option<Verdict<Unreached>> {
        if self.selections.is_empty() && !is_in_use {
            return Some(Verdict::no(
                Unreached::WebhookUnreachable,
                "No MutatingWebhookConfiguration is known to select it",
            ));
        }
        self.why_skipped(namespace, labels).map(|why| Verdict::no(Unreached::NamespaceSkipped, why))
    }

    /// Whether the namespace is being deleted, and so admits nothing new.
    pub fn is_terminating(&self, namespace: &str) -> bool {
        self.terminating.contains(namespace)
    }

    /// Why a new pod of this namespace would not be placed.
    pub fn obstacle(&self, namespace: &str) -> Option<Verdict<Unreached>> {
        if let Some(why) = self.skipped.get(namespace) {
            return Some(Verdict::no(Unreached::NamespaceSkipped, why));
        }
        if self.outage.is_some() {
            return self.outage();
        }
        let Narrowing { configuration, scope } = self.narrowing.as_ref()?;
        if scope.covers(namespace) {
            return None;
        }
        let why = format!(
            "Admission skips namespace {namespace}, which the webhook has not added to \
             MutatingWebhookConfiguration {configuration}. Read its log, or set webhook.scope to All"
        );
        Some(Verdict::no(Unreached::NamespaceSkipped, why))
    }

    /// The switches that would get pods running in the namespaces that have spreads. Each comes with
    /// the time at which its cause began, which is `now` unless the probes know of an earlier one.
    pub fn needs(
        &self,
        probes: &Probes,
        in_use: &[String],
        now: Instant,
    ) -> Vec<(Switch, Instant)> {
        if self.outage.is_none() {
            let skipped = in_use.iter().filter(|namespace| self.obstacle(namespace).is_some());
            return skipped.map(|namespace| (Switch::Lift(namespace.clone()), now)).collect();
        }
        let streak = probes.streak.as_ref();
        let since = streak.map_or(now, |streak| streak.since);
        if probes.failure.is_some() && streak.is_some_and(|streak| streak.has_hung) {
            vec![(Switch::SkipCalls, since), (Switch::LiftAll, since)]
        } else {
            vec![(Switch::LiftAll, since)]
        }
    }

    fn why_skipped(&self, namespace: &str, labels: &Labels) -> Option<String> {
        let Selection { configuration, selector } = self.selections.first()?;
        if self.selections.iter().any(|selection| selection.selector.matches(labels)) {
            return None;
        }
        let unmet = selector.clone().into_iter().find(|part| !part.matches(labels))?;
        Some(format!(
            "Admission skips namespace {namespace}, so its pods start unplaced: \
             MutatingWebhookConfiguration {configuration} selects only those with {unmet}. Change \
             the chart's skipNamespaces or the namespace's labels, or move the workload"
        ))
    }
}

/// Why our configurations send no pod to the webhook, although no probe fails.
fn why_misconfigured(ours: &[&Registration]) -> Option<String> {
    match ours {
        [] => Some(
            "No MutatingWebhookConfiguration sends pods to the webhook; helm upgrade restores it"
                .into(),
        ),
        [Registration { id, mismatch: Some(field), .. }] => Some(format!(
            "The API server cannot call the webhook for pods: that entry of \
             MutatingWebhookConfiguration {} has another {field} than the one that works",
            id.name
        )),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::{clock::Clock, outage::Attempt, scope::Entry, testing::FakeClock};

    fn obstacle(webhooks: Option<Value>, labels: Value, failure: Option<&str>) -> String {
        let registration = |webhooks| json!({"metadata": {"name": "ours"}, "webhooks": webhooks});
        let registration: Option<Registration> =
            webhooks.map(|all| from_value(registration(all)).unwrap());
        let namespace = from_value(json!({"metadata": {"name": "ns", "labels": labels}})).unwrap();
        let listed = Vec::from_iter(&registration);
        let listed = registration.is_some().then_some(&listed[..]);
        let found = Coverage::new(listed, [&namespace].into_iter(), failure).obstacle("ns");
        found.map(|why| format!("{}: {}", why.reason, why.message)).unwrap_or_default()
    }

    #[test]
    fn an_outage_dates_from_its_first_failed_probe_and_only_a_hang_stops_the_calls() {
        let (mut probes, clock) = (Probes::default(), FakeClock::new());
        let start = clock.instant();
        let outcomes = [
            (Some("a"), 0),
            (Some("a"), 0),
            (Some("a"), 5),
            (Some("a"), 0),
            (None, 0),
            (Some("a"), 5),
        ];
        let needs = outcomes.map(|(why, seconds)| {
            let (began, took) = (clock.instant(), Duration::from_secs(seconds));
            probes.note(Attempt { began, took, failure: why.map(String::from) });
            let coverage = Coverage::new(None, [].into_iter(), probes.failure.as_deref());
            coverage.needs(&probes, &[], clock.advance(7.0).instant())
        });
        let down = vec![(Switch::LiftAll, start)];
        let hung = vec![(Switch::SkipCalls, start), (Switch::LiftAll, start)];
        assert_eq!(needs, [vec![], down, hung.clone(), hung, vec![], vec![]]);
    }

    #[test]
    fn the_hold_is_lifted_only_in_the_namespace_that_a_working_webhook_misses() {
        let (mut scope, now) = (Scope::default(), FakeClock::new().instant());
        let in_use = ["seen", "missed"].map(String::from);
        scope.add([&in_use[0]]);
        let narrowing = Some(Narrowing { configuration: "ours".into(), scope });
        let coverage = Coverage { narrowing, ..Coverage::default() };
        let needs = coverage.needs(&Probes::default(), &in_use, now);
        assert_eq!(needs, [(Switch::Lift("missed".into()), now)]);
    }

    #[test]
    fn each_obstacle_is_named_and_none_is_guessed() {
        let selector =
            json!({"matchExpressions": [{"key": "control-plane", "operator": "DoesNotExist"}]});
        let pods = json!({"name": "create.pod.workloadspread.io", "namespaceSelector": selector, "clientConfig": {}});
        let probe =
            json!({"name": "probe.workloadspread.io", "clientConfig": {"caBundle": "UEVN"}});
        let skipped = json!({"control-plane": "x"});
        let mut narrowed = json!({"webhooks": [pods]});
        narrowed =
            Entry::Create.patch(&narrowed, Some(&Scope::default())).unwrap()["webhooks"].take();
        assert_eq!(obstacle(Some(json!([pods])), json!({}), None), "");
        assert_eq!(obstacle(None, skipped.clone(), None), "");
        for (webhooks, labels, failure, expected) in [
            (json!([pods]), skipped, Some("refused"), "selects only those with !control-plane"),
            (json!([pods]), json!({}), Some("refused"), "cannot call the webhook: refused"),
            (json!([]), json!({}), None, "WebhookUnreachable: No MutatingWebhookConfiguration"),
            (json!([pods, probe]), json!({}), None, "ours has another caBundle"),
            (narrowed, json!({}), None, "NamespaceSkipped: Admission skips namespace ns, which"),
        ] {
            let found = obstacle(Some(webhooks), labels, failure);
            assert!(found.contains(expected), "{found}");
        }
    }
}
