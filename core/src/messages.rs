//! Reading what other programs write for people.
//!
//! Kubernetes states some facts only in English, and may reword them in any version. All code that
//! depends on such wording is here. `tests/tests/e2e/messages.rs` provokes each message on a real
//! control plane, so that a new wording fails a test.

use regex_lite::Regex;

/// The names of all entries in our webhook configurations end with this.
const OUR_DOMAIN: &str = "workloadspread.io";
/// The API server cuts a `generateName` to this length before it adds five random characters.
const LONGEST_NAME_PREFIX: usize = 58;

/// Whether the API server says that our webhook was called, and refused the request.
pub fn is_denial_by_our_webhook(message: &str) -> bool {
    message.contains(&format!("{OUR_DOMAIN}\" denied the request"))
}

/// The part of the API server's error that says why it could not call our webhook. `None` if the
/// error is about anything else, such as another product's webhook.
pub fn failed_call_to_our_webhook(message: &str) -> Option<&str> {
    let failure = &message[message.find("failed calling webhook")?..];
    failure.contains(OUR_DOMAIN).then_some(failure)
}

/// Whether two [failed calls](failed_call_to_our_webhook) have the same cause. Addresses and ports
/// differ from one call to the next, so every character that could be a digit of one is ignored.
pub fn is_same_call_failure(one: &str, other: &str) -> bool {
    let is_no_digit = |c: &char| !c.is_ascii_hexdigit();
    one.chars().filter(is_no_digit).eq(other.chars().filter(is_no_digit))
}

/// Whether the scheduler turned a pod down because of the pod itself, as for a claim that does not
/// exist. When the scheduler has tried the nodes, each cause begins with a count of nodes instead.
pub fn scheduler_blames_the_pod(message: &str) -> bool {
    let cause = message.split_once(" nodes are available: ").map(|(_, cause)| cause);
    cause.is_some_and(|cause| !cause.starts_with(|c: char| c.is_ascii_digit()))
}

/// Whether the scheduler says that another pod is using a claim that only one pod may use. It counts
/// the nodes in that message, although no other node would help.
pub fn scheduler_blames_a_claim_in_use(message: &str) -> bool {
    message.contains("ReadWriteOncePod")
}

/// Whether a topology spread constraint keeps a pod off a node that has room for it. The scheduler names
/// only the first test that each node fails, and it tests for room before it tests these constraints.
pub fn scheduler_blames_a_spread_constraint(message: &str) -> bool {
    let filtering = message.split_once("preemption:").map_or(message, |(filtering, _)| filtering);
    filtering.contains("didn't match pod topology spread constraints")
}

/// The API server's refusal of a pod, out of the `FailedCreate` event in which the controller
/// manager quotes it. The controller manager adds a second prefix once it merges similar events.
pub fn refusal_in_event(message: &str) -> &str {
    message
        .trim_start_matches("(combined from similar events): ")
        .trim_start_matches("Error creating: ")
}

