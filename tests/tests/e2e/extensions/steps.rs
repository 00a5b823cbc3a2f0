//! Captures, headers and client certificates, and who may write a command.

use std::fs;

use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    Namespace,
    manifests::{object, with, workload},
    servers::{Servers, reply},
};

use super::{
    EXTENDED,
    config_sync::{KIND, config_map, sync},
    grid::grid,
    installed, out_of_shape, rebalancer,
};

fn secret(data: Value) -> Value {
    json!({"kind": "Secret", "metadata": {"name": "web", "labels": {marks::HOOK_AUTH: "true"}}, "stringData": data})
}

#[test]
fn a_later_step_uses_a_reply_and_one_that_is_done_skips_the_rest() {
    let ns = out_of_shape(&EXTENDED, 3, 1);
    let servers = Servers::start(&ns, 8080, |call| match &*call.path {
        "/id" => reply(200, r#"{"id": "a/b c"}"#),
        _ => reply(404, "gone"),
    });
    ns.create(&secret(json!({"key": "k3y\n"})));
    super::share_secrets(&ns);
    let steps = json!([
        {"path": "/id", "headers": {"X-Key": "${secret.key}", "Host": "admin"}, "capture": {"id": r#""id": "(.*)""#}},
        {"path": "/members/${capture.id}", "headers": {"If-Match": "${capture.id}"}, "expect": [{"status": 404, "matches": "gone", "done": true}, {}]},
        {"path": "/never"},
    ]);
    ns.create(&rebalancer(json!({"port": 8080, "authSecret": "web", "steps": steps})));
    ns.expect_shape("1/2");
    let [first, second] = &servers.calls("")[..] else { panic!("{:?}", servers.record()) };
    assert_eq!(
        [&first.headers["x-key"], &first.headers["host"], &second.headers["if-match"]],
        ["k3y", "admin", "a/b c"]
    );
    assert_eq!(second.path, "/members/a%2Fb%20c");
}

#[test]
fn a_server_that_asks_for_a_client_certificate_gets_it() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&workload("Deployment", 1));
    let ip = ns.await_ready("web", 1)[0].ip.unwrap();
    let [server, client] =
        ["server", "client"].map(|name| rcgen::generate_simple_self_signed([name.into()]).unwrap());
    let file = |name: &str, content: String| {
        let path = EXTENDED.processes.folder().join(format!("{}-{name}", ns.name));
        fs::write(&path, content).unwrap();
        path.display().to_string()
    };
    let (pair, trusted) = (
        file("pair.pem", server.cert.pem() + &server.signing_key.serialize_pem()),
        file("ca.pem", client.cert.pem()),
    );
    let config = format!(
        "frontend web\n  mode http\n  timeout client 10s\n  bind {ip}:8443 ssl crt {pair} ca-file {trusted} verify required\n  http-request return status 200\n"
    );
    let _haproxy = EXTENDED
        .processes
        .spawn(&ns.name, installed("haproxy").args(["-db", "-f", &file("cfg", config)]));
    ns.create(&config_map(json!({"ca.crt": server.cert.pem()})));
    ns.create(&sync(
        json!({"hook": {"port": 8443, "tls": {"caConfigMap": "web", "serverName": "server"}}}),
    ));
    ns.expect_condition(KIND, "Ready", "HookFailed", "failed: ");

    ns.create(&secret(
        json!({"tls.crt": client.cert.pem(), "tls.key": server.signing_key.serialize_pem()}),
    ));
    ns.patch(KIND, json!({"spec": {"hook": {"tls": {"clientSecret": "web"}}}}));
    ns.expect_condition(
        KIND,
        "Ready",
        "HookFailed",
        "Secret web needs a certificate in tls.crt, and its key",
    );
    ns.patch("Secret", json!({"stringData": {"tls.key": client.signing_key.serialize_pem()}}));
    ns.expect_condition(KIND, "Ready", "Synced", "");
}

fn commanding() -> Value {
    json!({"steps": [{"exec": {"container": "main", "command": ["true"]}}]})
}

fn policy(ns: &Namespace<'_>) -> Value {
    let spec = json!({"mode": "Audit", "template": {"subsets": [{"name": "a"}]}, "rebalance": {"drain": commanding()}});
    with(object(KIND, spec), json!({"kind": "SpreadPolicy", "metadata": {"name": ns.name}}))
}

#[test]
fn a_command_is_refused_unless_the_chart_allows_them() {
    let ns = Namespace::new(&crate::SANDBOX);
    let refusal = ns.apply(&policy(&ns)).unwrap_err();
    assert!(refusal.contains("set hooks.allowExec"), "{refusal}");
}

#[test]
fn a_command_is_refused_unless_its_author_may_exec_there() {
    let ns = Namespace::new(&EXTENDED);
    let run = |line: &str| {
        ns.kubectl(&Vec::from_iter(
            line.split(' ').map(|word| if word == "USER" { &ns.name } else { word }),
        ))
    };
    run("create clusterrole USER --verb * --resource configsyncs,rebalancers,statefulgrids,spreadpolicies").unwrap();
    run("create clusterrolebinding USER --clusterrole USER --user USER").unwrap();
    run("create role others --verb * --resource configmaps,services,statefulsets,pods/proxy,pods/eviction").unwrap();
    run("create rolebinding others --role others --user USER").unwrap();
    let file = EXTENDED.processes.folder().join(format!("{}.json", ns.name));
    let create = |object: &Value| {
        fs::write(&file, object.to_string()).unwrap();
        run(&format!("create --as USER --dry-run=server -f {}", file.display()))
    };
    let undoing = json!({"port": 1, "steps": [{"path": "/"}], "undo": commanding()["steps"]});
    let all = [
        sync(json!({"hook": commanding()})),
        rebalancer(commanding()),
        grid(json!({"drain": undoing})),
    ];
    let expect_refusal = |result: Result<String, String>, why: &str| {
        assert!(result.as_ref().is_err_and(|refusal| refusal.contains(why)), "{result:?}");
    };
    spread_tests::eventually("the right to write", || create(&sync(json!({}))));
    all.iter().for_each(|one| {
        expect_refusal(create(one), &format!("may not create pods/exec in namespace {}", ns.name))
    });
    create(&rebalancer(Value::Null)).unwrap();
    create(&rebalancer(json!({"port": 1, "steps": [{"path": "/", "exec": null}], "undo": null})))
        .unwrap();
    let smuggled = with(
        rebalancer(Value::Null),
        json!({"metadata": {"annotations": {marks::DRAINED_WITH: "{}"}}}),
    );
    expect_refusal(create(&smuggled), "only the controller sets it");

    // Another's commands can be paused, and not pointed elsewhere.
    ns.create(&all[1]);
    run(r#"patch --as USER rebalancer web --type merge -p {"spec":{"paused":true}}"#).unwrap();
    expect_refusal(
        run(
            r#"patch --as USER rebalancer web --type merge -p {"spec":{"drain":{"service":"vault"}}}"#,
        ),
        "may not create pods/exec",
    );
    ns.delete("Rebalancer", "web");

    run("create role exec --verb create --resource pods/exec").unwrap();
    run("create rolebinding exec --role exec --user USER").unwrap();
    for one in &all {
        spread_tests::eventually("the right to exec", || create(one));
    }
    expect_refusal(create(&policy(&ns)), "may not create pods/exec in every namespace");
}
