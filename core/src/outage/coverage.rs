//! Whether a namespace's new pods reach the webhook.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use kube_core::{Selector, SelectorExt};

use super::Relief;
use crate::{
    condition::{Unreached, Verdict},
    objects::{Labels, Namespace, Registration},
    scope::Scope,
};

/// A failed probe that took this long got no answer, rather than a refusal.
const SLOW: Duration = Duration::from_secs(2);

/// The default knows of nothing in the way.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Coverage {
    /// Why no pod at all reaches it.
    outage: Option<String>,
    /// By namespace, why admission skips it.
    skipped: BTreeMap<String, String>,
    /// With the name of its configuration.
    scope: Option<(String, Scope)>,
    terminating: BTreeSet<String>,
    /// The namespaces that each of our configurations selects, with its name.
    selectors: Vec<(String, Selector)>,
}

impl Coverage {
    /// `registrations` is `None` until they have been listed. `failure` is what the API server
    /// says of its calls to the webhook, while they fail.
    pub fn new<'a>(
        registrations: Option<&[&Registration]>,
        namespaces: impl Iterator<Item = &'a Namespace>,
        failure: Option<&str>,
    ) -> Self {
        let mut ours = Vec::new();
        for registration in registrations.into_iter().flatten() {
            let selector = registration.namespaces.clone().map(Selector::try_from);
            ours.extend(selector.map(|selector| (registration, selector.unwrap_or_default())));
        }
        let outage = match (failure, &ours[..]) {
            (Some(failure), _) => Some(format!("The API server cannot call the webhook: {failure}")),
            (None, []) if registrations.is_some() => Some(
                "No MutatingWebhookConfiguration sends pods to the webhook; helm upgrade restores it"
                    .into(),
            ),
            (None, [(Registration { id, mismatch: Some(field), .. }, _)]) => Some(format!(
                "The API server cannot call the webhook for pods: that entry of \
                 MutatingWebhookConfiguration {} has another {field} than the one that works",
                id.name
            )),
            _ => None,
        };
        let scope = match &ours[..] {
            [(only, _)] => only.scope.clone().map(|scope| (only.id.name.clone(), scope)),
            _ => None,
        };
        let namespaces: Vec<_> = namespaces.collect();
        let terminating = namespaces.iter().filter(|one| one.terminating);
        let terminating = terminating.map(|one| one.id.name.clone()).collect();
        let selectors: Vec<_> =
            ours.into_iter().map(|(one, selector)| (one.id.name.clone(), selector)).collect();
        let skipped = namespaces.into_iter().filter_map(|Namespace { id, labels, .. }| {
            Some((id.name.clone(), why_skipped(&selectors, &id.name, labels)?))
        });
        Self { skipped: skipped.collect(), outage, scope, terminating, selectors }
    }

    /// Why no pod at all is placed, if none is.
    pub fn outage(&self) -> Option<Verdict<Unreached>> {
        self.outage.as_ref().map(|why| Verdict::no(Unreached::WebhookUnreachable, why))
    }

    /// Whether both make the same [exclusions](Self::exclusion).
    pub fn selects_like(&self, other: &Self) -> bool {
        self.selectors == other.selectors
    }

    /// Why a policy should leave a namespace with these labels alone. While nothing says which
    /// namespaces admission skips, that is any in which policies are not in use yet.
    pub fn exclusion(
        &self,
        namespace: &str,
        labels: &Labels,
        is_in_use: bool,
    ) -> Option<Verdict<Unreached>> {
        if self.selectors.is_empty() && !is_in_use {
            return Some(Verdict::no(
                Unreached::WebhookUnreachable,
                "No MutatingWebhookConfiguration is known to select it",
            ));
        }
        why_skipped(&self.selectors, namespace, labels)
            .map(|why| Verdict::no(Unreached::NamespaceSkipped, why))
    }

    /// Whether the namespace is being deleted, and so admits nothing new.
    pub fn is_terminating(&self, namespace: &str) -> bool {
        self.terminating.contains(namespace)
    }

    /// Why a new pod of this namespace would not be placed.
    pub fn obstacle(&self, namespace: &str) -> Option<Verdict<Unreached>> {
        let skipped =
            self.skipped.get(namespace).map(|why| Verdict::no(Unreached::NamespaceSkipped, why));
        skipped.or_else(|| self.outage()).or_else(|| {
            let (name, _) = self.scope.as_ref().filter(|(_, scope)| !scope.covers(namespace))?;
            let why = format!(
                "Admission skips namespace {namespace}, which the webhook has not added to \
                 MutatingWebhookConfiguration {name}. Read its log, or set webhook.scope to All"
            );
            Some(Verdict::no(Unreached::NamespaceSkipped, why))
        })
    }

    /// What would get pods running, given the namespaces that have spreads. Each comes with when
    /// its cause began, which is `now` unless the probes know better.
    pub fn needs(
        &self,
        probes: &Probes,
        in_use: &[String],
        now: Instant,
    ) -> Vec<(Relief, Instant)> {
        if self.outage.is_some() {
            let since = probes.failing_since.unwrap_or(now);
            let skip = (probes.failure.is_some() && probes.has_hung).then_some(Relief::SkipCalls);
            return skip.into_iter().chain([Relief::ReleaseAll]).map(|one| (one, since)).collect();
        }
        let skipped = in_use.iter().filter(|namespace| self.obstacle(namespace).is_some());
        skipped.map(|namespace| (Relief::Release(namespace.clone()), now)).collect()
    }
}