/// The API server's refusal of one of this owner's pods, with `*` for the generated end of the pod's
/// name. Each attempt has a new name, and a status that quoted the name would never come to rest.
pub fn without_generated_name(refusal: &str, owner: &str) -> String {
    let prefix = format!("{owner}-");
    let prefix = &prefix[..prefix.floor_char_boundary(LONGEST_NAME_PREFIX)];
    // An indexed Job puts the pod's index before the random characters.
    match Regex::new(&format!(r#""{}(\d+-)?[a-z0-9]{{5}}""#, regex_lite::escape(prefix))) {
        Ok(generated) => generated.replace_all(refusal, format!("\"{prefix}*\"")).into_owned(),
        Err(_) => refusal.into(),
    }
}

/// A message up to the point from which it may quote the contents of an object, as the API server does
/// with an invalid field and as any webhook may in a denial. Logs must not hold a pod's spec.
pub fn without_quoted_object(message: &str) -> &str {
    let end_of = |words: &str| Some(message.find(&format!("{words}: "))? + words.len());
    let ends = [" is invalid", " denied the request", " denied request"].map(end_of);
    &message[..ends.into_iter().flatten().min().unwrap_or(message.len())]
}

/// An error of serde_json without the line and column that it ends with. The library has no other
/// way to print the cause alone.
pub(crate) fn without_json_position(message: &str) -> &str {
    message.rsplit_once(" at line ").map_or(message, |(cause, _)| cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failed_call(webhook: &str, cause: &str) -> String {
        let url = "https://workload-spread-webhook.workload-spread.svc:443/mutate-pod?timeout=5s";
        format!(
            r#"failed calling webhook "{webhook}": failed to call webhook: Post "{url}": {cause}"#
        )
    }

    #[test]
    fn what_may_quote_an_object_is_cut_off() {
        for start in [r#"Pod "web-*" is invalid"#, r#"admission webhook "a.b" denied the request"#]
        {
            let message = format!(r#"{start}: spec.env[0] is invalid: Invalid value: "secret""#);
            assert_eq!(without_quoted_object(&message), start);
        }
        let own = "Subset spot is closed: 0/3 nodes are available";
        assert_eq!(without_quoted_object(own), own);
    }

    #[test]
    fn only_our_own_webhooks_denial_counts() {
        let by = |name| format!(r#"admission webhook "{name}" denied the request: no"#);
        assert!(is_denial_by_our_webhook(&by("validate.workloadspread.io")));
        assert!(!is_denial_by_our_webhook(&by("vworkloadspread.kb.io")));
        assert!(!is_denial_by_our_webhook(&failed_call("probe.workloadspread.io", "EOF")));
    }

    #[test]
    fn a_failed_call_is_found_only_for_our_own_webhook() {
        let [ours, other] = ["probe.workloadspread.io", "validate.kyverno.svc-fail"]
            .map(|name| failed_call(name, "context deadline exceeded"));
        let error = |call| format!("500 Internal error occurred: {call}");
        assert_eq!(failed_call_to_our_webhook(&error(&ours)), Some(&*ours));
        assert_eq!(failed_call_to_our_webhook(&error(&other)), None);
        assert_eq!(failed_call_to_our_webhook("500 etcdserver: request timed out"), None);
    }

    #[test]
    fn failed_calls_differ_by_their_cause_and_not_by_an_address() {
        let [one, other, late] = [
            "dial tcp 127.97.0.3:9443: connect: connection refused",
            "dial tcp 127.97.0.14:443: connect: connection refused",
            "context deadline exceeded",
        ]
        .map(|cause| failed_call("probe.workloadspread.io", cause));
        assert!(is_same_call_failure(&one, &other) && !is_same_call_failure(&one, &late));
    }

    #[test]
    fn the_scheduler_blames_the_nodes_the_pod_or_a_claim_in_use() {
        let blames = |cause: &str| {
            let message = format!(
                "0/5 nodes are available: {cause}. no new claims to deallocate, preemption: 0/5 \
                 nodes are available: 5 Preemption is not helpful for scheduling."
            );
            [scheduler_blames_the_pod(&message), scheduler_blames_a_claim_in_use(&message)]
        };
        let nodes = "2 node(s) had untolerated taint(s), 3 node(s) didn't match Pod's node \
                     affinity/selector";
        let in_use = "5 node(s) unavailable due to PersistentVolumeClaim with ReadWriteOncePod \
                      access mode already in-use by another pod";
        assert_eq!(blames(nodes), [false, false]);
        assert_eq!(blames("pod has unbound immediate PersistentVolumeClaims"), [true, false]);
        assert_eq!(blames(in_use), [false, true]);
        assert!(!scheduler_blames_the_pod("no nodes available to schedule pods"));
    }

    #[test]
    fn a_refusal_reads_the_same_in_every_event() {
        let refusal = |pod| format!(r#"pods "{pod}" is forbidden: exceeded quota: pods"#);
        let first = format!("Error creating: {}", refusal("web-x7k2p"));
        let merged =
            format!("(combined from similar events): Error creating: {}", refusal("web-3-9qz4t"));
        for event in [first, merged] {
            assert_eq!(without_generated_name(refusal_in_event(&event), "web"), refusal("web-*"));
        }
        let (owner, cut) = ("a".repeat(63), "a".repeat(58));
        let long = without_generated_name(&format!(r#"Pod "{cut}x7k2p" is invalid"#), &owner);
        assert_eq!(long, format!(r#"Pod "{cut}*" is invalid"#));
    }

    #[test]
    fn a_json_error_loses_its_position() {
        let error = serde_json::from_str::<bool>("1").unwrap_err().to_string();
        assert_eq!(without_json_position(&error), "invalid type: integer `1`, expected a boolean");
    }
}
