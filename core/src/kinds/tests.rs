use super::*;

fn manifest(kind: &str) -> Value {
    let hook = json!({"port": 80, "steps": [{"path": "/"}]});
    let spec = match kind {
        "Rebalancer" => json!({"workloadSpread": "web", "drain": hook}),
        "ConfigSync" => {
            json!({"configMap": "web", "selector": {"matchLabels": {"app": "web"}}, "restartKeys": ["heap"], "hook": hook})
        }
        _ => {
            json!({"units": [{"name": "a"}], "template": {"template": {"spec": {"containers": [{"name": "main", "image": "app"}]}}}})
        }
    };
    json!({"kind": kind, "metadata": {"name": "web"}, "spec": spec})
}

/// Each case sets one field of a good manifest, as an update.
#[track_caller]
fn assert_refused<const N: usize>(kind: &str, cases: [(&str, Value, &str); N]) {
    let good = manifest(kind);
    assert_eq!(check(&good, Some(&good)).errors.to_string(), "");
    for (path, value, expected) in cases {
        let mut edited = good.clone();
        *path.split('.').fold(&mut edited, |object, field| &mut object[field]) = value;
        let errors = check(&edited, Some(&good)).errors.to_string();
        assert!(errors.contains(expected), "{path}: {errors:?} lacks {expected:?}");
    }
}

#[test]
fn a_hook_can_name_no_host_and_only_known_variables() {
    let step = |step: Value| json!([step]);
    assert_refused(
        "Rebalancer",
        [
            ("spec.drain.url", json!("http://elsewhere"), "spec.drain.url: is no such field"),
            (
                "spec.drain.steps",
                step(json!({"path": "http://elsewhere/"})),
                "steps[0].path: must begin with /",
            ),
            (
                "spec.drain.steps",
                step(json!({"path": "/ HTTP/1.1\r\nHost: elsewhere"})),
                "steps[0].path: must begin with /",
            ),
            (
                "spec.drain.steps",
                step(json!({"path": "/", "method": "CONNECT"})),
                "steps[0].method: must be GET",
            ),
            (
                "spec.drain.steps",
                step(json!({"path": "/", "contentType": "a\nb"})),
                "contentType: must be a media type",
            ),
            (
                "spec.drain.steps",
                step(json!({"path": "/${version}"})),
                "${version} is no variable; use pod.name, pod.ip, pod.fqdn, pod.owner, unit, member or peers",
            ),
            (
                "spec.drain.undo",
                step(json!({"path": "/", "body": "a=1"})),
                "undo[0].body: is not JSON",
            ),
            (
                "spec.drain.steps",
                step(json!({"path": "/", "expect": [{"matches": "("}]})),
                "expect[0].matches: is no regular expression",
            ),
            (
                "spec.drain.steps",
                step(json!({"path": "/", "expect": [{"notMatches": "(a{999}){999}"}]})),
                "exceeded size limit",
            ),
            ("spec.drain.steps", json!([]), "must have 1 to 16 steps"),
            (
                "spec.drain.member",
                json!("${member}"),
                "spec.drain.member: ${member} is no variable",
            ),
            (
                "spec.drain.service",
                json!("../other/services/x"),
                "not the name of an object in this namespace",
            ),
            (
                "spec.drain.authSecret",
                json!("other/secret"),
                "not the name of an object in this namespace",
            ),
            ("spec.drain.port", json!("80"), "without quotes"),
            ("spec.drain.timeoutSeconds", json!(0), "must be above 0"),
        ],
    );
}

#[test]
fn a_rebalancer_has_one_mode_and_keeps_it() {
    let side = json!({"kind": "Deployment", "name": "web"});
    assert_refused(
        "Rebalancer",
        [
            (
                "spec.handover",
                json!({"from": side, "to": side}),
                "exactly one of workloadSpread and handover",
            ),
            ("spec", json!({"handover": {"from": side, "to": side}}), "must be another workload"),
            ("spec.minReadySeconds", json!(-1), "must not be negative"),
            ("spec.paused", json!("yes"), "spec.paused: invalid type"),
        ],
    );
}

#[test]
fn a_grids_units_and_template_must_make_stateful_sets() {
    assert_refused(
        "StatefulGrid",
        [
            ("metadata.name", json!("1st"), "must begin with a letter"),
            (
                "spec.units",
                json!([{"name": "a"}, {"name": "a"}]),
                "units[1].name: \"a\" is used twice",
            ),
            ("spec.units", json!([{"name": "a b"}]), "is not a label value"),
            (
                "spec.units",
                json!([{"name": "a", "patch": {"spec": {"containers": [{"name": "mian"}]}}}]),
                "no container \"mian\"",
            ),
            ("spec.template.serviceName", json!("x"), "is set for each unit"),
            ("spec.template.replicas", json!("3"), "spec.template: replicas: invalid type"),
            ("spec.template", json!(7), "spec.template: invalid type"),
            ("spec.template.template", json!({}), "must list a container"),
            (
                "spec.template.podManagementPolicy",
                json!("Parallel"),
                "podManagementPolicy: cannot change",
            ),
            ("spec.nodeLabel", json!("site"), "spec.nodeLabel: cannot change"),
            ("spec.service", json!({}), "must list a port"),
            ("spec.drainOn", json!(["Update"]), "needs spec.drain"),
        ],
    );
}

#[test]
fn a_config_sync_selects_some_pods_and_pushes_no_restart_key() {
    assert_refused(
        "ConfigSync",
        [
            ("spec.selector", json!({}), "would select every pod"),
            (
                "spec.hook.steps",
                json!([{"path": "/${config.any}/${changes}/${config.heap}"}]),
                "\"heap\" is one of restartKeys",
            ),
            ("spec.hook.undo", json!([{"path": "/"}]), "spec.hook.undo: is no such field"),
            ("metadata.name", json!("x".repeat(64)), "at most 63 characters"),
        ],
    );
}