fn why_skipped(
    selectors: &[(String, Selector)],
    namespace: &str,
    labels: &Labels,
) -> Option<String> {
    let (configuration, selector) = selectors.first()?;
    if selectors.iter().any(|(_, selector)| selector.matches(labels)) {
        return None;
    }
    let unmet = selector.clone().into_iter().find(|part| !part.matches(labels))?;
    Some(format!(
        "Admission skips namespace {namespace}, so its pods start unplaced: \
         MutatingWebhookConfiguration {configuration} selects only those with {unmet}. Change the \
         chart's skipNamespaces or the namespace's labels, or move the workload"
    ))
}

/// What the probes of the webhook add up to. One may meet a replica that is just going, so it takes
/// two failures in a row to make an outage.
#[derive(Clone, Default)]
pub struct Probes {
    /// Its words stay until another cause has come twice in a row, since every status repeats them.
    pub failure: Option<String>,
    pub is_conclusive: bool,
    last: Option<String>,
    /// When the first probe began of those that have failed in a row.
    failing_since: Option<Instant>,
    /// Whether any of those was slow.
    has_hung: bool,
}

/// What came of one probe.
pub struct Attempt {
    /// Why the API server's call failed, if it did.
    pub failure: Option<String>,
    pub began: Instant,
    pub took: Duration,
}

impl Probes {
    /// Returns whether an outage has begun, changed or ended.
    pub fn note(&mut self, Attempt { failure, began, took }: Attempt) -> bool {
        self.failing_since = failure.as_ref().map(|_| self.failing_since.unwrap_or(began));
        self.has_hung = failure.is_some() && (self.has_hung || took >= SLOW);
        // Addresses and ports differ from one call to the next.
        let cause = |why: &String| why.replace(|c: char| c.is_ascii_hexdigit(), "");
        let last = std::mem::replace(&mut self.last, failure.clone());
        self.is_conclusive |= failure.is_none() || last.is_some();
        let has_changed = match [&self.failure, &last, &failure].map(|why| why.as_ref().map(cause))
        {
            [known, _, None] => known.is_some(),
            [None, last, Some(_)] => last.is_some(),
            [known, last, now] => now == last && now != known,
        };
        if has_changed {
            self.failure = failure;
        }
        has_changed
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::{clock::Clock, scope::Entry, testing::FakeClock};

    fn attempt(failure: Option<&str>) -> Attempt {
        let began = FakeClock::new().instant();
        Attempt { failure: failure.map(String::from), began, took: Duration::ZERO }
    }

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
    fn an_outage_takes_two_failed_probes_and_ends_with_one_answer() {
        let mut probes = Probes::default();
        let outcomes = [Some("a"), None, Some("b"), Some("c"), Some("d"), None];
        let changes = outcomes.map(|why| (probes.note(attempt(why)), probes.failure.clone()));
        let (calm, down) = ((false, None), Some("c".to_owned()));
        assert_eq!(
            changes,
            [calm.clone(), calm.clone(), calm, (true, down.clone()), (false, down), (true, None)]
        );
    }

    #[test]
    fn an_outages_words_change_with_its_cause_and_not_with_a_port() {
        let mut probes = Probes::default();
        let outcomes = ["refused :1", "refused :2", "refused :3", "no PEM", "no PEM"];
        assert_eq!(
            outcomes.map(|why| probes.note(attempt(Some(why)))),
            [false, true, false, false, true]
        );
        assert_eq!(probes.failure.unwrap(), "no PEM");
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
            probes.note(Attempt { began, took, ..attempt(why) });
            let coverage = Coverage::new(None, [].into_iter(), probes.failure.as_deref());
            coverage.needs(&probes, &[], clock.advance(7.0).instant())
        });
        let down = vec![(Relief::ReleaseAll, start)];
        let hung = vec![(Relief::SkipCalls, start), (Relief::ReleaseAll, start)];
        assert_eq!(needs, [vec![], down, hung.clone(), hung, vec![], vec![]]);
    }

    #[test]
    fn a_namespace_that_a_working_webhook_misses_is_released_alone() {
        let (mut scope, now) = (Scope::default(), FakeClock::new().instant());
        let in_use = ["seen", "missed"].map(String::from);
        scope.add([&in_use[0]]);
        let coverage = Coverage { scope: Some(("ours".into(), scope)), ..Coverage::default() };
        let needs = coverage.needs(&Probes::default(), &in_use, now);
        assert_eq!(needs, [(Relief::Release("missed".into()), now)]);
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
